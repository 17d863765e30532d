"""`sharedpq demo`"""

from typing import Annotated

import typer

from sharedpq.base.errors import Error
from sharedpq.base.units import MB
from sharedpq.cli.runtime import interruptible, run_async
from sharedpq.payload.files import InputFormat

MAX_LINES = 200_000
MAX_SIZE = 64 * MB


def demo(
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="A log to send. [default: made-up lines]")
    ] = None,
    store: Annotated[
        str | None, typer.Option(metavar="URL", help="Work in a new folder below this. [default: a temporary one]")
    ] = None,
    share: Annotated[
        bool, typer.Option("--share", help="Let both survivors drain the backlog at once, which gives up its order.")
    ] = False,
) -> None:
    """Watch a fleet recover. Three real nodes, an outage, a kill -9, and a count of what arrived."""
    from sharedpq.cli.demo.scenario import tell_story

    lines, whole = _read(file) if file else ([b"order %d was paid" % number for number in range(30_000)], True)
    if len(lines) < 3:
        raise Error(f"{file} has fewer than three lines, and each node needs one")
    if not whole:
        print(f"The demo sends only the first {len(lines):,} lines of the file.")
    if not run_async(interruptible(tell_story(lines, store, share=share))):
        raise typer.Exit(1)


def _read(file: str) -> tuple[list[bytes], bool]:
    from sharedpq.cli.inputs import find_inputs, read_blocks

    lines: list[bytes] = []
    size = 0
    for source in find_inputs([file], {}):
        for block in read_blocks(source, MB, InputFormat.AUTO, lambda doubt: None):
            if len(lines) >= MAX_LINES or size >= MAX_SIZE:
                return lines, False
            lines += block.events()
            size += len(block.data)
    return lines, True
