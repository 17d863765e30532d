"""From one process's `put` to another's `get`, on a local disk, once the consumer holds the lane."""

import statistics
import time
from functools import partial

import sharedpq
from benchmarks.measure import Row, Sample
from tests.support.processes import Processes

_PRODUCER = """
import random, sys, time, sharedpq
count, pause = int(sys.argv[2]), float(sys.argv[3])
with sharedpq.open(sys.argv[1], node="producer") as node:
    queue = node.queue("q")
    queue.put(0)
    while queue.stats().events:
        time.sleep(0.1)
    for _ in range(count):
        time.sleep(random.uniform(0, 2 * pause))
        queue.put(time.time())
    time.sleep(60)
"""


def delays(count: int, pause: float, processes: Processes) -> Sample:
    store, found = processes.folder / "store", list[float]()
    with sharedpq.open(store, node="consumer") as node:
        queue = node.queue("q")
        queue.get(timeout=0)
        processes.python(_PRODUCER, store, count, pause)
        while len(found) < count:
            with queue.get() as batch:
                found += [1000 * (time.time() - put_at) for event in batch if (put_at := event.json())]
    percentiles = statistics.quantiles(found, n=100, method="inclusive")
    return Sample(percentiles[98], extra={"50th percentile": percentiles[49]})


def rows() -> list[Row]:
    cases = {"After 4 s of quiet": (12, 4), "Five puts a second": (150, 0.2), "Puts without a pause": (10_000, 0)}
    return [Row(name, "ms, 99th percentile", partial(delays, *case), runs=1) for name, case in cases.items()]
