"""Whose fault is a failure: the receiver's, the request's size, or one event's? No I/O.

A status alone cannot say, so this goes by what the receiver has shown. At first a failure is the receiver's, and is
followed by a backoff. A request that keeps failing is made smaller. If a smaller one then passes, the receiver may
be selective, and for a while failures are blamed on the request: it is halved at once, until it passes or one event
is left. Nothing here makes a dead letter.
"""

from sharedpq.base.bounded import remember
from sharedpq.base.tasks import monotonic
from sharedpq.base.units import KB
from sharedpq.contracts.destination import Cause, SendFailed, TargetFailed
from sharedpq.format.block import Block, Limits, Origin, count_of, size_of

REMEMBERED_FOR = 60.0  # Seconds for which a lesson about the receiver holds.
SMALLEST_CEILING = 64 * KB
DIVISORS = (1, 4, 16, 256)  # Of a request's size, after each failure in a row. The first may be a passing one.
MAX_BLAMED_IN_A_ROW = 16  # After this many single events fail with none taken, the receiver is at fault after all.
MAX_REMEMBERED = 20_000


class Judge:
    """The receiver is trusted, doubted (a smaller request passed), or known to be selective.

    It is known to be selective once one event has failed twice, with another taken in between. Only then is even a
    "busy" blamed on the request, since retrying an overloaded receiver at once would do harm.
    """

    def __init__(self, full: Limits) -> None:
        self.successes = 0  # Requests of which the receiver took anything.
        self._full = self._limits = full
        self._failures = 0  # In a row, and not blamed on the request.
        self._failed_at = float("-inf")
        self._blamed_in_a_row = 0
        self._doubted_until = self._selective_until = float("-inf")
        self._failed_alone: dict[Origin | None, int] = {}  # By event: `successes` when it last did.
        self._largest_taken, self._largest_until = 0, float("-inf")
        self._ceiling, self._ceiling_until = full.size, float("-inf")

    @property
    def limits(self) -> Limits:
        """The most that the next request should hold."""
        if monotonic() < self._ceiling_until:
            return self._limits._replace(size=min(self._limits.size, self._ceiling))
        return self._limits

    @property
    def is_at_one_event(self) -> bool:
        """Whether even single events fail, so that only trying a different one can show more."""
        return self._limits.events == 1 and self._failures > 0

    def set_full(self, full: Limits) -> None:
        """Begin again with full requests, since the batch limits or the receivers are new."""
        self._full = self._limits = full
        self._failures = 0
        self._ceiling_until = float("-inf")

    def has_failed_alone(self, event: Block) -> bool:
        return event.origin in self._failed_alone

    def blames_request(self, request: list[Block], failure: SendFailed, *, took_some: bool) -> bool:
        """Whether to go on at once with other events or smaller requests, and not count the receiver as failing."""
        if failure.cause is Cause.UNREACHED or failure.retry_after or isinstance(failure, TargetFailed):
            return False
        if self._is_singled_out(request):
            return True
        now = monotonic()
        if failure.cause is Cause.BUSY:
            is_plausible = now < self._selective_until and not took_some
        else:
            is_plausible = now < self._doubted_until or took_some
        is_known = count_of(request) == 1 and self.has_failed_alone(request[0])  # And nothing has passed since.
        return is_plausible and not is_known and self._blamed_in_a_row < MAX_BLAMED_IN_A_ROW

    def note_success(self, request: list[Block]) -> None:
        now = monotonic()
        self.successes += 1
        if self._failures and self._limits != self._full:
            self._doubted_until = max(self._doubted_until, now + REMEMBERED_FOR)
        if not self.is_at_one_event:  # Otherwise the event that failed alone is first tried alone once more.
            self._double_limits()
        self._failures = self._blamed_in_a_row = 0
        if (size := size_of(request)) >= self._largest_taken or now >= self._largest_until:
            self._largest_taken, self._largest_until = size, now + REMEMBERED_FOR

    def note_postponed(self) -> None:
        """Record a request whose events were all for a blocked index or tenant. So its size was not at fault."""
        self._double_limits()
        self._failures = 0

    def note_failure(self, request: list[Block], failure: SendFailed, started: float, *, blamed: bool) -> None:
        """Record a request of which nothing was taken."""
        if failure.cause is Cause.UNREACHED:
            return
        count, size, now = count_of(request), size_of(request), monotonic()
        is_growing = not self._failures and now < self._doubted_until
        if count == 1:
            self._note_lone_failure(request, blamed=blamed)
        elif is_growing and size > self._largest_taken:
            self.note_too_large(request)
        if not blamed and started >= self._failed_at:  # Requests that were in flight together count as one failure.
            divisor = max(DIVISORS[min(self._failures, len(DIVISORS) - 1)], 2 if is_growing else 1)
            self._failures, self._failed_at = self._failures + 1, now
            if divisor > 1:
                self._limits = Limits(max(1, count // divisor), size // min(count, divisor))

    def note_too_large(self, request: list[Block]) -> None:
        """Stop requests from growing back to this size for a while."""
        if count_of(request) > 1 and (size := size_of(request)) > SMALLEST_CEILING:
            now = monotonic()
            ceiling = self._ceiling if now < self._ceiling_until else self._full.size
            self._ceiling, self._ceiling_until = min(ceiling, max(SMALLEST_CEILING, size // 2)), now + REMEMBERED_FOR
            if now < self._doubted_until:  # So that the next try of a larger size costs no backoff.
                self._doubted_until = self._ceiling_until + REMEMBERED_FOR

    def _double_limits(self) -> None:
        self._limits = Limits(
            min(2 * self._limits.events, self._full.events), min(2 * self._limits.size, self._full.size)
        )

    def _is_singled_out(self, request: list[Block]) -> bool:
        """Whether this is one event that has failed alone before, and the receiver has taken others since."""
        return count_of(request) == 1 and self._failed_alone.get(request[0].origin, self.successes) < self.successes

    def _note_lone_failure(self, request: list[Block], *, blamed: bool) -> None:
        if self._is_singled_out(request):
            self._doubted_until = self._selective_until = monotonic() + REMEMBERED_FOR
        elif blamed and not self.has_failed_alone(request[0]):
            self._blamed_in_a_row += 1
        if blamed:
            self._ceiling_until = float("-inf")  # The larger requests failed for this event, not for their size.
        self._failed_alone.pop(request[0].origin, None)
        remember(self._failed_alone, request[0].origin, self.successes, MAX_REMEMBERED)
