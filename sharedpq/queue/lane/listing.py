"""Keeps a lane's index in step with the store.

A listing may be stale or partial, and its pages are not one snapshot. So it adds what it sees at once, drops
only what was known before it began, and is asked again before a gap in the offsets is crossed.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.tasks import Signal, Tasks, backoff, monotonic
from sharedpq.format.names import SegmentName, Span, name_at, parse_name
from sharedpq.format.spans import Spans
from sharedpq.queue.context import Context
from sharedpq.queue.lane.index import END, START, LaneIndex, Position
from sharedpq.queue.lane.scope import Scope

log = logging.getLogger("sharedpq")
POLL_INTERVAL = 1.0
NAMES_A_SECOND = 5000
PACKING_BEATS = 2  # A live writer may go on packing until it has seen the claim on its lane, and ended that write.
HEAD_NAMES = 100  # Marks, finished segments and unknown files may sort before a lane's first segment.


class Listing:
    """The listing is incomplete until it has reached the lane's end once, and again after `start_over`.

    While it is incomplete, only what lies before `listed_to` may be sent. Once complete, it is repeated each scan
    interval, or much more often while it polls. A second, partial listing may run beside it to confirm a gap.
    """

    def __init__(
        self,
        context: Context,
        folder: str,
        index: LaneIndex,
        scope: Scope,
        on_change: Callable[[], None],
        on_listed: Callable[[], None],
    ) -> None:
        self.listed_to = START  # Every segment and mark before this has been seen.
        self.listed_at = float("-inf")  # When the last whole listing began, on the loop's clock.
        self.ended_at = float("-inf")
        self.begun_at = monotonic()  # When the index was last emptied, to be listed afresh.
        self.was_empty = False  # Whether no event was waiting when it last started over.
        self._unsettled_from = END
        self._context, self._folder, self._index, self._scope = context, folder, index, scope
        self._on_change, self._on_listed = on_change, on_listed
        self._tasks = Tasks(context.tasks)
        self._wake = Signal()
        self._due = monotonic()
        self._polling = self._listing = False
        self._poll_interval = POLL_INTERVAL
        self._packing_ends_at = float("-inf")
        self._generation = 0  # Rises at `start_over`, so that a listing in progress knows that it is void.
        self._setbacks = 0  # Failures and fresh starts since the lane last made progress, for the backoff.
        self._deleted: dict[SegmentName | Span, float] = {}  # A listing that began earlier may still show these.
        self._confirmed: set[SegmentName] = set()  # A second listing showed that nothing is missing before these.
        self._confirming: asyncio.Task[None] | None = None
        self._tasks.spawn(self._keep_listing())

    @property
    def is_complete(self) -> bool:
        return self.listed_to == END

    @property
    def shows_all_packing(self) -> bool:
        """Whether it is complete, and no other process may still be packing events that this node has finished.

        Only this node knows that those are finished. So until then, the lane is neither lent nor given away.
        """
        return self.is_complete and self.listed_at >= self._packing_ends_at

    @property
    def is_busy(self) -> bool:
        return bool(self._confirming) or not self.is_complete

    @property
    def is_recent(self) -> bool:
        return monotonic() - self.ended_at <= 2 * POLL_INTERVAL

    def refresh(self, within: float = 0.0) -> None:
        """List again, no later than `within` seconds after the last listing ended."""
        if within and self._listing:
            return
        if (due := max(self.ended_at + within, monotonic())) < self._due:
            self._due = due
            self._wake.notify()

    def set_polling(self, polling: bool) -> None:
        """Say whether another live process writes into the lane."""
        if polling != self._polling:
            self._polling = polling
            self._packing_ends_at = monotonic() + (PACKING_BEATS * self._context.heartbeat if polling else 0)
            self.refresh()

    def ignore_from(self, position: Position) -> None:
        """Leave out this run's segments from here on. Their writes have not settled, and the writer will add them."""
        self._unsettled_from = position

    def start_over(self) -> None:
        """Distrust everything listed so far, because another node has been at work in the lane."""
        self._generation += 1
        self.was_empty = not self._index.events and (self.is_complete or self.was_empty)
        self._index.forget_listing()
        self._confirmed.clear()
        if self.is_complete:
            self.begun_at = monotonic()
        self.listed_to = START
        # A cached listing can go on naming a segment that has gone, so do not spin on it.
        self._due = monotonic() + (self._pause() if self._setbacks else 0)
        self._setbacks += 1
        self._wake.notify()

    def progressed(self) -> None:
        """Note that events were finished, which resets the backoff."""
        self._setbacks = 0

    def deleted(self, item: SegmentName | Span) -> None:
        """Note that this node deleted an item, so that a listing in progress does not add it again."""
        self._deleted[item] = monotonic()
        if len(self._deleted) > 20_000:
            self._deleted = dict(list(self._deleted.items())[10_000:])

    async def check_head(self) -> None:
        """Notice that a backlog was cleared or migrated, which a cached copy of it would hide.

        Either its first segment has gone, or a mark that sorts before that finishes offsets which we have not.
        """
        index, generation = self._index, self._generation
        if not (self.is_complete and index.segments):
            return
        head = index.segments[0]
        names = await self._context.store.names(self._folder, limit=HEAD_NAMES)
        if generation != self._generation:
            return
        marks = [part for item in map(parse_name, names) if isinstance(item, Span) for part in self._scope.parts(item)]
        has_gone = head in index and head.name not in names and (len(names) < HEAD_NAMES or names[-1] > head.name)
        if has_gone or any(map(index.finished.gaps, marks)):
            self.start_over()

    def may_cross_gap_to(self, segment: SegmentName) -> bool:
        """Whether a second listing has shown that nothing precedes the segment. If not, one is started."""
        if segment not in self._confirmed and not self._confirming:
            self._confirming = self._tasks.spawn(self._confirm(segment))
        return segment in self._confirmed

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _keep_listing(self) -> None:
        while True:
            while monotonic() < self._due:
                await self._wake.wait(self._due)
            self._due = monotonic() + self._context.scan_interval
            self._listing, failed = True, False
            try:
                await self._list()
            except StoreUnavailable as error:
                log.debug("cannot list %s: %s", self._folder, error)
                self._due, failed = monotonic() + self._pause(), True
                self._setbacks += 1
            self._listing = False
            if self._polling and not failed:
                self._poll_interval = self._next_poll_interval()
                self.refresh(self._poll_interval)

    def _next_poll_interval(self) -> float:
        if fixed := self._context.poll_interval:
            # A long lane is slow to list, and its newest events are in no hurry.
            return max(fixed, min(POLL_INTERVAL, len(self._index.segments) / NAMES_A_SECOND))
        longer = min(2 * self._poll_interval, self._context.heartbeat)
        return min(POLL_INTERVAL, longer) if self._index.segments else longer

    async def _list(self) -> None:
        index, generation, started = self._index, self._generation, monotonic()
        unseen: set[SegmentName | Span] = {*index.segments, *index.spent, *index.marks}
        # Only a listing that begins after a loan has ended shows all of its borrower's progress.
        returned, borrowed = [ended.span for ended in self._scope.returned], self._scope.borrowed
        reclaiming, reclaimed = Spans(returned), list[SegmentName | Span]()
        async with aclosing(self._context.store.pages(self._folder)) as pages:
            async for page in pages:
                if generation != self._generation:
                    return
                items = self._absorb(_parse(_near(borrowed, page) if borrowed else page), started)
                unseen.difference_update(items)
                reclaimed += [item for item in items if reclaiming.overlapping(_span_of(item))] if returned else []
                if borrowed and page and page[-1] >= name_at(borrowed.run, borrowed.end):
                    break
                if items and not self.is_complete:
                    self.listed_to = max(self.listed_to, items[-1][:2])
                self._on_change()
                if self._confirming and not (self.is_complete or self._context.store.remote):
                    # Sending waits for the confirming listing, which would be slow while this one keeps the CPU.
                    await asyncio.wait([self._confirming])
        if generation != self._generation:
            return
        for item in sorted(unseen, reverse=True):
            if isinstance(item, SegmentName):
                index.forget(item)
                self._confirmed.clear()
            else:
                index.forget_mark(item)
        if returned:
            self._scope.reclaim(len(returned))
            self._absorb(reclaimed, started)
        self._deleted = {item: at for item, at in self._deleted.items() if at >= started}
        self.listed_to, self.listed_at, self.ended_at = END, started, monotonic()
        self._on_listed()
        self._on_change()

    async def _confirm(self, target: SegmentName) -> None:
        """List again as far as `target`, to find any segment that the first listing missed before it."""
        generation, started = self._generation, monotonic()
        known = {segment for segment, _ in zip(self._index.walk(target[:2]), range(1000), strict=False)}
        try:
            reached = END
            async with aclosing(self._context.store.pages(self._folder)) as pages:
                async for page in pages:
                    if generation != self._generation:
                        return
                    items = self._absorb(_parse(page), started)
                    if items and items[-1][:2] > target[:2]:
                        reached = items[-1][:2]
                        break
            if generation == self._generation:
                self._confirmed = {segment for segment in known if segment[:2] <= reached}
        except StoreUnavailable as error:
            log.debug("cannot list %s: %s", self._folder, error)
            self._setbacks += 1
            await asyncio.sleep(self._pause())
        finally:
            self._confirming = None
            self._on_change()

    def _absorb(self, items: list[SegmentName | Span], started: float) -> list[SegmentName | Span]:
        (run, unsettled), scope, is_whole = self._unsettled_from, self._scope, self._scope.is_whole
        for item in items:
            if self._deleted.get(item, float("-inf")) >= started:
                continue
            if not (is_whole or scope.holds(_span_of(item))):
                # A mark that reaches out of the scope is as true as any, but is not ours to delete.
                for part in scope.parts(item) if isinstance(item, Span) else ():
                    self._index.finish(part)
            elif isinstance(item, Span):
                self._index.add_mark(item)
            elif item.run != run or item.first < unsettled:
                self._index.add(item)
        return items

    def _pause(self) -> float:
        return backoff(self._setbacks + 1, 0.05, self._context.heartbeat, self._context.rng)


def _parse(page: list[str]) -> list[SegmentName | Span]:
    return [item for name in page if (item := parse_name(name))]


def _near(span: Span, page: list[str]) -> list[str]:
    """Return the names that may concern a span, which saves a borrower parsing a long lane for each loan."""
    first, end = name_at(span.run, span.first), name_at(span.run, span.end)
    return [name for name in page if name < end and (name >= first or name.endswith(".done"))]


def _span_of(item: SegmentName | Span) -> Span:
    return item if isinstance(item, Span) else item.span
