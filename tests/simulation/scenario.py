"""One seeded run: a fleet under load and faults, then healing.

Each seed picks an ordering, a level, and a random subset of that level's faults. At every level, many seeds have
backlogs that are worth lending. The harsher the level, the less is promised:

- calm: stops, restarts, churn, maintenance, `clear`, `pause`, reloads, and a receiver that flaps, limits sizes,
  fails on single events or replies oddly. Nothing may repeat.
- crashes: also kills, at any store call. Repeats are bounded.
- faults: also pauses, partitions, clocks, a failing or full store. Strict order still holds.
- havoc: also wrong listings, shared node ids, migration and drop policies. Still nothing is lost.
"""

import asyncio
import contextlib
import itertools

from sharedpq.base.errors import Error
from sharedpq.base.tasks import monotonic
from sharedpq.base.threads import Inline
from sharedpq.fleet.identity import ensure_store
from sharedpq.fleet.maintenance import write_window
from sharedpq.format.spans import Spans
from sharedpq.migration.copying import Copier
from sharedpq.migration.migration import Migration
from sharedpq.operations.clearing import clear_backlog, count_backlog
from sharedpq.operations.pausing import pause_queue, resume_queue
from sharedpq.queue.queue import PREFETCH_SIZE
from sharedpq_scanner.windows import Window
from tests.simulation.faults import STORE_FAULTS, Faults
from tests.simulation.oddities import POISON, Oddities, has_blocked_index
from tests.support.world import RECOVERY, THRESHOLD

LEVELS = ("calm", "crashes", "faults", "havoc")
ACTIONS = {
    "calm": [
        "start",
        "start",
        "stop",
        "write",
        "maintenance",
        "receiver",
        "receiver",
        "clear",
        "pause_queue",
        "reload",
    ],
    "crashes": ["kill", "crash_at_a_call", "crash_at_a_call"],
    "faults": ["pause", "pause", "partition", "outage", "outage", "hang", "clock_jump", "fill"],
    "havoc": ["twin", "migrate", "bad_sender"],
}
LISTING_FAULTS = ("stale listing", "partial listing")


