"""The far ends of the conformance suites: a receiver for each kind of destination, and a sender for each source.

Each is an async context manager, and its `keys` are the settings that lead the relay to it.
"""

import asyncio
import contextlib
import os
import re
import socket
import threading

from aiohttp import web
from pamqp.body import ContentBody
from pamqp.commands import Basic, Connection
from pamqp.frame import marshal, unmarshal
from pamqp.header import ContentHeader
from yarl import URL

from sharedpq.base.streams import DELIVERY, LineStream
from sharedpq.protocols.file.archive import Archive
from sharedpq.protocols.stdout import destination as stdout
from tests.protocols.conformance import SECRET, numbers_in
from tests.support.amqp import REPLIES
from tests.support.live import until

PUSHED_BACK = 0.3  # A protocol with no word for "later" has pushed back once it has taken nothing for so long.


class Peer(contextlib.AsyncExitStack):
    def __init__(self, folder, monkeypatch, **keys):
        super().__init__()
        self.folder, self.monkeypatch, self.keys = folder, monkeypatch, keys

    async def __aenter__(self):
        await self.open()
        return self

    async def open(self):
        pass

    def secret_keys(self):
        """Return settings that hold the secret. A peer that cannot work with those has others in `keys`."""
        return self.keys

    def serve(self, handle, receive_buffer=None):
        """Listen on loopback, give each connection's socket to `handle`, and return the address."""
        listener, tasks = self.enter_context(socket.create_server(("127.0.0.1", 0))), set()
        listener.setblocking(False)
        if receive_buffer:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)

        async def serve_one(sock):
            with sock, contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
                sock.setblocking(False)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await handle(sock)

        def accept():
            tasks.add(task := asyncio.create_task(serve_one(listener.accept()[0])))
            task.add_done_callback(tasks.discard)

        async def close():
            asyncio.get_running_loop().remove_reader(listener)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.get_running_loop().add_reader(listener, accept)
        self.push_async_callback(close)
        return f"127.0.0.1:{listener.getsockname()[1]}"

    def serve_amqp(self, on_frame):
        """Act as a broker that agrees to everything, unless `on_frame(frame, send)` returns true. Return its URL."""

        async def handle(sock):
            reader, writer = await asyncio.open_connection(sock=sock)

            def send(frame, channel=1):
                writer.write(marshal(frame, channel))

            try:
                await reader.readexactly(8)
                send(Connection.Start(server_properties={}), 0)
                while head := await reader.readexactly(7):
                    _, channel, frame = unmarshal(head + await reader.readexactly(int.from_bytes(head[3:]) + 1))
                    if not await on_frame(frame, send) and type(frame) in REPLIES:
                        is_login = isinstance(frame, Connection.StartOk)
                        send(Connection.Tune(0, 2**17, 0) if is_login else REPLIES[type(frame)], channel)
            finally:
                writer.transport.abort()

        return f"amqp://user:{SECRET}@{self.serve(handle)}"


class Receiver(Peer):
    """Its `state` is "up", "down" (it fails each attempt), "hung" (it takes nothing) or "echo" (it quotes secrets)."""

    def __init__(self, *arguments, **keys):
        super().__init__(*arguments, **keys)
        self.state = "up"
        self.received = set()
        self.is_reached = False  # Whether an attempt has come to it while it hangs.

    def become(self, state):
        self.state = state

    async def wait_while_hung(self):
        self.is_reached = self.state == "hung"
        await until(lambda: self.state != "hung", None)


class HttpReceiver(Receiver):
    def __init__(self, *arguments, fake=lambda request, body: web.Response(), path="", **keys):
        super().__init__(*arguments, **keys)
        self._fake, self._path = fake, path

    async def open(self):
        runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=0.01)
        await runner.setup()
        self.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.keys["url"] = f"http://127.0.0.1:{runner.addresses[0][1]}{self._path}"

    async def _handle(self, request):
        body = await request.content.read()
        await self.wait_while_hung()
        if self.state == "down":
            return web.Response(status=503)
        if self.state == "echo":
            said = f"{request.headers['Authorization']} is wrong, and so is {SECRET}"
            return web.json_response({"code": 6, "text": said, "message": said}, status=400)
        if (response := self._fake(request, body)).status == 200:
            self.received |= numbers_in(body)
        return response


