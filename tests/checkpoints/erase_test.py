"""`erase` and `rollback`, with the trainers, followers and readers around a directory."""

import concurrent.futures
import itertools
import shutil
import threading

import keras
import numpy as np
import pytest

import mxrec
from mxrec import checkpoints
from mxrec._checkpoint import files, folder_lock, manifest
from mxrec._checkpoint.directory import Directory
from mxrec._checkpoint.tools import erasing
from mxrec._cli.main import main
from tests.checkpoints.histories import OPTIONS, Copy, all_bytes, history, ids_of, restored
from tests.helpers import FIXTURES, rows, sgd_layer, step, whole_state
from tests.models import batch, click_model, model_state, train
from tests.mpi import mpirun

ERASED = range(0, 40, 3)


def same_after_removal(folder, original, kind, ids, steps):
    """The twin of an erase is a removal from the restored table."""
    for number in steps:
        twin = restored(original, kind, step=number)
        twin.table.remove(ids)
        np.testing.assert_equal(whole_state(restored(folder, kind, step=number)), whole_state(twin))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", OPTIONS)
def test_every_step_restores_without_the_keys_and_their_bytes_are_gone(tmp_path, kind, seed):
    _, states = history(folder := tmp_path / "saved", kind, seed)
    original, ids = shutil.copytree(folder, tmp_path / "original"), ids_of(kind, ERASED)
    secrets = [each.encode() for each in ids] if kind == "strings" else []
    for number, state in states.items():
        twin = restored(original, kind, step=number)
        twin.table.remove(ids)
        gone = ~np.isin(state["keys"], list(rows(twin)))
        values = state.get("bfloat16_values", state["values"])
        secrets += [
            row.tobytes() for array in (values, state["optimizer_state"]) for row in array[gone]
        ]
    assert sum(secret in all_bytes(folder) for secret in secrets) > 20

    done = checkpoints.erase(folder, "users", [*ids, *ids_of(kind, [77])])
    assert (done.found + len(done.missing), done.missing[-1]) == (15, ids_of(kind, [77])[0])
    same_after_removal(folder, original, kind, ids, states)
    assert not any(secret in all_bytes(folder) for secret in secrets)
    for path in sorted(folder.glob("checkpoint-*")):
        [shard], stats = (
            manifest.read(str(path)).tables[0].shards,
            restored(path, kind).table.stats(),
        )
        assert (shard.keys, shard.pending_keys) == (stats["keys"], stats["pending_keys"])


def test_a_dry_run_says_the_same_and_changes_nothing(tmp_path, capsys):
    history(tmp_path, "plain")
    before, keys = all_bytes(tmp_path), [*map(str, ids_of("plain", ERASED)), "5"]
    command = ["erase", str(tmp_path), "--table", "users", "--key", *keys]
    assert main([*command, "--dry-run"]) == 0
    planned = capsys.readouterr().out
    assert all_bytes(tmp_path) == before
    assert main(command) == 0
    assert capsys.readouterr().out == planned.replace("Would erase", "Erased")
    assert "Not found: 1 key(s), such as ['5']" in planned and "exports" in planned


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("delta", [False, True])
def test_trainers_followers_and_readers_drop_the_keys(tmp_path, delta, restarts):
    trainer, _ = history(tmp_path, "strings")
    ids, followers, copies = ids_of("strings", ERASED), [], []
    for _ in range(2):
        followers.append(restored(tmp_path, "strings", rows_only=True))
        copies.append(Copy().follow(tmp_path))
    checkpoints.erase(tmp_path, "users", ids)
    mxrec.restore_checkpoint(followers[0], tmp_path, rows_only=True)
    assert not followers[0].table.contains(ids).numpy().any()
    assert copies[0].follow(tmp_path) == rows(followers[0])

    # The others look again only after the next save.
    trainer = restored(tmp_path, "strings") if restarts else trainer
    step(trainer, lambda: trainer(ids_of("strings", [1, 1]), training=True))
    mxrec.save_checkpoint(trainer, tmp_path, delta=delta, max_to_keep=None)
    assert not trainer.table.contains(ids).numpy().any()
    assert not any(each.encode() in all_bytes(tmp_path) for each in ids)
    mxrec.restore_checkpoint(followers[1], tmp_path, rows_only=True)
    assert rows(followers[1]) == copies[1].follow(tmp_path) == rows(trainer)

    # A person who comes back is a new key, which no earlier erasure takes.
    step(trainer, lambda: trainer(ids[:1] * 2, training=True))
    for _ in range(2):
        mxrec.save_checkpoint(trainer, tmp_path, delta=delta, max_to_keep=None)
        assert copies[0].follow(tmp_path) == copies[1].follow(tmp_path) == rows(trainer)
    checkpoints.erase(tmp_path, "users", ["someone else"])
    assert restored(tmp_path, "strings").table.contains(ids[:1])


