"""Attempts, delays, dead letters and polling. These run the asyncio library on virtual time."""

import asyncio
import contextlib
import functools
import itertools
import random

import pytest

import sharedpq
from sharedpq._library import parts
from sharedpq._library.asynchronous import Node
from sharedpq._library.options import fleet_settings
from sharedpq.base.tasks import monotonic
from sharedpq.base.threads import Inline
from sharedpq.node import node as running
from sharedpq.operations.pausing import pause_queue, resume_queue
from sharedpq.store.backends.memory import MemoryBackend
from sharedpq.store.client import Store
from sharedpq.store.contract import PermanentFailure
from tests.support.virtual_loop import VirtualLoop

ORDERINGS = pytest.mark.parametrize("ordering", ["strict", "oldest_first"])


class Place(contextlib.AsyncExitStack):
    def __init__(self):
        super().__init__()
        self.backend = MemoryBackend("memory://bad", clock=lambda: 1_700_000_000 + monotonic())

    async def node(self, name="a", **options):
        store = Store(self.backend, Inline(), Inline(), random.Random(name))
        core = await running.Node.join(store, fleet_settings("memory://bad", options), name, Inline())
        await core.start()
        return await self.enter_async_context(Node(core))

    async def queue(self, count, name="a", **options):
        queue = (await self.node(name)).queue("q", **options)
        await queue.put_many(range(count))
        return queue


def on_virtual_time(test):
    async def run(**arguments):
        async with Place() as place:
            await test(place, **arguments)

    @functools.wraps(test)
    def wrapper(place, **arguments):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(run(**arguments))

    return wrapper


@pytest.fixture
def place():
    """`on_virtual_time` puts the real one in its stead."""


def numbers(batch):
    return [event.json() for event in batch]


async def consume(queue, bad, quiet=100):
    """Fail each batch that has a bad event, until the queue is quiet. Return what passed, and when each one failed."""
    passed, failed = [], []
    while batch := await queue.get(timeout=quiet):
        with contextlib.suppress(ValueError):
            async with batch:
                if bad & set(numbers(batch)):
                    failed.append((monotonic(), numbers(batch)))
                    raise ValueError("no good")
                passed += numbers(batch)
    return passed, failed


async def letters(queue):
    return {letter.json(): letter.reason async for letter in queue.dead_letters()}


@ORDERINGS
@on_virtual_time
async def test_only_events_that_failed_alone_so_often_are_dead_letters(place, ordering):
    queue = await place.queue(1000, max_attempts=3, retry_backoff="1s", ordering=ordering)
    passed, failed = await consume(queue, {0, 517})
    assert (passed if ordering == "strict" else sorted(passed)) == [n for n in range(1000) if n not in (0, 517)]
    alone = [at for at, events in failed if events == [517]]
    assert [round(later - earlier) for earlier, later in itertools.pairwise(alone)] == [1, 2]
    assert len(failed) < 26
    assert await letters(queue) == dict.fromkeys([0, 517], "it failed 3 attempts alone; the last: ValueError: no good")
    assert await queue.stats() == sharedpq.Stats(0, 0, None)


@on_virtual_time
async def test_by_default_a_nacked_batch_comes_back_whole_and_at_once(place):
    queue, started = await place.queue(4), monotonic()
    for _ in range(20):
        batch = await queue.get()
        assert numbers(batch) == [0, 1, 2, 3]
        await batch.nack()
    assert monotonic() < started + 1 and not await letters(queue)


@on_virtual_time
async def test_a_backoff_alone_doubles_up_to_a_minute_and_never_gives_up(place):
    queue, times = await place.queue(2, retry_backoff=10), []
    for _ in range(6):
        batch = await queue.get()
        assert numbers(batch) == [0, 1]
        times.append(monotonic())
        await batch.nack()
    assert [round(later - earlier) for earlier, later in itertools.pairwise(times)] == [10, 20, 40, 60, 60]


