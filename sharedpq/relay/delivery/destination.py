"""One destination: its queue, its receivers, and the parts that move events from the one to the other."""

from collections.abc import Sequence

from sharedpq.base.tasks import Tasks, is_past, monotonic
from sharedpq.contracts.destination import Cause, DestinationSettings, Policy, SendFailed
from sharedpq.contracts.expansion import Expander
from sharedpq.format.block import Block
from sharedpq.node.node import Node
from sharedpq.relay.delivery.client import Client, Purpose
from sharedpq.relay.delivery.direct import DirectSend, IdAssigner
from sharedpq.relay.delivery.drainer import Drainer, Parts
from sharedpq.relay.delivery.health import Health
from sharedpq.relay.delivery.judge import Judge
from sharedpq.relay.delivery.memory import SendingMemory
from sharedpq.relay.delivery.plan import DestinationPlan
from sharedpq.relay.delivery.policy import Action, Situation, choose
from sharedpq.relay.delivery.preparing import Preparer
from sharedpq.relay.delivery.progress import SendProgress
from sharedpq.relay.delivery.records import RecordSender
from sharedpq.relay.delivery.sender import Sender
from sharedpq.relay.delivery.slots import Slots

MAX_PROBES = 4  # In flight, so that they do not pile up at a receiver that is slow to refuse.
DOWN_TIMEOUT = 1.0  # How long a sender waits on a destination that drops, and is known to be down.


