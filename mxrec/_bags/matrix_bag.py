"""Lookups and bag reductions over an ordinary matrix."""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._bags import kernels
from mxrec._bags.ids import Bags, as_bags, as_tensor
from mxrec._base import arguments
from mxrec._tf import keras_internals, tf_internals
from mxrec._tf.autograph import do_not_convert
from mxrec._tf.library import ops

_WEIGHT_DTYPES = (tf.float32, tf.float64, tf.float16, tf.bfloat16)


@do_not_convert
def embedding_bag(
    weight: Any,
    indices: Any,
    offsets: Any = None,
    *,
    mode: str | int = "mean",
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    sparse: bool = True,
) -> tf.Tensor:
    """Reduces bags of a matrix's rows, without first gathering them.

    >>> weight = tf.constant([[0.0, 0.0], [1.0, 10.0], [2.0, 20.0]])
    >>> mxrec.embedding_bag(weight, [1, 2, 2], [0, 2], mode="sum").numpy().tolist()
    [[3.0, 30.0], [2.0, 20.0]]

    Args:
        weight: `[rows, dim]` tensor, `tf.Variable` or Keras variable of float32, float64, float16
            or bfloat16. A variable is never copied.
        indices: int32 or int64. 1-D with `offsets`; without, 2-D or ragged, with a bag a row.
        offsets: `[bags]`, where each bag starts in `indices`.
        mode: `"sum"`, `"mean"`, `"max"` or `"sqrtn"`; 0, 1 and 2 mean the first three.
        per_sample_weights: A weight for each index. `"mean"` then divides by their sum and
            `"sqrtn"` by their norm. Differentiable.
        include_last_offset: Whether `offsets` ends with one more entry, the number of indices.
        padding_idx: A row left out of the reduction, the divisor and the gradient.
        scale_grad_by_freq: Divide each row's gradient by its index's count in this call.
        sparse: Whether the gradient of `weight` is a `tf.IndexedSlices` or dense.

    Returns:
        `[bags, dim]`, of `weight`'s dtype. An empty bag gives zeros.
    """
    bags = _bags(indices, offsets, per_sample_weights, include_last_offset)
    reduction = _reduction(weight, bags, mode, padding_idx, scale_grad_by_freq, sparse)
    return kernels.current.get().reduce_matrix(reduction)


