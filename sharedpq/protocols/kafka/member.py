"""A member of a consumer group, in a thread of its own.

An offset is given to the client only once every record before it is safe. The client commits those each second, at
a rebalance and when it closes, and never commits what it has merely read.
"""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from confluent_kafka import OFFSET_END, Consumer, KafkaError, KafkaException, Message, TopicPartition

from sharedpq.protocols.kafka.client import Client, Problem
from sharedpq.protocols.kafka.settings import KafkaSettings

POLL = 0.1
PAUSE_AFTER = 0.5  # A pause discards what the client has fetched ahead, so an ordinary write is simply waited for.
REVOKE_WAIT = 1.0  # For records on their way to safety. The whole group waits meanwhile.
REQUEST_TIMEOUT = 10.0
PROBE_INTERVAL, PROBE_TIMEOUT = 2.0, 1.0
MAX_RECORDS = 20_000
# After these the client goes on with the partition's next batch, and a later commit would pass the unread one.
UNREADABLE = {KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG, KafkaError._NOT_IMPLEMENTED}
ORDINARY_IN_COMMIT = {KafkaError._NO_OFFSET, KafkaError.REBALANCE_IN_PROGRESS}
Place = tuple[str | None, int | None]  # A topic, and one of its partitions.


class Subscription(NamedTuple):
    topics: list[str]
    starts_at_end: bool
    batch_size: int
    defaults: Mapping[str, object]


class Host(Protocol):
    """The source, as the member's thread may call it."""

    def store(self, records: Sequence[Message], cluster: str) -> "concurrent.futures.Future[None]": ...

    def note_working(self) -> None: ...

    def note_failure(self, problem: Problem) -> None: ...

    def warn(self, kind: str, text: str) -> None: ...


