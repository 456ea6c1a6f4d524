"""`dump` and `diff`, against the tables that were saved."""

import csv
import json

import numpy as np
import pyarrow.parquet
import pytest

import mxrec
from mxrec import checkpoints
from mxrec._checkpoint import files
from mxrec._checkpoint.tools import rows as stored_rows
from mxrec._cli.main import main
from tests.checkpoints.histories import OPTIONS, history, ids_of, restored
from tests.helpers import FIXTURES, rows, sgd_layer
from tests.helpers import step as take_step


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(stored_rows, "BUCKET_BYTES", 500)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *lines = csv.reader(file)
    forms = {"key": int, "row": lambda x: np.float32(json.loads(x)), "score": float, "string": str}
    return {name: [forms[name](line[i]) for line in lines] for i, name in enumerate(header)}


READERS = {
    "parquet": lambda path: pyarrow.parquet.read_table(path).to_pydict(),
    "CSV": read_csv,
    "npz": lambda path: dict(np.load(path)),
    "npy": lambda path: {name: np.load(path)[name] for name in np.load(path).dtype.names},
}


@pytest.mark.parametrize("kind", OPTIONS)
def test_each_format_has_the_rows_of_each_step(tmp_path, kind):
    _, states = history(tmp_path / "saved", kind)
    for step in states:
        layer = restored(tmp_path / "saved", kind, step=step)
        for ending, read in READERS.items():
            path = tmp_path / f"rows.{ending}"
            done = checkpoints.dump(tmp_path / "saved", "users", step=step, output=path)
            found = read(path)
            keys, values = list(map(int, found.pop("key"))), np.array(found.pop("row")).tolist()
            assert (done.step, done.rows) == (step, len(rows(layer))) == (step, len(keys))
            assert dict(zip(keys, values, strict=True)) == rows(layer)
            if kind == "strings":
                assert layer.table.lookup(list(found.pop("string"))).numpy().tolist() == values
            if "when_full" in OPTIONS[kind]:
                assert list(found.pop("score")) == layer.table.usage(keys).numpy().tolist()
            assert not found


@pytest.mark.parametrize("ending", READERS)
def test_an_empty_table_gives_an_empty_file(tmp_path, ending):
    mxrec.save_checkpoint(sgd_layer(name="users", keep_strings=True), tmp_path)
    checkpoints.dump(tmp_path, "users", output=tmp_path / f"rows.{ending}")
    found = READERS[ending](tmp_path / f"rows.{ending}")
    assert {name: len(column) for name, column in found.items()} == {
        "key": 0,
        "row": 0,
        "string": 0,
    }


def test_a_dumped_string_stays_text_in_a_spreadsheet(tmp_path):
    risky = ["=1+1", "+1", "-1", "@a", "\t=1", "007", "1E5", "TRUE", "Mar-1", " =1", "'a", ""]
    plain, layer = ["ann", 'a",=1', "Émile", "maria"], sgd_layer(name="users", keep_strings=True)
    layer.table.assign(risky + plain, np.ones((16, 1)))
    mxrec.save_checkpoint(layer, tmp_path / "saved")
    checkpoints.dump(tmp_path / "saved", "users", output=tmp_path / "rows.csv")
    assert read_csv(tmp_path / "rows.csv")["string"] == [f"'{x}" for x in risky] + plain
    assert (
        checkpoints.erase(tmp_path / "saved", "users", keys_file=tmp_path / "rows.csv").found == 16
    )


def test_the_command_shows_chosen_keys_and_names_those_it_lacks(tmp_path, capsys):
    layer = sgd_layer(2, name="users", keep_strings=True)
    layer.table.assign(["a\x1b", "12", "c"], [[1, 2], [3, 0.5], [5, 6]])
    mxrec.save_checkpoint(layer, tmp_path)
    assert main(["dump", str(tmp_path), "--table", "users", "--key", "12", "a\x1b", "-4"]) == 0
    output, errors = capsys.readouterr()
    lines = [line.split("\t")[1:] for line in output.splitlines()]
    assert lines == [["row", "string"], ["[1, 2]", "'a\\x1b'"], ["[3, 0.5]", "'12'"]]
    assert errors == "Keys without a row: 1, ['-4']\n"


