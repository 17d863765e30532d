"""SIGHUP and rotated secrets, with real processes and sockets."""

import contextlib
import json
import os
import re
import signal
import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from tests.e2e.lines import assert_arrives, numbered
from tests.support.ports import free_port
from tests.support.processes import merged, request, wait_until
from tests.support.receiver import Receiver
from tests.support.steady_load import SteadyLoad
from tests.support.workers import kill_worker, running_in_group, worker_pids

pytestmark = pytest.mark.slow
WORKERS = pytest.mark.parametrize("workers", [1, 2])
ANY_PORT = "127.0.0.1:0"


def resources(node):
    """The open files, threads and resident megabytes of the node's processes together."""
    folders = [Path(f"/proc/{pid}") for pid in running_in_group(node)]
    pages = sum(int((x / "statm").read_text().split()[1]) for x in folders)
    files, threads = (sum(len(os.listdir(x / part)) for x in folders) for part in ("fd", "task"))
    return files, threads, pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def variants(config, receiver, copy):
    http = {"type": "http", "url": copy.url, "format": "lines"}
    return [
        merged(config, changes)
        for changes in (
            {"destinations": {"copy": http}, "notifications": {"webhook": copy.url + "hook"}},
            {"destinations": {"out": {"url": receiver.url + "other", "queue": {"compression": "gzip"}}}},
            {"sources": {"more": {"type": "tcp", "listen": ANY_PORT}, "web": {"max_event": "2MB"}}},
            {"sources": {"more": {"type": "syslog", "listen": ANY_PORT}, "web": {"queue": {}}}},
            {"sources": {"more": {"type": "http", "listen": ANY_PORT}}, "destinations": {"copy": {"type": "stdout"}}},
        )
    ]


@WORKERS
def test_reloads_under_load_refuse_lose_and_leak_nothing(local_fleet, receiver, workers):
    local_fleet.configure(node={"workers": workers})
    node, found = local_fleet.start("a"), []
    with Receiver() as copy, SteadyLoad(node.url, "a") as load:
        configs = variants(local_fleet.config, receiver, copy)
        for count in (len(configs), 100):
            for number in range(count):
                answers = len(load.answers)
                assert node.reload(configs[number % len(configs)]).fields["event"] == "reloaded"
                wait_until(lambda answers=answers: len(load.answers) > answers + 3, "more answers", interval=0.01)
            found.append(resources(node))
    print(f"{len(load.answers)} requests; files, threads and MB after the first reloads and the last: {found}")
    assert not load.refusals
    assert_arrives(receiver, *load.acknowledged)
    assert len(receiver.lines) == sum(map(len, load.acknowledged))
    (files, threads, memory), after = found
    assert after[0] <= files + 10 * workers and after[1] <= threads + 8 * workers and after[2] <= memory + 10 * workers
    assert f'sharedpq_reloads_total{{result="succeeded"}} {100 + len(configs)}' in node.admin("/metrics").text
    assert node.stop() == 0


@WORKERS
def test_a_bad_file_changes_nothing_and_says_why(local_fleet, receiver, workers, tmp_path):
    local_fleet.configure(node={"workers": workers})
    node = local_fleet.start("a")
    moved = merged(local_fleet.config, {"destinations": {"out": {"url": "http://127.0.0.1:1/"}}})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        missing = {"cert": str(tmp_path / "no.pem"), "key": str(tmp_path / "no.pem")}
        for source, cause in (
            ({"listen": f"127.0.0.1:{taken.getsockname()[1]}"}, "in use"),
            ({"listen": urlsplit(node.url).netloc}, "in use"),
            ({"listen": ANY_PORT, "tls": missing}, "no.pem"),
            ({"listen": "127.0..1:0"}, "not a host name"),
            ({"listen": ANY_PORT, "tls": {"cert": "a\0b"}}, "cannot be used"),
            ({"max_evnt": "1MB"}, "did you mean 'max_event'"),
        ):
            entry = node.reload(merged(moved, {"sources": {"new": {"type": "http", **source}}}))
            assert "nothing has changed" in entry.message and cause in entry.message
    assert "not valid YAML" in node.reload("sources: [").message
    assert "has no destinations" in node.reload("").message
    assert "sharedpq_last_reload_failed 1" in node.admin("/metrics").text
    assert_arrives(receiver, node.send(numbered("a", 5)))

    entry = node.reload(
        merged(local_fleet.config, {"orphans": {"threshold": "1h"}, "notifications": {"usage_percent": 5}})
    )
    assert entry.message == "reloaded the configuration: changed notifications.usage_percent"
    assert node.log("restart_needed")[0].message == "a restart is needed to change orphans.threshold"
    assert "sharedpq_last_reload_failed 0" in node.admin("/metrics").text


@WORKERS
def test_a_port_passes_to_another_source_and_is_free_once_that_is_removed(local_fleet, receiver, workers):
    address = "127.0.0.1", free_port()
    local_fleet.configure(node={"workers": workers})
    node, listen = local_fleet.start("a"), {"listen": f"127.0.0.1:{address[1]}"}
    node.reload(merged(local_fleet.config, {"sources": {"first": {"type": "http", **listen}}}))
    assert request("POST", node.log("listening", "first")[0].fields["address"], b"by http").status == 200
    entry = node.reload(merged(local_fleet.config, {"sources": {"second": {"type": "tcp", **listen}}}))
    assert entry.message == "reloaded the configuration: added source second, removed source first"
    with socket.create_connection(address) as connection:
        connection.sendall(b"by tcp\n")
        assert_arrives(receiver, [b"by http"], [b"by tcp"])
        connection.sendall(b"at the last moment\n")
        node.reload(local_fleet.config)
    assert_arrives(receiver, [b"by http"], [b"by tcp", b"at the last moment"])
    with contextlib.closing(socket.socket()) as successor:
        successor.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        successor.bind(address)
        successor.listen()


