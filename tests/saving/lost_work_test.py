"""A save destroys nothing that the user may still need, and a reader misses no removal."""

import errno
import json
import os
import signal
import stat

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec._checkpoint import manifest
from tests.helpers import FIXTURES, rows, run_python, sgd_layer
from tests.models import THRESHOLDS, batch, click_model, model_state, train
from tests.mpi import mpirun


def steps_in(folder):
    return [json.loads(p.read_text())["step"] for p in sorted(folder.glob("*/manifest.json"))]


def uncompiled():
    model = click_model(2)
    return keras.Model(model.input, model.output)


def fit(model, epochs, *callbacks, labels=None, **arguments):
    inputs, own = batch(0)
    model.fit(
        inputs, own if labels is None else labels, 16, epochs, 0, list(callbacks), **arguments
    )


def test_a_script_that_is_run_again_leaves_the_first_runs_checkpoints(tmp_path):
    for epochs in (5, 4):
        fit(click_model(), epochs, mxrec.callbacks.Checkpoint(tmp_path))
    assert steps_in(tmp_path) == [3, 4, 5, 2, 3, 4]
    mxrec.restore_checkpoint(model := click_model(), tmp_path)
    fit(model, 2, mxrec.callbacks.Checkpoint(tmp_path))
    assert steps_in(tmp_path) == [3, 4, 5, 4, 5, 6]


def test_a_run_that_resumes_from_an_earlier_release_prunes_its_checkpoints(tmp_path):
    for path in (FIXTURES / "format_2").glob("*/*"):
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        (tmp_path / path.parent.name / path.name).write_bytes(path.read_bytes())
    model = click_model(9, THRESHOLDS, gradient_accumulation_steps=2)
    mxrec.restore_checkpoint(model, tmp_path)
    mxrec.save_checkpoint(model, tmp_path, max_to_keep=1)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000003"]


def test_the_last_finite_checkpoint_outlives_a_run_that_has_diverged(tmp_path):
    model, saving = click_model(), mxrec.callbacks.Checkpoint(tmp_path)
    fit(model, 2, saving)
    sound = model_state(model)
    fit(model, 4, saving, labels=np.full((16, 1), np.nan))
    assert steps_in(tmp_path) == [2, 4, 5, 6]
    mxrec.restore_checkpoint(model, tmp_path, step=2)
    np.testing.assert_equal(model_state(model), sound)


@pytest.mark.parametrize("order", [1, -1], ids=["stopping first", "saving first"])
def test_the_newest_checkpoint_is_the_model_that_fit_left(tmp_path, order):
    model, (inputs, labels) = click_model(), batch(0)
    stopping = keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True)
    both = [stopping, mxrec.callbacks.Checkpoint(tmp_path, delta=True)][::order]
    fit(model, 20, *both, validation_data=(inputs, -5 * labels))
    assert stopping.stopped_epoch == 4
    mxrec.restore_checkpoint(restored := click_model(1), tmp_path)
    np.testing.assert_equal(model_state(restored), model_state(model))


def test_a_job_with_no_optimizer_passes_the_saved_one_on(tmp_path):
    train(trainer := click_model(), range(3))
    mxrec.save_checkpoint(trainer, tmp_path)
    tool = uncompiled()
    assert mxrec.restore_checkpoint(tool, tmp_path) == 3
    for model in (tool, trainer):
        model.get_layer("tags").table.remove([1, 2, 3])
    mxrec.save_checkpoint(tool, tmp_path, delta=True)
    resumed = click_model(1)
    assert mxrec.restore_checkpoint(resumed, tmp_path) == 3
    np.testing.assert_equal(model_state(resumed), model_state(trainer))


@pytest.mark.filterwarnings("ignore:.*starts afresh")
@pytest.mark.parametrize(
    ("saved", "lost"),
    [
        ({"keep_strings": True}, "strings"),
        ({"when_full": "lru", "host_vocabulary_size": 9}, "scores"),
        ({"optimizer": "adam"}, "optimizer state"),
    ],
)
def test_a_save_that_would_drop_what_was_restored_is_refused(tmp_path, saved, lost):
    (layer := sgd_layer(name="items", **saved)).table.assign(["a"], [[1]])
    mxrec.save_checkpoint(layer, tmp_path / "c")
    tool = sgd_layer(name="items")
    for _ in range(2):
        mxrec.restore_checkpoint(tool, tmp_path / "c")
    with pytest.raises(ValueError, match=f"without the {lost} of table 'items'.*skip_mismatch"):
        mxrec.save_checkpoint(tool, tmp_path / "c")
    mxrec.save_checkpoint(tool, tmp_path / "other")
    mxrec.restore_checkpoint(tool, tmp_path / "c", skip_mismatch=True)
    mxrec.save_checkpoint(tool, tmp_path / "c", max_to_keep=1)
    assert len(steps_in(tmp_path / "c")) == 2


