"""Vocabularies, and unnamed layers that inputs or containers identify."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import assert_close, rows, sgd_layer
from tests.layers.copies_test import mxrec_checkpoint, tf_checkpoint, weights_file

WORDS = tf.constant(["red", "green", "blue"])


def looking_up(words=None):
    lookup, layer = keras.layers.StringLookup(), sgd_layer(name="words")
    if words:
        lookup.adapt(words)
    return keras.Sequential([keras.Input((), dtype="string"), lookup, layer])


def trained():
    model = looking_up(["red", "red", "green"])
    model.layers[1].table.assign([0, 1, 2], [[9], [1], [2]])
    return model


@pytest.mark.parametrize("way", [mxrec_checkpoint, weights_file, tf_checkpoint])
def test_a_vocabulary_in_another_order_is_refused_and_a_longer_one_is_not(tmp_path, way):
    with pytest.raises(ValueError, match="numbers its inputs otherwise"):
        way(trained(), other := looking_up(["green", "green", "red"]), tmp_path)
    assert rows(other.layers[1]) == {}
    way(trained(), longer := looking_up(["red"] * 3 + ["green"] * 2 + ["blue"]), tmp_path)
    assert_close(longer(WORDS), [[1], [2], [0]])


def test_a_checkpoint_gives_a_layer_that_is_not_adapted_its_vocabulary(tmp_path):
    mxrec_checkpoint(trained(), model := looking_up(), tmp_path)
    assert_close(model(WORDS), [[1], [2], [9]])


@pytest.mark.parametrize(
    "make",
    [
        lambda n: keras.layers.Discretization([0.0, float(n)]),
        lambda n: keras.layers.Hashing(8, salt=n),
        lambda n: keras.layers.IntegerLookup(vocabulary=[5, n]),
    ],
    ids=["bins", "hash", "integers"],
)
def test_other_layers_that_number_their_inputs_must_agree_too(tmp_path, make):
    def model_of(n):
        return keras.Sequential([keras.Input((), dtype="int64"), make(n), sgd_layer()])

    mxrec_checkpoint(model_of(1), model_of(1), tmp_path)
    with pytest.raises(ValueError, match="numbers its inputs otherwise"):
        mxrec.restore_checkpoint(model_of(2), next(tmp_path.rglob("manifest.json")).parent)


def dot_product(order):
    tables = {name: sgd_layer() for name in order}
    ids = {name: keras.Input((), dtype="int64", name=name) for name in order}
    return keras.Model(ids, keras.layers.Dot(1)([tables[x](ids[x]) for x in order])), tables


def test_unnamed_tables_follow_their_inputs(tmp_path):
    (saved, ours), (other, theirs) = dot_product(["user", "item"]), dot_product(["item", "user"])
    ours["user"].table.assign([1], [[1]])
    for way in (weights_file, tf_checkpoint):
        with pytest.raises(ValueError, match=r"input 'item'\) would get .* input 'user'"):
            way(saved, other, tmp_path)
    mxrec_checkpoint(saved, other, tmp_path)
    assert (rows(theirs["user"]), rows(theirs["item"])) == ({1: [1]}, {})


def test_a_renamed_input_does_not_matter_where_the_table_has_a_name(tmp_path):
    def model_of(name):
        ids = keras.Input((), dtype="int64", name=name)
        return keras.Sequential([ids, sgd_layer(name="items"), keras.layers.Dense(1)])

    for way in (mxrec_checkpoint, weights_file, tf_checkpoint):
        way(saved := model_of("ids"), other := model_of("query"), tmp_path)
        assert_close(other.layers[1].kernel.numpy(), saved.layers[1].kernel.numpy(), 0)


def test_tf_checkpoint_saves_the_layers_in_a_models_lists_and_dicts(tmp_path):
    class Listing(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [sgd_layer(), {"head": keras.layers.Dense(1)}]

        def call(self, ids):
            return self.parts[1]["head"](self.parts[0](ids))

    saved, other, ids = Listing(), Listing(), np.array([3])
    saved.parts[0].table.assign(ids, [[5]])
    assert saved(ids) != other(ids)
    path = tf.train.Checkpoint(model=saved).write(str(tmp_path / "c"))
    tf.train.Checkpoint(model=other).read(path).assert_consumed()
    assert saved(ids) == other(ids)


def test_tf_checkpoint_refuses_a_model_whose_list_of_tables_is_yet_to_be_built(tmp_path):
    class Late(keras.Model):
        def build(self, _):
            self.tables = [sgd_layer()]

        def call(self, ids):
            return self.tables[0](ids)

    (saved := Late())(np.array([3]))
    path = tf.train.Checkpoint(model=saved).write(str(tmp_path / "c"))
    with pytest.raises(ValueError, match="Build the model first"):
        tf.train.Checkpoint(model=Late()).read(path)


def test_words_need_not_be_text(tmp_path):
    words = tf.constant([b"\xff\xfe", b"\xff\xfe", "é".encode()])
    (saved := looking_up()).layers[0].adapt(words)
    saved.layers[1].table.assign([1, 2], [[1], [2]])
    mxrec_checkpoint(saved, model := looking_up(), tmp_path)
    assert_close(model(words), [[1], [1], [2]])


def test_a_feature_with_a_vocabulary_may_give_way_to_another(tmp_path):
    def model_of(*features):
        ids = {f: keras.Input((), dtype="string", name=f) for f in features}
        numbers = {f: keras.layers.StringLookup(vocabulary=[f])(ids[f]) for f in features}
        return keras.Model(ids, [sgd_layer(name=f"{f}s")(numbers[f]) for f in features])

    (saved := model_of("user", "age")).get_layer("users").table.assign([1], [[5]])
    mxrec.restore_checkpoint(
        model := model_of("user", "tag"), mxrec.save_checkpoint(saved, tmp_path), tables=["users"]
    )
    assert rows(model.get_layer("users")) == {1: [5]}


@pytest.mark.parametrize("way", [mxrec_checkpoint, weights_file, tf_checkpoint])
def test_a_table_may_be_named_after_a_layer_that_keras_has_numbered(tmp_path, way):
    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.items = sgd_layer(name=f"{self.name}_items")

        def call(self, ids):
            return self.items(ids)

    saved, other = (
        keras.Sequential([keras.Input((), dtype="int64"), Block(), keras.layers.Dense(1)])
        for _ in "ab"
    )
    saved.layers[0].items.table.assign([1], [[5]])
    way(saved, other, tmp_path)
    assert rows(other.layers[0].items) == {1: [5]}
