"""save_checkpoint and restore_checkpoint."""

import inspect
import json
import pickle
import shutil
import textwrap
from pathlib import Path

import fsspec
import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec._cli.main import main
from mxrec._keras.saving import staging
from tests.helpers import (
    assert_close,
    numbered_layer,
    on_disk,
    rows,
    run_python,
    sgd_layer,
    step,
    whole_state,
)
from tests.models import THRESHOLDS, click_model, model_state, train
from tests.mpi import mpirun


def numbers(directory):
    return sorted(int(path.name.split("-")[1]) for path in directory.iterdir())


def size(folder):
    return sum(path.stat().st_size for path in Path(folder).iterdir())


def is_delta(folder):
    return json.loads(Path(folder, "manifest.json").read_text())["parent"] is not None


def restored(directory, **arguments):
    layer = sgd_layer()
    mxrec.restore_checkpoint(layer, directory, **arguments)
    return rows(layer)


@pytest.mark.slow
def test_resuming_in_a_new_process_equals_never_stopping(tmp_path):
    expected = []
    for accumulation in (None, 3):
        model = click_model(1, THRESHOLDS, gradient_accumulation_steps=accumulation)
        model.get_layer("users").table.optimizer.learning_rate = 0.02
        for part in (range(2), range(2, 6), range(6, 10)):
            train(model, part)
            folder = mxrec.save_checkpoint(model, tmp_path / str(accumulation), delta=True)
        assert is_delta(folder)
        train(model, range(10, 15))
        expected.append(model_state(model))
    code = """
        import pathlib, pickle, sys, mxrec
        from tests.models import THRESHOLDS, click_model, model_state, train
        folder, states = pathlib.Path(sys.argv[1]), []
        for accumulation in (None, 3):
            model = click_model(2, THRESHOLDS, gradient_accumulation_steps=accumulation)
            mxrec.restore_checkpoint(model, folder / str(accumulation))
            train(model, range(10, 15))
            states.append(model_state(model))
        (folder / "states").write_bytes(pickle.dumps(states))
    """
    run_python(code, tmp_path)
    np.testing.assert_equal(pickle.loads((tmp_path / "states").read_bytes()), expected)


@pytest.mark.parametrize("disk", [False, True])
def test_a_table_of_many_pieces_and_a_delta_in_proportion(tmp_path, disk):
    mode = on_disk(tmp_path, 5000) if disk else {}
    layer, other = (sgd_layer(64, optimizer="adagrad", **mode) for _ in range(2))
    keys = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 50_000)
    layer.table.assign(keys, np.arange(64 * len(keys)).reshape(-1, 64))
    full = mxrec.save_checkpoint(layer, tmp_path / "c")
    step(layer, lambda: layer(keys[::100]))
    delta = mxrec.save_checkpoint(layer, tmp_path / "c", delta=True)
    assert size(full) > 50_000 * 520
    assert 500 * 520 < size(delta) < 500 * 520 + 2000
    mxrec.restore_checkpoint(other, tmp_path / "c")
    np.testing.assert_equal(whole_state(other), whole_state(layer))


def test_deltas_carry_evictions_even_into_a_table_with_no_room_to_spare(tmp_path):
    layer, other = (sgd_layer(eviction_threshold=1, device_vocabulary_size=2) for _ in range(2))
    step(layer, lambda: layer([1, 2]))
    mxrec.save_checkpoint(layer, tmp_path)
    step(layer, lambda: layer([2]))
    layer.table.evict()
    step(layer, lambda: layer([3]))
    assert is_delta(mxrec.save_checkpoint(layer, tmp_path, delta=True))
    assert mxrec.restore_checkpoint(other, tmp_path) == 3
    assert rows(other) == {2: [-2], 3: [-1]}


@pytest.mark.parametrize("disk", [False, True])
def test_a_base_over_the_cap_restores_if_its_delta_makes_room(tmp_path, disk):
    layer = numbered_layer(range(1000))
    mxrec.save_checkpoint(layer, tmp_path / "c")
    layer.table.remove(np.arange(400))
    assert is_delta(mxrec.save_checkpoint(layer, tmp_path / "c", delta=True))
    cap = on_disk(tmp_path, 100, 700) if disk else {"device_vocabulary_size": 800}
    other = sgd_layer(2, **cap)
    mxrec.restore_checkpoint(other, tmp_path / "c")
    np.testing.assert_equal(whole_state(other), whole_state(layer))
    with pytest.raises(tf.errors.ResourceExhaustedError, match="is full"):
        mxrec.restore_checkpoint(sgd_layer(2, device_vocabulary_size=599), tmp_path / "c")


