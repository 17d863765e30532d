"""Between a program's values and blocks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice, repeat
from typing import Any, TypeAlias

import msgspec
import pydantic

from sharedpq.base.errors import ConfigError
from sharedpq.base.units import format_size
from sharedpq.format.block import Block, size_of
from sharedpq.queue.settings import MAX_EVENT

Value: TypeAlias = object  # Bytes and text are stored as they are, and anything else as JSON.
_PLAIN = bytes, bytearray, memoryview, str
BLOCK_EVENTS = 512


class Event(msgspec.Struct, frozen=True, gc=False):
    data: bytes
    time: float  # Of intake: seconds since the epoch, on the store's clock.
    id: str  # The same each time that this event is handed out.

    def json(self) -> Any:
        """Return the event's value, or raise ValueError if it is not JSON."""
        return msgspec.json.decode(self.data)


class DeadLetter(Event, frozen=True, gc=False):
    reason: str


def events_of(blocks: Iterable[Block]) -> list[Event]:
    events: list[Event] = []
    for block in blocks:
        events += map(Event, block.events(), repeat(block.time), block.ids())
    return events


def letters_of(blocks: Iterable[Block]) -> list[DeadLetter]:
    return [DeadLetter(x.data, x.time, x.id, block.reason) for block in blocks for x in events_of([block])]


def blocks_of(values: Sequence[Value]) -> list[Block]:
    if set(map(type, values)) == {bytes}:
        return [_frame(values, is_json=False)]  # type: ignore[arg-type]
    groups = groupby(values, key=lambda value: not isinstance(value, _PLAIN))
    return [_frame([_encode(value) for value in group], is_json=is_json) for is_json, group in groups]


def parts_of(values: Iterable[Value], size: int) -> Iterator[list[Block]]:
    """Encode the values in parts of about `size` bytes, so that a long iterable need not fit in memory."""
    if isinstance(values, (*_PLAIN, Mapping, pydantic.BaseModel)):
        raise TypeError(f"this takes many events, such as a list; use put for one {type(values).__name__}, or wrap it")
    return _parts(iter(values), size)


def _parts(source: Iterator[Value], size: int) -> Iterator[list[Block]]:
    part: list[Block] = []
    used, step = 0, 8
    while some := list(islice(source, step)):
        part += (blocks := blocks_of(some))
        used += (added := size_of(blocks))
        step = max(1, min(BLOCK_EVENTS, size * len(some) // added))
        if used >= size:
            yield part
            part, used = [], 0
    if part:
        yield part


def _frame(events: Sequence[bytes], *, is_json: bool) -> Block:
    block = Block.of(events, is_json=is_json)
    if len(block.data) > MAX_EVENT and (size := max(map(len, events))) > MAX_EVENT:
        raise ConfigError(f"an event of {format_size(size)} is over the limit of {format_size(MAX_EVENT)}")
    return block


def _encode(value: object) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return value.encode()
    return _ENCODER.encode(value)


def _encode_model(value: object) -> msgspec.Raw:
    if isinstance(value, pydantic.BaseModel):
        return msgspec.Raw(value.model_dump_json())
    raise TypeError(f"an event is bytes, a str, or a value that JSON can hold, not {type(value).__name__}")


_ENCODER = msgspec.json.Encoder(enc_hook=_encode_model)
