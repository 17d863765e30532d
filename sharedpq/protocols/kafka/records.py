"""Between Kafka's records and blocks. The event is a record's value, and the rest of the record is in columns."""

import base64
import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

from confluent_kafka import Message
from msgspec.structs import replace

from sharedpq.base.units import format_size
from sharedpq.format.block import BLOCK_SIZE, ID_COLUMN, MAX_COLUMN_BYTES, Block
from sharedpq.payload.json_objects import is_utf8
from sharedpq.payload.known import EVENT_TIME, annotate, known, known_json
from sharedpq.payload.lines import TooLarge
from sharedpq.payload.places import place_prefix
from sharedpq.protocols.kafka.settings import MAX_TOPIC, NOT_IN_TOPIC
from sharedpq.routing.fields import Fields
from sharedpq.routing.templates import Template

ID_HEADER = "sharedpq-id"
MILLISECOND = 1_000_000
_UNREADABLE = object()
# For a name that is not UTF-8, the client returns a result and also sets an error. Only a call from C is sure to
# notice that. Once Python has optimised a plain call, the error surfaces at some later line instead.
_read_headers = operator.methodcaller("headers")
Headers = list[tuple[str, str | bytes | None]]


class Reading(NamedTuple):
    """What a source needs to know to make blocks."""

    source: str
    cluster: str
    max_event: int


def blocks_of(records: Sequence[Message], reading: Reading) -> list[Block]:
    """Return the records in order. One that cannot be an event has a `reason`, since Kafka has no way to refuse it."""
    return _sorted_out(records, list(map(_headers_of, records)), reading)


def _headers_of(record: Message) -> object:
    """Call this only once for a record. After a name that is not UTF-8, a second call crashes the process."""
    try:
        return _read_headers(record)
    except (UnicodeError, SystemError):
        return _UNREADABLE


def _sorted_out(records: Sequence[Message], headers: list[object], reading: Reading) -> list[Block]:
    values = [record.value() for record in records]
    if max(len(value or b"") for value in values) <= reading.max_event and _UNREADABLE not in headers:
        with contextlib.suppress(TooLarge):
            return _blocks(records, values, reading, _keys_and_headers(records, headers))
    if not (half := len(records) // 2):
        return _dead_letter(records[0], headers[0], reading)
    return _sorted_out(records[:half], headers[:half], reading) + _sorted_out(records[half:], headers[half:], reading)


def _dead_letter(record: Message, headers: object, reading: Reading) -> list[Block]:
    place = f"the record in {record.topic()} [{record.partition()}] at offset {record.offset()}"
    if headers is _UNREADABLE:
        headers, reason = None, f"a header of {place} has a name that is not UTF-8; its headers are not kept"
    else:
        reason = f"the record is larger than max_event ({format_size(reading.max_event)})"
    try:
        blocks = _blocks([record], [record.value()], reading, _keys_and_headers([record], [headers]))
    except TooLarge:
        blocks = _blocks([record], [record.value()], reading, {})
        reason = f"the key and headers of {place} pass {format_size(MAX_COLUMN_BYTES)}, and are not kept"
    return [replace(block, reason=reason) for block in blocks]


def _keys_and_headers(records: Sequence[Message], headers: list[object]) -> dict[str, Sequence[object]]:
    """A key is text, so that `$key` can match it. One that is not UTF-8 has a column of its own."""
    keys = [record.key() for record in records]
    columns: dict[str, Sequence[object]] = {"headers": headers}
    if keys.count(None) < len(keys):
        columns["key"] = texts = [key.decode() if key is not None and is_utf8(key) else None for key in keys]
        columns["key_base64"] = [
            base64.b64encode(key).decode() if key and text is None else None
            for key, text in zip(keys, texts, strict=True)
        ]
    return columns


def _blocks(
    records: Sequence[Message], values: list[bytes | None], reading: Reading, more: dict[str, Sequence[object]]
) -> list[Block]:
    topics, times = [record.topic() for record in records], [record.timestamp()[1] for record in records]
    # The time is part of a place, because a topic that is deleted and made again has the same offsets.
    prefix = functools.cache(functools.partial(place_prefix, "kafka", reading.cluster))
    places = zip(records, topics, times, strict=True)
    columns: dict[str, Sequence[object]] = {
        ID_COLUMN: [f"{prefix(topic, record.partition(), time)}{record.offset()}" for record, topic, time in places],
        EVENT_TIME: [time * MILLISECOND if time > 0 else None for time in times],
        "topic": topics,
        "tombstone": [value is None or None for value in values],
    }
    blocks = list(Block.of([value or b"" for value in values]).chunks(BLOCK_SIZE))
    return annotate(blocks, reading.source, None, each=columns | more)


class Record(NamedTuple):
    topic: str
    value: bytes | None
    key: bytes | None
    timestamp: int  # In milliseconds.
    headers: Headers


class RecordMaker:
    def __init__(self, topic: str, key: str | None, time_field: str | None) -> None:
        self._topic, self._key, self._time_field = Template(topic), Template(key) if key else None, time_field

    def records(self, blocks: Sequence[Block]) -> list[Record]:
        return [record for block in blocks for record in self._records(block)]

    def _records(self, block: Block) -> Iterator[Record]:
        fields, is_from_kafka = Fields(block, self._time_field), known_json(block, "topic") is not None
        topics = [name[:MAX_TOPIC] for name in self._topic.fill(fields, functools.partial(NOT_IN_TOPIC.sub, "_"))]
        values: Sequence[bytes | None] = block.events()
        headers: list[Headers] = [[(ID_HEADER, id.encode())] for id in block.ids()]
        if is_from_kafka:
            tombstones = known(block, "tombstone", bool)
            values = [value or (None if is_dead else b"") for value, is_dead in zip(values, tombstones, strict=True)]
            for own, brought in zip(headers, known(block, "headers", list[tuple[str, bytes | None]]), strict=True):
                own[:0] = [header for header in brought or () if header[0] != ID_HEADER]
        keys = self._keys(fields) if self._key or is_from_kafka else repeat(None)
        return map(Record, topics, values, keys, [time // MILLISECOND for time in fields.times()], headers)

    def _keys(self, fields: Fields) -> list[bytes | None]:
        if self._key:
            return [text.encode(errors="replace") or None for text in self._key.fill(fields)]
        pairs = zip(known(fields.block, "key", str), known(fields.block, "key_base64", bytes), strict=True)
        return [binary if text is None else text.encode() for text, binary in pairs]
