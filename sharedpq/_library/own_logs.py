"""Keeps a program's logging handlers off the threads that a blocking call waits for.

A handler may call `put`, and holds its lock meanwhile. If one of our threads then logged, it would wait for that lock,
or for itself. So what our threads log is handed to a thread that nothing waits for.
"""

import logging
import os
import queue
import threading
from typing import Any, TypeVar

from sharedpq.base.errors import Error
from sharedpq.base.threads import is_own_thread

T = TypeVar("T")
MAX_RECORDS = 1000  # While a handler blocks. Any more are dropped.
FLUSH_TIMEOUT = 1.0
# These log from our threads too. Below WARNING they log each request, so each `put` would cause the next.
LIBRARIES = ("asyncio", "boto3", "botocore", "filelock", "fsspec", "gcsfs", "s3fs", "urllib3")
_Item = logging.LogRecord | threading.Event | None

# `dictConfig` holds this while it makes and closes handlers, and any thread may need it in order to log.
_CONFIGURATION_LOCK: Any = logging._lock  # type: ignore[attr-defined]


def is_configuring_logs() -> bool:
    return bool(_CONFIGURATION_LOCK._is_owned())


def wait_for_answer(answers: "queue.SimpleQueue[T]") -> T:
    """Wait for one of our threads. A caller that is configuring the logs lets go of their lock meanwhile."""
    while is_configuring_logs() and answers.empty():
        threading.Condition(_CONFIGURATION_LOCK).wait(0.01)
    return answers.get()


class OwnLogs:
    """Its thread runs from the first `acquire` to the last `release`. Without it, records pass as usual."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def acquire(self) -> None:
        with self._lock:
            if not self._users:
                self._items: queue.SimpleQueue[_Item] = queue.SimpleQueue()
                self._thread = threading.Thread(target=_handle, args=[self._items], name="sharedpq-log", daemon=True)
                self._thread.start()
            self._users += 1
        self.guard_loggers()

    def guard_loggers(self) -> None:
        """A logger's filter does not cover its children, so call this again once a store's libraries are imported."""
        known = list(logging.root.manager.loggerDict.items())
        found = [logger for name, logger in known if name.partition(".")[0] in LIBRARIES]
        for logger in logging.getLogger("sharedpq"), *found:
            if isinstance(logger, logging.Logger):
                logger.addFilter(self)

    def release(self) -> None:
        """Give the handlers a moment for what has been logged so far. The caller may hold the lock of one."""
        with self._lock:
            self._users -= 1
            thread, is_last = self._thread, not self._users
            self._items.put(handled := threading.Event())
            if is_last:
                self._items.put(None)
        if thread is not threading.current_thread() and handled.wait(FLUSH_TIMEOUT) and is_last:
            thread.join(FLUSH_TIMEOUT)

    def filter(self, record: logging.LogRecord) -> bool:
        if not (self._users and is_own_thread()):
            return True
        if (record.name == "sharedpq" or record.levelno >= logging.WARNING) and self._items.qsize() < MAX_RECORDS:
            self._items.put(record)
        return False

    def _reset(self) -> None:
        self._lock, self._users = threading.RLock(), 0  # A signal handler may close a node while its thread holds it.


def _handle(items: "queue.SimpleQueue[_Item]") -> None:
    while item := items.get():
        if isinstance(item, threading.Event):
            item.set()
            continue
        try:
            logging.getLogger(item.name).handle(item)
        except Error:
            pass  # A handler's `put` has met the very outage, or the close, that the record tells of.
        except Exception:
            logging.Handler().handleError(item)


OWN_LOGS = OwnLogs()
