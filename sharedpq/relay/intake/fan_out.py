"""From one source to all of its destinations.

A sender whose request is blocked sends it again. So that those retries pile no copies on the healthy
destinations, room is reserved everywhere before anything is written, and destinations that can block go first.
"""

import asyncio
from collections.abc import Mapping, Sequence

from sharedpq.base.errors import Error, InvariantBroken, QueueFull, StoreUnavailable
from sharedpq.base.tasks import monotonic
from sharedpq.base.threads import run_if_large
from sharedpq.base.units import KB
from sharedpq.contracts.destination import Policy
from sharedpq.contracts.expansion import FIELDWISE_INLINE_SIZE, Expander
from sharedpq.contracts.source import Receipt
from sharedpq.format.block import BLOCK_SIZE, Block, count_of, size_of
from sharedpq.format.merging import merge
from sharedpq.format.names import Span
from sharedpq.queue.batch import Batch
from sharedpq.queue.context import Context
from sharedpq.queue.outage import GivenUp
from sharedpq.queue.totals import NO_ROUTE, Count
from sharedpq.relay.delivery.destination import Destination
from sharedpq.relay.intake.branch import Branch
from sharedpq.relay.intake.given_up import WRITE_TIMEOUT
from sharedpq.relay.intake.rounds import ROUND_SIZE, Rounds, Taker
from sharedpq.routing.rules import Rule
from sharedpq.routing.unwrapping import is_wrapped

JUDGED_INLINE = 512 * KB  # Conditions take about two milliseconds for this much, so it is not worth a thread.
EVENT_COST = 100  # Judging an event takes as long as so many more bytes would.
PARTLY_RESERVED_TIMEOUT = 1.0  # Room that is reserved in one queue while another is awaited is of no use to anyone.


class Route:
    """A source's destinations, of which there is at least one. A reload can change them while requests wait."""

    def __init__(self, destinations: Sequence[Destination], expander: Expander, context: Context) -> None:
        self.expander, self.cpu, self.parsing = expander, context.cpu, context.memory.parsing
        self._gate = context.write_gate
        self.senders_wait = False
        self.set_destinations(destinations)

    def set_destinations(self, destinations: Sequence[Destination]) -> None:
        """Call this again whenever their settings have changed."""
        if not destinations:
            raise InvariantBroken("a route with no destination would acknowledge events that go nowhere")
        # Reserving under drop_oldest drops events, so it comes after everything that may yet fail the request.
        self.destinations = sorted(destinations, key=lambda x: x.queue.settings.when_full == "drop_oldest")
        self.any_takes_whole = any(x.settings.takes_compound_events for x in destinations)
        self._any_only_stores = any(x.settings.only_stores for x in destinations)
        self.takers = {
            x: Taker(x.settings.rule, x.settings.takes_compound_events, x.settings.only_stores)
            for x in self.destinations
        }
        self.has_conditions = not all(taker.rule.takes_all for taker in self.takers.values())
        is_simple = len(destinations) == 1 and destinations[0].policy is Policy.ALWAYS_QUEUE
        self._sole = destinations[0] if is_simple and not self.has_conditions else None

    def set_senders_wait(self, senders_wait: bool) -> None:
        self.senders_wait = senders_wait

    def count_unrouted(self, unrouted: Count) -> None:
        """One queue counts them, so that a sum over the queues has each once."""
        first = min(self.destinations, key=lambda destination: destination.name)
        first.queue.totals.count_dropped_at_intake(NO_ROUTE, unrouted.events, unrouted.bytes)

    @property
    def is_up(self) -> bool:
        return all(each.is_up for each in self.destinations)

    @property
    def works_without_store(self) -> bool:
        return all(each.works_without_store for each in self.destinations)

    def must_unwrap(self, blocks: Sequence[Block]) -> bool:
        return self._any_only_stores and any(map(is_wrapped, blocks))

    async def send(self, blocks: Sequence[Block], timeout: float) -> Receipt:
        """Return once the events are safe with every destination, or dropped by its policy."""
        sole = self._sole
        needs_rounds = any(map(self.expander.is_compound, blocks)) or self.must_unwrap(blocks)
        if not sole or sole.health.is_probing or self._gate.is_down or needs_rounds:
            return await FanOut(self, blocks).advance(timeout)
        # One queue leaves nothing to coordinate. This is the usual case, and a `FanOut` would add 3% to its CPU.
        try:
            room = await sole.queue.admission.reserve(size_of(blocks), monotonic() + timeout)
            deadline = monotonic() + max(timeout, WRITE_TIMEOUT)
            dropped = await sole.queue.write(blocks, room, deadline, sender_waits=self.senders_wait)
            return Receipt(count_of(blocks) - dropped, dropped)
        except GivenUp as error:
            fan_out = FanOut(self, blocks)
            fan_out.take_back(sole, error.span)
        except Error:
            if sole in self.destinations:
                raise
            fan_out = FanOut(self, blocks)
        return await fan_out.advance(timeout)


