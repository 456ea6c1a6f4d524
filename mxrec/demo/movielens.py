"""Reads MovieLens ratings as clicks."""

import array
import itertools
import math
import os
import re
import reprlib
from pathlib import Path

import numpy as np
import tensorflow as tf

from mxrec.demo import csv_columns
from mxrec.demo.clicks import Clicks

_LOWEST_CLICK = 4
_OLDER_RATINGS = ("u.data", "ratings.dat")
# MovieLens has 19. Each rating holds its movie's genres, so this keeps memory linear in the files.
_MAX_GENRES = 32
# A spreadsheet may save 7 as 7.0 or 7,00. Three zeros could be a thousands group instead.
_ID_WITH_DECIMALS = re.compile(r"\s*(-?\d{1,19})[.,]00?\s*")


def load(folder: Path) -> Clicks:
    """A sample for each rating: the user, the movie, its genres, and whether it got 4 or more.

    A movie that movies.csv does not list has no genres.

    Raises:
        OSError: If a file cannot be opened.
        ValueError: For any other fault, naming the file and, where there is one, the line.
    """
    if not folder.is_dir():
        cause = "not a folder" if folder.exists() else "no such folder"
        raise ValueError(f"{folder}: {cause}; give the one that holds ratings.csv and movies.csv")
    genres = _read_genres(find(folder, "movies.csv"))
    users, movies, labels = _read_ratings(find(folder, "ratings.csv"))

    names = sorted(set().union(*genres.values()))
    genre_ids = {name: number for number, name in enumerate(names)}
    rated, places = np.unique(movies, return_inverse=True)
    bags = [sorted(genre_ids[name] for name in genres.get(movie, ())) for movie in rated.tolist()]
    tags = tf.RaggedTensor.from_row_lengths(
        np.fromiter(itertools.chain.from_iterable(bags), np.int64),
        np.fromiter(map(len, bags), np.int64),
    )
    return Clicks(users, movies, tf.gather(tags, places), labels)


def find(folder: Path, name: str) -> Path:
    """The folder's file of that name, in any letter case."""
    if (folder / name).exists():
        return folder / name
    entries = sorted(folder.iterdir())
    matches = [entry for entry in entries if entry.name.casefold() == name]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"{folder}: both {matches[0].name} and {matches[1].name} could be {name}")
    if older := [entry.name for entry in entries if entry.name.casefold() in _OLDER_RATINGS]:
        raise ValueError(
            f"{folder}: {older[0]} is from a MovieLens older than 20M, which has no CSV files; "
            "use ml-latest-small, ml-20m or a later one"
        )
    if inner := next((entry for entry in entries if os.path.isfile(entry / name)), None):
        raise ValueError(f"{folder}: no {name} here; did you mean {inner}?")
    raise ValueError(f"{folder}: no {name} here")


def _read_genres(path: Path) -> dict[int, set[str]]:
    genres: dict[int, set[str]] = {}

    def take_row(movie: str, text: str) -> None:
        names = {name.strip().casefold() for name in text.split("|")} - {"", "(no genres listed)"}
        if len(names) > _MAX_GENRES:
            raise ValueError(f"{len(names)} genres is over the limit of {_MAX_GENRES} a movie")
        if genres.setdefault(_id("movieId", movie), names) != names:
            raise ValueError(
                f"movie {movie.strip()} is listed on an earlier line with other genres"
            )

    csv_columns.read(path, ("movieId", "genres"), take_row)
    return genres


def _read_ratings(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    users, movies, labels = array.array("q"), array.array("q"), array.array("f")

    def take_row(user: str, movie: str, rating: str) -> None:
        users.append(_id("userId", user))
        movies.append(_id("movieId", movie))
        labels.append(_rating(rating) >= _LOWEST_CLICK)

    csv_columns.read(path, ("userId", "movieId", "rating"), take_row)
    if not labels:
        raise ValueError(f"{path}: no ratings below the header")
    for label, kind in (1, f"{_LOWEST_CLICK} or more"), (0, f"below {_LOWEST_CLICK}"):
        if label not in labels:
            raise ValueError(f"{path}: no rating is {kind}, so there is only one class to learn")
    return np.asarray(users, np.int64), np.asarray(movies, np.int64), np.asarray(labels)


def _id(column: str, text: str) -> int:
    try:
        value = int(text)
    except ValueError:
        if not (match := _ID_WITH_DECIMALS.fullmatch(text)):
            raise ValueError(
                f"{column} {reprlib.repr(text)} is not a whole number in plain digits"
            ) from None
        value = int(match[1])
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{column} {reprlib.repr(text)} does not fit in 64 bits")
    return value


def _rating(text: str) -> float:
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value <= 5:
        raise ValueError(f"rating {reprlib.repr(text)} is not a number from 0 to 5")
    return value
