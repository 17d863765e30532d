"""From blocks to what a destination gets. Whole blocks are converted at once wherever their content allows."""

import base64
import functools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from sharedpq.base.settings import Choice
from sharedpq.format.block import Block, Framing
from sharedpq.payload.attributes import read_attributes
from sharedpq.payload.json_objects import MALFORMED, is_object, is_utf8, object_lines
from sharedpq.payload.json_text import one_line
from sharedpq.payload.rendering import Body, Render, pieces

Format = Annotated[Literal["ndjson", "json", "lines"], Choice]
CONTENT_TYPES = {"ndjson": "application/x-ndjson", "json": "application/json", "lines": "text/plain"}
_MAYBE_OBJECT = re.compile(rb"^[ \t\r]*\{", re.MULTILINE)
_KEYS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def render_body(blocks: Sequence[Block], format: str, id_field: str | None = None) -> Body:
    """Blocks that pass as they are stay whole, and so need no copy."""
    if format == "lines":
        return Body(blocks, raw_lines)
    lines = functools.partial(_with_ids, id_field=id_field) if id_field else json_lines
    if format == "json":
        return json_array(blocks, lambda block: lines(block)[:-1].replace(b"\n", b","))
    return Body(pieces(blocks) if id_field else _pieces_unless_ready(blocks), lines)


def _pieces_unless_ready(blocks: Sequence[Block]) -> Iterator[Block]:
    for block in blocks:
        if not added_fields(block) and _is_json_lines(block):
            yield replace(block, is_json=True)
        else:
            yield from pieces([block])


def _is_json_lines(block: Block) -> bool:
    return block.is_json or (block.framing is Framing.LINES and bool(object_lines(block.data)))


def json_array(blocks: Sequence[Block], elements: Render) -> Body:
    """`elements` returns a block's values with commas between them."""
    return Body(pieces(blocks), elements, start=b"[", between=b",", end=b"]")


def _with_ids(block: Block, id_field: str) -> bytes:
    key, pairs = msgspec.json.encode(id_field), zip(json_objects(block), block.ids(), strict=True)
    return b"".join([with_field(event, key, b'"%s"' % id.encode()) + b"\n" for event, id in pairs])


def raw_lines(block: Block) -> bytes:
    return block.data if block.framing is Framing.LINES else b"\n".join([*block.events(), b""])


def json_lines(block: Block) -> bytes:
    """Return each event as a line of JSON: as it is if it is JSON, and otherwise as a message."""
    if not (fields := added_fields(block)):
        return _json_lines(block)
    members = {key: b"%s:%s" % (msgspec.json.encode(key), msgspec.json.encode(value)) for key, value in fields.items()}
    every = b",".join(members.values())
    lines = []
    for event in _as_objects(_json_lines(block)):
        own = _keys_among(event, members)
        added = b",".join([member for key, member in members.items() if key not in own]) if own else every
        lines.append(_with_members(event, added) if added else event)
    return b"\n".join([*lines, b""])


def added_fields(block: Block) -> dict[str, object]:
    """Return what a sender's header asked to add to each event."""
    fields = read_attributes(block.attributes).get("fields")
    return fields if isinstance(fields, dict) else {}


def _keys_among(event: bytes, keys: Collection[str]) -> set[str]:
    try:
        return {key for key in _KEYS.decode(event) if key in keys}
    except MALFORMED:
        return {key for key in keys if msgspec.json.encode(key) in event}


def _json_lines(block: Block) -> bytes:
    data = block.data
    if _is_json_lines(block):
        return data
    if block.framing is Framing.LINES and is_utf8(data) and not (b"{" in data and _MAYBE_OBJECT.search(data)):
        # Encode the block as one string, then cut it at its line feeds. NUL stands in for an escaped backslash.
        text = msgspec.json.encode(data[:-1].decode()).replace(b"\\\\", b"\0")
        return b'{"message":%s}\n' % text.replace(b"\\n", b'"}\n{"message":"').replace(b"\0", b"\\\\")
    return b"".join([(one_line(event) if is_object(event) else _message(event)) + b"\n" for event in block.events()])


def json_objects(block: Block) -> list[bytes]:
    """Return each event as a JSON object. Another kind of JSON value becomes a message."""
    return _as_objects(json_lines(block))


def _as_objects(lines: bytes) -> list[bytes]:
    values = map(bytes.strip, lines.split(b"\n")[:-1])
    return [value if value.startswith(b"{") else b'{"message":%s}' % value for value in values]


def with_field(event: bytes, key: bytes, value: bytes) -> bytes:
    """Add an encoded key and value to an object, unless it has the key already."""
    if key in event and _keys_among(event, [msgspec.json.decode(key)]):
        return event
    return _with_members(event, b"%s:%s" % (key, value))


def _with_members(event: bytes, members: bytes) -> bytes:
    body = event[:-1].rstrip()
    return b"%s%s%s}" % (body, b"" if body == b"{" else b",", members)


def _message(event: bytes) -> bytes:
    fields = {"message": event.decode(errors="replace")}
    if not is_utf8(event):
        fields["message_base64"] = base64.b64encode(event).decode()
    return msgspec.json.encode(fields)
