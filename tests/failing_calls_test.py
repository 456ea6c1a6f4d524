"""Whichever call of the file system fails, nothing that was saved is lost. See failing_calls.py."""

import json

import failing_calls

from helpers import run_python

SCENARIOS = [
    *("full save", "delta save", "restore", "publishing", "export"),
    *("delta save, remote", "restore, remote", "publishing, remote"),
]


def test_each_call_either_raises_or_is_right(tmp_path):
    code = "import sys, failing_calls; failing_calls.sweep_all(sys.argv[1], False, *sys.argv[2:])"
    output = run_python(code, tmp_path, *SCENARIOS, **failing_calls.preloaded(tmp_path)).stdout
    counts = {name: n for line in output.splitlines() for name, n in json.loads(line).items()}
    assert list(counts) == SCENARIOS
    assert all(each["raised"] > 50 for each in counts.values()), counts
