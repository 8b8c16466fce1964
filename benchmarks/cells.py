"""Measurements as the cells of a Markdown table."""

from benchmarks.workloads import OURS

TITLES = {
    "lazyops": "LazyTensor",
    "fuse": "`fuse`",
    "fast": '`precision="fast"`',
    "keops": "KeOps",
    "compile": "torch.compile",
    "eager": "eager torch",
    "specialist": "Specialist",
    "copy": "Copy",
    "cut": "cut-cross-entropy",
    "liger": "Liger",
    "accelerated-scan": "accelerated-scan",
    "cudnn": "cuDNN",
    "flash2": "FlashAttention-2",
    "efficient": "Memory-efficient",
    "sdpa": "torch's attention",
    "flex": "FlexAttention",
    "tree": "KD-tree",
}


def table(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(map(line, lines))


def line(cells):
    return f"| {' | '.join(cells)} |"


def is_timed(record):
    return record is not None and "milliseconds" in record


def fastest(row, columns):
    timed = filter(is_timed, map(row.get, columns))
    return min(timed, key=lambda record: record["milliseconds"], default=None)


def peers_of(row):
    """The columns that are not ours. A copy is a yardstick for the memory's speed, and no peer."""
    return [column for column in row if column not in (*OURS, "copy")]


def ratio(above, below):
    """Of two times."""
    if not (is_timed(above) and is_timed(below)):
        return ""
    value = above["milliseconds"] / below["milliseconds"]
    return f"{value:.{2 if value < 2 else 1 if value < 10 else 0}f}×"


def time_text(record):
    """In milliseconds, and marked if the result is outside the accuracy promise."""
    if not is_timed(record):
        return record["failure"]
    time = record["milliseconds"]
    return f"{time:{'.3g' if time < 100 else ',.0f'}}" + "✗" * is_inaccurate(record)


def error_text(record):
    return f"{record['error']:.0e}" if record["error"] else "0"


def is_inaccurate(record):
    return not record.get("accurate", True)


def memory_text(record):
    """In MiB."""
    if record.get("peak_bytes") is None:
        return "?"
    mebibytes = record["peak_bytes"] / 2**20
    return f"{mebibytes:,.0f}" if mebibytes >= 1 else "<1"
