"""The way from each source to its destinations: its intake, its route, and its queue if it has one."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from sharedpq.base.units import plural
from sharedpq.contracts.expansion import Expander
from sharedpq.contracts.source import SourceQueueSettings
from sharedpq.format.names import SOURCE_PREFIX
from sharedpq.node.node import Node
from sharedpq.relay.delivery.destination import Destination
from sharedpq.relay.intake.fan_out import Route
from sharedpq.relay.intake.intake import SourceIntake
from sharedpq.relay.intake.source_queue import SourceQueue

log = logging.getLogger("sharedpq")


class IntakePlan(NamedTuple):
    destinations: list[Destination]
    queue: SourceQueueSettings | None
    senders_wait: bool


class Intakes(Mapping[str, SourceIntake]):
    """A source queue that a reload takes away is *left over*: it runs empty first, so that nothing is stranded."""

    def __init__(self, node: Node, expander: Expander, node_not_ready: Callable[[bool], str | None]) -> None:
        self._node, self._expander, self._node_not_ready = node, expander, node_not_ready
        self._intakes: dict[str, SourceIntake] = {}
        self._routes: dict[str, Route] = {}
        self._queues: dict[str, SourceQueue] = {}
        self._left_over: set[str] = set()
        self._unstarted: list[SourceQueue] = []

    def __getitem__(self, name: str) -> SourceIntake:
        return self._intakes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._intakes)

    def __len__(self) -> int:
        return len(self._intakes)

    @property
    def has_left_over_queues(self) -> bool:
        return bool(self._left_over)

    def connect(self, plans: Mapping[str, IntakePlan]) -> None:
        """Add and change intakes. Those that have no plan stay until `remove`, since their sources must stop first."""
        context = self._node.context
        for name, route in self._routes.items():
            self._reroute(name, plans[name].destinations if name in plans else route.destinations)
        for name, plan in plans.items():
            if name not in self._routes:
                self._routes[name] = Route(plan.destinations, self._expander, context)
            self._routes[name].set_senders_wait(plan.senders_wait)
            if name not in self._intakes:
                self._intakes[name] = SourceIntake(context, name, self._routes[name], self._node_not_ready)
            if plan.queue:
                self._give_queue(name, plan.queue, len(plans))
            else:
                self._leave_over(name)

    def start_queues(self) -> None:
        while self._unstarted:
            self._unstarted.pop(0).start()

    async def remove(self, names: Collection[str], destinations: Collection[Destination], deadline: float) -> None:
        """Forget sources that have stopped. Their queues run empty into those of the `destinations` that they fed."""
        for name in names:
            del self._intakes[name]
            self._leave_over(name)
        for name in sorted(self._routes.keys() - self._intakes.keys()):
            remaining = [each for each in self._routes[name].destinations if each in destinations]
            if name not in self._queues:
                del self._routes[name]
            elif remaining:
                self._reroute(name, remaining)
            else:
                await self._remove_queue(name, deadline)

    async def remove_emptied_queues(self, deadline: float) -> None:
        for name in sorted(self._left_over):
            if name in self._intakes and not self._queues[name].has_own_events:
                self._intakes[name].use_queue(None)
            if self._queues[name].is_unused:
                await self._remove_queue(name, deadline)
                self._node.announce_queues()

    async def close(self) -> None:
        for source_queue in self._queues.values():
            await source_queue.close()

    def _reroute(self, name: str, destinations: list[Destination]) -> None:
        route, waiting = self._routes[name], self._queues[name].queue.backlog().events if name in self._queues else 0
        for gone in [each for each in route.destinations if waiting and each not in destinations]:
            text = "source %s no longer feeds destination %s, which will not get all of the %s in the source's queue"
            log.warning(text, name, gone.name, plural(waiting, "event"))
        route.set_destinations(destinations)

    def _give_queue(self, name: str, settings: SourceQueueSettings, sources: int) -> None:
        if name in self._queues:
            self._queues[name].reconfigure(settings, sources=sources)
        else:
            route = self._routes[name]
            self._queues[name] = SourceQueue(self._node, SOURCE_PREFIX + name, settings, route, sources=sources)
            self._unstarted.append(self._queues[name])
        self._left_over.discard(name)
        self._intakes[name].use_queue(self._queues[name])

    def _leave_over(self, name: str) -> None:
        if source_queue := self._queues.get(name):
            self._left_over.add(name)
            source_queue.run_empty()
            if name in self._intakes:
                self._intakes[name].use_queue(source_queue)

    async def _remove_queue(self, name: str, deadline: float) -> None:
        source_queue = self._queues[name]
        await source_queue.wind_down(deadline)
        await source_queue.close()
        await self._node.remove_queue(source_queue.queue)
        del self._queues[name]
        self._left_over.remove(name)
        if name not in self._intakes:
            del self._routes[name]
