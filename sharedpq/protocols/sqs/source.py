"""The `sqs` source: each message is an event, and is deleted once that is safe."""

from typing import Annotated

import pydantic
from msgspec.structs import replace

from sharedpq.base.tasks import deadline_in, is_past
from sharedpq.base.text import printable
from sharedpq.base.units import format_size
from sharedpq.contracts.source import Intake, Source
from sharedpq.format.block import BLOCK_SIZE, ID_COLUMN, Block
from sharedpq.payload.known import EVENT_TIME, annotate
from sharedpq.payload.places import place_prefix
from sharedpq.transport.sqs.calls import Message
from sharedpq.transport.sqs.consumer import Consumer
from sharedpq.transport.sqs.settings import ConsumerSettings

BLOCKED_AFTER = 2.0  # Once events have waited for so long, further messages are left to other nodes.


class Settings(ConsumerSettings):
    max_messages: Annotated[int, pydantic.Field(ge=1, le=10_000)] = 1000

    def build(self, intake: Intake) -> Source:
        return SqsSource(self, intake)


class SqsSource(Consumer[Settings]):
    """One write is in flight at a time, which keeps the order. The next has all that was received meanwhile."""

    def __init__(self, settings: Settings, intake: Intake) -> None:
        super().__init__(settings, intake)
        self._queue = "/".join(settings.queue_url.split("/")[-2:])  # Its account and name. Its host has many spellings.
        self._waiting: list[Message] = []
        self._blocked_at: float | None = None

    @property
    def _capacity(self) -> int:
        return 0 if is_past(self._blocked_at) else self._settings.max_messages

    def _begin(self, messages: list[Message]) -> None:
        self._waiting += self._without_refused(messages) if self._settings.on_invalid == "reject" else messages
        if self._waiting and not self._jobs:
            self._start_job(self._pass_on)

    def _without_refused(self, messages: list[Message]) -> list[Message]:
        """Leave a message that is too large in the queue, with the later ones of its group."""
        limit, taken = self._settings.max_event, []
        left: dict[str, list[Message]] = {}
        for message in messages:
            if (group := message.group or message.id) in left:
                left[group].append(message)
            elif len(message.body) > limit:
                left[group] = [message]
                cause = f"it has {format_size(len(message.body))}, and max_event is {format_size(limit)}"
                self._report("message_left", f"leaves message {printable(message.id, 100)} in the queue: {cause}")
            else:
                taken.append(message)
        for group_left in left.values():
            self._leave(group_left)
        return taken

    async def _pass_on(self) -> None:
        while self._waiting:
            messages, self._waiting = self._waiting, []
            self._blocked_at = deadline_in(BLOCKED_AFTER)
            await self._pull.store(self._blocks(messages))
            self._blocked_at = None
            self._held.delete(messages)

    def _blocks(self, messages: list[Message]) -> list[Block]:
        limit = self._settings.max_event
        blocks = self._framed([message for message in messages if len(message.body) <= limit])
        if too_large := [message for message in messages if len(message.body) > limit]:
            reason = f"it is larger than max_event ({format_size(limit)})"
            blocks += [replace(block, reason=reason) for block in self._framed(too_large)]
            self._pull.warn("dead_letter", f"keeps a message as a dead letter: {reason}")
        return blocks

    def _framed(self, messages: list[Message]) -> list[Block]:
        if not messages:
            return []
        ids = [place_prefix("sqs", self._queue, message.id) + "0" for message in messages]
        times = [message.sent_at for message in messages]
        blocks = list(Block.of([message.body for message in messages]).chunks(BLOCK_SIZE))
        return annotate(blocks, self._intake.name, None, each={ID_COLUMN: ids, EVENT_TIME: times})