@pytest.mark.parametrize("most_removals", [staging.MOST_REMOVALS, 40])
def test_any_chain_restores_under_a_cap_of_its_last_size(tmp_path, monkeypatch, most_removals):
    monkeypatch.setattr(staging, "MOST_REMOVALS", most_removals)
    options = {"optimizer": "adagrad", "access_threshold": 2, "eviction_threshold": 2}
    layer, rng = sgd_layer(**options), np.random.default_rng(0)
    keys = np.append(rng.integers(-(2**63), 2**63 - 1, 200), [-(2**63), 2**63 - 1])
    for number, count in enumerate([600, 100, 900, 50, 30, 400, 20]):
        layer.table.remove(rng.choice(keys, 20))
        layer.table.evict()
        step(layer, lambda count=count: layer(rng.choice(keys, count)))
        assert is_delta(mxrec.save_checkpoint(layer, tmp_path, delta=True)) == (number > 0)
        other = sgd_layer(**options, device_vocabulary_size=int(layer.table.size()))
        mxrec.restore_checkpoint(other, tmp_path)
        np.testing.assert_equal(whole_state(other), whole_state(layer))


@pytest.mark.slow
def test_a_chain_restores_under_a_cap_on_another_number_of_ranks(tmp_path):
    def thin_out(layer, directory):
        layer.table.assign(np.arange(1000), np.arange(1000)[:, None])
        mxrec.save_checkpoint(layer, directory)
        layer.table.remove(np.arange(400))
        mxrec.save_checkpoint(layer, directory, delta=True)

    thin_out(sgd_layer(name="t"), tmp_path / "one")
    code = f"""
        import sys, numpy as np, mxrec
        from tests.helpers import sgd_layer
        {textwrap.indent(inspect.getsource(thin_out), "    ").strip()}
        capped = sgd_layer(name="t", device_vocabulary_size=800)
        thin_out(sgd_layer(name="t"), sys.argv[1] + "/two")
        for name in ("/one", "/two"):
            mxrec.restore_checkpoint(capped, sys.argv[1] + name)
            found = capped.table.lookup(np.arange(1000)).numpy().ravel().tolist()
            assert found == [0] * 400 + list(range(400, 1000))
    """
    mpirun(2, code, tmp_path)
    capped = sgd_layer(name="t", device_vocabulary_size=600)
    mxrec.restore_checkpoint(capped, tmp_path / "two")
    assert is_delta(tmp_path / "two" / "checkpoint-000002")
    assert rows(capped) == {key: [key] for key in range(400, 1000)}


def test_the_folder_that_a_save_returns_restores_that_checkpoint(tmp_path, monkeypatch):
    layer, folders = sgd_layer(), []
    for _ in range(3):
        step(layer, lambda: layer([1]))
        folders.append(mxrec.save_checkpoint(layer, tmp_path / "all", delta=True))
    assert [restored(folder) for folder in folders] == [{1: [-1]}, {1: [-2]}, {1: [-3]}]
    (tmp_path / "best").symlink_to(folders[1])
    shutil.copytree(folders[0], tmp_path / "copy")
    assert (restored(tmp_path / "best"), restored(tmp_path / "copy")) == ({1: [-2]}, {1: [-1]})
    monkeypatch.chdir(tmp_path / "all")
    assert restored("checkpoint-000002/", step=2) == {1: [-2]}
    with pytest.raises(tf.errors.NotFoundError, match=r"step 3.*\[2\]"):
        restored(folders[1], step=3)


def test_a_delta_follows_only_the_checkpoint_that_the_table_last_met(tmp_path):
    def save(directory="a"):
        step(layer, lambda: layer([layer.table.size()]))
        folder = mxrec.save_checkpoint(layer, tmp_path / directory, delta=True, max_to_keep=None)
        assert restored(tmp_path / directory) == rows(layer)
        return is_delta(folder)

    layer = sgd_layer()
    assert [save(), save(), save("b"), save(), save()] == [False, True, False, False, True]
    mxrec.restore_checkpoint(layer, tmp_path / "a")
    assert save()
    mxrec.restore_checkpoint(layer, tmp_path / "a", step=1)
    assert not save()
    layer.set_weights(layer.get_weights())
    assert not save()
    (tmp_path / "a" / "checkpoint-000007" / "table-0-shard-0.bin").unlink()
    with pytest.warns(UserWarning, match="is missing. This save is a full one"):
        assert not save()


