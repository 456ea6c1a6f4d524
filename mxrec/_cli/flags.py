"""The flags that several subcommands share."""

import argparse
import re
from collections.abc import Callable

from mxrec._checkpoint.tools.keys import Text


def integer(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch(r"\s*[+-]?[0-9]{1,19}\s*", text) and least <= int(text) <= most:
            return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return parse


step = integer(0, 2**63 - 1)


def add_directory(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a directory of checkpoints")


def add_table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--table", required=True, metavar="T", help="the table's name")


def add_keys(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--key",
        dest="keys",
        nargs="+",
        action="extend",
        type=Text,
        metavar="K",
        help="integers or string ids; write --key=-x for a string that starts with a dash",
    )
