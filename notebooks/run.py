"""Runs notebooks, each in a fresh kernel, and saves their outputs. An error or a warning fails the run."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import matplotlib.font_manager  # noqa: F401 (builds the font cache, of which a notebook would warn)
import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

FOLDER = Path(__file__).parent
CELL_SECONDS = 600


def executed(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        # Sockets in a private folder, so that the kernel opens no port.
        config = Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"})
        options = {"timeout": CELL_SECONDS, "record_timing": False, "coalesce_streams": True}
        NotebookClient(notebook, config=config, **options).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                raise SystemExit(f"{path.name}, cell {cell.execution_count}, warns:\n{output.text}")
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run.sh notebooks", description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="by default, all of them")
    parser.add_argument("--check", action="store_true", help="leave the files as they are")
    arguments = parser.parse_args()
    for path in arguments.paths or sorted(FOLDER.glob("*.ipynb")):
        notebook = executed(path)
        if not arguments.check:
            nbformat.write(notebook, path)
        print(f"{path.name}: ok", flush=True)


if __name__ == "__main__":
    main()
