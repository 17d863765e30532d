"""A running node: its queues, and the loops that keep its place in the fleet."""

import asyncio
import contextlib
import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from sharedpq.base.errors import Closed, Error, StoreUnavailable
from sharedpq.base.memory import MemoryBudget
from sharedpq.base.tasks import Tasks, each, monotonic, within
from sharedpq.base.threads import Runner, Threads
from sharedpq.base.units import plural
from sharedpq.fleet.leases import Lease, QueueReport
from sharedpq.fleet.spellings import Spellings
from sharedpq.format.names import new_run
from sharedpq.migration.importer import Importer
from sharedpq.node.capacity import Capacity
from sharedpq.node.consumer_health import ConsumerHealth
from sharedpq.node.contact import Contact, for_start, make_contact, may_start_despite, wait_for_contact
from sharedpq.node.handoff import hand_off
from sharedpq.node.heartbeat import Heartbeat
from sharedpq.node.node_id import LocalId
from sharedpq.node.rates import Meter, keep_sampling
from sharedpq.node.recovery.recovery import Recovery
from sharedpq.node.requests import RequestCounts
from sharedpq.node.settings import FleetSettings, Location, StoreSettings
from sharedpq.node.shutdown import ShutdownPlan
from sharedpq.queue.context import Context
from sharedpq.queue.ids import Ids
from sharedpq.queue.queue import Queue
from sharedpq.queue.settings import QueueSettings
from sharedpq.queue.totals import Totals
from sharedpq.store.client import Store
from sharedpq.store.contract import PermanentFailure
from sharedpq.store.urls import DEFAULT_URL, local_path, open_store, scheme_of

log = logging.getLogger("sharedpq")
LAST_COMMIT_WAIT = 5.0
LOCAL_POLL_INTERVAL = 0.1


class MigrationSource(NamedTuple):
    """The store that `store.migrate_from` names."""

    store: Store
    automatic: bool = False  # Nobody named it: it is the default store, found beside the process.
    is_in_use: bool = False  # A process still runs there under this node's id.


