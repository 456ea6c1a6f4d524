"""The demo's MovieLens reader."""

import os
import re

import pytest

from mxrec.demo import csv_columns, movielens
from tests import helpers

RATINGS = """\
userId,movieId,rating,timestamp
1,10,4.0,900
1,20,3.5,901
2,30,4.5,902
9007199254740993,99,0.5,903
"""
MOVIES = """\
movieId,title,genres
10,Café Noël (1995),Drama|Comedy
20,"Harbour, The (1999)",Drama
30,Untitled,(no genres listed)
"""
EXPECTED = {
    "users": [1, 1, 2, 9007199254740993],
    "items": [10, 20, 30, 99],
    "tags": [[0, 1], [1], [], []],
    "labels": [1, 0, 1, 0],
}


def load(folder, ratings=RATINGS, movies=MOVIES, encoding="utf-8"):
    (folder / "ratings.csv").write_bytes(ratings.encode(encoding))
    (folder / "movies.csv").write_bytes(movies.encode(encoding))
    clicks = movielens.load(folder)
    return {
        "users": clicks.users.tolist(),
        "items": clicks.items.tolist(),
        "tags": clicks.tags.to_list(),
        "labels": clicks.labels.tolist(),
    }


def each_row(change, separator=","):
    def rewrite(text):
        rows = (re.split(r",(?! )", line) for line in text.splitlines())
        return "".join(separator.join(change(row)) + "\n" for row in rows)

    return rewrite


def quoted(row):
    return ['"' + cell.strip('"') + '"' for cell in row]


