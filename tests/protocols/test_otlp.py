"""OTLP in and out, through a relay in the test's own process."""

import gc
import gzip
import json
import sys
import time
import tracemalloc

import pytest
from aiohttp import web
from google.rpc.status_pb2 import Status
from msgspec.structs import replace
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.threads import Inline
from sharedpq.base.units import KB, MB
from sharedpq.contracts.destination import PartlySent, SendFailed, SendRefused
from sharedpq.format.block import Block, Origin
from sharedpq.payload.attributes import attributes
from sharedpq.protocols.otlp import destination as otlp
from sharedpq.protocols.otlp.messages import parts_of
from sharedpq.protocols.otlp.stored import Kind
from tests.support.expanding import expanded
from tests.support.live import http_endpoint, running_relay, until
from tests.support.world import simulated

PROTOBUF, JSON = "application/x-protobuf", "application/json"
SOURCE = {"in": {"type": "otlp"}}
METRICS = ExportMetricsServiceRequest(
    resource_metrics=[{"scope_metrics": [{"metrics": [{"name": "m", "sum": {"data_points": [{"as_int": 1}]}}]}]}]
).SerializeToString()
TRACES = ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": [{"name": "s"}]}]}]).SerializeToString()
RICH = b"""{"resourceLogs": [{"future": 1.10,
  "resource": {"attributes": [{"key": "service.name", "value": {"stringValue": "shop"}}]},
  "scopeLogs": [{"scope": {"name": "cart", "version": "2"}, "logRecords": [
    {"timeUnixNano": "1700000000000000001", "severityNumber": 17, "severityText": "ERROR",
     "traceId": "0123456789ABCDEF0123456789abcdef", "spanId": "00000000000000ff",
     "body": {"stringValue": "two\\nlines \\ud83d"}, "attributes": [
       {"key": "n", "value": {"intValue": "9007199254740993"}}, {"key": "x", "value": {"doubleValue": "NaN"}},
       {"key": "b", "value": {"arrayValue": {"values": [{"bytesValue": "/w=="}, {"boolValue": false}, {}]}}}]},
    {"body": {"kvlistValue": {"values": [{"key": "k", "value": {"intValue": 0}}]}}}]}]}]}"""


def logs(*texts, resource="shop"):
    described = {"attributes": [{"key": "service.name", "value": {"string_value": resource}}]}
    scope = {"log_records": [{"body": {"string_value": text}} for text in texts]}
    return ExportLogsServiceRequest(resource_logs=[{"resource": described, "scope_logs": [scope]}]).SerializeToString()


def records_in(body):
    resources = ExportLogsServiceRequest.FromString(body).resource_logs
    return [record for each in resources for scope in each.scope_logs for record in scope.log_records]


def stored(signal, *bodies, encoding="protobuf"):
    described = attributes("in", None, otlp_signal=signal, otlp_encoding=encoding)
    return replace(Block.of(bodies), attributes=described, origin=Origin("q-", 0))


def taken(endpoint):
    return [(request.path, request.body) for request in endpoint.requests if request.status == 200]


def messages(endpoint):
    return [json.loads(line)["message"] for line in endpoint.lines]


@pytest.fixture
def post(client):
    async def post(relay, signal, body, content_type=PROTOBUF, **headers):
        url = f"{relay.addresses['in']}/v1/{signal}"
        async with client.post(url, data=body, headers={"Content-Type": content_type, **headers}) as reply:
            return reply.status, reply.content_type, await reply.read()

    return post


@pytest.fixture
async def collector():
    async with http_endpoint() as endpoint:
        yield endpoint


@pytest.fixture
async def sender(collector):
    [receiver] = otlp.Settings(type="otlp", url=collector.url).build(Inline())
    yield receiver
    await receiver.close()


