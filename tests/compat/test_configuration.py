"""Release 1's configurations mean what they meant."""

import re
from collections.abc import Iterator
from typing import Any

import pytest
import trustme
import yaml

from tests.compat import manual
from tests.compat.comparing import Result, assert_kept, both, probe, run_all
from tests.support import release1
from tests.support.processes import Processes, Python, merged

pytestmark = pytest.mark.compat


def check_all(processes: Processes, python: Python, files: list, **options: Any) -> list[Result]:
    """`check --offline` neither connects nor listens."""
    commands = [(processes.folder, ["check", "--offline", "--config", str(file)]) for file in files]
    return run_all(processes, python, commands, **options)


def sample(path: str, *, tls: bool = False) -> str:
    """Return a value for a key that has no default."""
    kind, name = path.split(".")[1], path.rpartition(".")[2]
    scheme = ("amqp" if kind == "amqp" else "http") + "s" * tls
    url = {"migrate_from": "old", "openobserve": f"{scheme}://127.0.0.1/api/a/b/_json"}.get(
        kind, f"{scheme}://127.0.0.1/"
    )
    values = {"type": kind, "url": url, "address": "127.0.0.1:1", "cert": "cert.pem"}
    return values.get(name, "example")


def nested(path: str, value: object) -> dict[str, Any]:
    """A source or destination is named after its type."""
    for part in reversed(path.split(".")):
        value = {part: value}
    return value


def configurations(keys: dict[str, manual.Setting], path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the least configuration that sets the key, for each value that the manual mentions."""
    is_publisher = path.startswith("destinations.amqp.")  # It needs one of two keys, so neither is marked as required.
    config = nested("destinations.amqp", {"key": "example", "exchange": "example"}) if is_publisher else {}
    for other, setting in keys.items():
        if setting.default == "required" and path.startswith(other.rpartition(".")[0] + "."):
            config = merged(config, nested(other, sample(other, tls=".tls." in path)))
    values = [sample(path)] if keys[path].default == "required" else keys[path].values
    for value in values:
        yield value, merged(config, nested(path, {"null": None, "{}": {}, "[]": []}.get(value, value)))


def combined(cases: dict[tuple[str, str], dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Put all the sources and destinations in one configuration, each named after its key, since a check is slow."""
    parts: dict[str, dict[str, Any]] = {"sources": {}, "destinations": {}}
    for number, ((path, _), config) in enumerate(cases.items()):
        section, _, rest = path.partition(".")
        if section in parts:
            [parts[section][f"{rest}-{number}"]] = config[section].values()
        else:
            yield config
    yield from ({section: entries} for section, entries in parts.items())


def test_every_key_takes_its_default_and_its_choices(processes):
    trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(processes.folder / "cert.pem")
    keys = manual.keys(release1.source())
    cases = {(path, value): config for path in keys for value, config in configurations(keys, path)}
    answers = probe(processes, release1.python(), "release1_accepts", list(cases.values()))
    objections = dict(zip(cases, answers, strict=True))
    valid = {case: config for case, config in cases.items() if objections[case] is None}
    untried = keys.keys() - {path for path, _ in valid}
    assert not untried, [(case, objection) for case, objection in objections.items() if case[0] in untried]
    assert ("destinations.http.queue.when_full", "drop_oldest") in valid

    files = [processes.write_config(config) for config in combined(valid)]
    for results in both(lambda python: check_all(processes, python, files)):
        assert not [result.stderr for result in results if result.code]


def test_every_key_has_the_same_default():
    old, new = manual.keys(release1.source()), manual.keys(release1.REPOSITORY)
    optional = [(path, setting.default) for path, setting in old.items() if setting.default != "required"]
    defaults = {path: setting.default for path, setting in new.items()}
    # The one planned change, which docs/upgrading.md lists: `auto` is still 1 MB, except on an object store.
    grown = {path for path in defaults if path.endswith(".queue.segment_size") and defaults[path] == "`auto`"}
    assert_kept(optional, [(path, "`1MB`" if path in grown else default) for path, default in defaults.items()])


def test_the_manuals_configurations_are_valid(processes):
    sections = {path.partition(".")[0] for path in manual.keys(release1.source())}
    blocks = [x for x in manual.examples("yaml") if not x.startswith("# values.yaml")]  # Those are the chart's.
    blocks = [x for x in blocks if sections & yaml.safe_load(x).keys()]
    assert len(blocks) > 15
    (secret := processes.folder / "secret").write_text("example")
    files = [processes.folder / f"example-{number}.yaml" for number in range(len(blocks))]
    for file, block in zip(files, blocks, strict=True):
        file.write_text(re.sub(r"(?<=\$\{file:)[^}]+", str(secret), block))
    env = dict.fromkeys(re.findall(r"\$\{(\w+)\}", "".join(blocks)), "example")
    for results in both(lambda python: check_all(processes, python, files, env=env)):
        assert not [(block, result.stderr) for block, result in zip(blocks, results, strict=True) if result.code]
