"""`mxrec serve`."""

import argparse
import importlib.util
import logging
import re
import signal

import mxrec
from mxrec._cli import flags
from mxrec._cli.errors import InputError, input_errors

SUMMARY = "Serve an export over HTTP and gRPC, and follow a trainer's checkpoints."
_HIGHEST_PORT = 65535


def _name(text: str) -> str:
    if re.fullmatch(r"\w[\w.-]*", text, re.ASCII):
        return text
    raise argparse.ArgumentTypeError(f"{text!r} may have only letters, digits and _.-")


def _seconds(text: str) -> float:
    if re.fullmatch(r"[0-9]*\.?[0-9]+", text) and 0.001 <= float(text) <= 86_400:
        return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.001 to 86400")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, port, size = (
        parser.add_argument,
        flags.integer(0, _HIGHEST_PORT),
        flags.integer(1, 2**31 - 1),
    )
    add("export", metavar="EXPORT", help="a folder from export_model, or one of numbered versions")
    add("--follow", metavar="CHECKPOINTS", help="a trainer's directory, for a live export")
    add("--poll-seconds", type=_seconds, metavar="S", help="how often to look there (default: 0.5)")
    add("--name", type=_name, default="model", metavar="M", help="in URLs (default: model)")
    add("--host", default="127.0.0.1", metavar="H", help="where to listen (default: 127.0.0.1)")
    add(
        "--port", type=port, default=8000, metavar="P", help="for HTTP; 0 picks one (default: 8000)"
    )
    add("--grpc-port", type=port, metavar="P", help="for gRPC (default: the next after HTTP's)")
    add(
        "--max-bytes",
        type=size,
        default=16 << 20,
        metavar="N",
        help="in a request (default: 16 MiB)",
    )
    add(
        "--max-values",
        type=size,
        default=10**6,
        metavar="N",
        help="in a request (default: 1000000)",
    )


def run(
    export: str,
    follow: str | None,
    poll_seconds: float | None,
    name: str,
    host: str,
    port: int,
    grpc_port: int | None,
    max_bytes: int,
    max_values: int,
) -> None:
    mxrec.export_model  # noqa: B018 - Without TensorFlow, this raises the reason.
    if importlib.util.find_spec("kserve") is None:
        raise InputError("It needs mxrec's extra `serve`, which installs on Python 3.11 to 3.13.")
    if poll_seconds and follow is None:
        raise InputError("--poll-seconds is for --follow. Give that too, or leave it out.")
    grpc_port = (port and port + 1) if grpc_port is None else grpc_port
    if grpc_port > _HIGHEST_PORT:
        raise InputError(f"No port follows {port}. Give --grpc-port.")
    from mxrec._serve import server, tensors

    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # A client that hangs up must not end the server.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("mxrec.serve").setLevel(logging.INFO)
    # KServe would log a traceback for each request that a client got wrong.
    logging.getLogger("kserve").setLevel(logging.CRITICAL)
    limits = tensors.Limits(max_bytes, max_values)
    with input_errors():
        server.serve(
            server.Settings(
                export, follow, poll_seconds or 0.5, name, host, port, grpc_port, limits
            )
        )
