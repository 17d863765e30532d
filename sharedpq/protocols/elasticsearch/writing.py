"""Writing events as the lines of a bulk request."""

import datetime
from collections.abc import Iterator, Sequence

import msgspec

from sharedpq.format.block import Block
from sharedpq.payload.formats import json_objects, with_field
from sharedpq.payload.known import known, known_json
from sharedpq.protocols.elasticsearch.index_names import IndexNames
from sharedpq.protocols.elasticsearch.replies import Asked
from sharedpq.protocols.elasticsearch.stored import ACTION, DOCUMENT_ID, OPTIONS
from sharedpq.routing.fields import Fields
from sharedpq.routing.paths import MISSING
from sharedpq.routing.times import rfc_3339

_encode = msgspec.json.Encoder().encode


class BulkWriter:
    def __init__(self, index: str, time_field: str | None, *, adds_ids: bool) -> None:
        self._index, self._names = index, IndexNames(index)
        self._time_field, self._adds_ids = time_field, adds_ids

    def lines(self, block: Block) -> bytes:
        """Return the action line and the document line of each event."""
        fields, actions = Fields(block, self._time_field), known_json(block, ACTION)
        parts = zip(self._starts(fields, actions), self._ids(block), self._documents(fields, actions), strict=True)
        return b"".join([b"%s%s}}\n%s\n" % part for part in parts])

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
        added = [b',"_id":%s' % _encode(id) for id in block.ids()] if self._adds_ids else [b""] * block.count
        if not (own := known_json(block, DOCUMENT_ID)):
            return added
        return [other if id == MISSING else b',"_id":%s' % id for id, other in zip(own, added, strict=True)]

    def _documents(self, fields: Fields, actions: list[bytes] | None) -> list[bytes]:
        block = fields.block
        documents = json_objects(block)
        if (stamps := fields.stamps()) is not None:
            return [
                with_field(event, b'"@timestamp"', b'"%s"' % rfc_3339(time).encode()) if own == MISSING else event
                for event, own, time in zip(documents, fields.json("@timestamp"), stamps, strict=True)
            ]
        if actions and self._names.is_senders_own:  # The sender wrote it for this index, whose mapping may be strict.
            return documents
        time = _encode(datetime.datetime.fromtimestamp(block.time, datetime.UTC).isoformat(timespec="milliseconds"))
        return _with_timestamp(documents, time)


def _with_timestamp(documents: list[bytes], time: bytes) -> list[bytes]:
    """Like `with_field` for each, with one search if none has the key or is empty."""
    if b'"@timestamp"' not in b"".join(documents) and b"{" not in (starts := [x[:-1].rstrip() for x in documents]):
        end = b',"@timestamp":%s}' % time
        return [start + end for start in starts]
    return [with_field(document, b'"@timestamp"', time) for document in documents]


def _start(action: bytes, index: str, options: bytes) -> bytes:
    start = b'{"%s":{"_index":%s' % (b"index" if action == b'"index"' else b"create", _encode(index))
    return b"%s,%s" % (start, options[1:-1]) if options.startswith(b'{"') else start
