"""The Evict, Checkpoint and TableStats callbacks, and the summaries."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec import callbacks
from tests.helpers import assert_close, rows, sgd_layer


def fit(layer, *callbacks, steps=6, epochs=1, **compile_arguments):
    """Step n of an epoch trains key n."""
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile("sgd", "mse", **compile_arguments)
    data = np.arange(steps), np.ones(steps)
    return model.fit(*data, 1, epochs, verbose=0, shuffle=False, callbacks=list(callbacks)).history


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
    assert events(tmp_path, "users/keys") == {0: ("scalars", 0), 1: ("scalars", 6)}


def events(folder, tag):
    return {
        event.step: (value.metadata.plugin_data.plugin_name, tf.make_ndarray(value.tensor))
        for path in folder.rglob("*tfevents*")
        for record in tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
        for event in [tf.compat.v1.Event.FromString(record)]
        for value in event.summary.value
        if value.tag.endswith(tag)
    }


def assert_is_histogram_of(event, values):
    plugin, buckets = event
    assert plugin == "histograms" and buckets[:, 2].sum() == np.size(values)
    assert_close([buckets[0, 0], buckets[-1, 1]], [np.min(values), np.max(values)])


def test_table_stats_give_each_epochs_changes_and_the_spread_of_the_rows(tmp_path):
    layer = sgd_layer(
        2, optimizer="sgd", eviction_threshold=6, embeddings_initializer="uniform", name="users"
    )
    layer.table.assign([0, 1, 77], np.ones((3, 2)))
    history = fit(layer, callbacks.Evict(1), callbacks.TableStats(tmp_path), epochs=2)
    assert (history["users/new_keys"], history["users/evicted_keys"]) == ([4, 0], [1, 0])
    assert_close(history["users/miss_rate"], [4 / 6, 0])
    values = np.array(list(rows(layer).values()))
    norms = np.linalg.norm(values, axis=1)
    spread = [history[f"users/{name}"][1] for name in ("value_mean", "value_std", "row_norm")]
    assert_close(spread, [values.mean(), values.std(), norms.mean()])
    assert_is_histogram_of(events(tmp_path, "users/values")[1], values)
    assert_is_histogram_of(events(tmp_path, "users/row_norms")[1], norms)


def test_table_stats_count_what_is_evicted_between_epochs():
    layer = sgd_layer(eviction_threshold=0, name="users")
    history = fit(layer, callbacks.TableStats(), callbacks.Evict(), epochs=2)
    assert history["users/evicted_keys"] == [0, 6]


def test_tensorboards_histograms_show_the_rows(tmp_path):
    pytest.importorskip("tensorboard")
    layer = sgd_layer(2, access_threshold=2, embeddings_initializer="uniform", name="users")
    fit(layer, keras.callbacks.TensorBoard(tmp_path, histogram_freq=1, write_images=True), epochs=2)
    histograms = events(tmp_path, "users/anchor/histogram")
    assert histograms[0][1][:, 2].sum() == 0
    assert_is_histogram_of(histograms[1], list(rows(layer).values()))
    assert list(events(tmp_path, "users/anchor/image")[1][1][:2]) == [b"6", b"2"]


def test_the_projector_shows_each_table_by_key_or_string(tmp_path):
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin
    from werkzeug.test import Client

    inputs = [keras.Input((), dtype="int64"), keras.Input((), dtype="string")]
    users, tags = sgd_layer(2, name="users"), sgd_layer(2, name="tags", keep_strings=True)
    model = keras.Model(inputs, users(inputs[0]) + tags(inputs[1]))
    model.compile("sgd", "mse")
    data = [np.array([2**62 + 1, -7]), tf.constant(["jazz", "a\tb"])], np.eye(2) + 1
    board = keras.callbacks.TensorBoard(tmp_path, embeddings_freq=1)
    model.fit(*data, epochs=2, shuffle=False, verbose=0, callbacks=[board])

    routes = ProjectorPlugin(base_plugin.TBContext(logdir=str(tmp_path))).get_plugin_apps()
    assert len(Client(routes["/info"]).get("?run=.").json["embeddings"]) == 2
    for layer, labels in (users, [str(2**62 + 1), "-7"]), (tags, ["jazz", "'a\\tb'"]):
        tensor, metadata = (
            Client(routes[route]).get(f"?run=.&name={layer.name}")
            for route in ("/tensor", "/metadata")
        )
        assert metadata.text.splitlines() == labels
        shown = np.frombuffer(tensor.data, np.float32).reshape(2, 2)
        np.testing.assert_array_equal(shown, layer(data[0][layer is tags]))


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
    assert "Total params: 32,000 (125.00 KB)" in lines[0] and model.count_params() == 32_000
    layer([1, 2, 3, -1])
    mxrec.summary(model, lines.append)
    expected = ["users", "16", "sgd", "HBM", "2,000", "0", f"{layer.table.stats()['bytes']:,}", "0"]
    assert lines[-1].splitlines()[1].split() == [*expected, "2,000", "0", "25.0%"]


def test_table_stats_tells_tables_of_one_name_apart():
    towers = [keras.Sequential([sgd_layer(name="ids")], name=name) for name in "ab"]
    towers[1].layers[0].table.assign([77], [[1]])
    ids = keras.Input((), dtype="int64")
    history = fit(keras.Model(ids, towers[0](ids) + towers[1](ids)), callbacks.TableStats())
    assert (history["ids:0/keys"], history["ids:1/keys"]) == ([6], [7])
