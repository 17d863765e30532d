"""Syslog over a stream: each frame starts with its length, or ends at a delimiter.

Python's handler ends frames with NUL and leaves line feeds inside them, while everything else ends them with a
line feed. So a frame that follows a NUL and starts with `<` ends only at a NUL. No choice depends on bytes that
lie beyond the frame, which keeps the result the same however the stream is split, and delays no message.
"""

import re
from collections.abc import Callable, Mapping
from typing import Literal

from sharedpq.contracts.source import SourceSettings
from sharedpq.payload.frames import NUL, FrameSplitter
from sharedpq.payload.lines import BadInput
from sharedpq.transport.invalid import read_limit

Framing = Literal["auto", "octet_counting", "delimited"]

_COUNT = re.compile(rb"([1-9]\d{0,9}) (<\d{1,3}>)?")
_MAY_BECOME_COUNT = re.compile(rb"[1-9]\d{0,9}( (<\d{0,3})?)?\Z")
_OPENING = ord("<")
_ANY_END, _PADDING = re.compile(rb"[\n\0]"), re.compile(rb"[\r\n\0]")
_LAST_LINE_END = re.compile(rb"\n(?!<)")  # Of lines that each start with a priority.
_NO_COUNT = "a frame does not start with its length, which framing: octet_counting requires"
_DOUBT = "frames whose first number may or may not be a length; set framing to octet_counting or delimited"


class SyslogFrames(FrameSplitter):
    fields: Mapping[str, object] = {}
    is_admitted = True

    def __init__(
        self,
        max_event: int,
        skip: Callable[[int, int], None],
        nul_only: bool = False,
        framing: Framing = "auto",
        *,
        keeps_invalid: bool = False,
    ) -> None:
        super().__init__(max_event, skip)
        self._framing, self._keeps_invalid = framing, keeps_invalid
        self._usual_end = NUL if nul_only else _ANY_END
        self._has_delimited = False  # Whether any frame so far was a message with no count.

    def update(self, settings: SourceSettings) -> None:
        self.set_limit(read_limit(settings))
        self._keeps_invalid = settings.on_invalid == "dead_letter"

    def abandon(self) -> bytes:
        return bytes(self._buffer)

    def _take_many(self, at: int, events: list[bytes]) -> int:
        """Take lines that start with `<`, unless one of them has a NUL or is too large."""
        buffer = self._buffer
        ends_at_line_feed = self._framing != "octet_counting" and self._usual_end is _ANY_END and self._delimiter != 0
        if not ends_at_line_feed or buffer[at] != _OPENING:
            return at
        last = _LAST_LINE_END.search(buffer, at)
        text = bytes(buffer[at : last.end() if last else buffer.rfind(b"\n", at) + 1])
        lines = (text.replace(b"\r\n", b"\n") if b"\r" in text else text).split(b"\n")[:-1]
        if not lines or b"\0" in text or max(map(len, lines)) > self._max_event:
            return at
        events += lines
        self._delimiter, self._has_delimited = ord("\n"), True
        return at + len(text)

    def _begin(self, at: int, final: bool) -> int:
        buffer = self._buffer
        has_priority = buffer[at] == _OPENING
        if not has_priority and self._framing != "delimited":
            found, is_auto = _COUNT.match(buffer, at), self._framing == "auto"
            # With no priority after it, the number may be the start of a line such as "12 apples".
            if found and (found[2] or not is_auto):
                if is_auto and self._has_delimited:
                    self.doubt = _DOUBT
                self._end, self._delimiter = int(found[1]), None
                return found.end(1) + 1
            if not final and _MAY_BECOME_COUNT.match(buffer, at):
                return at
            if found:
                self.doubt = _DOUBT
            elif _PADDING.match(buffer, at):  # Some senders end counted frames with a delimiter too.
                self._end = self._usual_end if is_auto else 1
                return at
        if self._framing == "octet_counting":
            if not self._keeps_invalid:
                raise BadInput(_NO_COUNT)
            self._reason = _NO_COUNT
        self._has_delimited = True
        self._end = NUL if has_priority and self._delimiter == 0 else self._usual_end
        return at
