"""The events in a file of any size, which may be compressed. `put` and the `s3` source both read with this."""

import functools
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Any, Protocol

from sharedpq.base.units import MB
from sharedpq.format.block import Block
from sharedpq.format.codecs import zstd
from sharedpq.payload.body import parse_json
from sharedpq.payload.json_objects import is_object
from sharedpq.payload.json_values import read_values
from sharedpq.payload.lines import BadInput, LineSplitter, Utf8

MAX_LAYERS = 2  # A service that compresses what it delivers may have been given compressed records.
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # pzstd starts with a frame that is skipped.
_JSON_NAME = re.compile(r"\.json(\.gz|\.zst)?$", re.IGNORECASE)
_JSON_START = re.compile(rb'\{\s*(?:"|$)|\[\s*(?:[{"]|$)')
_OTHER_COMPRESSION = re.compile(
    rb"(?P<zip>PK\x03\x04)|(?P<xz>\xfd7zXZ\x00)|(?P<bzip2>BZh[1-9]1AY&SY)|(?P<lz4>\x04\x22\x4d\x18)"
)


class InputFormat(StrEnum):
    AUTO = "auto"
    LINES = "lines"
    JSON = "json"


class Layout(StrEnum):
    """How a file is cut into events. With the same layout, the same bytes give the same events in the same order."""

    LINES = "lines"
    OBJECT_LINES = "object lines"
    VALUES = "values"
    ARRAY = "array"


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class FileReader:
    """Reads one file. `warn` is told, once, if `auto` may have chosen wrongly. `advice` says how to choose."""

    def __init__(self, name: str, form: InputFormat, max_event: int, warn: Callable[[str], None], advice: str) -> None:
        self._name, self._form, self._max_event, self._warn, self._advice = name, form, max_event, warn, advice
        is_json = form is InputFormat.JSON or (form is InputFormat.AUTO and _JSON_NAME.search(name))
        self.layout = Layout.VALUES if is_json else Layout.LINES  # It is final once there is a block.

    def blocks(self, file: Readable) -> Iterator[Block]:
        """Yield the events as they come. A fault in the content raises BadInput, and the file's own errors pass."""
        try:
            chunks = _text_of(file)
            if self._form is InputFormat.AUTO:
                yield from self._by_name(chunks)
            elif self._form is InputFormat.JSON:
                yield from read_values(chunks, self._max_event, on_array=self._note_array)
            else:
                yield from _read_lines(chunks, self._max_event)
        except (gzip.BadGzipFile, EOFError, zlib.error, zstd.ZstdError) as error:
            raise BadInput(str(error)) from None

    def _by_name(self, chunks: Iterator[bytes]) -> Iterator[Block]:
        name, max_event, head = self._name, self._max_event, bytearray()
        for chunk in chunks:
            head += chunk
            if len(head) > max_event or (b"\n" in chunk and b"\n" in head.lstrip()):
                break
        first_line, has_line_feed = bytes(head.lstrip().partition(b"\n")[0]), b"\n" in head
        chunks = itertools.chain([bytes(head)], chunks)
        del head
        if self.layout is Layout.LINES:
            if _JSON_START.match(first_line) and not is_object(first_line):
                self._warn(f"{name} looks like JSON, but each line is taken as one event. {self._advice}")
            elif b"\r" in first_line.rstrip() and not has_line_feed:
                doubt = "has carriage returns but no line feed, so it is taken as one event"
                self._warn(f"{name} {doubt}. Convert its line ends.")
            yield from _read_lines(chunks, max_event)
        elif is_object(first_line):
            self.layout = Layout.OBJECT_LINES
            doubt = f"{name} has a line that is not JSON by itself, and is taken as one event. {self._advice}"
            warn_once = functools.cache(functools.partial(self._warn, doubt))
            yield from _split_objects(_read_lines(chunks, max_event), max_event, warn_once)
        else:
            yield from read_values(chunks, max_event, read_ahead=True, on_array=self._note_array)

    def _note_array(self) -> None:
        self.layout = Layout.ARRAY


def _text_of(file: Readable) -> Iterator[bytes]:
    """Yield the file as UTF-8. Compression is known by the first bytes."""
    stream: Any = io.BufferedReader(_Reader(file), MB)
    for layers in itertools.count():
        if (magic := stream.peek(10)).startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=stream, mode="rb")
        elif _ZSTD.match(magic):
            stream = zstd.ZstdFile(stream)
        elif packed := _OTHER_COMPRESSION.match(magic):
            raise BadInput(f"it is compressed with {packed.lastgroup}; unpack it first, or use gzip or zstd")
        elif magic.startswith(b"PAR1\x15"):
            raise BadInput("it is a Parquet file; only lines and JSON can be read")
        else:
            break
        if layers == MAX_LAYERS:
            raise BadInput(f"it is compressed more than {MAX_LAYERS} times over")
    decoder = Utf8()
    while data := stream.read1(MB):
        yield decoder.feed(data)
    yield decoder.feed(b"", final=True)


def _read_lines(chunks: Iterator[bytes], max_event: int) -> Iterator[Block]:
    splitter = LineSplitter(max_event)
    for chunk in chunks:
        yield from splitter.feed(chunk)
    yield from splitter.feed(b"", final=True)


def _split_objects(blocks: Iterator[Block], max_event: int, on_doubt: Callable[[], None]) -> Iterator[Block]:
    """In a file with an object on each line, cut any line that has several. Other lines are kept as they are."""
    for block in blocks:
        if block.is_json:
            yield block
            continue
        events: list[bytes] = []
        for line in block.events():
            try:
                values = [event for part in parse_json(line, max_event) for event in part.events()]
            except BadInput:
                on_doubt()
                values = []
            events += values if len(values) > 1 and line.lstrip().startswith(b"{") else [line]
        yield Block.of(events)


class _Reader(io.RawIOBase):
    """Lets any readable object be buffered, and so peeked at."""

    def __init__(self, file: Readable) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
