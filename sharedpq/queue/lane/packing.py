"""Which small segments to join, so that a long outage at a low rate does not leave millions of objects."""

from collections.abc import Iterator, Sequence

from sharedpq.format.names import SegmentName
from sharedpq.queue.settings import QueueSettings

PIECES = 32
MAX_PIECES = 4 * PIECES
SHARE_OF_A_LIMIT = 0.1  # Events are dropped a segment at a time, so one covers at most this much of the limit.


def groups_to_pack(segments: Sequence[SegmentName], settings: QueueSettings) -> Iterator[list[SegmentName]]:
    """Yield groups of exactly adjacent pieces.

    No piece is more than a quarter of its group, so an event is rewritten only a few times in all.
    """
    segment_size = settings.usual_segment_size
    if settings.when_full == "drop_oldest":
        segment_size = min(segment_size, int(settings.max_size * SHARE_OF_A_LIMIT))
    longest_ms = 1000 * (settings.max_age or float("inf")) * SHARE_OF_A_LIMIT
    pieces = [segment for segment in segments if segment.size <= segment_size // 8]
    start = 0
    while start < len(pieces):
        end, total, largest = start, 0, 0
        while end < len(pieces) and (end == start or pieces[end][:2] == _end_of(pieces[end - 1])):
            if total + pieces[end].size > segment_size or pieces[end].newest_ms - pieces[start].oldest_ms > longest_ms:
                break
            total, largest, end = total + pieces[end].size, max(largest, pieces[end].size), end + 1
            if end - start >= MAX_PIECES or (end - start >= PIECES and 4 * largest <= total):
                break
        if 4 * largest <= total and (end - start >= PIECES or 8 * total > 7 * segment_size):
            yield pieces[start:end]
            start = end
        else:
            start = start + 1 if end - start >= PIECES else max(end, start + 1)


def _end_of(segment: SegmentName) -> tuple[str, int]:
    return segment.run, segment.end
