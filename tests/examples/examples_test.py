"""Each file in examples/ runs as a script at a small size, and beats its own baseline."""

import ast
import re
import runpy
import sys

import numpy as np
import pytest

import mxrec
from mxrec._checkpoint.directory import Checkpoint
from tests.helpers import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(capsys, monkeypatch):
    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(output):
    return {name: float(n) for name, n in re.findall(r"^(.*): ([\d.e-]+)$", output, re.MULTILINE)}


def test_deepfm_closes_much_of_the_gap_between_click_rates_and_the_truth(run):
    auc = figures(run("ranking.py", "--users", 400))
    baseline, best = auc["AUC of the item's click rate"], auc["AUC of the true chances"]
    assert 0.55 < baseline < (baseline + best) / 2 < auc["AUC of DeepFM"] < best


def test_the_exported_index_gives_a_user_the_strings_of_their_genre(run):
    output = run("retrieval.py", "--users", 400)
    recall = figures(output)
    baseline = recall["Recall@10 of the most played items"]
    assert recall["Recall@10 of the exported index"] > 2 * baseline > 0
    assert re.search(r"Best for (\w+)-fan-\d+: \1-track-\d+, \1-track-\d+, \1-track-\d+\n", output)


def test_the_gru_learns_order_and_ignores_padding(run):
    result = figures(run("sequence.py", "--sessions", 6000))
    learned = result["Accuracy of the GRU"]
    assert learned > 2 * result["Accuracy of the most popular candidate"] > 0
    assert learned > 2 * result["Accuracy of the GRU on reversed histories"]
    assert result["Largest change of a score with more padding"] < 1e-5


@pytest.mark.slow
def test_a_server_follows_the_deltas_of_a_bounded_table(run, monkeypatch):
    parents = []

    def save_and_note(*arguments, **options):
        folder = mxrec.save_checkpoint(*arguments, **options)
        parents.append(Checkpoint.at(folder).manifest.parent)

    monkeypatch.setattr(mxrec.callbacks, "save_checkpoint", save_and_note)
    lines = run("daily.py", "--days", 7, "--items", 300).splitlines()
    days = dict(zip(re.split("  +", lines[0]), np.loadtxt(lines[1:]).T, strict=True))

    assert days["day"].tolist() == [*range(1, 8)]
    assert days["rows"].tolist() == np.minimum(days["ids seen"], 4 * 300).tolist()
    assert days["ids seen"][-1] > 2 * days["rows"][-1]
    full = days["kB"][days["rows"] == 4 * 300]
    assert max(full) < 1.25 * full[0]
    assert len(parents) > 7 and None not in parents
    assert min(days["versions"]) >= 2
    assert max(days["difference"]) == 0
    assert min(days["served AUC"]) > 0.7 and days["stale AUC"][-1] < 0.55


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_stands_alone_on_public_names_and_is_in_the_docs(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    modules = [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
    modules += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    others = {name for name in modules if name.split(".")[0] not in sys.stdlib_module_names}
    assert "mxrec" in others and others <= {"keras", "keras_rs", "mxrec", "numpy", "tensorflow"}
    attributes = {n.attr for n in nodes if isinstance(n, ast.Attribute)}
    assert {name for name in attributes if name.startswith("_")} <= {"__init__"}
    assert f'--8<-- "examples/{path.name}"' in (ROOT / "docs" / "examples.md").read_text()
