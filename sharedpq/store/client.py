"""The async face of a backend: deadlines, and the one retry layer."""

import asyncio
import random
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from sharedpq.base.errors import ConfigError, StoreUnavailable
from sharedpq.base.tasks import backoff, each, monotonic
from sharedpq.base.threads import Runner
from sharedpq.base.units import format_duration
from sharedpq.store.clock import StoreClock
from sharedpq.store.contract import Backend, Flaw, Missing, Mounted, Renewable, Space, Stored, Throttled

T = TypeVar("T")
ATTEMPTS = 4
THROTTLED_ATTEMPTS = 6
PAGE_SIZE = 1000
DELETERS = 4
OPERATIONS = ("prepare", "put", "read", "list", "delete", "tidy", "time", "space")

Observer = Callable[[str, float, bool], None]  # An attempt's operation, its seconds, and whether it failed.


@dataclass(frozen=True)
class Store:
    """Every call returns or raises `StoreUnavailable` within `deadline` seconds.

    An unknown outcome is retried with the same name and bytes, which is safe because a put is atomic.
    """

    backend: Backend
    runner: Runner
    urgent_runner: Runner
    rng: random.Random
    deadline: float = 30.0
    observers: list[Observer] = field(default_factory=list)
    clock: StoreClock = field(default_factory=StoreClock)

    @property
    def url(self) -> str:
        return self.backend.url

    @property
    def remote(self) -> bool:
        return self.backend.remote

    @property
    def is_local(self) -> bool:
        """Whether it is known to be on one of this host's own disks, which costs nothing to list again and again."""
        return getattr(self.backend, "is_local", False)

    @property
    def is_mounted(self) -> bool:
        return isinstance(self.backend, Mounted)

    def urgent(self, deadline: float) -> "Store":
        """Return a view with threads of its own, so that heartbeats never wait behind segments."""
        return replace(self, runner=self.urgent_runner, deadline=deadline)

    def subscribe(self, observer: Observer) -> None:
        self.observers.append(observer)

    async def prepare(self, folders: Sequence[str]) -> None:
        await self._call("prepare", self.backend.prepare, folders)

    async def put(self, key: str, *parts: bytes) -> None:
        await self._call("put", self.backend.put, key, parts)

    async def read(self, key: str) -> Stored:
        return await self._call("read", self.backend.read, key)

    async def read_several(self, keys: Sequence[str]) -> list[bytes]:
        """Read objects one after another on one thread, which is cheaper where they are small and near."""

        def read_several(keys: Sequence[str]) -> list[bytes]:
            return [self.backend.read(key).body for key in keys]

        return await self._call("read", read_several, keys)

    async def pages(self, folder: str, after: str = "", limit: int | None = None) -> AsyncGenerator[list[str], None]:
        """Yield a folder's names page by page. The pages are not one snapshot."""
        token = None
        while True:
            names, token = await self._call("list", self.backend.page, folder, after, limit, token)
            if limit is not None:
                names = names[:limit]
                limit -= len(names)
            for start in range(0, len(names), PAGE_SIZE):
                if start:
                    await asyncio.sleep(0)  # A directory comes whole; let other work in between its pages.
                yield names[start : start + PAGE_SIZE]
            if token is None or limit == 0:
                return

    async def names(self, folder: str, after: str = "", limit: int | None = None) -> list[str]:
        return sorted([name async for page in self.pages(folder, after, limit) for name in page])

    async def delete(self, keys: Sequence[str]) -> None:
        """Delete in any order. A filesystem may wait for its disk at each file, so several threads share them."""
        step = PAGE_SIZE if self.remote else min(max(len(keys) // DELETERS + 1, 32), PAGE_SIZE)
        parts = [keys[start : start + step] for start in range(0, len(keys), step)]
        await each(parts, lambda part: self._call("delete", self.backend.delete, part), DELETERS)

    async def tidy(self, folder: str, before: float, *, remove: bool = False) -> None:
        if not self.remote:
            await self._call("tidy", self.backend.tidy, folder, 0 if self.clock.is_doubtful else before, remove)

    async def now(self) -> float:
        """Read the store's clock, and set `clock` by it. If the store cannot tell, return that clock's guess."""
        asked_at = monotonic()
        try:
            reading = await self._call("time", self.backend.now)
        except StoreUnavailable:
            self.clock.note_failure()
            raise
        if reading is None:
            self.clock.note_failure()
            return self.clock.now()
        self.clock.note_reading(reading, asked_at)
        return reading

    async def space(self) -> Space | None:
        return await self._call("space", self.backend.space)

    async def warnings(self) -> list[str]:
        """Return what the backend has to say about how the storage is set up."""
        return await self._call("read", getattr(self.backend, "warnings", list))

    async def renew_options(self, options: Mapping[str, Any]) -> None:
        """Use new credentials in later calls, in every view of this store. Calls in flight finish with the old ones.

        Options that cannot be loaded, or that lead to another server, raise ConfigError and change nothing. Whether
        the server accepts them shows only at the next call.
        """
        if isinstance(self.backend, Renewable):
            # It has no observers, since it is no request. Calls that hang with the old options do not hold it up.
            view = replace(self, runner=self.urgent_runner, observers=[])
            await view._call("change of options", self.backend.renew_options, options)
        elif options:
            raise ConfigError(f"store.options are for object stores, and {self.url} is not one")

    async def flaws(self) -> list[Flaw]:
        # Only a path's flaws take system calls to find.
        return await self._call("read", self.backend.flaws) if self.is_mounted else self.backend.flaws()

    async def pin(self, marker: str, witness: str | None = None) -> None:
        if isinstance(self.backend, Mounted):
            await self._call("read", self.backend.pin, marker, witness)

    async def check_pin(self) -> None:
        if isinstance(self.backend, Mounted):
            await self._call("read", self.backend.check_pin)

    def is_same_file(self, key: str, other: str) -> bool:
        """This blocks, with no deadline. Ask only about a name that is being set up and is suspect."""
        return isinstance(self.backend, Mounted) and self.backend.is_same_file(key, other)

    def close(self) -> None:
        self.runner.close()
        self.urgent_runner.close()
        self.backend.close()

    async def _call(self, operation: str, call: Callable[..., T], *args: Any) -> T:
        try:
            async with asyncio.timeout(self.deadline):
                failures = 0
                while True:
                    try:
                        return await self._attempt(operation, call, args)
                    except StoreUnavailable as error:
                        if (delay := self._delay_after(type(error), failures := failures + 1)) is None:
                            raise
                    # No error is kept between attempts: its traceback and this frame would form a cycle.
                    await asyncio.sleep(delay)
        except TimeoutError:
            waited = format_duration(self.deadline)
            raise StoreUnavailable(f"{self.url} did not answer a {operation} within {waited}") from None

    def _delay_after(self, kind: type[StoreUnavailable], failures: int) -> float | None:
        """Return how long to wait before another attempt, or None if there is to be none."""
        # The other kinds of failure are answers that will not change.
        if failures >= {StoreUnavailable: ATTEMPTS, Throttled: THROTTLED_ATTEMPTS}.get(kind, 0):
            return None
        if kind is Throttled and failures > 1:
            return self.rng.uniform(1, 1.5)  # Some stores allow only one write a second to a key.
        return backoff(failures, 0.1, 2, self.rng)

    async def _attempt(self, operation: str, call: Callable[..., T], args: tuple[Any, ...]) -> T:
        started, failed = monotonic(), True
        try:
            result = await self.runner.run(call, *args)
            failed = False
            return result
        except Missing:
            failed = False
            raise
        finally:
            for observer in self.observers:
                observer(operation, monotonic() - started, failed)
