"""Following a trainer: deltas into a live model, and `read_changes`."""

import shutil
import subprocess
import sys
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec._keras.saving import catching_up
from tests.helpers import assert_close, on_disk, process_environment, rows, sgd_layer, whole_state
from tests.saving import trainer as trainers
from tests.saving.trainer import new_model, tables, train

BOUNDED = {"host_vocabulary_size": 40, "when_full": "lfu"}
KINDS = {
    "plain": {},
    "admitting and evicting": {"access_threshold": 2, "eviction_threshold": 2},
    "bounded": BOUNDED,
    "narrow": {"row_dtype": "bfloat16"},
}


def save(model, folder, **arguments):
    return Path(
        mxrec.save_checkpoint(model, folder, **{"delta": True, "max_to_keep": None} | arguments)
    )


def change(model, rng):
    train(model, rng)
    for layer in tables(model):
        layer.table.remove(rng.integers(0, 100, 10))
        layer.table.evict()


def assert_same(server, trainer):
    for ours, theirs in zip(tables(server), tables(trainer), strict=True):
        np.testing.assert_equal(whole_state(ours), whole_state(theirs))
    np.testing.assert_equal(server.layers[-1].get_weights(), trainer.layers[-1].get_weights())


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def pair(tmp_path, rng):
    """A trainer, and a server that holds its first checkpoint."""
    trainer, server = new_model(), new_model()
    train(trainer, rng)
    save(trainer, tmp_path)
    mxrec.restore_checkpoint(server, tmp_path)
    return trainer, server


@pytest.mark.parametrize("kind", [*KINDS, "on disk"])
def test_a_server_needs_only_the_deltas_that_it_lacks(tmp_path, rng, kind):
    arguments = KINDS.get(kind, on_disk(tmp_path, 8))
    trainer, server, folder = new_model(**arguments), new_model(**arguments), tmp_path / "saves"
    for deltas in (1, 1, 3, 2):
        for _ in range(deltas):
            change(trainer, rng)
            newest = save(trainer, folder)
        # The server sees no checkpoint that it has had.
        inbox = tmp_path / "inbox"
        shutil.rmtree(inbox, ignore_errors=True)
        for each in sorted(folder.iterdir())[-deltas:]:
            shutil.copytree(each, inbox / each.name)
        for _ in range(2):
            assert mxrec.restore_checkpoint(server, inbox) == int(trainer.optimizer.iterations)
            assert_same(server, trainer)
    # It can take over from the trainer, and add to the chain.
    for model in (trainer, server):
        change(model, np.random.default_rng(1))
    assert_same(server, trainer)
    assert newest.name in (save(server, folder) / "manifest.json").read_text()
    mxrec.restore_checkpoint(fresh := new_model(**arguments), folder)
    assert_same(fresh, trainer)


@pytest.mark.parametrize("cause", ["assigned", "trained", "another chain", "an earlier step"])
def test_anything_else_is_restored_whole(tmp_path, pair, rng, cause):
    trainer, server = pair
    if cause == "assigned":
        tables(server)[1].table.assign([777], [[1, 1]])
    elif cause == "trained":
        train(server, np.random.default_rng(5))
    change(trainer, rng)
    folder = save(trainer, tmp_path, delta=cause != "another chain")
    if cause == "an earlier step":
        change(server, rng)
        save(server, tmp_path)
    mxrec.restore_checkpoint(server, folder)
    assert_same(server, trainer)


@pytest.mark.parametrize("damage", ["a byte", "a gap"])
def test_a_damaged_delta_changes_nothing(tmp_path, pair, rng, damage):
    trainer, server = pair
    mxrec.restore_checkpoint(before := new_model(), tmp_path)
    for _ in range(3):
        change(trainer, rng)
        save(trainer, tmp_path)
    path = tmp_path / "checkpoint-000003" / "table-1-shard-0.bin"
    sound = path.read_bytes()
    path.write_bytes(sound[:-9] + b"?" + sound[-8:]) if damage == "a byte" else path.unlink()
    with pytest.raises(tf.errors.DataLossError, match=path.name):
        mxrec.restore_checkpoint(server, tmp_path)
    assert_same(server, before)
    path.write_bytes(sound)
    shutil.rmtree(tmp_path / "checkpoint-000001")
    mxrec.restore_checkpoint(server, tmp_path)
    assert_same(server, trainer)


def test_a_delta_that_one_table_cannot_hold_changes_none(tmp_path, rng):
    trainer, server = new_model(), new_model(row_dtype="float16")
    save(trainer, tmp_path)
    mxrec.restore_checkpoint(server, tmp_path)
    for layer, value in zip(tables(trainer), (1, 1e9), strict=True):
        layer.table.assign([5], [[value] * 2])
    save(trainer, tmp_path)
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot hold"):
        mxrec.restore_checkpoint(server, tmp_path)
    assert [rows(layer) for layer in tables(server)] == [{}, {}]


