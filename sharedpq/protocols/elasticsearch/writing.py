"""Writing events as the lines of a bulk request."""

import datetime
import re
from collections.abc import Iterator, Sequence

import msgspec

from sharedpq.format.block import Block
from sharedpq.payload.formats import json_lines, json_objects, with_field
from sharedpq.payload.known import known, known_json
from sharedpq.protocols.elasticsearch.index_names import IndexNames
from sharedpq.protocols.elasticsearch.replies import Asked
from sharedpq.protocols.elasticsearch.stored import ACTION, DOCUMENT_ID, OPTIONS
from sharedpq.routing.fields import Fields
from sharedpq.routing.paths import MISSING
from sharedpq.routing.times import rfc_3339

_encode = msgspec.json.Encoder().encode
# The end of a line's object, if its last member comes right before it and another object or nothing follows.
_PLAIN_END = re.compile(rb"\}\n(?<![\s{]\}\n)(?![^{])")


class BulkWriter:
    def __init__(self, index: str, time_field: str | None, *, adds_ids: bool) -> None:
        self._index, self._names = index, IndexNames(index)
        self._time_field, self._adds_ids = time_field, adds_ids

    def lines(self, block: Block) -> bytes:
        """Return the action line and the document line of each event."""
        fields, actions = Fields(block, self._time_field), known_json(block, ACTION)
        documents, end = self._documents(fields, actions)
        parts = [b"", b"", b"}}\n", b"", end] * block.count
        parts[::5], parts[1::5], parts[3::5] = self._starts(fields, actions), self._ids(block), documents
        return b"".join(parts)

    def asked(self, blocks: Sequence[Block]) -> Iterator[Asked]:
        """Yield what `lines` asks for each event, as far as that decides the meaning of an error."""
        index = self._index if self._names.is_constant else None
        for block in blocks:
            stored = known(block, ACTION, str), known(block, DOCUMENT_ID, str), known(block, OPTIONS, dict)
            for action, own_id, options in zip(*stored, strict=True):
                keeps_first = action != "index" or "version" in (options or ())
                yield Asked(index, bool(own_id), self._adds_ids and not own_id, keeps_first, bool(options))

    def _starts(self, fields: Fields, actions: list[bytes] | None) -> list[bytes]:
        """Return each action's line, up to its id."""
        block = fields.block
        if self._names.is_constant and not actions:
            return [_start(MISSING, self._index, MISSING)] * block.count
        nothing = [MISSING] * block.count
        rows = list(zip(actions or nothing, self._names.of(fields), known_json(block, OPTIONS) or nothing, strict=True))
        starts = {row: _start(*row) for row in set(rows)}
        return [starts[row] for row in rows]

    def _ids(self, block: Block) -> list[bytes]:
        """A document with no id of its own gets the event's, so that a repeat is stored once."""
        added = _event_ids(block) if self._adds_ids else [b""] * block.count
        if not (own := known_json(block, DOCUMENT_ID)):
            return added
        return [other if id == MISSING else b',"_id":%s' % id for id, other in zip(own, added, strict=True)]

    def _documents(self, fields: Fields, actions: list[bytes] | None) -> tuple[list[bytes], bytes]:
        """Return the start of each document's line, and the end that they share."""
        block = fields.block
        if (stamps := fields.stamps()) is not None:
            return [
                with_field(event, b'"@timestamp"', b'"%s"' % rfc_3339(time).encode()) if own == MISSING else event
                for event, own, time in zip(json_objects(block), fields.json("@timestamp"), stamps, strict=True)
            ], b"\n"
        if actions and self._names.is_senders_own:  # The sender wrote it for this index, whose mapping may be strict.
            return json_objects(block), b"\n"
        time = _encode(datetime.datetime.fromtimestamp(block.time, datetime.UTC).isoformat(timespec="milliseconds"))
        if opened := _opened(block):
            return opened, b',"@timestamp":%s}\n' % time
        return [with_field(event, b'"@timestamp"', time) for event in json_objects(block)], b"\n"


def _event_ids(block: Block) -> list[bytes]:
    """Ids that count up share a prefix, which is encoded only once."""
    if block.has_id_column or block.origin is None:
        return [b',"_id":%s' % _encode(id) for id in block.ids()]
    prefix, first = block.origin
    member = b',"_id":%s%%d"' % _encode(prefix)[:-1].replace(b"%", b"%%")
    return [member % number for number in range(first, first + block.count)]


def _opened(block: Block) -> list[bytes] | None:
    """Return the documents without their closing braces, if a timestamp can simply follow in each."""
    if not block.is_json or b'"@timestamp"' in (lines := json_lines(block)) or not lines.startswith(b"{"):
        return None
    opened = _PLAIN_END.split(lines)[:-1]
    return opened if len(opened) == block.count else None


def _start(action: bytes, index: str, options: bytes) -> bytes:
    start = b'{"%s":{"_index":%s' % (b"index" if action == b'"index"' else b"create", _encode(index))
    return b"%s,%s" % (start, options[1:-1]) if options.startswith(b'{"') else start
