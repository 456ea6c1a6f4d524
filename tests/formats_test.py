"""Files of every released format still open whole. Never rewrite a fixture: add one beside it.

Those in format_1 hold `models.click_model(0, THRESHOLDS, gradient_accumulation_steps=2)` after
`train` on batches 0 to 4. expected.json has what that model then read, and read after batches 5 to
7. released.py wrote those in release_0_1.
"""

import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec

import released
from helpers import FIXTURES, assert_close
from models import THRESHOLDS, batch, click_model, train

FOLDER = FIXTURES / "format_1"


@pytest.mark.parametrize("way", ["keras", "tensorflow", "checkpoints"])
def test_version_1(way):
    model = click_model(9, THRESHOLDS, gradient_accumulation_steps=2)
    model.optimizer.build(model.trainable_variables)
    if way == "keras":
        model = keras.saving.load_model(FOLDER / "model.keras")
    elif way == "tensorflow":
        tf.train.Checkpoint(model=model).read(str(FOLDER / way)).assert_consumed()
    else:
        mxrec.restore_checkpoint(model, FOLDER / way)
    expected = json.loads((FOLDER / "expected.json").read_text())
    assert_close(model(batch(0, 64)[0]), expected["saved"])
    train(model, range(5, 8))
    assert_close(model(batch(0, 64)[0]), expected["trained on"])


def test_keys_keep_their_owners():
    expected = json.loads((FOLDER / "expected.json").read_text())["owners"]
    assert (
        mxrec._library.ops.mxrec_key_owners(np.arange(-8, 8), ranks=7).numpy().tolist() == expected
    )


RELEASE = FIXTURES / "release_0_1"
RECORDED = json.loads((RELEASE / "expected.json").read_text())
BUILDERS = {"collection": released.collection_model, "masked": released.masked_model}


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("way", ["keras", "weights.h5", "pickle"])
def test_models_of_the_first_release(name, way):
    model, path = BUILDERS[name](9), RELEASE / f"{name}.{way}"
    model.optimizer.build(model.trainable_variables)
    if way == "keras":
        model = keras.saving.load_model(path)
    elif way == "pickle":
        model.set_weights(pickle.loads(path.read_bytes()))
    else:
        model.load_weights(path)
    assert_close(released.reads(model), RECORDED[name])
    if way != "pickle":  # which holds no state of the model's optimizer
        released.train(model, range(3, 5))
        assert_close(released.reads(model), RECORDED[f"{name} trained on"])


@pytest.mark.parametrize("name", BUILDERS)
def test_exports_of_the_first_release(name):
    served = tf.saved_model.load(str(RELEASE / f"{name}_export"))
    assert_close(served.serve(released.batch(BUILDERS[name](9), 0)[0]), RECORDED[name])


def test_a_delta_chain_of_the_first_release():
    model = released.collection_model(9)
    for step in (2, 1, 3):
        mxrec.restore_checkpoint(model, RELEASE / "deltas", step=step)
        assert_close(released.reads(model), RECORDED[f"step {step}"])
    released.train(model, range(3, 5))
    assert_close(released.reads(model), RECORDED["deltas trained on"])
