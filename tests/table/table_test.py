"""`layer.table`, fixed capacity, and threads."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import (
    as_kind,
    assert_close,
    eager_and_traced,
    numbered_layer,
    on_disk,
    rows,
    run_python,
    sgd_layer,
    step,
    whole_state,
)


@eager_and_traced
def test_direct_access(run):
    table = sgd_layer(2, default_value=-1).table

    def use():
        table.assign([5, 6, 7, 5], [[0, 0], [6, 60], [7, 70], [5, 50]])
        table.remove([6, 99])
        return table.size(), table.lookup([[5, 6]]), table.export(), table.evict(), table.stats()

    size, looked_up, (keys, values), evicted, stats = run(use)()
    assert (size, evicted) == (2, 0)
    assert_close(looked_up, [[[5, 50], [-1, -1]]])
    assert_close(values, np.outer(keys, [1, 10]))
    expected = {"keys": 2, "inserted": 3, "evicted": 0, "pending_keys": 0, "disk_keys": 0}
    assert {name: stats[name] for name in expected} == expected
    assert stats["bytes"] > 0
    assert stats["cache_hit_rate"] == 1


def test_assign_keeps_optimizer_state_and_remove_forgets_it():
    layer = sgd_layer(optimizer=keras.optimizers.Adagrad(1.0, initial_accumulator_value=0))
    step(layer, lambda: 3 * layer([1, 2]))
    layer.table.assign([1], [[0]])
    layer.table.remove([2])
    step(layer, lambda: 4 * layer([1, 2]))
    assert_close(layer([1, 2]), [[-4 / 5], [-1]])


@pytest.mark.parametrize("values", [[[1, 2, 3]], [[1, 2], [3, 4]], [1, 2]])
def test_values_of_the_wrong_shape_change_nothing(values):
    layer = numbered_layer([1], name="users")
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"'users'.*shape \[1,2\]"):
        layer.table.assign([4], values)
    assert rows(layer) == {1: [1, 10]}


@pytest.mark.parametrize("argument", ["device_vocabulary_size", "host_vocabulary_size"])
def test_a_full_table_names_its_argument_and_stays_as_it_was(argument):
    layer = numbered_layer([1, 2], **{argument: 3})
    before = whole_state(layer)
    for overfill in (
        lambda: step(layer, lambda: layer([1, 3, 4])),
        lambda: layer.table.assign([1, 3, 4], np.zeros((3, 2))),
    ):
        with pytest.raises(tf.errors.ResourceExhaustedError, match=f"{argument}=3"):
            overfill()
        np.testing.assert_equal(whole_state(layer), before)
    step(layer, lambda: layer([3, 3, 3]))
    layer.table.remove([1])
    step(layer, lambda: layer([4]))
    assert set(rows(layer)) == {2, 3, 4}


def test_dynamic_expansion_lifts_the_capacity():
    mxrec.init(use_dynamic_expansion=True)
    assert numbered_layer(range(5), device_vocabulary_size=2).table.size() == 5


def test_a_large_capacity_takes_no_memory_up_front():
    assert sgd_layer(64, device_vocabulary_size=10**9).table.stats()["bytes"] < 10**6


def test_a_learning_rate_that_is_not_finite_changes_nothing():
    layer = numbered_layer([1], optimizer=keras.optimizers.SGD(float("nan")))
    with pytest.raises(tf.errors.InvalidArgumentError, match="learning rate"):
        step(layer, lambda: layer([1, 2]))
    assert rows(layer) == {1: [1, 10]}


def test_lookups_from_threads_see_whole_steps_while_another_trains():
    layer, optimizer, keys = sgd_layer(32), keras.optimizers.SGD(), np.arange(20_000)
    train = tf.function(lambda: step(layer, lambda: layer(keys), optimizer))
    read = tf.function(lambda: layer(keys)).get_concrete_function()

    def reader():
        return [np.unique(read()).tolist() for _ in range(15)]

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(reader) for _ in range(3)]
        for _ in range(30):
            train()
    for seen in (future.result() for future in readers):
        assert all(len(values) == 1 for values in seen)
        assert seen == sorted(seen, reverse=True)
    assert_close(layer(keys), np.full((20_000, 32), -30))


@pytest.mark.slow
def test_results_do_not_depend_on_threads_or_the_instruction_set():
    code = """
        import hashlib, sys
        import tensorflow as tf
        tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))
        import numpy as np, mxrec
        from tests.helpers import step
        layer = mxrec.SparseEmbedding(20, combiner="sqrtn", seed=1)
        rng = np.random.default_rng(0)
        for _ in range(3):
            ids = rng.zipf(1.2, (2000, 16))
            step(layer, lambda: layer(ids, training=True) ** 2)
        print(hashlib.sha256(layer.table.export()[1].numpy()).hexdigest())
    """
    assert run_python(code, 1, MXREC_ISA="baseline").stdout == run_python(code, 5).stdout


@pytest.mark.slow
def test_a_bad_mxrec_isa_lists_the_supported_sets_with_the_default_first():
    cpu = set(Path("/proc/cpuinfo").read_text().split())
    expected = ["avx2", "baseline"] if "avx2" in cpu else ["baseline"]
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= cpu:
        expected[:0] = ["avx512-l2", "avx512"]
    result = run_python("import mxrec; mxrec.SparseEmbedding(4)([1])", check=False, MXREC_ISA="mmx")
    assert f"this processor runs: {' '.join(expected)}" in result.stderr


@eager_and_traced
@pytest.mark.parametrize("kind", ["dense", "ragged", "sparse"])
def test_contains_tells_known_keys_from_cold_ones_and_inserts_nothing(run, kind, tmp_path):
    layer = sgd_layer(access_threshold=2, padding_idx=0, **on_disk(tmp_path, 1))
    step(layer, lambda: layer([0, 0, 1, 1, 2, 2, 3]))
    before = layer.table.stats()
    found = run(layer.table.contains)(as_kind(kind, [[0, 1, 2], [3, 4, 2]], np.int64))
    flat = tf.reshape(found, [-1]) if kind == "dense" else found.values
    assert flat.numpy().tolist() == [False, True, True, False, False, True]
    assert layer.table.stats() == before


def test_an_export_knows_the_same_keys(tmp_path):
    class Cold(keras.Model):
        def __init__(self):
            super().__init__()
            padding = {"padding_keys": [1, 2], "padding_keys_mask": True, "padding_keys_len": 9}
            self.items, self.other = sgd_layer(**padding), sgd_layer()

        def call(self, ids):
            return self.items.table.contains(ids)

    model, ids = Cold(), tf.constant([[0, 1], [2, 3]], tf.int64)
    model.items.table.assign([2, 3], [[0.0], [0.0]])
    mxrec.export_model(model, tmp_path, input_signature=[tf.TensorSpec([None, 2], tf.int64)])
    served = tf.saved_model.load(str(tmp_path))
    for call in (model, served.serve):
        assert call(ids).numpy().tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize("count", [0, 1, 7, 50, 999])
def test_a_sample_is_spread_over_the_live_rows(tmp_path, count):
    layer = numbered_layer(range(100), **on_disk(tmp_path, 5))
    layer.table.remove(range(0, 100, 2))
    keys, values = (each.numpy() for each in layer.table.sample(count))
    assert len(set(keys)) == len(keys) == min(count, 50) and all(keys % 2)
    assert not count or abs(keys.mean() - 50) <= 2
    assert_close(values, np.outer(keys, [1, 10]))


def test_stats_count_the_ids_that_had_no_row():
    layer = numbered_layer(padding_idx=-1, combiner="sum")
    layer([[1, 1, 77, -1]])
    layer([[77, 78]], training=True)
    assert [layer.table.stats()[name] for name in ("looked_up", "missed")] == [5, 3]
