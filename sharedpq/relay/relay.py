"""A node with its sources and destinations."""

import asyncio

from sharedpq.base.tasks import Tasks, monotonic
from sharedpq.node.node import Node
from sharedpq.node.shutdown import ShutdownPlan
from sharedpq.queue.admission import LISTING_WAIT
from sharedpq.relay.config.model import Config
from sharedpq.relay.config.registry import EXPANDER
from sharedpq.relay.delivery.plan import DestinationPlan
from sharedpq.relay.destinations import Destinations
from sharedpq.relay.intake.intakes import IntakePlan, Intakes
from sharedpq.relay.reloads import PartlyReloaded, Reloads
from sharedpq.relay.running_sources import RunningSources

TIDY_INTERVAL = 1.0


class Relay:
    """A relay is starting, started or stopping. Always `stop` it, even if `start` raises."""

    def __init__(self, node: Node, config: Config) -> None:
        self.node = node
        self.config = config
        self.destinations = Destinations(node)
        self.intakes = Intakes(node, EXPANDER, self._not_ready)
        self.is_started = False
        self.reloads = Reloads()
        self._sources = RunningSources(self.intakes, node.context.tasks)
        self._listens = False
        self._turn = asyncio.Lock()  # Whatever adds or removes parts while the relay runs holds this.
        self._chores = Tasks(node.context.tasks)

    @property
    def addresses(self) -> dict[str, str]:
        """Where each source takes events."""
        return self._sources.addresses

    @property
    def failure(self) -> str | None:
        """Why the relay cannot go on, if it cannot."""
        if (crashed := self.node.context.tasks.crashed).done():
            return f"stopped by a bug: {crashed.result()!r}"
        if self.node.failure:
            return str(self.node.failure)
        return next(filter(None, (x.health.final_failure for x in self.destinations.values())), None)

    def drained_queues(self) -> set[str]:
        return {name for name, queue in self.node.queues.items() if queue.consuming}

    def not_ready(self) -> str | None:
        """Return why senders should go to another node, if they should. Destinations count only if the store fails."""
        return self._not_ready(any(intake.works_without_store for intake in self.intakes.values()))

    def _not_ready(self, works_without_store: bool) -> str | None:
        if self.node.shutdown is not None:
            return "stopping"
        if not self.is_started:
            return "starting"
        error = self.node.store_error
        return f"the store is failing: {error}" if error and not works_without_store else None

    async def start(self, *, listen: bool = True, scan: bool = True) -> None:
        node, context, self._listens = self.node, self.node.context, listen
        node.check_queue_names(self.config.queue_names())
        self._connect(self.config, self.destinations.plan(self.config))
        for name, source in self.config.sources.items() if listen else ():
            self._sources.build(name, source)
        await node.start(scan=scan)
        self.destinations.start()
        # Whether an event may pass a queue by depends on what the queue holds, and on whether it is paused.
        await context.write_gate.changed.until(
            lambda: context.send_permit.was_granted and all(x.own.listing.is_complete for x in node.queues.values()),
            monotonic() + (LISTING_WAIT if node.has_contact else 0),
        )
        for name in self._sources:
            await self._sources.start(name)
        self.intakes.start_queues()
        self._chores.spawn(self._keep_tidy())
        self.is_started = True

    async def reload(self, config: Config) -> None:
        """Bring a started relay into line with a configuration whose `store`, `node` and `orphans` are as before.

        All that can fail is tried first, so any error but PartlyReloaded leaves things as they were.
        Cancel this only in order to `stop`.
        """
        async with self._turn:
            self.node.check_queue_names(config.queue_names())
            if self._listens:
                await self._sources.check(config.sources)
            plans = self.destinations.plan(config)
            if config.store != self.config.store:
                await self.node.renew_credentials(config.store)
            queues = self.drained_queues()
            self.config = config
            self._connect(config, plans)
            self.destinations.start()
            self.intakes.start_queues()
            queues = self._announce_if_changed(queues)
            try:
                if self._listens:
                    await self._sources.change(config.sources, config.node.shutdown_timeout)
            except PartlyReloaded:
                await self._remove_unused(queues)
                raise
            await self._remove_unused(queues)

    async def stop(self) -> None:
        plan = self.node.announce_stop()
        await self._chores.cancel()
        await self._sources.wind_down(plan)
        deadline = self.node.begin_stop().idle_by
        self.destinations.turn_waiters_away()
        await asyncio.gather(
            self._sources.stop(deadline), *(queue.wait_until_idle(deadline) for queue in self.node.queues.values())
        )
        await self.intakes.close()
        await self.destinations.close()
        await self.node.stop()

    def _connect(self, config: Config, plans: list[DestinationPlan]) -> None:
        """This never waits, so no request sees a part of the change."""
        self.destinations.apply(plans)
        self.intakes.connect({name: self._intake_plan(config, name) for name in config.sources})

    def _intake_plan(self, config: Config, source: str) -> IntakePlan:
        destinations = [self.destinations[name] for name in config.destinations_of(source)]
        settings = config.sources[source]
        queue = settings.queue.for_store(is_remote=self.node.store.remote) if settings.queue else None
        return IntakePlan(destinations, queue, settings.senders_wait)

    async def _remove_unused(self, queues: set[str]) -> None:
        """The sources have stopped by now. Until then they needed their old destinations for what they had read."""
        removed = self.intakes.keys() - self.config.sources.keys()
        await self.intakes.remove(removed, list(self.destinations.values()), self._idle_by())
        await self.destinations.remove_leaving(self._idle_by())
        await self.destinations.leave_stored_queues(self._idle_by())
        self._announce_if_changed(queues)

    async def _keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(TIDY_INTERVAL)
            if self.intakes.has_left_over_queues:
                async with self._turn:
                    await self.intakes.remove_emptied_queues(self._idle_by())

    def _announce_if_changed(self, before: set[str]) -> set[str]:
        if (queues := self.drained_queues()) != before:
            self.node.announce_queues()
        return queues

    def _idle_by(self) -> float:
        """A part that is removed gives its requests in flight as long as a stop of the node would."""
        return ShutdownPlan.starting(monotonic(), self.config.node.shutdown_timeout).idle_by
