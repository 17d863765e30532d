"""Two real nodes under steady load, whose receivers fail in one way after another."""

import asyncio
import contextlib
import itertools
import json
import time
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from tests.soak.receivers import (
    FAILURES,
    AmqpReceiver,
    FileReceiver,
    HttpReceiver,
    KafkaReceiver,
    QueueReceiver,
    StdoutReceiver,
    StreamReceiver,
)
from tests.soak.usage import PERIODS, Usage, growth, peaks, usage_of
from tests.support.processes import Fleet, Processes

# For each node: its events a second, and its destinations. One has the load, and the other the variety.
NODES = {
    "heavy": (
        5000,
        {
            "ids": (HttpReceiver, {"type": "http", "id_field": "id"}),
            "hec": (HttpReceiver, {"type": "splunk_hec", "token": "token"}),
            "bulk": (HttpReceiver, {"type": "elasticsearch", "index": "logs"}),
        },
    ),
    "varied": (
        500,
        {
            "array": (HttpReceiver, {"type": "http", "format": "json", "compression": "gzip"}),
            "openobserve": (HttpReceiver, {"type": "openobserve", "username": "user", "password": "password"}),
            "loki": (HttpReceiver, {"type": "loki", "labels": {"level": "{{ level }}"}}),
            "otlp": (HttpReceiver, {"type": "otlp"}),
            "tcp": (StreamReceiver, {"type": "tcp", "format": "ndjson"}),
            "syslog": (StreamReceiver, {"type": "syslog"}),
            "amqp": (AmqpReceiver, {"type": "amqp", "key": "logs"}),
            "kafka": (KafkaReceiver, {"type": "kafka"}),
            "program": (QueueReceiver, {"type": "queue"}),
            "file": (FileReceiver, {"type": "file", "format": "ndjson", "flush_interval": "1s"}),
            "stdout": (StdoutReceiver, {"type": "stdout"}),
        },
    ),
}
REQUESTS_A_SECOND = 10
SAMPLES_A_PERIOD = 300
RETRY = {"initial": "200ms", "max_interval": "2s"}  # Many failed attempts show a leak sooner.


@dataclass
class Report:
    lines: list[str] = field(default_factory=list)
    delivery_problems: list[str] = field(default_factory=list)
    growth: list[str] = field(default_factory=list)


def event(number: int) -> bytes:
    """Return about 256 bytes. Every other event is plain text, which most formats must wrap."""
    text = f"event-{number:09d} " + "the quick brown fox " * 11
    return (json.dumps({"level": "info", "message": text}) if number % 2 else text).encode()


class SoakedNode:
    def __init__(self, name, rate, receivers, processes, store):
        self.name, self.rate, self.receivers = name, rate, receivers
        self.sent = 0
        self.samples: list[Usage] = []
        self.fleet = Fleet(processes, str(store), "")
        self.fleet.config["destinations"] = {
            label: x.keys if isinstance(x, QueueReceiver) else x.keys | {"retry": RETRY}
            for label, x in receivers.items()
        }
        del self.fleet.config["node"], self.fleet.config["orphans"]
        self.node = self.fleet.start(name)
        self.programs = [x for x in receivers.values() if isinstance(x, QueueReceiver)]
        for program in self.programs:
            program.start(store)

    async def send(self, seconds):
        count, url, started = self.rate // REQUESTS_A_SECOND, self.node.url, time.monotonic()
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            while time.monotonic() < started + seconds:
                async with session.post(url, data=b"\n".join(map(event, range(self.sent, self.sent + count)))):
                    self.sent += count
                await asyncio.sleep(started + self.sent / self.rate - time.monotonic())

    async def sample(self, seconds):
        started, total = time.monotonic(), PERIODS * SAMPLES_A_PERIOD
        for number in range(1, total + 1):
            await asyncio.sleep(started + seconds * number / total - time.monotonic())
            self.samples.append(usage_of(self.node.pid))

    async def flap(self, seconds):
        """Each period has each failure once, so that the periods can be compared."""
        turn = seconds / PERIODS / len(FAILURES)
        for failure in itertools.chain.from_iterable([FAILURES] * PERIODS):
            for state, part in (failure, 0.35), ("up", 0.65):
                for receiver in self.receivers.values():
                    await receiver.become(state)
                await asyncio.sleep(turn * part)

    async def finish(self, report):
        for program in self.programs:
            await program.finish(self.sent)
        await asyncio.to_thread(self.fleet.wait_until_drained)
        if code := await asyncio.to_thread(self.node.stop):
            report.delivery_problems.append(f"{self.name} exited with {code}")
        report.lines.append(f"\n{self.name}: {self.sent:,} events. The peaks in each sixth of the run:")
        for name, values in zip(Usage._fields, zip(*peaks(self.samples), strict=True), strict=True):
            report.lines.append(f"  {name:<12}" + "".join(f"{value:>6}" for value in values))
        report.growth += [f"{self.name}: {problem}" for problem in growth(self.samples)]
        for label, receiver in self.receivers.items():
            if isinstance(receiver, StdoutReceiver):
                receiver.read(self.node)
            if missing := receiver.missing(self.sent):
                report.delivery_problems.append(f"{missing:,} events never reached {label}")
            report.lines.append(f"  {label:<12}{receiver.arrivals - self.sent + missing:>12,} repeats")
        if "Traceback (most" in self.node.stderr:
            report.delivery_problems.append(f"{self.name} showed a traceback")


async def run_soak(folder: Path, seconds: float) -> Report:
    """The stores and the nodes' logs stay in the folder."""
    processes, nodes, report = Processes(folder / "processes"), [], Report()
    async with contextlib.AsyncExitStack() as stack:
        for name, (rate, destinations) in NODES.items():
            receivers = {
                label: await stack.enter_async_context(kind(folder, **keys))
                for label, (kind, keys) in destinations.items()
            }
            stack.callback(lambda: [process.kill() for process in processes.started])
            nodes.append(SoakedNode(name, rate, receivers, processes, folder / name))
        async with asyncio.TaskGroup() as tasks:
            for node in nodes:
                for work in node.send, node.sample, node.flap:
                    tasks.create_task(work(seconds))
        for node in nodes:
            await node.finish(report)
    return report
