"""Makes each file-system call of a save, a restore, an export and the tools fail in turn.

The calls fail in the C library, so Python and TensorFlow report them as they really would. The
suite gives each call one of its errors, in rotation, and only samples the calls inside
`tf.saved_model.save`. This gives every call all of its errors:

python -m tests.saving.failing_calls
"""

import collections
import contextlib
import ctypes
import errno
import functools
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import mxrec
from mxrec._checkpoint import files, manifest
from mxrec._checkpoint.tools import erasing
from mxrec._comm import together
from mxrec._export import publishing
from mxrec._keras.saving import background
from mxrec._keras.saving.save import begin_save
from mxrec._tf.library import ops
from mxrec.distributed import DistributedOptimizer
from tests.helpers import process_environment, rows, sgd_layer, step

ONCE, THAT_CALL_FROM_THEN_ON, EVERY_CALL_FROM_THEN_ON = range(3)
# ENOENT stands for a network file system whose cache is behind.
ERRORS = {
    "open": "EIO EACCES EMFILE ENOSPC EROFS ENOENT",
    "opendir": "EIO EACCES EMFILE ESTALE ENOENT",
    "readdir": "EIO ESTALE",
    "stat": "EIO EACCES ESTALE ENOENT",
    "fstat": "EIO ESTALE",
    "readlink": "EIO EACCES",
    "read": "EIO ESTALE",
    "write": "ENOSPC EIO EDQUOT EFBIG",
    "fsync": "EIO ENOSPC",
    "close": "EIO EDQUOT",
    "flock": "ENOLCK EAGAIN ENOSYS",
    "mkdir": "ENOSPC EACCES EROFS EIO",
    "rmdir": "EBUSY EACCES EIO",
    "unlink": "EACCES EIO EROFS EBUSY",
    "rename": "EIO EACCES ENOSPC EROFS",
    "link": "EPERM ENOSPC EIO",
}


def contents(folder):
    return {
        str(Path(parent, name).relative_to(folder)): Path(parent, name).read_bytes()
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
        if Path(parent, name).exists()
    }


class Sweep:
    """`remote` sends the folder's calls the way of those of an object store: through TensorFlow."""

    def __init__(self, root, every_error, remote):
        self.place, self.original = Path(root, "place"), Path(root, "original")
        self.every_error, self.remote = every_error, remote
        self.counts = collections.Counter()
        self._library = ctypes.CDLL(os.environ["LD_PRELOAD"].split()[-1])
        self._library.call_name.restype = ctypes.c_char_p
        self.place.mkdir(parents=True, exist_ok=True)

    def attempt(self, action, *fault):
        local = files.local
        if self.remote:
            files.local = lambda path: None
        self._library.watch(bytes(self.place), *fault)
        try:
            action()
        except (tf.errors.OpError, RuntimeError, ValueError) as error:
            return error
        finally:
            self._library.watch(b"", 0, 0, 0)
            files.local = local
        return None

    def names(self):
        """Those of the last attempt's calls."""
        names = map(self._library.call_name, itertools.count())
        return [name.decode() for name in itertools.takewhile(bool, names)]

    def _reset(self, prepare):
        shutil.rmtree(self.place)
        shutil.copytree(self.original, self.place, symlinks=True)
        prepare()

    def run(self, prepare, action, check, until=None, stride=1):
        """Each run starts from what `place` holds now. `check` gets the error, if there was one."""
        shutil.copytree(self.place, self.original, symlinks=True)
        prepare()
        assert (error := self.attempt(action, -1, 0, 0)) is None, error
        check(None, None)
        names = self.names()
        turns = collections.Counter()
        for number, name in list(enumerate(names))[: until and names.index(until) : stride]:
            # TensorFlow takes a failure here for the folder's end. No object store does that.
            if self.remote and name == "readdir":
                continue
            for duration in range(3):
                codes = ["EIO"] if duration == EVERY_CALL_FROM_THEN_ON else ERRORS[name].split()
                turns[name, duration] += 1
                turn = (turns[name, duration] + duration) % len(codes)
                for code in codes if self.every_error else [codes[turn]]:
                    self._reset(prepare)
                    error = self.attempt(action, number, getattr(errno, code), duration)
                    self.counts["raised" if error else "returned"] += 1
                    try:
                        check(error, (code, duration))
                    except BaseException as failure:
                        failure.add_note(f"Call {number}, {name}: {code}, {duration=}. {error!r}")
                        raise
        return self.counts


