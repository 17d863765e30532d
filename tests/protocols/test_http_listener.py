"""What the three sources that speak HTTP have in common."""

import asyncio
import base64
import contextlib
import gzip
import zlib

import pytest

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.units import KB, MB
from sharedpq.transport import http_body
from tests.protocols.test_http_source import connection
from tests.protocols.test_otlp import logs
from tests.support.live import running_relay, until

REQUESTS = {
    "http": ("/", b"hello", {}),
    "splunk_hec": ("/services/collector", b'{"event":"hello"}', {}),
    "otlp": ("/v1/logs", logs("hello"), {"Content-Type": "application/x-protobuf"}),
}
SMALL_NODE = {"memory": "16MB", "shutdown_timeout": "2s"}  # It has 4 MB for bodies.


def node(folder, endpoint, kind="http", **keys):
    out = {"out": {"type": "http", "url": endpoint.url, "queue": {"when_store_fails": "block"}}}
    return running_relay(folder, out, {"in": {"type": kind} | keys}, node=SMALL_NODE)


@pytest.fixture(params=REQUESTS)
def kind(request):
    return request.param


@pytest.fixture
def post(client):
    async def post(relay, kind="http", change=bytes, **more):
        path, body, headers = REQUESTS[kind]
        async with client.post(relay.addresses["in"] + path, data=change(body), headers=headers | more) as reply:
            return reply.status

    return post


async def test_healthz_follows_readiness_with_no_token(tmp_path, client, endpoint, kind):
    async def ask():
        replies = [await client.request(method, relay.addresses["in"] + "/healthz") for method in ("GET", "HEAD")]
        return [(reply.status, await reply.text()) for reply in replies]

    async with node(tmp_path, endpoint, kind, token="s3cret") as relay:
        assert await ask() == [(200, "ok\n"), (200, "")]
        relay.node.context.write_gate.note_write(StoreUnavailable("/private/path is away"))
        assert await ask() == [(503, "the store is failing\n"), (503, "")]


async def test_a_post_to_healthz_is_events(tmp_path, client, endpoint):
    async with node(tmp_path, endpoint) as relay:
        reply = await client.post(relay.addresses["in"] + "/healthz", data=b"a")
        assert await reply.json() == {"accepted": 1, "dropped": 0}


async def test_deflate_with_and_without_its_header(tmp_path, post, endpoint, kind):
    cases = [
        (zlib.compress, 200),
        (lambda body: zlib.compress(body, wbits=-15), 200),
        (lambda body: zlib.compress(body)[:-2], 400),
        (lambda body: zlib.compress(body) + zlib.compress(body), 400),
        (lambda body: zlib.compress(body, wbits=-15) + b"x", 400),
        (lambda body: zlib.compress(bytes(2 * MB)), 413),
    ]
    async with node(tmp_path, endpoint, kind, max_body="1MB") as relay:
        statuses = [await post(relay, kind, change, **{"Content-Encoding": "Deflate"}) for change, _ in cases]
        assert statuses == [status for _, status in cases]
        await until(lambda: [b"hello" in line for line in endpoint.lines] == [True, True])


async def test_the_token_may_be_the_password_of_basic(tmp_path, post, endpoint, kind):
    async with node(tmp_path, endpoint, kind, token="s3:cret") as relay:
        pairs = {b"anyone:s3:cret": True, b":s3:cret": True, b"s3:cret": False, b"anyone:": False, b"\xff:x": False}
        for pair, is_right in pairs.items():
            status = await post(relay, kind, Authorization="basic " + base64.b64encode(pair).decode())
            assert status in ((200,) if is_right else (401, 403)), pair


@contextlib.asynccontextmanager
async def stalled(relay, count, size):
    """Yield the replies to uploads that stop one byte short."""
    async with contextlib.AsyncExitStack() as stack:
        replies = []
        for _ in range(count):
            reader, writer = await stack.enter_async_context(connection(relay.addresses["in"]))
            writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (size + 1, b"x" * size))
            replies.append(asyncio.ensure_future(reader.readline()))
            stack.callback(replies[-1].cancel)
        yield replies


