"""A few senders that each wait for their answer, on a disk and on S3; and many independent ones on S3."""

import asyncio
import random
import statistics
import time
from functools import partial

import aiohttp

from benchmarks.batches import disk
from benchmarks.measure import Row, Sample, events
from benchmarks.relay import SYNCED, end_to_end, start_node, wrk
from benchmarks.s3 import STORED, distant_minio, metric, store_behind
from benchmarks.sink import Sink
from sharedpq.base.units import GB, MB
from sharedpq.operations.sizing import dollars_per_month
from tests.support import release1
from tests.support.processes import CURRENT, Processes, Python

RATE, SECONDS = 30 * MB, 15


def on_disk(senders: int, python: Python, processes: Processes) -> Sample:
    with Sink() as sink:
        node = start_node(processes, sink, python=python)
        return end_to_end(node, sink, lambda: 1000 * wrk(processes, node.url, 1000, senders).requests)


def on_s3(senders: int, python: Python, processes: Processes) -> Sample:
    with distant_minio() as delay, Sink() as sink:
        node = start_node(processes, sink, python=python, store=store_behind(delay))
        return end_to_end(node, sink, lambda: 1000 * wrk(processes, node.url, 1000, senders, SECONDS).requests)


async def post_at_random(url: str, body: bytes) -> list[float]:
    """Return how long each request waited for its answer. None waits for another."""
    rng, waits, due = random.Random(0), list[float](), time.monotonic()

    async def post() -> None:
        started = time.monotonic()
        async with session.post(url, data=body, raise_for_status=True):
            waits.append(time.monotonic() - started)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session, asyncio.TaskGroup() as posts:
        for _ in range(SECONDS * RATE // len(body)):
            due += rng.expovariate(RATE / len(body))
            await asyncio.sleep(due - time.monotonic())
            posts.create_task(post())
    return waits


def independent(python: Python, processes: Processes) -> Sample:
    with distant_minio() as delay, Sink() as sink:
        node = start_node(processes, sink, python=python, store=store_behind(delay))
        count = partial(metric, node, "store_requests_total")
        before = [count(operation=name) for name in ("put", "list", "read")]
        waits = asyncio.run(post_at_random(node.url, b"\n".join([*events(1000), b""])))
        sink.wait_for(1000 * len(waits))
        puts, lists, reads = (count(operation=x) - had for x, had in zip(("put", "list", "read"), before, strict=True))
        extra = {"Puts a GB": puts * GB / (RATE * SECONDS), "p99, ms": 1000 * statistics.quantiles(waits, n=100)[98]}
        return Sample(dollars_per_month((puts + lists) / SECONDS, reads / SECONDS), extra=extra)


def rows() -> list[Row]:
    found = [Row("The disk: 1 MB files, one writer", "events/s", partial(disk, 1), "fsync")]
    for python, suffix in (CURRENT, ""), (release1.python(), ", release 1"):
        for count, name in (1, "one waiting sender"), (4, "four waiting senders"):
            found.append(Row(f"Disk, {name}{suffix}", "events/s", partial(on_disk, count, python), SYNCED))
            found.append(Row(f"S3, {name}{suffix}", "events/s", partial(on_s3, count, python), STORED))
        name = f"S3, 30 MB a second from independent senders{suffix}"
        found.append(Row(name, "dollars a month", partial(independent, python), STORED))
    return sorted(found, key=lambda row: row.name)
