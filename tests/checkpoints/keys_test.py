"""Keys as users give them, and the hashes that find their rows."""

import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec import checkpoints
from mxrec._checkpoint.tools import hashes, keys_file
from mxrec._cli.main import main
from mxrec._tf.library import ops
from tests.helpers import rows, sgd_layer

BIG = 4611686018427387905


def test_a_string_gets_the_key_that_tensorflow_gives_it():
    rng = np.random.default_rng(0)
    strings = [rng.bytes(size) for size in range(300) for _ in range(3)]
    expected = tf.strings.to_hash_bucket_fast(strings, 2**63 - 1).numpy().tolist()
    assert list(map(hashes.key_of, strings)) == expected


@pytest.mark.parametrize("shards", [1, 2, 7, 1000])
def test_a_key_gets_the_shard_that_the_ops_give_it(shards):
    keys = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 1000)
    assert (
        hashes.owners(keys, shards).tolist() == ops.mxrec_key_owners(keys, shards).numpy().tolist()
    )


def saved(folder, keys, **arguments):
    layer = sgd_layer(name="users", **arguments)
    for each in keys:
        layer.table.assign([each], [[1]])
    mxrec.save_checkpoint(layer, folder / "saved")
    return layer


def erase_file(folder, data):
    (folder / "keys.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    return checkpoints.erase(folder / "saved", "users", keys_file=folder / "keys.csv")


@pytest.mark.parametrize(
    "text",
    [
        f"7\n-3\n{BIG}",
        f"\ufeffuser_id\r\n7\r\n\r\n-3\r\n{BIG}\r\n\r\n",
        f"KEY\r7\r-3\r{BIG}\r",
        f"To erase, March\n\nCustomer number\n 7 \n-3\n'{BIG}\n",
        f'7,,\n,,\n"-3",,\n{BIG},,\n7,,\n',
        f"7;\n;\n-3.0;\n{BIG};\n",
        f"Requests;;\nDate;User ID;Note\n1.3.;7;a, b\n;;\n2.3.;-3;\n3.3.;{BIG};c\n",
        f"item_id\tuser_id\n8\t7\n8\t-3\n8\t{BIG}\n",
        f'0\n\u200e7\n="-3"\n{BIG}\n',
        f"7\n{2**64 - 3}\n{BIG}",
    ],
)
def test_a_file_as_people_save_it_erases_what_a_clean_one_does(tmp_path, text):
    layer = saved(tmp_path, [7, -3, 8, BIG, BIG - 1])
    done = erase_file(tmp_path, text)
    mxrec.restore_checkpoint(layer, tmp_path / "saved")
    assert (done.found, done.missing, set(rows(layer))) == (3, [], {8, BIG - 1})


@pytest.mark.parametrize("header", ["", "id\n", "Users\n"])
def test_strings_in_a_file_find_their_rows(tmp_path, header):
    layer = saved(tmp_path, ["david", "007", "7", "Lee, Zoë", "=x"], keep_strings=True)
    done = erase_file(tmp_path, header + 'david\n007\n"Lee, Zoë"\n\'=x\nnobody\n')
    mxrec.restore_checkpoint(layer, tmp_path / "saved")
    assert (done.found, done.missing) == (4, ["nobody"])
    assert layer.table.export(strings=True)[0].numpy().tolist() == [b"7"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("id\n7\n4.6E+18\n", "spreadsheet.*rounded"),
        ("4,61169E+18\n7\n", "spreadsheet.*rounded"),
        ("user_id;note\n4,6E+18;x\n", "spreadsheet.*rounded"),
        (f"{BIG}.0\n", "rounded"),
        ("7,8\n", "line 1 has more than one value"),
        ("7 8\n9\n", "line 1 has more than one value"),
        ("7,8\n9\n", "line 1 has more than one value"),
        ("user_id\n4.6E18\n7\n", "rounded"),
        ("request_id,customer\n7,9\n", "Name that one `key`"),
        ("Key,user_id\n7,9\n", "Name that one `key`"),
        ("0\n7\n", "looks like the file's header"),
        ("a_id,b_id\n7,8\n", "Name that one `key`"),
        ('a\n"b\nc\n', "unexpected end"),
        ("7\n".encode("utf-16"), "not UTF-8"),
        ("key\n\n", "Received: 0 keys"),
        ("id\n7\n", "looks like the file's header"),
        ("8\n", "more than one key"),
        ("7\n" * 100, "beyond the limit"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(keys_file, "MOST_BYTES", 100)
    layer = saved(tmp_path, [0, 7, 8, "8", "id"])
    before = rows(layer)
    with pytest.raises(ValueError, match=cause):
        erase_file(tmp_path, data)
    mxrec.save_checkpoint(layer, tmp_path / "saved")
    assert rows(layer) == before


def test_python_values_mean_only_themselves(tmp_path):
    layer = saved(tmp_path, [8, "8"])
    assert checkpoints.erase(tmp_path / "saved", "users", np.array(["8"])).found == 1
    mxrec.restore_checkpoint(layer, tmp_path / "saved")
    assert set(rows(layer)) == {8}
    for keys in "8", [8.0], [True]:
        with pytest.raises(TypeError):
            checkpoints.erase(tmp_path / "saved", "users", keys)


def test_the_command_refuses_a_rounded_id_in_one_line(tmp_path, capsys):
    saved(tmp_path, [7])
    assert main(["erase", str(tmp_path / "saved"), "--table", "users", "--key", "4.6E+18"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "spreadsheet" in line


@pytest.mark.parametrize("header", ["", "user_id\n"])
@pytest.mark.parametrize("odd", ["1,234", "502 # asked by mail"])
def test_a_line_that_is_no_key_is_reported_and_not_taken_for_a_title(tmp_path, header, odd):
    saved(tmp_path, [501, 502, 1234])
    done = erase_file(tmp_path, f'{header}"{odd}"\n501\n')
    assert (done.found, done.missing) == (1, [odd])
