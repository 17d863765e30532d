"""Programs that use the library share backlogs, each in its own process."""

import pytest

from tests.support.processes import wait_until

pytestmark = pytest.mark.slow
OPEN = """
import sys, time, sharedpq, sharedpq.aio
url, name = sys.argv[1:3]
options = dict(node=name, heartbeat_interval=0.3, scan_interval=0.5, threshold="20m", min_free_space=0)
"""
LEAVE_BACKLOG = """
with sharedpq.open(url, **options) as node:
    node.queue("events", segment_size=100).put_many(f"{name}-{number:04d}" for number in range(int(sys.argv[3])))
"""
KEEP_PUTTING = """
import itertools
with sharedpq.open(url, **options) as node:
    for number in itertools.count():
        node.queue("events").put(f"{name}-{number}")
        time.sleep(0.1)
"""
GET = """
with sharedpq.open(url, **options) as node:
    queue = node.queue("events", ordering=sys.argv[3])
    while True:
        with queue.get(10) as batch:
            time.sleep(0.05)
            print(*(event.data.decode() for event in batch), flush=True)
"""
GET_WITH_ASYNCIO = """
import asyncio
async def main():
    async with sharedpq.aio.open(url, **options) as node:
        queue = node.queue("events", ordering=sys.argv[3])
        while True:
            async with await queue.get(10) as batch:
                await asyncio.sleep(0.05)
                print(*(event.data.decode() for event in batch), flush=True)
asyncio.run(main())
"""


def got(process):
    return process.stdout.rpartition("\n")[0].split()


def owners(fleet):
    """Return each claimed lane's owner. A later claim sorts after an earlier one."""
    claims = [key.split("~") for key in fleet.keys("claims") if key.startswith("events~")]
    return {claim[1]: claim[3] for claim in claims if len(claim) == 4}


def test_blocking_and_asyncio_consumers_share_one_lane_and_repeat_nothing(local_fleet, processes):
    url, count = local_fleet.store_url, 1500
    # With two of each kind, one of each is a borrower, whichever adopts the lane.
    programs = [GET, GET_WITH_ASYNCIO] * 2
    consumers = [processes.python(OPEN + code, url, f"c{n}", "oldest_first") for n, code in enumerate(programs)]
    wait_until(lambda: len(local_fleet.keys("nodes")) == len(consumers), "every consumer's lease")
    assert processes.python(OPEN + LEAVE_BACKLOG, url, "gone", count).wait() == 0
    local_fleet.wait_until_drained()
    assert sorted(event for x in consumers for event in got(x)) == [f"gone-{n:04d}" for n in range(count)]
    assert all(map(got, consumers))


def test_four_producers_lanes_end_up_on_four_consumers_and_leave_a_killed_one_long_before_its_threshold(
    local_fleet, processes
):
    def consume(name):
        return processes.python(OPEN + GET, local_fleet.store_url, name, "strict")

    consumers = {"c0": consume("c0")}
    for number in range(4):
        processes.python(OPEN + KEEP_PUTTING, local_fleet.store_url, f"p{number}")
    wait_until(lambda: len({event[:2] for event in got(consumers["c0"])}) == 4, "one consumer to have every lane")
    consumers |= {name: consume(name) for name in ("c1", "c2", "c3")}
    wait_until(lambda: len(set(owners(local_fleet).values())) == 4 and all(map(got, consumers.values())), "a lane each")

    lane = got(victim := consumers.pop("c3"))[-1][:2]
    victim.kill()

    def numbers(*processes):
        return {int(event[3:]) for x in processes for event in got(x) if event.startswith(lane)}

    last = max(numbers(victim))
    wait_until(lambda: max(numbers(*consumers.values()), default=0) > last, "a survivor to drain its lane")
    assert numbers(victim, *consumers.values()) >= set(range(last + 2))
