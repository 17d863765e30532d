"""The blocking library, used as a program would use it."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import sharedpq

SOON = 20  # For a wait that must end well before this.
NEVER = 10**9


def data(batch):
    return [event.data for event in batch]


def take(queue, count):
    events = []
    while len(events) < count:
        with queue.get(timeout=SOON) as batch:
            assert batch, f"only {len(events)} of {count} events came"
            events += batch
    return events


def segments(path, folder="lanes"):
    return sorted(path.glob(f"{folder}/*/*.seg"))


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (b"bytes", b"bytes"),
        (b"", b""),
        (b"two\nlines\r\n", b"two\nlines\r\n"),
        (bytes(range(256)), bytes(range(256))),
        (bytearray(b"array"), b"array"),
        (memoryview(b"view"), b"view"),
        ("snow ☃", "snow ☃".encode()),
        ({"b": 1, "a": ["x\ny", None]}, b'{"b":1,"a":["x\\ny",null]}'),
        ([1, 2], b"[1,2]"),
    ],
    ids=range(9),
)
def test_a_value_comes_back_as_bytes(queue, value, stored):
    assert queue.put(value) is True
    assert data(queue.get(timeout=SOON)) == [stored]


@pytest.mark.parametrize("value", [object(), {"key": object()}, print], ids=range(3))
def test_other_values_are_refused(queue, path, value):
    with pytest.raises(TypeError):
        queue.put(value)
    with pytest.raises(TypeError):
        queue.put_many([b"fine", value])
    assert segments(path) == []


def test_put_returns_once_the_event_is_in_the_store(queue, path):
    before = time.time()
    queue.put(b"durable")
    [segment] = segments(path)
    assert b"durable" in segment.read_bytes()
    assert before - 1 < queue.get(timeout=SOON)[0].time < time.time() + 1


def test_put_many_keeps_the_order_of_mixed_values(queue):
    assert queue.put_many([b"a", {"b": 1}, "c\n", [2], b""]) == 5
    assert queue.put_many([]) == 0
    assert data(take(queue, 5)) == [b"a", b'{"b":1}', b"c\n", b"[2]", b""]


@pytest.mark.parametrize("value", ["text", b"bytes", {"a": 1}])
def test_put_many_does_not_take_one_event_apart(queue, value):
    with pytest.raises(TypeError, match="use put"):
        queue.put_many(value)


def test_put_many_stores_a_long_generator_as_it_goes(node, path):
    queue = node.queue("events", buffer_size="64KB")

    def numbers():
        yield from ({"n": n} for n in range(30_000))
        assert segments(path)

    assert queue.put_many(numbers()) == 30_000
    assert [json.loads(event.data)["n"] for event in take(queue, 30_000)] == list(range(30_000))


def test_an_event_may_be_larger_than_the_buffer(node):
    queue = node.queue("events", buffer_size="4KB", segment_size="4KB")
    queue.put(big := b"x\n" * 500_000)
    assert data(queue.get(timeout=SOON)) == [big]


def test_buffered_events_are_stored_by_flush(node, path):
    queue = node.queue("events", flush_interval="1h")
    queue.put(b"an idle queue writes at once")
    queue.put(b"buffered", wait=False)
    assert len(segments(path)) == 1
    queue.flush(timeout=SOON)
    assert b"buffered" in segments(path)[1].read_bytes()


def test_buffered_events_are_stored_by_close(path):
    with sharedpq.open(path) as node:
        queue = node.queue("events", flush_interval="1h")
        queue.put(b"one")
        queue.put_many([b"two", b"three"], wait=False)
    with sharedpq.open(path) as node:
        assert data(take(node.queue("events"), 3)) == [b"one", b"two", b"three"]


def test_a_failed_write_is_never_acknowledged(flaky):
    with sharedpq.open(flaky.url) as node:
        queue = node.queue("events")
        flaky.failures = 1
        with pytest.raises(sharedpq.StoreUnavailable, match="on fire"):
            queue.put(b"refused")
        queue.put(b"stored")
        assert data(queue.get(timeout=SOON)) == [b"stored"]


def test_a_failed_flush_keeps_the_events(flaky):
    with sharedpq.open(flaky.url) as node:
        queue = node.queue("events")
        flaky.failures = NEVER
        queue.put(b"kept", wait=False)
        with pytest.raises(sharedpq.StoreUnavailable, match="on fire"):
            queue.flush()
        flaky.failures = 0
        assert data(queue.get(timeout=SOON)) == [b"kept"]


def test_close_rides_out_a_brief_failure(flaky):
    with sharedpq.open(flaky.url) as node:
        flaky.failures = 3
        node.queue("events").put(b"kept", wait=False)
    with sharedpq.open(flaky.url) as node:
        assert data(node.queue("events").get(timeout=SOON)) == [b"kept"]


def test_close_says_when_buffered_events_were_not_stored(flaky):
    node = sharedpq.open(flaky.url, shutdown_timeout=1)
    flaky.failures = NEVER
    node.queue("events").put(b"lost", wait=False)
    with pytest.raises(sharedpq.StoreUnavailable, match="queue events may be lost"):
        node.close()
    node.close()


@pytest.mark.parametrize("timeout", [0.2, "200ms", timedelta(milliseconds=200)])
def test_get_is_empty_after_its_timeout(queue, timeout):
    started = time.monotonic()
    with queue.get(timeout=timeout) as batch:
        assert (len(batch), list(batch), bool(batch)) == (0, [], False)
    assert 0.19 <= time.monotonic() - started < SOON


def test_a_timeout_of_zero_still_stores_and_finds_events(path):
    with sharedpq.open(path) as node:
        assert node.queue("events").put(b"one", timeout=0)
    with sharedpq.open(path) as node:
        assert data(node.queue("events").get(timeout=0)) == [b"one"]


def test_a_full_queue_raises_and_stores_nothing(node):
    queue = node.queue("events", max_size=100)
    queue.put(b"x" * 90)
    with pytest.raises(sharedpq.QueueFull, match="max_size"):
        queue.put(b"y" * 90, timeout=0.1)
    assert data(take(queue, 1)) == [b"x" * 90]
    assert not queue.get(timeout=0)


def test_an_ack_makes_room_for_a_blocked_put(node):
    queue = node.queue("events", max_size=100)
    queue.put(b"x" * 90)
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(queue.put, b"y" * 90, timeout=SOON)
        batch = queue.get(timeout=SOON)
        assert not blocked.done()
        batch.ack()
        assert blocked.result()


@pytest.mark.parametrize(("policy", "stored", "left"), [("drop_new", False, b"x"), ("Drop Oldest", True, b"y")])
def test_a_drop_policy_chooses_what_stays(node, policy, stored, left):
    queue = node.queue("events", max_size=100, when_full=policy)
    queue.put(b"x" * 90)
    assert queue.put(b"y" * 90) is stored
    assert data(queue.get(timeout=SOON)) == [left * 90]


def test_a_batch_is_a_sequence_of_at_most_max_events(queue):
    queue.put_many("abcde"[n] for n in range(5))
    batch = queue.get(3, timeout=SOON)
    assert (len(batch), batch[-1].data, data(batch[:2]), data(batch)) == (3, b"c", [b"a", b"b"], [b"a", b"b", b"c"])


def test_nack_hands_out_the_same_events_and_the_first_verdict_stands(queue):
    queue.put_many([b"a", b"b"])
    first = queue.get(timeout=SOON)
    first.nack()
    first.ack()
    second = queue.get(timeout=SOON)
    assert list(second) == list(first)
    second.ack()
    second.nack()
    assert not queue.get(timeout=0)


def test_with_nacks_on_an_exception_and_acks_otherwise(queue):
    queue.put(b"a")
    with pytest.raises(KeyError), queue.get(timeout=SOON):
        raise KeyError
    with queue.get(timeout=SOON) as batch:
        assert data(batch) == [b"a"]
    assert not queue.get(timeout=0)


def test_reject_keeps_a_dead_letter_and_goes_on(queue, path):
    queue.put_many([b"poison", b"fine"])
    with queue.get(1, timeout=SOON) as batch:
        batch.reject("cannot parse")
    [letter] = segments(path, "dead")
    assert b"poison" in letter.read_bytes() and b"cannot parse" in letter.read_bytes()
    assert data(queue.get(timeout=SOON)) == [b"fine"]


def test_a_reject_that_cannot_be_written_keeps_the_events(flaky):
    flaky.folder, flaky.failures = "dead/", NEVER
    with sharedpq.open(flaky.url) as node:
        (queue := node.queue("events")).put(b"poison")
        with pytest.raises(sharedpq.StoreUnavailable):
            queue.get(timeout=SOON).reject("no")
    with sharedpq.open(flaky.url) as node:
        assert data(node.queue("events").get(timeout=SOON)) == [b"poison"]


@pytest.mark.parametrize(("strict", "second"), [(True, []), (False, [b"b"])])
def test_strict_ordering_allows_one_open_batch(node, strict, second):
    queue = node.queue("events", strict_ordering=strict)
    queue.put_many([b"a", b"b"])
    assert data(queue.get(1, timeout=SOON)) == [b"a"]
    assert data(queue.get(1, timeout=0.1)) == second


def test_a_forgotten_batch_comes_again_after_ack_timeout(node):
    queue = node.queue("events", ack_timeout="200ms")
    queue.put(b"a")
    forgotten = queue.get(timeout=SOON)
    again = queue.get(timeout=SOON)
    assert data(again) == [b"a"] and list(again) == list(forgotten)
    forgotten.ack()  # Late, but it is still true that the event was handled.
    again.nack()
    assert not queue.get(timeout=0)


def test_threads_share_a_queue_and_each_keeps_its_order(queue):
    def write(thread):
        for n in range(50):
            queue.put([thread, n])

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, thread) for thread in range(4)]
        got = [json.loads(event.data) for event in take(queue, 200)]
        assert [writer.result() for writer in writers] == [None] * 4
    for thread in range(4):
        assert [n for source, n in got if source == thread] == list(range(50))


def test_close_releases_waiting_threads(node):
    full, empty = node.queue("full", max_size=10), node.queue("empty")
    full.put(b"x" * 9)
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(empty.get), pool.submit(full.put, b"y" * 9)]
        assert not empty.get(timeout=0.1)
        closers = [pool.submit(node.close) for _ in range(3)]
        assert [type(future.exception(SOON)) for future in waiting] == [sharedpq.Closed] * 2
        assert [closer.result(SOON) for closer in closers] == [None] * 3


def test_a_closed_node_refuses_everything(node, queue):
    queue.put(b"a")
    batch = queue.get(timeout=SOON)
    node.close()
    calls = [lambda: queue.put(b"b"), lambda: queue.put_many([]), queue.get, queue.flush, lambda: node.queue("new")]
    for call in [*calls, batch.ack, lambda: batch.reject("late")]:
        with pytest.raises(sharedpq.Closed):
            call()
    batch.nack()
    assert data(batch) == [b"a"]


def test_close_leaves_no_thread_behind(path):
    before = set(threading.enumerate())
    with sharedpq.open(path) as node:
        node.queue("events", compression="gzip").put(b"a")
        started = set(threading.enumerate()) - before
    for thread in started:
        thread.join(SOON)
    assert started and not [thread for thread in started if thread.is_alive()]


def test_a_reopened_queue_resumes_with_the_same_ids(store_url):
    with sharedpq.open(store_url, node="first") as node:
        queue = node.queue("events")
        queue.put_many(map(str, range(10)))
        queue.get(4, timeout=SOON).ack()
        unfinished = [(event.id, event.data) for event in queue.get(timeout=SOON)]
    assert len(dict(unfinished)) == 6
    with sharedpq.open(store_url, node="second") as node:
        assert [(event.id, event.data) for event in take(node.queue("events"), 6)] == unfinished


def test_a_drained_store_holds_nothing(node, queue, path):
    queue.put_many([b"a", b"b"])
    take(queue, 2)
    node.close()
    assert [file for folder in ("lanes", "claims", "nodes") for file in (path / folder).rglob("*")] == []


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_compression_shrinks_the_store_and_a_reader_need_not_know(path, compression):
    events = [b"the same old line, number %d" % n for n in range(5000)]
    with sharedpq.open(path) as node:
        node.queue("events", compression=compression).put_many(events)
    assert sum(file.stat().st_size for file in segments(path)) < sum(map(len, events)) / 4
    with sharedpq.open(path) as node:
        assert data(take(node.queue("events"), 5000)) == events


def test_queues_are_separate(node):
    node.queue("a").put(b"for a")
    node.queue("b").put(b"for b")
    assert data(node.queue("b").get(timeout=SOON)) == [b"for b"]
