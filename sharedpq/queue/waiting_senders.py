"""Telling senders that wait for their answers from independent ones, by their timing alone. No I/O.

On an object store each write is billed, so events wait for a segment to grow. But a sender that waits for its answer
sends nothing meanwhile. Once all such senders are waiting, a delay brings no more events and only slows them down.
They show themselves by all coming back as soon as they are answered.

On a filesystem a small write costs more CPU than several requests, so it waits a moment for those just answered.
"""

RETURN_TIME = 0.04  # For a sender to make its next request.
RETURN_TIME_EACH = 0.002  # For the node to read one.
BRIEF_RETURN_TIME = 0.002  # With no flush interval, a write is put off by no more than this.
LONE_SENDER_CHECK = 10.0  # A sender on a short timer looks like one that waits, until it is kept waiting.


class WaitingSenders:
    """It has *no group*, or knows a *group* of senders, which has so many requests out whenever all of them wait."""

    def __init__(self) -> None:
        self._group = 0
        self._complete_at = 0.0  # When all of the group were last waiting.
        self._formed_at = 0.0
        self._was_late = False  # The group has been late since it last came back in time.
        self._out = 0  # Requests that are not answered yet.
        self._expected, self._expected_by = 0, float("-inf")  # What `_out` returns to, if all come back.
        self._trusts_writes_from = float("-inf")

    @property
    def has_group(self) -> bool:
        return self._group > 0

    @property
    def all_are_waiting(self) -> bool:
        return 0 < self._group <= self._out

    @property
    def back_by(self) -> float:
        """When to stop waiting for the senders that were last answered. Once all are back, that is in the past."""
        return self._expected_by if self._out < self._expected else float("-inf")

    def note_request(self, now: float, interval: float) -> None:
        self._out += 1
        if not interval:
            return  # A group matters only for cutting an interval short.
        is_prompt = now <= self._expected_by
        is_late = self.has_group and not (is_prompt and now <= self._complete_at + interval)
        is_due_for_check = self._group == 1 and now > self._formed_at + LONE_SENDER_CHECK
        is_outnumbered = 0 < self._group < self._out  # So they were not all waiting.
        if is_outnumbered or is_due_for_check or (is_late and (self._was_late or self._out > 1)):
            # Independent senders soon match a small number by chance. So next they must match a whole interval's.
            self._group, self._expected_by, self._trusts_writes_from = 0, float("-inf"), now + interval / 2
        elif is_late:
            # Another queue may have kept them. If this one now did the same, the two would take turns for ever.
            self._was_late, self._complete_at, self._expected_by = True, now, now + self._return_time(interval)
        elif is_prompt and self._out >= (self._group or self._expected):
            self._formed_at = self._formed_at if self._group else now
            self._group, self._complete_at, self._was_late = self._out, now, False

    def note_answers(self, count: int, write_began_at: float, now: float, interval: float) -> None:
        if count and write_began_at >= self._trusts_writes_from:
            self._expected = max(self._out, self._expected if now <= self._expected_by else 0)
            self._expected_by = now + self._return_time(interval)
        self._out -= count

    def _return_time(self, interval: float) -> float:
        return min(RETURN_TIME + RETURN_TIME_EACH * self._expected, interval / 2 or BRIEF_RETURN_TIME)
