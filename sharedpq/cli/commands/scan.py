"""`sharedpq scan`"""

import contextlib
import logging
from typing import TYPE_CHECKING, Annotated

import typer

from sharedpq.base.errors import ConfigError, Error
from sharedpq.base.tasks import Tasks
from sharedpq.base.units import format_size
from sharedpq.cli.logs import set_up_logs
from sharedpq.cli.options import Admin, ConfigFile, DryRun, LogFormat, Logs, StoreUrl, duration
from sharedpq.cli.runtime import interruptible, run_async, until_interrupted
from sharedpq.cli.settings import load_config, override
from sharedpq.fleet.last_scan import read_last_scan
from sharedpq.fleet.scan import Scan, ScanResult
from sharedpq.node.contact import existing_store
from sharedpq.node.node_id import unique_id
from sharedpq.node.recovery.scheduler import ScanScheduler

if TYPE_CHECKING:
    from sharedpq.relay.config.model import Config

log = logging.getLogger("sharedpq")


def scan(
    store: StoreUrl = None,
    config: ConfigFile = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep scanning, and serve the admin port.")] = False,
    dry_run: DryRun = False,
    threshold: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Judge absence by this, not by each node's own threshold.")
    ] = None,
    admin: Admin = None,
    log_format: Logs = LogFormat.TEXT,
) -> None:
    """Give the lanes of absent nodes to survivors. Every node does this too."""
    set_up_logs(log_format)
    if admin and not watch:
        raise ConfigError("--admin needs --watch")
    settings = load_config(config, store, adjust=lambda raw: override(raw, "admin", "listen", admin))
    work = _scan(settings, duration("--threshold", threshold), dry_run=dry_run, watch=watch)
    run_async(until_interrupted(work) if watch else interruptible(work))


async def _scan(config: "Config", threshold: float | None, *, dry_run: bool, watch: bool) -> None:
    measure, orphans = config.store.max_size is not None, config.orphans
    async with contextlib.AsyncExitStack() as stack:
        store, _ = await stack.enter_async_context(existing_store(config.store))
        scanner = Scan(store, unique_id("scan"), orphans.threshold, dry_run=dry_run, absent_after=threshold)
        if not watch:
            last = await read_last_scan(store)
            found = await scanner.routine(last.value if last else None, measure=measure)
            print("\n".join(_describe(found, dry_run)) or "No orphans.")
            return
        from sharedpq.admin.notifier import Notifier
        from sharedpq.admin.server import AdminServer

        if config.admin.listen:
            server = AdminServer(store, orphans.threshold, None)
            stack.push_async_callback(server.stop)
            await server.start(config.admin.listen)
        tasks = Tasks()
        notifier = Notifier(scanner.by, config.notifications.webhook, tasks)
        stack.push_async_callback(notifier.close)
        log.info("scanning %s", store.url, extra={"event": "started"})
        scheduler = ScanScheduler(scanner, orphans.scan_interval, config.node.heartbeat_interval, measure=measure)
        said: list[str] = []
        async for found in await stack.enter_async_context(contextlib.aclosing(scheduler.scans(alerting=lambda: True))):
            if tasks.crashed.done():
                raise Error(f"stopped by a bug: {tasks.crashed.result()!r}")
            for key, firing in found.alert_changes.items():
                notifier.fleet_alert_changed(key, firing)
            lines = _describe(found, dry_run)
            for line in lines:
                if line not in said:
                    log.info("%s", line, extra={"event": "scan"})
            said = lines
            if found.waits_for_survivor:
                scheduler.repeat_soon()


def _describe(found: ScanResult, dry_run: bool) -> list[str]:
    snapshot = found.survey.snapshot
    heirs = {assignment.claim.lane: assignment.claim.owner for assignment in found.assigned}
    lines = []
    for lane, orphan in sorted(found.orphans.items()):
        if lane in heirs:
            fate = f"{'would go' if dry_run else 'goes'} to node {heirs[lane]}"
        elif lane in found.in_maintenance:
            fate = "is held by maintenance"
        elif lane in found.plan.deferred:
            fate = "waits until a survivor has had three heartbeats"
        elif lane in found.plan.unplaced:
            fate = "is kept: no live node can take that queue"
        else:
            fate = "cannot be claimed: the store is full"
        cause = f"node {snapshot.owner(lane)} {orphan.cause}"
        lines.append(f"node {lane.node}'s backlog in queue {lane.queue} ({format_size(orphan.size)}; {cause}) {fate}")
    return lines
