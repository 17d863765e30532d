"""Dividing one tenant's streams into pushes, and encoding those."""

import bisect
from collections.abc import Iterator
from typing import TypeVar

from sharedpq.protocols.loki.messages import PushRequest, compress
from sharedpq.protocols.loki.streams import Entry, Streams, pairs_in
from sharedpq.routing.times import NANOS

T = TypeVar("T")
MAX_SPAN = 30 * 60 * NANOS
PARTS = 8  # More than two, since each level of dividing sends the entries once more.


def in_time_order(streams: Streams) -> list[Streams]:
    """Return pushes, oldest first, in each of which a stream's entries lie within MAX_SPAN.

    Loki may store part of a push that fails. If that moved a stream on by over an hour, its first entries would be
    refused when they are sent again, and would become dead letters although Loki has them.
    """
    pushes: list[Streams] = []
    for labels, entries in streams.items():
        start = number = 0
        while start < len(entries):
            end = bisect.bisect_left(entries, (entries[start][0] + MAX_SPAN,), start)
            if number == len(pushes):
                pushes.append({})
            pushes[number][labels] = entries[start:end]
            start, number = end, number + 1
    return pushes


def divide(push: Streams) -> list[Streams]:
    """Divide a push by its streams, or by its entries if it has one stream."""
    if len(push) > 1:
        return [dict(part) for part in _parts(list(push.items()))]
    return [{labels: part} for labels, entries in push.items() for part in _parts(entries)]


def numbers_in(push: Streams) -> list[int]:
    return [entry[1] for entries in push.values() for entry in entries]


def encode(push: Streams) -> bytes:
    # Messages in a row read as one. Building a stream at a time frees the library's copy of each.
    return compress(b"".join([_encode_stream(labels, entries) for labels, entries in push.items()]))


def _encode_stream(labels: bytes, entries: list[Entry]) -> bytes:
    request = PushRequest()
    add = request.streams.add(labels=labels).entries.add
    for time, _, line, metadata in entries:
        entry = add()  # The library sets fields much sooner than it reads keyword arguments.
        entry.line, stamp = line, entry.timestamp
        stamp.seconds, stamp.nanos = divmod(time, NANOS)
        if metadata:
            for name, value in pairs_in(metadata).items():
                pair = entry.metadata.add()
                pair.name, pair.value = name.encode(), value.encode()
    return bytes(request.SerializeToString())


def _parts(items: list[T]) -> Iterator[list[T]]:
    size = -(-len(items) // PARTS)
    return (items[start : start + size] for start in range(0, len(items), size))
