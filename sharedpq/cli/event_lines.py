"""Stored events as lines of JSON, with what is known about each."""

import json
from collections.abc import Iterable

from sharedpq.base.units import format_time
from sharedpq.cli.output import write_bytes
from sharedpq.format.block import ID_COLUMN, Block, split
from sharedpq.payload.attributes import read_attributes
from sharedpq.payload.formats import json_lines
from sharedpq.payload.known import known_json


def print_events(blocks: Iterable[Block], limit: int, **fields: str) -> int:
    """Print at most `limit` events, and return how many."""
    printed = 0
    for block in split(blocks, limit)[0]:
        known: dict[str, object] = {"time": format_time(block.time), **fields}
        known |= {"reason": block.reason} if block.reason else {}
        known |= read_attributes(block.attributes)
        middle = json.dumps(known, separators=(",", ":"))[1:-1].encode()
        rows = zip(block.ids(), _own_values(block), json_lines(block).split(b"\n"), strict=False)
        write_bytes(b"".join(b'{"id":"%s",%s%s,"event":%s}\n' % (id.encode(), middle, own, x) for id, own, x in rows))
        printed += block.count
    return printed


def _own_values(block: Block) -> list[bytes]:
    """Return what the block's columns have for each event, as members of an object that each follow a comma."""
    members = [b""] * block.count
    for name in (name for name in block.columns or () if name != ID_COLUMN):
        start, values = b",%s:" % json.dumps(name).encode(), known_json(block, name) or []
        members = [so_far + (start + x if x != b"null" else b"") for so_far, x in zip(members, values, strict=True)]
    return members