@pytest.mark.parametrize("queue", [None, {"mode": "always_on"}, {"mode": "smart"}])
async def test_requests_reach_otlp_unchanged_and_records_reach_the_others(tmp_path, post, endpoint, collector, queue):
    destinations = {
        "otel": {"type": "otlp", "url": collector.url + "/base/v1/logs?k=v"},
        "web": {"type": "http", "url": endpoint.url, "id_field": "id"},
    }
    unknown_field = b"\xf8\x07\x01"
    sent = [("metrics", METRICS), ("traces", TRACES), ("logs", logs("a", "b") + unknown_field), ("logs", RICH)]
    async with running_relay(tmp_path, destinations, {"in": {"type": "otlp", "queue": queue}}) as relay:
        for number, (signal, body) in enumerate(sent, 1):
            kind, empty = (JSON, b"{}") if body is RICH else (PROTOBUF, b"")
            reply = await post(relay, signal, gzip.compress(body), kind, **{"Content-Encoding": "gzip"})
            assert reply == (200, kind, empty)
            await until(lambda number=number: len(collector.requests) == number)
        await until(lambda: relay.destinations["web"].queue.totals.delivered.events == 4)
        assert relay.destinations["web"].queue.totals.accepted.events == 4
    assert taken(collector) == [(f"/base/v1/{signal}?k=v", body) for signal, body in sent]
    assert [request.headers["Content-Type"] for request in collector.requests] == [PROTOBUF] * 3 + [JSON]
    events = [json.loads(line) for line in endpoint.lines]
    ids = [event.pop("id") for event in events]
    assert len(set(ids)) == 4
    if queue:
        assert ids[:2] == [ids[0][:-2] + "-0", ids[0][:-2] + "-1"]
    shared = {"resource": {"service.name": "shop"}, "scope": {"name": "cart", "version": "2"}}
    assert events[2:] == [
        {
            "timestamp": "2023-11-14T22:13:20.000000001Z",
            "severity_text": "ERROR",
            "severity_number": 17,
            "trace_id": "0123456789abcdef0123456789abcdef",
            "span_id": "00000000000000ff",
            "attributes": {"n": 9007199254740993, "x": "NaN", "b": ["/w==", False, None]},
            "message": "two\nlines \ufffd",
            **shared,
        },
        {"body": {"k": 0}, **shared},
    ]


async def test_each_refusal_names_its_cause_in_the_senders_encoding(tmp_path, post, endpoint):
    def record(text):
        return b'{"resourceLogs":[{"scopeLogs":[{"logRecords":[%s]}]}]}' % text

    cases = [
        ("logs", logs("a")[:-1], PROTOBUF, 400, "not an OTLP logs request"),
        ("logs", b'{"resourceSpans":[{}]}', JSON, 400, "no resourceLogs"),
        ("logs", b"[]", JSON, 400, "must be an object"),
        ("logs", record(b'{"body":"bare"}'), JSON, 400, "body must be an object"),
        ("logs", record(b'{"spanId":"zz"}'), JSON, 400, "spanId is not hexadecimal"),
        ("logs", b"[" * 100_000, JSON, 400, "nested too deeply"),
        ("logs", logs("a", "x" * 2 * MB), PROTOBUF, 413, "max_event"),
        ("logs", logs(*[""] * 3000, resource="r" * 512 * KB), PROTOBUF, 413, "resource in each log record"),
        ("logs", b"text", "text/plain", 415, "Content-Type"),
        ("metrics", METRICS, PROTOBUF, 400, "destination of type otlp"),
        ("traces", b'{"resourceSpans":[{}]}', JSON, 400, "destination of type otlp"),
        ("profiles", b"", PROTOBUF, 404, "/v1/logs"),
    ]
    sources = {"in": {"type": "otlp", "token": "sesame"}}
    async with running_relay(tmp_path, {"web": {"type": "http", "url": endpoint.url}}, sources) as relay:
        assert (await post(relay, "logs", logs("a")))[0] == 401
        for signal, body, kind, status, cause in cases:
            got, got_kind, reply = await post(relay, signal, body, kind, Authorization="Bearer sesame")
            assert (got, got_kind) == (status, PROTOBUF if kind == PROTOBUF else JSON)
            assert cause in (Status.FromString(reply).message if kind == PROTOBUF else json.loads(reply)["message"])
        for body, kind in [(b"", PROTOBUF), (b"{}", JSON), (b'{"resourceLogs":[]}', JSON), (logs(), PROTOBUF)]:
            assert (await post(relay, "logs", body, kind, Authorization="Bearer sesame"))[0] == 200
        assert relay.destinations["web"].queue.totals.accepted.events == 0


async def test_a_blocked_sender_is_told_to_retry_and_a_drop_is_a_partial_success(tmp_path, post, endpoint, collector):
    endpoint.answer = lambda request, body: web.Response(status=503)
    destinations = {
        "drops": {"type": "http", "url": endpoint.url, "on_backpressure": "drop_new"},
        "blocks": {"type": "http", "url": endpoint.url, "on_backpressure": "block"},
        "otel": {"type": "otlp", "url": collector.url},
    }
    for number, (names, status, rejected) in enumerate(
        [(["drops"], 200, 3), (["drops", "otel"], 200, 0), (["blocks"], 503, None)]
    ):
        sources = {"in": {"type": "otlp", "destinations": names, "block_timeout": "50ms"}}
        async with running_relay(tmp_path / str(number), destinations, sources) as relay:
            got, _, body = await post(relay, "logs", logs("a", "b", "c"))
        assert got == status
        if status == 200:
            partial = ExportLogsServiceResponse.FromString(body).partial_success
            assert partial.rejected_log_records == rejected
            assert "dropped" in partial.error_message