def test_weights_that_a_trainer_kept_aside_do_not_bring_the_keys_back(tmp_path):
    trainer, _ = history(tmp_path, "plain", deltas=[False])
    best, ids = trainer.get_weights(), ids_of("plain", ERASED)
    checkpoints.erase(tmp_path, "users", ids)
    mxrec.save_checkpoint(trainer, tmp_path)
    trainer.set_weights(best)
    mxrec.save_checkpoint(trainer, tmp_path)
    assert not restored(tmp_path, "plain").table.contains(ids).numpy().any()

    # Weights from after the erasure keep a person who came back.
    step(trainer, lambda: trainer(ids[:1], training=True))
    trainer.set_weights(trainer.get_weights())
    mxrec.save_checkpoint(trainer, tmp_path)
    assert restored(tmp_path, "plain").table.contains(ids[:1])


def test_an_unfinished_accumulation_loses_only_those_keys_gradients(tmp_path):
    def new_model():
        model = keras.Sequential(
            [keras.Input((), dtype="string"), sgd_layer(name="t", keep_strings=True)]
        )
        model.compile(keras.optimizers.SGD(gradient_accumulation_steps=2), "mse")
        return model

    def learn(model, *ids):
        model.train_on_batch(np.array(ids, object), np.ones((len(ids), 1)))

    learn(model := new_model(), "stays", "secret", "secret", "too")
    mxrec.save_checkpoint(model, tmp_path)
    assert checkpoints.erase(tmp_path, "t", ["secret"]).found == 1
    mxrec.restore_checkpoint(resumed := new_model(), tmp_path)
    mxrec.save_checkpoint(model, tmp_path)
    assert b"secret" not in all_bytes(tmp_path)
    for each in model, resumed:
        learn(each, "stays")
        strings, values = each.layers[0].table.export(strings=True)
        assert (list(strings.numpy()), list(values.numpy()[:, 0])) == (
            [b"stays", b"too"],
            [1.25, 0.25],
        )


class Subclass(mxrec.SparseEmbedding):
    pass


@pytest.mark.parametrize("kind", [mxrec.SparseEmbedding, Subclass])
def test_a_table_that_keras_numbers_anew_in_each_run_is_still_found(tmp_path, kind):
    def new_model(order=("user", "item")):
        keras.backend.clear_session(free_memory=False)
        layers = dict(sorted({name: kind(1) for name in order}.items(), reverse=True))
        inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "item")}
        for layer in layers.values():
            layer.table.assign([1, 2], [[1], [2]])
        return keras.Model(inputs, [layers[name](inputs[name]) for name in inputs]), layers

    runs = [new_model(), new_model(("item", "user")), new_model()]
    for model, _ in runs[:2]:
        mxrec.save_checkpoint(model, tmp_path)
    assert len(checkpoints.erase(tmp_path, runs[1][1]["user"].name, [1]).checkpoints) == 2
    mxrec.save_checkpoint(runs[2][0], tmp_path)
    for folder in tmp_path.glob("checkpoint-*"):
        model, layers = new_model()
        mxrec.restore_checkpoint(model, folder)
        assert [set(rows(layer)) for layer in layers.values()] == [{2}, {1, 2}]


