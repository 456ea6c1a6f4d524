"""Answers a request of TensorFlow Serving's REST `:predict`, in its row or its column format.

Beyond that protocol, a ragged input `x` may come as lists of any lengths under its own name.
"""

import base64
import itertools
import json
from typing import Any

import numpy as np

from mxrec._serve import tensors
from mxrec._serve.model import Model, Signature
from mxrec._serve.tensors import BadRequest, Limits


def parse(body: bytes, limits: Limits) -> dict[str, Any]:
    request = limits.parse_json(body)
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise BadRequest('The request must be an object with either "instances" or "inputs".')
    return request


def answer(
    model: Model, signature: Signature, limits: Limits, request: dict[str, Any]
) -> tuple[bytes, int | None]:
    """Returns the answer, and the step whose weights gave it."""
    specs, instances = signature.inputs, request.get("instances")
    ragged = _ragged_inputs(specs)
    columns = request["inputs"] if "inputs" in request else _columns(instances)
    if not _is_named(columns):
        names = [*ragged, *specs.keys() - set(itertools.chain(*ragged.values()))]
        if len(names) > 1:
            raise BadRequest(f"The model has several inputs, so name them: {sorted(names)}.")
        columns = dict.fromkeys(names, columns)
    for name in ragged.keys() & columns.keys() - specs.keys():
        columns |= _components(name, columns.pop(name), ragged[name])
    tensors.check_names(columns, specs)
    inputs = {}
    for name, spec in specs.items():
        inputs[name] = tensors.from_lists(name, columns[name], tensors.wire_dtype(spec), _unwrapped)
        if columns[name] == []:  # An empty list cannot show its other axes.
            inputs[name] = inputs[name].reshape(0, *np.maximum(tensors.shape_of(spec)[1:], 0))
        tensors.check_shape(name, inputs[name].shape, spec)
    limits.check_shapes(array.shape for array in inputs.values())
    limits.check_structure(inputs)
    outputs, step = model.run(signature, inputs)
    limits.check_answer(outputs)
    lists = {name: _listed(name, array) for name, array in outputs.items()}
    result: Any = next(iter(lists.values())) if len(lists) == 1 else lists
    if "inputs" in request:
        return json.dumps({"outputs": result}).encode(), step
    if len(batches := {array.shape[:1] for array in outputs.values()}) != 1 or () in batches:
        raise BadRequest('The outputs have no common first axis. Send "inputs", not "instances".')
    if len(lists) > 1:
        result = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return json.dumps({"predictions": result}).encode(), step


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not (
        value.keys() == {"b64"} and isinstance(value["b64"], str)
    )


def _columns(instances: Any) -> Any:
    if not isinstance(instances, list) or not instances:
        raise BadRequest('"instances" must be a list with at least one sample.')
    if not _is_named(first := instances[0]):
        return instances
    if not all(isinstance(each, dict) and each.keys() == first.keys() for each in instances):
        raise BadRequest(f"Every instance must name the inputs that the first does: {list(first)}.")
    return {name: [each[name] for each in instances] for name in first}


def _ragged_inputs(specs: dict[str, Any]) -> dict[str, list[str]]:
    """Returns the names of each one's row splits, outermost first, and then that of its values."""
    found: dict[str, list[str]] = {}
    for name in sorted(specs, key=lambda name: (len(name), name)):
        if tensors.is_row_splits(name, specs):
            found.setdefault(name.rpartition("_row_splits")[0], []).append(name)
    return {name: [*splits, f"{name}_values"] for name, splits in found.items()}


def _components(name: str, rows: Any, parts: list[str]) -> dict[str, Any]:
    found = {}
    for part in parts[:-1]:
        if not isinstance(rows, list) or set(map(type, rows)) - {list}:
            raise BadRequest(f"The ragged input '{name}' takes a list for each of its rows.")
        found[part] = [0, *itertools.accumulate(map(len, rows))]
        rows = list(itertools.chain.from_iterable(rows))
    return found | {parts[-1]: rows}


def _unwrapped(value: Any) -> Any:
    if not isinstance(value, dict) or _is_named(value):
        return value
    try:
        return base64.b64decode(value["b64"], validate=True)
    except ValueError as error:
        raise BadRequest(f'A "b64" value is not Base64: {error}') from None


def _listed(name: str, array: np.ndarray) -> Any:
    def text(string: bytes) -> Any:
        if not name.endswith("_bytes"):
            try:
                return string.decode()
            except UnicodeError:
                pass
        return {"b64": base64.b64encode(string).decode()}

    if array.dtype.kind == "O":
        array = np.array([*map(text, array.ravel())], object).reshape(array.shape)
    return array.tolist()
