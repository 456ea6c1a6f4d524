"""The `mxrec` command when its standard output cannot take what it prints."""

import contextlib
import io
import json
import subprocess
import sys

import pytest

import mxrec
from mxrec._cli.main import main
from tests.helpers import COMMAND, process_environment, sgd_layer
from tests.profiler.profiles import link


@pytest.fixture
def commands(tmp_path):
    """Those that read files print a name that ASCII lacks."""
    matrix = tmp_path / "communication_matrix.json"
    links = {"0-1": link("光纤", 100, 10), "1-0": link("光纤", 100, 10)}
    matrix.write_text(json.dumps({"step": {"collective": {"allreduce": links}, "p2p": {}}}))
    mxrec.save_checkpoint(sgd_layer(name="用户"), tmp_path / "saved")
    return {
        "profile": ["profile", str(matrix)],
        "inspect": ["inspect", str(tmp_path / "saved")],
        "demo": ["demo", "--epochs=1"],
        "help": ["profile", "--help"],
    }


@pytest.mark.parametrize("name", ["profile", "inspect", "demo", "help"])
@pytest.mark.parametrize("closed", [False, True])
def test_a_full_or_closed_output_is_one_line(commands, capsys, name, closed):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(None if closed else full):
        assert main(commands[name]) == 1
    cause = "it is closed" if closed else "No space left on device"
    expected = f"mxrec {commands[name][0]}: cannot write to standard output: {cause}\n"
    assert capsys.readouterr().err == expected


@pytest.mark.parametrize("name", ["profile", "inspect"])
def test_an_ascii_output_gets_the_report(commands, capsys, name):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as output:
        assert main(commands[name]) == 0
    assert b"??" in output.buffer.getvalue()
    assert capsys.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
def test_python_adds_nothing_at_exit(commands, redirection):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-c", COMMAND]
    environment = process_environment(TF_CPP_MIN_LOG_LEVEL="3")
    result = subprocess.run(
        command + commands["profile"], env=environment, stderr=subprocess.PIPE, check=False
    )
    assert (result.returncode, result.stderr.count(b"\n")) == (1, 1), result.stderr
