"""A sender is not told why its events were not stored, so the log must say it, however brief the failure was."""

import asyncio

import pytest

from sharedpq.base.errors import QueueFull, StoreUnavailable
from sharedpq.format.block import Block
from tests.support.world import numbered, simulated

BLOCK = {"when_store_fails": "block"}


def spoil_puts(world, prefix, *, delay=0, error=None):
    async def intercept(call):
        if call.operation == "put" and call.key.startswith(prefix):
            await asyncio.sleep(delay)
            if error:
                raise StoreUnavailable(error)
        return call.perform()

    world.intercept = intercept


def causes(caplog):
    return [cause for line in caplog.messages if (cause := line.partition("a write to the store failed: ")[2])]


@pytest.mark.parametrize(("when_store_fails", "is_acknowledged"), [("block", False), ("send", True)])
@simulated
async def test_a_failed_write_is_logged_before_its_sender_is_answered(world, caplog, when_store_fails, is_acknowledged):
    a = await world.start("a", queue={"when_store_fails": when_store_fails})
    spoil_puts(world, "lanes/", error="the disk is busy")
    assert await a.send([b"one"]) == is_acknowledged
    assert causes(caplog) == ["the disk is busy"]


@simulated
async def test_a_store_that_is_only_slow_is_logged_once_a_sender_is_turned_away(world, caplog):
    a = await world.start("a", queue=BLOCK)
    spoil_puts(world, "lanes/", delay=20)
    assert not await a.send([b"one"], timeout=1)
    assert causes(caplog) == ["memory://shared did not confirm the write in time"]


@simulated
async def test_invalid_input_that_cannot_be_kept_is_logged(world, caplog):
    a = await world.start("a")
    spoil_puts(world, "dead/", error="access is denied")
    with pytest.raises(StoreUnavailable):
        await a.run(a.relay.intakes["web"].dead_letter([Block.of([b"invalid"])], b""))
    assert causes(caplog) == ["access is denied"]


@simulated
async def test_lasting_failures_are_logged_once_a_minute_with_the_latest_cause(world, caplog):
    a = await world.start("a", queue=BLOCK)
    for cause in ("first", "second"):
        spoil_puts(world, "lanes/", error=cause)
        for _ in range(25):
            assert not await a.send([b"one"])
            await asyncio.sleep(1.5)
    assert causes(caplog) == ["first", "second"]


@simulated
async def test_an_outage_is_left_to_the_heartbeat_and_does_not_hide_a_failure_after_it(world, caplog):
    a = await world.start("a", queue=BLOCK)
    world.store_is_down = True
    await world.until(lambda: a.node.heartbeat.error)
    assert not await a.send([b"one"])
    world.store_is_down = False
    spoil_puts(world, "lanes/", error="access is denied")
    await world.until(lambda: not a.node.heartbeat.error)
    assert not await a.send([b"two"])
    assert causes(caplog) == ["access is denied"]


@simulated
async def test_the_store_is_not_blamed_for_a_wait_behind_a_request_that_does_not_fit(world, caplog):
    world.receiver.mode = "down"
    a = await world.start("a", queue={"max_size": "10KB"})
    assert await a.send(numbered("stored", 8, size=1000))
    large = asyncio.create_task(a.send(numbered("large", 5, size=1000), timeout=10))
    await asyncio.sleep(1)
    with pytest.raises(QueueFull, match="queue out is full"):
        await a.accept([b"small"], timeout=2)
    assert not await large
    assert causes(caplog) == []
