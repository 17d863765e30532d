"""Whether the store takes new events. All of a node's queues share one gate."""

import logging
from collections.abc import Callable

from sharedpq.base.errors import Error
from sharedpq.base.tasks import Cooldown, Signal, monotonic
from sharedpq.store.contract import NoSpace

log = logging.getLogger("sharedpq")
RETRY_AFTER = 1.0


class WriteGate:
    """The gate is in one of four states.

    - Open: events are admitted, and each uses up some of the `headroom`.
    - Measuring: the headroom is spent, and senders wait until the store's free space is known again.
    - Full: `shortage` names a limit of the store, and each queue follows its `when_full`.
    - Closed: `closed_by` says why nothing may be written, as when the mount is gone.

    In any of them the store `is_down` if the last heartbeat or write failed, unless that was for lack of space.
    """

    def __init__(self) -> None:
        self.closed_by: Error | None = None
        self.shortage: str | None = None
        self.headroom = float("inf")
        self.unwritten = 0  # Bytes that all queues have admitted and not yet stored.
        self.write_error: Error | None = None  # From the last segment write, unless the store has worked since.
        self.is_down = False
        self._beat_failed = self._write_failed = False
        self._written_at = float("-inf")  # When the last write ended, well or not.
        self._observers: dict[Callable[[], None], None] = {}
        self._warnings = Cooldown()
        self.headroom_spent = Signal()
        self.changed = Signal()  # Whoever waits for room, in the store or in any queue, should look again.

    @property
    def is_worth_a_write(self) -> bool:
        """Whether a write may work though the store is down. Only the heartbeats fail, or it was a while ago."""
        if self.closed_by:
            return False
        return not self._write_failed or (not self.unwritten and monotonic() >= self._written_at + RETRY_AFTER)

    def subscribe(self, observer: Callable[[], None]) -> None:
        """Have the observer called whenever the store goes down or comes back."""
        self._observers[observer] = None

    def unsubscribe(self, observer: Callable[[], None]) -> None:
        self._observers.pop(observer, None)

    def set_closed_by(self, error: Error | None) -> None:
        self.closed_by = error
        self.changed.notify()

    def set_room(self, shortage: str | None, headroom: float) -> None:
        self.shortage, self.headroom = shortage, headroom
        self.changed.notify()

    def note_write(self, error: Error | None) -> None:
        self.write_error, self._write_failed, self._written_at = error, is_outage(error), monotonic()
        if error:
            self.log_failure(error)
        self._update()

    def log_failure(self, error: Error) -> None:
        """Say why events were not stored. Senders are not told, and the failure may end before any alert sees it."""
        # A heartbeat that fails has logged its own cause.
        if not self._beat_failed and self._warnings.allows():
            log.warning("a write to the store failed: %s", error)

    def note_heartbeat(self, error: Error | None) -> None:
        self._beat_failed = is_outage(error)
        self._write_failed &= self._beat_failed
        self.write_error = error and self.write_error
        self._update()

    def spend(self, size: int) -> None:
        """Count bytes that are about to be written against the headroom."""
        self.headroom -= size
        if self.headroom <= 0:
            self.headroom_spent.notify()

    def admit(self, size: int) -> None:
        self.unwritten += size
        self.spend(size)

    def release(self, size: int) -> None:
        """Record that admitted bytes are stored, or never will be."""
        self.unwritten -= size
        self.changed.notify()

    def _update(self) -> None:
        was_down, self.is_down = self.is_down, self._beat_failed or self._write_failed
        for observer in self._observers if self.is_down != was_down else ():
            observer()


def is_outage(error: Error | None) -> bool:
    return error is not None and not isinstance(error, NoSpace)
