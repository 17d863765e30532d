"""`sharedpq migrate`"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

import typer

from sharedpq.base.errors import Error, QueueFull
from sharedpq.base.tasks import monotonic
from sharedpq.base.threads import Threads
from sharedpq.base.units import format_size, plural
from sharedpq.cli.logs import set_up_logs
from sharedpq.cli.options import ConfigFile, DryRun
from sharedpq.cli.output import console, progress, table, tell
from sharedpq.cli.runtime import interruptible, run_async
from sharedpq.cli.settings import load_config
from sharedpq.fleet.identity import ensure_store, pin_store, read_id
from sharedpq.fleet.spellings import require_distinct
from sharedpq.fleet.survey import survey
from sharedpq.format.names import SegmentName
from sharedpq.migration import claiming
from sharedpq.migration.copying import Copier
from sharedpq.migration.migration import THRESHOLD, Inventory, Migration, require_different_stores
from sharedpq.node.capacity import reserve_of
from sharedpq.node.contact import existing_store
from sharedpq.node.settings import Location, StoreSettings
from sharedpq.store.client import Store
from sharedpq.store.urls import open_store
from sharedpq_scanner.absence import NodeState

MAX_IDLE = 3 * claiming.THRESHOLD


def migrate(
    source: Annotated[str, typer.Argument(metavar="SOURCE")],
    target: Annotated[str, typer.Argument(metavar="TARGET")],
    config: ConfigFile = None,
    dry_run: DryRun = False,
) -> None:
    """Move a store's backlog and dead letters to another store."""
    set_up_logs(level=logging.WARNING)
    known = load_config(config, None).store
    run_async(interruptible(_migrate(_settings(source, known), _settings(target, known), dry_run)))


def _settings(url: str, known: StoreSettings) -> StoreSettings:
    """Return a store's settings, with the options that the configuration has for that URL."""
    if url == known.url:
        return known
    old = known.migrate_from
    options = old.options if isinstance(old, Location) and old.url == url else {}
    return load_config(None, url).store.model_copy(update={"options": options})


async def _migrate(origin: StoreSettings, destination: StoreSettings, dry_run: bool) -> None:
    async with contextlib.AsyncExitStack() as stack:
        source, source_id = await stack.enter_async_context(existing_store(origin))
        target = stack.enter_context(contextlib.closing(await open_store(destination.url, destination.options)))
        require_different_stores(source_id, await read_id(target), source.url, target.url)

        async def make_room(size: int) -> None:
            if (space := await target.space()) and space.free - size < reserve_of(destination, space):
                raise QueueFull(f"{target.url} has only {format_size(space.free)} free (store.min_free_space)")

        copier = Copier(source, target, stack.enter_context(contextlib.closing(Threads(2))), make_room)
        found = await Migration(copier).look()
        if dry_run:
            _show(found)
            await make_room(found.total.bytes)
            return
        await ensure_store(target, destination.id)
        await pin_store(target)
        await require_distinct(target, found.heads, claiming.THRESHOLD)
        await _warn_of_order(target, found)
        bar = stack.enter_context(progress())
        task, copied = bar.add_task("Migrating", total=found.total.events), [0]

        def advance(folder: str, segment: SegmentName) -> None:
            copied[0] += segment.events
            bar.update(task, completed=copied[0])

        migration = Migration(replace(copier, on_copied=advance))
        try:
            found = await _until_done(migration, found, lambda: copied[0])
        finally:
            bar.stop()
            tell(f"Migrated {plural(copied[0], 'event')} from {source.url} to {target.url}.")
    if found.is_empty and found.users:
        tell(f"Node {found.users[0]} still runs on {source.url}, and may queue more there.")
    if not found.is_empty:
        left = [
            f"node {x.node}'s backlog in queue {x.queue} stays, as {node} is live"
            for x, node in found.owners.items()
            if x in found.heads
        ]
        raise Error(
            "\n".join(
                [*left, f"{plural(found.total.events, 'event')} remain; run this again when their nodes have stopped"]
            )
        )


async def _warn_of_order(target: Store, found: Inventory) -> None:
    snapshot = (await survey(target, THRESHOLD)).snapshot
    for node in sorted({lane.node for lane in found.free if lane in found.heads}):
        if (run := snapshot.nodes.get(node)) and run.state(snapshot.now) is NodeState.LIVE:
            tell(f"Node {node} runs on {target.url}, so its newer events may arrive before its migrated ones.")


async def _until_done(migration: Migration, found: Inventory, copied: Callable[[], int]) -> Inventory:
    """Go on while this or another migrator makes progress. One that was killed looks live for a few seconds."""
    best, idle_since = found.total.events, monotonic()
    while found.free or found.ownerless or any(map(found.is_being_migrated, found.heads)):
        before = copied()
        await migration.move(found)
        found = await migration.look()
        if found.total.events < best:
            best, idle_since = found.total.events, monotonic()
        if found.is_empty or monotonic() > idle_since + MAX_IDLE:
            break
        if copied() == before:
            if not (
                found.ownerless or any(lane in found.free or found.is_being_migrated(lane) for lane in found.heads)
            ):
                break
            await asyncio.sleep(1)
    if found.is_empty:
        await migration.move_history()
    return found


def _show(found: Inventory) -> None:
    rows = [
        (
            f"{lane.queue}, node {lane.node}",
            x.events,
            format_size(x.bytes),
            f"stays: {found.owners[lane]} is live" if lane in found.owners else "moves",
        )
        for lane, x in found.lanes.items()
        if x.events
    ]
    rows += [(folder, x.events, format_size(x.bytes), "moves") for folder, x in found.ownerless.items()]
    console().print(table(["WHAT", ">EVENTS", ">SIZE", "FATE"], rows) if rows else "Nothing to migrate.")
    if found.users:
        tell(f"Nodes that still run on the source: {', '.join(found.users)}.")
