"""Plug-ins, the SQLite example and the `queue` destination, in real processes."""

import contextlib
import json
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.processes import SHUTDOWN_TIMEOUT, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/sqlite-plugin"
HANGING = """
import asyncio, os, threading
from sharedpq import plugin

class Feed(plugin.Source):
    def __init__(self, count: int):
        self.count = count

    async def run(self, intake):
        await intake.put({"pid": os.getpid(), "n": n} for n in range(self.count))

class Hung(plugin.Destination):
    async def send(self, events):
        print("reached", flush=True)
        await asyncio.to_thread(threading.Event().wait)
"""
CONSUMER = """
import sys, sharedpq
with sharedpq.open(sys.argv[1], node="program", heartbeat_interval=1, scan_interval=1, threshold=4) as node:
    queue = node.queue("out")
    while True:
        with queue.get(max_events=50) as batch:
            sys.stdout.buffer.write(b"".join(event.data + b"\\n" for event in batch))
            sys.stdout.flush()
            if sys.argv[2] == "hang":
                import signal; signal.pause()
"""


def lines(start, stop):
    return [b'{"n":%d}' % number for number in range(start, stop)]


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as database, contextlib.suppress(sqlite3.OperationalError):
        return [data.encode() for [data] in database.execute("SELECT data FROM events ORDER BY rowid")]
    return []


@pytest.fixture
def on_path(monkeypatch):
    return lambda folder: monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")


@pytest.mark.slow
def test_the_example_has_each_event_once_after_a_kill(local_fleet, on_path, tmp_path):
    on_path(EXAMPLE)
    keys = {"type": "sharedpq_sqlite:Table", "path": str(path := tmp_path / "events.db"), "busy_seconds": "30"}
    local_fleet.config["destinations"] = {"out": keys | {"queue": {"commit_interval": "1h"}}}
    node = local_fleet.start("a")
    sent = node.send(lines(0, 500))
    wait_until(lambda: rows(path) == sent, "the first rows")
    with contextlib.closing(sqlite3.connect(path)) as lock:
        lock.execute("BEGIN IMMEDIATE")
        sent += node.send(lines(500, 1000))
        node.kill()
    node = local_fleet.start("a", destinations={"out": {"queue": {"commit_interval": "1s"}}})
    node.send([b"not JSON"])
    sent += node.send(lines(1000, 1100))
    local_fleet.wait_until_drained()
    assert rows(path) == sent and len(local_fleet.keys("dead")) == 1


@pytest.mark.install
def test_the_example_is_found_by_its_entry_point_once_installed(local_fleet, processes, on_path, tmp_path):
    local_fleet.config["destinations"] = yaml.safe_load((EXAMPLE / "sharedpq.yaml").read_text())["destinations"]
    on_path(site := tmp_path / "site")
    assert "'sqlite' is not a type" in local_fleet.run("check", code=2).stderr
    copy = shutil.copytree(EXAMPLE, tmp_path / "copy")
    assert processes.spawn(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, copy).wait() == 0
    local_fleet.run("check")
    sent = local_fleet.start("a").send(lines(0, 10))
    wait_until(lambda: rows(processes.folder / "events.db") == sent, "the rows")


@pytest.mark.slow
def test_the_example_and_the_manuals_source_pass_strict_type_checks(processes, tmp_path):
    root = EXAMPLE.parents[1]
    blocks = [x.partition("```")[0] for x in (root / "docs/plugins.md").read_text().split("```python\n")[1:]]
    files = [tmp_path / f"block_{number}.py" for number in range(len(blocks))]
    for file, block in zip(files, blocks, strict=True):
        file.write_text(block)
    flags = "--strict", "--follow-imports=silent", "--cache-dir", root / ".mypy_cache"
    flags += "--config-file", root / "pyproject.toml"
    check = processes.spawn(
        sys.executable, "-m", "mypy", *flags, *files, *EXAMPLE.glob("*.py"), env={"MYPYPATH": f"{root}:{root}/scanner"}
    )
    assert (check.wait(150), len(files)) == (0, 2), check.stdout


@pytest.mark.slow
def test_each_worker_runs_the_plug_ins_and_reloads_them(local_fleet, on_path, tmp_path):
    (tmp_path / "mine.py").write_text(HANGING)
    on_path(f"{tmp_path}:{EXAMPLE}")
    local_fleet.config["sources"] = {"feed": {"type": "mine:Feed", "count": "3"}}
    local_fleet.config["destinations"] = {"out": {"type": "sharedpq_sqlite:Table", "path": str(tmp_path / "db")}}
    local_fleet.configure(node={"workers": 2})
    node = local_fleet.start("a")
    wait_until(lambda: len(rows(tmp_path / "db")) == 6, "both workers' events")
    local_fleet.configure(sources={"feed": {"count": "2"}})
    assert "changed sources.feed.count" in node.reload(local_fleet.config).message
    wait_until(lambda: len(rows(tmp_path / "db")) == 10, "the new sources' events")
    assert (len({json.loads(row)["pid"] for row in rows(tmp_path / "db")}), node.stop()) == (2, 0)


@pytest.mark.slow
def test_a_thread_that_hangs_does_not_keep_the_process_alive(local_fleet, on_path, tmp_path):
    (tmp_path / "mine.py").write_text(HANGING)
    on_path(tmp_path)
    local_fleet.config["destinations"] = {"out": {"type": "mine:Hung"}}
    (node := local_fleet.start("a", node={"shutdown_timeout": "2s"})).send([b"a"])
    wait_until(lambda: node.stdout, "the plug-in to hang")
    node.signal(15)
    assert node.wait(2 * SHUTDOWN_TIMEOUT) == 0 and local_fleet.keys("lanes")


@pytest.mark.slow
def test_a_program_gets_every_event_though_it_and_the_relay_are_killed(local_fleet, processes):
    local_fleet.config["destinations"] = {"out": {"type": "queue"}}
    relay = local_fleet.start("a")
    sent = relay.send(lines(0, 200))
    assert "a program must drain queue out" in local_fleet.run("check", "--offline").stdout
    assert "left to the program" in local_fleet.run("drain").stderr
    assert "only stores" in local_fleet.run("drain", "out", code=2).stderr
    first = processes.python(CONSUMER, local_fleet.store_url, "hang")
    wait_until(lambda: first.stdout, "a batch that is never acknowledged")
    first.kill()
    sent += relay.send(lines(200, 400))
    second = processes.python(CONSUMER, local_fleet.store_url, "go")
    wait_until(lambda: second.stdout.encode().split() == sent, "the first batch again, and the rest")
    sent += relay.send(lines(400, 600))
    relay.kill()
    local_fleet.wait_until_drained()
    assert second.stdout.encode().split() == sent
