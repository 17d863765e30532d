"""What must be true at the end of every run."""

from bisect import bisect_left
from collections import defaultdict

from tests.simulation.oddities import has_blocked_index

OPEN_BATCH = 5.0  # Seconds for which a batch that was taken before a clear may go on being sent.


def check(scenario):
    nothing_is_lost(scenario)
    nothing_is_invented(scenario)
    if scenario.level != "havoc" and scenario.is_strict:
        senders_keep_their_order(scenario)
    if scenario.level in ("calm", "crashes") and scenario.is_strict:
        lanes_keep_their_order(scenario)
    if scenario.level in ("calm", "crashes"):
        repeats_are_bounded(scenario)
        cleared_events_stay_cleared(scenario)


def nothing_is_lost(scenario):
    world = scenario.world
    finished = {*world.receiver.events, *(event for _, event in world.dead_letters()), *scenario.clearable}
    missing = [event for event in world.acknowledged if event not in finished]
    nodes = [process.node for process in world.processes if process.node]
    queues = [queue for node in nodes for queue in (*node.queues.values(), *node._closed.values())]
    # A sender is told of a drop at intake, unless a source's queue has answered it already.
    drops = [(why, count.events) for queue in queues for why, count in queue.totals.dropped.items()]
    dropped = sum(events for why, events in drops if why in ("drop_oldest", "max_age") or "queue" in scenario.source)
    assert len(missing) <= dropped, f"lost {len(missing)} acknowledged events, such as {missing[:3]}"


def nothing_is_invented(scenario):
    world, meanings = scenario.world, {}
    for data, id, *_ in world.receiver.arrivals:
        assert data in scenario.sent, f"{data} was never sent"
        assert meanings.setdefault(id, data) == data, f"the id {id} means two events"
    # An event that passes a source's queue by, and is then queued after all, must keep its id too.
    assert len(set(meanings.values())) == len(meanings), "an event has two ids"
    assert all(event.endswith(b"!") and event in scenario.sent for _, event in world.dead_letters())
    assert not world.keys("damaged/"), "a sound segment was quarantined"


def lanes_keep_their_order(scenario):
    """A node's acknowledged events first arrive in the order in which it took them, across its restarts too."""
    # A repeated write can bring a cleared segment back, after later ones were delivered.
    acknowledged, seen, last = set(scenario.world.acknowledged) - scenario.clearable, set(), {}
    for data, id, *_ in scenario.world.receiver.arrivals:
        offset = id.rpartition("-")[2]
        if data in acknowledged and data not in seen and offset.isdigit():
            seen.add(data)
            process = scenario.sent[data]
            lane, place = process.name, (scenario.world.processes.index(process), int(offset))
            assert place > last.get(lane, (-1, 0)), f"{id} arrived after {last[lane]}"
            last[lane] = place


def senders_keep_their_order(scenario):
    """A request first arrives in order, and after every one that its node had answered before it was sent.

    This holds for events that pass the queue by too. Requests that wait at the same time have no order. A write that
    was given up may land, and be sent early while its sender still waits, if it comes again in its turn. One that
    lands after the answer may be out of place.
    """
    world, places, last_places = scenario.world, {}, {}
    answered_at = {event: answer.at for answer in world.answered for event in answer.events}
    for place, arrival in enumerate(world.receiver.arrivals):
        if places.setdefault(arrival.data, place) == place or arrival.at <= answered_at.get(arrival.data, 0):
            last_places[arrival.data] = place
    earlier = defaultdict(lambda: [(-1.0, -1)])  # By node: each answer's time, and the latest place up to then.
    for process, events, sent_at, at in world.answered:
        arrived = [event for event in events if event in places and event not in scenario.clearable]
        arrived = [event for event in arrived if world.landed_late.get(event, at) <= at]
        found = [places[event] for event in arrived]
        is_in_order = arrived in (sorted(arrived, key=places.get), sorted(arrived, key=last_places.get))
        assert is_in_order, f"the request that began with {events[0]} arrived out of order"
        # A node that starts without its store cannot wait for the backlog of its earlier runs.
        keys = process, process.name
        answers = earlier[keys[0] if process.began_without_store else keys[1]]
        before = answers[bisect_left(answers, (sent_at,)) - 1][1]
        assert not found or found[0] > before, f"{events[0]} overtook {world.receiver.arrivals[before].data}"
        for key in keys:
            earlier[key].append((at, max([earlier[key][-1][1], *found])))


def repeats_are_bounded(scenario):
    """An event is sent again only if its sender was killed within a commit interval of finishing it."""
    receiver, arrivals = scenario.world.receiver, defaultdict(list)
    for arrival in receiver.arrivals:
        arrivals[arrival.id].append(arrival)
    slack = scenario.queue["commit_interval"] + 2 * scenario.latency + 0.05
    had_crash = any(process.killed for process in scenario.world.processes)
    for id, repeats in arrivals.items():
        if had_crash and _may_have_been_moved(scenario, repeats[0].data):
            continue  # A crash between a move and its commit leaves two copies, which may be sent much later.
        for earlier in repeats[:-1]:
            sender = earlier.sender
            assert sender.killed, f"{id} was repeated, though {sender.name} did not crash"
            assert sender.killed_at - earlier.at <= slack, (
                f"{id} was repeated from {sender.killed_at - earlier.at:.2f}s before a crash"
            )


def cleared_events_stay_cleared(scenario):
    for data, id, at, _ in scenario.world.receiver.arrivals:
        late = at - scenario.cleared_at.get(data, at)
        is_excused = _may_have_been_moved(scenario, data)  # `clear` ends only the offsets that it counted.
        assert late <= OPEN_BATCH or is_excused, f"{id} came back {late:.1f}s after it was cleared"


def _may_have_been_moved(scenario, event):
    return scenario.blocks_an_index and has_blocked_index(event)