class Destination:
    """It belongs to its queue: a reload can change all else about it, even its name and its type."""

    def __init__(self, node: Node, plan: DestinationPlan, expander: Expander) -> None:
        context, name, settings = node.context, plan.name, plan.settings
        assert plan.endpoints
        self.health = Health(context, name, settings, plan.endpoints)
        consumes, self._node = not settings.only_stores, node
        self.queue = node.queue(plan.queue_name, plan.queue_settings, consume=consumes, health=self.health)
        self.slots = Slots(self.health, self.queue.changed.notify)
        self._judge = judge = Judge(plan.batch)
        counts, preparer = node.requests[self.queue.name], Preparer(expander, context.cpu)
        # Whatever is written while the destination is down is backlog, which `drain_rate` will limit.
        client = Client(self.health, judge, counts, preparer, self.slots.changed.notify, self.queue.mark_as_backlog)
        records = RecordSender(expander, client, judge, context, self.health)
        self._sender = Sender(self.queue, self.health, judge, self.slots, client, records)
        self._memory = SendingMemory(context.memory.sending, plan.destinations, plan.batch)
        self._tasks, self._draining = Tasks(context.tasks), Tasks(context.tasks)
        parts = Parts(self.queue, self.health, judge, self.slots, self._memory, self._sender)
        self._drainer = Drainer(parts, context, self._tasks)
        self.is_removed = False  # Its queue may live on, and open again for a destination that takes its place.
        self._gate = context.write_gate
        self._new_probe_at = 0.0
        self._follows_pause = False  # Events that were queued in a pause go first, under any policy.
        self._ids = IdAssigner(context.ids, self.queue.name)
        self._take_policy()

    @property
    def name(self) -> str:
        return self.health.name

    @property
    def settings(self) -> DestinationSettings:
        return self.health.settings

    @property
    def is_pressed(self) -> bool:
        """Whether it has been slow, or has kept senders waiting, for `backpressure_after`."""
        return bool(self.slots.busy) and is_past(self._pressed_at())

    @property
    def is_engaged(self) -> bool:
        """Whether new events go to the queue."""
        return self.choose(timeout=0, was_tried=False) is Action.QUEUE

    @property
    def is_up(self) -> bool:
        if self.settings.only_stores:
            return not self._gate.is_down
        return self.health.takes_events and not self.queue.is_paused

    @property
    def blocks_in_place(self) -> bool:
        """Whether events that the receiver does not take have nowhere else to go, so that their sender waits."""
        return self.policy is Policy.BLOCK or self.queue.outage.is_passing

    @property
    def works_without_store(self) -> bool:
        """Whether new events could be acknowledged now, though they cannot be stored.

        A receiver whose backoff has passed counts as working. Otherwise a node that is taken out of service would
        get no event with which to find that it is back.
        """
        is_worth_a_try = self.is_up or (self.slots.is_free and not self.queue.is_paused)
        return self.policy is Policy.DROP or (self.blocks_in_place and is_worth_a_try)

    def start(self) -> None:
        self._draining.spawn(self._drainer.run())
        self._draining.spawn(self._drainer.postponements.run())

    def reconfigure(self, plan: DestinationPlan) -> None:
        """Requests in flight end at the receivers where they began. The queue keeps their order with later ones."""
        self._memory.resize(plan.destinations, plan.batch)
        if (plan.name, plan.settings) == (self.name, self.settings):
            return
        if plan.endpoints:
            self._tasks.spawn(self.health.endpoints.close_when_idle())
            self._judge.set_full(plan.batch)
        self.health.reconfigure(plan.name, plan.settings, plan.endpoints or self.health.endpoints)
        self.queue.reconfigure(plan.queue_settings)
        self._drainer.note_new_settings()
        self._take_policy()
        if not (plan.settings.only_stores or self.queue.consuming):
            self.queue.start_consuming()
        self.slots.changed.notify()

    async def leave_queue_to_others(self, deadline: float) -> None:
        """After a change to a type that only stores, let the requests in flight end, and give up the lanes."""
        await self.slots.changed.until(lambda: not self.slots.busy, deadline)
        await self._node.stop_consuming(self.queue)
        self.health.forget_errors()

    async def wind_down(self, deadline: float) -> None:
        """Take and send no more events, and let the requests in flight end until the deadline."""
        self.is_removed = True
        self.queue.admission.close()
        self.queue.outage.allow(None)
        self.slots.changed.notify()
        await self._draining.cancel()
        await self.slots.changed.until(lambda: not self.slots.busy, deadline)

    async def close(self) -> None:
        await self._draining.cancel()
        await self._tasks.cancel()
        await self.health.endpoints.close()

    def choose(self, timeout: float, *, was_tried: bool) -> Action:
        """Return what to do now with new events whose sender waits for up to `timeout`."""
        queue, store_is_down = self.queue, self._gate.is_down
        if self.policy is Policy.ALWAYS_QUEUE and not store_is_down:
            return Action.QUEUE  # The situation makes no difference, and costs more to gather than a small write.
        self._follows_pause = queue.is_paused or (self._follows_pause and queue.must_queue_new_events)
        is_passing = queue.outage.is_passing
        situation = Situation(
            has_slot=self.slots.is_free,
            is_down=not self.health.takes_events,
            is_slow=is_past(self.too_slow_at(timeout)),
            has_older_events=queue.outage.has_older_events if is_passing else queue.must_queue_new_events,
            was_tried=was_tried,
            is_paused=queue.is_paused or (self._follows_pause and not store_is_down),
            is_passing=is_passing,
            store_is_worth_a_try=queue.store_is_worth_a_try,
        )
        return choose(self.policy, situation)

    def too_slow_at(self, timeout: float) -> float | None:
        """Return when the policy gives up on a slow receiver, if nothing improves and it ever does."""
        if self.policy is Policy.QUEUE_ON_BACKPRESSURE and not self.queue.outage.is_passing:
            return self._pressed_at()
        if self.policy is Policy.DROP and (since := self.health.endpoints.unanswered_since) is not None:
            return since + (DOWN_TIMEOUT if self.health.is_down else max(timeout, DOWN_TIMEOUT))
        return None

    def reserve_probe(self) -> bool:
        """Acquire a slot to probe with a new event, if the destination refuses everything and such a probe is due."""
        is_due = monotonic() >= self._new_probe_at and not self.queue.is_paused
        if not (is_due and self.health.is_probing) or self.health.endpoints.all_failing:
            return False
        self._new_probe_at = monotonic() + self.settings.retry.initial
        self.slots.acquire()
        return True

    def probe_with_copy(self, event: Block) -> None:
        """If the destination is held, offer it an event that stays where it is, and is counted there."""
        has_room = self.slots.busy < MAX_PROBES and not self.queue.is_paused
        if has_room and self.health.is_held and not self.health.endpoints.all_failing:
            self.slots.acquire()
            self.send_directly([event]).progress.abandon()

    def send_directly(self, blocks: Sequence[Block], purpose: Purpose = Purpose.IN_PLACE) -> DirectSend:
        """Begin to send events in a slot that the caller has acquired. The send releases it."""
        postpones = not (self.blocks_in_place or self.queue.settings.strict_ordering)
        direct = DirectSend(self.queue, self._ids.apply(blocks), self._memory, purpose, postpones=postpones)
        self._tasks.spawn(direct.run(self._sender, self.slots))
        return direct

    def stuck_in(self, progress: SendProgress) -> list[tuple[Block, SendFailed]]:
        """Return the events of a direct send that may themselves be why it failed."""
        alone, failure = progress.failed_alone, progress.failure
        if alone and failure and failure.cause is not Cause.UNREACHED and self._judge.is_at_one_event:
            return [*progress.suspects, (alone, failure)]
        return progress.suspects

    def _take_policy(self) -> None:
        self.policy = self.settings.policy  # Every request asks for it, so it is worked out once.
        passes = self.policy.has_queue and self.settings.queue.sends_without_store and not self.settings.only_stores
        self.queue.outage.allow((lambda: self.is_up) if passes else None)

    def _pressed_at(self) -> float | None:
        since = self.slots.pressed_since
        return None if since is None else since + self.settings.queue.backpressure_after
