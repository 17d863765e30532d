"""The events of one download, with their ids, a batch at a time."""

import re
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from sharedpq.base.units import KB, MB
from sharedpq.contracts.source import SourceSettings
from sharedpq.format.block import Block, Origin, split
from sharedpq.payload.attributes import attributes
from sharedpq.payload.files import FileReader, InputFormat, Layout
from sharedpq.payload.json_values import WHOLE
from sharedpq.payload.lines import BadInput
from sharedpq.payload.places import place_prefix
from sharedpq.protocols.s3.download import Download
from sharedpq.transport.invalid import read_limit, sort_by_size
from sharedpq.transport.sqs.client import AwsFailure

BATCH_SIZE = 2 * MB
EXPANSION = 40  # The memory that a byte of a small object is taken to need, unpacked and in its copies.
_ADVICE = "format: json reads values instead, and format: lines ends this warning."
# gzip and zstd are known by their first bytes, whatever the header says. These have no such mark.
_OTHER_ENCODING = re.compile(r"\b(br|deflate|compress|snappy)\b", re.IGNORECASE)


class ObjectEvents:
    def __init__(
        self,
        download: Download,
        source: str,
        settings: SourceSettings,
        form: InputFormat,
        safe: Mapping[str, int],
        warn: Callable[[str], None],
    ) -> None:
        """`safe` has, by the prefix of their ids, how many events an earlier attempt stored. Those are passed over."""
        self.prefix = ""  # Of the ids. It is known from the first event.
        self.count = self._size = 0  # Of the events that have been read.
        self.is_finished = False
        self._download, self._source, self._settings, self._safe = download, source, settings, safe
        self._reader = FileReader(download.url, form, read_limit(settings), warn, _ADVICE)
        self._blocks: Iterator[Block] = self._reader.blocks(download)
        self._fault: BadInput | AwsFailure | None = None

    @property
    def memory(self) -> int:
        """About the most that reading needs: buffers, a batch, and the start of a JSON text, which is read ahead."""
        ahead = max(WHOLE, 2 * read_limit(self._settings))
        is_ahead = self._reader.layout in (Layout.VALUES, Layout.ARRAY) and self._size < 2 * ahead
        most = 3 * BATCH_SIZE + is_ahead * 2 * ahead
        return min(most, 256 * KB + EXPANSION * self._download.size)

    def next_batch(self) -> list[Block]:
        """This blocks. A fault is raised by the call after the one that returns the events before it."""
        if self._fault:
            try:
                raise self._fault
            finally:
                self._fault = None  # Its traceback holds this object.
        download, batch, full_at = self._download, [], self._size + BATCH_SIZE
        if download.size and (encoding := _OTHER_ENCODING.search(download.encoding)):
            raise BadInput(f"its Content-Encoding is {encoding[0]}; use gzip or zstd")
        described = attributes(self._source, None, bucket=download.bucket, key=download.key)
        try:
            for block in self._blocks:
                batch += self._numbered(replace(block, attributes=described))
                self._size += len(block.data)
                if self._size >= full_at:
                    return batch
            self.is_finished = True
        except (BadInput, AwsFailure) as fault:
            self._fault = fault
        return batch

    def _numbered(self, block: Block) -> list[Block]:
        """An event that is too large has a number too, so that max_event changes no other event's id."""
        download, first = self._download, self.count
        # The layout stands for the format, since `auto` and `json` leave open what a file's events are.
        place = download.bucket, download.key, self._reader.layout, download.version
        self.prefix, self.count = self.prefix or place_prefix("s3", *place), first + block.count
        _, new = split([replace(block, origin=Origin(self.prefix, first))], self._safe.get(self.prefix, 0) - first)
        return [part for block in new for part in sort_by_size(block, self._settings)]