@do_not_convert
def embedding_bag_with_indices(
    weight: Any,
    indices: Any,
    offsets: Any = None,
    *,
    mode: str | int = "mean",
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    sparse: bool = True,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """`embedding_bag`, with three more results that describe the bags.

    Returns:
        `(output, offset2bag, bag_size, max_indices)`: each index's bag; each bag's size without
        padding; and the row behind each output value, -1 in an empty bag, of shape `[0, dim]`
        unless `mode` is `"max"`. They are int64 if `indices` or `offsets` is, else int32.
    """
    bags = _bags(indices, offsets, per_sample_weights, include_last_offset)
    reduction = _reduction(weight, bags, mode, padding_idx, scale_grad_by_freq, sparse)
    output, sides = reduction.run(keep_rows=True)
    mode = reduction.mode
    described = ops.mxrec_describe_bags(
        sides.rows,
        _offsets(bags),
        sides.winners,
        sides.weight_shape,
        layout=bags.layout,
        mode=mode,
    )
    given = [bags.ids] if offsets is None else [bags.ids, _index_tensor("offsets", offsets)]
    wide = any(tensor.dtype == tf.int64 for tensor in given)
    offset2bag, bag_size, max_indices = (
        tf.cast(tensor, tf.int64 if wide else tf.int32) for tensor in described
    )
    offset2bag.set_shape([bags.ids.shape.num_elements()])
    bag_size.set_shape(output.shape[:1])
    max_indices.set_shape(output.shape if mode == "max" else [0, output.shape[1]])
    return output, offset2bag, bag_size, max_indices


@do_not_convert
def embedding_lookup(weight: Any, indices: Any, *, padding_idx: int | None = None) -> Any:
    """Gathers a matrix's rows: the result has the shape of `indices` plus `[dim]`.

    `indices` may be dense or ragged. `padding_idx` reads zeros and takes no gradient. The gradient
    of `weight` is a `tf.IndexedSlices` with each index once.

    >>> mxrec.embedding_lookup([[1.0], [2.0]], [1, 0], padding_idx=0).numpy().tolist()
    [[2.0], [0.0]]
    """
    bags = as_bags(_index_tensor("indices", indices), None, pooled=False)
    reduction = _reduction(weight, bags, "sum", padding_idx, False, True)
    return bags.restructure(kernels.current.get().reduce_matrix(reduction))


def _index_tensor(name: str, value: Any) -> Any:
    # Python integers become int32 where they fit, as elsewhere in TensorFlow; [] has no type.
    tensor = as_tensor(value)
    if isinstance(value, list | tuple) and tensor.shape.num_elements() == 0:
        tensor = tf.cast(tensor, tf.int32)
    if isinstance(tensor, tf.SparseTensor):
        raise TypeError(f"`{name}` cannot be sparse. Use tf.RaggedTensor.from_sparse({name}).")
    if tensor.dtype not in (tf.int32, tf.int64):
        raise TypeError(f"`{name}` must be int32 or int64. Received: {tensor.dtype.name}")
    return tensor


def _bags(indices: Any, offsets: Any, weights: Any, include_last_offset: bool) -> Bags:
    indices = _index_tensor("indices", indices)
    weights = None if weights is None else as_tensor(weights, tf.float64)
    include_last_offset = arguments.boolean("include_last_offset", include_last_offset)
    if offsets is None:
        if indices.shape.rank not in (2, None):
            raise ValueError(
                "Without `offsets`, `indices` must be 2-D or ragged, with a bag a row. Received "
                f"shape {indices.shape}. Pass `offsets` with 1-D indices."
            )
        if isinstance(indices, tf.Tensor) and indices.shape.rank is None:
            indices = tf.ensure_shape(indices, [None, None])
        return as_bags(indices, weights, pooled=True)
    offsets = _index_tensor("offsets", offsets)
    if indices.shape.rank not in (1, None) or offsets.shape.rank not in (1, None):
        raise ValueError(
            f"`indices` and `offsets` must both be 1-D. Received shapes {indices.shape} and "
            f"{offsets.shape}. With 2-D or ragged indices, leave `offsets` out."
        )
    layout = "splits" if include_last_offset else "starts"
    return dataclasses.replace(as_bags(indices, weights, True), layout=layout, offsets=offsets)


def _offsets(bags: Bags) -> Any:
    return np.zeros(0, np.int64) if bags.offsets is None else tf.cast(bags.offsets, tf.int64)


def _matrix(weight: Any) -> tf.Tensor | tf.Variable:
    if isinstance(weight, keras.Variable):
        weight = keras_internals.uncast_value(weight)
    if not isinstance(weight, tf.Variable):
        weight = tf.convert_to_tensor(weight)
    if weight.dtype not in _WEIGHT_DTYPES:
        raise TypeError(
            f"`weight` must be float32, float64, float16 or bfloat16. Received: {weight.dtype.name}"
        )
    if weight.shape.rank not in (2, None):
        raise ValueError(f"`weight` must be 2-D: [rows, dim]. Received shape {weight.shape}")
    return weight


def _is_read_in_place(weight: Any) -> bool:
    """Returns whether the op can read this variable directly, which needs a kernel on its device.

    Any other weight is read as a tensor, and copied to the op's device.
    """
    if not isinstance(weight, tf.Variable):
        return False
    if tf.DeviceSpec.from_string(weight.device).device_type in (None, "CPU"):
        return True
    return weight.dtype != tf.float64 and tf_internals.has_gpu_kernel("MxrecBag")


def _keep_before_writes(read: tf.Tensor, handle: tf.Tensor) -> None:
    """Makes later writes to a variable wait for a read of it, from any depth of nesting.

    Code after a function, branch or loop waits only for the stateful ops inside it. MxrecBag is not
    stateful, since it also takes plain matrices. So this adds the cheapest stateful op, and makes
    that op wait for the read.
    """
    with tf.control_dependencies([read]):
        tf.raw_ops.VarIsInitializedOp(resource=handle)


def _reduction(
    weight: Any, bags: Bags, mode: Any, padding_idx: Any, by_frequency: Any, sparse: Any
) -> "Reduction":
    weight, mode = _matrix(weight), arguments.mode("mode", mode)
    by_frequency = arguments.boolean("scale_grad_by_freq", by_frequency)
    if mode == "max" and (by_frequency or bags.weights is not None):
        option = "scale_grad_by_freq" if by_frequency else "per_sample_weights"
        raise ValueError(f"mode='max' cannot take `{option}`. Leave it out, or change `mode`.")
    padding = []
    if padding_idx is not None:
        rows = weight.shape.with_rank(2)[0]
        rows = arguments.INT64_MAX if rows is None else rows
        padding = [arguments.integer("padding_idx", padding_idx, -rows, rows - 1)]
    return Reduction(weight, bags, mode, padding, by_frequency, arguments.boolean("sparse", sparse))


@dataclasses.dataclass(frozen=True)
class Reduction:
    """The checked arguments of one call."""

    weight: Any
    bags: Bags
    mode: str
    padding: list[int]
    scale_grad_by_freq: bool
    sparse: bool

    @property
    def sum_dtype(self) -> tf.DType:
        return tf.float64 if self.weight.dtype == tf.float64 else tf.float32

    def run(self, keep_rows: bool = False) -> tuple[tf.Tensor, Any]:
        """Returns the reduced bags, and all of the op's outputs."""
        weight, sum_dtype = self.weight, self.sum_dtype
        tf_internals.refuse_xla()
        weighted = self.bags.weights is not None
        weights = tf.cast(self.bags.weights, sum_dtype) if weighted else tf.constant([], sum_dtype)
        source = tf_internals.watched_handle(weight) if _is_read_in_place(weight) else weight
        outputs = ops.mxrec_bag(
            source,
            self.bags.ids,
            _offsets(self.bags),
            weights,
            layout=self.bags.layout,
            weighted=weighted,
            mode=self.mode,
            padding_idx=self.padding,
            scale_grad_by_freq=self.scale_grad_by_freq,
            sparse=self.sparse,
            dtype=weight.dtype,
            keep_rows=keep_rows or tf_internals.may_take_gradient(),
            keep_values=weighted and tf_internals.may_take_gradient(weights),
        )
        if source.dtype == tf.resource and not tf.executing_eagerly():
            _keep_before_writes(outputs.out, source)
        return tf.cast(outputs.out, weight.dtype), outputs
