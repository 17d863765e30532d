"""What a source is given, and what it must provide."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple, Protocol

import pydantic

from sharedpq.base.errors import Closed, Error, QueueFull
from sharedpq.base.memory import MemoryBudget
from sharedpq.base.settings import Choice, OneOrMore, Positive, Settings, Size
from sharedpq.base.tasks import Tasks
from sharedpq.base.threads import Runner
from sharedpq.base.units import MB
from sharedpq.format.block import Block
from sharedpq.node.shutdown import ShutdownPlan
from sharedpq.payload.lines import BadInput
from sharedpq.queue.settings import MAX_EVENT, RelayQueueSettings

NOT_STORED = "the events cannot be stored now; send them again"


def for_senders(error: Error) -> str:
    """Return what a reply may say of an error. Any but these kinds can name the store's path, keys or endpoint."""
    return str(error) if isinstance(error, BadInput | QueueFull | Closed) else NOT_STORED


class Receipt(NamedTuple):
    accepted: int  # Events that are safe with at least one destination.
    dropped: int  # Events that at least one destination's policy discarded.


class Intake(Protocol):
    name: str
    cpu: Runner
    memory: MemoryBudget  # A source charges `receiving` for what it has read, and `parsing` for the rest.
    tasks: Tasks  # The parent of a source's own, so that a bug in one stops the node.
    now: Callable[[], float]  # The store's clock.
    not_ready: Callable[[], str | None]  # Why senders should go to another node, if they should.

    @property
    def takes_compound_events(self) -> bool:
        """Whether any of its destinations takes them whole; see expansion.py."""

    async def accept(self, blocks: Sequence[Block], attributes: bytes, timeout: float) -> Receipt:
        """Return once the events are safe. Only then acknowledge them.

        After `timeout` seconds of being blocked this raises `sharedpq.Error`, and part may still arrive.
        A block's own `attributes` and `time` are kept.
        """

    async def retry_until_stored(self, blocks: Sequence[Block], *, is_answered: bool = False) -> None:
        """Like `accept`, for blocks that have their attributes and time. It gives up only by raising Closed.

        Unless a sender `is_answered` afterwards, dead letters may wait in memory while the store is down.
        """

    async def dead_letter(self, blocks: Sequence[Block], attributes: bytes) -> None:
        """Return once invalid input, each block with its `reason`, is durable, or raise `sharedpq.Error`."""

    def defer_dead_letters(self, blocks: Sequence[Block]) -> bool:
        """If the store is down, let invalid input wait for it in memory, and return whether there is room for that.

        It is not safe there, so only a source that never acknowledges may call this.
        """

    def overdraw(self, size: int) -> None:
        """Let the queues pass `max_size` by this much, to save events at a stop that nobody would send again.

        Calls add up, and a source takes its own back with a negative size when it has stopped.
        """

    def drop(self, reason: str, events: int, size: int) -> None:
        """Count events that a protocol with no way to refuse them had to discard."""


class Source(Protocol):
    """It is *built*, then *running* from `start`, and ended by `wind_down` and `stop`, also while the node runs on.

    One that was never started holds nothing, and may be stopped or dropped.
    """

    async def start(self) -> str:
        """Begin to take events, and return where, for the log."""

    async def update(self, settings: "SourceSettings") -> None:
        """Take settings that its own `can_become`, while running. This never raises, and closes no socket.

        What an open connection cannot change, such as its framing or its certificate, applies to new ones.
        """

    async def wind_down(self, plan: ShutdownPlan) -> None:
        """Pass on what has been read and would not be sent again, by `plan.saved_by`. The intake is still open."""

    async def stop(self, deadline: float) -> None:
        """Take no more, and answer the senders that are waiting by the deadline."""


class SourceQueueSettings(RelayQueueSettings):
    mode: Annotated[Literal["always_on", "smart"], Choice] = "always_on"


class SourceSettings(Settings):
    # Whether a sender that waits for its answer gathers no further events meanwhile, as a stream or a broker does.
    senders_wait: ClassVar[bool] = False
    may_overlap: ClassVar[bool] = True  # Whether it may start while a source that it replaces is still stopping.

    type: Annotated[str, Choice]
    destinations: Annotated[list[str], OneOrMore, pydantic.Field(min_length=1)] | None = None
    max_event: Annotated[Size, Positive, pydantic.Field(le=MAX_EVENT)] = MB
    on_invalid: Annotated[Literal["reject", "dead_letter"], Choice] = "reject"
    queue: SourceQueueSettings | None = None

    def can_become(self, other: "SourceSettings") -> bool:
        """Whether a running source with these settings can take the others without closing a socket.

        `destinations` and `queue` belong to its intake, so they do not count here.
        """
        return type(other) is type(self) and other.fixed == self.fixed

    @property
    def fixed(self) -> object:
        """The settings that a running source cannot change, such as its address."""
        return None

    def check(self) -> None:
        """Load what the source needs, such as certificates, or raise ConfigError. This blocks, and opens no socket."""

    @abstractmethod
    def build(self, intake: Intake) -> Source: ...
