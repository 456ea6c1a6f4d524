"""The storage modes, and what goes wrong with disks."""

import copy
import os
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import (
    assert_close,
    file_size_limit,
    on_disk,
    rows,
    run_python,
    sgd_layer,
    step,
    whole_state,
)


class DictTable:
    """Adagrad at rate 1 from zero rows, admission at 2 and eviction at 6, in plain Python."""

    def __init__(self):
        self.rows, self.counts, self.seen, self.clock = {}, {}, {}, 0

    def lookup(self, keys):
        return np.reshape([self.rows.get(key, np.zeros((2, 3)))[0] for key in keys], (-1, 3))

    def train(self, keys, upstream):
        self.clock += 1
        for key in set(keys):
            self.seen[key] = self.clock
            if key not in self.rows:
                self.counts[key] = self.counts.get(key, 0) + (keys == key).sum()
                if self.counts[key] < 2:
                    continue
                self.create(key)
            gradient, (values, squares) = upstream[keys == key].sum(0), self.rows[key]
            squares += gradient**2
            values -= gradient / np.sqrt(squares + 1e-7)

    def create(self, key):
        self.counts.pop(key, None)
        self.rows[key], self.seen[key] = np.array([[0.0] * 3, [0.1] * 3]), self.clock

    def assign(self, keys, values):
        for key, row in zip(keys, values, strict=True):
            if key not in self.rows:
                self.create(key)
            self.rows[key][0] = row

    def remove(self, keys):
        for key in keys:
            for part in (self.rows, self.counts, self.seen):
                part.pop(key, None)

    def evict(self):
        before = len(self.rows)
        self.remove([key for key, seen in self.seen.items() if self.clock - seen >= 6])
        return before - len(self.rows)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_every_mode_behaves_like_a_dict_and_they_agree_bit_for_bit(tmp_path, seed):
    modes = [
        {},
        {"device_vocabulary_size": 200},
        {"host_vocabulary_size": 200, "device_vocabulary_size": 5},
        on_disk(tmp_path, 40, 160),
        on_disk(tmp_path, 1, 199),
    ]
    adagrad = keras.optimizers.Adagrad(1.0)
    thresholds = {"access_threshold": 2, "eviction_threshold": 6}
    layers = [sgd_layer(3, optimizer=adagrad, seed=0, **thresholds, **mode) for mode in modes]
    model, saved, rng = DictTable(), None, np.random.default_rng(seed)
    actions = ["train"] * 5 + ["lookup", "assign", "remove", "evict", "save", "save", "restore"]
    for action in rng.choice(actions, 120):
        keys = (rng.zipf(1.1, rng.integers(0, 90)) % 200 - 100) * 2**56
        values = rng.normal(size=(len(keys), 3)).astype(np.float32)
        evicted, shift = model.evict() if action == "evict" else None, rng.integers(5)
        for i, layer in enumerate(layers):
            if action == "train":
                step(layer, lambda: layer(keys, training=True) * values)  # noqa: B023
            elif action == "lookup":
                assert_close(layer(keys), model.lookup(keys), 1e-4)
            elif action == "assign":
                layer.table.assign(keys, values)
            elif action == "remove":
                layer.table.remove(keys[::4])
            elif action == "evict":
                assert layer.table.evict() == evicted
            elif action == "save":
                mxrec.save_checkpoint(layer, tmp_path / str(i), delta=True)
            elif saved:
                # Often from a table in another mode.
                mxrec.restore_checkpoint(layer, tmp_path / str((i + shift * (shift > 2)) % 5))
        if action in ("train", "assign"):
            getattr(model, action)(keys, values)
        elif action == "remove":
            model.remove(keys[::4])
        elif action == "save":
            saved = copy.deepcopy(model)
        elif action == "restore" and saved:
            model = copy.deepcopy(saved)

        state, *others = map(whole_state, layers)
        np.testing.assert_equal(others, [state] * 4)
        assert state["keys"].tolist() == sorted(model.rows)
        assert_close(state["values"], model.lookup(state["keys"]), 1e-4)
        assert state["last_seen"].tolist() == [model.seen[key] for key in state["keys"]]
        assert state["pending"] == sorted([k, n, model.seen[k]] for k, n in model.counts.items())


