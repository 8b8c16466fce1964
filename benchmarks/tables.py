"""Each section's measurements as Markdown."""

import operator
from functools import partial

from benchmarks import selections
from benchmarks.catalogue import SECTIONS
from benchmarks.cells import (
    error_text,
    fastest,
    is_timed,
    memory_text,
    ratio,
    speed_up,
    table,
    times,
    times_and_errors,
    verdict,
)
from benchmarks.promises import MEMORY_FACTOR
from benchmarks.workloads import DENSE_PEERS, OURS, PEERS, dtype_name

MEMORY_ALLOWANCE = 256 * 2**20
# How much longer than torch a call may take and still count as level with it.
LEVEL_FACTOR, LEVEL_MILLISECONDS = 1.1, 0.03
SHORTEST_ROW_TO_WIN = 6144


def section_text(section, measured):
    """`measured` holds a record for each workload's name and column."""
    settings = dict.fromkeys(record["setting"] for row in measured.values() for record in row.values())
    if section == "sweep":
        parts = [_sweep(measured)]
    elif section == "nonzero-sizes":
        parts = _nonzero_sizes(measured)
    elif section == "cpu":
        parts = _cpu(measured)
    else:
        parts = [_row_for_each_workload(section, measured, _CELLS[section])]
    return "\n\n".join([*settings, *parts, *_beside_keops_and_tree(measured), *_broken_promises(measured)])


def _row_for_each_workload(section, measured, cells):
    return table(
        [
            {"Workload": f"`{name}`", "Formula": SECTIONS[section][name].description} | cells(name, measured)
            for name in measured
        ]
    )


def _main(name, measured, yardsticks=("copy",)):
    row = measured[name]
    best = fastest(row, PEERS)
    ours_and_best = (row.get("lazyops"), best)
    return times(row, "lazyops", "fuse", *PEERS, *yardsticks) | {
        "Speed-up": " / ".join(ratio(best, row.get(column)) for column in ("lazyops", "fuse")).strip(" /"),
        "Error": " / ".join(map(error_text, ours_and_best)).strip(" /"),
        "Peak MiB": " / ".join(map(memory_text, ours_and_best)),
    }


def _variants(name, measured):
    own = measured[name].get("lazyops")
    relative = ratio(own, measured.get("maxplus", {}).get("lazyops"))
    quality = {"Error": error_text(own), "Peak MiB": memory_text(own)}
    return times(measured[name], "lazyops") | {"Time over `maxplus`": relative} | quality


def _fast(name, measured):
    row = measured[name]
    return times_and_errors(row, "lazyops", "fast", "specialist") | {
        "Speed-up of fast": ratio(row.get("specialist"), row.get("fast"))
    }


def _digits(name, measured):
    row = measured[name]
    accurate = [peer for peer in PEERS if row.get(peer, {}).get("accurate")]
    return times_and_errors(row, "lazyops", *DENSE_PEERS) | speed_up(row, accurate)


def _hard(name, measured):
    return times_and_errors(measured[name], "lazyops", "keops") | speed_up(measured[name], ["keops"])


def _top_k(name, measured):
    row, least = measured[name], measured.get(f"{name.split('-')[0]}-min", {})
    relative = {"Time over min": ratio(row.get("lazyops"), least.get("lazyops"))}
    return times_and_errors(row, "lazyops", "keops", "eager", "tree") | speed_up(row, PEERS) | relative


def _few(name, measured):
    row = measured[name]
    return times_and_errors(row, "lazyops", "compile", "eager", "tree") | speed_up(row, PEERS)


def _first(name, measured, peers=("compile", "tree")):
    return times(measured[name], "lazyops", *peers) | speed_up(measured[name], peers)


def _beside_eager(name, measured, unit="ms", peers=("eager",)):
    row = measured[name]
    return times_and_errors(row, "lazyops", *peers, unit=unit) | speed_up(row, peers)


def _scans(name, measured):
    row = measured[name]
    relative = {"Time over copy": ratio(row.get("lazyops"), row.get("copy"))}
    return _beside_eager(name, measured) | times(row, "copy") | relative


def _cumsum_sizes(name, measured):
    is_level = verdict(
        [measured[name]], lambda own, theirs: own <= LEVEL_FACTOR * theirs + LEVEL_MILLISECONDS
    )
    return _beside_eager(name, measured, "µs") | {"Within 10% + 30 µs": is_level}


