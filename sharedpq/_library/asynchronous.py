"""The asyncio library, which `sharedpq.aio` exports and the blocking library calls."""

import asyncio
import math
import os
import traceback
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from types import TracebackType
from typing import Any, Self, Unpack, overload

import msgspec

from sharedpq._library.consumer import Consumer
from sharedpq._library.events import DeadLetter, Event, Value, blocks_of, events_of, letters_of, parts_of
from sharedpq._library.options import (
    Compression,
    LibraryQueueSettings,
    NodeOptions,
    QueueOptions,
    Time,
    Url,
    deadline_for,
    fleet_settings,
    queue_settings,
    seconds_of,
)
from sharedpq._library.parts import Part, RetryBuffer
from sharedpq._library.sending import SEGMENT_SIZE, OwnLane, own_lane
from sharedpq.base.errors import Closed, ConfigError, Error, StoreUnavailable
from sharedpq.base.tasks import monotonic
from sharedpq.format.block import Block, count_of, size_of
from sharedpq.node import node as running
from sharedpq.node.consumer_health import ConsumerHealth
from sharedpq.node.contact import existing_store
from sharedpq.queue.totals import Backlog
from sharedpq.store.urls import DEFAULT_URL

_GRACE = 3.0  # A read or a write that has begun gets this long, however short the timeout.
_CHECK_INTERVAL = 1.0


class Stats(msgspec.Struct, frozen=True):
    events: int
    bytes: int
    oldest_seconds: float | None  # None if there is no event.


class Batch:
    """Events from one lane, in order. The first of `ack`, `nack` and `reject` decides; later ones do nothing."""

    def __init__(self, queue: "Queue", part: Part | None) -> None:
        self._queue, self._consumer, self._part = queue, queue._consumer, part
        self._blocks = part.blocks if part else []

    @cached_property
    def _events(self) -> list[Event]:
        return events_of(self._blocks)

    def __len__(self) -> int:
        return count_of(self._blocks)

    def __iter__(self) -> Iterator[Event]:
        return iter(self._events)

    @overload
    def __getitem__(self, index: int) -> Event: ...

    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...

    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        return self._events[index]

    async def ack(self) -> None:
        """Finish the events. A crash within `commit_interval` may still repeat them."""
        if part := self._decide():
            self._consumer.ack(part)

    async def nack(self, delay: Time | None = None) -> None:
        """Count a failed attempt, and hand the events out again after the delay, or else after `retry_backoff`."""
        await self._fail(seconds_of("delay", delay), "it was nacked")

    async def reject(self, reason: str, events: Iterable[Event] | None = None) -> None:
        """Keep the events as dead letters. If only some `events` are given, the batch stays open for the rest."""
        reason = str(reason) or "rejected"
        if events is None:
            if part := self._decide():
                await self._consumer.reject(part, reason)
        elif (ids := self._ids_of(events)) and self._part:
            self._queue._node._check()
            await self._consumer.reject_some(self._part, ids, reason)

    async def extend(self) -> bool:
        """Start `ack_timeout` again. Return False if that has passed already, or the batch is decided."""
        if self._part:
            self._queue._node._check()
        return self._part is not None and self._consumer.extend(self._part)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not kind:
            await self.ack()
        elif issubclass(kind, Exception):
            await self._fail(None, describe_error(error))
        else:
            self._give_back()  # Ctrl-C, an exit or a cancellation says nothing of the events.

    def _decide(self) -> Part | None:
        if part := self._part:
            self._queue._node._check()
            self._part = None
        return part

    async def _fail(self, delay: float | None, cause: str) -> None:
        if part := self._part:
            self._part = None
            await self._consumer.nack(part, delay, cause)

    def _give_back(self) -> None:
        if part := self._part:
            self._part = None
            self._consumer.give_back(part)

    def _ids_of(self, events: Iterable[Event]) -> set[str]:
        ids = {getattr(event, "id", "") for event in events}
        if not ids <= {event.id for event in self._events}:
            raise ConfigError("events: each must be an Event of this batch")
        return ids


def describe_error(error: BaseException | None) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


