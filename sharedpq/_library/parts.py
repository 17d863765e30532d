"""The parts into which a failed batch is cut, and their waiting for a retry. No I/O."""

import heapq
import itertools
from collections.abc import Callable, Collection

from sharedpq.base.units import MB
from sharedpq.format.block import Block, Limits, count_of, size_of, split
from sharedpq.format.selecting import select
from sharedpq.queue.batch import Batch

BATCH_SIZE = 16 * MB
MAX_WAITING = Limits(10_000, 64 * MB)  # In parts and their bytes, for all of a node's queues together.


class OpenBatch:
    """A lane's batch. It is closed, and so gives its unfinished events back, when the last hold on it has ended."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.holds = 1  # One for each part that has not ended, and for each write of some dead letters.
        self._behind: list[Part] = []  # Under strict ordering, the parts after the current one, with the next last.

    def hold(self) -> None:
        self.holds += 1

    def let_go(self) -> None:
        self.holds -= 1
        if not self.holds:
            self.batch.close()

    def put_behind(self, part: "Part") -> None:
        self._behind.append(part)

    def take_next(self) -> "Part | None":
        return self._behind.pop() if self._behind else None

    def drop_behind(self) -> None:
        self.holds -= len(self._behind)
        self._behind.clear()


class Part:
    """Events that are handed out together. It *waits*, is *out* until it is decided or times out, and then ends."""

    def __init__(self, source: OpenBatch, blocks: list[Block], failures: int = 0) -> None:
        self.source, self.batch, self.blocks = source, source.batch, blocks
        self.failures = failures  # Of exactly these events.

    @property
    def first_id(self) -> str:
        return self.blocks[0].slice(0, 1).ids()[0]

    def cut(self, count: int) -> "Part | None":
        """Keep so many events, and return any others as a new part."""
        if count_of(self.blocks) <= count:
            return None
        self.blocks, rest = split(self.blocks, count)
        self.source.hold()
        return Part(self.source, rest, self.failures)

    def remove(self, ids: Collection[str]) -> list[Block]:
        """Take these events out, and return them."""
        blocks, self.blocks, removed = self.blocks, [], []
        for block in blocks:
            chosen = [id in ids for id in block.ids()]
            removed += select(block, bytes(chosen))
            self.blocks += select(block, bytes(not is_chosen for is_chosen in chosen))
        return removed


class RetryBuffer:
    """The waiting parts of all of a node's queues.

    Any queue may fill it. Once it is full, each still has an equal share of as much again, so that queues which fail
    do not stop one that works.
    """

    def __init__(self) -> None:
        self._queues: list[WaitingParts] = []

    def add_queue(self) -> "WaitingParts":
        self._queues.append(waiting := WaitingParts())
        return waiting

    def batch_size_for(self, waiting: "WaitingParts") -> int:
        """Return the most bytes that a queue may take in a new batch, or 0 if it must first retry what waits."""
        queues = self._queues
        if sum(map(len, queues)) < MAX_WAITING.events and sum(x.size for x in queues) < MAX_WAITING.size:
            return BATCH_SIZE
        if len(waiting) * len(queues) >= MAX_WAITING.events:
            return 0
        return min(BATCH_SIZE, max(0, MAX_WAITING.size // len(queues) - waiting.size))


class WaitingParts:
    """One queue's. They leave in the order in which they are due, and then by their offsets."""

    def __init__(self) -> None:
        self.size = 0
        self._heap: list[tuple[float, int, int, Part]] = []
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._heap)

    @property
    def next_due_at(self) -> float:
        return self._heap[0][0] if self._heap else float("inf")

    @property
    def first(self) -> Part:
        return self._heap[0][-1]

    def add(self, part: Part, due_at: float) -> None:
        heapq.heappush(self._heap, (due_at, part.blocks[0].first, next(self._arrivals), part))
        self.size += size_of(part.blocks)

    def pop(self) -> Part:
        part = heapq.heappop(self._heap)[-1]
        self.size -= size_of(part.blocks)
        return part

    def remove(self, is_removed: Callable[[Part], bool]) -> list[Part]:
        entries, self._heap, removed = self._heap, [], []
        for entry in entries:
            if is_removed(part := entry[-1]):
                removed.append(part)
                self.size -= size_of(part.blocks)
            else:
                self._heap.append(entry)
        heapq.heapify(self._heap)
        return removed
