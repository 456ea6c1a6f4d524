"""Weight decay and regularizers reach the rows that a batch lacks, as in Keras's Embedding."""

import keras
import numpy as np
import pytest
from keras import optimizers, regularizers

import mxrec
from tests.helpers import assert_close, on_disk, rows, step, whole_state
from tests.training.following_test import DIM, KEYS, START, model_of

# Two ids a batch. The last key first comes near the end.
IDS = np.array([0, 1, 2, 3, 0, 4, 1, 2, 0, 3, 0, 1, 0, 2, 5, 1, 0, 2])
LABELS = np.random.default_rng(9).normal(size=(len(IDS), 1))


def trained_rows(layer, optimizer):
    model = model_of(layer, optimizer, eager=False)
    model.fit(IDS, LABELS, batch_size=2, shuffle=False, verbose=0)
    return layer(np.arange(KEYS))


def test_a_row_that_is_absent_for_eight_of_ten_steps_decays_ten_times():
    for arguments, times in [({}, 10), ({"decay_absent_rows": False}, 2)]:
        layer = mxrec.SparseEmbedding(1, embeddings_initializer="ones", **arguments)
        optimizer = optimizers.SGD(0.1, weight_decay=0.5)
        for key in [2, 2, 2, 1, 2, 2, 2, 1, 2, 2]:
            step(layer, lambda layer=layer, key=key: 0 * layer([key]), optimizer)
        assert_close(rows(layer)[1], [0.95**times])
        assert type(layer).from_config(layer.get_config()).get_config() == layer.get_config()


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.2, 9), weight_decay=0.5),
        lambda: optimizers.Adagrad(0.2, weight_decay=0.5, gradient_accumulation_steps=2),
    ],
    ids=["schedule", "accumulation"],
)
def test_weight_decay_equals_the_twins_from_an_empty_table_on(make):
    start = {"embeddings_initializer": keras.initializers.Constant(0.5)}
    expected = trained_rows(keras.layers.Embedding(KEYS, DIM, **start), make())
    layer = mxrec.SparseEmbedding(DIM, **start)
    trained_rows(layer, make())
    assert_close(layer(np.arange(KEYS), training=True), expected, 2e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.AdamW(0.05, weight_decay=0.5, epsilon=0.01),
        lambda: optimizers.RMSprop(0.05, epsilon=0.01, global_clipnorm=0.5),
        lambda: optimizers.SGD(0.1, momentum=0.5, clipvalue=0.1),
    ],
    ids=["adamw", "global_clipnorm", "clipvalue"],
)
def test_with_a_regularizer_a_small_table_equals_the_twin(make):
    penalty = {"embeddings_regularizer": regularizers.L1L2(0.01, 0.1)}
    twin = keras.layers.Embedding(KEYS, DIM, weights=[START], **penalty)
    layer = mxrec.SparseEmbedding.from_embedding(twin)
    assert_close(trained_rows(layer, make()), trained_rows(twin, make()), 2e-6)


LARGE = 40_000  # which at dim 16 gives a period of 8


def large_model(**arguments):
    layer = mxrec.SparseEmbedding(16, seed=0, name="items", **arguments)
    layer.table.assign(np.arange(LARGE), np.ones((LARGE, 16)))
    return model_of(layer, optimizers.AdamW(0.1, weight_decay=0.5), eager=False), layer


def train_on_others(model, steps):
    for number in steps:
        model.train_on_batch(np.array([-1 - number]), np.ones(1))


@pytest.mark.parametrize("way", ["ram", "ssd", "bfloat16"])
def test_a_large_table_decays_its_rows_in_turns(way, tmp_path):
    arguments = {"ssd": on_disk(tmp_path, 1000, LARGE), "bfloat16": {"row_dtype": way}}
    model, layer = large_model(**arguments.get(way, {}))
    train_on_others(model, range(20))
    values = layer.table.lookup(np.arange(LARGE)).numpy().mean(axis=1)
    steps, counts = np.unique(np.rint(np.log(values) / np.log(0.95)), return_counts=True)
    assert steps.tolist() == list(range(13, 21))
    assert np.abs(counts / LARGE * 8 - 1).max() < 0.05


def test_a_run_that_resumes_from_deltas_equals_an_unbroken_one(tmp_path):
    (model, layer), (resumed, copy) = (large_model(embeddings_regularizer="l2") for _ in range(2))
    model.train_on_batch(np.arange(LARGE * 4) // 8, np.ones(LARGE * 4))
    for number in range(3):
        train_on_others(model, [number])
        mxrec.save_checkpoint(model, tmp_path, delta=True)
    mxrec.restore_checkpoint(resumed, tmp_path)
    for each in (model, resumed):
        train_on_others(each, range(3, 6))
    np.testing.assert_equal(whole_state(copy), whole_state(layer))


def test_a_visit_does_not_keep_a_key_from_eviction():
    layer = mxrec.SparseEmbedding(1, eviction_threshold=2, embeddings_regularizer="l2")
    optimizer = optimizers.SGD(0.1, weight_decay=0.5)
    for key in [1, 2, 2, 2, 2]:
        step(layer, lambda key=key: layer([key]), optimizer)
    layer.table.evict()
    assert list(rows(layer)) == [2]
