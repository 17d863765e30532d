"""A destination's receivers, what each has shown lately, and the choice among them."""

import asyncio
from collections.abc import Callable, Collection, Sequence

from sharedpq.base.tasks import earliest, monotonic
from sharedpq.contracts.destination import Receiver

IDLE_POLL = 0.1
SHUN_FACTOR = 10  # While others work, a failing receiver may waste at most a tenth of the time.


class EndpointState:
    """An endpoint is working, or failing from a failed request until one that began later is answered.

    A failing endpoint waits out a backoff, and then gets one request at a time.
    """

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self.failures = 0
        self.retry_at = 0.0
        self.slow_since: float | None = None  # The start of an unbroken series of slow answers.
        self.requests: list[float] = []  # When each one in flight began.
        self._failed_at = self._answered_at = float("-inf")
        self._shunned_until = self._answer_took = 0.0

    def is_usable(self, *, others_work: bool) -> bool:
        if not self.failures:
            return True
        now = monotonic()
        return self.retry_at <= now and not self.requests and not (others_work and now < self._shunned_until)

    def serves_others(self, started: float) -> bool:
        """Whether it has answered another request since one that it turned away began, or works on another.

        A newer request may have overtaken this one. That counts only while its answer is not yet due, or else a
        receiver that hangs would pass for a busy one.
        """
        is_early = monotonic() - started < self._answer_took
        has_other = any(is_early or at <= started for at in self.requests)
        return not self.failures and (self._answered_at > started or has_other)

    def begin_request(self) -> float:
        self.requests.append(started := monotonic())
        return started

    def end_request(self, started: float) -> None:
        self.requests.remove(started)

    def note_answer(self, started: float, *, was_slow: bool) -> None:
        self.slow_since = earliest(self.slow_since, started) if was_slow else None
        self._answered_at = monotonic()
        self._answer_took = self._answered_at - started
        if started >= self._failed_at:
            self.failures = 0

    def note_progress(self) -> None:
        """Keep the backoff from growing while the receiver takes a part of each request."""
        self.failures = min(self.failures, 1)

    def note_failure(self, started: float, retry_after: float, backoff: Callable[[int], float]) -> None:
        now = monotonic()
        if started >= self._failed_at:  # Requests that were in flight together count as one failure.
            self.failures += 1
            self._failed_at = now
            self.retry_at = now + backoff(self.failures)
            self._shunned_until = now + SHUN_FACTOR * (now - started)
        self.retry_at = max(self.retry_at, now + retry_after)


class Endpoints:
    """A destination that only stores has none, and is never failing."""

    def __init__(self, receivers: Sequence[Receiver]) -> None:
        self._states = [EndpointState(receiver) for receiver in receivers]  # The least recently used is first.

    @property
    def all_failing(self) -> bool:
        return bool(self._states) and all(state.failures for state in self._states)

    @property
    def has_requests(self) -> bool:
        return any(state.requests for state in self._states)

    @property
    def past_backoff(self) -> int:
        return sum(state.retry_at <= monotonic() for state in self._states)

    @property
    def next_retry_at(self) -> float | None:
        return min((state.retry_at for state in self._states if state.retry_at > monotonic()), default=None)

    @property
    def unanswered_since(self) -> float | None:
        """Since when every usable receiver has owed an answer."""
        return self._since_all(lambda state: earliest(*state.requests))

    @property
    def slow_since(self) -> float | None:
        """Since when every usable receiver has answered slowly, or not yet."""
        return self._since_all(lambda state: earliest(state.slow_since, *state.requests))

    def choose(self, tried: Collection[EndpointState], *, ignore_backoff: bool = False) -> EndpointState | None:
        """Return the usable endpoint with the fewest requests in flight. Those that are level take turns."""
        others_work = not self.all_failing
        untried = [state for state in self._states if state not in tried]
        usable = [state for state in untried if ignore_backoff or state.is_usable(others_work=others_work)]
        if chosen := min(usable, key=lambda state: len(state.requests), default=None):
            self._states.remove(chosen)
            self._states.append(chosen)
        return chosen

    async def close_when_idle(self) -> None:
        """Every request has its own time-out, so this ends."""
        try:
            while self.has_requests:
                await asyncio.sleep(IDLE_POLL)
        finally:
            await self.close()

    async def close(self) -> None:
        for state in self._states:
            await state.receiver.close()

    def _since_all(self, since: Callable[[EndpointState], float | None]) -> float | None:
        """Return when a condition came to hold for all the working endpoints, or for any if none works."""
        usable = [state for state in self._states if not state.failures] or self._states
        moments = [moment for state in usable if (moment := since(state)) is not None]
        return max(moments) if moments and (len(moments) == len(usable) or self.all_failing) else None
