"""Which variable of a rebuilt model gets which saved value."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

import mxrec
from tests.helpers import assert_close, rows, sgd_layer

pytestmark = pytest.mark.filterwarnings("error::UserWarning:mxrec")


def head(name, bias=0.0):
    return keras.layers.Dense(1, bias_initializer=keras.initializers.Constant(bias), name=name)


def side_by_side(layers, order):
    """Keras lists a functional model's layers in the order of its outputs."""
    ids = keras.Input((), dtype="int64")
    embedded = mxrec.SparseEmbedding(1, optimizer="adam", name="users")(ids)
    outputs = {name: layer(embedded) for name, layer in layers.items()}
    return keras.Model(ids, [outputs[name] for name in order])


def test_heads_match_by_name_whatever_the_order_of_the_outputs(tmp_path):
    saved = side_by_side({"ctr": head("ctr", 1), "cvr": head("cvr", -5)}, ["ctr", "cvr"])
    mxrec.save_checkpoint(saved, tmp_path)
    model = side_by_side({"ctr": head("ctr"), "cvr": head("cvr")}, ["cvr", "ctr"])
    mxrec.restore_checkpoint(model, tmp_path)
    assert [model.get_layer(name).bias.numpy() for name in ("ctr", "cvr")] == [1, -5]


def test_unnamed_layers_match_by_order(tmp_path):
    mxrec.save_checkpoint(side_by_side({0: head(None, 1), 1: head(None, 2)}, [0, 1]), tmp_path)
    layers = {1: head(None), 0: head(None)}
    mxrec.restore_checkpoint(side_by_side(layers, [0, 1]), tmp_path)
    assert [layers[i].bias.numpy() for i in (0, 1)] == [1, 2]


class Tower(keras.Layer):
    """It names a part after itself, and has variables with no name."""

    def __init__(self, shared=None, **arguments):
        super().__init__(**arguments)
        self.parts = [head(f"{self.name}_inner"), head("out"), head(None), shared or head(None)]
        self.scales = [self.add_weight((), "normal") for _ in range(2)]

    def call(self, x):
        return sum(part(x) * self.scales[i % 2] for i, part in enumerate(self.parts))


def nested(shared):
    return {name: keras.Sequential([head("out"), head(None)], name=name) for name in "ab"}


def subclassed(shared):
    return {name: keras.Sequential([Tower(), Tower()], name=name) for name in "ab"}


def sharing(shared):
    return {name: Tower(shared, name=name) for name in "ab"}


def numbered(shared):
    return {"a": head("task_1"), "b": head("task_2")}


def untrainable(shared):
    layers = {name: keras.Sequential([head(None), head(None)], name=name) for name in "ab"}
    layers["a"].layers[0].trainable = False
    return layers


def same_paths(shared):
    """Layers that are built outside their holders have no path but their own name."""
    layers = {name: head("out") for name in "ab"}
    for layer in layers.values():
        layer.build((None, 1))
    return {name: keras.Sequential([layer], name=name) for name, layer in layers.items()}


def adam(**arguments):
    return keras.optimizers.Adam(0.1, **arguments)


@pytest.mark.parametrize(
    ("make_layers", "make_optimizer"),
    [
        *(
            (each, adam)
            for each in (nested, subclassed, sharing, numbered, untrainable, same_paths)
        ),
        (nested, lambda: keras.optimizers.LossScaleOptimizer(adam(), dynamic_growth_steps=2)),
        (nested, lambda: keras.optimizers.Adafactor(0.1)),
        (same_paths, lambda: adam(gradient_accumulation_steps=2)),
    ],
)
def test_a_reordered_model_trains_on_as_the_saved_one(tmp_path, make_layers, make_optimizer):
    def build(order):
        model = side_by_side(make_layers(head("shared")), order)
        model.compile(make_optimizer(), ["mse", "mse"], run_eagerly=True)
        return model

    def train(model, order, steps):
        for _ in range(steps):
            model.train_on_batch(ids, [np.full((3, 1), {"a": 1.0, "b": -3.0}[x]) for x in order])

    ids, saved, other = np.arange(3), build("ab"), build("ba")
    assert saved.layers[-1].name != other.layers[-1].name
    train(saved, "ab", 3)
    mxrec.restore_checkpoint(other, mxrec.save_checkpoint(saved, tmp_path))
    train(saved, "ab", 1)
    train(other, "ba", 1)
    assert_close(other(ids)[::-1], saved(ids))


