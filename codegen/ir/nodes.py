"""The index IR: scalar expressions over loop variables.

Nodes are immutable and interned, so equal expressions are one object and sharing needs no pass of its own.
Build them with the functions below. Expressions are DAGs and may be deep: walks are memoised and iterative.
"""

from __future__ import annotations

import enum
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from . import traversal
from .attributes import Sparsity
from .dtypes import HALVES
from .formula import ReductionName
from .ops import OF_EXPRESSIONS

_COMPANION_POSITIONS = {"two levels": 1000, "runs": 2000, "ranges": 3000}


class Order(enum.IntEnum):
    """How a fold takes its terms. In sequence, it has the same bits in every kernel. See `comparisons.py`."""

    FREE = 0
    # As `KEPT`, unless its program has another order for all of a softmax's sums. See `inner_sums.py`.
    SCORE = 1
    # In sequence, unless a far quicker schedule would be lost.
    KEPT = 2
    FIXED = 3


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that kernels read or write."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True
    # If set, rows extend to a whole number of tiles of this length, which so read them without a mask.
    padded: int = 0
    # Whether its rows extend to a multiple of 16, which is read and written whole, in vectors.
    # The rest is zeros if it is padded, and else anything.
    rounded: bool = False
    # If set, the last axis holds records with fields of these names, which are read four at a time.
    fields: tuple[str, ...] = ()
    # Holds halves for the tensor cores, so that a load stands for a whole row of them.
    tiles: bool = False


def _operator(op: str) -> Callable[..., Expr]:
    return lambda *args: apply(op, *args)


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    dtype: torch.dtype
    args: tuple[Expr, ...]
    free: frozenset[Var]

    # Comparisons are left to `apply`, since `if a < b` would always hold.
    __add__, __sub__, __mul__, __neg__ = map(_operator, ("add", "sub", "mul", "neg"))
    __and__, __or__, __invert__ = map(_operator, ("and", "or", "not"))


@dataclass(frozen=True, eq=False, repr=False)
class Var(Expr):
    """A loop variable. Output axes have level 0; a fold's variable is one level above its free ones."""

    level: int
    position: int
    extent: int
    order: Order

    def in_order(self, order: Order) -> Var:
        return var(self.level, self.position, self.extent, self.dtype, order)


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    value: float


@dataclass(frozen=True, eq=False, repr=False)
class Param(Expr):
    """A Python number that arrives with each call."""

    slot: int


@dataclass(frozen=True, eq=False, repr=False)
class Size(Expr):
    """A length, stride or offset. Plans know it, but kernels take it as an argument and so get reused."""

    value: int
    role: str | Var | tuple[Buffer, int]
    # Keeps sizes apart that only happen to be equal, which would otherwise make another kernel.
    owner: Hashable


@dataclass(frozen=True, eq=False, repr=False)
class MostTerms(Size):
    """The most terms that a row of a block mask has."""

    sparsity: Sparsity


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    """One element of a buffer; `args` is its index."""

    buffer: Buffer


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expr):
    op: str


@dataclass(frozen=True, eq=False, repr=False)
class Fold(Expr):
    """The merge of `operands`, a reduction's state, over `var` from `start` to `stop`. Read it with `part`.

    A running fold is a scan: it has a value at each `var`, which therefore stays free.
    """

    reduction: ReductionName
    var: Var
    running: bool
    # A scan's order is not its variable's, which belongs to its reader.
    in_sequence: bool

    @property
    def span(self) -> Span:
        start, stop, step = self.args[:3]
        return start, stop, step

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args[3:]

    @property
    def is_total(self) -> bool:
        """Whether it is one result over the whole of its axis."""
        return not self.running and self.span == whole(self.var)


@dataclass(frozen=True, eq=False, repr=False)
class Part(Expr):
    """One component of a fold's state."""

    fold: Fold
    position: int


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Expr):
    """A value that an emitter has already named, such as an argument of a merge function."""

    name: str


Span = tuple[Expr, Expr, Expr]  # start, stop, step
E = TypeVar("E", bound=Expr)

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_intern_lock = threading.Lock()


