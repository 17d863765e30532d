"""All that is known of how a destination is faring. The log, the lease, metrics and alerts all read it here."""

import logging

from sharedpq.base.tasks import Cooldown, backoff, monotonic
from sharedpq.base.units import plural
from sharedpq.contracts.destination import DestinationSettings, SendFailed
from sharedpq.node.consumer_health import ConsumerHealth
from sharedpq.queue.context import Context
from sharedpq.relay.delivery.ceiling import Ceiling
from sharedpq.relay.delivery.endpoints import Endpoints, EndpointState
from sharedpq.relay.delivery.hold import HOLD_AFTER, Hold, HoldState

log = logging.getLogger("sharedpq")
SLOW_SECONDS = 1.0
CHECK_INTERVAL = 0.05  # Between the probes that come before a hold.


class Health(ConsumerHealth):
    """A destination is healthy, failing or held. The last two count as down.

    - Failing: the last request to every endpoint failed. An answer to a later one ends that, even a refusal.
    - Held: it takes none of the events that it is offered; see `Hold`.

    A healthy one may still have a stuck event, which fails while others pass. That is then its last error.
    """

    def __init__(self, context: Context, name: str, settings: DestinationSettings, endpoints: Endpoints) -> None:
        super().__init__(context.now)
        self.name, self.settings = name, settings
        self.endpoints = endpoints
        self.hold = Hold()
        self.ceiling = Ceiling(settings.concurrency)
        self.probe_at = 0.0
        self.final_failure: str | None = None  # Why this process will never reach the destination again.
        self._rng = context.rng
        self._stuck: str | None = None
        self._postponed: str | None = None
        self._warnings = Cooldown()

    @property
    def slots(self) -> int:
        return self.ceiling.requests

    @property
    def is_sending(self) -> bool:
        return self.endpoints.has_requests

    @property
    def is_probing(self) -> bool:
        """Whether the destination gets only probes of one event, and no dead letters are made."""
        return self.hold.state is not HoldState.OFF

    @property
    def is_held(self) -> bool:
        return self.hold.state is HoldState.ON

    @property
    def takes_events(self) -> bool:
        """Whether it is neither down nor limited to probes."""
        return not (self.is_down or self.is_probing)

    @property
    def is_down(self) -> bool:
        return self.endpoints.all_failing or self.is_held

    @property
    def unanswered_since(self) -> float | None:
        since = self.endpoints.unanswered_since
        return None if since is None else self._now() - (monotonic() - since)

    def reconfigure(self, name: str, settings: DestinationSettings, endpoints: Endpoints) -> None:
        """New endpoints start with a clean record, so that a mended URL or token is tried at once."""
        if endpoints is not self.endpoints:
            self.endpoints, self.hold, self.probe_at = endpoints, Hold(), 0.0
        if settings.concurrency != self.ceiling.most:
            self.ceiling = Ceiling(settings.concurrency)
        self.name, self.settings = name, settings

    def forget_errors(self) -> None:
        """With no receiver left, no success will ever clear them."""
        self.hold, self.last_error, self._stuck, self._postponed = Hold(), None, None, None

    def note_answer(self, endpoint: EndpointState, started: float) -> None:
        """Record that an endpoint judged a request's events, whether or not it took them."""
        was_failing, limit = endpoint.failures, min(SLOW_SECONDS, self.settings.queue.backpressure_after)
        endpoint.note_answer(started, was_slow=monotonic() - started >= limit)
        if was_failing and not endpoint.failures:
            label = endpoint.receiver.label
            log.info("destination %s: %s works again", self.name, label, extra=self._fields("healthy"))

    def note_failure(self, endpoint: EndpointState, started: float, failure: SendFailed) -> None:
        if not endpoint.failures:
            log.warning("destination %s is failing: %s", self.name, str(failure), extra=self._fields("failing"))
        endpoint.note_failure(started, failure.retry_after, self.backoff)
        if self.endpoints.all_failing:
            # The reply that a stuck event gets is no news, and must not hide that event's id.
            self.note_error(self._stuck if self._stuck and self._stuck.startswith(f"{failure}; ") else str(failure))
            self.ceiling.note_failure()
        if failure.is_final:
            self.final_failure = str(failure)

    def note_success(self) -> None:
        """Record that the destination took at least one event."""
        super().note_success()
        self.last_error = self._stuck or self._postponed
        if self.is_held:
            log.info("destination %s takes events again", self.name, extra=self._fields("healthy"))
        self.hold.note_success()

    def note_refusal(self, reason: str) -> None:
        """Record that the destination refused one event, and took none with it."""
        was = self.hold.state
        self.hold.note_refusal()
        if self.hold.state is HoldState.CHECKING:
            self.probe_at = monotonic() + CHECK_INTERVAL
        elif self.hold.state is HoldState.ON:
            self.probe_at = monotonic() + self.backoff(self.hold.probes + 1)
            self.note_error(f"every event is refused: {reason}")
            if was is not HoldState.ON:
                log.error(
                    "destination %s refused %d events in a row, so its backlog is held until it takes one: %s",
                    *(self.name, HOLD_AFTER, reason),
                    extra=self._fields("held"),
                )

    def note_stuck(self, event_id: str, failure: SendFailed, others: int, *, lasts: bool = True) -> None:
        """Record that one event fails by itself, like `others` before it. If it `lasts`, no success clears that."""
        effect = "its lane waits" if self.settings.queue.strict_ordering else "it is set aside and retried"
        also = f", with {plural(others, 'other event')}" if others else ""
        remedy = self.settings.remedy
        if self.settings.retry.max_attempts:
            remedy = "retry.max_attempts will end it" + " once the receiver takes another" * failure.spares_attempt
        text = self._report_stuck(event_id, failure, effect + also, remedy, is_singled_out=lasts)
        self._stuck = text if lasts else self._stuck

    def note_blocking(self, event_id: str, failure: SendFailed) -> None:
        """Record that one event fails by itself, and has no queue of the destination to wait in."""
        remedy = f"give the destination a queue, and {self.settings.remedy}"
        self._report_stuck(event_id, failure, "its source waits", remedy)

    def note_postponed(self, failure: SendFailed) -> None:
        """Record that events wait because their own index or tenant is blocked. No success clears that."""
        remedy = "retry.max_attempts will end them"
        if not self.settings.retry.max_attempts:
            remedy = "unblock it, or set retry.max_attempts to make them dead letters"
        self._postponed = f"{failure}; the events that go there are set aside and retried, while others flow; {remedy}"
        self.note_error(self._postponed)
        if self._warnings.allows():
            fields = {"event": "blocked_target", "destination": self.name}
            log.warning("destination %s: %s", self.name, self._postponed, extra=fields)

    def clear_postponed(self) -> None:
        if self.last_error == self._postponed:
            self.last_error = self._stuck
        self._postponed = None

    def clear_stuck(self) -> None:
        if self.last_error == self._stuck:
            self.last_error = self._postponed
        self._stuck = None

    def backoff(self, failures: int) -> float:
        return backoff(failures, self.settings.retry.initial, self.settings.retry.max_interval, self._rng)

    def _report_stuck(
        self, event_id: str, failure: SendFailed, effect: str, remedy: str, *, is_singled_out: bool = True
    ) -> str:
        finding = f"event {event_id} fails when sent alone, so {effect}"
        if is_singled_out:
            text = f"{failure}; {finding}. If it is at fault, {remedy}"
        else:
            text = f"{failure}; the receiver may be down, as even {finding}. Only if it takes other events, {remedy}"
        self.note_error(text)
        if self._warnings.allows():
            fields = {"event": "stuck_event", "destination": self.name, "id": event_id}
            log.warning("destination %s: %s", self.name, text, extra=fields)
        return text

    def _fields(self, health: str) -> dict[str, str]:
        return {"event": "destination", "destination": self.name, "health": health}
