"""A graph that a release has stored keeps working: ops may only gain."""

import json

import pytest

from tests import surface
from tests.helpers import FIXTURES

RELEASES = sorted(FIXTURES.glob("release_*"))

# Releases registered these ops, but no graph that they could store names one.
REMOVED_OPS = {
    "MxrecTableApplyGradients",
    "MxrecTableMarkSaved",
    "MxrecTableRoute",
    "MxrecTableSendGradients",
    "MxrecTableServe",
}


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
def test_no_released_op_has_changed(release):
    pinned, now = json.loads((release / "ops.json").read_text()), surface.op_definitions()
    pinned = {name: old for name, old in pinned.items() if name not in REMOVED_OPS}
    assert len(pinned) > 15
    assert [(key, f) for key, old in pinned.items() for f in breaks_of_op(old, now.get(key))] == []