def _intern(kind: type[E], dtype: torch.dtype, args: tuple[Expr, ...], *fields: Any) -> E:
    # repr tells 0.0 from -0.0 and makes NaN equal to itself.
    key = (kind, dtype, args, repr(fields) if kind is Const else fields)
    with _intern_lock:
        node: E | None = _interned.get(key)
        if node is None:
            free: frozenset[Var] = frozenset().union(*(arg.free for arg in args))
            node = _interned[key] = kind(dtype, args, free, *fields)
            if isinstance(node, Var):
                object.__setattr__(node, "free", frozenset({node}))
            elif isinstance(node, Fold):
                object.__setattr__(node, "free", free | {node.var} if node.running else free - {node.var})
        return node


def var(level: int, position: int, extent: int, dtype: torch.dtype, order: Order = Order.FREE) -> Var:
    return _intern(Var, dtype, (), level, position, extent, order)


def companion(of: Var, kind: str, extent: int, dtype: torch.dtype) -> Var:
    """For a loop around the one over `of`. Its position is no axis's, since `of` may be an output axis."""
    return var(of.level, of.position + _COMPANION_POSITIONS[kind], extent, dtype)


def const(value: float, dtype: torch.dtype) -> Const:
    kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
    return _intern(Const, dtype, (), kind(value))


def param(slot: int, dtype: torch.dtype) -> Param:
    return _intern(Param, dtype, (), slot)


def size(
    value: int, role: str | Var | tuple[Buffer, int], dtype: torch.dtype, owner: Hashable = None
) -> Size:
    return _intern(Size, dtype, (), value, role, owner)


def most_terms(sparsity: Sparsity, dtype: torch.dtype) -> MostTerms:
    return _intern(MostTerms, dtype, (), sparsity.longest, "longest", None, sparsity)


def length(of: Var) -> Size:
    return size(of.extent, of, of.dtype)


def whole(of: Var) -> Span:
    return const(0, of.dtype), length(of), const(1, of.dtype)


def symbol(name: str, dtype: torch.dtype) -> Symbol:
    return _intern(Symbol, dtype, (), name)


def load(buffer: Buffer, index: Iterable[Expr]) -> Load:
    return _intern(Load, buffer.dtype, tuple(index), buffer)


def fold(
    reduction: ReductionName,
    over: Var,
    operands: Sequence[Expr],
    span: Span | None = None,
    running: bool = False,
    in_sequence: bool = False,
) -> Fold:
    args = (*(span or whole(over)), *operands)
    return _intern(Fold, operands[0].dtype, args, reduction, over, running, in_sequence)


def part(of: Fold, position: int) -> Part:
    return _intern(Part, of.operands[position].dtype, (of,), of, position)


def parts(of: Fold) -> tuple[Expr, ...]:
    return tuple(part(of, position) for position in range(len(of.operands)))


def reduced(reduction: ReductionName, over: Var, term: Expr, span: Span | None = None) -> Expr:
    return part(fold(reduction, over, [term], span), 0)


def rebound(total: Fold, over: Var) -> Fold:
    """The same reduction, over the whole of another variable of that extent."""
    return fold(total.reduction, over, substitute(total.operands, total.var, over))


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    if value.dtype == dtype:
        return value
    if isinstance(value, Const) and value.dtype == torch.int32 and dtype == torch.int64:
        return const(value.value, dtype)
    if (
        dtype in HALVES
        and value.dtype == torch.float32
        and is_op(value, "cast")
        and value.args[0].dtype == dtype
    ):
        return value.args[0]
    return _intern(Apply, dtype, (value,), "cast")


def apply(op: str, *operands: Expr | float) -> Expr:
    """A number takes the dtype of the last operand that is no number.

    The dtypes are left to `verify.py`, since a first call builds thousands of nodes.
    """
    like = next(each for each in reversed(operands) if isinstance(each, Expr))
    args = tuple(each if isinstance(each, Expr) else const(each, like.dtype) for each in operands)
    row = OF_EXPRESSIONS.get(op)
    if row is None or (len(args) != len(row.takes) and not row.repeats):
        raise TypeError(f"ir/ops.py has no op {op!r} of {len(args)} operands")
    if op in ("add", "mul") and args[0].dtype in (torch.int32, torch.int64):
        folded = _fold_integers(op, *args)
        if folded is not None:
            return folded
    return _intern(Apply, row.gives or args[-1].dtype, args, op)


