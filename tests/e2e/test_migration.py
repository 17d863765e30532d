"""Migration between a directory and LocalStack, with real processes."""

import itertools
import json

import pytest

from tests.support import s3
from tests.support.processes import Fleet, wait_until

pytestmark = pytest.mark.slow
LINES = [b"line %d" % number for number in range(3000)]
# The command, killed outright just after its Nth change to either store.
KILLED_AT = """
import itertools, os, signal, sys
from sharedpq.cli import main
from sharedpq.store.client import Store

fatal, changes = int(sys.argv.pop(1)), itertools.count(1)
def deadly(method):
    async def call(self, first, *rest):
        await method(self, first, *rest)
        key = first if isinstance(first, str) else "".join(first[:1])
        if key.startswith("lanes/") and next(changes) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
    return call
Store.put, Store.delete = deadly(Store.put), deadly(Store.delete)
import sharedpq.migration.copying, sharedpq.migration.claiming
sharedpq.migration.copying.GROUP_SEGMENTS, sharedpq.migration.claiming.INTERVAL = 1, 0.05
main()
"""


@pytest.fixture
def stores(tmp_path, localstack_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", localstack_endpoint)
    return {"directory": str(tmp_path / "store"), "s3": s3.fresh_url()}


def fill(fleet, receiver, lines=LINES, **sections):
    receiver.down()
    node = fleet.start("a", **sections)
    node.send(lines)
    node.stop()


def peek(processes, url):
    shown = processes.run("peek", "out", "--json", "--limit", 0, "--store", url).stdout
    return [(entry["id"], entry["event"]) for entry in map(json.loads, shown.splitlines())]


@pytest.mark.parametrize("kinds", [("directory", "s3"), ("s3", "directory")], ids="-to-".join)
def test_migration_is_killed_at_every_step_and_keeps_every_event_and_id(stores, processes, receiver, kinds):
    source, target = (stores[kind] for kind in kinds)
    fill(Fleet(processes, source, receiver.url), receiver)
    before = peek(processes, source)
    assert len(before) == len(LINES)
    # Each segment is copied, then deleted: die after the copy, then after the next copy's delete.
    steps = itertools.cycle([1, 2])
    kills = sum(1 for _ in iter(lambda: processes.python(KILLED_AT, next(steps), "migrate", source, target).wait(), 0))
    assert kills == 6
    assert (peek(processes, source), peek(processes, target)) == ([], before)
    assert processes.run("drain", "out", "--to", "-", "--store", target).stdout.encode().splitlines() == LINES


def test_two_opposite_migrations_at_once_lose_nothing(stores, processes, receiver):
    one, other = stores.values()
    fill(Fleet(processes, one, receiver.url), receiver, LINES[:1500])
    fill(Fleet(processes, other, receiver.url), receiver, LINES[1500:])
    before = peek(processes, one) + peek(processes, other)
    for process in [processes.start("migrate", one, other), processes.start("migrate", other, one)]:
        assert process.wait() in (0, 1)
    assert dict(peek(processes, one) + peek(processes, other)) == dict(before)


def test_the_same_store_by_another_name_is_refused(stores, processes, tmp_path):
    (tmp_path / "alias").symlink_to(stores["directory"])
    for url, alias in ((stores["directory"], tmp_path / "alias"), (stores["s3"], stores["s3"].replace("s3:", "s3a:"))):
        processes.run("put", "out", "--store", url, stdin=b"one\n")
        assert "the same store" in processes.run("migrate", url, alias, code=2).stderr
        assert len(peek(processes, url)) == 1


def test_a_dry_run_changes_nothing_and_a_live_nodes_lane_stays(local_fleet, receiver, processes, tmp_path):
    receiver.down()
    local_fleet.start("a").send(LINES)
    local_fleet.run("put", "other", stdin=b"one\n")
    target = tmp_path / "target"
    plan = processes.run("migrate", local_fleet.store_url, target, "--dry-run").stdout
    assert "3,000" in plan and "stays: a is live" in plan and "moves" in plan and not target.exists()
    report = processes.run("migrate", local_fleet.store_url, target, code=1).stderr
    assert "Migrated 1 event" in report and "3,000 events remain" in report


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_node_brings_its_default_local_backlog_along_with_no_setting(fleet, receiver, processes, ending):
    receiver.down()
    first = fleet.start("a", store={"url": "./sharedpq-data"})
    first.send(LINES[:2000])
    getattr(first, ending)()
    processes.run("put", "unrelated", stdin=b"not this node's\n")
    receiver.up()
    second = fleet.start("a")
    second.send(LINES[2000:])
    wait_until(lambda: len(receiver.lines) >= len(LINES), "every line")
    assert receiver.lines == LINES
    second.wait_for("migration", state="done")
    local = json.loads(processes.run("status", "--json").stdout)
    assert [queue["name"] for queue in local["queues"] if queue["events"]] == ["unrelated"]
