"""The methods of LazyTensor that merge many terms into a few bins."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lazyops._compat.torch_internals import without_torch_functions
from lazyops._errors import DTypeError, SettingError, ShapeError, Unsupported
from lazyops._evaluation.evaluate import evaluate
from lazyops._frontends import in_strips
from lazyops._frontends.methods.reductions import Reducible, Result
from lazyops._frontends.methods.signatures import tensor_unless_lazy
from lazyops._graph import (
    Node,
    device_of,
    flattening,
    histograms,
    leaves,
    reductions,
    scatters,
    shaping,
    sorting,
)
from lazyops._graph.elementwise import alias, cast, describe, detached, rounded
from lazyops._graph.expression import node_of, operand_of

_FULL_FLOATS = (torch.float32, torch.float64)


class Histogram(NamedTuple):
    """Two tensors, or with `lazy=True` two LazyTensors."""

    hist: Result
    bin_edges: Result


def read(*nodes: Node) -> list[Any]:
    """As Python numbers or lists. The host waits for them, since they decide a shape or an error."""
    with without_torch_functions(), torch.no_grad():
        return [each.tolist() for each in evaluate([detached(node) for node in nodes])]


def _number(value: Any) -> Any:
    if not isinstance(operand := operand_of(value), Node):
        return operand
    return read(shaping.reshape(operand, ()))[0]


def _extremes(source: Node) -> list[Any]:
    (values,) = flattening.all_unflattened([rounded(source)])
    return read(
        *(reductions.extreme(name, values, list(range(len(values.shape)))) for name in ("min", "max"))
    )


def _count_of(name: str, bins: Any) -> int:
    if (count := operator.index(_number(bins))) <= 0:
        raise SettingError(f"{name}: bins must be positive, but is {count}")
    return count


def _range(name: str, low: float, high: float, margin: float, dtype: torch.dtype) -> tuple[float, float]:
    """As the dtype holds it. One without a width is widened."""
    if not (math.isfinite(low) and math.isfinite(high)):
        raise SettingError(f"{name}: the range [{low}, {high}] is not finite")
    if low > high:
        raise SettingError(f"{name}: the range [{low}, {high}] must not end before it starts")
    if low == high:
        margin = max(margin, abs(low) * torch.finfo(dtype).eps) if dtype.is_floating_point else margin
        low, high = low - margin, high + margin
    with without_torch_functions():
        low, high = torch.tensor(
            [low, high], dtype=dtype if dtype.is_floating_point else torch.int64
        ).tolist()
    return low, high


def _is_of_pairs(table: Node, terms: Node) -> bool:
    """Whether a scatter's table is itself too large to store, as a kernel would."""
    has_short_rows = math.prod(sorted(table.shape)[:-1]) <= sorting.MAX_KEPT
    if has_short_rows and terms.numel > in_strips.MAX_ROW_RATIO * table.numel:
        return False
    return in_strips.is_too_large(table.numel, table, [table, terms])


