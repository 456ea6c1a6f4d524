"""What one rank's bad input does to a step that real ranks share."""

import pytest

from tests.mpi import mpirun

JOB = """
    import os, sys, numpy as np, pytest, tensorflow as tf, mxrec
    from tests.helpers import rows, sgd_layer, step, whole_state

    mxrec.init(timeout=120)
    rank, now, keys = int(os.environ["OMPI_COMM_WORLD_RANK"]), 1_700_000_000, np.arange(8)

    def train(layer, ids, gradient=1.0, **arguments):
        step(layer, lambda: layer(ids, training=True, **arguments) * gradient)

    for is_dp in False, True:
        # One key, so that one rank owns none of the step. The first try has no clock to go by.
        layer = sgd_layer(eviction_threshold=100, name=f"timed_{is_dp}", is_dp=is_dp)
        for _ in range(2):
            before = whole_state(layer)
            with pytest.raises(tf.errors.InvalidArgumentError, match="timed.*set_clock"):
                train(layer, [5], timestamps=np.int64([now * 1000**rank]))
            np.testing.assert_equal(whole_state(layer), before)
            train(layer, [5], timestamps=[now])
        assert layer.table.stats()["clock"] == now

        # Only the ranks' mean overflows, and then only one rank's own sum.
        layer = sgd_layer(name=f"large_{is_dp}", is_dp=is_dp)
        layer.table.assign([0], [[-2e38]])
        train(layer, keys, np.float32([[2e38]] + [[1]] * 7))
        train(layer, [1, 1, 2], np.float32([[2e38 * rank]] * 2 + [[1]]))
        assert layer(keys).numpy()[:, 0].tolist() == [np.float32(-2e38), -1, -2] + [-1] * 5
        assert layer.table._core.stats().steps == 2
        assert layer.table._core.stats().skipped_steps == len({0, 1} & set(rows(layer)))

        layer = sgd_layer(combiner="mean", name=f"long_{is_dp}", is_dp=is_dp)
        train(layer, np.zeros((1, 10**6), np.int64), 0.1)
        np.testing.assert_allclose(layer(np.zeros((1, 10**6), np.int64)), -0.1, rtol=1e-5)
    sys.stdout.write("done\\n")
"""


@pytest.mark.slow
def test_a_leap_is_refused_everywhere_an_overflow_spares_one_row_and_long_sums_hold():
    assert mpirun(2, JOB).stdout.count("done") == 2
