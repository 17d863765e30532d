"""Stuck events that no destination's queue holds, and those whose reply looks like a fault of the settings."""

import asyncio

import pytest

from sharedpq.contracts.destination import Cause, SendFailed
from sharedpq.operations.clearing import clear_backlog, count_backlog
from tests.relay.test_odd_receivers import CAUSES, failing, good, has_poison, poisoned
from tests.support.world import THRESHOLD, numbered, simulated


def behind_a_source_queue(retry=None, **queue):
    out = {"on_backpressure": "block", "retry": retry or {}}
    return {"out": out, "sources": {"web": {"type": "http", "queue": queue}}}


async def problems(world):
    await asyncio.sleep(3)  # The next heartbeat reports them.
    return " ".join(queue.problem or "" for queue in (await world.status()).queues)


@CAUSES
@pytest.mark.parametrize("mode", ["always_on", "smart"])
@simulated
async def test_an_unordered_source_queue_flows_around_stuck_events(world, cause, mode):
    out = world.receiver
    out.script = failing(has_poison, cause)
    a = await world.start("a", **behind_a_source_queue(mode=mode, strict_ordering=False))
    for number in range(6):
        assert await a.send([b"poison-alone-%d" % number])
    events = poisoned(500, {77, 78, 300})
    assert await a.send(events)
    await world.until(lambda: set(out.events) == set(good(events)), 120)
    # The destination's queue takes them over as one batch, and names an event once it has narrowed that down.
    await world.until(lambda: "fails when sent alone" in (a.relay.destinations["out"].health.last_error or ""), 10)
    for _ in range(10):
        assert "fails when sent alone" in await problems(world)
    out.script = None
    await world.deliver_all()
    assert len(out.events) == 506 and not world.dead_letters()


@simulated
async def test_a_stuck_event_stays_named_until_the_receiver_gives_another_error(world):
    out = world.receiver
    out.script = failing(has_poison, Cause.BUSY)
    a = await world.start("a", queue={"strict_ordering": False})
    health = a.relay.destinations["out"].health
    assert await a.send(poisoned(100, {40}))
    await asyncio.sleep(30)
    assert await a.send([b"taken meanwhile"])
    await world.until(lambda: "is set aside" in (health.last_error or ""), 120)
    await asyncio.sleep(120)  # By now a failed request counts against the receiver again.
    assert await a.send([b"poison-again"] * 50)
    for _ in range(200):
        await asyncio.sleep(0.05)
        assert "fails when sent alone" in health.last_error

    def unreachable(events):
        raise SendFailed("connection refused", Cause.UNREACHED)

    out.script = unreachable
    await world.until(lambda: health.last_error == "connection refused", 60)


@simulated
async def test_a_strict_source_queue_waits_and_names_its_stuck_event(world):
    out = world.receiver
    out.script = failing(has_poison)
    a = await world.start("a", **behind_a_source_queue())
    events = poisoned(100, {40})
    assert await a.send(events)
    await asyncio.sleep(60)
    assert out.events == events[:40]
    assert f"event source.web-{a.node.context.run}-40 fails when sent alone" in await problems(world)
    out.script = None
    await world.deliver_all()
    assert out.events == events


@simulated
async def test_clear_ends_the_batch_that_a_source_queue_is_retrying(world):
    out = world.receiver
    out.script = failing(has_poison)
    a = await world.start("a", **behind_a_source_queue())
    events = poisoned(20, {7})
    assert await a.send(events)
    await world.until(lambda: out.events == events[:7])
    await clear_backlog(world.store(), await count_backlog(world.store(), "source.web"), THRESHOLD)
    await asyncio.sleep(0.1)  # A request may be out.
    out.script = None
    later = numbered("later", 3)
    assert await a.send(later)
    await world.until(lambda: not world.keys("lanes/"))
    assert out.events == events[:7] + later


@pytest.mark.parametrize("is_strict", [True, False])
@pytest.mark.parametrize("places", [{0}, {40}, {40, 41, 42}])
@simulated
async def test_max_attempts_ends_an_event_that_alone_is_forbidden(world, is_strict, places):
    out = world.receiver
    out.script = failing(has_poison, spares_attempt=True)
    a = await world.start("a", out={"retry": {"max_attempts": 3}}, queue={"strict_ordering": is_strict})
    events = poisoned(100, places)
    assert await a.send(events)
    for number in range(40):  # Only an event that is taken shows that the credentials are sound.
        await asyncio.sleep(2)
        events.append(b"later-%d" % number)
        assert await a.send(events[-1:])
    await world.until(lambda: not world.keys("lanes/"))
    assert (out.events if is_strict else sorted(out.events)) == (good(events) if is_strict else sorted(good(events)))
    assert sorted(event for _, event in world.dead_letters()) == [b"poison-%d" % at for at in sorted(places)]


@pytest.mark.parametrize("outage", range(5, 20))
@simulated
async def test_credentials_that_are_mended_at_any_moment_make_no_dead_letter(world, outage):
    out = world.receiver
    out.script = failing(lambda events: len(out.requests) <= outage, spares_attempt=True)
    a = await world.start("a", out={"retry": {"max_attempts": 2}})
    assert await a.send(numbered("a", 100))
    await world.deliver_all()
    assert not world.dead_letters()
