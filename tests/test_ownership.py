"""Each piece of state has one owner: no code in the product writes a field of another object."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MUTATORS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "remove", "pop", "popleft", "popitem", "clear"),
    *("add", "discard", "update", "setdefault", "sort"),
}
# These objects belong to libraries, which offer no other way to configure them.
LIBRARY_FIELDS = {"verify_mode", "check_hostname", "num_tickets", "retries", "headers", "message_id", "propagate"}
LIBRARY_FIELDS |= {"string_value", "bytes_value", "attributes", "resource_logs", "scope_logs", "handlers"}
LIBRARY_FIELDS |= {"__traceback__", "__context__", "__cause__", "atexit", "timestamp", "environ"}
# This file fills in protobuf's messages, whose fields have names too common to allow everywhere.
LIBRARY_FILES = {ROOT / "sharedpq/protocols/loki/pushes.py"}


def foreign_field(node):
    """Return the field's name if the expression is `other.field` or `other.field[key]`, and not `self.field`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    if isinstance(node, ast.Attribute) and not (isinstance(node.value, ast.Name) and node.value.id == "self"):
        return None if node.attr in LIBRARY_FIELDS else node.attr
    return None


def foreign_writes(source):
    for node in ast.walk(ast.parse(source)):
        is_assigned = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        is_mutator = isinstance(node, ast.Attribute) and node.attr in MUTATORS
        if (is_assigned and foreign_field(node)) or (is_mutator and foreign_field(node.value)):
            yield node


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("lane.role = 1", 1),
        ("self._lane.count += 1", 1),
        ("del queue.lanes[node]", 1),
        ("self._index.taken.add(span)", 1),
        ("self.role = self.lanes[node] = lane.role", 0),
        ("self._index.add(segment)", 0),
    ],
)
def test_the_check_finds_each_kind_of_write(line, count):
    assert len(list(foreign_writes(line))) == count


def test_nothing_writes_a_field_of_another_object():
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}: {ast.unparse(node)[:60]}"
        for package in ("sharedpq", "scanner")
        for path in sorted((ROOT / package).rglob("*.py"))
        if path not in LIBRARY_FILES
        for node in foreign_writes(path.read_text())
    ]
    assert not found, "\n".join(["give the owner a method for these:", *found])
