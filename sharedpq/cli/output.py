"""Data goes to stdout; messages and progress go to stderr. Text from outside is never taken for markup."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec
import typer

from sharedpq.base.errors import ConfigError
from sharedpq.base.text import printable, printable_lines

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress
    from rich.table import Table


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def complain(message: str) -> None:
    for line in message.split("\n"):
        tell(f"sharedpq: {line}")


def print_json(value: object, *, indent: int = 2) -> None:
    print(msgspec.json.format(msgspec.json.encode(value), indent=indent).decode(), flush=True)


def write_bytes(lines: bytes) -> None:
    sys.stdout.buffer.write(printable_lines(lines) if sys.stdout.isatty() else lines)
    sys.stdout.buffer.flush()


def confirm(question: str, yes: bool) -> None:
    """Return only if the operator agrees."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise ConfigError("nothing was destroyed; add --yes to go ahead")
    typer.confirm(question, abort=True, err=True)


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 400  # In a pipe, a row stays on one line.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """Make a plain table. A column whose name starts with > is aligned to the right."""
    from rich.table import Table
    from rich.text import Text

    made = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        made.add_column(column.lstrip(">"), justify="right" if column.startswith(">") else "left", overflow="fold")
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else Text(_cell(cell)) for cell in row))
    return made


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value))


def progress() -> "Progress":
    """Make a progress bar that shows only on a terminal, and leaves nothing behind."""
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.completed:,.0f} events"),
        TimeElapsedColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
