"""A queue's settings."""

from typing import Annotated, Literal, Self

import pydantic

from sharedpq.base.settings import BadKey, Choice, Duration, Positive, Settings, Size, check_name
from sharedpq.base.units import GB, MB
from sharedpq.format.codecs import Codec
from sharedpq.format.names import SOURCE_PREFIX

MAX_EVENT = 256 * MB
SEGMENT_SIZE = MB
GROWN_SEGMENT_SIZE = 8 * MB  # For the relay on an object store, while its senders do not wait for each other.
OBJECT_STORE_FLUSH_INTERVAL = 0.25  # For the relay. Each write is billed, so a trickle makes four a second.


def check_queue_name(name: str) -> str:
    if name.startswith(SOURCE_PREFIX):
        raise ValueError(f"{name!r} is reserved: names that start with {SOURCE_PREFIX!r} belong to sources")
    return check_name(name)


def auto_is_none(value: object) -> object:
    return None if isinstance(value, str) and value.strip().lower() == "auto" else value


Auto = pydantic.BeforeValidator(auto_is_none)
Percent = Annotated[
    float, pydantic.BeforeValidator(lambda value: str(value).strip().rstrip("% ")), pydantic.Field(gt=0, le=100)
]
Ordering = Literal["strict", "oldest_first", "newest_first"]
QueueName = Annotated[str, pydantic.AfterValidator(check_queue_name)]


class QueueSettings(Settings):
    max_size: Annotated[Size, Positive] = 5 * GB
    when_full: Annotated[Literal["block", "drop_new", "drop_oldest"], Choice] = "block"
    max_age: Annotated[Duration, Positive] | None = None
    segment_size: Annotated[Annotated[Size, Positive] | None, Auto] = None
    buffer_size: Annotated[Size, Positive] = 16 * MB
    flush_interval: Annotated[Duration | None, Auto] = None
    commit_interval: Duration = 1.0
    compression: Annotated[Literal["none", "gzip", "zstd"], Choice] = "none"
    ordering: Annotated[Ordering, Choice] = "strict"
    strict_ordering: bool = True  # The older way to choose. Each of the two keys is filled in from the other.
    drain_rate: Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)] = 0
    _follows_senders: bool = False

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if "ordering" not in self.model_fields_set:
            self.__dict__["ordering"] = "strict" if self.strict_ordering else "newest_first"
        elif "strict_ordering" not in self.model_fields_set:
            self.__dict__["strict_ordering"] = self.ordering == "strict"
        elif self.strict_ordering != (self.ordering == "strict"):
            raise BadKey("strict_ordering", f"contradicts ordering: {self.ordering}; set only ordering")
        if self.drain_rate and self.ordering != "newest_first":
            raise BadKey("drain_rate", "needs ordering: newest_first, or new events would be slowed too")
        if self.usual_segment_size > MAX_EVENT:
            raise BadKey("segment_size", "must be 256MB or less")
        return self

    @property
    def follows_senders(self) -> bool:
        """Whether `flush_interval` is ours and not the user's, and so may be fitted to senders that wait."""
        return self._follows_senders

    @property
    def usual_segment_size(self) -> int:
        return self.segment_size or SEGMENT_SIZE

    @property
    def grown_segment_size(self) -> int:
        """One segment must be able to fill while the last is written, and must be a small part of the queue."""
        if self.segment_size or not (self._follows_senders and self.flush_interval):
            return self.usual_segment_size
        return max(SEGMENT_SIZE, min(GROWN_SEGMENT_SIZE, self.buffer_size // 2, self.max_size // 16))

    @property
    def codec(self) -> Codec:
        return Codec[self.compression.upper()]


class RelayQueueSettings(QueueSettings):
    usage_percent: Percent | None = None
    when_store_fails: Annotated[Literal["send", "block"], Choice] = "send"

    def for_store(self, *, is_remote: bool) -> Self:
        """Fill in the defaults that depend on the kind of store."""
        if self.flush_interval is not None:
            return self
        interval = OBJECT_STORE_FLUSH_INTERVAL if is_remote else 0
        return self.model_copy(update={"flush_interval": interval})._following_senders()

    def _following_senders(self) -> Self:
        self._follows_senders = True
        return self

    @property
    def sends_without_store(self) -> bool:
        """With no commit interval, the operator has asked that no batch is sent before the last one is recorded."""
        return self.when_store_fails == "send" and self.commit_interval > 0
