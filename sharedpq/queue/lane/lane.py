"""A lane as one node holds it: committing what is finished, packing what waits, dropping what has expired.

Only two places delete a segment: `commit` deletes spent ones, and `replace_pieces` those whose copy is durable.
They share a lock. Otherwise a piece could be finished and forgotten while its packed copy is still being written,
and the copy would then be delivered again.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence

from sharedpq.base.errors import InvariantBroken, StoreUnavailable
from sharedpq.base.tasks import Signal, Tasks, backoff, each, monotonic
from sharedpq.format.block import Block
from sharedpq.format.names import SegmentName, Span, lane_folder
from sharedpq.format.segment import MAX_HEADER_BYTES, describe, encode
from sharedpq.format.spans import Spans
from sharedpq.queue.context import Context
from sharedpq.queue.fetch import fetch
from sharedpq.queue.lane.index import LaneIndex
from sharedpq.queue.lane.listing import Listing
from sharedpq.queue.lane.packing import PIECES, groups_to_pack
from sharedpq.queue.lane.reader import Reader
from sharedpq.queue.lane.role import LaneRole
from sharedpq.queue.lane.scope import Range, Scope
from sharedpq.queue.settings import QueueSettings
from sharedpq.queue.totals import Backlog, Totals
from sharedpq.store.contract import Missing, NoSpace
from sharedpq_scanner.ownership import LaneId

log = logging.getLogger("sharedpq")
CHORE_INTERVAL = 1.0


class Lane:
    """What the node may do with the lane is its `role`.

    Progress is clean, dirty (events are finished, and the store does not know yet), being committed, or overdue.
    An overdue lane sends nothing, which bounds what a crash repeats.
    """

    def __init__(
        self,
        context: Context,
        id: LaneId,
        settings: QueueSettings,
        totals: Totals,
        on_change: Callable[[], None],
        scope: Scope,
    ) -> None:
        self.id = id
        self.scope = scope
        self.key = f"{id.node}~{scope.tag}" if scope.borrowed else id.node  # Unique among a queue's lanes.
        self.folder = lane_folder(id)
        self.role = LaneRole.NONE
        self.open_batches = 0
        self.finished_events = self.finished_size = 0  # By this node.
        self.index = LaneIndex(on_leave=lambda segment: self.reader.discard(segment))
        self.listing = Listing(
            context, self.folder, self.index, scope, self._learned, lambda: self.reader.discard_unlisted()
        )
        self.reader: Reader = Reader(
            context, id, self.index, self.listing, totals, self._learned, is_strict=settings.strict_ordering
        )
        self._context, self._settings, self._totals = context, settings, totals
        self._on_change = on_change
        self._recent = Spans()  # Finished since the last commit.
        self._turn = asyncio.Lock()
        self._wake = Signal()
        self._dirty_since: float | None = None  # The oldest finish that no commit has picked up.
        self._committing_since: float | None = None  # The oldest finish in a commit that has not succeeded.
        self._checked_at = monotonic()  # When the lane's head was last looked for in the store.
        self._tasks = Tasks(context.tasks)
        self._tasks.spawn(self._keep_committing())
        self._tasks.spawn(self._keep_tidy())

    @property
    def draining(self) -> bool:
        return self.role.drains

    @property
    def is_owned(self) -> bool:
        """Whether this node is the lane's owner, and so answers for its loans."""
        return self.role.maintains and not self.scope.borrowed

    @property
    def is_strict(self) -> bool:
        return self._settings.strict_ordering

    @property
    def is_overdue(self) -> bool:
        """Whether a crash now would repeat more than one commit interval."""
        since = self._dirty_since if self._committing_since is None else self._committing_since
        return since is not None and monotonic() >= since + self._settings.commit_interval

    @property
    def is_committed(self) -> bool:
        return self._dirty_since is None and self._committing_since is None

    @property
    def is_empty(self) -> bool:
        index = self.index
        return self.listing.is_complete and not (index.segments or index.spent or index.marks or self.scope.has_loans)

    @property
    def size(self) -> int:
        """The bytes that are unfinished or lent."""
        return self.index.size + self.scope.away.bytes

    @property
    def has_unblocked_events(self) -> bool:
        """Whether any unfinished event is neither a suspect, nor set aside, nor postponed."""
        return self.index.events > self.reader.suspects.events + self.reader.aside.events + self.index.postponed.events

    def is_sending_any_of(self, span: Span) -> bool:
        """Whether any of the offsets is in an open batch, or waits for its turn to be in one."""
        index, reader = self.index, self.reader
        left = (part for gap in index.finished.gaps(span) for part in index.postponed.gaps(gap))
        return self.draining and any(index.overlapping(x) for part in left for x in reader.suspects.gaps(part))

    def set_role(self, role: LaneRole) -> None:
        was, self.role = self.role, role
        self.listing.set_polling(role is LaneRole.DRAIN_AND_POLL)
        if (role.drains, role.maintains) != (was.drains, was.maintains):
            self._learned()

    def reconfigure(self, settings: QueueSettings) -> None:
        self._settings = settings
        self.reader.set_strict(settings.strict_ordering)

    def add_segment(self, segment: SegmentName) -> None:
        """Take note of a segment that this process has written into the lane."""
        self.index.add(segment)

    def open_batch(self) -> None:
        self.open_batches += 1

    def close_batch(self, unfinished: Iterable[Span]) -> None:
        self.open_batches -= 1
        for span in unfinished:
            self.index.release(span)
        self._on_change()

    def finish(self, span: Span) -> int:
        """Record that events were delivered, dead-lettered or dropped. Return how many were not already."""
        size = self.index.size
        fresh = self.index.finish(span)
        self._recent.add(span)
        self.reader.clear_suspect(span)
        self.finished_events += fresh
        self.finished_size += size - self.index.size
        self.listing.progressed()
        self._touch()
        return fresh

    def finish_superseded(self, span: Span) -> None:
        """Record that the events of a failed write have become safe, and were counted, in another way."""
        self.finish(span)
        self._totals.by_offset().note_superseded(span)

    async def lend(self, tag: str, skip: int, size: int) -> Range | None:
        """Give up a range that nothing has been sent from, as `LaneIndex.untouched` chooses it, and return it."""
        async with self._turn:  # A packed segment on its way to the store is not in the index yet.
            is_ready = self.draining and self.listing.shows_all_packing
            if not (segments := self.index.untouched(skip, size, self._may_lend) if is_ready else []):
                return None
            head = segments[0]
            span = Span(head.run, head.first, max(segment.end for segment in segments))
            events, size = sum(segment.events for segment in segments), sum(segment.size for segment in segments)
            self.honour_loan(tag, lent := Range(span, Backlog(events, size, len(segments), head.oldest_ms / 1000)))
            return lent

    def honour_loan(self, tag: str, lent: Range) -> None:
        """Leave a range alone until `end_loan`: send, pack, drop and delete nothing there."""
        index = self.index
        self.scope.lend(tag, lent)
        for segment in reversed([*index.overlapping(lent.span), *index.spent]):
            if not self.scope.holds(segment.span):
                index.forget(segment)
        for mark in [mark for mark in index.marks if not self.scope.holds(mark)]:
            index.forget_mark(mark)
        self._on_change()

    def end_loan(self, tag: str) -> None:
        self.scope.end_loan(tag)
        self.listing.refresh()

    def drop_oldest(self, reason: str, enough: Callable[[SegmentName, int], bool]) -> int:
        """Drop whole segments from the head until `enough(next segment, bytes dropped)`; return the bytes.

        Events in an open batch are passed over: the destination may be taking them.
        """
        doomed, dropped = [], 0
        for segment in self.index.walk():
            if enough(segment, dropped) or (segment.run, segment.end) > self.listing.listed_to:
                break
            for span in self.index.droppable(segment):
                doomed.append((segment, span))
                dropped += segment.size * span.events // segment.events
        for segment, span in doomed:
            for part in self.index.finished.gaps(span):  # Segments overlap after interrupted packing.
                self._totals.by_offset().note_dropped(reason, part, is_shared=not self.draining)
            events = self.finish(span)
            self._totals.count_dropped(reason, events, segment.size * events // segment.events)
        if doomed:
            self._on_change()
        return dropped

    def expire(self) -> None:
        if self._settings.max_age and (now := self._context.steady_now()) is not None:
            cutoff_ms = (now - self._settings.max_age) * 1000
            self.drop_oldest("max_age", lambda segment, _: segment.newest_ms >= cutoff_ms)

    async def sweep(self, *, remove: bool = False) -> None:
        """Delete the temporary files of crashed writers. With `remove`, remove the folder too if it is empty."""
        now = self._context.steady_now()
        await self._context.store.tidy(self.folder, 0 if now is None else now - self._context.threshold, remove=remove)

    async def commit(self) -> None:
        """Make what is finished known to any later owner."""
        async with self._turn:
            if self._committing_since is None:
                self._committing_since = self._dirty_since
            self._dirty_since = None
            if self._committing_since is None:
                return
            spent, wanted = list(self.index.spent), self.index.marks_wanted()
            recent = list(self._recent)
            if not self.listing.is_complete:  # Any of these may lie in a segment that is not listed yet.
                wanted = sorted({*wanted, *(x for span in recent for x in self.index.finished.overlapping(span))})
            if any(self.index.unfinished(segment) for segment in spent):
                raise InvariantBroken("deleting an unfinished segment")
            stale = self._stale_marks(wanted)
            try:
                await each([mark for mark in wanted if mark not in self.index.marks], self._write_mark)
            except NoSpace:
                # Deleting is what frees space, so it goes ahead. The old marks are still true, and stay.
                stale = [mark for mark in stale if not self.index.overlapping(mark)]
            await self._delete(spent)
            await self._delete(stale)
            for span in recent:
                self._recent.remove(span)
            self.index.prune()
            self._committing_since = None
        self._on_change()

    async def replace_pieces(self, pieces: list[SegmentName], blocks: list[Block]) -> None:
        """Write the pieces' blocks as one segment, and only then delete the pieces. The caller holds the lock."""
        context = self._context
        oldest, newest = min(piece.oldest_ms for piece in pieces), max(piece.newest_ms for piece in pieces)
        packed = describe(blocks, context.rng)._replace(oldest_ms=oldest, newest_ms=newest)
        encoded = await context.cpu.run(encode, blocks, self._settings.codec)
        await context.store.put(f"{self.folder}/{packed.name}", *encoded)
        self.index.add(packed)
        for piece in pieces:
            self.index.forget(piece)
        if packed.run == context.run:
            self.reader.mark_as_backlog(packed.end)
        self._learned()
        await self._delete(pieces)

    async def close(self) -> None:
        self.role = LaneRole.NONE
        await self._tasks.cancel()
        await self.reader.close()
        await self.listing.close()

    def _may_lend(self, span: Span) -> bool:
        return self.scope.holds(span) and not self.reader.suspects.overlapping(span)

    def _stale_marks(self, wanted: list[Span]) -> list[Span]:
        """Return the marks that a wanted one replaces, or that no segment will overlap after this commit."""
        covered = Spans(wanted)
        return [
            mark
            for mark in self.index.marks
            if covered.overlapping(mark) != [mark]
            and (not covered.gaps(mark) or (mark.run, mark.end) <= self.listing.listed_to)
        ]

    async def _write_mark(self, mark: Span) -> None:
        await self._context.store.put(f"{self.folder}/{mark.name}")
        self.index.note_mark_written(mark)

    async def _delete(self, items: Sequence[SegmentName | Span]) -> None:
        await self._context.store.delete([f"{self.folder}/{item.name}" for item in items])
        for item in items:
            self.listing.deleted(item)
            if isinstance(item, SegmentName):
                self.index.forget(item)
            else:
                self.index.forget_mark(item)

    def _touch(self) -> None:
        """Note that there is something to commit."""
        if self._dirty_since is None:
            self._dirty_since = monotonic()
            self._wake.notify()

    def _learned(self) -> None:
        """React to a change in the index. A previous owner may have left finished segments or old marks behind."""
        index = self.index
        if self.role.maintains and (
            index.spent or (self.listing.is_complete and sorted(index.marks) != index.marks_wanted())
        ):
            self._touch()
        self._on_change()

    async def _keep_committing(self) -> None:
        failures = 0
        while True:
            if not failures:
                await self._wake.until(lambda: self._dirty_since is not None or self._committing_since is not None)
                # Commit when half the interval has passed, so that it usually ends before sending must pause.
                since = self._committing_since or self._dirty_since or 0
                await asyncio.sleep(max(0, since + self._settings.commit_interval / 2 - monotonic()))
            try:
                await self.commit()
                failures = 0
            except StoreUnavailable as error:
                failures += 1
                if failures == 1:
                    log.warning("queue %s cannot record its progress: %s", self.id.queue, error)
                await asyncio.sleep(backoff(failures, 0.1, self._context.heartbeat, self._context.rng))

    async def _keep_tidy(self) -> None:
        """Expire, retry what was set aside, pack, and sweep the temporary files of crashed writers."""
        context, index = self._context, self.index
        events = packed = 0
        swept_at = monotonic()
        while True:
            await asyncio.sleep(CHORE_INTERVAL if index.segments else max(CHORE_INTERVAL, context.heartbeat / 4))
            if not (self.role.maintains and context.send_permit.is_valid):
                continue
            self.expire()
            # Events are waiting if the backlog has not shrunk since the last look.
            waiting, events = 0 < events <= index.events and not self.scope.borrowed, index.events
            try:
                if monotonic() >= swept_at + context.scan_interval:
                    swept_at = monotonic()
                    self.reader.bring_back()
                    self._on_change()
                    if not self.scope.borrowed:
                        await self.sweep()
                await self._check_head()
                if waiting and self.listing.is_complete and PIECES <= len(index.segments) != packed:
                    packed = len(index.segments)  # After a failure, wait for a change before trying again.
                    for number, pieces in enumerate(groups_to_pack(index.segments, self._settings)):
                        await self._check_head(at_once=not number)
                        await self._pack(pieces)
                    packed = len(index.segments)
            except Missing:
                self.listing.refresh()
            except StoreUnavailable as error:
                log.debug("cannot tidy %s: %s", self.folder, error)

    async def _check_head(self, *, at_once: bool = False) -> None:
        is_due = monotonic() >= self._checked_at + self._context.heartbeat - CHORE_INTERVAL
        if self.index.segments and (at_once or is_due):
            self._checked_at = monotonic()
            await self.listing.check_head()

    async def _pack(self, pieces: list[SegmentName]) -> None:
        span = Span(pieces[0].run, pieces[0].first, pieces[-1].end)
        parts = await each(pieces, self._sound_blocks)
        async with self._turn:
            # The reads took time, in which the pieces may have been handed out, or the lane lost.
            untouched = not self.index.taken.overlapping(span) and all(piece in self.index for piece in pieces)
            blocks = [block for part in parts for block in part]
            # A name's size leaves out the attributes and columns, which can be far larger than small events.
            fits = sum(block.header_bytes for block in blocks) <= MAX_HEADER_BYTES
            if self.role.maintains and untouched and all(parts) and fits:
                await self.replace_pieces(pieces, blocks)

    async def _sound_blocks(self, piece: SegmentName) -> list[Block]:
        """Return all of a piece's blocks, or none if it cannot be packed. The reader deals with damage."""
        if piece not in self.index or self.index.available(piece) != [piece.span]:
            return []
        # No other node delivers from a lane that we drain. If an operator clears it, the marks cover the copy too.
        if self.draining and (blocks := self.reader.fresh.get(piece)):
            return blocks
        decoded, _ = await fetch(self._context.store, self._context.cpu, self.folder, piece)
        return [] if decoded.damaged else decoded.blocks
