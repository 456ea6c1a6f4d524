"""The Checkpoint callback writes while training goes on, and each checkpoint is one step."""

import functools
import multiprocessing
import signal
import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec._keras.saving import background, snapshots
from mxrec._table import table_state
from tests.helpers import file_size_limit, on_disk, rows
from tests.models import THRESHOLDS, batch, click_model, model_state
from tests.mpi import mpirun
from tests.saving.checkpoint_test import is_delta
from tests.saving.lost_work_test import steps_in

PATIENCE = 60  # seconds, after which a test that hangs fails


def hold_up_writer(monkeypatch, before_piece=lambda: time.sleep(0.002)):
    """Small tables are written in many pieces, as if to a slow disk."""
    read = functools.partial(table_state.snapshot_piece, max_bytes=300)

    def slowly(*arguments):
        before_piece()
        return read(*arguments)

    monkeypatch.setattr(table_state, "snapshot_piece", slowly)


def after_batch(action):
    """`action` takes the number of batches so far."""
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda n, *_, **__: action(n + 1))


def fit(model, steps, *callbacks, first=0):
    model.fit(*batch(first, 16 * steps), 16, 1, 0, list(callbacks), shuffle=False)


def recorded(model, states):
    return after_batch(lambda step: states.update({step: model_state(model)}))


def require_steps(folder, states, other):
    for step in steps_in(folder):
        assert mxrec.restore_checkpoint(other, folder, step=step) == step
        np.testing.assert_equal(model_state(other), states[step])


def test_training_goes_on_before_a_row_is_written(tmp_path, monkeypatch):
    has_trained, model, states = threading.Event(), click_model(), {}

    def wait():
        assert has_trained.wait(PATIENCE)

    def release(step):
        if step == 7:
            assert steps_in(tmp_path) == []
            has_trained.set()

    hold_up_writer(monkeypatch, wait)
    saving = mxrec.callbacks.Checkpoint(tmp_path, every_steps=4)
    fit(model, 9, recorded(model, states), saving, after_batch(release))
    assert steps_in(tmp_path) == [4, 8, 9]
    require_steps(tmp_path, states, click_model(1))


KINDS = {
    "thresholds": lambda folder: THRESHOLDS,
    "bounded": lambda folder: {"when_full": "lfu", "host_vocabulary_size": 40},
    "half width": lambda folder: {"row_dtype": "bfloat16"},
    "disk": lambda folder: THRESHOLDS | on_disk(folder, 48),
}


