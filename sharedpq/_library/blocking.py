"""The blocking library. It carries calls to `sharedpq.aio`, where each is documented. It is thread-safe."""

import atexit
import contextlib
import importlib
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple, Self, Unpack, overload

from sharedpq._library import asynchronous as aio
from sharedpq._library.events import DeadLetter, Event, Value, blocks_of, parts_of
from sharedpq._library.options import Compression, NodeOptions, QueueOptions, Time, Url, absolute
from sharedpq._library.own_logs import OWN_LOGS
from sharedpq._library.portal import Portal
from sharedpq._library.put_coalescer import PutCoalescer
from sharedpq._library.sending import SEGMENT_SIZE
from sharedpq.base.errors import Closed, Error
from sharedpq.base.units import KB
from sharedpq.store.urls import DEFAULT_URL, scheme_of

_SMALL = 16 * KB


class Batch:
    """Events from one lane, in order. `with batch:` acks them, or nacks them on an exception."""

    def __init__(self, portal: Portal, batch: aio.Batch) -> None:
        self._portal, self._batch = portal, batch

    def __len__(self) -> int:
        return len(self._batch)

    def __iter__(self) -> Iterator[Event]:
        return iter(self._batch)

    @overload
    def __getitem__(self, index: int) -> Event: ...

    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...

    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        return self._batch[index]

    def ack(self) -> None:
        """Finish the events. A crash within `commit_interval` may still repeat them."""
        self._decide(self._batch.ack)

    def nack(self, delay: Time | None = None) -> None:
        """Count a failed attempt, and hand the events out again after the delay, or else after `retry_backoff`."""
        with contextlib.suppress(Closed):  # Closing has handed them back.
            self._decide(partial(self._batch.nack, delay))

    def reject(self, reason: str, events: Iterable[Event] | None = None) -> None:
        """Keep the events as dead letters. If only some `events` are given, the batch stays open for the rest."""
        if events is None:
            self._decide(partial(self._batch.reject, reason))
        else:
            self._portal.call(partial(self._batch.reject, reason, list(events)))

    def extend(self) -> bool:
        """Start `ack_timeout` again. Return False if that has passed already, or the batch is decided."""
        return self._portal.call(self._batch.extend)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not kind:
            self.ack()
            return
        with contextlib.suppress(Closed):
            if issubclass(kind, Exception):  # Its text is the program's code, which must not run on our thread.
                self._decide(partial(self._batch._fail, None, aio.describe_error(error)))
            else:
                self._portal.send(self._batch._give_back)

    def _decide(self, decision: Callable[[], Awaitable[None]]) -> None:
        try:
            if self._batch._part:
                self._portal.call(decision)
        except (KeyboardInterrupt, SystemExit):  # The call may not have begun, and nobody would then hold the batch.
            with contextlib.suppress(Error):
                self._portal.send(self._batch._give_back)
            raise


class _OpenQueue(NamedTuple):
    """A queue of the node that is open in one process."""

    portal: Portal
    queue: aio.Queue
    coalescer: PutCoalescer | None


class Queue:
    def __init__(self, name: str, find: Callable[[], _OpenQueue]) -> None:
        self.name = name
        self._find, self._open = find, find()

    def put(self, event: Value, *, timeout: Time | None = None, wait: bool = True) -> bool:
        """Return once the event is durable, or with `wait=False` once it is buffered; False if it was dropped."""
        [block], (portal, queue, coalescer) = blocks_of([event]), self._here()
        if coalescer and wait and timeout is None and len(block.data) <= _SMALL and coalescer.put(block):
            return True
        return bool(portal.call(partial(queue._put, [block], timeout, wait)))

    def put_many(self, events: Iterable[Value], *, timeout: Time | None = None, wait: bool = True) -> int:
        """Like `put`, in order; return how many were stored. More than `buffer_size` is stored in parts."""
        portal, queue, _ = self._here()
        portal.check()
        parts = parts_of(events, queue._settings.buffer_size)
        return sum(portal.call(partial(queue._put, part, timeout, wait)) for part in parts)

    def flush(self, *, timeout: Time | None = None) -> None:
        """Return once all buffered events are durable. If this raises, they stay buffered and are tried again."""
        portal, queue, _ = self._here()
        portal.call(partial(queue.flush, timeout=timeout))

    def get(self, max_events: int = 1000, *, timeout: Time | None = None) -> Batch:
        """Return the next events from this node's lane or an adopted one; the batch is empty on a time-out."""
        portal, queue, _ = self._here()
        taken: list[aio.Batch] = []

        async def take() -> None:
            taken.append(await queue.get(max_events, timeout=timeout))

        def give_back() -> None:
            for batch in taken:
                batch._give_back()

        try:
            portal.call(take)
            return Batch(portal, taken[0])
        except BaseException:  # Ctrl-C can come after the batch was taken, and nobody would then hold it.
            with contextlib.suppress(Error):
                portal.send(give_back)
            raise

    def stats(self) -> aio.Stats:
        """Return what is durable and not finished, in this node's own lane and those that it has adopted."""
        portal, queue, _ = self._here()
        return portal.call(queue.stats)

    def dead_letters(self) -> Iterator[DeadLetter]:
        """Yield the queue's dead letters from every node, oldest first. They stay in the store."""
        portal, queue, _ = self._here()
        groups = queue._dead_letter_groups()

        async def next_group() -> list[DeadLetter] | None:
            return await anext(groups, None)

        while (letters := portal.call(next_group)) is not None:
            yield from letters

    def replay_dead_letters(self) -> int:
        """Put the queue's dead letters into this node's lane, with their ids, and return how many there were."""
        portal, queue, _ = self._here()
        return portal.call(queue.replay_dead_letters)

    def _here(self) -> _OpenQueue:
        if self._open.portal.is_inherited:
            self._open = self._find()
        return self._open


