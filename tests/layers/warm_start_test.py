"""SparseEmbedding.from_embedding."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import assert_close, on_disk, rows

ROWS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
IDS = np.array([[1, 2, 0], [3, 0, 0]])
from_embedding = mxrec.SparseEmbedding.from_embedding


def embedding(**arguments):
    return keras.layers.Embedding(4, 3, weights=[ROWS], **arguments)


def test_a_model_goes_on_as_it_would_have(tmp_path):
    constraint = keras.constraints.MaxNorm(1.5, axis=1)
    dense = embedding(
        mask_zero=True, embeddings_regularizer="l2", embeddings_constraint=constraint, name="items"
    )
    layer = from_embedding(dense, optimizer=keras.optimizers.SGD(0.5), **on_disk(tmp_path, 1))
    assert (layer.name, layer.mask_zero) == ("items", True)
    np.testing.assert_array_equal(layer.table.lookup(range(4)), ROWS)
    for each in (dense, layer):
        pooling = keras.layers.GlobalAveragePooling1D()
        model = keras.Sequential([keras.Input((3,), dtype="int64"), each, pooling])
        model.compile(keras.optimizers.SGD(0.5), "mse")
        model.train_on_batch(IDS, np.ones((2, 3)))
    assert_close(layer.table.lookup(range(4)), dense.embeddings)


@pytest.mark.parametrize("kind", [keras.layers.StringLookup, keras.layers.IntegerLookup])
def test_a_vocabulary_names_the_rows(kind):
    is_string = kind is keras.layers.StringLookup
    mask, *words = ["", "a", "b"] if is_string else [-9, 0, 2**60]
    lookup, dense = kind(vocabulary=words, mask_token=mask), embedding(mask_zero=True)
    layer = from_embedding(dense, lookup.get_vocabulary(), combiner="mean", keep_strings=is_string)
    ids = tf.constant(
        [[*words, mask], [words[0], mask, mask]], tf.string if is_string else tf.int64
    )
    assert_close(layer(ids), keras.layers.GlobalAveragePooling1D()(dense(lookup(ids))))
    if is_string:
        assert set(layer.table.export(strings=True)[0].numpy()) == {b"[UNK]", b"a", b"b"}


@pytest.mark.parametrize("initializer", ["he_normal", keras.initializers.Constant(ROWS)])
def test_an_initializer_that_needs_the_shape_gives_way_to_the_default(initializer):
    layer = from_embedding(embedding(embeddings_initializer=initializer))
    np.testing.assert_array_equal(layer(range(4)), ROWS)
    assert 0 < np.abs(layer([9], training=True)).max() <= 0.05


def test_rows_are_not_rounded_to_the_compute_type():
    layer = from_embedding(embedding(dtype="mixed_float16", trainable=False))
    assert (layer([1]).dtype, layer.trainable) == (tf.float16, False)
    np.testing.assert_array_equal(list(rows(layer).values()), ROWS)


@pytest.mark.parametrize("change", ["lora", "int8"])
def test_adapted_and_quantized_layers_give_the_rows_that_they_read(change):
    dense = embedding()
    if change == "lora":
        dense.enable_lora(1)
        dense.lora_embeddings_b.assign(np.ones((1, 3)))
    else:
        dense.quantize("int8")
    assert np.abs(dense(IDS) - ROWS[IDS]).max() > 1e-4
    assert_close(from_embedding(dense)(IDS), dense(IDS))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: from_embedding(keras.layers.Dense(1)), TypeError, "keras.layers.Embedding"),
        (lambda: from_embedding(keras.layers.Embedding(4, 3)), ValueError, "no rows yet"),
        (lambda: from_embedding(embedding(), [1, 2]), ValueError, "each of the 4 rows"),
        (lambda: from_embedding(embedding(), list("abca")), ValueError, "repeats b'a'"),
        (lambda: from_embedding(embedding(), [0.5, 1, 2, 3]), TypeError, "integer or string"),
        (lambda: from_embedding(embedding(), dim=2), ValueError, "Leave `dim` out"),
        (lambda: from_embedding(embedding(), keep_strings=True), ValueError, "Give them as `keys`"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("kind", "known", "unknown", "mask_token"),
    [
        (keras.layers.StringLookup, ["tea", "milk"], "jam", None),
        (keras.layers.StringLookup, ["tea", "milk"], "jam", ""),
        (keras.layers.IntegerLookup, [7, 2**40], 9, None),
        (keras.layers.IntegerLookup, [7, 2**40], 9, 0),
    ],
)
def test_an_unknown_id_reads_what_it_did_through_the_vocabulary(kind, known, unknown, mask_token):
    lookup, ids = kind(vocabulary=known, mask_token=mask_token), tf.constant([*known, unknown])
    matrix = keras.layers.Embedding(lookup.vocabulary_size(), 3, mask_zero=mask_token is not None)
    expected = matrix(lookup(ids))
    layer = mxrec.SparseEmbedding.from_embedding(matrix, lookup.get_vocabulary())
    np.testing.assert_array_equal(layer(ids), expected)