async def test_one_refused_record_is_the_only_dead_letter(tmp_path, post, endpoint):
    endpoint.answer = lambda request, body: web.Response(status=400) if b"bad" in body else None
    async with running_relay(tmp_path, {"web": {"type": "http", "url": endpoint.url}}, SOURCE) as relay:
        await post(relay, "logs", logs("a", "bad", "c"))
        totals = relay.destinations["web"].queue.totals
        await until(lambda: (totals.delivered.events, totals.dead.events) == (2, 1))
    assert messages(endpoint) == ["a", "c"]


@pytest.mark.parametrize("failing_write", [1, 2])
async def test_a_pump_goes_on_from_where_a_large_export_failed(tmp_path, post, endpoint, collector, failing_write):
    texts = [f"{n:04} {'x' * KB}" for n in range(2000)]  # Over max_event together, and two rounds when expanded.
    destinations = {"otel": {"type": "otlp", "url": collector.url}, "web": {"type": "http", "url": endpoint.url}}
    async with running_relay(tmp_path, destinations, {"in": {"type": "otlp", "queue": {"mode": "always_on"}}}) as relay:
        queue, writes = relay.destinations["web"].queue, []
        write = queue.write

        async def flaky(*arguments, **options):
            writes.append(None)
            if len(writes) == failing_write:
                raise StoreUnavailable("not now")
            return await write(*arguments, **options)

        queue.write = flaky
        assert (await post(relay, "logs", logs(*texts, resource="r" * 2 * KB)))[0] == 200
        await until(lambda: relay.node.queues["source.in"].totals.delivered.events == 1)
        assert (len(writes), queue.totals.accepted.events) == (3, len(texts))
        assert relay.destinations["otel"].queue.totals.accepted.events == 1
        await until(lambda: queue.totals.delivered.events == len(texts))
    assert sorted(messages(endpoint)) == texts


def test_expanding_holds_little_however_often_the_resource_repeats():
    export = stored("logs", logs(*["a"] * 2000, resource="r" * 50 * KB))
    tracemalloc.start()
    try:
        size = sum(len(block.data) for block in expanded(export))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 95 * MB
    assert peak < 12 * MB


async def test_other_events_become_log_records_with_the_intake_time(tmp_path, client, collector):
    async with running_relay(tmp_path, {"otel": {"type": "otlp", "url": collector.url}}) as relay:
        (await client.post(relay.addresses["web"], data=b'text\n{"n": 1.0}\n\xff\n')).close()
        await until(lambda: collector.requests)
    records = records_in(collector.requests[0].body)
    assert [x.body.string_value or x.body.bytes_value for x in records] == ["text", '{"n": 1.0}', b"\xff"]
    assert all(abs(x.time_unix_nano / 1e9 - time.time()) < 60 for x in records)


@pytest.mark.parametrize("queue", [None, {"mode": "always_on"}])
async def test_a_backlog_survives_a_change_of_type(tmp_path, post, endpoint, collector, queue):
    collector.answer = lambda request, body: web.Response(status=503)
    sources = {"in": {"type": "otlp", "queue": queue}}
    before = {"out": {"type": "otlp", "url": collector.url, "on_backpressure": "block" if queue else "queue"}}
    node = {"id": "a", "on_shutdown": "keep", "shutdown_timeout": "1s"}
    async with running_relay(tmp_path, before, sources, node=node) as relay:
        for signal, body in [("logs", logs("a", "b")), ("metrics", METRICS), ("logs", logs("c"))]:
            assert (await post(relay, signal, body))[0] == 200
    async with running_relay(tmp_path, {"out": {"type": "http", "url": endpoint.url}}, sources, node=node) as relay:
        await until(lambda: len(endpoint.lines) == 3 and relay.destinations["out"].queue.totals.dead.events == 1)
    assert sorted(messages(endpoint)) == ["a", "b", "c"]


@simulated
async def test_stored_requests_reach_another_type_as_records_and_are_judged_whole(world):
    def picky(events):
        if any(b"down" in event for event in events):
            raise SendFailed("down")

    world.receiver.script, world.receiver.refuses = picky, lambda event: b"bad" in event
    plain = replace(Block.of([b"ok", b"bad"]), origin=Origin("p-", 0))
    exports = stored("logs", logs("a", "b", "c"), logs("a", "bad", "c"), b"\xff", logs("down"), logs("z"))
    a = await world.start("a", out={"batch": {"max_events": 2}})
    await a.run(a.queue().put([plain, stored("traces", TRACES), exports]))
    await world.until(lambda: a.queue().backlog().events == 2)
    assert [arrival.id for arrival in world.receiver.arrivals] == ["p-0", "q-0-0", "q-0-1", "q-0-2", "q-1-0", "q-1-2"]
    assert [event for _, event in world.dead_letters()] == [b"bad", TRACES, logs("a", "bad", "c"), b"\xff"]


