"""Whose fault are refusals: each event's, or a wrong setting that makes the receiver refuse them all? No I/O."""

import sys
from enum import Enum, auto

from sharedpq.base.tasks import monotonic

HOLD_AFTER = 100  # Single events refused in a row.
CHECK_SECONDS = 5.0
TAKES_SOME_FOR = 30.0  # Seconds for which a receiver that took an event counts as one that takes some.
LONG_RUNS_FOR = 600.0  # Seconds for which a long run of refusals that ended by itself makes others credible.


class HoldState(Enum):
    OFF = auto()  # Refused events become dead letters.
    CHECKING = auto()  # They no longer do, and quick probes look all over the backlog for an event that is taken.
    ON = auto()  # None was found, so the operator is told, and the probes back off.


class Hold:
    """It passes through each `HoldState` in turn. Any event that is taken turns it off."""

    def __init__(self) -> None:
        self.state = HoldState.OFF
        self.refusals = 0  # In a row.
        self.probes = 0  # Refused in this state.
        self._checking_since = self._taken_at = self._long_run_at = float("-inf")

    @property
    def took_events_lately(self) -> bool:
        return monotonic() < self._taken_at + TAKES_SOME_FOR

    @property
    def allowance(self) -> int:
        """How many more events may become dead letters before the receiver has to take one."""
        if self.state is not HoldState.OFF:
            return 0
        if monotonic() < self._long_run_at + LONG_RUNS_FOR and self.took_events_lately:
            return sys.maxsize
        return max(1, HOLD_AFTER - self.refusals)

    def note_success(self) -> None:
        self._taken_at = monotonic()
        if self.refusals >= HOLD_AFTER:
            self._long_run_at = self._taken_at
        self.state, self.refusals, self.probes = HoldState.OFF, 0, 0

    def note_refusal(self) -> None:
        if self.allowance == 1:
            self.state, self._checking_since = HoldState.CHECKING, monotonic()
        elif self.state is HoldState.CHECKING and monotonic() >= self._checking_since + CHECK_SECONDS:
            self.state, self.probes = HoldState.ON, 0
        elif self.state is not HoldState.OFF:
            self.probes += 1
        self.refusals += 1
