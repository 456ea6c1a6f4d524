"""A table with no optimizer of its own trains as Keras's Embedding does in its place."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import mxrec
from tests.helpers import assert_close, eager_and_traced, on_disk, rows, step, whole_state
from tests.training.optimizer_test import OPTIMIZERS

KEYS, DIM = 6, 3
START = np.random.default_rng(0).uniform(-1, 1, (KEYS, DIM)).astype(np.float32)
# Each batch has every id once, since Keras does not merge the slices of a repeated one everywhere.
IDS = np.concatenate([np.random.default_rng(seed).permutation(KEYS) for seed in range(4)])
LABELS = np.random.default_rng(9).normal(size=(len(IDS), 1))


def table(**arguments):
    layer = mxrec.SparseEmbedding(DIM, name="items", **arguments)
    layer.table.assign(range(KEYS), START)
    return layer


def matrix():
    return keras.layers.Embedding(KEYS, DIM, weights=[START], name="items")


def model_of(embedding, optimizer, eager=True):
    ids = keras.Input((), dtype="int64")
    start = keras.initializers.RandomUniform(-1, 1, seed=0)
    hidden = keras.layers.Dense(4, "tanh", kernel_initializer=start, name="hidden")(embedding(ids))
    model = keras.Model(ids, keras.layers.Dense(1, kernel_initializer=start, name="out")(hidden))
    if optimizer is not None:
        model.compile(optimizer, "mse", run_eagerly=eager, jit_compile=False)
    return model


def fit(model, **arguments):
    model.fit(IDS, LABELS, batch_size=KEYS, shuffle=False, verbose=0, **arguments)
    return model


def assert_trains_as_the_twin(train):
    """`train` takes a function that makes the embedding, and returns the trained model."""
    ours, twin = train(table), train(matrix)
    actual, expected = (model.get_layer("items")(np.arange(KEYS)) for model in (ours, twin))
    assert np.abs(expected - START).max() > 1e-5
    assert_close(actual, expected, 2e-6)
    assert_close(ours(IDS), twin(IDS), 2e-5)


def zeros():
    return mxrec.SparseEmbedding(1, embeddings_initializer="zeros", name="items")


def test_the_rate_of_compile_reaches_the_rows():
    model = keras.Sequential([keras.Input((), dtype="int64"), zeros()])
    model.compile(optimizers.SGD(0.25), "mse")
    model.train_on_batch(np.array([7]), np.ones(1))
    assert rows(model.layers[0]) == {7: [0.5]}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_rule_and_its_settings_are_followed(name):
    assert_trains_as_the_twin(lambda make: fit(model_of(make(), OPTIMIZERS[name]())))


SETTINGS = {
    "default": lambda: "rmsprop",
    "small rate": lambda: optimizers.Adam(1e-5),
    "clipvalue": lambda: optimizers.SGD(0.5, clipvalue=0.05),
    "clipnorm": lambda: optimizers.SGD(0.5, clipnorm=0.05),
    "global_clipnorm": lambda: optimizers.Adagrad(0.5, global_clipnorm=0.05),
    "loss scale": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.05, epsilon=0.01)),
    "accumulation": lambda: optimizers.Nadam(
        optimizers.schedules.CosineDecay(0.1, 6), epsilon=0.01, gradient_accumulation_steps=2
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_traced_fit_equals_the_twins(name):
    assert_trains_as_the_twin(lambda make: fit(model_of(make(), SETTINGS[name](), eager=False)))


@pytest.mark.parametrize(
    "callback",
    [
        lambda: keras.callbacks.LearningRateScheduler(lambda epoch: [0.1, 0.0, 0.02][epoch]),
        lambda: keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=100.0),
    ],
    ids=["scheduler", "plateau"],
)
def test_callbacks_that_change_the_rate_reach_the_rows(callback):
    def train(make):
        model = model_of(make(), optimizers.Adagrad(0.1), eager=False)
        return fit(model, epochs=3, callbacks=[callback()])

    assert_trains_as_the_twin(train)


@pytest.mark.parametrize("excluded", [None, "variable", "embeddings", "bias"])
def test_weight_decay_and_its_exclusions_are_followed(excluded):
    def train(make):
        layer, optimizer = make(), optimizers.AdamW(0.05, weight_decay=2.0, epsilon=0.01)
        model = model_of(layer, optimizer)
        if excluded == "variable":
            optimizer.exclude_from_weight_decay(layer.weights)
        elif excluded:
            optimizer.exclude_from_weight_decay(var_names=[excluded])
        return fit(model)

    assert_trains_as_the_twin(train)


def test_a_row_with_zero_gradients_decays():
    layer, optimizer = zeros(), optimizers.AdamW(weight_decay=10)
    layer.table.assign([1], [[1.0]])
    for _ in range(10):
        step(layer, lambda: 0 * layer([1]), optimizer)
    assert_close(rows(layer)[1], [0.99**10])


@eager_and_traced
def test_a_setting_that_is_a_variable_is_read_at_each_step(run):
    decay = tf.Variable(0.0)
    layer, optimizer = zeros(), optimizers.SGD(1.0, weight_decay=decay)
    train = run(lambda: step(layer, lambda: -layer([1]), optimizer))
    train()
    decay.assign(0.5)
    train()
    assert rows(layer) == {1: [1.5]}


@pytest.mark.parametrize("second", [optimizers.Adagrad, optimizers.SGD, optimizers.Adamax])
def test_a_new_compile_starts_with_fresh_state(second):
    def train(make):
        model = fit(model_of(make(), optimizers.Adagrad(0.1)))
        model.compile(second(0.01), "mse", run_eagerly=True)
        return fit(model)

    assert_trains_as_the_twin(train)


def adam():
    return optimizers.Adam(0.05, epsilon=0.01)


def by_weights_file(source, target, folder):
    source.save_weights(folder / "m.weights.h5")
    target.load_weights(folder / "m.weights.h5")
    return target


def by_tensorflow(source, target, folder):
    path = tf.train.Checkpoint(model=source).write(str(folder / "tf"))
    tf.train.Checkpoint(model=target).read(path).expect_partial()
    return target


def by_checkpoint(source, target, folder):
    mxrec.restore_checkpoint(target, mxrec.save_checkpoint(source, folder))
    return target


def by_keras_file(source, _, folder):
    source.save(folder / "m.keras")
    return keras.saving.load_model(folder / "m.keras")


def by_state_tree(source, target, _):
    tree = source.get_state_tree("numpy_array")
    # Keras numbers the optimizer's name, and the tree goes by names.
    assert source.optimizer.name == target.optimizer.name
    target.set_state_tree(tree)
    return target


def by_pickle(source, *_):
    return pickle.loads(pickle.dumps(source))


def by_deepcopy(source, *_):
    return copy.deepcopy(source)


FILES = by_weights_file, by_tensorflow, by_checkpoint


@pytest.mark.parametrize("move", [*FILES, by_keras_file, by_state_tree, by_pickle, by_deepcopy])
def test_a_resumed_run_equals_an_unbroken_one(move, tmp_path):
    def trained(epochs):
        optimizer = optimizers.Adam(0.05, epsilon=0.01, name="adam")
        return fit(model_of(table(), optimizer, eager=False), epochs=epochs)

    # The target has trained further, and its step is traced already.
    source = trained(1)
    resumed = move(source, trained(2), tmp_path)
    assert_close(fit(resumed)(IDS), fit(source)(IDS), 1e-6)


@pytest.mark.parametrize("move", FILES)
def test_a_file_brings_its_rule_to_a_table_that_has_followed_another(move, tmp_path):
    source, target = fit(model_of(table(), adam())), fit(model_of(table(), "adagrad"))
    target.compile(adam(), "mse", run_eagerly=True)
    target.optimizer.build(target.trainable_variables)
    assert_close(fit(move(source, target, tmp_path))(IDS), fit(source)(IDS), 1e-6)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("move", [by_weights_file, by_checkpoint])
def test_a_load_before_compile_brings_no_state(move, tmp_path):
    def train(make):
        folder = tmp_path / make.__name__
        folder.mkdir()
        model = move(fit(model_of(make(), adam())), model_of(make(), None), folder)
        model.compile(adam(), "mse", run_eagerly=True)
        return fit(model)

    assert_trains_as_the_twin(train)


def test_setting_weights_leaves_the_optimizers_state_alone():
    def train(make):
        model = fit(model_of(make(), adam()))
        earlier = model.get_weights()
        fit(model).set_weights(earlier)
        return fit(model)

    assert_trains_as_the_twin(train)


def test_an_optimizer_that_is_reset_by_hand_resets_the_tables_state():
    def train(make):
        model = model_of(make(), adam())
        model.optimizer.build(model.trainable_variables)
        weights, slots = model.get_weights(), [v.numpy() for v in model.optimizer.variables]
        fit(model).set_weights(weights)
        model.optimizer.set_weights(slots)
        return fit(model)

    assert_trains_as_the_twin(train)


def test_an_optimizer_that_goes_back_without_the_table_is_refused():
    model = fit(model_of(table(), adam()))
    tree, slots = (
        model.get_state_tree("numpy_array"),
        [v.numpy() for v in model.optimizer.variables],
    )
    expected = fit(model)(IDS)
    model.optimizer.set_weights(slots)
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"'items'.*set_state_tree"):
        fit(model)
    model.set_state_tree(tree)
    assert_close(fit(model)(IDS), expected, 1e-6)


def test_a_new_optimizer_that_reaches_the_table_late_starts_afresh():
    def train(make):
        layer, second = make(), adam()
        model = fit(model_of(layer, adam()))
        second.build(model.trainable_variables)
        for layer.trainable, epochs in (False, 2), (True, 1):
            model.compile(second, "mse", run_eagerly=True)
            fit(model, epochs=epochs)
        return model

    assert_trains_as_the_twin(train)


def test_a_load_does_not_let_optimizers_take_turns(tmp_path):
    layer = table()
    first, second = fit(model_of(layer, adam())), fit(model_of(layer, adam()))
    by_weights_file(second, second, tmp_path)
    with pytest.raises(tf.errors.FailedPreconditionError, match="take turns"):
        fit(first)


def test_a_save_after_a_new_compile_resumes_with_fresh_state(tmp_path):
    def train(make):
        model = fit(model_of(make(), adam()))
        model.compile(adam(), "mse", run_eagerly=True)
        return fit(by_keras_file(model, None, tmp_path))

    assert_trains_as_the_twin(train)


def test_deltas_go_on_after_a_restore_and_start_anew_after_a_compile(tmp_path):
    def is_delta(folder):
        return '"parent": null' not in (folder / "manifest.json").read_text()

    mxrec.save_checkpoint(fit(model_of(table(), adam())), tmp_path)
    model, server = model_of(table(), adam()), model_of(table(), None)
    mxrec.restore_checkpoint(model, tmp_path)
    for optimizer, expected in (None, True), ("adagrad", False), (None, True):
        if optimizer:
            model.compile(optimizer, "mse", run_eagerly=True)
        saved = mxrec.save_checkpoint(fit(model), tmp_path, delta=True)
        assert is_delta(tmp_path / saved) == expected
        mxrec.restore_checkpoint(server, tmp_path, rows_only=True)
        assert_close(server(IDS), model(IDS), 0)


@pytest.mark.parametrize(
    "options",
    [
        lambda folder: on_disk(folder, 2),
        lambda _: {"row_dtype": "bfloat16", "keep_strings": True},
        lambda _: {"when_full": "lfu", "host_vocabulary_size": 4, "access_threshold": 2},
        lambda _: {"eviction_threshold": 9},
    ],
    ids=["ssd", "strings", "bounded", "timed"],
)
def test_a_change_of_rule_loses_nothing_but_the_state(options, tmp_path):
    layer = mxrec.SparseEmbedding(2, **options(tmp_path))
    step(layer, lambda: layer(["a", "b", "a", "c", "c", "é"]), optimizers.Adam())
    before = whole_state(layer)
    layer.table.reset_optimizer()
    after = whole_state(layer)
    assert len(before["keys"]) >= 2 and after["optimizer_state"].size == after["counters"][0] == 0
    for state in before, after:
        del state["optimizer"], state["optimizer_state"]
        state["counters"] = state["counters"][1:]
    np.testing.assert_equal(after, before)


@eager_and_traced
def test_optimizers_that_take_turns_are_refused_until_a_reset(run):
    layer = zeros()
    first, second = (
        run(lambda optimizer=optimizer: step(layer, lambda: layer([1]), optimizer))
        for optimizer in (optimizers.Adam(1.0), optimizers.Adam(1.0))
    )
    first(), second()
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"'items'.*take turns"):
        first()
    assert_close(rows(layer)[1], [-2], 1e-4)
    layer.table.reset_optimizer()
    first()
    assert rows(layer)[1][0] < -2.5


def test_a_reset_gives_a_tables_own_optimizer_fresh_state():
    layer = mxrec.SparseEmbedding(1, optimizer=optimizers.Adam(1.0), embeddings_initializer="zeros")
    step(layer, lambda: 100 * layer([1]))
    layer.table.reset_optimizer()
    step(layer, lambda: -layer([1]))
    assert_close(rows(layer)[1], [0], 1e-4)


class OwnRule(optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, gradient)


class Logging(optimizers.SGD):
    def apply(self, grads, trainable_variables=None):
        self.count = len(grads)
        super().apply(grads, trainable_variables)


@pytest.mark.parametrize("kind", [optimizers.Lamb, optimizers.Adafactor, OwnRule])
def test_an_optimizer_with_no_rule_for_rows_is_refused_by_name(kind):
    with pytest.raises(ValueError, match=f"'items'.*no rule for {kind.__name__}.*optimizer='adam'"):
        fit(model_of(table(), kind()))
    assert np.abs(fit(model_of(table(optimizer="adam"), kind())).layers[1](IDS) - START[IDS]).any()


def test_a_subclass_that_keeps_the_rule_is_followed():
    assert_trains_as_the_twin(lambda make: fit(model_of(make(), Logging(0.1, momentum=0.5))))


@pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="This Keras has none")
def test_a_multi_optimizer_leads_a_table_by_the_one_that_it_gives_it():
    def train(make):
        routes = optimizers.OptimizerMap(optimizers.SGD(0.1), {"items/.*": adam()})
        return fit(model_of(make(), optimizers.MultiOptimizer(routes)))

    assert_trains_as_the_twin(train)


@pytest.mark.parametrize(("rate", "expected"), [(None, -0.002), (0.5, -1)])
def test_an_explicit_step_is_one_of_adam(rate, expected):
    layer = zeros()
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = 3 * layer([1])
        pairs = zip(tape.gradient(loss, layer.weights), layer.weights, strict=True)
        mxrec.apply_table_gradients(pairs, learning_rate=rate)
    assert_close(rows(layer)[1], [expected], 2e-5)
    assert layer.table.stats()["steps"] == 2


def test_the_summary_names_the_rule_once_there_is_one():
    model, lines = model_of(table(), "adagrad"), []
    mxrec.summary(model, lines.append)
    mxrec.summary(fit(model), lines.append)
    assert [text.splitlines()[1].split()[2] for text in lines] == ["-", "adagrad"]
    assert model.get_layer("items").table.optimizer is None
