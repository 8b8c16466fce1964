"""The methods of LazyTensor that reduce, and so evaluate unless they are told to stay lazy."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, overload

import numpy as np
import torch

from lazyops._errors import ShapeError
from lazyops._evaluation.evaluate import evaluate
from lazyops._frontends.methods.signatures import tensor_unless_lazy
from lazyops._frontends.methods.views import Dims, Viewable
from lazyops._graph import Node, reductions, sorting, statistics, views
from lazyops._graph.elementwise import apply, as_float, cast, is_inexact, squared_modulus
from lazyops._graph.expression import Expression, node_of, number_of, operand_or_none
from lazyops._graph.reductions import reduced_axes
from lazyops._graph.shapes import axis_of, broadcast

# A torch.Tensor, or a LazyTensor where lazy=True.
Result = Any
R = TypeVar("R", bound="Reducible")

_FLAGS = (bool, np.bool_)


class ValuesAndIndices(NamedTuple):
    """Two tensors, or with `lazy=True` two LazyTensors. The indices are int64."""

    values: Result
    indices: Result


class Reduction(NamedTuple):
    """What a lazy reduction remembers of itself, so that `distributed.all_reduce` can finish it across ranks.

    `name` is the method's, except that a `max` or `min` whose winners share the gradient is an `amax`.
    """

    name: str
    source: Node
    axes: list[int]
    keepdim: bool
    arguments: tuple[Any, ...]

    def may_be_a_short_shard(self) -> bool:
        """Whether the other ranks may have the elements that it lacks."""
        least = self.arguments[0] if self.name == "topk" else 1
        is_short = any(self.source.shape[axis] < least for axis in self.axes)
        return is_short and torch.distributed.is_available() and torch.distributed.is_initialized()


class ShortShard:
    """Stands for a lazy reduction over too few elements. It is of use to `all_reduce` alone."""

    def __init__(self, origin: tuple[Reduction, int], error: ShapeError) -> None:
        self._origin, self._message = origin, f"{error}. Only lazyops.distributed.all_reduce can finish it."

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else ShapeError(self._message)


def _product(left: Any, right: Any) -> Result:
    are_nodes = isinstance(left, Node) and isinstance(right, Node)
    return evaluate([reductions.matmul(left, right)])[0] if are_nodes else NotImplemented


def _corrected(name: str, dim: Dims, unbiased: bool | None, correction: float | None) -> tuple[Dims, float]:
    """The dimensions of a variance, and the degrees of freedom that it loses."""
    if isinstance(dim, _FLAGS) and unbiased is None:  # torch's oldest form, var(unbiased)
        dim, unbiased = None, bool(dim)
    if unbiased is not None and correction is not None:
        raise TypeError(f"{name}: give correction or unbiased, not both")
    return dim, float(unbiased in (None, True) if correction is None else correction)


class Reducible(Viewable):
    # Set on a lazy reduction: which it is, and which of its results.
    __slots__ = ("_origin",)
    _origin: tuple[Reduction, int]

    def _reduced(self, reduction: Reduction, build: Callable[[], Sequence[Node]], lazy: bool) -> list[Result]:
        name, _, axes, keepdim, _ = reduction
        if not isinstance(keepdim, _FLAGS):
            raise TypeError(f"keepdim must be a bool, not {keepdim!r}; give several dims as a tuple")
        if lazy:
            return self._lazily(reduction, build)
        results = list(evaluate(build(), last_axis_reduction=axes == [self.ndim - 1] and name != "topk"))
        if keepdim:
            kept = tuple(None if axis in axes else slice(None) for axis in range(self.ndim))
            results = [result[kept] for result in results]
        return results

    def _lazily(self, reduction: Reduction, build: Callable[[], Sequence[Node]]) -> list[Result]:
        try:
            nodes = build()
        except ShapeError as error:
            if not reduction.may_be_a_short_shard():
                raise
            parts = 2 if reduction.name in ("topk", "max_argmax", "min_argmin") else 1
            return [ShortShard((reduction, part), error) for part in range(parts)]
        kept = reduction.axes if reduction.keepdim else []
        results = [self._wrap(views.with_axes(node, kept)) for node in nodes]
        for part, result in enumerate(results):
            result._origin = reduction, part
        return results

    def _over(
        self, name: str, build: Callable[..., Node], dim: Dims, keepdim: bool, lazy: bool, *more: Any
    ) -> Result:
        node, axes = self._node, reduced_axes(name, self._node, dim)
        reduction = Reduction(name, node, axes, keepdim, more)
        return self._reduced(reduction, lambda: [build(node, axes, *more)], lazy)[0]

    @tensor_unless_lazy
    def sum(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None, lazy: bool = False
    ) -> Result:
        """The sum along `dim`, as a tensor, or with `lazy=True` as a LazyTensor.

        >>> squares = LazyTensor(torch.tensor([[1.0, 2.0], [3.0, 4.0]])) ** 2
        >>> squares.sum(dim=1)
        tensor([ 5., 25.])
        >>> squares.sum(dim=1, lazy=True).max()
        tensor(25.)

        `dim` is an int, a tuple, or None for all. Halves accumulate in float32, bools and integers in int64.
        """
        return self._over("sum", reductions.total, dim, keepdim, lazy, dtype)

    @tensor_unless_lazy
    def mean(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None, lazy: bool = False
    ) -> Result:
        """The mean along `dim`. Integers need a float `dtype`."""
        return self._over("mean", statistics.mean, dim, keepdim, lazy, dtype)

    @tensor_unless_lazy
    def prod(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None, lazy: bool = False
    ) -> Result:
        """The product along `dim`, which may be a tuple. Its gradient is right at zeros."""
        return self._over("prod", reductions.product, dim, keepdim, lazy, dtype)

    @tensor_unless_lazy
    def var(
        self,
        dim: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
        lazy: bool = False,
    ) -> Result:
        """The variance, over n - `correction` terms (by default n - 1). It stays accurate far from zero."""
        dim, lost = _corrected("var", dim, unbiased, correction)
        return self._over("var", statistics.variance, dim, keepdim, lazy, lost)

    @tensor_unless_lazy
    def std(
        self,
        dim: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
        lazy: bool = False,
    ) -> Result:
        """The square root of `var`."""
        dim, lost = _corrected("std", dim, unbiased, correction)
        return self._over("std", statistics.standard_deviation, dim, keepdim, lazy, lost)

    @tensor_unless_lazy
    def norm(
        self,
        p: float | str | None = 2,
        dim: Dims = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
        *,
        lazy: bool = False,
    ) -> Result:
        """The vector p-norm of the elements along `dim`. Its slope at 0 is 0."""
        order = 2 if p is None or (isinstance(p, str) and p == "fro") else number_of(p)
        return self._over("norm", statistics.norm, dim, keepdim, lazy, order, dtype)

    @tensor_unless_lazy
    def logsumexp(self, dim: Dims = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """log(sum(exp(self))) in one pass, with no overflow."""
        return self._over("logsumexp", statistics.logsumexp, dim, keepdim, lazy)

    @tensor_unless_lazy
    def any(self, dim: Dims = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """Whether some element along `dim` is not zero."""
        return self._over("any", functools.partial(reductions.quantified, "any"), dim, keepdim, lazy)

    @tensor_unless_lazy
    def all(self, dim: Dims = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """Whether no element along `dim` is zero."""
        return self._over("all", functools.partial(reductions.quantified, "all"), dim, keepdim, lazy)

    def _extreme(self, name: str, dim: Any, keepdim: bool, lazy: bool, shares: bool) -> Result:
        if isinstance(dim, torch.Tensor | Expression) and (dim.ndim or dim.dtype.is_floating_point):
            raise TypeError(f"{name}: dim must be an int, not a tensor; for two tensors use {name}imum()")
        shares = shares or dim is None or isinstance(dim, tuple | list)
        build = functools.partial(reductions.shared_extreme if shares else reductions.extreme, name)
        return self._over(f"a{name}" if shares else name, build, dim, keepdim, lazy)

    @tensor_unless_lazy
    def max(self, dim: Dims = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """The largest values. Unlike torch's, it gives no indices: for those see `max_argmax`.

        NaN wins. Along one `dim`, the first winner gets the gradient, and otherwise the winners share it.
        """
        return self._extreme("max", dim, keepdim, lazy, shares=False)

    @tensor_unless_lazy
    def min(self, dim: Dims = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """As `max`, for the smallest values. For their indices too, see `min_argmin`."""
        return self._extreme("min", dim, keepdim, lazy, shares=False)

    @tensor_unless_lazy
    def amax(self, dim: Dims = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """As `max`, but tied winners share the gradient."""
        return self._extreme("max", dim, keepdim, lazy, shares=True)

    @tensor_unless_lazy
    def amin(self, dim: Dims = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """As `min`, but tied winners share the gradient."""
        return self._extreme("min", dim, keepdim, lazy, shares=True)

    def topk(
        self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, *, lazy: bool = False
    ) -> ValuesAndIndices:
        """The `k` largest or smallest values along `dim` and their indices, as `(values, indices)`.

        >>> LazyTensor(torch.tensor([3.0, 1.0, 2.0, 1.0])).topk(2, largest=False)
        ValuesAndIndices(values=tensor([1., 1.]), indices=tensor([1, 3]))

        They are the first of a stable sort in which NaN is the largest, whatever `sorted` says.
        """
        node, axes = self._node, [axis_of("topk", dim, self._node.shape)] if self.ndim else []
        reduction = Reduction("topk", node, axes, False, (operator.index(k), bool(largest)))
        results = self._reduced(reduction, lambda: reductions.topk(node, k, dim, largest), lazy)
        return ValuesAndIndices(*results)

    def sort(self, dim: int = -1, descending: bool = False, *, stable: bool = True) -> ValuesAndIndices:
        """All values along `dim` in order, and their indices. It is always stable, and NaN is the largest.

        >>> LazyTensor(torch.tensor([3.0, 1.0, 2.0])).sort().indices[:2].materialize()
        tensor([1, 2])

        Both are lazy. A slice from either end is a `topk`, or else torch sorts a strip of rows at a time.
        """
        return ValuesAndIndices(*map(self._wrap, sorting.sort(self._node, dim, descending)))

    def argsort(self: R, dim: int = -1, descending: bool = False, *, stable: bool = True) -> R:
        """The indices of `sort`."""
        return self._wrap(sorting.sort(self._node, dim, descending)[1])

    def _winners(
        self, name: str, dim: int | None, with_values: bool, keepdim: bool, lazy: bool
    ) -> list[Result]:
        if dim is not None:
            dim = axis_of(f"arg{name}", dim, self._node.shape)
        axes = reduced_axes(name, self._node, dim)
        extreme = reductions.shared_extreme if dim is None else reductions.extreme

        def build() -> list[Node]:
            values = [extreme(name, self._node, axes)] if with_values else []
            return [*values, reductions.position_of_extreme(f"arg{name}", self._node, axes)]

        method = f"{name}_arg{name}" if with_values else f"arg{name}"
        arguments = ("shared",) if with_values and dim is None else ()
        return self._reduced(Reduction(method, self._node, axes, keepdim, arguments), build, lazy)

    @tensor_unless_lazy
    def argmax(self, dim: int | None = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """The int64 index of the largest value: the first NaN if there is one, and the lowest in a tie."""
        return self._winners("max", dim, False, keepdim, lazy)[0]

    @tensor_unless_lazy
    def argmin(self, dim: int | None = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """The int64 index of the smallest value: the first NaN if there is one, and the lowest in a tie."""
        return self._winners("min", dim, False, keepdim, lazy)[0]

    def max_argmax(
        self, dim: int | None = None, keepdim: bool = False, *, lazy: bool = False
    ) -> ValuesAndIndices:
        """`max` and `argmax` from one pass, as `(values, indices)`."""
        return ValuesAndIndices(*self._winners("max", dim, True, keepdim, lazy))

    def min_argmin(
        self, dim: int | None = None, keepdim: bool = False, *, lazy: bool = False
    ) -> ValuesAndIndices:
        """`min` and `argmin` from one pass, as `(values, indices)`."""
        return ValuesAndIndices(*self._winners("min", dim, True, keepdim, lazy))

    def _result(self, node: Node, lazy: bool) -> Result:
        return self._wrap(node) if lazy else evaluate([node])[0]

    @overload
    def matmul(self, other: Any, *, lazy: Literal[False] = False) -> torch.Tensor: ...
    @overload
    def matmul(self: R, other: Any, *, lazy: Literal[True]) -> R: ...
    @overload
    def matmul(self: R, other: Any, *, lazy: bool) -> torch.Tensor | R: ...
    def matmul(self, other: Any, *, lazy: bool = False) -> Result:
        """`self @ other` by torch's rules, as a tensor, or with `lazy=True` as a LazyTensor."""
        return self._result(reductions.matmul(self._node, node_of(other)), lazy)

    def __matmul__(self, other: Any) -> torch.Tensor:
        return _product(self._node, operand_or_none(other))

    def __rmatmul__(self, other: Any) -> torch.Tensor:
        return _product(operand_or_none(other), self._node)

    # These are always lazy.

    def _along_last_axis(self, operation: str, other: Any) -> tuple[Node, Node, list[int]]:
        a, b = self._node, node_of(other)
        shape = broadcast(operation, [a.shape, b.shape])
        if not shape:
            raise ShapeError(f"{operation}: shapes {a.shape} and {b.shape} have no last axis")
        return a, b, [len(shape) - 1]

    def sqdist(self: R, other: Any) -> R:
        """The squared Euclidean distance along the last axis, which is dropped. Always lazy."""
        a, b, axes = self._along_last_axis("sqdist", other)
        return self._wrap(reductions.total(squared_modulus(apply("sub", a, b)), axes))

    def dist(self: R, other: Any, p: float = 2) -> R:
        """The p-norm of the difference along the last axis, which is dropped. Always lazy.

        Unlike `torch.dist`, it keeps the other axes. Its slope at distance 0 is 0.
        """
        a, b, axes = self._along_last_axis("dist", other)
        if not (is_inexact(a.dtype) or is_inexact(b.dtype)):
            a, b = cast(a, torch.int64), cast(b, torch.int64)  # the difference of two bytes would wrap
        return self._wrap(statistics.norm(as_float(apply("sub", a, b)), axes, number_of(p)))

    def dot(self: R, other: Any) -> R:
        """The inner product along the last axis, which is dropped, for any rank. Always lazy."""
        a, b, axes = self._along_last_axis("dot", other)
        return self._wrap(reductions.total(apply("mul", a, b), axes))

    def softmax(self: R, dim: int, dtype: torch.dtype | None = None) -> R:
        """exp(self) over its sum along `dim`, with no overflow. It keeps the shape, and so is lazy."""
        return self._wrap(statistics.softmax(self._node, dim, dtype, logarithm=False))

    def log_softmax(self: R, dim: int, dtype: torch.dtype | None = None) -> R:
        """The logarithm of `softmax`, with no overflow. It keeps the shape, and so is lazy."""
        return self._wrap(statistics.softmax(self._node, dim, dtype, logarithm=True))
