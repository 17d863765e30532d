"""When a node scans. Nodes take turns through `scan.json`, so a fleet scans about once an interval."""

import logging
import math
import random
from collections.abc import AsyncGenerator, Callable

from msgspec.structs import replace

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.tasks import Signal, monotonic
from sharedpq.fleet.claims import CONFIRM_SECONDS
from sharedpq.fleet.last_scan import LastScan, read_last_scan
from sharedpq.fleet.scan import Scan, ScanResult
from sharedpq.fleet.trend import latest_of
from sharedpq_scanner.absence import SLACK_SECONDS

log = logging.getLogger("sharedpq")
LARGEST_FLEET = 10_000  # Up to about this many nodes, the first to wake has a clear lead.


class ScanScheduler:
    """A scan is due when the fleet's last one is an interval old, when one is requested, or when one is repeated."""

    def __init__(
        self,
        scan: Scan,
        interval: float,
        heartbeat: float,
        *,
        measure: bool,
        is_paused: Callable[[], bool] = lambda: False,
    ) -> None:
        self.last = LastScan()  # The fleet's latest scan, by this node or another.
        self._scan, self._heartbeat, self._measure = scan, heartbeat, measure
        # Nodes wake up to a heartbeat late, and an orphan's new owner may need another to see its claim, which it then
        # confirms. With this lead, it has begun within the interval and two heartbeats.
        self._interval = interval - min(2 * CONFIRM_SECONDS, heartbeat / 4, interval / 4)
        self._is_paused = is_paused
        self._changed = Signal()
        self._requested = 1  # A node scans when it starts.
        self._served = 0
        self._must_repeat = False
        self._scanned_at = float("-inf")

    @property
    def is_pending(self) -> bool:
        return self._served < self._requested

    def request(self) -> None:
        """Scan now, whatever other nodes have done."""
        self._requested += 1
        self._changed.notify()

    def repeat_soon(self) -> None:
        """Follow the scan that has just been yielded with another, after a heartbeat."""
        self._must_repeat = True

    async def scans(self, *, alerting: Callable[[], bool]) -> AsyncGenerator[ScanResult, None]:
        """Scan whenever it is due, and yield each result. `alerting` says whether anyone hears of alerts."""
        while True:
            requested, delay = self._requested, self._heartbeat
            try:
                if not self._is_paused():
                    self._must_repeat |= self.is_pending  # So that a request survives a failure of the store.
                    previous, age = await self._read_last_scan()
                    if self._must_repeat or age >= self._interval:
                        self._scanned_at = monotonic()
                        result = await self._scan.routine(previous, measure=self._measure, alerting=alerting())
                        self.last, self._must_repeat = result.summary, False
                        yield result
                        age = monotonic() - self._scanned_at
                    if not self._must_repeat:
                        delay = max(0, self._interval - age) + _stagger(self._scan.store.rng) * self._heartbeat
            except StoreUnavailable as error:
                log.debug("cannot scan: %s", error)
            self._served = requested
            await self._changed.until(lambda: self.is_pending, monotonic() + delay)

    async def _read_last_scan(self) -> tuple[LastScan, float]:
        """Return the fleet's last scan, and the age of the last one that makes a scan by this node needless.

        Another node's scan does not count if it left out what this node needs: the unattended backlog, or the size.
        """
        store = self._scan.store
        record = await read_last_scan(store)
        stored = (record and record.value) or LastScan()
        previous = replace(stored, trend=latest_of(stored.trend, self.last.trend))
        age = monotonic() - self._scanned_at  # This is all that there is to go by if `scan.json` cannot be written.
        if record and previous.unattended is not None and not (self._measure and previous.fleet_bytes is None):
            self.last = previous
            if (recorded := await store.now() - record.written_at) > -SLACK_SECONDS:
                age = min(age, max(recorded, 0))
        return previous, age


def _stagger(rng: random.Random) -> float:
    """Return a random delay in [0, 1], skewed high so that one node usually wakes well before the rest.

    Every node that wakes before the first has written `scan.json` scans too. With a uniform delay that would be a
    fixed share of the fleet. With this one it is about one node, whatever the fleet's size.
    """
    return math.log(rng.uniform(1, LARGEST_FLEET), LARGEST_FLEET)
