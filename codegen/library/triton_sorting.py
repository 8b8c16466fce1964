"""Hilbert's curve, and two sorts, in Triton's language."""

from collections.abc import Sequence

from ..ir.kernels import MERGED_RUNS

_SEARCH = """\
    start{k} = first + (own + {k}) % {runs} * run
    length{k} = tl.where(i < n, tl.minimum(n - start{k}, run), 0)
    bound{k}, before{k} = key + (start{k} < i), tl.zeros_like(i)"""

_STEP = """\
        is_inside = before{k} + step <= length{k}
        is_less = tl.load(keys + (start{k} + before{k} + step - 1), is_inside) < bound{k}
        before{k} += tl.where(is_inside & is_less, step, 0)"""

_MERGE = """\
    \"\"\"Each key finds its place by binary searches of its group's other runs. Ties keep their order.\"\"\"
    key = tl.load(keys + i, i < n)
    own = i // run % {runs}
    first = (i // run - own) * run
{searches}
    step = run
    while step > 0:
{steps}
        step >>= 1
    place = i - own * run + {before}
    tl.store(merged_keys + place, key, i < n)
    tl.store(merged_order + place, tl.load(order + i, i < n), i < n)"""

SORT_IN_PLACE = """\
    \"\"\"A bitonic network whose comparisons all ascend, so that it takes any length.\"\"\"
    half = tl.full((), 1, tl.int32)
    while half < n:
        gap = half
        while gap > 0:
            for start in range(0, (n - 1) // (2 * gap) * gap + gap, {lanes}):
                pair = start + tl.arange(0, {lanes})
                low = 2 * pair - (pair & (gap - 1))
                high = low ^ tl.where(gap == half, 2 * half - 1, gap)
                a, b = tl.load(values + low, high < n), tl.load(values + high, high < n)
                tl.store(values + low, b, (high < n) & (b < a))
                tl.store(values + high, a, (high < n) & (b < a))
            tl.debug_barrier()
            gap >>= 1
        half *= 2"""


def merge() -> str:
    others = range(1, MERGED_RUNS)
    searches, steps = ("\n".join(x.format(k=k, runs=MERGED_RUNS) for k in others) for x in (_SEARCH, _STEP))
    before = " + ".join(f"before{k}" for k in others)
    return _MERGE.format(runs=MERGED_RUNS, searches=searches, steps=steps, before=before)


def hilbert(cells: Sequence[str]) -> str:
    """By Skilling's method: each bit turns or mirrors the bits below it, and the result is a Gray code."""
    first = cells[0]
    lines = [
        f"    place = tl.zeros_like({first}).to(tl.int64)",
        "    for level in range(bits):",
        "        bit = 1 << (bits - 1 - level)",
    ]
    for cell in cells:
        lines += [
            f"        is_set = ({cell} & bit) != 0",
            "        place = place * 2 + ((place & 1) ^ is_set)",
        ]
        if cell != first:
            lines.append(f"        swapped = tl.where(is_set, 0, ({first} ^ {cell}) & (bit - 1))")
            lines.append(f"        {cell} ^= swapped")
        lines.append(f"        {first} ^= tl.where(is_set, bit - 1, {'swapped' if cell != first else 0})")
    return "\n".join([*lines, "    return place"])
