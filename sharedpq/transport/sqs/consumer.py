"""The life of a source that consumes an SQS queue: receiving while there is room, and stopping."""

import logging
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar, cast

from sharedpq.base.errors import Closed
from sharedpq.base.tasks import Signal, Tasks, backoff, monotonic
from sharedpq.base.text import printable
from sharedpq.contracts.source import Intake, SourceSettings
from sharedpq.node.shutdown import ShutdownPlan
from sharedpq.transport.pulling import PullIntake
from sharedpq.transport.sqs.calls import BATCH, Message, QueueCalls
from sharedpq.transport.sqs.client import AwsFailure
from sharedpq.transport.sqs.held import MAX_CALLS, HeldMessages
from sharedpq.transport.sqs.settings import ConsumerSettings
from sharedpq.transport.unacked_buffer import may_read_ahead

S = TypeVar("S", bound=ConsumerSettings)
log = logging.getLogger("sharedpq")
MAX_POLLS = 8
RETRY_INITIAL, RETRY_LIMIT = 0.25, 15.0
SHORTEST_EMPTY_POLL = 0.1  # A server that does not wait for messages is asked no more often than this.
LONGEST_DELAY = 3600  # For a message that keeps coming back and cannot be taken.


class Consumer(ABC, Generic[S]):
    """It is *running* from `start`. Once it is *stopping* it receives no more, and at its end it gives back the rest.

    A subclass passes messages on, and then calls `_held.delete` or `_leave` for each.
    """

    def __init__(self, settings: S, intake: Intake) -> None:
        self._settings, self._intake, self._pull = settings, intake, PullIntake(intake)
        self._calls = QueueCalls(settings, intake.name, MAX_POLLS + MAX_CALLS)
        self._chores, self._work = Tasks(intake.tasks), Tasks(intake.tasks)
        self._held = HeldMessages(self._calls, self._hide_for, self._pull.warn, self._chores)
        self._changed = self._held.changed
        self._renewed = Signal()  # New settings, or a stop, end the wait after a poll that failed.
        self._is_stopping = False
        self._jobs = 0
        self._polls = self._asked = 0  # In flight, and the messages that they may bring.
        self._most_polls = 1  # It grows while polls come back full, so an idle queue costs one at a time.
        self._expected_size = 0  # Of what a poll brings.
        self._failures, self._rng = 0, random.Random()

    @property
    @abstractmethod
    def _capacity(self) -> int:
        """The most messages to hold now."""

    @abstractmethod
    def _begin(self, messages: list[Message]) -> None:
        """Start to pass on what one poll brought, with `_start_job`."""

    async def start(self) -> str:
        for chore in self._held.run(), self._keep_polling():
            self._chores.spawn(chore)
        return self._settings.queue_url

    async def update(self, settings: SourceSettings) -> None:
        self._settings = cast(S, settings)
        self._calls.update(self._settings)
        self._changed.notify()
        self._renewed.notify()

    async def wind_down(self, plan: ShutdownPlan) -> None:
        self._stop_polling()
        await self._changed.until(lambda: not self._jobs, plan.saved_by)

    async def stop(self, deadline: float) -> None:
        self._stop_polling()
        await self._work.join((monotonic() + deadline) / 2)  # The other half of the time is for telling SQS.
        self._held.give_back_the_rest()
        await self._changed.until(lambda: not (self._polls or self._held), deadline)
        await self._chores.cancel()
        if self._held:
            self._pull.warn("not_given_back", "stops before SQS has answered, so some messages come back only later")
        self._calls.close()
        self._intake.memory.receiving.release(self)

    def _start_job(self, work: Callable[..., Coroutine[Any, Any, None]], *arguments: object) -> None:
        async def run() -> None:
            try:
                await work(*arguments)
            except Closed:
                self._stop_polling()  # The node is stopping, and `stop` gives the messages back.
            finally:
                self._jobs -= 1
                self._changed.notify()

        self._jobs += 1
        self._work.spawn(run())

    def _leave(self, messages: Sequence[Message]) -> None:
        """Give back a message that cannot be taken, and any that must follow it. Each receipt doubles the delay."""
        doublings = min(max(messages[0].receive_count - 1, 0), 12)
        self._held.give_back(messages, min(self._hide_for() << doublings, LONGEST_DELAY))

    def _report(self, event: str, text: str) -> None:
        """Log every such warning, since each is about other data."""
        name = self._intake.name
        log.warning("source %s %s", name, printable(text), extra={"event": event, "source": name})

    def _hide_for(self) -> int:
        return int(self._settings.visibility_timeout)

    def _stop_polling(self) -> None:
        self._is_stopping = True
        self._renewed.notify()

    async def _keep_polling(self) -> None:
        share = self._intake.memory.receiving
        while True:
            share.force_charge(self, size := self._held.size + self._polls * self._expected_size)
            count = min(BATCH, self._capacity - len(self._held) - self._asked)
            has_room = count > 0 and may_read_ahead(share, size, self._expected_size)
            if has_room and self._polls < self._most_polls and not self._is_stopping:
                self._polls, self._asked = self._polls + 1, self._asked + count
                self._chores.spawn(self._poll(count))
            else:
                await self._changed.wait()

    async def _poll(self, count: int) -> None:
        asked_at, hide_for, next_at = monotonic(), self._hide_for(), 0.0
        try:
            messages = await self._calls.receive(count, hide_for)
        except AwsFailure as error:
            self._failures, self._most_polls = self._failures + 1, 1
            self._pull.note_failure(f"cannot receive from {self._settings.queue_url}: {error}")
            next_at = monotonic() + backoff(self._failures, RETRY_INITIAL, RETRY_LIMIT, self._rng)
        else:
            self._failures = 0
            self._pull.note_working(self._settings.queue_url)
            self._most_polls = min(self._most_polls + 1, MAX_POLLS) if len(messages) == count else 1
            self._expected_size = sum(len(message.body) for message in messages)
            if not messages:
                next_at = asked_at + SHORTEST_EMPTY_POLL
            elif self._is_stopping:
                self._held.give_back(self._held.add(messages, asked_at, hide_for))
            else:
                self._begin(self._held.add(messages, asked_at, hide_for))
        if next_at > monotonic() and not self._is_stopping:
            await self._renewed.wait(next_at)
        self._polls, self._asked = self._polls - 1, self._asked - count
        self._changed.notify()
