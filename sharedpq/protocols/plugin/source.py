"""A `plugin.Source` as a source."""

import asyncio
import logging
import random
from collections.abc import Collection, Iterable, Mapping
from typing import ClassVar

import pydantic
from msgspec.structs import replace

from sharedpq._library.events import Value, parts_of
from sharedpq.base.errors import Closed
from sharedpq.base.tasks import Signal, Tasks, backoff, monotonic
from sharedpq.base.units import MB, format_size
from sharedpq.contracts.source import Intake, Source, SourceSettings
from sharedpq.format.block import Block, size_of
from sharedpq.node.shutdown import ShutdownPlan
from sharedpq.payload.attributes import attributes
from sharedpq.plugin import Refused
from sharedpq.protocols.plugin.guard import CLOSE_TIMEOUT, Guard, outcome_of
from sharedpq.protocols.plugin.loading import Kind
from sharedpq.protocols.plugin.settings import PluginSettings
from sharedpq.transport.invalid import sort_by_size
from sharedpq.transport.pulling import PullIntake

log = logging.getLogger("sharedpq")
PART_SIZE = MB
FIRST_BACKOFF, LONGEST_BACKOFF = 1.0, 30.0
ACKNOWLEDGING_TIME = 0.5  # At a stop, how long after its last put a plug-in may take to tell its origin.


class Settings(PluginSettings, SourceSettings):
    kind: ClassVar[Kind] = "source"
    may_overlap: ClassVar[bool] = False

    @property
    def fixed(self) -> object:
        return self.type, self.own_keys

    def build(self, intake: Intake) -> Source:
        return PluginSource(self, intake)


class PluginSource:
    def __init__(self, settings: Settings, intake: Intake) -> None:
        self._name, self._type = intake.name, settings.type
        self._guard, self._pull, self._tasks = Guard(settings), PullIntake(intake), Tasks(intake.tasks)
        self._intake = PluginIntake(settings, intake, self._pull)

    async def start(self) -> str:
        self._tasks.spawn(self._keep_running())
        return f"plug-in {self._type}"

    async def update(self, settings: SourceSettings) -> None:
        self._intake.reconfigure(settings)

    async def wind_down(self, plan: ShutdownPlan) -> None:
        await self._intake.wind_down(plan.saved_by)
        await self._tasks.cancel()

    async def stop(self, deadline: float) -> None:
        await self._tasks.cancel()
        self._intake.close()
        await self._guard.close(min(CLOSE_TIMEOUT, max(0, deadline - monotonic())))

    async def _keep_running(self) -> None:
        failures = 0
        while not self._intake.is_stopping:
            began, call = monotonic(), self._guard.begin(lambda source: source.run(self._intake))
            try:
                await asyncio.wait([call])
            finally:
                self._guard.cancel(call)
            if (failure := outcome_of(call)) is None:
                log.info("source %s has ended", self._name, extra={"event": "source_ended", "source": self._name})
                return
            if not self._intake.is_stopping:
                has_worked = self._intake.stored_at >= began or monotonic() - began > LONGEST_BACKOFF
                failures = 1 if has_worked else failures + 1
                self._pull.note_failure(f"{self._type} raised {failure.text}")
                await asyncio.sleep(backoff(failures, FIRST_BACKOFF, LONGEST_BACKOFF, random.Random()))


class PluginIntake:
    """This implements `plugin.Intake`. It is open, then *stopping*, when new puts wait to be cancelled, then closed."""

    def __init__(self, settings: SourceSettings, intake: Intake, pull: PullIntake) -> None:
        self.is_stopping = False
        self.stored_at = float("-inf")
        self._settings, self._pull, self._memory = settings, pull, intake.memory.receiving
        self._attributes = attributes(intake.name, None)
        self._in_flight = 0
        self._has_late_put = self._is_closed = False
        self._changed = Signal()

    async def put(self, events: Iterable[Value]) -> None:
        if isinstance(events, str | bytes | bytearray | memoryview | Mapping | pydantic.BaseModel):
            raise TypeError(f"put takes many events, such as a list, and not one {type(events).__name__}")
        await asyncio.sleep(0)  # A loop that puts nothing, or only what is refused, must not starve the node.
        if self.is_stopping:
            self._has_late_put = True
            self._changed.notify()
            # An error now could make the plug-in cancel its other puts, which are still in flight.
            await self._changed.until(lambda: self._is_closed)
            raise Closed("the source is stopping")
        self._in_flight += 1
        try:
            await self._store(events)
        finally:
            self._in_flight -= 1
            self._changed.notify()

    def reconfigure(self, settings: SourceSettings) -> None:
        self._settings = settings

    async def wind_down(self, deadline: float) -> None:
        """Return once the puts in flight have ended, and the plug-in has had a moment to act on that."""
        self.is_stopping = True
        if await self._changed.until(lambda: not self._in_flight, deadline):
            await self._changed.until(lambda: self._has_late_put, min(deadline, self.stored_at + ACKNOWLEDGING_TIME))

    def close(self) -> None:
        self.is_stopping = self._is_closed = True
        self._changed.notify()

    async def _store(self, events: Iterable[Value]) -> None:
        """Only one part is in memory at a time, however many events there are."""
        holder = object()
        try:
            await self._memory.charge(holder, PART_SIZE)
            # A plug-in that starts over would otherwise repeat the parts before a bad event, each time.
            for part in parts_of(events, PART_SIZE) if isinstance(events, Collection) else ():
                self._check_sizes(part)
                await asyncio.sleep(0)
            for part in parts_of(events, PART_SIZE):
                self._check_sizes(part)
                self._memory.force_charge(holder, size_of(part))
                await self._store_part(part)
        finally:
            self._memory.release(holder)

    async def _store_part(self, part: list[Block]) -> None:
        blocks = [replace(x, attributes=self._attributes) for each in part for x in sort_by_size(each, self._settings)]
        if reason := next((block.reason for block in blocks if block.reason), None):
            self._pull.warn("dead_letter", f"keeps an event as a dead letter: {reason}")
        await self._pull.store(blocks)
        self.stored_at = monotonic()
        self._pull.note_working(self._settings.type)

    def _check_sizes(self, part: list[Block]) -> None:
        limit = self._settings.max_event
        for block in part if self._settings.on_invalid == "reject" else ():
            if len(block.data) > limit and (size := max(map(len, block.events()))) > limit:
                raise Refused(f"an event of {format_size(size)} is larger than max_event ({format_size(limit)})")
