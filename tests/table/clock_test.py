"""Timestamps in the wrong unit, and Table.set_clock."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import eager_and_traced, rows, sgd_layer, step, whole_state

NOW, DAY, WEEK = 1_700_000_000, 86_400, 7 * 86_400


def weekly(**arguments):
    return sgd_layer(eviction_threshold=WEEK, name="items", **arguments)


def train(layer, ids, times, optimizer=None):
    times = np.broadcast_to(np.int64(times), len(ids))
    step(layer, lambda: layer(np.array(ids), timestamps=times, training=True), optimizer)


def refused():
    return pytest.raises(tf.errors.InvalidArgumentError, match=r"'items'.*set_clock")


@eager_and_traced
def test_a_sample_in_milliseconds_is_refused_and_changes_nothing(run):
    layer, optimizer = weekly(), keras.optimizers.SGD()
    train(layer, range(1000), NOW)
    before = whole_state(layer)
    with refused():
        run(lambda: train(layer, [5000], NOW * 1000, optimizer))()
    np.testing.assert_equal(whole_state(layer), before)
    train(layer, [1], NOW + DAY)
    assert layer.table.evict() == 0
    assert layer.table.size() == 1000


@pytest.mark.parametrize("bad", [1, 999])
def test_so_is_a_first_batch_of_mixed_units(bad):
    layer = weekly()
    with refused():
        train(layer, range(1000), [NOW * 1000] * bad + [NOW] * (1000 - bad))
    assert rows(layer) == {}


def test_the_other_tables_of_a_refused_step_stay_as_they_were():
    layers = [sgd_layer(), weekly()]
    collection = mxrec.SparseEmbeddingCollection(dict(zip("ab", layers, strict=True)))
    ids = np.array([1, 2])
    with refused():
        step(collection, lambda: layers[0](ids) + layers[1](ids, timestamps=[NOW, NOW * 1000]))
    assert [rows(layer) for layer in layers] == [{}, {}]


@pytest.mark.parametrize("size", [1, 64])
@pytest.mark.parametrize(
    ("low", "high"),
    [(0, NOW), (NOW * 200, NOW * 1000), (NOW * 2 * 10**8, NOW * 10**9)],
    ids=["seconds", "milliseconds", "nanoseconds"],
)
def test_shuffled_times_over_decades_are_accepted(size, low, high):
    layer, batches = weekly(), np.random.default_rng(0).integers(low, high, (30, size))
    for times in batches:
        train(layer, range(size), times)
    assert layer.table.stats()["clock"] == batches.max()


def test_counters_and_missing_times_are_accepted():
    layer = weekly()
    for times in ([0, 1], [2, 1000], [10**6, 3], [0, NOW], [-1, NOW + 1]):
        train(layer, [1, 2], times)
        assert layer.table.stats()["clock"] == max(times)


def test_set_clock_lets_a_jump_through():
    layer = weekly()
    train(layer, [1], NOW)
    layer.table.set_clock(NOW * 1000)
    train(layer, [2], NOW * 1000 + 5)
    assert (layer.table.evict(), rows(layer)) == (1, {2: [-1]})


@eager_and_traced
def test_set_clock_repairs_a_saved_table_and_a_delta_holds_the_repair(tmp_path, run):
    def new_model():
        layer = weekly(access_threshold=2)
        return keras.Sequential([keras.Input((), dtype="int64"), layer]), layer

    # As mxrec 0.1 left it: a row and a count from the future, and the clock with them.
    model, layer = new_model()
    train(layer, [1000, 1000, 1001], NOW * 1000)
    train(layer, [*range(1000)] * 2, NOW - DAY)
    mxrec.save_checkpoint(model, tmp_path, delta=True)

    model, layer = new_model()
    mxrec.restore_checkpoint(model, tmp_path)
    run(layer.table.set_clock)(NOW)
    assert layer.table.evict() == 0
    assert layer.table._core.stats().delta_base != 0
    mxrec.save_checkpoint(model, tmp_path, delta=True)

    model, restored = new_model()
    mxrec.restore_checkpoint(model, tmp_path)
    np.testing.assert_equal(whole_state(restored), whole_state(layer))
    train(restored, [0], NOW + WEEK - 1)
    assert (restored.table.evict(), set(rows(restored))) == (999, {0, 1000})
    train(restored, [0], NOW + WEEK)
    assert (restored.table.evict(), restored.table.stats()["pending_keys"]) == (1, 0)


@pytest.mark.parametrize("batch_size", [8, 1000])
@pytest.mark.parametrize("place", [0, 999])
def test_one_sample_far_ahead_in_the_same_unit_evicts_nothing(batch_size, place):
    layer, times = weekly(), NOW + np.arange(1000)
    times[place] = 2**31 - 1
    for start in range(0, 1000, batch_size):
        train(layer, range(start, start + batch_size), times[start : start + batch_size])
    assert (layer.table.evict(), layer.table.size()) == (0, 1000)
    train(layer, [5000], NOW + 2 * WEEK)
    assert layer.table.evict() == 999