def test_rows_without_scores_are_not_dropped_by_chance(tmp_path):
    (layer := sgd_layer(name="items")).table.assign(range(9), np.ones((9, 1)))
    small = sgd_layer(name="items", when_full="lfu", host_vocabulary_size=4)
    with pytest.raises(ValueError, match=r"without the scores.*skip_mismatch"):
        mxrec.restore_checkpoint(small, mxrec.save_checkpoint(layer, tmp_path))
    with pytest.raises(tf.errors.ResourceExhaustedError, match="without the scores"):
        small.set_weights(layer.get_weights())
    assert rows(small) == {}
    with pytest.warns(UserWarning, match="evicted 5"):
        mxrec.restore_checkpoint(small, tmp_path, skip_mismatch=True)


SIGNALLED = """
    import os, signal, sys, keras, numpy as np, mxrec
    from tests.models import batch, click_model
    rank = mxrec.distributed.rank_and_size()[0]
    model = click_model()
    model.compile(mxrec.distributed.DistributedOptimizer("adam"), "mse")
    def stop(number, logs):
        if (number, rank) == (2, int(sys.argv[2])):
            os.kill(os.getpid(), signal.SIGTERM)
    stopping = keras.callbacks.LambdaCallback(on_train_batch_begin=stop)
    model.fit(*batch(rank), 2, 9, 0, [stopping, mxrec.callbacks.Checkpoint(sys.argv[1])])
"""


@pytest.mark.slow
def test_sigterm_saves_the_step_and_ends_the_process(tmp_path):
    assert run_python(SIGNALLED, tmp_path, 0, check=False).returncode == -signal.SIGTERM
    assert steps_in(tmp_path) == [3]


@pytest.mark.slow
def test_sigterm_to_one_rank_saves_on_all(tmp_path):
    assert mpirun(2, SIGNALLED, tmp_path, 1, check=False).returncode != 0
    model = click_model()
    assert mxrec.restore_checkpoint(model, tmp_path) == 3
    assert len(rows(model.get_layer("users"))) > 6


def test_a_users_handler_follows_the_save_and_is_put_back_even_after_an_error(tmp_path):
    def handler(*_):
        seen.append(steps_in(tmp_path))
        raise SystemExit

    seen, earlier = [], signal.signal(signal.SIGTERM, handler)
    signalling = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: signal.raise_signal(signal.SIGTERM)
    )
    try:
        with pytest.raises(SystemExit):
            fit(click_model(), 5, signalling, mxrec.callbacks.Checkpoint(tmp_path, every_steps=99))
    finally:
        assert signal.signal(signal.SIGTERM, earlier) is handler
    assert seen == [[1]]


def take(copy, batches):
    for each in batches:
        copy |= set(each.keys.tolist())
        copy -= set(each.removed.tolist())
    return each.cursor


@pytest.mark.parametrize("starts_empty", [False, True])
def test_a_reader_that_fails_midway_and_retries_keeps_no_removed_key(tmp_path, starts_empty):
    layer, copy, since = sgd_layer(name="items"), set(), None
    layer.table.assign([0], [[1]])
    mxrec.save_checkpoint(layer, tmp_path)
    if not starts_empty:
        since = take(copy, mxrec.read_changes(tmp_path))
    layer.table.assign(range(1, 101), np.ones((100, 1)))
    mxrec.save_checkpoint(layer, tmp_path, delta=True)
    since = take(copy, [next(mxrec.read_changes(tmp_path, since=since, batch_size=50))])
    layer.table.remove(range(1, 101))
    mxrec.save_checkpoint(layer, tmp_path)
    take(copy, mxrec.read_changes(tmp_path, since=since))
    assert copy == {0}


def test_a_step_that_was_saved_before_and_pruned_is_refused(tmp_path):
    (layer := sgd_layer(name="items")).table.assign([1, 2], np.ones((2, 1)))
    for _ in range(3):
        mxrec.save_checkpoint(layer, tmp_path, max_to_keep=2)
        layer.table.remove([1])
    with pytest.raises(tf.errors.NotFoundError, match="earlier checkpoint of step 0"):
        mxrec.read_changes(tmp_path, since=0)


