"""Adoption, giving back, hand-off and maintenance, on virtual time."""

import asyncio
import logging

import pytest

from sharedpq.base.tasks import monotonic
from sharedpq.fleet.claims import Note, write_claim
from sharedpq.fleet.maintenance import write_window
from sharedpq_scanner.ownership import Claim, LaneId
from sharedpq_scanner.windows import Window
from tests.support.world import HEARTBEAT, RECOVERY, SCAN_INTERVAL, THRESHOLD, numbered, simulated


async def fleet_with_backlogs(world, names="abc", **options):
    world.receiver.mode = "down"
    nodes = [await world.start(name, **options) for name in names]
    for node in nodes:
        for start in range(0, 50, 10):
            assert await node.send(numbered(node.name, 10, start))
    return nodes


@simulated
async def test_a_dead_nodes_lane_moves_after_the_threshold_and_not_before(world):
    a, b, c = await fleet_with_backlogs(world)
    await asyncio.sleep(HEARTBEAT)
    b.kill()
    await asyncio.sleep(THRESHOLD - HEARTBEAT)
    assert not world.keys("claims/")
    await world.until(lambda: a.drains("b") or c.drains("b"), RECOVERY - THRESHOLD + HEARTBEAT)
    await world.deliver_all()
    assert [event for event in world.receiver.events if event.startswith(b"b")] == numbered("b", 50)
    await world.until(lambda: not world.keys("nodes/b~"))
    assert any("-run-" in key for key in world.keys("history/"))


@simulated
async def test_stranded_by_scale_in(world):
    a, b, c = await fleet_with_backlogs(world, out={"batch": {"max_events": 5}})
    await a.stop()
    b.kill()
    await world.until(lambda: c.drains("a") and c.drains("b"), 2 * RECOVERY)
    world.receiver.mode, world.receiver.latency = "up", 0.4
    await world.until(lambda: len(world.receiver.events) >= 40)
    c.kill()
    await world.start("d")
    await world.deliver_all()
    assert all(world.receiver.firsts(name) == numbered(name, 50) for name in "abc")


@simulated
async def test_a_node_that_wakes_after_its_lane_is_gone_writes_into_it_again(world):
    a, _ = await fleet_with_backlogs(world, "ab")
    a.pause()
    await world.deliver_all()
    await world.until(lambda: not world.keys("nodes/a~"))
    world.receiver.mode = "down"
    a.resume()
    assert await a.send([b"late"])
    a.kill()
    await world.deliver_all()
    assert world.receiver.events.count(b"late") == 1


@simulated
async def test_a_node_that_wakes_does_not_repeat_what_its_adopter_delivered(world):
    a, _ = await fleet_with_backlogs(world, "ab")
    a.pause()
    await world.deliver_all()

    async def slow_to_list(call):
        await asyncio.sleep(call.operation == "page" and call.key == "lanes/out~a")
        return call.perform()

    a.intercept = slow_to_list
    a.resume()
    assert await a.send([b"late"])
    await world.deliver_all()
    assert sorted(world.receiver.events) == sorted(world.acknowledged)


@simulated
async def test_a_restart_under_the_same_id_resumes_at_once(world):
    [a] = await fleet_with_backlogs(world, "a")
    a.kill()
    world.receiver.mode = "up"
    again = await world.start("a")
    assert await again.send(numbered("a", 10, 50))
    await world.deliver_all(within=2)
    assert world.receiver.events == numbered("a", 60)


@simulated
async def test_a_later_run_sorts_later_though_the_stores_clock_went_back(world):
    [a] = await fleet_with_backlogs(world, "a")
    await a.stop()
    world.clock_offset = -3600
    assert await (await world.start("a")).send(numbered("a", 10, 50))
    await world.deliver_all()
    assert world.receiver.events == numbered("a", 60)


@simulated
async def test_a_returning_node_gets_its_lane_back_in_order_and_without_repeats(world):
    a, b = await fleet_with_backlogs(world, "ab", out={"batch": {"max_events": 3}})
    a.kill()
    await world.until(lambda: b.drains("a"))
    world.receiver.mode, world.receiver.latency = "up", 1
    await world.until(lambda: world.receiver.firsts("a"))
    again = await world.start("a")
    assert await again.send(numbered("a", 10, 50))
    await world.until(lambda: again.drains("a") and not b.drains("a"), 3 * HEARTBEAT)
    await world.deliver_all()
    assert [event for event in world.receiver.events if event.startswith(b"a")] == numbered("a", 60)


