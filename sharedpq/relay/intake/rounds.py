"""Working out what each destination gets of a request, a bounded round at a time.

Compound events are expanded for the destinations that cannot take them whole, and conditions choose among the events.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from sharedpq.base.units import MB
from sharedpq.contracts.destination import SendFailed
from sharedpq.contracts.expansion import Expander, NoRecords
from sharedpq.format.block import BLOCK_SIZE, Block, Limits, count_of, size_of
from sharedpq.format.selecting import select
from sharedpq.payload.lines import BadInput
from sharedpq.payload.rendering import pieces
from sharedpq.queue.totals import Count
from sharedpq.routing.rules import Rule, decide
from sharedpq.routing.unwrapping import is_wrapped, unwrapped

D = TypeVar("D")  # Whatever stands for a destination.
ROUND_SIZE = 4 * MB
LIMITS = Limits(1000, BLOCK_SIZE)
BLOCK_COST = 400  # In memory. Events that have ids may each become a block.
MAX_JUDGED = 10_000  # Judging makes several objects for each event, however short it is.


class Taker(NamedTuple):
    """What decides a destination's share. It must hold for all the rounds, even if a reload changes the settings."""

    rule: Rule
    takes_whole: bool
    only_stores: bool = False  # Nothing prepares its events for sending, so they are unwrapped here.


class Round(NamedTuple, Generic[D]):
    shares: dict[D, list[Block]]
    size: int  # Of the blocks that were made for it.
    is_last: bool


class Rounds(Generic[D]):
    """An event that cannot be expanded stays whole and goes to all, so that it is not lost: delivery makes it a dead
    letter, or waits for a missing package. One that simply has no records goes only to those that take it whole,
    if there are any.
    """

    def __init__(self, expander: Expander, blocks: Sequence[Block], takers: Mapping[D, Taker]) -> None:
        self.unrouted = Count()  # The events and records that no destination takes, so far.
        self.unrouted_events = 0  # The same, but a compound event counts once, and only if none of it is taken.
        self.has_withheld = False  # Whether an event with no records was left to those that take it whole.
        self._expander, self._takers = expander, takers
        self._rules = [taker.rule for taker in takers.values()]
        self._has_conditions = not all(rule.takes_all for rule in self._rules)
        self._shares: dict[D, list[Block]] = {}
        self._size = 0
        self._steps = self._share_out(blocks)

    def next(self) -> Round[D]:
        """Return about `ROUND_SIZE` of new blocks. The last round may have none."""
        is_last = not any(self._size >= ROUND_SIZE for _ in self._steps)
        ready = Round(self._shares, self._size, is_last)
        self._shares, self._size = {}, 0
        return ready

    def _share_out(self, blocks: Sequence[Block]) -> Iterator[None]:
        """Add to the shares, and yield wherever a round may end."""
        for block in blocks:
            if self._expander.is_compound(block):
                for event in block.singly():
                    yield from self._share_compound(event)
                continue
            may_grow = block.count > MAX_JUDGED or is_wrapped(block)  # Unwrapping gives each event its request's query.
            for piece in pieces([block]) if may_grow else block.chunks(ROUND_SIZE // 4):
                yield
                masks, unrouted = self._judge(piece)
                self.unrouted_events += unrouted
                for destination, mask in masks.items():
                    own = _bare(piece) if self._takers[destination].only_stores else piece
                    self._size += 0 if own is piece else len(own.data)
                    self._give(destination, own, mask)

    def _share_compound(self, event: Block) -> Iterator[None]:
        whole = {each: bytearray() for each, taker in self._takers.items() if taker.takes_whole}
        choosy = [each for each in whole if not self._takers[each].rule.takes_all]
        for destination in whole.keys() - choosy:
            self._give(destination, event)
        is_taken = len(choosy) < len(whole)
        try:
            for records in self._expander.expand(event, LIMITS):
                yield
                self._size += len(records.data)
                masks, unrouted = self._judge(records)
                is_taken |= unrouted < records.count
                for destination, mask in masks.items():
                    if destination in whole:
                        whole[destination] += mask
                    else:
                        self._give(destination, records, mask)
        except NoRecords:
            self.has_withheld |= bool(whole)
            is_taken |= self._share_without_records(event, choosy if whole else list(self._takers))
        except (BadInput, SendFailed):
            is_taken = True
            for destination in (each for each in self._takers if each in choosy or each not in whole):
                self._give(destination, event)
        else:
            for destination in (each for each in choosy if 1 in whole[each]):
                yield
                part = self._expander.select(event, bytes(whole[destination])) if 0 in whole[destination] else event
                self._size += 0 if part is event else len(part.data)
                self._give(destination, part)
        self.unrouted_events += not is_taken

    def _share_without_records(self, event: Block, candidates: list[D]) -> bool:
        """Judge it as an event with no fields of its own. Return whether any of the candidates takes it."""
        decision = decide(Block(b"{}\n", 1, is_json=True, attributes=event.attributes), self._rules)
        takers = [each for each, mask in zip(self._takers, decision.taken, strict=True) if 1 in mask]
        for destination in (chosen := [each for each in candidates if each in takers]):
            self._give(destination, event)
        if not (chosen or any(self._takers[each].takes_whole for each in takers)):
            self.unrouted.add(1, len(event.data))
        return bool(chosen)

    def _judge(self, block: Block) -> tuple[dict[D, bytes], int]:
        """Return each destination's mask, and how many events none takes."""
        if not self._has_conditions:
            return dict.fromkeys(self._takers, b"\1" * block.count), 0
        decision = decide(block, self._rules)
        if unrouted := decision.unrouted.count(1):
            self.unrouted.add(unrouted, len(block.data) * unrouted // block.count)
        return dict(zip(self._takers, decision.taken, strict=True)), unrouted

    def _give(self, destination: D, block: Block, mask: bytes = b"\1") -> None:
        if chosen := select(block, mask):
            self._shares.setdefault(destination, []).extend(chosen)
            if count_of(chosen) < block.count:
                self._size += size_of(chosen) + sum(x.column_bytes + BLOCK_COST for x in chosen)


def _bare(block: Block) -> Block:
    """Take off any envelopes. The columns that they would give may be too large to store, so they are left out."""
    return replace(unwrapped(block), columns=block.columns) if is_wrapped(block) else block
