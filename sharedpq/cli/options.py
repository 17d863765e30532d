"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from sharedpq.base.errors import ConfigError
from sharedpq.base.units import parse_duration, parse_size
from sharedpq.format.names import SOURCE_PREFIX
from sharedpq.queue.settings import check_queue_name


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


StoreUrl = Annotated[
    str | None,
    typer.Option("--store", envvar="SHAREDPQ_STORE", metavar="URL", help="A path or a URL. [default: ./sharedpq-data]"),
]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", envvar="SHAREDPQ_CONFIG", metavar="FILE", help="The YAML configuration.")
]
Logs = Annotated[
    LogFormat, typer.Option("--log-format", envvar="SHAREDPQ_LOG_FORMAT", case_sensitive=False, help="For stderr.")
]
Admin = Annotated[str | None, typer.Option("--admin", metavar="HOST:PORT", help="The admin port, or 'off'.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be done, and change nothing.")]


def duration(flag: str, text: str | None) -> float | None:
    try:
        return None if text is None else parse_duration(text)
    except ValueError as error:
        raise ConfigError(f"{flag}: {error}") from None


def size(flag: str, text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise ConfigError(f"{flag}: {error}") from None


def queue_name(name: str) -> str:
    """Check the name of a queue that may be a source's."""
    try:
        check_queue_name(name.removeprefix(SOURCE_PREFIX))
    except ValueError as error:
        raise ConfigError(f"QUEUE: {error}") from None
    return name
