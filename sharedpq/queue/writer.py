"""Group commit into a node's own lane.

Offsets are given out once and never again, even after a failed write, which may still land. Several segments
may be on their way at once, but they settle in order, and a caller hears "stored" only after that.

If events may pass the queue by, a write that fails or hangs is given up with all the unsettled ones. So the durable
part of any request is its head, and the rest can be sent after that without breaking its order.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from sharedpq.base.errors import Error, StoreUnavailable
from sharedpq.base.tasks import Tasks, backoff, monotonic
from sharedpq.base.units import KB, format_duration
from sharedpq.format.block import BLOCK_SIZE, Block, size_of
from sharedpq.format.names import Span
from sharedpq.format.segment import MAX_HEADER_BYTES, encode
from sharedpq.queue.context import Context
from sharedpq.queue.ids import Series
from sharedpq.queue.lane.lane import Lane
from sharedpq.queue.outage import GivenUp, Outage
from sharedpq.queue.pending_segment import PendingSegment, Stage
from sharedpq.queue.settings import SEGMENT_SIZE, QueueSettings
from sharedpq.queue.waiting_senders import WaitingSenders
from sharedpq.queue.write_gate import is_outage
from sharedpq.store.contract import NoSpace

TICK = 0.1  # Waiters check their deadlines this often. A timer for each would cost more than its share of the write.
HUNG_AFTER = 3.0
MAX_WRITES = 16
MAX_PART_FILLED_WRITES = 2  # With no flush interval, events gather in the open segment while these are written.
GROWTH_PAUSE = 1.0  # After the buffer was full. Many small writes at once empty it faster than two large ones.
SMALL_SEGMENT = 64 * KB  # Below this, a write costs about the same whatever it holds.


class Writer:
    """A pending segment is first open, then full and waiting for its turn, and then being written."""

    def __init__(
        self,
        context: Context,
        lane: Lane,
        settings: QueueSettings,
        outage: Outage,
        on_settled: Callable[[PendingSegment], None],
    ) -> None:
        self._context, self._lane = context, lane
        self.reconfigure(settings)
        self._outage, self._on_settled = outage, on_settled
        self.offsets = context.ids.counter(lane.id.queue, Series.OFFSETS)
        self._open: PendingSegment | None = None
        self._full: deque[PendingSegment] = deque()
        self._writing: deque[PendingSegment] = deque()
        self._writes: dict[PendingSegment, asyncio.Task[None]] = {}
        self._next_flush = float("-inf")
        self._grows_from = float("-inf")
        self._timer: asyncio.TimerHandle | None = None
        self._tick: asyncio.TimerHandle | None = None
        self._starting = False
        self._senders = WaitingSenders()
        self._stall: Error | None = None  # The latest failure of a write that is being repeated.
        self._tasks = Tasks(context.tasks)

    @property
    def unsettled(self) -> list[PendingSegment]:
        return [*self._writing, *self._full, *([self._open] if self._open else [])]

    def append(
        self,
        blocks: Sequence[Block],
        *,
        retry_until_stored: bool = False,
        renewed: bool = False,
        is_moved: bool = False,
        sender_waits: bool = False,
    ) -> list[PendingSegment]:
        """Give the events their offsets, and return the segments to wait for."""
        if blocks:
            self._senders.note_request(monotonic(), self._interval)
        unsettled: dict[PendingSegment, None] = {}
        todo, left = [*reversed(blocks)], size_of(blocks)
        limit, now = self._size_limit(left), self._context.now()
        while todo:
            if len((block := todo.pop()).data) > BLOCK_SIZE and block.count > 1:
                todo += reversed([*block.chunks(BLOCK_SIZE)])
                continue
            pending = self._open = self._open or PendingSegment(self.offsets.next)
            if len(block.data) > (room := limit - pending.size):
                # Cut the block only if that fills a useful part of the segment. An oversized event goes in alone.
                # A cut copies the block, once for each queue, so a long request is cut only where it must be.
                is_worth_it = room > limit // 10 and (left < limit or len(block.data) > limit // 4)
                head = next(block.chunks(room)) if is_worth_it else block
                if len(head.data) > room and pending.blocks:
                    todo.append(block)
                    self._seal()
                    continue
                todo += [block.slice(head.count, block.count)] if head.count < block.count else []
                block = head
            placed = replace(block, run=self._context.run, first=self.offsets.take(block.count), time=block.time or now)
            pending.add(placed, retry_until_stored=retry_until_stored, renewed=renewed, is_moved=is_moved)
            unsettled[pending] = None
            left -= len(block.data)
            if not todo:
                pending.end_request(sender_waits=sender_waits)
            if limit - pending.size <= limit // 32 or pending.header_bytes > MAX_HEADER_BYTES // 2:
                self._seal()
        if self._follows_senders and self._senders.all_are_waiting and self._is_worth_hurrying():
            self._seal()
        self._start_soon()  # Not at once: other callers in this turn of the loop can share the write.
        return list(unsettled)

    async def wait(self, unsettled: Iterable[PendingSegment], deadline: float | None) -> None:
        """Return once all the segments are durable, or raise StoreUnavailable."""
        stall = self._stall
        for pending in unsettled:
            while pending.stage is not Stage.SETTLED:
                if self._stall is not stall and self._stall:
                    raise StoreUnavailable(str(self._stall))
                if deadline is not None and monotonic() >= deadline:
                    raise StoreUnavailable(f"{self._context.store.url} did not confirm the write in time")
                if deadline is not None and not self._tick:
                    self._tick = asyncio.get_running_loop().call_later(TICK, self._check_time)
                await pending.changed.wait()
            if isinstance(pending.error, GivenUp):
                raise GivenUp(str(pending.error), Span(self._context.run, pending.first, pending.end))
            if pending.error:
                raise StoreUnavailable(str(pending.error))

    def reconfigure(self, settings: QueueSettings) -> None:
        """Copy the values, since the settings work most of them out anew each time, and every request needs them."""
        self._codec, self._interval = settings.codec, settings.flush_interval or 0
        self._follows_senders, self._buffer_size = settings.follows_senders, settings.buffer_size
        self._usual_size, self._grown_size = settings.usual_segment_size, settings.grown_segment_size

    def hurry(self) -> None:
        """Write the part-filled segment without waiting for the flush interval."""
        self._seal()
        self._start_soon()

    async def close(self) -> None:
        for pending in self._take_unsettled():
            pending.end_write(StoreUnavailable("the node stopped before the write was confirmed"))
            pending.settle()
        await self._tasks.cancel()

    def _size_limit(self, arriving: int) -> int:
        """Return the size at which to close a segment. No sender should wait for memory while one grows."""
        if self._grown_size == self._usual_size:
            return self._usual_size
        share, own = self._context.memory.writing, arriving + sum(x.size for x in self.unsettled)
        if own + arriving > self._buffer_size:  # Another such request would have to wait.
            self._grows_from = monotonic() + GROWTH_PAUSE
        if self._senders.has_group or monotonic() < self._grows_from:
            return self._usual_size
        part = share.limit // 2 * own // max(share.used, 1)  # The queues divide half of the share by their use of it.
        return max(self._usual_size, min(self._grown_size, part))

    def _is_worth_hurrying(self) -> bool:
        """A stream always comes back at once, with whatever it has. So only its large requests are hurried."""
        unsettled = self.unsettled
        return all(x.is_from_waiting_senders for x in unsettled) or sum(x.size for x in unsettled) >= SEGMENT_SIZE

    def _take_unsettled(self) -> list[PendingSegment]:
        unsettled, self._open, self._senders = self.unsettled, None, WaitingSenders()
        self._full.clear()
        self._writing.clear()
        return unsettled

    def _give_up(self, reason: str) -> None:
        while self._writes:
            self._writes.popitem()[1].cancel()
        for pending in self._take_unsettled():
            pending.end_write(GivenUp(reason))
            self._on_settled(pending)
            pending.settle()

    def _check_time(self) -> None:
        is_hung = self._writing and monotonic() >= self._writing[0].begun_at + HUNG_AFTER
        if is_hung and self._outage.is_better_than_waiting:
            reason = f"{self._context.store.url} did not confirm a write within {format_duration(HUNG_AFTER)}"
            self._context.write_gate.note_write(StoreUnavailable(reason))
            self._give_up(reason)
        self._wake_all()

    def _wake_all(self) -> None:
        if self._tick:
            self._tick.cancel()
            self._tick = None
        for pending in self.unsettled:
            pending.changed.notify()

    def _seal(self) -> None:
        if self._open:
            self._full.append(self._open)
            self._open = None

    def _start_soon(self) -> None:
        if not self._starting:
            self._starting = True
            asyncio.get_running_loop().call_soon(self._start)

    def _start(self) -> None:
        self._starting = False
        if self._timer:
            self._timer.cancel()
        while len(self._writing) < (MAX_WRITES if self._lane.role.allows_parallel_writes else 1):
            if not self._full:
                if not self._open or (due_at := self._due_at(self._open)) is None:
                    return
                if (delay := due_at - monotonic()) > 0.001:
                    self._timer = asyncio.get_running_loop().call_later(delay, self._start)
                    return
                self._seal()
            self._next_flush = monotonic() + self._interval
            self._writing.append(pending := self._full.popleft())
            pending.begin_write()
            self._writes[pending] = self._tasks.spawn(self._write(pending))

    def _due_at(self, part_filled: PendingSegment) -> float | None:
        """Return when it may be written, or None if another write must end first."""
        if self._interval:
            return self._next_flush
        if self._follows_senders and part_filled.size < SMALL_SEGMENT and part_filled.is_from_waiting_senders:
            return None if self._writing else self._senders.back_by
        return None if len(self._writing) >= MAX_PART_FILLED_WRITES else self._next_flush

    async def _write(self, pending: PendingSegment) -> None:
        context, codec = self._context, self._codec
        key = f"{self._lane.folder}/{pending.prepare(context).name}"
        parts = await context.cpu.run(encode, pending.blocks, codec) if codec else encode(pending.blocks, codec)
        failures = 0
        while (error := await self._put(key, parts)) and pending.retry_until_stored:
            failures += 1
            self._stall = error
            self._wake_all()
            await asyncio.sleep(backoff(failures, 0.1, context.heartbeat, context.rng))
        del self._writes[pending]
        if is_outage(error) and self._outage.could_pass:
            self._give_up(str(error))
            return
        pending.end_write(error)
        while self._writing and self._writing[0].stage is Stage.WRITTEN:
            self._on_settled(first := self._writing.popleft())
            self._senders.note_answers(first.requests, first.begun_at, monotonic(), self._interval)
            first.settle()
        self._start()

    async def _put(self, key: str, parts: list[bytes]) -> Error | None:
        """Return the failure, if any, as a new error. The one that was raised refers to the segment's bytes."""
        gate, failure = self._context.write_gate, None
        try:
            if gate.closed_by:
                raise type(gate.closed_by)(str(gate.closed_by))
            await self._context.store.put(key, *parts)
        except StoreUnavailable as error:
            failure = (NoSpace if isinstance(error, NoSpace) else StoreUnavailable)(str(error))
        gate.note_write(failure)
        return failure
