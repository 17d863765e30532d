"""The program that a supervisor runs for each worker. It is not a command."""

import asyncio
import contextlib
import logging
import os
import select
import signal
import socket
import sys
import threading

from sharedpq.base.errors import ConfigError, Error
from sharedpq.base.tasks import monotonic, within
from sharedpq.cli.allocator import tune_allocator
from sharedpq.cli.logs import set_up_logs
from sharedpq.cli.options import LogFormat
from sharedpq.cli.runtime import run_relay
from sharedpq.cli.serving import reload_relay, run_until_stop, start_relay, wait_for_failure
from sharedpq.node.node import Node
from sharedpq.relay.relay import Relay
from sharedpq.workers.link import LINK, Assignment, Failure, connect, encode, receive
from sharedpq.workers.reporter import Reporter

log = logging.getLogger("sharedpq")
LAST_WORDS_WAIT = 1.0


class Worker:
    def __init__(self, assignment: Assignment, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._assignment, self._reader, self._writer = assignment, reader, writer
        self._relay: Relay | None = None

    async def run(self) -> Failure | None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                serving = asyncio.create_task(self._serve(stack))
                # An init system signals the workers as well as their supervisor, so a second signal means no more.
                asyncio.get_running_loop().add_signal_handler(
                    signal.SIGTERM, lambda: serving.cancelling() or serving.cancel()
                )
                await asyncio.wait([serving])
                if not serving.cancelled():
                    serving.result()
        except Error as error:
            relay = self._relay
            is_final = bool(relay and relay.failure and not relay.node.context.tasks.crashed.done())
            if isinstance(error, ConfigError):  # Once the node has started, this is a file that may yet be mended.
                return Failure(ConfigError(str(error)), is_final=False)
            return Failure(Error(str(error)), is_final)
        return None

    async def _serve(self, stack: contextlib.AsyncExitStack) -> None:
        config = self._assignment.config
        node = await Node.open(config, worker_of=self._assignment.worker_of)
        relay = self._relay = Relay(node, config)
        (reporter := Reporter(relay, self._reader, self._writer)).start()
        stack.push_async_callback(reporter.close)
        stack.push_async_callback(relay.stop)
        await start_relay(relay, stack, workers=self._assignment.workers)
        log.info("running as process %d", os.getpid(), extra={"event": "worker_started", "pid": os.getpid()})
        reporter.report_now()
        run_until_stop(reporter.serve_reloads(reload_relay), stack, node.context.tasks)
        await wait_for_failure(relay)


def _stop_with_supervisor(timeout: float) -> None:
    """Wait for the link to close. This has a thread of its own, so that it also ends a worker whose loop is stuck."""
    poll = select.poll()
    poll.register(LINK, select.POLLHUP)
    poll.poll()
    signal.setitimer(signal.ITIMER_REAL, timeout)  # Nothing handles its signal, which so ends the process.
    os.kill(os.getpid(), signal.SIGTERM)
    log.warning("the supervisor has gone, so this worker stops")


async def _work() -> int:
    reader, writer = await connect(socket.socket(fileno=os.dup(LINK)))
    assignment: Assignment | None = await receive(reader)
    if assignment is None:
        return 1
    settings = assignment.config.node
    assignment.streams.join()
    set_up_logs(LogFormat(assignment.log_format), worker=settings.id)
    log.addFilter(lambda record: getattr(record, "event", None) != "listening")  # The supervisor says it once.
    threading.Thread(target=_stop_with_supervisor, args=(settings.shutdown_timeout,), daemon=True).start()
    failure = await Worker(assignment, reader, writer).run()
    if failure and not writer.is_closing():
        writer.write(encode(failure))
    writer.close()
    with contextlib.suppress(ConnectionError):
        await within(monotonic() + LAST_WORDS_WAIT, writer.wait_closed())
    return 1 if failure else 0


if __name__ == "__main__":
    tune_allocator()
    code = run_relay(_work())
    sys.stderr.flush()
    os._exit(code)  # Nothing is left to save, and Python's last collections are most of the time that an exit takes.
