"""The admin port, and what the log tells an operator."""

import signal

import pytest

from tests.e2e.lines import assert_arrives, numbered
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow


def test_a_failing_destination_shows_in_the_status_and_fails_no_probe(fleet, receiver):
    receiver.script(lambda request: 401)
    node = fleet.start("a")
    node.send(numbered("a", 120))

    wait_until(lambda: node.admin("/status").json()["queues"][0]["last_error"], "the error", interval=0.2)
    for status in (node.admin("/status").json(), fleet.status()):
        assert (status["maintenance"]["active"], status["maintenance"]["until"]) == (False, None)
        assert [(x["id"], x["state"]) for x in status["nodes"]] == [("a", "live")]
        [queue] = status["queues"]
        assert (queue["name"], queue["events"], queue["dead_letters"], queue["damaged_segments"]) == ("out", 120, 0, 0)
        assert "401" in queue["last_error"]
        assert [(x["node"], x["owner"], x["state"], x["events"]) for x in queue["lanes"]] == [("a", "a", "owned", 120)]
    assert [node.admin(path).status for path in ("/healthz", "/readyz", "/nothing")] == [200, 200, 404]
    assert node.admin("/status", "POST").status == 405


def test_a_stopping_node_is_alive_but_not_ready(local_fleet, receiver):
    receiver.hang()
    node = local_fleet.start("a", node={"shutdown_timeout": "2m"})
    node.send([b"one"])
    wait_until(lambda: receiver.requests, "a request in flight")

    node.signal(signal.SIGTERM)
    node.wait_for("stopping")
    ready = node.admin("/readyz")
    assert (ready.status, ready.text, node.admin("/healthz").status) == (503, "stopping\n", 200)
    receiver.down()
    assert node.wait(30) == 0


def test_each_change_of_a_destinations_health_is_logged_once(local_fleet, receiver):
    node = local_fleet.start("a")
    lines = []
    for trouble in (lambda request: None, lambda request: 503):
        receiver.script(trouble)
        enough = len(receiver.requests) + 4
        lines += node.send(numbered("a", 10, start=len(lines)))
        wait_until(lambda enough=enough: len(receiver.requests) >= enough, "several failures")
        receiver.up()
        assert_arrives(receiver, lines)
    assert node.stop() == 0

    changes = node.log("destination", destination="out")
    assert [entry.fields["health"] for entry in changes] == ["failing", "healthy", "failing", "healthy"]
    assert "503" in changes[2].message
    assert len(node.log()) == len(node.stderr.splitlines())
