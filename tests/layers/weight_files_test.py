"""Keras's and TensorFlow's own ways of saving carry a table's whole state."""

import pickle

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import assert_close, rows, run_python, sgd_layer, step, whole_state
from tests.models import THRESHOLDS, batch, click_model, model_state, train

WAYS = ["keras", "weights", "checkpoint"]


def save(way, model, folder):
    if way == "keras":
        model.save(folder / "m.keras")
    elif way == "weights":
        model.save_weights(folder / "m.weights.h5")
    else:
        tf.train.Checkpoint(model=model).write(str(folder / "m"))


def load(way, model, folder):
    if way == "keras":
        return keras.saving.load_model(folder / "m.keras")
    if model.compiled:
        model.optimizer.build(model.trainable_variables)
    if way == "weights":
        model.load_weights(folder / "m.weights.h5")
    else:
        tf.train.Checkpoint(model=model).read(str(folder / "m")).assert_consumed()
    return model


def holding(layer):
    return keras.Sequential([keras.Input((), dtype="int64"), layer])


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [None, 3])
def test_resuming_in_a_new_process_equals_never_stopping(tmp_path, accumulation):
    model = click_model(1, THRESHOLDS, gradient_accumulation_steps=accumulation)
    train(model, range(4))
    for way in WAYS:
        save(way, model, tmp_path)
    train(model, range(4, 9))
    code = f"""
        import pathlib, pickle, sys
        from tests.models import THRESHOLDS, click_model, model_state, train
        from tests.layers.weight_files_test import WAYS, load
        folder, states = pathlib.Path(sys.argv[1]), {{}}
        for way in WAYS:
            fresh = click_model(2, THRESHOLDS, gradient_accumulation_steps={accumulation})
            model = load(way, fresh, folder)
            train(model, range(4, 9))
            states[way] = model_state(model)
        (folder / "states").write_bytes(pickle.dumps(states))
    """
    run_python(code, tmp_path)
    resumed = pickle.loads((tmp_path / "states").read_bytes())
    np.testing.assert_equal(resumed, dict.fromkeys(WAYS, model_state(model)))


@pytest.mark.parametrize("way", WAYS)
def test_each_key_gets_its_own_row_back_and_other_keys_go(tmp_path, way):
    keys = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 300_000)
    values = np.arange(8 * len(keys), dtype=np.float32).reshape(-1, 8)
    layer, other = sgd_layer(8), sgd_layer(8)
    layer.table.assign(keys, values)
    other.table.assign([1], np.ones((1, 8)))
    save(way, holding(layer), tmp_path)
    del layer
    table = load(way, holding(other), tmp_path).layers[0].table
    assert table.size() == len(keys)
    np.testing.assert_array_equal(table.lookup(keys), values)


@pytest.mark.parametrize("way", WAYS)
def test_is_save_false_leaves_a_table_out(tmp_path, way):
    layer = sgd_layer(is_save=False)
    layer.table.assign([1], [[1]])
    save(way, holding(layer), tmp_path)
    assert rows(load(way, holding(sgd_layer(is_save=False)), tmp_path).layers[0]) == {}


def test_a_checkpoint_restores_a_table_that_is_created_later(tmp_path):
    layer = sgd_layer()
    layer.table.assign([1], [[5]])
    path = tf.train.Checkpoint(layer=layer).write(str(tmp_path / "c"))
    checkpoint = tf.train.Checkpoint()
    checkpoint.read(path)
    checkpoint.layer = sgd_layer()
    assert rows(checkpoint.layer) == {1: [5]}


def test_model_export_carries_the_rows(tmp_path):
    model = click_model()
    train(model, range(3))
    inputs = batch(0)[0]
    model.export(tmp_path, verbose=False)
    served = tf.saved_model.load(str(tmp_path))
    assert_close(served.serve(inputs), model(inputs), 1e-6)


