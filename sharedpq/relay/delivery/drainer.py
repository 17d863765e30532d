"""Drains a queue into its destination.

A batch that fails goes back to its lane at once. So no batch stays open during a backoff, and every retry is
checked afresh against the claims, the limits and the commit.
"""

import asyncio
import functools
from dataclasses import dataclass

from sharedpq.base.tasks import Tasks, earliest, monotonic
from sharedpq.base.units import KB
from sharedpq.contracts.destination import Cause, Policy
from sharedpq.format.block import Limits, count_of, size_of
from sharedpq.format.spans import Spans
from sharedpq.queue.batch import Batch
from sharedpq.queue.context import Context
from sharedpq.queue.queue import Queue
from sharedpq.relay.delivery.attempts import Attempts
from sharedpq.relay.delivery.client import Purpose
from sharedpq.relay.delivery.health import Health
from sharedpq.relay.delivery.hold import HoldState
from sharedpq.relay.delivery.judge import Judge
from sharedpq.relay.delivery.memory import SendingMemory
from sharedpq.relay.delivery.postponed import Postponements
from sharedpq.relay.delivery.progress import SendProgress
from sharedpq.relay.delivery.sender import Sender
from sharedpq.relay.delivery.sizing import formatted_size
from sharedpq.relay.delivery.slots import Slots
from sharedpq.relay.delivery.suspects import SuspectRetries

MAX_PROBED = 10_000
SMALL_BATCH = 64 * KB
LINGER = 0.02  # So that a queue that keeps up does not make a request for every write.


@dataclass(frozen=True)
class Parts:
    """The parts of a destination that the drainer works with."""

    queue: Queue
    health: Health
    judge: Judge
    slots: Slots
    memory: SendingMemory
    sender: Sender


