"""A receiver that takes the events of some indices and not those of others, on virtual time."""

import asyncio
from collections import Counter

import pytest

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.tasks import monotonic
from sharedpq.contracts.destination import Cause
from sharedpq.operations.accounting import read_accounts
from tests.support.world import THRESHOLD, simulated

UNORDERED = {"ordering": "oldest_first"}


def interleaved(count, start=0, size=0):
    """Each event starts with the name of its index."""
    return [(b"%c-%07d" % (b"abc"[n % 3], n)).ljust(size, b".") for n in range(start, start + count)]


def block(receiver, indices, **failure):
    receiver.blocks_target = lambda event: event[:1] in indices
    receiver.target_failure = failure


def arrived(world, indices):
    return [event for event in world.receiver.events if event[:1] in indices]


def assert_each_arrived_once(world):
    assert Counter(world.receiver.events) == Counter(world.acknowledged)
    assert len({arrival.id for arrival in world.receiver.arrivals}) == len(world.acknowledged)


@pytest.mark.parametrize(
    ("queue", "failure"),
    [
        (UNORDERED, {"spares_attempt": True}),
        ({"ordering": "newest_first"}, {"cause": Cause.BUSY}),
        (UNORDERED | {"mode": "error"}, {}),
    ],
)
@simulated
async def test_a_blocked_index_holds_up_no_other_and_catches_up(world, queue, failure):
    block(world.receiver, b"a", **failure)
    a = await world.start("a", queue=queue)
    total = 36_000 if queue is UNORDERED else 6000  # A third of the larger is more than a queue may have as suspects.
    for start in range(0, total, 3000):
        assert await a.send(interleaved(3000, start))
        await world.until(lambda start=start: len(world.receiver.events) == (start + 3000) * 2 // 3, 1)
    await asyncio.sleep(5)
    [status] = (await world.status()).queues
    assert "set aside and retried" in status.problem and not a.relay.destinations["out"].health.is_down
    assert sorted(world.queued("out")) == interleaved(total)[::3]
    block(world.receiver, b"")
    await world.deliver_all(15)
    assert_each_arrived_once(world)
    await asyncio.sleep(5)
    assert a.relay.destinations["out"].health.last_error is None
    await a.stop()
    [account] = (await read_accounts(world.store(), await world.status(), THRESHOLD, None)).queues
    assert (account.accepted, account.delivered, account.exact) == (total, total, True)


@simulated
async def test_a_long_trickle_leaves_few_objects_and_retries_little(world):
    block(world.receiver, b"a")
    a = await world.start("a", queue=UNORDERED, out={"retry": {"max_interval": 30}})
    most = 0
    for start in range(0, 4500, 3):
        assert await a.send(interleaved(3, start, size=1000))
        await asyncio.sleep(0.1)
        most = max(most, len(world.keys("lanes/")))
    assert len(world.receiver.events) == 3000 and most < 200
    assert len(world.receiver.requests) < 1700


@simulated
async def test_a_survivor_gets_past_a_blocked_backlog_and_keeps_its_ids(world):
    world.receiver.mode = "down"
    a, b = await world.start("a", queue=UNORDERED), await world.start("b", queue=UNORDERED)
    assert await a.send(interleaved(60_000, size=100)[::3]) and await a.send(interleaved(9000, 60_000))
    a.kill()
    block(world.receiver, b"a")
    world.receiver.mode = "up"
    await world.until(lambda: len(arrived(world, b"bc")) == 6000)
    assert len(world.receiver.requests) < 100
    await asyncio.sleep(2)
    b.kill()
    await world.start("c", queue=UNORDERED)
    block(world.receiver, b"")
    await world.deliver_all()
    assert_each_arrived_once(world)
    assert all(a.node.context.run in arrival.id for arrival in world.receiver.arrivals)


@simulated
async def test_a_full_queue_still_gets_past_a_blocked_index(world):
    world.receiver.mode = "down"
    a = await world.start("a", queue=UNORDERED | {"max_size": "300KB"})
    start = 0
    while await a.send(interleaved(300, start, size=100), timeout=1):
        start += 300
    block(world.receiver, b"a")
    world.receiver.mode = "up"
    await world.until(lambda: len(world.receiver.events) == start * 2 // 3, 5)
    assert await a.send(interleaved(300, start, size=100))


@simulated
async def test_nothing_is_finished_while_its_copy_cannot_be_stored(world):
    world.receiver.mode = "down"
    a = await world.start("a", queue=UNORDERED | {"when_store_fails": "block"})
    assert await a.send(interleaved(3000))

    async def refuse_segments(call):
        if call.operation == "put" and call.key.endswith(".seg"):
            raise StoreUnavailable("no")
        return call.perform()

    world.intercept, world.receiver.mode = refuse_segments, "up"
    block(world.receiver, b"a")
    await asyncio.sleep(60)
    assert len(world.receiver.requests) < 300 and set(interleaved(3000)[::3]) <= set(world.queued("out"))
    a.kill()
    world.intercept = None
    block(world.receiver, b"")
    await world.start("b", queue=UNORDERED)
    await world.deliver_all()


@simulated
async def test_one_of_two_blocked_indices_catches_up_alone(world):
    block(world.receiver, b"ab")
    a = await world.start("a", queue=UNORDERED)
    for start in range(0, 6000, 600):
        assert await a.send(interleaved(600, start, size=2000))
    await asyncio.sleep(1)
    block(world.receiver, b"a")
    await world.until(lambda: len(arrived(world, b"b")) == 2000, 20)
    await asyncio.sleep(10)
    since = monotonic()
    await asyncio.sleep(6)
    assert sum(at > since for at, _ in world.receiver.requests) < 12


@pytest.mark.parametrize("keys", [{"retry": {"max_attempts": 3}}, {"queue": {"max_age": 60}}])
@simulated
async def test_limits_end_events_that_are_set_aside(world, keys):
    block(world.receiver, b"a")
    a = await world.start("a", queue=UNORDERED, out=keys)
    assert await a.send(events := interleaved(3000))
    await world.until(lambda: not world.keys("lanes/"), 90)
    if "retry" in keys:
        assert sorted(event for _, event in world.dead_letters()) == events[::3]
        assert [count for _, count in world.receiver.requests] == [3000, 1000, 1000]
    else:
        assert a.queue().totals.dropped["max_age"].events == 1000


@simulated
async def test_credentials_that_no_index_takes_make_no_dead_letter(world):
    block(world.receiver, b"abc", spares_attempt=True)
    a = await world.start("a", queue=UNORDERED, out={"retry": {"max_attempts": 2}})
    assert await a.send(interleaved(300))
    await asyncio.sleep(60)
    assert not world.dead_letters()


@simulated
async def test_what_an_earlier_receiver_took_does_not_count_against_events_after_a_reload(world):
    block(world.receiver_at("wrong"), b"abc", spares_attempt=True)
    a = await world.start("a", queue=UNORDERED, out={"retry": {"max_attempts": 2}})
    assert await a.send(interleaved(3))
    await world.deliver_all()
    await a.reload(queue=UNORDERED, out={"retry": {"max_attempts": 2}, "receivers": ["wrong"]})
    assert await a.send(interleaved(300, 3))
    await asyncio.sleep(60)
    assert world.receiver_at("wrong").requests and not world.dead_letters()


@simulated
async def test_under_strict_ordering_the_lane_waits(world):
    block(world.receiver, b"a")
    a = await world.start("a")
    assert await a.send(interleaved(3))
    await asyncio.sleep(1)
    assert await a.send(later := interleaved(2, 4))
    await asyncio.sleep(60)
    assert a.queue().totals.queued.events == 5 and not a.queue().own.index.postponed
    block(world.receiver, b"")
    await world.deliver_all()
    assert set(later) <= set(world.receiver.events)