@ORDERINGS
@on_virtual_time
async def test_a_delay_holds_the_lane_only_under_strict_ordering(place, ordering):
    queue = await place.queue(2, ordering=ordering)
    await (await queue.get(1)).nack(delay="30s")
    started, seen = monotonic(), []
    for _ in range(2):
        async with await queue.get(1) as batch:
            seen.append((*numbers(batch), round(monotonic() - started)))
    assert seen == ([(0, 30), (1, 30)] if ordering == "strict" else [(1, 0), (0, 30)])


@on_virtual_time
async def test_under_strict_ordering_a_second_half_waits_for_the_first_and_max_events_holds(place):
    queue = await place.queue(8, max_attempts=2)
    await (await queue.get()).nack()
    first = await queue.get(3)
    assert numbers(first) == [0, 1, 2]
    assert not await queue.get(timeout=10)
    await first.ack()
    assert (await consume(queue, set()))[0] == [3, 4, 5, 6, 7]


@on_virtual_time
async def test_rejecting_some_events_leaves_the_batch_open_for_the_rest(place):
    queue = await place.queue(5)
    batch = await queue.get()
    await batch.reject("odd", events=[batch[1], batch[3]])
    await batch.reject("again", events=[batch[1]])
    await batch.reject("nothing", events=[])
    with pytest.raises(sharedpq.ConfigError, match="Event of this batch"):
        await batch.reject("foreign", events=[sharedpq.Event(b"", 0, "other")])
    await batch.nack()
    assert await consume(queue, set()) == ([0, 2, 4], [])
    assert await letters(queue) == {1: "odd", 3: "odd"}


@on_virtual_time
async def test_a_dead_letter_that_cannot_be_stored_loses_nothing(place):
    queue, put = await place.queue(3, max_attempts=1), place.backend.put

    def refuse(key, parts):
        if key.startswith("dead/"):
            raise PermanentFailure("denied")
        put(key, parts)

    place.backend.put = refuse
    async with await queue.get() as batch:
        with pytest.raises(sharedpq.StoreUnavailable):
            await batch.reject("bad", events=[batch[0]])
    await queue.put(3)
    await (await queue.get()).nack()
    place.backend.put = put
    assert (await consume(queue, set(), quiet=200))[0] == [0, 3]


@on_virtual_time
async def test_dead_letters_are_replayed_with_their_ids_whatever_the_drop_policy(place):
    queue = await place.queue(3, max_size=1, when_full="drop_new")
    batch = await queue.get()
    await batch.reject("later")
    await queue.put(3)
    replaying = asyncio.create_task(queue.replay_dead_letters())
    await asyncio.sleep(10)
    await (await queue.get()).ack()
    assert await replaying == 3
    assert [event.id for event in await queue.get()] == [event.id for event in batch]
    assert (await letters(queue), await queue.replay_dead_letters()) == ({}, 0)


@on_virtual_time
async def test_extend_starts_the_time_out_again(place):
    queue = await place.queue(1, ack_timeout=10)
    batch = await queue.get()
    for _ in range(5):
        assert not await queue.get(timeout=8)
        assert await batch.extend()
    assert numbers(await queue.get(timeout=11)) == [0]
    assert not await batch.extend()


@on_virtual_time
async def test_a_time_out_is_a_logged_attempt_and_a_late_ack_ends_the_retries(place, caplog):
    queue = await place.queue(4, ack_timeout=10, max_attempts=2, retry_backoff=1000)
    late = await queue.get()
    await asyncio.sleep(15)
    assert "a batch of 4 events in queue q was not decided within ack_timeout (10s)" in caplog.text
    await late.ack()
    await queue.put(4)
    assert numbers(await queue.get(timeout=5)) == [4]
    assert numbers(await queue.get(timeout=1020)) == [4]
    await asyncio.sleep(15)
    assert "ack_timeout" in (await letters(queue))[4]


@on_virtual_time
async def test_a_close_and_a_cancellation_are_no_attempts(place):
    node = await place.node()
    await (queue := node.queue("q", max_attempts=1)).put(0)
    with contextlib.suppress(asyncio.CancelledError):
        async with await queue.get():
            raise asyncio.CancelledError
    assert numbers(await queue.get(timeout=5)) == [0]
    await node.close()
    assert (await consume(await place.queue(0), set()))[0] == [0]