class Numbered(keras.Layer):
    """Its table and its dense weight tell which save they are from."""

    def __init__(self):
        super().__init__()
        self.users = sgd_layer(name="users")
        self.number = self.add_weight((), "zeros", name="number")

    def become(self, number):
        self.users.table.assign([number], [[number]])
        self.number.assign(number)

    def held(self, first=1):
        number = int(self.number.numpy())
        assert rows(self.users) == {key: [key] for key in range(first, number + 1)}
        return number


def _history(sweep, deltas):
    """Saves 1, 2, and so on. The first is a link, and the second holds a file of the user's."""
    model = Numbered()
    for number, delta in enumerate(deltas, 1):
        model.become(number)
        mxrec.save_checkpoint(model, sweep.place, delta=delta, max_to_keep=None)
    Path(sweep.place, "checkpoint-000002", "notes").write_text("mine")
    if not sweep.remote:
        first = sweep.place / "checkpoint-000001"
        first.symlink_to(first.rename(sweep.place.with_name("pretrained")))
    return model


def _save_in_background(model, directory, delta, max_to_keep):
    """As the Checkpoint callback does, with a change to the table and the weight meanwhile."""
    background.start(begin_save(model, str(directory), delta, max_to_keep, in_background=True))
    try:
        model.become(5)
        background.finish()
    finally:
        model.users.table.remove([5])
        model.become(4)


def saving(sweep, delta, save=mxrec.save_checkpoint):
    """The save has a crash's remains to clear away, and a chain of two to delete."""
    model, other = _history(sweep, [False, True, False]), Numbered()
    crashed = shutil.copytree(sweep.place / "checkpoint-000003", sweep.place / "checkpoint-000000")
    (crashed / "manifest.json").rename(crashed / "unfinished")
    before, pretrained = contents(sweep.place), contents(sweep.place.with_name("pretrained"))
    base = json.loads(before["checkpoint-000003/manifest.json"])["id"]
    table, tried = model.users.table, set()

    def prepare():
        ops.mxrec_table_begin_snapshot(table.resource_handle, base, False, 0, False)
        ops.mxrec_table_end_snapshot(table.resource_handle, base, True)
        model.become(4)

    def check(error, fault):
        after = contents(sweep.place)
        assert after["checkpoint-000002/notes"] == b"mine"
        assert contents(sweep.place.with_name("pretrained")) == pretrained
        kept = {n for n in (1, 2, 3) if f"checkpoint-00000{n}/manifest.json" in after}
        for name, data in before.items():
            assert int(name[16]) not in kept or after[name] == data
        assert 1 in kept or 2 not in kept  # which builds on it
        assert kept == {1, 2, 3} or "checkpoint-000004/manifest.json" in after
        if "checkpoint-000004/manifest.json" in after:
            manifest.read(str(sweep.place / "checkpoint-000004"))
        else:
            assert error
        # What seems to be missing is left alone, with all that it might build on.
        if not error and (fault is None or fault[0] != "ENOENT"):
            assert kept == {3}
        # Many faults leave the same files, but for the random id. One trial of those is enough.
        left = frozenset(
            (name.rstrip("0123456789"), data if name.endswith(".bin") else None)
            for name, data in after.items()
        )
        if left not in tried:
            tried.add(left)
            mxrec.restore_checkpoint(other, sweep.place)
            assert other.held() == (4 if "checkpoint-000004/manifest.json" in after else 3)
            newest = mxrec.save_checkpoint(model, sweep.place, delta=delta, max_to_keep=1)
            mxrec.restore_checkpoint(other, newest)
            assert other.held() == 4
            assert not any("unfinished" in name or "lock" in name for name in contents(sweep.place))

    return sweep.run(prepare, lambda: save(model, sweep.place, delta=delta, max_to_keep=2), check)