async def test_a_batch_is_merged_by_signal_and_encoding(sender, collector):
    one, other = b'{"resourceSpans":[{"future":1.10}]}', b'{"resource_spans":[{}]}'
    traces = stored("traces", one, one, encoding="json")
    await sender.send([stored("logs", logs("a")), traces, stored("logs", logs("b"))])
    await sender.send([stored("traces", one, other, encoding="json")])
    merged = b'{"resourceSpans":[{"future":1.10},{"future":1.10}]}'
    assert taken(collector) == [("/v1/logs", logs("a") + logs("b"))] + [("/v1/traces", x) for x in (merged, one, other)]


async def test_a_fault_in_one_signal_repeats_nothing_of_another(sender, collector):
    refusal = Status(code=3, message="too odd").SerializeToString()
    collector.answer = lambda request, body: web.Response(status=400, body=refusal) if b"bad" in body else None
    with pytest.raises(PartlySent) as raised:
        await sender.send([stored("metrics", METRICS), stored("logs", logs("a"), logs("bad"), logs("c"))])
    assert (raised.value.refused, raised.value.unsent) == ({2: f"400 from {collector.url}: too odd"}, [3])
    assert taken(collector) == [("/v1/metrics", METRICS), ("/v1/logs", logs("a"))]

    collector.answer = lambda request, body: web.Response(status=503) if body == TRACES else None
    with pytest.raises(PartlySent) as raised:
        await sender.send([stored("metrics", METRICS), stored("traces", TRACES), stored("metrics", METRICS)])
    assert raised.value.unsent == [1]
    assert raised.value.failure


@pytest.mark.parametrize(
    ("status", "body", "outcome"),
    [
        *((status, b"", SendFailed) for status in (401, 404, 429, 502, 503, 504)),
        *((status, b"", SendRefused) for status in (400, 413, 500)),
        (200, b"<html>Sign in</html>", SendFailed),
        (200, b'{"partialSuccess":', SendFailed),
        (200, b'{"partialSuccess":{"rejectedLogRecords":"2"}}', PartlySent),
    ],
)
async def test_replies_that_are_not_deliveries(sender, collector, status, body, outcome):
    collector.answer = lambda request, _: web.Response(status=status, body=body)
    with pytest.raises(outcome):
        await sender.send([stored("logs", logs("a", "b"))])


async def test_a_partial_success_is_logged_and_not_sent_again(sender, collector, caplog):
    reply = ExportLogsServiceResponse(partial_success={"rejected_log_records": 1, "error_message": "too old"})
    collector.answer = lambda request, body: web.Response(body=reply.SerializeToString())
    await sender.send([stored("logs", logs("a", "b"))])
    assert len(collector.requests) == 1
    assert "rejected 1 log record" in caplog.text
    assert "too old" in caplog.text


def test_a_relay_without_otlp_does_not_import_protobuf(processes):
    code = """if True:
        import asyncio, pathlib, sys
        from sharedpq.format.block import Block
        sys.path.insert(0, sys.argv[1])
        from tests.support.live import http_endpoint, running_relay, until
        async def main():
            async with http_endpoint() as end:
                async with running_relay(pathlib.Path.cwd(), {"out": {"type": "http", "url": end.url}}) as relay:
                    await relay.intakes["web"].accept([Block.of([b"a"])], b"", 5)
                    await until(lambda: end.lines)
        asyncio.run(main())
        print([name for name in sys.modules if "protobuf" in name or "opentelemetry" in name])
    """
    process = processes.python(code, __file__.rpartition("/tests/")[0])
    assert (process.wait(), process.stdout) == (0, "[]\n")


@pytest.mark.parametrize(
    ("encoding", "body"), [("protobuf", logs(*"abcdef")), ("json", RICH)], ids=["protobuf", "json"]
)
def test_a_request_that_was_cut_is_freed_without_the_cyclic_collector(encoding, body):
    """`sharedpq run` collects so seldom that hundreds of megabytes would wait for it."""
    references = sys.getrefcount(body)
    gc.disable()
    try:
        assert len(list(parts_of(Kind("logs", encoding), body, 8, may_grow=True))) > 1
        remaining = sys.getrefcount(body)
    finally:
        gc.enable()
    assert remaining == references
