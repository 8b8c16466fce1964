"""Hilbert's curve, and two sorts, in C."""

_HILBERT = """\
// By Skilling's method: each bit turns or mirrors the bits below it, and the result is a Gray code.
INLINE int64_t $({parameters}) {{
    int64_t place = 0;
    #pragma GCC unroll 32
    for (int level = {top}; level >= 0; level--) {{
        const int32_t below = (1 << level) - 1;
        int32_t digit = 0, is_set, swapped;
{steps}
        place = place << {count} | digit;
    }}
    place ^= place >> 1, place ^= place >> 2, place ^= place >> 4;
    place ^= place >> 8, place ^= place >> 16, place ^= place >> 32;
    return place;
}}"""

_STEP = """\
        is_set = -({cell} >> level & 1), digit = 2 * digit - is_set;
        swapped = (cell_0 ^ {cell}) & below & ~is_set;
        cell_0 ^= (below & is_set) | swapped, {cell} ^= swapped;"""

RADIX = """\
// A stable radix sort. Its passes are even in number, and so end where they began.
static void $(int64_t *keys, {index} *order, int64_t *other_keys, {index} *other_order, int64_t n) {{
    for (int shift = 0; shift < 66; shift += 11) {{
        int64_t places[2048] = {{0}};
        for (int64_t at = 0; at < n; at++) places[keys[at] >> shift & 2047]++;
        for (int64_t digit = 0, total = 0; digit < 2048; digit++) {{
            total += places[digit];
            places[digit] = total - places[digit];
        }}
        for (int64_t at = 0; at < n; at++) {{
            const int64_t place = places[keys[at] >> shift & 2047]++;
            other_keys[place] = keys[at];
            other_order[place] = order[at];
        }}
        int64_t *const read_keys = keys;
        {index} *const read_order = order;
        keys = other_keys, order = other_order, other_keys = read_keys, other_order = read_order;
    }}
}}"""

SORT_IN_PLACE = """\
// Shell's sort, which for a few values is a sort by insertion.
static void $(int64_t *values, int64_t n) {
    int64_t gap = 1;
    while (gap * 16 < n) gap = 3 * gap + 1;
    for (; gap; gap /= 3) {
        for (int64_t next = gap; next < n; next++) {
            const int64_t value = values[next];
            int64_t at = next;
            for (; at >= gap && values[at - gap] > value; at -= gap) values[at] = values[at - gap];
            values[at] = value;
        }
    }
}"""


def hilbert(bits: int, count: int) -> str:
    """Only with a constant number of bits is its loop unrolled, and its caller's then vectorised."""
    cells = [f"cell_{axis}" for axis in range(count)]
    parameters, steps = (
        ", ".join(f"int32_t {x}" for x in cells),
        "\n".join(_STEP.format(cell=x) for x in cells),
    )
    return _HILBERT.format(parameters=parameters, top=bits - 1, steps=steps, count=count)
