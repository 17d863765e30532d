"""The `s3` source: reads the objects that a queue announces, and deletes each message once all its events are safe."""

import asyncio
import contextlib
from typing import Annotated, Self

import pydantic
from msgspec.structs import replace

from sharedpq.base.bounded import remember
from sharedpq.base.settings import Choice
from sharedpq.base.text import printable
from sharedpq.base.threads import Threads
from sharedpq.base.units import MB, plural
from sharedpq.contracts.source import Intake, Source, SourceSettings
from sharedpq.format.block import Block, size_of
from sharedpq.payload.attributes import attributes
from sharedpq.payload.files import InputFormat
from sharedpq.payload.lines import BadInput
from sharedpq.protocols.s3.download import GONE, REPLACED, Download
from sharedpq.protocols.s3.events import ObjectEvents
from sharedpq.protocols.s3.notifications import NewObject, read_notification
from sharedpq.store.backends.s3 import check_endpoint
from sharedpq.transport.sqs.calls import Message
from sharedpq.transport.sqs.client import AwsClient, AwsFailure
from sharedpq.transport.sqs.consumer import Consumer
from sharedpq.transport.sqs.settings import ConsumerSettings, Options
from sharedpq.transport.unacked_buffer import may_read_ahead

MAX_REMEMBERED = 1000  # Messages that were left in the queue with some of their events safe.
MAX_REPLACEMENTS = 3  # Of an object while it is being read.
SMALL = MB  # An object that needs no more memory than this takes no turn with the others.


class BucketOptions(Options):
    s3_endpoint_url: str | None = None

    @pydantic.model_validator(mode="after")
    def _check_s3_endpoint(self) -> Self:
        check_endpoint("s3_endpoint_url", self.s3_endpoint_url)
        return self


class Settings(ConsumerSettings):
    format: Annotated[InputFormat, Choice] = InputFormat.AUTO
    concurrency: Annotated[int, pydantic.Field(ge=1, le=32)] = 8
    options: BucketOptions = pydantic.Field(default_factory=BucketOptions)

    @property
    def bucket_options(self) -> Options:
        """botocore follows S3's redirect to a bucket that is not in the queue's region."""
        endpoint = self.options.s3_endpoint_url or self.options.endpoint_url
        return self.queue_options.model_copy(update={"endpoint_url": endpoint})

    @property
    def fixed(self) -> object:
        return super().fixed, self.options.s3_endpoint_url

    def build(self, intake: Intake) -> Source:
        return S3Source(self, intake)


