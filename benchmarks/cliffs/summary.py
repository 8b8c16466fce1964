"""Records of formulas as text, the worst first."""

import statistics

LINE = "{:>6} {:>8} {:>9} {:>9} {:<7} {:>8}  {}"


def ratio(record):
    """The peer's time over lazyops's: 0 if lazyops gave no result, and None if the peer gave none."""
    if "milliseconds" not in record:
        return 0.0
    return record["peer_milliseconds"] / record["milliseconds"] if "peer_milliseconds" in record else None


def faults(record):
    if "failure" in record:
        yield f"no result: {record['failure']}"
    if not record.get("accurate", True):
        yield f"error of {record['worst']} {record['error']:.1e} > {record['allowed_error']:.1e}"
    if (record.get("peak_bytes") or 0) > record.get("allowed_bytes", 0):
        yield f"memory {record['peak_bytes'] >> 20:,} > {record['allowed_bytes'] >> 20:,} MiB"


def line(record):
    def figure(key, style):
        return format(record[key], style) if key in record else "-"

    speed_up = "-" if ratio(record) is None else f"{ratio(record):.2f}x"
    times = figure("milliseconds", ".2f"), figure("peer_milliseconds", ".2f"), record.get("peer", "-")
    text = LINE.format(record["seed"], speed_up, *times, figure("first_seconds", ".1f"), record["formula"])
    return text + "".join(f"  ! {fault}" for fault in faults(record))


def summary(records):
    compared = sorted((each for each in records if ratio(each) is not None), key=ratio)
    uncompared = [each for each in records if ratio(each) is None]
    yield LINE.format("seed", "ratio", "fuse, ms", "peer, ms", "peer", "first, s", "formula")
    yield from map(line, compared + uncompared)
    if ratios := [ratio(each) for each in compared if ratio(each)]:
        yield (
            f"\nOf {len(records)} formulas, {len(ratios)} have both times. "
            f"The least ratio is {ratios[0]:.2f}, {sum(each < 0.5 for each in ratios)} are under 0.5, "
            f"and the geometric mean is {statistics.geometric_mean(ratios):.2f}."
        )
    notes = {
        "No time for the peer": lambda each: ratio(each) is None,
        "No room for the reference": lambda each: "milliseconds" in each and "accurate" not in each,
        "Accurate only as far as their conditioning allows": lambda each: "ill_conditioned" in each,
    }
    for text, applies in notes.items():
        if seeds := sorted(each["seed"] for each in records if applies(each)):
            yield f"{text}: {' '.join(map(str, seeds))}"
    broken = [f"{each['seed']:>6}  {fault}" for each in records for fault in faults(each)]
    yield f"Broken promises: {len(broken) or 'none'}"
    yield from broken
