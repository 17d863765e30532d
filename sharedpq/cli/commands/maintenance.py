"""`sharedpq maintenance`"""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated

import typer

from sharedpq.base.errors import ConfigError
from sharedpq.base.text import printable
from sharedpq.base.units import format_time
from sharedpq.cli.options import AsJson, ConfigFile, StoreUrl, duration
from sharedpq.cli.output import print_json
from sharedpq.cli.runtime import run_async
from sharedpq.cli.settings import load_config
from sharedpq.fleet.maintenance import read_window, write_window
from sharedpq.node.contact import existing_store
from sharedpq.node.settings import FleetSettings
from sharedpq.operations.status import MaintenanceStatus
from sharedpq_scanner.windows import Window

app = typer.Typer(help="Pause reassignment for the whole fleet.", no_args_is_help=True, rich_markup_mode=None)
MAX_LENGTH = 366 * 86400


@app.command()
def on(
    store: StoreUrl = None,
    config: ConfigFile = None,
    length: Annotated[str | None, typer.Option("--for", metavar="DURATION", help="[default: until 'off']")] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Start later, as 2030-01-31T22:00Z.")] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown in the status.")] = "",
    allow_handoff: Annotated[bool, typer.Option("--allow-handoff", help="Let stopping nodes hand off.")] = False,
) -> None:
    """Stop reassigning lanes. Intake and draining go on."""
    seconds, start = duration("--for", length), _parse_time(at) if at else None
    if seconds is not None and not 0 < seconds <= MAX_LENGTH:
        raise ConfigError("--for: must be more than 0 and at most 366d")

    def window(now: float) -> Window:
        begin = now if start is None else start
        if seconds and begin + seconds <= now:
            raise ConfigError(f"that window ended at {format_time(begin + seconds)}")
        return Window(begin, begin + seconds if seconds else None, printable(reason, 500), allow_handoff)

    print(describe_window(run_async(_apply(load_config(config, store), window))))


@app.command()
def off(store: StoreUrl = None, config: ConfigFile = None) -> None:
    """End the window, or cancel one that has not begun."""
    print(describe_window(run_async(_apply(load_config(config, store), lambda now: None))))


@app.command()
def show(store: StoreUrl = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Say whether maintenance is on."""
    found = run_async(_apply(load_config(config, store), None))
    if as_json:
        print_json(found)
    else:
        print(describe_window(found))


def describe_window(window: MaintenanceStatus) -> str:
    if window.start is None:
        return "Maintenance is off."
    when = "is on" if window.active else f"starts at {format_time(window.start)} and lasts"
    until = f"until {format_time(window.until) if window.until else 'it is switched off'}"
    effect = "only hand-offs move lanes" if window.allow_handoff else "no lane is reassigned"
    return f"Maintenance {when} {until}: {effect}." + (f" Reason: {window.reason}" if window.reason else "")


async def _apply(settings: FleetSettings, change: Callable[[float], Window | None] | None) -> MaintenanceStatus:
    async with existing_store(settings.store) as (store, _):
        now = await store.now()
        if change:
            await write_window(store, change(now))
        return MaintenanceStatus.of(await read_window(store), now)


def _parse_time(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise ConfigError(f"--at: {text!r} is not a time; write it like 2030-01-31T22:00Z") from None
    if moment.tzinfo is None:
        raise ConfigError(f"--at: {text!r} needs a time zone, such as Z or +01:00")
    return moment.timestamp()
