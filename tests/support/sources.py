"""One source with no relay around it, so that a test can start, change and stop it alone."""

import asyncio
import contextlib
import time

from sharedpq.base.memory import MemoryBudget
from sharedpq.base.tasks import Tasks, monotonic
from sharedpq.base.threads import Inline
from sharedpq.base.units import MB
from sharedpq.contracts.source import Receipt
from sharedpq.format.block import count_of
from sharedpq.node.shutdown import ShutdownPlan
from sharedpq.relay.config.registry import SOURCES
from tests.support.live import on_any_port


class ListIntake:
    """Keeps events in a list. It takes them only while `is_open` is set, and raises its `error` if it has one."""

    name, takes_compound_events, now = "in", False, staticmethod(time.time)

    def __init__(self):
        self.cpu, self.memory, self.tasks = Inline(), MemoryBudget(64 * MB), Tasks()
        self.events, self.letters, self.dropped, self.overdraft, self.waiting = [], [], 0, 0, 0
        self.error = None
        self.is_open = asyncio.Event()
        self.is_open.set()

    def not_ready(self):
        return None

    async def accept(self, blocks, attributes=b"", timeout=None):
        self.waiting += 1
        await self.is_open.wait()
        self.waiting -= 1
        if self.error:
            raise self.error
        self.events += [event for block in blocks for event in block.events()]
        return Receipt(count_of(blocks), 0)

    async def retry_until_stored(self, blocks, *, is_answered=False):
        await self.accept(blocks)

    async def dead_letter(self, blocks, attributes):
        if self.error:
            raise self.error
        self.letters += [event for block in blocks for event in block.events()]

    def overdraw(self, size):
        self.overdraft += size

    def drop(self, reason, events, size):
        self.dropped += events


def settings_of(keys):
    return SOURCES.find(keys["type"]).parse(on_any_port(keys))


class LoneSource:
    def __init__(self, keys):
        self.keys, self.intake = keys, ListIntake()
        self.source = settings_of(keys).build(self.intake)

    async def start(self):
        self.url = await self.source.start()
        self.addresses = {"in": self.url}

    @property
    def address(self):
        return "127.0.0.1", int(self.url.partition(" ")[0].rpartition(":")[2])

    async def update(self, **changes):
        former, self.keys = settings_of(self.keys), self.keys | changes
        assert former.can_become(settings_of(self.keys))
        await self.source.update(settings_of(self.keys))

    async def stop(self, seconds=10):
        plan = ShutdownPlan.starting(monotonic(), seconds)
        await self.source.wind_down(plan)
        await self.source.stop(plan.idle_by)


@contextlib.asynccontextmanager
async def lone_source(keys):
    lone = LoneSource(keys)
    try:
        await lone.start()
        yield lone
    finally:
        await lone.source.stop(monotonic())
    assert not lone.intake.tasks.crashed.done()
