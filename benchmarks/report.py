"""Write the stored results into the README and the manual, after adding those of any files that are named."""

import argparse
import re
from pathlib import Path

from benchmarks import headlines, results, tables
from benchmarks.catalogue import ON_CPU, ON_GPU, WORKLOADS

ROOT = Path(__file__).parent.parent


def blocks_by_page(sections):
    return {
        "README.md": {"headline": headlines.readme_text(sections)},
        "docs/speed.md": {
            "gpu": headlines.jobs_text(headlines.ON_GPU, sections),
            "cpu": headlines.jobs_text(headlines.ON_CPU, sections),
            "gpu losses": headlines.losses_text(ON_GPU, sections),
            "cpu losses": headlines.losses_text(ON_CPU, sections),
        },
        "docs/benchmarks.md": {
            section: tables.section_text(section, sections[section])
            if section in sections
            else "Not measured."
            for section in ON_GPU + ON_CPU
        },
    }


def with_blocks(page, blocks):
    """Replace what lies between `<!-- name -->` and `<!-- end name -->`, for each name that has a block."""

    def replaced(match):
        name = match[1]
        return f"<!-- {name} -->\n{blocks[name]}\n<!-- end {name} -->" if name in blocks else match[0]

    return re.sub(r"<!-- ([\w -]+) -->.*?<!-- end \1 -->", replaced, page, flags=re.DOTALL)


def gaps(jobs, added):
    """What the added files lack of a whole run, on each device that they cover."""
    for sections in (ON_GPU, ON_CPU):
        whole = [job for job in jobs if job[0].split("/")[0] in sections]
        if any(job in added for job in whole):
            for job in whole:
                if "milliseconds" not in added.get(job, {}):
                    yield f"{' '.join(job)}: {added[job]['failure'] if job in added else 'not in this run'}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="results files; a later one overrides an earlier")
    parser.add_argument("--preview", type=Path, help="write the pages in this folder, and store nothing")
    arguments = parser.parse_args()
    if missing := [str(path) for path in arguments.files if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    jobs = [
        (key, column) for key in filter(results.is_in_manual, WORKLOADS) for column in WORKLOADS[key].columns
    ]
    added = results.read(*arguments.files)
    known = results.read(results.STORED) | added
    records = {job: known[job] for job in jobs if job in known}
    if not arguments.preview:
        results.write(results.STORED, records)
    for path, blocks in blocks_by_page(results.by_section(records)).items():
        target = (arguments.preview or ROOT) / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(with_blocks((ROOT / path).read_text(encoding="utf-8"), blocks), encoding="utf-8")
    for gap in gaps(jobs, added):
        print(gap)


if __name__ == "__main__":
    main()
