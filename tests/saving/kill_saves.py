"""Kills a process at random moments while it saves, and checks what it left each time.

python -m tests.saving.kill_saves 100
"""

import collections
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import mxrec
from tests.helpers import sgd_layer, step

KEYS, DIM = 40_000, 64


def changed_by(number):
    """Step 1 trains every key, and each later step a tenth of them."""
    return np.arange(KEYS)[slice(None) if number == 1 else slice(number % 10, None, 10)]


def keep_saving(directory, saved):
    layer = sgd_layer(DIM)
    number = (
        mxrec.restore_checkpoint(layer, directory)
        if any(Path(directory).glob("checkpoint-*"))
        else 0
    )
    while True:
        number += 1
        step(layer, lambda number=number: layer(changed_by(number)))
        mxrec.save_checkpoint(layer, directory, delta=number % 3 > 0, max_to_keep=2)
        saved.value = number


def run(directory, kills):
    outcomes = collections.Counter()
    # Each saver is forked from a process that has imported TensorFlow and never run it.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["mxrec"])
    for seed in range(kills):
        saved = processes.RawValue("q", 0)
        process = processes.Process(target=keep_saving, args=(directory, saved))
        process.start()
        while not saved.value:
            assert process.is_alive()
            time.sleep(0.01)
        time.sleep(random.Random(seed).uniform(0, 0.3))
        process.kill()
        process.join()
        reported = saved.value
        outcomes["cut short"] += any(Path(directory).glob("*/unfinished*"))
        layer, expected = sgd_layer(DIM), np.zeros((KEYS, DIM))
        restored = mxrec.restore_checkpoint(layer, directory)
        # A save may have been committed and not yet reported.
        assert restored in (reported, reported + 1), (restored, reported)
        for number in range(1, restored + 1):
            expected[changed_by(number), 0] -= 1
        np.testing.assert_array_equal(layer(np.arange(KEYS)), expected[:, :1].repeat(DIM, 1))
        outcomes["restored"] += 1
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(dict(run(folder, int(sys.argv[1]))))
