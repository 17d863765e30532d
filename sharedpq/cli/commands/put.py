"""`sharedpq put`"""

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from sharedpq.base.errors import ConfigError, Error
from sharedpq.base.tasks import monotonic
from sharedpq.base.threads import Threads
from sharedpq.base.units import format_size, plural
from sharedpq.cli.logs import set_up_logs
from sharedpq.cli.options import ConfigFile, StoreUrl, duration, queue_name, size
from sharedpq.cli.output import progress, tell
from sharedpq.cli.runtime import interruptible, run_async
from sharedpq.cli.settings import as_command, load_config
from sharedpq.format.block import Block
from sharedpq.node.node import Node
from sharedpq.payload.files import InputFormat
from sharedpq.queue.queue import Queue
from sharedpq.queue.settings import MAX_EVENT

if TYPE_CHECKING:
    from sharedpq.relay.config.model import Config


def put(
    queue: Annotated[str, typer.Argument(metavar="QUEUE")],
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Paths, globs or URLs. [default: standard input]")
    ] = None,
    store: StoreUrl = None,
    config: ConfigFile = None,
    max_event: Annotated[str, typer.Option(metavar="SIZE", help="The longest event.")] = "1MB",
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long to wait for room.")] = "30s",
    form: Annotated[
        InputFormat, typer.Option("--format", case_sensitive=False, help="auto is json for a .json file, else lines.")
    ] = InputFormat.AUTO,
) -> None:
    """Enqueue each line, or each JSON value, of standard input or of files. They may be compressed."""
    from sharedpq.cli.inputs import find_inputs, read_blocks

    set_up_logs(level=logging.WARNING)
    settings, longest = load_config(config, store), size("--max-event", max_event)
    if not 0 < longest <= MAX_EVENT:
        raise ConfigError(f"--max-event: must be more than 0 and at most {format_size(MAX_EVENT)}")
    inputs = [read_blocks(source, longest, form, tell) for source in find_inputs(files or [], settings.store.options)]
    run_async(_put(settings, queue_name(queue), inputs, duration("--timeout", timeout) or 0))


async def _put(config: "Config", name: str, inputs: list[Iterator[Block]], timeout: float) -> None:
    node = await Node.open(config.model_copy(update=as_command(config, "put")))
    queue = node.queue(name, config.queue_settings(name))
    try:
        await node.start()
        await interruptible(_feed(queue, inputs, timeout))
    finally:
        await node.stop()
        stored, dropped = queue.totals.queued, sum(count.events for count in queue.totals.dropped.values())
        also = f"; its when_full policy dropped {plural(dropped, 'event')}" if dropped else ""
        tell(f"Stored {plural(stored.events, 'event')} ({format_size(stored.bytes)}) in queue {name}{also}.")


async def _feed(queue: Queue, inputs: list[Iterator[Block]], timeout: float) -> None:
    with contextlib.closing(Threads(1)) as thread, progress() as bar:
        task = bar.add_task("Storing", total=None)
        try:
            for blocks in inputs:
                while block := await thread.run(next, blocks, None):
                    await queue.put([block], monotonic() + timeout, wait=False)
                    bar.update(task, completed=queue.totals.queued.events)
        except Error:
            with contextlib.suppress(Error):
                await queue.flush(monotonic() + timeout)  # So that the count says exactly where to go on from.
            raise
        await queue.flush()