class Queue:
    def __init__(self, node: "Node", name: str, settings: LibraryQueueSettings) -> None:
        self.name = name
        self._node, self._settings = node, settings
        health = ConsumerHealth(node._core.context.now)
        self._core = node._core.queue(name, settings, health=health)
        self._consumer = Consumer(node._core, self._core, settings, health, node._retries)

    async def put(self, event: Value, *, timeout: Time | None = None, wait: bool = True) -> bool:
        """Return once the event is durable, or with `wait=False` once it is buffered.

        The result is False if a `when_full` policy dropped it. Raises QueueFull if no room comes free within
        the timeout, and StoreUnavailable if the write fails; after that the event may still arrive. A write
        that has begun gets at least three seconds, so `timeout=0` means "do not wait for room".
        """
        return bool(await self._put(blocks_of([event]), timeout, wait))

    async def put_many(self, events: Iterable[Value], *, timeout: Time | None = None, wait: bool = True) -> int:
        """Like `put`, in order; return how many were stored. More than `buffer_size` is stored in parts."""
        self._node._check()
        return sum([await self._put(part, timeout, wait) for part in parts_of(events, self._settings.buffer_size)])

    async def flush(self, *, timeout: Time | None = None) -> None:
        """Return once all buffered events are durable. If this raises, they stay buffered and are tried again."""
        self._node._check()
        await self._core.flush(deadline_for(timeout))

    async def get(self, max_events: int = 1000, *, timeout: Time | None = None) -> Batch:
        """Return the next events from this node's lane or an adopted one; the batch is empty on a time-out.

        While a backlog is being found or fetched, a timeout shorter than three seconds stretches to that.
        """
        self._node._check()
        if not isinstance(max_events, int) or isinstance(max_events, bool) or max_events < 1:
            raise ConfigError(f"max_events: must be a whole number, 1 or more, not {max_events!r}")
        node, queue, take = self._node._core, self._core, self._consumer.take
        deadline, grace = deadline_for(timeout), monotonic() + _GRACE
        # Nothing wakes a waiter when the node fails, so look now and then.
        while not (part := await take(max_events, min(monotonic() + _CHECK_INTERVAL, deadline or math.inf))):
            self._node._check()
            if deadline is not None and monotonic() >= deadline:
                if monotonic() >= grace or not (node.is_searching or queue.is_fetching):
                    break
                deadline = monotonic() + 0.02
        return Batch(self, part)

    async def stats(self) -> Stats:
        """Return what is durable and not finished, in this node's own lane and those that it has adopted."""
        self._node._check()
        own, asked_at = self._core.own, monotonic()
        if not own.draining:
            own.listing.refresh()  # Another process may be draining it.
        if not await self._core.changed.until(
            lambda: own.listing.is_complete and (own.draining or own.listing.listed_at >= asked_at),
            asked_at + self._node._core.store.deadline,
        ):
            raise StoreUnavailable(f"the backlog of queue {self.name} cannot be listed")
        backlog = Backlog.total({own.id.node: own.index.backlog(), **self._core.owned_backlogs()}.values())
        age = None if backlog.oldest is None else max(0.0, self._node._core.context.now() - backlog.oldest)
        return Stats(backlog.events, backlog.bytes, age)

    async def dead_letters(self) -> AsyncIterator[DeadLetter]:
        """Yield the queue's dead letters from every node, oldest first. They stay in the store."""
        async for letters in self._dead_letter_groups():
            for letter in letters:
                yield letter

    async def replay_dead_letters(self) -> int:
        """Put the queue's dead letters into this node's lane, with their ids, and return how many there were."""
        from sharedpq.operations.dead_letters import Selection, in_turn, record

        self._node._check()
        store, counts = self._node._core.store, list[int]()
        # A letter that is rejected again meanwhile must not go round for ever.
        if await (selection := await Selection(store, self.name).pinned()).queues():
            try:
                async with in_turn(store):
                    await selection.replay(self._core, counts.append)
            finally:
                await record(store, "replay", self.name, sum(counts))
        return sum(counts)

    async def _dead_letter_groups(self) -> AsyncIterator[list[DeadLetter]]:
        from sharedpq.operations.dead_letters import Selection

        self._node._check()
        async for group in Selection(self._node._core.store, self.name).groups(self.name):
            yield letters_of(block for bundle in group for block in bundle.chosen)
            self._node._check()

    async def _put(self, blocks: list[Block], timeout: Time | None, wait: bool) -> int:
        self._node._check()
        deadline = deadline_for(timeout)
        reservation = await self._core.admission.reserve(size_of(blocks), deadline)
        if deadline is not None:
            # Giving up on a healthy write would only make the caller store the events twice.
            deadline = max(deadline, monotonic() + _GRACE)
        return count_of(blocks) - await self._core.write(blocks, reservation, deadline, wait=wait)

    @property
    def _may_put_together(self) -> bool:
        """Whether puts may be joined. A drop policy must judge each alone, and a flush interval joins them anyway."""
        return self._settings.when_full == "block" and not self._settings.flush_interval

    async def _put_together(self, blocks: list[Block]) -> bool:
        """Store several callers' events, unless there may be room for only some: then return False."""
        if (size := size_of(blocks)) > self._settings.max_size or self._core.admission.would_block(size):
            return False
        return await self._put(blocks, None, True) == count_of(blocks)

    async def _flush_by(self, deadline: float) -> None:
        """Flush, and keep trying after a failed write, because after a close there is no later chance."""
        while True:
            try:
                return await self._core.flush(deadline)
            except StoreUnavailable as error:
                if monotonic() >= deadline or not self._core.writer.unsettled:
                    raise StoreUnavailable(f"buffered events of queue {self.name} may be lost: {error}") from None


