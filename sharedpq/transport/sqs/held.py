"""The messages that a consumer has received: each is kept invisible until it is deleted or given back."""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import Enum

from sharedpq.base.tasks import Signal, Tasks, monotonic
from sharedpq.transport.sqs.calls import BATCH, EntryFailure, Message, QueueCalls

MAX_HIDDEN = 12 * 3600 - 30  # SQS refuses to hide a message past 12 hours from its receipt. A request takes time too.
MAX_CALLS = 8
RETRY_INITIAL, RETRY_LIMIT = 0.25, 30.0
OVERHEAD = 1500  # The memory of a message besides its body.


class Step(Enum):
    EXTEND = "keep a message invisible"
    DELETE = "delete a message whose events are safe"
    GIVE_BACK = "give a message back"


class _Entry:
    """It is *in use* until it has a `last_step`. Only one request is about it at a time, so none overtakes another."""

    def __init__(self, message: Message, asked_at: float, hidden_for: int) -> None:
        self.id, self.size = message.id, len(message.body) + OVERHEAD
        self.last_step: Step | None = None
        self._last_step_at, self._delay = math.inf, 0
        self._failures = dict.fromkeys(Step, 0)
        self._is_busy = False
        self.renew(message.receipt, asked_at, hidden_for)

    def renew(self, receipt: str, asked_at: float, hidden_for: int) -> None:
        self.receipt, self._hidden_at_most_until = receipt, asked_at + MAX_HIDDEN
        self._hidden_until, self._extend_at = asked_at + hidden_for, asked_at + hidden_for / 2

    def end_with(self, step: Step, delay: int = 0) -> None:
        self.last_step, self._last_step_at, self._delay = step, 0, delay
        if step is Step.GIVE_BACK:
            self._extend_at = math.inf

    @property
    def due_at(self) -> float:
        return math.inf if self._is_busy else min(self._extend_at, self._last_step_at)

    def step_at(self, now: float) -> Step:
        """A deletion that has been failing takes turns with the extensions, so that the message does not repeat."""
        is_turn = self._last_step_at <= now and (self._last_step_at < self._extend_at or self._failures[Step.EXTEND])
        return self.last_step if self.last_step and is_turn else Step.EXTEND

    def seconds_for(self, step: Step, hide_for: int, now: float) -> int:
        wanted = hide_for if step is Step.EXTEND else self._delay
        return max(0, min(wanted, int(self._hidden_at_most_until - now)))

    def note_asked(self) -> None:
        self._is_busy = True

    def note_answered(self) -> None:
        self._is_busy = False

    def note_extended(self, asked_at: float, seconds: int) -> None:
        self._hidden_until, self._failures[Step.EXTEND] = asked_at + seconds, 0
        is_last = self._hidden_until + 1 > self._hidden_at_most_until
        self._extend_at = self._hidden_until if is_last else asked_at + seconds / 2

    def stop_extending(self) -> None:
        self._extend_at = math.inf

    def retry(self, step: Step, now: float) -> bool:
        """Plan another attempt, and return whether there is a point in one."""
        self._failures[step] += 1
        wait = min(RETRY_INITIAL * 2.0 ** min(self._failures[step] - 1, 20), RETRY_LIMIT)
        if step is Step.EXTEND:
            is_hidden = now < self._hidden_until  # While it is, several attempts must fit in the time that is left.
            self._extend_at = now + (
                min(wait, max(RETRY_INITIAL, (self._hidden_until - now) / 3)) if is_hidden else wait
            )
            return True
        self._last_step_at = now + wait
        return now < (self._hidden_at_most_until if step is Step.DELETE else self._hidden_until)


