"""Every way of training under Keras, against the same model with an ordinary matrix."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers

import mxrec
from tests.helpers import as_kind, assert_close, rows, sgd_layer

RNG = np.random.default_rng(0)
START = RNG.normal(size=(20, 4)).astype(np.float32)
IDS = RNG.integers(0, 20, (48, 3))
LABELS = RNG.normal(size=(48, 1)).astype(np.float32)


class Matrix(layers.Layer):
    """Its gradient is dense, so Adagrad merges repeated ids and leaves other rows alone."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        start = keras.initializers.Constant(START)
        self.matrix = self.add_weight(START.shape, start, autocast=False)

    def call(self, ids):
        one_hot = tf.one_hot(tf.cast(ids, tf.int64), len(START))
        return tf.cast(tf.tensordot(one_hot, self.matrix.value, 1), self.compute_dtype)


def table(optimizer=None, **arguments):
    layer = mxrec.SparseEmbedding(4, optimizer=optimizer or optimizers.Adagrad(0.1), **arguments)
    layer.table.assign(np.arange(20), START)
    return layer


def matrix_of(layer):
    return layer.matrix.numpy() if isinstance(layer, Matrix) else layer.table.lookup(np.arange(20))


def head():
    kernel = keras.initializers.RandomNormal(stddev=0.3, seed=1)
    return [layers.Flatten(), layers.Dense(1, kernel_initializer=kernel)]


def sequential(embedding):
    return keras.Sequential([keras.Input((3,), dtype="int64"), embedding, *head()])


def functional(embedding):
    ids = keras.Input((3,), dtype="int64")
    flatten, dense = head()
    return keras.Model(ids, dense(flatten(embedding(ids) * embedding(ids[:, :1]))))


class Subclassed(keras.Model):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding
        self.flatten, self.dense = head()

    def call(self, ids):
        return self.dense(self.flatten(self.embedding(ids)))


def fit(model, optimizer=None, epochs=2, extra_callbacks=(), **compile_arguments):
    model.compile(optimizer or optimizers.Adagrad(0.1), "mse", **compile_arguments)
    return model.fit(
        IDS, LABELS, 8, epochs, verbose=0, shuffle=False, callbacks=list(extra_callbacks)
    )


def assert_trains_alike(train, tolerance=1e-5):
    """`train` is given a table, and then a matrix. Returns what it returned for the table."""
    ours, theirs = table(), Matrix()
    result = train(ours)
    train(theirs)
    assert np.abs(matrix_of(theirs) - START).max() > 0.1
    assert_close(matrix_of(ours), matrix_of(theirs), tolerance)
    return result


