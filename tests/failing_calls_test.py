"""Whichever call of the file system fails, nothing that was saved is lost. See failing_calls.py."""

import json

import failing_calls
import pytest

from helpers import run_python

GROUPS = {
    "local": ["full save", "delta save", "restore"],
    "remote": ["delta save, remote", "restore, remote", "publishing, remote"],
    "exports": ["publishing", "export"],
}


@pytest.mark.parametrize("scenarios", GROUPS.values(), ids=GROUPS)
def test_each_call_either_raises_or_is_right(tmp_path, scenarios):
    code = "import sys, failing_calls; failing_calls.sweep_all(sys.argv[1], False, *sys.argv[2:])"
    output = run_python(code, tmp_path, *scenarios, **failing_calls.preloaded(tmp_path)).stdout
    counts = {name: n for line in output.splitlines() for name, n in json.loads(line).items()}
    assert list(counts) == scenarios
    assert all(each["raised"] >= 10 for each in counts.values()), counts
