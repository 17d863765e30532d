"""Telling whether bytes are JSON objects, without building them."""

import re

import msgspec

MALFORMED = (msgspec.DecodeError, RecursionError, UnicodeError)
# `object_lines` puts this at each line's end. It is valid JSON only between top-level values: two values in a row
# cannot be inside an array or object, and a line feed cannot be inside a string. So no value can span lines.
_FENCE = b"\nnull null\n"
_ESCAPE = re.compile(rb"\\(?:u(?:d[89ab]..\\ud[c-f]..|(d[89a-f]..))|.)", re.IGNORECASE)


class AnyObject(msgspec.Struct, gc=False):
    """Decodes any JSON object, and keeps nothing of it."""


_DECODER = msgspec.json.Decoder(AnyObject | None)


def is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def is_object(event: bytes) -> bool:
    return event.lstrip()[:1] == b"{" and len(_values(event)) == 1


def object_lines(lines: bytes) -> int:
    """Return the number of lines if each is exactly one JSON object, and otherwise 0."""
    if not (lines.startswith(b"{") and lines.endswith(b"}\n")):
        return 0
    fenced = lines.replace(b"\n", _FENCE)
    count, values = (len(fenced) - len(lines)) // (len(_FENCE) - 1), _values(fenced)
    # Each line must give an object and then the fence's two nulls. A blank line or a line of two values breaks that.
    return count if len(values) == 3 * count and all(values[::3]) else 0


def mask_surrogates(data: bytes) -> bytes:
    """Hide escaped surrogates, keeping the length. JSON allows half of a pair, but the decoder refuses it."""
    for start in (b"\\ud", b"\\uD"):
        data = data.replace(start, b"\\u0")
    return data


def without_lone_surrogates(text: bytes) -> bytes:
    """Like `mask_surrogates`, for text that will be used: only a half with no partner is replaced, by U+FFFD."""
    if b"\\ud" not in text and b"\\uD" not in text:
        return text
    return _ESCAPE.sub(lambda match: rb"\ufffd" if match[1] else match[0], text)


def _values(data: bytes) -> list[AnyObject | None]:
    try:
        return _DECODER.decode_lines(data) if is_utf8(data) else []
    except MALFORMED:
        return [] if (masked := mask_surrogates(data)) == data else _values(masked)
