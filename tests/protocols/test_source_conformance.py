"""What every type of source must do. A new type joins with a line in JOINED."""

import asyncio
import contextlib
import logging
import threading
from functools import partial

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from sharedpq.base.units import KB
from sharedpq.relay.config.registry import SOURCES
from sharedpq.store.contract import PermanentFailure
from sharedpq.transport import stream_listener, unacked_buffer
from tests.protocols import (
    aws_peers,
    conformance,
    elasticsearch_peers,
    fluent_peers,
    grpc_peers,
    kafka_peers,
    loki_peers,
    peers,
    plugin_peers,
)
from tests.protocols.conformance import SECRET, dropped, event, totals
from tests.support.live import running_relay, until


def export_request(text):
    records = [{"body": {"string_value": text.decode()}}]
    return ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": records}]}]).SerializeToString()


JOINED = {
    "http": partial(peers.HttpSender, type="http"),
    "splunk_hec": partial(
        peers.HttpSender,
        type="splunk_hec",
        path="/services/collector/event",
        scheme="Splunk",
        wrap=lambda text: b'{"event":"%s"}' % text,
    ),
    "otlp": partial(peers.HttpSender, type="otlp", path="/v1/logs", kind="application/x-protobuf", wrap=export_request),
    "tcp": partial(peers.StreamSender, type="tcp", token=SECRET),
    "udp": partial(peers.DatagramSender, type="udp", max_buffered_events=4),
    "syslog": partial(peers.StreamSender, type="syslog"),
    "syslog over udp": partial(peers.DatagramSender, type="syslog", protocol="udp", max_buffered_events=4),
    "amqp": partial(peers.AmqpSender, type="amqp", queue_name="q"),
    **elasticsearch_peers.SENDERS,
    **loki_peers.SENDERS,
    **fluent_peers.SENDERS,
    **grpc_peers.SENDERS,
    **kafka_peers.SENDERS,
    **aws_peers.SENDERS,
    **plugin_peers.SENDERS,
}
WITHOUT_SECRETS = {"udp", "syslog", "syslog over udp"}
SMALL_QUEUE = {"max_size": "64KB"}
LARGE_EVENT = 60_000  # It still fits in a datagram.


@pytest.fixture(params=JOINED)
def kind(request):
    return request.param


@pytest.fixture
async def sender(kind, tmp_path, monkeypatch):
    async with JOINED[kind](tmp_path, monkeypatch) as opened:
        yield opened


@pytest.fixture
async def sink(tmp_path, monkeypatch):
    async with peers.HttpReceiver(tmp_path, monkeypatch, type="http") as opened:
        yield opened


@contextlib.asynccontextmanager
async def relay_between(sender, sink, queue=None, **keys):
    async with running_relay(
        sender.folder, {"out": sink.keys | {"queue": queue or {}}}, {"in": sender.keys | keys}
    ) as relay:
        await sender.connect(relay)
        yield relay


@contextlib.contextmanager
def before_each_write(relay, action):
    """Call `action` in the store's thread before each write of events."""
    backend = relay.node.store.backend

    def put(key, parts, put=backend.put):
        if any(b"event-" in bytes(part) for part in parts):
            action()
        put(key, parts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "put", put)
        yield


def test_every_built_in_type_has_joined():
    assert {sender.keywords["type"] for sender in JOINED.values()} == {*SOURCES.built_in, plugin_peers.FEED}


async def test_nothing_is_acknowledged_before_it_is_stored(sender, sink, monkeypatch):
    monkeypatch.setattr(peers, "PUSHED_BACK", 30)
    began, may_end = threading.Event(), threading.Event()
    async with relay_between(sender, sink) as relay:
        with before_each_write(relay, lambda: began.set() or may_end.wait(30)):
            offer = asyncio.create_task(sender.offer(event(0)))
            await until(began.is_set)
            await conformance.let_replies_arrive(relay)
            was_acknowledged, queued = sender.acknowledges and offer.done(), totals(relay).queued.events
            may_end.set()
        assert (was_acknowledged, queued) == (False, 0)
        assert await offer
        await until(lambda: sink.received == {0})


async def test_a_full_queue_pushes_back_or_else_the_drops_are_counted(sender, sink, monkeypatch):
    for module in stream_listener, unacked_buffer:
        monkeypatch.setattr(module, "GROUP_SIZE", 64 * KB)
    sink.become("down")
    async with relay_between(sender, sink, SMALL_QUEUE) as relay:
        taken, most = 0, 2000 if sender.can_wait else 50  # The kernel's buffers hold several megabytes of a stream.
        while taken < most and await sender.offer(event(taken)):
            taken += 1
        assert taken < most if sender.can_wait else dropped(relay) > 0
        sink.become("up")
        await until(lambda: len(sink.received & set(range(taken))) + dropped(relay) == taken)
        assert not (sender.can_wait and dropped(relay))


async def test_a_stop_is_on_time_with_a_hung_sender(sender, sink):
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(relay_between(sender, sink))
        await sender.offer(event(0))
        await until(lambda: sink.received == {0})
        await sender.hang()
        await conformance.stop_in_time(stack)


@pytest.mark.parametrize("policy", ["block", "send"])
async def test_an_outage_of_the_store_loses_nothing(sender, sink, policy):
    failed = []

    def fail():
        failed.append(True)
        raise PermanentFailure("the store is away")

    async def send_until_taken():
        for number in range(3):
            while not await sender.offer(event(number)):
                pass

    async with relay_between(sender, sink, {"when_store_fails": policy}) as relay:
        with before_each_write(relay, fail):
            sending = asyncio.create_task(send_until_taken())
            await until(lambda: len(failed) >= 2 if policy == "block" else failed and sink.received == {0, 1, 2})
        await sending
        await until(lambda: sink.received == {0, 1, 2})
        assert dropped(relay) == 0


@pytest.mark.parametrize("kind", sorted(JOINED.keys() - WITHOUT_SECRETS))
async def test_no_secret_is_shown(sender, sink, caplog):
    assert SECRET in str(sender.secret_keys())
    caplog.set_level(logging.DEBUG)
    async with relay_between(sender, sink) as relay:
        await sender.offer(event(0))
        await until(lambda: sink.received == {0})
        conformance.assert_no_secret(await sender.show_secret(), conformance.lease_text(relay), str(relay.addresses))
    conformance.assert_no_secret(caplog.text)


@pytest.mark.slow
async def test_memory_is_flat_over_a_thousand_refused_requests(sender, sink):
    sink.become("hung")
    async with relay_between(sender, sink, SMALL_QUEUE, **sender.refusing) as relay:
        await conformance.assert_memory_is_flat(lambda: sender.be_refused(event(0, LARGE_EVENT)), LARGE_EVENT)
        assert totals(relay).queued.events <= 2
        sink.become("up")