class Drainer:
    def __init__(self, parts: Parts, context: Context, tasks: Tasks) -> None:
        self._queue, self._health, self._judge = parts.queue, parts.health, parts.judge
        self._slots, self._memory, self._sender = parts.slots, parts.memory, parts.sender
        self._rng, self._tasks = context.rng, tasks
        self._attempts = Attempts(parts.queue, parts.health, parts.judge, parts.sender)
        self._suspects = SuspectRetries(parts.queue, parts.health)
        self.postponements = Postponements(context, parts.queue, parts.health, self._attempts)
        self._probed: dict[str, Spans] = {}
        self._probe_depth = 0.0  # Of the next probe. It stays the same while that event's segment is read.
        self._probes_next = False
        self._hold_state = HoldState.OFF
        self.note_new_settings()

    def note_new_settings(self) -> None:
        settings = self._health.settings
        self._is_strict = settings.queue.strict_ordering
        # Under any other policy the queue must run empty before events may pass it by again, so it never lingers.
        self._linger = LINGER if settings.policy is Policy.ALWAYS_QUEUE else 0
        self._suspects.retry_now()
        self.postponements.retry_now()

    async def run(self) -> None:
        while True:
            # A sender that waits for a slot goes before the backlog.
            size = self._memory.affordable_size() if self._slots.is_free and not self._slots.waiters else 0
            suspect = self._suspects.take() if size else None
            if batch := suspect or (self._take(size) if size else None):
                self._begin(batch, size, is_suspect=batch is suspect)
                await asyncio.sleep(self._linger if batch is not suspect and self._is_ahead(batch, size) else 0)
            else:
                due_at = self._suspects.due_at
                wake_at = earliest(self._slots.free_at, due_at if due_at and due_at > monotonic() else None)
                await self._queue.wait_for_events(wake_at)

    def _is_ahead(self, batch: Batch, size: int) -> bool:
        """Whether the batch had room to spare, and is small or all that its queue has. A backlog gets no pause."""
        events, taken = count_of(batch.blocks), size_of(batch.blocks)
        if events >= self._health.settings.batch.max_events or taken >= size // 2:
            return False
        return taken < SMALL_BATCH or events >= sum(lane.index.events for lane in self._queue.lanes.values())

    def _take(self, size: int) -> Batch | None:
        """Take a probe while only other events can show whether the receiver takes any, and otherwise a batch."""
        state, settings = self._health.hold.state, self._health.settings
        is_searching = self._judge.is_at_one_event and not (self._is_strict or settings.refuses_late_events)
        if state is not self._hold_state or (state is HoldState.OFF and not is_searching):
            self._probed, self._probe_depth, self._hold_state = {}, 0.0, state
        if state is not HoldState.OFF or (is_searching and self._probes_next):
            batch = self._take_probe(spread=state is not HoldState.ON)
        else:
            batch = self._queue.take_now(Limits(settings.batch.max_events, size))
        if batch:
            self._probes_next = not self._probes_next  # The oldest event is still tried every other time.
        return batch

    def _take_probe(self, *, spread: bool) -> Batch | None:
        """Take the newest event that has not been tried. With `spread`, every other one comes from a random place."""
        if sum(map(len, self._probed.values())) >= MAX_PROBED:
            self._probed.clear()
        if batch := self._queue.out_of_turn.take_probe(self._probed, self._probe_depth):
            self._probe_depth = self._rng.random() if spread and not self._probe_depth else 0.0
        return batch

    def _begin(self, batch: Batch, size: int, *, is_suspect: bool) -> None:
        if is_suspect:
            purpose = Purpose.BATCH if self._is_strict else Purpose.SET_ASIDE
        else:
            purpose = Purpose.BATCH if self._suspects.has_room else Purpose.IN_PLACE
            self._suspects.note_other_try()
        self._slots.acquire()
        postpones = not self._is_strict and self._queue.admission.takes_moved
        postpone = functools.partial(self.postponements.postpone, batch) if postpones else None
        max_formatted = self._memory.reserve(batch, batch.blocks, size)
        progress = SendProgress(batch.blocks, batch, purpose, max_formatted, postpone)
        self._tasks.spawn(self._deliver(batch, progress, size, is_suspect=is_suspect))

    async def _deliver(self, batch: Batch, progress: SendProgress, size: int, *, is_suspect: bool) -> None:
        try:
            await self._memory.wait_if_oversized(batch, batch.blocks, size)
            fits_at_once = formatted_size(batch.blocks) <= progress.max_formatted
            await self._sender.send(progress, side_by_side=fits_at_once and not self._is_strict)
            await self._deal_with_failures(batch, progress, is_suspect=is_suspect)
        finally:
            if is_suspect:
                self._suspects.note_end(is_finished=batch.is_finished)
            batch.close()
            self._memory.release(batch)
            self._slots.release()

    async def _deal_with_failures(self, batch: Batch, progress: SendProgress, *, is_suspect: bool) -> None:
        for event, _ in progress.suspects:
            batch.suspect(event)
        if progress.suspects:
            self._suspects.note_new()
            event, failure = progress.suspects[-1]
            self._health.note_stuck(event.ids()[0], failure, others=self._queue.suspects - 1)
        for event, failure in progress.suspects:
            await self._attempts.count(batch, [event], failure, was_alone=True)
        if (last := progress.failure) and (waiting := progress.unsent) and not self._health.is_probing:
            alone = progress.failed_alone
            was_alone = alone is not None and alone.span.first == waiting[0].first and alone.run == waiting[0].run
            # In an outage every event fails alone. Only one that holds up its lane is worth naming then.
            may_be_at_fault = is_suspect or (self._is_strict and self._judge.is_at_one_event)
            if alone and may_be_at_fault and last.cause is not Cause.UNREACHED:
                self._health.note_stuck(alone.ids()[0], last, others=max(0, self._queue.suspects - 1), lasts=is_suspect)
            await self._attempts.count(batch, waiting, last, was_alone=was_alone)
