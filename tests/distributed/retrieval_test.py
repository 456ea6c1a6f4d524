"""A sharded table as a whole, on real ranks."""

import pytest

from tests.mpi import mpirun

JOB = """
import sys
import keras, numpy as np, pytest, tensorflow as tf, mxrec
from tests.helpers import sgd_layer, step
from tests.table.top_k_test import Recommender, best
from tests.table.whole_table_test import assert_drawn_by

rng, keys = np.random.default_rng(0), np.arange(300)
rows, counts = rng.integers(-2, 3, (300, 4)), rng.integers(1, 9, 300)
(whole := sgd_layer(4, is_dp=True)).table.assign(keys, rows)
alone = Recommender(40, is_dp=True)
rank, ranks = mxrec.distributed.rank_and_size()
(layer := sgd_layer(4)).table.assign(keys, rows)

# Each rank has queries of its own, and the first has none.
queries = np.float32(np.random.default_rng(rank).integers(-2, 3, (5 * rank, 4)))
exclude = best(whole, queries, 3)[1]
for run in (lambda f: f), tf.function:
    for k in 9, 400:
        found = run(lambda: layer.table.top_k(queries, k, exclude=exclude))()
        expected = best(whole, queries, k, exclude.tolist())
        np.testing.assert_equal([*map(np.asarray, found)], expected)
with pytest.raises((ValueError, tf.errors.OpError), match="same k"):
    layer.table.top_k(queries, 1 + rank)

model, users = Recommender(40), tf.range(9, dtype=tf.int64)
expected = alone.items.table.top_k(alone.users(users), 7, strings=True)[1]
found = model.items.table.top_k(model.users(users), 7, strings=True)[1]
np.testing.assert_array_equal(found, expected)
specs = {"user": tf.TensorSpec([None], tf.int64), "seen": tf.TensorSpec([None, 1], tf.string)}
mxrec.export_model(model, sys.argv[1], input_signature=[specs])
loaded = tf.saved_model.load(sys.argv[1])
served = loaded.serve({"user": users, "seen": tf.fill([9, 1], "")})
np.testing.assert_array_equal(served["items"], expected)
assert set(model.items.table.random_keys(2000, strings=True)[0].numpy()) == {
    f"item {n}".encode() for n in range(40)
}

counting = sgd_layer(count_keys=True)
assert counting.table.random_keys(3)[0].shape == (0,)
step(counting, lambda: counting(np.repeat(keys, counts)))
np.testing.assert_array_equal(counting.table.usage(keys), ranks * counts)
for power in 0, 0.5:
    draw = tf.function(lambda: counting.table.random_keys(30_000 + rank, power=power, seed=1))
    drawn, log_chances = map(np.asarray, draw())
    assert len(drawn) == 30_000 + rank
    assert_drawn_by(counts**power, drawn[:10_000], log_chances[:10_000])
    firsts = mxrec._comm.together.all_gather("test", drawn[:9].tolist())
    assert len(set(map(tuple, firsts))) == ranks

with pytest.raises(tf.errors.InvalidArgumentError, match="is_dp=True"):
    step(layer, lambda: layer.table.export()[1])
copied = sgd_layer(is_dp=True)
copied.table.assign([1], [[5.0]])
step(copied, lambda: copied.table.export()[1] * rank)
assert copied.table.lookup([1]).numpy().item() == 5 - (ranks - 1) / 2
"""


@pytest.mark.slow
def test_every_rank_gets_the_answer_of_the_whole_table(tmp_path):
    mpirun(3, JOB, tmp_path)
