"""Leaves an attention kernel's loop as little as possible to do beside its products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from ... import ir
from ...analysis import access, affine, attention, dots
from ...analysis.attention import Attention
from ...ir import Expr, Fold, Load, Var
from ...ir.dtypes import HALVES
from ...ir.kernels import VECTOR
from ...ir.reductions import DOTS
from ...ir.sizes import round_up
from ...ir.tasks import Task, dense_buffer
from ...transform import integers
from ..planner import Context
from .dot_operands import ALIGNMENT, filling, is_ready, stored

# No tile has more, so records that are padded to a multiple need no mask.
MAX_TERMS = 256
# With more than so many operations, a value is quicker read for each pair than computed.
MAX_OFFSET_NODES = 24


def with_features_stored(task: Task, context: Context) -> tuple[Task, list[Task]]:
    """Halves that are made of several arrays, as rotated queries are. A mask's bounds then read them too."""
    found, packer, changes = attention.of(task), _Packer(context), dict[Expr, Expr]()
    uses = [(x, score.var) for score in found.scores for x in dots.operands_of(score)]
    for value, across in (*uses, *((each.table, each.columns) for each in found.products)):
        line = found.terms if found.terms in value.free else found.rows
        is_half = ir.is_op(value, "cast") and value.args[0].dtype in HALVES
        if is_half and line in value.free and access.loads_in(ir.walk([value]))[1:]:
            changes[value] = ir.cast(packer.copy(value.args, line, across)[0], value.dtype)
    return task.replacing(changes), packer.tasks


def prepared(task: Task, inside: Task, context: Context) -> tuple[Task, Task, list[Task]]:
    """The task, its twin for tiles that need no mask, and the tasks that must run before."""
    packer = _Packer(context)
    twins = [packer.with_tables(each) for each in (task, inside)]
    twins = [each.computing(integers.narrowed(each.values)) for each in twins]
    for stored_values in (packer.by_offset, packer.fields):
        changes = stored_values([attention.of(each) for each in twins])
        twins = [each.replacing(changes) for each in twins]
    task, inside = twins
    if all("half" in str(each.fold.reduction) for each in attention.of(task).products):
        task, inside = task.transformed(_quick_sigmoid), inside.transformed(_quick_sigmoid)
    return task, inside, packer.tasks


def scaled_after(fold: Fold) -> Sequence[Expr] | None:
    """A bfloat16 has the range of a float32, so a weight's factor can wait for the sum."""
    term = fold.operands[0]
    if fold.reduction == "sum" and ir.is_op(term, "mul") and dots.folds_under(term.args[1:]):
        inner = dots.folds_under(term.args[1:])[0]
        is_nest = not term.args[0].free and dots.folds_under(inner.operands)
        return [term.args[0] * ir.reduced("sum", fold.var, term.args[1])] if is_nest else None
    if fold.reduction != "half_dot" or not dots.folds_under(fold.operands):
        return None
    weight, table = dots.operands_of(fold)
    half = weight.args[0]
    if not ir.is_op(half, "cast") or half.dtype != torch.bfloat16 or not ir.is_op(half.args[0], "mul"):
        return None
    factor, rest = sorted(half.args[0].args, key=lambda each: len(each.free))
    term = ir.cast(ir.cast(rest, half.dtype), weight.dtype) * table
    return None if factor.free else [factor * ir.reduced(fold.reduction, fold.var, term, fold.span)]


def _quick_sigmoid(_: Expr, node: Expr) -> Expr:
    """For weights that will be halves. A division would take five instructions, to allow for any divisor."""
    if not ir.is_op(node, "fast_div") or not ir.is_const(node.args[0], 1) or not dots.folds_under([node]):
        return node
    power, one = node.args[1].args if ir.is_op(node.args[1], "add", "rounded_add") else node.args
    if not ir.is_op(power, "exp2") or not ir.is_const(one, 1) or not ir.is_op(power.args[0], "mul"):
        return node
    root = ir.apply("rsqrt", ir.apply("exp2", _scaled(*power.args[0].args)) + 1)
    return root * root