def test_the_config_round_trips(tmp_path):
    mxrec.init(use_dynamic=False)
    layer = mxrec.SparseEmbedding(
        np.int64(3),
        combiner="sqrtn",
        optimizer=keras.optimizers.Ftrl(0.5, beta=0.25),
        embeddings_initializer=keras.initializers.TruncatedNormal(1, 2),
        default_value=np.arange(3),
        padding_idx=-(2**63),
        padding_keys=np.array([2**63 - 1]),
        padding_keys_mask=True,
        padding_keys_len=np.int32(7),
        device_vocabulary_size=50,
        host_vocabulary_size=60,
        send_count=9,
        ssd_vocabulary_size=70,
        ssd_data_path=[tmp_path / "a", tmp_path / "b"],
        access_threshold=2,
        eviction_threshold=2**62,
        faae_coefficient=3,
        name="items",
    )
    model = keras.models.model_from_json(holding(layer).to_json())
    assert model.layers[0].get_config() == layer.get_config()
    padding_key = np.array([2**63 - 1])
    assert_close(model.layers[0].table.lookup(padding_key), layer.table.lookup(padding_key), 0)


def test_a_shared_optimizer_is_still_shared_after_loading(tmp_path):
    optimizer = keras.optimizers.Adagrad(0.5)
    model = holding(sgd_layer(optimizer=optimizer))
    model.compile(optimizer, "mse")
    model.train_on_batch(np.array([1]), np.array([1.0]))
    save("keras", model, tmp_path)
    loaded = load("keras", None, tmp_path)
    loaded.optimizer.learning_rate = optimizer.learning_rate = 0.125
    for each in (model, loaded):
        each.train_on_batch(np.array([1]), np.array([1.0]))
    assert rows(loaded.layers[0]) == rows(model.layers[0])


def test_masks_and_nested_layers_survive_a_keras_file(tmp_path):
    ids = keras.Input((2,), dtype="int64")
    layer = sgd_layer(padding_idx=0)
    layer.table.assign([1], [[4]])
    inner = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(layer(ids)))
    save("keras", keras.Sequential([keras.Input((2,), dtype="int64"), inner]), tmp_path)
    assert_close(load("keras", None, tmp_path)(np.array([[1, 0]])), [[4]])


def test_a_model_can_be_pickled():
    model = click_model()
    train(model, range(2))
    np.testing.assert_equal(model_state(pickle.loads(pickle.dumps(model))), model_state(model))


def test_another_optimizer_keeps_the_rows_and_starts_afresh(tmp_path):
    saved = sgd_layer(optimizer=keras.optimizers.Adam(3.0))
    step(saved, lambda: saved([1]))
    save("weights", holding(saved), tmp_path)
    layer = sgd_layer(optimizer=keras.optimizers.Adagrad(1.0, initial_accumulator_value=0))
    with pytest.warns(UserWarning, match="saved with adam"):
        load("weights", holding(layer), tmp_path)
    step(layer, lambda: layer([1]))
    assert_close(layer([1]), saved([1]) - 1)


def replace(name, value):
    def change(store):
        del store[name]
        if value is not None:
            store[name] = value

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replace("format_version", 99), "format version 99"),
        (replace("keys", None), "hold no 'keys'"),
        (replace("keys", np.array([1, 1])), "appears twice"),
        (replace("keys", np.array([1])), "must have shape"),
        (replace("values", np.zeros((2, 3), np.float32)), "has dim=1"),
        (replace("counters", np.array([1])), "must have shape"),
    ],
)
def test_damaged_weights_leave_the_table_as_it_was(tmp_path, change, message):
    layer = sgd_layer()
    step(layer, lambda: layer([1, 2]))
    model = holding(layer)
    save("weights", model, tmp_path)
    with h5py.File(tmp_path / "m.weights.h5", "r+") as file:
        change(file["layers/sparse_embedding/vars"])
    step(layer, lambda: layer([3]))
    before = whole_state(layer)
    with pytest.raises(ValueError, match=message):
        load("weights", model, tmp_path)
    np.testing.assert_equal(whole_state(layer), before)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.embedding, self.dense = mxrec.SparseEmbedding(2), keras.layers.Dense(1)

    def call(self, ids):
        return self.dense(self.embedding(ids))


def test_a_subclassed_model_survives_a_keras_file(tmp_path):
    model, ids = Subclassed(), np.array([2**60, 2**60 + 1])
    model.compile("sgd", "mse")
    model.fit(ids, np.arange(2.0), verbose=0)
    save("keras", model, tmp_path)
    assert_close(load("keras", None, tmp_path)(ids), model(ids), 0)
