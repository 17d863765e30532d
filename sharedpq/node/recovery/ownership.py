"""Which lanes this node drains, worked out afresh from the claims each time that they are read."""

import logging
from collections.abc import Callable, Iterable, Mapping

from sharedpq.base.errors import StoreUnavailable
from sharedpq.base.tasks import monotonic
from sharedpq.fleet.claims import CLAIMS, CONFIRM_SECONDS, delete_claims, parse_claims
from sharedpq.fleet.lease_watch import LeaseWatch
from sharedpq.fleet.leases import read_leases
from sharedpq.fleet.loans import parse_loans
from sharedpq.fleet.maintenance import read_window
from sharedpq.fleet.pauses import parse_pauses
from sharedpq.node.duplicate_runs import DuplicateRuns
from sharedpq.node.recovery.adoption import Adoption
from sharedpq.node.recovery.decisions import Grounds, WithoutClaim, is_abandoned, is_in_good_hands, lanes_to_adopt
from sharedpq.node.recovery.pause_book import PauseBook
from sharedpq.node.sharing.loan_book import LoanBook
from sharedpq.queue.context import Context
from sharedpq.queue.lane.role import LaneRole, own_role
from sharedpq.queue.queue import Queue
from sharedpq.store.client import Store
from sharedpq.store.contract import NoSpace
from sharedpq_scanner.absence import LIVE_BEATS, Run, acting_runs
from sharedpq_scanner.ownership import Claim, LaneId, highest_claims

log = logging.getLogger("sharedpq")


