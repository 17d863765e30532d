"""A logging handler that stores records in a queue, and never makes its caller wait for the store."""

import atexit
import contextlib
import logging
import multiprocessing.util
import os
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Annotated, TypeVar, Unpack

from sharedpq._library import blocking
from sharedpq._library.options import NodeOptions, QueueOptions, Time, Url, absolute, fleet_settings, queue_settings
from sharedpq._library.own_logs import is_configuring_logs
from sharedpq.base.errors import Error
from sharedpq.base.settings import Duration, Positive, Settings, Size
from sharedpq.base.tasks import backoff
from sharedpq.base.units import MB, plural
from sharedpq.store.urls import open_backend

T = TypeVar("T")
log = logging.getLogger("sharedpq")
RECORD_OVERHEAD = 50  # What a record takes in memory besides its bytes.
WRITE_SIZE = MB
CALL_TIMEOUT = 1.0  # The writer looks this often at whether its time is up.


class _Settings(Settings):
    buffer_size: Annotated[Size, Positive]
    flush_interval: Duration
    timeout: Annotated[Duration, Positive]


class LoggingHandler(logging.Handler):
    """Stores each formatted record as one event.

    **A record is only in memory until it is flushed**, within about `flush_interval`, so a crash loses the latest.
    While the store is down or the queue is full they wait, up to `buffer_size`, and any more are counted in `dropped`.
    """

    def __init__(
        self,
        url: Url,
        queue: str,
        level: int | str = logging.NOTSET,
        *,
        buffer_size: int | str = "16MB",
        flush_interval: Time = "1s",
        timeout: Time = "5s",
        queue_options: QueueOptions | None = None,
        **options: Unpack[NodeOptions],
    ) -> None:
        self._settings = _Settings.parse(
            {"buffer_size": buffer_size, "flush_interval": flush_interval, "timeout": timeout}
        )
        self._url, self._queue, self._queue_options = absolute(url), queue, queue_options or {}
        self._options: NodeOptions = {"shutdown_timeout": self._settings.timeout, **options}
        open_backend(self._url, fleet_settings(url, self._options).store.options).close()  # This touches no storage.
        queue_settings(queue, self._queue_options)
        self._process = os.getpid()
        self._spool: _Spool | None = None  # The first record starts one, also after a close and in a forked child.
        self._dropped_before = 0
        super().__init__(level)

    @property
    def dropped(self) -> int:
        """How many records of this process were not stored, and never will be."""
        return self._dropped_before + spool.dropped if (spool := self._own_spool()) else self._dropped_before

    @property
    def pending(self) -> int:
        """How many records are only in memory."""
        return spool.pending if (spool := self._own_spool()) else 0

    def handle(self, record: logging.LogRecord) -> bool:
        if record.name != "sharedpq" or not self._own_spool():
            return super().handle(record)
        # The writer logs too, and must not wait for our lock: `logging.shutdown` holds that while it waits for it.
        if passed := self.filter(record):
            self.emit(passed if isinstance(passed, logging.LogRecord) else record)
        return bool(passed)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            spool = self._own_spool()
            if record.name == "sharedpq" and spool and spool.is_closing:
                return  # What a node logs as it closes must not open the next one.
            if spool is None or spool.is_closed:
                self._dropped_before, spool = self.dropped, _Spool(self._open, self._queue, self._settings)
                self._spool = spool
                atexit.register(self.close)
                if multiprocessing.parent_process():  # Such a child ends without running `atexit`.
                    multiprocessing.util.Finalize(None, self.close, exitpriority=0)
            spool.add(self.format(record).encode(errors="backslashreplace"))
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        """Wait until the records so far are durable, for at most `timeout`."""
        if (spool := self._own_spool()) and not is_configuring_logs():
            spool.flush()

    def close(self) -> None:
        """Flush and leave the store. A later record opens it again."""
        if is_configuring_logs():
            return  # `dictConfig` closes even handlers that stay in use, and holds a lock that the writer needs.
        atexit.unregister(self.close)
        if spool := self._own_spool():
            spool.close()
        super().close()

    def _own_spool(self) -> "_Spool | None":
        if self._process != os.getpid():  # The parent has its records, and its node's id.
            self._process, self._spool, self._dropped_before = os.getpid(), None, 0
            self._options["node"] = None
        return self._spool

    def _open(self, closing: contextlib.ExitStack) -> blocking.Queue:
        node = closing.enter_context(blocking.Node(self._url, self._options))
        return node.queue(self._queue, **self._queue_options)


