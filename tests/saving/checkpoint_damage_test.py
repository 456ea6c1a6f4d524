"""Checkpoints under crashes, full disks and damaged files."""

import json
import re
import shutil
import struct
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import file_size_limit, rows, run_python, sgd_layer, step
from tests.models import THRESHOLDS, click_model, model_state, train
from tests.mpi import mpirun
from tests.saving import kill_saves


@pytest.fixture
def saved(tmp_path):
    """A full checkpoint and a delta, and a check that restoring them fails and changes nothing."""
    model = click_model(0, THRESHOLDS)
    for number in range(3):
        train(model, [number])
        if number < 2:
            mxrec.save_checkpoint(model, tmp_path, delta=True)
    before = model_state(model)

    def refused(path, message=""):
        with pytest.raises(tf.errors.DataLossError, match=re.escape(str(path)) + ".*" + message):
            mxrec.restore_checkpoint(model, tmp_path)
        np.testing.assert_equal(model_state(model), before)

    return sorted(tmp_path.glob("*/*")), refused


def test_any_missing_cut_or_lengthened_file_is_named(saved):
    paths, refused = saved
    assert len(paths) == 8
    for path in paths:
        sound = path.read_bytes()
        for data in (b"", sound[: len(sound) // 2], sound[:-2], sound + b"x"):
            path.write_bytes(data)
            refused(path)
        path.unlink()
        refused(path, "is missing")
        path.write_bytes(sound)


def means_the_same(text, other):
    """The last digit of a float, for one, can change without changing its value."""
    try:
        return json.loads(text) == json.loads(other)
    except ValueError:
        return False


def test_any_flipped_bit_is_named(saved):
    paths, refused = saved
    rng = np.random.default_rng(0)
    # The first is the base's dense weights, which the delta's replace unread.
    for path in paths[1:]:
        sound = path.read_bytes()
        for place in [0, 3, len(sound) - 2, *rng.integers(0, len(sound), 25)]:
            data = bytearray(sound)
            data[place] ^= 1 << rng.integers(8)
            path.write_bytes(data)
            if not (path.suffix == ".json" and means_the_same(data, sound)):
                refused(path)
        path.write_bytes(sound)


@pytest.mark.parametrize("shape", [[2**39, 2**39], [2**62], [-1], [1.5], "x", [10**6]])
def test_absurd_sizes_in_a_header(saved, shape):
    paths, refused = saved
    header = json.dumps({"keys": ["int64", shape]}).encode()
    start = struct.pack("<I", len(header)) + header
    paths[-1].write_bytes(start + paths[-1].read_bytes()[len(start) :])
    refused(paths[-1], "is damaged")


def test_a_sound_file_of_another_checkpoint_is_refused(saved):
    paths, refused = saved
    shutil.copyfile(paths[0], paths[4])
    refused(paths[4], "checksum")


def test_a_newer_format_asks_for_an_upgrade(saved):
    paths, refused = saved
    paths[5].write_text(json.dumps({"format": "mxrec checkpoint", "format_version": 4}))
    refused(paths[5], "version 4.*Upgrade mxrec")


def test_a_delta_whose_base_was_replaced_is_refused(saved, tmp_path):
    paths, refused = saved
    other = mxrec.save_checkpoint(click_model(0, THRESHOLDS), tmp_path / "other")
    shutil.copytree(other, paths[0].parent, dirs_exist_ok=True)
    refused(paths[0].parent, "is not the one")


def test_an_unfinished_save_is_passed_over_and_then_cleared_away(tmp_path):
    layer, other = sgd_layer(), sgd_layer()
    for _ in range(2):
        step(layer, lambda: layer([1]))
        folder = Path(mxrec.save_checkpoint(layer, tmp_path))
    (folder / "manifest.json").rename(folder / "unfinished")
    mxrec.restore_checkpoint(other, tmp_path)
    assert rows(other) == {1: [-1]}
    shutil.rmtree(tmp_path / "checkpoint-000001")
    with pytest.raises(tf.errors.DataLossError, match="never finished"):
        mxrec.restore_checkpoint(other, tmp_path)
    mxrec.save_checkpoint(layer, tmp_path)
    assert [path.name for path in tmp_path.glob("*/manifest.json")] == ["manifest.json"]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("room", [100, 150_000])
def test_a_full_disk_leaves_earlier_checkpoints_whole_and_loses_no_change(tmp_path, room):
    layer, other = sgd_layer(16), sgd_layer(16)
    step(layer, lambda: layer([1]))
    mxrec.save_checkpoint(layer, tmp_path)
    step(layer, lambda: layer(np.arange(3000)))
    with (
        file_size_limit(room),
        pytest.raises(tf.errors.ResourceExhaustedError, match="checkpoint-"),
    ):
        mxrec.save_checkpoint(layer, tmp_path, delta=True, max_to_keep=1)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000001"]
    mxrec.restore_checkpoint(other, tmp_path)
    assert rows(other) == {1: [-1] * 16}
    mxrec.save_checkpoint(layer, tmp_path, delta=True)
    mxrec.restore_checkpoint(other, tmp_path)
    assert rows(other) == rows(layer)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("keys", [3, 80_000], ids=["small", "large"])
@pytest.mark.parametrize("name", ["table-0-shard-0.bin", "dense.bin", "manifest.json"])
def test_deltas_after_a_flipped_bit_all_restore(tmp_path, keys, name):
    layer, other = (
        keras.Sequential([keras.Input((), dtype="int64"), sgd_layer(64), keras.layers.Dense(1)])
        for _ in range(2)
    )
    table = layer.layers[0].table
    table.assign(np.arange(keys), np.ones((keys, 64)))
    for _ in range(3):
        folder = mxrec.save_checkpoint(layer, tmp_path)
    flip_a_bit(Path(folder, name))
    with pytest.warns(UserWarning, match=f"000003/{name} is damaged.*is a full one"):
        folders = [mxrec.save_checkpoint(layer, tmp_path, delta=True)]
    for number in range(9):
        table.assign([-1 - number], np.ones((1, 64)))
        folders.append(mxrec.save_checkpoint(layer, tmp_path, delta=True))
    for number in (0, 9) if keys > 3 else range(10):
        mxrec.restore_checkpoint(other, folders[number])
        assert other.layers[0].table.size() == keys + number


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_a_delta_reads_a_large_base_only_if_it_changed_or_replaces_another(tmp_path):
    def reads_the_base():
        before = bytes_read()
        mxrec.save_checkpoint(layer, tmp_path, delta=True, max_to_keep=2)
        return bytes_read() - before > 10_000_000

    layer = sgd_layer(64)
    layer.table.assign(np.arange(80_000), np.ones((80_000, 64)))
    for _ in range(2):
        base = Path(mxrec.save_checkpoint(layer, tmp_path))
    assert [reads_the_base() for _ in range(3)] == [True, False, False]
    flip_a_bit(base / "table-0-shard-0.bin")
    with pytest.warns(UserWarning, match="is a full one"):
        mxrec.save_checkpoint(layer, tmp_path, delta=True)
    mxrec.restore_checkpoint(layer, tmp_path)
    assert layer.table.size() == 80_000


def test_what_an_unreadable_manifest_may_build_on_stays(tmp_path):
    layer = sgd_layer()
    for delta in (False, False, True):
        step(layer, lambda: layer([1]))
        manifest = Path(mxrec.save_checkpoint(layer, tmp_path, delta=delta), "manifest.json")
    sound = manifest.read_bytes()
    manifest.write_text("{")
    mxrec.save_checkpoint(layer, tmp_path, max_to_keep=1)
    manifest.write_bytes(sound)
    assert mxrec.restore_checkpoint(layer, manifest.parent) == 3
    assert not (tmp_path / "checkpoint-000001").exists()


@pytest.mark.slow
def test_the_newest_complete_checkpoint_survives_kill_9(tmp_path):
    code = """
        import sys
        from tests.saving import kill_saves
        print(kill_saves.run(sys.argv[1], kills=6)["restored"])
    """
    assert run_python(code, tmp_path).stdout == "6\n"


@pytest.mark.slow
def test_it_survives_the_death_of_a_rank_amid_a_background_save(tmp_path):
    code = """
        import os, sys, threading, time, types, mxrec
        from tests.saving import kill_saves
        def die():
            while not saved.value:
                time.sleep(0.01)
            time.sleep(0.2)
            print(saved.value, flush=True)
            os.kill(os.getpid(), 9)
        saved = types.SimpleNamespace(value=0)
        if mxrec.distributed.rank_and_size()[0] == int(sys.argv[2]):
            threading.Thread(target=die, daemon=True).start()
        kill_saves.keep_fitting(sys.argv[1], saved)
    """
    for rank in 0, 1:
        reported = int(mpirun(2, code, tmp_path, rank, check=False).stdout)
        assert kill_saves.restored_step(tmp_path) >= reported