def _matmul(name, measured):
    is_level = verdict([measured[name]], lambda own, theirs: own <= LEVEL_FACTOR * theirs)
    return _beside_eager(name, measured, "µs") | {"Within 10%": is_level}


def _fused(name, measured):
    row = measured[name]
    own, peers = row.get("fuse"), [column for column in row if column != "fuse"]
    best = fastest(row, peers)
    dense_error = f" / {own['dense_error']:.0e}" if own and "dense_error" in own else ""
    return times(row, "fuse") | {
        "Peers": "; ".join(f"{title} {time}" for title, time in times(row, *peers).items()),
        "Speed-up": ratio(best, own),
        "Error": error_text(own) + dense_error,
        "Peak MiB": " / ".join(memory_text(record) for record in (own, best) if record),
    }


_CELLS = {
    **dict.fromkeys(("floor", "attention", "local", "complex", "bins"), _fused),
    **dict.fromkeys(("cpu-floor", "cpu-local", "cpu-bins"), _fused),
    "main": _main,
    "variants": _variants,
    "fast": _fast,
    "digits": _digits,
    "hard": _hard,
    "topk": _top_k,
    "few": _few,
    "scans": _scans,
    "cumsum-sizes": _cumsum_sizes,
    "matmul": _matmul,
    "expm": _beside_eager,
    "first": _first,
    "cpu-first": partial(_first, peers=("keops", "compile", "tree")),
}


def _cpu(measured):
    yield _row_for_each_workload("cpu", measured, _with_gain_of_threads)
    if is_level := verdict([measured.get("small-call", {})], operator.le, "fuse"):
        yield f"`small-call` through `fuse` is at least as fast as eager torch: {is_level}."


def _with_gain_of_threads(name, measured):
    row = measured[name]
    gain = {"Gain from threads": ratio(row.get("serial"), row.get("lazyops"))}
    return _main(name, measured, yardsticks=()) | times(row, "serial") | gain


def _nonzero_sizes(measured):
    searches = {name: row for name, row in measured.items() if name.startswith("radius")}
    if len(searches) < len(measured):
        yield table([_nonzero_speed_ups(length, measured) for length in selections.ROW_LENGTHS])
    if searches:
        yield _row_for_each_workload(
            "nonzero-sizes", searches, partial(_beside_eager, peers=("eager", "tree"))
        )


def _nonzero_speed_ups(length, measured):
    rows = {dtype: measured.get(selections.size_name(length, dtype), {}) for dtype in selections.DTYPES}
    cells = {dtype_name(dtype): ratio(row.get("eager"), row.get("lazyops")) for dtype, row in rows.items()}
    is_ahead = verdict(rows.values(), operator.le) if length >= SHORTEST_ROW_TO_WIN else ""
    return {"n": f"{length:,}"} | cells | {"At least 1×": is_ahead}


def _sweep(measured):
    ours = {name: row["lazyops"] for name, row in measured.items() if is_timed(row.get("lazyops"))}
    slower = [
        {"Case": SECTIONS["sweep"][name].description}
        | times(measured[name], "lazyops", *DENSE_PEERS)
        | speed_up(measured[name], PEERS)
        for name, own in ours.items()
        if (best := fastest(measured[name], PEERS)) and best["milliseconds"] < own["milliseconds"]
    ]
    worst = max(ours.values(), key=lambda record: record["error"], default=None)
    summary = (
        f"lazyops was timed at {len(ours)} of {len(SECTIONS['sweep'])} points, and its largest error is "
        f"{error_text(worst)}. A peer is faster at {len(slower) or 'none'} of them."
    )
    return f"{summary} Times are in milliseconds.\n\n{table(slower)}" if slower else summary


def _beside_keops_and_tree(measured):
    """A table's speed-up is over the faster of the two, and would hide the other."""
    row = measured.get("knn3", {})
    keops, tree = (ratio(row.get(peer), row.get("lazyops")) for peer in ("keops", "tree"))
    if keops and tree:
        yield f"The speed-up of `knn3` is {keops} over KeOps and {tree} over the KD-tree."


def _broken_promises(measured):
    faults = {
        "lazyops gave no result": lambda record: "failure" in record,
        "lazyops is outside the accuracy promise": lambda record: (
            record["column"] != "fast" and not record.get("accurate", True)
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
