"""`sharedpq peek`"""

import contextlib
import os
import sys
from dataclasses import replace
from typing import Annotated

import typer

from sharedpq.base.errors import ConfigError
from sharedpq.cli.empty_queue import no_events_in
from sharedpq.cli.options import ConfigFile, StoreUrl, duration, queue_name
from sharedpq.cli.output import tell, write_bytes
from sharedpq.cli.runtime import interruptible, run_async
from sharedpq.cli.settings import load_config
from sharedpq.node.contact import existing_store
from sharedpq.operations import peeking
from sharedpq.operations.inspection import Folder, list_folders
from sharedpq.store.client import Store

NAMED_LANES = 20


def peek(
    queue: Annotated[str, typer.Argument(metavar="QUEUE")],
    store: StoreUrl = None,
    config: ConfigFile = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="0 is every event.")] = 10,
    lane: Annotated[str | None, typer.Option(metavar="NODE", help="Only those that this node stored.")] = None,
    since: Annotated[str | None, typer.Option(metavar="DURATION", help="Only those accepted within this long.")] = None,
    event_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Only the event with this id.")] = None,
    contains: Annotated[str, typer.Option(metavar="TEXT", help="Only those that hold exactly this text.")] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print each with its id, time and source.")] = False,
) -> None:
    """Print queued events, consuming none."""
    settings, queue, age = load_config(config, store).store, queue_name(queue), duration("--since", since)
    if event_id == "":
        raise ConfigError("--id: is empty")
    search = peeking.Search(id=event_id, contains=os.fsencode(contains))

    async def work() -> None:
        async with existing_store(settings) as (opened, _):
            if not (lanes := await list_folders(opened, queue, node=lane)):
                tell(await _no_lanes(opened, queue, lane))
                return
            timed = search if age is None else replace(search, since=await opened.now() - age)
            if not await _print(opened, lanes, timed, limit or sys.maxsize, as_json):
                hint = " It may have been delivered, or be a dead letter." if event_id else ""
                tell(f"No queued event matches.{hint}")

    run_async(interruptible(work()))


async def _print(store: Store, lanes: list[Folder], search: peeking.Search, limit: int, as_json: bool) -> bool:
    """Return whether any event matched."""
    from sharedpq.cli.event_lines import print_events
    from sharedpq.payload.formats import raw_lines

    def say_why_it_is_slow() -> None:
        tell("The id does not lead to a queued event. Searching the rest, since a replayed event can be anywhere.")

    left = limit
    async with contextlib.aclosing(peeking.peek(store, lanes, search, say_why_it_is_slow)) as found:
        async for lane, block in found:
            if as_json:
                print_events([block], left, lane=lane.node or "")
            else:
                write_bytes(raw_lines(block.slice(0, left)))
            if (left := left - block.count) <= 0:
                break
    return left < limit


async def _no_lanes(store: Store, queue: str, lane: str | None) -> str:
    if lane is None or not (others := [folder.node or "" for folder in await list_folders(store, queue)]):
        return await no_events_in(store, queue)
    named = ", ".join(others[:NAMED_LANES]) + ", ..." * (len(others) > NAMED_LANES)
    return f"Lane {lane} of queue {queue} holds no events. These do: {named}."
