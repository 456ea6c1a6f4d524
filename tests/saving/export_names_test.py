"""An export keeps the user's names and vocabularies, and none of its own memory."""

import ctypes
import gc
import mmap
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import mxrec
from tests.helpers import numbered_layer


def signature(folder, name):
    [graph] = saved_model_pb2.SavedModel.FromString(
        (folder / "saved_model.pb").read_bytes()
    ).meta_graphs
    return graph.signature_def[name]


@pytest.mark.parametrize("name", ["serving_default", "serve_batchable"])
def test_a_server_finds_inputs_and_outputs_under_their_own_names(tmp_path, name):
    inputs = {key: keras.Input((), dtype="int64", name=key) for key in ("user-id", "a.b", "Item")}
    layer = numbered_layer()
    total = sum(10**i * layer(inputs[key]) for i, key in enumerate(inputs))
    mxrec.export_model(keras.Model(inputs, {"click-rate": total}), tmp_path)
    described = signature(tmp_path, name)
    assert (set(described.inputs), list(described.outputs)) == (set(inputs), ["click-rate"])
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
        fed = {described.inputs[key].name: [i] for i, key in enumerate(inputs, 1)}
        assert session.run(described.outputs["click-rate"].name, fed)[0, 0] == 321


def test_a_name_that_tensorflow_cannot_keep_is_changed_or_refused(tmp_path):
    def export(name):
        ids = keras.Input((), dtype="int64", name=name)
        mxrec.export_model(keras.Model(ids, numbered_layer()(ids)), tmp_path)

    export("user id")
    assert list(signature(tmp_path, "serve").inputs) == ["user_id"]
    with pytest.raises(ValueError, match="cannot have an input called '_id'"):
        export("_id")


def test_a_ragged_input_in_a_list_keeps_its_name(tmp_path):
    inputs = [
        keras.Input((None,), dtype="int64", ragged=True, name=name) for name in (None, "history")
    ]
    layer = numbered_layer(combiner="sum")
    mxrec.export_model(keras.Model(inputs, layer(inputs[0]) + layer(inputs[1])), tmp_path)
    for name, part in ("serve", "row_splits"), ("serve_batchable", "lengths"):
        expected = {f"{stem}_{end}" for stem in ("input_0", "history") for end in ("values", part)}
        assert set(signature(tmp_path, name).inputs) == expected


def test_a_vocabulary_in_a_dict_is_exported(tmp_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.lookups = {"genre": keras.layers.StringLookup(vocabulary=["jazz", "folk"])}
            self.inner = [keras.layers.StringLookup(vocabulary=["folk"])]

        def call(self, words):
            return self.lookups["genre"](words) + 10 * self.inner[0](words)

    mxrec.export_model(Model(), tmp_path, input_signature=[tf.TensorSpec([None], tf.string)])
    served = tf.saved_model.load(str(tmp_path))
    assert served.serve(tf.constant(["jazz", "folk"])).numpy().tolist() == [1, 12]


def resident_bytes():
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.slow
def test_repeated_exports_need_no_collection_to_free_their_rows(tmp_path):
    layer = mxrec.SparseEmbedding(1024)
    layer.table.assign(np.arange(16_384), np.ones((16_384, 1024), np.float32))
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    mxrec.export_model(model, tmp_path)
    gc.collect()
    gc.disable()
    try:
        before = resident_bytes()
        for _ in range(3):
            mxrec.export_model(model, tmp_path)
        growth = resident_bytes() - before
    finally:
        gc.enable()
    assert growth < 48 << 20  # One export's rows take 64 MiB.
