"""`sharedpq check`"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from sharedpq.base.text import printable
from sharedpq.base.units import plural
from sharedpq.cli.options import ConfigFile, StoreUrl
from sharedpq.cli.runtime import interruptible, run_async
from sharedpq.cli.settings import load_config
from sharedpq.contracts.destination import Policy
from sharedpq.operations.store_check import Finding, check_store
from sharedpq.store.urls import open_store

if TYPE_CHECKING:
    from sharedpq.relay.config.model import Config


def check(
    store: StoreUrl = None,
    config: ConfigFile = None,
    offline: Annotated[bool, typer.Option("--offline", help="Check only the configuration.")] = False,
) -> None:
    """Validate the configuration and try the store out."""
    doubts: list[str] = []
    settings = load_config(config, store, warn=doubts.append)
    if config and not settings.destinations:
        doubts.append(f"{config} has no destinations, so `run` refuses it unless --to gives one")
    for doubt in doubts:
        _print(Finding("warning", doubt))
    if not run_async(interruptible(_check(settings, offline))):
        raise typer.Exit(1)


async def _check(config: "Config", offline: bool) -> bool:
    from sharedpq.relay.config.doubts import routing_gaps
    from sharedpq.relay.config.parts import check_parts

    check_parts(config)
    counts = {"source": len(config.sources), "destination": len(config.destinations)}
    parts = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
    findings = [Finding("ok", f"the configuration is valid{parts and ', with '}{parts}"), *_couplings(config)]
    findings += [
        Finding("ok", f"destination {name} only stores; a program must drain queue {config.queue_name(name)}")
        for name, destination in config.destinations.items()
        if destination.only_stores
    ]
    findings += [Finding("warning", gap) for gap in routing_gaps(config)]
    with contextlib.closing(await open_store(config.store.url, config.store.options)) as store:
        wanted = sum(queue.max_size for queue in config.queue_names().values())
        trial = check_store(store, config.store, wanted, config.queue_names(), config.node.id)
        findings += [] if offline else [finding async for finding in trial]
    for finding in findings:
        _print(finding)
    return all(finding.level != "failed" for finding in findings)


def _print(finding: Finding) -> None:
    print(f"{finding.level:<8} {printable(finding.text)}")


def _couplings(config: "Config") -> Iterator[Finding]:
    """A destination that blocks holds up every destination that shares a source with it."""
    for name, settings in config.destinations.items():
        routes = [config.destinations_of(source) for source in config.sources]
        others = sorted({other for route in routes if name in route for other in route} - {name})
        if settings.policy is Policy.BLOCK:
            when = "it fails or is slow (on_backpressure: block)"
        elif settings.policy is Policy.QUEUE_ON_ERROR:
            when = "it is slow (mode: error)"
        elif settings.policy is not Policy.DROP and settings.queue.when_full == "block":
            when = "its queue is full (when_full: block)"
        else:
            continue
        if others:
            yield Finding("warning", f"destination {name} holds up {', '.join(others)} when {when}")
