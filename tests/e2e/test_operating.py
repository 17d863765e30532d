"""history, peek, verify and clear, with real processes."""

import json
import signal
from pathlib import Path

import pytest

from tests.support.processes import wait_until
from tests.support.receiver import Reply

pytestmark = pytest.mark.slow
LINES = [(b"line %d" % number).ljust(1023) for number in range(900)]


def account(fleet):
    return json.loads(fleet.run("history", "--json").stdout)["queues"][0]


def test_history_and_status_agree_with_the_sender_and_the_receiver(fleet, receiver):
    receiver.down()
    fleet.configure(destinations={"out": {"queue": {"max_size": "300KB", "when_full": "drop_new"}}})
    a, b = fleet.start_all("ab")
    told = [a.post(b"\n".join(LINES[start : start + 100])).json() for start in range(0, 500, 100)]
    told.append(b.post(b"fine\nbad").json())
    taken, dropped = (sum(reply[key] for reply in told) for key in ("accepted", "dropped"))
    assert (taken, dropped) == (302, 200)
    wait_until(lambda: account(fleet)["accepted"] == taken + dropped, "a heartbeat with the totals")
    assert fleet.status()["queues"][0]["events"] == taken
    a.kill()
    receiver.script(lambda request: Reply(400, b"no") if b"bad" in request.lines else 200)
    fleet.wait_until_drained()
    b.stop()

    found, [queue] = account(fleet), fleet.status()["queues"]
    assert (found["accepted"], found["delivered"], found["queued"]) == (taken + dropped, len(receiver.lines), 0)
    assert (found["dropped_by_reason"], found["dead"], found["approximate"]) == ({"max_size": dropped}, 1, True)
    assert (queue["events"], queue["dead_letters"], len(receiver.lines)) == (0, 1, taken - 1)
    text = fleet.run("history", "--since", "1h").stdout
    assert all(
        words in text for words in ("~502", "200 dropped (max_size)", "adopted node a's", "did not stop cleanly")
    )


def test_peek_consumes_nothing_and_clear_asks_first(fleet):
    fleet.run("put", "out", stdin=b"one\ntwo\nthree\n")
    fleet.run("put", "kept", stdin=b"kept\n")
    assert fleet.run("peek", "out", "--limit", 2).stdout == "one\ntwo\n"
    [found] = map(
        json.loads, fleet.run("peek", "out", "--since", "1h", "--contains", "hr", "--json").stdout.splitlines()
    )
    assert fleet.run("peek", "out", "--lane", found["lane"], "--id", found["id"]).stdout == "three\n"
    refused = fleet.run("clear", "out", code=2)
    assert "--yes" in refused.stderr and " 3 " in refused.stdout
    assert fleet.run("peek", "out").stdout == "one\ntwo\nthree\n"
    assert "Cleared 3 events" in fleet.run("clear", "out", "--yes").stderr
    assert [(queue["name"], queue["events"]) for queue in fleet.status()["queues"]] == [("kept", 1)]
    assert "Queue out lost events: 3 cleared." in fleet.run("history").stdout


def test_verify_finds_damage_and_repair_keeps_the_sound_blocks(local_fleet, tmp_path):
    (tmp_path / "log").write_bytes(b"\n".join(LINES))
    local_fleet.run("put", "out", tmp_path / "log")
    assert "900 sound events, 0 damaged" in local_fleet.run("verify").stdout
    [path] = [x for x in Path(local_fleet.store_url).glob("lanes/*/*.seg") if LINES[300] in x.read_bytes()]
    path.write_bytes(harmed := path.read_bytes().replace(LINES[300], LINES[300].upper()))
    assert "256 events cannot be read" in local_fleet.run("verify", code=1).stdout
    assert path.read_bytes() == harmed
    local_fleet.run("verify", "--repair")
    assert "644 sound events, 0 damaged" in local_fleet.run("verify").stdout
    assert [kept.read_bytes() for kept in Path(local_fleet.store_url).glob("damaged/out/*")] == [harmed]
    assert local_fleet.run("drain", "--to", "-").stdout.encode().splitlines() == LINES[:256] + LINES[512:]
    assert account(local_fleet)["damaged"] == 256


def test_drain_survives_ctrl_c_without_loss(local_fleet, receiver, processes):
    local_fleet.run("put", "out", stdin=b"\n".join(LINES))
    local_fleet.configure(destinations={"out": {"batch": {"max_events": 10}}})
    receiver.slow(0.1)
    draining = processes.start("drain", "--config", processes.write_config(local_fleet.config))
    wait_until(lambda: receiver.lines, "the first batch")
    draining.signal(signal.SIGINT)
    assert draining.wait() == 1 and "nothing is lost" in draining.stderr
    receiver.up()
    local_fleet.run("drain")
    assert receiver.lines == LINES