def _scaled(value: Expr, factor: Expr) -> Expr:
    """Their product, in no more instructions for each pair than the value alone, where that can be."""
    if factor.free:
        return value * factor
    if ir.is_op(value, "neg"):
        return _scaled(value.args[0], -factor)
    if not ir.is_op(value, "mul", "add_product") or value.args[-1].free:
        return value * factor
    *added, score, scale = value.args
    if any(each.free >= score.free for each in added):
        return value * factor
    return ir.rebuild(value, (*(each * factor for each in added), score, scale * factor))


def _pieces(value: Expr) -> list[Expr]:
    """Three bfloat16 hold all the bits of a float32. They are the ones that a dot kernel takes."""
    high = ir.apply("upper_half", value)
    rest = ir.apply("rounded_sub", value, high)
    middle = ir.apply("upper_half", rest)
    return [ir.cast(each, torch.bfloat16) for each in (high, middle, ir.apply("rounded_sub", rest, middle))]


def _is_ready(value: Expr, *variables: Var) -> bool:
    """An index of the batch may be anything, as that of a head's group is, if it moves by whole vectors."""
    if not isinstance(value, Load):
        return False
    places = zip(value.args, value.buffer.strides, strict=True)
    moving = (
        at if stride % ALIGNMENT or at.free & {*variables} else ir.const(0, at.dtype) for at, stride in places
    )
    return is_ready(ir.load(value.buffer, moving), frozenset(variables))


def _on_pairs(twins: Sequence[Attention]) -> list[Expr]:
    weights = [each.weight for found in twins for each in found.products if each.weight]
    return weights + [x.operands[0] for found in twins for x in found.folds if x.reduction not in DOTS]


def _by_offset(rows: Var, terms: Var, roots: Sequence[Expr]) -> list[Expr]:
    """The costly values that depend on a pair only by how far apart it is, as a bucket's bias does."""
    forms, alike = affine.Forms(), set[Expr]()
    for node in ir.walk(roots):
        form = forms[node.args[0] if ir.is_op(node, "cast") else node]
        is_offset = form.step(rows) in (1, -1) and form.step(rows) == -(form.step(terms) or 0)
        is_steady = node.free.isdisjoint({rows, terms})
        if (
            is_offset
            or is_steady
            or (node.args and alike.issuperset(node.args) and not isinstance(node, Fold))
        ):
            alike.add(node)
    found = (x for x in ir.outermost(roots, alike.__contains__) if rows in x.free)
    moving = {x: ir.dependents([x], rows) for x in found}
    return [x for x, nodes in moving.items() if access.loads_in(nodes) or len(nodes) > MAX_OFFSET_NODES]


