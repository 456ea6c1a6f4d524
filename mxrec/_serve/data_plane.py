"""Connects KServe's HTTP routes and gRPC service to one model."""

import asyncio
import dataclasses
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from kserve import ModelRepository
from kserve.errors import InvalidInput, ModelNotFound, ModelNotReady
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.grpc.servicer import InferenceServicer

import mxrec
from mxrec._serve import open_inference, tf_serving
from mxrec._serve.metrics import Metrics
from mxrec._serve.model import DEFAULT, Model, Signature
from mxrec._serve.tensors import BadRequest, Limits

_log = logging.getLogger("mxrec.serve")
_MOST_MESSAGE_LENGTH = 1000


@dataclasses.dataclass(frozen=True)
class _Sent:
    """A request as it came. A worker decodes it, so that a large one holds no other up."""

    protocol: str  # "grpc", or "v1" or "v2" over HTTP
    body: Any


class Plane(DataPlane):
    """The model `M` is the default signature, and `M.query` the signature `query`."""

    def __init__(self, model: Model, name: str, limits: Limits, metrics: Metrics) -> None:
        super().__init__(ModelRepository())
        self._model, self._limits, self._metrics = model, limits, metrics
        self._signatures = {name: model.signatures[DEFAULT]}
        self._signatures |= {f"{name}.{key}": each for key, each in model.signatures.items()}
        self.model_registry.models.update(self._signatures)
        self._workers = ThreadPoolExecutor(thread_name_prefix="mxrec-request")

    def _signature(self, name: str) -> Signature:
        if name not in self._signatures:
            error = ModelNotFound(name)
            error.reason = f"There is no model {name!r:.100}. There are {list(self._signatures)}."
            raise error
        return self._signatures[name]

    def metadata(self) -> dict[str, Any]:
        return {"name": "mxrec", "version": mxrec.__version__, "extensions": ["binary_tensor_data"]}

    async def ready(self) -> bool:
        return self._model.is_ready

    async def model_ready(self, model_name: str, *_: Any) -> bool:
        return bool(self._signature(model_name)) and self._model.is_ready

    async def model_metadata(self, model_name: str) -> dict[str, Any]:
        signature = self._signature(model_name)
        return {
            "name": model_name,
            "platform": "tensorflow_savedmodel",
            "inputs": open_inference.describe(signature.inputs),
            "outputs": open_inference.describe(signature.outputs),
        }

    def decode(self, body: Any, headers: Any, protocol_version: str = "v1", **_: Any) -> Any:
        return _Sent(protocol_version, body), {}

    def encode(self, response: Any, **_: Any) -> Any:
        return response, {}

    async def explain(self, **_: Any) -> NoReturn:
        raise InvalidInput("This server only predicts.")

    async def infer(self, model_name: str, request: _Sent, headers: dict[str, str]) -> Any:
        """Returns the answer and its headers."""
        signature, start = self._signature(model_name), time.perf_counter()
        if not self._model.is_ready:
            error = ModelNotReady(model_name)
            error.reason = str(error)  # KServe's gRPC service reads this.
            raise error
        try:
            signature, *answer = await asyncio.get_running_loop().run_in_executor(
                self._workers, self._answer, model_name, signature, request, headers
            )
        except BadRequest as error:
            self._metrics.failures.labels("client").inc()
            # A name that the client sent may be long, or may be half of a surrogate pair.
            text = str(error)[:_MOST_MESSAGE_LENGTH].encode(errors="replace").decode()
            raise InvalidInput(text) from None
        except Exception:
            self._metrics.failures.labels("server").inc()
            _log.exception("A request to %s failed.", model_name)
            raise
        latency = self._metrics.latency.labels(signature.name, request.protocol)
        latency.observe(time.perf_counter() - start)
        return answer

    def _answer(
        self, name: str, signature: Signature, sent: _Sent, headers: dict[str, str]
    ) -> tuple[Signature, Any, dict[str, str]]:
        model, limits = self._model, self._limits
        if sent.protocol == "grpc":
            return (
                signature,
                open_inference.over_grpc(model, signature, limits, name, sent.body),
                {},
            )
        more: dict[str, Any] = {"Content-Type": "application/json"}
        if sent.protocol == "v1":
            request = tf_serving.parse(sent.body, limits)
            signature = model.signature(request.get("signature_name") or signature.name)
            body, more["Mxrec-Step"] = tf_serving.answer(model, signature, limits, request)
        else:
            length = headers.get(open_inference.JSON_LENGTH)
            body, end = open_inference.over_http(model, signature, limits, name, sent.body, length)
            if end:
                more = {"Content-Type": "application/octet-stream", open_inference.JSON_LENGTH: end}
        more["Content-Length"] = len(body)
        return signature, body, {key: str(x) for key, x in more.items() if x is not None}


class FixedRepository:
    """Stands in for KServe's, which lets any client load and unload models."""

    async def load(self, model_name: str) -> NoReturn:
        raise InvalidInput("No client can load or unload a model of this server.")

    unload = load


class Servicer(InferenceServicer):
    def __init__(self, plane: Plane) -> None:
        super().__init__(plane, FixedRepository())
        self._plane = plane

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        if request.model_version:
            raise InvalidInput("This server has no versions. Leave the model's version empty.")
        self.validate_grpc_request(request)
        return (await self._plane.infer(request.model_name, _Sent("grpc", request), {}))[0]
