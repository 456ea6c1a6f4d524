"""A table as a whole: its counts, its random keys, its matrix, and initializers by its size."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import assert_close, eager_and_traced, on_disk, rows, sgd_layer, step


def counted(counts, **arguments):
    """Key k has been trained counts[k] times."""
    layer = sgd_layer(count_keys=True, **arguments)
    step(layer, lambda: layer(np.repeat(np.arange(len(counts)), counts)))
    return layer


def assert_drawn_by(weights, keys, log_chances):
    """Pearson's statistic is within five deviations of its mean."""
    chances = weights / weights.sum()
    assert_close(log_chances, np.log(chances[keys]))
    seen, expected = (x[chances > 0] for x in (np.bincount(keys, minlength=len(chances)), chances))
    statistic = ((seen - len(keys) * expected) ** 2 / (len(keys) * expected)).sum()
    assert abs(statistic - len(seen)) < 5 * np.sqrt(2 * len(seen))


@eager_and_traced
@pytest.mark.parametrize("power", [0, 0.75, 1])
def test_random_keys_come_by_their_counts_as_the_table_changes(run, power):
    counts = np.random.default_rng(0).integers(1, 30, 700)
    layer = counted(counts[:200], mask_zero=True)
    draw = run(lambda: layer.table.random_keys(100_000, power=power))
    present = (np.arange(700) < 200) & (np.arange(700) > 0)
    assert_drawn_by(present * counts**power, *map(np.asarray, draw()))
    layer.table.remove(np.arange(50, 90))
    step(layer, lambda: layer(np.repeat(np.r_[7, 200:700], [300, *counts[200:]])))
    counts[7], present[50:90], present[200:] = counts[7] + 300, False, True
    first, second = ([*map(np.asarray, draw())] for _ in range(2))
    assert_drawn_by(present * counts**power, *first)
    assert np.mean(first[0] == second[0]) < 0.05


def test_a_seed_gives_one_sequence_of_draws():
    def sequence(seed):
        table = counted([1] * 100).table
        return [table.random_keys(9, seed=seed)[0].numpy().tolist() for _ in range(2)]

    assert sequence(1) == sequence(1) != sequence(2)
    assert sequence(1)[0] != sequence(1)[1]
    unseeded = []
    for seed in 1, 1, 2:
        keras.utils.set_random_seed(seed)
        unseeded.append(sequence(None))
    assert unseeded[0] == unseeded[1] != unseeded[2]


def test_random_keys_of_an_empty_table_of_strings_and_with_bad_arguments():
    table = sgd_layer(keep_strings=True).table
    assert [each.shape for each in table.random_keys(5, strings=True)] == [(0,), (0,)]
    table.assign(["a"], [[1]])
    assert [x.numpy().tolist() for x in table.random_keys(2, strings=True)] == [[b"a"] * 2, [0, 0]]
    for cause, arguments in [
        ("`count`", {"count": -1}),
        ("count_keys=True", {"count": 1, "power": 1}),
        ("count_keys=True", {"count": 1, "power": tf.constant(1.0)}),
        ("`power`", {"count": 1, "power": -1}),
        ("`power`", {"count": 1, "power": 5}),
        ("`seed`", {"count": 1, "seed": 0.5}),
    ]:
        with pytest.raises((ValueError, TypeError, tf.errors.InvalidArgumentError), match=cause):
            table.random_keys(**arguments)


