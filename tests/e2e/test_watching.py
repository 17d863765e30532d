"""The webhook, `check` and `plan`, with real processes."""

import json
from pathlib import Path

import pytest

from tests.support.processes import wait_until
from tests.support.receiver import Receiver

pytestmark = pytest.mark.slow


def test_the_webhook_is_retried_and_hears_of_an_outage_and_its_end(local_fleet, receiver):
    with Receiver() as webhook:
        statuses = iter([500])
        webhook.script(lambda request: next(statuses, 200))
        receiver.down()
        node = local_fleet.start("a", notifications={"webhook": webhook.url + "hooks/s3cret"})
        node.send([b"one"])
        wait_until(lambda: webhook.accepted, "the alert")
        receiver.up()
        wait_until(lambda: len(webhook.accepted) == 2, "its end")
    told = [json.loads(request.body) for request in webhook.accepted]
    assert [(x["alert"], x["state"], x["node"], x["queue"]) for x in told] == [
        ("backpressure", state, "a", "out") for state in ("firing", "resolved")
    ]
    assert [entry.message for entry in node.log("alert")] == [x["message"] for x in told]
    assert "s3cret" not in node.stderr


def test_check_tries_the_store_and_leaves_nothing_behind(fleet):
    assert "is new" in fleet.run("check").stdout
    fleet.run("status", code=1)
    fleet.run("put", "out", stdin=b"one\n")
    fleet.configure(destinations={"second": {"type": "stdout", "on_backpressure": "block"}})
    report = fleet.run("check").stdout
    assert "writing, reading, listing and deleting work" in report
    assert "warning  destination second holds up out when it fails" in report
    assert not list(Path(fleet.store_url).glob("probe*"))
    fleet.configure(store={"id": "another"})
    assert "failed   store.id" in fleet.run("check", code=1).stdout


def test_check_names_a_missing_bucket_and_a_missing_certificate(local_fleet, localstack_endpoint):
    local_fleet.configure(store={"url": "s3://no-such-bucket/pq", "options": {"endpoint_url": localstack_endpoint}})
    assert "no-such-bucket" in local_fleet.run("check", code=1).stdout
    local_fleet.run("check", "--offline")
    local_fleet.configure(sources={"web": {"tls": {"cert": "absent.pem"}}})
    assert "sources.web: cannot load tls.cert absent.pem" in local_fleet.run("check", code=2).stderr


def test_plan(processes):
    def plan(*flags):
        return json.loads(processes.run("plan", "--json", *flags).stdout)

    sized = plan("--volume", "240 GB", "--processes", 8, "--destinations", 2, "--outage", "4h")
    assert (sized["max_size"], sized["store_size"]) == (5 * 2**30, 80 * 2**30)
    assert plan("--rate", 31_000, "--processes", 14)["drain_rate"] == 220
    trickle = plan("--rate", 1)
    assert trickle["s3_dollars_per_month"] - trickle["s3_idle_dollars_per_month"] == pytest.approx(12.96)
    assert "--volume" in processes.run("plan", code=2).stderr
