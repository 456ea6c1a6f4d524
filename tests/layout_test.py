"""The package's parts use each other in one direction only. docs/architecture.md has the map."""

import ast
import graphlib
import itertools
import re
from pathlib import Path

import pytest

import mxrec
from mxrec._keras import wrappers
from tests.helpers import ROOT

# Each uses only those before it. "" is `mxrec/__init__.py`.
WITHOUT_TENSORFLOW = ["errors", "_base", "_comm", "profiler", "_checkpoint", "checkpoints"]
ORDER = [
    *WITHOUT_TENSORFLOW,
    *("optimizers", "_config", "_tf", "_bags", "_table", "_keras", "_export", "_recsdk"),
    *("validation", "distributed", "callbacks", "_moved", "", "demo", "_serve", "_cli"),
]
# The method `import_recsdk` belongs to a table, and imports its work when it is called.
EXCEPTION = "mxrec._table.table", "mxrec._recsdk.saved_tables"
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
USES[EXCEPTION[0]].remove(EXCEPTION[1])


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


@pytest.mark.parametrize("early", [*WITHOUT_TENSORFLOW, "_cli"])
def test_importing_an_early_part_asks_for_no_tensorflow(early):
    trees = [tree for name, tree in TREES.items() if part(name) == early]
    libraries = {name.split(".")[0] for t in trees for name in imported(outside_functions(t))}
    assert libraries and libraries.isdisjoint({"tensorflow", "keras"})


def test_nothing_reads_the_locals_of_a_frame_and_few_ask_who_is_calling():
    source = "".join(path.read_text() for path in FILES.values())
    assert re.findall(r"f_locals|co_code|f_lasti|_current_frames|inspect\.stack", source) == []
    assert source.count("_getframe") == 1
    assert len(re.findall(r"(?<!def )callers\(\)", source)) <= 5


def test_every_wrapper_gives_its_reason_and_is_in_the_manual():
    page = (ROOT / "docs/keras.md").read_text()
    for owner, name, wrapper in itertools.chain(*wrappers.WRAPPERS.values()):
        assert owner is None or hasattr(owner, name), name
        assert getattr(wrapper, "func", wrapper).__doc__, name
        assert re.search(rf"[.`]{name}`", page), name


def test_few_modules_lie_loose():
    assert len(list(PACKAGE.glob("*.py"))) <= 8