@pytest.mark.parametrize("optimizer", ["adam", "rowwise_adagrad"])
def test_large_steps_on_disk_equal_those_in_ram(tmp_path, optimizer):
    states = []
    for mode in (
        {},
        {**on_disk(tmp_path, 5000), "ssd_data_path": [tmp_path / "a", tmp_path / "b"]},
    ):
        layer = mxrec.SparseEmbedding(24, combiner="mean", optimizer=optimizer, seed=1, **mode)
        rng = np.random.default_rng(0)
        for size in (500, 5000, 200, 500, 5000, 200):
            ids = rng.zipf(1.05, (size, 8)) % 60_000
            step(layer, lambda: tf.sin(layer(ids, training=True) + 1))  # noqa: B023
        states.append((whole_state(layer), layer(np.arange(60_000)).numpy()))
    np.testing.assert_equal(*states)
    stats = layer.table.stats()
    assert stats["keys"] - stats["disk_keys"] == 5000


def filled(folder, keys=3000, ram_rows=100, **arguments):
    layer = sgd_layer(64, **on_disk(folder, ram_rows), **arguments)
    layer.table.assign(np.arange(keys), np.arange(keys)[:, None] * np.ones(64))
    return layer


def test_a_scan_of_cold_keys_does_not_flush_the_hot_ones(tmp_path):
    layer, hot = filled(tmp_path, 30_000, 1000), np.arange(0, 30_000, 50)
    for keys in [hot] * 3 + np.split(np.arange(30_000), 100):
        step(layer, lambda keys=keys: layer(keys))
    reads = 3 * len(hot) + 30_000
    misses = (1 - layer.table.stats()["cache_hit_rate"]) * reads
    layer(hot)
    assert layer.table.stats()["cache_hit_rate"] == pytest.approx(1 - misses / (reads + len(hot)))


def test_files_stay_in_proportion_to_the_rows(tmp_path):
    layer, rng = filled(tmp_path, 20_000, 2000), np.random.default_rng(0)
    for _ in range(60):
        step(layer, lambda: layer(rng.integers(0, 20_000, 1000)))
    assert 18_000 * 256 <= layer.table.stats()["disk_bytes"] <= 1.45 * 18_000 * 256


def scratch_files(folder):
    links = list(Path("/proc/self/fd").iterdir())
    return [link for link in links if link.exists() and os.readlink(link).startswith(str(folder))]


