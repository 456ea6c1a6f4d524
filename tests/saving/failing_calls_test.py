"""Whichever call of the file system fails, nothing that was saved is lost. See failing_calls.py."""

import json

import pytest

from tests.mpi import mpirun
from tests.saving import failing_calls

SCENARIOS = [
    *("full save", "delta save", "restore", "publishing", "version", "export", "erase"),
    *("delta save, remote", "restore, remote", "publishing, remote", "erase, remote", "rollback"),
    "background save",
]


@pytest.mark.slow
def test_each_call_either_raises_or_is_right(tmp_path):
    result = failing_calls.run(tmp_path, False, SCENARIOS, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    lines = map(json.loads, result.stdout.splitlines())
    counts = {name: count for line in lines for name, count in line.items()}
    assert list(counts) == SCENARIOS
    assert all(each["raised"] >= 10 for each in counts.values()), counts


@pytest.mark.slow
def test_a_call_that_fails_on_one_rank_of_a_background_save_raises_on_all(tmp_path):
    code = """
        import sys, warnings
        from tests.saving.failing_calls import Sweep, saving_on_ranks
        warnings.simplefilter("ignore")
        assert saving_on_ranks(Sweep(sys.argv[1], False, False))["raised"] >= 20
    """
    mpirun(2, code, tmp_path, **failing_calls.preloaded(tmp_path))
