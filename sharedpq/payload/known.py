"""What a protocol knows of its events besides their text, such as their time, index or labels.

A value that holds for a whole block is one of its attributes. Any other is in a column, with a line for each event.
docs/format.md lists the names.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from sharedpq.base.units import KB, format_size
from sharedpq.format.block import ID_COLUMN, MAX_COLUMN_BYTES, Block
from sharedpq.payload.attributes import attributes, read_attributes
from sharedpq.payload.json_objects import MALFORMED
from sharedpq.payload.lines import TooLarge

T = TypeVar("T")
EVENT_TIME = "event_time"  # In nanoseconds since 1970.
# As attributes, these would keep small requests from sharing a block.
ALWAYS_COLUMNS = (EVENT_TIME, ID_COLUMN, "document_id")
LONGEST_SHARED = KB  # A longer value stays in its column, so that the attributes never pass their limit by chance.
_ENCODER = msgspec.json.Encoder()


def annotate(
    blocks: Sequence[Block],
    source: str,
    peer: str | None,
    *,
    shared: Mapping[str, object] | None = None,
    each: Mapping[str, Sequence[object]] | None = None,
) -> list[Block]:
    """Give blocks their attributes and columns, and cut them to fit those.

    `shared` has values for all the events. `each` has lists, with a value or None for every event of all the blocks.
    This raises TooLarge if the former pass MAX_ATTRIBUTES, or if one event's own values pass MAX_COLUMN_BYTES.
    """
    annotated: list[Block] = []
    start = 0
    for block in blocks:
        common, columns = {name: value for name, value in (shared or {}).items() if value is not None}, {}
        for name, values in (each or {}).items():
            own = values[start : start + block.count]
            is_uniform = _is_uniform(own)
            if is_uniform and own[0] is None:
                continue
            if is_uniform and name not in ALWAYS_COLUMNS and len(_ENCODER.encode(own[0])) <= LONGEST_SHARED:
                common[name] = own[0]
            else:
                columns[name] = _ENCODER.encode_lines(own)
        annotated += _fitted(replace(block, attributes=attributes(source, peer, **common), columns=columns or None))
        start += block.count
    return annotated


def known(block: Block, name: str, kind: type[T]) -> list[T | None]:
    """Return a value for each event. It is None where the source knew none, or one that is not of this kind."""
    try:
        if block.columns and name in block.columns:
            values: list[T | None] = _decoder(kind).decode_lines(block.columns[name])  # type: ignore[arg-type]
            return values if len(values) == block.count else [None] * block.count
        value = read_attributes(block.attributes).get(name)
        return [None if value is None else msgspec.convert(value, kind)] * block.count
    except MALFORMED:
        return [None] * block.count


def known_json(block: Block, name: str) -> list[bytes] | None:
    """Return each event's value as JSON, which may be `null`, or None if the source knew it of no event."""
    if block.columns and name in block.columns:
        return block.columns[name].split(b"\n")[:-1]
    value = read_attributes(block.attributes).get(name)
    return None if value is None else [_ENCODER.encode(value)] * block.count


def _is_uniform(values: Sequence[object]) -> bool:
    """Python takes 1, 1.0 and true for equal, so maps with such values are compared as they are written."""
    if values.count(first := values[0]) < len(values):
        return False
    if not isinstance(first, dict) or all(isinstance(x, str) for x in first.values()):
        return True
    return _ENCODER.encode_lines(values) == _ENCODER.encode_lines([first]) * len(values)


@functools.cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind | None)


def _fitted(block: Block) -> Iterator[Block]:
    if (size := block.column_bytes) <= MAX_COLUMN_BYTES:
        yield block
    elif block.count == 1:
        raise TooLarge(f"an event's labels, metadata and id are larger than {format_size(MAX_COLUMN_BYTES)}")
    else:
        most = max(1, block.count * MAX_COLUMN_BYTES * 9 // (10 * size))
        for part in block.cut([min(most, left) for left in range(block.count, 0, -most)]):
            yield from _fitted(part)
