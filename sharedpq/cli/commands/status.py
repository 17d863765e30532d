"""`sharedpq status`"""

import asyncio
from typing import TYPE_CHECKING, Annotated

import typer

from sharedpq.base.errors import Error, StoreUnavailable
from sharedpq.base.units import format_duration
from sharedpq.cli.options import AsJson, ConfigFile, StoreUrl, duration
from sharedpq.cli.output import complain, console, print_json
from sharedpq.cli.runtime import run_async, until_interrupted
from sharedpq.cli.settings import load_config
from sharedpq.node.contact import existing_store
from sharedpq.node.settings import FleetSettings

if TYPE_CHECKING:
    from sharedpq.operations.status import Status

WATCH_INTERVAL = 2.0


def status(
    store: StoreUrl = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it, until Ctrl-C.")] = False,
    max_age: Annotated[str | None, typer.Option(metavar="DURATION", help="Exit 1 if a backlog is older.")] = None,
) -> None:
    """Show the whole fleet, from the store alone."""
    limit = duration("--max-age", max_age)
    run_async(until_interrupted(_show(load_config(config, store), as_json, watch, limit)))


async def _show(settings: FleetSettings, as_json: bool, watch: bool, max_age: float | None) -> None:
    from sharedpq.cli.status_tables import render
    from sharedpq.operations.status import read_status

    screen = console()
    async with existing_store(settings.store) as (store, store_id):
        while True:
            try:
                found = await read_status(store, store_id, settings.orphans.threshold)
            except StoreUnavailable as error:
                if not watch:
                    raise
                complain(str(error))
            else:
                if as_json:
                    print_json(found, indent=-1 if watch else 2)
                else:
                    with screen:  # One write, so that the screen does not flicker.
                        if watch:
                            screen.clear()
                        screen.print(render(found), crop=False)
                _check_age(found, max_age)
            if not watch:
                return
            await asyncio.sleep(WATCH_INTERVAL)


def _check_age(found: "Status", max_age: float | None) -> None:
    if max_age is not None and (old := [queue for queue in found.queues if (queue.oldest_seconds or -1) > max_age]):
        ages = ", ".join(f"{queue.name} ({format_duration(queue.oldest_seconds or 0)})" for queue in old)
        raise Error(f"a backlog is older than {format_duration(max_age)}: {ages}")
