"""The settings of a node and its store."""

import os
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

import pydantic

from sharedpq.base.settings import BadKey, Choice, Duration, Name, Positive, Settings, Size, normal_choice
from sharedpq.base.units import format_duration, format_size, parse_size
from sharedpq.node.memory_limit import SMALLEST, automatic_budget
from sharedpq.queue.settings import Auto
from sharedpq.store.urls import DEFAULT_URL, local_path
from sharedpq_scanner.absence import LIVE_BEATS

MAX_WORKERS = 64


class Amount(NamedTuple):
    """A size, or a share of the filesystem."""

    size: int = 0
    share: float = 0.0

    def of(self, total: int) -> int:
        return self.size + int(self.share * total)


def _amount(value: object) -> Amount:
    if match := re.fullmatch(r"\s*(\d{1,3}(?:\.\d+)?)\s*%\s*", str(value)):
        if float(match[1]) > 100:
            raise ValueError(f"{value!r} is more than the whole filesystem")
        return Amount(share=float(match[1]) / 100)
    return value if isinstance(value, Amount) else Amount(size=parse_size(value))


SizeOrShare = Annotated[Amount, pydantic.PlainValidator(_amount)]


class Location(Settings):
    url: str
    options: dict[str, Any] = pydantic.Field(default_factory=dict, repr=False)


def _source(value: object, info: pydantic.ValidationInfo) -> Location | Literal["auto"] | None:
    if value is None or isinstance(value, Location):
        return value
    if normal_choice(value) == "auto":
        return "auto"
    keys = {"url": os.fspath(value)} if isinstance(value, str | os.PathLike) else value
    return Location.model_validate(keys, context=info.context)


class StoreSettings(Location):
    url: str = DEFAULT_URL
    id: str | None = None
    required_at_start: bool = True  # Only `sharedpq run` looks at this.
    migrate_from: Annotated[Location | Literal["auto"] | None, pydantic.PlainValidator(_source)] = "auto"
    min_free_space: Annotated[SizeOrShare | None, Auto] = None
    max_size: SizeOrShare | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(old := self.migrate_from, Location) and (old.url, old.options) == (self.url, self.options):
            raise BadKey("migrate_from", "is the store itself")
        if self.max_size == Amount():
            raise BadKey("max_size", "must be more than 0; null means no limit")
        if self.max_size and self.max_size.share and local_path(self.url) is None:
            raise BadKey("max_size", "an object store has no capacity to take a share of; give a size")
        return self


def _workers(value: object) -> int | None:
    text = str(value).strip().lower()
    if text == "auto":
        return None
    if not (re.fullmatch(r"[0-9]{1,3}", text) and 1 <= int(text) <= MAX_WORKERS):
        raise ValueError(f"{value!r} is not a number from 1 to {MAX_WORKERS}, or auto")
    return int(text)


class NodeSettings(Settings):
    id: Name | None = None
    workers: Annotated[int | None, pydantic.PlainValidator(_workers)] = 1  # Only `sharedpq run` looks at this.
    heartbeat_interval: Annotated[Duration, Positive] = 10.0
    on_shutdown: Annotated[Literal["handoff", "keep"], Choice] = "handoff"
    shutdown_timeout: Annotated[Duration, Positive] = 20.0
    memory: Annotated[Size | None, Auto] = None
    poll_interval: Annotated[Annotated[Duration, Positive] | None, Auto] = None

    @pydantic.model_validator(mode="after")
    def _check_memory(self) -> Self:
        if self.memory is not None and self.memory < SMALLEST:
            raise BadKey("memory", f"must be at least {format_size(SMALLEST)}, or auto")
        return self


class OrphanSettings(Settings):
    enabled: bool = True
    scan_interval: Annotated[Duration, Positive] = 60.0
    threshold: Annotated[Duration, Positive] = 1200.0


class FleetSettings(Settings):
    store: StoreSettings = pydantic.Field(default_factory=StoreSettings)
    node: NodeSettings = pydantic.Field(default_factory=NodeSettings)
    orphans: OrphanSettings = pydantic.Field(default_factory=OrphanSettings)

    def memory_budget(self, workers: int = 1) -> int:
        """Return the budget of one process."""
        return self.node.memory or automatic_budget(self.buffer_sizes(), workers)

    def buffer_sizes(self) -> int:
        """Return the sum of the queues' `buffer_size` keys that are set, which the budget must allow for."""
        return 0

    @pydantic.model_validator(mode="after")
    def _check_threshold(self) -> Self:
        least = LIVE_BEATS * self.node.heartbeat_interval
        if self.orphans.threshold < least - 1e-9:
            problem = f"must be at least three heartbeats ({format_duration(least)}); or lower heartbeat_interval"
            raise BadKey("orphans.threshold", problem)
        return self
