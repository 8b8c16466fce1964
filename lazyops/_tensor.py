"""LazyTensor: views, indexing, reductions and inspection. Its elementwise methods are in `_expression`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from lazyops import (
    _elementwise,
    _gathers,
    _inspection,
    _leaves,
    _reductions,
    _subscripts,
    _torch_functions,
    _views,
)
from lazyops._errors import ShapeError
from lazyops._evaluate import evaluate
from lazyops._expression import Expression, node_of, operand_of, operand_or_none
from lazyops._graph import Node
from lazyops._reductions import reduced_axes
from lazyops._shapes import axis_of

Dims = int | Sequence[int] | None
# A torch.Tensor, or a LazyTensor where lazy=True.
Result = Any


_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
Method = TypeVar("Method", bound=Callable[..., Any])


def _taking_numpy_keywords(method: Method) -> Method:
    """As in torch, `axis` and `keepdims` stand for `dim` and `keepdim`."""

    @functools.wraps(method)
    def translating(*args: Any, **keywords: Any) -> Any:
        translated = {_NUMPY_KEYWORDS.get(name, name): value for name, value in keywords.items()}
        if len(translated) < len(keywords):
            raise TypeError(f"{method.__name__}: got two names for one argument among {list(keywords)}")
        return method(*args, **translated)

    return cast(Method, translating)


class ValuesAndIndices(NamedTuple):
    values: Result
    indices: Result


class LazyTensor(Expression):
    """A formula over tensors that is evaluated only by a reduction, a scan, `@` or `materialize()`.

    >>> a, b = torch.tensor([[0.0, 1.0]]), torch.tensor([[5.0, 3.0], [1.0, 2.0]])
    >>> (LazyTensor(a)[:, None, :] + LazyTensor(b)[None, :, :]).max(dim=2)
    tensor([[5., 3.]])

    Reductions, scans and `@` return a real `torch.Tensor`; with `lazy=True` they return a LazyTensor.
    Everything else is lazy. The data is not copied, and is read when the formula is evaluated.
    """

    __slots__ = ()

    def __init__(self, data: torch.Tensor | np.ndarray | LazyTensor) -> None:
        self._node = node_of(data)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _torch_functions.dispatch(cls, function, args, kwargs or {})

    def materialize(self) -> torch.Tensor:
        """Evaluate the formula into a new tensor."""
        return evaluate([self._node])[0]

    # Sizes

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[axis_of("size", dim, self._node.shape)]

    def numel(self) -> int:
        return math.prod(self._node.shape)

    def __len__(self) -> int:
        if not self._node.shape:
            raise TypeError("a LazyTensor with no dimensions has no len()")
        return self._node.shape[0]

    def __iter__(self) -> Iterator[LazyTensor]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError(
            f"a LazyTensor of shape {self._node.shape} has no truth value; use where() or materialize()"
        )

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError(f"a LazyTensor of shape {self._node.shape} is not an array; call materialize() first")

    # Views

    def __getitem__(self, key: Any) -> LazyTensor:
        """Index as torch does, except that a lone integer LazyTensor picks along the last axis."""
        if isinstance(key, LazyTensor):
            return self._wrap(_gathers.along_last_axis(self._node, key._node))
        items = key if isinstance(key, tuple) else (key,)
        nodes = [item._node if isinstance(item, LazyTensor) else item for item in items]
        return self._wrap(_subscripts.subscript(self._node, nodes))

    def permute(self, *order: Any, dims: Sequence[int] | None = None) -> LazyTensor:
        return self._wrap(_views.permute(self._node, _integers(order) if dims is None else dims))

    def transpose(self, dim0: int, dim1: int) -> LazyTensor:
        return self._wrap(_views.transpose(self._node, dim0, dim1))

    @property
    def T(self) -> LazyTensor:
        return self.permute(*reversed(range(self.ndim)))

    @property
    def mT(self) -> LazyTensor:
        return self.transpose(-2, -1)

    def unsqueeze(self, dim: int) -> LazyTensor:
        return self._wrap(_views.unsqueeze(self._node, dim))

    def squeeze(self, dim: Dims = None) -> LazyTensor:
        return self._wrap(_views.squeeze(self._node, dim))

    def expand(self, *sizes: Any) -> LazyTensor:
        return self._wrap(_views.expand(self._node, _integers(sizes)))

    def flip(self, *axes: Any, dims: Sequence[int] | None = None) -> LazyTensor:
        return self._wrap(_views.flip(self._node, _integers(axes) if dims is None else dims))

    # Index by tensor

    def gather(self, dim: int, index: Any) -> LazyTensor:
        """As `torch.gather`: a negative index is out of range."""
        return self._wrap(_gathers.gather(self._node, dim, node_of(index)))

    def take_along_dim(self, indices: Any, dim: int | None = None) -> LazyTensor:
        """As `torch.take_along_dim`: the other dimensions broadcast."""
        return self._wrap(_gathers.take_along_dim(self._node, node_of(indices), dim))

    def index_select(self, dim: int, index: Any) -> LazyTensor:
        """As `torch.index_select`: a negative index is out of range."""
        return self._wrap(_gathers.index_select(self._node, dim, node_of(index)))

    # Reductions

    def _reduced(self, nodes: list[Node], axes: list[int], keepdim: bool, lazy: bool) -> list[Result]:
        if not isinstance(keepdim, bool):
            raise TypeError(f"keepdim must be a bool, not {keepdim!r}; give several dims as a tuple")
        results: list[Result]
        if lazy:
            results = [self._wrap(node) for node in nodes]
        else:
            results = list(evaluate(nodes, last_axis_reduction=axes == [self.ndim - 1]))
        if keepdim:
            kept = tuple(None if axis in axes else slice(None) for axis in range(self.ndim))
            results = [result[kept] for result in results]
        return results

    @_taking_numpy_keywords
    def sum(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None, lazy: bool = False
    ) -> Result:
        """The sum. Halves accumulate in float32, and bools and integers in int64."""
        axes = reduced_axes("sum", self._node, dim)
        return self._reduced([_reductions.total(self._node, axes, dtype)], axes, keepdim, lazy)[0]

    def _extreme(self, name: str, dim: Any, keepdim: bool, lazy: bool) -> Result:
        if isinstance(dim, torch.Tensor | LazyTensor) and (dim.ndim or dim.dtype.is_floating_point):
            raise TypeError(f"{name}: dim must be an int, not a tensor; for two tensors use {name}imum()")
        axes = reduced_axes(name, self._node, dim)
        return self._reduced([_reductions.extreme(name, self._node, axes)], axes, keepdim, lazy)[0]

    @_taking_numpy_keywords
    def max(self, dim: Dims = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """The largest values, without their indices. NaN wins."""
        return self._extreme("max", dim, keepdim, lazy)

    @_taking_numpy_keywords
    def min(self, dim: Dims = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """The smallest values, without their indices. NaN wins."""
        return self._extreme("min", dim, keepdim, lazy)

    amax, amin = max, min

    def _winners(self, name: str, dim: int | None, with_values: bool) -> tuple[list[Node], list[int]]:
        if dim is not None:
            dim = axis_of(f"arg{name}", dim, self._node.shape)
        axes = reduced_axes(name, self._node, dim)
        values = [_reductions.extreme(name, self._node, axes)] if with_values else []
        return [*values, _reductions.position_of_extreme(f"arg{name}", self._node, axes)], axes

    @_taking_numpy_keywords
    def argmax(self, dim: int | None = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """The int64 index of the largest value: the first NaN if there is one, and the lowest in a tie."""
        return self._reduced(*self._winners("max", dim, with_values=False), keepdim, lazy)[0]

    @_taking_numpy_keywords
    def argmin(self, dim: int | None = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """The int64 index of the smallest value: the first NaN if there is one, and the lowest in a tie."""
        return self._reduced(*self._winners("min", dim, with_values=False), keepdim, lazy)[0]

    @_taking_numpy_keywords
    def max_argmax(
        self, dim: int | None = None, keepdim: bool = False, *, lazy: bool = False
    ) -> ValuesAndIndices:
        """`max` and `argmax` in one pass."""
        return ValuesAndIndices(*self._reduced(*self._winners("max", dim, with_values=True), keepdim, lazy))

    @_taking_numpy_keywords
    def min_argmin(
        self, dim: int | None = None, keepdim: bool = False, *, lazy: bool = False
    ) -> ValuesAndIndices:
        """`min` and `argmin` in one pass."""
        return ValuesAndIndices(*self._reduced(*self._winners("min", dim, with_values=True), keepdim, lazy))

    def _result(self, node: Node, lazy: bool) -> Result:
        return self._wrap(node) if lazy else evaluate([node])[0]

    @_taking_numpy_keywords
    def cumsum(
        self, dim: int, *, dtype: torch.dtype | None = None, reverse: bool = False, lazy: bool = False
    ) -> Result:
        """The running sum along a dimension, from its end if `reverse`."""
        return self._result(_reductions.cumulative_sum(self._node, dim, dtype, reverse), lazy)

    def matmul(self, other: Any, *, lazy: bool = False) -> Result:
        """`self @ other`, with torch's rules for vectors and batches."""
        return self._result(_reductions.matmul(self._node, node_of(other)), lazy)

    def __matmul__(self, other: Any) -> Result:
        node = operand_or_none(other)
        return (
            self._result(_reductions.matmul(self._node, node), False)
            if isinstance(node, Node)
            else NotImplemented
        )

    def __rmatmul__(self, other: Any) -> Result:
        node = operand_or_none(other)
        return (
            self._result(_reductions.matmul(node, self._node), False)
            if isinstance(node, Node)
            else NotImplemented
        )

    def sqdist(self, other: Any) -> LazyTensor:
        """The squared Euclidean distance along the last axis, which is dropped. Always lazy."""
        return self._wrap(_reductions.squared_distance(self._node, node_of(other)))

    # Inspection

    def source(self, target: str = "triton") -> str:
        """The generated Python module, for "triton" or "torch". Its `run` function evaluates the formula."""
        return _inspection.source(self._node, target)

    def signature(self) -> str:
        """A digest of the formula that ignores its data, its Python numbers and the lengths of long axes."""
        return _inspection.signature(self._node)

    def explain(self) -> str:
        """The backend, kernels, tiles and temporaries, and why a fast path is not taken."""
        return _inspection.explain(self._node)

    def __repr__(self) -> str:
        return _inspection.summary(self._node)


def _integers(arguments: Sequence[Any]) -> Sequence[int]:
    """torch takes sizes one by one, or as one sequence."""
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments


def arange(n: int, *, dtype: torch.dtype = torch.int64, device: Any = None) -> LazyTensor:
    """The numbers 0 to n - 1, with no storage. Without a `device` they join that of the formula they enter.

    >>> (lazyops.arange(3)[:, None] <= lazyops.arange(3)).sum(dim=1)
    tensor([3, 2, 1])
    """
    if operator.index(n) < 0:
        raise ShapeError(f"arange: the length must not be negative, but is {n}")
    return LazyTensor._wrap(_leaves.iota(operator.index(n))).to(dtype=dtype, device=device)


def where(condition: Any, input: Any, other: Any) -> LazyTensor:
    """As `torch.where`, but lazy even if no argument is."""
    return LazyTensor._wrap(_elementwise.where(*map(operand_of, (condition, input, other))))
