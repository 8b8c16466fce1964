"""The report that turns measurements into the figures of the README and the manual."""

import json
import re
import sys

import pytest

from benchmarks import catalogue, headlines, report, results, tables


def record(key, column, milliseconds=None, **fields):
    timing = {"milliseconds": milliseconds, "peak_bytes": 2**21} if milliseconds else {}
    return {"key": key, "column": column, "setting": "A card; its software.", **timing, **fields}


def sections_of(*records):
    return results.by_section({(each["key"], each["column"]): each for each in records})


BLOCKS = report.blocks_by_page(results.by_section(results.read(results.STORED)))


@pytest.mark.parametrize("page", BLOCKS)
def test_a_page_shows_the_stored_results(page):
    text = (report.ROOT / page).read_text(encoding="utf-8")
    assert report.with_blocks(text, BLOCKS[page]) == text, "run ./run.sh report"
    assert page == "README.md" or set(re.findall("<!-- end (.*) -->", text)) == set(BLOCKS[page])


def test_every_headline_is_measured_by_a_default_run():
    for jobs, sections in ((headlines.ON_GPU, catalogue.ON_GPU), (headlines.ON_CPU, catalogue.ON_CPU)):
        for headline in (each for job in jobs.values() for each in job):
            assert headline.key.split("/")[0] in sections
            assert {headline.ours, headline.peer} <= {None, *catalogue.WORKLOADS[headline.key].columns}


def test_a_headline_takes_its_own_peer_or_else_the_fastest():
    ours, quick = record("main/gauss3", "fuse", 2), record("main/gauss3", "compile", 1)
    named, absent = record("main/gauss3", "keops", 8), record("main/gauss3", "keops", failure="not installed")
    assert "| KeOps: 8 ms, 2 MiB | **4.0×** |" in headlines.readme_text(sections_of(ours, quick, named))
    assert "| torch.compile: 1 ms, 2 MiB | **0.50×** |" in headlines.readme_text(
        sections_of(ours, quick, absent)
    )


def test_a_loss_is_listed_but_a_quicker_copy_is_none():
    times = {"lazyops": 4, "fuse": 2, "eager": 3, "copy": 0.5}
    records = [record("main/cumsum-1d", column, time) for column, time in times.items()]
    assert "None" in headlines.losses_text(["main"], sections_of(*records))
    beaten = sections_of(*records, record("main/cumsum-1d", "compile", 1))
    assert headlines.losses_text(["main"], beaten).startswith("- 0.50× torch.compile: cumsum")


def test_a_table_names_our_failures_and_wrong_results():
    failed = record("main/gauss3", "fuse", failure="timed out")
    wrong = record("main/lse3", "fuse", 2, error=0.1, accurate=False)
    text = tables.section_text("main", sections_of(failed, wrong)["main"])
    assert "gave no result: `gauss3`" in text
    assert "outside the accuracy promise: `lse3`" in text
    assert "| 2✗ |" in text


def test_a_preview_stores_nothing_and_says_what_the_run_lacks(tmp_path, monkeypatch, capsys):
    stored, run = results.STORED.read_text(), tmp_path / "run.jsonl"
    run.write_text(json.dumps(record("cpu/maxplus", "fuse", 12345)))
    monkeypatch.setattr(sys, "argv", ["report", str(run), "--preview", str(tmp_path)])
    report.main()
    assert "12,345 ms" in (tmp_path / "docs/speed.md").read_text(encoding="utf-8")
    assert results.STORED.read_text() == stored
    printed = capsys.readouterr().out
    assert "cpu/gauss3 fuse: not in this run" in printed
    assert "main/" not in printed
