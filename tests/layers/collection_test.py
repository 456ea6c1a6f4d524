"""SparseEmbeddingCollection, against its layers called one by one."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import (
    as_kind,
    assert_close,
    eager_and_traced,
    rows,
    sgd_layer,
    step,
    whole_state,
)


def mixed_layers():
    keras.utils.set_random_seed(1)
    shared = mxrec.SparseEmbedding(16, combiner="mean", optimizer="adam", eviction_threshold=9)
    return {
        "user": mxrec.SparseEmbedding(4, optimizer="adam"),
        "item": shared,
        "history": shared,
        "tags": mxrec.SparseEmbedding(5, combiner="max", optimizer="ftrl", padding_idx=0),
        "query": mxrec.SparseEmbedding(33, combiner="sqrtn", optimizer="rowwise_adagrad"),
        "untrainable": mxrec.SparseEmbedding(2, combiner="sum", is_grad=False),
    }


def mixed_batch(seed, size):
    rng = np.random.default_rng(seed)
    bags = [rng.integers(0, 50, rng.integers(0, 4)) for _ in range(size)]
    ids = {
        "user": tf.constant(rng.integers(0, 50, size).astype(str)),
        "item": tf.constant(rng.integers(0, 50, size)),
        "history": as_kind("ragged", bags, np.int64),
        "tags": tf.constant(rng.integers(0, 9, (size, 3))),
        "query": as_kind("sparse", bags, np.int64),
        "untrainable": tf.constant(rng.integers(0, 9, (size, 2))),
    }
    weights = [rng.uniform(1, 2, len(bag)) for bag in bags]
    kinds = {"history": "ragged", "query": "sparse"}
    return ids, {name: as_kind(kind, weights, np.float32) for name, kind in kinds.items()}


@eager_and_traced
@pytest.mark.parametrize("size", [6, 3000])
@pytest.mark.parametrize("concatenate", [False, True])
def test_a_collection_equals_separate_calls(run, concatenate, size):
    def trained(together):
        layers, optimizer = mixed_layers(), keras.optimizers.SGD()
        collection = mxrec.SparseEmbeddingCollection(layers, concatenate)

        def train(ids, weights, times):
            flat = [tensor.values for tensor in weights.values()]
            with tf.GradientTape() as tape:
                tape.watch(flat)
                if together:
                    output = collection(ids, weights, times, True)
                else:
                    output = {n: f(ids[n], weights.get(n), times, True) for n, f in layers.items()}
                if isinstance(output, dict):
                    output = tf.concat([output[name] for name in layers], -1)
                loss = tf.sin(output)
            tickets, of_weights = tape.gradient(loss, [collection.trainable_weights, flat])
            optimizer.apply(tickets, collection.trainable_weights)
            return output, of_weights

        results = [run(train)(*mixed_batch(seed, size), tf.range(size) * seed) for seed in (1, 2)]
        return tf.nest.map_structure(np.asarray, results), [whole_state(f) for f in layers.values()]

    (outputs, states), (expected_outputs, expected_states) = trained(True), trained(False)
    # A shared table's two gradients may be added in either order.
    for ours, theirs in zip(*map(tf.nest.flatten, (outputs, expected_outputs)), strict=True):
        assert_close(ours, theirs, 1e-5)
    for name, ours, theirs in zip(mixed_layers(), states, expected_states, strict=True):
        if name in ("item", "history"):
            for field in ("values", "optimizer_state"):
                assert_close(ours.pop(field), theirs.pop(field), 1e-5)
        np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("concatenate", [False, True])
def test_a_step_runs_the_same_few_ops_for_any_number_of_tables(concatenate):
    def ops_of(tables):
        layers = {f"f{i}": sgd_layer(2) for i in range(tables)}
        collection = mxrec.SparseEmbeddingCollection(layers, concatenate)
        optimizer = keras.optimizers.SGD()

        @tf.function
        def train(ids):
            with tf.GradientTape() as tape:
                output = collection(ids)
            variables = collection.trainable_variables
            optimizer.apply(tape.gradient(output, variables), variables)

        ids = tf.ones((1, tables), tf.int64)
        train(ids)
        assert all(rows(layer) == {1: [-1, -1]} for layer in layers.values())
        graph = train.get_concrete_function(ids).graph
        needed, fresh = set(), set(graph.control_outputs)
        while fresh:
            needed |= fresh
            fresh = {x for op in fresh for x in [*op.control_inputs, *(t.op for t in op.inputs)]}
            fresh -= needed
        return collections.Counter(op.type for op in needed)

    few, many = ops_of(3), ops_of(26)
    for name in "MxrecTableLookup", "MxrecTablePark", "MxrecTableStepV2":
        assert many[name] == 1
    # Separate outputs each have their own gradient, which says that they were used.
    of_outputs = set() if concatenate else {"MxrecNoteUse", "Const", "Fill"}
    assert (many - few).keys() <= {"Placeholder", *of_outputs}


@eager_and_traced
@pytest.mark.parametrize("shape", [(5, 3), (5, 3, 4)])
@pytest.mark.parametrize("dtype", [np.int32, np.int64, str])
def test_one_tensor_gives_what_a_dict_of_its_columns_does(run, shape, dtype):
    ids = tf.constant(np.random.default_rng(0).integers(0, 9, shape).astype(dtype))

    def trained(given):
        layers = {
            name: mxrec.SparseEmbedding(2, combiner=combiner, optimizer="adagrad", seed=1)
            for name, combiner in {"c": "sum", "a": "max", "b": "mean"}.items()
        }
        collection = mxrec.SparseEmbeddingCollection(layers, concatenate=True)
        run(step)(collection, lambda: collection(given) ** 2, keras.optimizers.SGD())
        return collection(given).numpy().tolist(), list(map(rows, layers.values()))

    assert trained(ids) == trained({"a": ids[:, 1], "b": ids[:, 2], "c": ids[:, 0]})


def test_a_model_of_one_tensor_is_fitted_masked_saved_and_exported(tmp_path):
    layers = {name: sgd_layer(2, padding_idx=0) for name in "ab"}
    collection = mxrec.SparseEmbeddingCollection(layers, concatenate=True)
    inputs = keras.Input((2, 3), dtype="int64")
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(collection(inputs)))
    model.compile("sgd", "mse")
    ids = np.array([[[1, 0, 0], [2, 0, 0]]])
    model.fit(ids, np.full((1, 4), 2.0), verbose=0)
    assert [rows(layer) for layer in layers.values()] == [{1: [1, 1]}, {2: [1, 1]}]
    model.save(tmp_path / "m.keras")
    mxrec.export_model(model, tmp_path / "export")
    exported = tf.saved_model.load(tmp_path / "export")
    for copy in model, keras.saving.load_model(tmp_path / "m.keras"), exported.serve:
        assert_close(copy(ids), [[1, 1, 1, 1]])


@pytest.mark.parametrize(
    ("ids", "received"),
    [
        (np.ones((4, 3), int), r"shape \(4, 3\)"),
        (np.ones(2, int), r"shape \(2,\)"),
        ([tf.constant([1, 2])] * 2, "list"),
        (tf.ragged.constant([[1, 2]]), "RaggedTensor"),
    ],
)
def test_a_tensor_without_a_column_for_each_feature_is_refused(ids, received):
    collection = mxrec.SparseEmbeddingCollection({name: sgd_layer() for name in "ab"})
    with pytest.raises(ValueError, match=rf"shape \[batch, 2\]. Received: {received}"):
        collection(ids)


@eager_and_traced
def test_an_output_that_the_loss_ignores_trains_nothing(run):
    layers = {"used": sgd_layer(), "zero": sgd_layer(), "ignored": sgd_layer()}
    collection = mxrec.SparseEmbeddingCollection(layers)

    def loss():
        outputs = collection(dict.fromkeys(layers, (1,)))
        return outputs["used"] + 0 * outputs["zero"]

    run(step)(collection, loss, keras.optimizers.SGD())
    assert [rows(layer) for layer in layers.values()] == [{1: [-1]}, {1: [0]}, {}]
    assert layers["ignored"].table.stats()["steps"] == 0


def test_a_layer_inside_and_outside_a_collection_takes_one_step():
    layer = sgd_layer(optimizer=keras.optimizers.Adagrad(1.0, initial_accumulator_value=0))
    collection = mxrec.SparseEmbeddingCollection({"a": layer, "b": sgd_layer()}, concatenate=True)
    step(collection, lambda: collection({"a": [5], "b": [5]}) + layer([5]))
    assert_close(rows(layer)[5], [-1])


def test_a_gradient_that_is_not_finite_skips_only_its_own_table():
    layers = {"a": sgd_layer(), "b": sgd_layer()}
    collection = mxrec.SparseEmbeddingCollection(layers, concatenate=True)
    step(collection, lambda: collection({"a": [1], "b": [1]}) * [np.inf, 1.0])
    assert [rows(layer) for layer in layers.values()] == [{}, {1: [-1]}]


def test_sequences_are_joined_and_masked():
    layers = {"z": sgd_layer(1, padding_idx=0), "a": sgd_layer(2, padding_idx=0, default_value=7)}
    joined = mxrec.SparseEmbeddingCollection(layers, concatenate=True)
    ids = {"z": [[1, 0, 0]], "a": [[1, 1, 0]]}
    assert_close(joined(ids), [[[0, 7, 7], [0, 7, 7], [0, 0, 0]]])
    assert joined.compute_mask(ids).numpy().tolist() == [[True, True, False]]
    apart = mxrec.SparseEmbeddingCollection(layers)(ids)
    assert apart["z"]._keras_mask.numpy().tolist() == [[True, False, False]]
    ragged = dict.fromkeys(layers, tf.ragged.constant([[1], []]))
    assert joined(ragged).to_list() == [[[0, 7, 7]], []]


@pytest.mark.parametrize("concatenate", [False, True])
def test_it_trains_saves_and_exports_like_its_layers(tmp_path, concatenate):
    shared = mxrec.SparseEmbedding(3, combiner="sum", name="items")
    layers = {"user": mxrec.SparseEmbedding(2, name="users"), "item": shared, "seen": shared}
    inputs = {
        name: keras.Input(shape, dtype="int64", name=name)
        for name, shape in [("user", ()), ("item", ()), ("seen", (2,))]
    }
    output = mxrec.SparseEmbeddingCollection(layers, concatenate, name="all")(inputs)
    joined = output if concatenate else keras.layers.Concatenate()(list(output.values()))
    model = keras.Model(inputs, keras.layers.Dense(1)(joined))
    model.compile("adam", "mse")
    data = {"user": np.arange(4), "item": np.arange(4), "seen": np.arange(8).reshape(4, 2)}
    model.fit(data, np.ones(4), verbose=0)
    expected = model(data)

    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    features = loaded.get_layer("all").features
    assert list(features) == list(layers)
    assert features["item"] is features["seen"]
    assert_close(loaded(data), expected, 0)
    clone = keras.models.clone_model(model)
    mxrec.save_checkpoint(model, tmp_path / "c")
    mxrec.restore_checkpoint(clone, tmp_path / "c")
    assert_close(clone(data), expected, 0)
    mxrec.export_model(model, tmp_path / "e")
    served = tf.saved_model.load(str(tmp_path / "e"))
    assert_close(served.serve(data), expected, 1e-6)


def test_a_layer_shared_with_the_rest_of_the_model_is_loaded_once(tmp_path):
    layer, ids = sgd_layer(name="items"), keras.Input((), dtype="int64")
    layer.table.assign([1], [[4]])
    collection = mxrec.SparseEmbeddingCollection({"a": layer}, True, name="all")
    keras.Model(ids, layer(ids) + collection({"a": ids})).save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert loaded.get_layer("items") is loaded.get_layer("all").features["a"]
    assert_close(loaded(np.array([1])), [[8]])


def test_trainable_false_reaches_the_layers():
    assert (
        mxrec.SparseEmbeddingCollection({"a": sgd_layer()}, trainable=False).trainable_weights == []
    )


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="one or more"):
        mxrec.SparseEmbeddingCollection({})
    with pytest.raises(TypeError, match="'a'"):
        mxrec.SparseEmbeddingCollection({"a": keras.layers.Embedding(2, 2)})
    layers = {"a": sgd_layer(name="first"), "b": sgd_layer(name="second")}
    collection = mxrec.SparseEmbeddingCollection(layers, concatenate=True)
    with pytest.raises(ValueError, match=r"\['a', 'b'\], or .* Received: \['a'\]"):
        collection({"a": [1]})
    with pytest.raises(ValueError, match=r"Received: \['c'\]"):
        collection({"a": [1], "b": [1]}, {"c": [1.0]})
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"'first' gives \[1\].*'second' \[2\]"
    ):
        collection({"a": [1], "b": [1, 2]})


def test_when_one_table_cannot_step_none_does_and_the_step_can_be_retried():
    layers = {"roomy": sgd_layer(), "full": sgd_layer(device_vocabulary_size=1)}
    layers["full"].table.assign([9], [[0]])
    collection, optimizer = mxrec.SparseEmbeddingCollection(layers, True), keras.optimizers.SGD()
    with tf.GradientTape() as tape:
        output = collection(dict.fromkeys(layers, (1,)))
    tickets = tape.gradient(output, collection.weights)
    with pytest.raises(tf.errors.ResourceExhaustedError):
        optimizer.apply(tickets, collection.weights)
    assert [rows(layer) for layer in layers.values()] == [{}, {9: [0]}]
    layers["full"].table.remove([9])
    optimizer.apply(tickets, collection.weights)
    assert [rows(layer) for layer in layers.values()] == [{1: [-1]}] * 2
