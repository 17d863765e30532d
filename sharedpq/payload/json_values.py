"""The values of a JSON text of any length, read a piece at a time."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import NoReturn

from sharedpq.base.units import KB, MB, format_size
from sharedpq.format.block import BLOCK_SIZE, Block
from sharedpq.payload.body import BLOCK_EVENTS, json_blocks
from sharedpq.payload.json_text import one_line
from sharedpq.payload.lines import BadInput, TooLarge

WHOLE = 4 * MB  # A text up to this size is short.
INDENTATION = 8  # With its white space, a value may be this many times max_event.
LONGEST_TOKEN = 16  # An error this near the end of what has been read may only mean that a token is cut short.
_SPACE = re.compile(r"[ \t\r\n]*")
_CUT_NUMBER = re.compile(r"[-+.eE]{0,2}\Z")
_TRAILING_COMMA = "a comma after the last item"
_SLIPS = {"/": "a comment", "#": "a comment", "`": "a Markdown fence", "'": "a single quote"}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not allowed")


# Only where a value ends is wanted, so its parts are not kept.
_DECODER = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len, parse_constant=_refuse_constant)


def read_values(
    chunks: Iterator[bytes], max_event: int, *, read_ahead: bool = False, on_array: Callable[[], None] = lambda: None
) -> Iterator[Block]:
    """Yield the elements of a lone array, after calling `on_array`, or else the values that follow one another.

    With `read_ahead`, a short text is checked to its end before any of it is yielded. A short array always is.
    """
    text = _Text(chunks, max_event)
    text.read(WHOLE if read_ahead else 0)
    if is_array := text.next_character() == "[" and text.is_lone_array():
        on_array()
    blocks = _in_blocks(text.elements() if is_array else text.values(), text, max_event)
    yield from list(blocks) if text.is_complete else blocks


def _in_blocks(values: Iterator[bytes], text: "_Text", max_event: int) -> Iterator[Block]:
    """An error comes after every value before the one at fault."""
    events: list[bytes] = []
    size = 0
    try:
        for number, event in enumerate(map(one_line, values), 1):
            if len(event) > max_event:
                raise TooLarge(f"event {number} is larger than max_event ({format_size(max_event)})")
            events.append(event)
            size += len(event)
            if size >= BLOCK_SIZE or len(events) >= BLOCK_EVENTS or text.is_used_up:
                yield from json_blocks(events, max_event)
                events, size = [], 0
    except BadInput:
        yield from json_blocks(events, max_event) if events else ()
        raise
    yield from json_blocks(events, max_event) if events else ()


def _cause_of(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos]
    if found in "]}" and error.doc[: error.pos].rstrip().endswith(","):
        return _TRAILING_COMMA
    return _SLIPS.get(found) or error.msg[0].lower() + error.msg[1:].removesuffix(" at")


class _Text:
    """The bytes that have been read and not yet used. They are held as Latin-1, in which each is one character."""

    def __init__(self, chunks: Iterator[bytes], max_event: int) -> None:
        self.is_complete = False
        self._chunks, self._max_event = chunks, max_event
        self._text, self._at = "", 0
        self._lines = 0  # Before `_text`.

    @property
    def is_used_up(self) -> bool:
        """Whether the next value must wait for more input, which a pipe may be slow to give."""
        return self._after_space() == len(self._text)

    def read(self, wanted: int) -> None:
        """Let go of what has been used, and read until this many bytes are held."""
        self._lines += self._text.count("\n", 0, self._at)
        parts, held = [self._text[self._at :]], len(self._text) - self._at
        while held < wanted and not self.is_complete:
            chunk = next(self._chunks, None)
            self.is_complete = chunk is None
            parts.append((chunk or b"").decode("latin-1"))
            held += len(parts[-1])
        self._text, self._at = "".join(parts), 0

    def next_character(self) -> str:
        """Skip white space, and return the character that follows, or nothing at the end."""
        while (at := self._after_space()) == len(self._text) and not self.is_complete:
            self._at = at
            self.read(1)
        self._at = at
        return self._text[at : at + 1]

    def is_lone_array(self) -> bool:
        """Whether the array that begins here is all that there is. One that is too long for an event must be."""
        self.read(max(WHOLE, 2 * self._max_event))
        with contextlib.suppress(ValueError, RecursionError):
            _, end = _DECODER.raw_decode(self._text, self._at)
            return bool(_SPACE.fullmatch(self._text, end))
        return True

    def values(self) -> Iterator[bytes]:
        while self.next_character():
            yield self._value()

    def elements(self) -> Iterator[bytes]:
        self._at += 1
        is_open = self.next_character() != "]"
        while is_open:
            yield self._value()
            if (following := self.next_character()) not in (",", "]"):
                raise self._error("expecting ',' or ']'" if following else "it ends early", self._at)
            if is_open := following == ",":
                self._at += 1
                if self.next_character() == "]":
                    raise self._error(_TRAILING_COMMA, self._at)
        self._at += 1
        if self.next_character():
            raise self._error("more follows the array; put each array in a file of its own", self._at)

    def _value(self) -> bytes:
        while (end := self._end_of_value()) is None:
            if (held := len(self._text) - self._at) > max(WHOLE, INDENTATION * self._max_event):
                limit = format_size(self._max_event)
                raise TooLarge(f"the value at line {self._line(self._at)} is larger than max_event ({limit})")
            self.read(held + 1 if held < 64 * KB else 2 * held)  # Doubling, since each try starts again.
        start, self._at = self._at, end
        return self._text[start:end].encode("latin-1")

    def _end_of_value(self) -> int | None:
        """Return None if more must be read to tell."""
        try:
            _, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            is_open = error.msg.startswith("Unterminated") or error.pos == len(self._text)
            if not self.is_complete and (is_open or error.pos > len(self._text) - LONGEST_TOKEN):
                return None
            raise self._error("it ends early" if is_open else _cause_of(error), error.pos) from None
        except ValueError as error:
            raise self._error(f"{error} in the value that starts", self._at) from None
        except RecursionError:
            raise self._error("it is nested too deeply", self._at) from None
        may_go_on = self._text[end - 1] in "0123456789" and _CUT_NUMBER.match(self._text, end)
        return None if may_go_on and not self.is_complete else end

    def _after_space(self) -> int:
        match = _SPACE.match(self._text, self._at)
        return match.end() if match else self._at

    def _line(self, at: int) -> int:
        return self._lines + self._text.count("\n", 0, at) + 1

    def _error(self, cause: str, at: int) -> BadInput:
        return BadInput(f"it is not valid JSON: {cause} at line {self._line(at)}")
