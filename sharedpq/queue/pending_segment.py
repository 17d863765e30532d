"""A segment on its way into the store."""

from enum import Enum, auto

from sharedpq.base.errors import Error
from sharedpq.base.tasks import Signal, monotonic
from sharedpq.format.block import Block
from sharedpq.format.merging import merge
from sharedpq.format.names import SegmentName
from sharedpq.format.segment import describe
from sharedpq.queue.context import Context


class Stage(Enum):
    UNWRITTEN = auto()  # It is filling up, waiting for its turn, or being written.
    WRITTEN = auto()  # Its own write has succeeded or failed, but an earlier segment's is still going on.
    SETTLED = auto()  # Its senders may be told the outcome.


class PendingSegment:
    """It passes through each `Stage` in turn. Once it is settled, `error` is None only if it is durable."""

    def __init__(self, first: int) -> None:
        self.stage = Stage.UNWRITTEN
        self.blocks: list[Block] = []
        self.first = self.end = first  # Its offsets.
        self.begun_at = 0.0  # When its write began.
        self.size = 0
        self.header_bytes = 0
        self.retry_until_stored = False  # Nobody waits for some of its events, so nobody would send them again.
        self.is_moved = False  # All its events were in the queue before, and were counted then.
        self.requests = 0  # Those whose last event is here.
        self.is_from_waiting_senders = True  # A stream or a broker would gather more events during the write.
        self.name: SegmentName | None = None
        self.error: Error | None = None
        self.changed = Signal()
        self._is_renewed = False  # Its age counts from its write, not from intake.

    def add(self, block: Block, *, retry_until_stored: bool, renewed: bool, is_moved: bool) -> None:
        self.blocks.append(block)
        self.end = block.end
        self.size += len(block.data)
        self.header_bytes += block.header_bytes
        self.retry_until_stored |= retry_until_stored
        self._is_renewed |= renewed
        self.is_moved = is_moved

    def end_request(self, *, sender_waits: bool) -> None:
        self.requests += 1
        self.is_from_waiting_senders &= sender_waits

    def begin_write(self) -> None:
        self.begun_at = monotonic()

    def prepare(self, context: Context) -> SegmentName:
        """Fix its blocks and its name, once no more events will be added."""
        self.blocks = merge(self.blocks)
        self.name = describe(self.blocks, context.rng, context.now() if self._is_renewed else None)
        return self.name

    def end_write(self, error: Error | None) -> None:
        self.stage, self.error = Stage.WRITTEN, error

    def settle(self) -> None:
        self.stage, self.blocks = Stage.SETTLED, []
        self.changed.notify()
