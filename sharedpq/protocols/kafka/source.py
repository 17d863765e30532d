"""The `kafka` source: consumes topics as a member of a group, and commits only the offsets of what is safe."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, ClassVar, Literal, cast

import pydantic
from confluent_kafka import Consumer, KafkaError, KafkaException, Message

from sharedpq.base.errors import Closed, ConfigError
from sharedpq.base.settings import Choice, OneOrMore
from sharedpq.base.tasks import Tasks, backoff, monotonic
from sharedpq.base.threads import Threads
from sharedpq.base.units import KB, MB
from sharedpq.contracts.source import Intake, Source, SourceSettings
from sharedpq.format.block import Block, size_of
from sharedpq.node.shutdown import ShutdownPlan
from sharedpq.protocols.kafka.client import Problem, unconnected
from sharedpq.protocols.kafka.member import MAX_RECORDS, Member, Stop, Subscription
from sharedpq.protocols.kafka.records import Reading, blocks_of
from sharedpq.protocols.kafka.settings import KafkaSettings, Reserved, is_topic
from sharedpq.transport.pulling import PullIntake

MAX_PREFETCH = 4 * MB
RETRY_INITIAL, RETRY_LIMIT = 1.0, 30.0
_COMMITS = Reserved("an offset is committed only once its event is safe")
_BUFFERS = Reserved("the client's buffers follow from node.memory")


def _check_topic(name: str) -> str:
    if not (name.startswith("^") or is_topic(name)):
        raise ValueError(f"{name!r} is not a topic's name; give a list for several, or a pattern that starts with ^")
    if "\\d" in name.lower():  # librdkafka would take it for the letter, and the topics would never be read.
        raise ValueError("a pattern has POSIX's extended syntax, so write [0-9] for a digit")
    return name


class Settings(SourceSettings, KafkaSettings):
    reserved: ClassVar[Mapping[str, Reserved]] = {
        **KafkaSettings.reserved,
        "group.id": Reserved("set group_id instead"),
        "auto.offset.reset": Reserved("set start instead"),
        "enable.auto.commit": _COMMITS,
        "enable.auto.offset.store": _COMMITS._replace(harmless=("false",)),
        "offset.store.method": _COMMITS._replace(harmless=("broker",)),
        "partition.assignment.strategy": Reserved(
            "only a cooperative rebalance can commit what is safe", ("cooperative-sticky",)
        ),
        "queued.max.messages.kbytes": _BUFFERS,
        "fetch.max.bytes": _BUFFERS,
    }

    topics: Annotated[
        list[Annotated[str, pydantic.AfterValidator(_check_topic)]], OneOrMore, pydantic.Field(min_length=1)
    ]
    group_id: Annotated[str, pydantic.Field(min_length=1)]
    start: Annotated[Literal["earliest", "latest"], Choice] = "earliest"

    @property
    def fixed(self) -> object:
        return self.brokers, self.options, self.topics, self.group_id, self.start

    def subscription(self, prefetch: int = MAX_PREFETCH) -> Subscription:
        defaults: dict[str, object] = {
            "group.id": self.group_id,
            # The client commits by itself, but only the offsets that the member has given it.
            "enable.auto.commit": True,
            "enable.auto.offset.store": False,
            "auto.commit.interval.ms": 1000,
            "auto.offset.reset": "earliest",
            "check.crcs": True,
            "queued.max.messages.kbytes": max(1, prefetch // KB),
            "queued.min.messages": MAX_RECORDS,
            "fetch.queue.backoff.ms": 10,
            "topic.metadata.refresh.interval.ms": 30_000,
        }
        if "message.max.bytes" not in self.own_options:
            defaults["fetch.max.bytes"] = MB  # From each broker at once. A larger record still comes, alone.
        if self.own_options.get("group.protocol") != "consumer":  # That protocol is cooperative by itself.
            defaults["partition.assignment.strategy"] = "cooperative-sticky"
        return Subscription(list(dict.fromkeys(self.topics)), self.start == "latest", prefetch, defaults)

    def check(self) -> None:
        """Have librdkafka judge the options, and the patterns too, since it has a syntax of its own for those."""
        with contextlib.closing(unconnected(Consumer, self, self.subscription().defaults)) as consumer:
            for topic in filter(lambda name: name.startswith("^"), self.topics):
                try:
                    consumer.subscribe([topic])
                except KafkaException:
                    raise ConfigError(f"topics: {topic!r} is not a pattern in POSIX's extended syntax") from None

    def build(self, intake: Intake) -> Source:
        self.check()
        return KafkaSource(self, intake)


class KafkaSource:
    """It keeps a `Member` running, and is that member's way to the event loop."""

    def __init__(self, settings: Settings, intake: Intake) -> None:
        self._settings, self._intake, self._pull = settings, intake, PullIntake(intake)
        self._loop = asyncio.get_running_loop()
        self._tasks, self._stop = Tasks(intake.tasks), Stop()
        self._task: asyncio.Task[None] | None = None
        self._prefetch = min(MAX_PREFETCH, intake.memory.receiving.limit // 8)
        self._reported: set[int] = set()  # The kinds of error since it last worked. The member's thread owns it.

    async def start(self) -> str:
        self._task = self._tasks.spawn(self._run())
        return f"{self._settings.label} (group {self._settings.group_id})"

    async def update(self, settings: SourceSettings) -> None:
        self._settings = cast(Settings, settings)

    async def wind_down(self, plan: ShutdownPlan) -> None:
        await self._leave(plan.read_by, plan.saved_by)

    async def stop(self, deadline: float) -> None:
        await self._leave(monotonic(), deadline)
        await self._tasks.cancel()

    def store(self, records: Sequence[Message], cluster: str) -> "concurrent.futures.Future[None]":
        blocks = blocks_of(records, Reading(self._intake.name, cluster, self._settings.max_event))
        return asyncio.run_coroutine_threadsafe(self._store(blocks), self._loop)

    def note_working(self) -> None:
        self._reported.clear()
        self._on_loop(self._pull.note_working, self._settings.label)

    def note_failure(self, problem: Problem) -> None:
        if problem.code not in self._reported:  # The client repeats itself, for each broker and in different words.
            self._reported.add(problem.code)
            self._on_loop(self._pull.note_failure, self._settings.without_secrets(problem.text))

    def warn(self, kind: str, text: str) -> None:
        self._on_loop(self._pull.warn, kind, self._settings.without_secrets(text))

    def _on_loop(self, call: Callable[..., None], *arguments: str) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed while a broker kept the member waiting.
            self._loop.call_soon_threadsafe(call, *arguments)

    async def _leave(self, safe_by: float, deadline: float) -> None:
        """A member whose brokers do not answer is left to its thread."""
        self._stop.ask(safe_by - monotonic())
        if self._task:
            await asyncio.wait([self._task], timeout=max(0, deadline - monotonic()))

    async def _run(self) -> None:
        receiving, thread = self._intake.memory.receiving, Threads(1)
        receiving.force_charge(self, self._prefetch)
        try:
            with contextlib.suppress(Closed):
                await thread.run(self._keep_consuming)
        finally:
            receiving.release(self)
            thread.close()

    def _keep_consuming(self) -> None:
        subscription, rng = self._settings.subscription(self._prefetch), random.Random()
        for failures in itertools.count(1):
            try:
                while not self._stop.is_asked.is_set():
                    Member(self._settings, subscription, self, self._stop).run()
            except KafkaException as error:
                self.note_failure(Problem.of(error.args[0]))
            except ConfigError as error:  # A certificate's file has gone since the start.
                self.note_failure(Problem(KafkaError._INVALID_ARG, str(error)))
            if self._stop.is_asked.wait(backoff(failures, RETRY_INITIAL, RETRY_LIMIT, rng)):
                return

    async def _store(self, blocks: list[Block]) -> None:
        receiving, holder = self._intake.memory.receiving, object()
        receiving.force_charge(holder, size_of(blocks) + sum(block.column_bytes for block in blocks))
        try:
            if reason := next((block.reason for block in blocks if block.reason), ""):
                self._pull.warn("kafka_dead_letter", f"keeps a record as a dead letter: {reason}")
            await self._pull.store(blocks)
        finally:
            receiving.release(holder)
