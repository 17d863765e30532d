"""Turning messages into blocks, in steps whose time and memory are bounded.

A message that asks for an acknowledgement gets one only if all of it is in the blocks, as events or dead letters.
Otherwise none of it is, since its sender will send it again.
"""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Raw

from sharedpq.base.units import KB, MB, format_size
from sharedpq.format.block import Block
from sharedpq.format.codecs import decompress
from sharedpq.protocols.fluent.collector import Collector, Rows
from sharedpq.protocols.fluent.entries import MAX_VALUES, RUN_SIZE, has_too_many_values, runs
from sharedpq.protocols.fluent.headers import ARRAYS
from sharedpq.protocols.fluent.message import Message, read_message
from sharedpq.protocols.fluent.values import (
    GROUP_END,
    GROUP_START,
    read_time,
    read_times,
    to_json,
    unpack,
    unpack_plain,
)

STEP_SIZE = 768 * KB  # Of events and what goes with them. One read of ordinary messages is a single step.
STEP_MEMORY = 8 * MB  # What a step adds, and the objects of one run.
FULL_SIZE = 2 * MB  # A batch with this much takes no further message.
MAX_METADATA = 32 * KB
TIME_SIZE = 20  # An event's time, as it is stored.
ROW_COST = 128  # What handling an event costs, in bytes' worth.
# Decoding a long entry: a byte that is not UTF-8 becomes four characters of up to four bytes, and then JSON.
GROWTH, VALUE_MEMORY = 24, 130


class Limits(NamedTuple):
    max_event: int
    max_message: int
    largest_letter: int  # It is 0 if invalid input is not kept.


class _Refused(Exception):
    """Part of a message that asks for an acknowledgement can be neither taken nor kept."""


class _Unusable(Exception):
    """A whole message is invalid, for this reason."""