class Node:
    """Make one with `open` or `join`, add its queues, then `start` it. Always `stop` it.

    A stop has three stages: it is announced (`shutdown` is set, and the queues are still open), it has begun (the
    queues take and give no events), and it is done (progress is committed and the lanes are handed off).
    """

    def __init__(
        self,
        context: Context,
        settings: FleetSettings,
        contact: Contact | StoreUnavailable,
        source: MigrationSource | None,
        resources: contextlib.ExitStack,
        worker_of: str | None,
    ) -> None:
        self.id = context.node
        self.worker_of = worker_of  # The first worker's id, if this is one of several.
        self.context = context
        self.store = context.store
        self.settings = settings
        self.queues: dict[str, Queue] = {}
        self.requests: defaultdict[str, RequestCounts] = defaultdict(RequestCounts)  # By queue.
        self.shutdown: ShutdownPlan | None = None
        self.failure: Error | None = None  # A store that it started without has turned out to be the wrong one.
        self._resources, self._migration_source = resources, source
        self._spellings = contact.spellings if isinstance(contact, Contact) else Spellings(self.store, self.id)
        self._meters: dict[str, Meter] = {}
        self._health: dict[str, ConsumerHealth] = {}
        self._leaving: set[str] = set()  # Queues that are no longer drained, and are closed once they are at rest.
        self._closed: dict[str, QueueReport] = {}  # The lease keeps their totals, which are part of the accounts.
        self._left_with_backlog: set[str] = set()  # If one is added again in an outage, new events must not go first.
        self._started_at = context.now()
        self._loops = Tasks(context.tasks)
        self._announcing = 0
        self._stopping: asyncio.Task[None] | None = None
        urgent = context.store.urgent(min(context.store.deadline, max(context.heartbeat, 5)))
        is_pinned = settings.store.id is not None
        self.heartbeat = Heartbeat(context, urgent, self.lease, id_is_pinned=is_pinned)
        if isinstance(contact, Contact):
            self.heartbeat.note_contact(contact.store_id)
        else:
            self.heartbeat.note_no_contact(contact)
        self.recovery = Recovery(context, urgent, settings, self.queues, self.heartbeat, lambda: bool(self.shutdown))
        self.recovery.after_each_reading(self._close_leaving_queues)
        self.capacity = Capacity(context, urgent, settings.store, lambda: self.recovery.scheduler.last.fleet_bytes)
        self.importer: Importer | None = None
        if source:
            self.importer = Importer(
                context, source.store, self.queues, automatic=source.automatic, left_source=not source.is_in_use
            )

    @classmethod
    async def open(cls, settings: FleetSettings, *, worker_of: str | None = None) -> "Node":
        """Join the store that the settings name, making it if it is new."""
        resources = contextlib.ExitStack()
        try:
            store = await open_store(settings.store.url, settings.store.options)
            resources.callback(store.close)
            resources.callback((cpu := Threads(2)).close)
            resources.callback((local := LocalId(store.url, settings.node.id)).release)
            if source := await _open_migration_source(settings.store, store.url, local.id):
                resources.callback(source.store.close)
            return await cls.join(store, settings, local.id, cpu, source, resources, worker_of)
        except BaseException:
            resources.close()
            raise

    @classmethod
    async def join(
        cls,
        store: Store,
        settings: FleetSettings,
        node_id: str,
        cpu: Runner,
        source: MigrationSource | None = None,
        resources: contextlib.ExitStack | None = None,
        worker_of: str | None = None,
    ) -> "Node":
        """Begin a run in a store that is already open. The node closes `resources` when it has stopped."""
        contact: Contact | StoreUnavailable
        try:
            contact = await make_contact(for_start(store, settings.store), settings, node_id)
        except StoreUnavailable as error:
            if not may_start_despite(error, settings.store):
                raise
            contact = StoreUnavailable(str(error))
        clock = store.clock
        # Until there is contact, the run only keeps the ids of events that pass through apart from all others.
        ids = Ids(contact.run if isinstance(contact, Contact) else new_run(clock.now(), "", store.rng))
        timing = settings.node.heartbeat_interval, settings.orphans.scan_interval, settings.orphans.threshold
        services = clock.now, clock.steady_now, cpu, MemoryBudget(settings.memory_budget()), Tasks()
        poll_interval = settings.node.poll_interval or (LOCAL_POLL_INTERVAL if store.is_local else None)
        context = Context(store, node_id, ids, store.rng, *services, *timing, poll_interval)
        return cls(context, settings, contact, source, resources or contextlib.ExitStack(), worker_of)

    def queue(
        self, name: str, settings: QueueSettings, *, consume: bool = False, health: ConsumerHealth | None = None
    ) -> Queue:
        """Add a queue. Its consumer keeps `health` up to date, and the lease reports it."""
        if self.shutdown is not None:
            raise Closed("the node is closed")
        if name in self._leaving:
            self._leaving.remove(name)
            (queue := self.queues[name]).reconfigure(settings)
            queue.admission.reopen()
        else:
            self._spellings.add_queue(name)
            totals = self._closed.pop(name).totals if name in self._closed else None
            queue = self.queues[name] = Queue(self.context, name, settings, totals)
        self._meters[name] = Meter(queue, self.context.heartbeat)
        self._health[name] = health or ConsumerHealth(self.context.now)
        self.recovery.sharing.add_queue(queue, self._health[name])
        # A queue that is added to a running node may meet an outage that nothing has noticed yet.
        may_lack_store = self.context.write_gate.is_down or self.context.send_permit.was_granted
        if may_lack_store and not (settings.strict_ordering and name in self._left_with_backlog):
            queue.outage.begin_without_store()
        if consume:
            queue.start_consuming()
        self.recovery.pauses.apply()
        if self.importer:
            self.importer.apply_barrier(queue)
        return queue

    def check_queue_names(self, names: Iterable[str]) -> None:
        """Raise the ConfigError that adding these queues would, but change nothing."""
        trial = self._spellings.copy()
        for name in names:
            trial.add_queue(name)

    async def renew_credentials(self, settings: StoreSettings) -> None:
        """Only the secrets among the stores' options may differ from those that the node has."""
        await self.store.renew_options(settings.options)
        if self._migration_source and isinstance(settings.migrate_from, Location):
            await self._migration_source.store.renew_options(settings.migrate_from.options)

    async def remove_queue(self, queue: Queue) -> None:
        """Give up a queue whose consumer has stopped. Its backlog stays in the store, for any node that drains it."""
        queue.admission.close()
        queue.reconfigure(queue.settings.model_copy(update={"max_age": None}))
        if events := await self.stop_consuming(queue):
            text = "queue %s is no longer drained here; %s wait in the store for a node that drains it"
            log.warning(text, queue.name, plural(events, "event"), extra={"event": "removed", "queue": queue.name})
        if queue.own.index.events or queue.admission.buffered:
            self._left_with_backlog.add(queue.name)
        elif queue.own.listing.is_complete:
            self._left_with_backlog.discard(queue.name)
        self._leaving.add(queue.name)

    async def stop_consuming(self, queue: Queue) -> int:
        """Give up a queue's lanes, and return how many events they hold. The fleet learns of it from the next lease."""
        # Another node may take over as soon as the lease says so, and would repeat what is not committed.
        await within(monotonic() + LAST_COMMIT_WAIT, queue.commit())
        events = queue.backlog().events
        queue.stop_consuming()
        self.recovery.give_up_lanes(queue)
        return events

    async def start(self, *, scan: bool = True) -> None:
        """Try to write the lease, and begin. A store that is full or briefly away does not prevent that.

        A node that does not `scan` runs a command. It may have a destination of its own, so it shares no backlog.
        """
        if scan and self.settings.orphans.enabled:
            self.recovery.sharing.enable()
        self._loops.spawn(keep_sampling(self._meters, self.context))
        if self.has_contact:
            await self._begin(scan)
        else:
            self._loops.spawn(self._begin_at_first_contact(scan))

    def consume(self, queue: Queue) -> None:
        """Begin to drain a queue, and look for its orphans."""
        if not queue.consuming:
            queue.start_consuming()
            self.announce_queues()

    def announce_queues(self) -> None:
        """Tell the fleet that this node drains other queues than before, and have their lanes find owners."""
        if self.has_contact:
            self.recovery.reconcile_now()
            self._announcing += 1
            self._loops.spawn(self._announce())

    @property
    def has_contact(self) -> bool:
        return bool(self.heartbeat.store_id)

    @property
    def is_searching(self) -> bool:
        """Whether lanes may be about to come to this node."""
        return bool(self._announcing) or self.recovery.scheduler.is_pending or self.recovery.is_reconciling

    @property
    def store_error(self) -> Error | None:
        return self.heartbeat.error or self.context.write_gate.write_error

    def lease(self) -> Lease:
        context = self.context
        return Lease(
            context.heartbeat,
            context.threshold,
            adopts=self.settings.orphans.enabled,
            stopping=self.shutdown is not None,
            started_at=self._started_at,
            queues=self._closed | {name: self._report(queue) for name, queue in self.queues.items()},
            spare=self.capacity.spare,
            migration=self.importer.report if self.importer else None,
            yields_adopted=True,
            worker_of=self.worker_of,
            obeys_pauses=True,
        )

    def announce_stop(self) -> ShutdownPlan:
        """Start the clock of `shutdown_timeout`, and tell the fleet. The queues stay open."""
        if self.shutdown is None:
            self.shutdown = ShutdownPlan.starting(monotonic(), self.settings.node.shutdown_timeout)
            self.heartbeat.hurry()
        return self.shutdown

    def begin_stop(self) -> ShutdownPlan:
        """Stop intake and sending. Writes and requests in flight go on."""
        plan = self.announce_stop()
        for queue in self.queues.values():
            queue.stop()
        return plan

    async def stop(self) -> None:
        """Flush, commit and hand off, within `shutdown_timeout` whatever the store does."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    async def _begin(self, scan: bool) -> None:
        await self.heartbeat.beat()
        if isinstance(self.heartbeat.error, PermanentFailure):
            raise self.heartbeat.error
        await self.capacity.measure()
        self._loops.spawn(self.heartbeat.run())
        self.recovery.start_reconciling()
        self._loops.spawn(self.capacity.run())
        if self.importer:
            self._loops.spawn(self.importer.run(lambda: self.heartbeat.store_id, self.recovery.scheduler.request))
        if scan:
            self.recovery.start_scanning()

    async def _begin_at_first_contact(self, scan: bool) -> None:
        try:
            contact = await wait_for_contact(self.store, self.settings, self.id, self.heartbeat.note_no_contact)
            self._spellings, self._started_at = contact.spellings, self.context.now()
            self.context.ids.replace_run(contact.run)
            for name, queue in self.queues.items():
                self._spellings.add_queue(name)
                queue.note_first_contact()
            self.heartbeat.note_contact(contact.store_id)
            await self._begin(scan)
        except Error as error:
            self.failure = error

    async def _announce(self) -> None:
        await self.heartbeat.beat()  # A scan gives lanes only to nodes whose lease names the queue.
        self.recovery.scheduler.request()
        self._announcing -= 1

    async def _close_leaving_queues(self) -> None:
        for name in sorted(self._leaving):
            if name in self._leaving and (queue := self.queues[name]).is_at_rest and not self.shutdown:
                self._leaving.remove(name)
                self.recovery.sharing.remove_queue(queue)
                del self.queues[name], self._meters[name], self._health[name]
                if queue.totals != Totals():
                    self._closed[name] = QueueReport(False, queue.settings.max_size, {}, queue.totals)
                await queue.close()

    async def _stop(self) -> None:
        plan = self.begin_stop()
        try:
            if not await within(plan.handed_off_by, self._leave(plan.idle_by)):
                raise StoreUnavailable(f"{self.store.url} did not answer in time")
        except StoreUnavailable as error:
            log.warning("stopped without a hand-off, so other nodes will wait for the threshold: %s", error)
        finally:
            await self._halt()
            self._resources.close()

    async def _leave(self, idle_by: float) -> None:
        queues = list(self.queues.values())
        await each(queues, lambda queue: queue.wait_until_idle(idle_by), len(queues))
        await self.recovery.stop_adoptions()
        await each(queues, Queue.commit, len(queues))
        # A beat that was cancelled half way could land later, and bring the lease back.
        async with self.heartbeat.turn:
            await self._halt()
        if self.heartbeat.has_begun and not self.heartbeat.store_is_lost:
            await self.recovery.sharing.borrowing.return_all()
            await hand_off(self.context, self.settings, self.lease(), self.recovery.ownership.duplicates)

    async def _halt(self) -> None:
        await self._loops.cancel()
        await self.recovery.close()
        for queue in self.queues.values():
            await queue.close()

    def _report(self, queue: Queue) -> QueueReport:
        health = self._health[queue.name]
        return QueueReport(
            *(queue.consuming, queue.settings.max_size, queue.owned_backlogs(), queue.totals),
            *(health.last_error, health.last_error_at, health.last_success_at),
            self._meters[queue.name].read(),
            queue.settings.ordering,
            self.recovery.sharing.report(queue),
            health.slots,
            full=queue.admission.is_full,
            when_full=queue.settings.when_full,
            unanswered_since=health.unanswered_since,
            stalled_for=self._meters[queue.name].read_stall(),
            # The operator is told that delivery has stopped, so requests that were in flight must have ended too.
            paused=queue.is_paused and not (health.is_sending or queue.has_open_batches),
        )


async def _open_migration_source(settings: StoreSettings, url: str, node_id: str) -> MigrationSource | None:
    if isinstance(settings.migrate_from, Location):
        place = settings.migrate_from
    else:
        default = local_path(DEFAULT_URL) or ""
        if not (settings.migrate_from and url != default and scheme_of(url) != "memory" and os.path.isdir(default)):
            return None
        place = Location(url=DEFAULT_URL)
    store = await open_store(place.url, place.options)
    (there := LocalId(store.url, node_id)).release()
    return MigrationSource(store, automatic=settings.migrate_from == "auto", is_in_use=there.is_shared)
