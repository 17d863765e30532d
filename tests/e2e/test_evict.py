"""`sharedpq evict`. The threshold is an hour, so nothing else can move a lane in time."""

import json
from pathlib import Path

import pytest

from tests.e2e.lines import assert_arrives, numbered
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow
SETTINGS = {"node": {"heartbeat_interval": "0.3s"}, "orphans": {"threshold": "1h", "scan_interval": "1h"}}


def wait_until_late(observer, *names):
    def late():
        return {x["id"] for x in observer.admin("/status").json()["nodes"] if x["state"] == "late"}

    wait_until(lambda: late() >= set(names), "the nodes to be late", interval=0.2)


def leases(fleet):
    return [key.partition("~")[0] for key in fleet.keys("nodes") if key.endswith(".json")]


def wait_until_reported(fleet, name, events):
    [lease] = Path(fleet.store_url, "nodes").glob(f"{name}~*.json")

    def accepted():
        return json.loads(lease.read_text())["queues"]["out"]["totals"]["accepted"]["events"]

    wait_until(lambda: accepted() == events, "a heartbeat")
    return lease


def test_a_dead_node_and_its_workers_lose_their_lanes_at_once_and_keep_their_totals(local_fleet, receiver):
    fleet = local_fleet
    fleet.configure(**SETTINGS)
    receiver.down()
    heir, *dead = fleet.start_all(["a", "b", "b.w2", "b.w3"])
    shares = [node.send(numbered(node.id, 100)) for node in dead]
    for node in dead:
        lease = wait_until_reported(fleet, node.id, 100)
        node.kill()
        if node.id != "b.w3":  # That one only has the name of a worker.
            lease.write_text(json.dumps(json.loads(lease.read_text()) | {"worker_of": "b"}))
    wait_until_late(heir, "b", "b.w2", "b.w3")
    nodes = heir.admin("/status").json()["nodes"]
    assert [(x["id"], x["worker_of"]) for x in nodes] == [("a", None), ("b", "b"), ("b.w2", "b"), ("b.w3", None)]

    done = json.loads(fleet.run("evict", "b", "--json").stdout)
    assert (done["nodes"], done["were_live"], leases(fleet)) == (["b", "b.w2"], [], ["a", "b.w3"])
    assert [(x["node"], x["events"], x["owner"]) for x in done["lanes"]] == [("b", 100, "a"), ("b.w2", 100, "a")]
    receiver.up()
    assert_arrives(receiver, *shares[:2])

    history = json.loads(fleet.run("history", "--json").stdout)
    assert history["queues"][0]["accepted"] == 300
    assert [x["text"] for x in history["events"] if x["kind"] == "eviction"] == ["an operator evicted node b"]


def test_a_live_node_is_evicted_only_by_force_and_then_loses_nothing(local_fleet, receiver):
    fleet = local_fleet
    fleet.configure(**SETTINGS)
    receiver.down()
    heir, alive = fleet.start_all("ab", node={"heartbeat_interval": "2s"})
    lines = alive.send(numbered("b", 100))
    assert "node b is live" in fleet.run("evict", "b", code=1).stderr
    assert "no lease or lane of a node 'B'; it knows a, b" in fleet.run("evict", "B", code=1).stderr
    assert (leases(fleet), fleet.keys("claims")) == (["a", "b"], [])

    alive.pause()  # So that its next heartbeat cannot come before the adoption.
    forced = fleet.run("evict", "b", "--force")
    assert "node b's backlog in queue out (100 events, 490 B) goes to node a" in forced.stdout
    assert "Node b was live" in forced.stderr
    heir.wait_for("adoption", lane="b")
    alive.resume()
    lines += alive.send(numbered("b", 100, start=100))
    receiver.up()
    assert_arrives(receiver, lines)
    fleet.wait_until_drained()
    assert alive.stop() == 0
    [account] = json.loads(fleet.run("history", "--json").stdout)["queues"]
    assert (account["accepted"], account["approximate"]) == (200, False)
