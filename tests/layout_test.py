"""The package's parts use each other in one direction only. docs/architecture.md has the map."""

import ast
import graphlib
from pathlib import Path

import pytest

import mxrec

# Each uses only those before it. "" is `mxrec/__init__.py`.
ORDER = [
    *(
        "_base",
        "_comm",
        "optimizers",
        "_config",
        "_tf",
        "_bags",
        "_table",
        "_training",
        "_matching",
        "_layers",
    ),
    *("_saving", "_recsdk", "validation", "distributed", "profiler", "callbacks", "_moved", ""),
    *("demo", "_cli"),
]
PACKAGE = Path(mxrec.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported(nodes):
    """The module that each name comes from."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def outside_functions(node):
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef):
            yield child
            yield from outside_functions(child)


TREES = {name: ast.parse(path.read_text()) for name, path in FILES.items()}
# Imports inside functions and imports for types count too.
USES = {name: set(imported(ast.walk(tree))) & FILES.keys() for name, tree in TREES.items()}


def part(module):
    return [*module.split("."), ""][1]


def test_every_part_has_a_place_in_the_order():
    assert set(map(part, FILES)) == set(ORDER)


def test_no_part_uses_a_later_one():
    uses = [(name, used) for name in USES for used in USES[name]]
    assert len(uses) > 100
    assert [(a, b) for a, b in uses if ORDER.index(part(a)) < ORDER.index(part(b))] == []


def test_no_imports_form_a_cycle():
    assert set(graphlib.TopologicalSorter(USES).static_order()) == set(FILES)


@pytest.mark.parametrize("early", ORDER[: ORDER.index("_tf")])
def test_importing_an_early_part_asks_for_no_tensorflow(early):
    trees = [tree for name, tree in TREES.items() if part(name) == early]
    libraries = {name.split(".")[0] for t in trees for name in imported(outside_functions(t))}
    assert libraries and "tensorflow" not in libraries


def test_a_lookup_needs_only_the_base_of_a_table():
    reached, fresh = set(), {"mxrec._table.lookup"}
    while fresh:
        reached |= fresh
        fresh = set().union(*map(USES.get, fresh)) - reached
    assert "mxrec._table.resource" in reached
    assert reached.isdisjoint({"mxrec._table.table", "mxrec._table.table_state"})


def test_few_modules_lie_loose():
    assert len(list(PACKAGE.glob("*.py"))) <= 8
