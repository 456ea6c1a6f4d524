"""Daily training in bounded memory, with deltas going to a server that never stops answering.

python examples/daily.py [--days 6] [--items 2000]  # needs mxrec's extra `serve`
"""

import argparse
import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np

import mxrec


def make_day(day: int, items: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a day's impressions and clicks. Each day brings new items, which fade in 3 days."""
    born = [np.random.default_rng([0, day + 3 - age]) for age in range(3)]
    ids = np.array([random.integers(2**63, size=items) for random in born])
    appeal = np.array([random.normal(-1, 1.5, items) for random in born])
    random, samples = np.random.default_rng([1, day]), 40 * items
    shown = random.choice(3, samples, p=[0.6, 0.3, 0.1]), random.integers(items, size=samples)
    return ids[shown], random.binomial(1, 1 / (1 + np.exp(-appeal[shown])))


def build_model(rows: int) -> keras.Model:
    item = keras.Input((), dtype="int64", name="item")
    table = mxrec.SparseEmbedding(
        8,
        optimizer=keras.optimizers.Adagrad(0.1, initial_accumulator_value=1e-5),
        # Once the table is full, each new item evicts the one that was trained longest ago.
        host_vocabulary_size=rows,
        when_full="lru",
        name="items",
    )
    return keras.Model(item, keras.layers.Dense(1, "sigmoid", name="click")(table(item)))


@contextlib.contextmanager
def serve(export: str, directory: str) -> Iterator[str]:
    """Starts `mxrec serve` on a free port. Yields its address once it is ready."""
    command = [str(Path(sys.executable).with_name("mxrec")), "serve", export, "--follow", directory]
    command += ["--port", "0", "--poll-seconds", "0.1"]
    with (
        open(f"{export}.log", "w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            assert server.stdout
            if not (ready := re.search(r"http://([^,]+)", server.stdout.readline())):
                sys.exit(Path(log.name).read_text())
            yield ready[1]
        finally:
            server.terminate()


def ask(address: str, ids: np.ndarray) -> tuple[int, np.ndarray]:
    """Returns the training step that the server has reached, and its predictions."""
    with contextlib.closing(http.client.HTTPConnection(address)) as server:
        server.request("POST", "/v1/models/model:predict", json.dumps({"instances": ids.tolist()}))
        answer = server.getresponse()
        return int(answer.headers["Mxrec-Step"]), np.array(json.load(answer)["predictions"])


def auc(clicks: np.ndarray, scores: np.ndarray) -> float:
    return float(keras.metrics.AUC(1000)(clicks, scores))


def train(address: str, directory: str, model: keras.Model, days: int, items: int) -> None:
    table, seen = model.get_layer("items").table, set()
    save = mxrec.callbacks.Checkpoint(directory, every_steps=40, delta=True)
    stale = keras.models.clone_model(model)

    print("day  ids seen    rows     kB  requests  versions  difference  served AUC  stale AUC")
    for day in range(1, days + 1):
        ids, clicks = make_day(day, items)
        cut = len(ids) * 9 // 10
        seen.update(ids[:cut].tolist())
        # A client keeps asking, from before the day's first delta until the server has its last.
        steps = [ask(address, ids[:100])[0]]
        with ThreadPoolExecutor() as thread:
            options = {"batch_size": 256, "callbacks": [save], "verbose": 0}
            training = thread.submit(model.fit, ids[:cut], clicks[:cut], **options)
            while not training.done() or steps[-1] < int(model.optimizer.iterations):
                if training.done() and training.exception():
                    break
                time.sleep(0.02)
                steps.append(ask(address, ids[:100])[0])
        training.result()
        if day == 1:
            stale.set_weights(model.get_weights())  # the baseline, which is never trained again

        served, stats = ask(address, ids[cut:])[1], table.stats()
        difference = abs(served - model.predict_on_batch(ids[cut:])).max()
        print(
            f"{day:3} {len(seen):9} {stats['keys']:7} {stats['bytes'] // 1000:6} "
            f"{len(steps):9} {len(set(steps)):9} {difference:11.6f} "
            f"{auc(clicks[cut:], served):11.3f} {auc(clicks[cut:], stale(ids[cut:])):10.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=6)
    parser.add_argument("--items", type=int, default=2000, help="new items a day")
    flags = parser.parse_args()
    rows = 4 * flags.items

    keras.utils.set_random_seed(0)
    model = build_model(rows)
    model.compile("adam", "binary_crossentropy")
    with tempfile.TemporaryDirectory() as folder:
        export, directory = f"{folder}/served", f"{folder}/checkpoints"
        mxrec.export_model(model, export, live=True)
        mxrec.save_checkpoint(model, directory)
        with serve(export, directory) as address:
            train(address, directory, model, flags.days, flags.items)


if __name__ == "__main__":
    main()
