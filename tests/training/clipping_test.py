"""Clipping, regularizers and constraints, against a dense weight under Keras's own optimizers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import constraints, regularizers
from keras.optimizers import SGD, Adagrad, LossScaleOptimizer

import mxrec
from tests.helpers import assert_close, eager_and_traced, on_disk, rows, sgd_layer, step

KEYS, DIM = 5, 3
START = np.random.default_rng(0).uniform(-1, 1, (2, KEYS, DIM)).astype(np.float32)


def batches(count=4):
    """Each names every key, some of them twice."""
    rng = np.random.default_rng(1)
    ids = [rng.permutation([*range(KEYS), *rng.integers(0, KEYS, 3)]) for _ in range(count)]
    return np.reshape(ids, (-1, 2)), 3 * rng.normal(size=(4 * count, 1))


def trained(embeddings, optimizer, eager):
    ids = keras.Input((2,), dtype="int64")
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.RandomUniform(-1, 1, 0))
    model = keras.Model(ids, head(keras.layers.Flatten()(embeddings(ids))))
    model.compile(optimizer, "mse", run_eagerly=eager, jit_compile=False)
    model.fit(*batches(), batch_size=4, shuffle=False, verbose=0)
    return head.kernel.numpy()


def of_matrices(optimizer, regularizer=None, constraint=None):
    """Not an Embedding, whose gradient has a slice for each id and not for each row."""
    arguments = {"kernel_regularizer": regularizer, "kernel_constraint": constraint}
    layers = [
        keras.layers.Dense(DIM, None, False, keras.initializers.Constant(start), **arguments)
        for start in START
    ]

    def embeddings(ids):
        return keras.ops.concatenate([layer(keras.ops.one_hot(ids, KEYS)) for layer in layers], -1)

    head = trained(embeddings, optimizer, eager=True)
    return np.concatenate([*(layer.kernel.numpy().ravel() for layer in layers), head.ravel()])


def of_tables(optimizer, make_own, eager, folder, **arguments):
    layers = {
        "ram": mxrec.SparseEmbedding(DIM, optimizer=make_own(), **arguments),
        "ssd": mxrec.SparseEmbedding(DIM, optimizer=make_own(), **arguments, **on_disk(folder, 2)),
    }
    for layer, start in zip(layers.values(), START, strict=True):
        layer.table.assign(range(KEYS), start)
    collection = mxrec.SparseEmbeddingCollection(layers, concatenate=True)
    head = trained(lambda ids: collection(dict.fromkeys(layers, ids)), optimizer, eager)
    tables = [np.ravel(layer.table.lookup(range(KEYS))) for layer in layers.values()]
    return np.concatenate([*tables, head.ravel()])


WRAPPINGS = {
    "plain": lambda **clip: Adagrad(0.3, **clip),
    "accumulated": lambda **clip: Adagrad(
        0.3, gradient_accumulation_steps=2, loss_scale_factor=64.0, **clip
    ),
    "scaled": lambda **clip: LossScaleOptimizer(
        Adagrad(0.3, gradient_accumulation_steps=2, **clip), 8.0
    ),
}


@pytest.mark.parametrize(
    ("option", "wrapping", "eager"),
    [
        *(
            (option, wrapping, True)
            for option in ("clipvalue", "clipnorm", "global_clipnorm")
            for wrapping in WRAPPINGS
        ),
        *(("global_clipnorm", wrapping, False) for wrapping in WRAPPINGS),
        ("clipnorm", "scaled", False),
    ],
)
def test_tables_are_clipped_as_dense_weights_are(tmp_path, option, wrapping, eager):
    clip, make, l2 = {option: 0.5}, WRAPPINGS[wrapping], regularizers.L2(0.1)
    expected = of_matrices(make(**clip), l2)
    assert np.abs(expected - of_matrices(make(), l2)).max() > 0.01
    actual = of_tables(
        make(**clip), lambda: Adagrad(0.3, **clip), eager, tmp_path, embeddings_regularizer=l2
    )
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("regularizer", "constraint"),
    [
        (regularizers.L1(0.3), None),
        ("l2", "non_neg"),
        (regularizers.L1L2(0.1, 0.2), constraints.MaxNorm(0.8, axis=1)),
        (None, constraints.UnitNorm(axis=-1)),
        (None, constraints.MinMaxNorm(0.9, 1.1, rate=0.5, axis=[1])),
    ],
)
def test_regularizers_and_constraints_act_as_on_a_dense_weight(tmp_path, regularizer, constraint):
    def make():
        return keras.optimizers.AdamW(0.1, epsilon=0.01, weight_decay=0.1)

    arguments = {"embeddings_regularizer": regularizer, "embeddings_constraint": constraint}
    assert_close(
        of_tables(make(), make, True, tmp_path, **arguments),
        of_matrices(make(), regularizer, constraint),
    )


@eager_and_traced
@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        ({"clipnorm": 1}, [-0.6, -0.8]),
        ({"global_clipnorm": 1}, [-0.6, -0.8]),
        ({"clipvalue": 3.5}, [-3, -3.5]),
        ({"clipnorm": 6}, [-3, -4]),
    ],
    ids=str,
)
def test_repeated_ids_are_merged_first(run, clip, expected):
    layer, optimizer = sgd_layer(2, optimizer=SGD(1.0, **clip)), SGD(**clip)
    run(lambda: step(layer, lambda: layer([7, 7]) * [1.5, 2], optimizer))()
    assert_close(rows(layer)[7], expected)


def test_on_request_only_touched_rows_are_penalised_and_constrained_and_once_a_step():
    layer = sgd_layer(
        embeddings_regularizer=regularizers.L2(0.25),
        embeddings_constraint="non_neg",
        decay_absent_rows=False,
    )
    layer.table.assign([1, 2, 3], [[4.0], [-4.0], [-4.0]])
    step(layer, lambda: 0 * layer([1, 1, 2]) + 0 * layer([1]))
    assert rows(layer) == {1: [2], 2: [0], 3: [-4]}


def test_a_norm_has_the_penalty_of_a_new_row_and_nothing_of_a_key_that_gets_none():
    arguments = {"embeddings_initializer": "ones", "embeddings_regularizer": regularizers.L1(2.0)}
    layer = sgd_layer(
        optimizer=SGD(1.0, clipnorm=1), access_threshold=2, padding_idx=0, **arguments
    )
    step(layer, lambda: layer([0, 0, 1, 1, 2]))
    assert rows(layer) == {1: [0]}
    assert layer.table.stats()["pending_keys"] == layer.table.stats()["inserted"] == 1


def sharing_layer(limit=1.0, **arguments):
    return sgd_layer(optimizer=SGD(1.0, global_clipnorm=limit), **arguments)


def gradients_of(layers, weight, factors):
    variables = [*(layer.weights[0] for layer in layers), weight]
    with tf.GradientTape() as tape:
        parts = [*(layer([7]) for layer in layers), weight]
        loss = sum(factor * part for factor, part in zip(factors, parts, strict=True))
    return list(zip(tape.gradient(loss, variables), variables, strict=True))


def test_only_a_table_with_another_kind_of_clipping_stays_out_of_the_global_norm():
    layers = [sharing_layer(), sgd_layer(), sgd_layer(optimizer=SGD(1.0, clipnorm=50))]
    weight = keras.Variable(0.0)
    SGD(1.0, global_clipnorm=1).apply_gradients(gradients_of(layers, weight, [3, 12, 100, 4]))
    trained = [*(rows(layer)[7][0] for layer in layers), weight]
    assert_close(trained, [-3 / 13, -12 / 13, -50, -4 / 13])


def test_an_explicit_step_clips_the_other_pairs_when_the_table_has_no_gradient():
    pairs = [(None, sharing_layer().weights[0]), (tf.constant(100.0), tf.Variable(0.0))]
    assert_close(mxrec.apply_table_gradients(pairs)[0][0], 1)


def test_a_traced_apply_shares_the_norm():
    layer, weight, optimizer = sharing_layer(), keras.Variable(0.0), SGD(1.0, global_clipnorm=1)
    gradients, variables = zip(*gradients_of([layer], weight, [3, 4]), strict=True)
    optimizer.build(variables)
    tf.function(optimizer.apply)(gradients)
    assert_close([*rows(layer)[7], weight], [-0.6, -0.8])


def test_an_explicit_step_shares_the_norm_with_the_pairs_that_it_returns():
    layer, weight = sharing_layer(), tf.Variable(0.0)
    ((gradient, _),) = mxrec.apply_table_gradients(
        gradients_of([layer], weight, [24, 32]), loss_scale=8
    )
    assert_close([*rows(layer)[7], gradient / 8], [-0.6, 0.8])


@pytest.mark.parametrize(("limits", "of_model"), [((1, 2), 1), ((1, 1), 2), ((1, 1), None)])
def test_limits_that_disagree_are_refused(limits, of_model):
    layers = [sharing_layer(limit, name=name) for limit, name in zip(limits, "ab", strict=True)]
    weight = keras.Variable(0.0)
    with pytest.raises(ValueError, match=f"1.0 for table 'a'.*{of_model}.* for the model's"):
        SGD(global_clipnorm=of_model).apply_gradients(gradients_of(layers, weight, [1, 1, 1]))
    assert (rows(layers[0]), float(weight)) == ({}, 0)


def test_an_optimizer_that_clips_in_its_own_way_shares_no_norm():
    class Own(SGD):
        def _clip_gradients(self, grads):
            return grads

    pairs = gradients_of([sharing_layer(name="a")], keras.Variable(0.0), [1, 1])
    with pytest.raises(ValueError, match="'a' cannot be clipped by the optimizer Own"):
        Own(global_clipnorm=1).apply_gradients(pairs)


@pytest.mark.parametrize(("factors", "of_weight"), [([np.nan, 4], -1), ([3, np.inf], np.nan)])
def test_a_norm_that_is_not_finite_skips_the_tables_step(factors, of_weight):
    layer, weight = sharing_layer(), keras.Variable(0.0)
    SGD(1.0, global_clipnorm=1).apply_gradients(gradients_of([layer], weight, factors))
    assert (rows(layer), layer.table.stats()["skipped_steps"]) == ({}, 1)
    assert_close(weight, of_weight)


def test_a_step_that_failed_leaves_nothing_for_the_next():
    layer, weight = sharing_layer(), keras.Variable(0.0)
    optimizer = SGD(1.0, global_clipnorm=1, loss_scale_factor=1.0)
    of_table, _ = gradients_of([layer], weight, [3, 4])
    with pytest.raises(AttributeError):
        optimizer.apply_gradients([of_table, (object(), weight)])
    optimizer.apply_gradients([(tf.constant(4.0), weight)])
    assert (rows(layer), float(weight)) == ({}, -1)


class OwnPenalty(regularizers.L2):
    pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"optimizer": SGD(clipnorm=-1)}, "clipnorm=-1"),
        (lambda: {"optimizer": SGD(clipvalue=np.nan)}, "clipvalue=nan"),
        (lambda: {"embeddings_regularizer": "orthogonal_regularizer"}, "L1L2.*orthogonal"),
        (lambda: {"embeddings_regularizer": OwnPenalty()}, "Received: OwnPenalty"),
        (lambda: {"embeddings_regularizer": "l3"}, "embeddings_regularizer.*'l3'"),
        (lambda: {"embeddings_regularizer": 0.01}, "embeddings_regularizer"),
        (lambda: {"embeddings_constraint": tf.abs}, "NonNeg.*Received: abs"),
        (lambda: {"embeddings_constraint": "max_norm"}, r"axis=0.*MaxNorm\(axis=1\)"),
        (lambda: {"embeddings_constraint": constraints.UnitNorm([0, 1])}, "spans the rows"),
        (lambda: {"embeddings_constraint": constraints.MaxNorm(-1, 1)}, "max_value=-1"),
        (lambda: {"embeddings_constraint": constraints.MinMaxNorm(2, 1, axis=1)}, "min_value <="),
    ],
)
def test_bad_arguments_are_named_when_the_layer_is_made(arguments, message):
    with pytest.raises(ValueError, match=message):
        mxrec.SparseEmbedding(2, **arguments())


def test_a_saved_model_keeps_its_settings(tmp_path):
    layer = sgd_layer(
        2,
        optimizer=SGD(1.0, clipvalue=2),
        embeddings_regularizer=regularizers.L1L2(0.5, 0.25),
        embeddings_constraint=constraints.MaxNorm(5, axis=1),
    )
    layer.table.assign([7], [[-7.0, 9.0]])
    keras.Sequential([keras.Input((), dtype="int64"), layer]).save(tmp_path / "m.keras")
    (loaded,) = keras.saving.load_model(tmp_path / "m.keras").layers
    step(loaded, lambda: loaded([7]) * [3, 0])
    assert_close(rows(loaded)[7], np.array([-6, 7]) * 5 / np.hypot(6, 7))


def test_settings_that_could_have_no_effect_are_refused():
    for arguments in (
        {"optimizer": SGD(clipvalue=1e-50)},
        {"embeddings_regularizer": keras.regularizers.L1L2(l1=1e-50)},
    ):
        with pytest.raises(ValueError, match="beyond the range of float32"):
            sgd_layer(**arguments)
    layer = sgd_layer(embeddings_regularizer=keras.regularizers.L2(0.5))
    assert (layer.embeddings_regularizer.l2, layer.embeddings_constraint) == (0.5, None)
    for name in ("embeddings_regularizer", "embeddings_constraint"):
        with pytest.raises(AttributeError, match=name):
            setattr(layer, name, "other")
    own = type("Own", (mxrec.SparseEmbedding,), {})(1)
    own.mask_zero = True
    assert own.mask_zero and not layer.mask_zero


@pytest.mark.parametrize("gradients", [tf.gradients, tf.compat.v1.gradients], ids=["v2", "v1"])
def test_each_name_of_graph_gradients_gives_the_true_norm(gradients):
    layer, optimizer = sgd_layer(), keras.optimizers.SGD()
    optimizer.build(layer.trainable_variables)

    @tf.function
    def train():
        found = gradients(100 * layer([7], training=True), [layer.trainable_variables[0].value])
        optimizer.apply(tf.clip_by_global_norm(found, 2.0)[0], layer.trainable_variables)

    train()
    assert_close(layer([7]), [[-2]])


def test_a_gradient_of_a_tables_gradient_is_refused():
    layer, weight = sgd_layer(), tf.Variable(2.0)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            loss = weight * layer([7], training=True)
        norm = tf.linalg.global_norm(inner.gradient(loss, [weight, *layer.trainable_variables]))
    with pytest.raises(ValueError, match="cannot be differentiated again"):
        outer.gradient(norm, weight)
