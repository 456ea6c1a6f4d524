"""Servers of a table that two ranks have trained."""

import numpy as np
import pytest

import mxrec
from mxrec._serve.following import Follower
from mxrec._serve.model import DEFAULT, Model
from tests.helpers import rows, sgd_layer
from tests.mpi import mpirun

pytestmark = pytest.mark.slow

JOB = """
import sys, warnings
import keras, numpy as np, pytest, mxrec
from tests.helpers import sgd_layer, step

def filled(size):
    layer = sgd_layer(name="ids", host_vocabulary_size=size, when_full="lru")
    for keys in np.arange(400).reshape(-1, 10):
        layer.table.assign(keys, keys[:, None])
    return layer

warnings.filterwarnings("error", ".*evicted")
folder, layer = sys.argv[1], filled(51)
mxrec.save_checkpoint(layer, f"{folder}/saves")
model = keras.Sequential([keras.Input((), dtype="int64"), layer])
mxrec.export_model(model, f"{folder}/served", live=True)
with pytest.raises((RuntimeError, mxrec.errors.OpError)):
    mxrec.export_model(model, f"{folder}/served/saved_model.pb/inside", live=True)

# Release 0.2 gave both ranks 26 rows of 51. Such a checkpoint opens whole.
mxrec.save_checkpoint(filled(52), f"{folder}/rounded")
mxrec.restore_checkpoint(layer, f"{folder}/rounded")
assert layer.table.size() == 26
layer.table.assign(np.arange(1000, 1010), np.ones((10, 1)))
assert layer.table.size() == 26 - mxrec.distributed.get_rank_id()
fixed = sgd_layer(name="ids", host_vocabulary_size=51)
mxrec.restore_checkpoint(fixed, f"{folder}/rounded")
step(fixed, lambda: fixed(fixed.table.export()[0]))
assert fixed.table.size() == 26
with pytest.raises(ValueError, match="no row"):
    filled(1)
"""


@pytest.mark.filterwarnings("error:.*evicted")
def test_the_slices_add_up_to_the_bound_and_a_live_export_has_them_all(tmp_path):
    mpirun(2, JOB, tmp_path)
    server, ids = sgd_layer(name="ids", host_vocabulary_size=51, when_full="lru"), np.arange(400)
    mxrec.restore_checkpoint(server, tmp_path / "saves")
    assert len(rows(server)) == 51
    model = Model(str(tmp_path / "served"), 0)
    signature, follower = model.signature(DEFAULT), Follower(model, str(tmp_path / "saves"))
    for load in model.load_rows, follower.poll:
        load()
        outputs, _ = model.run(signature, dict.fromkeys(signature.inputs, ids))
        np.testing.assert_array_equal(outputs["output_0"], server(ids))
    assert follower.problem is None
