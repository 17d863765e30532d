"""Relays that lend, and the commands that an operator runs meanwhile."""

import json
from pathlib import Path

import pytest

from tests.e2e.lines import numbered
from tests.support import lending
from tests.support.lending import A_SECOND, begin_to_lend, launch, loans, sent_by
from tests.support.processes import wait_until

pytestmark = pytest.mark.system
LINES = numbered("a", 60 * A_SECOND)


@pytest.fixture
def nodes(local_fleet, receiver):
    """The owner of a lane, and a borrower that has left a gap in it."""
    lending.configure(local_fleet)
    owner, borrower = (launch(local_fleet, receiver, name) for name in "ab")
    begin_to_lend(receiver, owner, borrower, LINES)
    wait_until(lambda: len(sent_by(receiver, "b")) > A_SECOND, "a second of the borrower's work")
    return owner, borrower


def kill_all(fleet, nodes):
    for node in nodes:
        node.kill()
    assert loans(fleet)
    wait_until(lambda: all(x["state"] != "live" for x in fleet.status()["nodes"]), "the nodes to be late")


def test_commands_that_look_see_a_lent_event_once(local_fleet, receiver, nodes):
    kill_all(local_fleet, nodes)
    [queue] = local_fleet.status()["queues"]
    peeked = local_fleet.run("peek", "out", "--limit", "0").stdout.encode().splitlines()
    assert len(peeked) == len(set(peeked)) == queue["events"] < len(LINES)
    assert set(peeked) | set(receiver.lines) == set(LINES)
    assert [x["borrower"] for x in queue["lanes"][0]["loans"]] == ["b"]
    assert json.loads(local_fleet.run("history", "--json").stdout)["queues"][0]["queued"] == len(peeked)
    before = loans(local_fleet)
    for command in ("verify", "check", "scan --dry-run", "maintenance show", "dead list"):
        local_fleet.run(*command.split())
    assert loans(local_fleet) == before


def test_drain_delivers_the_ranges_that_dead_nodes_had_borrowed(local_fleet, receiver, nodes):
    kill_all(local_fleet, nodes)
    drained = local_fleet.run("drain", "--force", "--to", "-").stdout.encode().splitlines()
    assert set(drained) | set(receiver.lines) == set(LINES)
    assert (local_fleet.keys("lanes"), loans(local_fleet)) == ([], [])


def test_migrate_leaves_a_lane_to_a_live_borrower_and_then_moves_all_that_is_left(local_fleet, receiver, nodes):
    owner, borrower = nodes
    run, source = local_fleet.processes.run, local_fleet.store_url
    target = Path(source).with_name("new")
    local_fleet.run("maintenance", "on")  # So that the borrower does not adopt the lane.
    receiver.hang()
    earlier = len(receiver.requests)
    wait_until(lambda: any(x.path == "/b" for x in receiver.requests[earlier:]), "the borrower to hang in a loan")
    owner.kill()
    wait_until(lambda: local_fleet.status()["nodes"][0]["state"] != "live", "the owner to be late")
    assert loans(local_fleet)
    run("migrate", source, target, code=1)
    assert not list(target.glob("lanes/*/*"))

    kill_all(local_fleet, [borrower])
    run("migrate", source, target)
    moved = run("peek", "out", "--limit", "0", "--store", target).stdout.encode().splitlines()
    assert len(moved) == len(set(moved))
    assert set(moved) | set(receiver.lines) == set(LINES)
    assert "Nothing to migrate" in (again := run("migrate", source, target, "--dry-run")).stdout + again.stderr


def test_clear_empties_a_lent_lane(local_fleet, receiver, nodes):
    local_fleet.run("clear", "out", "--yes")
    arrived = len(receiver.lines)
    local_fleet.wait_until_drained()
    assert len(receiver.lines) <= arrived + len(nodes) * lending.BATCH < len(LINES)


def test_in_maintenance_the_loans_run_out_and_no_more_are_made(local_fleet, receiver, nodes):
    local_fleet.run("maintenance", "on")
    wait_until(lambda: not loans(local_fleet), "the loans to end")
    borrowed, sent = len(sent_by(receiver, "b")), len(sent_by(receiver, "a"))
    wait_until(lambda: len(sent_by(receiver, "a")) > sent + 2 * A_SECOND, "four heartbeats of the owner's work")
    assert len(sent_by(receiver, "b")) == borrowed
    local_fleet.run("maintenance", "off")
    wait_until(lambda: loans(local_fleet), "a new loan")


@pytest.mark.parametrize("who", [0, 1], ids=["owner", "borrower"])
def test_evicting_a_live_owner_or_borrower_by_force_loses_nothing(local_fleet, receiver, nodes, who):
    nodes[who].pause()
    local_fleet.run("evict", nodes[who].id, "--force")
    if who == 0:
        nodes[1].wait_for("adoption", lane="a")
    else:
        wait_until(lambda: not loans(local_fleet), "the owner or a scan to end the loans")
    nodes[who].resume()
    receiver.up()
    local_fleet.wait_until_drained()
    assert set(receiver.lines) == set(LINES)