class Scenario:
    def __init__(self, world, level=None, **focus):
        rng = self.rng = world.rng
        self.world = world
        self.level = level or rng.choice(LEVELS)
        depth = LEVELS.index(self.level)
        extra = [action for level in LEVELS[1 : depth + 1] for action in ACTIONS[level] if rng.random() < 0.7]
        self.actions = ACTIONS["calm"] + extra
        allowed = [kind for kind in STORE_FAULTS if depth == 3 or (depth == 2 and kind not in LISTING_FAULTS)]
        self.store_faults, self.fault_rate = [x for x in allowed if rng.random() < 0.6], rng.choice([0.01, 0.05, 0.2])
        self.queue = {
            "segment_size": rng.choice([200, 2000, "auto"]),
            "commit_interval": rng.choice([0, 0.3, 1]),
            "flush_interval": rng.choice([0, "auto", 0.25]),
            "compression": rng.choice(["none", "none", "gzip", "zstd"]),
            "buffer_size": rng.choice([1000, "16MB"]),
            "max_size": rng.choice([3000, "5GB", "5GB"]),
            "mode": rng.choice(["always_on", "always_on", "error"]),
            "when_store_fails": rng.choice(["send", "send", "send", "block"]),
            "ordering": rng.choice(["strict"] * 4 + ["oldest_first", "newest_first"]),
        }
        self.source, self.blocks = {"type": "http"}, False
        if depth == 3:
            self.queue["mode"] = rng.choice(["always_on", "error", "backpressure"])
            self.queue |= rng.choice(
                [{}, {}, {}, {"when_full": "drop_oldest"}, {"when_full": "drop_new"}, {"max_age": 30}]
            )
            self.queue["backpressure_after"] = 2
            self.source |= rng.choice([{}, {}, {"queue": {"mode": "smart"}}, {"queue": {}}])
            if "queue" in self.source and rng.random() < 0.3:
                self.source["queue"]["strict_ordering"], self.blocks = rng.random() < 0.3, True
        self.prefetch = rng.choice([0, 3000, PREFETCH_SIZE])  # With little, these small backlogs behave as large ones.
        self.batch = rng.choice([3, 20, 10_000])
        world.backend.page_size, world.backend.remote = rng.choice([4, 1000, 1000]), rng.random() < 0.6
        world.receiver.latency, world.receiver.timeout = rng.choice([0.01, 0.1]), 3
        self.concurrency, self.latency = 8, world.receiver.latency
        if rng.random() < 0.4:
            self.make_backlogs_worth_sharing()
        world.receiver.refuses = lambda event: event.endswith(b"!")
        self.oddities = Oddities(world.receiver, rng, may_repeat=depth >= 2)
        world.short_reads = world.last_write_at = world.slow_until = 0
        world.late_keys, world.landed_late = set(), {}  # When each event landed, if a late write put it in the store.
        self.side = world.new_backend("memory://side")
        self.sent = {}  # Each event, with the process that it was sent to.
        self.clearable = set()  # The events that an operator has asked to clear.
        self.cleared_at = {}  # For each of those, when the command returned.
        self.healed = self.had_bad_sender = False
        self._numbers = itertools.count()
        self._names_in_use = {}
        self._errands = []
        self.removers = set()  # The processes that have had their destination taken away.
        self._options, self._reloading = {}, set()
        self.receiver_starts = rng.choice(["up", "down"])
        self.blocks_an_index = self.batch != 20 and self.queue["commit_interval"] != 0.3
        vars(self).update(focus)  # A test may fix any of the choices above.
        self.blocks_an_index &= not self.is_strict
        world.receiver.blocks_target = has_blocked_index if self.blocks_an_index else None

    def make_backlogs_worth_sharing(self):
        """Have a slow receiver and bursts of many segments, so that owners lend ranges and give lanes away."""
        self.actions += ["burst"] * 3 + ["start"] * 2
        self.batch, self.concurrency, self.latency = 3, self.rng.choice([1, 1, 2]), 0.5
        self.queue |= {"segment_size": 200, "max_size": self.rng.choice([6000, "5GB", "5GB"])}
        self.queue["ordering"] = self.rng.choice(["strict", "oldest_first", "oldest_first", "newest_first"])

    @property
    def is_strict(self):
        return self.blocks or self.queue.get("ordering", "strict") == "strict"

    @property
    def running(self):
        return [
            x
            for x in self._names_in_use.values()
            if x.relay and x.relay.is_started and not x.killed and not x.node.shutdown
        ]

    async def run(self):
        self.world.receiver.mode, self.world.receiver.latency = self.receiver_starts, self.latency
        for _ in range(self.rng.randint(1, 3)):
            self._errand(self.start())
        for _ in range(self.rng.randint(6, 16)):
            await asyncio.sleep(self.rng.choice([0.05, 0.5, 2, 4, 9]))
            self._errand(getattr(self, self.rng.choice(self.actions))())
            self.world.check_for_bugs()
        await self.heal()

    async def heal(self):
        world, self.healed = self.world, True
        world.receiver.mode = self.rng.choice(["up", "down"])
        while self._errands:
            await self._errands.pop()
        for process in world.processes:
            process.intercept = None
        world.receiver.mode, world.receiver.latency = "up", min(self.latency, 0.1)
        await asyncio.sleep(max(0, world.last_write_at - monotonic()))
        await write_window(world.store(), None)
        await resume_queue(world.store(), "out")
        await self._migrate(self.side, world.backend, world.process("mover"), passes=100)
        survivors = [x for x in self.running if not x.node.heartbeat.store_is_lost] if self.rng.random() < 0.5 else []
        last = survivors[0] if survivors else await self._new_process("last").start()
        if self.blocks_an_index and self.level in ("calm", "crashes") and not self.oddities.poison:
            await world.until(self._only_blocked_events_are_left, 4 * RECOVERY, step=2)
        world.receiver.blocks_target = None
        if self.had_bad_sender:
            await self._mend_senders()
        if self.oddities.poison and not self.is_strict:
            await world.until(self._only_poison_is_left, 4 * RECOVERY, step=2)
        self.oddities.poison = None
        await world.until(lambda: not world.keys("lanes/", "claims/"), 4 * RECOVERY, step=1)
        await asyncio.sleep(max(3, world.slow_until - monotonic()))  # A new write would wait behind a slow one.
        fresh = self._event(last, ending=b"")
        assert await last.send([fresh], timeout=2), "a fresh event was refused"
        await world.until(
            lambda: fresh in world.receiver.events and not world.keys("lanes/", "claims/"), 2 * RECOVERY, step=0.5
        )

    async def _mend_senders(self):
        """Good events must end every hold, also where refused ones fill the queues."""
        self.oddities.poison, deadline = None, monotonic() + 8 * RECOVERY
        while any(event.endswith(b"!") for queue in ("out", "source.web") for event in self.world.queued(queue)):
            assert monotonic() < deadline, "good events did not end the hold"
            await asyncio.gather(*(x.send([self._event(x, ending=b"")], timeout=2) for x in self.running))
            await asyncio.sleep(3)

    def _only_poison_is_left(self):
        """Whether every event in the destination's lanes that the receiver would take has arrived or been dropped."""
        arrived = set(self.world.receiver.events)
        left = [event for event in self.world.queued("out") if event not in arrived]
        return all(event.endswith((POISON, b"!")) for event in left)

    def _only_blocked_events_are_left(self):
        arrived = set(self.world.receiver.events)
        return all(has_blocked_index(x) or x.endswith(b"!") or x in arrived for x in self.world.queued("out"))

    async def start(self, name=None):
        names = {x.name for x in self._names_in_use.values() if not (x.killed or x.stopped)}
        free = [each for each in "abcde" if each not in names]
        if name or (free and len(names) < 3):
            process = self._new_process(name or self.rng.choice(free))
            process.intercept = Faults(self.world, process, self.store_faults, self.fault_rate)
            try:
                await process.start()
            except Error:
                process.kill()  # It exits, as a node that cannot open its store does.
            else:
                await asyncio.gather(*(self._load(process) for _ in range(self.rng.randint(1, 2))))

    async def write(self):
        """A program that only puts, so that another node must drain its lane."""
        process = self.world.process(f"w{len(self.world.processes)}")
        process.intercept = Faults(self.world, process, self.store_faults, self.fault_rate)
        try:
            await process.start_writer(commit_interval=self.queue["commit_interval"])
            for _ in range(self.rng.randint(1, 3)):
                for _ in range(self.rng.choice([1, 40])):
                    await process.put([self._event(process)])
                await asyncio.sleep(self.rng.choice([0.3, 2, 6]))
        except Error:
            process.kill()
        else:
            await process.stop()

    async def burst(self):
        process, self.world.receiver.mode = self._one(), "up"
        await process.send([self._event(process) for _ in range(self.rng.choice([80, 200]))], timeout=2)

    async def twin(self):
        await self.start(self._one().name)

    async def bad_sender(self):
        """So many refused events in a row that the destination is held."""
        process, self.had_bad_sender = self._one(), True
        for _ in range(self.rng.choice([11, 25])):
            await process.send([self._event(process, ending=b"!") for _ in range(10)], timeout=0.2)

    async def stop(self):
        await self._one().stop()

    async def kill(self):
        self._one().kill()

    async def crash_at_a_call(self):
        faults = self._one().intercept
        faults.crash_on, calls = self.rng.choice([("", 30), ("put", 10), ("delete", 2)])  # Deletes are the rare ones.
        faults.crash_in = self.rng.randrange(calls)

    async def pause(self):
        (process := self._one()).pause()
        await self._a_while()
        process.resume()

    async def partition(self):
        (process := self._one()).is_cut_off = True
        await self._a_while()
        process.is_cut_off = False

    async def outage(self):
        self.world.store_is_down = True
        await self._busy_while()
        self.world.store_is_down = False

    async def hang(self):
        self.world.store_hangs = True
        await self._busy_while()
        self.world.store_hangs = False
        self.world.slow_until = max(self.world.slow_until, monotonic() + 3)

    async def pause_queue(self):
        store, seconds = self.world.store(), self.rng.choice([None, 3, 15])
        await pause_queue(store, "out", seconds, "")
        await self._a_while()
        await resume_queue(store, "out")

    async def reload(self):
        """Change a node's settings, and perhaps take its destination away for a while, with senders at work."""
        process = self._one()
        if process in self._reloading:
            return
        self._reloading.add(process)
        options = self._options[process]
        out = options["out"] | {"batch": {"max_events": self.batch}, "concurrency": self.rng.choice([1, 2, 8])}
        self._errands.append(self.world.outside(self._send_steadily()))
        try:
            if self.rng.random() < 0.5:
                self.removers.add(process)
                await process.reload(**options | {"sources": {"web": None}, "destinations": {"spare": {}}})
                await self._a_while()
        finally:
            await process.reload(**options | {"out": out})
            self._reloading.remove(process)

    async def clock_jump(self):
        """Nodes never compare their own clocks, so the store's clock is the one that can do harm."""
        self.world.clock_offset += (jump := self.rng.choice([-300, -10, 10, 300]))
        await self._a_while()
        self.world.clock_offset -= self.rng.choice([0, jump])  # Some jumps are corrected, and some stay.

    async def fill(self):
        backend = self.world.backend
        backend.capacity = sum(len(x.body) for x in backend.objects.values()) + self.rng.choice([-500, 0, 1500])
        await self._a_while()
        backend.capacity = None

    async def maintenance(self):
        store = self.world.store()
        await write_window(store, Window(until=await store.now() + 30, allow_handoff=self.rng.random() < 0.5))

    async def clear(self):
        """An operator counts the backlog, thinks at the prompt while its owners pack and send, and says yes."""
        process = self.world.process("operator")
        process.intercept = Faults(self.world, process, self.store_faults, self.fault_rate)
        store = self.world.store(process)
        counted = await process.run(count_backlog(store, "out"))
        self.clearable.update(events := self.world.queued("out", Spans(x for lane in counted for x in lane.offsets)))
        await asyncio.sleep(self.rng.choice([0, 0, 1, 8]))
        await process.run(clear_backlog(store, counted, THRESHOLD))
        self.cleared_at = dict.fromkeys(events, monotonic()) | self.cleared_at

    async def receiver(self):
        self.world.receiver.mode = self.rng.choice(["up", "up", "down", "down", "hanging"])

    async def migrate(self):
        ways = [(self.world.backend, self.side), (self.side, self.world.backend)]

        async def one_way(source, target):
            process = self.world.process("mover")
            process.intercept = Faults(self.world, process, self.store_faults, self.fault_rate)
            process.intercept.crash_in = self.rng.choice([None, self.rng.randrange(80)])
            with contextlib.suppress(Error):
                await self._migrate(source, target, process, passes=4)

        await asyncio.gather(*(one_way(*way) for way in self.rng.sample(ways, self.rng.randint(1, 2))))

    async def _migrate(self, source, target, process, passes):
        async def work():
            copier = Copier(self.world.store(process, source), self.world.store(process, target), Inline())
            await ensure_store(copier.target)
            migration = Migration(copier)
            for _ in range(passes):
                await migration.move(found := await migration.look())
                if found.is_empty and self.healed:
                    return
                await asyncio.sleep(0.5)

        await process.run(work())

    def _new_process(self, name):
        node = {"on_shutdown": self.rng.choice(["handoff", "handoff", "keep"])}
        out = {"batch": {"max_events": self.batch}, "concurrency": self.concurrency}
        out |= {"on_backpressure": "block"} if self.blocks else {"queue": self.queue}
        store = {"required_at_start": self.rng.random() < 0.5}
        options = {"out": out, "node": node, "store": store, "sources": {"web": self.source}}
        self._options[process := self.world.process(name, **options)] = options
        self._names_in_use[len(self.world.processes)] = process
        return process

    def _one(self):
        if not (candidates := [process for process in self.running if not process.paused]):
            raise Error("no node is running")
        return self.rng.choice(candidates)

    def _errand(self, work):
        async def errand():
            with contextlib.suppress(Error):
                await work

        self._errands.append(self.world.outside(errand()))

    async def _a_while(self):
        await asyncio.sleep(self.rng.choice([1, 7, THRESHOLD - 1, RECOVERY + 10]))

    async def _busy_while(self):
        """Have several senders at once, so that writes are in flight when the store goes and when it is back."""
        senders = [self.world.outside(self._send_steadily()) for _ in range(self.rng.choice([0, 1, 3]))]
        await self._a_while()
        self._errands += senders

    async def _send_steadily(self):
        with contextlib.suppress(Error):
            process = self._one()
            for _ in range(12):
                await process.send([self._event(process) for _ in range(self.rng.choice([1, 2, 12]))], timeout=2)
                await asyncio.sleep(self.rng.choice([0, 0, 0.3, 4]))

    def _event(self, process, *, ending=None):
        event = b"%s-%d" % (process.name.encode(), next(self._numbers)) + self.rng.choice([b"", b"." * 60, b"\n\0"])
        if ending is None and self.rng.random() < 0.02:
            ending = self.rng.choice([b"!", POISON])
        event += ending or b""
        self.sent[event] = process
        return event

    async def _load(self, process):
        while process in self.running and not self.healed:
            for _ in range(self.rng.choice([1] * 12 + [3, 40])):  # A burst of small ones makes work for packing.
                await process.send([self._event(process) for _ in range(self.rng.choice([1, 1, 2, 12]))], timeout=2)
            await asyncio.sleep(self.rng.choice([0.3, 2, 6, 12, 20]))
