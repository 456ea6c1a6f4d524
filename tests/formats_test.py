"""Files of every released format still open whole. Never rewrite a fixture: add one beside it.

Those in format_1 hold `models.click_model(0, THRESHOLDS, gradient_accumulation_steps=2)` after
`train` on batches 0 to 4. expected.json has what that model then read, and read after batches 5 to
7. format_2 holds the same state, as a full checkpoint and a delta with no change.
format_1/two_heads holds the layers `ctr` and `cvr`, with biases 1 and -5. released.py wrote those
in release_0_1, and released_0_2.py those in release_0_2.
`strings` holds table arrays of version 2: the rows 1 and 2, for "" and "é".
`bounded` holds `bounded_model()` after `train_bounded` on steps 0 to 19.
format_3 holds `decayed_model()` after `train_decayed` on steps 0 to 4.
"""

import json
import pickle
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests import released, released_0_2
from tests.helpers import FIXTURES, assert_close, sgd_layer, step
from tests.models import THRESHOLDS, batch, click_model, model_state, train

FOLDER = FIXTURES / "format_1"


@pytest.mark.parametrize("way", ["keras", "tensorflow", "checkpoints"])
def test_version_1(way):
    model = click_model(9, THRESHOLDS, gradient_accumulation_steps=2)
    model.optimizer.build(model.trainable_variables)
    if way == "keras":
        model = keras.saving.load_model(FOLDER / "model.keras")
    elif way == "tensorflow":
        tf.train.Checkpoint(model=model).read(str(FOLDER / way)).assert_consumed()
    else:
        mxrec.restore_checkpoint(model, FOLDER / way)
    expected = json.loads((FOLDER / "expected.json").read_text())
    assert_close(model(batch(0, 64)[0]), expected["saved"])
    train(model, range(5, 8))
    assert_close(model(batch(0, 64)[0]), expected["trained on"])


def test_keys_keep_their_owners():
    expected = json.loads((FOLDER / "expected.json").read_text())["owners"]
    assert (
        mxrec._tf.library.ops.mxrec_key_owners(np.arange(-8, 8), ranks=7).numpy().tolist()
        == expected
    )


RELEASE = FIXTURES / "release_0_1"
RECORDED = json.loads((RELEASE / "expected.json").read_text())
BUILDERS = {"collection": released.collection_model, "masked": released.masked_model}


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("way", ["keras", "weights.h5", "pickle"])
def test_models_of_the_first_release(name, way):
    model, path = BUILDERS[name](9), RELEASE / f"{name}.{way}"
    model.optimizer.build(model.trainable_variables)
    if way == "keras":
        model = keras.saving.load_model(path)
    elif way == "pickle":
        model.set_weights(pickle.loads(path.read_bytes()))
    else:
        model.load_weights(path)
    assert_close(released.reads(model), RECORDED[name])
    if way != "pickle":  # which holds no state of the model's optimizer
        released.train(model, range(3, 5))
        assert_close(released.reads(model), RECORDED[f"{name} trained on"])


@pytest.mark.parametrize("name", BUILDERS)
def test_exports_of_the_first_release(name):
    served = tf.saved_model.load(str(RELEASE / f"{name}_export"))
    assert_close(served.serve(released.batch(BUILDERS[name](9), 0)[0]), RECORDED[name])


def test_pickled_parts_of_the_first_release():
    layer, collection, spec, *_ = parts = pickle.loads((RELEASE / "parts.pickle").read_bytes())
    assert list(map(type, parts)) == list(map(type, released.parts()))
    assert_close(layer([7]), [[1, 2]])
    assert_close(collection({"item": [7]})["item"], [[1, 2]])
    mxrec.sparse_lookup(layer, spec, batch={"item": [7]})
    assert layer.get_config()["access_threshold"] == 3


def test_pickled_weights_name_the_module_that_they_always_have():
    assert b"mxrec._anchor" in pickle.dumps(released.parts()[0].get_weights())


def test_a_delta_chain_of_the_first_release():
    model = released.collection_model(9)
    for number in (2, 1, 3):
        mxrec.restore_checkpoint(model, RELEASE / "deltas", step=number)
        assert_close(released.reads(model), RECORDED[f"step {number}"])
    released.train(model, range(3, 5))
    assert_close(released.reads(model), RECORDED["deltas trained on"])


