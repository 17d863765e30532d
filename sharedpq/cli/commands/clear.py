"""`sharedpq clear`"""

from typing import Annotated

import typer

from sharedpq.base.units import format_size, format_time, plural
from sharedpq.cli.empty_queue import no_events_in
from sharedpq.cli.options import ConfigFile, StoreUrl, Yes, queue_name
from sharedpq.cli.output import confirm, console, progress, table, tell
from sharedpq.cli.runtime import interruptible, run_async
from sharedpq.cli.settings import load_config
from sharedpq.node.contact import existing_store
from sharedpq.node.settings import FleetSettings, StoreSettings
from sharedpq.operations.clearing import Counted, clear_backlog, count_backlog


def clear(
    queue: Annotated[str, typer.Argument(metavar="QUEUE")],
    store: StoreUrl = None,
    config: ConfigFile = None,
    yes: Yes = False,
) -> None:
    """Destroy a queue's backlog, after showing what would go."""
    settings = load_config(config, store)
    lanes = run_async(_count(settings.store, queue_name(queue)))
    if backlogs := [(counted.lane.node, counted.backlog) for counted in lanes if counted.backlog.events]:
        rows = [(node, x.events, format_size(x.bytes), format_time(x.oldest or 0)) for node, x in backlogs]
        console().print(table(["LANE", ">EVENTS", ">SIZE", "OLDEST"], rows))
        events = sum(backlog.events for _, backlog in backlogs)
        confirm(f"Destroy {plural(events, 'event')} of queue {queue} for good?", yes)
        run_async(_clear(settings, lanes, events))
    else:
        print(run_async(_explain(settings, queue, lanes)))


async def _count(settings: StoreSettings, queue: str) -> list[Counted]:
    async with existing_store(settings) as (store, _):
        return await count_backlog(store, queue)


async def _explain(settings: FleetSettings, queue: str, finished: list[Counted]) -> str:
    async with existing_store(settings.store) as (store, _):
        if finished:  # A clear that was interrupted may have left their segments.
            await clear_backlog(store, finished, settings.orphans.threshold)
        return await no_events_in(store, queue)


async def _clear(settings: FleetSettings, lanes: list[Counted], total: int) -> None:
    cleared: list[int] = []
    try:
        async with existing_store(settings.store) as (store, _):
            with progress() as bar:
                task = bar.add_task("Clearing, and waiting for the owners", total=total)

                def advance(events: int) -> None:
                    cleared.append(events)
                    bar.advance(task, events)

                await interruptible(clear_backlog(store, lanes, settings.orphans.threshold, advance))
    finally:
        tell(f"Cleared {plural(sum(cleared), 'event')}.")
    if gone := total - sum(cleared):
        tell(f"{plural(gone, 'event')} had left the queue in the meantime.")
