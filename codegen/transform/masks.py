"""Which tiles of rows by terms a mask leaves out, and in which it leaves out nothing.

Skipping is exact. Where it rests on an operand being finite, as 0 * v does, a table tells that for each of
the operand's tiles, and a tile with a NaN is needed. So no flag has to be merged over the whole operand.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from .. import ir
from ..analysis.attention import product_of
from ..analysis.identities import Identities, every, negated
from ..ir import Apply, Const, Expr, Fold, Var
from ..ir.tasks import Task
from . import simplify
from .tile_bounds import TileBounds, Tiling


class Tiles(NamedTuple):
    # Ordinary tasks to run first: at most one for each side, and one for a mask that is read for each pair.
    tasks: tuple[Task, ...]
    # The numbers of a tile of rows and of one of terms. Their extents are the counts of tiles.
    row_tile: Var
    term_tile: Var
    # Flags with no fold, which are free in those two and in the batch. They read tables by those numbers, so
    # lanes past the last tile must be masked. If a tile is not needed, each of its terms is the identity.
    is_needed: Expr
    is_full: Expr
    # For `ir.replace` on any part of the folds' operands: its value in a full tile, without the mask.
    inside: Mapping[Expr, Expr]


def tiles_of(
    folds: Sequence[Fold], rows: Var, terms: Var, row_block: int, term_block: int, steady: Sequence[Var] = ()
) -> Tiles | None:
    """None where there is no mask. The flags may depend on the `steady` variables too."""
    identities = Identities(folds, rows)
    if identities.condition is None:
        return None
    masks = identities.masks
    free = frozenset().union(*(fold.free for fold in folds))
    of_masks = frozenset().union(*(mask.free for mask in masks))
    columns = {each.columns for each in map(product_of, folds) if each}  # which one program takes
    bounds = TileBounds((identities.batch | (of_masks & free) | {*steady}) - {rows} - columns)
    tilings = Tiling.of(rows, row_block, 0), Tiling.of(terms, term_block, 1)
    operands = [operand for fold in folds for operand in fold.operands]
    masks = {x: _keeping(x, kept, operands) for x, kept in masks.items() if x.free <= free | {terms}}
    keeps = every(_has(mask, kept) for mask, kept in masks.items()) if masks else ir.const(False, torch.bool)
    assert keeps is not None
    is_empty, is_full = bounds.throughout([identities.condition, keeps], *tilings)
    if isinstance(is_empty, Const):
        return None
    inside = _given(masks, operands)
    tasks = tuple(bounds.tasks([is_empty, is_full]))
    return Tiles(tasks, tilings[0].tile, tilings[1].tile, negated(is_empty), is_full, inside)


def _keeping(mask: Expr, kept: Const, operands: Sequence[Expr]) -> Const:
    """Beside another mask, either value of a flag may leave terms out. The right one keeps their sums."""
    if mask.dtype != torch.bool:
        return kept

    def sums(value: Const) -> int:
        return len(ir.folds_in(ir.walk(ir.replace(operands, _given({mask: value}, operands)))))

    return max(kept, ir.const(not kept.value, torch.bool), key=sums)


def _has(mask: Expr, value: Const) -> Expr:
    if mask.dtype == torch.bool:
        return mask if value.value else negated(mask)
    return ir.apply("eq", mask, value)


def _given(values: Mapping[Expr, Const], roots: Sequence[Expr]) -> dict[Expr, Expr]:
    changed: dict[Expr, Expr] = {}

    def settle(old: Expr, node: Expr) -> Expr:
        if node is not old or old in values:
            changed[old] = values[old] if old in values else _without_constants(node)
        return changed.get(old, old)

    ir.transform(roots, settle)
    return changed


def _without_constants(node: Expr) -> Expr:
    """What is left of a mask that is added or multiplied in."""
    node = simplify.without_constant_conditions(node)
    if not isinstance(node, Apply):
        return node
    first, last = node.args[0], node.args[-1]
    if node.op == "cast" and (ir.is_const(first, 0) or ir.is_const(first, 1)):
        return ir.const(ir.is_const(first, 1), node.dtype)
    if node.op in ir.COMPARISONS and isinstance(first, Const) and isinstance(last, Const):
        return ir.const(getattr(operator, node.op)(first.value, last.value), torch.bool)
    neutral = {"add": 0, "rounded_add": 0, "mul": 1}.get(node.op)
    for constant, other in ((first, last), (last, first)):
        if neutral is not None and ir.is_const(constant, neutral):
            return other
    return node
