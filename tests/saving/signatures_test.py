"""What a server finds in an export: signatures, endpoints, versions and ordinary ops."""

import errno
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import mxrec
from mxrec._checkpoint import files
from mxrec._export import publishing
from mxrec._table import table_state
from tests.helpers import assert_close, sgd_layer
from tests.saving import stock_server

KEYS = np.concatenate([np.arange(1, 300), [-(2**63), 2**63 - 1]])
ROWS = np.random.default_rng(0).normal(size=(len(KEYS), 4)).astype(np.float32)
IDS = np.array([[1, 2, 999], [-(2**63), 0, 2**63 - 1], [7, 7, 299]])
LENGTHS = np.array([3, 0, 2])


def filled(**arguments):
    layer = mxrec.SparseEmbedding(4, **arguments)
    layer.table.assign(KEYS, ROWS)
    return layer


def model_of(layer, shape=(3,)):
    return keras.Sequential([keras.Input(shape, dtype="int64"), layer])


def rows_of(ids):
    return (ids[..., None] == KEYS) @ ROWS


def kinds_of_row(folder):
    for row_dtype, quantize, tolerance in [
        ("float32", None, 1e-6),
        ("bfloat16", None, 0.02),
        ("float16", None, 0.003),
        ("bfloat16", "float16", 0.02),
        ("float32", "int8", 0.02),
    ]:
        path = folder / f"{row_dtype}-{quantize}"
        model = model_of(filled(combiner="sum", row_dtype=row_dtype))
        mxrec.export_model(model, path, quantize=quantize, version=3, input_signature=[spec("ids")])
        yield (
            path / "3",
            "serve_batchable",
            {"ids": IDS},
            {"output_0": rows_of(IDS).sum(1)},
            tolerance,
        )


def spec(name, shape=(None, 3)):
    return tf.TensorSpec(shape, tf.int64, name)