def test_a_reader_is_refused_if_a_checkpoint_after_its_own_is_gone(tmp_path):
    mxrec.save_checkpoint(sgd_layer(name="items"), tmp_path)
    since, second_run = take(set(), mxrec.read_changes(tmp_path)), sgd_layer(name="items")
    for _ in range(2):
        mxrec.save_checkpoint(second_run, tmp_path, max_to_keep=1)
    with pytest.raises(tf.errors.NotFoundError, match="has lost a checkpoint"):
        mxrec.read_changes(tmp_path, since=since)


def test_a_file_system_that_cannot_sync_a_folder_is_saved_to(tmp_path, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", sync)
    mxrec.save_checkpoint(click_model(), tmp_path)
    assert steps_in(tmp_path) == [0]


@pytest.mark.parametrize("field", ["model_variables", "slot_of"])
def test_a_manifest_with_a_number_that_cannot_be_is_refused(tmp_path, field):
    train(model := click_model(), [0])
    path = tmp_path / mxrec.save_checkpoint(model, tmp_path) / "manifest.json"
    content = json.loads(path.read_text())
    del content["crc32"]
    (content if field in content else content["variables"][-1])[field] = 2**40
    path.write_text(json.dumps(content | {"crc32": manifest._checksum(content)}))
    with pytest.raises(tf.errors.DataLossError, match=r"manifest\.json is damaged"):
        mxrec.restore_checkpoint(model, tmp_path)


@pytest.mark.slow
def test_under_a_cap_on_memory_many_tables_fit_and_huge_files_are_refused(tmp_path):
    code = """
        import pathlib, re, resource, signal, sys, pytest, tensorflow as tf, mxrec
        from mxrec.profiler import _inputs
        mxrec.SparseEmbedding(8).table.assign([1], [[1.0] * 8])
        used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (200, 200))
        folder = pathlib.Path(sys.argv[1])
        (folder / "checkpoint-000001").mkdir()
        for text in "[]," * (34 << 20), "0," * (50 << 20):
            for name in "checkpoint-000001/manifest.json", "matrix.json", "rank-0.jsonl":
                (folder / name).write_text(f"[{text}0]")
            with pytest.raises(tf.errors.DataLossError, match="limit of"):
                mxrec.read_changes(folder)
            for name in "matrix.json", "rank-0.jsonl":
                with pytest.raises(ValueError, match="limit of"):
                    _inputs.read([folder / name])
        del text
        layers = [mxrec.SparseEmbedding(8) for _ in range(1000)]
        for layer in layers:
            layer.table.assign([1], [[1.0] * 8])
        print(sum(int(layer.table.size()) for layer in layers))
    """
    assert run_python(code, tmp_path).stdout == "1000\n"


def test_a_model_that_is_given_another_optimizer_saves_that_one(tmp_path):
    train(trainer := click_model(), [0])
    mxrec.save_checkpoint(trainer, tmp_path)
    mxrec.restore_checkpoint(model := uncompiled(), tmp_path)
    model.compile("sgd", "mse")
    assert mxrec.restore_checkpoint(model, mxrec.save_checkpoint(model, tmp_path)) == 0


def test_a_process_that_is_forked_during_fit_still_ends_on_sigterm(tmp_path):
    def fork(*_, **__):
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    codes, forking = [], keras.callbacks.LambdaCallback(on_epoch_begin=fork)
    fit(click_model(), 1, forking, mxrec.callbacks.Checkpoint(tmp_path))
    assert codes == [-signal.SIGTERM]


def test_a_failed_pass_towards_an_earlier_checkpoint_leaves_nothing_behind(tmp_path):
    layer, copy = sgd_layer(name="items"), set()
    layer.table.assign([1, 3], np.ones((2, 1)))
    first = mxrec.save_checkpoint(layer, tmp_path)
    layer.table.remove([1, 3])
    layer.table.assign([2], [[1]])
    mxrec.save_checkpoint(layer, tmp_path)
    since = take(copy, mxrec.read_changes(tmp_path))
    since = take(copy, [next(mxrec.read_changes(first, since=since, batch_size=1))])
    take(copy, mxrec.read_changes(tmp_path, since=since))
    assert copy == {2}
