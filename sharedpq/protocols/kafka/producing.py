"""One producer, which sends one request's records at a time.

It shares no batch with another request. So it buffers no more than that request, which the relay has charged to the
memory budget, and a record that is sent alone really is alone.
"""

import threading
import time
from collections.abc import Sequence
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from sharedpq.protocols.kafka.client import Client, Problem
from sharedpq.protocols.kafka.records import Record
from sharedpq.protocols.kafka.settings import KafkaSettings

DEFAULTS = {
    "acks": "all",
    "enable.idempotence": True,
    "partitioner": "murmur2_random",  # Java's clients put a key in the same partition.
    "message.max.bytes": 1_048_588,  # A broker's own default.
    "queue.buffering.max.messages": 0,  # No limit but the request's.
    "topic.metadata.propagation.max.ms": 1000,
}
POLL = 0.05
MAX_TOPICS = 1000  # librdkafka forgets no topic, so a producer that has used more is replaced.
# A broker fails a partition's whole batch with these, for any one of its records.
TOO_LARGE = {KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE}
BLAMES_RECORD = TOO_LARGE | {
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError._INVALID_DIFFERENT_RECORD,
}
UNREACHED = {KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION, KafkaError.CLUSTER_AUTHORIZATION_FAILED}
PURGED = {KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT}
TIMED_OUT = Problem(KafkaError._MSG_TIMED_OUT, "no acknowledgement came")


class Attempt:
    """The fate of each of a request's records: None once it is acknowledged, and until then an error."""

    def __init__(self, records: list[Record], timeout: float) -> None:
        self.records = records
        self.errors: list[Problem | None] = [TIMED_OUT] * len(records)
        self.refused: set[int] = set()  # Those that were blamed when they were alone.
        self.is_abandoned = threading.Event()
        self._deadline = time.monotonic() + timeout

    @property
    def is_over(self) -> bool:
        return self.is_abandoned.is_set() or time.monotonic() >= self._deadline

    def note_report(self, number: int, error: KafkaError | None, _record: Message) -> None:
        if error is None:
            self.errors[number] = None
        elif error.code() not in PURGED:  # The reason for a purge is reported apart.
            self.errors[number] = Problem.of(error)

    def note_problem(self, number: int, problem: Problem) -> None:
        self.errors[number] = problem

    def note_refused(self, number: int) -> None:
        self.refused.add(number)

    def blamed(self, numbers: Sequence[int]) -> list[int]:
        errors = self.errors
        return [x for x in numbers if (error := errors[x]) and error.code in BLAMES_RECORD and x not in self.refused]


class Producing:
    """Its methods block. After a problem with its connections it is *spent*, and the next request needs a new one.

    A new producer is sure to report each problem again, and carries over no record whose fate is unknown.
    """

    def __init__(self, settings: KafkaSettings) -> None:
        self._problems: list[Problem] = []  # The first, which names the cause, and one that ends the attempt.
        self._client = Client(Producer, settings, DEFAULTS, self._note_problem)
        self._topics: set[str] = set()  # Those that existed when they were last used.
        self._is_spent = False

    def is_usable(self) -> bool:
        self._poll(0)
        is_worn = self._is_spent or self._problems or len(self._topics) > MAX_TOPICS
        return not (is_worn or self._client.has_new_files())

    def send(self, attempt: Attempt) -> None:
        """Records that are blamed together are sent again in halves. If that is all of them, the relay does it."""
        numbers = self._with_topics(attempt)
        self._send(attempt, numbers)
        blamed = attempt.blamed(numbers)
        waiting = [blamed] if blamed and len(blamed) < len(attempt.records) else []
        while waiting and not self._must_end(attempt):
            self._send(attempt, numbers := waiting.pop())
            if len(blamed := attempt.blamed(numbers)) == len(numbers) == 1:
                attempt.note_refused(blamed[0])
            else:
                waiting += filter(None, (blamed[len(blamed) // 2 :], blamed[: len(blamed) // 2]))
        if attempt.errors.count(None) < len(attempt.errors):
            self._note_failures(attempt)

    def close(self) -> None:
        self._client.kafka.purge()
        self._poll(0)
        self._client.kafka.close()

    def _with_topics(self, attempt: Attempt) -> Sequence[int]:
        """Return the records whose topics exist. librdkafka would keep the others waiting for theirs to appear."""
        missing: dict[str, Problem] = {}
        for topic in {record.topic for record in attempt.records} - self._topics:
            if not (found := self._client.metadata(topic, lambda: self._must_end(attempt))):
                return []
            if error := found.topics[topic].error if topic in found.topics else KafkaError(KafkaError._UNKNOWN_TOPIC):
                missing[topic] = Problem.of(error)
            else:
                self._topics.add(topic)
        if not missing:
            return range(len(attempt.records))
        for number, record in enumerate(attempt.records):
            attempt.note_problem(number, missing.get(record.topic, TIMED_OUT))
        return [number for number, record in enumerate(attempt.records) if record.topic not in missing]

    def _send(self, attempt: Attempt, numbers: Sequence[int]) -> None:
        producer, report = self._client.kafka, attempt.note_report
        for number in numbers:
            topic, value, key, timestamp, headers = attempt.records[number]
            attempt.note_problem(number, TIMED_OUT)
            try:
                producer.produce(topic, value, key, -1, partial(report, number), timestamp=timestamp, headers=headers)
            except KafkaException as raised:
                attempt.note_problem(number, error := Problem.of(raised.args[0]))
                if error.code in TOO_LARGE:  # This is the client's own limit, which is for one record.
                    attempt.note_refused(number)
        while self._poll(POLL) and not self._must_end(attempt):
            pass

    def _poll(self, timeout: float) -> int:
        """Take reports until no record is left or the time is up, and return how many are left."""
        try:
            return self._client.kafka.flush(timeout)
        except (KafkaException, SystemError) as raised:  # A fatal error escapes as either.
            cause = raised.__cause__ or raised
            error = cause.args[0] if isinstance(cause, KafkaException) else KafkaError(KafkaError._FATAL)
            self._problems[1:] = [Problem.of(error)]
            self._is_spent = True
            return 0

    def _must_end(self, attempt: Attempt) -> bool:
        return attempt.is_over or self._is_spent

    def _note_problem(self, error: KafkaError) -> None:
        if not self._problems or (error.code() in UNREACHED and not self._is_spent):
            self._problems[1:] = [Problem.of(error)]
        self._is_spent |= error.code() in UNREACHED

    def _note_failures(self, attempt: Attempt) -> None:
        """Give the records that have no report the reason why the attempt ended early, if it did."""
        cause = TIMED_OUT
        if self._is_spent:
            first, last = self._problems[0], self._problems[-1]
            cause = last._replace(text=first.text) if last.code == KafkaError._ALL_BROKERS_DOWN else last
        for number, error in enumerate(attempt.errors):
            if error is TIMED_OUT:
                attempt.note_problem(number, cause)
                self._is_spent = True
            elif error and error.code not in BLAMES_RECORD:
                self._topics.discard(attempt.records[number].topic)
