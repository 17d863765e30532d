"""One request's events on their way into a source's queue, or past it."""

from collections.abc import Sequence

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.tasks import monotonic
from sharedpq.contracts.source import Receipt
from sharedpq.format.block import Block, count_of, size_of
from sharedpq.queue.outage import GivenUp
from sharedpq.queue.queue import Queue
from sharedpq.relay.delivery.direct import IdAssigner
from sharedpq.relay.intake.branch import OUTAGE_POLL
from sharedpq.relay.intake.fan_out import FanOut, Route
from sharedpq.relay.intake.given_up import WRITE_TIMEOUT, GivenUpWrites


class Entry:
    """The events are stored, or pass the queue by in a store outage. After an error it can be advanced again."""

    def __init__(
        self, queue: Queue, route: Route, ids: IdAssigner, blocks: Sequence[Block], *, is_answered: bool
    ) -> None:
        self.blocks = blocks  # Those that are not in the queue.
        self._queue, self._route, self._ids = queue, route, ids
        self._is_answered = is_answered
        self._events = count_of(blocks)
        self._given_up = GivenUpWrites(queue.outage)
        self._fan_out: FanOut | None = None

    def assign_ids(self) -> None:
        """If only some destinations take the events before they are queued after all, the repeats share ids."""
        self.blocks = self._ids.apply(self.blocks)

    async def advance(self, timeout: float) -> Receipt:
        deadline = monotonic() + timeout
        while (receipt := await self._try(timeout, self._given_up.extend(deadline))) is None:
            if monotonic() >= self._given_up.extend(deadline):
                raise StoreUnavailable(f"the store is down, and queue {self._queue.name} cannot be passed by")
        self._given_up.note_safe()
        return Receipt(receipt.accepted + self._events - count_of(self.blocks), receipt.dropped)

    async def _try(self, timeout: float, deadline: float) -> Receipt | None:
        queue, outage = self._queue, self._queue.outage
        if not outage.is_passing or (queue.store_is_worth_a_try and not self._route.is_up):
            return await self._store(timeout, deadline)
        if outage.has_older_events:
            await queue.changed.wait(min(deadline, monotonic() + OUTAGE_POLL))
            return None
        if self._fan_out is None:
            self.assign_ids()
            self._fan_out = FanOut(self._route, self.blocks, is_answered=self._is_answered)
        return await self._fan_out.advance(timeout)

    async def _store(self, timeout: float, deadline: float) -> Receipt | None:
        room = await self._queue.admission.reserve(size_of(self.blocks), deadline)
        try:
            written_by = monotonic() + max(timeout, WRITE_TIMEOUT)
            dropped = await self._queue.write(self.blocks, room, written_by, sender_waits=self._route.senders_wait)
        except GivenUp as error:
            left = self._given_up.take_back(self.blocks, error.span)
            if count_of(left) < count_of(self.blocks):
                self._fan_out = None
            self.blocks = left
            return None
        return Receipt(count_of(self.blocks) - dropped, dropped)
