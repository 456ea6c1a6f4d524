"""Undoes a server's padding of dense inputs whose width varies from one request to the next.

No padding value is harmless to every model. So the samples of each width are run apart, at that
width, and their outputs are padded with zeros.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf


def free_axes(spec: Any) -> list[int]:
    """Returns the axes of a dense tensor, after the first, that can have any size."""
    is_dense = isinstance(spec, tf.TensorSpec) and spec.shape.rank
    return (
        [axis for axis, size in enumerate(spec.shape) if axis and size is None] if is_dense else []
    )


def at_own_widths(
    run: Any, tensors: Sequence[tf.Tensor], lengths: Mapping[tuple[int, int], tf.Tensor]
) -> list[tf.Tensor]:
    """Calls the concrete function `run`, whose inputs and outputs all have the batch first.

    `lengths` has each sample's size, by the tensor's place and the axis.
    """
    group = tf.zeros_like(next(iter(lengths.values())), tf.int32)
    for (place, axis), sizes in lengths.items():
        choices = tf.shape(tensors[place], tf.int64)[axis] + 1
        group = tf.unique(tf.cast(group, tf.int64) * choices + sizes).idx

    def add_group(number: tf.Tensor, order: tf.Tensor, *done: tf.Tensor) -> list[tf.Tensor]:
        samples = tf.where(tf.equal(group, number))[:, 0]
        own = [tf.gather(tensor, samples) for tensor in tensors]
        for (place, axis), sizes in lengths.items():
            own[place] = own[place][(*[slice(None)] * axis, slice(0, sizes[samples[0]]))]
        return [number + 1, tf.concat([order, samples], 0), *map(_joined, done, run(*own))]

    shapes = [[None, *output.shape[1:]] for output in run.outputs]
    nothing = [
        tf.zeros([size or 0 for size in shape], output.dtype)
        for shape, output in zip(shapes, run.outputs, strict=True)
    ]
    count = tf.reduce_max(tf.concat([group + 1, [0]], 0))
    _, order, *outputs = tf.while_loop(
        lambda number, *_: number < count,
        add_group,
        [0, tf.zeros(0, tf.int64), *nothing],
        [tf.TensorShape(shape) for shape in ([], [None], *shapes)],
    )
    return [tf.gather(output, tf.argsort(tf.cast(order, tf.int32))) for output in outputs]


def _joined(done: tf.Tensor, more: tf.Tensor) -> tf.Tensor:
    """Joins two batches, and pads their other axes to the larger size."""
    if done.shape[1:].is_fully_defined():
        return tf.concat([done, more], 0)
    widest = tf.maximum(tf.shape(done), tf.shape(more))[1:]

    def padded(part: tf.Tensor) -> tf.Tensor:
        after = tf.concat([[0], widest - tf.shape(part)[1:]], 0)
        amounts = tf.stack([tf.zeros_like(after), after], 1)
        return tf.pad(part, amounts, constant_values=tf.zeros((), part.dtype))

    return tf.ensure_shape(tf.concat([padded(done), padded(more)], 0), done.shape)
