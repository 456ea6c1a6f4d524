"""create_table, sparse_lookup, FeatureSpec and import_recsdk."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import assert_close, eager_and_traced, rows, sgd_layer, step, whole_state


def create(**arguments):
    optimizer = keras.optimizers.SGD(1.0)
    return mxrec.create_table(tf.int64, [1], "users", "ones", optimizer=optimizer, **arguments)


@eager_and_traced
def test_minus_one_means_no_key(run):
    layer = create()
    assert_close(run(mxrec.sparse_lookup)(layer, [-1, 5], is_train=True), [[0], [1]])
    step(layer, lambda: 3 * mxrec.sparse_lookup(layer, [-1, 5]))
    assert rows(layer) == {5: [-2]}
    assert_close(mxrec.sparse_lookup(create(padding_idx=None), [-1], is_train=True), [[1]])


def test_the_serving_default_applies_outside_training():
    layer = create()
    assert_close(mxrec.sparse_lookup(layer, [5], is_train=False), [[0]])
    assert_close(mxrec.sparse_lookup(layer, [5], is_train=False, serving_default_value=7), [[7]])
    assert_close(mxrec.sparse_lookup(layer, [5], is_train=True, serving_default_value=7), [[1]])


def test_is_grad_applies_to_one_lookup():
    layer = create()
    step(layer, lambda: mxrec.sparse_lookup(layer, [1], is_grad=False) + layer([2]))
    assert rows(layer) == {2: [0]}


def test_send_count_applies_to_one_lookup():
    mxrec.init(use_dynamic=False)
    layer = create()
    assert mxrec.sparse_lookup(layer, [1, 2], send_count=2).shape == (2, 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="send_count=1"):
        mxrec.sparse_lookup(layer, [1, 2], send_count=1)


def test_name_scopes_the_ops():
    layer = create()
    graph = tf.function(
        lambda: mxrec.sparse_lookup(layer, [1], name="mine")
    ).get_concrete_function()
    assert any(op.name.startswith("mine/") for op in graph.graph.get_operations())


@eager_and_traced
def test_a_feature_spec_finds_its_ids_in_a_batch(run):
    layer, batch = create(), {"a": tf.constant([1]), "b": tf.constant([1, 2])}
    by_name, by_key = mxrec.FeatureSpec("a"), mxrec.FeatureSpec("a", "users", index_key="b")
    assert run(mxrec.sparse_lookup)(layer, by_name, batch=batch, is_train=True).shape == (1, 1)
    assert run(mxrec.sparse_lookup)(layer, by_key, batch=batch, is_train=False).shape == (2, 1)
    assert (by_name.pipeline_mode, by_key.pipeline_mode) == ({True}, {False})


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="float32"):
        mxrec.create_table(tf.float32, 4, "users", "zeros")
    with pytest.raises(TypeError, match="hashtable"):
        mxrec.sparse_lookup(tf.ones((2, 2)), [1])
    with pytest.raises(KeyError, match="index_key"):
        mxrec.sparse_lookup(create(), mxrec.FeatureSpec("a"), batch={"b": [1]})
    with pytest.raises(ValueError, match="table_name='items'"):
        mxrec.sparse_lookup(create(), mxrec.FeatureSpec("a", "items"), batch={"a": [1]})


def write_table(folder, keys, values, **attributes):
    keys, values = np.array(keys, "<i8"), np.array(values, "<f4")
    for name, data in (("key", keys), ("embedding", values)):
        (folder / name).mkdir(parents=True)
        data.tofile(folder / name / "slice.data")
        described = attributes.get(name, [*data.shape, data.itemsize])
        np.array(described, "<i8").tofile(folder / name / "slice.attribute")


def test_import_recsdk_adds_rows_of_many_chunks(tmp_path):
    keys = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 40_000)
    values = np.arange(64 * len(keys)).reshape(-1, 64)
    write_table(tmp_path, keys, values)
    table = mxrec.SparseEmbedding(64).table
    table.assign([5], np.ones((1, 64)))
    table.import_recsdk(tmp_path)
    assert table.size() == 40_001
    assert_close(table.lookup(keys), values, 0)


@pytest.mark.parametrize(
    ("values", "attributes", "error", "message"),
    [
        ([[1, 1]] * 2, {}, ValueError, "has dim=1"),
        ([[1]], {}, tf.errors.DataLossError, "has 1 rows"),
        ([[1]] * 2, {"key": [2**61, 8]}, tf.errors.DataLossError, "key/slice.data has 16 bytes"),
        ([[1]] * 2, {"key": [2, 4]}, tf.errors.DataLossError, "followed by 8"),
        ([[1]] * 2, {"embedding": [-2, -1, 4]}, tf.errors.DataLossError, "followed by 4"),
        ([[1]] * 2, {"embedding": [2, 1]}, tf.errors.DataLossError, "slice.attribute has 16"),
        ([[1]] * 2, {}, tf.errors.ResourceExhaustedError, "is full"),
    ],
)
def test_a_failed_import_changes_nothing(tmp_path, values, attributes, error, message):
    write_table(tmp_path, [1, 2], values, **attributes)
    layer = create(device_vocabulary_size=2)
    layer.table.assign([5], [[5]])
    with pytest.raises(error, match=message):
        layer.table.import_recsdk(tmp_path)
    assert rows(layer) == {5: [5]}


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(tf.errors.DataLossError, match=r"key/slice\.attribute is missing"):
        create().table.import_recsdk(tmp_path)


def write_slice(folder, rank, **arrays):
    for kind, data in arrays.items():
        (folder / kind).mkdir(parents=True, exist_ok=True)
        name = "slice.data" if rank is None else f"slice_{rank}.data"
        data = np.array(data, "<i8" if kind == "key" else "<f4")
        data.tofile(folder / kind / name)
        if rank is None:
            np.array([*data.shape, data.itemsize], "<i8").tofile(folder / kind / "slice.attribute")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("first", [None, 0])
def test_every_slice_is_imported(tmp_path, first):
    for rank, keys in {first: [1, 2], 1: [3, -1], 2: [], 10: [2]}.items():
        write_slice(tmp_path, rank, key=keys, embedding=np.full((len(keys), 1), rank or 0))
    layer = create()
    layer.table.import_recsdk(tmp_path)
    assert rows(layer) == {1: [0], 2: [10], 3: [1]}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("optimizer", "folders"),
    [
        ("adagrad", ["Adagrad_accumulator"]),
        ("adam", ["LazyAdam_momentum", "LazyAdam_velocity"]),
        ("ftrl", ["ftrl_accum", "ftrl_linear"]),
    ],
)
def test_optimizer_state_is_imported_by_its_own_rule(tmp_path, optimizer, folders):
    state = np.arange(1.0, 1 + 4 * len(folders)).reshape(2, -1, 2)
    for key, rank in enumerate([None, 1]):
        vectors = {name: [vector] for name, vector in zip(folders, state[key], strict=True)}
        write_slice(tmp_path, rank, key=[key], embedding=[[key, 5]], **vectors)
    layer = sgd_layer(2, optimizer=optimizer)
    step(layer, lambda: layer([1, 9]))
    before = whole_state(layer)
    layer.table.import_recsdk(tmp_path, step=40)
    after = whole_state(layer)
    assert_close(after["values"], [[0, 5], [1, 5], before["values"][1]], 0)
    assert_close(after["optimizer_state"], [*state.reshape(2, -1), before["optimizer_state"][1]], 0)
    assert (layer.table.stats()["steps"], layer.table.stats()["inserted"]) == (40, 3)


def test_an_imported_accumulator_scales_the_next_step(tmp_path):
    write_slice(tmp_path, None, key=[1], embedding=[[0]], Adagrad_accumulator=[[15]])
    layer = sgd_layer(optimizer=keras.optimizers.Adagrad(1.0))
    layer.table.import_recsdk(tmp_path)
    step(layer, lambda: layer([1]))
    assert_close(layer([1]), [[-1 / 4]])


@pytest.mark.parametrize(
    "extra",
    [
        "saves/sparse-model-7/users/Adagrad_accumulator",
        "saves/sparse-model-7/users/LazyAdam_momentum",
        "saves/sparse-model-7/users/key/slice.data.bak",
        "saves/sparse-model-7/users/ssd_sparse_model_rank_0",
        "saves/sparse-model-7/ssd_sparse_model_rank_1",
        "ssd_sparse_model_rank_12",
    ],
)
def test_an_import_that_would_leave_anything_out_is_refused(tmp_path, extra):
    folder, layer = tmp_path / "saves/sparse-model-7/users", sgd_layer(optimizer="adam", name="t")
    write_table(folder, [1], [[2]])
    (tmp_path / extra).mkdir()
    with pytest.raises(ValueError, match=f"'t' cannot import .*{extra.split('/')[-1]}"):
        layer.table.import_recsdk(folder)
    assert rows(layer) == {}
    layer.table.import_recsdk(folder, skip_mismatch=True)
    assert rows(layer) == {1: [2]}


def test_adams_moments_come_with_their_step_count_or_not_at_all(tmp_path):
    moments = {"LazyAdam_momentum": [[0.5]], "LazyAdam_velocity": [[0.25]]}
    for save in ("sparse-model-10000", "renamed"):
        write_slice(tmp_path / save / "t", None, key=[1], embedding=[[0]], **moments)
    layer = sgd_layer(optimizer="adam")
    with pytest.raises(ValueError, match="Pass `step`"):
        layer.table.import_recsdk(tmp_path / "renamed/t")
    with pytest.raises(ValueError, match="`optimizer` of its own"):
        mxrec.SparseEmbedding(1).table.import_recsdk(tmp_path / "sparse-model-10000/t")
    layer.table.import_recsdk(tmp_path / "sparse-model-10000/t")
    step(layer, lambda: 0.5 * layer([1]))
    assert_close(rows(layer)[1], [-0.001], 1e-7)


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ({"key": [2]}, tf.errors.DataLossError, "embedding/slice_1.data is missing"),
        ({"embedding": [[2]]}, tf.errors.DataLossError, "key/slice_1.data is missing"),
        ({"key": [2, 3], "embedding": [[2]]}, tf.errors.DataLossError, "has 4 bytes, but"),
        ({"key": [], "embedding": [[2]]}, tf.errors.DataLossError, "has 0 keys"),
        ({"key": [2], "embedding": [[2, 2]]}, ValueError, "slice_1.data has dim=2"),
    ],
)
def test_a_slice_that_does_not_fit_changes_nothing(tmp_path, arrays, error, message):
    write_table(tmp_path, [1], [[1]])
    write_slice(tmp_path, 1, **arrays)
    layer = create()
    with pytest.raises(error, match=message):
        layer.table.import_recsdk(tmp_path)
    assert rows(layer) == {}
