"""Reads the configuration file into dicts, lists and strings.

Scalars stay strings for the settings to interpret, so YAML's guesses (`no`, `0123`, `12:30`) never change one.
"""

import codecs
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from sharedpq.base.errors import ConfigError
from sharedpq.base.settings import blaming
from sharedpq.base.units import MB

MAX_VALUES = 100_000  # Aliases can multiply a small file.
_REFERENCE = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")
# What a source knows is text, and so is the operand of `contains` or `regex`.
_IN_CONDITION = re.compile(r"(when|unless)\.(\d+\.)?+[^$].*(?<!\.contains)(?<!\.regex)")
_NUMBER_OR_FLAG = re.compile(r"true|false|-?(0|[1-9]\d{0,30})(\.\d+)?(e[-+]?\d\d?)?", re.IGNORECASE | re.ASCII)


def read_text(path: Path) -> str:
    try:
        data = _read(path)
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path} is not text in UTF-8, from line {line}; save it as UTF-8") from None


def read_secret(file: Path) -> str:
    try:
        return _read(file).decode("utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {file}: {getattr(error, 'strerror', 'not UTF-8')}") from None


def parse_yaml(text: str, path: Path, secrets: Callable[[Path], str] = read_secret) -> dict[str, Any]:
    """`secrets` gives the value of each `${file:...}`."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        data = _Builder(secrets).build(root, ()) if root else None
    except yaml.MarkedYAMLError as error:
        # The full message quotes the line, which may hold a secret.
        where = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{where} is not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not text in UTF-8, or has a control character") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply") from None
    if not isinstance(data, dict | None):
        raise ConfigError(f"{path} should hold keys such as store, sources and destinations")
    return data or {}


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        if len(data := file.read(MB + 1)) > MB:
            raise ConfigError(f"{path} is larger than 1MB")
    return data


class _Builder:
    def __init__(self, secrets: Callable[[Path], str]) -> None:
        self._secrets = secrets
        self._values = 0

    def build(self, node: yaml.Node, keys: tuple[str, ...]) -> Any:
        """The keys that lead to the node are kept apart, because a destination's name may hold dots."""
        self._values += 1
        if self._values > MAX_VALUES:
            raise ConfigError(f"the configuration has more than {MAX_VALUES:,} values")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, keys)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*keys, str(index))) for index, item in enumerate(node.value)]
        path = ".".join(keys)
        if node.tag.endswith(":null"):
            return None
        if node.tag.startswith("!"):
            raise ConfigError(f"{path}: a value that starts with ! needs quotes")
        if ".options." in path and re.fullmatch(r"true|false|[1-9]\d{0,8}", node.value) and node.tag[-4:] != ":str":
            return yaml.safe_load(node.value)  # These go to a library as they are.
        is_unquoted = isinstance(node, yaml.ScalarNode) and not node.style
        is_in_condition = keys[:1] == ("destinations",) and _IN_CONDITION.fullmatch(".".join(keys[2:]))
        if is_in_condition and is_unquoted and _NUMBER_OR_FLAG.fullmatch(node.value):
            return json.loads(node.value.lower())  # A condition tells 500 from "500", as JSON does.
        return _REFERENCE.sub(lambda match: _expand(match, path, self._secrets), node.value)

    def _mapping(self, node: yaml.MappingNode, keys: tuple[str, ...]) -> dict[str, Any]:
        path = ".".join(keys)
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"{path}: line {key.start_mark.line + 1} needs quotes around its value")
            where = f"{path}.{key.value}".lstrip(".")
            if key.tag.endswith(":merge"):
                bases = self.build(value, keys)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise ConfigError(f"{where}: only keys and values can be merged")
                    merged = base | merged
            elif key.value in own:
                raise ConfigError(f"{where}: the key is repeated, on line {key.start_mark.line + 1}")
            else:
                own[key.value] = self.build(value, (*keys, key.value))
        return merged | own


def _expand(match: re.Match[str], path: str, secrets: Callable[[Path], str]) -> str:
    if match[1] is None:
        return "${"
    if not match[2]:
        raise ConfigError(f"{path}: a ${{ is not closed; write $${{ for the characters themselves")
    if match[1].startswith("file:") and not match[1].startswith("file:-"):
        with blaming(path):
            return secrets(Path(match[1].removeprefix("file:")))
    name, has_default, default = match[1].partition(":-")
    if has_default:
        return os.environ.get(name) or default
    if name not in os.environ:
        raise ConfigError(f"{path}: the environment variable {name} is not set")
    return os.environ[name]
