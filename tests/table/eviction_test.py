"""Admission and eviction."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import (
    as_kind,
    assert_close,
    eager_and_traced,
    rows,
    sgd_layer,
    step,
    whole_state,
)


def pending(layer):
    return {key: count for key, count, _ in whole_state(layer)["pending"]}


def train(layer, ids, timestamps=None):
    step(layer, lambda: layer(ids, timestamps=timestamps, training=True))


def test_counting_under_fit():
    layer = sgd_layer(access_threshold=3)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile("sgd", "mse")
    for ids in ([7, 7, 7, 8], [8]):
        model.train_on_batch(np.array(ids), np.ones(len(ids)))
    model.predict(np.array([8]), verbose=0)
    model.evaluate(np.array([8]), np.ones(1), verbose=0)
    assert (rows(layer), pending(layer)) == ({7: [1.5]}, {8: 2})
    assert layer.table.stats()["pending_keys"] == 1


def test_a_waiting_key_reads_the_default_and_is_admitted_with_that_steps_gradient():
    layer = sgd_layer(access_threshold=2, embeddings_initializer="ones", default_value=5)
    train(layer, [1])
    assert_close(layer([1], training=True), [[5]])
    step(layer, lambda: 3 * layer([1], training=True))
    assert (rows(layer), pending(layer)) == ({1: [1 - 3]}, {})


def test_a_waiting_key_still_counts_in_its_bags_divisor():
    layer = sgd_layer(combiner="mean", access_threshold=2)
    train(layer, [[1, 1, 2, 3]])
    assert rows(layer) == {1: [-0.5]}


def test_each_occurrence_of_each_lookup_counts_by_the_coefficient():
    layer = sgd_layer(access_threshold=100, faae_coefficient=7, padding_idx=0)
    step(layer, lambda: layer([1, 1, 0]) + layer([1, 2, 0]))
    assert pending(layer) == {1: 21, 2: 7}


def test_only_applied_steps_count():
    layer = sgd_layer(access_threshold=9)
    step(layer, lambda: np.nan * layer([1]))
    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=2)
    step(layer, lambda: layer([2]), optimizer)
    assert pending(layer) == {}
    step(layer, lambda: layer([2]), optimizer)
    assert pending(layer) == {2: 2}


def test_assign_admits_and_remove_forgets_a_count():
    layer = sgd_layer(access_threshold=3)
    train(layer, [1, 2, 3])
    layer.table.assign([1], [[4]])
    layer.table.remove([2])
    assert (rows(layer), pending(layer)) == ({1: [4]}, {3: 1})


def test_a_step_that_finds_the_table_full_counts_nothing():
    layer = sgd_layer(access_threshold=2, device_vocabulary_size=1)
    train(layer, [1, 2, 3])
    before = whole_state(layer)
    with pytest.raises(tf.errors.ResourceExhaustedError):
        train(layer, [1, 2, 4])
    np.testing.assert_equal(whole_state(layer), before)


@eager_and_traced
def test_eviction_by_steps_at_its_boundary(run):
    layer = sgd_layer(eviction_threshold=2)
    for key in (1, 2, 3):
        train(layer, [key])
        layer([1, 2, 3])
    assert run(layer.table.evict)() == 1
    assert set(rows(layer)) == {2, 3}
    assert layer.table.stats()["evicted"] == 1


@eager_and_traced
@pytest.mark.parametrize("kind", ["dense", "ragged", "sparse"])
@pytest.mark.parametrize("combiner", [None, "sum"])
def test_eviction_by_timestamps(run, kind, combiner):
    layer = sgd_layer(combiner=combiner, eviction_threshold=100, padding_idx=0)
    ids = as_kind(kind, [[1, 2], [], [2, 3], [4]], np.int64)

    def loss():
        output = layer(ids, timestamps=tf.constant([[800], [1000], [901], [900]]))
        return getattr(output, "flat_values", output)

    run(step)(layer, loss, keras.optimizers.SGD())
    assert whole_state(layer)["last_seen"].tolist() == [800, 901, 901, 900]
    assert (layer.table.evict(), set(rows(layer))) == (2, {2, 3})


def test_the_clock_and_a_keys_time_never_go_back():
    layer = sgd_layer(eviction_threshold=2**63 - 1)
    train(layer, [1], [2**63 - 1])
    train(layer, [1, 2, 3], [5, 1, -5])
    assert (layer.table.evict(), set(rows(layer))) == (1, {1, 2})
    assert layer.table.stats()["clock"] == 2**63 - 1


def test_keys_from_before_the_first_timestamps_count_from_them():
    layer = sgd_layer(eviction_threshold=10)
    layer.table.assign([1], [[1]])
    train(layer, [2], [1_700_000_000])
    assert layer.table.evict() == 0
    train(layer, [2], [1_700_000_010])
    assert (layer.table.evict(), set(rows(layer))) == (1, {2})


def test_a_returning_key_starts_afresh():
    adagrad = keras.optimizers.Adagrad(1.0, initial_accumulator_value=0)
    layer = sgd_layer(optimizer=adagrad, access_threshold=2, eviction_threshold=1)
    for ids in ([1, 1, 2], [3]):
        train(layer, ids)
    assert (layer.table.evict(), pending(layer)) == (1, {3: 1})
    train(layer, [1, 2])
    assert rows(layer) == {}
    train(layer, [1])
    assert_close(rows(layer)[1], [-1])


def test_padding_keys_stay():
    mxrec.init(use_dynamic=False)
    layer = sgd_layer(
        padding_keys=1, padding_keys_mask=True, padding_keys_len=9, eviction_threshold=0
    )
    layer.table.assign([1, 2], [[1], [2]])
    assert (layer.table.evict(), rows(layer)) == (1, {1: [1]})


def test_an_endless_stream_reuses_its_memory():
    layer = sgd_layer(8, access_threshold=2, eviction_threshold=2)
    sizes = []
    for number in range(40):
        fresh = np.arange(20_000) + number * 20_000
        train(layer, np.append(fresh, fresh[:5000]))
        layer.table.evict()
        sizes.append(layer.table.stats()["bytes"])
    assert max(sizes) < 1.1 * sizes[5]


def test_a_waiting_key_takes_at_most_32_bytes():
    layer = sgd_layer(access_threshold=2, eviction_threshold=99)
    empty = layer.table.stats()["bytes"]
    for number in range(1, 21):
        train(layer, np.arange(10_000) + number * 10_000)
        assert layer.table.stats()["bytes"] - empty <= 32 * 10_000 * number


def test_feature_specs_set_the_thresholds_and_bring_the_timestamps():
    layer = mxrec.create_table(tf.int64, 1, "items", "zeros", optimizer=keras.optimizers.SGD(1.0))
    layer.table.assign([9], [[9]])
    read = tf.function(lambda: layer([1, 9])).get_concrete_function()
    spec = mxrec.FeatureSpec("item", access_threshold=4, eviction_threshold=50, faae_coefficient=2)
    mxrec.FeatureSpec("time", is_timestamp=True)
    optimizer = keras.optimizers.SGD()
    run = tf.function(
        lambda batch: step(layer, lambda: mxrec.sparse_lookup(layer, spec, batch=batch), optimizer)
    )
    run({"item": tf.constant([1, 1, 2]), "time": tf.constant([100, 100, 100])})
    assert (rows(layer), pending(layer)) == ({9: [9], 1: [-2]}, {2: 2})
    assert_close(read(), [[-2], [9]])
    run({"item": tf.constant([1, 1, 1]), "time": tf.constant([150, 150, 150])})
    assert (layer.table.evict(), set(rows(layer)), pending(layer)) == (1, {1}, {})
    assert layer.get_config()["access_threshold"] == 4


@pytest.mark.parametrize(
    "other",
    [
        {"access_threshold": 3},
        {"access_threshold": 2, "faae_coefficient": 2},
        {"eviction_threshold": 6},
    ],
)
def test_specs_of_one_table_must_agree(other):
    def look_up(**thresholds):
        return mxrec.sparse_lookup(layer, mxrec.FeatureSpec("a", **thresholds), batch={"a": [1]})

    layer = sgd_layer(eviction_threshold=5)
    for thresholds in (
        {"access_threshold": 2},
        {},
        {"access_threshold": 2, "eviction_threshold": 5},
    ):
        look_up(**thresholds)
    with pytest.raises(ValueError, match="same thresholds"):
        look_up(**other)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"access_threshold": -1}, ValueError),
        ({"access_threshold": 2**31}, ValueError),
        ({"access_threshold": 1.5}, TypeError),
        ({"eviction_threshold": -1}, ValueError),
        ({"faae_coefficient": 0, "access_threshold": 1}, ValueError),
        ({"faae_coefficient": 2}, ValueError),
    ],
)
def test_bad_thresholds_are_named(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        sgd_layer(**arguments)


def test_bad_timestamps_are_named():
    layer = sgd_layer(eviction_threshold=1)
    with pytest.raises(TypeError, match="integers"):
        layer([1], timestamps=[1.5])
    with pytest.raises(tf.errors.InvalidArgumentError, match="one value for each sample"):
        layer([[1, 2], [3, 4]], timestamps=[1])


def test_counts_and_times_restored_before_a_spec_sets_its_thresholds_are_kept(tmp_path):
    saved, layer = sgd_layer(access_threshold=2, eviction_threshold=9), sgd_layer()
    for ids in ([1, 1, 2], [3, 3]):
        train(saved, ids)
    mxrec.save_checkpoint(saved, tmp_path)
    mxrec.restore_checkpoint(layer, tmp_path)
    spec = mxrec.FeatureSpec("a", access_threshold=2, eviction_threshold=9)
    mxrec.sparse_lookup(layer, spec, batch={"a": [1]})
    np.testing.assert_equal(whole_state(layer), whole_state(saved))


def test_assigned_keys_in_the_first_timed_step_take_their_own_times():
    layer = sgd_layer(eviction_threshold=50)
    layer.table.assign([1, 2], [[1], [2]])
    train(layer, [1, 2], [0, 100])
    assert (layer.table.evict(), set(rows(layer))) == (1, {2})
