"""What the sources that pull their events share: waiting until those are safe, and saying how the source fares."""

import asyncio
import itertools
import logging
import random
from collections.abc import Sequence

from msgspec.structs import replace

from sharedpq.base.errors import Closed, Error
from sharedpq.base.tasks import Cooldown, backoff
from sharedpq.contracts.source import Intake
from sharedpq.format.block import Block

log = logging.getLogger("sharedpq")
PAUSED_AFTER = 5.0  # Events that wait for this long show that something blocks.


async def _store(intake: Intake, blocks: Sequence[Block]) -> None:
    letters = [block for block in blocks if block.reason]
    for failures in itertools.count(1) if letters else ():
        try:
            await intake.dead_letter(letters, b"")
            break
        except Closed:
            raise
        except Error:
            await asyncio.sleep(backoff(failures, 0.1, 2, random.Random()))
    now = intake.now()
    if events := [replace(block, time=now) for block in blocks if not block.reason]:
        await intake.retry_until_stored(events, is_answered=True)


class PullIntake:
    """It logs each change of the source's health: *healthy*, *failing* at its origin, or *paused* by backpressure."""

    def __init__(self, intake: Intake) -> None:
        self._intake, self._source = intake, intake.name
        self._problem: str | None = "starting"
        self._overdue = 0  # Calls of `store` that have waited for long.
        self._warnings = Cooldown()

    async def store(self, blocks: Sequence[Block]) -> None:
        """Return once the blocks are safe, however long that takes, or raise Closed. No destination gets any twice.

        They must have their attributes. Those that have a `reason` become dead letters.
        """
        is_overdue = False

        def note_overdue() -> None:
            nonlocal is_overdue
            is_overdue, self._overdue = True, self._overdue + 1
            if self._overdue == 1 and self._warnings.allows("paused"):
                self._log(logging.WARNING, "paused", "is paused: its events wait for a destination or for the store")

        timer = asyncio.get_running_loop().call_later(PAUSED_AFTER, note_overdue)
        try:
            await _store(self._intake, blocks)
        finally:
            timer.cancel()
            self._overdue -= is_overdue
        if is_overdue and not self._overdue and self._warnings.allows("resumed"):
            self._log(logging.INFO, "healthy", "is no longer paused")

    def note_working(self, where: str) -> None:
        if self._problem is not None:
            self._log(logging.INFO, "healthy", f"consumes from {where}")
        self._problem = None

    def note_failure(self, problem: str) -> None:
        """The text must be printable, and free of secrets."""
        if problem != self._problem:
            self._log(logging.WARNING, "failing", f"is failing: {problem}")
        self._problem = problem

    def warn(self, kind: str, text: str) -> None:
        """Log at most one warning of a kind in a minute."""
        if self._warnings.allows(kind):
            log.warning("source %s %s", self._source, text, extra={"event": kind, "source": self._source})

    def _log(self, level: int, health: str, text: str) -> None:
        fields = {"event": "source", "source": self._source, "health": health}
        log.log(level, "source %s %s", self._source, text, extra=fields)