def test_a_model_restores_into_one_that_wraps_it_and_keras_own_numbers_do_not_count(tmp_path):
    def build():
        both_ways = keras.layers.Bidirectional(keras.layers.GRU(2, dropout=0.5))
        return keras.Sequential([keras.Input((2, 1)), both_ways, head("out")], name="ranker")

    saved, wrapper = build(), keras.Sequential([keras.Input((2, 1)), build()])
    mxrec.restore_checkpoint(wrapper, mxrec.save_checkpoint(saved, tmp_path))
    assert_close(wrapper(np.ones((1, 2, 1))), saved(np.ones((1, 2, 1))), 0)


@pytest.mark.parametrize("names", [["buy", "ctr"], ["ctr", "buy"], ["cvr_head", "ctr_head"]])
def test_a_renamed_layer_is_refused(tmp_path, names):
    saved = side_by_side({"ctr": head("ctr", 1), "cvr": head("cvr", -5)}, ["ctr", "cvr"])
    mxrec.save_checkpoint(saved, tmp_path)
    with pytest.raises(
        ValueError, match=r"model has: '\w+/kernel'.*checkpoint has: .*'cvr/kernel'"
    ):
        mxrec.restore_checkpoint(side_by_side({x: head(x) for x in names}, names), tmp_path)


def test_numbers_in_names_that_a_user_gave_count(tmp_path):
    saved, other = (side_by_side({n: head(f"task_{n}") for n in x}, x) for x in ("12", "23"))
    with pytest.raises(ValueError, match=r"'task_3/kernel'.*'task_1/kernel'"):
        mxrec.restore_checkpoint(other, mxrec.save_checkpoint(saved, tmp_path))


@pytest.mark.parametrize("change", ["optimizer", "untrainable layer"])
def test_slots_of_the_same_shapes_and_another_meaning_are_refused(tmp_path, change):
    def build(optimizer, untrainable):
        layers = {0: head(None), 1: head(None)}
        layers[untrainable].trainable = False
        model = side_by_side(layers, [0, 1])
        model.compile(optimizer, ["mse", "mse"])
        model.optimizer.build(model.trainable_variables)
        return model

    mxrec.save_checkpoint(build("adagrad", 0), tmp_path)
    model = build("rmsprop", 0) if change == "optimizer" else build("adagrad", 1)
    with pytest.raises(ValueError, match=r"accumulator of kernel.*restore before you compile"):
        mxrec.restore_checkpoint(model, tmp_path)


class Counts(mxrec.SparseEmbedding):
    pass


@pytest.mark.parametrize("kind", ["unnamed", "one name", "subclass", "features"])
def test_tables_without_names_of_their_own_follow_what_holds_them(tmp_path, kind):
    def build(order):
        name = "ids" if kind == "one name" else None
        tables = {x: Counts(1) if kind == "subclass" else sgd_layer(name=name) for x in order}
        if kind == "features":
            return mxrec.SparseEmbeddingCollection(tables), tables
        ids = keras.Input((), dtype="int64")
        towers = [keras.Model(ids, tables[x](ids), name=x) for x in order]
        return keras.Model(ids, [tower(ids) for tower in towers]), tables

    (saved, ours), (other, theirs) = build("ab"), build("ba")
    ours["a"].table.assign([1], [[1]])
    mxrec.restore_checkpoint(other, mxrec.save_checkpoint(saved, tmp_path))
    theirs["b"].table.assign([2], [[2]])
    folder = mxrec.save_checkpoint(other, tmp_path, delta=True)
    # A delta's tables must have the numbers that they have in its parent.
    assert json.loads(Path(folder, "manifest.json").read_text())["parent"] is None
    mxrec.restore_checkpoint(saved, tmp_path)
    assert (rows(ours["a"]), rows(ours["b"])) == ({1: [1]}, {2: [2]})
