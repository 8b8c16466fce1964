"""The product of two small matrices in C, on a tile that stays in registers."""

from __future__ import annotations

from .source import indented


def multiply(kind: str, fma: str, lanes: int, height: int, total: str | None, rescales: bool) -> str:
    """It takes `height` rows of its result at once. With a `total` type it adds to what is there."""

    def over_lanes(*statements: str) -> list[str]:
        loop = f"for (int64_t lane = 0; lane < {lanes}; lane++)"
        body = [f"{loop} {{", *indented(statements), "}"] if statements[1:] else [f"{loop} {statements[0]}"]
        return ["#pragma omp simd", *body]

    def earlier(place: str, kept: str) -> str:
        return f"{place} * {kept} + " if rescales else f"{place} + " if total else ""

    def finished(row: int) -> str:
        place = f"out[n + {row}][lane]" if row else "out[n][lane]"
        return f"{place} = {earlier(place, 'kept[lane]')}sum{row}[lane];"

    rows = range(height)
    steps = (f"sum{x}[lane] = {fma}(left[k][lane], right{x}[k * k_step], sum{x}[lane]);" for x in rows)
    tile = [
        f"const {kind} *right0 = right + n * n_step;",
        *(f"const {kind} *right{x} = n + {x} < count ? right{x - 1} + n_step : right0;" for x in rows[1:]),
        f"{kind} {', '.join(f'sum{x}[{lanes}]' for x in rows)};",
        *over_lanes(f"{' = '.join(f'sum{x}[lane]' for x in rows)} = 0;"),
        "for (int64_t k = 0; k < depth; k++) {",
        # In one loop, all the factors would take registers.
        *indented(line for step in steps for line in over_lanes(step)),
        "}",
        *over_lanes(*map(finished, rows)),
    ]
    kept = f" const {total} *restrict kept," if rescales else ""
    return "\n".join([
        f"// out[n] = {earlier('out[n]', 'kept')}the sum of left[k] * right[n, k], in sequence. "
        f"It writes {height} rows at a time.",
        "static __attribute__((noinline)) void $(",
        f"    {total or kind} (*restrict out)[{lanes}],{kept} {kind} (*restrict left)[{lanes}],",
        f"    const {kind} *restrict right, int64_t n_step, int64_t k_step, int64_t count, int64_t depth",
        ") {",
        f"    for (int64_t n = 0; n < count; n += {height}) {{",
        *indented(indented(tile)),
        "    }",
        "}",
    ])  # fmt: skip
