"""Delivering orphans and then stopping, for `sharedpq drain`."""

import asyncio
from dataclasses import dataclass, field

from sharedpq.fleet.scan import Scan, ScanResult
from sharedpq.fleet.survey import list_items
from sharedpq.format.names import lane_folder
from sharedpq.relay.relay import Relay
from sharedpq_scanner.ownership import LaneId, LaneState

CHECK_INTERVAL = 0.1


@dataclass
class Leftovers:
    """The lanes of the drained queues that were not taken."""

    in_maintenance: list[LaneId] = field(default_factory=list)
    waiting: list[LaneId] = field(default_factory=list)  # For a node that is not absent yet.
    live: list[LaneId] = field(default_factory=list)
    unfinished: int = 0  # Events that could be neither delivered nor made dead letters.


async def drain(relay: Relay, threshold: float, *, force: bool) -> Leftovers:
    """Take every orphan of the relay's queues, and return once none has an event left."""
    node = relay.node
    drained = relay.drained_queues()
    scan = Scan(node.store, node.id, threshold, force=force, only=node.id, wanted=lambda _, lane: lane.queue in drained)
    while True:
        found = await scan.recover()
        node.recovery.act_on(found)
        node.recovery.reconcile_now()
        await asyncio.sleep(CHECK_INTERVAL)
        worked = False
        while node.recovery.is_reconciling or _has_work(relay):
            worked |= _has_work(relay)
            await asyncio.sleep(CHECK_INTERVAL)
        if found.in_maintenance or not (worked or found.orphans.keys() - node.recovery.ownership.adoptions.keys()):
            return await _leftovers(relay, found)
        if not worked:
            await asyncio.sleep(node.context.heartbeat)


async def _leftovers(relay: Relay, found: ScanResult) -> Leftovers:
    node, snapshot = relay.node, found.survey.snapshot
    drained = relay.drained_queues()
    left = Leftovers(found.in_maintenance, unfinished=sum(queue.backlog().events for queue in node.queues.values()))
    for lane in snapshot.lanes:
        theirs = lane.queue in drained and snapshot.owner(lane) != node.id and lane not in found.orphans
        if theirs and await list_items(node.store, lane_folder(lane), 1):
            (left.waiting if snapshot.state(lane) is LaneState.WAITING else left.live).append(lane)
    return left


def _has_work(relay: Relay) -> bool:
    return any(
        queue.writer.unsettled
        or any(
            not lane.listing.is_complete
            or lane.scope.has_loans
            or lane.index.events > sum(span.events for span in lane.reader.aside)
            for lane in queue.lanes.values()
            if queue.consuming
        )
        for queue in relay.node.queues.values()
    )
