"""The library's keyword arguments, which mirror the configuration's keys."""

import os
from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, TypeAlias, TypedDict

import pydantic

from sharedpq.base.errors import ConfigError
from sharedpq.base.settings import Duration, Positive, suggest
from sharedpq.base.tasks import deadline_in
from sharedpq.base.units import parse_duration
from sharedpq.node.settings import FleetSettings, NodeSettings, OrphanSettings, StoreSettings
from sharedpq.queue.settings import Ordering, QueueSettings, check_queue_name
from sharedpq.store.urls import local_path

Time: TypeAlias = float | str | timedelta
Url: TypeAlias = str | os.PathLike[str]
Compression: TypeAlias = Literal["none", "gzip", "zstd"]
_NEWER_NAMES = {"adopt": "enabled", "store_id": "id"}  # The older ones are the configuration's keys.


class NodeOptions(TypedDict, total=False):
    node: str | None
    heartbeat_interval: Time
    on_shutdown: Literal["handoff", "keep"]
    shutdown_timeout: Time
    adopt: bool
    enabled: bool
    poll_interval: Time
    scan_interval: Time
    threshold: Time
    options: Mapping[str, Any]
    store_id: str | None
    id: str | None
    migrate_from: Url | Mapping[str, Any] | None
    min_free_space: int | str
    max_size: int | str | None


class QueueOptions(TypedDict, total=False):
    max_size: int | str
    when_full: Literal["block", "drop_new", "drop_oldest"]
    max_age: Time | None
    segment_size: int | str
    buffer_size: int | str
    flush_interval: Time
    commit_interval: Time
    compression: Compression
    ordering: Ordering
    strict_ordering: bool
    drain_rate: float
    ack_timeout: Time
    max_attempts: int | None
    retry_backoff: Time


class LibraryQueueSettings(QueueSettings):
    ack_timeout: Annotated[Duration, Positive] = 300.0
    max_attempts: Annotated[int, pydantic.Field(strict=True, gt=0)] | None = None
    retry_backoff: Duration = 0.0


def absolute(url: Url) -> str:
    """For a store that is opened later, when the program may be in another folder."""
    text = os.fspath(url)
    return (text.strip() and local_path(text)) or text


def fleet_settings(url: Url, options: Mapping[str, object]) -> FleetSettings:
    keys = {
        "store": StoreSettings.model_fields,
        "node": NodeSettings.model_fields,
        "orphans": OrphanSettings.model_fields,
    }
    sections: dict[str, dict[str, object]] = {
        "store": {"url": os.fspath(url), "migrate_from": None},
        "node": {},
        "orphans": {},
    }
    for key, value in options.items():
        _check_argument(key, NodeOptions.__annotations__, QueueOptions.__annotations__, "node.queue()")
        if (older := _NEWER_NAMES.get(key)) and options.get(older, value) != value:
            raise ConfigError(f"{key}: contradicts {older}, which is its older name; give only {key}")
        key = older or key
        if key == "node":
            sections["node"]["id"] = value
        else:
            sections[next(name for name in keys if key in keys[name])][key] = value
    return FleetSettings.parse(sections)


def queue_settings(name: str, options: Mapping[str, object]) -> LibraryQueueSettings:
    if not isinstance(name, str):
        raise ConfigError(f"queue: a name is a str, not {type(name).__name__}")
    for key in options:
        _check_argument(key, QueueOptions.__annotations__, NodeOptions.__annotations__, "open()")
    try:
        check_queue_name(name)
    except ValueError as error:
        raise ConfigError(f"queue: {error}") from None
    return LibraryQueueSettings.parse(options)


def seconds_of(argument: str, time: Time | None) -> float | None:
    try:
        return None if time is None else parse_duration(time, bare_seconds=True)
    except ValueError as error:
        raise ConfigError(f"{argument}: {error}") from None


def deadline_for(timeout: Time | None) -> float | None:
    return deadline_in(seconds_of("timeout", timeout))


def _check_argument(key: str, known: Collection[str], others: Collection[str], their_place: str) -> None:
    if key not in known:
        hint = f"give it to {their_place}" if key in others else suggest(key, known)
        raise ConfigError(f"{key}: unknown argument; {hint}")
