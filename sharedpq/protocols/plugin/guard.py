"""Running a plug-in's code so that nothing it raises, and no wait of its own, can stop or hold up the node."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from sharedpq.base.errors import Closed
from sharedpq.base.text import printable
from sharedpq.plugin import Refused
from sharedpq.protocols.plugin.keys import Signature, masked, secrets_in
from sharedpq.protocols.plugin.loading import load
from sharedpq.protocols.plugin.settings import PluginSettings

log = logging.getLogger("sharedpq")
CLOSE_TIMEOUT = 2.0
MAX_TEXT = 500


class PluginError(Exception):
    """It stands in for a plug-in's exception in the log, with the same traceback and with no secret in its text."""


class Failure(NamedTuple):
    """What is kept of an exception. The exception itself would keep the events alive."""

    kind: type[BaseException]
    text: str


Call = asyncio.Task[Failure | None]


class Guard:
    """It owns one instance of a plug-in, which is made at the first call, on the event loop."""

    def __init__(self, settings: PluginSettings) -> None:
        self._name, self._keys = settings.type, settings.own_keys
        self._class = load(settings.kind, settings.type)
        self._signature = Signature(self._class)
        self._secrets = secrets_in(self._keys)
        self._instance: Any = None
        self._calls: set[Call] = set()
        self._cancelled: set[Call] = set()
        self._logged: set[object] = set()

    @property
    def has_instance(self) -> bool:
        return self._instance is not None

    def begin(self, work: Callable[[Any], Awaitable[object]]) -> Call:
        """Give `work` the instance, in a task of its own, which can be left behind if it ignores being cancelled."""
        call = asyncio.create_task(self._run(work))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        call.add_done_callback(self._cancelled.discard)
        return call

    def cancel(self, call: Call) -> None:
        if call not in self._cancelled and call.cancel():
            self._cancelled.add(call)

    async def call(self, work: Callable[[Any], Awaitable[object]], timeout: float) -> Failure | None:
        """Return how `work` failed, if it did, or raise TimeoutError."""
        call = self.begin(work)
        try:
            await asyncio.wait([call], timeout=timeout)
        finally:
            self.cancel(call)
        if not call.done():
            raise TimeoutError
        return outcome_of(call)

    async def close(self, timeout: float = CLOSE_TIMEOUT) -> None:
        """Calls that are still running get half of the time to clean up, and the plug-in's `close` gets the rest."""
        if calls := list(self._calls):
            for call in calls:
                self.cancel(call)
            await asyncio.wait(calls, timeout=(timeout := timeout / 2))
        if not self.has_instance:
            return
        try:
            if failure := await self.call(lambda instance: instance.close(), timeout):
                log.warning("plug-in %s failed to close: %s", self._name, failure.text)
        except TimeoutError:
            log.warning("plug-in %s did not close in time", self._name)
        self._instance = None

    async def _run(self, work: Callable[[Any], Awaitable[object]]) -> Failure | None:
        try:
            if self._instance is None:
                arguments = self._signature.arguments(self._keys)
                self._secrets = secrets_in(self._keys, arguments)
                self._instance = self._class(**arguments)
            await work(self._instance)
        except BaseException as error:  # Left to the task, a SystemExit would end the event loop.
            failure = Failure(type(error), self._describe(error))
            if not isinstance(error, Refused | Closed) and asyncio.current_task() not in self._cancelled:
                self._log_once(error, failure.text)
            return failure
        return None

    def _describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        # Unlike `str`, this survives an exception whose own `__str__` fails.
        said = str(traceback.TracebackException(type(error), error, None))
        text = printable(masked(said, self._secrets), MAX_TEXT)
        if isinstance(error, Refused) and text:
            return text
        return f"{type(error).__name__}: {text}" if text else type(error).__name__

    def _log_once(self, error: BaseException, text: str) -> None:
        """There are only so many places in the code, so the set is bounded."""
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        if (place := (type(error).__name__, frame.f_code.co_filename, line)) not in self._logged:
            self._logged.add(place)
            shown = PluginError(text).with_traceback(error.__traceback__)
            log.error("plug-in %s raised %s", self._name, text, exc_info=shown, extra={"event": "plugin_error"})


def outcome_of(call: Call) -> Failure | None:
    """A plug-in that cancels its own task just before it returns leaves no result."""
    return Failure(asyncio.CancelledError, "CancelledError") if call.cancelled() else call.result()