@on_virtual_time
async def test_a_long_delay_holds_up_neither_a_close_nor_a_lanes_return(place):
    async with await place.node("writer") as writer:
        await writer.queue("q").put(0)
    adopter = await place.node("adopter")
    await (await adopter.queue("q").get()).nack(delay="1h")
    batch = await (await place.queue(0, "writer")).get(timeout=60)
    assert numbers(batch) == [0]
    await batch.nack(delay="1h")
    started = monotonic()
    await place.aclose()
    assert monotonic() < started + 3


@pytest.mark.parametrize("writer", ["hung", "other"])
@on_virtual_time
async def test_a_consumer_that_hangs_gives_its_lanes_to_another_and_can_come_back(place, writer, caplog):
    hung = await place.queue(0, "hung", ack_timeout=30)
    await (hung if writer == "hung" else await place.queue(0, "other")).put_many(range(3))
    assert numbers(await hung.get()) == [0, 1, 2]
    await asyncio.sleep(300)
    assert "left to other consumers" not in caplog.text
    async with await (await place.queue(0, "healthy")).get(timeout=60) as batch:
        assert numbers(batch) == [0, 1, 2]
    assert "left to other consumers" in caplog.text
    await hung.put(3)
    assert numbers(await hung.get(timeout=60)) == [3]


@pytest.mark.parametrize("why", ["it is asking", "it asks again", "a batch is out", "the other does not adopt"])
@on_virtual_time
async def test_a_time_out_gives_up_no_lane_without_cause(place, why, caplog):
    queue = await place.queue(2, ack_timeout=30, ordering="oldest_first", retry_backoff=1000)
    other = (await place.node("other", adopt=why != "the other does not adopt")).queue("q")
    await queue.get(1)
    await asyncio.sleep(10)
    second = await queue.get(1)
    if why != "a batch is out":
        await second.ack()
    if why == "it asks again":
        await asyncio.sleep(25)
        assert not await queue.get(timeout=0)
    for _ in range(10):
        assert not await other.get(timeout=0)
        await second.extend()
        await (queue.get(timeout=10) if why == "it is asking" else asyncio.sleep(10))
    assert "not decided within" in caplog.text and "left to other consumers" not in caplog.text


@ORDERINGS
@on_virtual_time
async def test_a_pause_holds_for_events_that_wait_for_a_retry(place, ordering):
    queue = await place.queue(4, max_attempts=2, ordering=ordering)
    await (await queue.get()).nack(delay=60)
    await pause_queue(store := queue._node._core.store, "q", None, "")
    assert not await queue.get(timeout=120) and not queue._core.has_open_batches
    await resume_queue(store, "q")
    assert (await consume(queue, set()))[0] == [0, 1, 2, 3]


@on_virtual_time
async def test_a_node_that_cannot_read_the_claims_hands_out_no_retry(place, monkeypatch):
    queue = (await place.node(heartbeat_interval=1, threshold=10)).queue("q")
    await queue.put(0)
    await (await queue.get()).nack(delay=60)

    def refuse(*arguments, **options):
        raise PermanentFailure("denied")

    with monkeypatch.context() as patch:
        patch.setattr(place.backend, "page", refuse)
        assert not await queue.get(timeout=120)
    assert numbers(await queue.get(timeout=60)) == [0]


@on_virtual_time
async def test_a_cancelled_half_comes_back_while_the_other_is_still_out(place):
    queue = await place.queue(2, max_attempts=2, ordering="oldest_first")
    await (await queue.get()).nack()
    assert numbers(await queue.get()) == [0]
    with contextlib.suppress(asyncio.CancelledError):
        async with await queue.get():
            raise asyncio.CancelledError
    assert numbers(await queue.get(timeout=5)) == [1]


@on_virtual_time
async def test_an_ack_while_some_events_are_being_rejected_does_not_hand_those_out(place):
    queue = await place.queue(2)
    batch = await queue.get()
    *_, again = await asyncio.gather(batch.reject("bad", events=[batch[0]]), batch.ack(), queue.get(timeout=5))
    assert not again and await letters(queue) == {0: "bad"}


