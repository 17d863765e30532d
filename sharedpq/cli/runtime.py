"""Running a command's coroutine: the event loop, signals, and the store."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from sharedpq.base.errors import Error

log = logging.getLogger("sharedpq")
T = TypeVar("T")
LEFTOVER_WAIT = 2.0


class Interrupted(Error):
    def __init__(self) -> None:
        super().__init__("interrupted; nothing is lost, and the command can be run again")


def run_async(work: Coroutine[Any, Any, T]) -> T:
    return uvloop.run(work)


def run_relay(work: Coroutine[Any, Any, T]) -> T:
    """Like `run_async`. Closing the loop waits for every task and thread, and a plug-in's may never end."""
    errors: list[BaseException] = []

    def give_up() -> None:
        for error in errors:
            log.error("%s", error)
        log.warning("exiting, though a plug-in's task or thread has not ended")
        os._exit(1 if errors else 0)

    timer = threading.Timer(LEFTOVER_WAIT, give_up)

    async def run() -> T:
        try:
            return await work
        except BaseException as error:
            errors.append(error)
            raise
        finally:
            timer.start()

    try:
        return run_async(run())
    finally:
        timer.cancel()


def die_on(number: signal.Signals) -> None:
    """Let the signal end the process at once. Its default action does not apply to PID 1, as in a container."""
    signal.signal(number, (lambda *_: os._exit(128 + number)) if os.getpid() == 1 else signal.SIG_DFL)


async def interruptible(
    work: Awaitable[T], before_dying: Callable[[], None] | None = None, *, reloads: bool = False
) -> T:
    """Cancel `work` at SIGINT or SIGTERM, and raise Interrupted. SIGHUP does the same, unless the work `reloads` then.

    A second SIGINT or SIGTERM ends the process at once. A hang-up never counts as one of the two, since a terminal
    that closes sends several, and the end of its session may add a SIGTERM.
    """
    loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)
    cancel_once = functools.cache(task.cancel)  # Cancelling again would cut short the work's own cleaning up.

    def interrupt() -> None:
        cancel_once()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.remove_signal_handler(number)
            if before_dying:
                signal.signal(number, die)
            else:
                die_on(number)

    def die(number: int, _: object) -> None:
        if before_dying:
            before_dying()
        die_on(signal.Signals(number))
        signal.raise_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, interrupt)
    if not reloads and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under nohup it must stay ignored.
        loop.add_signal_handler(signal.SIGHUP, cancel_once)
    await asyncio.wait([task])
    if task.cancelled():
        raise Interrupted
    return task.result()


async def until_interrupted(
    work: Awaitable[object], before_dying: Callable[[], None] | None = None, *, reloads: bool = False
) -> None:
    """For a command whose ordinary end is a signal."""
    with contextlib.suppress(Interrupted):
        await interruptible(work, before_dying, reloads=reloads)
