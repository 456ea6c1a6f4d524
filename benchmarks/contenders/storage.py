"""mxrec's measurements that involve disks or long streams. Each returns named figures."""

import itertools
import os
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