@pytest.mark.filterwarnings("ignore:.*evicted")
def test_a_smaller_server_ends_as_a_whole_restore_leaves_it(tmp_path, rng):
    trainer, small = new_model(**BOUNDED), BOUNDED | {"host_vocabulary_size": 25}
    server = new_model(**small)
    for kept in (10, 40, 40, 10, 10):
        train(trainer, rng)
        train(trainer, rng)
        for layer in tables(trainer):
            layer.table.shrink(kept)
        save(trainer, tmp_path)
        for model in (server, fresh := new_model(**small)):
            mxrec.restore_checkpoint(model, tmp_path)
        assert_same(server, fresh)
        # With nothing new, it reads nothing.
        version = tables(server)[0]._core.stats().version
        mxrec.restore_checkpoint(server, tmp_path)
        assert tables(server)[0]._core.stats().version == version


def test_a_delta_that_removes_most_rows_moves_no_other(tmp_path):
    """Requests would wait for a compaction. The next full save gives the memory back."""
    trainer, server, keys = sgd_layer(16), sgd_layer(16), np.arange(100_000)
    trainer.table.assign(keys, np.ones((len(keys), 16)))
    sizes = []
    for removed, delta in (0, False), (39_000, True), (41_000, True), (41_000, False):
        trainer.table.remove(keys[:removed])
        save(trainer, tmp_path, delta=delta)
        mxrec.restore_checkpoint(server, tmp_path, rows_only=True)
        sizes.append(server.table.stats()["bytes"])
        np.testing.assert_array_equal(server(keys), trainer(keys))
    assert sizes[0] <= sizes[1] == sizes[2] > 1.5 * sizes[3]


def test_a_table_on_disk_does_not_stage_large_deltas_in_ram(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(catching_up, "MOST_SSD_DELTA_BYTES", 100)
    trainer, server, folder = new_model(), new_model(**on_disk(tmp_path, 8)), tmp_path / "saves"
    base = save(trainer, folder)
    mxrec.restore_checkpoint(server, folder)
    train(trainer, rng)
    save(trainer, folder)
    shutil.rmtree(base)
    with pytest.raises(tf.errors.DataLossError, match=base.name):
        mxrec.restore_checkpoint(server, folder)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_alone_serve_in_less_memory_and_refuse_to_train(tmp_path, rng, kind):
    trainer, server = new_model(**KINDS[kind]), new_model(**KINDS[kind])
    ids = [np.arange(100)] * 2
    for number in range(4):
        change(trainer, rng)
        save(trainer, tmp_path / "saves")
        if number == 3:
            (tmp_path / "saves" / "checkpoint-000001").rename(tmp_path / "base")
        mxrec.restore_checkpoint(server, tmp_path / "saves", rows_only=True)
        np.testing.assert_array_equal(server(ids), trainer(ids))
    assert not server.optimizer.built
    ours, theirs = (tables(model)[0].table.stats() for model in (server, trainer))
    assert ours["bytes"] <= theirs["bytes"] - 16 * ours["keys"]
    assert (ours["pending_keys"], ours["steps"]) == (0, 4)
    for call in (
        lambda: train(server, rng),
        server.get_weights,
        lambda: save(server, tmp_path / "x"),
    ):
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"'(users|items)'.*rows_only"):
            call()
    mxrec.export_model(server, tmp_path / "served")
    (tmp_path / "base").rename(tmp_path / "saves" / "checkpoint-000001")
    mxrec.restore_checkpoint(server, tmp_path / "saves")
    assert_same(server, trainer)


@pytest.mark.slow
def test_a_server_follows_a_trainer_that_saves_and_prunes(tmp_path):
    server, lock, done = new_model(), threading.Lock(), threading.Event()
    serve = tf.function(lambda: trainers.answers(server))
    serve()
    seen = {"locked": [], "free": []}

    def ask(kind, guard):
        while not done.wait(0.002):
            with guard:
                seen[kind].append([part.numpy() for part in serve()])

    askers = [
        threading.Thread(target=ask, args=each)
        for each in (("locked", lock), ("free", threading.Lock()))
    ]
    command = [sys.executable, "-m", "tests.saving.trainer", tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=process_environment(), **pipes) as trainer:
        trainer.stdout.readline()
        steps = {mxrec.restore_checkpoint(server, tmp_path / "saves", rows_only=True)}
        for asker in askers:
            asker.start()
        try:
            while trainer.poll() is None and (len(steps) < 25 or max(steps) < 40):
                steps.add(
                    mxrec.restore_checkpoint(server, tmp_path / "saves", rows_only=True, lock=lock)
                )
        finally:
            done.set()
            trainer.stdin.close()
    for asker in askers:
        asker.join()
    assert trainer.returncode == 0
    assert not (tmp_path / "saves" / "checkpoint-000001").exists()
    saved = [list(np.load(path).values()) for path in tmp_path.glob("*.npz")]
    # Each step changes both tables.
    steps = [{answer[table].tobytes(): answer for answer in saved} for table in (0, 1)]
    for users, items, predictions in seen["locked"] + seen["free"]:
        assert steps[0][users.tobytes()] is steps[1][items.tobytes()]
        assert_close(predictions, steps[0][users.tobytes()][2], 1e-6)
    assert len({answer[0].tobytes() for answer in seen["locked"]}) > 3


