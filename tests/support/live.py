"""A relay in the test's own event loop, with real sockets on loopback."""

import asyncio
import contextlib
from typing import NamedTuple

from aiohttp import web

from sharedpq.node.node import Node
from sharedpq.relay.config.model import Config
from sharedpq.relay.config.registry import SOURCES
from sharedpq.relay.relay import Relay

ANY_PORT = {"listen": "127.0.0.1:0"}
QUICK_RETRY = {"initial": "10ms", "max_interval": "50ms"}


def on_any_port(keys):
    """Give a source that listens a port of the system's choice, unless it has one."""
    return ANY_PORT | keys if "listen" in SOURCES.find(keys["type"]).model_fields else keys


async def until(condition, within=30):
    async with asyncio.timeout(within):
        while not condition():
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def running_relay(folder, destinations, sources=None, **sections):
    """Yield a started relay. Each source that listens does so on a port of the system's choice."""
    sources = sources or {"web": {"type": "http"}}
    config = Config.parse(
        {
            "store": {"url": str(folder / "store"), "min_free_space": 0},
            "node": {"shutdown_timeout": "2s"},
            "sources": {name: on_any_port(keys) for name, keys in sources.items()},
            "destinations": {name: {"retry": QUICK_RETRY} | keys for name, keys in destinations.items()},
        }
        | sections
    )
    relay = Relay(await Node.open(config), config)
    try:
        await relay.start()
        yield relay
    finally:
        await relay.stop()


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes  # Decompressed.
    status: int


class Endpoint:
    """An HTTP server. `answer(request, body)` returns a response, or None for 200."""

    def __init__(self):
        self.answer = lambda request, body: None
        self.requests = []
        self.url = ""

    @property
    def lines(self):
        return [line for request in self.requests if request.status == 200 for line in request.body.splitlines()]

    async def handle(self, request):
        body = await request.content.read()
        response = self.answer(request, body)
        response = web.Response() if response is None else response
        self.requests.append(Request(request.method, request.path_qs, request.headers, body, response.status))
        return response


@contextlib.asynccontextmanager
async def http_endpoint(tls=None):
    endpoint = Endpoint()
    runner = web.ServerRunner(web.Server(endpoint.handle), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    endpoint.url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield endpoint
    finally:
        await runner.cleanup()
