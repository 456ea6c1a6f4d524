"""Tables with placement="gpu" are looked up and trained as those on the host are."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.gpu.models import assert_same_model, assert_same_table, batch, model_on, train
from tests.helpers import as_kind, assert_close, eager_and_traced, rows, sgd_layer, step

OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(0.1),
    "nesterov": lambda: keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True),
    "adagrad": lambda: keras.optimizers.Adagrad(0.1),
    "amsgrad": lambda: keras.optimizers.Adam(0.05, epsilon=1e-3, amsgrad=True),
    "adamw": lambda: keras.optimizers.AdamW(0.05, weight_decay=0.1, epsilon=1e-3, clipvalue=0.5),
    "ftrl": lambda: keras.optimizers.Ftrl(0.1, l1_regularization_strength=0.01),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_table_steps_as_keras_steps_a_dense_weight(name):
    rng = np.random.default_rng(0)
    start, ids = rng.normal(size=(6, 20)).astype("f4"), np.array([0, 1, 2, 3, 4, 5, 2, 2])
    regularizer, constraint = keras.regularizers.L2(0.01), keras.constraints.MaxNorm(4, axis=1)
    layer = mxrec.SparseEmbedding(
        20,
        placement="gpu",
        optimizer=OPTIMIZERS[name](),
        embeddings_regularizer=regularizer,
        embeddings_constraint=constraint,
    )
    layer.table.assign(range(6), start)
    with tf.device("CPU"):
        dense, optimizer = keras.Variable(start), OPTIMIZERS[name]()
        dense.constraint = constraint
    for _ in range(3):
        upstream = rng.normal(size=(len(ids), 20)).astype("f4")
        step(layer, lambda upstream=upstream: layer(ids) * upstream)
        gradient = 0.02 * dense.numpy()
        np.add.at(gradient, ids, upstream)
        with tf.device("CPU"):
            optimizer.apply([tf.constant(gradient)], [dense])
    assert_close(layer.table.lookup(range(6)), dense.numpy(), 1e-4)


@eager_and_traced
@pytest.mark.parametrize("kind", ["dense", "ragged", "sparse"])
@pytest.mark.parametrize("combiner", [None, "sum", "mean", "sqrtn", "max"])
def test_outputs_and_gradients_are_the_hosts(run, kind, combiner):
    rng = np.random.default_rng(1)
    bags = [rng.integers(-1, 9, 3 if kind == "dense" else rng.integers(0, 5)) for _ in range(12)]
    ids = as_kind(kind, bags, np.int64)
    weighted = combiner not in (None, "max")
    weights = as_kind(kind, [rng.uniform(1, 2, len(bag)) for bag in bags], np.float32)

    def trained(placement):
        layer = mxrec.SparseEmbedding(
            4,
            placement=placement,
            combiner=combiner,
            optimizer="adagrad",
            embeddings_initializer=keras.initializers.RandomNormal(stddev=1),
            padding_idx=-1,
            default_value=0.5,
            seed=3,
        )

        def values_of(tensor):
            return tensor if isinstance(tensor, tf.Tensor) else tensor.values

        def one_step():
            with tf.GradientTape() as tape:
                tape.watch(values_of(weights))
                output = values_of(layer(ids, weights if weighted else None, training=True))
                loss = tf.reduce_sum(tf.square(output))
            sources = [*layer.trainable_variables, *[values_of(weights)] * weighted]
            ticket, *of_weights = tape.gradient(loss, sources)
            mxrec.apply_table_gradients([(ticket, *layer.trainable_variables)])
            return output, *of_weights

        one_step = run(one_step)
        return layer, [layer([[3, 70]]), *one_step(), *one_step(), layer([[3, 70]])]

    (ours, actual), (theirs, expected) = trained("gpu"), trained("host")
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 1e-4)
    assert_same_table(ours, theirs, 1e-4)
    for name in "keys", "looked_up", "missed", "inserted", "steps":
        assert ours.table.stats()[name] == theirs.table.stats()[name]


def test_the_output_stays_on_the_gpu_even_among_others(gpu):
    layers = {name: sgd_layer(2, placement="gpu") for name in ("used", "unused")}
    collection = mxrec.SparseEmbeddingCollection(layers)
    ids = {name: tf.constant([1, 2], tf.int64) for name in layers}
    with tf.GradientTape() as tape:
        output = collection(ids)["used"]
    assert output.backing_device.endswith(gpu)
    variables = collection.trainable_variables
    keras.optimizers.SGD().apply(tape.gradient(output, variables), variables)
    assert rows(layers["used"]) == {1: [-1, -1], 2: [-1, -1]} and rows(layers["unused"]) == {}


@pytest.mark.parametrize("placements", [("gpu", "gpu"), ("gpu", "host"), ("host", "gpu")], ids=str)
def test_fit_gives_the_model_that_it_does_on_the_host(placements):
    def fitted(*placements):
        model = model_on(*placements)
        model.steps_per_execution = 2
        model.fit(*batch(0, 64), batch_size=16, epochs=2, shuffle=False, verbose=0)
        return model

    assert_same_model(fitted(*placements), fitted("host"))


@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm"])
def test_norms_are_clipped_as_on_the_host(option):
    def trained(*placements):
        optimizer = keras.optimizers.SGD(0.1, **{option: 0.05})
        return train(model_on(*placements, {option: 0.05}, optimizer), range(3))

    assert_same_model(trained("gpu", "host"), trained("host", "host"))
    assert_same_model(trained("gpu", "gpu"), trained("host", "host"))


def test_a_loss_scale_and_an_accumulation_act_as_on_the_host():
    def trained(placement):
        inner = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
        model = model_on(placement, optimizer=keras.optimizers.LossScaleOptimizer(inner, 1024.0))
        ids, labels = batch(7)
        train(model, range(2)).train_on_batch(ids, labels * np.inf)
        assert float(model.optimizer.dynamic_scale) == 512
        return train(model, range(2, 5))

    assert_same_model(trained("gpu"), trained("host"))


def test_a_tape_outside_a_function_trains_the_table():
    layer = sgd_layer(2, placement="gpu", combiner="sum")
    look_up = tf.function(lambda: layer(tf.ragged.constant([[5, 5], [], [-7]], tf.int64)))
    step(layer, look_up)
    assert rows(layer) == {5: [-2, -2], -7: [-1, -1]}


def test_the_calls_of_one_function_keep_their_order():
    table = sgd_layer(placement="gpu").table

    @tf.function
    def count(keys):
        seen = []
        for value in range(1, 6):
            table.assign(keys, tf.fill([len(keys), 1], float(value)))
            seen.append(tf.reduce_mean(table.lookup(keys)))
        table.remove(keys)
        return [*seen, tf.reduce_mean(table.lookup(keys))]

    assert [float(x) for x in count(tf.range(4096, dtype=tf.int64))] == [1, 2, 3, 4, 5, 0]


def test_an_input_pipeline_can_read_the_table():
    layer = sgd_layer(placement="gpu")
    layer.table.assign([1, 2], [[10.0], [20.0]])
    dataset = tf.data.Dataset.range(4).batch(2).map(layer.table.lookup)
    assert_close(np.concatenate(list(dataset)), [[0], [10], [20], [0]])


def test_the_recsdk_calls_take_the_placement(gpu):
    table = mxrec.create_table(tf.int64, 2, "recsdk", "ones", 100, placement="gpu")
    output = mxrec.sparse_lookup(table, tf.constant([3, -1], tf.int64))
    assert output.device.endswith(gpu) and output.numpy().tolist() == [[1, 1], [0, 0]]


def test_strings_and_timestamps_act_as_on_the_host():
    def trained(placement):
        layer = sgd_layer(placement=placement, combiner="sum", padding_idx="", seed=0)
        step(layer, lambda: layer([["a", ""], ["b", "a"]], timestamps=tf.constant([70, 90])))
        return layer

    assert_same_table(trained("gpu"), trained("host"))
    assert trained("gpu").table.stats()["clock"] == 90
