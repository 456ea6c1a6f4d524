"""Kills a process at random moments while it saves, and checks what it left each time.

python -m tests.saving.kill_saves 100
"""

import collections
import itertools
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

import mxrec
from tests.helpers import sgd_layer

KEYS, DIM = 40_000, 64


def changed_by(number):
    """Step 1 trains every key, and each later step a tenth of them."""
    return np.arange(KEYS)[slice(None) if number == 1 else slice(number % 10, None, 10)]


def new_model(directory):
    """Returns the model and its step. Its loss has a gradient of 1 for each value of a row."""
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, sgd_layer(DIM, name="items", is_dp=False)(ids))
    optimizer = mxrec.distributed.DistributedOptimizer(keras.optimizers.SGD(1.0))
    model.compile(optimizer, lambda _, found: keras.ops.sum(found))
    is_saved = any(Path(directory).glob("*/manifest.json"))
    return model, mxrec.restore_checkpoint(model, directory) if is_saved else 0


def keep_fitting(directory, saved):
    """Each step runs while the one before it is written."""
    model, first = new_model(directory)

    def report(batch, logs):
        saved.value = batch and first + batch

    batches = ((changed_by(number),) * 2 for number in itertools.count(first + 1))
    saving = mxrec.callbacks.Checkpoint(
        directory, every_steps=1, delta=first % 2 > 0, max_to_keep=2
    )
    reporting = keras.callbacks.LambdaCallback(on_train_batch_end=report)
    model.fit(batches, verbose=0, callbacks=[saving, reporting], shuffle=False)


def keep_saving(directory, saved):
    model, number = new_model(directory)
    while True:
        number += 1
        model.train_on_batch(changed_by(number), changed_by(number))
        mxrec.save_checkpoint(model, directory, delta=number % 3 > 0, max_to_keep=2)
        saved.value = number


def restored_step(directory):
    """Checks that the newest checkpoint has the rows of its step."""
    (model, restored), expected = new_model(directory), np.zeros((KEYS, 1))
    for number in range(1, restored + 1):
        expected[changed_by(number)] -= 1
    np.testing.assert_array_equal(model(np.arange(KEYS)), expected.repeat(DIM, 1))
    return restored


def run(directory, kills):
    outcomes = collections.Counter()
    # Each saver is forked from a process that has imported TensorFlow and never run it.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["mxrec"])
    for seed in range(kills):
        saved = processes.RawValue("q", 0)
        process = processes.Process(
            target=(keep_saving, keep_fitting)[seed % 2], args=(directory, saved)
        )
        process.start()
        while not saved.value:
            assert process.is_alive()
            time.sleep(0.01)
        time.sleep(random.Random(seed).uniform(0, 0.3))
        process.kill()
        process.join()
        reported = saved.value
        outcomes["cut short"] += any(Path(directory).glob("*/unfinished*"))
        # A save may have been committed and not yet reported.
        assert restored_step(directory) - reported in range(2 + seed % 2)
        outcomes["restored"] += 1
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(dict(run(folder, int(sys.argv[1]))))
