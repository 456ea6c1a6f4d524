"""The `mxrec` command's flags, and the dispatch to its subcommands."""

import argparse
import dataclasses
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from absl.flags import argparse_flags

import mxrec
from mxrec._cli import output as _cli_output
from mxrec._cli import profile as _profile


class InputError(Exception):
    """A fault in what the user supplied. It is reported as one line, with no traceback."""


@dataclasses.dataclass(frozen=True)
class _Subcommand:
    summary: str
    add_flags: Callable[[argparse.ArgumentParser], None]
    # Imported only when chosen. Its `run` takes the flags as keyword arguments.
    module: str


class _Parser(argparse_flags.ArgumentParser):
    def __init__(self, **arguments: Any) -> None:
        # TensorFlow's own flags, and abbreviations of ours, would each become a promise.
        super().__init__(inherited_absl_flags=None, allow_abbrev=False, **arguments)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def _integer(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if least <= (value := int(text)) <= most:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return parse


def _add_demo_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--movielens",
        type=Path,
        metavar="DIR",
        help="a folder with MovieLens's ratings.csv and movies.csv, each up to 2 GiB; a rating of "
        "4 or more counts as a click (default: generated clicks)",
    )
    parser.add_argument(
        "--epochs",
        type=_integer(1, 10_000),
        default=8,
        metavar="N",
        help="passes over the training samples (default: %(default)s)",
    )
    parser.add_argument(
        "--seed",
        type=_integer(0, 2**32 - 1),
        default=0,
        metavar="N",
        help="fixes the generated clicks, the split and the training (default: %(default)s)",
    )


def _add_inspect_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", help="a directory of checkpoints, or the folder of one"
    )


_SUBCOMMANDS = {
    "demo": _Subcommand(
        "Train a small click model, and score it on a held-out fifth of the samples.",
        _add_demo_flags,
        "mxrec._cli.demo",
    ),
    "inspect": _Subcommand(
        "List the tables, steps and sizes of checkpoints, and verify their checksums.",
        _add_inspect_flags,
        "mxrec._cli.inspect",
    ),
    "profile": _Subcommand(
        "Say which link or rank slows a job, and what to do about it.",
        _profile.add_flags,
        _profile.__name__,
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="mxrec", description="Sparse embeddings for TensorFlow and Keras 3.")
    parser.add_argument("--version", action="version", version=f"mxrec {mxrec.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, entry in _SUBCOMMANDS.items():
        entry.add_flags(subparsers.add_parser(name, help=entry.summary, description=entry.summary))

    arguments = sys.argv[1:] if arguments is None else arguments
    prefix = " ".join(["mxrec", *(name for name in arguments[:1] if name in _SUBCOMMANDS)])
    try:
        with _cli_output.checked() as output:
            flags = vars(parser.parse_args(arguments))
            importlib.import_module(_SUBCOMMANDS[flags.pop("command")].module).run(**flags)
    except (InputError, _cli_output.OutputError) as error:
        print(f"{prefix}: {error}", file=sys.stderr)
        return 1
    if output.replaced:
        print(
            f"{prefix}: `?` stands for what standard output's encoding, {output.encoding}, lacks. "
            "Set PYTHONIOENCODING=utf-8 to see it.",
            file=sys.stderr,
        )
    return 0
