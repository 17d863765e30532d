"""A queue as one node sees it: a writer into its own lane, and every lane that it drains."""

import contextlib
from collections.abc import Callable, Sequence

from sharedpq.base.errors import Closed, StoreUnavailable
from sharedpq.base.tasks import Signal, each, earliest, monotonic
from sharedpq.base.units import MB
from sharedpq.format.block import Block, Limits, count_of, size_of
from sharedpq.format.names import Span
from sharedpq.queue.admission import Admission, Reservation
from sharedpq.queue.batch import Batch
from sharedpq.queue.context import Context
from sharedpq.queue.dead_letters import DeadLetters
from sharedpq.queue.lane.index import END, Position
from sharedpq.queue.lane.lane import Lane
from sharedpq.queue.lane.role import LaneRole
from sharedpq.queue.lane.scope import Scope
from sharedpq.queue.late_letters import LateLetters
from sharedpq.queue.out_of_turn import OutOfTurn
from sharedpq.queue.outage import GivenUp, Outage
from sharedpq.queue.pacing import Pace
from sharedpq.queue.pending_segment import PendingSegment
from sharedpq.queue.settings import QueueSettings
from sharedpq.queue.totals import Backlog, Totals
from sharedpq.queue.writer import Writer
from sharedpq_scanner.ownership import LaneId

PREFETCH_SIZE = 32 * MB
PREFETCH_LANES = 16


