"""Whether a queue has room for new events: in memory, under `max_size`, and in the store."""

import asyncio
from dataclasses import dataclass

from sharedpq.base.errors import Closed, QueueFull, StoreUnavailable
from sharedpq.base.tasks import monotonic
from sharedpq.base.units import format_size
from sharedpq.queue.context import Context
from sharedpq.queue.lane.lane import Lane
from sharedpq.queue.lane.listing import POLL_INTERVAL
from sharedpq.queue.settings import QueueSettings

LISTING_WAIT = 2.0  # A long backlog does not hold up intake for longer than this while it is counted.


@dataclass
class Reservation:
    """Room for one request, or else the reason why the queue's policy drops it."""

    size: int
    drop_reason: str | None = None

    def take(self) -> int:
        """Return the reserved bytes, which the caller must free in the end. Later calls return 0."""
        size, self.size = self.size, 0
        return size


class Admission:
    """Grants reservations in order of arrival, unless it is closed by the node's stop or the queue's removal."""

    def __init__(self, context: Context, lane: Lane, settings: QueueSettings) -> None:
        self.is_closed = False
        self.buffered = 0  # Reserved, or written but not yet durable.
        self._overdraft = 0  # How far past `max_size` it may go.
        self._blocked_size = 0  # Of the last request that found the queue full.
        self._context, self._lane, self._settings = context, lane, settings
        self._gate, self._share = context.write_gate, context.memory.writing
        self._line = asyncio.Lock()  # First come, first served, so that small requests cannot starve a large one.
        self._waiting = 0

    @property
    def _counted_by(self) -> float:
        """Until when a request waits for the lane's listing, which says how full the queue is."""
        return self._lane.listing.begun_at + LISTING_WAIT

    async def reserve(
        self, size: int, deadline: float | None, *, is_copy: bool = False, may_drop: bool = True
    ) -> Reservation:
        """Wait for room until the deadline, then raise QueueFull or StoreUnavailable.

        `is_copy` says that the same events have room in another queue already. They do not wait for the memory
        budget then, since their own reservations may be what fills it. Unless it `may_drop`, it waits under any policy.
        """
        if not self._waiting and (reservation := self._try(size, is_copy, may_drop)):
            return reservation
        self._waiting += 1
        first_cause = self._fullness(size)  # Room that comes too late does not make it the store's fault.
        try:
            if deadline is not None and not self._lane.listing.is_complete:
                deadline = max(deadline, self._counted_by + 0.1)
            async with asyncio.timeout_at(deadline), self._line:
                while not (reservation := self._try(size, is_copy, may_drop)):
                    await self._gate.changed.wait(monotonic() + POLL_INTERVAL / 2)
                return reservation
        except TimeoutError:
            # A request that would fit may have waited behind one that does not.
            if cause := self._fullness(max(size, self._blocked_size)) or first_cause:
                raise QueueFull(f"queue {self._lane.id.queue} is full: {self._explain(cause)}") from None
            raise StoreUnavailable(f"{self._context.store.url} is not keeping up with the writes") from None
        finally:
            self._waiting -= 1

    @property
    def takes_moved(self) -> bool:
        return not (self.is_closed or self._gate.closed_by or self._gate.is_down)

    def admit_moved(self, size: int) -> None:
        """Take events that are in the queue already, even past `max_size`: moving them is what lets it shrink."""
        if not self.takes_moved:
            raise StoreUnavailable("the node is stopping" if self.is_closed else "the store takes no writes")
        self._admit(size)

    @property
    def is_full(self) -> bool:
        """Whether the last request that found no room would still find none."""
        full = self._fullness(max(self._blocked_size, 1)) is not None
        self._blocked_size *= full
        return full

    def would_block(self, size: int) -> bool:
        return self._settings.when_full == "block" and self.is_full_for(size)

    def is_full_for(self, size: int) -> bool:
        return self._fullness(size) is not None

    def free(self, size: int) -> None:
        self.buffered -= size
        if self.buffered:
            self._share.force_charge(self, self.buffered)
        else:
            self._share.release(self)  # A charge of nothing would keep a queue that is removed in memory.
        self._gate.release(size)

    def overdraw(self, size: int) -> None:
        self._overdraft += size
        self._gate.changed.notify()

    def reconfigure(self, settings: QueueSettings) -> None:
        self._settings = settings
        self._gate.changed.notify()

    def close(self) -> None:
        self.is_closed = True
        self._gate.changed.notify()

    def reopen(self) -> None:
        self.is_closed = False

    def _try(self, size: int, is_copy: bool, may_drop: bool) -> Reservation | None:
        """Return None if the request must wait."""
        gate, lane, policy = self._gate, self._lane, self._settings.when_full if may_drop else "block"
        if self.is_closed:
            raise Closed("the node is stopping")
        if gate.closed_by and not gate.shortage:
            raise type(gate.closed_by)(str(gate.closed_by))
        if not lane.listing.is_complete and monotonic() < self._counted_by:
            return None
        cause = self._fullness(size)
        if not cause and gate.headroom <= 0:
            return None  # The store's room is being measured again.
        if cause:
            self._blocked_size = size
            if not lane.draining:
                lane.listing.refresh(POLL_INTERVAL)  # Another node drains it, and may have made room.
                if cause == "max_size" and not lane.listing.is_recent:
                    return None
            if policy == "block":
                return None
            if policy == "drop_new" or gate.closed_by:
                return Reservation(0, cause)
        if self.buffered and self.buffered + size > self._settings.buffer_size:
            return None
        if (
            not is_copy
            and gate.unwritten
            and gate.unwritten + size > max(self._share.limit, self._settings.buffer_size)
        ):
            return None
        if cause and not self._make_room(size):
            return None if self.buffered else Reservation(0, cause)
        self._admit(size)
        return Reservation(size)

    def _admit(self, size: int) -> None:
        self.buffered += size
        self._share.force_charge(self, self.buffered)
        self._gate.admit(size)

    def _fullness(self, size: int) -> str | None:
        """Return the name of the limit that the request would pass. An empty queue takes any one request."""
        used = self._lane.size + self.buffered
        limit = self._settings.max_size + self._overdraft
        return self._gate.shortage or ("max_size" if used and used + size > limit else None)

    def _make_room(self, size: int) -> bool:
        """Drop the oldest events, and return whether the request fits now."""
        if self._lane.is_overdue and self._gate.write_error:
            return False  # The store is failing, so the new events would not replace the old.
        excess = self._lane.size + self.buffered + size - self._settings.max_size
        needed = max(excess, size) if self._gate.shortage else excess
        if self._gate.shortage and self._lane.index.size < needed:
            return False
        dropped = self._lane.drop_oldest("drop_oldest", lambda _, dropped: dropped >= needed)
        return dropped >= needed or not self._fullness(size)

    def _explain(self, cause: str) -> str:
        if cause == "max_size":
            return f"it has reached max_size ({format_size(self._settings.max_size)})"
        if cause == "min_free_space":
            return "the store's free space is below store.min_free_space"
        return "the store has reached store.max_size"
