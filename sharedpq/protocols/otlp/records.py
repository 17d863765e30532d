"""From log records to JSON events, and from other events to log records."""

import itertools
import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from sharedpq.format.block import LENGTH, Block, Framing, Limits, Origin
from sharedpq.payload.attributes import read_attributes
from sharedpq.protocols.otlp.messages import count_items, walk
from sharedpq.protocols.otlp.stored import Kind
from sharedpq.routing.fields import OTLP_RECORD, Fields
from sharedpq.routing.times import NANOS, from_seconds


class _Event(msgspec.Struct, omit_defaults=True, gc=False):
    """A log record as a JSON event. A key whose value is None is left out."""

    timestamp: str | None = None
    observed_timestamp: str | None = None
    severity_text: str | None = None
    severity_number: int | None = None
    event_name: str | None = None
    trace_id: str | None = None
    span_id: str | None = None
    flags: int | None = None
    attributes: dict[str, Any] | None = None
    dropped_attributes_count: int | None = None
    message: str | None = None
    body: Any = None
    resource: msgspec.Raw | None = None
    resource_schema_url: msgspec.Raw | None = None
    scope: msgspec.Raw | None = None


class _TimeWriter:
    """Writes times with nine digits after the second. It remembers the last second, which most records share."""

    def __init__(self) -> None:
        self._start, self._second = -NANOS, ""

    def write(self, nanos: int) -> str:
        if not 0 <= (fraction := nanos - self._start) < NANOS:
            seconds, fraction = divmod(nanos, NANOS)
            self._start, self._second = nanos - fraction, time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
        return f"{self._second}.{str(fraction).zfill(9)}Z"


def expand(export: Block, kind: Kind, limits: Limits, start: int = 0) -> Iterator[Block]:
    """Yield the records of one stored logs request, and raise BadInput on reaching a part that is not sound.

    Each record repeats its resource, so together they can be far larger than the request. Blocks are therefore
    made one at a time, as they are asked for.
    """
    return _blocks(export, _events_from(walk_stored(export, kind), start), limits, start)


def walk_stored(export: Block, kind: Kind) -> Iterator[Any]:
    """Like `walk`, without copying the request out of its block."""
    size = len(export.data)
    return walk(kind, export.data, range(size - 1) if export.framing is Framing.LINES else range(LENGTH.size, size))


def to_request(block: Block, time_field: str | None = None) -> bytes:
    """Return a protobuf logs request in which each event is a record's body."""
    request, nanos = ExportLogsServiceRequest(), from_seconds(block.time)
    logs, described = request.resource_logs.add(), read_attributes(block.attributes)
    for key in ("source", "peer"):
        if isinstance(value := described.get(key), str):
            logs.resource.attributes.add(key=f"sharedpq.{key}").value.string_value = value
    records = logs.scope_logs.add().log_records
    times = Fields(block, time_field).stamps() or [nanos] * block.count
    for event, own_time in zip(block.events(), times, strict=True):
        body = records.add(time_unix_nano=own_time, observed_time_unix_nano=nanos).body
        try:
            body.string_value = event.decode()
        except UnicodeDecodeError:
            body.bytes_value = event
    return request.SerializeToString()


def _blocks(export: Block, events: Iterable[bytes], limits: Limits, first: int) -> Iterator[Block]:
    described = {key: value for key, value in read_attributes(export.attributes).items() if key not in Kind._fields}
    attributes = msgspec.json.encode(described | {OTLP_RECORD: True})
    for group in _groups(events, limits):
        origin = Origin(f"{export.ids()[0]}-", first) if export.origin else None
        block = replace(Block.of(group, is_json=True), time=export.time, attributes=attributes)
        group.clear()
        yield replace(block, origin=origin, first=first)
        first += block.count


def _groups(events: Iterable[bytes], limits: Limits) -> Iterator[list[bytes]]:
    group: list[bytes] = []
    size = 0
    for event in events:
        if group and (len(group) >= limits.events or size + len(event) >= limits.size):
            yield group
            group, size = [], 0
        group.append(event)
        size += len(event) + 1
    if group:
        yield group


def _events_from(parts: Iterable[Any], start: int) -> Iterator[bytes]:
    for part in parts:
        if start and (count := count_items("logs", part)) <= start:
            start -= count
        else:
            yield from itertools.islice(_events(part), start, None)
            start = 0


def _events(request: Any) -> Iterator[bytes]:
    """The inner loop meets every record, so it reads each field once and makes as few calls as it can."""
    encode, own_times, observed_times = msgspec.json.Encoder().encode, _TimeWriter(), _TimeWriter()
    for logs in request.resource_logs:
        resource, schema_url = _encoded(_pairs(logs.resource.attributes)), _encoded(logs.schema_url)
        for each in logs.scope_logs:
            scope = _encoded(_scope(each))
            for record in each.log_records:
                observed = observed_times.write(nanos) if (nanos := record.observed_time_unix_nano) else None
                body = record.body.string_value or _value(record.body)
                is_text = type(body) is str  # Search indexes need one type for a key.
                event = _Event(
                    own_times.write(nanos) if (nanos := record.time_unix_nano) else observed,
                    observed,
                    record.severity_text or None,
                    record.severity_number or None,
                    getattr(record, "event_name", "") or None,
                    record.trace_id.hex() or None,
                    record.span_id.hex() or None,
                    record.flags or None,
                    _pairs(record.attributes) or None,
                    record.dropped_attributes_count or None,
                    body if is_text else None,
                    None if is_text else body,
                    resource,
                    schema_url,
                    scope,
                )
                yield encode(event)


def _scope(logs: Any) -> dict[str, Any]:
    scope = logs.scope
    fields = {
        "name": scope.name,
        "version": scope.version,
        "attributes": _pairs(scope.attributes),
        "schema_url": logs.schema_url,
    }
    return {key: value for key, value in fields.items() if value}


def _encoded(shared: object) -> msgspec.Raw | None:
    return msgspec.Raw(msgspec.json.encode(shared)) if shared else None


def _pairs(pairs: Sequence[Any]) -> dict[str, Any]:
    """Most values are text or whole numbers, and reading those is quicker than asking which kind a value is."""
    found = {}
    for pair in pairs[:]:  # The library ends a loop over its own list with an exception, which costs more.
        holder = pair.value
        found[pair.key] = holder.string_value or holder.int_value or _value(holder)
    return found


def _value(holder: Any) -> Any:
    if (which := holder.WhichOneof("value")) is None:
        return None
    value = getattr(holder, which)
    if which == "array_value":
        return [_value(each) for each in value.values]
    if which == "kvlist_value":
        return _pairs(value.values)
    return json.dumps(value) if which == "double_value" and not math.isfinite(value) else value