class Queue:
    """A queue only writes until `start_consuming`. After `stop` it takes and gives no events, and `close` ends it."""

    def __init__(self, context: Context, name: str, settings: QueueSettings, totals: Totals | None = None) -> None:
        """`totals` are those of an earlier queue of this name in the run."""
        self.name = name
        self.settings = settings
        self.totals = totals or Totals()
        self.consuming = False
        self.is_paused = False
        self.changed = Signal()
        self.dead = DeadLetters(context, name, settings.codec)
        self.late_letters = LateLetters(context, self.dead, self.totals)
        self._context = context
        self.lanes: dict[str, Lane] = {}  # By `Lane.key`. The next to be served is first.
        self.own = self.lane(context.node)
        self.admission = Admission(context, self.own, settings)
        self.outage = Outage(context, self.own, lambda: self._is_open, lambda: self._waits_from != END)
        self.writer = Writer(context, self.own, settings, self.outage, self._settled)
        self.out_of_turn = OutOfTurn(self._sendable, self._batch)
        self._pace = Pace(settings.drain_rate) if settings.drain_rate else None
        self._stopped = False
        self._asked_at = float("-inf")  # When the consumer last asked for a batch.
        self._settled_to = self.writer.offsets.next  # The offset up to which this run's writes have settled.
        self._waits_from = END  # Own events from here on wait, because older ones are still being migrated.
        self._finished_in_removed = 0
        self._has_given_up = False  # A write, since the store last came back.
        self.own.listing.ignore_from((context.run, self._settled_to))
        self.mark_as_backlog()
        context.write_gate.subscribe(self._store_changed)

    def lane(self, node: str) -> Lane:
        if node not in self.lanes:
            id = LaneId(self.name, node)
            self.lanes[node] = Lane(self._context, id, self.settings, self.totals, self._notify, Scope())
        return self.lanes[node]

    def borrow(self, node: str, tag: str, span: Span) -> Lane:
        """Add the range of another node's lane that the loan with this tag gives."""
        lane = Lane(self._context, LaneId(self.name, node), self.settings, self.totals, self._notify, Scope(tag, span))
        self.lanes[lane.key] = lane
        return lane

    def has_asked_since(self, moment: float) -> bool:
        """Whether the consumer is at work. A program may have stopped asking for events."""
        return self._asked_at >= moment or self.has_open_batches

    def backlog(self) -> Backlog:
        """Return what this node has to send."""
        return Backlog.total(lane.index.backlog() for lane in self.lanes.values() if lane.draining)

    def owned_backlogs(self) -> dict[str, Backlog]:
        """Return the lanes that this node owns and drains, by their writers.

        A loan counts here until it ends, and never for its borrower. So a sum over the nodes has each event once.
        """
        owned = [lane for lane in self.lanes.values() if lane.draining and not lane.scope.borrowed]
        return {lane.id.node: Backlog.total([lane.index.backlog(), lane.scope.away]) for lane in owned}

    @property
    def saturation(self) -> float:
        return self.own.size / self.settings.max_size

    @property
    def finished_size(self) -> int:
        return self._finished_in_removed + sum(lane.finished_size for lane in self.lanes.values())

    async def put(self, blocks: Sequence[Block], deadline: float | None = None, *, wait: bool = True) -> int:
        """Store the events, and return how many of them a drop policy discarded instead."""
        return await self.write(blocks, await self.admission.reserve(size_of(blocks), deadline), deadline, wait=wait)

    async def write(
        self,
        blocks: Sequence[Block],
        reservation: Reservation,
        deadline: float | None = None,
        *,
        wait: bool = True,
        renewed: bool = False,
        sender_waits: bool = False,
    ) -> int:
        """Like `put`, with room that is already reserved. If this raises GivenUp, see `Outage.not_stored`.

        `sender_waits` says that their sender gathers no further events until it has its answer.
        """
        if self._stopped:
            self.cancel(reservation)
            raise Closed("the node is stopping")
        if reservation.drop_reason:
            return self.drop(blocks, reservation.drop_reason)
        if self._context.write_gate.is_down and self.outage.is_better_than_waiting:
            self.cancel(reservation)
            raise GivenUp("the store is down")
        reservation.take()  # The writer now owns this reservation, and frees it when the write ends.
        first = self.writer.offsets.next
        unsettled = self.writer.append(blocks, retry_until_stored=not wait, renewed=renewed, sender_waits=sender_waits)
        try:
            if wait:
                await self.writer.wait(unsettled, deadline)
        except GivenUp as error:
            assert error.span  # It is a whole segment's, which may begin with the events of other requests.
            span = Span(error.span.run, max(first, error.span.first), first + count_of(blocks))
            raise GivenUp(str(error), span) from None
        return 0

    def cancel(self, reservation: Reservation) -> None:
        """Give back room that was not used."""
        if size := reservation.take():
            self.admission.free(size)

    def drop(self, blocks: Sequence[Block], reason: str) -> int:
        """Count new events that a policy discards."""
        self.totals.count_dropped_at_intake(reason, events := count_of(blocks), size_of(blocks))
        return events

    async def flush(self, deadline: float | None = None) -> None:
        """Return once every event that was put without waiting is durable."""
        self.writer.hurry()
        await self.writer.wait([pending for pending in self.writer.unsettled if pending.retry_until_stored], deadline)

    @property
    def must_queue_new_events(self) -> bool:
        """Whether a pause or the ordering forbids new events to pass the queue by."""
        own, ordering = self.own, self.settings.ordering
        if self.is_paused or ordering == "newest_first":
            return self.is_paused
        is_waiting = own.index.events > 0 if ordering == "strict" else own.has_unblocked_events
        return is_waiting or bool(self.admission.buffered) or not own.listing.is_complete or self._waits_from != END

    @property
    def is_sending(self) -> bool:
        return self._is_open and self._context.send_permit.is_valid

    @property
    def has_open_batches(self) -> bool:
        return any(lane.open_batches for lane in self.lanes.values())

    @property
    def store_is_worth_a_try(self) -> bool:
        return self._context.write_gate.is_worth_a_write

    def may_go_on_with(self, lane: Lane) -> bool:
        """Whether an open batch of the lane may be tried again."""
        return lane.draining and (
            self._context.send_permit.is_valid or (lane is self.own and self.outage.sends_own_lane)
        )

    @property
    def is_fetching(self) -> bool:
        """Whether events may be on their way from the store."""
        return any(lane.listing.is_busy or lane.reader.is_busy for lane in self.lanes.values() if lane.draining)

    async def take(
        self, limits: Limits, deadline: float | None = None, is_ready: Callable[[Lane], bool] | None = None
    ) -> Batch | None:
        """Return the next batch, or None at the deadline or once the node is stopping."""
        while not self._stopped:
            if batch := self.take_now(limits, is_ready):
                return batch
            if deadline is not None and monotonic() >= deadline:
                break
            await self.wait_for_events(deadline)
        return None

    async def wait_for_events(self, deadline: float | None = None) -> None:
        """Return when `take_now` is worth another try."""
        if self._pace and self._pace.ready_at > monotonic():
            deadline = earliest(self._pace.ready_at, deadline)
        await self.changed.wait(deadline)

    def take_now(self, limits: Limits, is_ready: Callable[[Lane], bool] | None = None) -> Batch | None:
        """Return a batch of events that are in memory, from the lanes in turn, and start to read what follows."""
        strict, own = self.settings.strict_ordering, self.own
        lanes = [lane for lane in filter(is_ready, self._sendable()) if not (strict and lane.reader.suspects)]
        self._asked_at = monotonic()
        new_go_first, fresh_from = self.settings.ordering == "newest_first", (self._context.run, own.reader.fresh_from)
        if new_go_first and own in lanes and (blocks := own.reader.take(limits, start=fresh_from)):
            return self._batch(own, blocks)
        if self._pace:
            limits = limits._replace(events=min(limits.events, self._pace.allowance()))
        read_ahead = min(PREFETCH_SIZE, self._context.memory.caches.allowance)
        batch, loaded_lanes, loaded_size = None, 0, 0
        for lane in lanes if limits.events else ():
            if loaded_lanes >= PREFETCH_LANES or loaded_size > read_ahead:
                if not lane.open_batches:
                    lane.reader.drop_read_ahead()
                continue
            stop = END if lane is not own else fresh_from if new_go_first else self._waits_from
            has_turn = not (batch or (strict and lane.open_batches))
            has_store = not (lane is own and self.outage.sends_own_lane)
            if has_turn and (blocks := lane.reader.take(limits, stop=stop, has_store=has_store)):
                batch = self._batch(lane, blocks)
                self.lanes[lane.key] = self.lanes.pop(lane.key)
                if self._pace:
                    self._pace.spend(count_of(blocks))
            lane.reader.prefetch(read_ahead // min(len(lanes), PREFETCH_LANES))
            if lane.reader.is_loaded and not lane.open_batches:
                loaded_lanes, loaded_size = loaded_lanes + 1, loaded_size + lane.reader.loaded_size
        return batch

    def take_next(self, lane: Lane, limits: Limits) -> Batch | None:
        """Take the events that follow a lane's open batches and its suspects, if they are in memory."""
        blocks = lane.reader.take(limits) if lane in self._sendable() else []
        return self._batch(lane, blocks) if blocks else None

    @property
    def suspects(self) -> int:
        return sum(lane.reader.suspects.events for lane in self.lanes.values() if lane.draining)

    @property
    def has_other_events(self) -> bool:
        """Whether any event that is not a suspect, and does not wait behind one, is still to be sent."""
        lanes = [lane for lane in self.lanes.values() if lane.draining]
        if self.settings.strict_ordering:
            return any(lane.index.events and not lane.reader.suspects for lane in lanes)
        return any(lane.has_unblocked_events for lane in lanes)

    def mark_as_backlog(self) -> None:
        """Count everything written so far as backlog, which new events may overtake."""
        self.own.reader.mark_as_backlog(self._settled_to)

    def wait_for_migration(self, position: Position) -> None:
        """Unless new events go first, send none of the own lane from this position on. END lifts that."""
        self._waits_from = position
        self.changed.notify()

    def set_paused(self, paused: bool) -> None:
        """A paused queue takes events and gives none. Batches that are open go on."""
        self.is_paused = paused
        self.mark_as_backlog()
        self._notify()

    def note_first_contact(self) -> None:
        """The node started without its store. So its run is new, and any listing so far may be of another place."""
        self.own.listing.ignore_from((self._context.run, self._settled_to))
        self.own.listing.start_over()

    def start_consuming(self) -> None:
        self.consuming, self._asked_at = True, monotonic()

    def stop_consuming(self) -> None:
        self.consuming = False

    def reconfigure(self, settings: QueueSettings) -> None:
        """Take new settings. Writes and batches that have begun go on as they are."""
        old, self.settings = self.settings, settings
        if settings.ordering != old.ordering:
            self.mark_as_backlog()
        if settings.drain_rate != old.drain_rate:
            self._pace = Pace(settings.drain_rate) if settings.drain_rate else None
        self.dead.set_codec(settings.codec)
        self.admission.reconfigure(settings)
        self.writer.reconfigure(settings)
        for lane in self.lanes.values():
            lane.reconfigure(settings)
        self._notify()

    @property
    def is_at_rest(self) -> bool:
        """Whether the store has all that it knows, and nothing is under way, so that it can be closed at no cost."""
        is_busy = self.admission.buffered or self.has_open_batches or self.own.scope.has_loans or self.late_letters
        return len(self.lanes) == 1 and self.own.is_committed and not is_busy

    async def release(self, lane: Lane, deadline: float) -> None:
        """Stop draining a lane, let its open batches end until the deadline, and commit."""
        lane.set_role(LaneRole.NONE)
        await self.changed.until(lambda: not lane.open_batches, deadline)
        await lane.commit()

    async def remove(self, lane: Lane) -> None:
        del self.lanes[lane.key]
        self._finished_in_removed += lane.finished_size
        await lane.close()

    def stop(self) -> None:
        """Take and give no more events. Writes and batches that have begun go on."""
        self._stopped = True
        self.admission.close()
        self.writer.hurry()
        self._notify()

    async def wait_until_idle(self, deadline: float) -> None:
        """Let the writes and batches that have begun end, until the deadline."""
        await self.changed.until(lambda: not (self.writer.unsettled or self.has_open_batches), deadline)

    async def commit(self) -> None:
        async def commit(lane: Lane) -> None:
            with contextlib.suppress(StoreUnavailable):  # The next owner repeats what was not recorded.
                await lane.commit()

        await each(self.lanes.values(), commit)

    async def close(self) -> None:
        self.stop()
        self._context.write_gate.unsubscribe(self._store_changed)
        await self.writer.close()
        await self.late_letters.close()
        for lane in list(self.lanes.values()):
            await lane.close()

    @property
    def _is_open(self) -> bool:
        return not (self._stopped or self.is_paused)

    def _sendable(self) -> list[Lane]:
        lanes = [x for x in self.lanes.values() if x.draining and not x.is_overdue] if self.is_sending else []
        if self.outage.sends_own_lane and self.own not in lanes:
            lanes.append(self.own)
        for lane in lanes:
            lane.expire()
        # Only an earlier owner with another ordering can have lent part of a strict lane. The rest waits for that.
        return [lane for lane in lanes if lane.index.segments and not (lane.is_strict and lane.scope.has_loans)]

    def _batch(self, lane: Lane, blocks: list[Block]) -> Batch:
        return Batch(lane, blocks, self.totals, self.dead, self._notify)

    def _settled(self, pending: PendingSegment) -> None:
        self._settled_to = pending.end
        self._has_given_up |= isinstance(pending.error, GivenUp)
        self.own.listing.ignore_from((self._context.run, pending.end))
        self.totals.by_offset().note_write(Span(self._context.run, pending.first, pending.end), not pending.error)
        if not pending.error:
            segment = pending.name
            assert segment is not None
            if not pending.is_moved:
                self.totals.count_queued(segment.events, segment.size)
            self.own.add_segment(segment)
            limit, reader = min(2 * self.settings.buffer_size, self._context.memory.caches.allowance), self.own.reader
            # A full cache evicts its oldest segments. If those are sent next, the new one stays
            # out instead, unless it is small enough that packing will want it.
            waits = self.settings.ordering != "newest_first" and segment.size > self.settings.usual_segment_size // 8
            if segment in self.own.index and not (waits and reader.fresh.size + segment.size > limit):
                reader.remember(segment, pending.blocks, limit)
        self.admission.free(pending.size)
        self.changed.notify()

    def _store_changed(self) -> None:
        self.outage.note_store_changed()
        if self._has_given_up and not self._context.write_gate.is_down:
            self._has_given_up = False
            self.own.listing.refresh()  # The write may have landed, and only this process knows that it is finished.
        self.changed.notify()

    def _notify(self) -> None:
        self.changed.notify()
        self._context.write_gate.changed.notify()
