"""A persistent queue on shared storage, with orphan recovery. An acknowledged event is never lost."""

from sharedpq import aio
from sharedpq._library.asynchronous import Stats
from sharedpq._library.blocking import Batch, Node, Queue, open, send, status
from sharedpq._library.events import DeadLetter, Event
from sharedpq._library.logging_handler import LoggingHandler
from sharedpq.base.errors import Closed, ConfigError, Error, QueueFull, StoreUnavailable

__all__ = [
    "Batch",
    "Closed",
    "ConfigError",
    "DeadLetter",
    "Error",
    "Event",
    "LoggingHandler",
    "Node",
    "Queue",
    "QueueFull",
    "Stats",
    "StoreUnavailable",
    "aio",
    "open",
    "send",
    "status",
]