def _portal_for(url: Url, *, has_second_store: bool = False) -> Portal:
    if has_second_store or scheme_of(os.fspath(url)) not in ("", "file", "memory"):
        importlib.import_module("boto3")  # A portal guards the loggers that exist, and botocore logs as a store opens.
    return Portal()


class _OpenNode:
    """A node with its thread. It belongs to one process."""

    def __init__(self, url: Url, options: NodeOptions) -> None:
        opening = aio.open(url, **options)
        self.portal = _portal_for(url, has_second_store=bool(options.get("migrate_from")))
        try:
            self.node = self.portal.call(lambda: opening)
        except BaseException:
            self.portal.close()
            raise
        OWN_LOGS.guard_loggers()
        self._queues: dict[str, _OpenQueue] = {}

    def queue(self, name: str, options: QueueOptions) -> _OpenQueue:
        async def find() -> _OpenQueue:
            queue = self.node.queue(name, **options)
            if name not in self._queues:
                coalescer = PutCoalescer(self.portal, queue._put_together) if queue._may_put_together else None
                self._queues[name] = _OpenQueue(self.portal, queue, coalescer)
            return self._queues[name]

        return self.portal.call(find)

    def close(self) -> None:
        if not (self.portal.is_inherited or self.portal.is_closed):
            self.portal.check_thread()
            try:
                with contextlib.suppress(Closed):  # Another thread was first.
                    self.portal.call(self.node.close)
            finally:
                self.portal.close()


class Node:
    """This process's place in the fleet. Unless it has an id of your choice, it opens again in a forked child."""

    def __init__(self, url: Url, options: NodeOptions) -> None:
        self._url, self._options = absolute(url), options
        # The last is this process's, or its parent's. A child keeps the others, whose finalizers it must not run.
        self._opened = [_OpenNode(url, options)]
        self._opening: dict[int, threading.RLock] = {}  # By process, since a fork may copy a lock that is held.
        self._queues: dict[str, tuple[Queue, QueueOptions]] = {}  # With the options of the first call.
        self._is_closed = False

    @property
    def id(self) -> str:
        return self._here().node.id

    def queue(self, name: str, **options: Unpack[QueueOptions]) -> Queue:
        """Return the queue with this name. Its options are fixed by the first call."""
        queue = Queue(name, lambda: self._here().queue(name, options))
        return self._queues.setdefault(name, (queue, options))[0]

    def close(self) -> None:
        """Flush, nack open batches, commit and hand off. Raises if buffered events could not be stored."""
        atexit.unregister(self.close)
        self._is_closed = True
        self._opened[-1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _here(self) -> _OpenNode:
        if self._opened[-1].portal.is_inherited and not (self._options.get("node") or self._is_closed):
            with self._opening.setdefault(os.getpid(), threading.RLock()):
                if self._opened[-1].portal.is_inherited:
                    opened = _OpenNode(self._url, self._options)
                    for name, (_, options) in list(self._queues.items()):
                        opened.queue(name, options)
                    self._opened.append(opened)
        return self._opened[-1]


def open(url: Url = DEFAULT_URL, **options: Unpack[NodeOptions]) -> Node:
    """Join the store at a path or URL, making it if it is new. A node that is open when the program ends is closed."""
    node = Node(url, options)
    atexit.register(node.close)
    return node


def send(
    url: Url,
    queue: str,
    events: Iterable[Value],
    *,
    compression: Compression = "none",
    store_id: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> int:
    """Store events without joining the fleet, and return how many there were, once all are durable."""
    opening, parts = aio._lane_for(url, queue, compression, store_id, options), parts_of(events, SEGMENT_SIZE)
    with contextlib.closing(_portal_for(url)) as portal:
        lane = portal.call(opening.__aenter__)
        try:
            # The events are read in the caller's thread, since they may come from a database's cursor.
            return sum(portal.call(partial(lane.write, part)) for part in parts)
        finally:
            portal.call(partial(opening.__aexit__, None, None, None))


def status(
    url: Url = DEFAULT_URL, *, store_id: str | None = None, options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return what `sharedpq status --json` prints. This writes nothing, and does not join the fleet."""
    with contextlib.closing(_portal_for(url)) as portal:
        return portal.call(partial(aio.status, url, store_id=store_id, options=options))
