"""The signatures of an export, which take and give named dense tensors as servers send them."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

_RAGGED = tf.RaggedTensor | tf.RaggedTensorSpec
_SPARSE = tf.SparseTensor | tf.SparseTensorSpec


def flat(function: Callable[..., Any], specs: list[Any], given: list[str | None]) -> Any:
    """Returns a signature in which each ragged or sparse tensor is split into its components."""

    def signature(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = function(*tf.nest.pack_sequence_as(specs, list(tensors), expand_composites=True))
        dense = tf.nest.flatten(outputs, expand_composites=True)
        return dict(zip(_names(outputs, "output", _flat_parts), dense, strict=True))

    dense_specs = tf.nest.flatten(specs, expand_composites=True)
    return _traced(signature, dense_specs, _names(specs, "input", _flat_parts, given))


def batchable(function: Any, specs: list[Any], given: list[str | None]) -> Any:
    """Returns a signature in which every tensor has the batch as its first axis.

    Ragged and sparse tensors are padded, and come with their lengths.

    Returns None if any input or output of the tf.function lacks a first axis of variable size.
    """
    results = tf.nest.flatten(function.get_concrete_function().structured_outputs)
    leaves = tf.nest.flatten(specs)
    if not all(map(_has_batch, leaves + results)):
        return None

    def signature(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        rest, names = iter(tensors), _names(specs, "input", lambda _: [""], given)
        parts = [x for pair in zip(leaves, names, strict=True) for x in _unpadded(*pair, rest)]
        outputs = function(*tf.nest.pack_sequence_as(specs, parts, expand_composites=True))
        dense = [part for leaf in tf.nest.flatten(outputs) for part in _padded(leaf)]
        return dict(zip(_names(outputs, "output", _padded_parts), dense, strict=True))

    dense_specs = [part for leaf in leaves for part in _padded_specs(leaf)]
    return _traced(signature, dense_specs, _names(specs, "input", _padded_parts, given))


def _traced(signature: Callable[..., Any], specs: list[tf.TensorSpec], names: list[str]) -> Any:
    # An input's name becomes that of an op, which allows only these characters.
    names = [re.sub(r"[^\w.-]", "_", name, flags=re.ASCII) for name in names]
    for name in (name for name in names if name[0] in "_-" or names.count(name) > 1):
        raise ValueError(
            f"A SavedModel cannot have an input called {name!r}. Give each input a name of its own "
            "that starts with a letter and has only letters, digits and the characters _.-"
        )
    named = map(tf.TensorSpec.from_spec, specs, names)
    return tf.function(signature, autograph=False).get_concrete_function(*named)


def _has_batch(leaf: Any) -> bool:
    if not isinstance(leaf, tf.Tensor | tf.TensorSpec | _RAGGED | _SPARSE):
        return False
    if leaf.shape.rank is None:
        return not isinstance(leaf, _SPARSE)
    return leaf.shape.rank > 0 and leaf.shape[0] is None


def _leaves(structure: Any, keys: tuple[str, ...] = ()) -> list[tuple[tuple[str, ...], Any]]:
    """Returns each leaf with the dict keys above it. Like `tf.nest`, it sorts an OrderedDict."""
    if isinstance(structure, Mapping):
        return [x for key in sorted(structure) for x in _leaves(structure[key], (*keys, str(key)))]
    if isinstance(structure, list | tuple):
        return [leaf for part in structure for leaf in _leaves(part, keys)]
    return [(keys, structure)]


def _names(
    structure: Any, stem: str, parts: Callable[[Any], list[str]], given: Sequence[str | None] = ()
) -> list[str]:
    """Returns a name for each part of each leaf, in the order of `tf.nest.flatten`.

    A leaf is called after its keys in dicts, or else after its name in `given`, or else its place.
    """
    names = []
    for place, ((keys, leaf), own) in enumerate(itertools.zip_longest(_leaves(structure), given)):
        name = "_".join(keys) or own or f"{stem}_{place}"
        names += [name + part for part in parts(leaf)]
    return [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]


def _levels(ragged: Any, part: str) -> list[str]:
    return ["_values", part, *(f"{part}_{i}" for i in range(1, ragged.ragged_rank))]


def _flat_parts(leaf: Any) -> list[str]:
    if isinstance(leaf, _SPARSE):
        return ["_indices", "_values", "_dense_shape"]
    return _levels(leaf, "_row_splits") if isinstance(leaf, _RAGGED) else [""]


def _padded_parts(leaf: Any) -> list[str]:
    if isinstance(leaf, _SPARSE):
        return ["_values", "_lengths", "_indices", "_dense_shape"]
    return _levels(leaf, "_lengths") if isinstance(leaf, _RAGGED) else [""]


def _padded_specs(spec: Any) -> list[tf.TensorSpec]:
    if isinstance(spec, tf.SparseTensorSpec):
        axes = spec.shape.rank - 1
        shapes = [None], [None, None, axes], [None, axes]
        return [
            tf.TensorSpec([None, None], spec.dtype),
            *(tf.TensorSpec(s, tf.int64) for s in shapes),
        ]
    if isinstance(spec, tf.RaggedTensorSpec):
        levels = range(1, spec.ragged_rank + 1)
        lengths = [tf.TensorSpec([None] * level, tf.int64) for level in levels]
        return [tf.TensorSpec(spec.shape, spec.dtype), *lengths]
    return [spec]


def _padded(leaf: Any) -> list[tf.Tensor]:
    if isinstance(leaf, tf.SparseTensor):
        leaf = tf.sparse.reorder(leaf)
        samples, batch = leaf.indices[:, 0], leaf.dense_shape[0]
        values = tf.RaggedTensor.from_value_rowids(leaf.values, samples, batch)
        indices = values.with_values(leaf.indices[:, 1:]).to_tensor()
        return [*_padded(values), indices, tf.tile(leaf.dense_shape[None, 1:], [batch, 1])]
    if isinstance(leaf, tf.RaggedTensor):
        lengths = [leaf.row_lengths(axis) for axis in range(1, leaf.ragged_rank + 1)]
        lengths[1:] = [each.to_tensor() for each in lengths[1:]]
        return [leaf.to_tensor(), *(tf.cast(each, tf.int64) for each in lengths)]
    return [leaf]


def _unpadded(spec: Any, name: str, tensors: Iterator[tf.Tensor]) -> list[tf.Tensor]:
    """Takes one input's padded tensors from `tensors`, and returns its flat components."""
    values = next(tensors)
    if isinstance(spec, tf.SparseTensorSpec):
        lengths, indices, shapes = next(tensors), next(tensors), next(tensors)
        places, lengths = _filled(name, values, lengths)
        indices = tf.concat([places[:, :1], tf.gather_nd(indices, places)], 1)
        fixed = [size or 0 for size in spec.shape[1:]]
        shape = [tf.shape(lengths, tf.int64), tf.maximum(tf.reduce_max(shapes, 0), fixed)]
        return [indices, tf.gather_nd(values, places), tf.concat(shape, 0)]
    levels = [next(tensors) for _ in range(getattr(spec, "ragged_rank", 0))]
    splits = []
    while levels:
        lengths, *levels = levels
        places, lengths = _filled(name, values, lengths)
        values, *levels = (tf.gather_nd(each, places) for each in (values, *levels))
        splits.append(tf.cast(tf.concat([[0], tf.cumsum(lengths)], 0), spec.row_splits_dtype))
    return [values, *splits]


def _filled(name: str, values: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Checks `lengths`. Returns the row and column of each real entry, and the checked lengths."""
    shape = tf.shape(values, tf.int64)
    fit = tf.reduce_all((lengths >= 0) & (lengths <= shape[1]))
    fit &= tf.equal(tf.size(lengths, tf.int64), shape[0])
    message = f"The input {name} needs a length for each row, from 0 to the width of its values."
    with tf.control_dependencies([tf.debugging.Assert(fit, [message])]):
        lengths = tf.identity(lengths)
    return tf.where(tf.range(shape[1]) < lengths[:, None]), lengths
