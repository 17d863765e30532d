"""Consecutive events in one buffer: the form in which they travel from socket to segment to socket."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from sharedpq.base.units import KB
from sharedpq.format.names import Span

BLOCK_SIZE = 256 * KB  # Damage costs a whole block, so none is stored larger than this unless it is one event.
MAX_COLUMN_BYTES = 48 * KB  # Of one block, since they share 64KB with the rest of its header.
ID_COLUMN = "id"  # Ids that do not count up, such as those of Kafka's records. They take the place of the origin's.
LENGTH = struct.Struct(">I")
_COUNT, _DATA = attrgetter("count"), attrgetter("data")


class Framing(IntEnum):
    LINES = 0  # Each event is followed by LF, and holds none.
    PREFIXED = 1  # Each event follows its length.


class Origin(NamedTuple):
    """The ids of a block's events: the prefix, then a number that counts up from `first`."""

    prefix: str
    first: int


class Limits(NamedTuple):
    """The most events and bytes that a batch may hold."""

    events: int
    size: int


class Block(msgspec.Struct, frozen=True, gc=False):
    data: bytes
    count: int
    framing: Framing = Framing.LINES
    is_json: bool = False  # Every event is known to be one JSON value on one line.
    time: float = 0.0  # Of intake, on the store's clock.
    attributes: bytes = b""  # A JSON object that describes the source.
    origin: Origin | None = None
    reason: str = ""  # Why these events are dead letters.
    run: str = ""
    first: int = 0
    columns: Mapping[str, bytes] | None = None  # What the source knew of each event: by name, a line of JSON each.

    @classmethod
    def of(cls, events: Sequence[bytes], *, is_json: bool = False) -> "Block":
        """Frame one or more events, as lines if none of them holds a line feed."""
        data = b"\n".join([*events, b""])
        if count_lines(data) == len(events):
            return cls(data, len(events), is_json=is_json)
        data = b"".join(part for event in events for part in (LENGTH.pack(len(event)), event))
        return cls(data, len(events), Framing.PREFIXED)

    @property
    def end(self) -> int:
        return self.first + self.count

    @property
    def span(self) -> Span:
        return Span(self.run, self.first, self.first + self.count)

    @property
    def column_bytes(self) -> int:
        return sum(len(name) + len(lines) + 2 for name, lines in self.columns.items()) if self.columns else 0

    @property
    def header_bytes(self) -> int:
        """What describes the events. A queue's limits count only the events, so this needs bounds of its own."""
        return len(self.attributes) + self.column_bytes

    @property
    def is_well_framed(self) -> bool:
        """Whether the data and each column are exactly `count` events, which every other method takes for granted."""
        if self.columns and not all(Block(lines, self.count).is_well_framed for lines in self.columns.values()):
            return False
        if self.framing is Framing.LINES:
            return self.data.endswith(b"\n") and count_lines(self.data) == self.count
        try:
            return self._skip(0, self.count) == len(self.data)
        except struct.error:
            return False

    def events(self) -> list[bytes]:
        if self.framing is Framing.LINES:
            return self.data.split(b"\n")[:-1]
        events, position = [], 0
        for _ in range(self.count):
            start, position = position, self._skip(position, 1)
            events.append(self.data[start + LENGTH.size : position])
        return events

    @property
    def has_id_column(self) -> bool:
        return self.columns is not None and ID_COLUMN in self.columns

    def ids(self) -> list[str]:
        if self.columns and (lines := self.columns.get(ID_COLUMN)):
            return lines.decode(errors="replace").replace('"', "").split("\n")[:-1]
        if self.origin is None:
            raise ValueError("these events have no ids yet")
        prefix, first = self.origin
        return [f"{prefix}{number}" for number in range(first, first + self.count)]

    def slice(self, start: int, stop: int) -> "Block":
        """Return the events from index `start` up to `stop`."""
        if start == 0 and stop >= self.count:
            return self
        begin = self._skip(0, start)
        end = len(self.data) if stop >= self.count else self._skip(begin, stop - start)
        return self._part(start, min(stop, self.count) - start, begin, end)

    def cut(self, counts: Iterable[int]) -> Iterator["Block"]:
        """Cut into consecutive blocks of these numbers of events."""
        index = begin = 0
        counts = list(counts) if self.columns else counts
        columns = {name: Block(lines, self.count).cut(counts) for name, lines in (self.columns or {}).items()}
        for count in counts:
            end = self._skip(begin, count)
            yield self._part(index, count, begin, end, {name: next(parts).data for name, parts in columns.items()})
            index, begin = index + count, end

    def singly(self) -> Iterator["Block"]:
        return self.cut([1] * self.count)

    def chunks(self, limit: int) -> Iterator["Block"]:
        """Cut into blocks of at most `limit` bytes. An event larger than that is a block alone."""
        if len(self.data) <= limit:
            yield self
            return
        index = begin = 0
        while index < self.count:
            if len(self.data) - begin <= limit:
                count, end = self.count - index, len(self.data)
            else:
                count, end = self._fit(begin, begin + limit)
            yield self._part(index, count, begin, end)
            index, begin = index + count, end

    def _fit(self, begin: int, limit: int) -> tuple[int, int]:
        """Return how many events from `begin` end by `limit`, at least one, and where the last one ends."""
        end = self._skip(begin, 1)
        if self.framing is Framing.LINES:
            end = max(end, self.data.rfind(b"\n", begin, limit) + 1)
            return count_lines(self.data[begin:end]), end
        count = 1
        while end < len(self.data) and (following := self._skip(end, 1)) <= limit:
            count, end = count + 1, following
        return count, end

    def _skip(self, position: int, count: int) -> int:
        data = self.data
        if self.framing is Framing.PREFIXED:
            for _ in range(count):
                position += LENGTH.size + LENGTH.unpack_from(data, position)[0]
            return position
        # Leap most of the way by counting line feeds in C, then walk the rest.
        stride = len(data) // self.count
        while count > 16 and stride:
            leap = count * stride * 7 // 8
            passed = data.count(b"\n", position, position + leap)
            if passed >= count:
                stride //= 2
            else:
                position, count = position + leap, count - passed
                stride = stride if passed else stride * 2
        for _ in range(count):
            position = data.index(b"\n", position) + 1
        return position

    def _part(self, index: int, count: int, begin: int, end: int, columns: dict[str, bytes] | None = None) -> "Block":
        origin = self.origin and Origin(self.origin.prefix, self.origin.first + index)
        if self.columns and not columns:
            columns = {name: Block(x, self.count).slice(index, index + count).data for name, x in self.columns.items()}
        data, first = self.data[begin:end], self.first + index
        return replace(self, data=data, count=count, first=first, origin=origin, columns=columns or None)


def count_lines(data: bytes) -> int:
    """`replace` looks for the line feeds with memchr, which makes it five times as fast as `count`."""
    return len(data) - len(data.replace(b"\n", b""))


def count_of(blocks: Iterable[Block]) -> int:
    return sum(map(_COUNT, blocks))


def size_of(blocks: Iterable[Block]) -> int:
    return sum(map(len, map(_DATA, blocks)))


def split(blocks: Iterable[Block], count: int) -> tuple[list[Block], list[Block]]:
    """Return the first `count` events, and the rest."""
    head, tail = [], []
    for block in blocks:
        if count > 0:
            head.append(block.slice(0, count))
        if count < block.count:
            tail.append(block.slice(max(count, 0), block.count))
        count -= block.count
    return head, tail
