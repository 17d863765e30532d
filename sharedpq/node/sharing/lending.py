"""The owner's side of loans: lending to nodes that are short of work, and ending loans that nobody drains."""

import logging
from collections import defaultdict

from sharedpq.base.tasks import Cooldown, each
from sharedpq.base.units import plural
from sharedpq.fleet.leases import SharingReport
from sharedpq.fleet.loans import delete_loans
from sharedpq.node.sharing.borrowing import MAX_LOANS
from sharedpq.node.sharing.loan_book import LoanBook
from sharedpq.node.sharing.peers import Sample
from sharedpq.queue.context import Context
from sharedpq.queue.lane.lane import Lane
from sharedpq.queue.queue import Queue
from sharedpq_scanner.absence import Run
from sharedpq_scanner.ownership import Loan
from sharedpq_scanner.sharing import Worker, share_out

log = logging.getLogger("sharedpq")
MAX_BORROWERS = 256  # Each costs its owner a lease to read and a loan to write at every heartbeat.
LOANS_AT_ONCE = 3  # For one borrower. A loan ends early where its lane's run ends, or where another loan begins.


def owned_lanes(queue: Queue) -> list[Lane]:
    return [lane for lane in queue.lanes.values() if lane.is_owned]


def as_owner(node: str, queue: Queue, speed: float) -> Worker:
    return Worker(node, speed, sum(lane.index.size for lane in owned_lanes(queue) if lane.draining))


class Lending:
    def __init__(self, context: Context, book: LoanBook) -> None:
        self._context, self._book = context, book
        self._notices = Cooldown()

    def loans_of(self, queue: Queue) -> list[Loan]:
        lanes = {lane.id for lane in owned_lanes(queue)}
        return [loan for loan in self._book.terms if loan.lane in lanes]

    async def end_void(self, loans: list[Loan], sample: Sample) -> bool:
        """Delete those of the loans whose borrower is late, gone or in another run. Return whether there were any."""
        void = [loan for loan in loans if not self._is_served(loan, sample)]
        await delete_loans(self._context.store, void)
        for borrower, queue in sorted({(loan.borrower, loan.lane.queue) for loan in void}):
            log.info("ended our loans in queue %s to node %s, which is not draining them", queue, borrower)
        return bool(void)

    async def lend(self, queue: Queue, speed: float, sample: Sample) -> None:
        context, book = self._context, self._book
        loans: dict[str, list[Loan]] = defaultdict(list)
        for loan in book.loans:
            if loan.lane.queue == queue.name:
                loans[loan.borrower].append(loan)
        others = [
            worker
            for run, report in sample.willing(queue.name)
            if (worker := self._as_borrower(run, report, loans[run.node], speed, sample.now))
        ]
        owner = as_owner(context.node, queue, speed)
        shares = share_out(owner, others[:MAX_BORROWERS], context.heartbeat)
        # The owner serves its lanes in turn, so it keeps a part of the head of each.
        kept = {lane: shares.kept * lane.index.size // max(1, round(owner.load)) for lane in owned_lanes(queue)}

        async def lend_to(node: str) -> bool:
            room = min(LOANS_AT_ONCE, MAX_LOANS - len(loans[node]))
            return await self._lend_to(queue, sample.runs[node], shares.lent[node], kept, room)

        if (count := sum(await each(shares.lent, lend_to))) and self._notices.allows(queue.name):
            fields = {"event": "loan", "queue": queue.name}
            log.info("lending part of the backlog in queue %s to %s", queue.name, plural(count, "node"), extra=fields)

    async def _lend_to(self, queue: Queue, borrower: Run, size: int, kept: dict[Lane, int], room: int) -> bool:
        """Lend about `size` bytes in at most `room` loans, the oldest first. Return whether any was made."""
        made = 0
        for lane in sorted(kept, key=lambda lane: lane.index.backlog().oldest or 0):
            # The lane's writer would take a claim on it back, and so needs no loan.
            while size > 0 and made < room and lane.id.node != borrower.node and queue.is_sending:
                if not (loan := await self._book.lend(lane, borrower.node, borrower.id, kept[lane], size)):
                    break
                made, size = made + 1, size - self._book.terms[loan].backlog.bytes
                await self._book.publish(lane, loan)
        return made > 0

    def _is_served(self, loan: Loan, sample: Sample) -> bool:
        run, terms = sample.runs.get(loan.borrower), self._book.terms.get(loan)
        if terms is None or loan.borrower == self._context.node:
            return True  # It has ended meanwhile, or this node borrowed it before it came to own the lane.
        return run is not None and run.id == terms.borrower_run and run.serves_loans(loan.lane.queue, sample.now)

    def _as_borrower(
        self, run: Run, report: SharingReport, loans: list[Loan], speed: float, now: float
    ) -> Worker | None:
        """Return None if it does not borrow, or if another owner has just lent it an amount that we do not know."""
        unreported = [self._book.terms.get(loan) for loan in loans if loan.tag not in report.loans]
        if not (report.borrows and all(unreported)):
            return None
        # Only a node that is known to be making progress is taken to have made more since it wrote its lease.
        left = max(0.0, report.pending - max(0.0, report.speed) * max(0.0, now - run.written_at))
        load = left + sum(terms.backlog.bytes for terms in unreported if terms)
        return Worker(run.node, report.speed if report.speed > 0 else speed, load)
