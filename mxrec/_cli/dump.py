"""`mxrec dump`."""

import argparse
import sys
from typing import Any

from mxrec import checkpoints
from mxrec._cli import flags
from mxrec._cli.errors import input_errors

SUMMARY = "Show a table's keys and rows, or write them to a Parquet, CSV or NumPy file."


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_directory(parser)
    flags.add_table(parser)
    parser.add_argument("--step", type=flags.step, metavar="N", help="default: the newest")
    flags.add_keys(parser)
    parser.add_argument("--output", metavar="F", help="a .parquet, .csv, .npz or .npy file")


def run(**options: Any) -> None:
    with input_errors():
        done = checkpoints.dump(**options)
    if options["output"]:
        print(f"Wrote {done.rows:,} rows of step {done.step} to {options['output']}.")
    if done.missing:
        print(f"Keys without a row: {len(done.missing):,}, {done.missing[:10]}", file=sys.stderr)
