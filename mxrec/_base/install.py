"""Finds out whether this installation can run the layers, and with which op library."""

import importlib.util
import os
import sys
from pathlib import Path


def _libraries() -> dict[str, Path]:
    """Returns the op library for each minor version of TensorFlow, oldest first."""
    folder = Path(__file__).parents[1]
    built = {path.stem.removeprefix("_ops_tf"): path for path in folder.glob("_ops_tf*.so")}
    if not built:
        raise ImportError(
            f"mxrec's C++ ops are not in {folder}. In a checkout, run `make build`; to use an "
            "installed mxrec, start Python outside the checkout."
        )
    return {v: built[v] for v in sorted(built, key=lambda v: [*map(int, v.split("."))])}


def op_library() -> str:
    import tensorflow as tf

    built, installed = _libraries(), ".".join(tf.__version__.split(".")[:2])
    if installed not in built:
        raise ImportError(
            f"mxrec was built for TensorFlow {', '.join(built)}, but TensorFlow {tf.__version__} "
            "is installed. Change to a version that it was built for, or build it for yours: run "
            "`pip install .` in mxrec's source folder. That takes a C++17 compiler and TensorFlow "
            "2.16 or later."
        )
    return str(built[installed])


def why_no_layers() -> str | None:
    """Imports TensorFlow and Keras if they can run the layers, and otherwise says why not."""
    if getattr(sys.modules.get("_mxrec_command"), "without_tensorflow", False):
        return "This subcommand runs without TensorFlow."
    if importlib.util.find_spec("tensorflow") is None:
        newest = [*_libraries()][-1]
        return (
            f"mxrec needs TensorFlow, which is not installed. Run `pip install "
            f"'tensorflow=={newest}.*'`, or `pip install 'tensorflow-cpu=={newest}.*'`."
        )
    if (backend := os.environ.get("KERAS_BACKEND") or "tensorflow") == "tensorflow":
        op_library()  # This comes first, since Keras 3 can fail to import beside an old TensorFlow.
        import keras

        backend = keras.backend.backend()
    importlib.import_module("tensorflow")  # It supplies the classes of mxrec.errors.
    if backend == "tensorflow":
        return None
    return (
        f"mxrec needs Keras's TensorFlow backend, but the backend is {backend!r}. Set "
        "KERAS_BACKEND=tensorflow."
    )