@pytest.mark.parametrize("build", [sequential, functional, Subclassed])
@pytest.mark.parametrize(
    "options", [{}, {"run_eagerly": True}, {"steps_per_execution": 4}], ids=str
)
def test_each_kind_of_model(build, options):
    assert_trains_alike(lambda embedding: fit(build(embedding), **options))


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.Adagrad(0.1, gradient_accumulation_steps=3),
        lambda: optimizers.Adagrad(0.1, loss_scale_factor=256.0),
        lambda: optimizers.LossScaleOptimizer(optimizers.Adagrad(0.1), dynamic_growth_steps=2),
        lambda: optimizers.LossScaleOptimizer(optimizers.Adagrad(0.1), initial_scale=2.0**127),
        lambda: optimizers.LossScaleOptimizer(
            optimizers.Adagrad(0.1, gradient_accumulation_steps=2), dynamic_growth_steps=3
        ),
    ],
    ids=["accumulation", "fixed_scale", "growing_scale", "overflowing_scale", "both"],
)
@pytest.mark.parametrize("steps_per_execution", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_accumulation_and_loss_scaling(make, steps_per_execution):
    assert_trains_alike(
        lambda embedding: fit(
            functional(embedding), make(), steps_per_execution=steps_per_execution
        )
    )


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    assert table()([1]).dtype == policy.removeprefix("mixed_")
    assert_trains_alike(lambda embedding: fit(sequential(embedding), epochs=3), 1e-4)


def test_a_table_created_in_a_build_method():
    class Lazy(Subclassed):
        def build(self, _):
            self.embedding = self.make()

    def trained(make):
        model = Lazy(None)
        model.make = make
        fit(model)
        return matrix_of(model.embedding)

    def filled_table():
        with tf.init_scope():
            return table()

    assert_close(trained(filled_table), trained(Matrix))


def test_a_schedule_shared_with_the_model():
    def make():
        schedule = optimizers.schedules.ExponentialDecay(0.3, 1, 0.8)
        return optimizers.Adagrad(schedule)

    shared, theirs = make(), Matrix()
    for ours, optimizer in [(table(shared), shared), (table(make()), make())]:
        fit(sequential(ours), optimizer)
        if not (theirs.matrix.numpy() - START).any():
            fit(sequential(theirs), make())
        assert_close(matrix_of(ours), matrix_of(theirs))


def test_reduce_lr_on_plateau_reaches_a_table_that_shares_the_optimizer():
    def train(embedding, optimizer):
        plateau = callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=100)
        fit(sequential(embedding), optimizer, 3, [plateau])
        assert_close(optimizer.learning_rate, 0.025)
        return matrix_of(embedding)

    shared = optimizers.Adagrad(0.1)
    assert_close(train(table(shared), shared), train(Matrix(), optimizers.Adagrad(0.1)))


def test_two_models_share_a_table():
    def train(embedding):
        for model in (sequential(embedding), functional(embedding)):
            fit(model, optimizers.SGD(0.1))

    ours, theirs = table(optimizers.SGD(0.1)), Matrix()
    train(ours)
    train(theirs)
    assert_close(matrix_of(ours), matrix_of(theirs))


def test_trainable_false_stops_a_table_until_it_is_set_again():
    def train(embedding):
        model = sequential(embedding)
        embedding.trainable = False
        fit(model)
        assert_close(matrix_of(embedding), START, 0)
        embedding.trainable = True
        fit(model)

    assert_trains_alike(train)


def test_the_models_weight_decay_skips_a_table_that_has_its_own_optimizer():
    layer = sgd_layer()
    layer.table.assign([7], [[1.0]])
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile(optimizers.AdamW(weight_decay=0.5), "mse")
    model.train_on_batch(np.array([7]), np.array([3.0]))
    assert rows(layer) == {7: [5]}


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("reader", ["lstm", "attention"])
def test_the_mask_reaches_later_layers(reader):
    def train(embedding):
        keras.utils.set_random_seed(3)
        ids = keras.Input((3,), dtype="int64")
        x = embedding(ids)
        if reader == "lstm":
            x = layers.LSTM(1)(x)
        else:
            x = layers.GlobalAveragePooling1D()(
                layers.MultiHeadAttention(1, 2, output_shape=1)(x, x)
            )
        model = keras.Model(ids, x)
        model.compile(optimizers.SGD(0.5), "mse")
        model.fit(IDS % 4, LABELS, 8, verbose=0, shuffle=False)
        return model.predict(IDS % 4, verbose=0)

    theirs = layers.Embedding(20, 4, mask_zero=True, weights=[START])
    assert_close(train(table(optimizers.SGD(0.5), padding_idx=0)), train(theirs))


@pytest.mark.parametrize("kind", ["ragged", "sparse"])
def test_ragged_and_sparse_inputs(kind):
    bags = [[1, 2], [], [2], []]
    layer = sgd_layer(combiner="sum")
    ids = keras.Input((None,), dtype="int64", **{kind: True})
    model = keras.Model(ids, layer(ids))
    model.compile("sgd", "mse")
    data = tf.data.Dataset.from_tensors((as_kind(kind, bags, np.int64), [2.0, 9.0, 4.0, 9.0]))
    model.fit(data, verbose=0, shuffle=False)
    assert rows(layer) == {1: [1], 2: [3]}
    assert_close(model.predict(data, verbose=0)[:, 0], [4, 0, 3, 0])


