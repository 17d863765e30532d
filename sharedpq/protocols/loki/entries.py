"""The entries of one push, and the blocks that they become."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from msgspec import Raw
from msgspec.structs import replace

from sharedpq.base.units import KB, format_size
from sharedpq.format.block import MAX_COLUMN_BYTES, Block, Framing
from sharedpq.payload.invalid import Sifted
from sharedpq.payload.json_objects import object_lines
from sharedpq.payload.known import EVENT_TIME, annotate
from sharedpq.payload.lines import BadInput, TooLarge
from sharedpq.protocols.loki.labels import LABELS, METADATA, TENANT
from sharedpq.routing.times import LATEST

T = TypeVar("T")
MAX_LABELS = 8 * KB  # Of one stream, as JSON.
MAX_METADATA = MAX_COLUMN_BYTES - MAX_LABELS - KB  # Of one entry, so that it always fits in a block's columns.
MAX_SHARED_LABELS = 4 * KB
LONG_RUN = 64  # So many entries in a row with the same labels are worth a block of their own.
MAX_REASONS = 100  # Each costs a block, and may quote what was sent.
TIME_SIZE = 20


class Entries:
    """Each list has an item for every entry, in the order of the push. Labels and metadata are JSON objects."""

    def __init__(self, max_event: int, *, keeps_invalid: bool) -> None:
        self.lines: list[bytes] = []
        self.times: list[int | None] = []
        self.labels: list[Raw | None] = []
        self.metadata: list[Raw | None] = []
        self._max_event, self._keeps_invalid = max_event, keeps_invalid
        self._invalid: dict[int, str] = {}  # By the entry's number: why it is a dead letter.
        self._reasons: dict[str, str] = {}

    def add(self, line: bytes, time: int | None, labels: Raw | None, metadata: Raw | None) -> None:
        if len(line) > self._max_event:
            self.blame_next(TooLarge(f"a line is longer than max_event ({format_size(self._max_event)})"))
        self.lines.append(line)
        self.times.append(time)
        self.labels.append(labels)
        self.metadata.append(metadata)

    def add_if_sound(self, lines: list[bytes], times: list[int], labels: Raw | None) -> bool:
        """Add a stream's entries that have no metadata all at once, unless a line or a time needs a closer look."""
        if max(map(len, lines)) > self._max_event or min(times) <= 0 or max(times) > LATEST:
            return False
        self.lines += lines
        self.times += times
        self.labels += [labels] * len(lines)
        self.metadata += [None] * len(lines)
        return True

    def blame_next(self, error: BadInput) -> None:
        """Refuse the push, or else make a dead letter of the entry that is added next."""
        if not self._keeps_invalid:
            raise type(error)(str(error)) from None
        reason = str(error)
        if reason not in self._reasons and len(self._reasons) >= MAX_REASONS:
            reason = reason.partition(":")[0]
        self._invalid.setdefault(len(self.lines), self._reasons.setdefault(reason, reason))

    def column_size(self) -> int:
        """Return about how many bytes the blocks' columns will have, since a stream's labels may be repeated there."""
        size = TIME_SIZE * len(self.lines) + sum(map(len, filter(None, self.metadata)))
        for _, numbers, shared in self._groups():
            if shared is None:
                size += sum(map(len, filter(None, _pick(self.labels, numbers))))
        return size

    def blocks(self, source: str, peer: str | None, tenant: str | None) -> Sifted:
        sound: list[Block] = []
        invalid: list[Block] = []
        for reason, numbers, shared in self._groups():
            block = Block.of(_pick(self.lines, numbers))
            is_json = block.framing is Framing.LINES and bool(object_lines(block.data))
            each: dict[str, Sequence[object]] = {
                EVENT_TIME: _pick(self.times, numbers),
                METADATA: _pick(self.metadata, numbers),
            }
            if shared is None:
                each[LABELS] = _pick(self.labels, numbers)
            blocks = [replace(block, is_json=is_json, reason=reason)]
            annotated = annotate(blocks, source, peer, shared={TENANT: tenant, LABELS: shared}, each=each)
            (invalid if reason else sound).extend(annotated)
        return Sifted(sound, invalid)

    def _groups(self) -> Iterator[tuple[str, Sequence[int], Raw | None]]:
        """Yield the entries that can share blocks: any reason, their numbers, and their labels if they share those.

        Sound entries keep their order. Short streams are put together, and their labels go in a column.
        """
        sound: Sequence[int] = range(len(self.lines))
        if self._invalid:
            sound = [number for number in sound if number not in self._invalid]
        mixed: list[int] = []
        end = 0
        for labels, same in itertools.groupby(_pick(self.labels, sound)):
            run = sound[end : (end := end + len(list(same)))]
            if len(run) < LONG_RUN or labels is None or len(labels) > MAX_SHARED_LABELS:
                mixed += run
                continue
            if mixed:
                yield "", mixed, None
            yield "", run, labels
            mixed = []
        if mixed:
            yield "", mixed, None
        for reason, alike in itertools.groupby(sorted(self._invalid, key=self._invalid.__getitem__), self._invalid.get):
            yield str(reason), list(alike), None


def _pick(values: list[T], numbers: Sequence[int]) -> list[T]:
    """The numbers rise. Mostly they have no gaps."""
    if numbers and numbers[-1] - numbers[0] + 1 == len(numbers):
        return values[numbers[0] : numbers[-1] + 1]
    return [values[number] for number in numbers]
