"""Two replicas of a MirroredStrategy, against one on the same global batches."""

import pickle

import numpy as np
import pytest

from tests.helpers import assert_close, run_python
from tests.training import mirrored_jobs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirrored")
    run_python("from tests.training.mirrored_jobs import main; main()", folder)
    return pickle.loads((folder / "results").read_bytes())


@pytest.mark.parametrize("case", mirrored_jobs.CASES, ids=str)
def test_two_replicas_train_as_one(results, case):
    expected = mirrored_jobs.trained(*case, None)[1]
    for ours, theirs in zip(results[case]["dense"], expected["dense"], strict=True):
        assert_close(ours, theirs)
    for name, theirs in expected["tables"].items():
        ours = results[case]["tables"][name]
        assert theirs["counters"][0] == 3 and len(theirs["keys"]) > 8
        for field in "values", "optimizer_state":
            assert_close(ours.pop(field), theirs.pop(field))
        np.testing.assert_equal(ours, theirs)


def test_a_global_norm_is_taken_on_each_replica_as_in_keras(results):
    for ours, twin in zip(*results["twin"], strict=True):
        assert_close(ours, twin)


def test_a_mirrored_model_is_saved_restored_and_exported(results):
    expected = mirrored_jobs.trained(*mirrored_jobs.CASES[0], None)[0](mirrored_jobs.IDS)
    assert_close(results["copies"], [expected] * 5)


@pytest.mark.parametrize("option", ["gradient_accumulation_steps", "all2all_gradients_op"])
def test_what_keras_does_on_each_replica_apart_is_refused(results, option):
    assert f"cannot train with {option}" in results[option]
