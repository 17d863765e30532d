"""Finding the class that a `type` names."""

import functools
import importlib
import inspect
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from sharedpq import plugin
from sharedpq.base.errors import ConfigError
from sharedpq.base.text import printable

Kind = Literal["source", "destination"]
_CONTRACTS = {"source": (plugin.Source, "run"), "destination": (plugin.Destination, "send")}


def installed(kind: Kind) -> list[EntryPoint]:
    return list(entry_points(group=f"sharedpq.{kind}s"))


@functools.cache
def load(kind: Kind, name: str) -> type[Any]:
    """Import the class that `module:Class` or an entry point's name stands for, or raise ConfigError."""
    target = name if ":" in name else _target_of(kind, name)
    found = _import(target)
    base, method = _CONTRACTS[kind]
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{target} is not a subclass of sharedpq.plugin.{base.__name__}")
    if inspect.isabstract(found):
        raise ConfigError(f"{target} does not define {', '.join(sorted(found.__abstractmethods__))}")
    for each in method, "close":
        if not inspect.iscoroutinefunction(getattr(found, each)):
            raise ConfigError(f"{target}.{each} must be an `async def`, with no `yield`")
    return found


def _target_of(kind: Kind, name: str) -> str:
    targets = sorted({f"{each.module}:{each.attr or ''}" for each in installed(kind) if each.name == name})
    if not targets:
        raise ConfigError(f"no installed package has the {kind} {name!r}")
    if len(targets) > 1:
        raise ConfigError(f"several installed packages have the {kind} {name!r}; write {' or '.join(targets)}")
    return targets[0]


def _import(target: str) -> object:
    module, _, path = target.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *path.split("."))):
        # It is not quoted, since it may be a URL with a password.
        raise ConfigError("write a plug-in like mypackage.module:Class, with a module's name and not a file's path")
    importlib.invalidate_caches()  # It may have been installed since the node started.
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (Exception, SystemExit) as error:
        is_missing = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        hint = "; install it beside sharedpq, or put its folder on PYTHONPATH" if is_missing else ""
        raise ConfigError(f"cannot load {target}: {type(error).__name__}: {printable(str(error), 300)}{hint}") from None
