"""Takes tasks apart, so that each loop and each operand that a loop would repeat fills a table of its own.

Tasks that need the same value read one table, whatever their variables are called. A table has its whole
shape here. `schedule/storing.py` puts back what is not worth storing, and `strip_loops.py` cuts the rest.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import replace

from .. import ir
from ..analysis import access, affine, dots
from ..ir import Buffer, Expr, Fold, Load, Part, Var
from ..ir.dtypes import HALVES
from ..ir.formula import SHORT_AXIS
from ..ir.reductions import DOTS
from ..ir.sizes import stored_elements
from ..ir.tasks import Task, dense_buffer
from .columns import MAX_COLUMNS

LONG_AXIS = 32


def moved(roots: Sequence[Expr], places: Mapping[Var, Expr]) -> list[Expr]:
    """With values for free variables. Each fold's variable gets the level that follows from the new ones."""

    def rule(old: Expr, node: Expr) -> Expr:
        if isinstance(old, Var):
            return places.get(old, old)
        if not isinstance(old, Fold):
            return node
        level = 1 + max((x.level for each in old.free for x in places.get(each, each).free), default=0)
        over = ir.var(level, 0, old.var.extent, old.var.dtype, old.var.order)
        start, stop, step = ir.replace(moved(old.span, places), {ir.length(old.var): ir.length(over)})
        return ir.fold(
            old.reduction, over, moved(old.operands, {**places, old.var: over}), (start, stop, step)
        )

    return ir.transform(roots, rule, enters=lambda node: not isinstance(node, Fold))


