"""Gathering events into blocks, so that the latest message's can still be taken back."""

from collections.abc import Sequence

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from sharedpq.format.block import BLOCK_SIZE, Block
from sharedpq.payload.known import EVENT_TIME, annotate


class Rows(msgspec.Struct, gc=False):
    """Events of one message that differ in nothing but their text and time."""

    events: Sequence[bytes]
    times: Sequence[int | None]
    tag: str | None
    metadata: Raw | None = None
    reason: str = ""  # Why they are dead letters, if they are.


class Collector:
    """An event is first a *row*, and is then *sealed* in a block. In either form it is *kept* from the next `keep`."""

    def __init__(self, source: str, peer: str) -> None:
        self.size = 0  # Of the blocks.
        self._source, self._peer = source, peer
        self._blocks: list[Block] = []
        self._rows: list[Rows] = []
        self._row_bytes = self._kept_blocks = self._kept_rows = 0

    def add(self, rows: Rows, size: int) -> None:
        if self._row_bytes + size > BLOCK_SIZE:
            self._seal()
        self._rows.append(rows)
        self._row_bytes += size

    def keep(self) -> None:
        self._kept_blocks, self._kept_rows = len(self._blocks), len(self._rows)

    def take_back(self) -> None:
        """Forget what was added since the last `keep`."""
        del self._blocks[self._kept_blocks :], self._rows[self._kept_rows :]

    def finish(self) -> list[Block]:
        self._seal()
        return self._blocks

    def _seal(self) -> None:
        if self._kept_rows:
            self._add_blocks(self._rows[: self._kept_rows])
            self._kept_blocks = len(self._blocks)
        self._add_blocks(self._rows[self._kept_rows :])
        self._rows, self._row_bytes, self._kept_rows = [], 0, 0

    def _add_blocks(self, added: list[Rows]) -> None:
        for reason in dict.fromkeys([rows.reason for rows in added]):
            alike = [rows for rows in added if rows.reason == reason]
            events = [event for rows in alike for event in rows.events]
            times = [time for rows in alike for time in rows.times]
            tags = [rows.tag for rows in alike for _ in rows.events]
            metadata = [rows.metadata for rows in alike for _ in rows.events]
            block = replace(Block.of(events, is_json=not reason), reason=reason)
            each: dict[str, Sequence[object]] = {EVENT_TIME: times, "tag": tags, "metadata": metadata}
            blocks = annotate([block], self._source, self._peer, each=each)
            self._blocks += blocks
            self.size += sum(len(block.data) + block.header_bytes for block in blocks)