def test_it_names_the_copies_that_it_cannot_reach(tmp_path):
    history(folder := tmp_path / "saved", "plain", deltas=[False, True])
    first = folder / "checkpoint-000001"
    first.symlink_to(first.rename(tmp_path / "pretrained"))
    (folder / "model.keras").write_text("mine")
    (renamed := sgd_layer(name="people")).table.assign(ids_of("plain", [0]), [[1]])
    mxrec.save_checkpoint(renamed, folder)
    before, ids = all_bytes(tmp_path / "pretrained"), ids_of("plain", ERASED)
    unreached = "\n".join(checkpoints.erase(folder, "users", ids).unreached)
    for words in "000001, which is a link", "'people' of checkpoint-000003", "model.keras":
        assert words in unreached
    assert all_bytes(tmp_path / "pretrained") == before
    assert main(["erase", str(folder), "--table", "users", f"--key={ids[0]}"]) == 1
    assert not restored(folder, "plain", step=4).table.contains(ids).numpy().any()


def test_a_damaged_checkpoint_is_an_error_once_the_others_are_done(tmp_path):
    history(tmp_path, "plain", deltas=[False, False])
    (tmp_path / "checkpoint-000001/manifest.json").write_text("{")
    with pytest.raises(mxrec.errors.DataLossError, match=r"000001.*may still be there"):
        checkpoints.erase(tmp_path, "users", ids_of("plain", ERASED))
    assert not restored(tmp_path, "plain").table.contains(ids_of("plain", ERASED)).numpy().any()


def test_a_save_under_way_is_waited_for_and_a_crashed_one_is_cleared(tmp_path):
    history(tmp_path, "strings", deltas=[False, False, False])
    for number in 2, 3:
        (tmp_path / f"checkpoint-00000{number}/manifest.json").rename(
            tmp_path / f"checkpoint-00000{number}/unfinished"
        )
    ids, folder = ids_of("strings", ERASED), tmp_path / "checkpoint-000003"
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with folder_lock.locked(str(tmp_path)):
            running = pool.submit(checkpoints.erase, tmp_path, "users", ids)
            assert concurrent.futures.wait([running], 0.5).not_done
            (folder / "unfinished").rename(folder / "manifest.json")
        running.result()
    assert not any(each.encode() in all_bytes(tmp_path) for each in ids)
    assert rows(restored(tmp_path, "strings", step=6))


@pytest.mark.parametrize("calls", range(8))
@pytest.mark.parametrize("moment", ["_mark", "remove_files"])
def test_a_checkpoint_that_is_pruned_at_any_point_of_its_rewrite_is_gone(
    tmp_path, monkeypatch, moment, calls
):
    """The pruning starts at `moment` of the erase, and stalls after some calls until it ends."""
    trainer, name = sgd_layer(name="users"), "checkpoint-000001"
    trainer.table.assign([1, 2], np.ones((2, 1)))
    for _ in range(2):
        mxrec.save_checkpoint(trainer, tmp_path)
    stalled, go_on, count = threading.Event(), threading.Event(), itertools.count()

    def prune():
        with folder_lock.locked(str(tmp_path)):
            Directory(str(tmp_path)).delete(name)
        stalled.set()

    def stall(*_):
        if threading.current_thread() is pruning and next(count) == calls:
            stalled.set()
            go_on.wait()

    def start(_, folder, *rest):
        if folder == name and pruning.ident is None:
            pruning.start()
            stalled.wait()

    def finish(*_):
        if pruning.ident is not None:
            go_on.set()
            pruning.join()

    def precede(owner, attribute, action):
        original = getattr(owner, attribute)
        monkeypatch.setattr(owner, attribute, lambda *given: action(*given) or original(*given))

    pruning = threading.Thread(target=prune, daemon=True)
    for call in "entries", "rename", "remove", "remove_empty_folder":
        precede(files, call, stall)
    precede(Directory, moment, start)
    precede(erasing._Run, "_wait_for_saves", finish)
    assert checkpoints.erase(tmp_path, "users", [1]).found == 1
    assert go_on.is_set() and Directory(str(tmp_path)).names() == ["checkpoint-000002"]
    assert [batch.keys.tolist() for batch in mxrec.read_changes(tmp_path)] == [[2]]


