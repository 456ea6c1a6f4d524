"""The GPUs of this folder's tests: real ones or, where MXREC_EMULATED_GPU is set, stand-ins.

That variable names an op library whose GPU tables run their kernels on the CPU, and two more
logical CPUs then stand for GPUs. This module must be imported before mxrec:
`pytest -p tests.gpu.devices`.
"""

import os
from unittest import mock

import tensorflow as tf

EMULATED = os.environ.get("MXREC_EMULATED_GPU")


def _emulate():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
    ops = tf.load_op_library(os.path.abspath(EMULATED))
    with mock.patch.object(tf, "load_op_library", lambda _: ops):
        from mxrec._tf import gpus, library
    library.PATH = os.path.abspath(EMULATED)
    gpus.usable = lambda: ["/device:CPU:1", "/device:CPU:2"]


def divide(*megabytes):
    """Makes the first real GPU into logical ones of these sizes."""
    if not EMULATED:
        sizes = [tf.config.LogicalDeviceConfiguration(size) for size in megabytes]
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], sizes)


if EMULATED:
    _emulate()
else:
    # The tests start other processes on the same GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