class Stop:
    """A request to stop, with the time until which records that were read may still become safe."""

    def __init__(self) -> None:
        self.is_asked = threading.Event()
        self._deadline = float("inf")

    def ask(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self.is_asked.set()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline


class Member:
    """It is *reading*, or *storing* what it read. If that takes long it is also *paused*, and polls for nothing."""

    def __init__(self, settings: KafkaSettings, subscription: Subscription, host: Host, stop: Stop) -> None:
        self._subscription, self._host, self._stop = subscription, host, stop
        defaults = {**subscription.defaults, "on_commit": self._note_commit}
        self._client = Client(Consumer, settings, defaults, self._note_trouble, self._note_warning)
        self._consumer = self._client.kafka
        self._read: list[Message] = []  # Not yet on their way to safety.
        self._storing: concurrent.futures.Future[None] | None = None
        self._last: dict[Place, Message] = {}  # Of the records that are on their way.
        self._owned: set[Place] = set()
        self._unreadable: set[Place] = set()
        self._is_paused = False
        self._probe_at: float | None = None  # Set from an error of the connections until the brokers answer again.

    def run(self) -> None:
        """Consume until a stop, or until the certificates change. KafkaException means that a new member is needed."""
        try:
            named = next((topic for topic in self._subscription.topics if not topic.startswith("^")), None)
            if found := self._client.metadata(named, self._stop.is_asked.is_set):
                self._consumer.subscribe(self._subscription.topics, self._on_assign, self._on_revoke)
                self._consume(found.cluster_id or "")
        finally:
            if self._storing:
                self._storing.cancel()
                self._storing = None
            self._consumer.close()

    def _consume(self, cluster: str) -> None:
        while not (self._stop.is_asked.is_set() or self._client.has_new_files()):
            self._poll(0 if self._read else POLL)
            records, self._read = self._read, []
            if records := self._usable(records):
                self._host.note_working()
                self._last = {(record.topic(), record.partition()): record for record in records}
                self._storing = self._host.store(records, cluster)
                del records  # The blocks have their bytes, and the wait may be long.
                self._wait_until_safe()
            elif self._probe_at and time.monotonic() >= self._probe_at:
                self._probe()

    def _probe(self) -> None:
        """The client does not say when its brokers are back, and an idle topic has no record that would show it."""
        self._probe_at = time.monotonic() + PROBE_INTERVAL
        with contextlib.suppress(KafkaException):
            if self._owned and _checked(self._consumer.committed(_partitions(self._owned)[:1], PROBE_TIMEOUT)):
                self._probe_at = None
                self._host.note_working()

    def _wait_until_safe(self) -> None:
        if self._settle(PAUSE_AFTER):
            return
        self._set_paused(True)
        while not (self._settle(POLL) or self._stop.is_overdue):
            self._poll(0)  # A member that does not poll is put out of its group.
        self._set_paused(False)

    def _settle(self, timeout: float) -> bool:
        """Return whether no records are on their way. If they have just arrived, let their offsets be committed."""
        if self._storing and concurrent.futures.wait([self._storing], timeout).done:
            storing, self._storing = self._storing, None
            storing.result()
            for record in self._last.values():
                with contextlib.suppress(KafkaException):  # The partition has another owner now.
                    self._consumer.store_offsets(record)
        return not self._storing

    def _poll(self, timeout: float) -> None:
        """Wait for one record, and add those that the client has fetched already. Its limit so bounds them all.

        Compressed records pass that limit when they are unpacked, so only about `batch_size` of them are taken.
        """
        if (first := self._consumer.poll(timeout)) is not None:
            count = min(MAX_RECORDS, self._subscription.batch_size // (len(first) + 1))
            self._read += [first, *self._consumer.consume(count, 0)]

    def _usable(self, messages: list[Message]) -> list[Message]:
        """Errors come between the records. Those of a partition that has just gone are left to its new owner."""
        records, readable = [], self._owned - self._unreadable
        for message in messages:
            if error := message.error():
                self._note_error_in(message, error)
                readable = self._owned - self._unreadable
            elif (message.topic(), message.partition()) in readable:
                records.append(message)
        return records

    def _set_paused(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        paused = self._owned if is_paused else self._owned & self._unreadable
        self._consumer.pause(_partitions(paused))
        self._consumer.resume(_partitions(self._owned - paused))

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        ends = self._ends_of_new(partitions) if self._subscription.starts_at_end and partitions else {}
        consumer.incremental_assign([ends.get((x.topic, x.partition), x) for x in partitions])
        self._owned |= {(x.topic, x.partition) for x in partitions}
        self._set_paused(self._is_paused)  # A partition keeps the pause that it had when it was last ours.
        if ends:
            # Otherwise a restart before the first commit would begin at a later end, and skip what lies between.
            consumer.store_offsets(offsets=list(ends.values()))
        self._host.note_working()

    def _ends_of_new(self, partitions: list[TopicPartition]) -> dict[Place, TopicPartition]:
        """The client's own `latest` would also skip a whole partition whose committed offset has expired."""
        committed = _checked(self._consumer.committed(partitions, REQUEST_TIMEOUT))
        new = [TopicPartition(x.topic, x.partition, OFFSET_END) for x in committed if x.offset < 0]
        ends = _checked(self._consumer.offsets_for_times(new, REQUEST_TIMEOUT)) if new else []
        return {(x.topic, x.partition): x for x in ends}

    def _on_revoke(self, _consumer: Consumer, partitions: list[TopicPartition]) -> None:
        """The client commits when this returns."""
        self._settle(REVOKE_WAIT)
        gone = {(x.topic, x.partition) for x in partitions}
        self._owned -= gone
        self._unreadable -= gone

    def _note_error_in(self, message: Message, error: KafkaError) -> None:
        if error.fatal() or error.code() == KafkaError._FATAL:
            raise KafkaException(error)
        if error.code() in UNREADABLE:
            self._unreadable.add((message.topic(), message.partition()))
            self._set_paused(self._is_paused)
            place = f"{message.topic()} [{message.partition()}] at offset {message.offset()}"
            self._host.warn("kafka_unreadable", f"has stopped reading {place}: {Problem.of(error).text}")
        elif error.code() != KafkaError._PARTITION_EOF:
            self._host.note_failure(Problem.of(error))

    def _note_trouble(self, error: KafkaError) -> None:
        self._probe_at = self._probe_at or time.monotonic() + PROBE_INTERVAL
        self._host.note_failure(Problem.of(error))

    def _note_commit(self, error: KafkaError | None, partitions: list[TopicPartition]) -> None:
        error = error or _first_error(partitions)
        if error and error.code() not in ORDINARY_IN_COMMIT:
            text = f"could not commit, so events may be read again: {Problem.of(error).text}"
            self._host.warn("kafka_commit_failed", text)

    def _note_warning(self, subject: str, text: str) -> None:
        if subject == "OFFSET":
            self._host.warn("kafka_offset_reset", f"may have missed records that Kafka no longer has: {text}")
        elif subject == "SESSTMOUT":  # Brokers that hang cause no error before this.
            self._host.note_failure(Problem(KafkaError._TIMED_OUT, text))


def _partitions(places: set[Place]) -> list[TopicPartition]:
    return [TopicPartition(str(topic), partition or 0) for topic, partition in places]


def _first_error(partitions: list[TopicPartition]) -> KafkaError | None:
    return next(filter(None, (partition.error for partition in partitions)), None)


def _checked(partitions: list[TopicPartition]) -> list[TopicPartition]:
    if error := _first_error(partitions):
        raise KafkaException(error)
    return partitions