def put_back(filler: Task, reader: Task) -> Task:
    """The reader, computing what it read from the filler's tables."""
    values = {target.buffer: value for target, value in zip(filler.targets, filler.values, strict=True)}

    def rule(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer not in values:
            return node
        return moved([values[node.buffer]], dict(zip(filler.axes, node.args, strict=True)))[0]

    return replace(
        reader.transformed_with_targets(rule), is_compared=reader.is_compared or filler.is_compared
    )


def with_picks_loaded(task: Task) -> Task:
    """A sum that picks one element in each row of a table, or of its strip, reads just that one."""

    def load(fold: Fold) -> list[Expr] | None:
        term, over = fold.operands[0], fold.var
        if fold.reduction != "sum" or not fold.is_total or not ir.is_op(term, "where"):
            return None
        is_here, element, otherwise = term.args
        if not (ir.is_op(is_here, "eq") and _is_read(element) and ir.is_const(otherwise, 0)):
            return None
        position, wanted = is_here.args
        if affine.steps(position) != {over: 1} or over in wanted.free or wanted.dtype != over.dtype:
            return None
        place = wanted - ir.substitute([position], over, ir.const(0, over.dtype))[0]
        inside = ir.apply("maximum", ir.apply("minimum", place, ir.length(over) - 1), 0)
        return [ir.apply("where", ir.apply("eq", inside, place), *ir.substitute([element], over, inside), 0)]

    return task.regrouped(load)


def elements(variables: frozenset[Var] | Sequence[Var]) -> int:
    return math.prod(each.extent for each in variables)


def elements_of(buffer: Buffer) -> int:
    return stored_elements(buffer.shape, buffer.strides)


def taken_apart(tasks: Sequence[Task]) -> tuple[list[Task], set[Buffer]]:
    """The tasks, each after those that fill its tables, and the tables."""
    tables = _Tables([x for task in tasks if task.rows is None for x in task.nodes() if _is_product(x)])
    for task in (each for whole in tasks for each in _by_loops(whole)):
        if task.action in ("store", "add", "max") and task.rows is None:
            flat = tables.flat([*task.targets, *task.values])
            count = len(task.targets)
            task = replace(task, targets=tuple(access.loads_in(flat[:count])), values=tuple(flat[count:]))
        tables.tasks.append(task)
    return tables.tasks, tables.buffers


def _by_loops(task: Task) -> Iterator[Task]:
    """Results with no loop in common need not wait for each other."""
    if task.action != "store" or task.rows is not None or ir.scans_in(task.nodes()):
        yield task
        return
    groups: dict[Hashable, dict[Load, Expr]] = defaultdict(dict)
    for target, value in zip(task.targets, task.values, strict=True):
        groups[frozenset((x.var, x.operands[0]) for x in dots.folds_under([value]))][target] = value
    yield from (replace(task, targets=tuple(x), values=tuple(x.values())) for x in groups.values())


def _mends_pairs(fold: Fold) -> bool:
    """Such a loop runs for a few tiles, and costs the others nothing."""
    return dots.is_rare(fold) and len(fold.free) > 1 and fold.span[1].free == fold.free


def _is_rounded_dot(node: Expr) -> bool:
    is_rounding = ir.is_op(node, "cast") and node.dtype in HALVES
    return is_rounding and isinstance(part := node.args[0], Part) and part.fold.reduction in DOTS


def _is_product(node: Expr) -> bool:
    """A loop that holds a dot over pairs."""
    return (isinstance(node, Fold) or _is_rounded_dot(node)) and any(
        map(dots.has_sides, dots.dots_in(ir.walk([node])))
    )


def _is_read(node: Expr) -> bool:
    """Whether it is as quick to compute as to read from a table."""
    load = node.args[0] if ir.is_op(node, "cast") and node.args[0].dtype in HALVES else node
    return isinstance(load, Load) and all(affine.steps(at) is not None for at in load.args)


def bindings(pattern: Expr, value: Expr) -> dict[Var, Expr] | None:
    """The values of its free variables for which the pattern is that value."""
    found: dict[Var, Expr] = {}
    pairs = {(pattern, value): None}
    pending = list(pairs)
    for ours, theirs in pending:  # which grows
        if isinstance(ours, Var) and ours in pattern.free:
            found.setdefault(ours, theirs)
        elif type(ours) is type(theirs) and len(ours.args) == len(theirs.args):
            new = [pair for pair in zip(ours.args, theirs.args, strict=True) if pair not in pairs]
            pairs |= dict.fromkeys(new)
            pending += new
    is_complete = len(found) == len(pattern.free) and all(x.dtype == at.dtype for x, at in found.items())
    return found if is_complete and moved([pattern], found) == moved([value], {}) else None


class _Tables:
    def __init__(self, products: Sequence[Expr]) -> None:
        self.tasks: list[Task] = []
        self.buffers: set[Buffer] = set()
        self._products = list(dict.fromkeys(products))
        # For a value in terms of numbered axes: its tables, and which of those axes are theirs in turn.
        self._known: dict[Expr, tuple[list[Buffer], list[int]]] = {}

    def flat(
        self, roots: Sequence[Expr], operands: Sequence[Expr] = (), batch: Set[Var] = frozenset()
    ) -> list[Expr]:
        """With every loop and these operands read from tables. A scan stays where it is.

        A dot's `batch` comes first in the tables of its operands, as it does in that of its result.
        """
        has_scans = bool(ir.scans_in(ir.walk(roots)))

        def is_stored(node: Expr) -> bool:
            is_loop = isinstance(node, Part) and not _mends_pairs(node.fold)
            is_loop = is_loop or _is_rounded_dot(node) or node in operands
            return is_loop and not (has_scans and ir.scans_in(ir.walk([node])))

        def rule(old: Expr, node: Expr) -> Expr:
            if not is_stored(old):
                return node
            return (
                self._read(old.fold)[old.position]
                if isinstance(old, Part)
                else ir.cast(self._read(old, batch)[0], old.dtype)
            )

        return ir.transform(roots, rule, enters=lambda node: not is_stored(node))

    def _read(self, value: Expr, batch: Set[Var] = frozenset()) -> list[Load]:
        """The value, or each part of a fold's state."""
        value, places = _by_position(self._as_picked(value) or value)
        free = [node for node in ir.walk([value]) if isinstance(node, Var) and node in value.free]
        numbered = [ir.var(0, position, x.extent, x.dtype) for position, x in enumerate(free)]
        (key,) = moved([value], dict(zip(free, numbered, strict=True)))
        if key not in self._known:
            self._known[key] = self._filled(value, free, batch)
        buffers, order = self._known[key]
        indices = [places.get(free[position], free[position]) for position in order]
        return [ir.load(buffer, indices) for buffer in buffers]

    def _as_picked(self, value: Expr) -> Fold | None:
        """One element in each row of a product, as a sum over the row.

        So the score of a true class has the bits that its softmax saw.
        """
        own = dots.dots_in(ir.walk([value]))
        for product in self._products if own and not any(map(dots.has_sides, own)) else ():
            is_alike = type(product) is type(value) and len(product.free) == len(value.free) + 1
            if (
                not is_alike
                or len(getattr(value, "operands", ())) > 1
                or not (at := bindings(product, value))
            ):
                continue
            for columns in reversed(ir.ordered(product.free)):
                rows = [place for each, place in at.items() if each is not columns]
                if {*rows} == value.free and elements(value.free) * columns.extent == elements(product.free):
                    level = 1 + max((each.level for each in value.free), default=0)
                    over = ir.var(level, 0, columns.extent, columns.dtype)
                    (term,) = moved([product], at | {columns: over})
                    term = ir.part(term, 0) if isinstance(term, Fold) else ir.cast(term, value.args[0].dtype)
                    return ir.fold(
                        "sum", over, [ir.apply("where", ir.apply("eq", over, at[columns]), term, 0)]
                    )
        return None

    def _filled(self, value: Expr, free: list[Var], batch: Set[Var]) -> tuple[list[Buffer], list[int]]:
        flat: Sequence[Expr]
        if isinstance(value, Fold):
            flat = ir.parts(self._flat_fold(value))
        else:
            repeated = ir.outermost(value.args, lambda node: node.free < value.free and _is_on_pairs(node))
            flat = [ir.rebuild(value, tuple(self.flat(value.args, repeated)))]
        order = _layout(flat[0], value.free, batch)
        axes = [ir.var(0, position, x.extent, x.dtype) for position, x in enumerate(order)]
        values = moved(flat, dict(zip(order, axes, strict=True)))
        buffers = [dense_buffer("table", [x.extent for x in axes], each.dtype) for each in values]
        self.buffers.update(buffers)
        self.tasks.append(Task(tuple(axes), tuple(ir.load(x, axes) for x in buffers), tuple(values)))
        return buffers, [free.index(each) for each in order]

    def _flat_fold(self, fold: Fold) -> Fold:
        (start, stop, step), batch = self.flat(fold.span), frozenset[Var]()
        if fold.reduction in DOTS and dots.has_sides(fold):
            batch = fold.free.intersection(*(each.free for each in dots.operands_of(fold)))
            halves = (x.args[0] if fold.reduction == "half_dot" else x for x in dots.operands_of(fold))
            repeated = [each for each in halves if not _is_read(each)]
        else:
            fold = dots.as_sum(fold) if fold.reduction in DOTS else fold
            repeated = ir.outermost(fold.operands, lambda node: _is_repeated(node, fold))
        return ir.fold(
            fold.reduction, fold.var, self.flat(fold.operands, repeated, batch), (start, stop, step)
        )


def _by_position(value: Expr) -> tuple[Expr, dict[Var, Expr]]:
    """With a variable for each computed index that reaches a whole axis, and what those stand for.

    A table then has the axis itself, so that its loop reads in order and other tasks can share it.
    """
    places: dict[Var, Expr] = {}
    for load in access.loads_in(ir.walk([value])) if isinstance(value, Fold) else ():
        for at, extent in zip(load.args, load.buffer.shape, strict=True):
            if affine.steps(at) is None and at.free <= value.free and elements(at.free) >= extent > 1:
                own = ir.var(0, 1 + max(each.position for each in value.free), extent, at.dtype)
                (other,) = ir.replace([value], {at: own})
                if at.free.isdisjoint(other.free):
                    value, places[own] = other, at
    return value, places


def _is_repeated(node: Expr, fold: Fold) -> bool:
    """Whether it is a value on pairs that the loop would compute for each of many columns."""
    is_wide = fold.var in node.free and elements(fold.free - node.free) > MAX_COLUMNS
    return is_wide and not ir.is_op(fold.span[1], "if_any") and _is_on_pairs(node)


def _is_on_pairs(node: Expr) -> bool:
    is_computed = node.dtype.is_floating_point and not isinstance(node, Fold) and not _is_read(node)
    return is_computed and sum(each.extent > SHORT_AXIS for each in node.free) > 1


def _layout(value: Expr, free: frozenset[Var], batch: Set[Var]) -> list[Var]:
    """Of a table's axes. Those that are short or summed in sequence come first, as no lanes run there."""
    order = sorted(_by_reads(value, free), key=lambda x: (x.order is not ir.Order.FIXED, x not in batch))
    has_tiles = sum(each.extent >= LONG_AXIS for each in order) > 1
    return sorted(order, key=lambda each: each.extent >= LONG_AXIS) if has_tiles else order


def _by_reads(value: Expr, free: frozenset[Var]) -> list[Var]:
    """A dot's batches and then its sides, or the order of what each element reads."""
    order = ir.ordered(free)
    if own := dots.dots_in(ir.walk([value])):
        left, right = dots.operands_of(own[-1])
        return sorted(order, key=lambda each: not (each in left.free and each in right.free))
    strides = (access.strides_of(load) for load in access.loads_in(ir.walk([value])))
    widest = max((each for each in strides if each.keys() >= free), key=len, default=None)
    return sorted(order, key=lambda each: -abs(widest[each])) if widest else order
