"""What mkdocs.yml needs to make a site of the pages and docstrings as they are."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the pages that lie outside docs/."""
    for source, page in _PAGES.items():
        text = Path(config.docs_dir).with_name(source).read_text()
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links are written for the repository, and on the site all pages lie side by side."""
    return re.sub(
        r"\]\((?:docs/|\.\./)?([\w.-]+)", lambda link: "](" + _PAGES.get(link[1], link[1]), markdown
    )


class FenceDoctests(griffe.Extension):
    """Markdown would take a paragraph that starts with >>> for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = obj.docstring.value
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text)
