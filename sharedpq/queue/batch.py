"""Events that one consumer holds, from one lane, until it finishes or releases them."""

from collections.abc import Callable, Sequence

from sharedpq.base.errors import StoreUnavailable
from sharedpq.format.block import Block, Origin, count_of, size_of
from sharedpq.format.names import id_prefix
from sharedpq.format.spans import Spans
from sharedpq.queue.dead_letters import DeadLetters
from sharedpq.queue.lane.lane import Lane
from sharedpq.queue.totals import Totals

MAX_NOTED_RANGES = 16


class Batch:
    """A batch is open until `close`, when whatever is unfinished is handed out again.

    The methods take any parts of `blocks`. Events that are finished after the close still count as finished.
    """

    def __init__(
        self, lane: Lane, blocks: list[Block], totals: Totals, dead: DeadLetters, on_close: Callable[[], None]
    ) -> None:
        self.lane = lane
        self.blocks = blocks
        self._totals, self._dead, self._on_close = totals, dead, on_close
        self._unfinished = Spans(block.span for block in blocks)
        self._sent, self._sent_events = Spans(), 0  # Those whose offsets are not in the totals yet.
        self._moved: list[Block] = []
        self._is_open = True
        lane.open_batch()

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    @property
    def unfinished_events(self) -> int:
        return self._unfinished.events

    @property
    def is_void(self) -> bool:
        """Whether all that is left of it has been finished in another way, as by `sharedpq clear`."""
        return not any(map(self.lane.index.finished.gaps, self._unfinished))

    def hand_over_blocks(self) -> list[Block]:
        """Return the blocks and forget them, so that one event which waits for long keeps no other in memory."""
        blocks, self.blocks = self.blocks, []
        return blocks

    def has_unfinished(self, blocks: Sequence[Block]) -> bool:
        spans = (span for block in blocks for span in self._unfinished.within(block.span))
        return any(map(self.lane.index.finished.gaps, spans))

    def delivered(self, blocks: Sequence[Block]) -> None:
        moved, self._moved = self._moved, []
        self._note_sent(self._finish([*blocks, *moved]))
        if copies := [block for block in blocks if self._may_be_second_write(block)]:
            self._totals.by_offset().note_copies(count_of(copies))
        self._totals.count_delivered(count_of(blocks), size_of(blocks))

    def dropped(self, blocks: Sequence[Block], reason: str) -> None:
        for span in self._finish(blocks):
            self._totals.by_offset().note_dropped(reason, span, is_shared=False)
        self._totals.count_dropped(reason, count_of(blocks), size_of(blocks))

    async def dead_letter(self, blocks: Sequence[Block]) -> None:
        """Make dead letters of blocks that have a `reason`. If that fails, they stay queued and are skipped for now."""
        try:
            await self._dead.write(blocks)
        except StoreUnavailable:
            if self._is_open:
                for block in blocks:
                    self._unfinished.remove(block.span)
                    self.lane.reader.set_aside(block.span)
            raise
        for span in (spans := self._finish(blocks)):
            self._totals.by_offset().note_dead(span)
        self._note_sent(spans)
        self._totals.count_dead(count_of(blocks), size_of(blocks))

    def postpone(self, spans: Spans) -> None:
        """Keep events out of all batches until the lane's index resumes them."""
        for span in spans:
            self._unfinished.remove(span)
            self.lane.index.postpone(span)

    def moved(self, blocks: Sequence[Block]) -> None:
        """Note events that are durable under other offsets. They are counted when those are finished.

        Here they are finished with the next that are delivered, which lie between them: each gap costs a search.
        """
        self._moved += blocks

    def suspect(self, event: Block) -> None:
        """Keep an event out of ordinary batches. Under strict ordering, the rest of its lane waits for it."""
        self.lane.reader.add_suspect(event.span)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._note_sent(self._finish(self._moved))
            self.lane.close_batch(self._unfinished)
        else:
            self._on_close()  # Events may have been finished since.

    def _may_be_second_write(self, block: Block) -> bool:
        """Whether its events had ids in this queue before it was written, as after a failed write or a move."""
        prefix = id_prefix(self.lane.id.queue, block.run)
        return (
            block.origin is not None
            and block.origin.prefix.startswith(prefix.partition(block.run)[0])
            and block.origin != Origin(prefix, block.first)
        )

    def _note_sent(self, spans: Spans) -> None:
        """Hold back offsets with many gaps, which dead letters are about to fill. The totals keep few ranges."""
        if not (spans or self._sent):
            return
        offsets = self._totals.by_offset()
        offsets.note_withheld(events := spans.events)
        self._sent_events += events
        for span in spans:
            self._sent.add(span)
        if len(self._sent) <= MAX_NOTED_RANGES or not self._is_open:
            offsets.note_sent(self._sent, self._sent_events)
            self._sent, self._sent_events = Spans(), 0

    def _finish(self, blocks: Sequence[Block]) -> Spans:
        spans = Spans(block.span for block in blocks)
        for span in spans:
            self._unfinished.remove(span)
            self.lane.finish(span)
        return spans
