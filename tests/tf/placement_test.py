"""Where ops and variables go when a GPU is present. No test here needs one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels, op_def_registry

import mxrec

KERNELS = [k for k in kernels.get_all_registered_kernels().kernel if k.op.startswith("Mxrec")]
OPS = {name for name in dir(mxrec._tf.library.ops) if name.startswith("Mxrec")}
BAG_OPS = {name for name in OPS if name.startswith(("MxrecBag", "MxrecDescribeBags"))}
GPU_KERNELS = [kernel for kernel in KERNELS if kernel.device_type == "GPU"]

needs_cuda_build = pytest.mark.skipif(not GPU_KERNELS, reason="built without --cuda")


def sum_types(kernel):
    constraints = [c for c in kernel.constraint if c.name == "A"]
    return {tf.as_dtype(type_) for c in constraints for type_ in c.allowed_values.list.type}


def test_every_op_runs_on_the_cpu():
    assert {kernel.op for kernel in KERNELS if kernel.device_type == "CPU"} == OPS


def test_the_ops_of_tables_run_nowhere_else():
    assert {kernel.device_type for kernel in KERNELS if kernel.op not in BAG_OPS} == {"CPU"}


@needs_cuda_build
def test_every_bag_op_has_a_gpu_kernel():
    assert {kernel.op for kernel in GPU_KERNELS} == BAG_OPS


@needs_cuda_build
def test_only_the_cpu_sums_in_float64():
    for op in (op for op in BAG_OPS if "A" in [a.name for a in op_def_registry.get(op).attr]):
        found = {(k.device_type, type_) for k in KERNELS if k.op == op for type_ in sum_types(k)}
        assert found == {("CPU", tf.float32), ("CPU", tf.float64), ("GPU", tf.float32)}, op


@needs_cuda_build
def test_gpu_kernels_take_in_host_memory_just_what_the_host_reads():
    for kernel in GPU_KERNELS:
        definition = op_def_registry.get(kernel.op)
        arguments = {arg.name for arg in [*definition.input_arg, *definition.output_arg]}
        assert set(kernel.host_memory_arg) == arguments & {"offsets", "weight_shape"}, kernel.op


def asked_device():
    """The kind of device that the scope asks for, whether or not this machine has one."""
    return tf.DeviceSpec.from_string(context.context().device_name).device_type


def test_a_table_and_its_anchor_are_made_on_the_host_and_dense_weights_on_the_gpu():
    asked = {}

    def make_variable(make, **arguments):
        asked[arguments["name"]] = asked_device()
        return make(**arguments)

    with tf.device("GPU:0"), tf.variable_creator_scope(make_variable):
        layers = [mxrec.SparseEmbedding(4, combiner="sum"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((2,), dtype="int64"), *layers])
    assert [asked[name] for name in ("anchor", "kernel")] == ["CPU", "GPU"]
    assert layers[0].table.resource_handle.device.endswith("CPU:0")

    with tf.device("GPU:0"):
        model.compile("sgd", "mse")
        model.train_on_batch(np.array([[1, 2], [2, 3]]), np.ones(2))
    assert layers[0].table.size() == 3
