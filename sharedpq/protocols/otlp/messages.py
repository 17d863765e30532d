"""OTLP's requests and replies, in both encodings."""

import base64
import contextlib
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from google.protobuf import json_format, unknown_fields
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

from sharedpq.base.text import printable
from sharedpq.base.units import KB
from sharedpq.payload.lines import BadInput, TooLarge
from sharedpq.protocols.otlp.parts import check_values, cut
from sharedpq.protocols.otlp.stored import Kind


class Schema(NamedTuple):
    request: Any
    response: Any
    key: str  # The JSON name of the request's only field.
    rejected: str  # The field that counts what a partial success left out.
    item: str


SCHEMAS = {
    "logs": Schema(
        logs.ExportLogsServiceRequest, logs.ExportLogsServiceResponse,
        "resourceLogs", "rejected_log_records", "log record",
    ),
    "metrics": Schema(
        metrics.ExportMetricsServiceRequest, metrics.ExportMetricsServiceResponse,
        "resourceMetrics", "rejected_data_points", "data point",
    ),
    "traces": Schema(
        traces.ExportTraceServiceRequest, traces.ExportTraceServiceResponse,
        "resourceSpans", "rejected_spans", "span",
    ),
}  # fmt: skip
PART_SIZE = 64 * KB
_Status = logs.ExportLogsPartialSuccess  # It has the wire format of google.rpc.Status, which is in another package.
IDS = frozenset(("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id"))
_SURROGATE = re.compile("[\ud800-\udfff]")
_FIELDS = msgspec.json.Decoder(dict[str, list[msgspec.Raw]])
# The library raises SystemError for a key that is not Unicode.
_MALFORMED = (DecodeError, json_format.Error, ValueError, TypeError, OverflowError, RecursionError, SystemError)


def parse(kind: Kind, body: bytes) -> Any:
    """Return an export request, or raise BadInput. One with nothing but unknown fields was meant for elsewhere.

    A request of any size goes through `parts_of` or `walk`.
    """
    schema = SCHEMAS[kind.otlp_signal]
    request = schema.request()
    try:
        check_values(kind.otlp_encoding, request.DESCRIPTOR, body)
        if kind.otlp_encoding == "json":
            has_others = any(_read_json(body, request).values())
        else:
            request.ParseFromString(body)
            has_others = len(unknown_fields.UnknownFieldSet(request)) > 0
        if has_others and not request.ListFields():
            raise ValueError(f"it has no {schema.key}")
    except (BadInput, *_MALFORMED) as error:
        raise _refusal(kind, error) from None
    return request


def parts_of(
    kind: Kind, body: bytes, size: int, *, may_grow: bool = False, within: range | None = None
) -> Iterator[bytes]:
    """Yield an export request as smaller ones; see `cut`."""
    descriptor = SCHEMAS[kind.otlp_signal].request.DESCRIPTOR
    try:
        yield from cut(
            kind.otlp_encoding,
            descriptor,
            body,
            range(len(body)) if within is None else within,
            size,
            may_grow=may_grow,
        )
    except BadInput as error:
        raise _refusal(kind, error) from None


def walk(kind: Kind, body: bytes, within: range | None = None) -> Iterator[Any]:
    """Yield an export request as small parsed ones, and raise BadInput on reaching one that is not sound."""
    return (parse(kind, part) for part in parts_of(kind, body, PART_SIZE, within=within))


def count_items(signal: str, request: Any) -> int:
    """Count the log records, spans or data points, which are what a partial success reports."""
    if signal == "logs":
        return sum(len(scope.log_records) for each in request.resource_logs for scope in each.scope_logs)
    if signal == "traces":
        return sum(len(scope.spans) for each in request.resource_spans for scope in each.scope_spans)
    found = (metric for each in request.resource_metrics for scope in each.scope_metrics for metric in scope.metrics)
    return sum(len(getattr(metric, data).data_points) for metric in found if (data := metric.WhichOneof("data")))


