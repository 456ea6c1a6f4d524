"""A program written against a release keeps working: signatures and ops may only gain."""

import json

import pytest

from tests import surface
from tests.helpers import FIXTURES

RELEASES = sorted(FIXTURES.glob("release_*"))
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"


def breaks_of_signature(old, new):
    if isinstance(old, str) or not isinstance(new, list):
        return [] if old == new else [f"is {new}"]
    names = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    faults = []
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            kept = any(kind == other for _, other, _ in new)
        elif kept := name in names:
            new_place, new_kind, new_default = names.pop(name)
            reachable = new_kind in (kind, "POSITIONAL_OR_KEYWORD")
            in_place = kind not in POSITIONAL or new_place == place
            kept = reachable and in_place and default in (None, new_default)
        if not kept:
            faults.append(f"changed {name}")
    required = (n for n, (_, kind, default) in names.items() if not (default or "VAR_" in kind))
    return faults + [f"requires {name}" for name in required]


def breaks_of_op(old, new):
    """A stored graph fixes an op's inputs and outputs, and lacks any attribute that came later."""
    if new is None:
        return ["is gone"]
    faults = [f"changed {f}" for f in {*old, *new} - {"attr"} if old.get(f) != new.get(f)]
    attributes = {attribute["name"]: attribute for attribute in new.get("attr", [])}
    for attribute in old.get("attr", []):
        if attributes.pop(attribute["name"], None) != attribute:
            faults.append(f"changed {attribute['name']}")
    return faults + [f"requires {n}" for n, a in attributes.items() if "defaultValue" not in a]


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
@pytest.mark.parametrize(
    ("name", "describe", "breaks"),
    [
        ("signatures", surface.signatures, breaks_of_signature),
        ("ops", surface.op_definitions, breaks_of_op),
    ],
)
def test_nothing_released_has_changed(release, name, describe, breaks):
    pinned, now = json.loads((release / f"{name}.json").read_text()), describe()
    assert len(pinned) > 15
    assert [(key, f) for key, old in pinned.items() for f in breaks(old, now.get(key))] == []


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        (lambda a, b=1, d=0, *, c=2, e=3: 0, True),
        (lambda a=0, b=1, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_only_additions_pass(new, allowed):
    old = surface._parameters(lambda a, b=1, *, c=2: 0)
    assert (breaks_of_signature(old, surface._parameters(new)) == []) == allowed
