"""The three requests that a consumer makes of SQS."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from sharedpq.base.text import printable
from sharedpq.base.threads import Threads
from sharedpq.transport.sqs.client import AwsClient, AwsFailure
from sharedpq.transport.sqs.settings import ConsumerSettings

BATCH = 10  # The most messages in one request.
# SQS may give messages to a poll whose client has left. So a stop waits for the poll, which must be short.
POLL_SECONDS = 2
CALL_TIMEOUT = 30  # botocore limits each wait for the network, but not one for a program that gives credentials.
_ATTRIBUTES = ["ApproximateReceiveCount", "MessageGroupId", "SentTimestamp"]


class Message(NamedTuple):
    id: str
    body: bytes
    receipt: str
    receive_count: int = 1
    sent_at: int | None = None  # In nanoseconds since 1970.
    group: str | None = None  # In a FIFO queue, the messages of a group must be passed on in order.


class EntryFailure(NamedTuple):
    cause: str
    is_final: bool  # SQS blames the entry, as when its receipt has expired.


class QueueCalls:
    def __init__(self, settings: ConsumerSettings, source: str, most_at_once: int) -> None:
        self._url = settings.queue_url
        self._client = AwsClient("sqs", source, settings.queue_options)
        self._threads = Threads(most_at_once)

    def update(self, settings: ConsumerSettings) -> None:
        self._client.use(settings.queue_options)

    async def receive(self, count: int, hide_for: int) -> list[Message]:
        """Wait a short time for messages, or raise AwsFailure. The queue's own visibility time-out plays no part."""
        reply = await self._call(
            "receive_message",
            MaxNumberOfMessages=count,
            VisibilityTimeout=hide_for,
            WaitTimeSeconds=POLL_SECONDS,
            MessageSystemAttributeNames=_ATTRIBUTES,
        )
        try:
            return [self._message(fields) for fields in reply.pop("Messages", ())]
        except (KeyError, TypeError, ValueError):
            raise AwsFailure("the endpoint did not answer as SQS does") from None

    async def delete(self, receipts: Sequence[str]) -> list[EntryFailure | None]:
        return await self._for_each("delete_message_batch", [{"ReceiptHandle": receipt} for receipt in receipts])

    async def hide(self, changes: Sequence[tuple[str, int]]) -> list[EntryFailure | None]:
        """Make the message of each receipt visible so many seconds from now."""
        entries = [{"ReceiptHandle": receipt, "VisibilityTimeout": seconds} for receipt, seconds in changes]
        return await self._for_each("change_message_visibility_batch", entries)

    def close(self) -> None:
        self._threads.close()
        self._client.close()

    async def _call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        try:
            async with asyncio.timeout(CALL_TIMEOUT):
                return await self._threads.run(self._client.call, operation, {"QueueUrl": self._url, **arguments})
        except TimeoutError:
            raise AwsFailure(f"the credentials or the answer did not come in {CALL_TIMEOUT}s") from None

    async def _for_each(self, operation: str, entries: list[dict[str, Any]]) -> list[EntryFailure | None]:
        """Return how each entry fared. They fail one by one, inside a reply with status 200."""
        try:
            reply = await self._call(operation, Entries=[{"Id": str(n), **entry} for n, entry in enumerate(entries)])
        except AwsFailure as error:
            return [EntryFailure(str(error), is_final=False)] * len(entries)
        outcomes: dict[str, EntryFailure | None] = {entry.get("Id"): None for entry in reply.get("Successful", ())}
        for entry in reply.get("Failed", ()):
            cause = f"SQS answered {printable(entry.get('Code', ''), 60)}"
            outcomes[entry.get("Id")] = EntryFailure(cause, is_final=bool(entry.get("SenderFault")))
        unanswered = EntryFailure("the endpoint did not answer as SQS does", is_final=False)
        return [outcomes.get(str(n), unanswered) for n in range(len(entries))]

    def _message(self, fields: dict[str, Any]) -> Message:
        known = fields.get("Attributes", {})
        return Message(
            fields["MessageId"],
            fields["Body"].encode(errors="surrogatepass"),
            fields["ReceiptHandle"],
            int(known.get("ApproximateReceiveCount", 1)),
            int(known.get("SentTimestamp", 0)) * 10**6 or None,
            known.get("MessageGroupId") if self._url.endswith(".fifo") else None,  # Other queues' groups have no order.
        )
