"""An MkDocs hook that adds the README, the changelog and the saved notebooks to the site.

Every page links to files as they lie in the repository, so that it works on a git host too. The links are
pointed at the site's pages here, before MkDocs checks them.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
_NOTEBOOKS = [f"notebooks/{path.name}" for path in sorted(ROOT.glob("notebooks/*.ipynb"))]
# From a path in the repository to one in the site, for the pages that are not under docs/.
_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
_PAGES |= {path: path.removesuffix(".ipynb") + ".md" for path in _NOTEBOOKS}
_SOURCES = {page: path for path, page in _PAGES.items()}
_LINK = re.compile(r"(?<=\]\()[\w./-]+\.(?:md|ipynb|png)(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, page in _PAGES.items():
        text = (ROOT / path).read_text(encoding="utf-8")
        if path in _NOTEBOOKS:
            text = "\n\n".join(_paragraphs(json.loads(text)))
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    here = page.file.src_uri
    folder = posixpath.dirname(_SOURCES.get(here, f"docs/{here}"))

    def in_site(link: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(folder, link[0]))
        return posixpath.relpath(_PAGES.get(path) or posixpath.relpath(path, "docs"), posixpath.dirname(here))

    return _LINK.sub(in_site, markdown)


def on_page_content(html: str, **_: Any) -> str:
    """A git host needs the backslash before a bar in a table's code, and MkDocs would show it."""
    return re.sub(r"<td>.*</td>", lambda cell: cell[0].replace("\\|", "|"), html)


def _paragraphs(notebook: dict[str, Any]) -> Iterator[str]:
    for cell in notebook["cells"]:
        source = "".join(cell["source"])
        yield source if cell["cell_type"] == "markdown" else f"```python\n{source}\n```"
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            if "image/png" in data:
                yield f"![The cell's plot](data:image/png;base64,{data['image/png'].strip()})"
            else:
                yield f"```text\n{''.join(output.get('text') or data['text/plain']).rstrip()}\n```"