def chained(op: str, values: Iterable[Expr]) -> Expr:
    return functools.reduce(functools.partial(apply, op), values)


def selected(condition: Expr, then: Iterable[Expr], otherwise: Iterable[Expr]) -> list[Expr]:
    return [apply("where", condition, *pair) for pair in zip(then, otherwise, strict=True)]


def _fold_integers(op: str, left: Expr, right: Expr) -> Expr | None:
    """Tidy index arithmetic. Floats get no algebra: x - x and 0 * x can be NaN."""
    if isinstance(left, Const) and isinstance(right, Const):
        value = getattr(operator, op)(left.value, right.value)
        return const(value, left.dtype) if abs(value) < 2**31 else None
    for kept, other in ((left, right), (right, left)):
        if is_const(other, 0 if op == "add" else 1):
            return kept
        if op == "mul" and is_const(other, 0):
            return other
    return None


def is_const(expr: Expr, value: float) -> bool:
    return isinstance(expr, Const) and expr.value == value


def is_op(expr: Expr, *ops: str) -> bool:
    return isinstance(expr, Apply) and expr.op in ops


def folds_in(nodes: Iterable[Expr]) -> list[Fold]:
    return [node for node in nodes if isinstance(node, Fold)]


def scans_in(nodes: Iterable[Expr]) -> list[Fold]:
    return [node for node in nodes if isinstance(node, Fold) and node.running]


def strictest(roots: Iterable[Expr]) -> Order:
    """The strictest order of any fold under the roots."""
    return max((each.var.order for each in folds_in(walk(roots))), default=Order.FREE)


def in_sequence(roots: Iterable[Expr]) -> set[Var]:
    """The variables whose terms no schedule may regroup."""
    return {x.var for x in folds_in(walk(roots)) if x.var.order or x.in_sequence}


def ordered(variables: Iterable[Var]) -> list[Var]:
    return sorted(variables, key=lambda v: (v.level, v.position, v.extent, v.order))


def walk(
    roots: Iterable[Expr], children: Callable[[Expr], Sequence[Expr]] = operator.attrgetter("args")
) -> list[Expr]:
    """Every node under the roots, once, with children before their parents."""
    return traversal.post_order(roots, children)


def outermost(roots: Iterable[Expr], matches: Callable[[Expr], bool]) -> list[Expr]:
    """The largest subexpressions that match."""
    return [node for node in walk(roots, lambda node: () if matches(node) else node.args) if matches(node)]


def dependents(roots: Iterable[Expr], on: Var) -> list[Expr]:
    """The subexpressions whose value changes with a variable."""
    return [node for node in walk(roots, lambda n: n.args if on in n.free else ()) if on in node.free]


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    if args == node.args:
        return node
    if isinstance(node, Load):
        return load(node.buffer, args)
    if isinstance(node, Fold):
        span = args[0], args[1], args[2]
        return fold(node.reduction, node.var, args[3:], span, node.running, node.in_sequence)
    if isinstance(node, Part):
        assert isinstance(args[0], Fold)
        return part(args[0], node.position)
    assert isinstance(node, Apply)
    return cast(args[0], node.dtype) if node.op == "cast" else apply(node.op, *args)


def transform(
    roots: Sequence[Expr],
    rule: Callable[[Expr, Expr], Expr],
    enters: Callable[[Expr], bool] = lambda node: True,
) -> list[Expr]:
    """Rewrite bottom-up. `rule` gets the original node, and that node with its children rewritten."""
    done: dict[Expr, Expr] = {}
    for node in walk(roots, lambda node: node.args if enters(node) else ()):
        updated = rebuild(node, tuple(done[arg] for arg in node.args)) if enters(node) else node
        done[node] = rule(node, updated)
    return [done[root] for root in roots]


def replace(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Everywhere, in all folds. A loop's variable needs `substitute`, as other folds may bind it too."""
    return transform(
        roots, lambda old, new: replacements.get(old, new), enters=lambda node: node not in replacements
    )


def substitute(roots: Sequence[Expr], variable: Var, value: Expr) -> list[Expr]:
    """Give a free variable a value. Folds that bind the same variable are left alone."""
    return transform(
        roots, lambda old, new: value if old is variable else new, enters=lambda node: variable in node.free
    )
