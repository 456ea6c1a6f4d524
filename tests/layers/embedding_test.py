"""What a SparseEmbedding lookup returns."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import mxrec
from tests.bags import reference
from tests.helpers import (
    as_kind,
    assert_close,
    eager_and_traced,
    numbered_layer,
    rows,
    sgd_layer,
    step,
)

LARGE_IDS = [2**24, 2**24 + 1, 2**53, 2**53 + 1, 2**63 - 1, -(2**63), 0, -1]


class AgainstNumpy(parameterized.TestCase):
    @parameterized.product(
        combiner=["sum", "mean", "max", "sqrtn"],
        kind=["dense", "ragged", "sparse"],
        weighted=[False, True],
    )
    def test_output_and_gradients(self, combiner, kind, weighted):
        weighted = weighted and combiner != "max"
        rng = np.random.default_rng([len(combiner), len(kind), weighted])
        for dim, run in [(3, lambda f: f), (40, tf.function)]:
            keys = rng.integers(-(2**63), 2**63 - 1, 9)
            matrix = rng.normal(size=(9, dim)).astype(np.float32)
            bags = reference.random_bags(rng, 9, width=4 if kind == "dense" else None)
            weights = [rng.uniform(0.5, 2, len(bag)) for bag in bags]
            upstream = rng.normal(size=(len(bags), dim)).astype(np.float32)
            layer = sgd_layer(dim, combiner=combiner, padding_idx=keys[3])
            layer.table.assign(keys, matrix)
            optimizer = keras.optimizers.SGD()

            def train(ids, scales, layer=layer, optimizer=optimizer, upstream=upstream):
                flat = scales if kind == "dense" else scales.values
                with tf.GradientTape() as tape:
                    tape.watch(flat)
                    output = layer(ids, scales if weighted else None)
                *tickets, of_scales = tape.gradient(output, [*layer.weights, flat], upstream)
                optimizer.apply(tickets, layer.weights)
                return output, of_scales

            ids = as_kind(kind, [keys[bag] for bag in bags], np.int64)
            output, of_scales = run(train)(ids, as_kind(kind, weights, np.float32))
            options = (weights if weighted else None, 3)
            assert_close(output, reference.reduce_bags(matrix, bags, combiner, *options))
            expected = matrix - reference.matrix_gradient(
                matrix, bags, combiner, upstream, *options
            )
            expected[3] = 0
            assert_close(layer.table.lookup(keys), expected)
            if weighted:
                expected = reference.weights_gradient(matrix, bags, combiner, upstream, *options)
                assert_close(tf.reshape(of_scales, [-1]), expected, 1e-4)


@eager_and_traced
@pytest.mark.parametrize("kind", ["ragged", "sparse"])
def test_trailing_empty_rows_are_kept(run, kind):
    output = run(numbered_layer(combiner="mean"))(as_kind(kind, [[], [], [], [1], []], np.int64))
    assert_close(output, [[0, 0], [0, 0], [0, 0], [1, 10], [0, 0]])


@pytest.mark.parametrize(
    ("combiner", "shape", "expected"),
    [
        (None, (), (2,)),
        (None, (0,), (0, 2)),
        (None, (3, 4, 5), (3, 4, 5, 2)),
        ("sum", (3,), (3, 2)),
        ("sum", (3, 0), (3, 2)),
        ("max", (3, 4, 5), (3, 4, 2)),
    ],
)
def test_output_shapes(combiner, shape, expected):
    layer = numbered_layer(combiner=combiner)
    assert layer(np.ones(shape, np.int64)).shape == expected
    assert layer(keras.KerasTensor(shape, "int64")).shape == expected
    traced = tf.function(layer).get_concrete_function(tf.TensorSpec(shape, tf.int64))
    assert traced.output_shapes == expected


def test_ragged_ids_keep_their_outer_structure():
    ids = tf.ragged.constant([[[1, 2], []], [], [[3]]])
    assert numbered_layer()(ids).to_list() == [[[[1, 10], [2, 20]], []], [], [[[3, 30]]]]
    assert numbered_layer(combiner="sum")(ids).to_list() == [[[3, 30], [0, 0]], [], [[3, 30]]]


def test_sparse_ids_may_be_in_any_order():
    ids = tf.SparseTensor([[2, 0], [0, 1], [0, 0]], [5, 2, 1], [4, 2])
    output = numbered_layer(combiner="sum")(ids, ids.with_values([1.0, 2.0, 3.0]))
    assert_close(output[:, 0], [7, 0, 5, 0])
    assert_close(numbered_layer()(ids)[..., 0], [[1, 2], [0, 0], [5, 0], [0, 0]])


def test_sparse_ids_outside_their_shape_are_an_error():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"indices\[0, 0\] = 4"):
        numbered_layer(combiner="sum")(tf.SparseTensor([[4, 0]], [1], [4, 2]))


@pytest.mark.parametrize("form", [list, np.array, tf.constant])
def test_every_int64_is_a_key_of_its_own(form):
    layer = sgd_layer()
    step(layer, lambda: layer(form(LARGE_IDS))[:, 0] * np.arange(1, 9))
    assert rows(layer) == {key: [-i] for i, key in enumerate(LARGE_IDS, 1)}


def test_large_ids_stay_apart_under_fit():
    layer = sgd_layer()
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile("sgd", "mse")
    model.fit(np.array(LARGE_IDS), np.arange(8.0), verbose=0)
    assert_close(layer.table.lookup(LARGE_IDS)[:, 0], np.arange(8) / 4)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32"])
def test_narrow_integers_widen(dtype):
    assert_close(numbered_layer()(np.array([3], dtype)), [[3, 30]])


def test_strings_are_hashed():
    layer = sgd_layer(padding_idx="")
    step(layer, lambda: layer(["a", "", "b", "a"]))
    a, b = tf.strings.to_hash_bucket_fast(["a", "b"], 2**63 - 1).numpy()
    assert rows(layer) == {a: [-2], b: [-1]}
    assert_close(layer(np.array(["b", "c"])), [[-1], [0]])


@pytest.mark.parametrize("ids", [keras.Input((3,)), [1.0], np.ones(2), tf.constant([True])])
def test_floats_are_refused(ids):
    with pytest.raises(TypeError, match=r'keras.Input\(dtype="int64"\)'):
        sgd_layer()(ids)


def test_a_float_input_of_a_sequential_model_is_refused():
    with pytest.raises(TypeError, match=r'keras.Input\(dtype="int64"\)'):
        keras.Sequential([keras.Input((3,)), sgd_layer()])(np.ones((1, 3), np.int64))


def test_a_lookup_stores_nothing():
    layer = mxrec.SparseEmbedding(2, embeddings_initializer="ones", default_value=[7, 8])
    assert_close(layer([5], training=True), [[1, 1]])
    assert_close(layer([5], training=False), [[7, 8]])
    assert_close(layer([5]), [[7, 8]])
    assert layer.table.size() == 0


def test_padding_idx_is_left_out_and_never_stored():
    layer = numbered_layer(range(1, 5), combiner="mean", padding_idx=0, default_value=9)
    ids = [[2, 4, 0, 0], [0, 0, 0, 0]]
    assert_close(layer(ids), [[3, 30], [0, 0]])
    step(layer, lambda: layer(ids))
    layer.table.assign([0], [[1, 1]])
    assert rows(layer) == {1: [1, 10], 2: [1.5, 19.5], 3: [3, 30], 4: [3.5, 39.5]}
    assert_close(layer.table.lookup([0]), [[0, 0]])


def padding_keys_layer(**arguments):
    mxrec.init(use_dynamic=False)
    padding = {"padding_keys": [1, 2], "padding_keys_mask": True, "padding_keys_len": 8}
    return numbered_layer([1, 3], embeddings_initializer="ones", **padding, **arguments)


@pytest.mark.parametrize("training", [True, False])
def test_padding_keys_read_their_own_rows_and_never_change(training):
    layer = padding_keys_layer(optimizer=keras.optimizers.AdamW(0.5, weight_decay=0.1))
    step(layer, lambda: layer([1, 2, 3], training=training))
    step(layer, lambda: layer([3], training=training))
    assert_close(layer([1, 2], training=training), [[1, 10], [1, 1]])
    assert list(rows(layer)) == [1, 3]
    assert rows(layer)[3] != [3, 30]
    assert layer.compute_mask([[0, 1, 2, 3]]).numpy().tolist() == [[True, False, False, True]]


def test_bags_leave_padding_keys_out():
    assert_close(padding_keys_layer(combiner="mean")([[1, 2, 3], [1, 1, 2]]), [[3, 30], [0, 0]])


def test_masks():
    assert sgd_layer().compute_mask([[0, 1]]) is None
    assert sgd_layer(combiner="sum", padding_idx=0).compute_mask([[0, 1]]) is None
    assert sgd_layer(padding_idx=0).compute_mask([[0, 1]]).numpy().tolist() == [[False, True]]
    sparse = as_kind("sparse", [[4, 0], []], np.int64)
    assert sgd_layer(padding_idx=0).compute_mask(sparse).numpy().tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize(
    ("initializer", "mean", "deviation", "bound"),
    [
        ("uniform", 0, 0.1 / 12**0.5, 0.05),
        (keras.initializers.RandomUniform(1, 3), 2, 2 / 12**0.5, 1),
        ("normal", 0, 0.05, 1),
        (keras.initializers.RandomNormal(1, 2), 1, 2, 20),
        (keras.initializers.TruncatedNormal(0, 1), 0, 0.87963, 2),
        (keras.initializers.Constant(3), 3, 0, 0),
        ("ones", 1, 0, 0),
    ],
)
def test_initial_values_follow_their_distribution(initializer, mean, deviation, bound):
    layer = mxrec.SparseEmbedding(20, embeddings_initializer=initializer)
    values = layer(np.arange(10000), training=True).numpy()
    assert abs(values.mean() - mean) <= 0.01 * deviation
    assert abs(values.std() - deviation) <= 0.01 * deviation
    assert np.abs(values - mean).max() <= bound
    if deviation:
        # Neither neighbouring columns nor neighbouring keys are related.
        columns = np.corrcoef(np.hstack([values[1:], values[:-1]]).T)
        assert np.abs(columns - np.eye(40)).max() < 0.05


def test_initial_values_depend_on_the_seed_and_the_key_alone():
    def initial(keys, **arguments):
        return mxrec.SparseEmbedding(4, **arguments)(keys, training=True).numpy()

    np.testing.assert_array_equal(initial([1, 2, 3], seed=1)[::-1], initial([3, 2, 1], seed=1))
    assert (initial([1], seed=1) != initial([1], seed=2)).all()
    assert (initial([1]) != initial([1])).all()
    drawn = []
    for _ in range(2):
        keras.utils.set_random_seed(5)
        drawn.append(initial([1]))
    np.testing.assert_array_equal(*drawn)


def test_a_new_row_starts_from_its_initial_value():
    layer = mxrec.SparseEmbedding(3, optimizer=keras.optimizers.SGD(1.0))
    initial = layer([9], training=True)
    step(layer, lambda: layer([9], training=True))
    assert_close(layer([9]), initial - 1, 1e-7)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dim": 0}, ValueError, "dim=0"),
        ({"dim": 8193}, ValueError, "dim=8193"),
        ({"dim": True}, TypeError, "dim=True"),
        ({"dim": 2.0}, TypeError, "dim=2.0"),
        ({"combiner": "min"}, ValueError, "combiner='min'"),
        ({"embeddings_initializer": "glorot_uniform"}, ValueError, "GlorotUniform"),
        ({"embeddings_initializer": "orthogonal"}, ValueError, "orthogonal"),
        ({"embeddings_initializer": "no_such"}, ValueError, "no_such"),
        ({"default_value": [1, 2, 3]}, ValueError, "default_value"),
        ({"padding_idx": 2**63}, ValueError, "padding_idx"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"device_vocabulary_size": 0}, ValueError, "device_vocabulary_size=0"),
        ({"host_vocabulary_size": -1}, ValueError, "host_vocabulary_size=-1"),
        ({"is_grad": "no"}, TypeError, "is_grad"),
        ({"input_dim": 5}, ValueError, "input_dim"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        mxrec.SparseEmbedding(**{"dim": 2, **arguments})


@pytest.mark.parametrize("dim", [8192, np.int32(8192), [8192], tf.TensorShape([8192])])
def test_dim_is_an_integer_or_a_shape(dim):
    layer = sgd_layer(dim)
    step(layer, lambda: layer([1]))
    assert rows(layer) == {1: [-1] * 8192}


@pytest.mark.parametrize("combiner", [None, "max"])
def test_weights_need_a_combiner_that_takes_them(combiner):
    with pytest.raises(ValueError, match="takes no `weights`"):
        sgd_layer(combiner=combiner)([[1]], [[1.0]])


def test_weights_must_have_the_structure_of_the_ids():
    layer = sgd_layer(combiner="sum")
    with pytest.raises(TypeError, match="ragged"):
        layer(tf.ragged.constant([[1]]), [[1.0]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape"):
        layer([[1, 2]], [[1.0]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="same indices"):
        layer(as_kind("sparse", [[1], []], np.int64), as_kind("sparse", [[], [1]], np.float32))


def test_a_table_that_nothing_refers_to_is_freed():
    layer = sgd_layer()
    tf.function(step)(layer, lambda layer=layer: layer([1]), keras.optimizers.SGD())
    handle = weakref.ref(layer.table.resource_handle)
    del layer
    gc.collect()
    assert handle() is None


@pytest.mark.parametrize(
    "create",
    [
        lambda: mxrec.SparseEmbedding(1000, 16),
        lambda: mxrec.SparseEmbedding(1000, output_dim=16),
        lambda: mxrec.SparseEmbedding(input_dim=1000, output_dim=16),
    ],
)
def test_the_arguments_of_keras_embedding_get_the_call_to_write(create):
    with pytest.raises(ValueError, match=r"Write mxrec.SparseEmbedding\(16\)"):
        create()


@pytest.mark.parametrize("place", [7, slice(2), [1, 2], np.array([7]), (7, 0)], ids=str)
def test_the_anchor_is_not_indexed_as_if_it_were_the_rows(place):
    layer = mxrec.SparseEmbedding(2, name="items")
    for weight in layer.get_weights()[0], layer.weights[0]:
        with pytest.raises(TypeError, match=r"'items' only stands for its rows.*table.lookup"):
            weight[place]
    assert "'items'" in repr(layer.get_weights())


@pytest.mark.parametrize(
    "penalty",
    [tf.nn.l2_loss, tf.norm, keras.regularizers.L1L2(1, 1), keras.ops.square, abs, lambda w: w**2],
)
@pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "traced"])
def test_a_penalty_on_the_anchor_is_refused(run, penalty):
    layer = mxrec.SparseEmbedding(2, name="items")

    def loss():
        with tf.GradientTape():
            return [penalty(variable) for variable in layer.trainable_variables]

    with pytest.raises(ValueError, match=r"(?s)'items' only stands.*embeddings_regularizer"):
        run(loss)()
