"""Slips that an operator makes, with real processes."""

import gzip
import json
from pathlib import Path

import pytest

from tests.support.processes import wait_until
from tests.support.receiver import Reply

pytestmark = pytest.mark.slow


def test_a_misspelt_queue_is_answered_with_the_real_names(fleet):
    fleet.run("put", "out", stdin=b"one\n")
    answer = "Queue otu holds no events. The store also has: out.\n"
    assert fleet.run("peek", "otu").stderr == answer
    assert fleet.run("clear", "otu", "--yes").stdout == answer
    assert fleet.run("peek", "out").stdout == "one\n"


def test_put_reads_json_from_a_compressed_pipe_if_told_and_warns_if_not(local_fleet):
    text = b'{"a":1}{"a":2}'
    assert "looks like" not in local_fleet.run("put", "out", "--format", "JSON", stdin=gzip.compress(text)).stderr
    assert "--format json" in local_fleet.run("put", "out", stdin=text).stderr
    assert local_fleet.run("peek", "out").stdout == '{"a":1}\n{"a":2}\n{"a":1}{"a":2}\n'


def test_check_and_run_say_that_a_file_is_empty_and_has_no_destinations(processes):
    (file := processes.folder / "pq.yaml").write_text("# destinations:\n")
    checked = processes.run("check", "--offline", "--config", file).stdout
    for said in (checked, processes.run("run", "--config", file, code=2).stderr):
        assert "pq.yaml is empty, but for comments" in said and "pq.yaml has no destinations" in said


def test_stray_files_and_folders_mislead_no_command_and_are_never_deleted(local_fleet, processes, tmp_path):
    local_fleet.run("put", "out", stdin=b"one\n")
    store, target = Path(local_fleet.store_url), tmp_path / "target"
    [lane] = (store / "lanes").iterdir()
    folders = [store, lane, store / "lanes/old~a", store / "dead/out", *filter(Path.is_dir, store.iterdir())]
    strays = [folder / name for folder in folders for name in (".DS_Store", "Thumbs.db", "@eaDir/x")]
    for stray in [*strays, store / "lanes/out~a.bak"]:
        stray.parent.mkdir(parents=True, exist_ok=True)
        stray.write_text("not ours")

    assert [(x["name"], x["events"], x["dead_letters"]) for x in local_fleet.status()["queues"]] == [("out", 1, 0)]
    assert local_fleet.run("dead", "replay").stderr == "Replayed 0 dead letters.\n"
    assert "Migrated 1 event" in processes.run("migrate", store, target).stderr
    assert list((target / "history").glob("*-run-*")), "the history moves too"
    assert local_fleet.run("clear", "out", "--yes").stdout == "Queue out holds no events.\n"
    assert local_fleet.run("drain").stderr == "Delivered 0 events.\n"
    assert all(stray.exists() for stray in strays)


def test_status_names_a_stuck_event_with_the_status_code_and_the_remedy(local_fleet, receiver):
    body = b"[red]it\x1b[2J broke\r\n" + b"at some length " * 1000
    receiver.script(lambda request: Reply(500, body) if b"poison" in request.body else 200)
    node = local_fleet.start("a")
    node.send([b"good", b"poison"])
    event_id = node.wait_for("stuck_event").fields["id"]
    assert event_id == json.loads(local_fleet.run("peek", "out", "--json").stdout.splitlines()[-1])["id"]

    def problem():
        return text if event_id in (text := local_fleet.status()["queues"][0]["problem"] or "") else None

    in_json = wait_until(problem, "the lease to name the event")
    [line] = [line for line in local_fleet.run("status").stdout.splitlines() if line.startswith("out: ")]
    for text in (in_json, line):
        assert text.isprintable() and "500 from" in text
        assert f"event {event_id} fails when sent alone" in text and "retry.max_attempts" in text


def test_migrate_says_when_a_lanes_node_already_runs_on_the_target(local_fleet, processes, receiver, tmp_path):
    processes.run("put", "out", "--store", old := tmp_path / "old", stdin=b"older\n")
    next((old / "lanes").iterdir()).rename(old / "lanes/out~a")
    local_fleet.start("a")
    assert "Node a runs on" in processes.run("migrate", old, local_fleet.store_url).stderr
    wait_until(lambda: receiver.lines == [b"older"], "the migrated event")
