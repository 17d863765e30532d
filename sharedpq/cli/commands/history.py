"""`sharedpq history`"""

from typing import Annotated

import typer

from sharedpq.base.units import format_time
from sharedpq.cli.account_text import accounts_table, verdict
from sharedpq.cli.options import AsJson, ConfigFile, StoreUrl, duration
from sharedpq.cli.output import console, print_json, table
from sharedpq.cli.runtime import interruptible, run_async
from sharedpq.cli.settings import load_config
from sharedpq.node.contact import existing_store
from sharedpq.node.settings import FleetSettings
from sharedpq.operations.accounting import Accounts, read_accounts
from sharedpq.operations.status import read_status

SHOWN = 50


def history(
    store: StoreUrl = None,
    config: ConfigFile = None,
    since: Annotated[str | None, typer.Option(metavar="DURATION", help="[default: all 30 days]")] = None,
    as_json: AsJson = False,
) -> None:
    """Answer "did we lose anything?" from the store alone."""
    found = run_async(interruptible(_read(load_config(config, store), duration("--since", since))))
    if as_json:
        print_json(found)
        return
    screen = console()
    screen.print(accounts_table(found.queues) if found.queues else "No events are on record.")
    if found.events:
        earlier = len(found.events) - SHOWN
        screen.print(f"\n{earlier:,} earlier entries are left out; --json has them all." if earlier > 0 else "")
        screen.print(
            table(
                ["TIME", "NODE", "WHAT"], [(format_time(x.at), x.node or None, x.text) for x in found.events[-SHOWN:]]
            )
        )
    screen.print("\n" + "\n".join(verdict(found)))


async def _read(settings: FleetSettings, age: float | None) -> Accounts:
    threshold = settings.orphans.threshold
    async with existing_store(settings.store) as (store, store_id):
        status = await read_status(store, store_id, threshold)
        return await read_accounts(store, status, threshold, None if age is None else max(0, status.time - age))
