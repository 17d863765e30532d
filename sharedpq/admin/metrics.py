"""Prometheus metrics. Labels come from the configuration or from fixed sets, so none grows with pod churn."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from sharedpq.admin.own_status import NewEvents, new_events
from sharedpq.node.requests import BOUNDS
from sharedpq.operations.status import QueueStatus, Status
from sharedpq.queue.queue import Queue
from sharedpq.queue.totals import DROP_REASONS, Backlog, Count
from sharedpq.relay.delivery.destination import Destination
from sharedpq.relay.relay import Relay
from sharedpq.relay.reloads import Reloads
from sharedpq.store.client import OPERATIONS, Store
from sharedpq_scanner.absence import NodeState
from sharedpq_scanner.ownership import LaneState

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
FATES = {
    "accepted": "taken from senders: queued, passed straight on, or dropped at intake",
    "queued": "made durable in the store",
    "delivered": "that the destination confirmed",
    "dead": "made dead letters",
    "damaged": "that failed a checksum",
}
ORPHANS = "Lanes that have no owner to drain them."


class Metrics:
    def __init__(self, store: Store, relay: Relay | None) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._relay = relay
        self._fleet: Status | None = None
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        labels = ["operation"]
        requests = Counter(
            "sharedpq_store_requests", "Requests to the store, retries included.", labels, registry=registry
        )
        errors = Counter("sharedpq_store_errors", "Requests to the store that failed.", labels, registry=registry)
        seconds = Histogram(
            "sharedpq_store_request_duration_seconds",
            "Time per store request.",
            labels,
            registry=registry,
            buckets=BUCKETS,
        )
        series = {name: (requests.labels(name), errors.labels(name), seconds.labels(name)) for name in OPERATIONS}

        def observe(operation: str, elapsed: float, failed: bool) -> None:
            made, failures, latency = series[operation]
            made.inc()
            latency.observe(elapsed)
            if failed:
                failures.inc()

        store.subscribe(observe)

    def render(self, fleet: Status | None = None) -> bytes:
        self._fleet = fleet
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        if self._relay:
            yield from _totals(self._relay)
            yield from _state(self._relay)
            yield from _requests(self._relay)
            yield from _unattended(self._relay)
            yield from reload_metrics(self._relay.reloads)
        else:
            yield _gauge("fleet_up", "Whether the scanner could read the store.", (), {(): self._fleet is not None})
            yield from _fleet(self._fleet) if self._fleet else ()


Samples = Mapping[tuple[str, ...], float]


def _gauge(name: str, text: str, labels: Iterable[str], samples: Samples) -> Metric:
    family = GaugeMetricFamily(f"sharedpq_{name}", text, labels=list(labels))
    for values, value in samples.items():
        family.add_metric(values, value)
    return family


def _counter(name: str, text: str, labels: Iterable[str], samples: Samples) -> Metric:
    family = CounterMetricFamily(f"sharedpq_{name}", text, labels=list(labels))
    for values, value in samples.items():
        family.add_metric(values, value)
    return family


def _counts(name: str, text: str, labels: list[str], counts: Mapping[tuple[str, ...], Count]) -> Iterator[Metric]:
    yield _counter(f"{name}_events", f"Events {text}.", labels, {key: x.events for key, x in counts.items()})
    yield _counter(f"{name}_bytes", f"Bytes of events {text}.", labels, {key: x.bytes for key, x in counts.items()})


def _totals(relay: Relay) -> Iterator[Metric]:
    queues = relay.node.queues
    for fate, text in FATES.items():
        yield from _counts(fate, text, ["queue"], {(name,): getattr(x.totals, fate) for name, x in queues.items()})
    drops: dict[tuple[str, ...], Count] = {(name, reason): Count() for name in queues for reason in DROP_REASONS}
    drops |= {(name, reason): count for name, x in queues.items() for reason, count in x.totals.dropped.items()}
    yield from _counts("dropped", "that a configured policy discarded", ["queue", "reason"], drops)
    yield _counter("adoptions", "Lanes that this node has adopted.", (), {(): relay.node.recovery.adopted_total})
    taken = relay.node.recovery.sharing.borrowing.total
    yield _counter("loans_taken", "Loans that this node has begun to drain.", (), {(): taken})


def reload_metrics(reloads: Reloads) -> Iterator[Metric]:
    counts: Samples = {("succeeded",): reloads.succeeded, ("failed",): reloads.failed}
    yield _counter("reloads", "Reloads of the configuration.", ["result"], counts)
    yield _gauge("last_reload_failed", "Whether the last reload failed.", (), {(): reloads.last_failed})


def _sending(relay: Relay) -> list[Destination]:
    """A destination that only stores has no receiver to report on."""
    return [x for x in relay.destinations.values() if not x.settings.only_stores]


def _requests(relay: Relay) -> Iterator[Metric]:
    counts = {x.queue.name: relay.node.requests[x.queue.name] for x in _sending(relay)}
    replies: Samples = {(name, kind): count for name, x in counts.items() for kind, count in x.replies.items()}
    text = "Requests to the destination, by what came of them."
    yield _counter("destination_replies", text, ["queue", "class"], replies)
    text = "Time per request to the destination."
    durations = HistogramMetricFamily("sharedpq_destination_request_duration_seconds", text, labels=["queue"])
    bounds = [*map(floatToGoString, BOUNDS), "+Inf"]
    for name, x in counts.items():
        durations.add_metric([name], list(zip(bounds, itertools.accumulate(x.durations), strict=True)), x.seconds)
    yield durations


def _unattended(relay: Relay) -> Iterator[Metric]:
    """A node that is cut off from the store reports none, or what it last heard would outlast the truth."""
    node, now = relay.node, relay.node.context.now()
    found = dict.fromkeys(node.queues, Backlog()) | (node.recovery.scheduler.last.unattended or {})
    found = {} if node.context.write_gate.is_down else found
    where = "in lanes that no running node drains."
    yield _gauge("fleet_unattended_events", f"Events {where}", ["queue"], {(k,): x.events for k, x in found.items()})
    yield _gauge("fleet_unattended_bytes", f"Bytes {where}", ["queue"], {(k,): x.bytes for k, x in found.items()})
    ages: Samples = {(name,): max(0, now - (x.oldest or now)) for name, x in found.items()}
    yield _gauge("fleet_unattended_oldest_age_seconds", f"Age of the oldest event {where}", ["queue"], ages)


def _backlog(queue: Queue) -> Backlog:
    return Backlog.total(queue.owned_backlogs().values())


def _state(relay: Relay) -> Iterator[Metric]:
    node, now = relay.node, relay.node.context.now()
    for name, text, read in QUEUE_GAUGES:
        yield _gauge(name, text, ["queue"], {(queue.name,): read(queue) for queue in node.queues.values()})
    ages: Samples = {(name,): max(0, now - (_backlog(queue).oldest or now)) for name, queue in node.queues.items()}
    yield _gauge("backlog_oldest_age_seconds", "Age of the oldest event in this node's lanes.", ["queue"], ages)
    destinations = _sending(relay)
    text = "Whether some receiver of the destination takes events."
    yield _gauge("destination_up", text, ["queue"], {(x.queue.name,): not x.health.is_down for x in destinations})
    text = "Whether new events go to the queue and not straight to the destination."
    yield _gauge("queue_engaged", text, ["queue"], {(x.queue.name,): x.is_engaged for x in relay.destinations.values()})
    text = "Requests that this node may now have in flight to the destination."
    ceilings: Samples = {(x.queue.name,): x.health.slots for x in destinations}
    yield _gauge("destination_concurrency_ceiling", text, ["queue"], ceilings)
    passing: Samples = {(name,): new_events(relay, x) is NewEvents.PASS_THROUGH for name, x in node.queues.items()}
    text = "Whether the store is down, and new events go straight to the destination."
    yield _gauge("queue_passing_through", text, ["queue"], passing)
    yield _gauge("store_up", "Whether the last heartbeat and write succeeded.", (), {(): not node.store_error})
    if space := node.capacity.space:
        yield _gauge("fleet_store_free_bytes", "Free space in the store's filesystem.", (), {(): space.free})
    report = node.importer.report if node.importer else None
    yield _gauge("migration_remaining_events", "Events in migrate_from.", (), {(): report.events if report else 0})
    yield _gauge("migration_remaining_bytes", "Bytes in migrate_from.", (), {(): report.bytes if report else 0})
    yield _gauge(
        "fleet_orphaned_lanes",
        ORPHANS,
        (),
        {(): node.recovery.scheduler.last.orphans - node.recovery.scheduler.last.assigned},
    )


QUEUE_GAUGES: list[tuple[str, str, Callable[[Queue], float]]] = [
    ("backlog_events", "Events in this node's lanes, adopted and lent ones included.", lambda x: _backlog(x).events),
    ("backlog_bytes", "Bytes in this node's lanes, adopted and lent ones included.", lambda x: _backlog(x).bytes),
    ("queue_saturation_ratio", "This node's own backlog as a share of max_size.", lambda x: x.saturation),
    ("queue_full", "Whether the queue blocks or drops for lack of room.", lambda x: x.admission.is_full),
    ("queue_paused", "Whether an operator has paused delivery.", lambda x: x.is_paused),
    (
        "adopted_lanes",
        "Other nodes' lanes that this node drains.",
        lambda x: sum(not y.scope.borrowed for y in x.lanes.values()) - 1,
    ),
    (
        "loans_lent",
        "Loans that others have of this node's lanes.",
        lambda x: sum(len(y.scope.lent) for y in x.lanes.values()),
    ),
    ("loans_borrowed", "Loans that this node drains.", lambda x: sum(bool(y.scope.borrowed) for y in x.lanes.values())),
]
FLEET_GAUGES: list[tuple[str, str, Callable[[QueueStatus], float]]] = [
    ("backlog_events", "Events in all lanes, orphans included.", lambda x: x.events),
    ("backlog_bytes", "Bytes in all lanes, orphans included.", lambda x: x.bytes),
    ("backlog_oldest_age_seconds", "Age of the oldest event in any lane.", lambda x: x.oldest_seconds or 0),
    ("lent_events", "Events of the backlog that are lent.", lambda x: sum(z.events for y in x.lanes for z in y.loans)),
    ("dead_letters", "Dead letters in the store.", lambda x: x.dead_letters),
    ("damaged_segments", "Quarantined segments in the store.", lambda x: x.damaged_segments),
    ("queue_paused", "Whether an operator has paused delivery.", lambda x: x.pause is not None),
]


def _fleet(status: Status) -> Iterator[Metric]:
    for name, text, read in FLEET_GAUGES:
        yield _gauge(f"fleet_{name}", text, ["queue"], {(queue.name,): read(queue) for queue in status.queues})
    nodes: Samples = {(state,): sum(node.state == state for node in status.nodes) for state in NodeState}
    yield _gauge("fleet_nodes", "Nodes that have a lease.", ["state"], nodes)
    workers: Samples = {(x,): sum(y.state == x and bool(y.worker_of) for y in status.nodes) for x in NodeState}
    yield _gauge("fleet_workers", "Those of the nodes that are one of several workers.", ["state"], workers)
    lanes: Samples = {
        (x.name, state): sum(y.state == state for y in x.lanes) for x in status.queues for state in LaneState
    }
    yield _gauge("fleet_lanes", "Lanes that hold events.", ["queue", "state"], lanes)
    orphans = sum(count for key, count in lanes.items() if key[1] in (LaneState.ORPHANED, LaneState.NO_CONSUMER))
    yield _gauge("fleet_orphaned_lanes", ORPHANS, (), {(): orphans})
    yield _gauge("fleet_maintenance_active", "Whether reassignment is paused.", (), {(): status.maintenance.active})
    if status.store.free_bytes is not None:
        yield _gauge(
            "fleet_store_free_bytes", "Free space in the store's filesystem.", (), {(): status.store.free_bytes}
        )
