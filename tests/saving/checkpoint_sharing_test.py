"""Checkpoints beside other people's files, other writers, and threads that train."""

import concurrent.futures
import contextlib
import os
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec._checkpoint import blocks, folder_lock
from mxrec._keras.saving import dense
from tests.helpers import rows, run_python, sgd_layer, step


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def small_model():
    """After n steps on key 1 with `total` as the loss, its row and its bias are both -n."""

    class Shift(keras.Layer):
        def build(self, shape):
            self.bias = self.add_weight((), "zeros", name="bias")

        def call(self, rows):
            return rows + self.bias

    model = keras.Sequential([keras.Input((), dtype="int64"), sgd_layer(name="users"), Shift()])
    model.compile(keras.optimizers.SGD(1.0), lambda _, total: total)
    return model


def steps_held(model):
    table, shift = model.layers
    row = table.table.lookup([1]).numpy().item()
    return {-row, -shift.bias.numpy().item(), int(model.optimizer.iterations)}


def test_of_a_linked_checkpoint_only_the_link_goes(tmp_path):
    layer, new = sgd_layer(), tmp_path / "new"
    step(layer, lambda: layer([1]))
    original = mxrec.save_checkpoint(layer, tmp_path / "pretrained")
    new.mkdir()
    (new / "checkpoint-000001").symlink_to(original)
    assert mxrec.restore_checkpoint(layer, new) == 1
    for _ in range(3):
        step(layer, lambda: layer([1]))
        mxrec.save_checkpoint(layer, new)
    assert names(new) == [f"checkpoint-00000{n}" for n in (2, 3, 4)]
    mxrec.restore_checkpoint(layer, tmp_path / "pretrained")
    assert rows(layer) == {1: [-1]}


def test_a_link_to_another_directorys_unfinished_save_is_not_cleared_away(tmp_path):
    layer = sgd_layer()
    theirs = Path(mxrec.save_checkpoint(layer, tmp_path / "theirs"))
    (theirs / "manifest.json").rename(theirs / "unfinished")
    before = names(theirs)
    (tmp_path / "checkpoint-000001").symlink_to(theirs)
    (tmp_path / "checkpoint-000002").symlink_to(tmp_path / "unmounted")
    mxrec.save_checkpoint(layer, tmp_path, max_to_keep=1)
    assert names(theirs) == before


def test_saves_go_on_around_files_that_they_did_not_write(tmp_path):
    model = small_model()
    first = mxrec.save_checkpoint(model, tmp_path)
    mxrec.export_model(model, first + "/served")
    Path(first, "dense.bin.sha256").write_text("mine")
    (tmp_path / "checkpoint-000002").write_text("a file")
    for _ in range(6):
        model.train_on_batch(np.ones(1, np.int64), np.ones(1))
        mxrec.save_checkpoint(model, tmp_path)
    (tmp_path / "checkpoint-100000").mkdir()
    (tmp_path / "checkpoint-100000" / "model.safetensors").write_text("another library's")
    assert names(first) == ["dense.bin.sha256", "served"]
    assert [int(name[-6:]) for name in names(tmp_path)] == [1, 2, 6, 7, 8, 100000]
    assert tf.saved_model.load(first + "/served").serve(np.array([1])).numpy() == 0
    assert mxrec.restore_checkpoint(model, tmp_path) == 6


RACE = """
    import contextlib, multiprocessing, sys, numpy as np, tensorflow as tf, mxrec
    from tests.helpers import rows, sgd_layer

    def race(number, directory, locks, together, returned):
        if not locks:
            import errno, fcntl
            def flock(*_):
                raise OSError(errno.ENOLCK, "No locks available")
            fcntl.flock = flock
        layer, other = sgd_layer(name="t"), sgd_layer(name="t")
        for turn in range(60):
            layer.table.assign([0], [[2 * turn + number]])
            returned[number] = -1
            together.wait()
            for _ in range(1 + turn % 2):
                with contextlib.suppress(tf.errors.OpError):
                    mxrec.save_checkpoint(layer, directory, delta=turn % 3 > 0, max_to_keep=1)
                    returned[number] = 2 * turn + number
            together.wait()
            if max(returned) >= 0:
                mxrec.restore_checkpoint(other, directory)
                assert rows(other)[0][0] // 2 == turn
            assert max(returned) >= 0 or not locks
            together.wait()

    processes = multiprocessing.get_context("fork")
    for locks in (True, False):
        shared = f"{sys.argv[1]}/{locks}", locks, processes.Barrier(2, timeout=60)
        returned = processes.RawArray("q", 2)
        pair = [processes.Process(target=race, args=(n, *shared, returned)) for n in range(2)]
        for process in pair:
            process.start()
        for process in pair:
            process.join()
        assert [process.exitcode for process in pair] == [0, 0]
"""


@pytest.mark.slow
def test_two_processes_that_save_at_once_leave_a_checkpoint_with_locks_or_without(tmp_path):
    run_python(RACE, tmp_path)
    for locks in ("True", "False"):
        layer = sgd_layer(name="t")
        mxrec.restore_checkpoint(layer, tmp_path / locks)
        assert list(rows(layer)) == [0]


