"""Maintenance stops reassignment, and nothing else."""

import json
import time

import pytest

from tests.e2e.lines import assert_arrives, numbered
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ending", ["off", "window"])
def test_nothing_is_reassigned_until_maintenance_ends(fleet, receiver, ending):
    receiver.down()
    survivor, victim = fleet.start_all("ab")
    held = victim.send(numbered("b", 500))
    assert "Maintenance is on" in fleet.run("maintenance", "on", "--reason", "new kernel").stdout
    victim.kill()
    receiver.up()

    def is_orphaned() -> bool:
        return any(x["state"] == "orphaned" for x in survivor.admin("/status").json()["queues"][0]["lanes"])

    wait_until(is_orphaned, "the threshold to pass", interval=0.3)
    assert "is held by maintenance" in fleet.run("scan").stdout
    own = survivor.send(numbered("a", 100))
    assert_arrives(receiver, own)
    assert not fleet.keys("claims")

    if ending == "off":
        assert not survivor.log("adoption")
        assert fleet.run("maintenance", "off").stdout == "Maintenance is off.\n"
    else:
        asked_at = time.time()
        fleet.run("maintenance", "on", "--for", "5s")
        assert survivor.wait_for("adoption").time >= asked_at + 4  # S3 gives times in whole seconds.
    assert_arrives(receiver, own, held)
    fleet.wait_until_drained()


@pytest.mark.parametrize("allowed", [False, True], ids=["held", "allow-handoff"])
def test_a_stopping_node_hands_off_in_maintenance_only_if_allowed(local_fleet, receiver, allowed):
    receiver.down()
    leaver, _ = local_fleet.start_all("ab")
    leaver.send(numbered("a", 10))
    local_fleet.run("maintenance", "on", *["--allow-handoff"] * allowed)

    assert leaver.stop() == 0
    assert leaver.wait_for("handoff").message.endswith("to node b" if allowed else "until maintenance ends")
    assert bool(local_fleet.keys("claims")) is allowed


def test_show_tells_of_a_window_that_has_not_begun(local_fleet):
    local_fleet.run("put", "out")
    local_fleet.run("maintenance", "on", "--at", "2100-01-01T00:00Z", "--for", "1h", "--reason", "moving racks")

    window = json.loads(local_fleet.run("maintenance", "show", "--json").stdout)
    assert (window["active"], window["start"], window["until"]) == (False, 4102444800, 4102448400)
    assert "moving racks" in local_fleet.run("maintenance", "show").stdout
    assert "time zone" in local_fleet.run("maintenance", "on", "--at", "2100-01-01T00:00", code=2).stderr