def saving_on_ranks(sweep):
    """A call fails on one rank while `fit` saves in the background. Every rank must raise."""
    rank, size = together.rank_and_size()
    ids, saves = keras.Input((), dtype="int64"), sweep.place / "saves"
    layer = sgd_layer(name="users", is_dp=False)
    model = keras.Model(ids, layer(ids))
    model.compile(DistributedOptimizer(keras.optimizers.SGD(1.0)), lambda _, found: found)
    keys = np.tile(np.arange(4) + 4 * rank, 3)

    def fit():
        model.fit(
            keys, keys, 4, 1, 0, [mxrec.callbacks.Checkpoint(saves, every_steps=2)], shuffle=False
        )

    for failing in range(size):
        for turn, number in enumerate(itertools.count(0, 1 if sweep.every_error else 4)):
            fault = (number if rank == failing else -1, errno.EIO, turn % 3)
            error = sweep.attempt(fit, *fault)
            outcomes = together.all_gather("a test", [error is None, len(sweep.names())])
            assert len({returned for returned, _ in outcomes}) == 1, (fault, error)
            sweep.counts["raised" if error else "returned"] += 1
            steps = int(model.optimizer.iterations)
            if any(saves.glob("*/manifest.json")):
                restored = mxrec.restore_checkpoint(model, saves)
                assert error or restored == steps
                assert all(row == [-restored / 4 / size] for row in rows(layer).values())
            assert error or any(saves.glob("*/manifest.json"))
            together.all_gather("a test", None)
            if rank == 0:
                shutil.rmtree(saves, ignore_errors=True)
            together.all_gather("a test", None)
            if number >= outcomes[failing][1]:
                break
    return sweep.counts


def restoring(sweep):
    _history(sweep, [False, False, True])
    before, model = contents(sweep.place), Numbered()

    def prepare():
        model.users.table.remove([1, 2, 3])
        model.number.assign(0)

    def check(error, fault):
        assert model.held() == (0 if error else 3)
        assert contents(sweep.place) == before
        # A program starts afresh on this error, so only the file system may say so.
        assert not isinstance(error, tf.errors.NotFoundError) or fault[0] == "ENOENT"

    return sweep.run(prepare, lambda: mxrec.restore_checkpoint(model, sweep.place), check)


def erasing_a_key(sweep):
    """The key is in a full checkpoint that a delta follows, and in the remains of a crash."""
    model, secret = Numbered(), np.float32(1234.5678)
    model.users.table.assign([-1], [[secret]])
    for number in 1, 2:
        model.become(number)
        mxrec.save_checkpoint(model, sweep.place, delta=True)
    if not sweep.remote:
        crashed = shutil.copytree(
            sweep.place / "checkpoint-000001", sweep.place / "checkpoint-000000"
        )
        (crashed / "manifest.json").rename(crashed / "unfinished")
    Path(sweep.place, "checkpoint-000002", "notes").write_text("mine")
    erasing.WAIT_FOR_SAVE_SECONDS, erasing.WAIT_WITHOUT_LOCK_SECONDS, tried = 0.1, 0, set()

    def erase():
        mxrec.checkpoints.erase(sweep.place, "users", [-1])

    def require(is_erased):
        for number in 1, 2:
            mxrec.restore_checkpoint(model, sweep.place / f"checkpoint-00000{number}")
            assert rows(model.users).get(-1) in ([None] if is_erased else [None, [secret]])
            model.users.table.remove([-1])
            assert model.held() == number
        after = contents(sweep.place)
        assert after["checkpoint-000002/notes"] == b"mine"
        assert not (is_erased and secret.tobytes() in b"".join(after.values()))

    def check(error, _fault):
        after = contents(sweep.place)
        left = frozenset(
            (re.sub(r"\d{9,}", "", name), b'rased": []' in after[name]) for name in after
        )
        if (left, error is None) not in tried:
            tried.add((left, error is None))
            require(is_erased=error is None)
            erase()
            require(is_erased=True)

    return sweep.run(lambda: None, erase, check)


def rolling_back(sweep):
    model = _history(sweep, [False, True, False])
    step(model.users, lambda: 0 * model.users([1]))
    mxrec.save_checkpoint(model, sweep.place, max_to_keep=None)
    shutil.rmtree(sweep.place / "checkpoint-000003")
    before = contents(sweep.place)

    def check(error, _fault):
        assert before.items() <= contents(sweep.place).items()
        mxrec.restore_checkpoint(model, sweep.place)
        assert model.held() in ((2, 3) if error else (2,))

    return sweep.run(lambda: None, lambda: mxrec.checkpoints.rollback(sweep.place, 0), check)


def _served_model(value):
    """The graph, the keys and the rows all differ with the value."""
    layer = sgd_layer(default_value=value)
    layer.table.assign(np.arange(value), np.full((value, 1), value))
    return keras.Sequential([keras.Input((), dtype="int64"), layer])


