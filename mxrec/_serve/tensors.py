"""Turns what a client sent into a signature's inputs, exactly or not at all."""

import dataclasses
import math
import re
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._base import bounded_json

# How many times the limit on values an answer may reach, or a ragged input once it is padded.
_PADDING_FACTOR = 16
_MOST_AXES = 32
_LENGTH = struct.Struct("<I")
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "O": {str, bytes},
}
_KINDS = {"b": "true or false", "f": "numbers", "O": "strings"}


class BadRequest(ValueError):
    """A fault of the request, which the client can mend."""


@dataclasses.dataclass(frozen=True)
class Limits:
    request_bytes: int
    values: int

    def parse_json(self, text: bytes) -> Any:
        try:
            return bounded_json.loads(text, self.values + 1000, self.values + 10_000)
        except bounded_json.TooLarge:
            raise self.too_many() from None
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"The request is not JSON: {error}") from None

    def check_shapes(self, shapes: Iterable[Sequence[int]]) -> None:
        """An axis of size 0 counts as 1, since the others can still make an output large."""
        total = 0
        for shape in shapes:
            if len(shape) > _MOST_AXES or min(shape, default=0) < 0:
                raise BadRequest(f"No tensor can have the shape {list(shape[:_MOST_AXES])}.")
            total += math.prod(max(size, 1) for size in shape)
        if total > self.values:
            raise self.too_many()

    def check_answer(self, outputs: Mapping[str, np.ndarray]) -> None:
        """Encoding an answer takes far more memory than its arrays do."""
        if (size := sum(x.size for x in outputs.values())) > (
            most := _PADDING_FACTOR * self.values
        ):
            raise BadRequest(
                f"The answer has {size:,} values, and the limit is {most:,}. Split the request, or "
                "raise the server's --max-values."
            )

    def check_structure(self, inputs: Mapping[str, np.ndarray]) -> None:
        """A few values of a ragged or sparse input can describe a vast tensor."""
        for name, array in inputs.items():
            if array.dtype.kind != "i" or not array.size:
                continue
            if sparse := re.fullmatch(r"(.*)_dense_shape", name):
                indices, values = (inputs.get(f"{sparse[1]}_{x}") for x in ("indices", "values"))
                if indices is not None and values is not None:
                    if indices.shape[:-1] != values.shape:
                        raise BadRequest(f"The input '{sparse[1]}' needs an index for each value.")
                    # In a batchable signature, each sample has a shape of its own.
                    shape = array if array.ndim == 1 else np.r_[len(array), array.max(0)]
                    self.check_shapes([shape.tolist()])
            elif is_row_splits(name, inputs):
                lengths, most = np.diff(array), _PADDING_FACTOR * self.values
                if array[0] != 0 or array.min() < 0 or lengths.min(initial=0) < 0:
                    raise BadRequest(f"The input '{name}' must start at 0, and never fall.")
                if len(lengths) * int(lengths.max(initial=0)) > most:
                    raise BadRequest(
                        f"The rows of '{name}', times the length of the longest, exceed {most:,}. "
                        "Split the request, or raise the server's --max-values."
                    )

    def too_many(self) -> BadRequest:
        return BadRequest(
            f"The request has more than the limit of {self.values:,} values. Split it, or raise "
            "the server's --max-values."
        )


def is_row_splits(name: str, names: Mapping[str, Any]) -> bool:
    match = re.fullmatch(r"(.*)_row_splits(_\d+)?", name)
    return bool(match and f"{match[1]}_values" in names)


def wire_dtype(spec: tf.TensorSpec) -> np.dtype:
    """JSON has no 16-bit floats, so they travel as float32."""
    is_half = spec.dtype in (tf.float16, tf.bfloat16)
    return np.dtype(np.float32 if is_half else spec.dtype.as_numpy_dtype)


def check_names(given: Iterable[str], specs: Mapping[str, Any]) -> None:
    if sorted(given := list(given)) != sorted(specs):
        raise BadRequest(f"The model takes the inputs {sorted(specs)}, but got {given[:100]}.")


def from_lists(
    name: str, data: Any, dtype: np.dtype, unwrap: Callable[[Any], Any] | None = None
) -> np.ndarray:
    """Converts nested lists. `unwrap` gives the string that a JSON object stands for."""
    try:
        nested = np.array(data, object)
    except ValueError:
        raise BadRequest(f"The rows of input '{name}' must all have one length.") from None
    values = nested.ravel().tolist()
    if unwrap and dtype.kind == "O":
        values = list(map(unwrap, values))
    if strays := set(map(type, values)) - _JSON_TYPES[dtype.kind]:
        if list in strays:
            raise BadRequest(f"The rows of input '{name}' must all have one length.")
        stray = next(value for value in values if type(value) in strays)
        wanted = _KINDS.get(dtype.kind, "integers, written with no point, exponent or quotes")
        raise BadRequest(f"The input '{name}' takes {wanted}, but got {stray!r:.50}.")
    try:
        if dtype.kind == "O":
            values = [value.encode() if type(value) is str else value for value in values]
        with np.errstate(over="raise"):
            return np.array(values, dtype).reshape(nested.shape)
    except (OverflowError, FloatingPointError, UnicodeError):
        kind = "UTF-8" if dtype.kind == "O" else dtype.name
        raise BadRequest(f"The input '{name}' has a value that {kind} cannot hold.") from None


def from_bytes(name: str, raw: bytes, dtype: np.dtype, count: int) -> np.ndarray:
    """Reads `count` values. Each string follows its length, which takes 4 bytes."""
    if dtype.kind != "O":
        if len(raw) == count * dtype.itemsize:
            is_bool = dtype.kind == "b"
            return np.frombuffer(raw, np.uint8) != 0 if is_bool else np.frombuffer(raw, dtype)
    else:
        strings: list[bytes] = []
        end = 0
        while len(strings) < count and (start := end + _LENGTH.size) <= len(raw):
            end = start + _LENGTH.unpack_from(raw, end)[0]
            strings.append(raw[start:end])
        if (len(strings), end) == (count, len(raw)):
            return np.array(strings, object)
    raise BadRequest(f"The {len(raw):,} bytes of input '{name}' are not its {count:,} values.")


def check_shape(name: str, shape: Sequence[int], spec: tf.TensorSpec) -> None:
    if spec.shape.rank is None:
        return
    wanted = spec.shape.as_list()
    if len(shape) != len(wanted) or any(
        size not in (None, given) for given, size in zip(shape, wanted, strict=True)
    ):
        raise BadRequest(f"The input '{name}' takes the shape {shape_of(spec)}, not {list(shape)}.")


def shape_of(spec: Any) -> list[int]:
    """A size of -1 is free."""
    return [-1] if spec.shape.rank is None else [-1 if n is None else n for n in spec.shape]
