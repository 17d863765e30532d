"""`retry.max_attempts`: counting failed attempts, and ending the events that have had them all.

An attempt counts against an event that was sent alone, or against a whole batch while the receiver takes nothing.
A failure that is usually about credentials or settings ends an event only if the receiver takes another meanwhile.
"""

import contextlib
from typing import NamedTuple

from msgspec.structs import replace

from sharedpq.base.bounded import remember
from sharedpq.base.units import MB
from sharedpq.contracts.destination import Cause, SendFailed
from sharedpq.format.block import Block, Limits, count_of, split
from sharedpq.queue.batch import Batch
from sharedpq.queue.queue import Queue
from sharedpq.relay.delivery.client import Purpose
from sharedpq.relay.delivery.health import Health
from sharedpq.relay.delivery.judge import Judge
from sharedpq.relay.delivery.sender import Sender

MAX_REMEMBERED = 20_000
OTHER_TRIES = 8
LAST_TRIES = {Cause.UNREACHED: 0, Cause.BUSY: 16, Cause.UNCLEAR: 100}


class _Count(NamedTuple):
    """The attempts of one event, and of those that waited behind it."""

    own: int
    shared: int  # Those since the receiver last took anything.
    events: int  # How many events were waiting at all of the shared ones.
    successes: int  # The judge's count at the last attempt.
    records_sent: int


class _Spared(NamedTuple):
    """The lone failures of one event that are usually about credentials or settings."""

    since_last_tries: int
    singled_out: int  # Those before which the receiver had taken another event.
    successes: int


class Attempts:
    def __init__(self, queue: Queue, health: Health, judge: Judge, sender: Sender) -> None:
        self._queue, self._health, self._judge, self._sender = queue, health, judge, sender
        self._counts: dict[tuple[str, int], _Count] = {}  # By the run and the offset of the first event.
        self._spared: dict[tuple[str, int], _Spared] = {}

    async def count(self, batch: Batch, waiting: list[Block], failure: SendFailed, *, was_alone: bool) -> None:
        """Count a failed request that began with the first of the events in `waiting`."""
        if not (limit := self._health.settings.retry.max_attempts):
            return
        head = waiting[0].slice(0, 1)
        if failure.spares_attempt:
            if was_alone and failure.cause is not Cause.UNREACHED and not failure.retry_after:
                await self._count_spared(batch, waiting, failure, limit)
            return
        key, records_sent = (head.run, head.first), self._sender.records_sent(head)
        last = self._counts.pop(key, None)
        if last is None or last.records_sent != records_sent:
            last = _Count(0, 0, count_of(waiting), self._judge.successes, records_sent)
        elif last.successes != self._judge.successes:
            last = last._replace(shared=0, events=count_of(waiting), successes=self._judge.successes)
        count = last._replace(
            own=last.own + was_alone, shared=last.shared + 1, events=min(last.events, count_of(waiting))
        )
        if count.shared >= limit and count.events > 1:
            await self.end(batch, await self._try_singly(batch, split(waiting, count.events)[0], failure), failure)
        elif max(count.own, count.shared) >= limit:
            await self.end(batch, [head], failure)
        else:
            remember(self._counts, key, count, MAX_REMEMBERED)

    async def _count_spared(self, batch: Batch, waiting: list[Block], failure: SendFailed, limit: int) -> None:
        """End an event that alone gets such a reply, as from a firewall that forbids what it says."""
        head = waiting[0].slice(0, 1)
        key, successes = (head.run, head.first), self._judge.successes
        last = self._spared.pop(key, _Spared(0, 0, successes))
        failures, singled_out = last.since_last_tries + 1, last.singled_out + (last.successes != successes)
        if singled_out >= limit:
            await self.end(batch, [head], failure)
            return
        # Unless these are the batch's last events, trying later ones would pass some that have not failed.
        is_due = failures >= limit and count_of(waiting) == batch.unfinished_events
        remember(self._spared, key, _Spared(0 if is_due else failures, singled_out, successes), MAX_REMEMBERED)
        if is_due and await self._takes_another(batch, split(waiting, 1)[1]):
            # The credentials may have been mended just now, so the event gets one more try.
            verdict = await self._sender.send_alone(head, Purpose.LAST_TRY)
            batch.delivered(verdict.delivered)
            if verdict.failure and verdict.failure.cause is not Cause.UNREACHED:
                await self.end(batch, [head], failure)

    async def _takes_another(self, batch: Batch, rest: list[Block]) -> bool:
        """Send the next events of the lane one by one, until one is taken."""
        if not rest and (following := self._queue.take_next(batch.lane, Limits(OTHER_TRIES, MB))):
            with contextlib.closing(following):
                return await self._takes_another(following, following.blocks)
        for number in range(min(OTHER_TRIES, count_of(rest))):
            verdict = await self._sender.send_alone(split(rest, number)[1][0].slice(0, 1), Purpose.LAST_TRY)
            if verdict.delivered:
                batch.delivered(verdict.delivered)
                return True
        return False

    async def _try_singly(self, batch: Batch, blocks: list[Block], failure: SendFailed) -> list[Block]:
        """Return the events to end. That is all of them only if the first ones each fail alone too.

        Every batch fails at a receiver that takes all but one event in a hundred, and so does a batch in an outage.
        """
        tries = min(0 if failure.retry_after else LAST_TRIES[failure.cause], count_of(blocks))
        for number in range(tries):
            failed, rest = split(blocks, number)
            verdict = await self._sender.send_alone(event := rest[0].slice(0, 1), Purpose.LAST_TRY)
            if verdict.delivered:
                batch.delivered([event])
            if not verdict.failure or verdict.failure.spares_attempt:
                return failed
        return blocks

    async def end(self, batch: Batch, blocks: list[Block], failure: SendFailed) -> None:
        if blocks and self._health.settings.retry.exhausted == "drop":
            batch.dropped(blocks, "max_attempts")
        elif blocks:
            reason = f"gave up after {self._health.settings.retry.max_attempts} attempts: {failure}"
            await self._sender.dead_letter(batch, [replace(block, reason=reason) for block in blocks])
