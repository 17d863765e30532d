"""`sharedpq evict`"""

from typing import Annotated

import typer

from sharedpq.base.units import format_size, plural
from sharedpq.cli.options import AsJson, ConfigFile, StoreUrl
from sharedpq.cli.output import print_json, tell
from sharedpq.cli.runtime import interruptible, run_async
from sharedpq.cli.settings import load_config
from sharedpq.node.contact import existing_store
from sharedpq.node.node_id import unique_id
from sharedpq.node.settings import FleetSettings
from sharedpq.operations.eviction import Eviction, evict_node


def evict(
    node: Annotated[str, typer.Argument(metavar="NODE", help="Its id, as `status` shows it.")],
    store: StoreUrl = None,
    config: ConfigFile = None,
    force: Annotated[bool, typer.Option("--force", help="Even if it is live, or maintenance is on.")] = False,
    as_json: AsJson = False,
) -> None:
    """Reassign the lanes of a node that is gone for good, now."""
    done = run_async(interruptible(_evict(load_config(config, store), node, force)))
    if as_json:
        print_json(done)
    else:
        print("\n".join(_describe(done)))
    for name in done.were_live:
        tell(f"Node {name} was live. If it still runs, it takes its own lanes back, and some events may be repeated.")
    if done.store_is_full:
        tell("The store is full, so `history` may lack the node's totals, and survivors drain its lanes unclaimed.")


async def _evict(settings: FleetSettings, node: str, force: bool) -> Eviction:
    async with existing_store(settings.store) as (store, _):
        return await evict_node(store, node, unique_id("evict"), settings.orphans.threshold, force=force)


def _describe(done: Eviction) -> list[str]:
    evicted = f"Evicted {'nodes' if len(done.nodes) > 1 else 'node'} {', '.join(done.nodes)}."
    lines = [evicted if done.lanes else f"{evicted} There was no backlog to reassign."]
    for x in done.lanes:
        fate = f"goes to node {x.owner}" if x.owner else "waits for a live node that can take it"
        size = f"{plural(x.events, 'event')}, {format_size(x.bytes)}"
        lines.append(f"node {x.node}'s backlog in queue {x.queue} ({size}) {fate}")
    return lines
