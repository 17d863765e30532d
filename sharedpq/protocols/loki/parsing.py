"""Reading the body of a push, in JSON or in protobuf."""

import json
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import msgspec
from google.protobuf.message import DecodeError
from msgspec import UNSET, Raw, UnsetType

from sharedpq.base.text import printable
from sharedpq.base.units import format_size
from sharedpq.payload.json_objects import MALFORMED, is_utf8, without_lone_surrogates
from sharedpq.payload.lines import BadInput, TooLarge
from sharedpq.protocols.loki.entries import MAX_LABELS, MAX_METADATA, Entries
from sharedpq.protocols.loki.labels import NAME, parse_labels
from sharedpq.protocols.loki.messages import CheckedPush, MergedPush, MergedTimestamp
from sharedpq.routing.times import LATEST, NANOS, parse_time

Line = TypeVar("Line", str, Raw)
MAX_ITEMS = 1_000_000
BYTE_COST, ITEM_COST = 6, 200  # The memory that parsing needs for each byte of a body, and for each item in it.
FEW_ENTRIES = 8  # A stream with no more is read sooner an entry at a time.
TIMESTAMP_SIZE = 12  # The most bytes that a sound one needs in protobuf.
MAX_ESCAPING = 6  # A character may be written in this many bytes.
# Each stream, entry and pair has one of these bytes. In protobuf those are their tags, and the NUL that ends a tag
# which is written longer than it need be.
_JSON_MARKS, _PROTOBUF_MARKS = (b"[", b"{"), (b"\x0a", b"\x12", b"\x1a", b"\x00")
_NOTHING = Raw(b"null")


class _Value(msgspec.Struct, Generic[Line], array_like=True, forbid_unknown_fields=True, gc=False):
    time: str | int | float
    line: Line
    metadata: Raw = _NOTHING


class _OldEntry(msgspec.Struct, Generic[Line], gc=False):
    ts: str
    line: Line


class _Stream(msgspec.Struct, Generic[Line], gc=False):
    stream: Raw = _NOTHING
    values: list[_Value[Line]] | UnsetType | None = UNSET
    labels: str = "{}"  # These two are the form that /api/prom/push had.
    entries: list[_OldEntry[Line]] | UnsetType | None = UNSET


class _Push(msgspec.Struct, Generic[Line], gc=False):
    streams: list[_Stream[Line]]


_PUSH, _PUSH_OF_ANY_BYTES = msgspec.json.Decoder(_Push[str]), msgspec.json.Decoder(_Push[Raw])
_PAIRS = msgspec.json.Decoder(dict[str, str] | None)
_RAW_PAIRS = msgspec.json.Decoder(dict[str, Raw])


def parsing_cost(body: bytes, *, is_json: bool) -> int:
    """Return the most memory that reading a body needs. Raise TooLarge if it may have too many items."""
    marks = _JSON_MARKS if is_json else _PROTOBUF_MARKS
    # As in `count_lines`, `replace` is the quickest way to count. It stops once the answer is sure to be too many.
    items = sum(len(body) - len(body.replace(mark, b"", MAX_ITEMS + 1)) for mark in marks)
    if items > MAX_ITEMS:
        raise TooLarge("the push has too many streams, entries and fields; send smaller ones")
    return BYTE_COST * len(body) + ITEM_COST * items


def read_protobuf(body: bytes, entries: Entries) -> None:
    try:
        streams, merged = CheckedPush.FromString(body).streams, MergedPush.FromString(body).streams
    except DecodeError:
        raise BadInput("the body is not a Loki push in protobuf") from None
    if body and not streams:
        raise BadInput("the body is protobuf, but has no streams")
    label_sets, add = _LabelSets(parse_labels), entries.add
    for number, stream in enumerate(streams):
        (labels, fault), listed = label_sets[stream.labels], stream.entries
        may_be_ordinary = len(listed) > FEW_ENTRIES and not fault
        if may_be_ordinary and _add_if_ordinary(entries, stream, merged[number].entries, labels):
            continue
        for entry in listed:
            if fault:
                entries.blame_next(fault)
            timestamp, pairs = entry.timestamp, entry.metadata
            time = timestamp.seconds * NANOS + timestamp.nanos
            metadata = _metadata(entries, _pairs_in_protobuf, pairs) if pairs else None
            add(entry.line, time if 0 < time <= LATEST else _odd_time(entries, time), labels, metadata)


def read_json(body: bytes, entries: Entries) -> None:
    streams, to_bytes = _decode(body)
    label_sets, old_label_sets, add = _LabelSets(_pairs_in_json), _LabelSets(parse_labels), entries.add
    for stream in streams:
        if stream.values is UNSET and stream.entries is UNSET:
            raise BadInput('a stream has no "values"')
        is_old = stream.stream is _NOTHING
        labels, fault = old_label_sets[stream.labels.encode()] if is_old else label_sets[bytes(stream.stream)]
        for value in _values(stream) if stream.entries else stream.values or ():
            if fault:
                entries.blame_next(fault)
            text = value.time
            is_number = isinstance(text, str) and len(text) < 20 and text.isascii() and text.isdigit()
            time = int(text) if is_number else -1
            pairs = value.metadata
            metadata = None if pairs is _NOTHING else _metadata(entries, _pairs_in_json, bytes(pairs))
            add(to_bytes(value.line), time if 0 < time <= LATEST else _odd_time(entries, time, text), labels, metadata)