class Uneven(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = filled()

    def call(self, inputs):
        pooled = {name: self.table(ids, combiner="sum") for name, ids in inputs.items()}
        return pooled | {"each": self.table(inputs["tags"]), "echo": inputs["query"]}


def uneven_features(folder):
    """Whatever lies in the padding is never read."""
    specs = {
        "tags": tf.RaggedTensorSpec([None, None], tf.int64, 1, tf.int32),
        "visits": tf.RaggedTensorSpec([None, None, None], tf.int64),
        "query": tf.SparseTensorSpec([None, None], tf.int64),
    }
    mxrec.export_model(Uneven(), folder / "uneven", input_signature=[specs])
    real = np.arange(3) < LENGTHS[:, None]
    visits, inner = np.stack([IDS, IDS[::-1]], 1), np.array([[2, 9], [1, 3], [-1, 9]])
    outer = np.array([1, 2, 0])
    visited = (np.arange(3) < inner[..., None]) & (np.arange(2) < outer[:, None])[..., None]
    columns = np.array([[0, 4, 5], [9, 9, 9], [1, 2, 9]])[..., None]
    query = {
        "values": IDS,
        "lengths": LENGTHS,
        "indices": columns,
        "dense_shape": np.full((3, 1), 6),
    }
    inputs = {
        **{"tags_values": IDS, "tags_lengths": LENGTHS},
        **{"visits_values": visits, "visits_lengths": outer, "visits_lengths_1": inner},
        **{f"query_{part}": array for part, array in query.items()},
    }
    each = rows_of(IDS) * real[..., None]
    echo = query | {"values": IDS * real, "indices": columns * real[..., None]}
    expected = {
        **{"tags": each.sum(1), "query": each.sum(1), "each_values": each, "each_lengths": LENGTHS},
        "visits_values": (rows_of(visits) * visited[..., None]).sum(2),
        "visits_lengths": outer,
        **{f"echo_{part}": array for part, array in echo.items()},
    }
    yield folder / "uneven", "serve_batchable", inputs, expected, 1e-6


def varying_widths(folder):
    """A server pads a request with its first value. One of width 0 has a value and the length 0."""
    ids = keras.Input((None,), dtype="int64", name="ids")
    layer = filled(padding_idx=0)
    outputs = {
        "sum": layer(ids, combiner="sum"),
        "each": layer(ids),
        "total": keras.ops.sum(keras.ops.cast(ids, "float32"), 1),  # No padding is harmless here.
    }
    mxrec.export_model(keras.Model(ids, outputs), folder / "widths")
    given, lengths = np.array([[3, 3, 3], [7, 7, 7], [1, 0, 2], [5, 5, 5]]), np.array([1, 0, 3, 1])
    real = given * (np.arange(3) < lengths[:, None])
    expected = {"sum": rows_of(real).sum(1), "each": rows_of(real), "total": real.sum(1)}
    inputs = {"ids": given, "ids_lengths": lengths}
    yield folder / "widths", "serve_batchable", inputs, expected, 1e-6


class TwoTowers(keras.Model):
    """It declares no inputs, and both towers read one table."""

    def __init__(self):
        super().__init__()
        self.items = filled(name="items")
        history = keras.Input((3,), dtype="int64", name="history")
        self.query_tower = keras.Model(history, self.items(history, combiner="sum"))

    @tf.function(input_signature=[spec("item", [None])])
    def item_tower(self, item):
        return {"vector": self.items(item)}


def endpoints(folder):
    model, path = TwoTowers(), folder / "towers"
    model.item_tower(IDS[0])
    given = {
        "query": model.query_tower,
        "item": model.item_tower,
        "known": (model.items.table.contains, [spec("item", [None])]),
    }
    mxrec.export_model(model, path, endpoints=given)
    pooled = {"output_0": rows_of(IDS).sum(1)}
    for name in ("serving_default", "query", "query_batchable"):
        yield path, name, {"history": IDS}, pooled, 1e-6
    yield path, "item_batchable", {"item": IDS[0]}, {"vector": rows_of(IDS[0])}, 1e-6
    yield path, "known", {"item": IDS[0]}, {"output_0": [True, True, False]}, 0
    stored = tf.train.list_variables(str(path / "variables" / "variables"))
    assert sum(shape[1:] == [4] for _, shape in stored) == 1
    model.items.table.assign([1], [[5] * 4])
    assert_close(model.item_tower([1])["vector"], [[5] * 4])


@pytest.mark.slow
def test_every_way_to_load_and_call_gives_the_same_answers(tmp_path):
    cases = [
        case
        for cases in (kinds_of_row, uneven_features, varying_widths, endpoints)
        for case in cases(tmp_path)
    ]
    found = stock_server.answers([(str(path), name, inputs) for path, name, inputs, *_ in cases])
    for (path, name, _, expected, tolerance), ways in zip(cases, found, strict=True):
        assert len(ways) == 2 + name.endswith("_batchable")
        for way, outputs in ways.items():
            assert outputs.keys() == expected.keys()
            for key, value in expected.items():
                assert outputs[key].shape == np.shape(value), (path, way, key)
                np.testing.assert_allclose(
                    outputs[key], value, 0, tolerance, err_msg=f"{way} {key}"
                )

    served = tf.saved_model.load(str(tmp_path / "uneven")).signatures["serve_batchable"]
    inputs = next(inputs for path, _, inputs, *_ in cases if path.name == "uneven")
    for lengths in ([4, 0, 0], [-1, 0, 1], [1, 1]):
        with pytest.raises(tf.errors.InvalidArgumentError, match="tags needs a length"):
            served(**inputs | {"tags_lengths": np.array(lengths)})


@pytest.mark.parametrize("samples", [0, 1, 12])
def test_a_batch_of_padded_requests_gives_each_its_own_answer(tmp_path, samples):
    layer, rng = filled(combiner="mean"), np.random.default_rng(samples)

    def function(inputs):
        return layer(inputs["a"]), tf.reduce_sum(layer(inputs["b"]), 1)

    specs = {"a": spec(None, [None, None]), "b": spec(None, [None, None, None])}
    mxrec.export_model(layer, tmp_path, endpoints={"f": (function, [specs])})
    a, b = rng.integers(1, 9, (samples, 2)), rng.integers(1, 9, (samples, 2, 3))
    i, j, k = rng.integers(0, [3, 3, 4], (samples, 3)).T
    served = tf.saved_model.load(str(tmp_path)).signatures["f_batchable"]
    found = served(a=a, b=b, a_lengths=i, b_lengths=j, b_lengths_1=k)
    assert found["output_0"].shape == found["output_1"].shape == (samples, 4)
    for n in range(samples):
        alone = function({"a": a[n : n + 1, : i[n]], "b": b[n : n + 1, : j[n], : k[n]]})
        assert_close([found[f"output_{m}"][n : n + 1] for m in (0, 1)], alone)
    with pytest.raises(tf.errors.InvalidArgumentError, match="a needs a length"):
        served(a=a, b=b, a_lengths=np.append(i, 0), b_lengths=j, b_lengths_1=k)


def test_dense_ids_need_only_ops_that_every_runtime_has(tmp_path):
    model = model_of(filled(combiner="mean", padding_idx=0, default_value=0.5))
    mxrec.export_model(model, tmp_path, quantize="int8")
    served = tf.saved_model.load(str(tmp_path))
    graph = served.serve.concrete_functions[0].graph.as_graph_def()
    ops = {node.op for function in graph.library.function for node in function.node_def}
    assert ops | {node.op for node in graph.node} <= {
        *("AddV2", "Cast", "ConcatV2", "Const", "DivNoNan", "EnsureShape", "Equal", "Fill"),
        *("FloorMod", "Identity", "LogicalAnd", "LogicalNot", "Mul", "NoOp", "NotEqual", "Pack"),
        *("Placeholder", "Prod", "Reshape", "ResourceGather", "SelectV2", "Shape", "StridedSlice"),
        *("Sum", "Maximum", "Size", "Sub", "BatchMatMulV2", "Split", "StatefulPartitionedCall"),
    }
    compiled = tf.function(served.serve, jit_compile=True)
    assert_close(compiled(IDS), model(IDS), 0.02)


def test_an_unknown_id_never_reads_another_keys_row(tmp_path):
    """Whatever slot it lands in: a spare one, or that of a row that is not finite."""

    class Tables(keras.Model):
        def __init__(self):
            super().__init__()
            self.tables = [sgd_layer(3, padding_idx=-1, row_dtype="float16") for _ in range(5)]
            for count, layer in enumerate(self.tables):
                values = np.full((count, 3), np.nan if count % 2 else 1)
                layer.table.assign(np.arange(count) + 50, values)

        def call(self, ids):
            return [
                (layer(ids), layer(ids, combiner="sum"), layer.table.contains(ids))
                for layer in self.tables
            ]

    model, ids = Tables(), np.arange(-6, 60).reshape(-1, 3)
    mxrec.export_model(model, tmp_path, input_signature=[spec("ids")])
    served = tf.saved_model.load(str(tmp_path))
    outputs = served.serve(ids), model(ids)
    tf.nest.map_structure(np.testing.assert_array_equal, *map(tf.nest.flatten, outputs))


@pytest.mark.parametrize("shape", [[], [2, 3]])
def test_there_is_no_batchable_signature_without_a_free_first_axis(tmp_path, shape):
    mxrec.export_model(filled(), tmp_path, input_signature=[spec("ids", shape)])
    saved = SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
    assert {name for name in saved.meta_graphs[0].signature_def if "serv" in name} == {
        "serve",
        "serving_default",
    }


@pytest.mark.parametrize("place", ["{}/models/", "file://{}/models", "ram://versions"])
def test_a_version_is_a_new_numbered_folder(tmp_path, place):
    place = place.format(tmp_path)
    for version in (9, 10):
        mxrec.export_model(model_of(sgd_layer(default_value=version)), place, version=version)
    with pytest.raises(tf.errors.AlreadyExistsError, match="higher `version`"):
        mxrec.export_model(model_of(sgd_layer()), place, version=9)
    assert sorted(name.rstrip("/") for name in tf.io.gfile.listdir(place)) == ["10", "9"]
    served = tf.saved_model.load(os.path.join(place, "9"))
    assert (served.serve(IDS).numpy() == 9).all()


@pytest.fixture(params=["a mount that renames no folder", "a remote path"])
def without_renames(request, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    if request.param == "a remote path":
        return f"ram://{tmp_path.name}"
    monkeypatch.setattr(os, "rename", refuse)
    return str(tmp_path)


@pytest.mark.parametrize("retried", [2, 3])
def test_a_version_is_staged_apart_and_a_killed_one_blocks_nothing(
    without_renames, monkeypatch, retried
):
    class Killed(BaseException):
        pass

    def export(version):
        mxrec.export_model(model_of(sgd_layer(default_value=version)), place, version=version)

    def die_before_the_graph(path, target):
        if target.endswith("saved_model.pb"):
            patch.setattr(publishing, "_settle", lambda _: None)
            raise Killed
        # Whatever has not arrived yet is whole in the stage.
        assert files.status(f"{place}/{publishing.STAGE}/new/saved_model.pb")
        rename(path, target)

    place, rename = without_renames, files.rename
    export(1)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(files, "rename", die_before_the_graph)
        export(2)
    assert files.entries(f"{place}/2") and publishing.newest_in(place) == f"{place}/1"
    export(retried)
    assert sorted(files.entries(place)) == ["1", str(retried)]
    with publishing.local_copy(publishing.newest_in(place)) as folder:
        assert (tf.saved_model.load(folder).serve(IDS).numpy() == retried).all()
    with pytest.raises(tf.errors.AlreadyExistsError):
        export(retried)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"version": -1}, "version"),
        ({"version": "1"}, "version"),
        ({"endpoints": ["a"]}, "must be a dict"),
        ({"endpoints": {"a": 3}}, "must be a model"),
        ({"endpoints": {"a": abs}}, "does not declare its inputs"),
        *(
            ({"endpoints": {name: abs}}, "cannot be called")
            for name in ("serve", "a b", "a_batchable", "variables", "signatures", "_a", 1)
        ),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mxrec.export_model(model_of(sgd_layer()), tmp_path, **arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("combiner", [None, "sum", "mean", "max"])
def test_padding_reads_nothing_of_a_default_that_is_not_finite(tmp_path, combiner):
    layer = mxrec.SparseEmbedding(2, padding_idx=0, default_value=-np.inf, combiner=combiner)
    layer.table.assign([1], [[1.0, 2.0]])
    model, ids = (
        keras.Sequential([keras.Input((2,), dtype="int64"), layer]),
        np.array([[1, 0], [1, 5]]),
    )
    mxrec.export_model(model, tmp_path)
    served = tf.saved_model.load(str(tmp_path))
    np.testing.assert_array_equal(served.serve(ids), model(ids))


def test_a_table_that_changes_between_the_pieces_of_an_export_is_refused(tmp_path, monkeypatch):
    layer, piece_at = mxrec.SparseEmbedding(512), table_state.piece_at
    keys = np.arange(3000)
    layer.table.assign(keys, np.ones((3000, 512)))

    def moving_a_key(*arguments, **options):
        piece = piece_at(*arguments, **options)
        layer.table.remove([0, 2999])
        layer.table.assign([0, 2999], np.ones((2, 512)))
        return piece

    monkeypatch.setattr(table_state, "piece_at", moving_a_key)
    with pytest.raises(tf.errors.FailedPreconditionError, match="changed"):
        mxrec.export_model(keras.Sequential([keras.Input((), dtype="int64"), layer]), tmp_path)
