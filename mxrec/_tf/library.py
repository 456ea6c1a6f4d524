"""Loads the C++ ops, which work under one minor version of TensorFlow only."""

from pathlib import Path

import keras
import tensorflow as tf


def _find() -> str:
    if keras.backend.backend() != "tensorflow":
        raise ImportError(
            f"mxrec needs Keras's TensorFlow backend, but the backend is "
            f"{keras.backend.backend()!r}. Set KERAS_BACKEND=tensorflow."
        )
    folder = Path(__file__).parents[1]
    built = {path.stem.removeprefix("_ops_tf"): path for path in folder.glob("_ops_tf*.so")}
    if not built:
        raise ImportError(
            f"mxrec's C++ ops are not in {folder}. In a checkout, run `make build`; to use an "
            "installed mxrec, start Python outside the checkout."
        )
    installed = ".".join(tf.__version__.split(".")[:2])
    if installed not in built:
        wanted = max(built)
        raise ImportError(
            f"mxrec was built for TensorFlow {wanted}, but TensorFlow {tf.__version__} is "
            f"installed. Run `pip install 'tensorflow=={wanted}.*'`, or rebuild mxrec from its "
            "source with `pip install --no-build-isolation .`."
        )
    return str(built[installed])


PATH = _find()
ops = tf.load_op_library(PATH)
