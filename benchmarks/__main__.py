"""Run the benchmarks, and print a Markdown table for each."""

import argparse
import fcntl
import importlib
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Row, scratch
from tests.support import s3

# Each is a module with a function `rows()`.
BENCHMARKS = (
    "batches",
    "senders",
    "paths",
    "routing",
    "tcp",
    "kafka",
    "singles",
    "latency",
    "library",
    "handover",
    "s3",
    "aws",
    "backlog",
    "recovery",
    "workers",
    "fleet",
)


def figure(values: Sequence[float | None], *, spread: bool = False) -> str:
    if not (known := [value for value in values if value is not None]):
        return ""
    low, middle, high = (
        f"{float(f'{value:.3g}'):,.10g}" for value in (min(known), statistics.median(known), max(known))
    )
    return f"{middle} ({low} to {high})" if spread and len(known) > 1 else middle


def table(rows: Sequence[Row]) -> str:
    extras = dict.fromkeys(key for row in rows for sample in row.samples for key in sample.extra or ())
    columns = {
        "": [row.name for row in rows],
        "Median (range)": [f"{figure([x.value for x in row.samples], spread=True)} {row.unit}" for row in rows],
        **{key: [figure([(x.extra or {}).get(key) for x in row.samples]) for row in rows] for key in extras},
        "CPU-s a million": [figure([x.cpu for x in row.samples]) for row in rows],
        "Peak MB": [figure([x.memory for x in row.samples]) for row in rows],
        "Durability": [row.durability for row in rows],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    lines = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", default="", metavar="TEXT", help="just the rows whose name has this")
    parser.add_argument("--folder", help="where on the disk to work; default: the temporary folder")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()!r}; choose from {', '.join(BENCHMARKS)}")
    s3.forget_aws_account()
    for name in options.names or BENCHMARKS:
        rows = [row for row in importlib.import_module(f"benchmarks.{name}").rows() if options.only in row.name]
        with Path(tempfile.gettempdir(), "sharedpq-bench.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Two at once would spoil each other's figures.
            # Rows take turns, so that a slow minute hits them alike. Every second round is in reverse, so that no
            # row always starts on a disk that the same other row has just been filling.
            for run in range(options.runs):
                for row in rows[::-1] if run % 2 else rows:
                    if run < (row.runs or options.runs):
                        with scratch(options.folder) as processes:
                            row.samples.append(row.run(processes))
        print(f"## {name}\n\n{table(rows)}\n", flush=True)


if __name__ == "__main__":
    main()
