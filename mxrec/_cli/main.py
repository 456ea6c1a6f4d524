"""The `mxrec` command's dispatch to its subcommands."""

import errno
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from absl.flags import argparse_flags

import mxrec
from mxrec._cli import demo, diff, dump, erase, inspect, profile, rollback, serve
from mxrec._cli.errors import InputError

# Each has a SUMMARY, `add_flags`, and a `run` that takes the flags as keyword arguments.
_SUBCOMMANDS = {
    "demo": demo,
    "inspect": inspect,
    "dump": dump,
    "diff": diff,
    "erase": erase,
    "rollback": rollback,
    "serve": serve,
    "profile": profile,
}


class _Parser(argparse_flags.ArgumentParser):
    def __init__(self, **arguments: Any) -> None:
        # TensorFlow's own flags, and abbreviations of ours, would each become a promise.
        super().__init__(inherited_absl_flags=None, allow_abbrev=False, **arguments)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="mxrec", description="Sparse embeddings for TensorFlow and Keras 3.")
    parser.add_argument("--version", action="version", version=f"mxrec {mxrec.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, module in _SUBCOMMANDS.items():
        module.add_flags(
            subparsers.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        )

    arguments = sys.argv[1:] if arguments is None else arguments
    prefix = " ".join(["mxrec", *(name for name in arguments[:1] if name in _SUBCOMMANDS)])
    try:
        if sys.stdout is None:
            raise OSError(errno.EBADF, "it is closed")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        try:
            flags = vars(parser.parse_args(arguments))
            _SUBCOMMANDS[flags.pop("command")].run(**flags)
        finally:
            sys.stdout.flush()
    except (InputError, ImportError) as error:
        print(f"{prefix}: {error}", file=sys.stderr)
        return 1
    except OSError as error:  # A subcommand reports the faults of its own files.
        print(f"{prefix}: cannot write to standard output: {error.strerror}", file=sys.stderr)
        if sys.stdout is not None:  # Python would fail again as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0
