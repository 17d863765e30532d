"""Blocking calls, kept off the event loop.

A call can hang for ever, as on a hard NFS mount. The standard executor joins its threads at exit, which would
hang the process too, so these are daemon threads.
"""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
IDLE_JOIN = 0.1
_Job = tuple["asyncio.Future[Any]", Callable[..., Any], tuple[Any, ...]]


class OwnThread(threading.Thread):
    """One that the library's blocking calls wait for. So it must not wait for the program, nor make such a call."""


def is_own_thread() -> bool:
    return isinstance(threading.current_thread(), OwnThread)


class Runner(Protocol):
    """Runs blocking calls for the event loop."""

    async def run(self, call: Callable[..., T], *args: Any) -> T: ...

    def close(self) -> None: ...


async def run_if_large(runner: Runner, size: int, inline_size: int, call: Callable[..., T], *args: Any) -> T:
    """Make a call that works through `size` bytes. Up to `inline_size`, a trip to a thread would cost more."""
    return call(*args) if size <= inline_size else await runner.run(call, *args)


class Inline:
    """A runner for calls that never block."""

    async def run(self, call: Callable[..., T], *args: Any) -> T:
        await asyncio.sleep(0)
        return call(*args)

    def close(self) -> None:
        pass


class Threads:
    """At most `limit` calls at once, in order of arrival. A cancelled call keeps its thread until it returns."""

    def __init__(self, limit: int) -> None:
        self._slots = asyncio.Semaphore(limit)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._started: list[OwnThread] = []
        self._busy = 0

    async def run(self, call: Callable[..., T], *args: Any) -> T:
        await self._slots.acquire()
        self._busy += 1
        if self._busy > len(self._started):
            with contextlib.suppress(*[RuntimeError] if self._started else []):  # Python 3.12 starts none at exit.
                (thread := OwnThread(target=self._work, name="sharedpq-io", daemon=True)).start()
                self._started.append(thread)
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((future, call, args))
        try:
            return await future
        finally:
            # An error's traceback holds this frame, and the future holds the error. That cycle would keep the
            # call's arguments in memory until the collector's next full pass.
            del future

    def close(self) -> None:
        """Idle threads have ended when this returns. If a call is still under way, they end after it."""
        for _ in self._started:
            self._jobs.put(None)
        for thread in () if self._busy else self._started:
            thread.join(IDLE_JOIN)

    def _work(self) -> None:
        while job := self._jobs.get():
            self._call(*job)
            del job  # An idle thread must not keep a segment's bytes alive.

    def _call(self, future: "asyncio.Future[Any]", call: Callable[..., Any], args: tuple[Any, ...]) -> None:
        try:
            self._report(future, call(*args), None)
        except Exception as error:
            self._report(future, None, error)
        finally:
            del future  # As in `run`, an error's traceback holds this frame.

    def _report(self, future: "asyncio.Future[Any]", result: object, error: Exception | None) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            future.get_loop().call_soon_threadsafe(self._returned, future, result, error)

    def _returned(self, future: "asyncio.Future[Any]", result: object, error: Exception | None) -> None:
        self._busy -= 1
        self._slots.release()
        if future.cancelled():
            return
        if error:
            future.set_exception(error)
        else:
            future.set_result(result)
