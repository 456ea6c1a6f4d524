"""`mxrec demo`: chooses the samples, and hands them to the model."""

from pathlib import Path

import keras
import numpy as np

from mxrec._cli import InputError
from mxrec.demo import model, synthetic
from mxrec.demo.clicks import Clicks
from mxrec.demo.movielens import load as load_movielens

_BATCH_SIZE = 512


def run(movielens: Path | None, epochs: int, seed: int) -> None:
    keras.utils.set_random_seed(seed)
    if movielens is None:
        source, (training, held_out) = "Generated clicks", synthetic.generate(seed).split(seed)
    else:
        source, (training, held_out) = "MovieLens ratings", _split_movielens(movielens, seed)
    print(f"{source}: {len(training):,} to train on, {len(held_out):,} held out", flush=True)
    model.train_and_report(
        training.batches(_BATCH_SIZE, shuffle=True),
        held_out.batches(_BATCH_SIZE),
        samples=len(training),
        epochs=epochs,
    )


def _split_movielens(folder: Path, seed: int) -> tuple[Clicks, Clicks]:
    try:
        clicks = load_movielens(folder)
    except OSError as error:
        raise InputError(f"{error.filename or folder}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(error) from error
    parts = clicks.split(seed)
    if any(np.unique(part.labels).size < 2 for part in parts):
        raise InputError(
            f"{folder / 'ratings.csv'}: too few ratings ({len(clicks):,}) to put both classes in "
            "the training part and in the held-out fifth"
        )
    return parts
