"""Real nodes with several workers."""

import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.lines import numbered
from tests.support.processes import Node, wait_until
from tests.support.workers import kill_worker, running_in_group, worker_pids

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")]
TWO = {"workers": 2}


def send_to_all(node, name="a"):
    """Use so many connections that the system gives some to every worker."""
    return node.send(numbered(name, 400), per_request=10)


def wait_for_lines(receiver, lines):
    wait_until(lambda: set(lines) <= set(receiver.lines), f"{len(lines)} acknowledged lines to arrive")


def lanes_of(fleet):
    return {key.split("/")[0].removeprefix("out~") for key in fleet.keys("lanes")}


def metric(node, name):
    families = text_string_to_metric_families(node.admin("/metrics").text)
    [value] = [x.value for family in families for x in family.samples if x.name == f"sharedpq_{name}"]
    return value


def test_workers_share_the_ports_and_are_shown_as_one_node(fleet, receiver):
    receiver.down()
    node = fleet.start("a", node=TWO)
    lines = send_to_all(node)
    assert lanes_of(fleet) == {"a", "a.w2"}
    assert len(node.log("listening")) == len(node.log("started")) == 1
    assert {x["id"]: x["worker_of"] for x in node.admin("/status").json()["nodes"]} == {"a": "a", "a.w2": "a"}
    figures = {"accepted_events_total": 400, "backlog_events": 400, "store_up": 1, "workers": 2, "workers_up": 2}
    assert {name: metric(node, name) for name in figures} == figures
    assert (node.admin("/healthz").status, node.admin("/readyz").status) == (200, 200)
    wait_until(lambda: node.admin("/trend").json()["points"], "the first scan")

    receiver.up()
    fleet.wait_until_drained()
    assert node.stop() == 0
    assert sorted(receiver.lines) == sorted(lines)
    assert running_in_group(node) == []


def test_each_worker_is_described_when_the_store_is_gone(local_fleet):
    node = local_fleet.start("a", node=TWO)
    os.rename(local_fleet.store_url, f"{local_fleet.store_url}.gone")

    def described():
        return {x["node"]: x["new_events"] for x in node.admin("/status").json().get("own_queues", ())}

    wait_until(lambda: described() == {"a": "pass_through", "a.w2": "pass_through"}, "both to pass", interval=0.1)
    assert (metric(node, "queue_passing_through"), metric(node, "store_up")) == (1, 0)


def test_a_killed_worker_comes_back_under_its_id_and_counts_never_fall(local_fleet, receiver):
    receiver.down()
    node = local_fleet.start("a", node=TWO, orphans={"threshold": "1h"})
    lines = send_to_all(node)
    assert metric(node, "accepted_events_total") == 400
    before = worker_pids(node)

    kill_worker(node, "a.w2")
    assert "was ended by signal 9" in node.wait_for("worker_ended", worker="a.w2").message
    assert node.admin("/readyz").status == 200
    wait_until(lambda: worker_pids(node)["a.w2"] != before["a.w2"], "the worker to start again")
    lines += send_to_all(node, "later")
    assert (metric(node, "accepted_events_total"), metric(node, "worker_restarts_total")) == (800, 1)
    assert worker_pids(node)["a"] == before["a"]

    receiver.up()
    local_fleet.wait_until_drained()
    assert sorted(receiver.lines) == sorted(lines)


@pytest.mark.parametrize("trouble", ["down", "hang"])
def test_workers_hand_off_and_end_when_their_supervisor_is_killed(local_fleet, receiver, trouble):
    local_fleet.configure(orphans={"threshold": "1h"})
    getattr(receiver, trouble)()
    node = local_fleet.start("a", node=TWO)
    lines = send_to_all(node)
    assert len(running_in_group(node)) == 3

    node.signal(signal.SIGKILL)
    wait_until(lambda: not running_in_group(node), "the workers to end")
    receiver.up()
    local_fleet.start("b")
    local_fleet.wait_until_drained()
    assert sorted(receiver.lines) == sorted(lines)


@pytest.mark.parametrize(("after", "ending"), [(1, "kill"), (2, "kill"), (1, "stop")])
def test_lowering_workers_strands_nothing(local_fleet, receiver, after, ending):
    local_fleet.configure(node={"on_shutdown": "keep"}, orphans={"threshold": "1h"})
    receiver.down()
    node = local_fleet.start("a", node={"workers": 3})
    lines = node.send(numbered("a", 600), per_request=10)
    assert lanes_of(local_fleet) == {"a", "a.w2", "a.w3"}
    getattr(node, ending)()

    receiver.up()
    local_fleet.start("a", node={"workers": after})
    local_fleet.wait_until_drained()
    assert sorted(receiver.lines) == sorted(lines)
    wait_until(lambda: len(local_fleet.keys("nodes")) == after, "the former workers' leases to go")


