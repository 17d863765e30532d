"""Keeping messages invisible, for hours of virtual time."""

import asyncio

import pytest

from sharedpq.base.tasks import Tasks, monotonic
from sharedpq.transport.sqs.calls import EntryFailure, Message
from sharedpq.transport.sqs.held import HeldMessages
from tests.support.virtual_loop import VirtualLoop

HOUR = 3600
DOWN = EntryFailure("SQS is away", is_final=False)


class Queue:
    """It refuses what SQS refuses, and notes each message that became visible before it was deleted."""

    def __init__(self, hide_for):
        self.hide_for, self.latency = hide_for, 0.05
        self.failure = lambda operation: None
        self.received_at, self.hidden_until = {}, {}
        self.lapsed, self.deleted, self.refused, self.warnings, self.requests = set(), [], [], [], 0
        self.tasks = Tasks()
        self.held = HeldMessages(self, lambda: hide_for, lambda kind, text: self.warnings.append(text), self.tasks)
        self.tasks.spawn(self.held.run())

    def receive(self, *receipts):
        for receipt in receipts:
            self.received_at[receipt], self.hidden_until[receipt] = monotonic(), monotonic() + self.hide_for
        messages = [Message(receipt.partition("/")[0], b"x", receipt) for receipt in receipts]
        return self.held.add(messages, monotonic(), self.hide_for)

    async def _arrive(self, operation, receipts):
        assert 1 <= len(receipts) <= 10
        self.requests += 1
        await asyncio.sleep(self.latency)
        self.lapsed |= {receipt for receipt in receipts if self.hidden_until[receipt] < monotonic()}
        return self.failure(operation)

    async def delete(self, receipts):
        if not (failure := await self._arrive("delete", receipts)):
            self.deleted += receipts
        return [failure] * len(receipts)

    async def hide(self, changes):
        if not (failure := await self._arrive("hide", [receipt for receipt, _ in changes])):
            for receipt, seconds in changes:
                if monotonic() + seconds > self.received_at[receipt] + 12 * HOUR:
                    self.refused.append(receipt)
                else:
                    self.hidden_until[receipt] = monotonic() + seconds
        return [failure] * len(changes)


def simulate(scenario, hide_for=60):
    async def run():
        queue = Queue(hide_for)
        await scenario(queue)
        assert not queue.tasks.crashed.done()
        await queue.tasks.cancel()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(run())


@pytest.mark.parametrize("hide_for", [60, 3600])
def test_messages_stay_invisible_up_to_twelve_hours_and_are_deleted_even_after_that(hide_for):
    async def scenario(queue):
        messages = queue.receive(*"abcdefghijkl")
        await asyncio.sleep(12 * HOUR - 60)
        assert not queue.lapsed and not queue.warnings and min(queue.hidden_until.values()) > monotonic()
        await asyncio.sleep(HOUR)
        assert not queue.refused and all("12 hours" in text for text in queue.warnings) and queue.warnings
        assert queue.requests <= 2 * (24 * HOUR // hide_for + 2)
        queue.held.delete(messages)
        await asyncio.sleep(1)
        assert (sorted(queue.deleted), len(queue.held), queue.held.size) == (list("abcdefghijkl"), 0, 0)

    simulate(scenario, hide_for)


def test_a_thousand_messages_stay_invisible_through_a_short_outage():
    async def scenario(queue):
        queue.receive(*map(str, range(1000)))
        await asyncio.sleep(29)
        queue.failure = lambda operation: DOWN
        await asyncio.sleep(25)
        queue.failure = lambda operation: None
        await asyncio.sleep(100)
        assert not queue.lapsed and min(queue.hidden_until.values()) > monotonic()
        assert "cannot keep a message invisible: SQS is away" in queue.warnings[0]

    simulate(scenario)


def test_a_message_that_cannot_be_deleted_stays_invisible_until_it_can():
    async def scenario(queue):
        queue.failure = lambda operation: DOWN if operation == "delete" else None
        queue.held.delete(queue.receive("a"))
        await asyncio.sleep(HOUR)
        queue.failure = lambda operation: None
        await asyncio.sleep(31)
        assert (queue.deleted, queue.lapsed, len(queue.held)) == (["a"], set(), 0)
        assert queue.requests < 300

    simulate(scenario)


@pytest.mark.parametrize("is_final", [False, True])
def test_attempts_come_to_an_end(is_final):
    async def scenario(queue):
        queue.failure = lambda operation: EntryFailure("no", is_final)
        safe, unwanted, _ = queue.receive("a", "b", "c")
        queue.held.delete([safe])
        queue.held.give_back([unwanted])
        await asyncio.sleep(60 if is_final else 13 * HOUR)
        requests = queue.requests
        await asyncio.sleep(HOUR)
        assert len(queue.held) == 1 and queue.requests == requests <= (3 if is_final else 5000)

    simulate(scenario)


def test_a_receipt_that_comes_while_the_old_one_is_being_deleted_is_deleted_too():
    async def scenario(queue):
        queue.held.delete(queue.receive("a/1"))
        await asyncio.sleep(queue.latency / 2)
        assert queue.receive("a/2") == []
        await asyncio.sleep(1)
        assert (queue.deleted, len(queue.held)) == (["a/1", "a/2"], 0)

    simulate(scenario)


def test_a_message_that_returns_while_it_is_being_given_back_is_taken_afresh():
    async def scenario(queue):
        queue.held.give_back(queue.receive("a/1"))
        await asyncio.sleep(queue.latency / 2)
        again = queue.receive("a/2")
        await asyncio.sleep(100)
        queue.held.delete(again)
        await asyncio.sleep(1)
        assert (queue.deleted, queue.lapsed, queue.held.size) == (["a/2"], set(), 0)

    simulate(scenario)


def test_a_slow_extension_does_not_hide_a_message_that_was_given_back():
    async def scenario(queue):
        messages, queue.latency = queue.receive("a"), 5
        await asyncio.sleep(31)
        queue.latency = 0.05
        queue.held.give_back(messages)
        await asyncio.sleep(5)
        assert queue.hidden_until["a"] <= monotonic() and not queue.held

    simulate(scenario)