class Node:
    """This process's place in the fleet."""

    def __init__(self, node: running.Node) -> None:
        self._core = node
        self._queues: dict[str, Queue] = {}
        self._retries = RetryBuffer()
        self._process = os.getpid()
        self._loop = asyncio.get_running_loop()

    @property
    def id(self) -> str:
        return self._core.id

    def queue(self, name: str, **options: Unpack[QueueOptions]) -> Queue:
        """Return the queue with this name. Its options are fixed by the first call."""
        self._check()
        settings = queue_settings(name, options)
        if name not in self._queues:
            self._queues[name] = Queue(self, name, settings)
            self._core.recovery.reconcile_now()
        elif options and settings != self._queues[name]._settings:
            raise ConfigError(f"queue {name} is already open with other options")
        return self._queues[name]

    async def close(self) -> None:
        """Flush, nack open batches, commit and hand off. Raises if buffered events could not be stored."""
        if self._process != os.getpid():
            return  # This is a forked child, and the node belongs to its parent.
        self._check_loop()
        flushed_by = self._core.begin_stop().idle_by
        try:
            for queue in self._queues.values():
                queue._consumer.give_all_back()
            for queue in self._queues.values():
                await queue._flush_by(flushed_by)
        finally:
            await self._core.stop()
            for queue in self._queues.values():
                await queue._consumer.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _check(self) -> None:
        if self._process != os.getpid():
            raise Error("this node was opened before a fork; open one in each process, after the fork")
        if self._core.shutdown is not None:
            raise Closed("the node is closed")
        self._check_loop()
        if (crashed := self._core.context.tasks.crashed).done():
            raise Error("the node has failed; close it and open another") from crashed.result()

    def _check_loop(self) -> None:
        if asyncio._get_running_loop() is not self._loop:
            raise Error("this node belongs to the event loop that opened it; from other threads, use sharedpq.open")


class _Opening:
    """Await it for a node to close yourself, or use it in `async with`."""

    def __init__(self, url: Url, options: NodeOptions) -> None:
        self._settings = fleet_settings(url, options)

    def __await__(self) -> Generator[Any, None, Node]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Node:
        node = await running.Node.open(self._settings)
        try:
            await node.start()
        except BaseException:
            await node.stop()
            raise
        self._node = Node(node)
        return self._node

    async def __aexit__(self, *exception: object) -> None:
        await self._node.close()


def open(url: Url = DEFAULT_URL, **options: Unpack[NodeOptions]) -> _Opening:
    """Join the store at a path or URL, making it if it is new."""
    return _Opening(url, options)


async def send(
    url: Url,
    queue: str,
    events: Iterable[Value],
    *,
    compression: Compression = "none",
    store_id: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> int:
    """Store events without joining the fleet, and return how many there were, once all are durable."""
    parts = parts_of(events, SEGMENT_SIZE)
    async with _lane_for(url, queue, compression, store_id, options) as lane:
        return sum([await lane.write(part) for part in parts])


def _lane_for(
    url: Url, queue: str, compression: Compression, store_id: str | None, options: Mapping[str, Any] | None
) -> AbstractAsyncContextManager[OwnLane]:
    settings = fleet_settings(url, {"id": store_id, "options": options or {}})
    return own_lane(settings.store, queue, queue_settings(queue, {"compression": compression}).codec)


async def status(
    url: Url = DEFAULT_URL, *, store_id: str | None = None, options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return what `sharedpq status --json` prints. This writes nothing, and does not join the fleet."""
    from sharedpq.operations.status import read_status

    settings = fleet_settings(url, {"id": store_id, "options": options or {}})
    async with existing_store(settings.store) as (store, found_id):
        found = await read_status(store, found_id, settings.orphans.threshold)
    return msgspec.json.decode(msgspec.json.encode(found), type=dict[str, Any])
