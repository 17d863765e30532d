"""What a queue needs from the node that it lives in."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from sharedpq.base.memory import MemoryBudget, Share
from sharedpq.base.tasks import Tasks
from sharedpq.base.threads import Runner
from sharedpq.base.units import MB
from sharedpq.queue.ids import Ids
from sharedpq.queue.send_permit import SendPermit
from sharedpq.queue.write_gate import WriteGate
from sharedpq.store.client import Store

LATE_LETTERS_LIMIT = 4 * MB  # For the dead letters of all queues that wait in memory for the store.


@dataclass(frozen=True)
class Context:
    """One run's identity, settings and services. The simulation replaces the store, the clock and the randomness."""

    store: Store
    node: str
    ids: Ids
    rng: random.Random
    now: Callable[[], float]  # The store's time.
    steady_now: Callable[[], float | None]  # The same, or None while it is a guess or has just jumped.
    cpu: Runner  # For work that would hold the event loop up.
    memory: MemoryBudget
    tasks: Tasks  # The parent of all the node's tasks.
    heartbeat: float
    scan_interval: float
    threshold: float
    poll_interval: float | None = None  # For a lane that another process writes. None slows down while it is empty.
    write_gate: WriteGate = field(default_factory=WriteGate)
    send_permit: SendPermit = field(default_factory=SendPermit)
    late_letters: Share = field(default_factory=lambda: Share(LATE_LETTERS_LIMIT))

    @property
    def run(self) -> str:
        return self.ids.run