class Batch:
    """The results are whole once `steps` is exhausted."""

    def __init__(self, source: str, peer: str, limits: Limits) -> None:
        self.blocks: list[Block] = []
        self.acks = bytearray()  # To be sent once the blocks are safe.
        self.taken = 0  # The number of messages that are dealt with.
        self.refusal = ""  # Why the next one must end the connection.
        self.dropped: Counter[tuple[str, str]] = Counter()  # Events, by the metrics' reason and the log's.
        self.dropped_bytes: Counter[tuple[str, str]] = Counter()
        self._limits, self._collector = limits, Collector(source, peer)
        self._work = 0  # Since the last step began.
        # These are about the message that is being read.
        self._message = Message()
        self._group: dict[str, Any] = {}
        self._stored_size = self._unpacked_size = 0

    def steps(self, messages: Sequence[bytes]) -> Iterator[int]:
        """Read at least one message. Before each step but the first, which is short, yield the memory that it needs."""
        for data in messages:
            if len(data) > STEP_SIZE // 2 or self._work > STEP_SIZE:
                yield self._next_step(len(data))
            message = self._message = read_message(data)
            try:
                yield from self._read(message, data)
            except _Refused as error:
                self._collector.take_back()
                self.refusal = str(error)
                break
            self._collector.keep()
            self.acks += message.ack
            self.taken += 1
            if self._collector.size >= FULL_SIZE:
                break
        self.blocks = self._collector.finish()

    def _next_step(self, more: int = 0) -> int:
        self._work = 0
        return self._collector.size + self._unpacked_size + STEP_MEMORY + more

    def _read(self, message: Message, data: bytes) -> Iterator[int]:
        self._group, self._stored_size, self._unpacked_size = {}, 0, len(message.entries)
        try:
            if message.fault:
                raise _Unusable(message.fault)
            if message.count and len(message.entries) <= RUN_SIZE:
                yield from self._read_run(message.entries, message.count)
                return
            entries = memoryview((yield from self._decompress(message)) if message.codec else message.entries)
            if message.count is None and entries and entries[0] not in ARRAYS:
                raise _Unusable("its packed entries are not msgpack arrays")
            for run, count in runs(entries):
                if not count:
                    self._set_aside(run, "a message's packed entries break off, or are not valid msgpack")
                elif len(run) <= RUN_SIZE:
                    yield from self._read_run(run, count)
                else:
                    yield from self._read_long_entry(run)
        except _Unusable as error:
            self._collector.take_back()
            self._stored_size = -len(data) - TIME_SIZE  # It is within the limit as it came.
            self._set_aside(data, f"a message is invalid: {error}")

    def _decompress(self, message: Message) -> Generator[int, None, bytes]:
        limit = self._limits.max_message
        room = min(limit, 20 * len(message.entries) + RUN_SIZE)
        while True:
            if room > STEP_SIZE // 2:
                yield self._next_step(2 * room)  # The pieces, and then their join.
            try:
                entries = decompress(message.codec, bytes(message.entries), room)
            except ValueError:
                raise _Unusable(f"its entries are not valid {message.codec.name.lower()}") from None
            self._work += len(entries)
            if len(entries) <= room:
                self._unpacked_size = len(entries)
                return entries
            if room == limit:
                raise _Unusable(f"it is larger than max_message ({format_size(limit)}) once decompressed")
            del entries
            room = min(limit, 4 * room)

    def _read_long_entry(self, entry: memoryview) -> Iterator[int]:
        limits = self._limits
        if len(entry) > limits.max_event * (4 if limits.largest_letter else 1) + 2 * MAX_METADATA:
            self._set_too_large_aside(entry)
            return
        self._unpacked_size += (decoded_size := GROWTH * len(entry) + VALUE_MEMORY * min(len(entry), MAX_VALUES))
        yield self._next_step()
        if has_too_many_values(entry):
            self._set_aside(entry, f"a record has more than {MAX_VALUES:,} values")
        else:
            yield from self._read_run(entry, 1)
        self._unpacked_size -= decoded_size

    def _read_run(self, run: bytes | memoryview, count: int) -> Iterator[int]:
        array = b"\xdc" + count.to_bytes(2) + run
        self._work += len(run) + count * ROW_COST
        if count == 1 or not self._add_if_ordinary(unpack_plain(array)):
            yield from self._read_any(array, run, count)
        if self._work > STEP_SIZE:
            yield self._next_step()

    def _read_any(self, array: bytes, run: bytes | memoryview, count: int) -> Iterator[int]:
        try:
            entries = unpack(array)
        except ValueError:
            if count > 1:
                for entry, _ in runs(memoryview(run), 0):
                    yield from self._read_run(entry, 1)
            else:
                reason = "a record has a map or an array as a key, a malformed timestamp, or too much nesting"
                self._set_aside(run, reason)
            return
        if count > 1 and self._add_if_ordinary(entries):
            return
        for index, entry in enumerate(entries):
            try:
                self._read_entry(entry)
            except RecursionError:
                part, _ = next(islice(runs(memoryview(run), 0), index, None))
                self._set_aside(part, "a record is nested too deeply")
            if self._work > STEP_SIZE:
                yield self._next_step()

    def _add_if_ordinary(self, entries: list[Any]) -> bool:
        """Do as `_read_entry` would, but a column at a time, if each entry has only a time and a sound record."""
        if self._group:
            return False
        try:
            stamps, records = zip(*entries, strict=True)
            if isinstance(stamps[0], list | tuple):
                stamps, metadata = zip(*stamps, strict=True)
                if any(metadata):
                    return False
            times, events = read_times(stamps), list(map(to_json, records))
        except (TypeError, ValueError, RecursionError):
            return False
        if not times or set(map(type, records)) != {dict} or max(map(len, events)) > self._limits.max_event:
            return False
        self._add_rows(Rows(events, times, self._message.tag), sum(map(len, events)))
        return True

    def _read_entry(self, entry: Any) -> None:
        if type(entry) is not list or len(entry) != 2 or type(entry[1]) is not dict:
            self._set_aside(to_json(entry), "an entry is not a time and a map")
            return
        (stamp, record), metadata = entry, None
        if type(stamp) is list and len(stamp) == 2:
            stamp, metadata = stamp
        time = read_time(stamp)
        if time in (GROUP_START, GROUP_END):
            self._group = {"group": Raw(to_json(record))} if time == GROUP_START and record else {}
            self._count(TIME_SIZE)
            return
        described = None
        if metadata or self._group:
            if type(metadata := metadata or {}) is not dict:
                self._set_aside(to_json(entry), "an entry's metadata is not a map")
                return
            described = Raw(to_json(self._group | metadata))
            if len(described) > MAX_METADATA:
                self._count(len(described))
                self._set_aside(to_json(entry), f"an entry's metadata is larger than {format_size(MAX_METADATA)}")
                return
        if len(event := to_json(record)) > self._limits.max_event:
            self._set_too_large_aside(event, time, described)
        else:
            self._add(event, time, described, "")

    def _add(self, event: bytes, time: int | None, metadata: Raw | None, reason: str) -> None:
        self._add_rows(Rows((event,), (time,), self._message.tag, metadata, reason), len(event) + len(metadata or b""))

    def _add_rows(self, rows: Rows, size: int) -> None:
        count = len(rows.events)
        self._count(size := size + count * TIME_SIZE)
        # The tag is stored for each event only where tags are mixed, so it does not count towards the limit.
        self._work += (tags := count * len(self._message.tag or ""))
        self._collector.add(rows, size + tags + count * ROW_COST)

    def _count(self, size: int) -> None:
        """Every entry counts towards the message's limit, even one that is not stored."""
        self._work += size
        self._stored_size += size
        if self._stored_size > (limit := self._limits.max_message):
            raise _Unusable(f"it is larger than max_message ({format_size(limit)}) as JSON with times and metadata")

    def _set_too_large_aside(
        self, data: bytes | memoryview, time: int | None = None, metadata: Raw | None = None
    ) -> None:
        reason = f"a record is larger than max_event ({format_size(self._limits.max_event)})"
        self._set_aside(data, reason, "max_event", time, metadata)

    def _set_aside(
        self,
        data: bytes | memoryview,
        reason: str,
        kind: str = "invalid",
        time: int | None = None,
        metadata: Raw | None = None,
    ) -> None:
        """Keep invalid input as a dead letter, or else refuse it or drop it."""
        largest = self._limits.largest_letter
        if len(data) <= largest:
            self._add(bytes(data), time, metadata, reason)
        elif self._message.ack:
            too_large = f"it is too large for a dead letter ({format_size(largest)})"
            remedy = too_large if largest else "on_invalid: dead_letter would keep it, and take the rest"
            raise _Refused(f"{reason}. That was not acknowledged, so the sender may repeat it for ever; {remedy}")
        else:
            self._count(TIME_SIZE)
            self.dropped[kind, reason] += 1
            self.dropped_bytes[kind, reason] += len(data)
