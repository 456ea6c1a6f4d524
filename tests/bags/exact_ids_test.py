"""No id changes on its way to a table: it arrives as it was given, or the call is refused."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import assert_close, rows, sgd_layer

BIG = [2**60 + 1, 2**60 + 2]
CAST = r"(?s)could change the ids of table \\?'items.*int64"


def model_on(dtype="int64", before=lambda ids: ids):
    ids, layer = keras.Input((), dtype=dtype), sgd_layer(name="items")
    return keras.Model(ids, keras.layers.Dense(1)(layer(before(ids)))), layer


def fit(model, ids):
    model.compile("sgd", "mse")
    model.fit(ids, np.ones(len(ids)), verbose=0)


def keys_of(layer):
    return sorted(rows(layer))


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([BIG[0], None, BIG[1]], dtype="Int64"),
        pd.Series([2.7, 3, 4]),
        pd.Index([2.7, 3, 4]),
        pd.Series([BIG[0], 2.7, BIG[1]], dtype=object),
        [np.float64(2.7), 3, 4],
    ],
    ids=["gap", "floats", "index", "objects", "list"],
)
def test_a_column_with_gaps_or_floats_is_refused(column):
    layer = sgd_layer(name="items")
    for call in layer, layer.table.remove, lambda ids: layer.table.assign(ids, np.ones((3, 1))):
        with pytest.raises(TypeError, match="'items' takes integer or string ids"):
            call(column)
    assert rows(layer) == {}


@pytest.mark.parametrize("dtype", ["Int64", "int64", object, "category"])
def test_a_column_of_integers_is_exact(dtype):
    layer, column = sgd_layer(2), pd.Series(BIG, dtype=dtype)
    layer.table.assign(column, pd.Series([np.array([1.0, 2.0]), np.array([3.0, 4.0])]))
    assert rows(layer) == {BIG[0]: [1, 2], BIG[1]: [3, 4]}
    assert_close(layer(column), [[1, 2], [3, 4]])


def test_columns_of_strings_and_of_lists_are_taken():
    layer, frame = sgd_layer(2), pd.DataFrame({"item": ["a", "é"], "vector": [[1, 2], [3, 4.5]]})
    layer.table.assign(frame["item"], frame["vector"])
    assert_close(layer(["é", "a"]), [[3, 4.5], [1, 2]])


def test_a_column_with_a_gap_is_refused_by_fit():
    model, layer = model_on()
    with pytest.raises((tf.errors.InvalidArgumentError, ValueError), match=f"{CAST}|Int64"):
        fit(model, pd.Series([BIG[0], None, BIG[1]], dtype="Int64"))
    assert rows(layer) == {}


@pytest.mark.parametrize(
    ("dtype", "ids"),
    [
        ("int64", np.array([1.0, np.nan])),
        ("int64", np.array([1.0, 2.7])),
        ("int64", np.float32([1, 2**24 + 1])),
        ("int64", np.float64([1, 2**53 + 1])),
        ("int32", 5 + 2**32 * np.arange(2)),
        ("uint8", np.int32([1, -1])),
    ],
    ids=str,
)
@pytest.mark.parametrize("before", [lambda ids: ids, keras.layers.Hashing(99)], ids=["", "hashed"])
def test_a_cast_that_could_change_an_id_is_refused(dtype, ids, before):
    model, layer = model_on(dtype, before)
    for call in model, lambda ids: fit(model, ids):
        with pytest.raises(tf.errors.InvalidArgumentError, match=CAST):
            call(ids)
    assert rows(layer) == {}


def test_large_floats_are_refused_once_fit_has_rounded_them():
    model, ids = model_on()[0], 1e9 + np.arange(1000)
    with pytest.raises(tf.errors.InvalidArgumentError, match=CAST):
        fit(model, ids)


@pytest.mark.parametrize(
    ("dtype", "ids"),
    [
        ("int64", np.array([-3.0, 2**24 - 1])),
        ("int64", np.int32([-3, 2**31 - 1])),
        ("int32", np.int64([-3, 2**31 - 1])),
    ],
    ids=str,
)
def test_a_cast_that_changes_nothing_goes_through(dtype, ids):
    model, layer = model_on(dtype)
    fit(model, ids)
    assert keys_of(layer) == ids.tolist()


@pytest.mark.parametrize("sequential", [False, True])
def test_ids_that_an_outer_model_has_rounded_are_refused(sequential):
    inner, layer = model_on()
    floats = keras.Input(())
    outer = keras.Sequential([floats, inner]) if sequential else keras.Model(floats, inner(floats))
    fit(outer, np.arange(3))
    with pytest.raises(tf.errors.InvalidArgumentError, match=CAST):
        fit(outer, 10**9 + np.arange(1000))
    assert keys_of(layer) == [0, 1, 2]


def test_ragged_ids_are_checked_and_inputs_that_are_no_ids_are_not():
    ids, age = keras.Input((None,), dtype="int32", ragged=True), keras.Input((1,), dtype="int32")
    pooled = sgd_layer(combiner="sum", name="items")(ids)
    model = keras.Model([ids, age], pooled + keras.ops.cast(age, "float32"))
    assert model([tf.ragged.constant([[5]], tf.int64), tf.constant([[30.5]])]) == 30
    with pytest.raises(tf.errors.InvalidArgumentError, match=CAST):
        model([tf.ragged.constant([[5, 2**32]], tf.int64), tf.constant([[30]])])


@pytest.mark.parametrize("joined", [False, True])
def test_a_sample_whose_ids_are_all_padding_counts_in_the_loss(joined):
    ids = {name: keras.Input((), dtype="int64", name=name) for name in "ab"}
    layers = {name: sgd_layer(padding_idx=-1) for name in "ab"}
    found = mxrec.SparseEmbeddingCollection(layers, concatenate=joined)(ids)
    features = found if joined else keras.layers.Concatenate()(list(found.values()))
    model = keras.Model(ids, keras.layers.Dense(1)(features))
    model.compile("sgd", "mse")
    data = dict.fromkeys("ab", np.array([1, -1]))
    assert model.evaluate(data, np.array([0.0, 2.0]), verbose=0) == 2


def test_mask_zero_masks_a_sample_as_in_keras():
    for layer in (
        sgd_layer(mask_zero=True, padding_idx=-1),
        keras.layers.Embedding(2, 1, mask_zero=True),
    ):
        assert layer.compute_mask(tf.constant([0, 1, -1])).numpy().tolist() == [False, True, True]


def test_ids_are_checked_in_any_argument_of_a_layer_that_holds_tables():
    class Towers(keras.Layer):
        def __init__(self):
            super().__init__()
            self.users, self.items = sgd_layer(name="items"), sgd_layer()

        def call(self, user, item):
            return self.users(user) + self.items(item)

    ids = [keras.Input((), dtype="int32") for _ in range(2)]
    model = keras.Model(ids, Towers()(*ids))
    with pytest.raises(tf.errors.InvalidArgumentError, match=CAST):
        model([np.array([1, 1]), np.array([1, 2**32 + 1])])


def test_a_float_input_that_is_cast_to_ids_takes_only_those_that_it_can_hold():
    model, layer = model_on("float32", lambda floats: keras.ops.cast(floats, "int64"))
    fit(model, np.array([2.5, 2**24 - 1]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=CAST):
        fit(model, np.array([2**24, 2**24 + 1]))
    assert keys_of(layer) == [2, 2**24 - 1]


def test_measurements_that_are_put_in_bins_may_be_rounded():
    model, layer = model_on("float32", keras.layers.Discretization([1e9]))
    fit(model, np.array([0.1, 2e9 + 1]))
    assert keys_of(layer) == [0, 1]


@keras.saving.register_keras_serializable("exact_ids")
class CutsPadding(keras.Model):
    def __init__(self, form, **arguments):
        super().__init__(**arguments)
        self.form, self.items, self.head = form, sgd_layer(combiner="sum"), keras.layers.Dense(1)

    def call(self, ids):
        bags = tf.RaggedTensor.from_tensor(ids, padding=0)
        return self.head(self.items(bags if self.form == "ragged" else bags.to_sparse()))

    def get_config(self):
        return {"form": self.form}


@pytest.mark.parametrize("form", ["ragged", "sparse"])
def test_a_subclassed_model_that_makes_its_own_bags_is_loaded_whole(form, tmp_path):
    """Keras builds it on float placeholders, and would skip the layers that it did not reach."""
    model, ids = CutsPadding(form), np.array([[4, 0], [5, 6]])
    fit(model, ids)
    model.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(ids), model(ids), 0)
