"""The relay's configuration: a node's settings, with its sources, destinations, admin port and notifications."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic

from sharedpq.base.settings import BadKey, Name, Settings, normal_choice, suggest
from sharedpq.contracts.destination import DestinationSettings
from sharedpq.contracts.source import SourceSettings
from sharedpq.format.names import SOURCE_PREFIX
from sharedpq.node.settings import FleetSettings
from sharedpq.queue.settings import Percent, QueueName, QueueSettings, RelayQueueSettings
from sharedpq.relay.config.registry import DESTINATIONS, SOURCES, Registry
from sharedpq.transport.net import Address, HostPort, HttpUrl


def _by_type(registry: Registry[Any]) -> pydantic.PlainValidator:
    """Check a source's or a destination's keys with the settings class of the type that it names."""

    def validate(data: object, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(data, Mapping):
            raise ValueError("should hold keys and values, starting with type")
        return registry.find(data.get("type")).model_validate(data, context=info.context)

    return pydantic.PlainValidator(validate)


def _off_is_none(value: object) -> object:
    return None if normal_choice(value) in ("off", "none", "null", "") else value


class AdminSettings(Settings):
    listen: Annotated[HostPort | None, pydantic.BeforeValidator(_off_is_none)] = Address("127.0.0.1", 9477)


class NotificationSettings(Settings):
    webhook: Annotated[HttpUrl | None, pydantic.Field(repr=False)] = None
    usage_percent: Percent = 80


_Section = pydantic.BeforeValidator(lambda value: {} if value is None else value)


class Config(FleetSettings):
    admin: AdminSettings = pydantic.Field(default_factory=AdminSettings)
    notifications: NotificationSettings = pydantic.Field(default_factory=NotificationSettings)
    sources: Annotated[dict[Name, Annotated[SourceSettings, _by_type(SOURCES)]], _Section] = {}
    destinations: Annotated[dict[QueueName, Annotated[DestinationSettings, _by_type(DESTINATIONS)]], _Section] = {}

    def queue_name(self, destination: str) -> str:
        return self.destinations[destination].queue.name or destination

    def queue_names(self) -> dict[str, RelayQueueSettings]:
        """Return every queue that this configuration writes or drains, with its settings."""
        sources = {SOURCE_PREFIX + name: source.queue for name, source in self.sources.items() if source.queue}
        return {**sources, **{self.queue_name(name): each.queue for name, each in self.destinations.items()}}

    def queue_settings(self, name: str) -> QueueSettings:
        return self.queue_names().get(name) or QueueSettings()

    def buffer_sizes(self) -> int:
        return sum(
            queue.buffer_size for queue in self.queue_names().values() if "buffer_size" in queue.model_fields_set
        )

    def destinations_of(self, source: str) -> list[str]:
        return sorted(set(self.sources[source].destinations or self.destinations))

    @pydantic.model_validator(mode="after")
    def _check_routes(self) -> Self:
        for name, source in self.sources.items():
            for wanted in source.destinations or ():
                if wanted not in self.destinations:
                    problem = f"there is no destination {wanted!r}; {suggest(wanted, self.destinations)}"
                    raise BadKey(f"sources.{name}.destinations", problem)
            for fed in self.destinations_of(name):
                if key := self.destinations[fed].lacks_for(source.type):
                    problem = f"is required, since the events of source {name} ({source.type}) bring none of their own"
                    raise BadKey(f"destinations.{fed}.{key}", problem)
        users: dict[str, str] = {}
        for name in self.destinations:
            if (first := users.setdefault(self.queue_name(name), name)) != name:
                raise BadKey(f"destinations.{name}.queue.name", f"destination {first} already has that queue")
        return self
