"""A node with default settings, and load on it from wrk."""

import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.measure import Sample, cpu_seconds, events, megabytes
from benchmarks.sink import Sink
from tests.support.processes import CURRENT, Node, Process, Processes, Python, merged

SECONDS = 5
SYNCED = "fsync before the reply"
_SCRIPT = """
wrk.method = "POST"
wrk.body = io.open("body"):read("*a")
wrk.headers["Content-Type"] = "application/x-ndjson"
function done(summary, latency)
  local e = summary.errors
  print("result", summary.requests, summary.duration, latency:percentile(99), e.status + e.read + e.write + e.timeout)
end
"""


def start_node(processes: Processes, sink: Sink, *, python: Python = CURRENT, **changes: Any) -> Node:
    """Start a node that takes HTTP, keeps its store in the folder, and sends to the sink."""
    config = {
        "admin": {"listen": "127.0.0.1:0"},
        "sources": changes.pop("only_sources", None) or {"in": {"type": "http", "listen": "127.0.0.1:0"}},
        "destinations": changes.pop("destinations", None) or {"out": {"type": "http", "url": sink.url}},
    }
    file = processes.write_config(merged(config, changes))
    node: Node = processes.start("run", "--config", file, "--log-format", "json", python=python, kind=Node)
    node.wait_for("started")
    return node


class Load(NamedTuple):
    requests: int
    seconds: float
    p99: float  # In milliseconds.


def wrk(processes: Processes, url: str, per_request: int, connections: int, seconds: int = SECONDS) -> Load:
    return post_with_wrk(processes, url, b"\n".join([*events(per_request), b""]), connections, seconds)


def post_with_wrk(processes: Processes, url: str, body: bytes, connections: int, seconds: int) -> Load:
    (processes.folder / "body").write_bytes(body)
    (processes.folder / "post.lua").write_text(_SCRIPT)
    sender = processes.spawn("wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-spost.lua", url)
    sender.wait(seconds + 60)
    found = re.search(r"^result\s+(\d+)\s+(\d+)\s+(\d+)\s+0$", sender.stdout, re.MULTILINE)
    if not found:
        raise RuntimeError(f"some requests failed:\n{sender.stdout}{sender.stderr}")
    return Load(int(found[1]), int(found[2]) / 1e6, int(found[3]) / 1e3)


def end_to_end(relay: Process, sink: Sink, send: Callable[[], int]) -> Sample:
    """Time from the first event sent to the last one received. `send` returns how many must arrive."""
    cpu, started = cpu_seconds(relay.pid), time.monotonic()
    ended = sink.wait_for(send())
    lines, cpu = sink.lines, cpu_seconds(relay.pid) - cpu
    return Sample(lines / (ended - started), cpu / lines * 1e6, megabytes(relay.peak_memory()))
