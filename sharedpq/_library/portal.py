"""An event loop in a thread of its own, for blocking callers."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

import uvloop

from sharedpq._library.own_logs import OWN_LOGS, wait_for_answer
from sharedpq.base.errors import Closed, Error
from sharedpq.base.threads import OwnThread, is_own_thread

T = TypeVar("T")


class _Call(Generic[T]):
    """A task that another thread waits for, at a fraction of the cost of `asyncio.run_coroutine_threadsafe`."""

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self._work = work
        self._task: asyncio.Task[T] | None = None
        self._ended: SimpleQueue[tuple[T] | BaseException] = SimpleQueue()

    def start(self) -> None:
        self._task = asyncio.get_running_loop().create_task(self._run())
        self._task.add_done_callback(self._end)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def result(self) -> T:
        if isinstance(outcome := wait_for_answer(self._ended), BaseException):
            raise outcome
        return outcome[0]

    def _end(self, task: "asyncio.Task[T]") -> None:
        """The task stays in this thread. Freeing it runs a callback, in which Python would ignore a Ctrl-C."""
        self._task = None
        error = Closed("the node is closed") if task.cancelled() else task.exception()
        self._ended.put((task.result(),) if error is None else error)

    async def _run(self) -> T:
        return await self._work()


class Portal:
    def __init__(self) -> None:
        self._process = os.getpid()
        self._loop = uvloop.new_event_loop()
        self._gate = threading.RLock()  # A signal handler may come in while its own thread holds it.
        self._closed = False
        self._tasks: list[asyncio.Task[None]] = []
        OWN_LOGS.acquire()
        self._thread = OwnThread(target=self._run, name="sharedpq", daemon=True)
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child, which has the portal but not its thread."""
        return self._process != os.getpid()

    @property
    def is_closed(self) -> bool:
        return self._closed

    def check(self) -> None:
        if self.is_inherited:
            raise Error("this was opened before a fork, and belongs to the parent; open a node after the fork")
        self.check_thread()
        if self._closed:
            raise Closed("the node is closed")

    def check_thread(self) -> None:
        if is_own_thread():  # The garbage collector can run a program's code there.
            raise Error("a blocking call from one of sharedpq's own threads would wait for itself")

    def send(self, callback: Callable[[], object]) -> None:
        """Have the loop run `callback` before it stops, or raise Closed."""
        self.check()  # Before the gate, which a fork may have copied while it was held.
        with self._gate:
            self.check()
            try:
                self._loop.call_soon_threadsafe(callback)
            except RuntimeError:  # A signal handler has just closed it.
                raise Closed("the node is closed") from None

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the loop and wait for it. An interrupt, such as Ctrl-C, cancels it."""
        call = _Call(work)
        try:
            self.send(call.start)
            return call.result()
        except BaseException:
            with contextlib.suppress(Error):
                self.send(call.cancel)
            raise

    def keep(self, task: "asyncio.Task[None]") -> "asyncio.Task[None]":
        """Hold a task that runs until the portal closes. The loop's own reference is weak."""
        self._tasks.append(task)
        return task

    def close(self) -> None:
        with self._gate:
            if is_first := not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        if is_first:
            OWN_LOGS.release()

    def _run(self) -> None:
        # On its way out the runner cancels what is left, which releases any caller that still waits.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
