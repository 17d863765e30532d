"""One queue's account, from the records of its runs and the offsets that are in its lanes. No I/O.

The runs' counts are the base. Their offsets correct those: an event that several runs finished gets one fate, and
an event that is in no run's count of accepted ones is added. What that cannot explain stays in `difference`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import msgspec

from sharedpq.fleet.history import Entry
from sharedpq.format.names import Span
from sharedpq.format.spans import Spans
from sharedpq.queue.offsets import Offsets, Ranges
from sharedpq.queue.totals import Totals

# All that such a node stores is replayed, even if it crashed before it could say so, or is of release 1.
REPLAY_NODE = re.compile(r"replay-.*-[0-9a-f]{8}")


class Doubt(StrEnum):
    """Why an account is not exact."""

    RUNNING = "running"
    CRASH = "crash"
    UNREADABLE = "unreadable"
    PERIOD = "period"
    UNRECORDED = "unrecorded"
    LATE_WRITE = "late_write"
    # The rest are given only where they may have changed a figure.
    MIGRATION = "migration"
    NO_OFFSETS = "no_offsets"
    SCATTERED = "scattered"
    UNEXPLAINED = "unexplained"


class Account(msgspec.Struct):
    """One queue, in events."""

    name: str
    accepted: int = 0
    delivered: int = 0
    dropped: int = 0
    dropped_by_reason: dict[str, int] = {}
    dead: int = 0  # Made dead letters, whether or not they were replayed or cleared since.
    damaged: int = 0  # Queued events and dead letters that cannot be read.
    cleared: int = 0  # Queued events and dead letters that an operator destroyed.
    queued: int = 0  # Now.
    dead_letters: int = 0  # Now.
    approximate: bool = False  # A run crashed, so what it did after its last heartbeat is not counted.
    replayed: int = 0
    earlier: int = 0  # Accepted before the period, and queued or finished in it.
    dead_damaged: int = 0  # The part of `damaged` that is in `dead` too.
    dead_cleared: int = 0  # The same for `cleared`.
    counted_twice: int = 0  # Sent and still queued, or made dead letters when they had been sent before.
    incoming: int = 0  # Accepted, replayed and earlier.
    outgoing: int = 0  # Delivered, queued, dead, dropped, damaged and cleared, each event once.
    difference: int = 0  # Incoming less outgoing.
    exact: bool = False
    doubts: list[Doubt] = []
    accepted_at_least: int = 0
    delivered_at_least: int = 0
    accepted_by_offsets: int = 0  # The part of `accepted` that no run counted.
    repeated: int = 0  # Further deliveries of an event, which `delivered` leaves out.
    dropped_unsure: int = 0  # The part of `dropped` that another node may have delivered without saying so yet.
    damaged_segments: int = 0  # Now.


class RunRecord(NamedTuple):
    run: str
    node: str
    totals: Totals
    doubt: Doubt | None  # None if the run has ended and these are its last totals.

    @property
    def offsets(self) -> Offsets:
        return self.totals.offsets or Offsets()

    @property
    def taken_from_lanes(self) -> int:
        x = self.totals
        finished = x.delivered.events + x.dead.events + x.damaged.events + sum(y.events for y in x.dropped.values())
        return finished - (x.accepted.events - x.queued.events)

    @property
    def lacks_offsets(self) -> bool:
        """Release 1 records none, and leaves them out of a record that it moves to the history."""
        return self.totals.offsets is None and (self.totals.queued.events > 0 or self.taken_from_lanes > 0)

    @property
    def writers(self) -> set[str]:
        """The runs whose events it sent."""
        return set(self.offsets.sent.runs) if self.offsets.sent else set()

    @property
    def only_replays(self) -> bool:
        return bool(REPLAY_NODE.fullmatch(self.node)) and not self.totals.delivered.events


class Evidence(NamedTuple):
    """All that the store says about one queue."""

    runs: Sequence[RunRecord]
    entries: Sequence[Entry]  # Those that are not runs.
    queued: Spans
    doubts: set[Doubt]  # Those that hold whatever the figures are.
    is_migrated: bool
    first_run: str  # A run that sorts before this began before the period.


class Balance:
    """Gives each offset the first of these fates that it has: sent, damaged, queued, dropped, cleared.

    A superseded offset stands for an event that was counted in another way, so it begins as if it had been sent.
    """

    def __init__(self, name: str, evidence: Evidence) -> None:
        self._evidence, self._runs = evidence, evidence.runs
        self._doubts = evidence.doubts | {run.doubt for run in evidence.runs if run.doubt}
        self._superseded = Spans(span for run in evidence.runs for span in _spans(run.offsets.superseded))
        self._seen = Spans(self._superseded)  # The offsets that have a fate so far.
        self._name = name
        self._accepted = self._by_offsets = self._unconfirmed = self._replayed = self._earlier = 0
        self._delivered = self._repeated = self._unlisted = self._twice = 0
        self._damaged = self._dead_damaged = self._queued = self._cleared = self._unsure = 0
        self._dropped: dict[str, int] = {}
        self._count_sent()
        self._count_damaged_and_queued()
        self._count_dropped()
        self._cleared = sum(self._count_entry(entry, self._seen) for entry in self._entries("clear"))
        self._count_accepted()

    def account(self, dead_letters: int, damaged_segments: int) -> Account:
        dead, dropped = sum(run.totals.dead.events for run in self._runs), sum(self._dropped.values())
        dead_cleared = sum(entry.events for entry in self._entries("deadclear"))
        incoming = self._accepted + self._replayed + self._earlier
        outgoing = self._delivered + self._queued + dead + dropped + self._damaged + self._cleared - self._twice
        doubts = self._doubts | (self._explain_difference(incoming - outgoing) if incoming != outgoing else set())
        # Only a writer knows which of its writes it made again, and one that crashed may not have said.
        may_count_twice = Doubt.CRASH in doubts or outgoing > incoming
        copies = sum(run.offsets.copies for run in self._runs) if may_count_twice else 0
        return Account(
            self._name,
            self._accepted,
            self._delivered,
            dropped,
            {reason: events for reason, events in self._dropped.items() if events},
            dead,
            self._damaged + self._dead_damaged,
            self._cleared + dead_cleared,
            self._queued,
            dead_letters,
            approximate=Doubt.CRASH in doubts,
            replayed=self._replayed,
            earlier=self._earlier,
            dead_damaged=self._dead_damaged,
            dead_cleared=dead_cleared,
            counted_twice=self._twice,
            incoming=incoming,
            outgoing=outgoing,
            difference=incoming - outgoing,
            exact=not doubts,
            doubts=[doubt for doubt in Doubt if doubt in doubts],
            accepted_at_least=max(0, self._accepted - self._unconfirmed - min(copies, self._by_offsets)),
            delivered_at_least=max(0, self._delivered - self._unlisted - copies) if doubts else self._delivered,
            accepted_by_offsets=self._by_offsets,
            repeated=self._repeated,
            dropped_unsure=self._unsure,
            damaged_segments=damaged_segments,
        )

    def _explain_difference(self, difference: int) -> set[Doubt]:
        """With every run's last totals, a difference of zero shows that no event was counted twice."""
        causes = {
            Doubt.MIGRATION: self._evidence.is_migrated,
            # A move that fails in part leaves copies of events that are still in their old place too.
            Doubt.LATE_WRITE: difference < 0
            and any(run.offsets.failed for run in self._runs)
            and any(run.offsets.copies for run in self._runs),
            Doubt.NO_OFFSETS: any(run.lacks_offsets for run in self._runs)
            or any(entry.events and not entry.offsets for entry in self._entries("clear", "damage")),
            Doubt.SCATTERED: any(ranges.forgotten for ranges in self._all_ranges())
            or any(run.offsets.withheld for run in self._runs),
        }
        found = {doubt for doubt, holds in causes.items() if holds}
        return found if found or self._doubts else {Doubt.UNEXPLAINED}

    def _count_sent(self) -> None:
        delivered, repeated_by_others = Spans(self._superseded), 0
        for run in self._runs:
            sent, dead = run.offsets.sent or Ranges(), Spans(_spans(run.offsets.dead))
            repeats = _merge(delivered, (part for span in sent.spans() for part in dead.gaps(span)))
            self._twice += _merge(self._seen, sent.spans()) - repeats + run.offsets.dead_again
            self._repeated += repeats + max(0, sent.again - run.offsets.dead_again)
            self._delivered += run.totals.delivered.events
            self._unlisted += (
                max(0, run.taken_from_lanes) if run.lacks_offsets else sent.forgotten + run.offsets.withheld
            )
            repeated_by_others += repeats
        self._delivered -= self._repeated
        if repeated_by_others and any(run.offsets.dead and run.offsets.dead.forgotten for run in self._runs):
            self._doubts.add(Doubt.SCATTERED)  # Some of those repeats may have been dead letters.

    def _count_damaged_and_queued(self) -> None:
        sent, letters = Spans(self._seen), Spans()
        for run in self._runs:
            ranges = run.offsets.damaged or Ranges()
            self._damaged += run.totals.damaged.events - ranges.again - _merge(self._seen, ranges.spans())
        for entry in self._entries("damage"):
            if entry.of_dead_letters:
                self._dead_damaged += self._count_entry(entry, letters)
            else:
                self._damaged += self._count_entry(entry, self._seen)
        # A damaged segment keeps its name, and so all its offsets, until its sound events are delivered.
        queued = self._evidence.queued
        uncommitted = _overlap(sent, queued)
        self._queued = queued.events - _merge(self._seen, queued) + uncommitted
        self._twice += uncommitted

    def _count_dropped(self) -> None:
        in_doubt = sum(bool(run.doubt) for run in self._runs)
        for run in self._runs:
            may_be_sent = in_doubt > bool(run.doubt)  # Another run has not given its last totals.
            for reason, count in run.totals.dropped.items():
                events = count.events
                if own := run.offsets.dropped.get(reason):
                    events -= own.again + _merge(self._seen, own.spans())
                if shared := run.offsets.dropped_shared.get(reason):
                    events -= shared.again + (otherwise := _merge(self._seen, shared.spans()))
                    self._unsure += shared.events - otherwise if may_be_sent else shared.forgotten
                self._dropped[reason] = self._dropped.get(reason, 0) + events

    def _count_accepted(self) -> None:
        """Every offset that has a fate was stored, whether or not its writer lived to count it."""
        seen: dict[str, list[Span]] = {}
        for span in self._seen:
            seen.setdefault(span.run, []).extend(self._superseded.gaps(span))
        reached: dict[str, int] = {}
        for span in (*self._seen, *(x for entry in self._entries("adoption") for x in _spans(entry.offsets))):
            reached[span.run] = max(reached.get(span.run, 0), span.end)
        for run in self._runs:
            found, inferred, landed = _uncounted(run, seen.pop(run.run, []), reached.get(run.run, 0))
            if landed:
                self._doubts.add(Doubt.LATE_WRITE)
                self._unlisted += landed
            if run.only_replays:
                self._replayed += run.totals.accepted.events + found + inferred + landed
            else:
                self._replayed += run.totals.replayed
                self._accepted += run.totals.accepted.events - run.totals.replayed
                self._add_uncounted(found, inferred + landed)
        for writer, spans in seen.items():
            events = sum(span.events for span in spans)
            if writer < self._evidence.first_run:
                self._earlier += events
                self._doubts.add(Doubt.PERIOD)
            else:
                self._add_uncounted(0, events)  # They may have been replayed.
                self._doubts.add(Doubt.MIGRATION if self._evidence.is_migrated else Doubt.UNRECORDED)

    def _add_uncounted(self, found: int, inferred: int) -> None:
        self._accepted += found + inferred
        self._by_offsets += found + inferred
        self._unconfirmed += inferred

    @staticmethod
    def _count_entry(entry: Entry, seen: Spans) -> int:
        return entry.events - _merge(seen, _spans(entry.offsets))

    def _entries(self, *kinds: str) -> list[Entry]:
        return [entry for entry in self._evidence.entries if entry.kind in kinds]

    def _all_ranges(self) -> Iterator[Ranges]:
        for x in (run.offsets for run in self._runs):
            yield from filter(None, (x.failed, x.sent, x.damaged, *x.dropped.values(), *x.dropped_shared.values()))
        yield from (entry.offsets for entry in self._entries("clear", "damage") if entry.offsets)


