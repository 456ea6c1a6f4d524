"""restore_checkpoint with skip_mismatch."""

import warnings

import keras
import numpy as np
import pytest

import mxrec
from tests.helpers import FIXTURES, rows, sgd_layer, step, whole_state
from tests.models import THRESHOLDS, click_model


def build(features, hidden=("hidden",), named=True, optimizer="adam", dims=None):
    """`features` gives each feature's table. The heads are named, or else have no names."""
    tables = {
        name: mxrec.SparseEmbedding((dims or {}).get(name, 2), name=name if named else None)
        for name in dict.fromkeys(features.values())
    }
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in features}
    x = mxrec.SparseEmbeddingCollection({f: tables[t] for f, t in features.items()}, True)(inputs)
    for name in hidden:
        x = keras.layers.Dense(4, name=name if named else None)(x)
    model = keras.Model(inputs, keras.layers.Dense(1, name="score" if named else None)(x))
    model.compile(optimizer, "mse", run_eagerly=True)
    return model, tables


def train(model):
    ids = {name: np.arange(3) + 10 * len(name) for name in model.input}
    model.train_on_batch(ids, np.ones(3))


def restored(model, folder, **arguments):
    """The one warning."""
    with pytest.warns(UserWarning, match="Not all of") as caught:
        assert mxrec.restore_checkpoint(model, folder, skip_mismatch=True, **arguments) == 1
    assert [each.filename for each in caught] == [__file__]
    return str(caught[0].message)


def slots(model, layer):
    return [v.numpy() for v in model.optimizer.variables if v.name.startswith(layer)]


FEATURES = {"user": "users", "city": "cities", "item": "items"}


@pytest.fixture
def saved(tmp_path):
    model, tables = build(FEATURES)
    train(model)
    mxrec.save_checkpoint(model, tmp_path)
    return model, tables


def test_a_model_that_gained_a_feature_and_a_layer(saved, tmp_path):
    (old, old_tables), features = saved, {"tag": "tags", **FEATURES, "history": "items"}
    model, tables = build(features, ("hidden", "deeper"))
    before = model.get_layer("hidden").kernel.numpy()
    message = restored(model, tmp_path)
    assert message.endswith(
        "These stay as they were: table 'tags' (of feature 'tag'), 'hidden/kernel' (shape (10, 4), "
        "saved with (6, 4)), 'deeper/kernel', 'deeper/bias'."
    )
    for name, table in old_tables.items():
        np.testing.assert_equal(whole_state(tables[name]), whole_state(table))
    np.testing.assert_equal(
        model.get_layer("hidden").get_weights(), [before, old.get_layer("hidden").bias.numpy()]
    )
    np.testing.assert_equal(
        model.get_layer("score").get_weights(), old.get_layer("score").get_weights()
    )
    assert len(slots(old, "score")) == 4
    np.testing.assert_equal(slots(model, "score"), slots(old, "score"))
    assert not np.any(slots(model, "deeper_bias")) and model.optimizer.iterations == 1

    train(model)
    mxrec.save_checkpoint(model, tmp_path, delta=True)
    again, again_tables = build(features, ("hidden", "deeper"))
    mxrec.restore_checkpoint(again, tmp_path)
    assert all(rows(again_tables[name]) == rows(tables[name]) for name in tables)


def test_a_model_that_lost_a_feature_and_a_layer_and_changed_a_dim(saved, tmp_path):
    model, tables = build({"user": "users", "item": "items"}, (), dims={"users": 3})
    message = restored(model, tmp_path)
    assert "table 'users' (of feature 'user') (dim 3, saved with 2)" in message
    assert (
        "Only the checkpoint has: table 'cities' (of feature 'city'), 'hidden/kernel' (6, 4)"
        in message
    )
    assert (rows(tables["users"]), rows(tables["items"])) == ({}, rows(saved[1]["items"]))


def test_unnamed_tables_follow_their_features_and_never_their_order(tmp_path):
    old, old_tables = build({"f_1": "a", "f_22": "b", "f_333": "c"}, named=False)
    train(old)
    mxrec.save_checkpoint(old, tmp_path)
    model, tables = build({"f_22": "b", "f_4444": "d", "f_333": "c", "e": "c"}, (1, 2), named=False)
    message = restored(model, tmp_path)
    assert [rows(tables[name]) for name in "bcd"] == [
        rows(old_tables["b"]),
        rows(old_tables["c"]),
        {},
    ]
    assert "feature 'f_4444'" in message and "feature 'f_1'" in message
    # Only the last layer's shapes are unique on both sides.
    np.testing.assert_equal(model.layers[-1].get_weights(), old.layers[-1].get_weights())
    assert not np.any(model.layers[-2].bias) and np.all(old.layers[-2].bias)


def test_another_kind_of_optimizer_starts_afresh(saved, tmp_path):
    model, _ = build(FEATURES, optimizer=keras.optimizers.SGD(momentum=0.9))
    assert restored(model, tmp_path).endswith("were: the state of the model's optimizer.")
    assert not np.any(slots(model, "score_bias")) and model.optimizer.iterations == 0


