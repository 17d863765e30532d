"""Cutting a stream into messages that may hold line feeds."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from sharedpq.format.block import Block
from sharedpq.payload.lines import BadInput, without_ending

NUL = re.compile(rb"\0")
_ENDING = 3  # A frame may end in CR, LF and NUL, which do not count towards its size.
_LINES_DOUBT = "events that end in a line feed; if so, remove delimiter: nul"


class FrameSplitter:
    """Ends each frame at NUL, unless a subclass's `_begin` decides otherwise. `skip` is as for `LineSplitter`.

    It is *between frames* (`_end` is None), in a *counted* frame (`_end` is its length) or in a *delimited* one
    (`_end` is the delimiter's pattern). In either kind it may be *skipping*, because the frame is too large.
    """

    def __init__(self, max_event: int, skip: Callable[[int, int], None]) -> None:
        self._max_event, self._skip = max_event, skip
        self.doubt: str | None = None
        self._buffer = bytearray()
        self._delimiter: int | None = None  # The one that ended the last frame, if that was not counted.
        # The frame in progress: how it ends, why it is invalid, and how much of it was searched or thrown away.
        self._end: re.Pattern[bytes] | int | None = None
        self._reason = ""
        self._searched = 0
        self._skipping = False

    @property
    def unfinished(self) -> int:
        return 0 if self._skipping else len(self._buffer)

    def set_limit(self, max_event: int) -> None:
        self._max_event = max_event

    def feed(self, data: bytes, *, final: bool = False) -> Iterator[Block]:
        """Yield the frames that are complete. BadInput comes after every frame before the one at fault."""
        self._buffer += data
        found: dict[str, list[bytes]] = defaultdict(list)  # By reason.
        try:
            self._cut(found, final)
        except BadInput:
            yield from _blocks(found)
            raise
        self._shed()
        yield from _blocks(found)

    def _begin(self, at: int, final: bool) -> int:
        """Decide how the frame ends, if that can be known yet. Return where its message starts."""
        self._end = NUL
        return at

    def _take_many(self, at: int, events: list[bytes]) -> int:
        """Add any whole frames from here that can be cut at once, as `_begin` would cut them. Return their end."""
        return at

    def _cut(self, found: dict[str, list[bytes]], final: bool) -> None:
        buffer, at, has_tried_many = self._buffer, 0, False
        try:
            while at < len(buffer):
                if self._end is None and not has_tried_many:  # Only once, since a try may search the whole buffer.
                    at, has_tried_many = self._take_many(at, found[""]), True
                    continue
                if self._end is None:
                    at = self._begin(at, final)
                if (end := self._find_end(at, final)) is None:
                    break
                event = without_ending(bytes(buffer[at:end]))
                if self._skipping or len(event) > self._max_event or end - at > self._max_event + _ENDING:
                    self._skip(int(not self._skipping), end - at)
                elif event:
                    found[self._reason].append(event)
                at, self._end, self._reason, self._searched, self._skipping = end, None, "", 0, False
        finally:
            del buffer[:at]

    def _find_end(self, at: int, final: bool) -> int | None:
        buffer = self._buffer
        if isinstance(self._end, int):
            return at + self._end if at + self._end <= len(buffer) else None
        if self._end and (found := self._end.search(buffer, at + self._searched)):
            self._delimiter = buffer[found.start()]
            return found.end()
        self._searched = len(buffer) - at if self._end else 0
        if final:
            self._suspect_lines(at)
        return len(buffer) if final else None

    def _shed(self) -> None:
        """Throw away what has come of a frame that is known to be too large."""
        size = self._end if isinstance(self._end, int) else len(self._buffer) if self._end else 0
        if self._skipping or size > self._max_event + _ENDING:
            self._suspect_lines(0)
            self._skip(int(not self._skipping), len(self._buffer))
            if isinstance(self._end, int):
                self._end -= len(self._buffer)
            self._buffer.clear()
            self._searched, self._skipping = 0, True

    def _suspect_lines(self, at: int) -> None:
        """Call this for a frame that is given up or closed without its end. Until then, its NUL may still come."""
        if self._end is NUL and self._delimiter is None and self._buffer.count(b"\n", at) > 1:
            self.doubt = _LINES_DOUBT


def _blocks(found: dict[str, list[bytes]]) -> Iterator[Block]:
    return (replace(Block.of(events), reason=reason) for reason, events in found.items() if events)
