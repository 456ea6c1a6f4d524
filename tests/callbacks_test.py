"""The Evict, Checkpoint and TableStats callbacks, and the summaries."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec import callbacks
from tests.helpers import rows, sgd_layer


def fit(layer, callback, steps=6, epochs=1, **compile_arguments):
    """Step n of an epoch trains key n."""
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile("sgd", "mse", **compile_arguments)
    data = np.arange(steps), np.ones(steps)
    return model.fit(*data, 1, epochs, verbose=0, shuffle=False, callbacks=[callback]).history


@pytest.mark.parametrize(
    ("interval", "steps_per_execution", "kept"),
    [
        ({}, 1, {5}),
        ({"every_steps": 4}, 1, {3, 4, 5}),
        ({"every_steps": 4}, 2, {3, 4, 5}),
        ({"every_seconds": 1e-9}, 1, {5}),
        ({"every_seconds": 1e9}, 1, set(range(6))),
    ],
)
def test_evict(interval, steps_per_execution, kept):
    layer = sgd_layer(eviction_threshold=1)
    fit(layer, callbacks.Evict(**interval), steps_per_execution=steps_per_execution)
    assert set(rows(layer)) == kept


def test_evict_needs_a_table_that_evicts():
    with pytest.raises(ValueError, match="eviction_threshold"):
        fit(sgd_layer(), callbacks.Evict())


@pytest.mark.parametrize(("interval", "steps"), [({}, [6, 12]), ({"every_steps": 5}, [5, 10, 12])])
def test_checkpoint(tmp_path, interval, steps):
    fit(sgd_layer(), callbacks.Checkpoint(tmp_path, delta=True, **interval), epochs=2)
    assert len(list(tmp_path.iterdir())) == len(steps)
    for step in steps:
        layer = sgd_layer()
        mxrec.restore_checkpoint(layer, tmp_path, step=step)
        assert layer.table.stats()["steps"] == step
        assert set(rows(layer)) == set(range(min(step, 6)))


def test_table_stats_reach_the_logs_and_an_event_file(tmp_path):
    layer = sgd_layer(access_threshold=2, name="users")
    history = fit(layer, callbacks.TableStats(tmp_path), epochs=2)
    assert (history["users/keys"], history["users/pending_keys"]) == ([0, 6], [6, 0])
    written = {
        event.step: (value.metadata.plugin_data.plugin_name, tf.make_ndarray(value.tensor))
        for path in tmp_path.iterdir()
        for record in tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
        for event in [tf.compat.v1.Event.FromString(record)]
        for value in event.summary.value
        if value.tag == "users/keys"
    }
    assert written == {0: ("scalars", 0), 1: ("scalars", 6)}


@pytest.mark.parametrize("interval", [{"every_steps": 0}, {"every_seconds": -1}])
def test_bad_intervals_are_named(interval):
    with pytest.raises(ValueError, match=next(iter(interval))):
        callbacks.Evict(**interval)


def test_summaries_show_what_a_table_holds():
    layer = sgd_layer(16, name="users")
    layer.table.assign(np.arange(2000), np.zeros((2000, 16)))
    model, lines = keras.Sequential([keras.Input((), dtype="int64"), layer]), []
    model.summary(print_fn=lines.append)
    assert re.search(r"32,000.*\(grows\)", lines[0], re.DOTALL)
    mxrec.summary(model, lines.append)
    expected = ["users", "16", "sgd", "HBM", "2,000", "0", f"{layer.table.stats()['bytes']:,}", "0"]
    assert lines[-1].splitlines()[1].split() == expected