class HeldMessages:
    def __init__(
        self, calls: QueueCalls, hide_for: Callable[[], int], warn: Callable[[str, str], None], tasks: Tasks
    ) -> None:
        self.size = 0
        self.changed = Signal()
        self._calls, self._hide_for, self._warn, self._tasks = calls, hide_for, warn, tasks
        self._entries: dict[str, _Entry] = {}
        self._calls_in_flight = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, messages: Iterable[Message], asked_at: float, hidden_for: int) -> list[Message]:
        """Return those that must be passed on. Of one that is held already, only the new receipt is kept."""
        new = []
        for message in messages:
            entry = self._entries.get(message.id)
            if entry and entry.last_step is not Step.GIVE_BACK:
                entry.renew(message.receipt, asked_at, hidden_for)
                continue
            if entry:
                self._forget(entry)
            entry = self._entries[message.id] = _Entry(message, asked_at, hidden_for)
            self.size += entry.size
            new.append(message)
        self.changed.notify()
        return new

    def delete(self, messages: Iterable[Message]) -> None:
        """Call this only once all their events are safe."""
        for message in messages:
            self._entries[message.id].end_with(Step.DELETE)
        self.changed.notify()

    def give_back(self, messages: Iterable[Message], delay: int = 0) -> None:
        for message in messages:
            self._entries[message.id].end_with(Step.GIVE_BACK, delay)
        self.changed.notify()

    def give_back_the_rest(self) -> None:
        for entry in self._entries.values():
            if not entry.last_step:
                entry.end_with(Step.GIVE_BACK)
        self.changed.notify()

    async def run(self) -> None:
        """Make each request when it is due, until cancelled."""
        while True:
            if self._calls_in_flight < MAX_CALLS:
                self._start_calls(monotonic())
            has_room = self._calls_in_flight < MAX_CALLS
            due_at = min([entry.due_at for entry in self._entries.values()] if has_room else (), default=math.inf)
            await self.changed.wait(None if due_at == math.inf else due_at)

    def _start_calls(self, now: float) -> None:
        due: dict[Step, list[_Entry]] = {step: [] for step in Step}
        for entry in [entry for entry in self._entries.values() if entry.due_at <= now]:
            step = entry.step_at(now)
            if step is Step.EXTEND and not entry.seconds_for(step, 1, now):
                entry.stop_extending()
                self._warn(
                    "hidden_too_long", "has held a message for SQS's limit of 12 hours, so its events can repeat"
                )
            else:
                due[step].append(entry)
        for step, entries in due.items():
            for start in range(0, len(entries), BATCH)[: MAX_CALLS - self._calls_in_flight]:
                for entry in (batch := entries[start : start + BATCH]):
                    entry.note_asked()
                self._calls_in_flight += 1
                self._tasks.spawn(self._call(step, batch))

    async def _call(self, step: Step, entries: Sequence[_Entry]) -> None:
        asked_at = monotonic()
        changes = [(entry.receipt, entry.seconds_for(step, self._hide_for(), asked_at)) for entry in entries]
        receipts = [receipt for receipt, _ in changes]
        failures = await (self._calls.delete(receipts) if step is Step.DELETE else self._calls.hide(changes))
        for entry, (receipt, seconds), failure in zip(entries, changes, failures, strict=True):
            entry.note_answered()
            if entry.receipt != receipt:
                continue  # A request with an old receipt can succeed and do nothing, so it is still to be made.
            if failure:
                self._note_failure(entry, step, failure)
            elif step is Step.EXTEND:
                entry.note_extended(asked_at, seconds)
            else:
                self._forget(entry)
        self._calls_in_flight -= 1
        self.changed.notify()

    def _note_failure(self, entry: _Entry, step: Step, failure: EntryFailure) -> None:
        tries_again = not failure.is_final and entry.retry(step, monotonic())
        outcome = "it tries again" if tries_again else "SQS will deliver it again"
        self._warn(f"cannot_{step.name.lower()}", f"cannot {step.value}: {failure.cause}; {outcome}")
        if not tries_again and step is Step.EXTEND:
            entry.stop_extending()
        elif not tries_again:
            self._forget(entry)

    def _forget(self, entry: _Entry) -> None:
        if self._entries.get(entry.id) is entry:
            self.size -= self._entries.pop(entry.id).size