@pytest.mark.slow
def test_erasures_beside_a_trainer_and_a_follower_stop_neither(tmp_path):
    trainer, done = sgd_layer(name="users", keep_strings=True), threading.Event()
    people = [f"person-{number}." for number in range(25)]
    trainer.table.assign([*people, "stays"], np.ones((26, 1)))
    mxrec.save_checkpoint(trainer, tmp_path)

    def save():
        for number in range(10**6):
            trainer.table.assign([f"new-{number}"], [[2]])
            mxrec.save_checkpoint(trainer, tmp_path, delta=number % 4 > 0, max_to_keep=2)
            if done.is_set():
                return

    def follow():
        follower = sgd_layer(name="users")
        while not done.is_set():
            mxrec.restore_checkpoint(follower, tmp_path)
            assert follower.table.contains(["stays"])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        others = pool.submit(save), pool.submit(follow)
        try:
            for person in people:
                assert checkpoints.erase(tmp_path, "users", [person]).found == 1
        finally:
            done.set()
    for each in others:
        each.result()
    assert b"person" not in all_bytes(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 0


@pytest.mark.parametrize("fixture", ["format_1/checkpoints", "format_2", "release_0_2/shards"])
def test_released_checkpoints_are_erased_and_rolled_back(tmp_path, fixture):
    def contents(**arguments):
        batches = mxrec.read_changes(folder, **arguments)
        return {
            (b.table, k): r
            for b in batches
            for k, r in zip(b.keys.tolist(), b.rows.tolist(), strict=True)
        }

    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "saved")
    first = manifest.read(str(folder / "checkpoint-000001")).step
    before = contents(step=first)
    table, key = next(iter(before))
    del before[table, key]
    assert checkpoints.erase(folder, table, [key]).found == 1
    checkpoints.rollback(folder, first)
    assert contents() == before


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_rollback_is_taken_up_and_deletes_nothing(tmp_path, kind):
    _, states = history(tmp_path, kind)
    follower, copy = restored(tmp_path, kind, rows_only=True), Copy().follow(tmp_path)
    for number in 4, 10, 2:
        checkpoints.rollback(tmp_path, number)
        np.testing.assert_equal(whole_state(trainer := restored(tmp_path, kind)), states[number])
        assert mxrec.restore_checkpoint(follower, tmp_path, rows_only=True) == number
        assert rows(follower) == copy.follow(tmp_path) == rows(trainer)
    for _ in range(3):
        mxrec.save_checkpoint(trainer, tmp_path, max_to_keep=1)
    for number in 4, 6, 8, 10, 12:
        np.testing.assert_equal(whole_state(restored(tmp_path, kind, step=number)), states[number])


def test_training_after_a_rollback_equals_training_that_never_went_on(tmp_path, capsys):
    model, twin, resumed = (click_model(gradient_accumulation_steps=2) for _ in range(3))
    for numbers in range(3), range(10, 14):
        train(model, numbers)
        mxrec.save_checkpoint(model, tmp_path, delta=True)
    assert main(["rollback", str(tmp_path), "--step", "1"]) == 0
    assert "checkpoint-000003" in capsys.readouterr().out
    mxrec.restore_checkpoint(resumed, tmp_path)
    train(resumed, range(3, 6))
    train(twin, range(6))
    np.testing.assert_equal(model_state(resumed), model_state(twin))
    np.testing.assert_equal(resumed(batch(0)[0]).numpy(), twin(batch(0)[0]).numpy())


def test_a_rollback_never_brings_an_erased_key_back(tmp_path):
    history(folder := tmp_path / "saved", "plain")
    backup, ids = (
        shutil.copytree(folder / "checkpoint-000001", tmp_path / "backup"),
        ids_of("plain", ERASED),
    )
    checkpoints.erase(folder, "users", ids)
    checkpoints.rollback(folder, 4)
    assert not restored(folder, "plain").table.contains(ids).numpy().any()
    shutil.rmtree(folder / "checkpoint-000001")
    backup.rename(folder / "checkpoint-000001")
    with pytest.raises(mxrec.errors.FailedPreconditionError, match="Run the erase again"):
        checkpoints.rollback(folder, 2)


