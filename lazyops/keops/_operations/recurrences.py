"""Operations that are short recurrences along the vector: B-splines and soft dynamic time warping."""

from __future__ import annotations

from lazyops._errors import ShapeError
from lazyops._graph import MAX_NODES, Node
from lazyops._graph.elementwise import apply, cast, chained, square, where
from lazyops.keops._operations.definition import Operation, components, constant, require

# Each cell of an unrolled table adds to the time of a compilation.
MAX_UNROLLED_CELLS = 256
# Each order adds over ten nodes, so a higher one could only exceed their limit.
MAX_SPLINE_ORDER = MAX_NODES // 10


def _b_splines(knots: Node, x: Node, order: int) -> Node:
    """The recurrence of Cox and de Boor. Between equal knots a spline is zero."""
    require(0 <= order <= knots.shape[-1] - 2, "an order from 0 to the number of knots minus 2")
    require(order <= MAX_SPLINE_ORDER, f"an order of at most {MAX_SPLINE_ORDER}")
    is_inside = apply("and", apply("le", components(knots, 0, -1), x), apply("lt", x, components(knots, 1)))
    splines = cast(is_inside, x.dtype)
    for degree in range(1, order + 1):
        starts, ends = components(knots, 0, -degree), components(knots, degree)
        widths = apply("sub", ends, starts)
        scaled = apply("div", splines, where(apply("eq", widths, constant(0, x)), constant(1, x), widths))
        rising, falling = (apply("mul", apply("sub", a, b), scaled) for a, b in ((x, starts), (ends, x)))
        splines = apply("add", components(rising, 0, -1), components(falling, 1))
    return splines


def _soft_warping(x: Node, y: Node, gamma: Node) -> Node:
    """Unrolled, for what `_warping` does not take. Over -gamma, a soft minimum of costs is a `logaddexp`."""
    if x.shape[-1] * y.shape[-1] > MAX_UNROLLED_CELLS:
        raise ShapeError(
            f"with ranges, a solve or a derivative in the formula, the lengths of SoftDTW_SqDist's series "
            f"may multiply to at most {MAX_UNROLLED_CELLS}, but they are {x.shape[-1]} and {y.shape[-1]}"
        )
    scale = apply("div", constant(-1, x), gamma)
    rows, columns = ([components(v, k, k + 1) for k in range(v.shape[-1])] for v in (x, y))
    table: dict[tuple[int, int], Node] = {}
    for i, a in enumerate(rows):
        for j, b in enumerate(columns):
            score = apply("mul", square(apply("sub", a, b)), scale)
            if before := [table[cell] for cell in ((i - 1, j - 1), (i - 1, j), (i, j - 1)) if cell in table]:
                score = apply("add", score, chained("logaddexp", before))
            table[i, j] = score
    return apply("mul", apply("neg", gamma), table[len(rows) - 1, len(columns) - 1])


OPERATIONS = {
    "BSpline": Operation("asi", _b_splines),
    "SoftDTW_SqDist": Operation("aas", _soft_warping, dimension=1),
}
