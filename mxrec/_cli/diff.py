"""`mxrec diff`."""

import argparse
from json import dumps
from typing import Any

import msgspec

from mxrec import checkpoints
from mxrec._base.columns import aligned
from mxrec._cli import flags
from mxrec._cli.errors import input_errors

SUMMARY = "Say how each table changed between two steps."


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_directory(parser)
    parser.add_argument("step", type=flags.step, metavar="STEP", help="the step to start from")
    parser.add_argument("other_step", type=flags.step, metavar="STEP", help="the step to go to")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def run(json: bool, **options: Any) -> None:
    with input_errors():
        tables = checkpoints.diff(**options)
    if json:
        # msgspec writes null for what is not finite, and `dumps` escapes what is not ASCII.
        print(dumps(msgspec.json.decode(msgspec.json.encode({**options, "tables": tables}))))
        return
    header = "Table", "Added", "Removed", "Changed", "Unchanged", "Mean distance", "Max distance"
    print(aligned([header, *map(_row, tables)]))
    for table in (table for table in tables if table.moved_most):
        print(f"\nMoved most in {table.table!r}:")
        moves = [
            (str(x.key) if x.string is None else repr(x.string), f"{x.distance:.4g}")
            for x in table.moved_most
        ]
        print(aligned([("Key", "Distance"), *moves]))


def _row(table: checkpoints.TableDiff) -> list[Any]:
    counts = table.added, table.removed, table.changed, table.unchanged
    distances = (f"{each:.4g}" for each in (table.mean_distance, table.max_distance))
    # `repr` keeps a name from driving the terminal.
    return [repr(table.table)[1:-1], *counts, *distances]
