"""A relay's destinations, and bringing them into line with a configuration."""

from collections.abc import Iterator, Mapping

from sharedpq.base.settings import blaming
from sharedpq.base.tasks import each
from sharedpq.node.node import Node
from sharedpq.relay.config.model import Config
from sharedpq.relay.config.registry import EXPANDER
from sharedpq.relay.delivery.destination import Destination
from sharedpq.relay.delivery.endpoints import Endpoints
from sharedpq.relay.delivery.plan import DestinationPlan, has_same_receivers


class Destinations(Mapping[str, Destination]):
    """It maps the configured names. A destination that has lost its name is *leaving*, until `remove_leaving`."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._by_name: dict[str, Destination] = {}
        self._by_queue: dict[str, Destination] = {}  # With those that are leaving.
        self._unstarted: list[Destination] = []

    def __getitem__(self, name: str) -> Destination:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def plan(self, config: Config) -> list[DestinationPlan]:
        """Load what is new, or raise ConfigError. This changes nothing."""
        return [self._plan(config, name) for name in config.destinations]

    def apply(self, plans: list[DestinationPlan]) -> None:
        for plan in plans:
            if running := self._by_queue.get(plan.queue_name):
                running.reconfigure(plan)
            else:
                self._by_queue[plan.queue_name] = Destination(self._node, plan, EXPANDER)
                self._unstarted.append(self._by_queue[plan.queue_name])
        self._by_name = {plan.name: self._by_queue[plan.queue_name] for plan in plans}

    def start(self) -> None:
        while self._unstarted:
            self._unstarted.pop(0).start()

    async def remove_leaving(self, deadline: float) -> None:
        """No route may lead to them any more. Their backlogs stay in the store."""

        async def remove(destination: Destination) -> None:
            await destination.wind_down(deadline)
            await destination.close()
            await self._node.remove_queue(destination.queue)
            del self._by_queue[destination.queue.name]

        leaving = [x for x in self._by_queue.values() if x not in self._by_name.values()]
        await each(leaving, remove, len(leaving))

    async def leave_stored_queues(self, deadline: float) -> None:
        """Stop consuming the queues of destinations that have changed to a type that only stores."""
        changed = [x for x in self.values() if x.settings.only_stores and x.queue.consuming]
        await each(changed, lambda destination: destination.leave_queue_to_others(deadline), len(changed))

    def turn_waiters_away(self) -> None:
        for destination in self._by_queue.values():
            destination.slots.changed.notify()

    async def close(self) -> None:
        """A request that is cut off here was not delivered, so the next owner sends it."""
        await each(self._by_queue.values(), Destination.close, len(self._by_queue))

    def _plan(self, config: Config, name: str) -> DestinationPlan:
        settings, queue = config.destinations[name], config.queue_name(name)
        running = self._by_queue.get(queue)
        keeps_receivers = running is not None and has_same_receivers(running.settings, settings)
        with blaming(f"destinations.{name}"):
            endpoints = None if keeps_receivers else Endpoints(settings.build(self._node.context.cpu))
        queue_settings = settings.queue.for_store(is_remote=self._node.store.remote)
        return DestinationPlan(name, settings, queue, queue_settings, len(config.destinations), endpoints)
