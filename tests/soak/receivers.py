"""A receiver for each type of destination. They note which events arrived, and keep nothing else.

Each has `keys` that lead a node to it, and `become` takes "up" or one of `FAILURES`.
"""

import asyncio
import contextlib
import re
import socket

import cramjam
from aiohttp import web
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from pamqp.body import ContentBody
from pamqp.commands import Basic

import sharedpq.aio
from tests.protocols.peers import Peer
from tests.support.kafka import MockKafka
from tests.support.processes import wait_until

FAILURES = ("busy", "resetting", "hanging", "limiting")
SIZE_LIMIT = 200_000
_NUMBER = re.compile(rb"event-(\d{9})")


class Receiver(Peer):
    def __init__(self, folder, **keys):
        super().__init__(folder, None, **keys)
        self.state = "up"
        self.arrivals = 0
        self._seen = bytearray()
        self._is_free = asyncio.Event()
        self._is_free.set()

    def missing(self, sent):
        """Return how many of the events numbered below `sent` have not arrived."""
        return sent - self._seen.count(1)

    async def become(self, state):
        self.state = state
        self._is_free.clear() if state == "hanging" else self._is_free.set()

    def _take(self, data):
        numbers = list(map(int, _NUMBER.findall(data)))
        self._seen.extend(bytes(max(0, max(numbers, default=0) + 1 - len(self._seen))))
        for number in numbers:
            self._seen[number] = 1
        self.arrivals += len(numbers)
        return len(numbers)


def _bulk_reply(count):
    return web.json_response({"errors": False, "items": [{"create": {"status": 201}}] * count})


_SUCCESSES = {
    "http": lambda count: web.Response(),
    "otlp": lambda count: web.Response(content_type="application/x-protobuf"),
    "loki": lambda count: web.Response(status=204),
    "splunk_hec": lambda count: web.json_response({"text": "Success", "code": 0}),
    "elasticsearch": _bulk_reply,
    "openobserve": lambda count: web.json_response({"code": 200, "status": [{"successful": count, "failed": 0}]}),
}


class HttpReceiver(Receiver):
    async def open(self):
        runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=0.01)
        await runner.setup()
        self.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        path = "/api/default/logs/_json" if self.keys["type"] == "openobserve" else ""
        self.keys["url"] = f"http://127.0.0.1:{runner.addresses[0][1]}{path}"

    async def _handle(self, request):
        if self.state == "resetting" or (self.state == "limiting" and request.content_length > SIZE_LIMIT):
            request.transport.abort()
            return web.Response()
        with contextlib.suppress(ConnectionError):
            body = await request.content.read()
            body = bytes(cramjam.snappy.decompress_raw(body)) if self.keys["type"] == "loki" else body
            await self._is_free.wait()
            if self.state != "busy":
                return _SUCCESSES[self.keys["type"]](self._take(body))
        return web.Response(status=503)


class StreamReceiver(Receiver):
    """It reads each connection to its end, since the protocol has no acknowledgement and a reset would lose events."""

    async def open(self):
        # This keeps the port while nothing listens on it.
        self._holder = self.enter_context(socket.socket())
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind(("127.0.0.1", 0))
        self.keys["address"] = f"127.0.0.1:{self._holder.getsockname()[1]}"
        self._server, self._writers = None, set()
        self.callback(self._stop_listening)
        await self.become("up")

    async def become(self, state):
        await super().become(state)
        if state in ("busy", "resetting"):
            self._stop_listening()
        elif not self._server:
            self._server = await asyncio.start_server(self._handle, *self._holder.getsockname())

    def _stop_listening(self):
        if self._server:
            self._server.close()
        self._server = None
        for writer in self._writers:
            writer.write_eof()

    async def _handle(self, reader, writer):
        self._writers.add(writer)
        rest = b""
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while await self._is_free.wait() and (chunk := await reader.read(2**16)):
                lines, _, rest = (rest + chunk).rpartition(b"\n")
                self._take(lines)
        self._writers.remove(writer)


class AmqpReceiver(Receiver):
    async def open(self):
        self._tags = {}  # For each connection.
        self.keys["url"] = self.serve_amqp(self._on_frame)

    async def _on_frame(self, frame, send):
        if self.state == "resetting":
            raise ConnectionResetError
        if isinstance(frame, ContentBody):
            await self._is_free.wait()
            tag = self._tags[send] = self._tags.get(send, 0) + 1
            send(Basic.Ack(tag) if self.state != "busy" and self._take(frame.value) else Basic.Nack(tag))
        return False


class KafkaReceiver(Receiver):
    """The mock cluster is cut off while it fails. It retains little, so it is read at each change."""

    PARTITIONS = 8

    async def open(self):
        self._cluster = self.enter_context(MockKafka())
        self._topic, self._read = self._cluster.new_topic(self.PARTITIONS), 0
        self.keys |= {"brokers": self._cluster.brokers, "topic": self._topic}
        settings = {"group.id": "soak", "enable.auto.commit": False, "fetch.wait.max.ms": 50, "log_level": 0}
        self._consumer = Consumer({"bootstrap.servers": self._cluster.brokers, **settings})
        self.callback(self._consumer.close)
        self.callback(self._cluster.resume)
        self._consumer.assign([TopicPartition(self._topic, x, OFFSET_BEGINNING) for x in range(self.PARTITIONS)])

    async def become(self, state):
        self._cluster.resume() if state == "up" else self._cluster.cut_off()
        self._collect()

    def missing(self, sent):
        written = self._cluster.written(self._topic, self.PARTITIONS)
        wait_until(lambda: self._collect() >= written, "every record that the topic has had")
        return super().missing(sent)

    def _collect(self):
        """Return how many records have been read in all."""
        while messages := self._consumer.consume(10_000, timeout=0):
            values = [message.value() for message in messages if not message.error()]
            self._take(b"\n".join(values))
            self._read += len(values)
        return self._read


class QueueReceiver(Receiver):
    """A program that drains the queue `program` from a node's store, and takes nothing while it fails."""

    async def become(self, state):
        await super().become("up" if state == "up" else "hanging")

    def start(self, store):
        self._program = asyncio.create_task(self._drain(store))
        self.push_async_callback(self._stop)

    async def finish(self, sent):
        """The program keeps its claim on a running node's lane, so the store is empty only after it has closed."""
        await asyncio.to_thread(wait_until, lambda: not self.missing(sent), "the program to get every event")
        await self._stop()

    async def _stop(self):
        self._program.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._program

    async def _drain(self, store):
        async with sharedpq.aio.open(str(store), node="program", heartbeat_interval="1s") as node:
            queue = node.queue("program")
            while await self._is_free.wait():
                batch = await queue.get()
                await batch.ack()
                self._take(b"\n".join(event.data for event in batch))


class FileReceiver(Receiver):
    """The destination writes through a link, which leads to a file, and not a directory, while it fails."""

    async def open(self):
        self._archive, self._link = self.folder / "archive", self.folder / "link"
        self._archive.mkdir()
        self.keys["path"] = str(self._link)
        await self.become("up")

    async def become(self, state):
        (new := self.folder / "new link").symlink_to(self._archive if state == "up" else "/dev/null")
        new.replace(self._link)
        self._collect()

    def missing(self, sent):
        self._collect()
        return super().missing(sent)

    def _collect(self):
        for path in list(self._archive.rglob("[!.]*.ndjson")):
            self._take(path.read_bytes())
            path.unlink()


class StdoutReceiver(Receiver):
    """The node's output is a file, which never fails."""

    def read(self, node):
        self._take(node.stdout.encode())
