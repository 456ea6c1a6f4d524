import pytest
import tensorflow as tf

from mxrec._tf import gpus
from tests.gpu import devices  # noqa: F401


@pytest.fixture(autouse=True)
def gpu():
    if not gpus.usable():
        pytest.skip("needs a GPU and `make cuda`; `make test` emulates one")
    # Its ten bits would hide a table's errors.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    return gpus.usable()[0]
