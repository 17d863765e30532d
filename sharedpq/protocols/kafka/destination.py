"""The `kafka` destination. An event is delivered once all the in-sync replicas of its partition have it."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Self

import pydantic
from confluent_kafka import KafkaError, Producer

from sharedpq.base.errors import ConfigError
from sharedpq.base.settings import BadKey, Duration, Positive
from sharedpq.base.tasks import monotonic, within
from sharedpq.base.threads import Runner, Threads
from sharedpq.base.units import format_duration
from sharedpq.contracts.destination import (
    Cause,
    DestinationSettings,
    PartlySent,
    Receiver,
    SendFailed,
    SendRefused,
    TargetFailed,
)
from sharedpq.format.block import Block
from sharedpq.protocols.kafka.client import Problem, check_options
from sharedpq.protocols.kafka.producing import DEFAULTS, TIMED_OUT, TOO_LARGE, UNREACHED, Attempt, Producing
from sharedpq.protocols.kafka.records import RecordMaker
from sharedpq.protocols.kafka.settings import MAX_TOPIC, KafkaSettings, Reserved, is_topic
from sharedpq.routing.templates import Template, TemplateText

CLOSE_TIMEOUT = 1.0  # A client that hangs for longer, as in looking up a name, is left to its thread.
_BUFFERS = Reserved("a producer holds one request at a time; set batch.max_size or node.memory instead")
# These are about a topic, and the operator can mend them.
_ABOUT_TOPIC = {
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.UNKNOWN_TOPIC_ID,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_EXCEPTION,
}
_BUSY = {KafkaError._MSG_TIMED_OUT, KafkaError.LEADER_NOT_AVAILABLE, KafkaError.NOT_ENOUGH_REPLICAS}


class Settings(DestinationSettings, KafkaSettings):
    reserved: ClassVar[Mapping[str, Reserved]] = {
        **KafkaSettings.reserved,
        "acks": Reserved("an event is delivered only once all in-sync replicas have it", ("all", "-1")),
        "enable.idempotence": Reserved("without it, the client's retries repeat and reorder events", ("true",)),
        "transactional.id": Reserved("no transaction would be committed"),
        "delivery.report.only.error": Reserved("each event needs its acknowledgement", ("false",)),
        "queue.buffering.max.messages": _BUFFERS,
        "queue.buffering.max.kbytes": _BUFFERS,
    }

    topic: TemplateText
    key: TemplateText | None = None
    timeout: Annotated[Duration, Positive] = 30.0

    @pydantic.model_validator(mode="after")
    def _check_topic(self) -> Self:
        if not is_topic(Template(self.topic).plainest):
            raise BadKey("topic", f"is not a topic's name; use up to {MAX_TOPIC} letters, digits, '.', '_' and '-'")
        return self

    @property
    def templates(self) -> dict[str, str]:
        return {"topic": self.topic} | ({"key": self.key} if self.key else {})

    def build(self, cpu: Runner) -> list[Receiver]:
        check_options(Producer, self, DEFAULTS)
        return [KafkaReceiver(self)]


class KafkaReceiver:
    """Each request in flight has a thread and a producer, which later requests use again."""

    def __init__(self, settings: Settings) -> None:
        self.label = settings.label
        self._settings = settings
        self._maker = RecordMaker(settings.topic, settings.key, settings.time_field)
        self._threads = Threads(settings.concurrency + 1)
        self._idle: list[Producing] = []  # The threads share it.
        self._is_closed = False

    async def send(self, blocks: Sequence[Block]) -> None:
        attempt = Attempt(await self._threads.run(self._maker.records, blocks), self._settings.timeout)
        try:
            # The thread notices the attempt's own deadline only between two calls of the client.
            await within(monotonic() + self._settings.timeout, self._threads.run(self._send, attempt))
        except ConfigError as error:  # A certificate's file has gone since the start.
            raise SendFailed(f"{self.label}: {error}", Cause.UNREACHED, spares_attempt=True) from None
        finally:
            attempt.is_abandoned.set()
        if failed := {number: error for number, error in enumerate(attempt.errors.copy()) if error}:
            raise self._outcome(attempt, failed)

    async def close(self) -> None:
        self._is_closed = True
        with contextlib.closing(self._threads), contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._threads.run(self._close_idle), CLOSE_TIMEOUT)

    def _send(self, attempt: Attempt) -> None:
        while (producing := self._take_idle()) and not producing.is_usable():
            producing.close()
        producing = producing or Producing(self._settings)
        producing.send(attempt)
        if producing.is_usable():
            self._idle.append(producing)
        else:
            producing.close()
        if self._is_closed:
            self._close_idle()

    def _take_idle(self) -> Producing | None:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        return None

    def _close_idle(self) -> None:
        while producing := self._take_idle():
            producing.close()

    def _outcome(self, attempt: Attempt, failed: dict[int, Problem]) -> Exception:
        refused = {
            x: self._explain(error, attempt.records[x].topic) for x, error in failed.items() if x in attempt.refused
        }
        if not (unsent := [number for number in failed if number not in refused]):
            return PartlySent(refused)
        others = [number for number in unsent if failed[number].code not in _ABOUT_TOPIC]
        error, topic = failed[first := (others or unsent)[0]], attempt.records[first].topic
        reason = self._explain(error, topic)
        if len(attempt.blamed(unsent)) == len(attempt.records):
            return SendRefused(reason, too_large=error.code in TOO_LARGE)
        if not others and not Template(self._settings.topic).is_constant:
            return PartlySent(refused, unsent, TargetFailed(reason, spares_attempt=True))
        # No smaller request would mend a login or a topic.
        is_unreached = not others or error.code in UNREACHED
        cause = Cause.UNREACHED if is_unreached else Cause.BUSY if error.code in _BUSY else Cause.UNCLEAR
        is_setting = is_unreached and error.code != KafkaError._ALL_BROKERS_DOWN
        failure = SendFailed(reason, cause, spares_attempt=is_setting)
        return failure if len(unsent) == len(attempt.records) else PartlySent(refused, unsent, failure)

    def _explain(self, error: Problem, topic: str) -> str:
        if error is TIMED_OUT:
            late = f"did not acknowledge records of {topic} in {format_duration(self._settings.timeout)}"
            return f"{self.label} {late}; a broker may be out of reach, or a partition short of in-sync replicas"
        advice = "; the limits are the topic's max.message.bytes, and message.max.bytes in options"
        where = self.label if error.code in UNREACHED else f"{self.label}, topic {topic}"
        return f"{where}: {self._settings.without_secrets(error.text)}{advice if error.code in TOO_LARGE else ''}"
