"""Storing events without joining the fleet.

They go into a lane of their own, which has no lease. So the next scan gives it to a consumer, as an orphan.
"""

import contextlib
from collections.abc import AsyncIterator, Sequence

from msgspec.structs import replace

from sharedpq.base.units import MB
from sharedpq.fleet import history
from sharedpq.fleet.identity import ensure_store, pin_store
from sharedpq.format.block import BLOCK_SIZE, Block
from sharedpq.format.codecs import Codec
from sharedpq.format.merging import merge
from sharedpq.format.names import lane_folder, new_run
from sharedpq.format.segment import describe, encode
from sharedpq.node.node_id import unique_id
from sharedpq.node.settings import StoreSettings
from sharedpq.queue.dead_letters import renumbered
from sharedpq.queue.totals import Totals
from sharedpq.store.client import Store
from sharedpq.store.urls import open_store
from sharedpq_scanner.ownership import LaneId

SEGMENT_SIZE = 8 * MB


class OwnLane:
    """A lane that is written once."""

    def __init__(self, store: Store, queue: str, codec: Codec) -> None:
        self._store, self._lane, self._codec = store, LaneId(queue, unique_id("send")), codec
        self._started_at = store.clock.now()
        self._run, self._totals = new_run(self._started_at, "", store.rng), Totals()
        self._has_failed = False

    async def write(self, blocks: Sequence[Block]) -> int:
        """Return how many events there were, once they are durable as one segment."""
        store, now = self._store, self._store.clock.now()
        stored = merge(replace(chunk, time=now) for block in blocks for chunk in block.chunks(BLOCK_SIZE))
        stored = renumbered(stored, self._run, self._totals.queued.events)
        segment = describe(stored, store.rng)
        self._has_failed = True
        await store.put(
            f"{lane_folder(self._lane)}/{segment.name}", *await store.runner.run(encode, stored, self._codec)
        )
        self._has_failed = False
        self._totals.count_queued(segment.events, segment.size)
        self._totals.by_offset().note_write(segment.span, is_stored=True)
        return segment.events

    async def record(self) -> None:
        """Enter the events in the history, as a node does when it stops, so that the accounts balance."""
        if self._totals.queued.events and not self._has_failed:
            entry = history.Entry("run", self._store.clock.now(), self._lane.node, run=self._run, exact=True)
            totals = {self._lane.queue: self._totals}
            await history.record(self._store, replace(entry, started_at=self._started_at, totals=totals))


@contextlib.asynccontextmanager
async def own_lane(settings: StoreSettings, queue: str, codec: Codec) -> AsyncIterator[OwnLane]:
    """This makes the store if it is new."""
    with contextlib.closing(await open_store(settings.url, settings.options)) as store:
        await ensure_store(store, settings.id)
        await pin_store(store)
        await store.now()
        lane = OwnLane(store, queue, codec)
        try:
            yield lane
        finally:
            await lane.record()