class StreamReceiver(Receiver):
    """Its kernel has room for less than one event, since what the kernel has taken counts as delivered."""

    async def open(self):
        self.keys["address"] = self.serve(self._handle, receive_buffer=2048)

    async def _handle(self, sock):
        loop, data = asyncio.get_running_loop(), b""
        while chunk := await loop.sock_recv(sock, 2048):
            data += chunk
            if self.state == "echo":
                await loop.sock_sendall(sock, chunk)
                return
            if b"event-" in chunk:
                await self.wait_while_hung()
                if self.state == "down":
                    return
            lines, _, data = data.rpartition(b"\n")
            self.received |= numbers_in(lines)


class AmqpReceiver(Receiver):
    async def open(self):
        self._published = {}  # For each connection.
        self.keys["url"] = self.serve_amqp(self._on_frame)

    async def _on_frame(self, frame, send):
        if self.state == "echo" and isinstance(frame, Connection.StartOk):
            send(Connection.Close(403, f"{frame.response!r} is wrong", 0, 0), 0)
            return True
        if isinstance(frame, ContentBody):
            await self.wait_while_hung()
            tag = self._published[send] = self._published.get(send, 0) + 1
            if self.state == "up":
                self.received |= numbers_in(frame.value)
            send(Basic.Ack(tag) if self.state == "up" else Basic.Nack(tag))
        return False


class FileReceiver(Receiver):
    """A real directory. While it is down, a file stands in its place."""

    async def open(self):
        self._root, self._is_free = self.folder / "archive", threading.Event()
        self._root.mkdir()
        self._is_free.set()
        self.callback(self._is_free.set)
        self.keys["path"] = str(self._root)
        real_put = Archive.put

        def put(archive, folder, name, data):
            self.is_reached = self.state == "hung"
            self._is_free.wait()
            real_put(archive, folder, name, data)
            self.received |= numbers_in((self._root / folder / name).read_bytes())

        self.monkeypatch.setattr(Archive, "put", put)

    def become(self, state):
        if state == "down":
            self._root.rename(self.folder / "away")
            self._root.touch()
        elif self.state == "down":
            self._root.unlink()
            (self.folder / "away").rename(self._root)
        self._is_free.clear() if state == "hung" else self._is_free.set()
        super().become(state)


def _wait_for_turn():
    with DELIVERY.take():
        pass


class StdoutReceiver(Receiver):
    """A pipe. While it is down, writes to it fail, because the descriptor is open for reading only."""

    async def open(self):
        self._reading, self._writing = os.pipe()
        self._stdout, self._data = os.dup(self._writing), b""
        self.monkeypatch.setattr(stdout, "STDOUT", LineStream(self._stdout))
        self.push_async_callback(self._close)
        self.become("up")

    def become(self, state):
        super().become(state)
        with open(os.devnull) as read_only:
            os.dup2(read_only.fileno() if state == "down" else self._writing, self._stdout)
        asyncio.get_running_loop().add_reader(self._reading, self._read)

    def _read(self):
        if self.state == "hung":
            self.is_reached = True
            asyncio.get_running_loop().remove_reader(self._reading)
        else:
            lines, _, self._data = (self._data + os.read(self._reading, 2**16)).rpartition(b"\n")
            self.received |= numbers_in(lines)

    async def _close(self):
        asyncio.get_running_loop().remove_reader(self._reading)
        os.close(self._reading)
        await asyncio.to_thread(_wait_for_turn)  # A thread that hung must be done with the descriptor.
        os.close(self._writing)
        os.close(self._stdout)


class Sender(Peer):
    """A sender has these methods, besides `connect`:

    - `offer(event)` returns whether the event was taken: acknowledged, if the protocol has a word for that;
    - `be_refused(event)` returns once the relay has turned the event down, which the suite has arranged;
    - `hang()` leaves an exchange unfinished;
    - `show_secret()`, if it has a secret, puts that where the relay will complain, and returns what the relay answered.
    """

    acknowledges = True
    can_wait = True
    refusing = {}  # The settings under which `be_refused` works.

    async def connect(self, relay):
        self.relay, self.url = relay, URL(relay.addresses["in"].partition(" ")[0])

    async def open_stream(self):
        reader, writer = await asyncio.open_connection(self.url.host, self.url.port)
        self.callback(writer.transport.abort)
        return reader, writer

    async def exchange(self, data):
        """Send the bytes on a new connection, and return what comes before the relay closes it."""
        loop, answer = asyncio.get_running_loop(), b""
        with socket.socket() as sock, contextlib.suppress(ConnectionError):
            sock.setblocking(False)
            await loop.sock_connect(sock, (self.url.host, self.url.port))
            await loop.sock_sendall(sock, data)
            if "token" not in self.keys:  # Nothing else would make the relay close it.
                sock.shutdown(socket.SHUT_WR)
            while chunk := await loop.sock_recv(sock, 2**16):
                answer += chunk
        return answer.decode(errors="replace")


