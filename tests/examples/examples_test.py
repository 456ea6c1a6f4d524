"""Each file in examples/ runs as a script at a small size, and beats its own baseline."""

import ast
import re
import runpy
import sys

import numpy as np
import pytest

from mxrec._checkpoint.directory import Directory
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


@pytest.mark.slow
@pytest.mark.parametrize(("name", "epochs"), [("retrieval.py", 3), ("sasrec.py", 6)])
def test_retrieval_is_far_better_than_chance_and_as_good_as_its_twin(run, name, epochs):
    found = figures(run(name, "--epochs", epochs))
    for measure, chance in ("Recall@100", 0.05), ("NDCG@100", 0.011):
        twin = found[f"{measure} with Keras's Embedding"]
        assert found[f"{measure} with SparseEmbedding"] > 0.9 * twin > 3 * chance


@pytest.mark.slow
def test_a_server_follows_the_deltas_of_a_bounded_table(run, monkeypatch):
    parents = []

    def commit_and_note(store, name, manifest, commit=Directory.commit):
        parents.append(manifest.parent)
        commit(store, name, manifest)

    monkeypatch.setattr(Directory, "commit", commit_and_note)
    lines = run("daily.py", "--days", 7, "--items", 300).splitlines()
    days = dict(zip(re.split("  +", lines[0]), np.loadtxt(lines[1:]).T, strict=True))

    assert days["day"].tolist() == [*range(1, 8)]
    assert days["rows"].tolist() == np.minimum(days["ids seen"], 4 * 300).tolist()
    assert days["ids seen"][-1] > 2 * days["rows"][-1]
    full = days["kB"][days["rows"] == 4 * 300]
    assert max(full) < 1.25 * full[0]
    assert len(parents) > 8 and None not in parents[1:]
    assert min(days["versions"]) >= 2
    assert max(days["difference"]) == 0
    assert min(days["served AUC"]) > 0.7 and days["stale AUC"][-1] < 0.55


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_stands_alone_on_public_names_and_is_in_the_docs(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    modules = [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
    modules += [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    others = {name for name in modules if name.split(".")[0] not in sys.stdlib_module_names}
    assert "mxrec" in others and others <= {"keras", "mxrec", "numpy", "tensorflow"}
    attributes = {n.attr for n in nodes if isinstance(n, ast.Attribute)}
    assert {name for name in attributes if name.startswith("_")} <= {"__init__"}
    assert f'--8<-- "examples/{path.name}"' in (ROOT / "docs" / "examples.md").read_text()
