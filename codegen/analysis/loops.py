"""Orders the values of one scope: what does not change in a loop comes before it, and folds share loops."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from .. import ir
from ..ir import Expr, Fold, Var, ranges
from ..ir.attributes import Sparsity
from ..ir.formula import BestGroups
from ..ir.reductions import DOTS
from ..ir.tasks import Task


@dataclass(frozen=True)
class Loop:
    """Independent folds over one range."""

    var: Var
    span: ir.Span
    folds: tuple[Fold, ...]

    @property
    def operands(self) -> list[Expr]:
        return [operand for fold in self.folds for operand in fold.operands]

    @property
    def may_be_skipped(self) -> bool:
        return self.span != ir.whole(self.var)

    @property
    def sparsity(self) -> Sparsity | None:
        """Set if it visits only the ranges in a table."""
        return ranges.sparsity_of(self.span)

    @property
    def lists_groups(self) -> bool:
        """Such a state takes one group after another, and so cannot be split."""
        return any(isinstance(fold.reduction, BestGroups) for fold in self.folds)

    @property
    def most_terms(self) -> int:
        return self.sparsity.longest if self.sparsity else self.var.extent

    @property
    def states(self) -> list[Expr]:
        return [part for fold in self.folds for part in ir.parts(fold)]


@lru_cache(maxsize=256)
def invariants(fold: Fold) -> Sequence[Expr]:
    """The largest parts of a fold that can be computed before its loop."""
    return ir.outermost(fold.args, lambda node: node.free <= fold.free)


def scans_along(variable: Var, roots: Iterable[Expr]) -> list[Fold]:
    return [scan for scan in ir.scans_in(ir.dependents(roots, variable)) if scan.var is variable]


def statements(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr | Loop]:
    """What a scope must compute to have the roots, given the values that enclosing scopes have."""
    needs: dict[Expr, Sequence[Expr]] = {}

    def children(node: Expr) -> Sequence[Expr]:
        if node in known:
            return ()
        needs[node] = invariants(node) if isinstance(node, Fold) and not node.running else node.args
        return needs[node]

    # A node's round is the number of loops that must finish, one after another, before it has a value.
    rounds: dict[Expr, int] = {}
    values: dict[int, list[Expr]] = {}
    folds: dict[int, dict[tuple[Var, ir.Span], list[Fold]]] = {}
    for node in ir.walk(roots, children):
        if node in known:
            continue
        ready = max((rounds.get(child, 0) for child in needs[node]), default=0)
        if isinstance(node, Fold) and not node.running:
            folds.setdefault(ready, {}).setdefault((node.var, node.span), []).append(node)
            rounds[node] = ready + 1
        else:
            values.setdefault(ready, []).append(node)
            rounds[node] = ready

    order: list[Expr | Loop] = []
    for turn in sorted(values.keys() | folds.keys()):
        order += values.get(turn, [])
        order += [Loop(over, span, tuple(group)) for (over, span), group in folds.get(turn, {}).items()]
    return order


@lru_cache(maxsize=64)
def outer_loops(roots: tuple[Expr, ...]) -> Sequence[Loop]:
    return [statement for statement in statements(roots) if isinstance(statement, Loop)]


def _levels(fold: Fold) -> Iterator[Fold]:
    """A sum of sums is one sum over all their variables."""
    yield fold
    term = fold.operands[0]
    if fold.reduction == "sum" and isinstance(term, ir.Part) and term.fold.reduction in ("sum", *DOTS):
        yield from _levels(term.fold)


def folds_over(task: Task, variable: Var) -> list[Fold]:
    """The outer folds that run over it, at any of their levels."""
    outer = (fold for loop in outer_loops(task.values) for fold in loop.folds)
    return [fold for fold in outer if any(level.var is variable for level in _levels(fold))]


def can_cut(task: Task, variable: Var) -> bool:
    """It must be an axis that no scan runs along, or that of outer folds that need no other's result."""
    folds = {fold for fold in task.folds() if fold.var is variable}
    if variable in task.axes:
        return not folds and not task.sorts and task.action != "compact"
    is_swept = any(scan.var in task.axes for scan in ir.scans_in(task.nodes()))
    own = {*folds_over(task, variable)}
    outside = ir.walk(task.values, lambda node: () if node in own else node.args)
    are_all = folds <= {x for fold in own for x in _levels(fold)} and (folds - own).isdisjoint(outside)
    are_independent = own.isdisjoint(ir.walk([arg for fold in own for arg in fold.args]))
    return task.action == "store" and not (is_swept or variable.order) and are_all and are_independent
