"""The code in the docs and the docstrings runs, and the docs' links lead somewhere."""

import doctest
import re
import runpy
import shutil
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import FIXTURES, ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "from-tfra.md":
        shutil.copytree(FIXTURES / "tfra", tmp_path, dirs_exist_ok=True)
    script = tmp_path / "examples.py"
    script.write_text("".join(examples(page)))
    assert "mxrec" in runpy.run_path(str(script))


def test_the_docstrings_examples_run():
    modules = [module for name, module in sys.modules.items() if name.startswith("mxrec.")]
    results = [
        doctest.testmod(m, extraglobs={"keras": keras, "mxrec": mxrec, "np": np, "tf": tf})
        for m in modules
    ]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]
