"""`history` against what really happened. In a calm run it is exact; in any run, what it states is true."""

import asyncio
import random

from sharedpq.base.tasks import monotonic
from sharedpq.base.threads import Inline
from sharedpq.format.names import parse_name
from sharedpq.format.segment import decode
from sharedpq.operations.accounting import read_accounts
from sharedpq.operations.status import read_status
from sharedpq.store.client import Store
from tests.support.world import HEARTBEAT, THRESHOLD

FROM_LANES = ("drop_oldest", "max_age", "max_attempts")


class Audit:
    """Sees every segment that lands. Its own reads take no time and no randomness, so they change no seed."""

    def __init__(self, scenario, seed):
        self.scenario, self.world = scenario, scenario.world
        self._segments, self._lease_names = {}, set()
        self._put, self.world.backend.put = self.world.backend.put, self.put
        self._store = Store(self.world.backend, Inline(), Inline(), random.Random(seed))
        self._midway = self.world.outside(self._look_after(random.Random(seed).uniform(3, 40)))

    def put(self, key, parts):
        is_late = key in self.world.late_keys and key not in self.world.backend.objects
        self._put(key, parts)
        if key.startswith("nodes/"):
            self._lease_names.add(key)
        if key.startswith("lanes/") and key.endswith(".seg"):
            body = self.world.backend.objects[key].body
            for block in decode(parse_name(key.rpartition("/")[2]), body).blocks if is_late else ():
                unsent = set(block.events()) - set(self.world.receiver.events)
                self.world.landed_late.update(dict.fromkeys(unsent, monotonic()))
            self._segments[key] = body

    async def close(self):
        """Check the fleet when it is idle, and again when it has stopped."""
        scenario, world = self.scenario, self.world
        self._midway.result() if self._midway.done() else self._midway.cancel()
        if scenario.level == "calm":
            await asyncio.sleep(HEARTBEAT + 0.1)
            self._equals_the_truth(await self._look())
        await asyncio.gather(*(process.stop() for process in scenario.running))
        out = await self._look()
        if scenario.level in ("calm", "crashes"):
            # Events that wait for a blocked index can leave more gaps than a lease has room to list.
            allowed = {"crash", "running", *["scattered"] * scenario.blocks_an_index}
            assert out.difference >= 0 and set(out.doubts) <= allowed, out
        if scenario.level == "calm":
            self._equals_the_truth(out)
            assert out.exact or any(process.killed for process in world.processes), out

    async def _look_after(self, delay):
        await asyncio.sleep(delay)
        await self._look()

    async def _look(self):
        found = await read_accounts(self._store, await read_status(self._store, "", THRESHOLD), THRESHOLD, None)
        for account in found.queues:
            self._bounds_hold(account)
            if account.exact and account.name == "out":
                self._exact_figures_hold(account)
        return next((account for account in found.queues if account.name == "out"), None)

    def _stored(self, queue):
        """Each event that has ever been in one of the queue's lanes, by its run and offset."""
        stored = {}
        for key, body in self._segments.items():
            if key.startswith(f"lanes/{queue}~"):
                for block in decode(parse_name(key.rpartition("/")[2]), body).blocks:
                    stored |= {(block.run, at): event for at, event in enumerate(block.events(), block.first)}
        return stored

    def _drops(self, queue):
        nodes = [process.node for process in self.world.processes if process.node]
        totals = [node.queues[queue].totals for node in nodes if queue in node.queues]
        totals += [node._closed[queue].totals for node in nodes if queue in node._closed]
        return [(reason, count.events) for each in totals for reason, count in each.dropped.items()]

    def _equals_the_truth(self, out):
        stored, arrived = set(self._stored("out").values()), set(self.world.receiver.events)
        dead = {event for _, event in self.world.dead_letters()}
        # A stop or a removal cuts a direct request off. Its events may have arrived, though their sender was refused.
        cutting = {process for process in self.world.processes if process.stopped} | self.scenario.removers
        unanswered = [x for x in arrived - stored - set(self.world.acknowledged) if self.scenario.sent[x] in cutting]
        cut_off = min(max(0, len(arrived) - out.delivered), len(unanswered))
        accepted, delivered = len(stored | arrived | dead) - cut_off, len(arrived) - cut_off
        truth = accepted, delivered, len(dead), len(stored - arrived - dead), 0, 0, 0, 0
        said = out.accepted, out.delivered, out.dead, out.cleared, out.queued, out.dropped, out.damaged, out.difference
        assert said == truth, f"history says {said}, and the truth is {truth}"

    def _bounds_hold(self, account):
        scenario, world, stored = self.scenario, self.world, self._stored(account.name)
        drops = self._drops(account.name)
        at_intake = sum(events for reason, events in drops if reason not in FROM_LANES)
        letters = [event for _, event in world.dead_letters()]
        if account.name != "out":
            most_accepted, most_delivered = len(stored), len(stored)
        elif "queue" in scenario.source:  # A source's queue may hand the same event on more than once.
            most_delivered = len(world.receiver.arrivals)
            most_accepted = len(stored) + most_delivered + len(letters)
        else:
            arrived = set(world.receiver.events)
            most_accepted, most_delivered = len({*stored.values(), *arrived, *letters}), len(arrived)
        if account.accepted_by_offsets:  # It says that these count a write again that landed and was repeated.
            most_accepted += min(account.accepted_by_offsets, len(stored) - len(set(stored.values())))
        away = account.dead if "migrate" in scenario.actions else 0  # Dead letters may be in the other store.
        assert account.accepted_at_least <= most_accepted + at_intake + away, (account, most_accepted, at_intake)
        assert account.delivered_at_least <= most_delivered, (account, most_delivered)
        assert account.dropped <= sum(events for _, events in drops) and not account.damaged, account
        assert account.name == "out" or not account.cleared, account
        assert account.difference == account.incoming - account.outgoing
        assert account.exact == (not account.doubts) and not (account.exact and account.difference), account
        if not {"scattered", "no_offsets"} & set(account.doubts):
            twice = account.delivered - account.delivered_at_least if "late_write" in account.doubts else 0
            assert account.difference >= -twice, f"more came out than went in: {account}"

    def _exact_figures_hold(self, out):
        """A receiver may have kept an event without saying so, which may then be cleared or dropped."""
        world = self.world
        if self._a_record_found_no_room() or self._a_node_died_before_joining():
            return
        queued, arrived = set(world.queued("out")), set(world.receiver.events)
        if "queue" not in self.scenario.source:
            acknowledged = set(world.acknowledged)
            gone = acknowledged - arrived - queued
            assert out.accepted >= len(acknowledged) and out.queued == len(queued), out
            assert out.delivered >= len(acknowledged & arrived - queued) - out.dropped - out.cleared, out
            assert out.dead + out.dropped + out.cleared >= len(gone), out

    def _a_node_died_before_joining(self):
        """One that started in an outage may pass events through, and be killed before it has written anything."""
        names = " ".join(self._lease_names)
        return any(x.killed and x.node and x.node.context.run not in names for x in self.world.processes)

    def _a_record_found_no_room(self):
        """Nothing can show that a run existed, if it left neither a record nor a segment."""
        records = " ".join(self.world.keys("history/", "nodes/"))
        runs = [process.node.context.run for process in self.world.processes if process.node]
        return "fill" in self.scenario.actions and any(run not in records for run in runs)
