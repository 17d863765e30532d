"""When the relay writes a segment: as soon as its senders all wait, and on an object store seldom for all others."""

import asyncio
import random

import pytest

from sharedpq.base.tasks import monotonic
from sharedpq.base.units import MB
from sharedpq.format.block import Block, size_of
from tests.support.world import simulated

REQUEST = 256_000
PUT_TIME, PUT_RATE = 0.03, 100 * MB


class Load:
    """A node on a store with a distant bucket's delays. Its receiver keeps only the sizes."""

    async def start(self, world, remote=True, put_time=PUT_TIME, **options):
        world.backend.remote, self._put_time = remote, put_time
        if not remote:
            world.latency = lambda: 0
        self.node, self.writes, self.waits = await world.start("a", **options), [], []
        self.node.intercept = self._store
        self.deliveries = []
        for receiver in world.receivers.values():
            receiver.send = self._deliver
        await asyncio.sleep(1)
        return self

    async def _deliver(self, blocks):
        self.deliveries.append(size_of(blocks))

    async def _store(self, call):
        if call.operation == "put" and call.key.endswith(".seg"):
            self.writes.append(size := sum(map(len, call.args[1])))
            await asyncio.sleep(self._put_time + size / PUT_RATE)
        return call.perform()

    async def send(self, size):
        blocks, started = [Block.of([bytes(size)])], monotonic()
        intake = self.node.relay.intakes["web"]
        await self.node.run(intake.accept(blocks, b"", 10))
        self.waits.append(monotonic() - started)

    async def waiting(self, senders, size, seconds, pause=0.005):
        """Return the requests a second of senders that each send again soon after their answer."""

        async def sender(rng):
            while monotonic() < until:
                await asyncio.sleep(rng.uniform(pause / 5, pause))
                await self.send(size)

        until, self.waits, self.writes = monotonic() + seconds, [], []
        await asyncio.gather(*(sender(random.Random(number)) for number in range(senders)))
        return len(self.waits) / seconds

    async def independent(self, rate, size, seconds):
        """Return the writes a second for requests that come at random."""
        rng, until, self.waits, self.writes = random.Random(0), monotonic() + seconds, [], []
        async with asyncio.TaskGroup() as requests:
            while monotonic() < until:
                await asyncio.sleep(rng.expovariate(rate))
                requests.create_task(self.send(size))
        return len(self.writes) / seconds


@pytest.mark.parametrize(
    ("senders", "size"), [(1, 100), (1, REQUEST), (2, REQUEST), (4, REQUEST), (7, 1000), (32, REQUEST)]
)
@simulated
async def test_senders_that_wait_for_their_answers_do_not_wait_for_the_interval(world, senders, size):
    load = await Load().start(world)
    assert await load.waiting(senders, size, seconds=1) > 15 * senders


@pytest.mark.parametrize(("rate", "size"), [(5, 1000), (10, 1000), (30, 1000), (123, 1000)])
@pytest.mark.parametrize("earlier_senders", [0, 1, 32])
@simulated
async def test_independent_senders_cause_about_four_writes_a_second(world, rate, size, earlier_senders):
    load = await Load().start(world)
    await load.waiting(earlier_senders, 1000, seconds=0.5)
    assert await load.independent(rate, size, seconds=10) < 5.5
    assert max(load.waits) < 0.6


@pytest.mark.parametrize("rate", [500, 2000])
@pytest.mark.parametrize("earlier_senders", [0, 1, 32])
@simulated
async def test_a_dense_stream_of_independent_requests_does_not_get_a_write_for_each(world, rate, earlier_senders):
    load = await Load().start(world)
    await load.waiting(earlier_senders, 500, seconds=0.2)
    assert await load.independent(rate, 500, seconds=1) < 10
    assert max(load.waits) < 0.6


@pytest.mark.parametrize(
    "options",
    [{"queue": {"flush_interval": "250ms"}}, {"sources": {"web": {"type": "tcp", "listen": "127.0.0.1:0"}}}],
    ids=["the user's interval", "a stream"],
)
@simulated
async def test_nothing_is_hurried_for(world, options):
    load = await Load().start(world, **options)
    assert await load.waiting(1, REQUEST, seconds=5) < 4.5


@pytest.mark.parametrize("queue", [{"segment_size": "1MB"}, {"flush_interval": "250ms"}, {"max_size": "16MB"}])
@simulated
async def test_a_segment_does_not_grow_past_what_the_user_has_set(world, queue):
    load = await Load().start(world, queue=queue)
    await load.independent(100, REQUEST, seconds=0.4)
    assert 0.9 * MB < max(load.writes) < 1.01 * MB


