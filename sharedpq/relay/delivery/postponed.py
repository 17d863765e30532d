"""Events whose own index or tenant is blocked, while the receiver takes others. They wait, and the rest flows.

There may be millions of them, so unlike suspects they are never sent one by one. They are kept in long ranges, which
their lanes skip. Now and then a part is given back to its lane: if any of that is taken, twice as much follows.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.tasks import Signal, monotonic
from sharedpq.base.units import KB, MB
from sharedpq.contracts.destination import SendFailed
from sharedpq.format.block import Block, count_of, size_of
from sharedpq.format.names import Span
from sharedpq.format.spans import Spans
from sharedpq.queue.batch import Batch
from sharedpq.queue.context import Context
from sharedpq.queue.lane.lane import Lane
from sharedpq.queue.moving import move_and_postpone
from sharedpq.queue.queue import Queue
from sharedpq.relay.delivery.attempts import Attempts
from sharedpq.relay.delivery.health import Health

LONG_RANGE = 256 * KB
MAX_SHORT_RANGES = 64  # Then they are all given back, so that they fail together and are moved into one range.
JOINING_INTERVAL = 1.0
TRY_SIZE = MB  # A first try is one batch of at most this size.
MAX_TRY_BATCHES = 64
REST_FACTOR = 4  # Tries go before newer events, so a failed one is followed by a pause this many times as long.
TRY_TIMEOUT = 120.0
POLL = 0.05


class _Range(NamedTuple):
    lane: Lane
    span: Span


class Postponements:
    """There are none, or they wait for a backoff, or a part of them is being tried. A restart forgets them all."""

    def __init__(self, context: Context, queue: Queue, health: Health, attempts: Attempts) -> None:
        self._context, self._queue, self._health, self._attempts = context, queue, health, attempts
        self._changed = Signal()
        self._short: list[_Range] = []
        self._join_at = 0.0
        self._untried: deque[_Range] = deque()  # In this pass over them all.
        self._trying = Spans()
        self._failed_again = 0  # Of the events that are being tried.
        self._by_attempts: defaultdict[int, Spans] = defaultdict(Spans)  # Only under `max_attempts`.

    async def postpone(self, batch: Batch, blocks: list[Block], failure: SendFailed) -> str | None:
        """Take events out of an open batch. Return why not, if some of them are still in it."""
        if batch.is_void:
            return None  # An operator has cleared them, and a copy would bring them back.
        self._failed_again += sum(part.events for block in blocks for part in self._trying.within(block.span))
        for attempts, group in self._count_attempt(blocks, failure).items():
            if attempts and attempts >= (self._health.settings.retry.max_attempts or 0):
                await self._attempts.end(batch, group, failure)
                continue
            try:
                ranges = await self._put_aside(batch, group)
            except StoreUnavailable as error:
                return f"{failure}; those events cannot be set aside: {error}"
            for _, span in ranges if attempts else ():
                self._by_attempts[attempts].add(span)
            self._health.note_postponed(failure)
        self._join_short_ranges()
        self._changed.notify()
        return None

    def retry_now(self) -> None:
        """The settings are new: the template may be mended, or the order may have become strict."""
        self._resume(list(self._ranges()))

    async def run(self) -> None:
        pauses, rest = 0, 0.0
        while True:
            if not any(self._ranges()):
                pauses, rest = 0, 0.0
                self._by_attempts.clear()
                self._short.clear()
                self._health.clear_postponed()
                await self._changed.until(lambda: any(self._ranges()))
            await asyncio.sleep(max(rest, self._health.backoff(pauses := pauses + 1)))
            batches, began = 1, monotonic()
            while await self._try(batches):
                pauses, batches, began = 0, min(2 * batches, MAX_TRY_BATCHES), monotonic()
            rest = min(REST_FACTOR * (monotonic() - began), TRY_TIMEOUT)

    def _count_attempt(self, blocks: list[Block], failure: SendFailed) -> dict[int, list[Block]]:
        """Return the events by how many attempts they have had. Those that only join short ranges do not count."""
        if not self._health.settings.retry.max_attempts:
            return {0: blocks}
        # A 403 for every index is about the credentials, so it counts only while the receiver takes other events.
        counts = not failure.spares_attempt or self._health.hold.took_events_lately
        groups = defaultdict(list)
        for block in blocks:
            had = min((n for n, spans in self._by_attempts.items() if not spans.gaps(block.span)), default=0)
            for spans in self._by_attempts.values():
                spans.remove(block.span)
            groups[had + (counts and (not had or bool(self._trying.overlapping(block.span))))].append(block)
        self._by_attempts = defaultdict(Spans, {n: spans for n, spans in self._by_attempts.items() if spans})
        return groups

    async def _put_aside(self, batch: Batch, blocks: list[Block]) -> list[_Range]:
        spans, limits = Spans(block.span for block in blocks), self._health.settings.batch
        # No range is short that no batch could join with others.
        long_ranges = max(
            size_of(blocks) // min(LONG_RANGE, max(1, limits.max_size // 4)), 4 * count_of(blocks) // limits.max_events
        )
        if len(spans) <= max(1, long_ranges):
            batch.postpone(spans)
            ranges = [_Range(batch.lane, span) for span in spans]
        else:
            ranges = [_Range(self._queue.own, await move_and_postpone(self._queue, self._context.run, batch, blocks))]
        if long_ranges:
            for lane, span in ranges:
                lane.reader.uncache(span)
        else:
            self._short += ranges
        return ranges

    def _join_short_ranges(self) -> None:
        if len(self._short) >= MAX_SHORT_RANGES and monotonic() >= self._join_at:
            self._join_at = monotonic() + JOINING_INTERVAL
            self._resume(self._short)
            self._short = []

    async def _try(self, batches: int) -> bool:
        """Give about so many batches back to their lanes, and return whether the receiver took any of them."""
        ranges = self._resume(self._next_ranges(batches))
        self._trying, self._failed_again = Spans(span for _, span in ranges), 0
        deadline = monotonic() + TRY_TIMEOUT
        while any(lane.is_sending_any_of(span) for lane, span in ranges) and monotonic() < deadline:
            await asyncio.sleep(POLL)
        events, self._trying = self._trying.events, Spans()
        return self._failed_again < events and monotonic() < deadline

    def _next_ranges(self, batches: float) -> list[_Range]:
        limits = self._health.settings.batch
        chosen: list[_Range] = []
        has_begun_pass = False
        while batches > 0 and (self._untried or not (chosen or has_begun_pass)):
            if not self._untried:
                self._untried, has_begun_pass = deque(self._ranges()), True
                continue
            lane, span = self._untried.popleft()
            if self._queue.lanes.get(lane.key) is not lane or not lane.index.postponed.overlapping(span):
                continue
            for segment in lane.index.overlapping(span):
                events = min(segment.end, span.end) - max(segment.first, span.first)
                size = segment.size * events // segment.events
                batches -= max(events / limits.max_events, size / min(TRY_SIZE, limits.max_size))
                if batches <= 0 and segment.end < span.end:
                    self._untried.appendleft(_Range(lane, span._replace(first=segment.end)))
                    span = span._replace(end=segment.end)
                    break
            chosen.append(_Range(lane, span))
        return chosen

    def _ranges(self) -> Iterator[_Range]:
        return (_Range(lane, span) for lane in self._queue.lanes.values() for span in lane.index.postponed)

    def _resume(self, ranges: list[_Range]) -> list[_Range]:
        resumed = [_Range(lane, part) for lane, span in ranges for part in lane.index.resume(span)]
        self._queue.changed.notify()
        return resumed
