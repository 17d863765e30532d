"""Reading, replaying and clearing dead letters.

A segment of them is deleted only when each of its letters is durable somewhere else, or an operator has cleared it.
"""

import asyncio
import contextlib
import dataclasses
import itertools
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Literal

from msgspec.structs import replace

from sharedpq.base.errors import Error, InvariantBroken
from sharedpq.base.tasks import each, monotonic
from sharedpq.base.threads import Inline
from sharedpq.base.units import MB, format_duration, plural
from sharedpq.fleet import history
from sharedpq.fleet.listings import segment_pages
from sharedpq.fleet.survey import list_queues
from sharedpq.format.block import Block, count_of, size_of
from sharedpq.format.codecs import Codec
from sharedpq.format.names import DEAD, SegmentName
from sharedpq.format.segment import describe, encode
from sharedpq.format.spans import Spans
from sharedpq.migration.claiming import dead_letter_turn
from sharedpq.operations.causes import matches
from sharedpq.queue.contents import Contents, in_groups
from sharedpq.queue.dead_letters import LETTER_OVERHEAD, renumbered
from sharedpq.queue.fetch import fetch, fetch_sound, quarantine
from sharedpq.queue.queue import Queue
from sharedpq.store.client import Store
from sharedpq.store.contract import Missing

GROUP_SIZE = 4 * MB
GROUP_SEGMENTS = 256
SORTED_SEGMENTS = 10_000
ROOM_TIMEOUT = 30.0
TURN_TIMEOUT = 3600.0


