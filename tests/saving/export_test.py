"""export_model."""

import collections
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import as_kind, assert_close, file_size_limit, on_disk, run_python, sgd_layer

KEYS = np.array([-(2**63), -1, 0, 1, 2, 3, 2**63 - 1])
# 99 has no row. 0 is padding_idx; 3 and 4 are padding keys, and 4 has no row.
BAGS = [[1, 2, 99], [], [0], [2**63 - 1, -(2**63), 0, 3], [4, -1], []]
WEIGHTS = [[1, 2, 3], [], [1], [2, 0.5, 9, 9], [1, -3], []]


def filled(dim=3, **arguments):
    layer = mxrec.SparseEmbedding(dim, default_value=0.25, **arguments)
    layer.table.assign(KEYS, np.random.default_rng(dim).normal(size=(len(KEYS), dim)))
    return layer


class Inner(keras.Layer):
    def __init__(self, **arguments):
        super().__init__()
        self.layers = [
            filled(combiner=c, **arguments) for c in (None, "sum", "mean", "sqrtn", "max")
        ]

    def call(self, ids, weights):
        outputs = [layer(ids) for layer in self.layers]
        return outputs + [layer(ids, weights) for layer in self.layers[1:4]]


class Everything(keras.Model):
    """Its tables lie two layers deep, in lists."""

    def __init__(self, folder):
        super().__init__()
        padding = {"padding_keys": [3, 4], "padding_keys_mask": True, "padding_keys_len": 99}
        self.inners = [Inner(padding_idx=0, **padding, **on_disk(folder, 2))]
        self.plain = filled()
        self.words = mxrec.SparseEmbedding(2, padding_idx="")
        self.words.table.assign(["a"], [[1, 2]])
        self.empty = sgd_layer(default_value=3)
        self.vocabulary = keras.layers.StringLookup(vocabulary=["b", "a"])
        self.matrix = self.add_weight((4, 2), "normal")

    def call(self, inputs):
        outputs = [
            self.words(inputs["words"]),
            self.empty(inputs["dense"]),
            self.plain(inputs["dense"]),
        ]
        for kind in ("dense", "ragged", "sparse"):
            for inner in self.inners:
                outputs += inner(inputs[kind], weights=inputs[f"{kind}_weights"])
        indices = self.vocabulary(inputs["words"])
        outputs.append(mxrec.embedding_bag(self.matrix, indices, [0, 2, 2], padding_idx=-4))
        outputs.append(mxrec.embedding_lookup(self.matrix, indices))
        return outputs


@pytest.mark.slow
def test_a_process_without_mxrec_gets_the_same_predictions(tmp_path):
    inputs = {"words": tf.constant(["a", "", "b", "unseen"])}
    for kind in ("dense", "ragged", "sparse"):
        inputs[kind] = as_kind(kind, BAGS, np.int64)
        inputs[f"{kind}_weights"] = as_kind(kind, WEIGHTS, np.float32)
    model = Everything(tmp_path)
    expected = [t.numpy() for t in tf.nest.flatten(model(inputs), expand_composites=True)]
    specs = {name: tf.type_spec_from_value(value) for name, value in inputs.items()}
    specs = {name: spec._unbatch()._batch(None) for name, spec in specs.items()}
    mxrec.export_model(model, tmp_path / "served", input_signature=[specs])
    (tmp_path / "inputs").write_bytes(pickle.dumps(inputs))
    code = """
        import pathlib, pickle, sys
        sys.modules["mxrec"] = None
        import tensorflow as tf
        folder = pathlib.Path(sys.argv[1])
        served = tf.saved_model.load(str(folder / "served"))
        outputs = served.serve(pickle.loads((folder / "inputs").read_bytes()))
        flat = [tensor.numpy() for tensor in tf.nest.flatten(outputs, expand_composites=True)]
        (folder / "outputs").write_bytes(pickle.dumps(flat))
    """
    run_python(code, tmp_path)
    assert b"Mxrec" not in (tmp_path / "served" / "saved_model.pb").read_bytes()
    outputs = pickle.loads((tmp_path / "outputs").read_bytes())
    for ours, theirs in zip(outputs, expected, strict=True):
        assert_close(ours, theirs)


def test_the_signature_takes_plain_tensors(tmp_path):
    inputs = [
        keras.Input((), dtype="int64", name="user"),
        keras.Input((None,), dtype="int64", ragged=True, name="tags"),
        keras.Input((None,), dtype="int64", sparse=True, name="query"),
    ]
    pooled = [filled(combiner="mean")(each) for each in inputs]
    model = keras.Model(
        dict(zip(["user", "tags", "query"], inputs, strict=True)),
        {"score": keras.layers.Dense(1)(sum(pooled))},
    )
    mxrec.export_model(model, tmp_path)
    served = tf.saved_model.load(str(tmp_path))
    user, tags, query = (
        tf.range(6, dtype=tf.int64),
        *(as_kind(k, BAGS, np.int64) for k in ("ragged", "sparse")),
    )
    for name in ("serve", "serving_default"):
        output = served.signatures[name](
            user=user,
            tags_values=tags.values,
            tags_row_splits=tags.row_splits,
            query_indices=query.indices,
            query_values=query.values,
            query_dense_shape=query.dense_shape,
        )
        assert_close(output["score"], model({"user": user, "tags": tags, "query": query})["score"])


