"""`sharedpq verify`"""

import contextlib
from typing import Annotated

import typer

from sharedpq.base.errors import Error
from sharedpq.base.threads import Threads
from sharedpq.base.units import plural
from sharedpq.cli.options import ConfigFile, StoreUrl
from sharedpq.cli.output import progress
from sharedpq.cli.runtime import interruptible, run_async
from sharedpq.cli.settings import load_config
from sharedpq.format.spans import Spans
from sharedpq.node.contact import existing_store
from sharedpq.node.settings import StoreSettings
from sharedpq.operations import inspection


def verify(
    store: StoreUrl = None,
    config: ConfigFile = None,
    repair: Annotated[bool, typer.Option("--repair", help="Quarantine damage, and keep the sound blocks.")] = False,
) -> None:
    """Check the checksums of every queued event and dead letter."""
    run_async(interruptible(_verify(load_config(config, store).store, repair)))


async def _verify(settings: StoreSettings, repair: bool) -> None:
    segments = events = 0
    findings: list[str] = []
    async with existing_store(settings) as (store, _):
        folders = await inspection.list_folders(store, dead=True)
        with contextlib.closing(Threads(2)) as cpu, progress() as bar:
            task = bar.add_task("Verifying", total=sum(folder.backlog.events for folder in folders))
            for folder in folders:
                finished, repaired = Spans(), Spans()
                async for found in inspection.read_folder(store, cpu, folder, finished):
                    if found is None or (repaired.overlapping(found.segment.span) and found.damaged is None):
                        continue  # A later page of the listing may show the copies that a repair has made.
                    segments, events = segments + 1, events + sum(block.count for block in found.blocks)
                    bar.advance(task, found.segment.events)
                    if found.damaged is not None:
                        findings.append(
                            f"{folder.path}/{found.segment.name}: {plural(found.lost, 'event')} cannot be read"
                        )
                        if repair:
                            await inspection.repair(store, cpu, folder, found.segment, finished)
                            repaired.add(found.segment.span)
    print(
        *findings,
        f"Checked {plural(segments, 'segment')}: {events:,} sound events, {plural(len(findings), 'damaged segment')}.",
        sep="\n",
    )
    if findings and repair:
        print("The bytes as found are under damaged/. Any sound events in those segments stay queued.")
    elif findings:
        raise Error("there is damage; --repair quarantines it, as a node also does when it gets there")
