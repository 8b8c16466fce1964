"""Each section's measurements as Markdown."""

from benchmarks.catalogue import SECTIONS
from benchmarks.workloads import OURS, PEERS

TITLES = {
    "lazyops": "LazyTensor",
    "fuse": "`fuse`",
    "fast": '`precision="fast"`',
    "keops": "KeOps",
    "compile": "torch.compile",
    "eager": "eager torch",
    "specialist": "Specialist",
}
MEMORY_FACTOR, MEMORY_ALLOWANCE = 4, 256 * 2**20


def section_text(section, measured):
    """`measured` holds a record for each workload's name and column."""
    settings = dict.fromkeys(record["setting"] for row in measured.values() for record in row.values())
    if section == "sweep":
        body = _sweep(measured)
    else:
        rows = [
            {"Workload": f"`{name}`", "Formula": SECTIONS[section][name].description}
            | _CELLS[section](name, measured)
            for name in measured
        ]
        body = _table(rows)
    return "\n\n".join([*settings, body, *_broken_promises(measured)])


def _main(name, measured):
    row = measured[name]
    best = _fastest(row, PEERS)
    ours_and_best = (row.get("lazyops"), best)
    return _times(row, "lazyops", "fuse", *PEERS) | {
        "Speed-up": " / ".join(_ratio(best, row.get(column)) for column in ("lazyops", "fuse")).strip(" /"),
        "Error": " / ".join(map(_error, ours_and_best)).strip(" /"),
        "Peak MiB": " / ".join(map(_memory, ours_and_best)),
    }


def _variants(name, measured):
    own = measured[name].get("lazyops")
    relative = _ratio(own, measured.get("maxplus", {}).get("lazyops"))
    quality = {"Error": _error(own), "Peak MiB": _memory(own)}
    return _times(measured[name], "lazyops") | {"Time over `maxplus`": relative} | quality


def _fast(name, measured):
    row = measured[name]
    return _times_and_errors(row, "lazyops", "fast", "specialist") | {
        "Speed-up of fast": _ratio(row.get("specialist"), row.get("fast"))
    }


def _digits(name, measured):
    row = measured[name]
    accurate = [peer for peer in PEERS if row.get(peer, {}).get("accurate")]
    return _times_and_errors(row, "lazyops", *PEERS) | _speed_up(row, accurate)


def _hard(name, measured):
    return _times_and_errors(measured[name], "lazyops", "keops") | _speed_up(measured[name], ["keops"])


def _top_k(name, measured):
    row, least = measured[name], measured.get(f"{name.split('-')[0]}-min", {})
    relative = {"Time over min": _ratio(row.get("lazyops"), least.get("lazyops"))}
    return _times_and_errors(row, "lazyops", "keops", "eager") | _speed_up(row, PEERS) | relative


def _few(name, measured):
    return _times_and_errors(measured[name], "lazyops", "compile", "eager") | _speed_up(measured[name], PEERS)


def _first(name, measured):
    return _times(measured[name], "lazyops", "compile") | _speed_up(measured[name], ["compile"])


_CELLS = {
    "main": _main,
    "cpu": _main,
    "variants": _variants,
    "fast": _fast,
    "digits": _digits,
    "hard": _hard,
    "topk": _top_k,
    "few": _few,
    "first": _first,
}


def _sweep(measured):
    ours = {name: row["lazyops"] for name, row in measured.items() if _is_timed(row.get("lazyops"))}
    slower = [
        {"Case": SECTIONS["sweep"][name].description}
        | _times(measured[name], "lazyops", *PEERS)
        | _speed_up(measured[name], PEERS)
        for name, own in ours.items()
        if (best := _fastest(measured[name], PEERS)) and best["milliseconds"] < own["milliseconds"]
    ]
    worst = max(ours.values(), key=lambda record: record["error"], default=None)
    summary = (
        f"lazyops was timed at {len(ours)} of {len(SECTIONS['sweep'])} points, and its largest error is "
        f"{_error(worst)}. A peer is faster at {len(slower) or 'none'} of them."
    )
    return f"{summary} Times are in milliseconds.\n\n{_table(slower)}" if slower else summary


def _broken_promises(measured):
    faults = {
        "lazyops gave no result": lambda record: "failure" in record,
        "lazyops is outside the accuracy promise": lambda record: (
            record["column"] != "fast" and not record.get("accurate", True)
        ),
        "lazyops takes more than 4 times its inputs and outputs, plus 256 MiB": lambda record: (
            (record.get("peak_bytes") or 0) > MEMORY_FACTOR * record.get("data_bytes", 0) + MEMORY_ALLOWANCE
        ),
    }
    for text, is_faulty in faults.items():
        names = [name for name, row in measured.items() if any(is_faulty(row[c]) for c in OURS if c in row)]
        if names:
            yield f"Where {text}: {', '.join(f'`{name}`' for name in names)}."


def _table(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _is_timed(record):
    return record is not None and "milliseconds" in record


def _fastest(row, columns):
    timed = filter(_is_timed, map(row.get, columns))
    return min(timed, key=lambda record: record["milliseconds"], default=None)


def _speed_up(row, peers):
    return {"Speed-up": _ratio(_fastest(row, peers), row.get("lazyops"))}


def _ratio(above, below):
    is_known = _is_timed(above) and _is_timed(below)
    return f"**{above['milliseconds'] / below['milliseconds']:.2f}×**" if is_known else ""


def _times(row, *columns):
    return {TITLES[column]: _time(row.get(column)) for column in columns}


def _times_and_errors(row, *columns):
    return {
        TITLES[column]: _time(record) + f" ({_error(record)})" * _is_timed(record)
        for column, record in zip(columns, map(row.get, columns), strict=True)
    }


def _time(record):
    if not _is_timed(record):
        return record["failure"] if record else ""
    return f"{record['milliseconds']:{'.3g' if record['milliseconds'] < 100 else ',.0f'}}"


def _error(record):
    if not _is_timed(record):
        return ""
    return (f"{record['error']:.0e}" if record["error"] else "0") + " ✗" * (not record["accurate"])


def _memory(record):
    if not _is_timed(record) or record["peak_bytes"] is None:
        return "unknown"
    return f"{record['peak_bytes'] / 2**20:,.{int(record['peak_bytes'] < 10 * 2**20)}f}"