def test_a_second_writer_is_refused_and_the_lock_of_a_dead_one_blocks_nobody(tmp_path):
    model = small_model()
    with folder_lock.locked(str(tmp_path)):
        for write in (mxrec.save_checkpoint, mxrec.export_model):
            with pytest.raises(tf.errors.AbortedError, match="directory of its own"):
                write(model, tmp_path)
    (tmp_path / folder_lock.NAME).touch()
    mxrec.save_checkpoint(model, tmp_path)
    assert names(tmp_path) == ["checkpoint-000001"]


@contextlib.contextmanager
def beside(work, stop):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        done = pool.submit(work)
        try:
            yield
        finally:
            stop()
    done.result()


def test_a_save_from_a_thread_during_fit_holds_one_step_or_is_refused(tmp_path):
    model, other, started, stopped = small_model(), small_model(), threading.Event(), []

    def after_a_batch(batch, logs):
        started.set()
        model.stop_training = bool(stopped)

    def fit():
        data = tf.data.Dataset.from_tensors((np.ones(1, np.int64), np.zeros(1))).repeat()
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=after_a_batch)
        try:
            model.fit(data, steps_per_epoch=10**6, verbose=0, shuffle=False, callbacks=[callback])
        finally:
            started.set()

    with beside(fit, lambda: stopped.append(True)):
        assert started.wait(120)
        for _ in range(20):
            try:
                folder = mxrec.save_checkpoint(model, tmp_path)
            except tf.errors.FailedPreconditionError as error:
                assert "users" in error.message and "changed while it was being" in error.message
                continue
            number = mxrec.restore_checkpoint(other, folder)
            assert steps_held(other) == {number}
    mxrec.restore_checkpoint(other, mxrec.save_checkpoint(model, tmp_path))
    assert steps_held(other) == {int(model.optimizer.iterations)}


class Gate:
    """Holds up the thread that passes a tensor through it."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, tensor):
        def wait(value):
            self.reached.set()
            self.opened.wait(120)
            return value

        return tf.ensure_shape(tf.py_function(wait, [tensor], tensor.dtype), tensor.shape)


@pytest.mark.parametrize(
    "loop", ["eager", "traced", "traced, table untrainable", "traced, table alone"]
)
def test_nothing_is_written_or_read_while_a_step_stalls_halfway(tmp_path, loop):
    model, gate = small_model(), Gate()
    mxrec.save_checkpoint(model, tmp_path)
    model.layers[0].trainable, model.layers[1].trainable = (
        "untrainable" not in loop,
        "alone" not in loop,
    )

    class Stalling(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gate(gradient), variable, learning_rate)

    optimizer = Stalling(1.0)

    def train():
        step(model, lambda: model(tf.constant([1], tf.int64)), optimizer)
        if "alone" in loop:
            gate(tf.constant(0.0))

    with beside(train if loop == "eager" else tf.function(train), gate.opened.set):
        assert gate.reached.wait(120)
        for call in (mxrec.save_checkpoint, mxrec.restore_checkpoint, mxrec.export_model):
            with pytest.raises(tf.errors.FailedPreconditionError, match=r"users.*between steps"):
                call(model, tmp_path)
        mxrec.save_checkpoint(small_model(), tmp_path / "of another model")
    assert os.listdir(tmp_path / "of another model") == ["checkpoint-000001"]
    assert names(tmp_path) == ["checkpoint-000001", "of another model"]


def test_a_thread_that_only_serves_holds_no_save_up(tmp_path):
    model, gate = small_model(), Gate()
    model.train_on_batch(np.ones(1, np.int64), np.ones(1))
    serve = tf.function(lambda: gate(model(tf.constant([1], tf.int64))))
    with beside(serve, gate.opened.set):
        assert gate.reached.wait(120)
        saved = mxrec.save_checkpoint(model, tmp_path)
    assert mxrec.restore_checkpoint(model, saved) == 1
    assert steps_held(model) == {1}


def step_before(monkeypatch, model, owner, name):
    """The model takes a step when that function is first called."""

    def stepping(*arguments):
        monkeypatch.undo()
        model.train_on_batch(np.ones(1, np.int64), np.ones(1))
        return getattr(owner, name)(*arguments)

    monkeypatch.setattr(owner, name, stepping)


@pytest.mark.parametrize(
    ("untrainable", "moment"),
    [(False, (dense, "Snapshot")), (True, (dense, "Snapshot")), (False, (blocks, "Writer"))],
)
def test_a_whole_step_in_the_middle_of_a_save_is_noticed(
    tmp_path, monkeypatch, untrainable, moment
):
    model = small_model()
    model.layers[0].table.assign([1], [[0]])
    model.layers[0].trainable = not untrainable
    step_before(monkeypatch, model, *moment)
    with pytest.raises(tf.errors.FailedPreconditionError, match="changed while"):
        mxrec.save_checkpoint(model, tmp_path)
    assert names(tmp_path) == []


def test_a_step_after_the_last_row_is_written_is_not_in_the_save(tmp_path, monkeypatch):
    model = small_model()
    model.train_on_batch(np.ones(1, np.int64), np.ones(1))
    step_before(monkeypatch, model, blocks, "write")
    saved = mxrec.save_checkpoint(model, tmp_path)
    assert steps_held(model) == {2}
    mxrec.restore_checkpoint(model, saved)
    assert steps_held(model) == {1}
