"""`mxrec erase`."""

import argparse
from typing import Any

from mxrec import checkpoints
from mxrec._cli import flags
from mxrec._cli.errors import InputError, input_errors

SUMMARY = "Take some keys out of every checkpoint in a directory."


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_directory(parser)
    flags.add_table(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    flags.add_keys(source)
    source.add_argument("--keys-file", metavar="F", help="a text or CSV file with a key a line")
    parser.add_argument("--dry-run", action="store_true", help="only say what would go")


def run(**options: Any) -> None:
    with input_errors():
        done = checkpoints.erase(**options)
    verb = "Would erase" if options["dry_run"] else "Erased"
    print(f"{verb} {done.found:,} key(s) from {len(done.checkpoints):,} checkpoint(s).")
    for name, count in done.checkpoints.items():
        print(f"  {name}: {count:,}")
    examples = f", such as {done.missing[:10]}" if done.missing else ""
    print(f"Not found: {len(done.missing):,} key(s){examples}.")
    print("Not reached:", *done.unreached, sep="\n  ")
    if not done.is_complete:
        raise InputError('some checkpoints keep these keys; see "Not reached"')
