"""`on_invalid: dead_letter` on the sources that speak HTTP."""

import gzip
import json

import pytest
from aiohttp import web
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

from sharedpq.operations.dead_letters import Selection
from sharedpq.protocols.otlp import checks
from sharedpq.protocols.otlp import source as otlp
from sharedpq.protocols.splunk_hec.envelopes import envelope_lines
from sharedpq.routing.fields import Fields
from sharedpq.store.contract import PermanentFailure
from tests.protocols.test_otlp import logs, records_in
from tests.support.live import running_relay, until
from tests.support.processes import wait_until

JSON, PROTOBUF = {"Content-Type": "application/json"}, {"Content-Type": "application/x-protobuf"}
A, B, LONG = b'{"event":"a"}', b'{"event":"b"}', b'{"event":"%s"}' % (b"x" * 200)
UNCLOSED = b'{"event":"un"closed"}'
HEC, LOGS = "/services/collector", "/v1/logs"
NOT_UTF8 = logs("a", "bad", "b").replace(b"bad", b"\xff\xfe\xfd")
ONE_BAD = [("http", "/", b"[1, NaN, 3]", JSON), ("splunk_hec", HEC, A + b"{}", {}), ("otlp", LOGS, NOT_UTF8, PROTOBUF)]


def node(folder, endpoint, kind, out=(), **keys):
    source = {"type": kind, "on_invalid": "dead_letter", "max_event": 100} | keys
    return running_relay(folder, {"out": {"type": "http", "url": endpoint.url, **dict(out)}}, {"in": source})


async def post(client, relay, path, body, headers):
    async with client.post(relay.addresses["in"] + path, data=body, headers=headers) as reply:
        return reply.status, await reply.read()


async def dead_blocks(relay, queue="out"):
    return [x async for group in Selection(relay.node.store).groups(queue) for bundle in group for x in bundle.chosen]


async def dead_letters(relay, queue="out"):
    return {event: block.reason for block in await dead_blocks(relay, queue) for event in block.events()}


@pytest.mark.parametrize(
    ("kind", "path", "body", "headers", "sound", "letter", "reason"),
    [
        ("http", "/", b"[1, NaN, 3]", JSON, [b"1", b"3"], b"NaN", "not valid JSON"),
        ("http", "/", b'%s\n{"a":"\x01"}\n%s\n' % (A, B), JSON, [A, B], b'{"a":"\x01"}', "not valid JSON"),
        ("http", "/", b"\n".join([A, LONG, B]), {}, [A, B], LONG, "max_event"),
        ("http", "/", b"broken", {"Content-Encoding": "gzip"}, [], b"broken", "not valid gzip"),
        ("http", "/", b"\xff\xfea", {}, [], b"\xff\xfea", "UTF-16"),
        ("splunk_hec", HEC, A + b'{"event":NaN}' + B, {}, [A, B], b'{"event":NaN}', "not valid JSON"),
        ("splunk_hec", HEC, A + b'{"event":""}' + B, {}, [A, B], b'{"event":""}', "blank"),
        ("splunk_hec", HEC, A + UNCLOSED + B, {}, [A], UNCLOSED + B, "not valid JSON"),
        ("splunk_hec", HEC, b"\n".join([A, UNCLOSED, B]), {}, [A, B], UNCLOSED, "not valid JSON"),
        ("splunk_hec", HEC, A + LONG + B, {}, [A, B], LONG, "max_event"),
        ("splunk_hec", HEC + "/raw", b"\n".join([A, LONG, B]), {}, [A, B], LONG, "max_event"),
        ("splunk_hec", HEC, b"text", {}, [], b"text", "not valid JSON"),
        ("splunk_hec", HEC, b"broken", {"Content-Encoding": "zstd"}, [], b"broken", "not valid zstd"),
        ("otlp", LOGS, logs("a")[:-1], PROTOBUF, [], logs("a")[:-1], "ends early"),
    ],
    ids=lambda value: repr(value)[:20],
)
async def test_the_sound_events_are_taken_and_the_rest_is_kept(
    tmp_path, client, endpoint, kind, path, body, headers, sound, letter, reason
):
    async with node(tmp_path, endpoint, kind) as relay:
        status, reply = await post(client, relay, path, body, headers)
        assert status == 200
        if kind == "http":
            assert json.loads(reply) == {"accepted": len(sound), "dropped": 0, "invalid": 1}
        [(kept, why)] = (await dead_letters(relay)).items()
        assert kept == letter and reason in why
        await until(lambda: endpoint.lines == sound)