class _Spool:
    """Records on their way to the store, and the thread that writes them. It is *open*, *closing* or *closed*."""

    def __init__(self, open: Callable[[contextlib.ExitStack], blocking.Queue], name: str, settings: _Settings) -> None:
        self.dropped = 0
        self.is_closed = False
        self._open, self._name, self._settings = open, name, settings
        self._changed = threading.Condition()
        self._records: deque[bytes] = deque()
        self._size = self._added = self._written = self._wanted = 0  # The last three count records.
        self._reported_drops = 0
        self._closes_at: float | None = None
        self._error = ""
        self._thread = threading.Thread(target=self._run, name="sharedpq-handler", daemon=True)
        self._thread.start()

    @property
    def pending(self) -> int:
        return 0 if self.is_closed else self._added - self._written

    @property
    def is_closing(self) -> bool:
        """This stays true once it is closed."""
        return self._closes_at is not None

    def add(self, record: bytes) -> None:
        with self._changed:
            if (size := self._size + len(record) + RECORD_OVERHEAD) > self._settings.buffer_size:
                self.dropped += 1
                return
            self._records.append(record)
            self._size, self._added = size, self._added + 1
            if len(self._records) == 1 or self._is_urgent():
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            wanted = self._wanted = self._added
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._written >= wanted or self.is_closed, self._settings.timeout)

    def close(self) -> None:
        with self._changed:
            if self.is_closing:
                return
            self._closes_at = time.monotonic() + self._settings.timeout
            self._changed.notify_all()
        self._thread.join(2 * self._settings.timeout)  # The second half is for closing the node.
        with self._changed:
            self.dropped, self.is_closed = self.dropped + self.pending, True
        if self.dropped and sys.stderr:  # No other handler may be left to say it.
            cause = f": {self._error}" if self._error else ""
            print(
                f"sharedpq: {plural(self.dropped, 'log record')} did not reach queue {self._name}{cause}",
                file=sys.stderr,
            )

    def _is_urgent(self) -> bool:
        is_filling = self._size >= min(WRITE_SIZE, self._settings.buffer_size // 2)
        return is_filling or self._wanted > self._written or self.is_closing

    def _run(self) -> None:
        with contextlib.suppress(Error), contextlib.ExitStack() as closing:
            queue = self._keep_trying(partial(self._open, closing))
            while records := self._take():
                # The node repeats a failed write by itself. Putting the records again could store them twice.
                stored = self._keep_trying(partial(queue.put_many, records, timeout=CALL_TIMEOUT, wait=False))
                self._keep_trying(partial(queue.flush, timeout=CALL_TIMEOUT))
                self._note_written(records, stored)

    def _take(self) -> list[bytes]:
        """Wait for records, and return none once it is closing and all are written."""
        with self._changed:
            self._changed.wait_for(lambda: self._records or self.is_closing)
            records, size = [], 0
            while self._records and size < WRITE_SIZE:
                records.append(self._records.popleft())
                size += len(records[-1]) + RECORD_OVERHEAD
            return records

    def _note_written(self, records: list[bytes], stored: int) -> None:
        if (dropped := self.dropped) > self._reported_drops and stored:
            text = "the logging handler of queue %s has dropped %s, for lack of room"
            log.warning(text, self._name, plural(dropped - self._reported_drops, "record"))
            self._reported_drops = self.dropped  # This leaves out the warning itself, if that had no room either.
        with self._changed:
            self._size -= sum(map(len, records)) + RECORD_OVERHEAD * len(records)
            self._written += len(records)
            self.dropped += len(records) - stored
            self._changed.notify_all()
            self._changed.wait_for(self._is_urgent, self._settings.flush_interval)

    def _keep_trying(self, call: Callable[[], T]) -> T:
        """Raise the last error only once the time for closing is up."""
        failures = 0
        while True:
            try:
                result, self._error = call(), ""
                return result
            except Error as error:
                if not self._error:
                    log.warning("the logging handler of queue %s keeps its records in memory: %s", self._name, error)
                self._error = str(error)
                if self._closes_at is not None and time.monotonic() >= self._closes_at:
                    raise
            time.sleep(backoff(failures := failures + 1, 0.1, CALL_TIMEOUT, random.Random()))
