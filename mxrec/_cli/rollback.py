"""`mxrec rollback`."""

import argparse

from mxrec import checkpoints
from mxrec._cli import flags
from mxrec._cli.errors import input_errors

SUMMARY = "Make an earlier step the newest, and delete nothing."


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_directory(parser)
    parser.add_argument("--step", type=flags.step, required=True, metavar="N", help="the step")


def run(directory: str, step: int) -> None:
    with input_errors():
        folder = checkpoints.rollback(directory, step)
    print(f"The newest checkpoint is {folder}, of step {step}.")