def test_version_2_matches_by_name():
    model = click_model(9, THRESHOLDS, gradient_accumulation_steps=2)
    mxrec.restore_checkpoint(model, FIXTURES / "format_2")
    expected = json.loads((FOLDER / "expected.json").read_text())
    assert_close(model(batch(0, 64)[0]), expected["saved"])
    train(model, range(5, 8))
    assert_close(model(batch(0, 64)[0]), expected["trained on"])
    model.get_layer("score").name = "other"
    with pytest.raises(ValueError, match="checkpoint has: 'score/kernel', 'score/bias'"):
        mxrec.restore_checkpoint(model, FIXTURES / "format_2")


@pytest.mark.parametrize("name", ["model.weights.h5", "checkpoints"])
def test_table_arrays_of_version_2_hold_strings(name):
    layer = mxrec.SparseEmbedding(1, optimizer="sgd", keep_strings=True, name="items")
    model, path = (
        keras.Sequential([keras.Input((), dtype="string"), layer]),
        FIXTURES / "strings" / name,
    )
    model.load_weights(path) if path.is_file() else mxrec.restore_checkpoint(model, path)
    strings, values = layer.table.export(strings=True)
    found = dict(zip(strings.numpy(), values.numpy().tolist(), strict=True))
    assert found == {b"": [1], "é".encode(): [2]}


def bounded_model():
    layers = {
        dtype: sgd_layer(
            3, row_dtype=dtype, when_full=rule, host_vocabulary_size=3, name=dtype, seed=1
        )
        for dtype, rule in [("bfloat16", "lfu"), ("float16", "lru")]
    }
    ids = keras.Input((), dtype="int64")
    return keras.Model(ids, [layer(ids) for layer in layers.values()], name="model")


