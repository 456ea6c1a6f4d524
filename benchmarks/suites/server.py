"""`mxrec serve` with a click model: its overhead, its tail beside deltas, freshness and memory."""

import contextlib
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mxrec
from benchmarks import report
from benchmarks.race import Settings
from mxrec._serve.model import DEFAULT, Model, Signature

_ROWS, _DIM, _CANDIDATES, _DELTA_ROWS, _REMOVED = 2_000_000, 32, 500, 10_000, 500
_FEATURES = "user", "item"
_DELTAS, _REQUESTS = 1000, 100_000
# A full save follows this many deltas, so memory is compared at the same point of that cycle.
_CYCLE = 65


class _Trainer:
    """Each step changes 10,000 rows. It replaces a tenth of those keys, so the size stays."""

    def __init__(self, folder: str, rows: int) -> None:
        self.folder, self._random = folder, np.random.default_rng(0)
        self.keys = self._random.integers(2**63, size=(2, rows // 2))
        inputs = {name: keras.Input((), dtype="int64", name=name) for name in _FEATURES}
        self._layers = [mxrec.SparseEmbedding(_DIM, name=f"{name}s") for name in _FEATURES]
        for layer, keys in zip(self._layers, self.keys, strict=True):
            layer.table.assign(keys, self._random.random((len(keys), _DIM), np.float32))
        found = [layer(ids) for layer, ids in zip(self._layers, inputs.values(), strict=True)]
        hidden = keras.ops.concatenate(found, 1)
        for units, activation in (256, "relu"), (128, "relu"), (1, "sigmoid"):
            hidden = keras.layers.Dense(units, activation)(hidden)
        self.model = keras.Model(inputs, hidden)
        self.model.compile("sgd", "binary_crossentropy")
        self.advance()

    def advance(self) -> tuple[int, float]:
        """Trains and saves. Returns the step, and when its checkpoint was finished."""
        count = min(_DELTA_ROWS // 2, self.keys.shape[1])
        places = (self._random.integers(self.keys.shape[1]) + np.arange(count)) % self.keys.shape[1]
        for layer, keys in zip(self._layers, self.keys, strict=True):
            layer.table.remove(keys[places[:_REMOVED]])
            keys[places[:_REMOVED]] = self._random.integers(2**63, size=len(places[:_REMOVED]))
        batch = dict(zip(_FEATURES, self.keys[:, places], strict=True))
        self.model.train_on_batch(batch, self._random.integers(2, size=count))
        mxrec.save_checkpoint(self.model, f"{self.folder}/saves", delta=True, max_to_keep=2)
        return int(self.model.optimizer.iterations), time.monotonic()

    def requests(self) -> list[dict[str, np.ndarray]]:
        users, items = self.keys
        return [
            {"user": np.full(_CANDIDATES, user), "item": self._random.choice(items, _CANDIDATES)}
            for user in self._random.choice(users, 200)
        ]


class _Served:
    """A server's process, and a client's."""

    def __init__(self, stack: contextlib.ExitStack, *arguments: str) -> None:
        def start(*command: Any) -> Any:
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command, **pipes, stderr=log))
            stack.callback(process.terminate)
            return process

        log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._server = start(Path(sys.prefix, "bin/mxrec"), "serve", *arguments, "--port", "0")
        addresses = re.findall(r"127\.0\.0\.1:\d+", self._server.stdout.readline().decode())
        self._addresses = dict(zip(("http", "grpc"), addresses, strict=True))
        script = Path(__file__).parents[1] / "triton_client.py"
        self._client = start(Path(sys.prefix, "triton/bin/python"), "-I", script)

    def ask(self, protocol: str, requests: list[Any], seconds: float) -> np.ndarray:
        """Returns the durations, the ends and the steps of as many requests as fit."""
        pickle.dump((protocol, self._addresses[protocol], requests, seconds), self._client.stdin)
        self._client.stdin.flush()
        return np.array(pickle.load(self._client.stdout)).T

    def megabytes(self) -> float:
        status = Path(f"/proc/{self._server.pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1024


@contextlib.contextmanager
def _serving(trainer: _Trainer, live: bool) -> Iterator[_Served]:
    mxrec.export_model(trainer.model, f"{trainer.folder}/served", live=live)
    follow = ["--follow", f"{trainer.folder}/saves"] * live
    with contextlib.ExitStack() as stack:
        yield _Served(stack, f"{trainer.folder}/served", *follow)


def _overhead(trainer: _Trainer, settings: Settings) -> None:
    def row(live: bool) -> list[str]:
        with _serving(trainer, live) as served:
            model, requests = Model(f"{trainer.folder}/served", 0), trainer.requests()
            signature = model.signatures[DEFAULT]
            if live:
                model.load_rows()
            else:  # The server's counting of unknown ids is a part of its overhead.
                loaded = tf.saved_model.load(f"{trainer.folder}/served")
                signature = Signature.of(DEFAULT, loaded.signatures[DEFAULT], None)

            def in_process(inputs: Any) -> float:
                start = time.monotonic()
                model.run(signature, inputs)
                return time.monotonic() - start

            def one_round() -> list[Any]:
                asked = (served.ask(each, requests, 1)[0] for each in ("grpc", "http"))
                return [np.median(each) for each in (list(map(in_process, requests * 3)), *asked)]

            own, *others = 1e3 * np.array([one_round() for _ in range(3 * settings.rounds)]).T
        beyond = (report.spread(list(each - own)) for each in others)
        return ["Live" if live else "Stock", report.spread(list(own)), *beyond, "1.5"]

    report.table(
        f"A request of {_CANDIDATES} candidates: the median, in ms",
        ("Export", "In the process", "More over gRPC", "More over binary HTTP", "Target"),
        map(row, (True, False)),
    )


def _deltas(trainer: _Trainer, settings: Settings) -> None:
    seconds, requests = 6, trainer.requests()
    tails: dict[tuple[str, bool], list[float]] = {}
    delays = []
    with _serving(trainer, live=True) as served, ThreadPoolExecutor(1) as beside:
        for protocol in ("grpc", "http") * settings.rounds:
            for has_deltas in False, True:
                asking, saves = beside.submit(served.ask, protocol, requests, seconds), []
                for _ in range((seconds - 1) * has_deltas):
                    saves.append(trainer.advance())
                    time.sleep(1)
                durations, ends, steps = asking.result()
                tails.setdefault((protocol, has_deltas), []).extend(1e3 * durations)
                delays += [ends[steps >= step][0] - at for step, at in saves]

    def row(protocol: str) -> list[str]:
        quiet, busy = (np.percentile(tails[protocol, each], 99) for each in (False, True))
        figures = quiet, busy, busy / quiet, max(tails[protocol, True])
        return [protocol, *map(report.figure, figures), "2"]

    header = "Protocol", "No deltas, ms", "A delta a second, ms", "Ratio", "Slowest, ms", "Target"
    report.table("The 99th percentile", header, map(row, ("grpc", "http")))
    print(f"\nFrom a finished delta to its first answer: {report.spread(delays)} s. Target: 2.")


def _memory(trainer: _Trainer, settings: Settings) -> None:
    cycles = max(-(-_DELTAS // (_CYCLE - 1)) // settings.shrink, 1)
    requests, sizes, asked = trainer.requests(), [], 0
    with contextlib.ExitStack() as stack:
        mxrec.export_model(trainer.model, f"{trainer.folder}/served", live=True)
        follow = "--follow", f"{trainer.folder}/saves", "--poll-seconds", "0.05"
        served = _Served(stack, f"{trainer.folder}/served", *follow)
        for number in range(1, (cycles + 1) * _CYCLE + 1):
            step, protocol = trainer.advance()[0], ("grpc", "http")[number % 2]
            due = (number - _CYCLE) * _REQUESTS / _DELTAS
            while True:
                steps = served.ask(protocol, requests[number % 20 :: 20], 0.05)[2]
                asked += len(steps) * (number > _CYCLE)
                if steps[-1] == step and asked >= due:
                    break
            if number % _CYCLE == 0:
                sizes.append(served.megabytes())
    print(
        f"\nOver {cycles * (_CYCLE - 1):,} deltas, {cycles} full saves and {asked:,} requests, "
        f"memory changes by {sizes[-1] / sizes[0] - 1:+.1%}. Target: 2%. In MiB, before the first "
        f"cycle and after each: {[round(size) for size in sizes]}"
    )


def run(settings: Settings) -> None:
    for name, job in {"overhead": _overhead, "deltas": _deltas, "memory": _memory}.items():
        if settings.only.lower() in name:
            with tempfile.TemporaryDirectory() as folder:
                job(_Trainer(folder, _ROWS // settings.shrink), settings)
