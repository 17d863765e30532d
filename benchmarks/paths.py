"""The CPU that each protocol's path costs, beside release 1 and beside plain JSON lines from HTTP to HTTP."""

import json
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import cramjam
import msgpack
from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from benchmarks.measure import Row, Sample, cpu_seconds, events, megabytes
from benchmarks.relay import start_node
from benchmarks.s3 import metric
from benchmarks.sink import Sink
from tests.support import release1
from tests.support.processes import CURRENT, Node, Processes, Python, wait_until

SENDERS, SECONDS, COUNT = 4, 3, 1000
NANOS = 1_767_225_600 * 10**9
LINES = events(COUNT)


class Path(NamedTuple):
    source: dict[str, Any]
    destination: dict[str, Any]
    request: Callable[[], bytes]  # What a sender writes, each time that it has had an answer.
    count: int = COUNT
    is_in_release_1: bool = True


def post(path: str, kind: str, body: bytes) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: relay\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def lines(count: int = COUNT) -> bytes:
    return post("/", "application/x-ndjson", b"\n".join([*LINES[:count], b""]))


def hec() -> bytes:
    envelopes = (b'{"time":1767225600.%03d,"sourcetype":"app","event":%s}' % pair for pair in enumerate(LINES))
    return post("/services/collector/event", "application/json", b"".join(envelopes))


def otlp(*, as_json: bool) -> bytes:
    """Each record has about as many bytes as a line, in a text and three attributes."""
    records = [
        {
            "timeUnixNano": str(NANOS + number * 1_234_567),
            "observedTimeUnixNano": str(NANOS + number * 1_234_567 + 1000),
            "severityNumber": 9,
            "severityText": "INFO",
            "body": {"stringValue": fields["message"]},
            "attributes": [
                {"key": "host", "value": {"stringValue": fields["host"]}},
                {"key": "trace", "value": {"stringValue": fields["trace"]}},
                {"key": "status", "value": {"intValue": str(fields["status"])}},
            ],
        }
        for number, fields in enumerate(map(json.loads, LINES))
    ]
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "orders"}}]}
    export = {
        "resourceLogs": [{"resource": resource, "scopeLogs": [{"scope": {"name": "app"}, "logRecords": records}]}]
    }
    if as_json:
        return post("/v1/logs", "application/json", json.dumps(export, separators=(",", ":")).encode())
    body = json_format.ParseDict(export, ExportLogsServiceRequest()).SerializeToString()
    return post("/v1/logs", "application/x-protobuf", body)


def syslog() -> bytes:
    return b"".join(b"<14>1 2026-01-01T00:00:00.000Z web app 1 - - %s\n" % line[:210] for line in LINES)


def bulk() -> bytes:
    body = b"".join(b'{"create":{"_index":"logs"}}\n%s\n' % line for line in LINES)
    return post("/_bulk", "application/x-ndjson", body)


def loki() -> bytes:
    """A push in protobuf, as Promtail and Alloy send it, with ten streams."""

    def field(number: int, value: bytes | int) -> bytes:
        if isinstance(value, bytes):
            return bytes([number << 3 | 2]) + varint(len(value)) + value
        return bytes([number << 3]) + varint(value)

    def varint(value: int) -> bytes:
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    def stream(number: int) -> bytes:
        stamps = (field(1, field(1, int(time.time())) + field(2, 1001 * at + 1)) for at in range(COUNT))
        entries = (field(2, stamp + field(2, line)) for stamp, line in zip(stamps, LINES[number::10], strict=False))
        return field(1, field(1, b'{app="orders", pod="web-%d"}' % number) + b"".join(entries))

    body = bytes(cramjam.snappy.compress_raw(b"".join(map(stream, range(10)))))
    return post("/loki/api/v1/push", "application/x-protobuf", body)


