"""An HTTP listener with limits on connections, for the sources and the admin port."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from sharedpq.base.tasks import Cooldown, Tasks, monotonic, resolve
from sharedpq.base.tls_errors import HANDSHAKE_START, SPEAKS_TLS
from sharedpq.base.units import KB
from sharedpq.payload.lines import BadInput
from sharedpq.transport.acceptor import Acceptor, peek, refuse
from sharedpq.transport.net import Address
from sharedpq.transport.proxy_protocol import read_peer, refuse_header
from sharedpq.transport.tls_server import TlsFailed, TlsTransport, secured

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
KEEPALIVE_SECONDS = 75.0
# aiohttp reads all that the kernel has for a connection before a handler can charge it to the budget. So past this
# many connections, the kernel is told to hold little for each further one.
CROWD, CROWDED_BUFFER = 128, 32 * KB
READ_BUFFER = 128 * KB  # aiohttp stops reading a connection at twice this.
HTTP_2_START = b"PRI * HTTP/2"
TLS_REFUSALS = 64
TLS_READ_SIZE = 128 * KB
_OK = b"HTTP/1.1 200 OK\r\nConnection: %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
_BAD = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n%s"
_BUSY = b"HTTP/1.1 503 Too Many Connections\r\nRetry-After: 1\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
# Senders keep their events after a 503, and most discard them after a 400.
_NEEDS_TLS = b"HTTP/1.1 503 TLS Required\r\nConnection: close\r\n\r\nthis port needs TLS; use https://\n"


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Filter out aiohttp's reports of malformed requests, whose tracebacks quote the request with its tokens."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | ConnectionError))


log = logging.getLogger("sharedpq.http")
log.addFilter(_is_our_fault)


def json_reply(status: int, body: object, headers: dict[str, str] | None = None) -> web.Response:
    text = msgspec.json.encode(body) + b"\n"
    return web.Response(status=status, body=text, headers=headers, content_type="application/json")


class Accepted(web.StreamResponse):
    """A 200 with a JSON body, written as ready-made bytes.

    With one event in each request, a `web.Response` costs the node over a tenth more CPU. This class relies on how
    aiohttp's server calls a response, so pyproject.toml caps aiohttp's version.
    """

    def __init__(self, text: bytes) -> None:
        super().__init__()
        self._text, self._stays_open = text, True

    def force_close(self) -> None:
        self._stays_open = False

    @property
    def keep_alive(self) -> bool:
        return self._stays_open

    async def prepare(self, request: web.BaseRequest) -> None:
        self._stays_open = self._stays_open and request.keep_alive
        await request.writer.write(_OK % (b"keep-alive" if self._stays_open else b"close", len(self._text), self._text))

    async def write_eof(self, data: bytes = b"") -> None:
        pass


@dataclass
class _Visit:
    peer: str
    is_proxied: bool  # Whether the peer came from a PROXY header.
    is_refused: bool
    ended: asyncio.Future[None]
    silence: asyncio.Timeout | None  # It ends the connection, until a request has come.

    def hear(self) -> None:
        if self.silence and not self.silence.expired():
            self.silence.reschedule(None)
        self.silence = None


class HttpServer(web.Server):
    """A connection is *silent* until its first request, and is closed if it stays so for `read_timeout`."""

    def __init__(self, handler: Handler, *, max_connections: int, read_timeout: float) -> None:
        super().__init__(self._handle)
        self._serve, self._max_connections, self._read_timeout = handler, max_connections, read_timeout
        self._open = 0
        self._space = memoryview(bytearray(TLS_READ_SIZE))
        self._visits: dict[object, _Visit] = {}
        self._acceptor: Acceptor | None = None
        self._what, self._expects_header = "", False
        self._tls: ssl.SSLContext | None = None
        self._warnings = Cooldown()
        self._is_closing = False
        self._is_reading = True

    async def listen(
        self, what: str, address: Address, tls: ssl.SSLContext | None = None, *, proxy_protocol: bool = False
    ) -> Address:
        """Return the address, with the port that the system chose if it was 0."""
        self._what, self._tls, self._expects_header = what, tls, proxy_protocol
        self._acceptor = Acceptor(what, self._visit, Tasks(), refusal=b"" if tls else _BUSY)
        return await self._acceptor.listen(address)

    def configure(
        self, tls: ssl.SSLContext | None, *, proxy_protocol: bool, max_connections: int, read_timeout: float
    ) -> None:
        """Change how new connections are taken. Open ones stay as they are."""
        self._tls, self._expects_header = tls, proxy_protocol
        self._max_connections, self._read_timeout = max_connections, read_timeout

    def stop_listening(self) -> None:
        """Free the port. Open connections are still read, and each further request is the last of its connection."""
        self._is_closing = True
        if self._acceptor:
            self._acceptor.stop_listening()

    async def close(self, deadline: float) -> None:
        """Stop listening and reading, and let the requests in progress end until the deadline."""
        self.stop_listening()
        self._is_reading = False
        if self._acceptor:
            self.pre_shutdown()
            await self.shutdown(max(0.01, deadline - monotonic()) / 2)  # aiohttp may wait this long twice.
            await self._acceptor.close()

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if not self._is_reading:  # The shutdown has begun without this connection, so nothing would end its request.
            handler.close()
        if (visit := self._visits.get(handler)) and visit.is_refused:
            transport.write(_BUSY)
            transport.close()

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        if visit := self._visits.get(handler):
            resolve(visit.ended)

    async def _visit(self, sock: socket.socket, peer: str) -> None:
        self._open += 1
        tls, is_proxied = self._tls, self._expects_header
        try:
            # Under TLS the refusal needs a handshake first, so only a few connections at a time get one.
            if self._open > self._max_connections + (TLS_REFUSALS if tls else 0):
                _send_refusal(sock, tls, _BUSY)
                return
            is_refused = self._open > self._max_connections
            async with asyncio.timeout(self._read_timeout) as silence:
                if is_proxied:
                    peer = await read_peer(sock) or peer
                else:
                    await refuse_header(sock)
                start = b"" if tls else await peek(sock, len(HTTP_2_START))
                if start.startswith(HANDSHAKE_START):
                    await refuse(sock, _BAD % (0, b""))
                    raise TlsFailed(SPEAKS_TLS)
                if start == HTTP_2_START:
                    raise BadInput("it speaks HTTP/2, as gRPC does; OTLP over gRPC needs a source with protocol: grpc")
                await self._converse(
                    sock, tls, _Visit(peer, is_proxied, is_refused, self._loop.create_future(), silence)
                )
        except TlsFailed as error:
            self._warn(peer, str(error))
        except BadInput as error:
            self._warn(peer, str(error))
            text = f"the connection is refused: {error}\n".encode()
            _send_refusal(sock, tls, _BAD % (len(text), text))
        except OSError:
            pass  # The sender left, or stayed silent.
        finally:
            self._open -= 1

    def _warn(self, peer: str, cause: str) -> None:
        if self._warnings.allows(cause):
            log.warning("%s closed a connection from %s: %s", self._what, peer, cause)

    async def _converse(self, sock: socket.socket, tls: ssl.SSLContext | None, visit: _Visit) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if is_crowded := self._open > CROWD:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, CROWDED_BUFFER)
        handler = web.RequestHandler(
            self,
            loop=self._loop,
            access_log=None,  # type: ignore[arg-type]
            logger=log,
            auto_decompress=False,
            read_bufsize=CROWDED_BUFFER if is_crowded else READ_BUFFER,
            keepalive_timeout=KEEPALIVE_SECONDS,
        )
        self._visits[handler] = visit
        try:
            if tls:
                async with secured(sock, tls, _NEEDS_TLS) as stream:
                    await TlsTransport(stream, handler, self._space).run()
            else:
                transport = await self._plain_transport(sock, handler)
                try:
                    await visit.ended
                finally:
                    transport.abort()
        finally:
            del self._visits[handler]

    async def _plain_transport(self, sock: socket.socket, handler: web.RequestHandler) -> asyncio.Transport:
        own = socket.socket(sock.family, sock.type, fileno=sock.detach())  # The transport closes it.
        try:
            transport, _ = await self._loop.connect_accepted_socket(lambda: handler, own)
        except asyncio.CancelledError:
            # uvloop has closed the transport without telling the handler, which may have a request to answer.
            handler.force_close()
            self._loop.call_soon(handler.connection_lost, None)  # aiohttp needs the handler's task to start first.
            raise
        return transport

    def _handle(self, request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        if visit := self._visits.get(request.protocol):
            visit.hear()
            if visit.is_proxied:
                request = request.clone(remote=visit.peer)
        return self._serve_last(request) if self._is_closing else self._serve(request)

    async def _serve_last(self, request: web.BaseRequest) -> web.StreamResponse:
        reply = await self._serve(request)
        reply.force_close()
        return reply


def _send_refusal(sock: socket.socket, tls: ssl.SSLContext | None, reply: bytes) -> None:
    if not tls:
        with contextlib.suppress(OSError):
            sock.send(reply)
