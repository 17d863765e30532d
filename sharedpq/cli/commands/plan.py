"""`sharedpq plan`"""

import math
from typing import Annotated

import typer

from sharedpq.base.errors import ConfigError
from sharedpq.base.units import format_duration, format_size
from sharedpq.cli.options import AsJson, duration, size
from sharedpq.cli.output import print_json
from sharedpq.operations.sizing import DAY, Load, Plan, plan_for


def plan(
    volume: Annotated[str | None, typer.Option(metavar="SIZE", help="What the fleet takes in a day, as 240GB.")] = None,
    rate: Annotated[float | None, typer.Option(metavar="N", help="Events a second, for the whole fleet.")] = None,
    event_size: Annotated[
        str, typer.Option(metavar="SIZE", help="Gives the volume from the rate, or the reverse.")
    ] = "256",
    processes: Annotated[int, typer.Option(min=1, metavar="N", help="Nodes.")] = 1,
    destinations: Annotated[int, typer.Option(min=1, metavar="N", help="Each gets every event.")] = 1,
    outage: Annotated[str, typer.Option(metavar="DURATION", help="The longest to ride out.")] = "4h",
    as_json: AsJson = False,
) -> None:
    """Work out queue size, disk, drain rate and S3 cost."""
    each = size("--event-size", event_size)
    daily = None if volume is None else size("--volume", volume.lower().removesuffix("/day").removesuffix("/d"))
    if daily is None and rate is None:
        raise ConfigError("give --volume, --rate, or both")
    for flag, value in (("--volume", daily), ("--rate", rate), ("--event-size", each)):
        if value is not None and not 0 < value < math.inf:
            raise ConfigError(f"{flag}: must be more than 0")
    bytes_per_second = daily / DAY if daily else (rate or 0) * each
    load = Load(
        bytes_per_second, rate or bytes_per_second / each, processes, destinations, duration("--outage", outage) or 0
    )
    if as_json:
        print_json(plan_for(load))
    else:
        for name, figure, note in _rows(load, plan_for(load)):
            print(f"{name:<12}{figure if isinstance(figure, str) else f'{figure:,}':>12}  {note}")


def _rows(load: Load, found: Plan) -> list[tuple[str, str | float, str]]:
    outage, rate = format_duration(load.outage), f"{load.events_per_second / load.processes:,.0f}"
    return [
        ("Each queue", format_size(found.max_size), f"queue.max_size, for one process and destination over {outage}"),
        ("In all", format_size(found.store_size), "before compression and store.min_free_space"),
        ("Drain rate", found.drain_rate, f"queue.drain_rate: a tenth of each process's {rate} events a second"),
        ("", "", "it needs queue.ordering: newest_first"),
        ("Catching up", format_duration(found.drain_seconds), "at that rate"),
        (
            "S3 writes",
            found.s3_writes_per_month,
            "PUT and LIST a month, in the mode always_on, from independent senders",
        ),
        ("S3 reads", found.s3_reads_per_month, "GET a month, while the destinations keep up"),
        (
            "S3 cost",
            f"${found.s3_dollars_per_month:,.2f}",
            "a month for requests, at S3 Standard's prices in us-east-1",
        ),
        ("", f"${found.s3_idle_dollars_per_month:,.2f}", "in the mode error, which writes no events while all is well"),
    ]