def merge(kind: Kind, bodies: Sequence[bytes]) -> bytes | None:
    """Join requests into one, or return None if that would change their content."""
    if kind.otlp_encoding == "protobuf" or len(bodies) == 1:
        return b"".join(bodies)
    key = SCHEMAS[kind.otlp_signal].key
    with contextlib.suppress(*_MALFORMED, msgspec.DecodeError):
        requests = [_FIELDS.decode(body) for body in bodies]
        if all(request.keys() == {key} for request in requests):
            return msgspec.json.encode({key: [resource for request in requests for resource in request[key]]})
    return None


def write_response(kind: Kind, rejected: int = 0, message: str = "") -> bytes:
    schema = SCHEMAS[kind.otlp_signal]
    response = schema.response(
        partial_success={schema.rejected: rejected, "error_message": message} if message else None
    )
    if kind.otlp_encoding == "json":
        return msgspec.json.encode(json_format.MessageToDict(response))
    return bytes(response.SerializeToString())


def read_response(signal: str, body: bytes) -> tuple[int, str] | None:
    """Return how many items were rejected and why, or None if this is no export response."""
    schema = SCHEMAS[signal]
    response = schema.response()
    try:
        if _is_json(body):
            _read_json(body, response)
        elif body.strip():
            response.ParseFromString(body)
    except _MALFORMED:
        return None
    return max(0, getattr(response.partial_success, schema.rejected)), response.partial_success.error_message


def write_status(encoding: str, message: str) -> bytes:
    if encoding == "json":
        return msgspec.json.encode({"message": message})
    return _Status(error_message=message).SerializeToString()


def read_status(body: bytes) -> str:
    """Return an error's message, or else the whole body as text."""
    message = None
    with contextlib.suppress(*_MALFORMED):
        message = json.loads(body).get("message") if _is_json(body) else _Status.FromString(body).error_message
    return str(message or body.decode(errors="replace"))


def _refusal(kind: Kind, error: Exception) -> BadInput:
    if isinstance(error, TooLarge):
        return TooLarge(str(error))
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else printable(str(error), 300)
    return BadInput(f"the body is not an OTLP {kind.otlp_signal} request in {kind.otlp_encoding}: {cause}")


def _is_json(body: bytes) -> bool:
    return body.startswith(b"{")  # In protobuf this byte would open a group, and OTLP has none.


def _read_json(body: bytes, message: Any) -> Any:
    fields = json.loads(body.decode(), object_hook=_to_protobuf_json, parse_constant=_reject_constant)
    _check_objects(fields, message.DESCRIPTOR, "it")
    json_format.ParseDict(fields, message, ignore_unknown_fields=True)
    return fields


def _check_objects(fields: object, descriptor: Any, name: str) -> None:
    """The library would read text where a message belongs as an empty message, and so lose it."""
    if not isinstance(fields, dict):
        raise ValueError(f"{name} must be an object")
    for key, value in fields.items():
        if value is not None and (inner := _inner_messages(descriptor).get(key)):
            for each in value if isinstance(value, list) else [value]:
                _check_objects(each, inner, key)


@functools.cache
def _inner_messages(descriptor: Any) -> dict[str, Any]:
    return {key: field.message_type for field in descriptor.fields for key in (field.name, field.json_name)}


def _to_protobuf_json(fields: dict[str, Any]) -> dict[str, Any]:
    """OTLP writes ids in hex, not base64. And senders that cut text short leave halves of surrogate pairs."""
    for key, value in fields.items():
        if not isinstance(value, str):
            continue
        if key in IDS:
            try:
                fields[key] = base64.b64encode(bytes.fromhex(value)).decode()
            except ValueError:
                raise ValueError(f"{key} is not hexadecimal") from None
        elif not value.isascii():
            fields[key] = _SURROGATE.sub("\ufffd", value)
    return fields


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} must be in quotes")