@simulated
async def test_a_returning_node_takes_its_lane_from_a_late_adopter(world):
    a, b = await fleet_with_backlogs(world, "ab")
    a.kill()
    await world.until(lambda: b.drains("a"))
    b.kill()
    again = await world.start("a")
    await world.until(lambda: again.drains("a"), 5 * HEARTBEAT)


@pytest.mark.parametrize("mode", ["down", "hanging"])
@simulated
async def test_a_stopping_node_hands_off_whatever_the_threshold(world, mode):
    a, b = await fleet_with_backlogs(world, "ab", orphans={"threshold": "1h"})
    world.receiver.mode = mode
    await asyncio.sleep(3)
    started = monotonic()
    await a.stop()
    assert monotonic() - started < 10
    assert not world.keys("nodes/a~")
    await world.until(lambda: b.drains("a"), 2 * HEARTBEAT + 2)
    await world.deliver_all()
    assert sorted(world.receiver.events) == sorted(world.acknowledged)


@simulated
async def test_with_no_survivor_the_first_node_to_come_takes_the_lane_at_once(world):
    [a] = await fleet_with_backlogs(world, "a", orphans={"threshold": "1h"})
    a.kill()
    await (await world.start("a", orphans={"threshold": "1h"})).stop()
    await world.start("b")
    await world.deliver_all(within=4)


@simulated
async def test_on_shutdown_keep_makes_the_lane_wait_for_the_threshold(world):
    a, b = await fleet_with_backlogs(world, "ab", node={"on_shutdown": "keep"})
    await a.stop()
    assert await world.until(lambda: b.drains("a")) > THRESHOLD


@simulated
async def test_a_stop_ends_on_time_though_the_store_hangs(world):
    [a] = await fleet_with_backlogs(world, "a")
    a.intercept = lambda call: asyncio.sleep(3600)
    started = monotonic()
    await a.stop()
    assert monotonic() - started < 10


@pytest.mark.parametrize("ending", ["switched off", "expires"])
@simulated
async def test_maintenance_holds_reassignment_until_it_ends(world, ending):
    a, b, c = await fleet_with_backlogs(world)
    store = world.store()
    await write_window(store, Window(until=await store.now() + 3 * RECOVERY if ending == "expires" else None))
    a.kill()
    await b.stop()
    world.receiver.mode = "up"
    await asyncio.sleep(2 * RECOVERY)
    assert not world.keys("claims/")
    assert world.receiver.events == numbered("c", 50)
    if ending == "switched off":
        await write_window(store, None)
    await world.until(lambda: c.drains("a"), RECOVERY + SCAN_INTERVAL + 2 * HEARTBEAT)
    await world.deliver_all()


@simulated
async def test_maintenance_may_allow_hand_offs(world):
    a, b = await fleet_with_backlogs(world, "ab")
    await write_window(world.store(), Window(allow_handoff=True))
    await a.stop()
    await world.until(lambda: b.drains("a"), 2 * HEARTBEAT + 2)


@simulated
async def test_the_end_of_a_store_outage_starts_no_stampede(world):
    nodes = await fleet_with_backlogs(world, "abcde")
    for node in nodes:
        node.is_cut_off = True
    await asyncio.sleep(3 * THRESHOLD)
    for node in nodes:
        node.is_cut_off = False
        await asyncio.sleep(HEARTBEAT / 2)
    await asyncio.sleep(RECOVERY)
    assert world.count_calls("put", "claims/") == 0


@simulated
async def test_an_orphan_of_a_removed_destination_is_kept_and_shown(world):
    world.receiver_at("old").mode = "down"
    a = await world.start("a", destinations={"old": {}, "out": {}})
    world.receiver.mode = "down"
    assert await a.send(numbered("a", 10))
    a.kill()
    await world.start("b")
    world.receiver.mode = "up"
    await asyncio.sleep(5 * RECOVERY)
    assert world.receiver.events == numbered("a", 10)
    old = next(queue for queue in (await world.status()).queues if queue.name == "old")
    assert (old.events, [lane.state for lane in old.lanes]) == (10, ["no_consumer"])


@simulated
async def test_a_node_with_orphans_disabled_neither_reassigns_nor_adopts(world):
    a, _ = await fleet_with_backlogs(world, "ab", orphans={"enabled": False})
    a.kill()
    await asyncio.sleep(2 * RECOVERY)
    assert not world.keys("claims/")
    await write_claim(world.store(), Claim(LaneId("out", "a"), 1, "b"), Note("a mistake", "test"))
    c = await world.start("c")
    await world.until(lambda: c.drains("a"))


