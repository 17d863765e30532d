"""`sharedpq drain`"""

import asyncio
import logging
from typing import TYPE_CHECKING, Annotated

import typer

from sharedpq.base.errors import ConfigError, Error
from sharedpq.base.settings import suggest
from sharedpq.base.units import format_duration, plural
from sharedpq.cli.empty_queue import stored_queues
from sharedpq.cli.logs import set_up_logs
from sharedpq.cli.options import ConfigFile, StoreUrl, duration, queue_name
from sharedpq.cli.output import progress, tell
from sharedpq.cli.runtime import interruptible, run_relay
from sharedpq.cli.settings import as_command, destination_at, load_config, to_config
from sharedpq.fleet.pauses import read_pauses
from sharedpq.format.names import SOURCE_PREFIX
from sharedpq.node.contact import existing_store
from sharedpq.node.node import Node
from sharedpq.store.urls import scheme_of

if TYPE_CHECKING:
    from sharedpq.relay.config.model import Config
    from sharedpq.relay.drain import Leftovers
    from sharedpq.relay.relay import Relay

HEARTBEAT = 1.0  # It must beat three times before it may judge a node absent.


def drain(
    queue: Annotated[str | None, typer.Argument(metavar="[QUEUE]", help="[default: every queue]")] = None,
    store: StoreUrl = None,
    config: ConfigFile = None,
    to: Annotated[
        str | None, typer.Option(metavar="NAME|URL|-", help="[default: each queue's configured destination]")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Take late nodes' lanes too, even in maintenance.")] = False,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="Give up after this long.")] = None,
) -> None:
    """Deliver the orphans, then exit."""
    set_up_logs(level=logging.WARNING)
    settings = load_config(config, store)
    run_relay(_drain(settings, queue and queue_name(queue), to, force, duration("--timeout", timeout)))


async def _drain(config: "Config", queue: str | None, to: str | None, force: bool, timeout: float | None) -> None:
    from sharedpq.relay.relay import Relay

    async with existing_store(config.store) as (store, _):
        stored = await stored_queues(store)
        await store.now()
        paused = await read_pauses(store)
    if queue and stored and queue not in stored and queue not in config.queue_names():
        tell(f"The store has no backlog in queue {queue}; {suggest(queue, stored)}")
    routes = _routes(config, [queue] if queue else stored, to, named=bool(queue))
    settings = config.model_copy(update=as_command(config, "drain", heartbeat=HEARTBEAT) | routes)
    for_programs = {settings.queue_name(name) for name, each in settings.destinations.items() if each.only_stores}
    if queue in for_programs or (to and for_programs):
        raise ConfigError("a destination of type queue only stores; say with --to where else the events go")
    if waiting := sorted((paused.keys() & settings.queue_names().keys() & set(stored)) - for_programs):
        raise Error(f"queue {waiting[0]} is paused; run `sharedpq resume {waiting[0]}`, or name another queue")
    relay = Relay(await Node.open(settings), settings)
    try:
        await relay.start(listen=False, scan=False)
        left = await interruptible(_watch(relay, config.orphans.threshold, force, timeout))
    finally:
        await relay.stop()
        totals = [destination.queue.totals for destination in relay.destinations.values()]
        dead = sum(each.dead.events for each in totals)
        also = f", and made {plural(dead, 'dead letter')}" if dead else ""
        tell(f"Delivered {plural(sum(each.delivered.events for each in totals), 'event')}{also}.")
    for name in sorted(for_programs & set(stored)):
        tell(f"Queue {name} was left to the program that drains it.")
    for lane in left.live:
        tell(f"Node {lane.node}'s backlog in queue {lane.queue} has a live owner, and was left to it.")
    problems = [
        f"queue {name} has no destination; use --to" for name in stored if not queue and name not in relay.node.queues
    ]
    problems += [
        f"maintenance holds node {x.node}'s backlog in queue {x.queue}; --force takes it" for x in left.in_maintenance
    ]
    problems += [
        f"the owner of node {x.node}'s backlog in queue {x.queue} is not absent yet; --force takes it once it is late"
        for x in left.waiting
    ]
    problems += (
        [f"{plural(left.unfinished, 'event')} could not be finished, and stay queued"] if left.unfinished else []
    )
    if problems:
        raise Error("\n".join(problems))


def _routes(config: "Config", queues: list[str], to: str | None, *, named: bool) -> dict[str, object]:
    """Return the sources and destinations that drain these queues."""
    if to is None:
        owners = {config.queue_name(name): name for name in config.destinations}
        if not config.destinations or (named and queues[0] not in config.queue_names()):
            raise ConfigError("say where the events go, with --to or with a --config that has the queue")
        if named and not queues[0].startswith(SOURCE_PREFIX):
            return {"sources": {}, "destinations": {owners[queues[0]]: config.destinations[owners[queues[0]]]}}
        return {}
    if to in config.destinations:
        target = config.destinations[to]
        queues = queues if named else [config.queue_name(to)]
    elif config.destinations and to != "-" and not scheme_of(to) and "/" not in to:
        raise ConfigError(f"--to: there is no destination {to!r}; {suggest(to, config.destinations)}")
    else:
        target = to_config({"destinations": {"to": destination_at(to)}}).destinations["to"]
    queue = {name: target.queue.model_copy(update={"name": name, "max_age": None}) for name in queues}
    return {"sources": {}, "destinations": {name: target.model_copy(update={"queue": queue[name]}) for name in queues}}


async def _watch(relay: "Relay", threshold: float, force: bool, timeout: float | None) -> "Leftovers":
    from sharedpq.relay.drain import drain

    queues = [destination.queue for destination in relay.destinations.values()]
    work = asyncio.create_task(drain(relay, threshold, force=force))
    try:
        with progress() as bar:
            task = bar.add_task("Draining", total=None)
            async with asyncio.timeout(timeout):
                while not work.done():
                    if relay.failure:
                        raise Error(relay.failure)
                    done = sum(queue.totals.delivered.events for queue in queues)
                    bar.update(task, completed=done, total=done + sum(x.backlog().events for x in queues) or None)
                    await asyncio.wait([work], timeout=0.1)
        return work.result()
    except TimeoutError:
        errors = "".join(f": {x.health.last_error}" for x in relay.destinations.values() if x.health.last_error)
        raise Error(f"not done after {format_duration(timeout or 0)}, and the rest stays queued{errors}") from None
    finally:
        work.cancel()
