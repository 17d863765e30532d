"""The envelopes of Splunk's HTTP Event Collector: checking those that arrive, and writing those that leave."""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from sharedpq.format.block import BLOCK_SIZE, Block, count_of, split
from sharedpq.payload import json_text
from sharedpq.payload.body import parse_json, parse_lines
from sharedpq.payload.formats import added_fields, json_objects
from sharedpq.payload.hec_envelopes import ENVELOPE_KEYS, METADATA, holds_envelopes, members_of, request_of
from sharedpq.payload.invalid import Sorter, sift_json
from sharedpq.payload.json_objects import MALFORMED, AnyObject, is_object, is_utf8
from sharedpq.payload.lines import BadInput, TooLarge
from sharedpq.routing.fields import Fields
from sharedpq.routing.templates import Template
from sharedpq.routing.times import NANOS

COLLECTOR = "/services/collector"
CHANNEL = "X-Splunk-Request-Channel"
NO_DATA, BAD_FORMAT, BAD_INDEX, NO_CHANNEL, NO_EVENT, BLANK_EVENT, NO_ACKS, BAD_FIELDS = 5, 6, 7, 10, 12, 13, 14, 15
MAX_NAME = 128  # Characters of one value in an index or a sourcetype.
EPOCH = re.compile(r"\d{1,19}(\.\d{1,18})?", re.ASCII)

_REASONS = {
    BAD_FORMAT: "the envelope is not an object",
    NO_EVENT: "the envelope has no event",
    BLANK_EVENT: "the envelope's event is blank",
    BAD_FIELDS: "the envelope's fields are not an object",
}
_WINDOW = BLOCK_SIZE * 3 // 4  # This leaves a block room for the line feeds, and for the envelope that crosses its end.
_EMPTY = (b"null", b'""')
_RAW_EMPTY = tuple(map(msgspec.Raw, _EMPTY))


class _Usual(msgspec.Struct, gc=False):
    """An envelope of this shape has no fault, unless its event is blank."""

    event: msgspec.Raw
    fields: AnyObject | None = None


_USUAL, _MEMBERS = msgspec.json.Decoder(_Usual), msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENCODER = msgspec.json.Encoder()


class Parsed(NamedTuple):
    blocks: list[Block]  # The events before the first bad one.
    code: int = 0  # What is wrong with the event after them.
    invalid: Sequence[Block] = ()  # If these are set apart, `blocks` has all the others.


def parse_events(body: bytes, max_event: int) -> Parsed:
    """Each envelope is kept whole, as one event. A body that is not JSON throughout raises BadInput."""
    blocks = _read(body, max_event)
    before = 0
    for block in blocks:
        for number, event in enumerate(() if _is_plainly_sound(block) else block.events(), before):
            if code := _fault(event):
                return Parsed(split(blocks, number)[0], code)
        before += block.count
    return Parsed(blocks)


def sift_events(body: bytes, max_event: int) -> Parsed:
    """Like `parse_events`, but set the invalid ones apart and go on."""
    try:
        blocks, invalid = _read(body, max_event), list[Block]()
    except BadInput:
        sifted = sift_json(body, max_event)
        blocks, invalid = sifted.blocks, list(sifted.invalid)
    sorter = Sorter()
    while blocks:
        block = blocks.pop(0)
        events = [] if _is_plainly_sound(block) else block.events()
        if reasons := {event: _REASONS[code] for event in set(events) if (code := _fault(event))}:
            for event in events:
                sorter.add(event, reasons.get(event, ""), is_json=block.is_json)
        else:
            sorter.add_sound(block)
    sifted = sorter.finish()
    return Parsed(sifted.blocks, invalid=[*invalid, *sifted.invalid])


def envelope_lines(fields: Fields, defaults: Mapping[str, Template], *, add_time: bool = True) -> bytes:
    """Return the envelopes, with LF between. Their own keys override the request's query, and that the defaults.

    Only a `time_field` overrides an envelope's own time.
    """
    block, request = fields.block, request_of(fields.block)
    shared: dict[str, object] = {"time": round(block.time, 3)} if add_time else {}
    shared |= {key: template.text for key, template in defaults.items() if template.is_constant}
    shared |= {key: request[key] for key in METADATA if key in request}
    given = {key: msgspec.Raw(_ENCODER.encode(value)) for key, value in shared.items()}
    varying = {key: _filled(key, x, fields) for key, x in defaults.items() if not (x.is_constant or key in request)}
    if holds_envelopes(block):
        own = _own_envelopes(block)
    elif varying or fields.has_stamps:
        own = [{"event": msgspec.Raw(value)} for value in _values(block)]
    else:
        start = _ENCODER.encode(given | {"event": None}).removesuffix(b"null}")
        return b"%s%s}" % (start, (b"}\n" + start).join(_values(block)))
    if varying:
        own = [{key: x[at] for key, x in varying.items() if x[at]} | members for at, members in enumerate(own)]
    if fields.has_stamps:
        for members, time in zip(own, fields.given_times(), strict=True):
            if time:
                members["time"] = msgspec.Raw(_seconds(time))
    return _ENCODER.encode_lines([given | members for members in own])[:-1]


