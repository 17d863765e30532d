"""A cheap receiver in a process of its own, which counts the lines that it gets by HTTP or TCP."""

import contextlib
import re
import socket
import threading
import time

from benchmarks.forked import FORK, Forked
from sharedpq.base.units import KB
from sharedpq.format.block import count_lines
from tests.support.processes import wait_until

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def _reply_to(head: bytes, lines: int) -> bytes:
    """Say that all was taken, in the words of the protocol that the request's path names."""
    path = head.split(maxsplit=2)[1]
    if b"_bulk" in path:
        return b'{"errors":false,"items":[%s]}' % b",".join([b'{"create":{"status":201}}'] * (lines // 2))
    if b"/collector" in path:
        return b'{"text":"Success","code":0}'
    return b"{}" if b"/v1/logs" in path and b"json" in head else b""


class Sink(Forked):
    def __init__(self, protocol: str = "http") -> None:
        self._numbers = FORK.Array("d", 3)  # Lines, and when the first and the last came.
        self._protocol = protocol
        super().__init__(self._serve)

    @property
    def lines(self) -> int:
        return int(self._numbers[0])

    @property
    def first_at(self) -> float:
        """On the clock of `time.monotonic`."""
        return float(self._numbers[1])

    def wait_for(self, lines: int, timeout: float = 300) -> float:
        """Return when the last line came, once there are this many."""
        wait_until(lambda: self.lines >= lines, f"{lines:,} lines", timeout)
        return float(self._numbers[2])

    def _serve(self, server: socket.socket) -> None:
        while True:
            threading.Thread(target=self._read, args=(server.accept()[0],), daemon=True).start()

    def _read(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(ConnectionError):
            if self._protocol == "http":
                self._read_requests(connection)
            while data := connection.recv(256 * KB):
                self._add(count_lines(data))

    def _read_requests(self, connection: socket.socket) -> None:
        head = b""
        while data := connection.recv(64 * KB):
            head, end, body = (head + data).partition(b"\r\n\r\n")
            if end and (length := _LENGTH.search(head)):
                lines, left = count_lines(body), int(length[1]) - len(body)
                while left and (data := connection.recv(min(left, 256 * KB))):
                    lines, left = lines + count_lines(data), left - len(data)
                self._add(0 if left else lines)
                reply = _reply_to(head, lines)
                connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(reply), reply))
                head = b""

    def _add(self, lines: int) -> None:
        with self._numbers.get_lock():
            total, first_at, _ = self._numbers[:]
            self._numbers[:] = [total + lines, first_at or time.monotonic(), time.monotonic()]
