"""What outlives the nodes: the totals of ended runs, and the events that an operator will ask about."""

import contextlib
import re
from typing import Annotated

import msgspec

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.units import plural
from sharedpq.fleet.leases import Lease, lease_key
from sharedpq.fleet.records import read_record, write_record
from sharedpq.format.names import DEAD, MAX_TIME_MS
from sharedpq.queue.contents import Contents
from sharedpq.queue.offsets import Ranges
from sharedpq.queue.totals import Totals
from sharedpq.store.client import Store
from sharedpq.store.contract import NoSpace

HISTORY = "history"
RETENTION_SECONDS = 30 * 86400
NAME = re.compile(r"([0-9]{13})-[a-z]+-[0-9a-f]+\.json")


class Entry(msgspec.Struct, omit_defaults=True):
    # The entry's name in the store is made from `kind` and `at`.
    kind: Annotated[str, msgspec.Meta(pattern=r"\A[a-z]{1,32}\Z")]
    at: Annotated[float, msgspec.Meta(ge=0, le=MAX_TIME_MS // 1000)]  # 0 stands for the time at which it is recorded.
    node: str = ""
    text: str = ""
    queue: str = ""
    events: int = 0
    bytes: int = 0
    offsets: Ranges | None = None  # Those that were damaged or cleared, or the last ones of an adopted lane.
    of_dead_letters: bool = False  # The damage was among those, whose offsets are not a lane's.
    # Only entries of the kind "run" have the remaining fields.
    run: str = ""
    started_at: float = 0.0
    exact: bool = False  # It stopped cleanly. If not, its totals are those of its last heartbeat.
    totals: dict[str, Totals] = {}


async def record(store: Store, entry: Entry) -> None:
    """Write an entry if the store allows. History must never stand in the way of recovery."""
    with contextlib.suppress(StoreUnavailable):
        await _write(store, msgspec.structs.replace(entry, at=entry.at or await store.now()))


async def write_copy(store: Store, entry: Entry) -> None:
    """Write an entry from another store, under a fresh name."""
    await _write(store, entry, fresh=True)


def name_at(time: float) -> str:
    """Return what sorts just before the names of the entries, and the ids of the runs, from this time on."""
    return f"{max(0, int(time * 1000)):013d}"


async def list_entries(store: Store) -> list[str]:
    return [name for name in await store.names(HISTORY) if NAME.fullmatch(name)]


async def read_entry(store: Store, name: str) -> Entry | None:
    found = await read_record(store, f"{HISTORY}/{name}", Entry)
    return found.value if found else None


def damage_entry(queue: str, contents: Contents) -> Entry:
    text = f"quarantined {contents.segment.name} of queue {queue}: {plural(contents.lost, 'event')} cannot be read"
    offsets, is_dead = Ranges.of(contents.unreadable), contents.folder.startswith(f"{DEAD}/")
    return Entry("damage", 0, "", text, queue, contents.lost, offsets=offsets, of_dead_letters=is_dead)


def run_entry(node: str, run: str, lease: Lease, at: float) -> Entry:
    # A run that crashed may have had events that its last heartbeat does not show.
    totals = {
        name: x.totals
        for name, x in lease.queues.items()
        if x.totals != Totals() or not (lease.final or lease.migrator)
    }
    return Entry("run", at, node, run=run, started_at=lease.started_at, exact=lease.final, totals=totals)


def last_entry(node: str, run: str, lease: Lease | None, at: float) -> Entry | None:
    """Return what the history must keep of a lease. That a run crashed is worth keeping even with no totals."""
    entry = run_entry(node, run, lease, at) if lease else Entry("run", at, node, run=run)
    is_needless = lease and not entry.totals and (lease.final or lease.migrator)
    return None if is_needless else entry


async def retire(store: Store, node: str, run: str, lease: Lease | None, at: float) -> None:
    """Move a run's totals to the history, then remove its lease."""
    if entry := last_entry(node, run, lease, at):
        await _write(store, entry)
    await store.delete([lease_key(node, run)])


async def retire_anyway(store: Store, node: str, run: str, lease: Lease | None, at: float) -> bool:
    """Like `retire`, but the lease goes even if the store has no room for the totals. Return whether it had."""
    try:
        await retire(store, node, run, lease, at)
    except NoSpace:
        await store.delete([lease_key(node, run)])
        try:
            await retire(store, node, run, lease, at)  # The lease's own room may be enough.
        except NoSpace:
            return False
    return True


async def prune(store: Store, now: float) -> None:
    cutoff = name_at(now - RETENTION_SECONDS)
    names = await store.names(HISTORY, limit=10_000)
    await store.delete([f"{HISTORY}/{name}" for name in names if NAME.fullmatch(name) and name < cutoff])


async def _write(store: Store, entry: Entry, *, fresh: bool = False) -> None:
    # Two scanners that retire one lease write the same name.
    tag = entry.run if entry.run and not fresh else f"{store.rng.getrandbits(64):016x}"
    await write_record(store, f"{HISTORY}/{int(entry.at * 1000):013d}-{entry.kind}-{tag}.json", entry)