def test_it_can_be_limited_to_some_tables(saved, tmp_path):
    model, tables = build({**FEATURES, "tag": "tags"})
    assert restored(model, tmp_path, tables=["users", "tags"]).endswith(
        "were: table 'tags' (of feature 'tag')."
    )
    assert [len(rows(table)) for table in tables.values()] == [3, 0, 0, 0]
    assert not np.any(model.get_layer("score").bias)


def test_a_model_that_fits_is_restored_whole_and_in_silence(saved, tmp_path):
    model, _ = build(FEATURES)
    with warnings.catch_warnings(action="error"):
        mxrec.restore_checkpoint(model, tmp_path, skip_mismatch=True)
    np.testing.assert_equal(
        *([v.numpy() for v in m.optimizer.variables] for m in (model, saved[0]))
    )


def test_a_model_that_fits_nowhere_is_refused(saved, tmp_path):
    with pytest.raises(ValueError, match=r"Nothing in .* fits the model, which has table 'other'"):
        mxrec.restore_checkpoint(
            mxrec.SparseEmbedding(2, name="other"), tmp_path, skip_mismatch=True
        )
    with pytest.raises(ValueError, match="skip_mismatch=True"):
        mxrec.restore_checkpoint(build({"user": "users"})[0], tmp_path)


def test_format_1_gives_its_tables():
    whole, folder = (
        click_model(0, THRESHOLDS, gradient_accumulation_steps=2),
        FIXTURES / "format_1/checkpoints",
    )
    mxrec.restore_checkpoint(whole, folder)
    layer = mxrec.SparseEmbedding(4, optimizer=keras.optimizers.Adam(0.05), name="users")
    with pytest.warns(UserWarning, match="Only the checkpoint has: table 'tags'"):
        mxrec.restore_checkpoint(layer, folder, skip_mismatch=True)
    assert rows(layer) == rows(whole.get_layer("users")) != {}


def test_a_feature_is_not_taken_for_a_layer_or_a_part_of_another_feature(tmp_path):
    def model_of(*features):
        tables = {feature: sgd_layer() for feature in features}
        ids = keras.Input((), dtype="int64")
        collection = mxrec.SparseEmbeddingCollection(tables, True, name="user")
        joined = collection(dict.fromkeys(features, ids))
        return keras.Model(ids, keras.layers.Dense(1)(joined)), tables

    old, tables = model_of("age", "item/id", "city")
    for layer in tables.values():
        step(layer, lambda layer=layer: layer([1]))
    mxrec.save_checkpoint(old, tmp_path)
    model, tables = model_of("user", "item", "city")
    restored(model, tmp_path)
    assert [rows(layer) for layer in tables.values()] == [{}, {}, {1: [-1]}]


def test_tables_that_nothing_identifies_go_by_order_only_if_they_are_as_many(tmp_path):
    def model_of(count):
        ids = keras.Input((), dtype="int64")
        tables = [sgd_layer() for _ in range(count)]
        return keras.Model(ids, [table(ids) for table in tables]), tables

    (old, tables), (same, own) = model_of(2), model_of(2)
    tables[1].table.assign([1], [[5]])
    mxrec.restore_checkpoint(same, mxrec.save_checkpoint(old, tmp_path), skip_mismatch=True)
    assert list(map(rows, own)) == [{}, {1: [5]}]
    for count in (1, 3):
        with pytest.raises(ValueError, match="Nothing in"):
            mxrec.restore_checkpoint(model_of(count)[0], tmp_path, skip_mismatch=True)


def test_features_that_shared_a_table_each_get_its_rows(tmp_path):
    old, shared = build({"item": "a", "history": "a"}, named=False)
    train(old)
    mxrec.save_checkpoint(old, tmp_path)
    model, tables = build({"item": "a", "history": "b"}, named=False)
    with pytest.raises(ValueError, match="has 2 tables, and was saved with 1"):
        mxrec.restore_checkpoint(model, tmp_path)
    mxrec.restore_checkpoint(model, tmp_path, skip_mismatch=True)
    assert rows(tables["a"]) == rows(tables["b"]) == rows(shared["a"]) != {}


def test_a_backbone_that_gains_a_head_keeps_its_weights(tmp_path):
    def model_of(head):
        backbone = keras.Sequential(
            [sgd_layer(name="items"), keras.layers.Dense(2, name="hidden")], name="backbone"
        )
        return keras.Sequential([keras.Input((), dtype="int64"), backbone, *head]), backbone

    old, saved_backbone = model_of([])
    step(old, lambda: old(np.ones(1, int)))
    mxrec.save_checkpoint(old, tmp_path)
    model, backbone = model_of([keras.layers.Dense(1, name="head")])
    assert "hidden" not in restored(model, tmp_path).partition("fits by name")[2]
    np.testing.assert_equal(
        backbone(np.ones(1, int)).numpy(), saved_backbone(np.ones(1, int)).numpy()
    )
