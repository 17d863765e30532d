"""Dead letters: events that a destination refused, kept with their ids and the reason."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.text import printable
from sharedpq.format.block import Block, count_of
from sharedpq.format.codecs import Codec
from sharedpq.format.names import DEAD
from sharedpq.format.segment import describe, encode
from sharedpq.queue.context import Context
from sharedpq.queue.ids import Series

MAX_REASON = 500
OUTAGE_DEADLINE = 1.0  # The write keeps a slot from events that could pass, so it must not hang for long.
LETTER_OVERHEAD = 1000  # In memory. A letter is often a block of its own, with its reason and its origin.


class DeadLetters:
    """Writes segments like a lane's. Their offsets only count this run's dead letters; the ids are origins."""

    def __init__(self, context: Context, queue: str, codec: Codec) -> None:
        self._context, self._queue, self._codec = context, queue, codec
        self._offsets = context.ids.counter(queue, Series.DEAD_LETTERS)

    def set_codec(self, codec: Codec) -> None:
        self._codec = codec

    async def write(self, blocks: Sequence[Block]) -> None:
        """Return once the blocks, each with its `reason`, are durable."""
        if not blocks:
            return
        context, gate, store = self._context, self._context.write_gate, self._context.store
        if gate.is_down:
            if gate.closed_by:
                raise StoreUnavailable(str(gate.closed_by))
            store = dataclasses.replace(store, deadline=OUTAGE_DEADLINE)
        letters = [replace(block, reason=printable(block.reason, MAX_REASON)) for block in blocks]
        letters = renumbered(letters, context.run, self._offsets.take(count_of(letters)))
        name = describe(letters, context.rng, at=context.now()).name
        await store.put(f"{DEAD}/{self._queue}/{name}", *await context.cpu.run(encode, letters, self._codec))


def renumbered(blocks: Sequence[Block], run: str, first: int) -> list[Block]:
    """Give blocks that have origins consecutive offsets, so that they can be one segment."""
    placed = []
    for block in blocks:
        placed.append(replace(block, run=run, first=first))
        first += block.count
    return placed
