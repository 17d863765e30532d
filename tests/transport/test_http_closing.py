"""An HTTP server that closes, or times out, while a connection is arriving, on both event loops."""

import asyncio
import contextlib
import socket

import pytest
import uvloop
from aiohttp import web

from sharedpq.base.tasks import monotonic
from sharedpq.transport.http_server import HttpServer
from sharedpq.transport.net import Address
from tests.support.live import until

TURNS = 20  # Of the event loop. The close begins halfway.
QUICK, SLOW = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", b"GET /slow HTTP/1.1\r\nHost: a\r\n\r\n"


async def skip(turns):
    for _ in range(turns):
        await asyncio.sleep(0)


async def answer(request):
    if request.path == "/slow":
        await asyncio.Event().wait()
    return web.Response(text="ready")


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("sent", [QUICK, SLOW, b"GET / HT"], ids=["quick", "slow", "partial"])
@pytest.mark.parametrize("others", [0, 1])  # Closing an open connection takes turns, in which the new one goes on.
def test_a_request_at_any_turn_of_a_close_logs_nothing_and_leaves_nothing(run, sent, others, caplog):
    async def send_after(turns, sock):
        await skip(turns)
        sock.sendall(sent)

    async def main(turns):
        server = HttpServer(answer, max_connections=2, read_timeout=30)
        address = await server.listen("the test", Address("127.0.0.1", 0))
        with contextlib.ExitStack() as sockets:
            for _ in range(others):
                sockets.enter_context(socket.create_connection(address)).sendall(QUICK)
            await until(lambda: len(server.connections) == others)
            sending = asyncio.create_task(send_after(turns, sockets.enter_context(socket.create_connection(address))))
            await skip(TURNS // 2)
            await server.close(monotonic())
            await sending
        await until(lambda: len(asyncio.all_tasks()) == 1 and not server.connections)

    for turns in range(TURNS):
        run(main(turns))
    assert caplog.text == ""


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_request_at_any_turn_of_the_read_timeout_logs_nothing_and_leaves_nothing(run, caplog, monkeypatch):
    timeouts, real_timeout = [], asyncio.timeout

    def recorded_timeout(delay):
        timeouts.append(real_timeout(delay))
        return timeouts[-1]

    monkeypatch.setattr(asyncio, "timeout", recorded_timeout)

    async def main(turns):
        server = HttpServer(answer, max_connections=2, read_timeout=30)
        address = await server.listen("the test", Address("127.0.0.1", 0))
        timeouts.clear()
        with socket.create_connection(address) as sock:
            sock.sendall(QUICK)
            async with real_timeout(30):
                while not timeouts:  # `until` would let many turns pass.
                    await skip(1)
            await skip(turns)
            timeouts[0].reschedule(0)
            await skip(TURNS)
        await server.close(monotonic())
        await until(lambda: len(asyncio.all_tasks()) == 1 and not server.connections)

    for turns in range(TURNS):
        run(main(turns))
    assert caplog.text == ""