def _write(folder, contents):
    for name, data in contents.items():
        files.make_folder(os.path.dirname(f"{folder}/{name}"))
        with files.writing(f"{folder}/{name}") as file:
            file.write(data)


def exporting(sweep, whole):
    """Tracing is slow, so unless `whole`, the new export's files are copied to the stage."""
    model, ready = _served_model(2), sweep.place.with_name("ready")
    mxrec.export_model(model, ready)
    mxrec.export_model(_served_model(1), sweep.place)
    old, new = contents(sweep.place), contents(ready)
    (sweep.place / "assets.extra").mkdir()
    (sweep.place / "assets.extra" / "warmup").write_text("mine")

    def publish(contents):
        with publishing.published(str(sweep.place), None) as stage:
            _write(stage, contents)

    def visible():
        found = contents(sweep.place)
        return {name: found.get(name) for name in old}

    def check(error, fault):
        found = visible()
        if whole and found != old:
            served = tf.saved_model.load(str(sweep.place))
            assert served.serve(np.arange(3)).numpy().tolist() == [[2]] * 3
        elif found != new:
            assert error
            if found != old:
                # Without links there is a time with no graph. Nothing is lost in it.
                assert sweep.remote and fault[1] != ONCE and found["saved_model.pb"] is None
                assert fault[0] == "ENOENT" or publishing.STAGE in error.__notes__[0]
                found = old
        if not whole:
            with (
                contextlib.suppress(KeyboardInterrupt),
                publishing.published(str(sweep.place), None),
            ):
                raise KeyboardInterrupt
            assert contents(sweep.place) == found | {"assets.extra/warmup": b"mine"}
            assert not any(path.is_symlink() for path in sweep.place.rglob("*"))
        assert (sweep.place / "assets.extra" / "warmup").read_text() == "mine"

    if not whole:
        return sweep.run(lambda: None, lambda: publish(new), check)
    export = functools.partial(mxrec.export_model, model, sweep.place)
    # TensorFlow's own calls come before the first sync. The rest are those of publishing.
    return sweep.run(lambda: None, export, check, "fsync", stride=1 if sweep.every_error else 13)


def adding_a_version(sweep):
    """A server lists the numbered folders, so none of those may ever be a part of an export."""
    mxrec.export_model(_served_model(1), sweep.place, version=1)
    exported = contents(sweep.place / "1")

    def publish():
        with publishing.published(str(sweep.place), 2) as stage:
            _write(stage, exported)

    def check(error, fault):
        versions = [path for path in sweep.place.iterdir() if not path.name.startswith(".")]
        assert all(contents(path) == exported for path in versions)
        assert len(versions) == 2 or (error and versions == [sweep.place / "1"])
        if len(versions) == 1:
            publish()
            assert sorted(os.listdir(sweep.place)) == ["1", "2"]

    return sweep.run(lambda: None, publish, check)


SCENARIOS = {
    "full save": functools.partial(saving, delta=False),
    "delta save": functools.partial(saving, delta=True),
    "background save": functools.partial(saving, delta=False, save=_save_in_background),
    "restore": restoring,
    "erase": erasing_a_key,
    "rollback": rolling_back,
    "version": adding_a_version,
    "publishing": functools.partial(exporting, whole=False),
    "export": functools.partial(exporting, whole=True),
}


def sweep_all(root, every_error, *chosen):
    warnings.simplefilter("ignore")
    for each in chosen:
        name, _, way = each.partition(", ")
        sweep = Sweep(Path(root, each), every_error, remote=way == "remote")
        print(json.dumps({each: SCENARIOS[name](sweep)}), flush=True)


def preloaded(folder):
    """The environment of a process whose calls can be made to fail."""
    library, source = Path(folder, "failing_calls.so"), Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", library, source, "-ldl"], check=True)
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}".strip()}


def run(root, every_error, scenarios, **arguments):
    code = "import sys; from tests.saving.failing_calls import sweep_all; "
    code += f"sweep_all(sys.argv[1], {every_error}, *sys.argv[2:])"
    command = [sys.executable, "-c", code, root, *scenarios]
    return subprocess.run(
        command, env=process_environment(**preloaded(root)), check=False, **arguments
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        everything = [*SCENARIOS, *(f"{name}, remote" for name in SCENARIOS if name != "export")]
        sys.exit(run(root, True, sys.argv[1:] or everything).returncode)
