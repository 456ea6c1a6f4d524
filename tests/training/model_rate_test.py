"""ModelLearningRate, against a dense weight that has the same gradient."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD

import mxrec
from mxrec.optimizers import ModelLearningRate
from tests.helpers import assert_close, rows, sgd_layer

DECAY = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.7)


def model_of(scale):
    layer = sgd_layer(optimizer=SGD(ModelLearningRate(scale)), name="items")
    head = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((), dtype="int64"), layer, head])
    return model


def fit(model, optimizer, callbacks=()):
    """Returns the row, and the bias. The loss gives each the gradient 1."""
    model.layers[1].kernel.trainable = False
    model.compile(optimizer, lambda _, predicted: predicted)
    model.fit(np.full(2, 7), np.zeros(2), 1, epochs=3, verbose=0, callbacks=list(callbacks))
    return rows(model.layers[0])[7][0], float(model.layers[1].bias[0])


@pytest.mark.parametrize(
    ("make", "callback"),
    [
        (lambda: SGD(DECAY), None),
        (
            lambda: keras.optimizers.LossScaleOptimizer(SGD(DECAY, gradient_accumulation_steps=2)),
            None,
        ),
        (lambda: SGD(0.5), lambda: keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 3)),
        (lambda: SGD(0.5), lambda: keras.callbacks.ReduceLROnPlateau("loss", 0.1, 0, mode="max")),
    ],
    ids=["schedule", "accumulated", "scheduler", "plateau"],
)
def test_the_rows_follow_the_models_rate(make, callback):
    row, bias = fit(model_of(2), make(), [callback()] if callback else [])
    assert -2.9 < bias < -0.1
    assert_close(row, 2 * bias)


def test_a_loaded_model_follows_whichever_optimizer_it_is_given(tmp_path):
    model_of(0.5).save(tmp_path / "m.keras")
    assert_close(fit(keras.saving.load_model(tmp_path / "m.keras"), SGD(1.0)), [-3, -6])


def test_an_explicit_step_must_be_told_the_rate():
    layer = model_of(2).layers[0]
    with tf.GradientTape() as tape:
        loss = layer([7])
    pairs = [(tape.gradient(loss, layer.weights[0]), layer.weights[0])]
    with pytest.raises(ValueError, match=r"'items' has a ModelLearningRate.*`learning_rate`"):
        mxrec.apply_table_gradients(pairs)
    mxrec.apply_table_gradients(pairs, learning_rate=0.25)
    assert rows(layer) == {7: [-0.5]}


def test_the_models_own_optimizer_cannot_have_it():
    with pytest.raises(ValueError, match="no value of its own"):
        fit(model_of(1), SGD(ModelLearningRate()))


@pytest.mark.parametrize("scale", [-1, np.inf, "2", None, True])
def test_a_bad_scale_is_named(scale):
    with pytest.raises(ValueError, match="scale"):
        ModelLearningRate(scale)
