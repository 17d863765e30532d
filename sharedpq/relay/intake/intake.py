"""The relay as one source sees it. This implements `Intake` from the source's contract."""

import asyncio
import itertools
import operator
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from sharedpq.base.errors import Closed, Error, QueueFull, StoreUnavailable
from sharedpq.base.tasks import backoff
from sharedpq.base.threads import run_if_large
from sharedpq.contracts.source import Receipt
from sharedpq.format.block import Block, count_of, size_of
from sharedpq.format.names import SOURCE_PREFIX
from sharedpq.format.selecting import select
from sharedpq.payload.rendering import pieces
from sharedpq.queue.context import Context
from sharedpq.queue.ids import Series
from sharedpq.queue.queue import Queue
from sharedpq.relay.delivery.direct import IdAssigner
from sharedpq.relay.intake.fan_out import JUDGED_INLINE, FanOut, Route
from sharedpq.relay.intake.source_queue import SourceQueue
from sharedpq.routing.rules import Rule, decide

RETRY_TIMEOUT = 10.0  # For each attempt of `retry_until_stored`.


class SourceIntake:
    def __init__(self, context: Context, name: str, route: Route, node_not_ready: Callable[[bool], str | None]) -> None:
        self.name = name
        self.not_ready: Callable[[], str | None] = lambda: node_not_ready(self.works_without_store)
        self.cpu, self.tasks, self.now = context.cpu, context.tasks, context.now
        self.memory = context.memory
        self._context, self._route = context, route
        self._source_queue: SourceQueue | None = None
        self._invalid_ids = IdAssigner(context.ids, SOURCE_PREFIX + name, Series.INVALID)

    def use_queue(self, source_queue: SourceQueue | None) -> None:
        self._source_queue = source_queue

    @property
    def takes_compound_events(self) -> bool:
        return self._route.any_takes_whole

    @property
    def works_without_store(self) -> bool:
        return self._route.works_without_store and (not self._source_queue or self._source_queue.works_without_store)

    async def accept(self, blocks: Sequence[Block], attributes: bytes, timeout: float) -> Receipt:
        if not blocks:
            return Receipt(0, 0)
        blocks = self._described(blocks, attributes)
        try:
            if self._source_queue:
                with self._source_queue.entry(blocks) as entry:
                    return await self._source_queue.accept(entry, timeout)
            return await self._route.send(blocks, timeout)
        except StoreUnavailable as error:
            self._context.write_gate.log_failure(error)  # The store may be only slow, and then no put fails.
            raise

    async def retry_until_stored(self, blocks: Sequence[Block], *, is_answered: bool = False) -> None:
        # Each attempt resumes the last, so no destination gets the events twice.
        if source_queue := self._source_queue:
            with source_queue.entry(blocks, is_answered=is_answered) as entry:
                await self._keep_trying(lambda timeout: source_queue.accept(entry, timeout))
        else:
            await self._keep_trying(FanOut(self._route, blocks, is_answered=is_answered).advance)

    async def dead_letter(self, blocks: Sequence[Block], attributes: bytes) -> None:
        if not blocks:
            return
        gate = self._context.write_gate
        if gate.shortage:
            raise QueueFull(f"the store has no room for dead letters ({gate.shortage})")
        if gate.closed_by:
            raise StoreUnavailable(str(gate.closed_by))
        gate.spend(size_of(blocks) * len(self._first_queues))
        letters = self._invalid_ids.apply(self._described(blocks, attributes))
        for queue, own in await run_if_large(self.cpu, size_of(letters), JUDGED_INLINE, self._homes, letters):
            try:
                await queue.dead.write(own)
            except StoreUnavailable as error:
                gate.log_failure(error)
                raise
            queue.totals.count_accepted(count_of(own), size_of(own))
            queue.totals.count_dead(count_of(own), size_of(own))

    def defer_dead_letters(self, blocks: Sequence[Block]) -> bool:
        has_room = all(queue.late_letters.has_room_for(blocks) for queue in self._first_queues)
        if may_wait := self._context.write_gate.is_down and has_room:
            letters = self._invalid_ids.apply(self._described(blocks, b""))
            for waiting, own in [(queue.late_letters, own) for queue, own in self._homes(letters)]:
                waiting.add(own)
        return may_wait

    def overdraw(self, size: int) -> None:
        for queue in self._first_queues:
            queue.admission.overdraw(size)

    def drop(self, reason: str, events: int, size: int) -> None:
        for queue in self._first_queues:
            queue.totals.count_dropped_at_intake(reason, events, size)

    @property
    def _first_queues(self) -> list[Queue]:
        """The queues that new events meet first, and so the ones that count what the source drops."""
        return [self._source_queue.queue] if self._source_queue else [x.queue for x in self._route.destinations]

    def _homes(self, letters: list[Block]) -> list[tuple[Queue, list[Block]]]:
        """Return the letters for each queue, so that a replay gives each destination a copy of what it would take.

        Those that no destination would take may have been meant for any, so all get them.
        """
        takers = self._route.takers
        if self._source_queue or not self._route.has_conditions:
            return [(queue, letters) for queue in self._first_queues]
        homes: list[tuple[Queue, list[Block]]] = [(destination.queue, []) for destination in takers]
        for block in pieces(letters):
            # The records of an invalid export cannot be judged.
            is_compound = self._route.expander.is_compound(block)
            decision = decide(block, [Rule() if is_compound else taker.rule for taker in takers.values()])
            for (_, own), mask in zip(homes, decision.taken, strict=True):
                own += select(block, bytes(map(operator.or_, mask, decision.unrouted)))
        return [(queue, own) for queue, own in homes if own]

    async def _keep_trying(self, attempt: Callable[[float], Awaitable[Receipt]]) -> None:
        for failures in itertools.count(1):
            try:
                await attempt(RETRY_TIMEOUT)
                return
            except Closed:
                raise
            except Error:
                await asyncio.sleep(backoff(failures, 0.1, 2, self._context.rng))

    def _described(self, blocks: Sequence[Block], attributes: bytes) -> list[Block]:
        now = self._context.now()
        return [replace(block, time=block.time or now, attributes=block.attributes or attributes) for block in blocks]