class Binnable(Reducible):
    __slots__ = ()

    @tensor_unless_lazy
    def histc(self, bins: int = 100, min: Any = 0, max: Any = 0, *, lazy: bool = False) -> Result:
        """How many elements lie in each of `bins` equal bins from `min` to `max`, in the elements' dtype.

        >>> x = LazyTensor(torch.tensor([0.0, 1.0, 3.0]))
        >>> (x[:, None] - x).abs().histc(3, 0, 3)
        tensor([3., 2., 4.])

        If `min` equals `max`, the range is that of the data, and the host waits for it. Counts are exact,
        and are rounded once to the dtype. Halves find their bins in float32. On a GPU, more than 8,192 counts
        or 4,096 sums do not fit in shared memory, and take about eight times as long.
        """
        node, count, low, high = self._node, _count_of("histc", bins), _number(min), _number(max)
        if node.dtype is torch.bool or not (node.dtype.is_floating_point or device_of(node).type != "cpu"):
            raise DTypeError(f"histc: it needs floats, or on a GPU integers, but got {describe([node])}")
        if low == high and node.numel:
            low, high = _extremes(node)
        return self._result(histograms.histc(node, count, *_range("histc", low, high, 1, node.dtype)), lazy)

    def histogram(
        self,
        bins: Any = 100,
        *,
        range: Sequence[float] | None = None,
        weight: Any = None,
        density: bool = False,
        lazy: bool = False,
    ) -> Histogram:
        """Each bin's count or total `weight`, and the edges. `bins` is a number of equal ones, or the edges.

        Without edges or a `range`, the range is that of the data, and the host waits for it. Unlike torch's,
        it runs on a GPU, and `weight` gets a gradient.
        """
        node, weights = self._node, None if weight is None else node_of(weight)
        edges = given if isinstance(given := operand_of(bins), Node) and given.shape else None
        operands = [each for each in (node, edges, weights) if each is not None]
        is_taken = node.dtype.is_floating_point if edges else node.dtype in _FULL_FLOATS
        if not is_taken or any(each.dtype is not node.dtype for each in operands):
            raise DTypeError(
                f"histogram: it needs one floating dtype, and edges for halves, but got {describe(operands)}"
            )
        if weights is not None and weights.numel != node.numel:
            raise ShapeError(
                f"histogram: the weights {weights.shape} must be as many as the input {node.shape}"
            )
        if edges is None:
            low, high = (
                map(_number, range) if range is not None else _extremes(node) if node.numel else (0, 1)
            )
            ends, count = _range("histogram", low, high, 0.5, node.dtype), _count_of("histogram", bins)
            with without_torch_functions():
                edges = leaves.from_tensor(
                    torch.linspace(*ends, count + 1, dtype=node.dtype, device=device_of(node))
                )
        elif len(edges.shape) != 1 or edges.numel < 2 or range is not None:
            raise ShapeError(
                f"histogram: edges must be a vector of two or more, with no range, not {edges.shape}"
            )
        weights = weights and shaping.reshape(weights, node.shape)
        totals = histograms.histogram(node, detached(edges), edges is not given, weights, bool(density))
        results = totals, alias(detached(edges), edges.dtype)
        return Histogram(*(map(self._wrap, results) if lazy else evaluate(results)))

    @tensor_unless_lazy
    def bincount(self, weights: Any = None, minlength: int = 0, *, lazy: bool = False) -> Result:
        """How often each integer from 0 on occurs in a vector, or its total weight.

        The host waits for the largest, which decides the result's length. `weights` get a gradient.
        """
        node, terms, least = self._node, None if weights is None else node_of(weights), _number(minlength)
        if node.numel and (node.dtype.is_floating_point or node.dtype is torch.bool):
            raise DTypeError(f"bincount: it needs integers, but got {describe([node])}")
        if len(node.shape) != 1 or (terms is not None and terms.shape != node.shape):
            shapes = " and ".join(str(each.shape) for each in (node, terms) if each)
            raise ShapeError(
                f"bincount: it needs a vector, and as many weights, but got {shapes}; use flatten()"
            )
        if operator.index(least) < 0:
            raise SettingError(f"bincount: minlength must not be negative, but is {least}")
        if not node.numel:
            return self._result(leaves.filled([least], 0, torch.int64, node.device), lazy)
        low, high = _extremes(node)
        if low < 0:
            raise SettingError(f"bincount: the integers must not be negative, but the least is {low}")
        if terms is None:
            return self._result(histograms.occurrences(node, max(high + 1, least), high), lazy)
        terms = cast(terms, torch.float32 if terms.dtype is torch.float32 else torch.float64)
        return self._result(histograms.counted(node, max(high + 1, least), terms), lazy)

    @tensor_unless_lazy
    def index_add(self, dim: int, index: Any, source: Any, *, alpha: Any = 1, lazy: bool = False) -> Result:
        """These elements, with `alpha` times each slice of `source` along `dim` added at its `index`.

        >>> d = (LazyTensor(torch.tensor([[0.5], [1.0]])) + torch.tensor([0.0, 1.0])).flatten()
        >>> torch.zeros(3).index_add(0, d.long(), d)
        tensor([0.5000, 2.5000, 2.0000])

        If these elements are themselves pairwise, torch takes a strip of them at a time. To check the indices
        takes one more pass over them, unless `check_bounds=False`. Long sums of floats are added in float64.
        """
        given, alpha = (self._node, dim, node_of(index), node_of(source)), _number(alpha)
        places, terms = scatters.along_index("index_add", *given)
        if _is_of_pairs(self._node, terms):
            return self._result(in_strips.call("index_add", "default", *given, alpha=alpha)[0], lazy)
        return self._result(scatters.added(self._node, places, terms, alpha), lazy)

    def _merged(self, name: str, given: Any, reduce: str, include_self: bool, lazy: bool) -> Result:
        locate = scatters.along_index if name == "index_reduce" else scatters.by_element
        places, terms = locate(name, *given)
        found = scatters.reduced(name, self._node, places, terms, reduce, include_self)
        if _is_of_pairs(self._node, terms):
            overload = "two" if name == "scatter_reduce" else "default"
            (found,) = in_strips.call(name, overload, *given, reduce, include_self=include_self)
        return self._result(found, lazy)

    @tensor_unless_lazy
    def index_reduce(
        self, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True, lazy: bool = False
    ) -> Result:
        """As `index_add`, with a reduction of `scatter_reduce` other than "sum"."""
        if reduce not in ("prod", "mean", "amax", "amin"):
            raise SettingError(f"index_reduce: reduce must be one of prod, mean, amax, amin, not {reduce!r}")
        given = self._node, dim, node_of(index), node_of(source)
        return self._merged("index_reduce", given, reduce, include_self, lazy)

    @tensor_unless_lazy
    def index_put(
        self, indices: Sequence[Any], values: Any, accumulate: bool = False, *, lazy: bool = False
    ) -> Result:
        """These elements, with `values` added at a tuple of integer indices. `accumulate` must be True."""
        if not accumulate or not isinstance(indices, tuple | list):
            raise Unsupported("it is lazy for a tuple of indices, with accumulate=True")
        found = scatters.by_subscript("index_put", self._node, list(map(node_of, indices)), node_of(values))
        if lazy and _is_of_pairs(self._node, found[1]):
            raise Unsupported("with accumulate it needs the whole table at once")
        return self._result(scatters.added(self._node, *found), lazy)

    @tensor_unless_lazy
    def scatter_add(self, dim: int, index: Any, src: Any, *, lazy: bool = False) -> Result:
        """These elements, with each of `src` added at its own `index` along `dim`."""
        given = self._node, dim, node_of(index), node_of(src)
        places, terms = scatters.by_element("scatter_add", *given)
        if _is_of_pairs(self._node, terms):
            return self._result(in_strips.call("scatter_add", "default", *given)[0], lazy)
        return self._result(scatters.added(self._node, places, terms), lazy)

    @tensor_unless_lazy
    def scatter_reduce(
        self, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True, lazy: bool = False
    ) -> Result:
        """As `scatter_add`, where `reduce` is "sum", "prod", "mean", "amax" or "amin".

        A product of floats adds logarithms in float64. One of integers visits all terms for each place.
        """
        given = self._node, dim, node_of(index), node_of(src)
        return self._merged("scatter_reduce", given, reduce, include_self, lazy)
