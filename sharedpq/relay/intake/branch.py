"""One request's events on their way to being safe with one destination."""

import contextlib
from collections.abc import Sequence

from sharedpq.base.errors import Closed, QueueFull, StoreUnavailable
from sharedpq.base.tasks import earliest, is_past, monotonic
from sharedpq.contracts.destination import Policy
from sharedpq.format.block import Block, count_of, size_of, split
from sharedpq.format.names import Span
from sharedpq.queue.admission import Reservation
from sharedpq.queue.outage import GivenUp
from sharedpq.relay.delivery.client import Purpose
from sharedpq.relay.delivery.destination import DOWN_TIMEOUT, Destination
from sharedpq.relay.delivery.policy import Action
from sharedpq.relay.delivery.progress import without
from sharedpq.relay.intake.given_up import WRITE_TIMEOUT, GivenUpWrites

WAITS = Action.WAIT, Action.WAIT_FOR_BACKLOG
OUTAGE_POLL = 0.5  # A sender that waits during a store outage looks this often at whether that has ended.


class Branch:
    """A branch has nothing reserved, room in the queue, or a slot for a direct request.

    `reserve` gets one of the two, and `carry` uses it up. That repeats until `blocks` is empty.
    """

    def __init__(
        self,
        destination: Destination,
        blocks: Sequence[Block],
        *,
        is_unordered: bool,
        is_answered: bool,
        sender_waits: bool,
    ) -> None:
        """Events that come from a queue with no order are `is_unordered`, so the rest may pass a stuck one."""
        self._sets_aside = is_unordered and destination.policy is Policy.BLOCK
        self._sender_waits = sender_waits
        self.destination = destination
        self.blocks = blocks  # Those that are not safe yet.
        self.dropped = 0
        self.has_slot = False
        self._room: Reservation | None = None
        self._was_tried, self._is_answered = False, is_answered
        self._given_up = GivenUpWrites(destination.queue.outage)

    def would_block(self, timeout: float) -> bool:
        action = self._choose(timeout)
        if action is Action.QUEUE:
            return self.destination.queue.admission.would_block(size_of(self.blocks))
        return action in WAITS and self.destination.policy is not Policy.DROP

    async def reserve(self, timeout: float, deadline: float, *, is_copy: bool) -> None:
        """Reserve room or a slot, or raise at the deadline. Nothing is written or sent yet."""
        destination = self.destination
        if destination.is_removed:
            raise Closed(f"destination {destination.name} has been removed")
        if destination.policy is Policy.DROP:
            return  # It can never make the request fail, so the others need not wait for its slot.
        deadline = self._given_up.extend(deadline)
        if (self._given_up.has_any or (self._was_tried and destination.blocks_in_place)) and monotonic() >= deadline:
            raise self._blocked()
        if (action := self._choose(timeout)) is not Action.QUEUE:
            action = await self._wait_for_turn(timeout, deadline)
        if action is Action.QUEUE:
            admission = destination.queue.admission
            if destination.health.is_probing and admission.is_full_for(size_of(self.blocks)):
                await self._probe(timeout)
            if self.blocks:
                self._room = await admission.reserve(size_of(self.blocks), deadline, is_copy=is_copy)
        elif action in WAITS:
            raise self._blocked()

    def cancel(self) -> None:
        """Give back whatever is reserved and unused."""
        if self._room:
            self.destination.queue.cancel(self._room)
        if self.has_slot:
            self.destination.slots.release()
        self._room, self.has_slot = None, False

    async def carry(self, timeout: float) -> None:
        """Use what is reserved. Any events that are left afterwards need a new reservation."""
        if self._room:
            await self._write(self._room, timeout)
        elif self.has_slot:
            await self._send(timeout)
        elif self.blocks and self.destination.policy is Policy.DROP:  # Nothing is reserved under this policy.
            await self._carry_or_drop(timeout)
        if not self.blocks:
            self._given_up.note_safe()

    def take_back(self, span: Span | None) -> None:
        """Go on after a write of the events has been given up."""
        self.blocks = self._given_up.take_back(self.blocks, span)

    async def _write(self, room: Reservation, timeout: float) -> None:
        try:
            self.dropped = await self.destination.queue.write(
                self.blocks, room, monotonic() + max(timeout, WRITE_TIMEOUT), sender_waits=self._sender_waits
            )
            self.blocks = []
        except GivenUp as error:
            self.take_back(error.span)

    async def _carry_or_drop(self, timeout: float) -> None:
        queue, deadline = self.destination.queue, monotonic() + max(timeout, DOWN_TIMEOUT)
        if (action := await self._wait_for_slot(timeout, deadline)) is Action.DIRECT:
            await self._send(timeout)
        elif action is Action.QUEUE and self._may_queue_instead():
            with contextlib.suppress(QueueFull, StoreUnavailable):
                await self._write(await queue.admission.reserve(size_of(self.blocks), deadline), timeout)
        if self.blocks:
            self.dropped, self.blocks = queue.drop(self.blocks, "backpressure"), []

    def _may_queue_instead(self) -> bool:
        """A destination that drops queues during a pause, but must not hold its sender up for that."""
        queue = self.destination.queue
        return queue.store_is_worth_a_try and not queue.admission.would_block(size_of(self.blocks))

    def _choose(self, timeout: float) -> Action:
        return self.destination.choose(timeout, was_tried=self._was_tried)

    async def _wait_for_turn(self, timeout: float, deadline: float) -> Action:
        """A sender that waits for older events must not wait for a slot, since it would then go before them."""
        while (action := await self._wait_for_slot(timeout, deadline)) is Action.WAIT_FOR_BACKLOG:
            if monotonic() >= deadline:
                break
            await self.destination.slots.changed.wait(min(deadline, monotonic() + OUTAGE_POLL))
        return action

    async def _wait_for_slot(self, timeout: float, deadline: float) -> Action:
        """Wait until the policy says anything but WAIT, or until the deadline. DIRECT comes with its slot."""
        destination, slots = self.destination, self.destination.slots
        with slots.waiting():
            while not destination.queue.admission.is_closed:
                if (action := self._choose(timeout)) is Action.DIRECT:
                    slots.acquire()
                    self.has_slot = True
                if action is not Action.WAIT or monotonic() >= deadline:
                    return action
                look_at = monotonic() + OUTAGE_POLL if destination.queue.outage.is_passing else None
                await slots.changed.wait(earliest(deadline, look_at, slots.free_at, destination.too_slow_at(timeout)))
        raise Closed("the node is stopping")

    async def _probe(self, timeout: float) -> None:
        """Offer a held destination one new event. Its full queue may have none that it would ever take."""
        if not self.destination.reserve_probe():
            return
        self.blocks, rest = split(self.blocks, 1)
        try:
            await self._send(timeout)
        finally:
            is_taken, self.blocks = not self.blocks, [*self.blocks, *rest]
        if not is_taken and self.destination.queue.settings.when_full == "block":
            raise self._blocked()

    async def _send(self, timeout: float) -> None:
        """Wait for the destination's own answer, or until the policy finds it too slow.

        A request that is given up on still runs to its end, since that is how its receiver's health is learned.
        """
        destination = self.destination
        direct = destination.send_directly(self.blocks, Purpose.BATCH if self._sets_aside else Purpose.IN_PLACE)
        self.has_slot, self._was_tried = False, True
        try:
            while not (direct.has_ended or is_past(give_up_at := destination.too_slow_at(timeout))):
                await destination.slots.changed.wait(give_up_at)
        finally:
            direct.progress.abandon()
            self.blocks = direct.progress.unfinished
        if direct.progress.unwritten and destination.blocks_in_place:
            self._keep_for_later(direct.progress.unwritten)
        for event, failure in destination.stuck_in(direct.progress) if destination.policy is Policy.BLOCK else ():
            if self._sets_aside:
                await self._set_aside(event, timeout)
            else:
                destination.health.note_blocking(event.ids()[0], failure)

    def _keep_for_later(self, refused: list[Block]) -> None:
        """Deal with events whose dead letters cannot be written. They are the first of those that are left."""
        destination, waiting = self.destination, self.destination.queue.late_letters
        if self._is_answered or not waiting.has_room_for(refused):
            raise StoreUnavailable(f"destination {destination.name} refused events, and no dead letter can be written")
        waiting.add(refused)
        self.blocks = split(self.blocks, count_of(refused))[1]

    async def _set_aside(self, event: Block, timeout: float) -> None:
        """Move a stuck event to the destination's own queue, which retries it, reports it and counts its attempts."""
        self.dropped += await self.destination.queue.put([event], monotonic() + max(timeout, WRITE_TIMEOUT))
        self.blocks = without(self.blocks, event)

    def _blocked(self) -> QueueFull:
        """Senders see the message, so the receiver's own words are left to the log and the status."""
        destination = self.destination
        cause = "it is failing" if destination.health.last_error else "it is slow to answer"
        also = ", and the store is down" if self._given_up.has_any or destination.queue.outage.is_passing else ""
        return QueueFull(f"destination {destination.name} is blocking: {cause}{also}")
