"""Checking an export request at intake, a part at a time."""

from typing import Any, NamedTuple

import msgspec

from sharedpq.base.units import KB, MB, format_size
from sharedpq.format.block import Block
from sharedpq.payload.invalid import Sifted, Sorter
from sharedpq.payload.lines import BadInput, TooLarge
from sharedpq.protocols.otlp.messages import SCHEMAS, count_items, parse, parts_of
from sharedpq.protocols.otlp.parts import MAX_VALUES
from sharedpq.protocols.otlp.stored import Kind
from sharedpq.protocols.otlp.usual_json import Unusual, read_usual, size_bound

PART_SIZE = 256 * KB
MAX_REPEATED = 1024 * MB  # A request's resources and scopes, counted once for each of their log records.
# Setting invalid items apart repeats their resources and scopes. Once it has added this much, parts are kept whole.
MAX_GROWTH = 8 * MB
PART_OVERHEAD = 200


class Export(NamedTuple):
    events: Sifted
    items: int  # In the sound events.


class Check:
    """The totals of one request's parts so far."""

    max_whole = PART_SIZE  # A larger request is cut into parts.

    def __init__(self, kind: Kind, max_event: int, max_items: int) -> None:
        self.items = 0
        self.is_empty = True
        self._kind, self._max_event, self._max_items = kind, max_event, max_items
        self._repeated = 0

    def add(self, part: bytes) -> None:
        """Count a part, or raise BadInput and count nothing of it."""
        signal, request = self._kind.otlp_signal, parse(self._kind, part)
        if signal == "logs":
            self._repeated += _check_records(request, self._max_event if len(part) > self._max_event else None)
        self.items += count_items(signal, request)
        self.is_empty &= not request.ListFields()

    @property
    def excess(self) -> str | None:
        """What makes the request as a whole too large, though each part is sound."""
        if self._repeated > MAX_REPEATED:
            return f"with its resource in each log record, the request is over {format_size(MAX_REPEATED)}"
        if self.items > self._max_items:
            return f"the request has more than {self._max_items:,} {SCHEMAS[self._kind.otlp_signal].item}s"
        return None

    def as_it_came(self, body: bytes) -> Export:
        return Export(Sifted([] if self.is_empty else [Block.of([body])]), self.items)


class QuickCheck(Check):
    """Passes usual JSON that a `Check` would pass, with the same count. It overrates sizes, so it cannot refuse."""

    # Cutting JSON costs several times as much as this check. Up to this size it cannot have too many values.
    max_whole = 2 * MAX_VALUES

    def add(self, part: bytes) -> None:
        """Count a part, or raise Unusual."""
        if len(part) > self.max_whole:
            raise Unusual
        signal = self._kind.otlp_signal
        request = read_usual(signal, part)
        if signal == "logs":
            self._add_records(request, may_be_too_large=len(part) > self._max_event)
        self.items += count_items(signal, request)
        self.is_empty &= not any(msgspec.structs.astuple(request))

    def _add_records(self, request: Any, *, may_be_too_large: bool) -> None:
        for logs in request.resource_logs:
            resource = size_bound((logs.resource, logs.schema_url))
            for each in logs.scope_logs:
                self._repeated += (resource + size_bound((each.scope, each.schema_url))) * len(each.log_records)
                if may_be_too_large and max(map(size_bound, each.log_records), default=0) > self._max_event:
                    raise Unusual


class SiftingCheck(Check):
    """Keeps the parts, and cuts one that is refused until its invalid items are each a request of their own."""

    def __init__(self, kind: Kind, max_event: int, max_items: int) -> None:
        super().__init__(kind, max_event, max_items)
        self.size = 0  # Of all that is kept.
        self._sorter = Sorter()
        self._growth = 0

    def add(self, part: bytes) -> None:
        self._sift(part, len(part))

    def finish(self) -> Sifted:
        return self._sorter.finish()

    def _sift(self, part: bytes, size: int) -> None:
        try:
            super().add(part)
        except BadInput as error:
            reason = str(error)
        else:
            self._sorter.add_sound(Block.of([part]))
            self.size += len(part)
            return
        while size and self._growth + len(part) < MAX_GROWTH:
            size //= 4
            if len(smaller := list(parts_of(self._kind, part, size, may_grow=True))) > 1:
                self._growth += sum(len(each) + PART_OVERHEAD for each in smaller) - len(part)
                for each in smaller:
                    self._sift(each, size)
                return
        self._sorter.add(part, reason)
        self.size += len(part)


def _check_records(request: Any, max_event: int | None) -> int:
    """Return the size of the resources and scopes, counted once for each of their log records."""
    repeated = 0
    for logs in request.resource_logs:
        resource = logs.resource.ByteSize() + len(logs.schema_url)
        for each in logs.scope_logs:
            repeated += (resource + each.scope.ByteSize() + len(each.schema_url)) * len(each.log_records)
            if max_event and any(record.ByteSize() > max_event for record in each.log_records):
                raise TooLarge(f"a log record is larger than max_event ({format_size(max_event)})")
    return repeated
