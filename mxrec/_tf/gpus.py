"""Which GPU a table goes on."""

import tensorflow as tf

from mxrec._tf import tf_internals


def usable() -> list[str]:
    """The GPUs that can hold a table."""
    if not tf_internals.has_gpu_kernel("MxrecGpuTableLookup"):
        return []
    return [device.name for device in tf.config.list_logical_devices("GPU")]


def choose(table_name: str, scope: str) -> str:
    """The GPU that the device scope names, or else the first."""
    if not (gpus := usable()):
        cause = (
            "TensorFlow sees no GPU. Install tensorflow[and-cuda] and check the driver"
            if tf_internals.has_gpu_kernel("MxrecGpuTableLookup")
            else "this mxrec was built without its GPU kernels. Build it with `make cuda`"
        )
        raise RuntimeError(
            f"Table '{table_name}' has placement='gpu', but {cause}, or use placement='host'."
        )
    asked = tf.DeviceSpec.from_string(scope)
    number = (asked.device_index or 0) if asked.device_type == "GPU" else 0
    if number >= len(gpus):
        raise RuntimeError(
            f"Table '{table_name}' is created under tf.device('GPU:{number}'), but TensorFlow has "
            f"only {', '.join(gpus)}."
        )
    return gpus[number]
