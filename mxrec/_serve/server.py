"""Runs KServe's HTTP routes and gRPC service until a signal stops them.

KServe's own `ModelServer` would listen on every interface, and drop its models at SIGTERM while
requests still run. So this starts the same servers, Uvicorn and gRPC's, itself.
"""

import asyncio
import dataclasses
import gc
import logging
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

import fastapi
import grpc
import uvicorn
import uvloop
from kserve import errors as faults
from kserve.protocol.grpc import grpc_predict_v2_pb2_grpc
from kserve.protocol.grpc.interceptors import ExceptionToStatusInterceptor
from kserve.protocol.rest.server import metrics_handler
from kserve.protocol.rest.v1_endpoints import register_v1_endpoints
from kserve.protocol.rest.v2_endpoints import register_v2_endpoints
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect

from mxrec._checkpoint import files
from mxrec._export import publishing
from mxrec._serve.data_plane import FixedRepository, Plane, Servicer
from mxrec._serve.following import Follower
from mxrec._serve.metrics import Metrics
from mxrec._serve.model import Model
from mxrec._serve.tensors import Limits

_log = logging.getLogger("mxrec.serve")
_GRACE_SECONDS = 30
# How long a thread that reads a checkpoint may keep a request's thread from running Python.
_SWITCH_SECONDS = 0.0002


@dataclasses.dataclass(frozen=True)
class Settings:
    export: str
    follow: str | None
    poll_seconds: float
    name: str
    host: str
    port: int
    grpc_port: int
    limits: Limits


def serve(settings: Settings) -> None:
    folder = publishing.newest_in(files.path_of(settings.export).rstrip("/"))
    follow = None if settings.follow is None else files.path_of(settings.follow)
    saved_at = files.required(f"{folder}/saved_model.pb").changed / 1e9
    with publishing.local_copy(folder) as local:
        model = Model(local, saved_at)
        follower = None if follow is None else Follower(model, follow)
        plane = Plane(model, settings.name, settings.limits, Metrics(model, follower))
        sys.setswitchinterval(_SWITCH_SECONDS)
        uvloop.run(_serve(settings, plane, model, follower))


def _keep_fresh(
    model: Model, follower: Follower | None, pause: float, stop: threading.Event, is_ready: str
) -> None:
    """Fills the tables, warms the model up, and then follows. `is_ready` is the line to print."""
    if follower is None and not model.has_rows:
        model.load_rows()
    while not stop.is_set():
        if follower is not None:
            follower.poll()
        if model.has_rows and not model.is_ready:
            model.warm_up()
            gc.freeze()  # Or a full collection would stall requests while it walks TensorFlow.
            print(is_ready, flush=True)
        stop.wait(pause)


async def _serve(settings: Settings, plane: Plane, model: Model, follower: Follower | None) -> None:
    listener = _listener(settings.host, settings.port)
    address, port = listener.getsockname()[:2]
    host = f"[{address}]" if ":" in address else address
    rpc, rpc_port = _grpc_server(plane, settings.limits, f"{host}:{settings.grpc_port}")
    http = uvicorn.Server(
        uvicorn.Config(
            _application(plane, settings.limits),
            log_config=None,
            access_log=False,
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=65,  # longer than a load balancer's usual 60
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
    )

    def end(*_: Any) -> None:
        http.should_exit = True

    # Uvicorn raises a signal again when it has finished its requests, and gRPC's may still run.
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, end)
    await rpc.start()
    _log.info("Listening on http://%s:%d, and for gRPC on %s:%d.", host, port, host, rpc_port)
    stop = threading.Event()
    line = f"Serving '{settings.name}' on http://{host}:{port}, and gRPC on {host}:{rpc_port}"
    fresh = asyncio.create_task(
        asyncio.to_thread(_keep_fresh, model, follower, settings.poll_seconds, stop, line)
    )
    fresh.add_done_callback(end)
    try:
        await http.serve([listener])
    finally:
        stop.set()
        await rpc.stop(_GRACE_SECONDS)
    await fresh


def _listener(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        raise ValueError(f"Cannot listen on {host} port {port}: {error.strerror}") from error


def _grpc_server(plane: Plane, limits: Limits, address: str) -> tuple[Any, int]:
    # By default a second server could share the port, and get half of the requests.
    options = {"grpc.so_reuseport": 0, "grpc.max_receive_message_length": limits.request_bytes}
    server = grpc.aio.server(
        interceptors=[ExceptionToStatusInterceptor()], options=[*options.items()]
    )
    grpc_predict_v2_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Servicer(plane), server)
    try:
        return server, server.add_insecure_port(address)
    except RuntimeError as error:
        raise ValueError(
            f"Cannot listen for gRPC on {address}. Give another --grpc-port."
        ) from error


def _application(plane: Plane, limits: Limits) -> Callable[..., Any]:
    app = fastapi.FastAPI(openapi_url=None)
    register_v2_endpoints(app, plane, FixedRepository())
    register_v1_endpoints(app, plane, FixedRepository())
    app.add_api_route("/metrics", metrics_handler)
    for kind, status, message in [
        (faults.InvalidInput, 400, None),
        (fastapi.exceptions.RequestValidationError, 400, "The request has no body."),
        (ClientDisconnect, 400, "The request was cut off."),
        (faults.ModelNotFound, 404, None),
        (NotImplementedError, 404, "This server has no versions. Leave /versions/N out."),
        (faults.ModelNotReady, 503, None),
        (faults.ServerNotReady, 503, None),
        (Exception, 500, "The server failed. Its log has the cause."),
    ]:
        app.add_exception_handler(kind, _error_handler(status, message))
    limited = RequestBodyLimitMiddleware(app, limits.request_bytes)

    async def untyped(scope: Any, receive: Any, send: Any) -> None:
        """FastAPI would parse a body that is called JSON itself, with no limit on its values."""
        scope["headers"] = [each for each in scope.get("headers", ()) if each[0] != b"content-type"]
        await limited(scope, receive, send)

    return untyped


def _error_handler(status: int, message: str | None) -> Any:
    async def handle(_request: Any, error: Exception) -> Any:
        return fastapi.responses.JSONResponse({"error": message or str(error)}, status)

    return handle
