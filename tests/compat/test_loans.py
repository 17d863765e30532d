"""Release 1 in a fleet that lends, and as a survivor of an eviction."""

import json
import time

import pytest

from tests.e2e.lines import assert_arrives, numbered
from tests.support import lending, release1
from tests.support.lending import A_SECOND, begin_to_lend, launch, loans, sent_by
from tests.support.processes import wait_until

pytestmark = pytest.mark.compat


def complaints(node):
    return [x.message for level in ("warning", "error") for x in node.log(level=level)]


def test_release_1_is_never_lent_to_and_overlooks_the_loans(fleet, receiver):
    lending.configure(fleet)
    old = launch(fleet, receiver, "old", python=release1.python())
    owner, borrower = (launch(fleet, receiver, name) for name in ("owner", "borrower"))
    old.wait_for("started")
    lines = numbered("owner", 20 * A_SECOND)
    begin_to_lend(receiver, owner, borrower, lines)
    borrowers = {key.split("~")[3] for key in wait_until(lambda: loans(fleet), "a loan")}
    own = old.send(numbered("old", 50))

    def is_delivered():
        borrowers.update(key.split("~")[3] for key in loans(fleet))
        return len(receiver.lines) >= len(lines + own)

    [queue] = old.admin("/status").json()["queues"]
    assert [(x["owner"], x["state"]) for x in queue["lanes"] if x["node"] == "owner"] == [("owner", "owned")]
    assert fleet.run("scan", python=release1.python()).stdout == "No orphans.\n"
    wait_until(is_delivered, "every line")
    fleet.wait_until_drained()
    assert borrowers == {"borrower"}
    assert sorted(sent_by(receiver, "old")) == sorted(own)
    assert sorted(receiver.lines) == sorted(lines + own)
    assert (old.stop(), complaints(old)) == (0, [])


@pytest.mark.parametrize("borrower_dies", [False, True])
def test_release_1_is_the_next_owner_of_a_lent_lane(fleet, receiver, borrower_dies):
    lending.configure(fleet)
    # Of equally loaded survivors, the first by name adopts.
    old = launch(fleet, receiver, "a-old", python=release1.python())
    owner, borrower = (launch(fleet, receiver, name) for name in ("owner", "borrower"))
    old.wait_for("started")
    lines = numbered("owner", 30 * A_SECOND)
    begin_to_lend(receiver, owner, borrower, lines)
    wait_until(lambda: len(sent_by(receiver, "borrower")) >= A_SECOND, "a gap in the lane")
    # The borrower now makes just enough progress to keep its loans.
    receiver.script(lambda request: time.sleep(1 if request.path == "/borrower" else lending.DELAY) or 200)
    for node in (owner, borrower)[: 1 + borrower_dies]:
        node.kill()
    assert loans(fleet)

    old.wait_for("adoption", lane="owner")
    wait_until(lambda: sent_by(receiver, "a-old"), "release 1 to send")
    assert loans(fleet) or not borrower_dies
    receiver.up()
    wait_until(lambda: not fleet.keys("lanes"), "an empty lane", interval=0.2)
    assert set(receiver.lines) == set(lines)
    if borrower_dies:  # Release 1 cannot see the loans, so they stay until a later release scans.
        fleet.run("scan")
    fleet.wait_until_drained()
    assert complaints(old) == []


def test_release_1_takes_the_lanes_of_an_evicted_node(fleet, receiver):
    fleet.configure(orphans={"threshold": "1h"})
    receiver.down()
    heir, gone = fleet.start_all(["heir", "gone"], python=release1.python())
    lines = gone.send(numbered("gone", 100))
    gone.kill()
    wait_until(lambda: heir.admin("/status").json()["nodes"][0]["state"] == "late", "a late node", interval=0.2)

    assert "goes to node heir" in fleet.run("evict", "gone").stdout
    receiver.up()
    assert_arrives(receiver, lines)
    fleet.wait_until_drained()
    history = json.loads(fleet.run("history", "--json", python=release1.python()).stdout)
    assert "an operator evicted node gone" in [x["text"] for x in history["events"]]
