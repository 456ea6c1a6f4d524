"""The commands and `read_changes` need neither TensorFlow nor its Keras backend."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import mxrec
from mxrec._tf import library
from tests.helpers import COMMAND, FIXTURES, ROOT, rows, run_python, sgd_layer

READ = """
import json, sys, mxrec
batches = mxrec.read_changes(sys.argv[1])
print(json.dumps([pair for b in batches for pair in zip(b.keys.tolist(), b.rows.tolist())]))
try:
    mxrec.read_changes(sys.argv[1], step=9)
except mxrec.errors.NotFoundError as error:
    print(type(error).__module__.partition(".")[0])
try:
    mxrec.SparseEmbedding
except ImportError as error:
    print(error)
"""


@pytest.fixture
def saved(tmp_path):
    """A chain of two checkpoints, and the rows that it ends with."""
    layer = sgd_layer(row_dtype="bfloat16", name="items")
    layer.table.assign([1, 2**62], [[0.5], [2.0]])
    mxrec.save_checkpoint(layer, tmp_path / "saved")
    layer.table.remove([1])
    layer.table.assign([-7], [[3.0]])
    mxrec.save_checkpoint(layer, tmp_path / "saved", delta=True)
    return tmp_path / "saved", rows(layer)


@pytest.mark.parametrize("command", ["inspect", "profile"])
def test_a_command_imports_no_tensorflow_even_where_it_is_installed(saved, command):
    loaded = "{'tensorflow', 'keras'} & set(sys.modules)"
    check = f"import atexit; atexit.register(lambda: print({loaded}))"
    path = saved[0] if command == "inspect" else FIXTURES / "trace_v1"
    *report, imported = run_python(f"{check}; {COMMAND}", command, path).stdout.splitlines()
    assert len(report) > 3 and imported == "set()"


@pytest.mark.slow
def test_changes_are_read_under_another_backend(saved):
    found, errors, refusal = run_python(READ, saved[0], KERAS_BACKEND="jax").stdout.splitlines()
    assert (dict(json.loads(found)), errors) == (saved[1], "tensorflow")
    assert "Set KERAS_BACKEND=tensorflow" in refusal


@pytest.mark.slow
def test_an_environment_with_only_the_wheel(saved, tmp_path):
    source, programs = tmp_path / "source", tmp_path / "venv/bin"
    for name in "mxrec", "tools":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for path in [*ROOT.glob("*.py"), *(ROOT / x for x in ("pyproject.toml", "README.md"))]:
        shutil.copy(path, source)
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}

    def run(*command, **more):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment | more, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", "--no-compile", source, MXREC_OPS_LIBRARIES=library.PATH)
    assert "tensorflow" not in run(programs / "pip", "list")
    assert run(programs / "mxrec", "inspect", saved[0]).count("checksums verified") == 2
    assert json.loads(run(programs / "mxrec", "profile", "--json", FIXTURES / "trace_v1"))
    for flags in (
        ["diff", "0", "0"],
        ["rollback", "--step=0"],
        ["erase", "--table=items", "--key=x"],
    ):
        assert run(programs / "mxrec", flags[0], saved[0], *flags[1:])
    assert "-7\t[3]" in run(programs / "mxrec", "dump", saved[0], "--table=items")
    found, errors, refusal = run(programs / "python", "-c", READ, saved[0]).splitlines()
    assert (dict(json.loads(found)), errors) == (saved[1], "mxrec")
    assert "pip install 'tensorflow==" in refusal
