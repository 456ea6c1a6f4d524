"""The tutorial works as written, and the pages that quote the product quote it rightly."""

import ast
import json
import re
import sys
from pathlib import Path

import pytest

import mxrec
from mxrec._tf import library
from tests.helpers import ROOT, run_python
from tests.serving.servers import serving

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()


def tutorial_file(name):
    return "\n".join(re.findall(rf'^```python title="{name}"\n(.*?)^```', TUTORIAL, re.S | re.M))


@pytest.mark.slow
def test_the_tutorial_gives_the_results_that_it_promises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = run_python(tutorial_file("train.py")).stdout
    assert float(re.findall(r"val_auc: ([\d.]+)", printed)[-1]) == pytest.approx(0.9, abs=0.02)
    assert re.search(r"users .* 2,000 ", printed) and re.search(r"items .* 400 ", printed)
    (arguments,) = re.findall(r"^mxrec serve (.*)", TUTORIAL, re.M)
    ((path, request),) = re.findall(r"^curl .*:8000(\S+) -d '(.*)'", TUTORIAL, re.M)
    with serving(*arguments.split()) as server:
        (book,), (film,), (unseen,) = json.loads(server.curl(path, request.encode())[1])["outputs"]
    assert book > 0.7 and film < 0.3 and unseen == pytest.approx(0.5, abs=0.05)


def test_troubleshooting_quotes_messages_that_exist():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    quotes = re.findall(r"^\| `([^`]+)` \|", page, re.M)
    trees = [ast.parse(path.read_text()) for path in Path(mxrec.__file__).parent.rglob("*.py")]
    texts = [node.value for t in trees for node in ast.walk(t) if isinstance(node, ast.Constant)]
    binaries = [Path(library.PATH), *Path(sys.prefix).glob("lib/openmpi/libprrte.so*")]
    known = b"\n".join([*(str(text).encode() for text in texts), *map(Path.read_bytes, binaries)])
    parts = [part.strip() for quote in quotes for part in quote.split("…")]
    assert len(parts) > 15
    assert [part for part in parts if part.encode() not in known] == []


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: mxrec\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(mxrec.__all__)
