"""Loads the C++ ops. They come as one library for each minor version of TensorFlow."""

from pathlib import Path


def _libraries() -> dict[str, Path]:
    """By version, oldest first."""
    folder = Path(__file__).parents[1]
    built = {path.stem.removeprefix("_ops_tf"): path for path in folder.glob("_ops_tf*.so")}
    if not built:
        raise ImportError(
            f"mxrec's C++ ops are not in {folder}. In a checkout, run `make build`; to use an "
            "installed mxrec, start Python outside the checkout."
        )
    return {v: built[v] for v in sorted(built, key=lambda v: [*map(int, v.split("."))])}


_BUILT = _libraries()

try:
    import tensorflow as tf
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    _newest = [*_BUILT][-1]
    raise ModuleNotFoundError(
        f"mxrec needs TensorFlow, which is not installed. Run `pip install "
        f"'tensorflow=={_newest}.*'`, or `pip install 'tensorflow-cpu=={_newest}.*'`.",
        name="tensorflow",
    ) from None


def _choose() -> str:
    installed = ".".join(tf.__version__.split(".")[:2])
    if installed not in _BUILT:
        raise ImportError(
            f"mxrec was built for TensorFlow {', '.join(_BUILT)}, but TensorFlow {tf.__version__} "
            "is installed. Change to a version that it was built for, or build it for yours: run "
            "`pip install .` in mxrec's source folder. That takes a C++17 compiler and TensorFlow "
            "2.16 or later."
        )
    # Only now, since Keras 3 can fail to import beside a TensorFlow that is too old.
    import keras

    if keras.backend.backend() != "tensorflow":
        raise ImportError(
            f"mxrec needs Keras's TensorFlow backend, but the backend is "
            f"{keras.backend.backend()!r}. Set KERAS_BACKEND=tensorflow."
        )
    return str(_BUILT[installed])


PATH = _choose()
ops = tf.load_op_library(PATH)