def test_workers_never_mix_their_lines_in_a_pipe(local_fleet, processes):
    """Each line is far longer than what the system keeps whole, and the pipe is read in small pieces."""
    config = processes.write_config(local_fleet.config | {"destinations": {"out": {"type": "stdout"}}})
    script = '"$0" -m sharedpq run --config "$1" --workers 2 --log-format json | dd bs=512 status=none'
    node = processes.spawn("sh", "-c", script, sys.executable, config, kind=Node)
    lines = [b"%03d" % number * 30_000 for number in range(120)]
    with ThreadPoolExecutor(8) as senders:
        list(senders.map(lambda line: node.send([line]), lines))
    wait_until(lambda: node.stdout.count("\n") >= len(lines), "every line")
    assert sorted(node.stdout.encode().splitlines()) == lines
    assert all(map(json.loads, node.stderr.splitlines()))


def test_streams_and_datagrams_reach_the_workers_too(local_fleet, receiver):
    sources = {kind: {"type": kind, "listen": "127.0.0.1:0"} for kind in ("tcp", "udp")}
    receiver.down()
    node = local_fleet.start("a", node=TWO, sources=sources)
    lines = []
    for kind, sock_type in (("tcp", socket.SOCK_STREAM), ("udp", socket.SOCK_DGRAM)):
        port = int(node.wait_for("listening", f"source {kind} ").fields["address"].rpartition(":")[2])
        for line in numbered(kind, 40):
            with socket.socket(type=sock_type) as sock:
                sock.connect(("127.0.0.1", port))
                sock.sendall(line + b"\n")
            lines.append(line)
    wait_until(lambda: lanes_of(local_fleet) == {"a", "a.w2"}, "both workers to store events")
    receiver.up()
    wait_for_lines(receiver, lines)


def test_a_port_that_other_workers_have_is_not_shared(local_fleet):
    first = local_fleet.start("a", node=TWO)
    second = local_fleet.launch("b", node=TWO, sources={"web": {"listen": first.url.split("/")[2]}})
    assert second.wait() != 0
    assert "in use" in second.stderr
    assert running_in_group(second) == []


def test_ctrl_c_stops_every_worker_cleanly(local_fleet, receiver):
    node = local_fleet.start("a", node=TWO)
    wait_for_lines(receiver, send_to_all(node))
    os.killpg(node.pid, signal.SIGINT)  # As a terminal does.
    assert node.wait() == 0
    assert running_in_group(node) == []
    assert node.log(level="warning") == []
    assert "live" not in {x["state"] for x in local_fleet.status()["nodes"]}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_hang_up_of_the_whole_group_only_reloads(local_fleet, receiver, workers):
    node = local_fleet.start("a", node={"workers": workers})
    before = running_in_group(node)
    os.killpg(node.pid, signal.SIGHUP)  # A closed terminal sends two: the shell's, and the system's.
    os.killpg(node.pid, signal.SIGHUP)
    node.wait_for("reloaded", "nothing has changed")
    wait_for_lines(receiver, send_to_all(node))
    assert running_in_group(node) == before


def test_a_node_under_nohup_reloads(local_fleet, processes, receiver):
    config = processes.write_config(local_fleet.config)
    script = 'trap "" HUP; exec "$0" -m sharedpq run --config "$1" --workers 2 --log-format json'
    node = processes.spawn("sh", "-c", script, sys.executable, config, kind=Node)
    node.wait_for("started")
    os.killpg(node.pid, signal.SIGHUP)
    node.wait_for("reloaded")
    wait_for_lines(receiver, send_to_all(node))
    assert len(running_in_group(node)) == 3


def test_a_worker_that_does_not_stop_is_killed_at_the_timeout(local_fleet):
    node = local_fleet.start("a", node=TWO | {"shutdown_timeout": "2s"})
    os.kill(worker_pids(node)["a.w2"], signal.SIGSTOP)
    node.stop()
    assert node.log(containing="worker a.w2 did not stop in time")
    assert running_in_group(node) == []


def test_one_worker_has_no_supervisor(local_fleet):
    node = local_fleet.start("a", node={"workers": 1})
    assert running_in_group(node) == [node.pid]
    assert [x["worker_of"] for x in local_fleet.status()["nodes"]] == [None]
