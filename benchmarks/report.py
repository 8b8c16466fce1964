"""Write the stored results into the docs, after adding those of any files that are named."""

import argparse
import re
from collections import defaultdict
from pathlib import Path

from benchmarks import plots, results, tables
from benchmarks.catalogue import WORKLOADS

DOCS = Path(__file__).parent.parent / "docs"


def by_section(records):
    """Section, then workload's name, then column, in the catalogue's order."""
    sections = defaultdict(dict)
    for key, workload in WORKLOADS.items():
        section, name = key.split("/")
        if found := {column: records[key, column] for column in workload.columns if (key, column) in records}:
            sections[section][name] = found
    return sections


def replace_block(page, marker, text):
    opening, closing = f"<!-- {marker} -->", f"<!-- end {marker} -->"
    block, old = f"{opening}\n{text}\n{closing}", page.read_text() if page.exists() else ""
    new, found = re.subn(f"{opening}.*{closing}", lambda _: block, old, flags=re.DOTALL)
    page.write_text(new if found else f"{old}{block}\n")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="results files; a later one overrides an earlier")
    parser.add_argument("--preview", type=Path, help="write the pages in this folder, and store nothing")
    arguments = parser.parse_args()
    if missing := [str(path) for path in arguments.files if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    records, docs = results.read(results.STORED, *arguments.files), arguments.preview or DOCS
    if not arguments.preview:
        results.write(results.STORED, records)
    docs.mkdir(parents=True, exist_ok=True)
    for section, measured in by_section(records).items():
        page = docs / ("sweeps.md" if section == "sweep" else "benchmarks.md")
        parts = [tables.section_text(section, measured)]
        if section == "sweep":
            parts.append(plots.draw_sweeps(measured, docs))
        elif section in ("main", "cpu"):
            parts.append(plots.draw_speed_ups(section, measured, docs))
        replace_block(page, section, "\n\n".join(parts))


if __name__ == "__main__":
    main()