class FanOut:
    """One request's events on their way to every destination. After an error it can be advanced from where it was.

    It works in rounds, each with a branch for every destination. There is one round, unless expanding
    compound events or choosing by conditions makes too many new blocks; see `Rounds`.

    If a destination leaves the route before it has the events, they go to those that have joined the route instead,
    and once more to those whose conditions may now take them, or that must now keep what only it took whole.
    """

    def __init__(
        self, route: Route, blocks: Sequence[Block], origin: Batch | None = None, *, is_answered: bool = True
    ) -> None:
        """`origin` is the batch of a source's queue that the events are from. Once that is cleared, no more is sent.

        Unless their sender `is_answered`, nobody is told that the events are safe, and nobody can send them again.
        """
        self._is_answered = is_answered
        self._route, self._blocks, self._origin = route, blocks, origin
        self._dropped: dict[Destination, int] = {}  # Events so far, for each destination that has finished a round.
        self._rounds: Rounds[Destination] | None = None
        self._has_more_rounds = False
        self._branches: list[Branch] = []
        self._round_events = 0
        self._planned: dict[Destination, Rule] = {}  # Those that have the events, or are being given them.
        self._has_lost_destination = self._has_withheld = False
        self._begin(route.destinations)

    @property
    def is_begun(self) -> bool:
        """Whether any event is finished with any destination."""
        return bool(self._dropped) or sum(count_of(branch.blocks) for branch in self._branches) < self._round_events

    def take_back(self, destination: Destination, span: Span | None) -> None:
        """Begin where a write into one destination's queue was given up."""
        for branch in self._branches:
            if branch.destination is destination:
                branch.take_back(span)

    async def advance(self, timeout: float) -> Receipt:
        """Return once the events are safe with every destination, or dropped by its policy."""
        try:
            await self._finish_round(timeout)
            while self._has_more_rounds or self._has_lost_destination:
                if self._has_more_rounds:
                    await self._prepare_round(monotonic() + timeout)
                else:
                    self._has_lost_destination = False
                    self._begin([x for x in self._route.destinations if self._may_lack_events(x)])
                await self._finish_round(timeout)
        finally:
            self._route.parsing.release(self)
        if self._rounds and self._rounds.unrouted.events:
            self._route.count_unrouted(self._rounds.unrouted)
        return self._receipt()

    def _receipt(self) -> Receipt:
        """A compound event counts as dropped if a policy dropped any of its records."""
        events, unrouted = count_of(self._blocks), self._rounds.unrouted_events if self._rounds else 0
        # Unless a destination was given every event, those that each one dropped may all be different ones.
        given_all = [self._dropped.get(each, 0) for each, rule in self._planned.items() if rule.takes_all]
        nowhere = min(given_all, default=sum(self._dropped.values()))
        dropped = max([nowhere, *self._dropped.values()])
        return Receipt(max(0, events - unrouted - nowhere), min(events, unrouted + dropped))

    def _may_lack_events(self, destination: Destination) -> bool:
        if self._has_withheld and not self._route.any_takes_whole:
            return True
        had, has = self._planned.get(destination), self._route.takers[destination].rule
        return had is None or (not had.takes_all and (had != has or has.otherwise))

    def _begin(self, destinations: Sequence[Destination]) -> None:
        route = self._route
        self._planned |= {each: route.takers[each].rule for each in destinations}
        self._served = list(destinations)  # Those that the rounds from here on are for.
        self._has_compound = any(map(route.expander.is_compound, self._blocks))
        must_expand = self._has_compound and not all(route.takers[each].takes_whole for each in destinations)
        self._has_more_rounds = must_expand or route.has_conditions or route.must_unwrap(self._blocks)
        self._rounds = Rounds(route.expander, self._blocks, route.takers) if self._has_more_rounds else None
        if not self._rounds:
            self._begin_round(dict.fromkeys(destinations, self._blocks))

    def _drop_departed(self) -> bool:
        """Give up the unfinished branches to destinations that have left the route. Return whether there were any."""
        departed = [x for x in self._branches if x.blocks and x.destination not in self._route.destinations]
        for branch in departed:
            self._branches.remove(branch)
            del self._planned[branch.destination]
            self._served.remove(branch.destination)
            self._dropped.pop(branch.destination, None)
            self._has_lost_destination = True
        return bool(departed)

    async def _prepare_round(self, deadline: float) -> None:
        is_fieldwise = self._has_compound or any(map(is_wrapped, self._blocks))
        route, inline = self._route, FIELDWISE_INLINE_SIZE if is_fieldwise else JUDGED_INLINE
        size = size_of(self._blocks) + EVENT_COST * count_of(self._blocks)
        assert self._rounds
        await route.parsing.charge(self, ROUND_SIZE, deadline)
        ready = await run_if_large(route.cpu, size, inline, self._rounds.next)
        self._has_more_rounds = not ready.is_last
        self._has_withheld |= self._rounds.has_withheld
        self._begin_round(ready.shares)
        route.parsing.force_charge(self, ready.size)

    def _begin_round(self, shares: Mapping[Destination, Sequence[Block]]) -> None:
        is_unordered = self._origin is not None and not self._origin.lane.is_strict
        sender_waits = self._route.senders_wait and self._origin is None
        resized: dict[tuple[int, ...], list[Block]] = {}
        for destination in (each for each in self._served if each in shares):
            blocks = shares[destination]
            if len(shares) > 1:
                # Each queue would otherwise make a copy of its own, to bring the blocks to the size that it stores.
                if (same := tuple(map(id, blocks))) not in resized:
                    resized[same] = merge(chunk for block in blocks for chunk in block.chunks(BLOCK_SIZE))
                blocks = resized[same]
            self._branches.append(
                Branch(
                    destination,
                    blocks,
                    is_unordered=is_unordered,
                    is_answered=self._is_answered,
                    sender_waits=sender_waits,
                )
            )
            self._round_events += count_of(blocks)

    async def _finish_round(self, timeout: float) -> None:
        deadline = monotonic() + timeout
        self._drop_departed()
        while todo := [branch for branch in self._branches if branch.blocks]:
            try:
                await _reserve_all(todo, timeout, deadline)
                if self._origin and self._origin.is_void:
                    break
                if not self._drop_departed():
                    await _carry_riskiest(todo, timeout)
                    self._drop_departed()
            except Error:
                if not self._drop_departed():
                    raise
            finally:
                for branch in todo:
                    branch.cancel()
            if not all(branch.blocks and branch in self._branches for branch in todo):
                # One destination already has the events, and failing would make the sender repeat them. Or the one
                # that used up the time has left. So restart the time-out.
                deadline = monotonic() + timeout
        for branch in self._branches:
            self._dropped[branch.destination] = self._dropped.get(branch.destination, 0) + branch.dropped
        self._branches, self._round_events = [], 0


