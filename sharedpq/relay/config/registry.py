"""The types of source and destination that a configuration may name.

A type is a settings class, whose `build` makes the source or the receivers. The built-in ones are imported only
when a configuration uses them, so that a node needs no library for the types that it does not use. Any other
type is a plug-in, and all of those share one settings class.
"""

import importlib
from collections.abc import Sequence
from typing import Generic, TypeVar

from sharedpq.base.errors import InvariantBroken, missing_extra
from sharedpq.base.settings import BadKey, normal_choice, suggest
from sharedpq.contracts.destination import DestinationSettings
from sharedpq.contracts.source import SourceSettings
from sharedpq.protocols.otlp.expander import OtlpExpander
from sharedpq.protocols.plugin.loading import Kind, installed

S = TypeVar("S", SourceSettings, DestinationSettings)

# The types that need an optional package, with that package. Each has an extra of its own name in pyproject.toml.
EXTRAS = {"amqp": "pamqp", "kafka": "confluent-kafka", "loki": "cramjam protobuf", "otlp": "opentelemetry-proto"}
OTHER_NAMES = {"opensearch": "elasticsearch", "es": "elasticsearch", "forward": "fluent", "hec": "splunk_hec"}


class Registry(Generic[S]):
    def __init__(self, module: Kind, built_in: Sequence[str]) -> None:
        """A built-in type is the class `Settings` in `sharedpq.protocols.<type>.<module>`."""
        self.built_in = built_in
        self._module: Kind = module
        self._registered: dict[str, type[S]] = {}

    @property
    def names(self) -> list[str]:
        return [*self.built_in, *self._registered]

    def register(self, name: str, settings: type[S]) -> None:
        """Add a type that is defined outside this package."""
        if name in self.names:
            raise InvariantBroken(f"there is a {self._module} type {name!r} already")
        self._registered[name] = settings

    def find(self, written: object) -> type[S]:
        """Return the settings class for a `type` as a person wrote it, or raise BadKey."""
        if written is None:
            raise BadKey("type", f"is required; choose from {', '.join(self.names)}")
        name = str(normal_choice(written))
        if name in self.names:
            return self._registered.get(name) or self._import(name)
        if isinstance(written, str) and ":" in written:
            return self._import("plugin")
        plugins: list[str] = [entry.name for entry in installed(self._module)]
        if isinstance(written, str) and written.strip() in plugins:
            return self._import("plugin")
        if "." in name:
            raise BadKey("type", f"{written!r} is not a type; write a plug-in with a colon, as module:Class")
        meant = OTHER_NAMES[name] if OTHER_NAMES.get(name) in self.names else name
        raise BadKey("type", f"{written!r} is not a type; {suggest(meant, {*self.names, *plugins})}")

    def _import(self, name: str) -> type[S]:
        try:
            settings: type[S] = importlib.import_module(f"sharedpq.protocols.{name}.{self._module}").Settings
        except ModuleNotFoundError:
            if name not in EXTRAS:
                raise
            also = "; for protocol: grpc, install '.[grpc]' instead" if name == "otlp" else ""
            raise BadKey("type", missing_extra(name, EXTRAS[name]) + also) from None
        return settings


EXPANDER = OtlpExpander()  # OTLP has the only compound events.
SOURCES = Registry[SourceSettings](
    "source",
    [
        "http",
        "splunk_hec",
        "elasticsearch",
        "loki",
        "fluent",
        "otlp",
        "tcp",
        "udp",
        "syslog",
        "amqp",
        "kafka",
        "sqs",
        "s3",
    ],
)
DESTINATIONS = Registry[DestinationSettings](
    "destination",
    [
        "http",
        "splunk_hec",
        "elasticsearch",
        "openobserve",
        "loki",
        "otlp",
        "tcp",
        "syslog",
        "amqp",
        "kafka",
        "file",
        "stdout",
        "queue",
    ],
)
