"""Starts contenders, each in its own process. Peers are installed on first use."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parents[1]

_REQUIREMENTS = {
    "pytorch": [
        "torch==2.13.0",
        "fbgemm-gpu-cpu==1.8.0",
        *("numpy", "tensordict", "torchmetrics==1.0.3", "tqdm", "pyre-extensions", "iopath"),
    ],
    "faiss": ["faiss-cpu", "numpy"],
    "tfra": [
        "tensorflow==2.16.2",
        "tensorflow-recommenders-addons==0.8.1",
        "tf-keras==2.16.*",
        "setuptools<80",
    ],
}
# TorchRec asks for FBGEMM's GPU build, which would replace the CPU's. Its other needs are above.
_WITHOUT_DEPENDENCIES = {"pytorch": ["torchrec==1.8.0"]}


def _python(contender: str) -> str:
    if contender not in _REQUIREMENTS:
        return sys.executable
    folder = ROOT / ".cache" / "peers" / contender
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    alone = _WITHOUT_DEPENDENCIES.get(contender, [])
    wanted = "\n".join(_REQUIREMENTS[contender] + alone)
    if not installed.exists() or installed.read_text() != wanted:
        print(f"Installing {contender} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [str(python), "-m", "pip", "install", "-q"]
        subprocess.run([*install, *_REQUIREMENTS[contender]], check=True)
        if alone:
            subprocess.run([*install, "--no-deps", *alone], check=True)
        installed.write_text(wanted)
    return str(python)


class Worker:
    """The other end of benchmarks/worker.py."""

    def __init__(self, contender: str, threads: int, **environment: str) -> None:
        self.contender = contender
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed on exit)
        self._process = subprocess.Popen(
            [_python(contender), "-m", "benchmarks.worker", contender, str(threads)],
            cwd=ROOT,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def ask(self, method: str, *arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        self._log.seek(0)
        raise RuntimeError(f"The {self.contender} worker failed:\n{self._log.read()[-4000:]}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()


def measure(contender: str, threads: int, function: str, **options: Any) -> Any:
    """An option `folder` that is True becomes an empty folder on the checkout's disk."""
    (ROOT / ".cache").mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=ROOT / ".cache") as folder,
        Worker(contender, threads) as worker,
    ):
        if options.get("folder"):
            options["folder"] = folder
        return worker.ask("measure", function, options)


def mpirun(ranks: int, transports: str, module: str, *arguments: Any) -> str:
    """Runs a module on ranks of this host, and returns what they print."""
    command = [str(Path(sys.executable).with_name("mpirun")), "-n", str(ranks)]
    command += ["--oversubscribe"] * (ranks > len(os.sched_getaffinity(0)))
    command += ["--allow-run-as-root"] * (os.geteuid() == 0)
    command += [
        "--mca",
        "pml",
        "ob1",
        "--mca",
        "btl",
        transports,
        "--mca",
        "btl_tcp_if_include",
        "lo",
    ]
    command += [sys.executable, "-m", module, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"The ranks failed:\n{result.stderr}")
    return result.stdout
