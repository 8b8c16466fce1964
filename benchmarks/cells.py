"""Measurements as the cells of a Markdown table."""

TITLES = {
    "lazyops": "LazyTensor",
    "fuse": "`fuse`",
    "fast": '`precision="fast"`',
    "serial": "One thread",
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
UNITS_PER_MILLISECOND = {"ms": 1, "µs": 1000}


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


def speed_up(row, peers):
    return {"Speed-up": ratio(fastest(row, peers), row.get("lazyops"))}


def ratio(above, below):
    is_known = is_timed(above) and is_timed(below)
    return f"**{above['milliseconds'] / below['milliseconds']:.2f}×**" if is_known else ""


def verdict(rows, is_enough, column="lazyops"):
    """Whether `is_enough` holds in every row, for the milliseconds of `column` and of eager torch."""
    pairs = [(row.get(column), row.get("eager")) for row in rows]
    if not all(is_timed(record) for pair in pairs for record in pair):
        return ""
    holds = all(is_enough(own["milliseconds"], theirs["milliseconds"]) for own, theirs in pairs)
    return "yes" if holds else "**no**"


def times(row, *columns):
    return {TITLES[column]: time_text(row.get(column)) for column in columns}


def times_and_errors(row, *columns, unit="ms"):
    suffix = f", {unit}" * (unit != "ms")
    return {
        TITLES[column] + suffix: time_text(record, unit) + f" ({error_text(record)})" * is_timed(record)
        for column, record in zip(columns, map(row.get, columns), strict=True)
    }


def time_text(record, unit="ms"):
    if not is_timed(record):
        return record["failure"] if record else ""
    time = record["milliseconds"] * UNITS_PER_MILLISECOND[unit]
    return f"{time:{'.3g' if time < 100 else ',.0f'}}"


def error_text(record):
    if not is_timed(record):
        return ""
    return (f"{record['error']:.0e}" if record["error"] else "0") + " ✗" * (not record["accurate"])


def memory_text(record):
    if not is_timed(record) or record["peak_bytes"] is None:
        return "unknown"
    return f"{record['peak_bytes'] / 2**20:,.{int(record['peak_bytes'] < 10 * 2**20)}f}"
