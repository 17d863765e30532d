"""The conformance suite's senders for the `sqs` and `s3` sources, and an intake that keeps what they know of events."""

import asyncio
import contextlib
from functools import partial

from sharedpq.base.tasks import monotonic
from tests.protocols import peers
from tests.protocols.conformance import SECRET
from tests.support.fake_aws import fake_aws, sqs_error
from tests.support.live import until
from tests.support.sources import ListIntake, LoneSource, settings_of


class SqsSender(peers.Sender):
    refusing = {"max_event": 1000}

    async def open(self):
        self._aws = await self.enter_async_context(fake_aws())
        self._unrefused = []
        self.keys = self._aws.keys(**self.keys)
        self.keys["options"] |= {"access_key_id": "id", "secret_access_key": SECRET, "session_token": SECRET}

    async def connect(self, relay):
        await until(lambda: self._aws.calls)

    def _send(self, event):
        return self._aws.send(event)

    def _send_ten(self, event):
        return [self._aws.send(event) for _ in range(10)]

    async def offer(self, event):
        message = self._send(event)
        return await self._aws.changed.until(lambda: message.is_deleted, monotonic() + peers.PUSHED_BACK)

    async def be_refused(self, event):
        """The messages go ten at a time, since each of botocore's calls takes milliseconds."""
        self._unrefused = self._unrefused or self._send_ten(event)
        message = self._unrefused.pop()
        await self._aws.changed.until(lambda: message.hidden_for or message.is_deleted)
        assert not message.is_deleted
        del self._aws.messages[message.id]

    async def hang(self):
        is_hung = asyncio.Event()

        async def hang(operation, request, body):
            if operation != "ReceiveMessage":
                is_hung.set()
            if is_hung.is_set():
                await asyncio.Event().wait()

        self._aws.on_call = hang
        self._send(b"event-1-")
        await is_hung.wait()

    async def show_secret(self):
        quoted = []

        async def quote(operation, request, body):
            quoted.append(request.headers["X-Amz-Security-Token"])
            return sqs_error(403, "SignatureDoesNotMatch", f"the canonical string had {quoted[0]}")

        self._aws.on_call = quote
        await until(lambda: len(quoted) > 1)
        assert quoted[0] == SECRET
        return ""


class S3Sender(SqsSender):
    def _send(self, event):
        return self._aws.upload(event[:20].decode(), event)

    def _send_ten(self, event):
        """One announces an object that is refused, and the rest are refused for being no notification."""
        return [self._send(event), *(self._aws.send(event) for _ in range(9))]


SENDERS = {"sqs": partial(SqsSender, type="sqs"), "s3": partial(S3Sender, type="s3", concurrency=10)}


class BlockIntake(ListIntake):
    def __init__(self):
        super().__init__()
        self.writes, self.letter_blocks = [], []

    @property
    def blocks(self):
        return [block for write in self.writes for block in write]

    @property
    def ids(self):
        return [id for block in self.blocks for id in block.ids()]

    async def accept(self, blocks, attributes=b"", timeout=None):
        receipt = await super().accept(blocks)
        self.writes.append(blocks)
        return receipt

    async def dead_letter(self, blocks, attributes):
        await super().dead_letter(blocks, attributes)
        self.letter_blocks += blocks


@contextlib.asynccontextmanager
async def pulling(keys, *, is_open=True, memory=None):
    """Yield a lone source with a `BlockIntake`. Unless that `is_open`, it blocks until the test opens it."""
    lone = LoneSource(keys)
    lone.intake = intake = BlockIntake()
    intake.memory = memory or intake.memory
    lone.source = settings_of(keys).build(intake)
    if not is_open:
        intake.is_open.clear()
    try:
        await lone.start()
        yield lone
    finally:
        await lone.source.stop(monotonic() + 0.5)
    assert not intake.tasks.crashed.done()
    assert intake.memory.receiving.used == 0


def logged(caplog, event):
    return [record.getMessage() for record in caplog.records if getattr(record, "event", "") == event]
