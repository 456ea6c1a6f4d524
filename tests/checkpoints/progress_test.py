"""Long work shows a progress bar on a terminal, and nowhere else."""

import contextlib
import os
import pty

import keras
import pytest

import mxrec
from mxrec._base import progress
from tests.checkpoints.histories import history, ids_of


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    layer, _ = history(saved := tmp_path / "saved", "plain", deltas=[False, True])
    model, tools = keras.Sequential([keras.Input((), dtype="int64"), layer]), mxrec.checkpoints
    return {
        "Saving": lambda: mxrec.save_checkpoint(layer, tmp_path / "other"),
        "Restoring": lambda: mxrec.restore_checkpoint(layer, saved, step=2),
        "Exporting": lambda: mxrec.export_model(model, tmp_path / "export"),
        "Dumping": lambda: tools.dump(saved, "users", output=tmp_path / "rows.npy"),
        "Comparing": lambda: tools.diff(saved, 2, 4),
        "Erasing": lambda: tools.erase(saved, "users", ids_of("plain", range(9))),
        "Verifying": lambda: tools.rollback(saved, 2),
    }


def test_each_kind_of_work_draws_its_bar_on_a_terminal(work):
    screen, device = pty.openpty()
    os.set_blocking(screen, False)
    with open(screen, "rb", 0) as shown, open(device, "w") as terminal:
        for title, run in work.items():
            with contextlib.redirect_stderr(terminal):
                run()
            terminal.flush()
            text = shown.readall().decode()
            assert title in text and "%" in text


def test_a_log_gets_no_bar(work, capsys):
    for title, run in work.items():
        run()
        assert title not in "".join(capsys.readouterr())
