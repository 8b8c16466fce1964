"""The gradients of scans, which are scans from the other end. None divides by zero, so all are right there.

If y[i] = f(y[i - 1], x[i]), the whole gradient of y[i] is r[i] = g[i] + r[i + 1] df/dy. That is a linear
recurrence, and so a scan with a combine function of its own, to which the same rule applies.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from lazyops._codegen.vocabulary import Combiner, Scan
from lazyops._gradients.cotangent import Cotangent
from lazyops._graph import Node, combiners, gathers, leaves, scans, views, walk
from lazyops._graph.combiners import Combine
from lazyops._graph.elementwise import apply, cast, chained, isfinite, isnan, where, widened

# From variables to their pullback: from outputs with their gradients, to the gradients of those variables.
Differentiate = Callable[[Collection[Node]], Callable[[Sequence[tuple[Node, Node]]], Mapping[Node, Node]]]
# The entries of a matrix that are not always zero, by row and column.
Matrix = Mapping[tuple[int, int], Node]

# Guards in a product of matrices grow with the cube of the rows, and larger kernels are slow to compile.
MAX_GUARDED_ROWS = 3


def _later_unless_beaten(comparison: str) -> Combine:
    return lambda a, b: [where(apply("or", apply(comparison, b[0], a[0]), isnan(b[0])), b[0], a[0])]


_COMBINES: dict[str, Combine] = {
    "float_prod": lambda a, b: [apply("mul", a[0], b[0])],
    "max": _later_unless_beaten("ge"),
    "min": _later_unless_beaten("le"),
}


@dataclass(frozen=True)
class OfState(Cotangent):
    """The gradients that have arrived at the parts of one scan's state, which go back together."""

    parts: tuple[tuple[int, Node], ...] = ()

    @staticmethod
    def at(part: int, gradient: Cotangent) -> OfState:
        return OfState(gradient.shape, gradient.dtype, (), parts=((part, gradient.dense()),))

    def plus(self, other: Cotangent) -> Cotangent:
        assert isinstance(other, OfState)
        parts = dict(self.parts)
        for part, value in other.parts:
            parts[part] = apply("add", parts[part], value) if part in parts else value
        return replace(self, parts=tuple(sorted(parts.items())))


def of_exponentials(scan: Node, operand: int, gradient: Cotangent) -> Cotangent:
    """The shifts never fall, so the reversed scan of their negatives has those very shifts."""
    axis, (exponents, *weights) = scan.axis, scan.operands
    shift = scans.scan("shift", scan.operands, axis, scan.dtype)
    state = [views.flip(each, axis) for each in (apply("neg", widened(shift)), gradient.dense())]
    later = views.flip(scans.scan("sumexp", state, axis, gradient.dtype), axis)
    of_weights = Cotangent.of(later).times(widened(apply("exp", apply("rounded_sub", exponents, shift))))
    return of_weights if operand else of_weights.times(*weights)


def of_state(state: Node, differentiate: Differentiate, arrived: OfState) -> list[Cotangent]:
    """The gradient of each operand."""
    (name, axis), operands = state.record(Scan), state.operands
    combine: Combine
    if isinstance(name, Combiner):
        combine, results = functools.partial(combiners.applied, name), scans.combined(name, operands, axis)
    else:
        combine, results = _COMBINES[str(name)], [scans.scan(name, operands, axis, operands[0].dtype)]
    xs, ys = ([widened(node) for node in nodes] for nodes in (operands, results))
    earlier, later = combiners.arguments([x.dtype for x in xs])
    outputs, shape = combine(earlier, later), xs[0].shape
    position = leaves.narrow_positions(shape[axis], axis, len(shape))

    def moved(values: Sequence[Node], by: int) -> list[Node]:
        return [gathers.at_positions(value, axis, apply("add", position, by)) for value in values]

    next_step = dict(zip([*earlier, *later], [*ys, *moved(xs, 1)], strict=True))
    slopes: dict[tuple[int, int], Node] = {}
    reached = [part for part, _ in arrived.parts]
    # A choice, or a factor of `cumprod`, gives exact zeros that must stop an infinite gradient.
    is_guarded = name == "float_prod"
    for part in reached:  # which grows
        found = differentiate(_floats(earlier))([(outputs[part], leaves.constant(1, xs[part].dtype))])
        for argument, slope in found.items():
            source = argument.record(int)
            slopes[source, part] = combiners.on_tensors(slope, next_step)
            is_guarded |= any(not node.dtype.is_floating_point for node in walk([slope]))
            reached += [source] * (source not in reached)
    zeros = {part: leaves.constant(0, xs[part].dtype) for part in reached}
    whole = _backwards(slopes, zeros | dict(arrived.parts), shape, axis, is_guarded)
    is_first = apply("eq", position, 0)
    if name == "float_prod":
        before = where(is_first, leaves.constant(1, ys[0].dtype), *moved(ys, -1))
        terms = _guarded_product(dict(arrived.parts)[0], ys[0])
        return [Cotangent.of(_of_factors(xs[0], before, whole[0], terms, axis), shape)]

    seeds = {part: Node("argument", None, (), xs[part].dtype) for part in whole}
    found = differentiate(_floats(later))([(outputs[part], seed) for part, seed in seeds.items()])
    own_step = dict(zip([*earlier, *later], [*moved(ys, -1), *xs], strict=True))
    own_step |= {seed: whole[part] for part, seed in seeds.items()}
    gradients = []
    for part, argument in enumerate(later):
        zero = leaves.constant(0, argument.dtype)
        combined = combiners.on_tensors(found.get(argument, zero), own_step)
        gradients.append(Cotangent.of(where(is_first, whole.get(part, zero), combined), shape))
    return gradients


