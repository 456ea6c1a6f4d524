"""Saves a random model, changes it, and loads the file. No feature may get another's weights.

Each feature has a table and a head, which are filled with that feature's number.
"""

import dataclasses
import random
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import mxrec

NUMBERS = {"age": 1, "user": 2, "item": 3, "city": 4, "tag": 5}
# What tells the features apart in each form is, in turn: the layers' names, a collection's
# features, the names of inputs, of weightless layers and of towers, the keys of a dict, and
# attributes.
FORMS = ("names", "collection", "inputs", "slices", "towers", "dict", "attributes")
CHANGES = ("none", "reorder", "add", "drop", "rename", "shift", "share", "split")
WAYS = ("checkpoint", "skip_mismatch", "weights_h5", "keras_skip_mismatch", "tf_checkpoint")


@dataclasses.dataclass(frozen=True)
class Case:
    form: str
    change: str
    way: str
    # The features that share each table.
    saved: tuple[tuple[str, ...], ...]
    loaded: tuple[tuple[str, ...], ...]


def draw(seed):
    dice = random.Random(seed)
    names = dice.sample(sorted(NUMBERS), 5)
    saved = [(name,) for name in names[: dice.choice((2, 3))]]
    change, loaded, place = dice.choice(CHANGES), list(saved), dice.randrange(len(saved))
    if change == "reorder":
        loaded = loaded[1:] + loaded[:1]
    elif change == "add":
        loaded.insert(place, (names[-1],))
    elif change == "drop":
        del loaded[place]
    elif change == "rename":
        loaded[place] = (names[-1],)
    elif change == "shift":
        loaded = [*loaded[1:], (names[-1],)]
    elif change in ("share", "split"):
        loaded[:2] = [loaded[0] + loaded[1]]
    if change == "split":
        saved, loaded = loaded, saved
    return Case(dice.choice(FORMS), change, dice.choice(WAYS), tuple(saved), tuple(loaded))


class Subclassed(keras.Model):
    def __init__(self, form, tables, heads):
        super().__init__()
        if form == "dict":
            self.tables, self.heads = dict(tables), dict(heads)
        else:
            for feature, table in tables.items():
                setattr(self, f"{feature}_table", table)
                setattr(self, f"{feature}_head", heads[feature])
        for head in heads.values():
            head.build((None, 1))
        self.built = True


def build(form, groups):
    """The model, and each feature's table and head."""
    tables, heads = {}, {}
    for group in groups:
        table = mxrec.SparseEmbedding(1, name="_".join(group) if form == "names" else None)
        tables |= dict.fromkeys(group, table)
    for feature in tables:
        heads[feature] = keras.layers.Dense(1, name=f"{feature}_head" if form == "names" else None)
    if form in ("dict", "attributes"):
        return Subclassed(form, tables, heads), tables, heads
    ids = {f: keras.Input((), dtype="int64", name=f if form == "inputs" else None) for f in tables}
    if form == "slices":
        both = keras.Input((), dtype="int64", name="ids")
        outputs = [heads[f](tables[f](keras.layers.Identity(name=f)(both))) for f in tables]
        return keras.Model(both, outputs), tables, heads
    if form == "collection":
        rows = mxrec.SparseEmbeddingCollection(tables)(ids)
        outputs = {feature: heads[feature](rows[feature]) for feature in tables}
    elif form == "towers":
        outputs = [keras.Sequential([tables[f], heads[f]], name=f)(ids[f]) for f in tables]
    else:
        outputs = [heads[feature](tables[feature](ids[feature])) for feature in tables]
    return keras.Model(list(ids.values()), outputs), tables, heads


def move(way, source, target, folder):
    if way in ("checkpoint", "skip_mismatch"):
        mxrec.save_checkpoint(source, folder)
        mxrec.restore_checkpoint(target, folder, skip_mismatch=way == "skip_mismatch")
    elif way == "tf_checkpoint":
        path = tf.train.Checkpoint(model=source).write(str(folder / "c"))
        status = tf.train.Checkpoint(model=target).read(path).expect_partial()
        status.assert_existing_objects_matched()
    else:
        source.save_weights(folder / "m.weights.h5")
        target.load_weights(folder / "m.weights.h5", skip_mismatch=way != "weights_h5")


def run(case):
    """Returns whether the load was refused. Raises AssertionError if anything was misplaced."""
    source, tables, heads = build(case.form, case.saved)
    expected = {feature: NUMBERS[group[0]] for group in case.saved for feature in group}
    for feature, number in expected.items():
        tables[feature].table.assign([0], [[number]])
        heads[feature].bias.assign([NUMBERS[feature]])
    target, tables, heads = build(case.form, case.loaded)
    refused = False
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            move(case.way, source, target, Path(folder))
        except (ValueError, AssertionError):
            refused = True
    is_partial = refused or "skip_mismatch" in case.way
    for group in case.loaded:
        try:
            row = float(tables[group[0]].table.lookup([0])[0, 0])
        except tf.errors.FailedPreconditionError:
            row = 0  # Its anchor was restored, and it has said that its rows were not.
        own = {expected.get(feature) for feature in group}
        assert (row == 0 and is_partial) or own == {row}, f"{group} has the row {row}"
        for feature in group:
            bias = float(np.asarray(heads[feature].bias)[0])
            assert (bias == 0 and is_partial) or bias == NUMBERS[feature], f"{feature} has {bias}"
    return refused