@pytest.mark.parametrize("kind", ["growing", "bounded", "on disk", "admitting"])
def test_any_table_counts_its_keys_under_fit_and_saves_the_counts(tmp_path, kind):
    arguments = {
        "bounded": {"device_vocabulary_size": 40},
        "on disk": on_disk(tmp_path, 5),
        "admitting": {"access_threshold": 3},
    }.get(kind, {})

    def build():
        layer = mxrec.SparseEmbedding(2, count_keys=True, name="ids", **arguments)
        model = keras.Sequential([keras.Input((), dtype="int64"), layer, keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    model, ids = build(), np.random.default_rng(0).integers(40, size=2000)
    for half in np.split(ids, 2):
        model.fit(half, half % 2, verbose=0)
        mxrec.save_checkpoint(model, tmp_path / "saves", delta=True)
    model.predict(ids, verbose=0)
    model.save(tmp_path / "model.keras")
    mxrec.restore_checkpoint(restored := build(), tmp_path / "saves")
    # The occurrences that come in the batch that admits a key count in full.
    for each in model, restored, keras.saving.load_model(tmp_path / "model.keras"):
        assert_close(each.layers[0].table.usage(np.arange(41)), np.bincount(ids, minlength=41), 0)


def test_counting_evicts_nothing():
    layer = counted([3, 1], device_vocabulary_size=2)
    with pytest.raises(tf.errors.ResourceExhaustedError, match="is full"):
        layer.table.assign([5], [[1]])
    assert layer.table.shrink(1) == 1 and list(rows(layer)) == [0]
    with pytest.raises(ValueError, match="use when_full='lfu'"):
        sgd_layer(count_keys=True, when_full="lru", host_vocabulary_size=9)


class Tied(keras.Model):
    """It predicts the next id by a softmax over the matrix that also embeds its input."""

    def __init__(self, embedding, matrix):
        super().__init__()
        self.embedding, self.matrix = embedding, matrix
        self.hidden = keras.layers.Dense(8, kernel_initializer=keras.initializers.GlorotNormal(1))

    def call(self, ids):
        return self.hidden(self.embedding(ids)) @ keras.ops.transpose(self.matrix())


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("clipping", [{}, {"global_clipnorm": 0.1}])
def test_tied_embeddings_train_as_keras_does(eager, clipping):
    dense = keras.layers.Embedding(20, 8)
    dense.build()
    sparse = mxrec.SparseEmbedding.from_embedding(dense)
    ids = np.random.default_rng(0).integers(20, size=640)
    models = Tied(dense, lambda: dense.embeddings), Tied(sparse, lambda: sparse.table.export()[1])
    for model in models:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        optimizer = keras.optimizers.Adam(0.05, **clipping)
        model.compile(optimizer, loss, metrics=["accuracy"], run_eagerly=eager)
        history = model.fit(ids, (ids + 1) % 20, batch_size=64, epochs=3, shuffle=False, verbose=0)
    assert history.history["accuracy"][-1] > 0.9
    assert_close(sparse.table.lookup(np.arange(20)), dense.embeddings, 1e-3)


@pytest.mark.parametrize("tape", ["eager", "inside a function", "around a function"])
def test_exported_rows_take_gradients_by_key_unless_the_table_is_frozen(tape):
    layer = sgd_layer(keep_strings=True)
    layer.table.assign(["a", "bb"], [[1.0], [2.0]])

    def loss():
        words, matrix = layer.table.export(strings=True)
        return matrix[:, 0] * tf.cast(tf.strings.length(words), tf.float32)

    optimizer = keras.optimizers.SGD()
    if tape == "inside a function":
        tf.function(lambda: step(layer, loss, optimizer))()
    else:
        step(layer, loss if tape == "eager" else tf.function(loss))
    assert layer.table.lookup(["a", "bb"]).numpy().tolist() == [[0], [0]]
    layer.trainable = False
    with tf.GradientTape() as recording:
        loss()
    assert not recording.watched_variables()


def test_the_matrix_of_keras_points_to_what_takes_its_place():
    layer = sgd_layer()
    assert not hasattr(layer, "embeddings")
    with pytest.raises(AttributeError, match=r"top_k.*random_keys.*export"):
        _ = layer.embeddings


@pytest.mark.parametrize("name", ["glorot_uniform", "glorot_normal", "he_normal", "he_uniform"])
def test_an_initializer_that_scales_by_the_size_draws_as_in_keras(name):
    layer = mxrec.SparseEmbedding(50, embeddings_initializer=name, device_vocabulary_size=2000)
    matrix = keras.initializers.get(name)((2000, 50))
    for each in layer, mxrec.SparseEmbedding.from_config(layer.get_config()):
        found = each(np.arange(2000), training=True)
        shares = [0.001, 0.1, 0.3, 0.7, 0.9, 0.999]
        np.testing.assert_allclose(np.quantile(found, shares), np.quantile(matrix, shares), 0.04)
    with pytest.raises(ValueError, match="device_vocabulary_size") as refusal:
        mxrec.SparseEmbedding(50, embeddings_initializer=name)
    written = eval(str(refusal.value).split("it equals ")[1].split(", and its")[0])
    wanted = keras.initializers.get(name)((100_000, 50))
    assert np.std(written((2000, 50))) == pytest.approx(np.std(wanted), rel=0.02)