def test_bad_arguments_are_named(tmp_path, pair):
    with pytest.raises(TypeError, match="`lock`"):
        mxrec.restore_checkpoint(pair[1], tmp_path, lock=True)
    with pytest.raises(ValueError, match=r"no table \['user'\]"):
        mxrec.read_changes(tmp_path, tables=["user"])
    with pytest.raises(ValueError, match="batch_size"):
        mxrec.read_changes(tmp_path, batch_size=0)
    with pytest.raises(tf.errors.NotFoundError, match=r"step 7.*\[1\].*since=None"):
        mxrec.read_changes(tmp_path, since=7)


def follow(copy, folder, since, **arguments):
    """Applies the changes to dicts of rows. Returns the step, and how many rows came."""
    named, count = set(), 0
    for batch in mxrec.read_changes(folder, since=since, batch_size=7, **arguments):
        keys = [(batch.table, key) for key in (*batch.keys, *batch.removed)]
        assert len(keys) <= 7 and named.isdisjoint(keys) and batch.rows.dtype == np.float32
        named.update(keys)
        table, count = copy.setdefault(batch.table, {}), count + len(batch.keys)
        table.update(zip(batch.keys.tolist(), batch.rows.tolist(), strict=True))
        for key in batch.removed.tolist():
            table.pop(key, None)
    return batch.step, count


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_that_reads_the_changes_stays_equal(tmp_path, rng, kind):
    """Across deltas, full saves, saves of one step, and rollbacks."""
    trainer, copy, since, folders = new_model(**KINDS[kind]), {}, None, []
    for _ in range(25):
        for _ in range(rng.integers(1, 3)):
            if folders and rng.random() < 0.15:
                mxrec.restore_checkpoint(trainer, rng.choice(folders))
            if rng.random() < 0.8 or not folders:
                change(trainer, rng)
            tables(trainer)[0].table.assign(rng.integers(0, 100, 2), rng.random((2, 2)))
            folders.append(save(trainer, tmp_path, delta=bool(rng.random() < 0.8)))
        since, _ = follow(copy, tmp_path, since)
        assert since == int(trainer.optimizer.iterations)
        assert copy == {layer.name: rows(layer) for layer in tables(trainer)}


def test_only_what_changed_is_read(tmp_path, pair, rng):
    trainer, _ = pair
    assert follow({}, tmp_path, 1) == (1, 0)
    for ids in ([1, 2], [2, 3]):
        trainer.train_on_batch([np.array(ids)] * 2, np.ones(2))
        save(trainer, tmp_path)
    for path in (tmp_path / "checkpoint-000001").glob("*.bin"):
        path.write_bytes(bytes(path.stat().st_size))
    assert follow({}, tmp_path, 1) == (3, 6)
    assert follow(copy := {}, tmp_path, 1, step=2, tables=["items"]) == (2, 2)
    assert list(copy) == ["items"]
    with pytest.raises(tf.errors.DataLossError):
        follow({}, tmp_path, None)


def test_strings_come_with_their_rows(tmp_path):
    def two_of_one_name():
        holder = keras.Layer()
        holder.parts = [sgd_layer(name="words", keep_strings=keep) for keep in (True, False)]
        return holder

    trainer, server = two_of_one_name(), two_of_one_name()
    for words in (["old"], ["", "né"]):
        trainer.parts[0].table.assign(words, [[len(word)] for word in words])
        save(trainer, tmp_path)
        mxrec.restore_checkpoint(server, tmp_path, rows_only=True)
    expected = {b"old": 3, b"": 0, "né".encode(): 2}
    strings, values = server.parts[0].table.export(strings=True)
    assert dict(zip(strings.numpy(), values.numpy().ravel(), strict=True)) == expected
    *kept, plain = mxrec.read_changes(tmp_path)
    assert {s: r for b in kept for s, r in zip(b.strings, b.rows.ravel(), strict=True)} == expected
    assert (kept[0].table, plain.table, plain.strings) == ("words:0", "words:1", None)


def test_a_cursor_tells_apart_two_saves_of_one_step(tmp_path):
    layer = mxrec.SparseEmbedding(1, name="ids")
    layer.table.assign([1, 2], [[1.0], [2.0]])
    mxrec.save_checkpoint(layer, tmp_path)
    (first,) = mxrec.read_changes(tmp_path)
    layer.table.remove([2])
    mxrec.save_checkpoint(layer, tmp_path, delta=True)
    (second,) = mxrec.read_changes(tmp_path, since=first.cursor)
    assert (second.step, second.removed.tolist(), len(second.keys)) == (first.step, [2], 0)
    mxrec.save_checkpoint(layer, tmp_path, max_to_keep=1)
    with pytest.raises(tf.errors.NotFoundError, match="cursor"):
        mxrec.read_changes(tmp_path, since=first.cursor)
