"""One small model for each way in which a model can hold a table."""

import keras
import numpy as np
from keras import layers

import mxrec
from tests.helpers import on_disk, sgd_layer

KEYS = np.array([-7, 2**53, 2**53 + 1])
# The last is in no table.
IDS = np.array([*KEYS, 99])


@keras.saving.register_keras_serializable("tests")
class OwnLayer(mxrec.SparseEmbedding):
    def call(self, ids, training=None):
        return 2 * super().call(ids, training=training)


@keras.saving.register_keras_serializable("tests")
class OwnModel(keras.Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.alone = sgd_layer(2, name="alone")
        features = {"user": sgd_layer(2, name="users")}
        self.collection = mxrec.SparseEmbeddingCollection(features, concatenate=True)
        self.head = layers.Dense(1, name="head")

    def call(self, ids):
        return self.head(self.alone(ids) + self.collection({"user": ids}))


def _functional(body):
    ids = keras.Input((), dtype="int64", name="ids")
    return keras.Model(ids, layers.Dense(1, name="head")(body(ids)), name="model")


def _collection(ids):
    items = sgd_layer(2, name="items")
    features = {"user": sgd_layer(2, name="users"), "item": items, "history": items}
    return mxrec.SparseEmbeddingCollection(features, True)(dict.fromkeys(features, ids))


def _shared(ids):
    layer = sgd_layer(2, name="shared")
    return layer(ids) * layer(ids)


def _nested(ids):
    inner = keras.Sequential([keras.Input((), dtype="int64"), sgd_layer(2, name="inner")])
    return _functional(lambda own: inner(own) + _collection(own)[:, :2])(ids)


FORMS = {
    "alone": lambda _: _functional(sgd_layer(2, name="alone")),
    "collection": lambda _: _functional(_collection),
    "shared": lambda _: _functional(_shared),
    "nested": lambda _: keras.Model(ids := keras.Input((), dtype="int64"), _nested(ids)),
    "untrainable": lambda _: _functional(sgd_layer(2, name="untrainable", trainable=False)),
    "subclassed layer": lambda _: _functional(OwnLayer(2, optimizer="sgd", name="own")),
    "subclassed model": lambda _: OwnModel(name="model"),
    "on SSD": lambda folder: _functional(sgd_layer(2, name="ssd", **on_disk(folder / "ssd", 1))),
}


def tables(model):
    return [layer.table for layer in model._flatten_layers() if hasattr(layer, "table")]


def build(form, folder, seed):
    """Models of two seeds differ in every row and dense weight. Only seed 1 has a key 99."""
    keras.utils.set_random_seed(seed)
    model = FORMS[form](folder)
    model(IDS)
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_variables)
    keys = IDS if seed == 1 else KEYS
    for table in tables(model):
        table.assign(keys, np.random.normal(size=(len(keys), 2)))
    return model
