"""Answers a request of the Open Inference Protocol, from HTTP or gRPC.

KServe encodes the answers. Its decoders are not used for tensors, because they round a fraction
that is sent as an id, and take binary strings for UTF-8.
"""

import json
import math
from typing import Any

import msgspec
import numpy as np
from kserve.errors import InferenceError
from kserve.protocol import infer_type
from kserve.utils.numpy_codec import from_np_dtype

from mxrec._serve import tensors
from mxrec._serve.model import Model, Signature
from mxrec._serve.tensors import BadRequest, Limits

JSON_LENGTH = "inference-header-content-length"


class _Input(msgspec.Struct):
    name: str
    shape: list[int]
    datatype: str
    parameters: dict[str, Any] | None = None
    data: Any = None  # a list, or the bytes that came apart from the JSON


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


def describe(specs: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": _datatype(spec), "shape": tensors.shape_of(spec)}
        for name, spec in specs.items()
    ]


def _datatype(spec: Any) -> str:
    return from_np_dtype(tensors.wire_dtype(spec))


def over_http(
    model: Model, signature: Signature, limits: Limits, name: str, body: bytes, length: str | None
) -> tuple[bytes, int | None]:
    """`length` is that of the JSON before any binary tensors. Returns both for the answer."""
    if length is not None and not (length.isascii() and length.isdecimal() and len(length) < 19):
        raise BadRequest(f"The header {JSON_LENGTH} must be a number of bytes.")
    end = len(body) if length is None else int(length)
    try:
        request = msgspec.convert(limits.parse_json(body[:end]), _Request)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadRequest(f"This is not an inference request: {error}") from None
    for each in request.inputs:
        if type(size := (each.parameters or {}).get("binary_data_size")) is int and size >= 0:
            each.data = body[end : (end := end + size)]
    if end != len(body):
        raise BadRequest(f"The request describes {end:,} bytes, but has {len(body):,}.")
    try:
        answer, json_length = _answer(model, signature, limits, name, request).to_rest()
    except InferenceError:
        raise BadRequest("An output is not UTF-8 text. Ask for it with binary_data.") from None
    return answer if json_length else json.dumps(answer).encode(), json_length


def over_grpc(model: Model, signature: Signature, limits: Limits, name: str, message: Any) -> Any:
    inputs = [_Input(each.name, list(each.shape), each.datatype) for each in message.inputs]
    limits.check_shapes(each.shape for each in inputs)
    for i, (each, sent) in enumerate(zip(inputs, message.inputs, strict=True)):
        if message.raw_input_contents:
            each.data = message.raw_input_contents[i]
            continue
        fields = [values for _, values in sent.contents.ListFields()]
        if sum(map(len, fields)) > limits.values:
            raise limits.too_many()
        each.data = [value for values in fields for value in values]
    request = _Request(inputs, [_Output(each.name) for each in message.outputs], message.id)
    return _answer(model, signature, limits, name, request).to_grpc()


def _answer(
    model: Model, signature: Signature, limits: Limits, name: str, request: _Request
) -> infer_type.InferResponse:
    tensors.check_names((each.name for each in request.inputs), signature.inputs)
    limits.check_shapes(each.shape for each in request.inputs)
    is_binary = (request.parameters or {}).get("binary_data_output") is True
    wanted = {
        each.name: (each.parameters or {}).get("binary_data", is_binary) is True
        for each in request.outputs or map(_Output, signature.outputs)
    }
    if unknown := [each for each in wanted if each not in signature.outputs]:
        raise BadRequest(f"The model has the outputs {list(signature.outputs)}, not {unknown[:9]}.")
    inputs = {each.name: _array(each, signature.inputs[each.name]) for each in request.inputs}
    limits.check_structure(inputs)
    outputs, step = model.run(signature, inputs)
    limits.check_answer(outputs)
    return infer_type.InferResponse(
        request.id or "",
        name,
        [
            infer_type.InferOutput(key, list(array.shape), from_np_dtype(array.dtype), array)
            for key, array in ((key, outputs[key]) for key in wanted)
        ],
        model_version="",
        parameters={} if step is None else {"step": step},
        requested_outputs=[
            infer_type.RequestedOutput(key, {"binary_data": binary})
            for key, binary in wanted.items()
        ],
    )


def _array(given: _Input, spec: Any) -> np.ndarray:
    name, dtype, count = given.name, tensors.wire_dtype(spec), math.prod(given.shape)
    if given.datatype != _datatype(spec):
        raise BadRequest(f"The input '{name}' takes {_datatype(spec)}, not {given.datatype:.20}.")
    tensors.check_shape(name, given.shape, spec)
    if isinstance(given.data, bytes):
        return tensors.from_bytes(name, given.data, dtype, count).reshape(given.shape)
    if not isinstance(given.data, list):
        raise BadRequest(f"The input '{name}' needs a list as `data`, or a binary_data_size.")
    array = tensors.from_lists(name, given.data, dtype)
    if array.size != count or (array.ndim > 1 and list(array.shape) != given.shape):
        raise BadRequest(
            f"The input '{name}' has the shape {given.shape}, but data of {list(array.shape)}."
        )
    return array.reshape(given.shape)