def train_bounded(model, numbers):
    for number in numbers:
        ids = np.array([1, 1, 2 + number // 8])
        step(model, lambda ids=ids: 0.3 * tf.add_n(model(ids)))
    tables = (model.get_layer(name).table for name in ("bfloat16", "float16"))
    return [[x(range(8)).numpy().tolist() for x in (t.lookup, t.usage)] for t in tables]


@pytest.mark.parametrize("name", ["model.weights.h5", "checkpoints"])
def test_table_arrays_of_version_2_hold_scores_and_narrow_rows_that_round_as_before(name):
    model, path = bounded_model(), FIXTURES / "bounded" / name
    model.load_weights(path) if path.is_file() else mxrec.restore_checkpoint(model, path)
    expected = json.loads((path.parent / "expected.json").read_text())
    assert train_bounded(model, []) == expected["saved"]
    assert train_bounded(model, range(20, 36)) == expected["trained on"]


def test_a_new_delta_follows_checkpoints_of_version_1(tmp_path):
    model, other = (click_model(9, THRESHOLDS, gradient_accumulation_steps=2) for _ in range(2))
    directory = shutil.copytree(FOLDER / "checkpoints", tmp_path / "checkpoints")
    mxrec.restore_checkpoint(model, directory)
    train(model, range(5, 8))
    mxrec.save_checkpoint(model, directory, delta=True)
    manifests = [json.loads(path.read_text()) for path in sorted(directory.glob("*/manifest.json"))]
    assert [each["format_version"] for each in manifests] == [1, 1, 3]
    assert manifests[2]["parent"] == "checkpoint-000002"
    mxrec.restore_checkpoint(other, directory)
    np.testing.assert_equal(model_state(other), model_state(model))


def test_version_1_says_which_weights_it_cannot_tell_apart():
    x = keras.Input((1,))
    model = keras.Model(x, [keras.layers.Dense(1, name=name)(x) for name in ("ctr", "cvr")])
    with pytest.warns(
        UserWarning, match="version 1.*cannot be checked that 'ctr/bias'.*'cvr/bias'"
    ):
        mxrec.restore_checkpoint(model, FOLDER / "two_heads")
    assert [model.get_layer(name).bias.numpy() for name in ("ctr", "cvr")] == [1, -5]


SECOND = FIXTURES / "release_0_2"
SECOND_RECORDED = json.loads((SECOND / "expected.json").read_text())


@pytest.mark.parametrize(
    "name", ["model.keras", "model.pickle", "model.weights.h5", "tensorflow", "checkpoints"]
)
def test_a_model_of_the_second_release_trains_on_as_it_did(name):
    model, path = released_0_2.new_model(9, decay_absent_rows=False), SECOND / name
    model.optimizer.build(model.trainable_variables)
    if name == "model.keras":
        model = keras.saving.load_model(path)
    elif name == "model.pickle":
        model = pickle.loads(path.read_bytes())
    elif name == "model.weights.h5":
        model.load_weights(path)
    elif name == "tensorflow":
        tf.train.Checkpoint(model=model).read(str(path)).assert_consumed()
    else:
        mxrec.restore_checkpoint(model, path)
    assert_close(released_0_2.reads(model), SECOND_RECORDED["saved"], 1e-6)
    released_0_2.train(model, released_0_2.TRAINED_ON)
    assert_close(released_0_2.reads(model), SECOND_RECORDED["trained on"], 1e-6)


def test_pickled_weights_and_an_export_of_the_second_release():
    model = released_0_2.new_model(9)
    model.set_weights(pickle.loads((SECOND / "weights.pickle").read_bytes()))
    assert_close(released_0_2.reads(model), SECOND_RECORDED["saved"], 1e-6)
    served = tf.saved_model.load(str(SECOND / "export"))
    assert_close(served.serve(released_0_2.batch(0)[0]), SECOND_RECORDED["saved"], 1e-6)


def test_a_checkpoint_of_two_ranks_of_the_second_release():
    model = released_0_2.new_model(9, accumulation=None)
    mxrec.restore_checkpoint(model, SECOND / "shards")
    assert_close(released_0_2.reads(model), json.loads((SECOND / "shards.json").read_text()), 1e-6)


def test_a_cursor_of_the_second_release():
    since = SECOND_RECORDED["cursor"]
    changes = mxrec.read_changes(SECOND / "checkpoints", since=since, tables=["users"])
    assert sorted(key for each in changes for key in each.keys) == SECOND_RECORDED["changed"]


def decayed_model(words=None, order=("word", "item")):
    """Its tables have no names, and only its inputs tell them apart."""
    inputs = {"word": keras.Input((), dtype="string", name="word")}
    inputs["item"] = keras.Input((), dtype="int64", name="item")
    ids = inputs | {"word": keras.layers.StringLookup(vocabulary=words)(inputs["word"])}
    ones = {"embeddings_initializer": "ones"}
    model = keras.Model(
        inputs, keras.layers.Dot(1)([mxrec.SparseEmbedding(2, **ones)(ids[x]) for x in order])
    )
    model.compile(keras.optimizers.AdamW(0.1, weight_decay=0.5), "mse", run_eagerly=True)
    model.optimizer.build(model.trainable_variables)
    return model


def train_decayed(model, numbers):
    for n in numbers:
        model.train_on_batch(
            {"word": tf.constant(["ab"[n % 2]]), "item": tf.constant([n], tf.int64)}, np.array([n])
        )
    return (
        model({"word": tf.constant(list("abababab")), "item": tf.range(8, dtype=tf.int64)})
        .numpy()
        .tolist()
    )


@pytest.mark.parametrize("name", ["model.weights.h5", "tensorflow", "checkpoints"])
def test_version_3_holds_what_identifies_parts_and_what_decay_has_done(name):
    def load(model):
        if name == "checkpoints":
            return mxrec.restore_checkpoint(model, path)
        return (
            model.load_weights(path)
            if path.is_file()
            else tf.train.Checkpoint(model).read(str(path))
        )

    path = FIXTURES / "format_3" / name
    if name == "checkpoints":
        model = decayed_model(order=("item", "word"))
    else:
        with pytest.raises(ValueError, match="by their order"):
            load(decayed_model(["a", "b"], ("item", "word")))
        model = decayed_model(["a", "b"])
    load(model)
    expected = json.loads((path.parent / "expected.json").read_text())
    assert_close(train_decayed(model, range(5, 8)), expected)