@pytest.mark.parametrize(("quantize", "bytes_a_row"), [(None, 264), ("float16", 136), ("int8", 80)])
def test_quantized_rows_are_small_and_within_half_a_step(tmp_path, quantize, bytes_a_row):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(5000, 64)) * rng.lognormal(size=(5000, 1))).astype(np.float32)
    values[0] = 7
    layer = sgd_layer(64, default_value=0.1)
    layer.table.assign(np.arange(5000)[::-1], values[::-1])
    mxrec.export_model(
        keras.Sequential([keras.Input((), dtype="int64"), layer]), tmp_path, quantize=quantize
    )
    size = sum(path.stat().st_size for path in (tmp_path / "variables").iterdir())
    assert 0 <= size / 5000 - bytes_a_row <= 12
    served = tf.saved_model.load(str(tmp_path))
    output = served.serve(np.arange(5001)).numpy()
    bound = {
        None: 0,
        "float16": np.abs(values) / 2048 + 3e-8,
        "int8": np.ptp(values, 1)[:, None] / 507,
    }
    assert (np.abs(output[:-1] - values) <= bound[quantize]).all()
    assert (output[-1] == np.float32(0.1)).all()


def test_the_model_trains_on_after_an_export(tmp_path):
    layer = sgd_layer()
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    mxrec.export_model(model, tmp_path)
    model.compile("sgd", "mse")
    model.train_on_batch(np.array([1]), np.array([1.0]))
    assert_close(layer([1]), [[2]])


def test_what_cannot_be_exported_is_named(tmp_path):
    class Counting(keras.Model):
        def __init__(self):
            super().__init__()
            self.layer = sgd_layer()

        def call(self, ids):
            return ids + self.layer.table.size()

    with pytest.raises(ValueError, match="input_signature"):
        mxrec.export_model(Counting(), tmp_path)
    with pytest.raises(ValueError, match="MxrecTableStats"):
        mxrec.export_model(
            Counting(), tmp_path, input_signature=[keras.InputSpec("int64", (None,))]
        )
    layer = sgd_layer()
    layer.table.assign([1], [[1e6]])
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    with pytest.raises(ValueError, match="quantize='int4'"):
        mxrec.export_model(model, tmp_path, quantize="int4")
    with pytest.raises(ValueError, match="1000000"):
        mxrec.export_model(model, tmp_path, quantize="float16")
    assert list(tmp_path.iterdir()) == []


def test_an_ordered_dict_keeps_each_name_with_its_tensor(tmp_path):
    class Echo(keras.Model):
        def call(self, inputs):
            return collections.OrderedDict(z=inputs["user"], a=inputs["item"])

    spec = tf.TensorSpec([None], tf.int64)
    mxrec.export_model(
        Echo(), tmp_path, input_signature=[collections.OrderedDict(user=spec, item=spec)]
    )
    served = tf.saved_model.load(str(tmp_path))
    output = served.signatures["serve"](user=np.array([1]), item=np.array([2]))
    assert (output["z"], output["a"]) == (1, 2)


def constant_model(value):
    return keras.Sequential([keras.Input((), dtype="int64"), sgd_layer(default_value=value)])


def served_value(path):
    served = tf.saved_model.load(str(path))
    return served.serve(np.array([1])).numpy().item()


@pytest.mark.parametrize("place", ["{}/served", "file://{}/served/", "{}/link", "ram://exports/1"])
def test_an_export_replaces_an_earlier_one_and_leaves_other_files(tmp_path, place):
    (tmp_path / "served").mkdir()
    (tmp_path / "link").symlink_to("served")
    place = place.format(tmp_path)
    mxrec.export_model(constant_model(1), place)
    with tf.io.gfile.GFile(f"{place.rstrip('/')}/notes", "w") as file:
        file.write("mine")
    mxrec.export_model(constant_model(2), place)
    assert served_value(place) == 2
    expected = ["fingerprint.pb", "notes", "saved_model.pb", "variables"]
    assert sorted(tf.io.gfile.listdir(place)) == expected
    assert [path.name for path in tmp_path.rglob("*") if path.is_symlink()] == ["link"]


def test_an_export_to_a_full_disk_leaves_what_was_there(tmp_path):
    mxrec.export_model(constant_model(1), tmp_path / "1")
    before = sorted(tmp_path.rglob("*"))
    for version in "12":
        with file_size_limit(2000), pytest.raises(tf.errors.OpError, match="File too large"):
            mxrec.export_model(constant_model(2), tmp_path / version)
    assert sorted(tmp_path.rglob("*")) == before
    assert served_value(tmp_path / "1") == 1


def test_a_model_may_make_its_weights_while_it_is_exported(tmp_path):
    class Late(keras.Model):
        def __init__(self):
            super().__init__()
            self.table, self.dense = sgd_layer(default_value=2), keras.layers.Dense(1)

        def call(self, ids):
            return self.dense(self.table(ids))

    model = Late()
    mxrec.export_model(model, tmp_path, input_signature=[tf.TensorSpec([None], tf.int64)])
    assert_close(served_value(tmp_path), 2 * model.dense.kernel.numpy().item())