SAVED_FORMS = {
    "clean": str,
    "semicolons": each_row(list, ";"),
    "tabs": each_row(list, "\t"),
    "byte_order_mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no_last_line_end": str.rstrip,
    "upper_case": str.upper,
    "names_in_words": lambda text: text.replace("Id", " ID"),
    "reversed_columns": each_row(reversed),
    "empty_rows": lambda text: text.replace("\n", "\n\n , ,\n"),
    "title": lambda text: 'My 7" list; by rating\n\n"Exported,today\n' + text,
    "decimal_commas": lambda text: each_row(list, ";")(text).replace(".", ","),
    "quoted_decimal_commas": lambda text: each_row(quoted)(text).replace(".", ","),
    "spaces": each_row(list, " , "),
    "spaces_around_quotes": each_row(quoted, " , "),
    "trailing_separators": each_row(lambda row: [*row, ""]),
    "ids_with_decimals": lambda text: text.replace("0,", "0.0,", 1).replace("93,", "93.0,"),
    "line_break_in_a_title": lambda text: text.replace("The (", "The\n("),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_files_read_the_same_however_they_were_saved(form, tmp_path):
    save = SAVED_FORMS[form]
    assert load(tmp_path, save(RATINGS), save(MOVIES)) == EXPECTED


def test_titles_in_a_windows_encoding_do_not_matter(tmp_path):
    assert load(tmp_path, encoding="cp1252") == EXPECTED


def test_a_movie_that_is_not_listed_has_an_empty_bag(tmp_path):
    assert load(tmp_path, movies="movieId,genres\n")["tags"] == [[]] * 4


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("ratings", "3.5", "3,5", "line 3: the header has 4 columns but this row has 5"),
        ("ratings", ",3.5,901", "", "line 3: the header has 4 columns but this row has 2"),
        ("ratings", "3.5", "", "line 3: rating '' is not a number"),
        ("ratings", "3.5", "nan", "line 3: rating 'nan' is not a number"),
        ("ratings", "3.5", "35", "line 3: rating '35' is not a number from 0 to 5"),
        ("ratings", "2,30", "2.000,30", "line 4: userId '2.000' is not a whole number"),
        ("ratings", "2,30", "2,1E+15", "line 4: movieId '1E+15' is not a whole number"),
        ("ratings", "2,30", f"{2**63},30", f"line 4: userId '{2**63}' does not fit in 64 bits"),
        ("ratings", "rating", "stars", "line 1: the header lacks rating"),
        ("ratings", "timestamp", "Rating", "line 1: two columns are named rating"),
        ("ratings", "901", "9" * 200_000, "line 3: field larger than field limit"),
        ("movies", "Café", '"Café', "line 2: a quote is not closed"),
        ("movies", '"', "", "line 3: the header has 3 columns but this row has 4"),
        ("movies", "30,", "10,", "line 4: movie 10 is listed on an earlier line with other"),
        ("movies", "Comedy", "|".join(map(str, range(32))), "line 2: 33 genres is over the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_reported_with_its_file_line_and_cause(file, old, new, message, tmp_path):
    text = {"ratings": RATINGS, "movies": MOVIES}[file].replace(old, new)
    with pytest.raises(ValueError, match=re.escape(f"{tmp_path / file}.csv, {message}")):
        load(tmp_path, **{file: text})


def test_line_numbers_count_titles_and_empty_rows(tmp_path):
    with pytest.raises(ValueError, match="line 7: rating 'x'"):
        load(tmp_path, "Title\n\n" + RATINGS.replace("\n", "\n\n").replace("3.5", "x"))


@pytest.mark.parametrize(
    ("ratings", "message"),
    [
        ("", "no header with userId, movieId, rating"),
        ("1,10,4.0\n", "no header with userId, movieId, rating"),
        ("userId,movieId,rating\n\n", "no ratings"),
        ("userId,movieId,rating\n1,10,4\n", "no rating is below 4"),
        ("userId,movieId,rating\n1,10,3.5\n", "no rating is 4 or more"),
    ],
)
def test_a_file_with_nothing_to_learn_is_refused(ratings, message, tmp_path):
    with pytest.raises(ValueError, match=re.escape(f"ratings.csv: {message}")):
        load(tmp_path, ratings)


def test_utf_16_is_refused_with_the_encoding_to_use(tmp_path):
    with pytest.raises(ValueError, match="must be UTF-8"):
        load(tmp_path, encoding="utf-16")


def test_the_folder_must_be_one(tmp_path):
    with pytest.raises(ValueError, match="absent: no such folder"):
        movielens.load(tmp_path / "absent")
    (tmp_path / "ratings.csv").touch()
    with pytest.raises(ValueError, match=r"ratings\.csv: not a folder"):
        movielens.load(tmp_path / "ratings.csv")


def test_file_names_may_have_any_letter_case(tmp_path):
    load(tmp_path)
    (tmp_path / "ratings.csv").rename(tmp_path / "Ratings.CSV")
    assert movielens.load(tmp_path).labels.tolist() == EXPECTED["labels"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["Movies.csv", "MOVIES.csv"], "both MOVIES.csv and Movies.csv could be movies.csv"),
        (["u.data", "u.item"], "u.data is from a MovieLens older than 20M"),
        (["movies.dat", "ratings.dat"], "ratings.dat is from a MovieLens older than 20M"),
        (["notes.txt", "ml-25m/movies.csv"], "no movies.csv here; did you mean .*/ml-25m"),
    ],
)
def test_a_folder_without_the_files_is_explained(files, message, tmp_path):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match=message):
        movielens.load(tmp_path)


def test_a_file_over_the_size_limit_is_refused(tmp_path):
    load(tmp_path)
    os.truncate(tmp_path / "ratings.csv", csv_columns.MAX_BYTES + 1)
    with pytest.raises(ValueError, match=r"ratings\.csv: .* over the limit of 2 GiB"):
        movielens.load(tmp_path)


def test_the_public_data_set_has_its_published_counts():
    clicks = movielens.load(helpers.public_data("ml-latest-small"))
    assert (len(clicks), len(set(clicks.users))) == (100_836, 610)
    assert len(set(clicks.tags.flat_values.numpy())) == 19
