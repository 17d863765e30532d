"""What every type of destination must do. A new type joins with a line in JOINED."""

import contextlib
import logging
import re
import socket
import time
from functools import partial

import pytest
from msgspec.structs import replace

from sharedpq.base.threads import Threads
from sharedpq.contracts.destination import Cause, PartlySent, SendFailed, SendRefused
from sharedpq.format.block import Block, Origin
from sharedpq.relay.config.registry import DESTINATIONS
from sharedpq.transport import stream_client
from tests.protocols import conformance, grpc_peers, kafka_peers, loki_peers, peers, plugin_peers
from tests.protocols.conformance import EVENT_SIZE, SECRET, event, totals
from tests.support import fake_elasticsearch, fake_openobserve, fake_splunk
from tests.support.live import running_relay, until
from tests.support.sending import block_of, failure_of, receiver_for

# For each type, its receiver and the settings that put its formatting and its secret to use.
JOINED = {
    "http": lambda: partial(peers.HttpReceiver, token=SECRET, id_field="id"),
    "splunk_hec": lambda: partial(peers.HttpReceiver, fake=fake_splunk.Indexer(), token=SECRET),
    "elasticsearch": lambda: partial(peers.HttpReceiver, fake=fake_elasticsearch.Cluster(), index="a", api_key=SECRET),
    "openobserve": lambda: partial(
        peers.HttpReceiver,
        fake=fake_openobserve.Stream(SECRET),
        path="/api/default/logs",
        username=fake_openobserve.USER,
        password=SECRET,
    ),
    "otlp": lambda: partial(peers.HttpReceiver, username="user", password=SECRET),
    "tcp": lambda: partial(peers.StreamReceiver, token=SECRET, format="ndjson"),
    "syslog": lambda: peers.StreamReceiver,
    "amqp": lambda: partial(peers.AmqpReceiver, key="q"),
    "file": lambda: partial(peers.FileReceiver, format="ndjson", flush_interval=0),
    "stdout": lambda: partial(peers.StdoutReceiver, format="ndjson"),
    **loki_peers.RECEIVERS,
    **grpc_peers.RECEIVERS,
    **kafka_peers.RECEIVERS,
    **plugin_peers.RECEIVERS,
}
WITHOUT_SECRETS = {"syslog", "file", "stdout"}
BATCH = set(range(4))


def type_of(kind):
    """A type may join more than once, as in "otlp over grpc"."""
    return kind.split()[0]


@pytest.fixture(params=JOINED)
def kind(request):
    return request.param


@pytest.fixture
async def peer(kind, tmp_path, monkeypatch):
    async with JOINED[kind]()(tmp_path, monkeypatch, type=type_of(kind)) as opened:
        yield opened


class Failures:
    """Counts the attempts that fail, and keeps the last one's text."""

    def __init__(self, kind, monkeypatch):
        self.count, self.text = 0, ""
        settings = DESTINATIONS.find(type_of(kind))
        build = settings.build
        monkeypatch.setattr(settings, "build", lambda *arguments: [self._watch(each) for each in build(*arguments)])

    def _watch(self, receiver):
        async def send(blocks, send=receiver.send):
            try:
                await send(blocks)
            except (SendFailed, SendRefused, PartlySent) as error:
                self.count, self.text = self.count + 1, f"{error!r} {vars(error)}"
                raise

        receiver.send = send
        return receiver


@pytest.fixture
def failures(kind, monkeypatch):
    return Failures(kind, monkeypatch)


def relay_to(peer, **keys):
    return running_relay(peer.folder, {"out": peer.keys | keys}, {"in": {"type": "http", "block_timeout": "100ms"}})


async def post(client, relay, numbers=BATCH):
    async with client.post(relay.addresses["in"], data=b"\n".join(map(event, numbers))) as reply:
        return reply.status


def test_every_built_in_type_has_joined():
    """`queue` has no receiver, so none of this applies to it."""
    assert {*map(type_of, JOINED), "queue"} == {*DESTINATIONS.built_in, plugin_peers.SINK}


async def test_nothing_counts_as_delivered_before_the_receiver_has_it(peer, client):
    peer.become("hung")
    async with relay_to(peer) as relay:
        assert await post(client, relay) == 200
        await until(lambda: peer.is_reached)
        await conformance.let_replies_arrive(relay)
        assert (totals(relay).delivered.events, peer.received) == (0, set())
        peer.become("up")
        await until(lambda: totals(relay).delivered.events == len(BATCH) and peer.received == BATCH)


async def test_without_a_queue_a_failing_receiver_pushes_back_on_the_sender(peer, client):
    peer.become("down")
    async with relay_to(peer, on_backpressure="block") as relay:
        assert await post(client, relay) == 503
        assert totals(relay).delivered.events == conformance.dropped(relay) == 0