@on_virtual_time
async def test_an_event_that_hangs_every_consumer_becomes_a_dead_letter_all_the_same(place):
    passed = set()

    async def work(queue):
        while True:
            async with await queue.get() as batch:
                if 2 in numbers(batch):
                    await asyncio.sleep(100)
                    await batch.nack()
                else:
                    passed.update(numbers(batch))

    producer = await place.queue(4, "producer")
    queues = [await place.queue(0, name, ack_timeout=30, max_attempts=2) for name in "ab"]
    workers = [asyncio.create_task(work(queue)) for queue in queues]
    await asyncio.sleep(1000)
    for worker in workers:
        worker.cancel()
    assert (passed, list(await letters(producer))) == ({0, 1, 3}, [2])


@on_virtual_time
async def test_what_waits_for_a_retry_is_bounded(place, monkeypatch):
    monkeypatch.setattr(parts, "MAX_WAITING", parts.MAX_WAITING._replace(events=3))
    queue, seen = await place.queue(10, ordering="oldest_first"), []
    while batch := await queue.get(1, timeout=10):
        seen += numbers(batch)
        await batch.nack(delay=60)
    assert seen == [0, 1, 2]
    assert sorted((await consume(queue, set()))[0]) == list(range(10))


@on_virtual_time
async def test_failing_queues_share_that_bound_and_stop_no_other(place, monkeypatch):
    monkeypatch.setattr(parts, "MAX_WAITING", parts.MAX_WAITING._replace(size=10_000))
    node, waiting = await place.node(), 0
    *failing, sound = [node.queue(f"q{number}", ordering="oldest_first") for number in range(10)]
    for queue in failing:
        await queue.put_many([b"x" * 99] * 200)
        while batch := await queue.get(50, timeout=1):
            waiting += 100 * len(batch)
            await batch.nack(delay=90)
    assert 10_000 <= waiting <= 20_000
    await sound.put_many(range(2000))
    assert (await consume(sound, set(), quiet=1))[0] == list(range(2000))
    await asyncio.sleep(90)
    for queue in failing:
        while batch := await queue.get(timeout=1):
            await batch.ack()
        assert (await queue.stats()).events == 0


@pytest.mark.parametrize("seed", range(20))
@on_virtual_time
async def test_whatever_a_program_does_each_event_is_acked_or_a_dead_letter(place, seed):
    rng, acked = random.Random(seed), []
    options = {"ordering": rng.choice(["strict", "oldest_first", "newest_first"]), "ack_timeout": 5}
    queue = await place.queue(60, max_attempts=rng.choice([None, 1, 3]), retry_backoff=rng.choice([0, 1]), **options)

    async def work():
        while batch := await queue.get(rng.choice([1, 4, 30]), timeout=200):
            await asyncio.sleep(rng.choice([0, 0, 0, 1, 7]))
            some = rng.sample(list(batch), rng.choice([0, 0, 0, 1]))
            await batch.reject("some", events=some)
            if rng.random() < 0.5:
                await batch.ack()
                acked.extend(event.json() for event in batch if event not in some)
            else:
                await rng.choice([batch.nack, lambda: batch.nack(delay=20), lambda: batch.reject("all")])()

    await asyncio.gather(*(work() for _ in range(3)))
    assert {*acked, *await letters(queue)} == set(range(60))
    assert await queue.stats() == sharedpq.Stats(0, 0, None) and not queue._core.has_open_batches


@on_virtual_time
async def test_a_poll_interval_holds_after_a_quiet_spell(place):
    producer, consumer = await place.queue(1, "producer"), (await place.node("consumer", poll_interval=0.1)).queue("q")
    for quiet in 0, 25, 3.33:
        await (await consumer.get()).ack()
        await asyncio.sleep(quiet)
        await producer.put(1)
        put_at = monotonic()
        await (await consumer.get()).nack()
        assert monotonic() < put_at + 0.15
