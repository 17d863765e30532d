"""`sharedpq pause` and `sharedpq resume`"""

from typing import TYPE_CHECKING, Annotated

import typer

from sharedpq.base.errors import ConfigError, Error
from sharedpq.base.text import printable
from sharedpq.base.units import format_time, plural
from sharedpq.cli.commands.maintenance import MAX_LENGTH
from sharedpq.cli.options import ConfigFile, StoreUrl, duration, queue_name
from sharedpq.cli.runtime import interruptible, run_async
from sharedpq.cli.settings import load_config
from sharedpq.node.contact import existing_store
from sharedpq.operations.pausing import pause_queue, require_known, resume_queue, wait_for_followers

if TYPE_CHECKING:
    from sharedpq.relay.config.model import Config

Which = Annotated[str, typer.Argument(metavar="QUEUE")]


def pause(
    queue: Which,
    store: StoreUrl = None,
    config: ConfigFile = None,
    length: Annotated[str | None, typer.Option("--for", metavar="DURATION", help="[default: until 'resume']")] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown in the status.")] = "",
) -> None:
    """Stop a queue's delivery on every node. Events queue meanwhile."""
    if (seconds := duration("--for", length)) is not None and not 0 < seconds <= MAX_LENGTH:
        raise ConfigError("--for: must be more than 0 and at most 366d")
    run_async(interruptible(_pause(load_config(config, store), queue_name(queue), seconds, printable(reason, 500))))


def resume(queue: Which, store: StoreUrl = None, config: ConfigFile = None) -> None:
    """End a queue's pause."""
    run_async(interruptible(_resume(load_config(config, store), queue_name(queue))))


async def _pause(config: "Config", queue: str, seconds: float | None, reason: str) -> None:
    threshold = config.orphans.threshold
    async with existing_store(config.store) as (store, _):
        await require_known(store, queue, threshold, set(config.queue_names()))
        until = (await pause_queue(store, queue, seconds, reason)).until
        print(f"Queue {queue} is paused until {format_time(until) if until else 'it is resumed'}.", flush=True)
        found = await wait_for_followers(store, queue, threshold)
    if found.done:
        print(f"Delivery has stopped on {plural(len(found.done), 'node')}.")
    problems = [f"node {node} runs release 1, which cannot pause, and goes on delivering" for node in found.unable]
    problems += [f"node {node} has not confirmed the pause, and may still be delivering" for node in found.waited_for]
    if problems:
        raise Error("\n".join(problems))


async def _resume(config: "Config", queue: str) -> None:
    async with existing_store(config.store) as (store, _):
        await require_known(store, queue, config.orphans.threshold, set(config.queue_names()))
        was_paused = await resume_queue(store, queue)
    print(f"Queue {queue} " + ("is resumed. Nodes follow within a heartbeat." if was_paused else "was not paused."))
