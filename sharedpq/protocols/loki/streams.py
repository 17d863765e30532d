"""From stored events to Loki's entries: the tenant, the labels and the time of each."""

import functools
import itertools
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from sharedpq.base.text import cut_to_bytes
from sharedpq.format.block import Block
from sharedpq.payload.attributes import read_attributes
from sharedpq.payload.formats import added_fields, json_objects
from sharedpq.payload.json_objects import MALFORMED
from sharedpq.payload.known import EVENT_TIME, known, known_json
from sharedpq.protocols.loki.labels import LABELS, MAX_TENANT, METADATA, TENANT, clean_name, clean_tenant, format_labels
from sharedpq.routing.fields import Fields
from sharedpq.routing.templates import Template

MAX_LABEL_VALUE = 2048  # Bytes, which is Loki's default limit.
MILLISECOND = 10**6
DEFAULT_JOB = "sharedpq"
_PAIRS = msgspec.json.Decoder(dict[str, str])

# The time, the event's number in its batch, the line, and any metadata as JSON. Entries sort by time.
Entry = tuple[int, int, bytes, bytes | None]
Streams = dict[bytes, list[Entry]]  # By the text of their labels. Each is sorted, and none is empty.


class _Bounded:
    """A template with a limit. Its values are cut first, so that a long one cannot push out the text after it."""

    def __init__(self, text: str, limit: int, clean: Callable[[str], str] = str) -> None:
        self._template, self._limit, self._clean = Template(text), limit, clean
        literal, slots = re.subn(r"(?s)\{\{.*?\}\}", "", text)
        self._room = max(1, (limit - len(literal.encode())) // max(1, slots))

    def fill(self, fields: Fields) -> list[str]:
        texts = self._template.fill(fields, lambda value: cut_to_bytes(self._clean(value), self._room))
        final = {text: cut_to_bytes(self._clean(text), self._limit) for text in set(texts)}
        return list(map(final.__getitem__, texts))


class Addresser:
    """Sorts events into tenants and streams. It remembers nothing from one batch to the next."""

    def __init__(self, labels: Mapping[str, str], tenant: str | None, time_field: str | None) -> None:
        """With no `tenant`, each event goes to its own. The empty tenant stands for a push without the header."""
        self._labels = {name: _Bounded(text, MAX_LABEL_VALUE) for name, text in labels.items()}
        self._tenant = None if tenant is None else _Bounded(tenant, MAX_TENANT, clean_tenant)
        self._time_field = time_field

    def sort(self, blocks: Sequence[Block]) -> dict[str, Streams]:
        tenants: defaultdict[str, Streams] = defaultdict(dict)
        start = 0
        for block in blocks:
            self._sort_block(block, start, tenants)
            start += block.count
        for streams in tenants.values():
            for stream in streams.values():
                stream.sort()
        return tenants

    def _sort_block(self, block: Block, start: int, tenants: defaultdict[str, Streams]) -> None:
        fields, nothing = Fields(block, self._time_field), [None] * block.count
        own_labels = known_json(block, LABELS)
        source = str(read_attributes(block.attributes).get("source") or "")
        times = _times(fields, is_from_loki=own_labels is not None)
        numbers = range(start, start + block.count)
        entries = zip(times, numbers, _lines(block), known_json(block, METADATA) or nothing, strict=True)
        # These decide each event's stream: its tenant, its own labels, and each template's text.
        columns: list[Sequence[Any]] = [
            self._tenant.fill(fields) if self._tenant else known(block, TENANT, str),
            own_labels or nothing,
            *(template.fill(fields) for template in self._labels.values()),
        ]

        def stream_of(tenant: str | None, own: bytes | None, *filled: str) -> list[Entry]:
            return tenants[clean_tenant(tenant or "")].setdefault(self._label_text(source, own, filled), [])

        if all(column.count(column[0]) == block.count for column in columns):
            stream_of(*(column[0] for column in columns)).extend(entries)
        else:
            for stream, entry in zip(map(functools.cache(stream_of), *columns), entries, strict=True):
                stream.append(entry)

    def _label_text(self, source: str, own: bytes | None, filled: Sequence[str]) -> bytes:
        """To Loki, a label with an empty value is no label."""
        labels = {clean_name(name): value for name, value in pairs_in(own).items() if value}
        labels.update((name, value) for name, value in zip(self._labels, filled, strict=True) if value)
        return format_labels(labels or {"job": DEFAULT_JOB} | ({"source": source} if source else {}))


def pairs_in(stored: bytes | None) -> dict[str, str]:
    try:
        return _PAIRS.decode(stored) if stored and stored != b"null" else {}
    except MALFORMED:
        return {}


def _lines(block: Block) -> list[bytes]:
    """A line is the event's bytes, unless its sender's header asked for fields to be added to it."""
    return json_objects(block) if added_fields(block) else block.events()


def _times(fields: Fields, *, is_from_loki: bool) -> list[int]:
    """Return times that keep equal lines apart, since Loki silently drops a line that it has with the same time.

    A time in whole milliseconds gets nanoseconds from the event's id, which are the same each time it is sent.
    A time that came in a push stays as it is.
    """
    block, times = fields.block, fields.times()
    pushed = known(block, EVENT_TIME, int) if is_from_loki else [None] * block.count
    if times == pushed:
        return times
    assert block.origin
    numbers: Iterable[int] = itertools.count(_number(*block.origin))
    if block.has_id_column:
        numbers = (_number(prefix, int(number)) for prefix, _, number in (id.rpartition("-") for id in block.ids()))
    return [
        time if time % MILLISECOND or time == own else time + number % MILLISECOND
        for time, own, number in zip(times, pushed, numbers, strict=False)
    ]


def _number(prefix: str, number: int) -> int:
    return zlib.crc32(prefix.encode()) + number
