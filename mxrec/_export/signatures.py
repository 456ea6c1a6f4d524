"""The signatures of an export, which take and give named dense tensors as servers send them."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from mxrec._export import widths

_RAGGED = tf.RaggedTensor | tf.RaggedTensorSpec
_SPARSE = tf.SparseTensor | tf.SparseTensorSpec


def _flat(function: Callable[..., Any], specs: list[Any], *tensors: tf.Tensor) -> dict[str, Any]:
    outputs = function(*tf.nest.pack_sequence_as(specs, list(tensors), expand_composites=True))
    dense = tf.nest.flatten(outputs, expand_composites=True)
    return dict(zip(_names(outputs, "output", _flat_parts), dense, strict=True))


def _flat_specs(specs: list[Any], given: list[str | None]) -> list[tf.TensorSpec]:
    dense = tf.nest.flatten(specs, expand_composites=True)
    return _named(dense, _names(specs, "input", _flat_parts, given))


def flat(function: Callable[..., Any], specs: list[Any], given: list[str | None]) -> Any:
    """Returns a signature in which each ragged or sparse tensor is split into its components."""
    return _traced(lambda *tensors: _flat(function, specs, *tensors), _flat_specs(specs, given))


def by_name(function: Callable[..., Any], specs: list[Any], given: list[str | None]) -> Any:
    """Returns a tf.function that takes the inputs of `flat` in the order of their names."""
    dense = _flat_specs(specs, given)
    ordered = sorted(dense, key=lambda spec: spec.name)

    def call(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        named = {spec.name: tensor for spec, tensor in zip(ordered, tensors, strict=True)}
        return _flat(function, specs, *(named[spec.name] for spec in dense))

    return tf.function(call, input_signature=ordered, autograph=False)


def batchable(function: Any, specs: list[Any], given: list[str | None]) -> Any:
    """Returns a signature in which every tensor has the batch as its first axis.

    Ragged and sparse tensors are padded. They come with their lengths, as do dense inputs whose
    width can vary.

    Returns None if any input or output of the tf.function lacks a first axis of variable size.
    """
    structure = function.get_concrete_function().structured_outputs
    leaves, results = tf.nest.flatten(specs), tf.nest.flatten(structure)
    if not all(map(_has_batch, leaves + results)):
        return None

    def run(*tensors: tf.Tensor) -> list[tf.Tensor]:
        rest, names = iter(tensors), _names(specs, "input", lambda _: [""], given)
        parts = [x for pair in zip(leaves, names, strict=True) for x in _unpadded(*pair, rest)]
        outputs = function(*tf.nest.pack_sequence_as(specs, parts, expand_composites=True))
        return [part for leaf in tf.nest.flatten(outputs) for part in _padded(leaf)]

    dense = [part for leaf in leaves for part in _padded_specs(leaf)]
    names = _names(specs, "input", _padded_parts, given)
    firsts = itertools.accumulate((len(_padded_specs(leaf)) for leaf in leaves), initial=0)
    # The name of the input that gives each free axis of a dense input its size.
    free = {
        (place, axis): f"{names[place]}_lengths{f'_{level}' if level else ''}"
        for leaf, place in zip(leaves, firsts, strict=False)
        for level, axis in enumerate(widths.free_axes(leaf))
    }
    # A model's own input may have that name.
    free = {key: name + "_unpadded" * (name in names) for key, name in free.items()}
    if free and any(result.shape.rank is None for result in results):
        return None

    def signature(*given: tf.Tensor) -> dict[str, tf.Tensor]:
        tensors, lengths = given[: len(dense)], dict(zip(free, given[len(dense) :], strict=True))
        for (place, axis), sizes in lengths.items():
            lengths[place, axis] = _checked(names[place], tensors[place], sizes, axis)
        outputs = (
            widths.at_own_widths(_traced(run, dense), tensors, lengths) if free else run(*tensors)
        )
        return dict(zip(_names(structure, "output", _padded_parts), outputs, strict=True))

    sizes = [tf.TensorSpec([None], tf.int64)] * len(free)
    return _traced(signature, _named(dense + sizes, [*names, *free.values()]))


def _traced(function: Callable[..., Any], specs: list[tf.TensorSpec]) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def _named(specs: list[tf.TensorSpec], names: list[str]) -> list[tf.TensorSpec]:
    # An input's name becomes that of an op, which allows only these characters.
    names = [re.sub(r"[^\w.-]", "_", name, flags=re.ASCII) for name in names]
    for name in (name for name in names if name[0] in "_-" or names.count(name) > 1):
        raise ValueError(
            f"A SavedModel cannot have an input called {name!r}. Give each input a name of its own "
            "that starts with a letter and has only letters, digits and the characters _.-"
        )
    return list(map(tf.TensorSpec.from_spec, specs, names))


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


def _checked(name: str, values: tf.Tensor, lengths: tf.Tensor, axis: int) -> tf.Tensor:
    shape = tf.shape(values, tf.int64)
    fit = tf.reduce_all((lengths >= 0) & (lengths <= shape[axis]))
    fit &= tf.equal(tf.size(lengths, tf.int64), shape[0])
    message = f"The input {name} needs a length for each row, from 0 to the width of its values."
    with tf.control_dependencies([tf.debugging.Assert(fit, [message])]):
        return tf.identity(lengths)


def _filled(name: str, values: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Checks `lengths`. Returns the row and column of each real entry, and the checked lengths."""
    lengths = _checked(name, values, lengths, 1)
    return tf.where(tf.range(tf.shape(values, tf.int64)[1]) < lengths[:, None]), lengths