def test_an_export_in_flight_does_not_fail_over_into_another_type(local_fleet, receiver):
    records = (export := ExportLogsServiceRequest()).resource_logs.add().scope_logs.add().log_records
    for number in range(3):
        records.add().body.string_value = f"record {number}"
    local_fleet.configure(sources={"web": {"type": "otlp"}})
    with Receiver() as old:
        old.hang()
        as_http, local_fleet.config["destinations"] = local_fleet.config["destinations"], {}
        node = local_fleet.start("a", destinations={"out": {"type": "otlp", "url": old.url}})
        url, headers = f"http://{urlsplit(node.url).netloc}/v1/logs", {"Content-Type": "application/x-protobuf"}
        assert request("POST", url, export.SerializeToString(), headers).status == 200
        wait_until(lambda: old.requests, "the export to be in flight")
        node.reload(local_fleet.config | {"destinations": as_http})
        old.down()
        local_fleet.wait_until_drained()
    assert len(receiver.lines) == 3
    assert all(f"record {number}" in json.loads(line).values() for number, line in enumerate(receiver.lines))


def test_a_restarted_worker_runs_what_was_reloaded(local_fleet, receiver):
    local_fleet.configure(node={"workers": 2})
    node = local_fleet.start("a")
    node.reload(merged(local_fleet.config, {"destinations": {"out": {"url": receiver.url + "new"}}}))
    for name in worker_pids(node):
        kill_worker(node, name)
    wait_until(lambda: len(node.log("worker_started")) == 4, "both workers to start again")
    assert_arrives(receiver, node.send(numbered("a", 5)))
    assert {each.path for each in receiver.requests} == {"/new"}


def test_a_broken_certificate_fails_a_reload_and_keeps_only_a_restarted_worker_down(local_fleet, certificates):
    secure = {"type": "http", "listen": ANY_PORT, "tls": {"cert": certificates.cert, "key": certificates.key}}
    local_fleet.configure(node={"workers": 2}, sources={"secure": secure})
    node, file = local_fleet.start("a"), Path(certificates.cert)
    sound = file.read_text()
    file.write_text("")
    assert "sources.secure: cannot load tls.cert" in node.reload(local_fleet.config).message
    kill_worker(node, "a.w2")
    node.wait_for("worker_ended", "cannot load tls.cert")
    node.send(numbered("a", 3))
    file.write_text(sound)
    wait_until(lambda: len(node.log("worker_started")) == 3, "the worker to start again")


def test_a_signal_during_the_start_does_not_end_the_node(local_fleet):
    node = local_fleet.launch("a")

    def blocks_hang_ups():
        masks = re.findall(r"Sig(?:Blk|Cgt):\s+(\w+)", Path(f"/proc/{node.pid}/status").read_text())
        return any(int(mask, 16) >> (signal.SIGHUP - 1) & 1 for mask in masks)

    wait_until(blocks_hang_ups, "the command to begin", interval=0.002)
    node.signal(signal.SIGHUP)
    assert node.wait_for("reloaded").time >= node.wait_for("started").time


def swap(folder, **files):
    """Replace a mounted Secret as the kubelet does: write a new folder, and rename a link to it over `..data`."""
    (version := folder / f"..{len(list(folder.glob('..*')))}").mkdir(parents=True)
    for name, text in files.items():
        (version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").replace(folder / "..data")


@WORKERS
def test_secrets_are_taken_when_their_files_change(local_fleet, receiver, workers, tmp_path):
    folder = tmp_path / "secret"
    swap(folder, intake="in-one\n", out="out-one\n", kept="kept-one\n")
    headers = {"x-kept": f"${{file:{folder}/kept}}"}
    local_fleet.configure(
        node={"workers": workers},
        sources={"web": {"token": f"${{file:{folder}/intake}}"}},
        destinations={"out": {"token": f"${{file:{folder}/out}}", "headers": headers}},
    )
    node = local_fleet.start("a")
    receiver.script(lambda sent: 200 if sent.headers["authorization"] == "Bearer out-two" else 401)
    assert node.post(b"old", {"Authorization": "Bearer in-one"}).status == 200
    Path(node.command[node.command.index("--config") + 1]).write_text("an edit that nobody has applied")

    swap(folder, intake="in-two\r\n", out="out-two", kept="")
    node.wait_for("secret_renewed")
    assert [node.post(b"new", {"Authorization": f"Bearer in-{x}"}).status for x in ("one", "two")] == [401, 200]
    assert_arrives(receiver, [b"old"], [b"new"])
    assert {each.headers["x-kept"] for each in receiver.requests} == {"kept-one"}
    assert "empty" in node.wait_for("secret_kept", "kept").message
    assert not any(secret in node.stderr for secret in ("-one", "-two"))


def test_an_invalid_secret_keeps_its_old_value_and_holds_up_no_other(local_fleet, receiver, tmp_path):
    swap(folder := tmp_path / "secret", url=receiver.url, out="out-one")
    local_fleet.configure(
        destinations={"out": {key: f"${{file:{folder}/{name}}}" for key, name in (("url", "url"), ("token", "out"))}}
    )
    node = local_fleet.start("a")
    swap(folder, url="hunter2", out="out-two")
    assert "destinations.out.url" in node.wait_for("secret_kept").message
    node.wait_for("secret_renewed")
    assert_arrives(receiver, node.send([b"line"]))
    assert receiver.requests[0].headers["authorization"] == "Bearer out-two" and "hunter2" not in node.stderr
