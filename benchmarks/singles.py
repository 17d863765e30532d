"""One event a request on 64 connections, beside release 1 and a handler that does nothing."""

from functools import partial

from benchmarks.measure import Row, Sample, cpu_seconds, megabytes
from benchmarks.relay import SYNCED, Load, end_to_end, start_node, wrk
from benchmarks.sink import Sink
from tests.support import release1
from tests.support.processes import CURRENT, Processes, Python, wait_until

CONNECTIONS = 64
BARE = """
import asyncio, uvloop
from aiohttp import web

async def handle(request):
    await request.read()
    return web.Response(body=b'{"accepted":1,"dropped":0}', content_type="application/json")

async def main():
    server = await asyncio.get_running_loop().create_server(web.Server(handle, access_log=None), "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()

uvloop.run(main())
"""


def relay(python: Python, processes: Processes) -> Sample:
    loads: list[Load] = []

    def send() -> int:
        loads.append(wrk(processes, node.url, 1, CONNECTIONS))
        return loads[0].requests

    with Sink() as sink:
        node = start_node(processes, sink, python=python)
        return end_to_end(node, sink, send)._replace(extra={"p99, ms": loads[0].p99})


def bare(processes: Processes) -> Sample:
    server = processes.python(BARE)
    port = wait_until(lambda: server.stdout.strip(), "the server to start")
    cpu = cpu_seconds(server.pid)
    load = wrk(processes, f"http://127.0.0.1:{port}/", 1, CONNECTIONS)
    cpu = (cpu_seconds(server.pid) - cpu) / load.requests * 1e6
    return Sample(load.requests / load.seconds, cpu, megabytes(server.peak_memory()), {"p99, ms": load.p99})


def rows() -> list[Row]:
    return [
        Row("sharedpq", "events/s", partial(relay, CURRENT), SYNCED),
        Row("Release 1", "events/s", partial(relay, release1.python()), SYNCED),
        Row("A bare aiohttp handler on uvloop", "events/s", bare, "None: it keeps nothing"),
    ]