@simulated
async def test_segments_grow_under_a_heavy_load_of_independent_senders(world):
    load = await Load().start(world)
    await load.independent(123, REQUEST, seconds=2)
    assert sorted(load.writes)[-6] > 4 * MB and max(load.waits) < 0.6


@simulated
async def test_a_group_that_loses_a_sender_is_soon_answered_at_once_again(world):
    load = await Load().start(world)
    await load.waiting(4, 1000, seconds=1)
    assert await load.waiting(3, 1000, seconds=3) > 15 * 3


@pytest.mark.parametrize("queues", [8, 16])
@simulated
async def test_many_queues_do_not_fill_the_budget_with_segments_that_wait_to_grow(world, queues):
    load = await Load().start(world, destinations={f"out{number}": {} for number in range(queues)})
    await load.independent(960 / queues, REQUEST, seconds=0.7)
    assert max(load.waits) < 0.35


@simulated
async def test_senders_that_fill_the_buffer_are_not_held_to_two_large_writes_at_a_time(world):
    load, rng = await Load().start(world), random.Random(1)
    send = load.send
    load.send = lambda size: send(rng.randint(1000, 2 * size))
    assert await load.waiting(100, REQUEST, seconds=1) > 800


@simulated
async def test_a_segment_does_not_grow_past_what_a_small_budget_lets_senders_bring(world):
    load = await Load().start(world, node={"memory": "16MB"})
    await load.independent(100, REQUEST, seconds=0.4)
    assert max(load.writes) < 1.01 * MB


@simulated
async def test_a_sender_on_a_short_timer_is_not_taken_for_a_waiting_one_for_long(world):
    load = await Load().start(world)
    async with asyncio.TaskGroup() as requests:
        for number in range(400):
            if number == 300:
                load.writes.clear()
            requests.create_task(load.send(500))
            await asyncio.sleep(0.05)
    assert len(load.writes) / 5 < 4.5


@simulated
async def test_a_lone_waiting_sender_is_seldom_held_up_to_check_that_it_waits(world):
    load = await Load().start(world)
    await load.waiting(1, 100, seconds=25)
    assert sum(wait > 0.1 for wait in load.waits) <= 2


@pytest.mark.parametrize("senders", [1, 4])
@pytest.mark.parametrize("delay", [0.06, 0.12, 0.2, 0.4])
@simulated
async def test_one_slow_write_does_not_leave_two_queues_waiting_for_each_others_interval(world, senders, delay):
    load = await Load().start(world, destinations={"one": {}, "two": {}})
    usual, slow_from = load.node.intercept, monotonic() + 1

    async def slow_once(call):
        if call.operation == "put" and call.key.endswith(".seg") and monotonic() > slow_from:
            load.node.intercept = usual
            await asyncio.sleep(delay)
        return await usual(call)

    load.node.intercept = slow_once
    assert await load.waiting(senders, 1000, seconds=5) > 15 * senders


@pytest.mark.parametrize(("queue", "fewest", "most"), [({}, 3.5, 4), ({"flush_interval": 0}, 1, 2.5)])
@simulated
async def test_small_requests_share_a_write_on_a_filesystem_unless_the_user_has_chosen(world, queue, fewest, most):
    load = await Load().start(world, remote=False, queue=queue)
    await load.waiting(4, 1000, seconds=2, pause=0.0005)
    assert fewest <= len(load.waits) / len(load.writes) <= most


@simulated
async def test_senders_that_do_not_come_back_delay_a_write_on_a_filesystem_by_only_a_moment(world):
    load = await Load().start(world, remote=False)
    await load.independent(100, 1000, seconds=3)
    assert PUT_TIME < max(load.waits) < 2 * PUT_TIME + 0.003


@simulated
async def test_a_lone_sender_on_a_filesystem_waits_only_for_its_own_write(world):
    load = await Load().start(world, remote=False)
    await load.waiting(1, 1000, seconds=1, pause=0.0005)
    assert max(load.waits) < PUT_TIME + 0.0005


@simulated
async def test_a_queue_that_keeps_up_delivers_several_writes_in_one_request(world):
    load = await Load().start(world, remote=False, put_time=0.001)
    await load.waiting(1, REQUEST, seconds=0.3, pause=0.0005)
    await asyncio.sleep(0.021)
    assert sum(load.deliveries) == len(load.waits) * (REQUEST + 1)
    assert len(load.deliveries) < len(load.writes) / 2