@pytest.mark.slow
def test_tables_share_a_folder_and_leave_nothing_in_it(tmp_path):
    first, second = filled(tmp_path), filled(tmp_path)
    step(first, lambda: first(np.arange(3000)))
    assert_close(second(np.arange(3000)) - first(np.arange(3000)), np.ones((3000, 64)), 0)
    code = """
        import os, signal, sys
        from tests.table.storage_test import filled
        assert filled(sys.argv[1]).table.stats()["disk_keys"]
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_python(code, tmp_path, check=False).returncode == -signal.SIGKILL
    assert scratch_files(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_full_tiers_name_both_sizes(tmp_path):
    layer = sgd_layer(**on_disk(tmp_path, 2, 3))
    step(layer, lambda: layer(range(5)))
    with pytest.raises(tf.errors.ResourceExhaustedError, match="ssd_vocabulary_size=5"):
        step(layer, lambda: layer([0, 5]))
    assert rows(layer) == dict.fromkeys(range(5), [-1])  # noqa: RUF024


def test_a_full_disk_loses_nothing_and_training_goes_on_once_there_is_room(tmp_path):
    layer = filled(tmp_path, 1000, 500)
    keys = np.arange(1000)
    with (
        file_size_limit(100_000),
        pytest.raises(tf.errors.ResourceExhaustedError, match="No row is lost"),
    ):
        for start in range(1000, 9000, 400):
            before = whole_state(layer)
            step(layer, lambda start=start: layer(np.arange(400) + start))
    np.testing.assert_equal(whole_state(layer), before)
    step(layer, lambda: layer(np.arange(9000)))
    assert_close(layer(keys)[:, 0], keys - 1, 0)


def test_rows_that_a_full_disk_refuses_after_a_large_step_stay_in_ram(tmp_path):
    layer = sgd_layer(64, **on_disk(tmp_path, 10))
    with file_size_limit(1000):
        step(layer, lambda: layer(np.arange(5000)))
        assert_close(layer(np.arange(5000)), -np.ones((5000, 64)), 0)
        with pytest.raises(tf.errors.ResourceExhaustedError, match="cannot write rows"):
            step(layer, lambda: layer([1]))
    step(layer, lambda: layer([1]))
    assert layer.table.stats()["disk_keys"] == 4990
    assert_close(layer([1, 4999])[:, 0], [-2, -1], 0)


def test_a_failed_read_is_an_error_that_changes_nothing(tmp_path):
    layer = filled(tmp_path)
    before = whole_state(layer)
    contents = {link: link.read_bytes() for link in scratch_files(tmp_path)}
    for link in contents:
        os.truncate(link, 0)
    for call in (lambda: layer(np.arange(3000)), lambda: layer.table.export()):
        with pytest.raises(tf.errors.DataLossError, match="cut short"):
            call()
    for link, data in contents.items():
        link.write_bytes(data)
    np.testing.assert_equal(whole_state(layer), before)


@pytest.mark.parametrize("folder", ["/proc/version/below", "/proc"])
def test_an_unwritable_folder_is_named_at_creation(folder):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"'{folder}'.*writable folder"):
        sgd_layer(**on_disk(folder, 1))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"host_vocabulary_size": 0}, ValueError, "needs rows in RAM"),
        ({"ssd_data_path": None}, ValueError, "go together"),
        ({"ssd_data_path": []}, ValueError, "go together"),
        ({"ssd_vocabulary_size": 0}, ValueError, "go together"),
        ({"ssd_data_path": 7}, TypeError, "ssd_data_path=7"),
        ({"ssd_data_path": "gs://bucket"}, ValueError, "local folders"),
    ],
)
def test_bad_arguments_are_named(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        sgd_layer(**(on_disk(tmp_path, 1) | changes))


def test_the_size_rules_apply_to_ssd_mode(tmp_path):
    mxrec.init(use_dynamic=False)
    assert sgd_layer(send_count=4, **on_disk(tmp_path, 4))([1]).shape == (1, 1)
    with pytest.raises(ValueError, match="`host_vocabulary_size` to 4"):
        sgd_layer(send_count=4, **on_disk(tmp_path, 3))([1])


@pytest.mark.slow
def test_a_forked_child_leaves_its_parent_untouched_and_reads_nothing_stale(tmp_path):
    code = """
        import os, sys, traceback, numpy as np, pytest, tensorflow as tf
        from tests.helpers import on_disk, sgd_layer, step

        # A fork has none of TensorFlow's threads.
        tf.config.threading.set_intra_op_parallelism_threads(1)
        layer, keys = sgd_layer(name="items", **on_disk(sys.argv[1], 64)), np.arange(512)
        values = keys[:, None].astype(np.float32)
        layer.table.assign(keys, values)

        def in_a_fork(checks, first=lambda: None):
            wait, go = os.pipe()
            if (child := os.fork()) == 0:
                try:
                    os.read(wait, 1)
                    checks()
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            first()
            os.write(go, b"!")
            assert os.waitpid(child, 0)[1] == 0

        def refuses(*calls):
            for call in calls:
                with pytest.raises(tf.errors.FailedPreconditionError, match="'items'.*spawn"):
                    call()

        def writes():
            refuses(
                lambda: layer.table.assign(keys, -values),
                lambda: layer.table.assign([999], [[1.0]]),
                lambda: step(layer, lambda: layer(keys, training=True)),
            )
            np.testing.assert_equal(layer(keys).numpy(), values)
            layer.table.remove(keys)

        def restores():
            layer.table._restore_from_tensors(layer.table._serialize_to_tensors())
            step(layer, lambda: layer(keys, training=True))
            np.testing.assert_equal(layer(keys).numpy(), values - 1)

        for checks in writes, restores:
            in_a_fork(checks)
            np.testing.assert_equal(layer(keys).numpy(), values)
        in_a_fork(
            lambda: refuses(lambda: layer(keys), layer.table.export),
            first=lambda: layer.table.assign(keys, -values),
        )
        np.testing.assert_equal(layer(keys).numpy(), -values)
    """
    run_python(code, tmp_path)


@pytest.mark.slow
def test_130_tables_are_saved_and_restored_with_1024_descriptors(tmp_path):
    code = """
        import os, resource, sys, keras, numpy as np, pytest, tensorflow as tf, mxrec
        from tests.helpers import on_disk, sgd_layer

        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        os.chdir(sys.argv[1])
        layers = [sgd_layer(64, **on_disk("scratch", 10)) for _ in range(130)]
        ids = keras.Input((), dtype="int64")
        model = keras.Model(ids, [layer(ids) for layer in layers])
        # Enough rows to reach every file of a table.
        keys = np.arange(1100)
        values = np.repeat(keys[:, None], 64, 1).astype(np.float32)
        for number, layer in enumerate(layers):
            layer.table.assign(keys, values + number)
        mxrec.save_checkpoint(model, "checkpoints")
        for _ in range(2):
            for layer in layers:
                layer.table.remove(keys)
            mxrec.restore_checkpoint(model, "checkpoints")
            for number, layer in enumerate(layers):
                assert layer.table.stats()["disk_keys"] == 1090
                assert np.array_equal(layer(keys), values + number)

        with pytest.raises(tf.errors.ResourceExhaustedError, match="descriptor.*ulimit -n"):
            for _ in range(1024):
                layers.append(layers[0].table._create_resource())
        layers.clear()
    """
    run_python(code, tmp_path)
