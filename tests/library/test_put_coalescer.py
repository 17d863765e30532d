"""Single puts from many threads share writes, and each still gets its own true answer."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

import sharedpq
from sharedpq.store.backends.filesystem import FilesystemBackend
from sharedpq.store.contract import PermanentFailure
from tests.support.processes import wait_until

THREADS = 8
EVENTS = [b"event %d" % n for n in range(THREADS)]
SOON = 20


def drain(queue):
    events = []
    while batch := queue.get(timeout=0):
        with batch:
            events += [event.data for event in batch]
    return events


@pytest.fixture
def turns(monkeypatch):
    """Each write of a segment waits for one of these: None to go on, or an error to raise."""
    turns, write = SimpleQueue(), FilesystemBackend.put

    def put(backend, key, parts):
        if key.endswith(".seg") and (error := turns.get(timeout=SOON)):
            raise error
        write(backend, key, parts)

    monkeypatch.setattr(FilesystemBackend, "put", put)
    return turns


@contextlib.contextmanager
def crowded(path, turns, **options):
    """Hold one write open until every thread waits behind it. Yield the queue and those threads' puts."""
    with ThreadPoolExecutor(THREADS + 1) as pool, sharedpq.open(path, min_free_space=0) as node:
        queue = node.queue("events", **options)
        first = pool.submit(queue.put, b"first!!")
        wait_until(lambda: queue._open.coalescer._writing, "the first write")
        puts = [pool.submit(node.queue("events").put, event) for event in EVENTS]
        wait_until(lambda: len(queue._open.coalescer._waiting) == THREADS, "every thread to wait")
        turns.put(None)
        assert first.result(SOON)
        yield queue, puts


def test_one_write_stores_them_all_and_none_returns_before_it(path, turns):
    with crowded(path, turns) as (queue, puts):
        assert drain(queue) == [b"first!!"]
        assert not any(put.done() for put in puts)
        turns.put(None)
        assert [put.result(SOON) for put in puts] == [True] * THREADS
        assert sorted(drain(queue)) == EVENTS


def test_every_thread_hears_of_a_failed_write(path, turns):
    with crowded(path, turns) as (queue, puts):
        turns.put(PermanentFailure("the disk is on fire"))
        turns.put(None)
        for put in puts:
            with pytest.raises(sharedpq.StoreUnavailable, match="on fire"):
                put.result(SOON)
        assert queue.put(b"later")
        assert drain(queue) == [b"first!!", b"later"]


@pytest.mark.parametrize("room", [3, THREADS])
def test_those_that_fit_go_in_and_the_rest_wait(path, turns, room):
    with crowded(path, turns, max_size=8 * room) as (queue, puts):
        for _ in range(THREADS):
            turns.put(None)
        wait_until(lambda: sum(put.done() for put in puts) == room - 1, "the queue to fill")
        with pytest.raises(sharedpq.QueueFull):
            queue.put(b"no room", timeout=0)
        got = []
        wait_until(lambda: got.extend(drain(queue)) or len(got) > THREADS, "the rest")
        assert sorted(got) == [*EVENTS, b"first!!"]


def test_a_close_releases_every_thread_and_keeps_what_was_acknowledged(path):
    stored, numbers = [], itertools.count()

    def write():
        with pytest.raises(sharedpq.Closed):
            while queue.put(event := b"%d" % next(numbers)):
                stored.append(event)

    with ThreadPoolExecutor(THREADS) as pool:
        with sharedpq.open(path, node="a", min_free_space=0) as node:
            queue = node.queue("events")
            writers = [pool.submit(write) for _ in range(THREADS)]
            wait_until(lambda: len(stored) > 100, "some puts")
        assert [writer.result(SOON) for writer in writers] == [None] * THREADS
    with sharedpq.open(path, node="a", min_free_space=0) as node:
        assert sorted(drain(node.queue("events"))) == sorted(stored)