def _of_factors(x: Node, before: Node, whole: Node, terms: Node, axis: int) -> Node:
    """The gradient of `cumprod` is y[i - 1] r[i], whose factors may be out of range though it is not.

    There it is the sum of the `terms` g[j] y[j] from i on, over x[i]. Unless x[i] is zero that is the same
    function, with the same derivatives.
    """
    product, later = _guarded_product(before, whole), scans.cumulative(terms, "sum", axis, reverse=True)
    tiny = leaves.constant(torch.finfo(x.dtype).tiny, x.dtype)
    underflows = apply("or", *(apply("lt", apply("abs", factor), tiny) for factor in (before, whole)))
    is_lost = apply("or", underflows, apply("not", isfinite(product)))
    can_divide = apply("and", apply("ge", apply("abs", x), tiny), isfinite(later))
    divides = apply("and", is_lost, can_divide)
    return where(divides, apply("div", later, where(divides, x, leaves.constant(1, x.dtype))), product)


def _guarded_product(a: Node, b: Node) -> Node:
    """Zero times anything is zero. Finite factors keep their slopes, which second derivatives need."""
    product, zero = apply("mul", a, b), leaves.constant(0, a.dtype)
    has_zero = apply("or", apply("eq", a, zero), apply("eq", b, zero))
    return where(apply("and", has_zero, isnan(product)), zero, product)


def _floats(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.dtype.is_floating_point]


def _backwards(
    matrix: Matrix, terms: Mapping[int, Node], shape: Sequence[int], axis: int, is_guarded: bool
) -> dict[int, Node]:
    """Solves r[i] = terms[i] + matrix[i] @ r[i + 1], with one scan for each set of rows that are linked."""
    entries = set(matrix)
    for middle, row, column in itertools.product(terms, repeat=3):
        if {(row, middle), (middle, column)} <= entries:
            entries.add((row, column))
    groups = [{row} for row in sorted(terms)]
    for entry in sorted(entries):
        linked = [group for group in groups if not group.isdisjoint(entry)]
        groups = [group for group in groups if group not in linked] + [set().union(*linked)]

    solved = dict(terms)
    for rows in map(sorted, groups):
        if own := sorted(entry for entry in entries if entry[0] in rows):
            zero = leaves.constant(0, terms[rows[0]].dtype)
            state = [*(terms[row] for row in rows), *(matrix.get(entry, zero) for entry in own)]
            dtype = functools.reduce(torch.promote_types, [each.dtype for each in state])
            arguments = combiners.arguments([dtype] * len(state))
            combiner = combiners.of_graph(_affine(rows, own, is_guarded, *arguments))
            sources = [views.flip(views.broadcast_to(cast(each, dtype), shape), axis) for each in state]
            for row, each in zip(rows, scans.combined(combiner, sources, axis), strict=False):
                solved[row] = cast(views.flip(each, axis), terms[row].dtype)
    return solved


def _affine(
    rows: Sequence[int],
    entries: Sequence[tuple[int, int]],
    is_guarded: bool,
    first: Sequence[Node],
    second: Sequence[Node],
) -> list[Node]:
    """Composes two maps, each of which is a vector and then the entries of a matrix."""
    (u, a), (v, b) = (
        (dict(zip(rows, state, strict=False)), dict(zip(entries, state[len(rows) :], strict=True)))
        for state in (first, second)
    )

    def row_times(row: int, column: Mapping[int, Node], *start: Node) -> Node:
        needs_guard = is_guarded and (start or len(rows) <= MAX_GUARDED_ROWS)
        times = _guarded_product if needs_guard else functools.partial(apply, "mul")
        products = [times(b[row, k], value) for k, value in column.items() if (row, k) in b]
        return chained("add", [*products, *start] or [leaves.constant(0, first[0].dtype)])

    vector = [row_times(row, u, v[row]) for row in rows]
    return vector + [row_times(row, {k: a[k, at] for k in rows if (k, at) in a}) for row, at in entries]