def _filled(key: str, template: Template, fields: Fields) -> list[msgspec.Raw]:
    """Return each event's value as JSON, or nothing if it is empty, so that the token's default applies."""
    texts = template.fill(fields, _index_name if key == "index" else _sourcetype)
    encoded = {text: msgspec.Raw(_ENCODER.encode(text) if text else b"") for text in set(texts)}
    return [encoded[text] for text in texts]


def _index_name(value: str) -> str:
    """Splunk's own indexes start with an underscore, and no event may choose one."""
    return re.sub(r"[^a-z0-9_-]", "_", value[:MAX_NAME].lower()).lstrip("_-")


def _sourcetype(value: str) -> str:
    return re.sub(r"[^\w.:/@+-]", "_", value[:MAX_NAME])


def _seconds(time: int) -> bytes:
    return (b"%d.%09d" % divmod(time, NANOS)).rstrip(b"0").rstrip(b".")


def _read(body: bytes, max_event: int) -> list[Block]:
    return _as_lines(body, max_event) or parse_json(body, max_event)


def _as_lines(body: bytes, max_event: int) -> list[Block] | None:
    """Most senders put nothing between envelopes. Such a body is cheapest to read with line feeds put in."""
    if not (body.startswith(b"{") and body.endswith(b"}")) or b"\n" in body or b"\r" in body:
        return None
    blocks: list[Block] = []
    start = count = 0
    while start < len(body):
        end = body.find(b"}{", start + _WINDOW) + 1 or len(body)
        try:
            found = parse_lines(body[start:end].replace(b"}{", b"}\n{"), max_event)
        except TooLarge:
            return None
        start, count = end, count + count_of(found)
        # A cut inside a string leaves a line that is not an object.
        if count > json_text.MAX_VALUES or not all(block.is_json for block in found):
            return None
        blocks += found
    return blocks


def _is_plainly_sound(block: Block) -> bool:
    """Check a whole block at once. If this fails, only `_fault` can tell."""
    try:
        return block.is_json and not _has_empty([envelope.event for envelope in _USUAL.decode_lines(block.data)])
    except MALFORMED:
        return False


def _has_empty(values: list[msgspec.Raw]) -> bool:
    return any(empty in values for empty in _RAW_EMPTY)


def _fault(event: bytes) -> int:
    if not event.startswith(b"{"):
        return BAD_FORMAT
    members = members_of(event)
    if members is None or not members.keys() <= ENVELOPE_KEYS:
        return 0  # A bare record, as Fluent Bit sends in its raw mode.
    if not members.get("fields", b"null").startswith((b"{", b"null")):
        return BAD_FIELDS
    if "event" not in members:
        return 0 if b'"metric_name' in members.get("fields", b"") else NO_EVENT
    return BLANK_EVENT if members["event"] in _EMPTY else 0


def _own_envelopes(block: Block) -> list[dict[str, msgspec.Raw]]:
    """Most blocks have nothing that `_own_envelope` would change, and are decoded in one call."""
    if block.is_json:
        with contextlib.suppress(*MALFORMED):
            found = _MEMBERS.decode_lines(block.data)
            values = list(itertools.chain.from_iterable(map(dict.values, found)))
            if ENVELOPE_KEYS.issuperset(itertools.chain.from_iterable(found)) and not _has_empty(values):
                return found
    return [{key: msgspec.Raw(value) for key, value in _own_envelope(event).items()} for event in block.events()]


def _own_envelope(event: bytes) -> dict[str, bytes]:
    """Splunk can answer 200 to an unknown key and drop the event, so such an object goes whole under `event`."""
    members = members_of(event)
    if members is None:
        return {"event": event}
    if members.keys() <= ENVELOPE_KEYS:
        return {key: value for key, value in members.items() if value not in _EMPTY}
    if "event" not in members:
        return {"event": event}
    return {key: value for key, value in members.items() if _suits(key, value)} | {"event": event}


def _suits(key: str, value: bytes) -> bool:
    if key == "time":
        return bool(EPOCH.fullmatch(value.strip(b'"').decode("latin-1")))
    return key in ENVELOPE_KEYS and value not in _EMPTY and value.startswith(b"{" if key == "fields" else b'"')


def _values(block: Block) -> list[bytes]:
    if added_fields(block):  # A tcp sender's header gave fields to add to every event.
        return json_objects(block)
    return block.events() if block.is_json else [_value(event) for event in block.events()]


def _value(event: bytes) -> bytes:
    if is_object(event):
        return json_text.one_line(event)
    return msgspec.json.encode(event.decode()) if is_utf8(event) else json_objects(Block.of([event]))[0]