class LaneOwnership:
    """Another node's lane is not ours, offered or adopted.

    It is offered when a claim for this node is first seen, and adopted if that claim is still the highest a second
    later. This class also sets the role of each own lane, has lanes honour their loans, and renews the send permit.
    """

    def __init__(
        self,
        context: Context,
        store: Store,
        queues: Mapping[str, Queue],
        pauses: PauseBook,
        request_scan: Callable[[], None],
        *,
        adopts: bool,
    ) -> None:
        self.adoptions: dict[LaneId, Adoption] = {}
        self.claims: dict[LaneId, Claim] = {}  # Each lane's highest, in the whole fleet.
        self.loans = LoanBook(context, store)
        self._pauses = pauses
        self.duplicates = DuplicateRuns(context, store)
        self._context, self._store, self._queues, self._adopts = context, store, queues, adopts
        self._request_scan = request_scan
        self._unclaimed: dict[LaneId, WithoutClaim] = {}
        self._offered: dict[Grounds, float] = {}  # When each was first seen.
        self._reported: set[Claim] = set()  # Those on our own lanes whose late adopter we have asked a scan about.
        self._is_first_reading = True
        # Leases cost a request each, so only those of the nodes that matter are read, and not at every reading.
        self._runs: dict[str, Run] = {}
        self._runs_of: set[str] = set()  # The nodes that were asked about. One with no lease is not in `_runs`.
        self._watch = LeaseWatch()
        self._runs_at = 0.0  # On the store's clock.
        self._runs_due = self._duplicates_due = float("-inf")

    @property
    def confirm_at(self) -> float | None:
        """When the claims must be read again to confirm an offer, if there is one."""
        return min(self._offered.values()) + CONFIRM_SECONDS if self._offered else None

    @property
    def unclaimed_lanes(self) -> set[LaneId]:
        return set(self._unclaimed)

    def take_without_claim(self, chosen: Iterable[WithoutClaim]) -> None:
        self._unclaimed |= {grounds.lane: grounds for grounds in chosen}

    def expire_leases(self) -> None:
        """Make the next reading fetch the leases afresh."""
        self._runs_due = float("-inf")

    def withdraw_offers(self) -> None:
        self._offered.clear()

    def end_adoption(self, lane: LaneId) -> None:
        del self.adoptions[lane]
        self._unclaimed.pop(lane, None)

    async def reconcile(self) -> list[LaneId]:
        """Read the claims, give every lane its role, and return the lanes whose adoption begins now."""
        started, is_first = monotonic(), self._is_first_reading
        self._is_first_reading = False
        names = await self._store.names(CLAIMS)
        claims, loans = parse_claims(names), parse_loans(names)
        await self._pauses.update(parse_pauses(names))
        highest = highest_claims(claims)
        self._unclaimed = {lane: why for lane, why in self._unclaimed.items() if highest.get(lane) == why.previous}
        adopting = [name for name in self._queues if self._adopts and self._consumes(name)]
        to_adopt = lanes_to_adopt(self._context.node, adopting, highest, self._unclaimed)
        # These are our own lanes, which another node was given while we were away, or because we only write them.
        own = [claim for queue in self._queues.values() if (claim := highest.get(queue.own.id))]
        await self._read_runs({lane.node for lane in to_adopt} | {claim.owner for claim in own})
        for claim in own:
            if not is_in_good_hands(claim, self._runs.get(claim.owner), self._runs_at):
                if self._queues[claim.lane.queue].consuming or await self._is_void(claim):
                    await self._take_back(claim, claims)
                elif claim not in self._reported:
                    self._request_scan()  # The adopter is late, so a scan may move the lane on.
                del highest[claim.lane]
        self._reported = {claim for claim in own if claim.lane not in highest}
        unclaimed = {queue.own.id for queue in self._queues.values()} - highest.keys()
        await self.loans.update(loans, started, unclaimed | to_adopt.keys())

        # Nothing waits from here on, so no lane is sent from before it honours its loans.
        self.claims = highest
        self._renew_permit(started)
        begun = self._update_adoptions(to_adopt, started)
        for queue in self._queues.values():
            self._apply_own_role(queue, highest.get(queue.own.id), is_first=is_first)
            for lane in queue.lanes.values():
                if lane is queue.own or lane.is_owned:
                    self.loans.apply_to(lane)
        self._context.write_gate.changed.notify()  # A relay that is starting waits for the first reading.
        return begun

    def role_in_own_lane(self, queue: Queue, claim: Claim | None) -> LaneRole:
        consumes, has_duplicate = self._consumes(queue.name), bool(self.duplicates.live)
        return own_role(consumes=consumes, is_claimed=claim is not None, has_duplicate=has_duplicate)

    def _consumes(self, name: str) -> bool:
        return self._queues[name].consuming and not self.duplicates.yields(name)

    async def _read_runs(self, nodes: set[str]) -> None:
        """Bring these nodes' leases up to date, and now and then look for duplicates of this node."""
        context, started = self._context, monotonic()
        is_stale = nodes - self._runs_of or (nodes and started >= self._runs_due)
        if not (is_stale or started >= self._duplicates_due):
            self._runs_of &= nodes
            return
        now = await self._store.now()
        leases = await read_leases(self._store, context.threshold, nodes | {context.node}, watch=self._watch)
        self._runs, self._runs_of, self._runs_at = acting_runs((x.run for x in leases), now), nodes, now
        self._runs_due = started + context.heartbeat * 0.9
        try:
            await self.duplicates.update(leases, now)
        except NoSpace:
            log.debug("no room to move an earlier run's totals to the history")
        look_often = self.duplicates.others or not self._store.remote
        self._duplicates_due = self._runs_due if look_often else started + context.scan_interval

    async def _is_void(self, claim: Claim) -> bool:
        """Whether to delete the claim on a lane that we only write. While it stays, we still pack and expire.

        An adopter that restarts during maintenance needs its claim, since no scan would give it a new one.
        """
        if not is_abandoned(claim, self._runs.get(claim.owner), self._runs_at):
            return False
        try:
            window = await read_window(self._store)
        except StoreUnavailable:
            return False
        return not (window and window.is_active(self._runs_at))

    async def _take_back(self, claim: Claim, claims: list[Claim]) -> None:
        await delete_claims(self._store, claims, claim)
        self.expire_leases()  # The same node may start again, and be given a new claim.
        if not self._queues[claim.lane.queue].consuming:
            self._request_scan()
        log.info(
            "took our backlog in queue %s back from node %s, which is not draining it", claim.lane.queue, claim.owner
        )

    def _renew_permit(self, listed_at: float) -> None:
        permit = self._context.send_permit
        if permit.had_lapsed_by(listed_at):
            # We were paused or cut off, and any lane may have been adopted, drained and released meanwhile.
            for queue in self._queues.values():
                for lane in queue.lanes.values():
                    lane.listing.start_over()
        permit.renew(listed_at + LIVE_BEATS * self._context.heartbeat)

    def _update_adoptions(self, to_adopt: Mapping[LaneId, Grounds], listed_at: float) -> list[LaneId]:
        for lane, adoption in self.adoptions.items():
            if lane not in to_adopt:
                adoption.lose()
        offered, self._offered, begun = self._offered, {}, []
        for lane, grounds in to_adopt.items():
            if lane not in self.adoptions:
                if listed_at < offered.get(grounds, listed_at) + CONFIRM_SECONDS:
                    self._offered[grounds] = offered.get(grounds, monotonic())
                    continue
                self.adoptions[lane] = Adoption(self._context, self._queues[lane.queue], grounds)
                begun.append(lane)
            self.adoptions[lane].update(grounds, self._runs.get(lane.node), self._runs_at)
        return begun

    def _apply_own_role(self, queue: Queue, claim: Claim | None, *, is_first: bool) -> None:
        lane, role = queue.own, self.role_in_own_lane(queue, claim)
        is_gained = (role.drains and not lane.draining) or (role.maintains and not lane.role.maintains)
        if is_gained and lane.listing.is_complete and not is_first:
            lane.listing.start_over()  # Another node may have drained it since it was listed.
        if lane.draining and claim:
            log.info("node %s drains our backlog in queue %s for now", claim.owner, queue.name)
        lane.set_role(role)
        queue.outage.note_claims_read()
        queue.changed.notify()  # Its consumer may have been waiting for the permit.
