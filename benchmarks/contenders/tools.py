"""mxrec's measurements of the tools for checkpoints, each run as the command that users type."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import mxrec
from benchmarks.contenders._tensorflow import use_threads

__all__ = ["use_threads"]

_DIM, _ROUNDS = 64, 3
# A child's peak memory would count that of this process, so the child reports its own.
_COMMAND = """
import atexit, re, sys, _mxrec_command
atexit.register(lambda: print(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]))
sys.exit(_mxrec_command.main())
"""


def _command(*arguments: object) -> tuple[float, int]:
    """Returns the seconds, with the start of Python, and the peak of resident bytes."""
    start, command = time.perf_counter(), [sys.executable, "-c", _COMMAND, *map(str, arguments)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - start, 1024 * int(output.split()[-1])


def commands(rows: int, optimizer: str, folder: str) -> dict[str, list[tuple[float, int]]]:
    """The directory has a full checkpoint and a delta of a hundredth of its rows."""
    rng, saved = np.random.default_rng(0), Path(folder, "saved")
    keys = rng.integers(-(2**63), 2**63 - 1, rows)
    layer = mxrec.SparseEmbedding(_DIM, optimizer=optimizer, name="users")
    for some in keys, keys[::100]:
        for part in np.array_split(some, 64):
            values = rng.random((len(part), _DIM), np.float32)
            layer.table.assign(part, values)
        with tf.GradientTape() as tape:
            loss = layer(some[:1])
        anchors = layer.trainable_variables
        mxrec.apply_table_gradients(zip(tape.gradient(loss, anchors), anchors, strict=True))
        mxrec.save_checkpoint(layer, saved, delta=True)
    del layer
    found: dict[str, list[tuple[float, int]]] = {}
    for number in range(_ROUNDS):
        layer = mxrec.SparseEmbedding(_DIM, optimizer=optimizer, name="users")
        start = time.perf_counter()
        mxrec.restore_checkpoint(layer, saved)
        results = {"A full restore, in a running process": (time.perf_counter() - start, 0)}
        del layer
        output, table = Path(folder, "rows.parquet"), (saved, "--table", "users")
        results["`dump` to Parquet"] = _command("dump", *table, "--output", output)
        output.unlink()
        results["`diff` of the two"] = _command("diff", saved, 1, 2)
        results["`erase` of 1,000 keys"] = _command(
            "erase", *table, "--key", *keys[number::1009][:1000]
        )
        results["`inspect`"] = _command("inspect", saved)
        results["`--version`"] = _command("--version")
        for name, result in results.items():
            found.setdefault(name, []).append(result)
    return found