def _uncounted(run: RunRecord, seen: list[Span], reached: int) -> tuple[int, int, int]:
    """Return how many more events the run stored than it counted: found, inferred, and landed.

    Those that it stored after its last heartbeat are found where they were seen. The others below the highest offset
    that was seen are inferred: a crashed run finished them, unless their writes failed. And a write that it took for
    failed may have landed, though its events may also have been sent again and counted.
    """
    offsets = run.offsets
    if run.lacks_offsets:
        end = run.totals.queued.events
        late, landed = max(0, sum(span.events for span in seen) - end), 0
    else:
        end = offsets.end
        late = sum(max(0, span.end - max(span.first, end)) for span in seen)
        landed = _overlap(Spans(seen), _spans(offsets.failed))
    if not run.doubt:
        return 0, 0, late + landed
    return late, max(0, reached - end - late) if run.doubt is Doubt.CRASH else 0, landed


def _spans(ranges: Ranges | None) -> Iterable[Span]:
    return ranges.spans() if ranges else ()


def _overlap(known: Spans, spans: Iterable[Span]) -> int:
    return sum(span.events - sum(gap.events for gap in known.gaps(span)) for span in spans)


def _merge(known: Spans, spans: Iterable[Span]) -> int:
    """Add the spans, and return how many of their offsets were known already."""
    overlap = 0
    for span in spans:
        overlap += _overlap(known, [span])
        known.add(span)
    return overlap
