"""The manual says what the code does: every key and default, and examples that load."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import pydantic
import pytest
import typer
import yaml
from pydantic.fields import FieldInfo

from sharedpq.base.settings import Settings
from sharedpq.cli import app
from sharedpq.relay.config.model import Config
from sharedpq.relay.config.registry import DESTINATIONS, SOURCES
from sharedpq.relay.config.yaml import parse_yaml, read_text

ROOT = Path(__file__).parent.parent
REGISTRIES = {"sources": SOURCES, "destinations": DESTINATIONS}
REFERENCE = "\n".join(page.read_text() for page in sorted((ROOT / "docs").rglob("*.md")))


class Row(NamedTuple):
    path: str
    default: str
    meaning: str


def parts_of(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from parts_of(argument)


def is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Settings)


def keys_of(model: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """A source's or destination's path has its type in place of its name."""
    for name, field in model.model_fields.items():
        if model is Config and name in REGISTRIES:
            for type_name in REGISTRIES[name].built_in:
                yield from keys_of(REGISTRIES[name].find(type_name), f"{name}.{type_name}.")
            continue
        if not is_model(field.annotation):  # A section that is always there has no default of its own.
            yield prefix + name, field
        for inner in filter(is_model, parts_of(field.annotation)):
            yield from keys_of(inner, f"{prefix}{name}.")


def documented() -> Iterator[Row]:
    for places, table in re.findall(r"^<!-- keys of: (.+) -->\n+((?:\|.*\n)+)", REFERENCE, re.MULTILINE):
        for place in places.split():
            types = REGISTRIES[place.partition(".")[0]].built_in if "*" in place else [""]
            for line in table.splitlines()[2:]:
                key, default, meaning = (cell.strip() for cell in line.strip("|").split("|", 2))
                for type_name in types:
                    yield Row(f"{place.replace('*', type_name)}.{key.strip('`')}", default, meaning)


KEYS = dict(keys_of(Config))
ROWS = list(documented())


def test_the_reference_has_every_key_once_and_no_other():
    paths = [row.path for row in ROWS]
    assert "destinations.http.queue.max_size" in KEYS
    assert not KEYS.keys() - set(paths), "these need a row in docs/"
    assert not set(paths) - KEYS.keys(), "these are in docs/, but not in the code"
    assert not {path for path in paths if paths.count(path) > 1}, "these have two rows"


@pytest.mark.parametrize("row", [row for row in ROWS if row.path in KEYS], ids=lambda row: row.path)
def test_a_row_has_the_real_default_and_every_choice(row):
    field = KEYS[row.path]
    assert (row.default == "required") == field.is_required()
    if not field.is_required():
        written = None if row.default == "`null`" else yaml.load(row.default.strip("`"), yaml.BaseLoader)
        value = pydantic.TypeAdapter(field.rebuild_annotation()).validate_python(written, context={"typed": True})
        assert value == field.get_default(call_default_factory=True)
    for literal in (part for part in parts_of(field.annotation) if get_origin(part) is Literal):
        for choice in get_args(literal):
            assert f"`{choice}`" in (row.default + row.meaning).lower()


def examples() -> Iterator[Any]:
    """A block is a configuration if it has one of the sections at its top level."""
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        text = page.read_text()
        for found in re.finditer(r"^ *```ya?ml\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL):
            block, line = textwrap.dedent(found[1]), text.count("\n", 0, found.start()) + 1
            is_chart = block.startswith("# values.yaml")
            if not is_chart and Config.model_fields.keys() & re.findall(r"^(\w+):", block, re.MULTILINE):
                yield pytest.param(block, id=f"{page.name}:{line}")


def test_examples_are_found():
    assert {"configuration.md", "backpressure.md", "stores.md"} <= {x.id.partition(":")[0] for x in examples()}


@pytest.mark.parametrize("block", list(examples()))
def test_an_example_configuration_loads(block, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("example")
    for name in re.findall(r"\$\{(\w+)\}", block):
        monkeypatch.setenv(name, "example")
    (file := tmp_path / "config.yaml").write_text(re.sub(r"(?<=\$\{file:)[^}]+", str(secret), block))
    monkeypatch.syspath_prepend(ROOT / "examples/sqlite-plugin")
    Config.parse(parse_yaml(read_text(file), file), typed=True)


def commands_below(group: Any, prefix: str = "") -> Iterator[tuple[str, set[str]]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_below(command, f"{name} ")
        else:
            yield prefix + name, {flag for x in command.params for flag in x.opts if flag.startswith("--")}


@pytest.mark.parametrize(("name", "flags"), list(commands_below(typer.main.get_command(app))))
def test_the_reference_has_every_flag_of_a_command_and_no_other(name, flags):
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    usages = re.findall(rf"`{name}(?: [^`]*)?`", " ".join(cells))
    common = {"--store", "--config"}
    assert usages
    assert set(re.findall(r"--[a-z-]+", " ".join(usages))) - common == flags - common


def test_each_test_that_the_manual_names_exists():
    named = re.findall(r"\[`(test_\w+)`\]\(\.\./(\S+?)\)", (ROOT / "docs/testing.md").read_text())
    assert len(named) > 20
    assert not [name for name, path in named if f"def {name}(" not in (ROOT / path).read_text()]


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *sorted((ROOT / "docs").rglob("*.md"))], ids=lambda x: x.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}, path


def test_each_step_that_the_guide_traces_is_where_it_says():
    steps = re.findall(
        r"^\| \d+\. .*\| `([\w.]+)` \| `(\S+)` \|$", (ROOT / "CONTRIBUTING.md").read_text(), re.MULTILINE
    )
    assert len(steps) > 20
    for call, path in steps:
        source = (ROOT / "sharedpq" / path).read_text()
        assert all(re.search(rf"(class|def) {name}\b", source) for name in call.split(".")), call


def test_the_chart_gives_a_node_the_memory_that_the_manual_asks_for():
    resources = yaml.safe_load((ROOT / "deploy/helm/sharedpq/values.yaml").read_text())["resources"]
    request, limit = re.search(r"give a node (\d+) MB, and limit it to (\d+) MB", REFERENCE).groups()
    assert (resources["requests"]["memory"], resources["limits"]["memory"]) == (f"{request}Mi", f"{limit}Mi")