class S3Source(Consumer[Settings]):
    """Each message has a job and a thread of its own, except that those of one FIFO group go one after another."""

    def __init__(self, settings: Settings, intake: Intake) -> None:
        super().__init__(settings, intake)
        self._client = AwsClient("s3", intake.name, settings.bucket_options)
        self._large: set[ObjectEvents] = set()  # The objects over SMALL that are being read.
        self._progress: dict[str, dict[str, int]] = {}  # By message and prefix of ids, the events that are safe.

    async def update(self, settings: SourceSettings) -> None:
        await super().update(settings)
        self._client.use(self._settings.bucket_options)

    async def stop(self, deadline: float) -> None:
        await super().stop(deadline)
        self._client.close()

    @property
    def _capacity(self) -> int:
        """No more are received than can be begun, so none waits here while another node could read it."""
        return self._settings.concurrency

    def _begin(self, messages: list[Message]) -> None:
        groups: dict[str, list[Message]] = {}
        for message in messages:
            groups.setdefault(message.group or message.id, []).append(message)
        for group in groups.values():
            self._start_job(self._take_in_order, group)

    async def _take_in_order(self, messages: list[Message]) -> None:
        with contextlib.closing(Threads(1)) as thread:
            for at, message in enumerate(messages):
                safe = self._progress.pop(message.id, {})
                if not await self._take(message, safe, thread):
                    self._remember(message, safe)
                    self._leave(messages[at:])
                    return
                self._held.delete([message])

    def _remember(self, message: Message, safe: dict[str, int]) -> None:
        """Without this, each redelivery would repeat the events before the fault."""
        if safe:
            remember(self._progress, message.id, safe, MAX_REMEMBERED)

    async def _take(self, message: Message, safe: dict[str, int], thread: Threads) -> bool:
        """Store what the message announces, and return whether it may be deleted."""
        try:
            created, ignored = read_notification(message.body)
        except BadInput as error:
            return await self._settle(message, [f"cannot use message {message.id}: {error}"], is_invalid=True)
        if ignored:
            self._pull.warn("ignored", f"ignores {printable(ignored[0], 100)}, since it announces no new object")
        faults, is_invalid = [], True
        for new in created:
            try:
                await self._take_object(new, safe, thread)
            except (AwsFailure, BadInput) as error:
                faults.append(f"cannot read s3://{new.bucket}/{new.keys[0]}: {error}")
                is_invalid &= isinstance(error, BadInput)
        return not faults or await self._settle(message, faults, is_invalid=is_invalid)

    async def _settle(self, message: Message, faults: list[str], *, is_invalid: bool) -> bool:
        """Report the faults. A message may become a dead letter only if it `is_invalid`: no retry would help."""
        if is_kept := is_invalid and self._settings.on_invalid == "dead_letter":
            letter = replace(Block.of([message.body]), attributes=attributes(self._intake.name, None))
            await self._pull.store([replace(letter, reason=printable(faults[0], 1000))])
        for fault in faults:
            if is_kept:
                self._report("dead_letter", f"{fault}; the message is kept as a dead letter")
            else:
                self._report("message_left", f"{fault}; the message is left in the queue")
        return is_kept

    async def _take_object(self, new: NewObject, safe: dict[str, int], thread: Threads) -> None:
        """Return once all that can still be read of it is safe."""
        for _ in range(MAX_REPLACEMENTS):
            with contextlib.ExitStack() as closing:
                downloads = await self._open(new, closing, thread)
                try:
                    for download in downloads:
                        await self._pass_on(download, safe, thread)
                    return
                except AwsFailure as error:
                    if error.code not in (REPLACED, *GONE):
                        raise
            self._report("object_replaced", f"cannot finish {download.url}: it was replaced or deleted meanwhile")
            new = new._replace(etag=None)
        raise AwsFailure("it keeps being replaced")

    async def _open(self, new: NewObject, closing: contextlib.ExitStack, thread: Threads) -> list[Download]:
        """Return the object, unless it is gone. If the ETag does not tell which of two keys is meant, return both."""
        found = []
        failures: list[tuple[str, str]] = []
        for key in new.keys:
            download = closing.enter_context(contextlib.closing(Download(self._client, new.bucket, key, new.version)))
            try:
                await thread.run(download.open)
            except AwsFailure as error:
                failures.append((str(error), error.code))
                continue
            if new.etag and new.etag.strip('"') == download.etag.strip('"'):
                return [download]
            found.append(download)
        if doubts := [(cause, code) for cause, code in failures if code not in GONE]:
            raise AwsFailure(*doubts[0])
        if not found:
            self._report("object_gone", f"gives up s3://{new.bucket}/{new.keys[0]}: {failures[0][0]}")
        elif new.etag:
            self._report("object_replaced", f"reads what {found[0].url} has now, which is not what was announced")
        return found

    async def _pass_on(self, download: Download, safe: dict[str, int], thread: Threads) -> None:
        settings, share = self._settings, self._intake.memory.receiving
        loop = asyncio.get_running_loop()

        def warn(doubt: str) -> None:
            loop.call_soon_threadsafe(self._pull.warn, "format", f"finds that {printable(doubt)}")

        events = ObjectEvents(download, self._intake.name, settings, settings.format, safe, warn)
        if (needed := events.memory) > SMALL:
            await share.freed.until(lambda: not self._large or may_read_ahead(share, share.limit, needed))
            self._large.add(events)
        try:
            share.force_charge(events, needed)
            while not events.is_finished:
                if batch := await thread.run(events.next_batch):
                    share.force_charge(events, max(events.memory, 2 * size_of(batch)))
                    await self._pull.store(batch)
                    safe[events.prefix] = events.count
                    if letters := sum(block.count for block in batch if block.reason):
                        kept = f"keeps {plural(letters, 'event')} of {printable(download.url)} as dead letters"
                        self._pull.warn("dead_letter", f"{kept}, for being larger than max_event")
                    del batch
        finally:
            self._large.discard(events)
            share.release(events)
