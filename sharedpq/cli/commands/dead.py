"""`sharedpq dead`"""

import contextlib
import logging
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.units import format_time, plural
from sharedpq.cli.logs import set_up_logs
from sharedpq.cli.options import AsJson, ConfigFile, StoreUrl, Yes, duration, queue_name
from sharedpq.cli.output import confirm, console, print_json, progress, table, tell
from sharedpq.cli.runtime import interruptible, run_async
from sharedpq.cli.settings import as_command, load_config
from sharedpq.node.contact import existing_store
from sharedpq.node.node import Node
from sharedpq.operations.causes import ANY, OTHERS, Cause, Causes, commonest
from sharedpq.operations.dead_letters import Bundle, Selection, in_turn, record

if TYPE_CHECKING:
    from sharedpq.relay.config.model import Config

app = typer.Typer(help="Events that a destination refused.", no_args_is_help=True, rich_markup_mode=None)
Which = Annotated[str | None, typer.Argument(metavar="[QUEUE]", help="[default: every queue]")]
Since = Annotated[str | None, typer.Option(metavar="DURATION", help="Only those refused within this long.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help=f"Only those whose reason holds this. {ANY} is any text.")]
SHOWN_CAUSES = 20  # For each queue.


@app.command("list")
def list_(
    queue: Which = None,
    store: StoreUrl = None,
    config: ConfigFile = None,
    since: Since = None,
    reason: Reason = "",
    as_json: AsJson = False,
) -> None:
    """Count the dead letters by queue and cause."""

    async def work() -> list[Cause]:
        async with _select(load_config(config, store), queue, since, reason) as selection:
            return await _summarize(selection)

    rows = run_async(interruptible(work()))
    if as_json:
        print_json(rows)
    else:
        _print_rows(rows)
        if any(row.reason != row.example for row in rows):
            tell(f"{ANY} is what differs between letters. `dead show` has each reason, and --reason takes a row's.")


@app.command()
def show(
    queue: Which = None,
    store: StoreUrl = None,
    config: ConfigFile = None,
    since: Since = None,
    reason: Reason = "",
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="Stop after this many. 0 is every one.")] = 0,
) -> None:
    """Print each dead letter as a line of JSON, with its id and the reason."""
    from sharedpq.cli.event_lines import print_events

    async def work() -> None:
        left = limit or sys.maxsize
        async with _select(load_config(config, store), queue, since, reason) as selection:
            async for bundle in _bundles(selection):
                left -= print_events(bundle.chosen, left, queue=bundle.queue, refused_at=format_time(bundle.refused_at))
                if not left:
                    return

    run_async(interruptible(work()))


@app.command()
def replay(
    queue: Which = None, store: StoreUrl = None, config: ConfigFile = None, since: Since = None, reason: Reason = ""
) -> None:
    """Put dead letters back in their queue, with the same ids."""
    set_up_logs(level=logging.WARNING)
    settings = load_config(config, store)

    async def put_back(node: Node, selection: Selection, advance: Callable[[str, int], None]) -> None:
        selection = await selection.pinned()  # A letter that is refused again must not go round for ever.
        if names := await selection.queues():
            async with in_turn(selection.store, _say_waiting):
                for name in names:
                    await selection.replay(node.queue(name, settings.queue_settings(name)), partial(advance, name))

    async def work() -> None:
        async with _select(settings, queue, since, reason) as selection:
            # A replay only moves events within the store, so `store.max_size` must not block it.
            unlimited = {"store": settings.store.model_copy(update={"max_size": None, "migrate_from": None})}
            node = await Node.open(settings.model_copy(update=as_command(settings, "replay") | unlimited))
            try:
                await node.start(scan=False)
                async with _counting(selection, "replay", "Replayed") as advance:
                    await interruptible(put_back(node, selection, advance))
            finally:
                await node.stop()

    run_async(work())


@app.command()
def clear(
    queue: Which = None,
    store: StoreUrl = None,
    config: ConfigFile = None,
    since: Since = None,
    reason: Reason = "",
    yes: Yes = False,
) -> None:
    """Destroy dead letters, after showing what would go."""
    settings = load_config(config, store)

    async def look() -> tuple[list[Cause], Selection]:
        async with _select(settings, queue, since, reason) as selection:
            if since and selection.store.clock.is_doubtful:
                raise StoreUnavailable("--since: the store's clock cannot be read, so nothing was cleared")
            shown = await selection.pinned()  # Only the letters that the operator was shown are destroyed.
            return await _summarize(shown), shown

    async def destroy(shown: Selection) -> None:
        async with existing_store(settings.store) as (opened, _):
            selection = replace(shown, store=opened)
            async with _counting(selection, "clear", "Cleared") as advance, in_turn(opened, _say_waiting):
                for name in await selection.queues():
                    await selection.clear(name, partial(advance, name))

    rows, shown = run_async(look())
    _print_rows(rows)
    if rows:
        confirm(f"Destroy {plural(sum(row.events for row in rows), 'dead letter')}?", yes)
        run_async(interruptible(destroy(shown)))


@contextlib.asynccontextmanager
async def _select(config: "Config", queue: str | None, since: str | None, reason: str) -> AsyncIterator[Selection]:
    queue, age = queue and queue_name(queue), duration("--since", since)
    async with existing_store(config.store) as (store, _):
        yield Selection(store, queue, 0 if age is None else await store.now() - age, reason)


async def _bundles(selection: Selection) -> AsyncIterator[Bundle]:
    for queue in await selection.queues():
        async for group in selection.groups(queue):
            for bundle in group:
                if bundle.damaged is not None:
                    tell(f"Some dead letters in queue {queue} are damaged, and are left out.")
                yield bundle


async def _summarize(selection: Selection) -> list[Cause]:
    causes = Causes()
    async for bundle in _bundles(selection):
        for block in bundle.chosen:
            causes.count(bundle.queue, block.reason, block.count, bundle.refused_at)
    return causes.rows()


def _say_waiting() -> None:
    tell("Waiting for another replay, clear or migration of the dead letters to end.")


def _print_rows(rows: list[Cause]) -> None:
    shown = commonest(rows, SHOWN_CAUSES)
    cells = [(row.queue, row.events, format_time(row.first), format_time(row.last), row.reason) for row in shown]
    console().print(table(["QUEUE", ">EVENTS", "FIRST", "LAST", "REASON"], cells) if rows else "No dead letters.")
    if any(row.reason == OTHERS for row in shown):
        tell(f"The rarest causes are counted together as {OTHERS}. `dead list --json` has more of them.")


@contextlib.asynccontextmanager
async def _counting(
    selection: Selection, kind: Literal["replay", "clear"], verb: str
) -> AsyncIterator[Callable[[str, int], None]]:
    """Show progress, and however the work ends, say what was done and put it in the history."""
    done: Counter[str] = Counter()
    try:
        with progress() as bar:
            task = bar.add_task(verb, total=None)

            def advance(queue: str, events: int) -> None:
                done[queue] += events
                bar.advance(task, events)

            yield advance
    finally:
        for queue, events in done.items():
            await record(selection.store, kind, queue, events)
        tell(f"{verb} {plural(done.total(), 'dead letter')}.")
