"""What a destination must provide. It makes one attempt; retries, splitting and failover happen above it."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Annotated, ClassVar, Literal, Protocol, Self

import pydantic

from sharedpq.base.errors import InvariantBroken
from sharedpq.base.settings import BadKey, Choice, Duration, Positive, Settings, Size
from sharedpq.base.threads import Runner
from sharedpq.base.units import MB
from sharedpq.format.block import Block, count_of
from sharedpq.queue.settings import QueueName, RelayQueueSettings
from sharedpq.routing.conditions import ConditionSetting
from sharedpq.routing.fields import FieldName
from sharedpq.routing.rules import Rule

MAX_GAPS = 64  # Each stretch of finished events between unsent ones costs a mark in the store.


class Cause(Enum):
    """What a failure says about the request. The relay's `Judge` decides what follows from it."""

    UNREACHED = auto()  # No receiver saw the request, so nothing in it can be at fault.
    BUSY = auto()  # The receiver asked for less, as with 429 or 503, or did not answer in time.
    UNCLEAR = auto()  # Any other error, a broken connection, or a reply that means nothing to us.


class SendFailed(Exception):
    """The receiver did not take the events, and may later. The message is safe to log and to store."""

    def __init__(
        self,
        reason: str,
        cause: Cause = Cause.UNCLEAR,
        *,
        retry_after: float = 0,
        spares_attempt: bool = False,
        is_final: bool = False,
    ) -> None:
        super().__init__(reason)
        self.cause = cause
        self.retry_after = retry_after
        self.spares_attempt = spares_attempt  # It is about credentials or settings, so `max_attempts` ignores it.
        self.is_final = is_final  # This process will never reach the receiver again.


class TargetFailed(SendFailed):
    """The receiver works, but not for the index or the tenant that these events chose. Events for others may pass.

    It is given as the failure of a `PartlySent`, whose unsent events must all have failed in this way.
    """


class SendRefused(Exception):
    """The receiver will never take this request as it is: one or more of its events are at fault."""

    def __init__(self, reason: str, *, too_large: bool = False) -> None:
        super().__init__(reason)
        self.too_large = too_large


class PartlySent(Exception):
    """The receiver judged the events one by one. They are numbered from 0, and those not named were delivered."""

    def __init__(
        self, refused: Mapping[int, str] | None = None, unsent: Collection[int] = (), failure: SendFailed | None = None
    ) -> None:
        self.refused = refused or {}  # Each will never be taken, for this reason.
        self.unsent = unsent  # These are sent again: after a backoff if there is a failure, and otherwise at once.
        self.failure = failure
        if unsent and not (refused or failure):
            raise InvariantBroken("events that are to be sent again need a cause, or they would be sent for ever")

    def delivered_any(self, blocks: Sequence[Block]) -> bool:
        return len(self.refused) + len(self.unsent) < count_of(blocks)


class Receiver(Protocol):
    """One address of a destination."""

    label: str  # For people, and free of secrets.

    async def send(self, blocks: Sequence[Block]) -> None:
        """Return once the protocol says that every event is delivered, or raise one of the three above."""

    async def close(self) -> None: ...


class BatchSettings(Settings):
    max_events: pydantic.PositiveInt = 10_000
    max_size: Annotated[Size, Positive] = 4 * MB


class RetrySettings(Settings):
    initial: Annotated[Duration, Positive] = 1.0
    max_interval: Annotated[Duration, Positive] = 30.0
    max_attempts: pydantic.PositiveInt | None = None
    exhausted: Annotated[Literal["dead_letter", "drop"], Choice] = "dead_letter"


class DestinationQueueSettings(RelayQueueSettings):
    name: QueueName | None = None
    mode: Annotated[Literal["always_on", "backpressure", "error"], Choice] = "always_on"
    backpressure_after: Annotated[Duration, Positive] = 30.0


class Policy(Enum):
    """How a destination takes new events. `on_backpressure` and `queue.mode` together name one of these."""

    ALWAYS_QUEUE = auto()
    QUEUE_ON_ERROR = auto()  # Directly, and through the queue while the receiver fails.
    QUEUE_ON_BACKPRESSURE = auto()  # The same, and also while the receiver is slow.
    BLOCK = auto()  # Directly, or else the sender waits and is then told to try again.
    DROP = auto()  # Directly, or else not at all.

    @property
    def has_queue(self) -> bool:
        return self not in (Policy.BLOCK, Policy.DROP)


_POLICIES = {
    "always_on": Policy.ALWAYS_QUEUE,
    "error": Policy.QUEUE_ON_ERROR,
    "backpressure": Policy.QUEUE_ON_BACKPRESSURE,
    "block": Policy.BLOCK,
    "drop_new": Policy.DROP,
}


class DestinationSettings(Settings):
    takes_compound_events: ClassVar[bool] = False  # Whether its receivers get them whole; see expansion.py.
    refuses_late_events: ClassVar[bool] = False  # Whether taking a new event can make them refuse an older one.
    takes_envelopes: ClassVar[bool] = False  # Whether they get HEC's envelopes, even from a source that unwraps.
    only_stores: ClassVar[bool] = False  # Whether it has no receivers, and leaves its queue to another process.

    type: Annotated[str, Choice]
    when: ConditionSetting | None = None
    unless: ConditionSetting | None = None
    otherwise: bool = False
    time_field: FieldName | None = None
    meta_field: Annotated[str, pydantic.Field(min_length=1)] | None = None
    batch: BatchSettings = pydantic.Field(default_factory=BatchSettings)
    concurrency: Annotated[int, pydantic.Field(ge=1, le=1024)] = 8
    retry: RetrySettings = pydantic.Field(default_factory=RetrySettings)
    on_backpressure: Annotated[Literal["queue", "block", "drop_new"], Choice] = "queue"
    queue: DestinationQueueSettings = pydantic.Field(default_factory=DestinationQueueSettings)

    @pydantic.model_validator(mode="after")
    def _check_rule(self) -> Self:
        if self.when and self.otherwise:
            raise BadKey("otherwise", "cannot be used with when; it takes what no other destination's when matches")
        return self

    @property
    def rule(self) -> Rule:
        return Rule(self.when, self.unless, self.otherwise)

    @property
    def policy(self) -> Policy:
        return _POLICIES[self.queue.mode if self.on_backpressure == "queue" else self.on_backpressure]

    @property
    def remedy(self) -> str:
        """What an operator can do about an event that keeps failing."""
        return "set retry.max_attempts to make it a dead letter"

    @property
    def templates(self) -> dict[str, str]:
        """Its templates, by their keys, for `check` to look through."""
        return {}

    def lacks_for(self, source_type: str) -> str | None:
        """Return a key that is not set, and that the events of a source of this type would need."""
        return None

    @abstractmethod
    def build(self, cpu: Runner) -> list[Receiver]:
        """This may read files, and needs no event loop. A receiver that has never sent can be dropped unclosed."""
