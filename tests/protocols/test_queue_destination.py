"""The `queue` destination, with the library as its consumer. tests/e2e has the same in processes that are killed."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web

import sharedpq
from sharedpq.admin.alerts import Watch
from sharedpq.admin.metrics import Metrics
from sharedpq.relay.config.model import Config
from sharedpq.store.contract import PermanentFailure
from tests.protocols.conformance import dropped, event, totals
from tests.protocols.test_source_conformance import before_each_write, export_request
from tests.support.live import QUICK_RETRY, running_relay, until

QUEUE = {"type": "queue", "retry": {}}
QUICK = {"node": {"heartbeat_interval": "300ms", "shutdown_timeout": "2s"}, "orphans": {"scan_interval": "1s"}}


async def post(client, relay, body, path="", **headers):
    async with client.post(relay.addresses["web"].rstrip("/") + path, data=body, headers=headers) as reply:
        return reply.status


@contextlib.asynccontextmanager
async def program(folder):
    """Yield a list that fills with what a program drains."""
    got = []

    async def drain(queue):
        while True:
            async with await queue.get() as batch:
                got.extend(each.data for each in batch)

    async with await sharedpq.aio.open(str(folder / "store"), node="program", heartbeat_interval=0.3) as node:
        task = asyncio.create_task(drain(node.queue("out")))
        try:
            yield got
        finally:
            task.cancel()
            await asyncio.wait([task])


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"on_backpressure": "block"}, "on_backpressure"),
        ({"retry": {"max_attempts": 3}}, "retry"),
        ({"meta_field": "meta"}, "meta_field"),
        ({"queue": {"mode": "error"}}, "queue.mode"),
        ({"queue": {"when_store_fails": "send"}}, "queue.when_store_fails"),
        ({"queue": {"ordering": "newest_first"}}, "queue.ordering"),
    ],
)
def test_keys_that_could_have_no_effect_are_refused(keys, key):
    with pytest.raises(sharedpq.ConfigError, match=f"destinations.out.{key}: (does not apply|is for the program)"):
        Config.parse({"destinations": {"out": QUEUE | keys}})


async def test_a_program_gets_single_records_that_match_beside_another_destination(tmp_path, client, endpoint):
    destinations = {"out": QUEUE | {"unless": {"message": "quiet"}}, "all": {"type": "http", "url": endpoint.url}}
    async with running_relay(tmp_path, destinations, {"web": {"type": "otlp"}}, **QUICK) as relay:
        export = b"".join(map(export_request, [b"one", b"quiet", b"two"]))
        assert await post(client, relay, export, "/v1/logs", **{"Content-Type": "application/x-protobuf"}) == 200
        await until(lambda: len(endpoint.lines) == 3)
        metrics = Metrics(relay.node.store, relay).render().decode()
        assert 'destination_up{queue="all"} 1' in metrics and 'destination_up{queue="out"}' not in metrics
        assert not list(Watch(relay).alerts()) and not relay.node.lease().queues["out"].consumes
        async with program(tmp_path) as got:
            await until(lambda: len(got) == 2)
    assert [json.loads(data)["message"] for data in got] == ["one", "two"]


async def test_a_source_that_unwraps_gives_the_program_no_envelope(tmp_path, client):
    source = {"type": "splunk_hec", "unwrap": True}
    async with running_relay(tmp_path, {"out": QUEUE}, {"web": source}, **QUICK) as relay, program(tmp_path) as got:
        assert await post(client, relay, b'{"event":"a"}{"event":{"b":1},"host":"h"}', "/services/collector") == 200
        await until(lambda: len(got) == 2)
    assert got == [b"a", b'{"b":1}']


@pytest.mark.parametrize("source_queue", [None, {}])
async def test_nothing_is_acknowledged_while_the_store_is_down(tmp_path, client, source_queue):
    def fail():
        raise PermanentFailure("the store is away")

    source = {"type": "http", "block_timeout": "100ms", "queue": source_queue}
    async with running_relay(tmp_path, {"out": QUEUE}, {"web": source}) as relay:
        with before_each_write(relay, fail):
            assert [await post(client, relay, event(0)) for _ in range(2)] == [503, 503]
            assert "the store is failing" in relay.not_ready()
            # A queue that is added in an outage passes events through, if its type lets it.
            renamed = Config.parse({"destinations": {"new": QUEUE}}).destinations
            await relay.reload(relay.config.model_copy(update={"destinations": renamed}))
            assert not relay.destinations["new"].blocks_in_place and relay.not_ready()


@pytest.mark.parametrize("when_full", ["block", "drop_new", "drop_oldest"])
async def test_a_full_queue_has_room_again_once_a_program_drains_it(tmp_path, client, when_full):
    destination = QUEUE | {"queue": {"max_size": "40KB", "when_full": when_full}}
    source = {"type": "http", "block_timeout": "100ms"}
    async with running_relay(tmp_path, {"out": destination}, {"web": source}, **QUICK) as relay:
        statuses = [await post(client, relay, event(number)) for number in range(3)]
        assert (statuses[2], dropped(relay)) == ((503, 0) if when_full == "block" else (200, 1))
        async with program(tmp_path) as got, asyncio.timeout(30):
            await until(lambda: len(got) == 2)
            assert got == [event(number) for number in ((1, 2) if when_full == "drop_oldest" else (0, 1))]
            while event(3) not in got:
                await post(client, relay, event(3))
                await asyncio.sleep(0.2)


async def test_a_reload_changes_a_destination_to_a_queue_and_back_with_no_loss(tmp_path, client, endpoint):
    async def become(keys):
        destinations = Config.parse({"destinations": {"out": keys}}).destinations
        await relay.reload(relay.config.model_copy(update={"destinations": destinations}))

    http = {"type": "http", "url": endpoint.url, "format": "lines", "retry": QUICK_RETRY}
    async with running_relay(tmp_path, {"out": http}, **QUICK) as relay:
        assert await post(client, relay, b"sent") == 200
        await until(lambda: totals(relay).delivered.events)
        endpoint.answer = lambda request, body: web.Response(status=503)
        assert await post(client, relay, b"backlog") == 200
        await until(lambda: relay.destinations["out"].health.is_down)
        await become(QUEUE)
        endpoint.answer = lambda request, body: None
        assert not list(Watch(relay).alerts()) and not relay.node.lease().queues["out"].last_error
        assert await post(client, relay, b"stored") == 200
        async with program(tmp_path) as got:
            await until(lambda: len(got) >= 2)
        assert await post(client, relay, b"left") == 200
        await become(http)
        assert await post(client, relay, b"new") == 200
        await until(lambda: b"new" in endpoint.lines)
    assert (got, endpoint.lines) == ([b"backlog", b"stored"], [b"sent", b"left", b"new"])