@pytest.mark.parametrize(("bad", "reason"), [(b"\xff\xfe\xfd", "not an OTLP"), (b"x" * 200, "max_event")], ids=repr)
@pytest.mark.parametrize("headers", [PROTOBUF, JSON], ids=["protobuf", "json"])
@pytest.mark.parametrize("count", [2, 3000])
async def test_an_invalid_log_record_is_kept_with_its_resource(tmp_path, client, endpoint, bad, reason, headers, count):
    def request(*texts):
        if headers is PROTOBUF:
            return logs(*texts).replace(b"?" * len(bad), bad)
        resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "shop"}}]}
        scopes = [{"logRecords": [{"body": {"stringValue": text}} for text in texts]}]
        text = json.dumps({"resourceLogs": [{"resource": resource, "scopeLogs": scopes}]}, separators=(",", ":"))
        return text.encode().replace(b"?" * len(bad), bad)

    texts = [f"{number:090}" for number in range(count)]
    async with node(tmp_path, endpoint, "otlp") as relay:
        status, reply = await post(client, relay, LOGS, request(*texts[:-1], "?" * len(bad), texts[-1]), headers)
        assert status == 200 and b"dead letters" in reply
        [(kept, why)] = (await dead_letters(relay)).items()
        assert kept == request("?" * len(bad)) and reason in why
        await until(lambda: len(endpoint.lines) == count)
    assert [json.loads(x) for x in endpoint.lines] == [
        {"message": x, "resource": {"service.name": "shop"}} for x in texts
    ]


async def test_an_otlp_destination_gets_the_sound_records(tmp_path, client, endpoint):
    async with node(tmp_path, endpoint, "otlp", {"type": "otlp"}) as relay:
        _, reply = await post(client, relay, LOGS, NOT_UTF8, PROTOBUF)
        assert ExportLogsServiceResponse.FromString(reply).partial_success.rejected_log_records == 0
        await until(
            lambda: [x.body.string_value for each in endpoint.requests for x in records_in(each.body)] == ["a", "b"]
        )


async def test_setting_records_apart_does_not_multiply_a_resource(tmp_path, client, endpoint, monkeypatch):
    monkeypatch.setattr(checks, "MAX_GROWTH", 100_000)
    body = logs(*["bad"] * 1000, resource="r" * 10_000).replace(b"bad", b"\xff\xfe\xfd")
    async with node(tmp_path, endpoint, "otlp") as relay:
        assert (await post(client, relay, LOGS, body, PROTOBUF))[0] == 200
        kept = b"".join(block.data for block in await dead_blocks(relay))
    assert kept.count(b"\xff\xfe\xfd") == 1000 and len(kept) < 200_000


@pytest.mark.parametrize(("on_invalid", "status"), [("reject", 413), ("dead_letter", 200)])
async def test_a_request_with_too_many_records(tmp_path, client, endpoint, monkeypatch, on_invalid, status):
    monkeypatch.setattr(otlp, "MAX_ITEMS", 2)
    async with node(tmp_path, endpoint, "otlp", on_invalid=on_invalid) as relay:
        assert (await post(client, relay, LOGS, body := logs("a", "b", "c"), PROTOBUF))[0] == status
        assert await dead_letters(relay) == ({body: "the request has more than 2 log records"} if status == 200 else {})
        assert relay.node.queues["out"].totals.queued.events == 0