async def test_a_stop_is_on_time_with_a_hung_receiver_and_loses_nothing(peer, client):
    peer.become("hung")
    async with contextlib.AsyncExitStack() as stack:
        relay = await stack.enter_async_context(relay_to(peer))
        assert await post(client, relay) == 200
        await until(lambda: peer.is_reached)
        await conformance.stop_in_time(stack)
    assert (totals(relay).queued.events, totals(relay).delivered.events) == (len(BATCH), 0)


@pytest.mark.parametrize("state", ["up", "down"])
async def test_a_closed_receiver_leaves_nothing_behind(peer, state, monkeypatch):
    monkeypatch.setattr(stream_client, "PROBATION", 0)
    peer.become(state)
    async with conformance.leaking_nothing():
        with contextlib.suppress(SendFailed):
            async with receiver_for(peer.keys) as receiver:
                await receiver.send([replace(block_of(event(0)), time=time.time())])
    assert peer.received == ({0} if state == "up" else set())


async def test_an_outage_loses_nothing(peer, client, failures):
    peer.become("down")
    async with relay_to(peer) as relay:
        assert await post(client, relay, range(4)) == 200
        await until(lambda: failures.count >= 2)
        assert await post(client, relay, range(4, 8)) == 200
        assert totals(relay).delivered.events == 0
        peer.become("up")
        await until(lambda: totals(relay).delivered.events == 8 and peer.received == set(range(8)))
        assert totals(relay).dead.events == conformance.dropped(relay) == 0


@pytest.mark.parametrize("kind", sorted(JOINED.keys() - WITHOUT_SECRETS))
@pytest.mark.parametrize("state", ["down", "echo"])
async def test_no_secret_is_shown(peer, client, failures, caplog, state):
    assert SECRET in str(peer.secret_keys())
    caplog.set_level(logging.DEBUG)
    peer.become(state)
    async with relay_to(peer, **peer.secret_keys()) as relay:
        assert await post(client, relay, [0]) == 200
        await until(lambda: failures.count and "destination out" in caplog.text)
        conformance.assert_no_secret(failures.text, conformance.lease_text(relay))
    conformance.assert_no_secret(caplog.text)


@pytest.mark.parametrize("kind", sorted(JOINED.keys() - {"file", "stdout", plugin_peers.SINK}))
async def test_a_refused_connection_reaches_no_receiver(kind, peer):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        [key] = peer.keys.keys() & {"url", "address", "brokers"}
        address = re.sub(r"(?<=127\.0\.0\.1:)\d+", str(closed.getsockname()[1]), peer.keys[key])
        assert (await failure_of(peer.keys | {key: address})).cause is Cause.UNREACHED


async def test_a_receiver_that_is_down_gives_the_cause_of_its_kind(kind, peer):
    """A stream is closed in the middle of an event, and the files cannot be opened. The others say "later"."""
    causes = {"tcp": Cause.UNCLEAR, "syslog": Cause.UNCLEAR, "file": Cause.UNREACHED, "stdout": Cause.UNREACHED}
    causes[plugin_peers.SINK] = Cause.UNCLEAR  # Its exception could mean anything.
    peer.become("down")
    assert (await failure_of(peer.keys, event(0))).cause is causes.get(kind, Cause.BUSY)


@pytest.mark.parametrize("kind", sorted(JOINED.keys() - {"stdout"}))
async def test_a_receiver_that_hangs_is_busy(peer):
    peer.become("hung")
    assert (await failure_of(peer.keys | {"timeout": 0.5}, event(0))).cause is Cause.BUSY


@pytest.mark.slow
async def test_memory_is_flat_over_a_thousand_failed_attempts(kind, peer, monkeypatch):
    """The attempts are made with no relay, which would take several times as long. The next test covers its part."""

    async def fail():
        batch = replace(Block.of([event(number) for number in BATCH]), time=1.0, origin=Origin("id-", 0))
        with contextlib.suppress(SendFailed):
            await receiver.send([batch])
            pytest.fail("the attempt did not fail")

    monkeypatch.setattr(stream_client, "PROBATION", 0)
    peer.become("down")
    with contextlib.closing(Threads(1)) as cpu:
        [receiver] = DESTINATIONS.find(type_of(kind)).parse(peer.keys).build(cpu)
        peer.push_async_callback(receiver.close)
        await conformance.assert_memory_is_flat(fail, len(BATCH) * EVENT_SIZE)


@pytest.mark.parametrize("kind", ["http"])
async def test_the_relay_keeps_no_failed_attempt_in_memory(peer, client, failures):
    peer.become("down")
    async with relay_to(peer, retry={"initial": "1ms", "max_interval": "1ms"}) as relay:
        assert await post(client, relay) == 200
        await until(lambda: failures.count >= 5)
        with conformance.flat_memory(len(BATCH) * EVENT_SIZE):
            await until(lambda: failures.count >= 5 + conformance.TRACED_ATTEMPTS)
