"""Msgpack's values as JSON and as times. docs/protocols/fluent.md lists what becomes of those that JSON lacks."""

import math
import re
import struct
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import msgpack
import msgspec
from msgspec.msgpack import Decoder, Ext

from sharedpq.routing.times import LATEST, NANOS, parse_time, rfc_3339

GROUP_START, GROUP_END = -1, -2  # Fluent Bit gives these times to the entries that enclose a group of records.
_MARKERS = {-1: GROUP_START, -2: GROUP_END, 2**32 - 1: GROUP_START, 2**32 - 2: GROUP_END}
_FIRST_MARKER = 2**32 - 2
_EVENT_TIME = struct.Struct(">II")
_STRINGS_ARE = "backslashreplace"
# A float with every bit of its exponent set. Other bytes can look the same, which costs only time.
_MAYBE_NOT_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]"), re.compile(rb"\xca[\x7f\xff][\x80-\xff]")


def _plain_record(depth: int) -> Any:
    """Return the type of a map that holds only what JSON has. The library takes no recursive type of this kind."""
    finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
    value: Any = str | int | finite | bool | None
    scalar = value
    for _ in range(depth):
        value = scalar | list[value] | dict[str, value]
    return dict[str, value]


def as_text(data: bytes) -> str:
    return data.decode(errors=_STRINGS_ARE)


def unpack_plain(data: bytes) -> list[Any]:
    """Return an array's entries in half the time of `unpack`, or none unless all are plain times and records.

    They have tuples where `unpack` gives lists, and msgpack's own timestamps are left as extensions.
    """
    try:
        return _PLAIN_ENTRIES.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        return []


def unpack(data: bytes | memoryview) -> Any:
    """Return a value that `to_json` can take, or raise ValueError. It needs up to 130 bytes for each value inside."""
    if not (_MAYBE_NOT_FINITE[0].search(data) or _MAYBE_NOT_FINITE[1].search(data)):
        try:
            # This fails on bin and on a key that is no string. Without those, no value needs a look from Python.
            return msgpack.unpackb(data, ext_hook=Ext, unicode_errors=_STRINGS_ARE, max_bin_len=0)
        except ValueError:
            pass
    return msgpack.unpackb(
        data,
        ext_hook=Ext,
        unicode_errors=_STRINGS_ARE,
        strict_map_key=False,
        list_hook=lambda values: [_plain(value) for value in values],
        object_pairs_hook=lambda pairs: {_key(key): _plain(value) for key, value in pairs},
    )


def read_time(value: object) -> int | None:
    """Return nanoseconds since 1970, GROUP_START, GROUP_END, or None if the value is no time."""
    if type(value) is Ext:
        if value.code or len(data := bytes(value.data)) != _EVENT_TIME.size:
            return None
        seconds, nanos = _EVENT_TIME.unpack(data)
        return _MARKERS[seconds] if seconds >= _FIRST_MARKER else seconds * NANOS + nanos or None
    if type(value) is int and 0 < value < _FIRST_MARKER:
        return value * NANOS
    if isinstance(value, int | float):
        return _MARKERS.get(value) or parse_time(repr(value).encode())  # type: ignore[arg-type]
    if isinstance(value, msgpack.Timestamp):
        return time if 0 < (time := value.to_unix_nano()) <= LATEST else None
    return None


def read_times(values: Sequence[Any]) -> list[int]:
    """Return what `read_time` does for each value, or nothing unless all are times."""
    if set(map(type, values)) == {Ext}:
        parts = [value.data for value in values if not value.code]
        if len(parts) < len(values) or set(map(len, parts)) != {_EVENT_TIME.size}:
            return []
        times = [seconds * NANOS + nanos for seconds, nanos in _EVENT_TIME.iter_unpack(b"".join(parts))]
        return times if min(times) > 0 and max(times) < _FIRST_MARKER * NANOS else []
    times = [read_time(value) or 0 for value in values]
    return times if min(times) > 0 else []


def _plain(value: object) -> object:
    if type(value) is bytes:
        return as_text(value)
    if type(value) is float and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def _key(key: object) -> str:
    if isinstance(key, list | dict):  # Each level of such keys would double the quotes' escapes.
        raise ValueError("a key is a map or an array")
    return key if isinstance(key := _plain(key), str) else to_json(key).decode()


def _extension(value: Ext | msgpack.Timestamp) -> object:
    if (time := read_time(value)) and time > 0:
        return rfc_3339(time)
    code, data = (value.code, value.data) if isinstance(value, Ext) else (-1, value.to_bytes())
    return {"ext": code, "base64": data}


_Time = Ext | int | float
_Stamp = _Time | tuple[_Time, Annotated[dict[str, None], msgspec.Meta(max_length=0)]]
_Record: Any = _plain_record(depth=6)
_PLAIN_ENTRIES: Decoder[list[Any]] = Decoder(list[tuple[_Stamp, _Record]])
to_json = msgspec.json.Encoder(enc_hook=_extension).encode
