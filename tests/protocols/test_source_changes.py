"""Checking, changing and stopping one source while the process goes on."""

import asyncio
import socket

import pytest
from pamqp.commands import Connection

from sharedpq.base.errors import ConfigError, StoreUnavailable
from sharedpq.contracts.source import NOT_STORED
from sharedpq.transport import stream_listener
from tests.protocols import conformance, peers
from tests.protocols.conformance import SECRET, event, numbers_in
from tests.protocols.test_source_conformance import JOINED
from tests.support.live import running_relay, until
from tests.support.sources import lone_source, settings_of
from tests.transport.sockets import closed, send

OVER_HTTP = ["http", "splunk_hec", "otlp"]
BROKER = {"type": "amqp", "url": "amqp://a:b@127.0.0.1:1", "queue_name": "q"}


@pytest.fixture(params=JOINED)
def kind(request):
    return request.param


@pytest.fixture
async def sender(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(stream_listener, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(peers, "PUSHED_BACK", 30)
    async with JOINED[kind](tmp_path, monkeypatch) as opened:
        yield opened


def taken(lone):
    return numbers_in(b"".join(lone.intake.events))


@pytest.mark.parametrize("keys", [{"type": name} for name in [*OVER_HTTP, "tcp", "syslog"]] + [BROKER], ids=str)
def test_check_finds_a_certificate_that_cannot_be_loaded(keys, certificates):
    keys = keys | ({"url": "amqps://127.0.0.1:1"} if "url" in keys else {})
    settings_of(keys | {"tls": {"cert": certificates.cert, "key": certificates.key}}).check()
    with pytest.raises(ConfigError, match=r"cannot load tls\.cert"):
        settings_of(keys | {"tls": {"cert": certificates.ca, "key": certificates.key}}).check()


@pytest.mark.parametrize(
    ("keys", "change"),
    [
        ({"type": "http"}, {"type": "otlp"}),
        ({"type": "http"}, {"listen": "127.0.0.1:1"}),
        ({"type": "http"}, {"tls": {"cert": "a.pem"}}),
        ({"type": "tcp", "tls": {"cert": "a.pem"}}, {"tls": None}),
        ({"type": "udp"}, {"listen": "127.0.0.1:1"}),
        ({"type": "syslog"}, {"protocol": "udp"}),
        ({"type": "syslog"}, {"listen": "127.0.0.1:1"}),
        (BROKER, {"queue_name": "other"}),
        (BROKER, {"url": "amqp://a:b@127.0.0.1:1/other"}),
    ],
)
def test_some_changes_need_a_new_source(keys, change):
    assert not settings_of(keys).can_become(settings_of(keys | change))


async def test_a_change_keeps_the_senders_connection(kind, sender):
    async with lone_source(sender.keys) as lone:
        await sender.connect(lone)
        assert await sender.offer(event(0))
        await lone.update(**{"timeout": 5} if kind == "amqp" else {"max_event": "2MB"})
        assert await sender.offer(event(1))
        await until(lambda: taken(lone) == {0, 1})


async def test_a_stop_finishes_what_is_in_flight_and_leaves_nothing_behind(kind, sender):
    async with conformance.leaking_nothing(), lone_source(sender.keys) as lone:
        intake = lone.intake
        await sender.connect(lone)
        intake.is_open.clear()
        offer = asyncio.create_task(sender.offer(event(0)))
        await until(lambda: intake.waiting)
        stop = asyncio.create_task(lone.stop())
        await asyncio.wait([stop], timeout=0.05)
        assert not stop.done()
        intake.is_open.set()
        await stop
        assert await offer
        await sender.aclose()
    assert (taken(lone), intake.dropped, intake.overdraft) == ({0}, 0, 0)
    assert intake.memory.receiving.used == intake.memory.parsing.used == 0
    if hasattr(settings_of(sender.keys), "listen"):
        async with lone_source(sender.keys | {"listen": f"127.0.0.1:{lone.address[1]}"}):
            pass


@pytest.mark.parametrize("size", [10, 1_000_000])
async def test_a_stop_frees_the_port_at_once_and_waits_for_a_body_on_its_way(size):
    request = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (size, b"x" * size)
    async with lone_source({"type": "http"}) as lone:
        other_reader, other = await send(lone, request)
        await other_reader.readuntil(b"}\n")
        reader, writer = await send(lone, request[:-1])
        await until(lambda: lone.intake.memory.receiving.used)
        stop = asyncio.create_task(lone.stop())
        await asyncio.sleep(0)
        socket.create_server(lone.address).close()
        other.write(request)
        assert b"200 OK\r\nConnection: close" in await other_reader.read()
        writer.write(request[-1:])
        assert b"200 OK" in await reader.read()
        await stop
        writer.close()
        other.close()
    assert len(lone.intake.events) == 3


@pytest.mark.parametrize("kind", OVER_HTTP)
async def test_a_new_token_holds_from_the_next_request(sender):
    async with lone_source(sender.keys | {"token": "former"}) as lone:
        await sender.connect(lone)
        await lone.update(token=SECRET)
        assert await sender.offer(event(0))
        await lone.update(token="later")
        with pytest.raises(AssertionError, match=r"40[13]"):
            await sender.offer(event(1))
    assert taken(lone) == {0}


async def test_a_new_token_and_limit_apply_to_streams_and_keep_those_that_are_admitted():
    async with lone_source({"type": "tcp", "token": "old"}) as lone:
        _, admitted = await send(lone, b'{"authToken":"old"}\nbefore\n')
        await until(lambda: lone.intake.events)
        await lone.update(token="new", max_event=20)
        refused, late = await send(lone, b'{"authToken":"old"}\nrefused\n')
        await closed(refused)
        _, new = await send(lone, b'{"authToken":"new"}\nnew\n')
        admitted.write(b"x" * 21 + b"\nafter\n")
        await until(lambda: len(lone.intake.events) == 3)
        assert (set(lone.intake.events), lone.intake.dropped) == ({b"before", b"new", b"after"}, 1)
        for writer in admitted, late, new:
            writer.close()


async def test_a_new_password_is_tried_on_the_broker_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("sharedpq.protocols.amqp.source.RETRY_INITIAL", 60)
    logins = []

    async def on_frame(frame, send):
        if isinstance(frame, Connection.StartOk):
            logins.append(frame.response)
            send(Connection.Close(403, "no", 0, 0), 0)
        return True

    async with peers.Peer(tmp_path, monkeypatch) as broker:
        url = broker.serve_amqp(on_frame)
        async with lone_source(BROKER | {"url": url}) as lone:
            await until(lambda: logins)
            await lone.update(url=url.replace(SECRET, "new"))
            await until(lambda: logins[-1] == "\0user\0new", 5)


@pytest.mark.parametrize("kind", OVER_HTTP)
async def test_no_reply_names_the_store(kind, sender, client):
    body, headers = {
        "http": (b"a", {"Authorization": f"Bearer {SECRET}"}),
        "splunk_hec": (b'{"event":"a"}', {"Authorization": f"Splunk {SECRET}"}),
        "otlp": (
            b'{"resourceLogs":[{"scopeLogs":[{"logRecords":[{"body":{"stringValue":"a"}}]}]}]}',
            {"Authorization": f"Bearer {SECRET}", "Content-Type": "application/json"},
        ),
    }[kind]
    path = "/v1/logs" if kind == "otlp" else "/services/collector/event"
    async with lone_source(sender.keys | {"on_invalid": "dead_letter"}) as lone:
        lone.intake.error = StoreUnavailable("cannot write s3://private-bucket/prefix/lanes/a: access is denied")
        lone.intake.not_ready = lambda: f"the store is failing: {lone.intake.error}"
        for more in {}, {"Content-Encoding": "gzip"}:  # The second is invalid, and so needs a dead letter.
            async with client.post(lone.url + path * (kind != "http"), data=body, headers=headers | more) as reply:
                text = await reply.text()
            assert reply.status == 503 and NOT_STORED in text and "private" not in text
        async with client.get(f"{lone.url}/healthz") as reply:
            assert (reply.status, await reply.text()) == (503, "the store is failing\n")


@pytest.mark.parametrize("cause", ["full store", "failing archive"])
async def test_a_blocked_sender_learns_no_path(cause, tmp_path, client):
    (tmp_path / "archive").touch()
    out = {"type": "file", "path": str(tmp_path / "archive")}
    store = {"url": str(tmp_path / "store"), "min_free_space": "1000TB" if cause == "full store" else 0}
    out |= {} if cause == "full store" else {"on_backpressure": "block"}
    async with (
        running_relay(tmp_path, {"out": out}, {"in": {"type": "http", "block_timeout": "50ms"}}, store=store) as relay,
        client.post(relay.addresses["in"], data=b"a") as reply,
    ):
        assert reply.status == 503 and tmp_path.name not in await reply.text()