def forward() -> bytes:
    """As Fluent Bit sends it, with metadata beside each time."""
    stamps = (msgpack.ExtType(0, (1_767_225_600 << 32 | 1000 * at).to_bytes(8)) for at in range(COUNT))
    entries = [[[stamp, {}], json.loads(line)] for stamp, line in zip(stamps, LINES, strict=True)]
    return bytes(msgpack.packb(["app", entries, {"chunk": "c"}]))


HTTP, BULK = {"type": "http"}, {"type": "elasticsearch"}
PATHS = {
    "JSON lines, HTTP to HTTP": Path(HTTP, HTTP, lines),
    "Ten events a request": Path(HTTP, HTTP, partial(lines, 10), 10),
    "HEC to HEC": Path({"type": "splunk_hec"}, {"type": "splunk_hec", "token": "t"}, hec),
    "OTLP protobuf to JSON lines": Path({"type": "otlp"}, HTTP, partial(otlp, as_json=False)),
    "OTLP JSON to OTLP": Path({"type": "otlp"}, {"type": "otlp"}, partial(otlp, as_json=True)),
    "HTTP to Elasticsearch": Path(HTTP, BULK | {"index": "logs"}, lines),
    "Syslog to syslog, over TCP": Path({"type": "syslog", "protocol": "tcp"}, {"type": "syslog"}, syslog),
    "Bulk to bulk": Path(BULK, BULK, bulk, is_in_release_1=False),
    "Loki to Loki": Path({"type": "loki"}, {"type": "loki"}, loki, is_in_release_1=False),
    "Forward to HTTP": Path({"type": "fluent"}, HTTP, forward, is_in_release_1=False),
}


def send_for_a_while(node: Node, request: bytes, is_answered: bool) -> int:
    """Return how many requests were taken."""
    address, ends_at, sent = urlsplit(node.url.partition(" ")[0]), time.monotonic() + SECONDS, 0
    with socket.create_connection((address.hostname, address.port)) as connection, connection.makefile("rb") as replies:
        while time.monotonic() < ends_at:
            connection.sendall(request)
            sent += 1
            if request.startswith(b"POST"):
                head = b"".join(iter(replies.readline, b"\r\n")).lower()
                body = replies.read(int((head.partition(b"content-length:")[2].split() or [b"0"])[0]))
                if not head.startswith(b"http/1.1 2"):
                    raise RuntimeError(f"the node answered {head + body[:300]!r}")
            elif is_answered:
                replies.read(len(msgpack.packb({"ack": "c"})))
    return sent


def cost(path: Path, python: Python, processes: Processes) -> Sample:
    is_stream, request = path.destination["type"] == "syslog", path.request()
    with Sink("tcp" if is_stream else "http") as sink:
        out = path.destination | ({"address": f"127.0.0.1:{sink.port}"} if is_stream else {"url": sink.url})
        sources = {"in": path.source | {"listen": "127.0.0.1:0"}}
        node = start_node(processes, sink, python=python, only_sources=sources, destinations={"out": out})
        cpu, started = cpu_seconds(node.pid), time.monotonic()
        with ThreadPoolExecutor(SENDERS) as pool:
            count = path.count * sum(pool.map(lambda _: send_for_a_while(node, request, not is_stream), range(SENDERS)))
        if is_stream:
            sink.wait_for(count)
        wait_until(lambda: not metric(node, "backlog_events", queue="out"), "the backlog", 300, interval=0.2)
        seconds, cpu = time.monotonic() - started, cpu_seconds(node.pid) - cpu
        if metric(node, "dead_events_total", queue="out"):
            raise RuntimeError(f"events were refused:\n{node.stderr}")
        return Sample(count / seconds, cpu / count * 1e6, megabytes(node.peak_memory()))


def rows() -> list[Row]:
    found = []
    for name, path in PATHS.items():
        found.append(Row(name, "events/s", partial(cost, path, CURRENT)))
        if path.is_in_release_1:
            found.append(Row(f"{name}, release 1", "events/s", partial(cost, path, release1.python())))
    return found