class HttpSender(Sender):
    refusing = {"block_timeout": 0}

    def __init__(self, *arguments, path="/", scheme="Bearer", kind="text/plain", wrap=bytes, **keys):
        super().__init__(*arguments, token=SECRET, block_timeout="100ms", **keys)
        self._path, self._wrap = path, wrap
        self._headers = {"Authorization": f"{scheme} {SECRET}", "Content-Type": kind}

    async def connect(self, relay):
        await super().connect(relay)
        self._reader, self._writer = await self.open_stream()

    async def offer(self, event):
        """This uses no HTTP client, since tracing one's memory would take most of the suite's time."""
        body = self._wrap(event)
        self._writer.write(self._head(**{"Connection": "keep-alive", "Content-Length": len(body)}) + body)
        head = await self._reader.readuntil(b"\r\n\r\n")
        await self._reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1]))
        status = int(head.split()[1])
        assert status in (200, 503), status
        return status == 200

    async def be_refused(self, event):
        while await self.offer(event):  # The first few fill the queue.
            pass

    def _head(self, **changes):
        headers = {"Host": "relay", "Connection": "close", "Content-Length": 0} | self._headers | changes
        lines = [f"POST {self._path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        return "\r\n".join(lines).encode()

    async def hang(self):
        reader, writer = await self.open_stream()
        writer.write(self._head(**{"Content-Length": 100, "Expect": "100-continue"}))
        assert b"100 Continue" in await reader.readline()

    async def show_secret(self):
        wrong = await self.exchange(self._head(Authorization=f"Wrong {SECRET}"))
        malformed = await self.exchange(self._head(Authorization=f"Bearer {SECRET}\0"))
        assert " 401 " in wrong and " 400 " in malformed
        return wrong  # The other reply is aiohttp's, which quotes the sender's own line back to it.


class StreamSender(Sender):
    acknowledges = False
    refusing = {"max_event": 1000}

    async def connect(self, relay):
        await super().connect(relay)
        _, self._writer = await self.open_stream()
        if "token" in self.keys:
            self._writer.write(b'{"authToken":"%s"}\n' % SECRET.encode())

    async def offer(self, event):
        try:
            await asyncio.wait_for(self._writer.drain(), PUSHED_BACK)
        except TimeoutError:
            return False
        self._writer.write(event + b"\n")
        return True

    async def be_refused(self, event):
        await self.exchange(event + b"\n" + (b"no token\n" if "token" in self.keys else b""))

    async def hang(self):
        self._writer.write(b"half an event")

    async def show_secret(self):
        return await self.exchange(b'{"authToken":"%s, but longer"}\n' % SECRET.encode())


class DatagramSender(Sender):
    acknowledges = can_wait = False
    refusing = {"max_event": 1000}

    async def open(self):
        self._socket = self.enter_context(socket.socket(type=socket.SOCK_DGRAM))

    async def offer(self, event):
        self._socket.sendto(event, (self.url.host, self.url.port))
        await asyncio.sleep(0)
        return True

    be_refused = offer

    async def hang(self):
        """A datagram is never unfinished."""


class AmqpSender(Sender):
    refusing = {"max_event": 1000}

    async def open(self):
        self._send = self._answer = None
        self._tag, self._is_hung = 0, False
        self.keys["url"] = self.serve_amqp(self._on_frame)

    async def connect(self, relay):
        await until(lambda: self._send)

    async def _on_frame(self, frame, send):
        if isinstance(frame, Basic.Consume):
            self._send = send
        elif isinstance(frame, Basic.Ack | Basic.Reject) and frame.delivery_tag == self._tag:
            self._answer.set_result(isinstance(frame, Basic.Ack))
        return self._is_hung

    def _deliver(self, event):
        self._tag, self._answer = self._tag + 1, asyncio.get_running_loop().create_future()
        for frame in Basic.Deliver("c", self._tag, False, "", "q"), ContentHeader(0, len(event)), ContentBody(event):
            self._send(frame)
        return self._answer

    async def offer(self, event):
        answered, _ = await asyncio.wait([self._deliver(event)], timeout=PUSHED_BACK)
        return bool(answered) and answered.pop().result()

    async def be_refused(self, event):
        assert not await self._deliver(event)

    async def hang(self):
        self._is_hung = True

    async def show_secret(self):
        send, self._send = self._send, None
        send(Connection.Close(403, f"{SECRET} is wrong", 0, 0), 0)
        await until(lambda: self._send)
        return ""