class _LabelSets(dict[bytes, tuple[Raw | None, BadInput | None]]):
    """One push's label sets by their text, which senders repeat a lot: as JSON if possible, and with any fault."""

    def __init__(self, parse: Callable[[bytes], dict[str, str]]) -> None:
        self._parse = parse

    def __missing__(self, text: bytes) -> tuple[Raw | None, BadInput | None]:
        try:
            _check_size(len(text) // MAX_ESCAPING, MAX_LABELS, "a stream's labels are")
            labels = msgspec.json.encode(pairs := self._parse(text), order="sorted")
            _check_size(len(labels), MAX_LABELS, "a stream's labels are")
            self[text] = Raw(labels), None if all(map(NAME.fullmatch, pairs)) else _bad_name(text)
        except BadInput as error:
            self[text] = None, type(error)(str(error))  # A copy has no traceback, which would hold the body.
        return self[text]


def _add_if_ordinary(entries: Entries, stream: Any, merged: Any, labels: Raw | None) -> bool:
    """Add a stream's entries all at once, if each has a sound line and time, and nothing else."""
    if merged.metadata or not stream.IsInitialized():
        return False
    count, written = len(stream.entries), b"".join(merged.timestamps[:])
    if len(written) > count * TIMESTAMP_SIZE:  # Read as lists, it could need more memory than was charged.
        return False
    try:
        stamps = MergedTimestamp.FromString(written)
    except DecodeError:  # A list may be packed, so this reads some fields that are otherwise skipped as unknown.
        return False
    # No entry lacks a part. So if the totals are right, each has exactly one, and the lists are in step.
    if not len(merged.lines) == len(stamps.seconds) == len(stamps.nanos) == count:
        return False
    times = [seconds * NANOS + nanos for seconds, nanos in zip(stamps.seconds[:], stamps.nanos[:], strict=True)]
    return entries.add_if_sound(merged.lines[:], times, labels)


def _decode(body: bytes) -> tuple[list[_Stream[Any]], Callable[[Any], bytes]]:
    """Return the streams, and what gives a line's bytes. Like Loki, this takes strings that are not Unicode."""
    try:
        try:
            return _PUSH.decode(body).streams, str.encode
        except MALFORMED:
            if (mended := without_lone_surrogates(body)) == body and is_utf8(body):
                raise
        return _PUSH_OF_ANY_BYTES.decode(mended).streams, _bytes_of
    except MALFORMED as error:
        raise BadInput(f"the body is not a Loki push in JSON: {printable(str(error), 200)}") from None


def _bytes_of(line: Raw) -> bytes:
    text = bytes(line).decode(errors="surrogateescape")
    if not text.startswith('"'):
        raise BadInput("the body is not a Loki push in JSON: a line is not a string")
    return str(json.loads(text)).encode(errors="surrogateescape")


def _values(stream: _Stream[Any]) -> Iterator[_Value[Any]]:
    yield from stream.values or ()
    for entry in stream.entries or ():
        yield _Value(str(parse_time(msgspec.json.encode(entry.ts)) or entry.ts), entry.line)


def _odd_time(entries: Entries, time: int, written: object = None) -> int | None:
    """Return that the entry has no time. That is no fault if it is 0, which is what protobuf makes of none."""
    if time:
        shown = printable(repr(time if written is None else written), 40)
        entries.blame_next(BadInput(f"a time is not in nanoseconds since 1970, or in JSON not a string: {shown}"))
    return None


def _metadata(entries: Entries, read: Callable[[Any], dict[str, str]], written: Any) -> Raw | None:
    try:
        metadata = msgspec.json.encode(pairs := read(written))
        _check_size(len(metadata), MAX_METADATA, "an entry's metadata is")
    except BadInput as error:
        entries.blame_next(error)
        return None
    return Raw(metadata) if pairs else None


def _pairs_in_protobuf(pairs: Any) -> dict[str, str]:
    return {pair.name.decode(errors="replace"): pair.value.decode(errors="replace") for pair in pairs}


def _pairs_in_json(text: bytes) -> dict[str, str]:
    """A value that is not a string is kept as its JSON, and one that is null is left out."""
    _check_size(len(text) // MAX_ESCAPING, MAX_METADATA, "an entry's metadata is")
    try:
        return _PAIRS.decode(text) or {}
    except MALFORMED:
        pass
    try:
        values = {name: bytes(raw).decode() for name, raw in _RAW_PAIRS.decode(text.decode(errors="replace")).items()}
    except MALFORMED:
        raise BadInput(
            f"labels or metadata are not an object: {printable(text.decode(errors='replace'), 200)}"
        ) from None
    return {name: json.loads(x) if x.startswith('"') else x for name, x in values.items() if x != "null"}


def _bad_name(text: bytes) -> BadInput:
    shown = printable(text.decode(errors="replace"), 200)
    return BadInput(f"the labels are not valid, since a name is not like {NAME.pattern}: {shown}")


def _check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise TooLarge(f"{what} larger than {format_size(limit)}")