async def test_large_uploads_that_stall_leave_room_for_small_requests(tmp_path, post, endpoint, monkeypatch):
    monkeypatch.setattr(http_body, "MAX_LAG", 60)
    async with node(tmp_path, endpoint) as relay, stalled(relay, 20, 900 * KB) as replies:
        share = relay.node.context.memory.receiving
        await until(lambda: share.has_waiters and share.room < share.limit // 4 + 256 * KB)
        assert await post(relay, change=lambda body: (body + b"\n") * 40_000) == 200
        assert share.used <= share.limit + MB and not any(reply.done() for reply in replies)


@pytest.mark.parametrize("size", [100 * KB, 900 * KB])
async def test_stalled_uploads_give_their_memory_to_those_that_wait(tmp_path, post, endpoint, monkeypatch, size):
    monkeypatch.setattr(http_body, "MAX_LAG", 0.2)
    async with node(tmp_path, endpoint) as relay, stalled(relay, 7 * MB // size, size) as replies:
        await until(lambda: relay.node.context.memory.receiving.has_waiters)
        assert await post(relay, change=lambda body: (b"x" * KB + b"\n") * 900) == 200
        await until(lambda: any(reply.done() for reply in replies))
        assert all(b" 503 " in reply.result() for reply in replies if reply.done())


async def test_a_slow_upload_is_left_alone_while_memory_is_free(tmp_path, endpoint, monkeypatch):
    monkeypatch.setattr(http_body, "MAX_LAG", 0)
    async with node(tmp_path, endpoint, read_timeout="400ms") as relay:
        async with stalled(relay, 1, KB) as [reply]:
            assert b" 408 " in await reply
        assert relay.node.context.memory.receiving.used == 0


async def test_a_body_is_charged_at_its_decompressed_size_until_it_is_safe(tmp_path, post, endpoint):
    text, charges = (b"x" * 999 + b"\n") * 3000, []
    async with node(tmp_path, endpoint) as relay:
        memory, queue = relay.node.context.memory, relay.node.queues["out"]

        async def write(*arguments, write=queue.write, **options):
            dropped = await write(*arguments, **options)
            charges.append(memory.receiving.used - http_body.REQUEST_OVERHEAD)
            return dropped

        queue.write = write
        assert await post(relay, change=lambda _: gzip.compress(text)) == 200
        assert (charges, memory.receiving.used, memory.parsing.used) == ([len(text)], 0, 0)


@pytest.mark.parametrize(
    ("path", "body", "content_type", "doubt"),
    [
        ("/logs/_bulk?refresh=1", b'{"delete":{}}\n', "application/x-ndjson", "Elasticsearch bulk"),
        ("/", b'{ "index" : {} }\r\n{"a":1}\r\n', "application/json", "Elasticsearch bulk"),
        ("/", gzip.compress(b'{"create":{"_index":"a"}}\n{}\n', mtime=0), "text/plain", "Elasticsearch bulk"),
        ("/loki/api/v1/push", b"\x00", "application/x-protobuf", "Loki push"),
        ("/", b'{"streams":[{"stream":{},"values":[]}]}', "application/json", "Loki push"),
        ("/services/collector/event/1.0", b'{"event":1}', "application/json", "type splunk_hec"),
        ("/v1/traces", b"\x00", "application/x-protobuf", "type otlp"),
        ("/", b'{"resourceLogs":[{}]}', "application/json", "type otlp"),
        ("/v1/logs/app", b'{"index":{"name":"a"}}\n', "application/json", None),
        ("/not_bulk", b'{"streams":[1],"event":"a"}\n', "application/json", None),
    ],
    ids=lambda value: repr(value)[:20],
)
async def test_another_protocol_gets_one_warning(tmp_path, client, endpoint, caplog, path, body, content_type, doubt):
    async with node(tmp_path, endpoint) as relay:
        for _ in range(2):
            reply = await client.post(relay.addresses["in"] + path, data=body, headers={"Content-Type": content_type})
            assert reply.status == (415 if "protobuf" in content_type else 200)
    warnings = [x.getMessage() for x in caplog.records if getattr(x, "event", "") == "wrong_type"]
    assert [doubt in warning for warning in warnings] == ([True] if doubt else [])