def test_a_dump_that_fails_leaves_the_earlier_file(tmp_path):
    history(tmp_path / "saved", "plain", deltas=[False])
    (output := tmp_path / "rows.parquet").write_text("earlier")
    shard = tmp_path / "saved/checkpoint-000001/table-0-shard-0.bin"
    shard.write_bytes(shard.read_bytes()[:-1] + bytes([shard.read_bytes()[-1] ^ 1]))
    with pytest.raises(mxrec.errors.DataLossError):
        checkpoints.dump(tmp_path / "saved", "users", output=output)
    assert output.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("dump --table items", "has no table ['items']. It has ['users']"),
        ("dump --table users --step 9", "It has the steps [2]"),
        ("dump --table users --output rows.xlsx", "must end in one of"),
        ("diff 2 9", "no checkpoint of step 9"),
        ("erase --table items --key 1", "has no table 'items'. It has ['users']"),
        ("erase --table users --keys-file absent.csv", "There is no file"),
        ("rollback --step 9", "no checkpoint of step 9"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, capsys, command, cause):
    history(tmp_path, "plain", deltas=[False])
    name, *flags = command.split()
    assert main([name, str(tmp_path), *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize("kind", ["plain", "bfloat16", "strings", "lfu"])
def test_diff_agrees_with_numpy_for_any_two_steps(tmp_path, kind):
    steps = list(history(tmp_path, kind)[1])
    tables = {step: rows(restored(tmp_path, kind, step=step)) for step in steps}
    for a, b in np.random.default_rng(0).choice(steps, (12, 2)).tolist():
        [found], old, new = checkpoints.diff(tmp_path, a, b), tables[a], tables[b]
        distances = {k: np.linalg.norm(np.subtract(old[k], new[k])) for k in old.keys() & new}
        moved = sorted((-distance, key) for key, distance in distances.items() if distance)
        assert (found.added, found.removed) == (len(new.keys() - old), len(old.keys() - new))
        assert (found.changed, found.unchanged) == (len(moved), len(distances) - len(moved))
        assert [move.key for move in found.moved_most] == [key for _, key in moved[:10]]
        assert all(move.distance == pytest.approx(distances[move.key]) for move in found.moved_most)
        assert found.mean_distance * len(moved) == pytest.approx(sum(distances.values()))
        assert found.max_distance == pytest.approx(max(distances.values()))
        for move in found.moved_most:
            assert (
                (move.string in ids_of(kind, range(40))) if kind == "strings" else not move.string
            )


def test_the_diff_command_prints_a_table_or_json(tmp_path, capsys):
    history(tmp_path, "plain")
    [found] = checkpoints.diff(tmp_path, 2, 6)
    assert main(["diff", str(tmp_path), "2", "6", "--json"]) == 0
    [table] = json.loads(capsys.readouterr().out)["tables"]
    assert (table["added"], table["moved_most"][0]["key"]) == (found.added, found.moved_most[0].key)
    assert main(["diff", str(tmp_path), "2", "6"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[:4] == ["users", *map(str, (found.added, found.removed, found.changed))]


@pytest.mark.parametrize("folder", ["format_1/checkpoints", "format_2", "release_0_2/shards"])
def test_released_checkpoints_are_dumped_as_they_are_read(tmp_path, folder):
    expected = {}
    for batch in mxrec.read_changes(FIXTURES / folder):
        pairs = zip(batch.keys.tolist(), batch.rows.tolist(), strict=True)
        expected.setdefault(batch.table, {}).update(pairs)
    for table, table_rows in expected.items():
        checkpoints.dump(FIXTURES / folder, table, output=tmp_path / "rows.npy")
        found = np.load(tmp_path / "rows.npy")
        assert dict(zip(found["key"].tolist(), found["row"].tolist(), strict=True)) == table_rows


def test_a_row_that_is_not_finite_has_moved_most(tmp_path):
    layer = sgd_layer(name="users")
    for values in [[0], [0]], [[1], [np.nan]]:
        take_step(layer, lambda: 0 * layer([1]))
        layer.table.assign([1, 2], values)
        mxrec.save_checkpoint(layer, tmp_path)
    assert [move.key for move in checkpoints.diff(tmp_path, 1, 2)[0].moved_most] == [2, 1]


@pytest.mark.parametrize("scheme", ["ram", "memory"])
@pytest.mark.parametrize("ending", READERS)
def test_a_remote_directory_is_dumped_to_a_remote_file(tmp_path, scheme, ending):
    layer, _ = history(place := f"{scheme}://dumped-{ending}", "plain", deltas=[False, True])
    checkpoints.dump(place, "users", output=f"{place}/rows.{ending}")
    with files.reading(f"{place}/rows.{ending}") as file:
        (copy := tmp_path / f"rows.{ending}").write_bytes(file.read())
    assert sorted(READERS[ending](copy)["key"]) == sorted(rows(layer))
