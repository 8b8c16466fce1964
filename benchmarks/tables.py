"""A section's measurements as a Markdown table, with a row for each workload."""

from benchmarks import cells
from benchmarks.catalogue import SECTIONS
from benchmarks.cells import TITLES, is_timed
from benchmarks.promises import MEMORY_FACTOR
from benchmarks.workloads import OURS

MEMORY_ALLOWANCE = 256 * 2**20


def section_text(section, measured):
    """`measured` holds a record for each workload's name and column."""
    ours = [column for column in OURS if any(column in row for row in measured.values())]
    rows = [
        {"Name": f"`{name}`", "Formula": SECTIONS[section][name].description} | _figures(row, ours)
        for name, row in measured.items()
    ]
    filled = [title for title in rows[0] if any(row[title] for row in rows)]
    table = cells.table([{title: row[title] for title in filled} for row in rows])
    records = [record for row in measured.values() for record in row.values()]
    return "\n\n".join([settings_text(records), table, *_broken_promises(measured)])


def settings_text(records):
    return " ".join(dict.fromkeys(record["setting"] for record in records))


def _figures(row, ours):
    best = cells.fastest(row, cells.peers_of(row))
    timed = [row[column] for column in ours if is_timed(row.get(column))]
    first = timed[0] if timed else {}
    others = [
        f"{TITLES[column]} {cells.time_text(record)}"
        for column, record in row.items()
        if column not in ours and record.get("failure") != "not installed"
    ]
    return {TITLES[column]: cells.time_text(row[column]) if column in row else "" for column in ours} | {
        "Beside": "; ".join(others),
        "Speed-up": ", ".join(cells.ratio(best, own) for own in timed) if best else "",
        "Error": cells.error_text(first) if "error" in first else "",
        "MiB": ", ".join(map(cells.memory_text, filter(None, (first, best))))
        if "peak_bytes" in first
        else "",
    }


def _broken_promises(measured):
    faults = {
        "lazyops gave no result": lambda record: "failure" in record,
        "lazyops is outside the accuracy promise": lambda record: (
            record["column"] != "fast" and cells.is_inaccurate(record)
        ),
        "lazyops takes more than 4 times its inputs and outputs, plus its workspace": lambda record: (
            (record.get("peak_bytes") or 0)
            > record.get("allowed_bytes", MEMORY_FACTOR * record.get("data_bytes", 0) + MEMORY_ALLOWANCE)
        ),
    }
    for text, is_faulty in faults.items():
        names = [name for name, row in measured.items() if any(is_faulty(row[c]) for c in OURS if c in row)]
        if names:
            yield f"Where {text}: {', '.join(f'`{name}`' for name in names)}."
