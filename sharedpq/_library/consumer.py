"""Handing a queue's events to a program, and handing out again those that it fails.

A batch that is taken from a lane stays open there until all its events are decided, and its parts are retried from
memory. So under strict ordering the lane waits for them, and otherwise the rest flows. Nothing here is stored: after a
crash the events come back at once, with no attempts counted.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection

from msgspec.structs import replace

from sharedpq._library.options import LibraryQueueSettings
from sharedpq._library.parts import OpenBatch, Part, RetryBuffer
from sharedpq.base.bounded import remember
from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.tasks import Cooldown, Tasks, earliest, monotonic
from sharedpq.base.text import printable
from sharedpq.base.units import format_duration, plural
from sharedpq.fleet.leases import read_leases
from sharedpq.format.block import Limits, count_of
from sharedpq.node.consumer_health import ConsumerHealth
from sharedpq.node.node import Node
from sharedpq.queue.queue import Queue

log = logging.getLogger("sharedpq")
LONGEST_BACKOFF = 60.0
MAX_REMEMBERED = 1000
SWEEP_INTERVAL = 1.0


class Consumer:
    def __init__(
        self, node: Node, queue: Queue, settings: LibraryQueueSettings, health: ConsumerHealth, retries: RetryBuffer
    ) -> None:
        self._node, self._queue, self._settings, self._health = node, queue, settings, health
        self._tasks, self._warnings = Tasks(node.context.tasks), Cooldown()
        self._out: dict[Part, asyncio.TimerHandle] = {}  # Each with the timer of its `ack_timeout`.
        self._retries, self._waiting = retries, retries.add_queue()
        # By its first event's id, the length and the failures of a part that had to go back to its lane. Without this,
        # two consumers that both hang on one event would pass it to and fro for ever.
        self._remembered: dict[str, tuple[int, int]] = {}
        self._askers = 0
        self._sweeping: asyncio.Task[None] | None = None
        self._yielding: asyncio.Task[None] | None = None

    async def take(self, max_events: int, deadline: float) -> Part | None:
        """Return the next part, or None at the deadline or once the node is stopping."""
        self._stop_yielding()
        self._node.consume(self._queue)
        self._askers += 1
        try:
            while not (part := self._take_now(max_events)):
                if monotonic() >= deadline or self._node.shutdown:
                    return None
                due_at = self._waiting.next_due_at
                await self._queue.wait_for_events(earliest(deadline, due_at if due_at > monotonic() else None))
        finally:
            self._askers -= 1
        self._start_timer(part)
        return part

    def ack(self, part: Part) -> None:
        part.batch.delivered(part.blocks)
        self._health.note_success()
        self._end_decided(part, was_out=self._call_in(part))

    async def nack(self, part: Part, delay: float | None, cause: str) -> None:
        if self._call_in(part) and (writing := self._fail(part, delay, cause)):
            await asyncio.wait([writing])

    def give_back(self, part: Part) -> None:
        """Hand the events out again with no attempt counted, since the program has not failed them."""
        if not self._call_in(part):
            return
        if part.source.holds > 1 and part.blocks:  # The lane would not have them back until the other parts end.
            self._wait(part, 0)
        else:
            self._drop(part)

    def extend(self, part: Part) -> bool:
        if is_out := self._call_in(part):
            self._start_timer(part)
        return is_out

    async def reject(self, part: Part, reason: str) -> None:
        was_out = self._call_in(part)
        try:
            await part.batch.dead_letter([replace(block, reason=reason) for block in part.blocks])
        finally:
            self._end_decided(part, was_out=was_out)

    async def reject_some(self, part: Part, ids: Collection[str], reason: str) -> None:
        """Take these events out of the part, which stays as it is for the rest."""
        letters = [replace(block, reason=reason) for block in part.remove(ids)]
        part.source.hold()
        try:
            await part.batch.dead_letter(letters)
        finally:
            part.source.let_go()

    def give_all_back(self) -> None:
        self._stop_yielding()
        for part in list(self._out):
            self.give_back(part)
        self._drop_waiting(lambda part: True)

    async def close(self) -> None:
        await self._tasks.cancel()

    def _take_now(self, max_events: int) -> Part | None:
        if part := self._next_due():
            return self._cut(part, max_events)
        size = self._retries.batch_size_for(self._waiting)
        if not (size and (batch := self._queue.take_now(Limits(max_events, size)))):
            return None
        part = Part(OpenBatch(batch), batch.hand_over_blocks())
        if self._remembered and (known := self._remembered.pop(part.first_id, None)):
            return Part(part.source, self._cut(part, known[0]).blocks, failures=known[1])
        return part

    def _next_due(self) -> Part | None:
        while self._waiting.next_due_at <= monotonic():
            if self._is_needless(self._waiting.first):
                self._drop(self._waiting.pop())
            elif self._queue.is_sending and not self._waiting.first.batch.lane.is_overdue:
                return self._waiting.pop()
            else:
                break
        return None

    def _cut(self, part: Part, count: int, due_at: float = 0) -> Part:
        """Keep the first events in the part, and let any others wait as another."""
        if (rest := part.cut(count)) and part.batch.lane.is_strict:
            part.source.put_behind(rest)
        elif rest:
            self._wait(rest, due_at)
        return part

    def _fail(self, part: Part, delay: float | None, cause: str) -> "asyncio.Task[None] | None":
        """Count an attempt. If it was the last, return the task that writes the dead letter."""
        most, backoff, count = self._settings.max_attempts, self._settings.retry_backoff, count_of(part.blocks)
        is_halved = bool(most) and count > 1
        again = Part(part.source, part.blocks, 0 if is_halved else part.failures + 1)
        if most and again.failures >= most and count:
            return self._tasks.spawn(
                self._give_up(again, f"it failed {plural(most, 'attempt')} alone; the last: {cause}")
            )
        if delay is None:
            delay = min(backoff * 2.0 ** min(max(again.failures - 1, 0), 40), max(backoff, LONGEST_BACKOFF))
        if count and (most or delay or part.source.holds > 1):
            due_at = monotonic() + delay
            self._wait(self._cut(again, count // 2 if is_halved else count, due_at), due_at)
        else:
            self._end(part)
        return None

    async def _give_up(self, part: Part, reason: str) -> None:
        name, id = self._queue.name, part.first_id
        try:
            await part.batch.dead_letter([replace(block, reason=reason) for block in part.blocks])
            if self._warnings.allows("dead"):
                log.warning("queue %s keeps event %s as a dead letter: %s", name, id, printable(reason, 500))
        except StoreUnavailable as error:
            log.warning("queue %s passes over event %s for now, as its dead letter is not stored: %s", name, id, error)
        finally:
            self._end(part)

    def _wait(self, part: Part, due_at: float) -> None:
        self._waiting.add(part, due_at)
        self._queue.changed.notify()
        if not self._sweeping or self._sweeping.done():
            self._sweeping = self._tasks.spawn(self._keep_sweeping())

    async def _keep_sweeping(self) -> None:
        """A lane's next owner, and a pause, wait for its open batches. So a long delay must not keep one open."""
        while self._waiting:
            await asyncio.sleep(SWEEP_INTERVAL)
            self._drop_waiting(self._is_needless)

    def _is_needless(self, part: Part) -> bool:
        batch = part.batch
        is_sendable = batch.lane.draining and not (self._queue.is_paused or self._node.shutdown)
        return not (is_sendable and batch.has_unfinished(part.blocks))

    def _drop_waiting(self, is_dropped: Callable[[Part], bool]) -> None:
        for part in self._waiting.remove(is_dropped):
            self._drop(part)

    def _drop(self, part: Part) -> None:
        """Leave a part's events to their lane, with those that must follow them."""
        if self._settings.max_attempts and part.batch.has_unfinished(part.blocks):
            remember(self._remembered, part.first_id, (count_of(part.blocks), part.failures), MAX_REMEMBERED)
        part.source.drop_behind()
        self._end(part)

    def _end_decided(self, part: Part, *, was_out: bool) -> None:
        if was_out:
            self._end(part)
        else:  # It had timed out, so its events may be waiting for a retry.
            self._drop_waiting(self._is_needless)
            self._queue.changed.notify()

    def _end(self, part: Part) -> None:
        if following := part.source.take_next():
            self._wait(following, 0)
        part.source.let_go()

    def _start_timer(self, part: Part) -> None:
        self._out[part] = asyncio.get_running_loop().call_later(self._settings.ack_timeout, self._time_out, part)

    def _call_in(self, part: Part) -> bool:
        """End a part's time with the program. Return whether it was out."""
        if timer := self._out.pop(part, None):
            timer.cancel()
        return timer is not None

    def _time_out(self, part: Part) -> None:
        self._call_in(part)
        name, late = self._queue.name, f"not decided within ack_timeout ({format_duration(self._settings.ack_timeout)})"
        if self._warnings.allows("timeout"):
            text = "a batch of %s in queue %s was %s, and is handed out again"
            log.warning(text, plural(count_of(part.blocks), "event"), name, late, extra={"event": "ack_timeout"})
        self._fail(part, None, f"it was {late}")
        if not (self._askers or self._yielding):
            self._yielding = self._tasks.spawn(self._yield_lanes())

    def _stop_yielding(self) -> None:
        if self._yielding:
            self._yielding.cancel()
            self._yielding = None

    async def _yield_lanes(self) -> None:
        """The program may hang while its node's heartbeats go on. Its next `get` cancels this, and consumes again."""
        while True:
            with contextlib.suppress(StoreUnavailable):
                if not self._out and await self._has_other_consumer():
                    break
            await asyncio.sleep(self._node.context.heartbeat)
        self._drop_waiting(lambda part: True)
        await self._node.stop_consuming(self._queue)
        self._node.announce_queues()
        text = "queue %s is left to other consumers until this program asks for events again"
        log.warning(text, self._queue.name, extra={"event": "yielded", "queue": self._queue.name})

    async def _has_other_consumer(self) -> bool:
        context = self._node.context
        now, leases = await context.store.now(), await read_leases(context.store, context.threshold)
        return any(x.run.node != context.node and x.run.adopts and x.run.drains(self._queue.name, now) for x in leases)
