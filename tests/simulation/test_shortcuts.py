"""The simulation can fail: each tempting shortcut is wrapped around a real method, and some seed must catch it."""

import pytest

from sharedpq.migration.copying import Copier
from sharedpq.node.recovery.ownership import LaneOwnership
from sharedpq.queue.ids import Counter, Ids
from sharedpq.queue.lane.index import LaneIndex
from sharedpq.queue.lane.lane import Lane
from sharedpq.queue.lane.reader import Reader
from sharedpq.queue.outage import Outage
from sharedpq.queue.writer import Writer
from sharedpq.relay.delivery import destination
from sharedpq.relay.delivery.judge import Judge
from sharedpq.store.client import Store
from tests.simulation.run import simulate

LOST, STUCK = "lost", "not within"


def focus(actions, store_faults):
    choices = {"actions": actions.split(), "store_faults": store_faults, "fault_rate": 0.3, "receiver_starts": "down"}
    queue = {"commit_interval": 1, "buffer_size": 1000}
    return {"level": "havoc", "queue": queue, "source": {"type": "http"}, "blocks": False, "prefetch": 0, **choices}


def with_loans(level, actions):
    queue = {"ordering": "oldest_first", "segment_size": 200, "commit_interval": 1}
    slow = {"latency": 0.5, "batch": 3, "concurrency": 1}
    return {"level": level, "queue": queue, "actions": actions.split(), "store_faults": [], "blocks": False, **slow}


def in_outages():
    actions, queue = ["outage", "hang", "receiver"], {"commit_interval": 1}
    return {"level": "faults", "queue": queue, "actions": actions, "store_faults": [], "batch": 3, "latency": 0.5}


# Each takes the real method, and then that method's own arguments.


def finish_all_up_to_here(real, index, span):
    return real(index, span._replace(first=0))


async def wipe_the_folder(real, store, folder, before, *, remove=False):
    if remove:
        await store.delete([f"{folder}/{name}" for name in await store.names(folder)])
    await real(store, folder, before, remove=remove)


async def delete_pieces_first(real, lane, pieces, blocks):
    await lane._delete(pieces)
    await real(lane, pieces, blocks)


def remember_the_claim(real, ownership, queue, claim):
    queue.given_up = claim or getattr(queue, "given_up", None)
    return real(ownership, queue, queue.given_up)


def finish_what_vanished(real, reader, segment):
    reader._index.finish(segment.span)


def finish_what_is_lent(real, lane, tag, lent):
    real(lane, tag, lent)
    lane.finish(lent.span)


def keep_the_tag(real, copier, blocks, sources):
    return real(copier, blocks, sources)._replace(tag=sources[0].segment.tag)


def keep_the_size(real, judge, request, failure, started, *, blamed):
    pass


async def do_not_wait(real, writer, segments, deadline):
    pass


# The method, what is wrapped around it, the failure, and the faults that the search dwells on.
def trust_the_given_up_write(real, outage, blocks, span):
    return []


def pass_the_backlog_by(real, policy, now):
    return real(policy, now._replace(has_older_events=now.has_older_events and not now.is_passing))


def count_afresh(real, ids, queue, series):
    return Counter()


SHORTCUTS = {
    "a watermark cursor": (
        (LaneIndex, "finish", finish_all_up_to_here),
        LOST,
        focus("stop start receiver", ["partial listing"]),
    ),
    "wiping a lane's prefix when done": (
        (Store, "tidy", wipe_the_folder),
        LOST,
        focus("stop start", ["partial listing"]),
    ),
    "deleting pieces before the packed segment is durable": (
        (Lane, "replace_pieces", delete_pieces_first),
        LOST,
        focus("crash_at_a_call start", []),
    ),
    "giving a lane up for good after seeing a claim": (
        (LaneOwnership, "role_in_own_lane", remember_the_claim),
        STUCK,
        {"level": "faults"},
    ),
    "taking a vanished segment for delivered": (
        (Reader, "note_missing", finish_what_vanished),
        LOST,
        focus("migrate pause", ["stale listing"]),
    ),
    "counting a lent range as finished": (
        (Lane, "honour_loan", finish_what_is_lent),
        LOST,
        with_loans("crashes", "burst start stop kill"),
    ),
    "migrating under the same name": (
        (Copier, "name_copy", keep_the_tag),
        LOST,
        focus("migrate stop", ["repeated write"]),
    ),
    "never making a failing request smaller": (
        (Judge, "note_failure", keep_the_size),
        STUCK,
        {"level": "calm", "receiver_starts": "down"},
    ),
    "trusting that a write which was given up has landed": (
        (Outage, "not_stored", trust_the_given_up_write),
        LOST,
        in_outages(),
    ),
    "passing events through before the backlog in memory": (
        (destination, "choose", pass_the_backlog_by),
        "overtook",
        in_outages(),
    ),
    "counting offsets from 0 after a reload": (
        (Ids, "counter", count_afresh),
        "means two events",
        {"level": "calm", "actions": ["reload", "write", "receiver"]},
    ),
    "acknowledging before the write": ((Writer, "wait", do_not_wait), LOST, {"level": "faults"}),
}
# Few seeds catch these, so the search begins at one that is known to.
FIRST_SEEDS = {
    "deleting pieces before the packed segment is durable": 74,
    "giving a lane up for good after seeing a claim": 22,
    "taking a vanished segment for delivered": 8,
    "passing events through before the backlog in memory": 5,
    "counting offsets from 0 after a reload": 6,
}


@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_shortcut_is_caught(monkeypatch, name):
    (owner, method, shortcut), failure, choices = SHORTCUTS[name]
    real = getattr(owner, method)
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, lambda *arguments, **options: shortcut(real, *arguments, **options))
        for seed in range(FIRST_SEEDS.get(name, 0), 600):
            try:
                simulate(seed, **choices)
            except AssertionError as error:
                if failure in str(error):
                    print(error)
                    break
        else:
            pytest.fail("no seed caught it")
    simulate(seed, **choices)  # The real code passes the very same seed.
