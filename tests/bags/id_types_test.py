"""Integer and string ids reach a table unchanged, although Keras wires many of them as floats."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mxrec
from tests.helpers import assert_close, rows, sgd_layer

BIG = np.array([[2**53], [2**53 + 1]])
WORDS = tf.constant([["red"], ["green"]])
LABELS = np.array([[1.0], [3.0]])


def fit(model, ids):
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.fit(ids, LABELS, verbose=0, shuffle=False)
    return model.predict(ids, verbose=0)


def joined(dtype, embedding):
    inputs = [keras.Input((1,), dtype=dtype) for _ in range(2)]
    found = embedding(layers.Concatenate()(inputs))
    return keras.Model(inputs, layers.GlobalAveragePooling1D()(found))


@pytest.mark.parametrize(("dtype", "ids"), [("int64", BIG), ("string", WORDS)])
def test_ids_joined_by_concatenate_train_like_the_twin(tmp_path, dtype, ids):
    twin = fit(joined("int64", layers.Embedding(2, 1, "zeros")), [BIG % 2, BIG % 2])
    model = joined(dtype, sgd_layer(padding_idx=0 if dtype == "int64" else ""))
    assert_close(fit(model, [ids, ids]), twin)
    model.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")([ids, ids]), twin)


STACKS = {
    "first": lambda embedding: keras.Sequential([embedding, layers.Flatten()]),
    "later": lambda embedding: keras.Sequential([layers.Flatten(), embedding, layers.Flatten()]),
    "nested": lambda embedding: keras.Sequential([keras.Sequential([embedding]), layers.Flatten()]),
}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("ids", [BIG, WORDS], ids=["int64", "string"])
def test_a_sequential_with_no_input_trains_like_the_twin(tmp_path, stack, ids):
    twin = fit(STACKS[stack](layers.Embedding(2, 1, "zeros")), BIG % 2)
    model = STACKS[stack](sgd_layer())
    assert_close(fit(model, ids), twin)
    model.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(ids), twin)
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "served"))
    assert_close(served.serve(ids), twin)


@pytest.mark.parametrize(
    "start", [lambda model: model.build((None, 1)), lambda model: model(np.int32([[1]]))]
)
def test_a_sequential_that_was_built_without_int64_ids_takes_them(start):
    layer = sgd_layer()
    model = STACKS["first"](layer)
    start(model)
    fit(model, BIG)
    assert rows(layer) == {2**53: [1], 2**53 + 1: [3]}


@pytest.mark.parametrize("stack", STACKS)
def test_real_floats_are_refused_by_a_sequential_with_no_input(stack):
    with pytest.raises(TypeError, match="'items' takes integer or string ids"):
        fit(STACKS[stack](sgd_layer(name="items")), LABELS)


def built(layer):
    model = STACKS["first"](layer)
    model.build((None, 1))
    return model


def under_floats(inner):
    floats = keras.Input((1,))
    return keras.Model(floats, inner(floats))


@pytest.mark.parametrize(
    "make",
    [
        built,
        lambda layer: under_floats(STACKS["first"](layer)),
        lambda layer: keras.Sequential([layers.Reshape((1, 1)), layers.TimeDistributed(layer)]),
    ],
    ids=["built", "inner", "wrapped"],
)
def test_real_floats_are_refused_where_keras_never_showed_them(make):
    with pytest.raises(TypeError, match="'items' takes integer or string ids"):
        fit(make(sgd_layer(name="items")), LABELS)


def test_floats_reach_a_layer_that_makes_ids_of_them():
    layer = sgd_layer()
    steps = [layers.Discretization([0.25, 0.5, 0.75]), layers.RepeatVector(1), layer]
    model = keras.Sequential([*steps, layers.Flatten()])
    model.build((None, 1))
    fit(model, np.array([[0.3], [0.9]]))
    assert rows(layer) == {1: [1], 3: [3]}


def test_a_sequential_that_was_built_by_shape_takes_strings():
    assert_close(fit(built(sgd_layer()), WORDS), LABELS)


def test_real_floats_are_refused_after_concatenate():
    with pytest.raises(TypeError, match="'items' takes integer or string ids"):
        joined("float32", sgd_layer(name="items"))([LABELS, LABELS])


@pytest.mark.parametrize(
    "padding",
    [{"padding_idx": 0}, {"padding_keys": [0], "padding_keys_mask": True, "padding_keys_len": 2}],
    ids=["padding_idx", "padding_keys"],
)
def test_strings_cannot_be_padded_with_an_integer(padding):
    layer = sgd_layer(name="words", **padding)
    collection = mxrec.SparseEmbeddingCollection({"word": layer})
    for call in (
        layer,
        type(layer).from_config(layer.get_config()),
        lambda ids: collection({"word": ids}),
    ):
        for ids in (WORDS, keras.Input((1,), dtype="string")):
            with pytest.raises(ValueError, match=r"'words' pads with the integer 0.*padding_idx="):
                call(ids)


def test_create_tables_own_padding_idx_passes_with_strings():
    assert_close(mxrec.create_table(tf.string, 1, "words", "zeros")(WORDS), [[[0]], [[0]]])
