"""Runs Python code on real MPI ranks of this host."""

import functools
import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.helpers import process_environment

# Apart from Open MPI, whose programs have the same names.
MPICH = Path(sys.prefix, "mpich")
_TRANSPORTS = {
    "shm": "--mca btl self,sm",
    "tcp": "--mca btl self,tcp --mca btl_tcp_if_include lo",
}
_OPTIONS = "--oversubscribe --bind-to none --mca pml ob1"

_BARE_PACKAGE = """\
import importlib.util, sys
sys.modules["mxrec"] = importlib.util.module_from_spec(importlib.util.find_spec("mxrec"))
"""


def without_tensorflow(code):
    """Lets code import mxrec's communication modules without the package's `__init__` file.

    That imports TensorFlow, which takes each rank about five seconds.
    """
    return _BARE_PACKAGE + textwrap.dedent(code)


@functools.cache
def _own_network():
    """A command prefix that gives a job a network with only loopback, if the system allows one.

    Nothing else confines mpirun's own channel: it listens on every address, and it refuses
    `prte_if_include lo` on a host that has another interface.
    """
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", "--net", *user, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    trial = subprocess.run(["env", *prefix, "true"], capture_output=True, check=False)
    return prefix if trial.returncode == 0 else []


def _open_mpi(transport):
    launcher = Path(sys.executable).with_name("mpirun")
    as_root = os.geteuid() == 0 or "--map-root-user" in _own_network()
    options = [*_OPTIONS.split(), *_TRANSPORTS[transport].split()]
    return [launcher, *options, *["--allow-run-as-root"] * as_root]


def mpirun(
    ranks, code, *arguments, check=True, transport="shm", mpich=False, options=(), **environment
):
    """Like `helpers.run_python`. The output of all ranks is mixed, so write whole lines."""
    launcher = [MPICH / "bin/mpiexec", "-hosts", "127.0.0.1"] if mpich else _open_mpi(transport)
    if importlib.util.find_spec("mpi4py") is None or not launcher[0].exists():
        pytest.skip(f"mpi4py or {launcher[0]} is absent; `make test` installs both")
    if mpich:
        environment = {"MPI4PY_LIBMPI": str(MPICH / "lib/libmpi.so.12")} | environment
    command = [*_own_network(), *launcher, *options, "-n", ranks]
    command += [sys.executable, "-c", textwrap.dedent(code), *arguments]
    with subprocess.Popen(
        list(map(str, command)),
        # Open MPI needs a home, which Bazel's sandbox lacks.
        env={"HOME": str(Path.home())} | process_environment(**environment),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=600)
        except subprocess.TimeoutExpired:
            # Unlike a kill, this lets mpirun end its ranks.
            process.terminate()
            pytest.fail(f"The job hangs:\n{process.communicate()[1][-4000:]}")
    assert not check or process.returncode == 0, stderr[-6000:]
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
