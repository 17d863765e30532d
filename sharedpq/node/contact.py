"""A node's first contact with its store: all that it must learn there before it writes anything."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from sharedpq.base.errors import StoreUnavailable
from sharedpq.fleet import history
from sharedpq.fleet.identity import ensure_store, require_store
from sharedpq.fleet.leases import list_leases
from sharedpq.fleet.spellings import Spellings
from sharedpq.fleet.survey import list_lanes
from sharedpq.format.names import lane_folder, new_run, parse_name
from sharedpq.node.settings import FleetSettings, StoreSettings
from sharedpq.store.client import Store
from sharedpq.store.contract import NoSpace, PermanentFailure
from sharedpq.store.urls import open_store

BRIEF_DEADLINE = 4.0
RETRY_INTERVAL = 2.0


class Contact(NamedTuple):
    store_id: str
    run: str
    spellings: Spellings


async def make_contact(store: Store, settings: FleetSettings, node: str) -> Contact:
    """This makes the store if it is new."""
    store_id = await ensure_store(store, settings.store.id)
    await store.now()
    clock, spellings = store.clock, await Spellings.read(store, node, settings.orphans.threshold)
    return Contact(store_id, new_run(clock.now(), await _highest_run(store, node, clock.now()), store.rng), spellings)


@contextlib.asynccontextmanager
async def existing_store(settings: StoreSettings) -> AsyncIterator[tuple[Store, str]]:
    """Yield a store and its id. This never creates one."""
    with contextlib.closing(await open_store(settings.url, settings.options)) as store:
        yield store, await require_store(store, settings.id)


async def wait_for_contact(
    store: Store, settings: FleetSettings, node: str, on_failure: Callable[[StoreUnavailable], None]
) -> Contact:
    """Try until the store answers. This raises whatever would have stopped the node at its start."""
    while True:
        await asyncio.sleep(min(settings.node.heartbeat_interval, RETRY_INTERVAL))
        try:
            return await make_contact(store.urgent(store.deadline), settings, node)
        except StoreUnavailable as error:
            if not may_start_despite(error, settings.store):
                raise
            on_failure(error)


def for_start(store: Store, settings: StoreSettings) -> Store:
    """A node that can start without its store does not wait long for it."""
    return store if settings.required_at_start else store.urgent(BRIEF_DEADLINE)


def may_start_despite(error: StoreUnavailable, settings: StoreSettings) -> bool:
    """A store that answers with a refusal is set up wrongly, and waiting will not mend that."""
    return not (settings.required_at_start or isinstance(error, PermanentFailure | NoSpace))


async def _highest_run(store: Store, node: str, now: float) -> str:
    """Return the node's highest run in the store, if it could be later than now."""
    runs = [run for _, run in await list_leases(store, {node})]
    for lane in await list_lanes(store):
        if lane.node == node:
            names = await store.names(lane_folder(lane), after=history.name_at(now))
            runs += [item.run for item in map(parse_name, names) if item]
    return max(runs, default="")
