"""What the three TensorFlow contenders share."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchmarks.workloads import Workload


def use_threads(count: int) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(count)
    tf.config.threading.set_inter_op_parallelism_threads(count)


def training_step(
    workload: Workload, forward: Callable[[Any], tf.Tensor], layer: Any, optimizer: Any
) -> Callable[[Any], tf.Tensor]:
    upstream = tf.constant(workload.upstream())

    @tf.function
    def call(ids: Any) -> tf.Tensor:
        with tf.GradientTape() as tape:
            output = forward(ids)
        variables = layer.trainable_variables
        gradients = tape.gradient(output, variables, upstream)
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return output

    return call
