"""mxrec's measurements that involve disks or long streams. Each returns named figures."""

import collections
import itertools
import os
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mxrec
from benchmarks import memory
from benchmarks.contenders._tensorflow import call_times, training_step, use_threads
from benchmarks.contenders.ours import filled_layer, new_layer
from benchmarks.workloads import A, Workload

__all__ = ["use_threads"]

_WARM_UP_STEPS = 150
_COLD_STEPS = 12
_DENSE_UNITS = 512


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _drop_page_cache(folder: str) -> None:
    """For this process's scratch files alone."""
    for link in list(Path("/proc/self/fd").iterdir()):
        if link.exists() and os.readlink(link).startswith(folder):
            os.fdatasync(int(link.name))
            os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)


def tiered(rows: int, folder: str | None) -> dict[str, float]:
    """No batch repeats, or a rotation's cold rows would all come to rest in RAM."""
    workload = Workload(rows=rows)
    batches = [
        tf.constant(workload.keys[b[0]]) for b in workload.batches("zipf", _WARM_UP_STEPS + 110)
    ]
    small = filled_layer(Workload(rows=100_000))
    training_step(workload, small, small, keras.optimizers.SGD())(batches[0])
    sizes = {"host_vocabulary_size": rows // 10, "ssd_vocabulary_size": rows - rows // 10}
    with memory.watch() as used:
        layer = filled_layer(workload, **({**sizes, "ssd_data_path": folder} if folder else {}))
        call = training_step(workload, layer, layer, keras.optimizers.SGD())
        for batch in batches[:_WARM_UP_STEPS]:
            call(batch)
        ids = A.bags * A.width
        early_hits = layer.table.stats()["cache_hit_rate"] * _WARM_UP_STEPS * ids
        figures = {"warm": statistics.median(call_times(call, batches[_WARM_UP_STEPS:-10]))}
    hits = layer.table.stats()["cache_hit_rate"] * (_WARM_UP_STEPS + 100) * ids - early_hits
    if folder:
        cold = call_times(call, batches[-10:], lambda: _drop_page_cache(folder))
        figures["cold"] = statistics.median(cold)
    return figures | {
        "hit rate": hits / (100 * ids),
        "peak": used.peak_growth,
        "files": layer.table.stats()["disk_bytes"],
    }


def _two_part_model(layer: Any, depth: int) -> keras.Model:
    ids = keras.Input((A.width,), dtype="int64")
    hidden = layer(ids)
    for _ in range(depth):
        hidden = keras.layers.Dense(_DENSE_UNITS, "tanh")(hidden)
    model = keras.Model(ids, keras.layers.Dense(1)(hidden))
    model.compile("sgd", "mse")
    return model


def _fit_times(model: keras.Model, data: tf.data.Dataset, *callbacks: Any) -> np.ndarray:
    """The seconds from the end of each batch to that of the next."""
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
    )
    model.fit(data, verbose=0, shuffle=False, callbacks=[*callbacks, clock])
    return np.diff(ends)


def _fresh_batches(workload: Workload, count: int) -> tf.data.Dataset:
    ids = workload.keys[workload.batches("zipf", count)[:, 0]]
    return tf.data.Dataset.from_tensor_slices((ids, (ids[..., 0] % 2).astype(np.float32)))


