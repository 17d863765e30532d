"""Finding queued events without consuming them. A segment is read only if its name allows a match."""

import re
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from msgspec.structs import replace

from sharedpq.base.threads import Inline
from sharedpq.format.block import Block, Origin
from sharedpq.format.names import RUN_PATTERN, SegmentName, id_prefix
from sharedpq.format.spans import Spans
from sharedpq.operations.inspection import Folder, read_folder
from sharedpq.store.client import Store

MAX_LISTINGS = 4
_NUMBER = "0|[1-9][0-9]{0,19}"


@dataclass(frozen=True)
class Search:
    """An event must meet every condition."""

    since: float = 0.0  # Its time of intake, on the store's clock.
    id: str | None = None
    contains: bytes = b""

    def allows(self, segment: SegmentName) -> bool:
        return self.since <= segment.newest_ms / 1000

    def select(self, block: Block) -> Iterator[Block]:
        if block.time < self.since or self.contains not in block.data:
            return
        if self.id is not None:
            if self.id not in (ids := block.ids()):
                return
            block = block.slice(ids.index(self.id), ids.index(self.id) + 1)
        if self.contains:
            yield from (event for event in block.singly() if self.contains in event.events()[0])
        else:
            yield block


async def peek(
    store: Store, lanes: Sequence[Folder], search: Search, on_wide_search: Callable[[], None] = lambda: None
) -> AsyncGenerator[tuple[Folder, Block], None]:
    """Yield the unfinished events that match, with their ids: lane by lane, the one with the oldest event first.

    An id usually names its event's offset, and so its segment. An event that was stored with an id that it already
    had, as by a replay, can be in any segment. Those are read last, after a call of `on_wide_search`.
    """
    lanes = sorted(lanes, key=lambda lane: lane.backlog.oldest or 0)
    rounds: list[Callable[[SegmentName], bool]] = [search.allows]
    if search.id is not None and lanes:
        is_named = _named_by(lanes[0].queue, search.id)
        rounds = [lambda x: search.allows(x) and is_named(x), lambda x: search.allows(x) and not is_named(x)]
    for number, is_wanted in enumerate(rounds):
        if number:
            on_wide_search()
        for lane in lanes:
            async with aclosing(_read_lane(store, lane, is_wanted)) as blocks:
                async for block in blocks:
                    for found in search.select(block):
                        yield lane, found
                        if search.id is not None:
                            return


def _named_by(queue: str, id: str) -> Callable[[SegmentName], bool]:
    if not (place := re.fullmatch(f"{re.escape(queue)}-({RUN_PATTERN})-({_NUMBER})", id)):
        return lambda segment: False
    run, offset = place[1], int(place[2])
    return lambda segment: segment.run == run and segment.first <= offset < segment.end


async def _read_lane(
    store: Store, lane: Folder, is_wanted: Callable[[SegmentName], bool]
) -> AsyncGenerator[Block, None]:
    """Yield the wanted segments' unfinished events once each, in order, with their ids.

    A segment that vanishes may have been packed, so the lane is listed again. That has a limit, since in a lane that
    is being drained some are always vanishing.
    """
    seen = Spans()
    for listings_left in reversed(range(MAX_LISTINGS)):
        async with aclosing(read_folder(store, Inline(), lane, seen, is_wanted)) as segments:
            async for contents in segments:
                if contents is None and listings_left:
                    break
                for block in contents.blocks if contents else ():
                    origin = block.origin or Origin(id_prefix(lane.queue, block.run), block.first)
                    for gap in seen.gaps(block.span):
                        yield replace(block, origin=origin).slice(gap.first - block.first, gap.end - block.first)
                    seen.add(block.span)
            else:
                return