@simulated
async def test_of_two_racing_claims_only_the_higher_one_sends(world):
    [a] = await fleet_with_backlogs(world, "a")
    a.kill()
    await world.start("b"), await world.start("c")
    world.receiver.mode = "up"
    await asyncio.sleep(4 * HEARTBEAT)
    for owner in "bc":
        await write_claim(world.store(), Claim(LaneId("out", "a"), 1, owner), Note("a race", "test"))
        world.calls.clear()
        await world.until(lambda: ("b", "page", "claims") in [call[1:] for call in world.calls])
        await asyncio.sleep(0.5)
    await world.deliver_all()
    assert {arrival.sender.name for arrival in world.receiver.arrivals} == {"c"}


@simulated
async def test_two_writers_with_one_id_lose_nothing_and_both_say_so(world, caplog):
    caplog.set_level(logging.ERROR)
    first, second = await world.start("a"), await world.start("a")
    for start in range(0, 200, 10):
        assert await first.send(numbered("first", 10, start))
        assert await second.send(numbered("second", 10, start))
        await asyncio.sleep(0.7)
    await world.deliver_all()
    assert caplog.text.count("another running process has the node id a") == 2
    assert world.receiver.firsts("first") == numbered("first", 200)


@pytest.mark.parametrize("owner", ["dead", "dead after adopting"])
@simulated
async def test_freeing_space_needs_no_space(world, owner):
    nodes = await fleet_with_backlogs(world, "a" if owner == "dead" else "ab")
    nodes[0].kill()
    if owner != "dead":
        await world.until(lambda: nodes[1].drains("a"))
        nodes[1].kill()
    world.backend.capacity = 1
    c = await world.start("c")
    assert not await c.send([b"refused"], timeout=1)
    await world.deliver_all()
    world.backend.capacity = None
    await asyncio.sleep(HEARTBEAT)
    assert await c.send([b"taken"])


@simulated
async def test_a_mount_that_goes_away_stops_intake_until_it_is_back(world):
    [a] = await fleet_with_backlogs(world, "a")
    await asyncio.sleep(2 * HEARTBEAT)
    mounted, world.backend.__dict__ = vars(world.backend), vars(world.new_backend(world.backend.url))
    await asyncio.sleep(HEARTBEAT + 0.1)
    assert not await a.send([b"nowhere"])
    assert not world.keys("lanes/", "nodes/")
    world.backend.__dict__ = mounted
    await asyncio.sleep(HEARTBEAT)
    assert await a.send([b"back"])
    await world.deliver_all()


@simulated
async def test_nodes_that_create_a_store_together_agree_on_it(world):
    nodes = await asyncio.gather(*(world.start(name) for name in "abcdefgh"))
    await asyncio.sleep(3 * HEARTBEAT)
    assert len({node.node.heartbeat.store_id for node in nodes}) == 1
    assert all([await node.send([node.name.encode()]) for node in nodes])


@pytest.mark.parametrize("body", [b"", b"\0" * 99, b'{"interval": "x"', b"[]", b'{"interval":0,"threshold":-1}'])
@simulated
async def test_garbled_records_never_crash_a_node(world, body):
    a, b = await fleet_with_backlogs(world, "ab")
    a.kill()
    for key in [*world.keys("nodes/a~"), "scan.json", "maintenance.json", "lanes/out~a/x.done", "claims/junk"]:
        world.backend.put(key, [body])
    await asyncio.sleep(2 * RECOVERY)
    assert not b.drains("a"), "a window that cannot be understood counts as on"
    world.backend.delete(["maintenance.json", "lanes/out~a/x.done", "claims/junk"])
    await world.deliver_all()


@simulated
async def test_a_fleet_scans_about_once_an_interval(world):
    for number in range(20):
        await world.start(f"n{number}")
    since = monotonic()
    await asyncio.sleep(20 * SCAN_INTERVAL)
    assert 15 <= world.count_calls("put", "scan.json", since) / 2 <= 30


@simulated
@pytest.mark.slow
async def test_a_large_fleet_scans_about_once_an_interval(world):
    world.latency = lambda: world.rng.uniform(0.01, 0.02)
    await asyncio.gather(*(world.start(f"n{number}") for number in range(80)))
    await asyncio.sleep(SCAN_INTERVAL)
    since, intervals = monotonic(), 10
    await asyncio.sleep(intervals * SCAN_INTERVAL)
    scans = world.count_calls("put", "scan.json", since) / 2
    assert 0.5 <= scans / intervals <= 1.5