def prefetched(rows: int, rounds: int, folder: str) -> dict[str, Any]:
    """The milliseconds of a step of `fit`, with a dense part that takes as long as the reads.

    The page cache is dropped before each short run, and no batch repeats.
    """
    workload = Workload(rows=rows)
    sizes = {"host_vocabulary_size": rows // 10, "ssd_vocabulary_size": rows - rows // 10}
    ram, disk = filled_layer(workload), filled_layer(workload, **sizes, ssd_data_path=folder)
    data = _fresh_batches(workload, _WARM_UP_STEPS + (4 + 3 * rounds) * _COLD_STEPS)
    runs = (data.skip(n).take(_COLD_STEPS) for n in itertools.count(_WARM_UP_STEPS, _COLD_STEPS))

    def step(model: keras.Model, is_cold: bool = False, prefetches: bool = False) -> float:
        batches = mxrec.prefetch(next(runs), model) if prefetches else next(runs)
        if is_cold:
            _drop_page_cache(folder)
        # The last two steps have no batch to prefetch beside them, which would flatter it.
        return 1e3 * float(np.mean(_fit_times(model, batches)[:-2]))

    bare = _two_part_model(disk, 0)
    _fit_times(bare, data.take(_WARM_UP_STEPS))
    none, five = (step(_two_part_model(ram, depth)) for depth in (0, 5))
    reads = step(bare, is_cold=True) - none
    # The first layer is narrow, and costs little.
    depth = 1 + max(0, round(4 * reads / (five - none)))
    in_ram, on_disk = _two_part_model(ram, depth), _two_part_model(disk, depth)
    turns = [[step(in_ram), step(on_disk, True), step(on_disk, True, True)] for _ in range(rounds)]
    return {"reads": reads, "tables": none, "turns": turns}


def stream(keys: int, evicts: bool, **arguments: Any) -> dict[str, Any]:
    """Every key is new. Gives the growth of resident memory after each tenth of the stream."""
    workload, layer = Workload(dim=16), new_layer(16, **arguments)
    call = training_step(workload, layer, layer, keras.optimizers.SGD())
    first = tf.reshape(tf.range(A.bags * A.width, dtype=tf.int64), (A.bags, A.width))
    steps, growth = keys // (A.bags * A.width), []
    call(first)
    start = memory.resident()
    for step in range(1, steps + 1):
        call(first + step * A.bags * A.width)
        if evicts and step % 10 == 0:
            layer.table.evict()
        growth.append(memory.resident() - start)
    tenths = [max(part) for part in np.array_split(growth, 10)]
    return {
        "tenths": list(map(int, tenths)),
        "start": start,
        "last": growth[-1],
        **layer.table.stats(),
    }


def _plain_write(path: Path, size: int) -> None:
    piece = np.random.default_rng(0).bytes(8 << 20)
    with path.open("wb") as file:
        file.writelines(itertools.repeat(piece, size // len(piece)))
        file.write(piece[: size % len(piece)])
        file.flush()
        os.fsync(file.fileno())


def _folder_bytes(folder: str | Path) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def checkpoints(rows: int, folder: str) -> dict[str, Any]:
    workload = Workload(rows=rows)
    layer, saves, writes, added = filled_layer(workload), [], [], []
    for _ in range(3):
        with memory.watch() as used:
            saves.append(_seconds(lambda: mxrec.save_checkpoint(layer, folder, max_to_keep=None)))
        added.append(used.peak_growth / used.start)
        size = _folder_bytes(max(Path(folder).glob("checkpoint-*")))
        writes.append(_seconds(lambda size=size: _plain_write(Path(folder, "plain"), size)))  # type: ignore[misc]
        Path(folder, "plain").unlink()
    deltas = []
    for share in (0.001, 0.01, 0.1):
        keys = workload.keys[:: round(1 / share)]
        layer.table.assign(keys, np.ones((len(keys), workload.dim), np.float32))
        seconds = _seconds(
            lambda: mxrec.save_checkpoint(layer, folder, delta=True, max_to_keep=None)
        )
        deltas.append([len(keys), _folder_bytes(max(Path(folder).glob("checkpoint-*"))), seconds])
    restore = _seconds(lambda: mxrec.restore_checkpoint(new_layer(workload.dim), folder))
    return {
        "bytes": size,
        "saves": saves,
        "writes": writes,
        "memory": max(added),
        "deltas": deltas,
        "restore": restore,
    }


def background_checkpoints(rows: int, folder: str) -> dict[str, list[float]]:
    """A pause is the time by which the slowest step of `fit` beside a save exceeds a usual one."""
    workload = Workload(rows=rows)
    model, data = _two_part_model(filled_layer(workload), 1), _fresh_batches(workload, 512).repeat()
    figures: dict[str, list[float]] = collections.defaultdict(list)
    usual = float(np.median(_fit_times(model, data.take(100))))
    for _ in range(3):
        figures["save"].append(
            _seconds(lambda: mxrec.save_checkpoint(model, folder, max_to_keep=None))
        )
        saving = _OneSave(folder)
        with memory.watch() as used:
            times = _fit_times(model, data, saving)[_OneSave.FIRST - 2 :]
        figures["pause"].append(times.max() - usual)
        figures["background save"].append(times.sum())
        figures["step during it"].append(times.mean() / usual)
        figures["memory"].append(used.peak_growth)
        for saved in Path(folder).glob("checkpoint-*"):
            shutil.rmtree(saved)
    return figures


class _OneSave(keras.callbacks.Callback):
    """Runs a Checkpoint callback until its first save is whole, and then ends `fit`."""

    FIRST = 20

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = Path(folder)
        self._before = set(self._folder.glob("*/manifest.json"))
        self._saving = mxrec.callbacks.Checkpoint(folder, every_steps=10**9, max_to_keep=None)

    def on_train_begin(self, logs: Any = None) -> None:
        self._saving.set_model(self.model)
        self._saving.on_train_begin()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # The callback counts steps by the batch's number.
        self._saving.on_train_batch_end(batch + 10**9 * (batch + 1 >= self.FIRST))
        self.model.stop_training = set(self._folder.glob("*/manifest.json")) != self._before


def keras_file(rows: int, name: str, folder: str) -> dict[str, float]:
    """What a save and a load add to peak memory, as multiples of the table's payload."""
    layer, path = filled_layer(Workload(rows=rows)), Path(folder, name)
    model = keras.Sequential([keras.Input((1,), dtype="int64"), layer])
    with memory.watch() as saving:
        (model.save if path.suffix == ".keras" else model.save_weights)(path)
    with memory.watch() as loading:
        model.load_weights(path)
    payload = rows * 2 * 4 * layer.dim
    return {"save": saving.peak_growth / payload, "load": loading.peak_growth / payload}


def large_export(rows: int, folder: str) -> dict[str, float]:
    workload = Workload(rows=rows)
    layer = filled_layer(workload, optimizer="rowwise_adagrad")
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    seconds = _seconds(lambda: mxrec.export_model(model, folder))
    served, keys = tf.saved_model.load(folder), workload.keys[::1000]
    np.testing.assert_array_equal(served.serve(keys), layer(keys))
    return {"bytes": _folder_bytes(folder), "seconds": seconds}
