"""The limit on a destination's requests in flight. The backlog and waiting senders share it."""

import contextlib
from collections.abc import Callable, Iterator

from sharedpq.base.tasks import Signal, earliest, monotonic
from sharedpq.relay.delivery.health import Health


class Slots:
    """A healthy destination has as many slots as its `Ceiling` allows.

    A failing one has a slot for each endpoint whose backoff has passed. One that gets only probes has one,
    when a probe is due. One that only stores has none, so nothing is taken from its queue.
    """

    def __init__(self, health: Health, wake_drainer: Callable[[], None]) -> None:
        self.busy = 0
        self.waiters = 0  # Senders, who go before the backlog.
        self.changed = Signal()
        self._health, self._wake_drainer = health, wake_drainer
        self._waiting_since: float | None = None

    @property
    def is_free(self) -> bool:
        health, limit = self._health, self._health.ceiling.requests
        if health.endpoints.all_failing:
            limit = min(health.ceiling.most, health.endpoints.past_backoff)
        if health.is_probing:
            limit = min(limit, 1 if monotonic() >= health.probe_at else 0)
        return self.busy < limit and not health.settings.only_stores

    @property
    def free_at(self) -> float | None:
        """The next moment at which `is_free` may change with time alone."""
        health = self._health
        return (
            health.probe_at if health.is_probing and health.probe_at > monotonic() else health.endpoints.next_retry_at
        )

    @property
    def pressed_since(self) -> float | None:
        """Since when every usable receiver has been slow, or senders have waited for a slot without a break."""
        return earliest(self._health.endpoints.slow_since, self._waiting_since)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self.waiters += 1
        self._waiting_since = self._waiting_since or monotonic()
        try:
            yield
        finally:
            self.waiters -= 1
            if not self.waiters:
                self._waiting_since = None
                self._wake_drainer()

    def acquire(self) -> None:
        self.busy += 1

    def release(self) -> None:
        self.busy -= 1
        self.changed.notify()
        self._wake_drainer()