def test_retention_keeps_the_newest_and_what_they_build_on(tmp_path):
    layer, kept = sgd_layer(), []
    (tmp_path / "notes-0").write_text("not a checkpoint")
    for delta in (False, False, True, True, False, True):
        mxrec.save_checkpoint(layer, tmp_path, delta=delta, max_to_keep=2)
        kept.append(numbers(tmp_path))
    assert kept == [[0, 1], [0, 1, 2], [0, 2, 3], [0, 2, 3, 4], [0, 2, 3, 4, 5], [0, 5, 6]]


def test_a_chain_of_deltas_is_bounded(tmp_path):
    layer = sgd_layer()
    kinds = [
        is_delta(mxrec.save_checkpoint(layer, tmp_path, delta=True, max_to_keep=1))
        for _ in range(66)
    ]
    assert kinds == [False, *[True] * 64, False]
    assert numbers(tmp_path) == [66]


def test_step_chooses_a_checkpoint(tmp_path):
    layer = sgd_layer()
    with pytest.raises(tf.errors.NotFoundError, match="holds no checkpoint"):
        restored(tmp_path / "absent")
    for _ in range(3):
        step(layer, lambda: layer([1]))
        mxrec.save_checkpoint(layer, tmp_path, delta=True)
    assert (restored(tmp_path, step=2), restored(tmp_path)) == ({1: [-2]}, {1: [-3]})
    with pytest.raises(tf.errors.NotFoundError, match=r"step 7.*\[1, 2, 3\]"):
        restored(tmp_path, step=7)


def test_a_warm_start_takes_only_the_named_tables(tmp_path):
    source, target = click_model(1), click_model(2)
    train(source, range(2))
    train(target, range(5, 7))
    mxrec.save_checkpoint(source, tmp_path)
    expected = model_state(target)
    expected["tables"][1] = model_state(source)["tables"][1]
    mxrec.restore_checkpoint(target, tmp_path, tables=["tags"])
    np.testing.assert_equal(model_state(target), expected)
    alone = mxrec.SparseEmbedding(4, name="users")
    mxrec.restore_checkpoint(alone, tmp_path, tables=["users"])
    assert rows(alone) == rows(source.get_layer("users"))


def holding(*layers, units=1):
    ids = keras.Input((), dtype="int64")
    joined = keras.ops.concatenate([layer(ids) for layer in layers], -1)
    return keras.Model(ids, keras.layers.Dense(units)(joined))


def test_tables_are_found_by_name_and_unnamed_ones_by_order(tmp_path):
    saved = [
        sgd_layer(name="a"),
        sgd_layer(),
        sgd_layer(name="b"),
        sgd_layer(),
        sgd_layer(is_save=False),
    ]
    for i, layer in enumerate(saved):
        layer.table.assign([i], [[1]])
    mxrec.save_checkpoint(holding(*saved), tmp_path)
    own = [
        sgd_layer(name="b"),
        sgd_layer(name="a"),
        sgd_layer(),
        sgd_layer(),
        sgd_layer(is_save=False),
    ]
    mxrec.restore_checkpoint(holding(*own), tmp_path)
    assert [list(rows(layer)) for layer in own] == [[2], [0], [1], [3], []]


