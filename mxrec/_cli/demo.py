"""`mxrec demo`: chooses the samples, and hands them to the model."""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np

from mxrec._cli import flags
from mxrec._cli.errors import InputError
from mxrec._comm import together

SUMMARY = "Train a small click model, and score it on a held-out fifth of the samples."

_BATCH_SIZE = 512


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--movielens",
        type=Path,
        metavar="DIR",
        help="a folder with MovieLens's ratings.csv and movies.csv, each up to 2 GiB; a rating of "
        "4 or more counts as a click (default: generated clicks)",
    )
    parser.add_argument(
        "--epochs",
        type=flags.integer(1, 10_000),
        default=8,
        metavar="N",
        help="passes over the training samples (default: %(default)s)",
    )
    parser.add_argument(
        "--seed",
        type=flags.integer(0, 2**32 - 1),
        default=0,
        metavar="N",
        help="fixes the generated clicks, the split and the training (default: %(default)s)",
    )


def run(movielens: Path | None, epochs: int, seed: int) -> None:
    # These need TensorFlow, which the other subcommands start without.
    from mxrec.demo import model, synthetic  # noqa: I001 (It says if TensorFlow is missing.)
    import keras

    keras.utils.set_random_seed(seed)
    if movielens is None:
        source, (training, held_out) = "Generated clicks", synthetic.generate(seed).split(seed)
    else:
        source, (training, held_out) = "MovieLens ratings", _split_movielens(movielens, seed)
    rank, ranks = together.rank_and_size()
    if rank == 0:
        print(f"{source}: {len(training):,} to train on, {len(held_out):,} held out", flush=True)
    # Each rank takes every n-th sample, in batches that together make one of the full size.
    own = [part.take(np.arange(rank, len(part), ranks)) for part in (training, held_out)]
    size = -(-_BATCH_SIZE // ranks)
    batches = own[0].batches(size, shuffle=True), own[1].batches(size)
    # A log file gets a line an epoch in place of the moving bar.
    verbose = 0 if rank > 0 else 1 if sys.stdout.isatty() else 2
    built = model.build()
    auc, seconds = model.train(built, *batches, epochs, verbose)
    tables = model.tables_of(built)
    keys = sum(together.all_gather("demo", sum(int(table.size()) for table in tables)))
    if rank == 0:
        print(f"Held-out AUC:     {auc:.4f}")
        print(f"Keys stored:      {keys:,} in {len(tables)} tables")
        print(
            f"Samples a second: {len(training) * epochs / seconds:,.0f} "
            f"(training: all {seconds:.1f} s of fit, with tracing and batching)"
        )


def _split_movielens(folder: Path, seed: int) -> tuple[Any, Any]:
    from mxrec.demo import movielens

    try:
        clicks = movielens.load(folder)
    except OSError as error:
        raise InputError(f"{error.filename or folder}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(error) from error
    parts = clicks.split(seed)
    if any(np.unique(part.labels).size < 2 for part in parts):
        raise InputError(
            f"{movielens.find(folder, 'ratings.csv')}: too few ratings ({len(clicks):,}) to "
            "put both classes in the training part and in the held-out fifth"
        )
    return parts
