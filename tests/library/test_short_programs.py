"""`send` and `status`, the values that an event can be, and how soon another process sees an event."""

import dataclasses
import datetime
import json
import sqlite3
import threading

import pydantic
import pytest

import sharedpq
from sharedpq._library import blocking
from sharedpq.store.backends import mounts
from tests.support import s3
from tests.support.fault_proxy import FaultProxy


@dataclasses.dataclass
class Order:
    number: int


class Customer(pydantic.BaseModel):
    since: datetime.date


def test_whatever_json_can_hold_is_an_event(queue):
    customer = Customer(since=datetime.date(2020, 1, 2))
    queue.put_many([Order(1), customer, {"nested": [customer]}, (1, 2), 7, None, "text", b"bytes"])
    *values, text, binary = queue.get()
    as_json = {"since": "2020-01-02"}
    assert [event.json() for event in values] == [{"number": 1}, as_json, {"nested": [as_json]}, [1, 2], 7, None]
    assert (text.data, binary.data) == (b"text", b"bytes")
    with pytest.raises(ValueError, match="JSON"):
        text.json()
    with pytest.raises(TypeError, match="use put for one Customer"):
        queue.put_many(customer)


@pytest.mark.parametrize("is_new", [True, False])
def test_send_takes_at_most_six_requests_and_leaves_no_lease_and_no_thread(moto_endpoint, is_new):
    url, threads = s3.fresh_url(), set(threading.enumerate())
    if not is_new:
        sharedpq.send(url, "other", [b"x"], options={"endpoint_url": moto_endpoint})
    with FaultProxy(moto_endpoint) as proxy:
        assert sharedpq.send(url, "q", (b"x" * 1000 for _ in range(5000)), options={"endpoint_url": proxy.url}) == 5000
        assert not [x for x in set(threading.enumerate()) - threads if x.name.startswith("sharedpq")]
    assert len(proxy.calls) == (5 if is_new else 3)
    found = sharedpq.status(url, options={"endpoint_url": moto_endpoint})
    assert found["nodes"] == [] and {x["name"]: x["events"] for x in found["queues"]}["q"] == 5000


def test_a_running_consumer_gets_what_is_sent_and_the_accounts_balance(path, processes, monkeypatch):
    monkeypatch.setattr(blocking, "SEGMENT_SIZE", 100)
    database, got = sqlite3.connect(":memory:"), []
    with sharedpq.open(path, heartbeat_interval=0.2, scan_interval=0.2, min_free_space=0) as node:
        assert not node.queue("q").get(timeout=0)
        rows = (database.execute("select ?", [number]).fetchone()[0] for number in range(100))
        assert sharedpq.send(path, "q", rows, compression="zstd") == 100
        assert sharedpq.send(path, "q", [100]) + sharedpq.send(path, "q", []) == 1
        while len(got) < 101:
            with node.queue("q").get(timeout=20) as batch:
                got += [(event.json(), event.id) for event in batch or pytest.fail("nothing came")]
    assert [number for number, _ in got if number < 100] == list(range(100)) and len({id for _, id in got}) == 101
    [account] = json.loads(processes.run("history", "--store", path, "--json").stdout)["queues"]
    assert (account["accepted"], account["delivered"], account["exact"]) == (101, 101, True), account


async def test_the_asyncio_library_sends_too_and_status_is_that_of_the_command(path, processes):
    assert await sharedpq.aio.send(path, "q", ["one", "two"]) == 2
    found, printed = await sharedpq.aio.status(path), processes.run("status", "--store", path, "--json").stdout
    assert found.keys() == json.loads(printed).keys()
    assert [(queue["name"], queue["events"]) for queue in found["queues"]] == [("q", 2)]


def test_send_and_status_name_a_mistake_and_make_no_store(path):
    with pytest.raises(sharedpq.StoreUnavailable, match="no sharedpq store"):
        sharedpq.status(path)
    with pytest.raises(sharedpq.StoreUnavailable, match="no sharedpq store"):
        sharedpq.send(path, "q", [b"a"], store_id="0" * 32)
    with pytest.raises(sharedpq.ConfigError, match="not a valid name"):
        sharedpq.send(path, "a/b", [b"a"])
    with pytest.raises(TypeError, match="many events"):
        sharedpq.send(path, "q", "one event")
    assert not path.exists()


def test_send_raises_if_the_events_are_not_stored(flaky):
    flaky.failures = 1
    with pytest.raises(sharedpq.StoreUnavailable, match="on fire"):
        sharedpq.send(flaky.url, "q", [b"a"])


def test_a_producers_stats_follow_another_nodes_draining(path, queue):
    queue.put_many([b"one", b"two"])
    stats = queue.stats()
    assert (stats.events, stats.bytes) == (2, 8) and 0 <= stats.oldest_seconds < 60
    with sharedpq.open(path, node="consumer", min_free_space=0) as node, node.queue("events").get(1, timeout=20):
        assert node.queue("events").stats().events == 2
    assert queue.stats().events == 1


def test_the_blocking_library_reads_and_replays_dead_letters(queue):
    queue.put_many([1, 2])
    with queue.get() as batch:
        batch.reject("odd", events=(event for event in batch if event.json() % 2))
        assert batch.extend()
    assert list(queue.dead_letters()) == [sharedpq.DeadLetter(b"1", pytest.approx(batch[0].time), batch[0].id, "odd")]
    assert queue.replay_dead_letters() == 1
    assert [event.id for event in queue.get(timeout=20)] == [batch[0].id]


@pytest.mark.parametrize(
    ("kind", "given", "interval"), [("ext4", "auto", 0.1), ("nfs4", "auto", None), ("nfs4", "2s", 2)]
)
def test_only_a_local_disk_is_polled_often_by_default(path, monkeypatch, kind, given, interval):
    monkeypatch.setattr(mounts, "_types_at", lambda path: [kind])
    with sharedpq.open(path, poll_interval=given) as node:
        assert node._here().node._core.context.poll_interval == interval