@pytest.mark.parametrize(("delta", "backlog"), [(False, 1), (False, 1 << 20), (True, 1000)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_checkpoint_is_its_step_and_training_is_the_same(
    tmp_path, monkeypatch, kind, delta, backlog
):
    hold_up_writer(monkeypatch)
    monkeypatch.setattr(snapshots, "MOST_BACKLOG_BYTES", backlog)
    model, twin, other = (click_model(0, KINDS[kind](tmp_path / n)) for n in "abc")
    states, folder = {}, tmp_path / "saves"

    def edits(model):
        def edit(step):
            table = model.get_layer("tags").table
            table.remove([step])
            table.assign([100 + step], np.full((1, 3), step))
            if "eviction_threshold" in KINDS[kind](folder):
                table.evict()

        return after_batch(edit)

    fit(twin, 17, edits(twin), recorded(twin, states))
    saving = mxrec.callbacks.Checkpoint(folder, every_steps=4, delta=delta, max_to_keep=None)
    fit(model, 17, edits(model), saving)
    assert steps_in(folder) == [4, 8, 12, 16, 17]
    assert [is_delta(each) for each in sorted(folder.iterdir())] == [False] + 4 * [delta]
    np.testing.assert_equal(model_state(model), states[17])
    require_steps(folder, states, other)


def test_a_save_amid_an_accumulation_has_the_gradients_of_its_step(tmp_path, monkeypatch):
    hold_up_writer(monkeypatch)
    model, states = click_model(gradient_accumulation_steps=3), []
    saving = mxrec.callbacks.Checkpoint(tmp_path, every_steps=4, delta=True, max_to_keep=None)
    fit(model, 12, after_batch(lambda _: states.append(model_state(model))), saving)
    for folder, state in zip(sorted(tmp_path.iterdir()), states[3::4], strict=True):
        mxrec.restore_checkpoint(other := click_model(1, gradient_accumulation_steps=3), folder)
        np.testing.assert_equal(model_state(other), state)


def test_more_tables_of_strings_than_open_files_never_wait_for_each_other(tmp_path, monkeypatch):
    def many_tables():
        ids = keras.Input((), dtype="string")
        found = [mxrec.SparseEmbedding(2, name=f"t{n}", keep_strings=True)(ids) for n in range(5)]
        score = keras.layers.Dense(1, name="score")(keras.layers.Concatenate()(found))
        (model := keras.Model(ids, score)).compile("adam", "mse")
        return model

    hold_up_writer(monkeypatch)
    monkeypatch.setattr(snapshots, "MOST_BACKLOG_BYTES", 500)
    monkeypatch.setattr(snapshots, "_MOST_LOCAL_FILES", 2)
    model, states, ids = many_tables(), {}, np.random.default_rng(0).integers(0, 60, 160)
    saving = mxrec.callbacks.Checkpoint(tmp_path, every_steps=4)
    model.fit(tf.strings.as_string(ids), ids % 2, 16, 1, 0, [recorded(model, states), saving])
    assert steps_in(tmp_path) == [4, 8, 10]
    require_steps(tmp_path, states, many_tables())


def wait_for_writer():
    background._current.job.writing.exception(PATIENCE)


def test_a_failure_is_raised_after_the_next_batch_and_the_next_delta_is_whole(tmp_path):
    model, steps = click_model(), []
    saving = mxrec.callbacks.Checkpoint(tmp_path, every_steps=3, delta=True)
    fit(model, 3, saving)

    def note(step):
        steps.append(step)
        if step == 4:
            wait_for_writer()

    with file_size_limit(500), pytest.raises(tf.errors.ResourceExhaustedError, match="Make room"):
        fit(model, 9, after_batch(note), saving, first=1)
    assert steps == [1, 2, 3, 4]
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000001"]
    assert is_delta(mxrec.save_checkpoint(model, tmp_path, delta=True))
    mxrec.restore_checkpoint(other := click_model(1), tmp_path)
    np.testing.assert_equal(model_state(other), model_state(model))


def test_fit_raises_if_the_last_save_fails(tmp_path):
    with file_size_limit(500), pytest.raises(tf.errors.ResourceExhaustedError):
        fit(click_model(), 2, mxrec.callbacks.Checkpoint(tmp_path))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_fit_that_raises_finishes_the_save_under_way(tmp_path, monkeypatch, error):
    def fail(step):
        if step == 4:
            raise error

    hold_up_writer(monkeypatch)
    model, states = click_model(), {}
    saving = mxrec.callbacks.Checkpoint(tmp_path, every_steps=3)
    with pytest.raises(error):
        fit(model, 9, recorded(model, states), saving, after_batch(fail))
    assert steps_in(tmp_path) == [3]
    require_steps(tmp_path, states, click_model(1))


@pytest.mark.parametrize(("presses", "saved"), [(1, [2]), (2, [])])
def test_only_a_second_ctrl_c_stops_the_save_that_fit_waits_for(
    tmp_path, monkeypatch, presses, saved
):
    left, main = list(range(presses)), threading.main_thread().ident

    def press():
        while left:
            left.pop()
            time.sleep(0.5)
            signal.pthread_kill(main, signal.SIGINT)
            time.sleep(0.5)

    hold_up_writer(monkeypatch, press)
    with pytest.raises(KeyboardInterrupt):
        fit(click_model(), 2, mxrec.callbacks.Checkpoint(tmp_path))
    assert steps_in(tmp_path) == saved and len(list(tmp_path.iterdir())) == len(saved)


def test_a_later_callback_may_save_restore_and_load(tmp_path, monkeypatch):
    hold_up_writer(monkeypatch)
    model, states, own = click_model(), {}, tmp_path / "own"
    weights = model.get_weights()

    def meddle(step):
        if step == 2:
            mxrec.save_checkpoint(model, own)
        elif step == 4:
            assert mxrec.restore_checkpoint(model, tmp_path / "a") == 4
        elif step == 6:
            model.set_weights(weights)

    both = [mxrec.callbacks.Checkpoint(tmp_path / n, every_steps=2, max_to_keep=9) for n in "ab"]
    fit(model, 7, recorded(model, states), *both, after_batch(meddle))
    assert steps_in(tmp_path / "a") == steps_in(tmp_path / "b") == [2, 4, 6, 7]
    for folder in (own, tmp_path / "a", tmp_path / "b"):
        require_steps(folder, states, click_model(1))


def test_an_erase_gets_its_turn_among_saves_that_follow_each_other(tmp_path, monkeypatch):
    hold_up_writer(monkeypatch)
    model = click_model()
    model.get_layer("tags").table.assign([777], np.ones((1, 3)))
    mxrec.save_checkpoint(model, tmp_path)
    erasing = threading.Thread(target=mxrec.checkpoints.erase, args=(tmp_path, "tags", [777]))

    def follow(step):
        if step == 2:
            erasing.start()
        model.stop_training = step > 2 and not erasing.is_alive()

    fit(model, 5000, mxrec.callbacks.Checkpoint(tmp_path, every_steps=1), after_batch(follow))
    assert model.stop_training
    for folder in tmp_path.glob("checkpoint-*"):
        mxrec.restore_checkpoint(model, folder)
        assert 777 not in rows(model.get_layer("tags"))


def on_two_ranks(folder):
    rank = mxrec.distributed.rank_and_size()[0]
    patches = pytest.MonkeyPatch()
    hold_up_writer(patches, lambda: time.sleep(0.001 + 0.004 * rank))

    def built(**arguments):
        model = click_model(0, THRESHOLDS | arguments)
        model.compile(mxrec.distributed.DistributedOptimizer("adam"), "mse")
        return model

    for number, (is_dp, backlog) in enumerate([(False, 1), (False, 1 << 20), (True, 1000)]):
        patches.setattr(snapshots, "MOST_BACKLOG_BYTES", backlog)
        model, states, place = built(is_dp=is_dp), {}, folder / str(number)
        saving = mxrec.callbacks.Checkpoint(place, every_steps=4, delta=True, max_to_keep=None)
        fit(model, 13, recorded(model, states), saving, first=rank)
        assert steps_in(place) == [4, 8, 12, 13] and is_delta(place / "checkpoint-000004")
        require_steps(place, states, built(is_dp=is_dp))

    # A save needs no further batch to be committed. It outlasts a fork, an erase and an error.
    def meddle(step):
        if step == 2:
            (child := multiprocessing.get_context("fork").Process(target=int)).start()
            child.join()
            if rank == 0:
                mxrec.checkpoints.erase(folder / "idle", "tags", [777])
                assert steps_in(folder / "idle") == [1, 2]
        elif step == 3:
            raise ZeroDivisionError

    saving = mxrec.callbacks.Checkpoint(folder / "idle", every_steps=1, delta=True, max_to_keep=9)
    with pytest.raises(ZeroDivisionError):
        fit(model := built(), 9, saving, after_batch(meddle), first=rank)
    mxrec.save_checkpoint(model, folder / "idle", delta=True, max_to_keep=9)
    assert steps_in(folder / "idle") == [1, 2, 3, 3]
    mxrec.restore_checkpoint(other := built(), folder / "idle")
    np.testing.assert_equal(model_state(other), model_state(model))

    # Only one rank's disk is full. The other is told, and both can train and save again.
    model, steps, place = built(), [], folder / "full"
    saving = mxrec.callbacks.Checkpoint(place, every_steps=3, delta=True)
    fit(model, 3, saving, first=rank)

    def note(step):
        steps.append(step)
        if (step, rank) == (4, 1):
            wait_for_writer()

    with file_size_limit(200 if rank else 1 << 30), pytest.raises(Exception, match="too large"):
        fit(model, 9, after_batch(note), saving, first=2 + rank)
    assert (steps, steps_in(place)) == ([1, 2, 3, 4], [3])
    fit(model, 1, saving, first=4 + rank)
    mxrec.restore_checkpoint(other := built(), place)
    np.testing.assert_equal(model_state(other), model_state(model))


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    code = """
        import pathlib, sys
        from tests.saving.background_test import on_two_ranks
        on_two_ranks(pathlib.Path(sys.argv[1]))
    """
    mpirun(2, code, tmp_path)
