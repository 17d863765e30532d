"""Stores that earlier versions wrote. If a test here fails, mend the code: users have stores like these."""

import asyncio
import glob
import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest

import sharedpq
from sharedpq.fleet import history
from sharedpq.fleet.claims import list_claims, read_note
from sharedpq.fleet.identity import VERSION
from sharedpq.fleet.last_scan import read_last_scan
from sharedpq.fleet.leases import read_leases
from sharedpq.fleet.maintenance import read_window
from sharedpq.operations.accounting import read_accounts
from sharedpq.operations.dead_letters import Selection
from sharedpq.operations.status import read_status
from sharedpq.store.urls import open_store
from tests.golden.make import text
from tests.support.processes import wait_until


@pytest.fixture(params=range(1, VERSION + 1), ids="format-{}".format)
def golden(request, tmp_path):
    """A copy of the store, as old as when it was written, and what it must give."""
    folder = Path(__file__).with_name(f"format-{request.param}")
    expected = json.loads((folder / "expected.json").read_text())
    root = shutil.copytree(folder / "store", tmp_path / "store")
    for path in root.rglob("*"):
        os.utime(path, (expected["written_at"],) * 2)
    return root, expected


def test_a_node_gets_exactly_the_recorded_events_and_ids(golden):
    root, expected = golden
    with sharedpq.open(root, id=expected["store_id"], node="new", heartbeat_interval=0.2, scan_interval=0.2) as node:
        arrived = {name: [] for name in expected["queues"]}

        def is_drained():
            for name, events in arrived.items():
                with node.queue(name).get(timeout=0.05) as batch:
                    events += [[event.id, text(event.data)] for event in batch]
            # A lane's folder may go during the search, and `Path.glob` would raise.
            return not glob.glob("lanes/*/*.seg", root_dir=root)

        wait_until(is_drained, "empty lanes")
    for name, queue in expected["queues"].items():
        assert sorted(arrived[name]) == sorted(event for lane in queue["lanes"] for event in lane)
        assert all([event for event in arrived[name] if event in lane] == lane for lane in queue["lanes"])
        assert len(list(root.glob(f"damaged/{name}/*.seg"))) == queue["damaged_segments"]


async def test_the_dead_letters_keep_their_ids_reasons_and_attributes(golden):
    root, expected = golden
    with closing(await open_store(str(root), {})) as store:
        for name, queue in expected["queues"].items():
            blocks = [block async for group in Selection(store).groups(name) for x in group for block in x.chosen]
            found = [[id, x.reason, text(event)] for x in blocks for id, event in zip(x.ids(), x.events(), strict=True)]
            assert found == queue["dead_letters"]
            assert all(json.loads(block.attributes) == {"source": "web", "peer": "192.0.2.1"} for block in blocks)


async def test_every_record_is_understood(golden):
    root, expected = golden
    with closing(await open_store(str(root), {})) as store:
        notes = await asyncio.gather(*(read_note(store, claim) for claim in await list_claims(store)))
        entries = await asyncio.gather(*(history.read_entry(store, x) for x in await history.list_entries(store)))
        leases = [seen.lease for seen in await read_leases(store, 20)]
        for folder, records in (("claims", notes), ("history", entries), ("nodes", leases)):
            assert all(records) and len(records) == len(list((root / folder).iterdir())) > 0
        assert (await read_window(store)).reason == "an upgrade"
        assert (await read_last_scan(store)).value.by
        status = await read_status(store, expected["store_id"], 20)
        accounts = await read_accounts(store, status, 20, None)
    assert {lane.owner for queue in status.queues for lane in queue.lanes} == {"b"}
    assert {x.name: (x.queued, x.delivered, x.dead) for x in accounts.queues} == {
        # The event in the segment whose damage nobody has noticed still counts as queued.
        name: (sum(map(len, x["lanes"])) + 1, x["delivered"], len(x["dead_letters"]))
        for name, x in expected["queues"].items()
    }
