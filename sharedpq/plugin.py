"""Sources and destinations of your own, for `sharedpq run`. docs/plugins.md is their manual.

The parameters of a plug-in's `__init__` are its keys in the configuration. All its methods run on the node's event
loop, so they must not block.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Protocol

from sharedpq._library.events import Event, Value
from sharedpq.base.errors import Error

__all__ = ["Destination", "Intake", "Refused", "Source"]


class Refused(Error):
    """One or more of the events are at fault, and would never be taken as they are."""


class Destination(ABC):
    @abstractmethod
    async def send(self, events: list[Event]) -> None:
        """Return once every event is delivered. Raise Refused to blame them; any other exception means "later"."""

    async def close(self) -> None:  # noqa: B027
        """Release what the destination holds. It is sent nothing afterwards."""


class Intake(Protocol):
    """Where a source puts its events."""

    async def put(self, events: Iterable[Value]) -> None:
        """Return once the events are safe, however long that takes. This raises Refused for one over `max_event`."""


class Source(ABC):
    @abstractmethod
    async def run(self, intake: Intake) -> None:
        """Put events until cancelled. After an exception it is called again; a return ends the source."""

    async def close(self) -> None:  # noqa: B027
        """Release what the source holds. It is not run afterwards."""