class _Packer:
    def __init__(self, context: Context) -> None:
        self.tasks: list[Task] = []
        self._context = replace(context, data_bytes=context.data_bytes + context.target.workspace // 8)
        # By a table under a fixed variable for its width.
        self._copies: dict[tuple[Expr, ...], Sequence[Expr]] = {}

    def _stored(self, order: Sequence[Var], name: str, values: Sequence[Expr]) -> Sequence[Expr]:
        """Or as they are, if there is no room."""
        task, loads = stored(order, [(name, each) for each in values])
        return loads if self._takes(task) else values

    def _takes(self, task: Task) -> bool:
        buffers = [buffer for each in (*self.tasks, task) for buffer in each.writes()]
        fits = self._context.can_pack(buffers, task.axes[0].dtype)
        self.tasks += [task] * fits
        return fits

    def with_tables(self, task: Task) -> Task:
        """Each operand is halves, and one that the loop reads is ready for the tensor cores."""
        found = attention.of(task)

        def operand(value: Expr, across: Var, is_half: bool) -> Expr:
            is_narrow = ir.is_op(value, "cast") and value.args[0].dtype in HALVES
            pieces: Sequence[Expr] = value.args if is_half and is_narrow else _pieces(value)
            if found.terms in value.free and not _is_ready(pieces[0], found.terms, across):
                pieces = self.copy(pieces, found.terms, across)
            if pieces[1:]:
                return ir.apply("scaled_pieces", ir.const(1, value.dtype), *pieces)
            return ir.cast(pieces[0], value.dtype)

        def rule(old: Expr, node: Expr) -> Expr:
            if not isinstance(old, Fold) or not isinstance(node, Fold):
                return node
            is_half, term = "half" in str(node.reduction), node.operands[-1]
            if old in found.scores:
                term = ir.apply("mul", *(operand(each, node.var, is_half) for each in term.args))
            elif old in found.folds and (product := attention.product_of(node)):
                table = operand(product.table, product.columns, is_half)
                term = product.weight * table if product.weight else table
            return ir.fold(node.reduction, node.var, [*node.operands[:-1], term], node.span)

        return task.transformed(rule)

    def copy(self, pieces: Sequence[Expr], line: Var, across: Var) -> Sequence[Expr]:
        width = ir.var(
            1 + max(each.level for each in pieces[0].free - {across} | {line}), 0, across.extent, across.dtype
        )
        key = tuple(ir.substitute(pieces, across, width))
        if key not in self._copies:
            order = [*ir.ordered(key[0].free - {line, width}), line, width]
            names = [load.buffer.name for load in access.loads_in(ir.walk(key))]
            self._copies[key] = self._stored(order, f"{(*names, 'table')[0]}_packed", key)
        return ir.substitute(self._copies[key], width, across)

    def by_offset(self, twins: Sequence[Attention]) -> dict[Expr, Expr]:
        rows, terms = twins[0][:2]
        offset = ir.var(terms.level, 1, rows.extent + terms.extent - 1, terms.dtype)
        last, changes = ir.size(rows.extent - 1, "last", rows.dtype, rows), dict[Expr, Expr]()
        for value in _by_offset(rows, terms, _on_pairs(twins)):
            own = ir.replace([value], {rows: last, terms: offset})
            table = self._stored([*ir.ordered(own[0].free - {offset}), offset], "by_offset", own)
            if table is not own:
                (changes[value],) = ir.substitute(table, offset, terms - rows + last)
        return changes

    def fields(self, twins: Sequence[Attention]) -> dict[Expr, Expr]:
        """What is computed for a term alone, which each thread would compute for dozens in every step."""
        rows, terms = twins[0][:2]

        def is_field(node: Expr) -> bool:
            return isinstance(node, Fold) or (rows not in node.free and not dots.folds_under([node]))

        found = (
            x for x in ir.outermost(_on_pairs(twins), is_field) if terms in x.free and not isinstance(x, Fold)
        )
        by_batch: dict[frozenset[Var], list[Expr]] = {}
        for field in found:
            if len(ir.walk([field])) > 8 or access.loads_in(ir.walk([field])):
                by_batch.setdefault(field.free - {terms}, []).append(field)
        changes: dict[Expr, Expr] = {}
        for batch, fields in by_batch.items():
            order, floats = [*ir.ordered(batch), terms], [x for x in fields if x.dtype == torch.float32]
            changes |= self._records(order, floats) if floats[1:] else {}
            own = [x for x in fields if x not in changes and not _is_ready(x, terms)]
            changes.update(zip(own, self._stored(order, "field", own) if own else (), strict=True))
        return changes

    def _records(self, order: Sequence[Var], fields: Sequence[Expr]) -> dict[Expr, Expr]:
        """Each thread would copy a short vector for itself, where all share the copy of a tile of records."""
        *batch, terms = (each.extent for each in order)
        shape = [*batch, round_up(terms, MAX_TERMS), round_up(len(fields), VECTOR)]
        buffer = replace(dense_buffer("records", shape, torch.float32), fields=("field",) * len(fields))
        slots = [ir.load(buffer, [*order, ir.const(k, order[-1].dtype)]) for k in range(len(fields))]
        stores = dict(zip(slots, fields, strict=True))
        return dict(zip(fields, slots, strict=True)) if self._takes(filling(order, stores)) else {}