async def _reserve_all(branches: list[Branch], timeout: float, deadline: float) -> None:
    """Reserve for every branch. Only the first may wait for long, since nothing is reserved while it does.

    When a later one is blocked, all is given back, and that one goes first.
    """
    order = sorted(branches, key=lambda branch: not branch.would_block(timeout)) if len(branches) > 1 else branches
    at = 0
    while at < len(order):
        try:
            until = min(deadline, monotonic() + PARTLY_RESERVED_TIMEOUT) if at else deadline
            await order[at].reserve(timeout, until, is_copy=at > 0)
            at += 1
        except (QueueFull, StoreUnavailable):
            if not at or monotonic() >= deadline:
                raise
            for branch in order:
                branch.cancel()
            order.insert(0, order.pop(at))
            at = 0


async def _carry_riskiest(branches: list[Branch], timeout: float) -> None:
    """Carry the branches that are likeliest to fail the request: one that is down, those that block, or else all."""
    if len(branches) == 1:
        return await branches[0].carry(timeout)
    blocking = [branch for branch in branches if branch.destination.blocks_in_place]
    first = [branch for branch in blocking if branch.destination.health.is_down][:1] or blocking or branches
    for branch in branches:
        if branch.has_slot and branch not in first:  # Other senders need the slot while this branch waits its turn.
            branch.cancel()
    for outcome in await asyncio.gather(*(branch.carry(timeout) for branch in first), return_exceptions=True):
        if outcome:
            raise outcome
    return None
