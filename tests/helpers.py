"""Small tools that several suites share."""

import contextlib
import os
import resource
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec._checkpoint import arrays
from mxrec._table import table_state

# Under Bazel this file is a link into the checkout.
ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
# Runs `mxrec`, whose script is not on PATH under Bazel.
COMMAND = "import sys, _mxrec_command; sys.exit(_mxrec_command.main())"


def public_data(name):
    """A data set from outside the project, in the folder that MXREC_TEST_DATA names."""
    folder = Path(os.environ.get("MXREC_TEST_DATA") or ROOT.parent / "shared" / "data") / name
    if not folder.exists():
        pytest.skip(f"{name} is absent; set MXREC_TEST_DATA to the folder that holds it")
    return folder


def process_environment(**changes):
    """The environment of a new process that imports the same mxrec and helpers as this one."""
    paths = [Path(mxrec.__file__).parents[1], Path(__file__).parents[1], ROOT / "tests/startup"]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), **changes}


def run_python(code, *arguments, check=True, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=process_environment(**environment),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert not check or result.returncode == 0, result.stderr[-4000:]
    return result


def eager_and_traced(test):
    """Runs a test twice: `run` leaves a function as it is, then wraps it in tf.function."""
    return pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "traced"])(test)


def sgd_layer(dim=1, **arguments):
    """Rows start at zero, and a step subtracts the gradient."""
    defaults = {"optimizer": keras.optimizers.SGD(1.0), "embeddings_initializer": "zeros"}
    return mxrec.SparseEmbedding(dim, **(defaults | arguments))


def numbered_layer(keys=range(10), **arguments):
    """Row k is [k, 10k]."""
    layer = sgd_layer(2, **arguments)
    layer.table.assign(np.array(keys), np.outer(keys, [1.0, 10.0]))
    return layer


def step(layer, loss, optimizer=None):
    """One step of a stock tape loop over a layer or model."""
    optimizer = optimizer or keras.optimizers.SGD()
    with tf.GradientTape() as tape:
        value = optimizer.scale_loss(tf.reduce_sum(loss()))
    variables = layer.trainable_variables
    optimizer.apply(tape.gradient(value, variables), variables)


def rows(layer):
    keys, values = layer.table.export()
    return dict(zip(keys.numpy().tolist(), values.numpy().tolist(), strict=True))


def whole_state(layer):
    """Everything that is saved of a table on this rank, with its rows in key order."""
    state = {name: tensor.numpy() for name, tensor in table_state.save(layer._core).items()}
    order = np.argsort(state["keys"])
    for name in arrays.row_fields(state):
        state[name] = state[name][order[: len(state[name])]]
    if "string_keys" in state:
        keys, lengths, text = (state.pop(f"string_{part}") for part in ("keys", "lengths", "bytes"))
        state["strings"] = dict(
            zip(keys, map(bytes, np.split(text, np.cumsum(lengths))), strict=False)
        )
    return state | {"pending": sorted(state["pending"].tolist())}


def on_disk(folder, ram_rows, disk_rows=10**6):
    """The arguments of a table in SSD mode."""
    sizes = {"host_vocabulary_size": ram_rows, "ssd_vocabulary_size": disk_rows}
    return {**sizes, "ssd_data_path": str(folder)}


@contextlib.contextmanager
def file_size_limit(size):
    """The kernel refuses to write past this size, as a full disk would."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def command(*arguments):
    """At the command's own log level, not the suite's."""
    return run_python(COMMAND, *arguments, check=False, TF_CPP_MIN_LOG_LEVEL="3")


def as_kind(kind, bags, dtype):
    """Lists of lists as a "ragged" or "sparse" tensor, or, if equally long, a "dense" one."""
    flat = np.array([value for bag in bags for value in bag], dtype)
    ragged = tf.RaggedTensor.from_row_lengths(flat, np.array([len(bag) for bag in bags], np.int64))
    return {"ragged": lambda: ragged, "sparse": ragged.to_sparse, "dense": ragged.to_tensor}[kind]()


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