@contextlib.asynccontextmanager
async def in_turn(store: Store, on_wait: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
    """Wait until no other replay, clear or migration is at work on the dead letters, and keep them out meanwhile.

    Two at once would both queue the same letters, or one would write back what the other has removed.
    """
    started = monotonic()
    for tries in itertools.count():
        async with dead_letter_turn(store) as has_turn:
            if has_turn:
                yield
                return
        if monotonic() > started + TURN_TIMEOUT:
            raise Error(f"another process has been at work on the dead letters for {format_duration(TURN_TIMEOUT)}")
        if not tries:
            on_wait()
        await asyncio.sleep(store.rng.uniform(0.5, 1.5))


async def record(store: Store, kind: Literal["replay", "clear"], queue: str, events: int) -> None:
    if events:
        text = f"{kind}ed {plural(events, 'dead letter')} of queue {queue}"
        await history.record(store, history.Entry(f"dead{kind}", 0, "", text, queue, events))


@dataclass(frozen=True)
class Bundle:
    """One segment of dead letters, sorted by a selection."""

    queue: str
    segment: SegmentName
    chosen: list[Block]
    others: list[Block]
    damaged: bytes | None  # The segment as it was found, if it fails a checksum.

    @property
    def key(self) -> str:
        return f"{DEAD}/{self.queue}/{self.segment.name}"

    @property
    def refused_at(self) -> float:
        return self.segment.newest_ms / 1000


@dataclass(frozen=True)
class Selection:
    store: Store
    queue: str | None = None
    since: float = 0.0  # On the store's clock.
    reason: str = ""  # Any part of it, as `causes.matches` takes it.
    among: Mapping[str, Spans] | None = None  # The offsets in each queue that it is limited to.

    async def pinned(self) -> "Selection":
        """Return a selection that leaves out any letter which is made from now on."""
        among: dict[str, Spans] = {}
        for queue in await self.queues():
            async for page in segment_pages(self.store, f"{DEAD}/{queue}"):
                for segment in page:
                    among.setdefault(queue, Spans()).add(segment.span)
        return dataclasses.replace(self, among=among)

    async def queues(self) -> list[str]:
        if self.among is not None:
            return sorted(self.among)
        return [self.queue] if self.queue else await list_queues(self.store, DEAD)

    async def groups(self, queue: str) -> AsyncIterator[list[Bundle]]:
        """Yield what matches, a bounded amount at a time."""
        async for segments in self._segments(queue):
            for group in in_groups(segments, GROUP_SIZE, GROUP_SEGMENTS, per_event=LETTER_OVERHEAD):
                sound = {} if self.store.remote else await fetch_sound(self.store, f"{DEAD}/{queue}", group)
                yield [bundle for bundle in await each(group, partial(self._read, queue, sound)) if bundle]

    async def replay(self, queue: Queue, on_progress: Callable[[int], None]) -> None:
        """Queue the letters again, with their ids. Their age in the queue counts from now. Call it `in_turn`."""
        async for group in self.groups(queue.name):
            if blocks := [replace(block, reason="") for bundle in group for block in bundle.chosen]:
                room = await queue.admission.reserve(size_of(blocks), monotonic() + ROOM_TIMEOUT, may_drop=False)
                if await queue.write(blocks, room, renewed=True):
                    raise InvariantBroken("a replay must never drop")
                queue.totals.count_replayed(count_of(blocks))
            await self._remove(group)
            on_progress(count_of(blocks))

    async def clear(self, queue: str, on_progress: Callable[[int], None]) -> None:
        """Call it `in_turn`."""
        async for group in self.groups(queue):
            await self._remove(group)
            on_progress(sum(count_of(bundle.chosen) for bundle in group))

    async def _segments(self, queue: str) -> AsyncIterator[list[SegmentName]]:
        """Yield lists that are each oldest first. Names sort by run, and sorting them all would mean holding all."""
        found: list[SegmentName] = []
        async for page in segment_pages(self.store, f"{DEAD}/{queue}"):
            recent = [segment for segment in page if self.since <= segment.newest_ms / 1000]
            found += [x for x in recent if self.among is None or not self.among[queue].gaps(x.span)]
            if len(found) >= SORTED_SEGMENTS:
                yield sorted(found, key=attrgetter("newest_ms"))
                found = []
        yield sorted(found, key=attrgetter("newest_ms"))

    async def _read(self, queue: str, sound: Mapping[SegmentName, list[Block]], segment: SegmentName) -> Bundle | None:
        damaged = None
        if (blocks := sound.get(segment)) is None:
            try:
                (blocks, is_damaged), data = await fetch(self.store, Inline(), f"{DEAD}/{queue}", segment)
            except Missing:
                return None
            damaged = data if is_damaged else None
        chosen = [block for block in blocks if matches(self.reason, block.reason)]
        others = [block for block in blocks if not matches(self.reason, block.reason)]
        is_wanted = chosen or (damaged is not None and not self.reason)
        return Bundle(queue, segment, chosen, others, damaged) if is_wanted else None

    async def _remove(self, group: list[Bundle]) -> None:
        # A remainder's source goes at once, so that a failure leaves few letters in two places.
        await each([bundle for bundle in group if bundle.others], self._replace_with_remainder)
        whole = [bundle for bundle in group if not bundle.others]
        await each([bundle for bundle in whole if bundle.damaged is not None], self._keep_damage)
        await self.store.delete([bundle.key for bundle in whole])

    async def _replace_with_remainder(self, bundle: Bundle) -> None:
        """Write the other letters within the segment's own offsets, so that a pinned selection still has them."""
        await self._keep_damage(bundle)
        remaining = renumbered(bundle.others, bundle.segment.run, bundle.segment.first)
        name = describe(remaining, self.store.rng, bundle.refused_at).name
        await self.store.put(f"{DEAD}/{bundle.queue}/{name}", *encode(remaining, Codec.NONE))
        await self.store.delete([bundle.key])

    async def _keep_damage(self, bundle: Bundle) -> None:
        if bundle.damaged is not None:
            await quarantine(self.store, bundle.queue, bundle.segment, bundle.damaged)
            unreadable = Spans(block.span for block in (*bundle.chosen, *bundle.others)).gaps(bundle.segment.span)
            found = Contents(f"{DEAD}/{bundle.queue}", bundle.segment, [], bundle.damaged, unreadable, False)
            await history.record(self.store, history.damage_entry(bundle.queue, found))