def test_a_rollback_to_a_damaged_step_changes_nothing(tmp_path):
    history(tmp_path, "plain")
    shard = tmp_path / "checkpoint-000001/table-0-shard-0.bin"
    shard.write_bytes(shard.read_bytes()[:-1] + bytes([shard.read_bytes()[-1] ^ 1]))
    with pytest.raises(mxrec.errors.DataLossError):
        checkpoints.rollback(tmp_path, 4)
    assert len(list(tmp_path.iterdir())) == 6


@pytest.mark.slow
def test_two_ranks_save_drop_erased_keys_and_take_state(tmp_path):
    code = """
        import sys, keras, numpy as np, mxrec
        from mxrec._comm import together
        from tests.helpers import sgd_layer, step
        layer, folder, keys = sgd_layer(name="users"), sys.argv[1], np.arange(40)
        rank = mxrec.distributed.get_rank_id()
        for number, delta in enumerate([False, True, True]):
            own = keys[rank :: 2][number * 5 :]
            layer.table.assign(own, own[:, None] + 100.0 * number)
            step(layer, lambda: 0 * layer([39]))
            if number == 2:
                erase = lambda: mxrec.checkpoints.erase(folder, "users", range(0, 40, 3)).found
                assert together.on_first_rank("erase", erase) == 14
            mxrec.save_checkpoint(layer, folder, delta=delta)

        layer = sgd_layer(optimizer=keras.optimizers.Adagrad(1.0, epsilon=0))
        own = keys[rank :: 2]
        layer.table.assign(own, np.zeros((20, 1)), [(own[:, None] + 2.0) ** 2 - 1])
        step(layer, lambda: layer(keys))
        np.testing.assert_allclose(layer(keys)[:, 0], -1 / (keys + 2), 1e-6)
    """
    mpirun(2, code, tmp_path)
    layer, kept = sgd_layer(name="users"), [key for key in range(40) if key % 3]
    for number in 2, 1, 0:
        checkpoints.rollback(tmp_path, number + 1)
        mxrec.restore_checkpoint(layer, tmp_path)
        assert rows(layer) == {key: [key + 100 * min(number, key // 10)] for key in kept}
        assert checkpoints.dump(tmp_path, "users", output=tmp_path / "x.npy").rows == len(kept)
    assert checkpoints.diff(tmp_path, 1, 3)[0].changed == sum(key >= 10 for key in kept)


def test_a_stored_erasure_of_version_1_still_acts(tmp_path):
    folder = shutil.copytree(FIXTURES / "erasure_1", tmp_path / "saved")
    assert [batch.removed.tolist() for batch in mxrec.read_changes(folder, since=0)] == [[-7]]
    mxrec.restore_checkpoint(follower := sgd_layer(name="users"), folder)
    (trainer := sgd_layer(name="users")).table.assign([-7, 2**62], [[1], [2]])
    mxrec.save_checkpoint(trainer, folder)
    assert rows(follower) == rows(trainer) == {2**62: [2]}


def test_without_locks_an_unfinished_save_is_named_and_never_deleted(monkeypatch):
    monkeypatch.setattr(erasing, "WAIT_WITHOUT_LOCK_SECONDS", 0)
    history(place := "memory://runs/unfinished", "plain", deltas=[False, False])
    files.rename(
        f"{place}/checkpoint-000002/manifest.json", f"{place}/checkpoint-000002/unfinished"
    )
    with pytest.raises(mxrec.errors.AbortedError, match=r"000002.*after the trainer's next save"):
        checkpoints.erase(place, "users", ids := ids_of("plain", ERASED))
    assert len(files.entries(f"{place}/checkpoint-000002")) == 3
    mxrec.save_checkpoint(layer := restored(place, "plain"), place)
    assert not layer.table.contains(ids).numpy().any()
    assert checkpoints.erase(place, "users", ids).is_complete
