import gc
import os

from tests.startup import sitecustomize  # noqa: F401

# No test may ask a cloud's metadata service for credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import pytest

import mxrec

# Every full collection would otherwise walk all that TensorFlow imports.
gc.freeze()


@pytest.fixture(autouse=True)
def fresh_state():
    keras.utils.set_random_seed(0)
    yield
    mxrec.terminate()
    keras.config.set_dtype_policy("float32")
