"""Whichever call of the file system fails, nothing that was saved is lost. See failing_calls.py."""

import json

import pytest

from tests.saving import failing_calls

SCENARIOS = [
    *("full save", "delta save", "restore", "publishing", "version", "export", "erase"),
    *("delta save, remote", "restore, remote", "publishing, remote", "erase, remote", "rollback"),
]


@pytest.mark.slow
def test_each_call_either_raises_or_is_right(tmp_path):
    result = failing_calls.run(tmp_path, False, SCENARIOS, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    lines = map(json.loads, result.stdout.splitlines())
    counts = {name: count for line in lines for name, count in line.items()}
    assert list(counts) == SCENARIOS
    assert all(each["raised"] >= 10 for each in counts.values()), counts
