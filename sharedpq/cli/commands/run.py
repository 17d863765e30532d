"""`sharedpq run`"""

import signal
from typing import Annotated

import typer

from sharedpq.base.errors import ConfigError
from sharedpq.cli.allocator import tune_allocator
from sharedpq.cli.logs import set_up_logs
from sharedpq.cli.options import Admin, ConfigFile, LogFormat, Logs, StoreUrl
from sharedpq.cli.runtime import run_relay
from sharedpq.cli.settings import Raw, destination_at, override


def run(
    store: StoreUrl = None,
    config: ConfigFile = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="[default: 127.0.0.1:8080]")] = None,
    to: Annotated[str | None, typer.Option(metavar="URL", help="Where events go; - is standard output.")] = None,
    node: Annotated[str | None, typer.Option(metavar="ID", help="[default: the host name]")] = None,
    workers: Annotated[str | None, typer.Option(metavar="N|auto", help="Processes to run. [default: 1]")] = None,
    admin: Admin = None,
    log_format: Logs = LogFormat.TEXT,
) -> None:
    """Run a node. With no options: a local store, HTTP in, standard output out. SIGHUP reloads the file."""
    # Loading takes a moment, in which a request to reload must not end the process. The reloader unblocks it.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    from sharedpq.cli import config_file
    from sharedpq.cli.reloader import Reloader
    from sharedpq.cli.serving import serve_alone, supervise
    from sharedpq.workers.count import worker_count

    set_up_logs(log_format)

    def apply_flags(raw: Raw) -> None:
        override(raw, "node", "id", node)
        override(raw, "node", "workers", workers)
        override(raw, "admin", "listen", admin)
        raw.setdefault("sources", {"web": {"type": "http"}})
        if listen is not None:
            _change_only(raw, "sources", "--listen", "web", {"listen": listen}, {"type": "http"})
        if to is not None or config is None:
            _change_only(raw, "destinations", "--to", "out", destination_at("-" if to is None else to), {})

    file = config_file.ConfigFile(config, store, apply_flags)
    reloader = Reloader(file, file.load({}))
    tune_allocator()
    count = worker_count(reloader.config.node.workers)
    run_relay(serve_alone(reloader) if count == 1 else supervise(reloader, count, log_format))


def _change_only(raw: Raw, section: str, flag: str, name: str, keys: Raw, defaults: Raw) -> None:
    entries = raw.get(section) or {name: defaults}
    if not isinstance(entries, dict) or len(entries) > 1:
        raise ConfigError(f"{flag} is ambiguous, since the configuration has several {section}")
    [(name, entry)] = entries.items()
    entry = entry if isinstance(entry, dict) else {}
    if keys.get("type", entry.get("type")) != entry.get("type"):
        entry = {key: entry[key] for key in ("queue",) if key in entry}  # The other keys are another type's.
    raw[section] = {name: entry | keys}
