"""Real sharedpq processes. They listen on loopback ports that the system chooses, and end with the test."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from tests.support import s3

T = TypeVar("T")
PATIENCE = 60.0  # For a busy machine. A test that means a time limit asserts it.
HEARTBEAT, SCAN_INTERVAL, THRESHOLD, SHUTDOWN_TIMEOUT = 1.0, 1.0, 4.0, 6.0
Python = tuple[str, ...]  # An interpreter and its flags, which decide the version of sharedpq that runs.
CURRENT: Python = (sys.executable,)


def wait_until(condition: Callable[[], T], what: str, timeout: float = PATIENCE, interval: float = 0.05) -> T:
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g}s for {what}")
        time.sleep(interval)
    return value


def child_environment() -> dict[str, str]:
    """Children may cache bytecode, which makes them start several times faster, and buffer as they do for users."""
    dropped = ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "SHAREDPQ_")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both else value
    return result


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self) -> Any:
        return json.loads(self.text)


def request(
    method: str, url: str, body: bytes | None = None, headers: Mapping[str, str] | None = None, wait: float = PATIENCE
) -> Response:
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=wait)) as connection:
        connection.request(method, (parts.path or "/") + f"?{parts.query}" * bool(parts.query), body, headers or {})
        reply = connection.getresponse()
        return Response(reply.status, reply.headers, reply.read().decode())


@dataclass(frozen=True)
class Entry:
    """A line of a JSON log. Its time is when the process wrote it, comparable with `time.time()`."""

    time: float
    fields: dict[str, str]

    @property
    def message(self) -> str:
        return self.fields["message"]


class Process:
    """Output goes to files, so a process never blocks on it. It leads its own process group."""

    def __init__(self, command: list[str], files: Path, env: Mapping[str, str], stdin: bytes) -> None:
        self.command = command
        source, self._stdout, self._stderr = (files.with_suffix(suffix) for suffix in (".in", ".out", ".err"))
        source.write_bytes(stdin)
        with source.open("rb") as inp, self._stdout.open("wb") as out, self._stderr.open("wb") as err:
            self._popen = subprocess.Popen(
                command, stdin=inp, stdout=out, stderr=err, cwd=files.parent, env=env, process_group=0
            )
        self.pid = self._popen.pid

    @property
    def code(self) -> int | None:
        return self._popen.poll()

    @property
    def stdout(self) -> str:
        return self._stdout.read_bytes().decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self._stderr.read_bytes().decode(errors="replace")

    def log(self, event: str | None = None, containing: str = "", **fields: str) -> list[Entry]:
        """Return the entries so far that match."""
        wanted = fields | ({"event": event} if event else {})
        entries = [json.loads(line) for line in self.stderr.split("\n")[:-1] if line.startswith("{")]
        return [
            Entry(datetime.fromisoformat(entry["time"]).timestamp(), entry)
            for entry in entries
            if wanted.items() <= entry.items() and containing in entry["message"]
        ]

    def wait_for(self, event: str | None = None, containing: str = "", **fields: str) -> Entry:
        """Return the first entry that matches, once there is one."""
        what = f"process {self.pid} to log {event or ''} {containing} {fields or ''}"
        wait_until(lambda: self.code is not None or self.log(event, containing, **fields), what)
        found = self.log(event, containing, **fields)
        assert found, f"waited for {what}, but it exited with {self.code}:\n{self.stderr}"
        return found[0]

    def wait(self, timeout: float = PATIENCE) -> int:
        return self._popen.wait(timeout)

    def signal(self, number: signal.Signals) -> None:
        self._popen.send_signal(number)

    def stop(self) -> int:
        """Send SIGTERM, and return the exit code."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self) -> None:
        """Send SIGKILL, to its children too."""
        if self.code is None:
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()

    def pause(self) -> None:
        """Pause its children too."""
        os.killpg(self.pid, signal.SIGSTOP)

    def resume(self) -> None:
        os.killpg(self.pid, signal.SIGCONT)

    def peak_memory(self) -> int:
        """Return the most bytes that the running process has had resident. Needs Linux."""
        kilobytes = int(Path(f"/proc/{self.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
        print(f"Peak memory: {kilobytes // 1024} MB")  # The manual's figures are read from `pytest -rP`.
        return kilobytes * 1024


class Node(Process):
    """A `sharedpq run`. Its addresses wait until it has started."""

    id: str

    @property
    def url(self) -> str:
        """Its first source."""
        self.wait_for("started")
        return self.log("listening")[0].fields["address"]

    def admin(self, path: str, method: str = "GET") -> Response:
        self.wait_for("started")
        return request(method, self.log("admin")[0].fields["address"] + path)

    def reload(self, config: Mapping[str, Any] | str) -> Entry:
        """Rewrite the node's file, send SIGHUP, and return the entry that says how it went."""

        def outcomes() -> list[Entry]:
            return [x for x in self.log() if x.fields.get("event") in ("reloaded", "reload_failed")]

        before, file = len(outcomes()), Path(self.command[self.command.index("--config") + 1])
        file.write_text(config if isinstance(config, str) else json.dumps(config))
        self.signal(signal.SIGHUP)
        return wait_until(lambda: outcomes()[before:], "the reload to end", interval=0.01)[0]

    def post(self, body: bytes, headers: Mapping[str, str] | None = None) -> Response:
        return request("POST", self.url, body, headers)

    def send(self, lines: list[bytes], per_request: int = 1000) -> list[bytes]:
        """Post the lines, check that each was acknowledged, and return them."""
        for start in range(0, len(lines), per_request):
            part = lines[start : start + per_request]
            reply = self.post(b"\n".join(part) + b"\n")
            assert (reply.status, reply.json()) == (200, {"accepted": len(part), "dropped": 0})
        return lines


P = TypeVar("P", bound=Process)


class Processes:
    """Starts processes in one folder, and ends those that are left."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.started: list[Process] = []
        self._configs = 0
        (folder / "tmp").mkdir(parents=True)

    def spawn(
        self, *command: object, env: Mapping[str, str] | None = None, stdin: bytes = b"", kind: type[P] = Process
    ) -> P:
        environment = child_environment() | {"TMPDIR": str(self.folder / "tmp"), **(env or {})}
        process = kind(list(map(str, command)), self.folder / f"process-{len(self.started)}", environment, stdin)
        self.started.append(process)
        return process

    def python(self, code: str, *arguments: object, python: Python = CURRENT, **options: Any) -> Process:
        return self.spawn(*python, "-c", code, *arguments, **options)

    def start(self, *arguments: object, python: Python = CURRENT, **options: Any) -> Any:
        """Start a sharedpq command. The options are those of `spawn`."""
        return self.spawn(*python, "-m", "sharedpq", *arguments, **options)

    def run(self, *arguments: object, code: int = 0, **options: Any) -> Process:
        """Run a sharedpq command to its end, and check its exit code."""
        process = self.start(*arguments, **options)
        assert process.wait() == code, process.stderr
        return process

    def write_config(self, config: Mapping[str, Any]) -> Path:
        self._configs += 1
        (path := self.folder / f"config-{self._configs}.yaml").write_text(json.dumps(config, indent=2))
        return path

    def close(self) -> None:
        """End every process. pytest shows what this prints if the test failed."""
        for process in self.started:
            process.kill()
        for process in self.started:
            print(f"--- {' '.join(process.command[1:])[-200:]} (exit {process.code})\n{process.stderr[-6000:]}")
        assert not [x.command for x in self.started if "Traceback (most" in x.stderr], "a process showed a traceback"


class Fleet:
    """Nodes on one store, each with the HTTP source `web` and the HTTP destination `out`, which sends lines."""

    def __init__(self, processes: Processes, store_url: str, receiver_url: str) -> None:
        self.processes, self.store_url = processes, store_url
        self.nodes: list[Node] = []
        retry = {"initial": "100ms", "max_interval": "400ms"}
        self.config: dict[str, Any] = {
            "store": {"url": store_url, "min_free_space": "0"},
            "node": {"heartbeat_interval": f"{HEARTBEAT}s", "shutdown_timeout": f"{SHUTDOWN_TIMEOUT}s"},
            "orphans": {"scan_interval": f"{SCAN_INTERVAL}s", "threshold": f"{THRESHOLD}s"},
            "admin": {"listen": "127.0.0.1:0"},
            "sources": {"web": {"type": "http", "listen": "127.0.0.1:0"}},
            "destinations": {"out": {"type": "http", "url": receiver_url, "format": "lines", "retry": retry}},
        }
        self._s3: Any = None

    def configure(self, **sections: Any) -> None:
        """Change the configuration of all that starts from now on."""
        self.config = merged(self.config, sections)

    def launch(self, node_id: str, *, python: Python = CURRENT, **sections: Any) -> Node:
        """Start a node, with these changes to its configuration, and do not wait for it."""
        config = self.processes.write_config(merged(self.config, sections))
        arguments = ("run", "--config", config, "--node", node_id, "--log-format", "json")
        node = self.processes.start(*arguments, python=python, kind=Node)
        node.id = node_id
        self.nodes.append(node)
        return node

    def start(self, node_id: str, **sections: Any) -> Node:
        return self.start_all([node_id], **sections)[0]

    def start_all(self, node_ids: Iterable[str], **sections: Any) -> list[Node]:
        nodes = [self.launch(node_id, **sections) for node_id in node_ids]
        for node in nodes:
            node.wait_for("started")
        return nodes

    def run(self, *arguments: object, **options: Any) -> Process:
        """Run a command with the fleet's configuration."""
        return self.processes.run(*arguments, "--config", self.processes.write_config(self.config), **options)

    def status(self, python: Python = CURRENT) -> dict[str, Any]:
        return json.loads(self.run("status", "--json", python=python).stdout)

    def logged(self, event: str, **fields: str) -> list[tuple[Node, Entry]]:
        """Return what all the nodes, running or not, have logged, earliest first."""
        found = [(node, entry) for node in self.nodes for entry in node.log(event, **fields)]
        return sorted(found, key=lambda item: item[1].time)

    def keys(self, folder: str) -> list[str]:
        """List everything below a folder of the store, from outside."""
        if not self.store_url.startswith("s3://"):
            root = Path(self.store_url, folder)
            files = (Path(at, name) for at, _, names in os.walk(root) for name in names)
            return sorted(str(file.relative_to(root)) for file in files if not file.match(".sharedpq-*.tmp"))
        self._s3 = self._s3 or s3.s3_client(os.environ["AWS_ENDPOINT_URL"])
        parts = urlsplit(self.store_url)
        prefix = f"{parts.path.strip('/')}/{folder}/"
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=parts.netloc, Prefix=prefix)
        return [item["Key"].removeprefix(prefix) for page in pages for item in page.get("Contents", [])]

    def wait_until_drained(self, timeout: float = PATIENCE) -> None:
        def is_drained() -> bool:
            return not (self.keys("lanes") or self.keys("claims"))

        wait_until(is_drained, "a store with no segments, marks or claims", timeout, interval=0.2)
