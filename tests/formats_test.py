"""Files of every released format still open whole. Never rewrite a fixture: add one beside it.

Each holds `models.click_model(0, THRESHOLDS, gradient_accumulation_steps=2)` after `train` on
batches 0 to 4. expected.json has what that model then read, and read after batches 5 to 7.
"""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec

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