@pytest.mark.parametrize(
    ("second", "units", "arguments", "error", "message"),
    [
        ({"dim": 2}, 1, {"tables": ["a", "b"]}, ValueError, "'b' has dim=2"),
        ({"name": "c"}, 1, {}, ValueError, "model has: table 'c'.*checkpoint has: table 'b'"),
        ({"name": "c"}, 1, {"tables": ["c"]}, ValueError, "checkpoint has no table 'c'"),
        ({}, 1, {"tables": ["c"]}, ValueError, r"model has no table \['c'\]"),
        ({}, 1, {"tables": "a"}, TypeError, "list of table names"),
        ({}, 2, {}, ValueError, r"kernel' has shape \(2, 2\)"),
        ({"device_vocabulary_size": 1}, 1, {}, tf.errors.ResourceExhaustedError, "'b' is full"),
        ({"padding_idx": 1}, 1, {}, tf.errors.InvalidArgumentError, "padding_idx"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(
    tmp_path, second, units, arguments, error, message
):
    saved = holding(sgd_layer(name="a"), sgd_layer(name="b"))
    step(saved, lambda: saved(np.array([1, 2])))
    mxrec.save_checkpoint(saved, tmp_path)
    first = sgd_layer(name="a")
    first.table.assign([9], [[9]])
    model = holding(first, sgd_layer(**{"name": "b", **second}), units=units)
    kernel = model.layers[-1].kernel.numpy()
    with pytest.raises(error, match=message):
        mxrec.restore_checkpoint(model, tmp_path, **arguments)
    assert rows(first) == {9: [9]}
    assert_close(model.layers[-1].kernel.numpy(), kernel, 0)


def test_another_dense_optimizer_names_the_way_out(tmp_path):
    model = click_model()
    train(model, [0])
    mxrec.save_checkpoint(model, tmp_path)
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="restore before you compile"):
        mxrec.restore_checkpoint(model, tmp_path)


def test_every_kind_of_dense_variable_is_kept(tmp_path):
    def build():
        layers = keras.layers.Dense(2, dtype="bfloat16"), keras.layers.BatchNormalization()
        return keras.Sequential([keras.Input((2,)), *layers, keras.layers.Dropout(0.5)])

    saved, other = build(), build()
    saved(np.ones((3, 2)), training=True)
    mxrec.save_checkpoint(saved, tmp_path)
    mxrec.restore_checkpoint(other, tmp_path)
    for ours, theirs in zip(other.variables, saved.variables, strict=True):
        assert_close(ours.numpy(), theirs.numpy(), 0)


def test_paths_go_through_tensorflows_file_systems():
    layer = sgd_layer()
    for _ in range(3):
        step(layer, lambda: layer([1]))
        folder = mxrec.save_checkpoint(layer, "ram://checkpoints/", max_to_keep=1)
    assert restored("ram://checkpoints") == restored(folder) == {1: [-3]}
    assert tf.io.gfile.listdir("ram://checkpoints") == ["checkpoint-000003"]
    with pytest.raises(tf.errors.NotFoundError, match="holds no checkpoint"):
        restored("ram://check")
    with pytest.raises(ValueError, match=r"no file system for 'nowhere://.*fsspec"):
        mxrec.save_checkpoint(layer, "nowhere://place/checkpoints")


def test_other_paths_go_through_fsspec():
    layer = sgd_layer()
    for delta in False, False, True:
        step(layer, lambda: layer([1]))
        mxrec.save_checkpoint(layer, "memory://runs/first", delta=delta, max_to_keep=1)
    assert restored("memory://runs/first") == {1: [-3]}
    assert len(fsspec.filesystem("memory").ls("/runs/first")) == 2


def test_inspect_lists_and_verifies(tmp_path, capsys):
    model = click_model(0, THRESHOLDS)
    for part in (range(3), range(3, 4)):
        train(model, part)
        folder = mxrec.save_checkpoint(model, tmp_path, delta=True)
    assert main(["inspect", str(tmp_path)]) == 0
    output, errors = capsys.readouterr()
    assert "checkpoint-000002: step 4, a delta after checkpoint-000001" in output and not errors
    stats = model.get_layer("tags").table.stats()
    counts = (str(stats[name]) for name in ("steps", "keys", "pending_keys"))
    assert output.split()[-8:-1] == ["tags", "3", "rowwise_adagrad", *counts, "1"]

    base = tmp_path / "checkpoint-000001" / "dense.bin"
    base.write_bytes(base.read_bytes()[:-1] + bytes([base.read_bytes()[-1] ^ 1]))
    assert main(["inspect", str(folder)]) == 1
    assert capsys.readouterr().err == f"mxrec inspect: {base} is damaged: its checksum is wrong.\n"
    assert main(["inspect", str(tmp_path / "absent")]) == 1
    assert capsys.readouterr().err.count("\n") == 1


def test_a_normalization_layer_uses_its_restored_statistics(tmp_path):
    saved, other = (
        keras.Sequential([keras.Input((1,)), keras.layers.Normalization()]) for _ in range(2)
    )
    data = np.array([[10.0], [14.0]])
    saved.layers[0].adapt(data)
    mxrec.save_checkpoint(saved, tmp_path)
    assert_close(other.predict(data, verbose=0), data)
    mxrec.restore_checkpoint(other, tmp_path)
    assert_close(other.predict(data, verbose=0), [[-1], [1]])