def test_evaluate_and_predict_store_nothing():
    layer = mxrec.SparseEmbedding(4)
    model = sequential(layer)
    model.compile("sgd", "mse")
    model.evaluate(IDS, LABELS, verbose=0)
    assert not model.predict(IDS, verbose=0).any()
    assert layer.table.size() == 0


def test_jit_compile_falls_back_with_a_warning():
    def train(embedding):
        fit(sequential(embedding), jit_compile=isinstance(embedding, mxrec.SparseEmbedding))

    with pytest.warns(UserWarning, match="jit_compile=False"):
        assert_trains_alike(train)


def test_xla_around_a_lookup_names_the_way_out():
    layer = table()
    with pytest.raises(ValueError, match="jit_compile"):
        tf.function(layer, jit_compile=True)(IDS)


def test_clone_model_gives_an_empty_table_of_its_own():
    original = table(seed=3)
    clone = keras.models.clone_model(sequential(original))
    cloned = clone.layers[0]
    assert cloned.table.size() == 0
    assert_close(cloned([99], training=True), original([99], training=True), 0)
    fit(clone)
    assert_close(matrix_of(original), START, 0)


def test_set_weights_copies_the_rows():
    source, target = sequential(table()), sequential(mxrec.SparseEmbedding(4, optimizer="adagrad"))
    target.set_weights(source.get_weights())
    assert_close(target(IDS), source(IDS), 0)
    with pytest.raises(ValueError, match="unchanged result of get_weights"):
        target.set_weights([weights / 2 for weights in source.get_weights()])


def test_early_stopping_restores_the_best_rows():
    def train(embedding):
        # Told to maximise the loss, it finds the first epoch best.
        stopping = callbacks.EarlyStopping(
            "loss", mode="max", patience=2, restore_best_weights=True
        )
        assert len(fit(sequential(embedding), epochs=9, extra_callbacks=[stopping]).epoch) == 3

    assert_trains_alike(train)


@pytest.mark.parametrize("name", ["best.keras", "best.weights.h5"])
def test_model_checkpoint(tmp_path, name):
    weights_only = name.endswith(".h5")
    saving = callbacks.ModelCheckpoint(
        tmp_path / name, "loss", mode="max", save_best_only=True, save_weights_only=weights_only
    )

    ours, theirs = table(), Matrix()
    model = sequential(ours)
    fit(model, epochs=3, extra_callbacks=[saving])
    model.load_weights(tmp_path / name)
    fit(sequential(theirs), epochs=1)
    assert_close(matrix_of(ours), matrix_of(theirs))


def test_backup_and_restore_resumes_an_interrupted_fit(tmp_path):
    def interrupt(epoch, _):
        if epoch == 2:
            raise KeyboardInterrupt

    ours, theirs = mxrec.SparseEmbedding(4, optimizer=optimizers.Adagrad(0.1)), Matrix()
    stop = callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(sequential(table()), None, 4, [callbacks.BackupAndRestore(str(tmp_path)), stop])
    assert fit(sequential(ours), None, 4, [callbacks.BackupAndRestore(str(tmp_path))]).epoch == [
        2,
        3,
    ]
    fit(sequential(theirs), epochs=4)
    assert_close(matrix_of(ours), matrix_of(theirs))


def test_use_ema_is_refused():
    with pytest.raises(ValueError, match="use_ema"):
        fit(sequential(table()), optimizers.Adam(use_ema=True))


def test_a_strategy_that_cannot_work_is_refused():
    with (
        tf.distribute.experimental.CentralStorageStrategy(["CPU:0"]).scope(),
        pytest.raises(RuntimeError, match="CentralStorageStrategy"),
    ):
        table()
