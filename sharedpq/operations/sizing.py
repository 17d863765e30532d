"""Sizing a fleet from its load, with the default settings."""

import math
from dataclasses import dataclass

from sharedpq.node.settings import NodeSettings, OrphanSettings
from sharedpq.queue.settings import GROWN_SEGMENT_SIZE, OBJECT_STORE_FLUSH_INTERVAL

DAY = 86400
MONTH = 30 * DAY
DOLLARS_PER_WRITE = 0.005 / 1000  # PUT and LIST. DELETE is free.
DOLLARS_PER_READ = 0.0004 / 1000


@dataclass(frozen=True)
class Load:
    bytes_per_second: float
    events_per_second: float
    processes: int
    destinations: int
    outage: float


@dataclass(frozen=True)
class Plan:
    max_size: int
    store_size: int
    drain_rate: int
    drain_seconds: int
    s3_writes_per_month: int
    s3_reads_per_month: int
    s3_dollars_per_month: float
    s3_idle_dollars_per_month: float


def plan_for(load: Load) -> Plan:
    size, events = load.bytes_per_second / load.processes, load.events_per_second / load.processes
    queues = load.processes * load.destinations
    drain_rate = max(1, int(float(f"{events / 10:.2g}")))
    segments = max(size / GROWN_SEGMENT_SIZE, min(events, 1 / OBJECT_STORE_FLUSH_INTERVAL))
    idle_writes, reads = idle_requests(load.processes, load.destinations)
    writes = idle_writes + queues * segments
    return Plan(
        max_size := math.ceil(round(size * load.outage, 3)),
        max_size * queues,
        drain_rate,
        round(events * load.outage / drain_rate),
        round(writes * MONTH),
        round(reads * MONTH),
        dollars_per_month(writes, reads),
        dollars_per_month(idle_writes, reads),
    )


def idle_requests(nodes: int, queues: int) -> tuple[float, float]:
    """Return the writes and reads a second of a fleet that has no events."""
    beats, scans = 1 / NodeSettings().heartbeat_interval, 1 / OrphanSettings().scan_interval
    # A beat reads the format, writes the lease and lists the claims. Once a scan interval a node lists each of
    # its lanes and the leases, and reads its own lease and scan.json. A scan writes twice and lists three folders.
    writes = nodes * (2 * beats + (queues + 1) * scans) + 5 * scans
    return writes, nodes * (beats + 3 * scans)


def dollars_per_month(writes: float, reads: float) -> float:
    return round((writes * DOLLARS_PER_WRITE + reads * DOLLARS_PER_READ) * MONTH, 2)
