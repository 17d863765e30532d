"""Running a relay until a signal or a failure: as a whole node, as a worker, or as the supervisor of workers."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Coroutine
from typing import Any

from sharedpq.admin.notifier import Notifier
from sharedpq.admin.server import AdminServer
from sharedpq.admin.subjects import RelaySubject
from sharedpq.base.errors import Error, StoreUnavailable
from sharedpq.base.streams import SharedStreams
from sharedpq.base.tasks import Tasks
from sharedpq.cli.options import LogFormat
from sharedpq.cli.reloader import Reloader
from sharedpq.cli.runtime import until_interrupted
from sharedpq.fleet.identity import ensure_store
from sharedpq.node.contact import for_start, may_start_despite
from sharedpq.node.node import Node
from sharedpq.node.node_id import LocalId
from sharedpq.relay.config.model import Config
from sharedpq.relay.relay import Relay
from sharedpq.store.urls import open_store
from sharedpq.workers.assigner import Assigner
from sharedpq.workers.former import release_former_workers
from sharedpq.workers.supervisor import Supervisor

log = logging.getLogger("sharedpq")


async def serve_alone(reloader: Reloader) -> None:
    config = reloader.config
    reloader.listen()

    async def serve(stack: contextlib.AsyncExitStack) -> None:
        node = await Node.open(config)
        relay = Relay(node, config)
        admin = AdminServer(node.store, config.orphans.threshold, RelaySubject(relay))
        (notifier := Notifier(node.id, config.notifications.webhook, node.context.tasks)).watch(relay)
        stack.push_async_callback(notifier.close)
        stack.push_async_callback(admin.stop)
        stack.push_async_callback(relay.stop)
        if config.admin.listen:
            await admin.start(config.admin.listen)
        await start_relay(relay, stack, workers=1)
        how = "on" if node.has_contact else "without"
        log.info("node %s is running %s the store %s", node.id, how, node.store.url, extra={"event": "started"})
        stack.callback(log.info, "node %s is stopping", node.id, extra={"event": "stopping"})

        async def apply(new: Config) -> None:
            try:
                await reload_relay(relay, new)
            finally:
                notifier.set_webhook(relay.config.notifications.webhook)

        run_until_stop(reloader.run(apply, relay.reloads.note), stack, node.context.tasks)
        await wait_for_failure(relay)

    async with contextlib.AsyncExitStack() as stack:
        await until_interrupted(serve(stack), reloads=True)


async def supervise(reloader: Reloader, workers: int, log_format: LogFormat) -> None:
    config = reloader.config
    reloader.listen()
    supervisors: list[Supervisor] = []

    async def serve(stack: contextlib.AsyncExitStack) -> None:
        (streams := SharedStreams.create()).join()
        held = stack.enter_context(contextlib.ExitStack())
        held.callback((store := await open_store(config.store.url, config.store.options)).close)
        held.callback((node := LocalId(store.url, config.node.id)).release)
        how = "on"
        try:
            await ensure_store(for_start(store, config.store), config.store.id)  # Or the workers would race to make it.
        except StoreUnavailable as error:
            if not may_start_despite(error, config.store):
                raise
            how = "without"
        notifier = Notifier(node.id, config.notifications.webhook, tasks := Tasks())
        supervisors.append(supervisor := Supervisor(notifier, tasks))
        admin = AdminServer(store, config.orphans.threshold, supervisor)
        stack.push_async_callback(notifier.close)
        stack.push_async_callback(admin.stop)
        stack.push_async_callback(supervisor.stop, config.node.shutdown_timeout)
        if config.admin.listen:
            await admin.start(config.admin.listen)
        held.callback((assigner := Assigner(supervisor, node.id, workers, log_format, streams)).close)
        await assigner.assign(config)
        text = f"node {node.id} is running {how} the store {store.url}, with {workers} workers"
        log.info("%s", text, extra={"event": "started"})
        stack.callback(log.info, "node %s is stopping", node.id, extra={"event": "stopping"})

        async def apply(new: Config) -> None:
            if new.store.options != reloader.config.store.options:
                await store.renew_options(new.store.options)
            await assigner.assign(new)
            notifier.set_webhook(new.notifications.webhook)

        run_until_stop(reloader.run(apply, supervisor.reloads.note), stack, tasks)
        await supervisor.wait_for_failure()

    def kill_workers() -> None:
        for supervisor in supervisors:
            supervisor.kill()

    async with contextlib.AsyncExitStack() as stack:
        await until_interrupted(serve(stack), before_dying=kill_workers, reloads=True)


async def start_relay(relay: Relay, stack: contextlib.AsyncExitStack, *, workers: int) -> None:
    await relay.start()
    # Requests in flight are many small objects that die young. Looking for cycles among them is wasted.
    gc.freeze()
    gc.set_threshold(20_000)
    if relay.node.worker_of in (None, relay.node.id):
        run_until_stop(release_former_workers(relay.node, workers), stack, relay.node.context.tasks)


async def reload_relay(relay: Relay, config: Config) -> None:
    await relay.reload(config)
    gc.collect()  # What was removed is full of cycles, and collections are rare enough to let hundreds of those wait.


def run_until_stop(work: Coroutine[Any, Any, None], stack: contextlib.AsyncExitStack, parent: Tasks) -> None:
    """Run `work` in the background. It is cancelled before anything that is on the stack by now is stopped."""
    stack.push_async_callback((tasks := Tasks(parent)).cancel)
    tasks.spawn(work)


async def wait_for_failure(relay: Relay) -> None:
    while not relay.failure:
        await asyncio.sleep(0.5)
    raise Error(relay.failure)