async def test_a_replayed_hec_letter_cannot_break_a_request_to_splunk(tmp_path, client, endpoint):
    async with node(tmp_path, endpoint, "splunk_hec") as relay:
        _, reply = await post(client, relay, HEC + "?channel=c", LONG + b'{"event":NaN}', {})
        assert "ackId" in json.loads(reply)
        written = [x for block in await dead_blocks(relay) for x in envelope_lines(Fields(block), {}).split(b"\n")]
    assert sorted(json.loads(each)["event"] for each in written) == ["x" * 200, '{"event":NaN}']


async def test_a_body_over_max_body_is_still_refused(tmp_path, client, endpoint):
    async with node(tmp_path, endpoint, "http", max_body="1KB") as relay:
        for body in (b"x\n" * 600, gzip.compress(b"x\n" * 600)):
            assert (await post(client, relay, "/", body, {}))[0] == 413
        assert not await dead_letters(relay)


@pytest.mark.parametrize(("kind", "path", "body", "headers"), ONE_BAD, ids=lambda value: repr(value)[:12])
async def test_a_letter_that_is_not_stored_is_not_acknowledged(tmp_path, client, endpoint, kind, path, body, headers):
    async with node(tmp_path, endpoint, kind) as relay:

        def put(key, parts, put=relay.node.store.backend.put):
            if key.startswith("dead/"):
                raise PermanentFailure("the store is away")
            put(key, parts)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(relay.node.store.backend, "put", put)
            assert (await post(client, relay, path, body, headers))[0] == 503
        assert relay.node.queues["out"].totals.dead.events == 0
        assert (await post(client, relay, path, body, headers))[0] == 200
        assert len(await dead_blocks(relay)) == relay.node.queues["out"].totals.dead.events == 1


@pytest.mark.parametrize(("kind", "path", "body", "headers"), ONE_BAD, ids=lambda value: repr(value)[:12])
async def test_a_blocked_sender_leaves_no_copies(tmp_path, client, endpoint, kind, path, body, headers):
    endpoint.answer = lambda request, body: web.Response(status=503)
    async with node(tmp_path, endpoint, kind, {"on_backpressure": "block"}, block_timeout="50ms") as relay:
        assert (await post(client, relay, path, body, headers))[0] == 503
        assert not await dead_letters(relay)


async def test_a_source_with_a_queue_keeps_its_letters_there_and_warns_once(tmp_path, client, endpoint, caplog):
    async with node(tmp_path, endpoint, "http", queue={"mode": "always_on"}) as relay:
        for body in (b"[NaN]", b"[nul]"):
            assert (await post(client, relay, "/", body, JSON))[0] == 200
        assert (await dead_letters(relay, "source.in")).keys() == {b"NaN", b"nul"}
        assert not await dead_letters(relay)
    assert caplog.text.count("kept invalid input") == 1


def test_the_letters_are_listed_shown_and_replayed(local_fleet, receiver):
    local_fleet.configure(sources={"web": {"on_invalid": "dead_letter", "max_event": 100}})
    started = local_fleet.start("a")
    assert started.post(b"[1, NaN, %s]" % LONG, JSON).json() == {"accepted": 1, "dropped": 0, "invalid": 2}
    rows = json.loads(local_fleet.run("dead", "list", "--json").stdout)
    assert sorted((row["queue"], row["events"], row["reason"].partition(":")[0]) for row in rows) == [
        ("out", 1, "the event is larger than max_event (100 B)"),
        ("out", 1, "the event is not valid JSON"),
    ]
    shown = [json.loads(line) for line in local_fleet.run("dead", "show").stdout.splitlines()]
    assert [(x["source"], x["event"]) for x in shown] == [("web", {"message": "NaN"}), ("web", json.loads(LONG))]
    assert len({x["id"] for x in shown}) == 2
    local_fleet.run("dead", "replay")
    wait_until(lambda: sorted(receiver.lines) == [b"1", b"NaN", LONG], "the replayed letters")
    assert not local_fleet.keys("dead")
