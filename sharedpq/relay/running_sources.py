"""A relay's sources, and bringing them into line with a configuration while the others keep their connections."""

import logging
from collections.abc import Iterator, Mapping

from sharedpq.base.errors import Error
from sharedpq.base.settings import blaming
from sharedpq.base.tasks import Tasks, each, monotonic
from sharedpq.contracts.source import Intake, Source, SourceSettings
from sharedpq.node.shutdown import ShutdownPlan
from sharedpq.relay.ports import is_among, ports_of, require_distinct, try_ports
from sharedpq.relay.reloads import PartlyReloaded
from sharedpq.transport.net import SharedAddress

log = logging.getLogger("sharedpq")


class RunningSources(Mapping[str, Source]):
    def __init__(self, intakes: Mapping[str, Intake], tasks: Tasks) -> None:
        self.addresses: dict[str, str] = {}  # Where each source takes events.
        self._intakes = intakes
        self._sources: dict[str, Source] = {}
        self._settings: dict[str, SourceSettings] = {}
        self._stopping = Tasks(tasks)  # Those that a reload has ended. Their schedule holds if the node stops too.

    def __getitem__(self, name: str) -> Source:
        return self._sources[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def build(self, name: str, settings: SourceSettings) -> None:
        with blaming(f"sources.{name}"):
            self._sources[name], self._settings[name] = settings.build(self._intakes[name]), settings

    async def start(self, name: str) -> None:
        self.addresses[name] = await self._sources[name].start()
        log_listening(name, self.addresses[name])

    async def check(self, wanted: Mapping[str, SourceSettings]) -> None:
        """Raise the error that `change` would meet, and change nothing."""
        for name, settings in wanted.items():
            if settings != self._settings.get(name):
                with blaming(f"sources.{name}"):
                    settings.check()
        require_distinct(ports := ports_of(wanted))
        ending = self._ending(wanted)
        freed = ports_of(ending).values()
        new = {name: port for name, port in ports.items() if name in ending or name not in self}
        # Workers share their ports, so their supervisor makes this trial for them.
        own = {name: port for name, port in new.items() if not isinstance(port.address, SharedAddress)}
        await try_ports({name: port for name, port in own.items() if not is_among(port, freed)})

    async def change(self, wanted: Mapping[str, SourceSettings], timeout: float) -> None:
        """If a source cannot start after all, the rest is done before the error is raised."""
        ending, ports = self._ending(wanted), ports_of(wanted)
        for name, settings in wanted.items():
            if name in self and name not in ending and settings != self._settings[name]:
                self._settings[name] = settings
                await self._sources[name].update(settings)
        plan = ShutdownPlan.starting(monotonic(), timeout)
        for name in ending:
            self._stopping.spawn(_stop(self._forget(name), plan))
        new = {name: settings for name, settings in wanted.items() if name not in self}
        late = {name for name in new if is_among(ports.get(name), ports_of(ending).values())}
        late |= {name for name, settings in new.items() if not settings.may_overlap}
        errors = [await self._try_to_start(name, new[name]) for name in new if name not in late]
        await self._stopping.join(plan.handed_off_by)
        errors += [await self._try_to_start(name, new[name]) for name in sorted(late)]
        if any(errors):
            raise PartlyReloaded("; ".join(filter(None, errors)))

    async def wind_down(self, plan: ShutdownPlan) -> None:
        await each(self.values(), lambda source: source.wind_down(plan), len(self))
        await self._stopping.join(plan.idle_by)

    async def stop(self, deadline: float) -> None:
        await each(self.values(), lambda source: source.stop(deadline), len(self))

    def _ending(self, wanted: Mapping[str, SourceSettings]) -> dict[str, SourceSettings]:
        """Return the running sources that are removed, or that cannot take their new settings."""
        return {k: old for k, old in self._settings.items() if k not in wanted or not old.can_become(wanted[k])}

    def _forget(self, name: str) -> Source:
        del self._settings[name]
        self.addresses.pop(name, None)
        return self._sources.pop(name)

    async def _try_to_start(self, name: str, settings: SourceSettings) -> str | None:
        try:
            self.build(name, settings)
            await self.start(name)
        except Error as error:
            if name in self:
                await self._forget(name).stop(monotonic())
            return str(error)
        return None


async def _stop(source: Source, plan: ShutdownPlan) -> None:
    await source.wind_down(plan)
    await source.stop(plan.idle_by)


def log_listening(source: str, where: str) -> None:
    log.info("source %s takes events at %s", source, where, extra={"event": "listening", "address": where})
