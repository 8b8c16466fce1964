"""The methods of LazyTensor that find an element by its rank."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from lazyops._errors import DTypeError, SettingError, ShapeError
from lazyops._evaluation.evaluate import evaluate
from lazyops._frontends import in_strips
from lazyops._frontends.methods.binning import Binnable, read
from lazyops._frontends.methods.reductions import Result, ValuesAndIndices
from lazyops._frontends.methods.signatures import tensor_unless_lazy
from lazyops._graph import Node, device_of, leaves, order_statistics, reductions, shaping, sorting, views
from lazyops._graph.elementwise import describe, require_real
from lazyops._graph.expression import operand_of
from lazyops._graph.order_statistics import Selection, median_rank, rows_of
from lazyops._graph.shapes import axis_of

_INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")
# A `topk` is quicker for a row of fewer elements, and for a smaller k unless the row is a flattened table.
MIN_COUNTED, MIN_COUNTED_K = 2**14, 256


def _reduced_shape(source: Node, axis: int | None, keepdim: bool) -> list[int]:
    sizes = enumerate(source.shape)
    return [size if axis not in (None, k) else 1 for k, size in sizes if keepdim or axis not in (None, k)]


def _require_numbers(name: str, source: Node) -> None:
    require_real(name, source)
    if source.dtype is torch.bool:
        raise DTypeError(f"{name}: it needs numbers, but got {describe([source])}")


def _shares(name: str, q: Any, source: Node) -> Node:
    """On a GPU torch does not wait to check a tensor of them either."""
    shares = operand_of(q)
    if isinstance(shares, Node) and len(shares.shape) > 1:
        raise ShapeError(f"{name}: q must be a number or a vector, but has shape {shares.shape}")
    if isinstance(shares, Node) and shares.dtype is not source.dtype:
        raise DTypeError(f"{name}: the input and q need one dtype, but are {describe([source, shares])}")
    known = [shares]
    if isinstance(shares, Node):
        known = read(shaping.flatten(shares))[0] if device_of(shares).type == "cpu" else []
    if wrong := [each for each in known if not 0 <= each <= 1]:  # type: ignore[operator]
        raise SettingError(f"{name}: q must lie in [0, 1], but has {wrong[0]}")
    return shares if isinstance(shares, Node) else leaves.scalar(shares, source.dtype)


class Rankable(Binnable):
    __slots__ = ()

    def _pair(self, nodes: Sequence[Node], axis: int, keepdim: bool, lazy: bool) -> ValuesAndIndices:
        nodes = [shaping.reshape(each, _reduced_shape(self._node, axis, keepdim)) for each in nodes]
        return ValuesAndIndices(*(map(self._wrap, nodes) if lazy else evaluate(nodes)))

    def _median(self, name: str, dim: int | None, keepdim: bool, lazy: bool) -> Result:
        node = self._node
        _require_numbers(name, node)
        if dim is None and not node.numel:
            nothing = math.nan if node.dtype.is_floating_point else torch.iinfo(node.dtype).min
            return self._result(leaves.filled((), nothing, node.dtype, node.device), lazy)
        axis = None if dim is None else axis_of(name, dim, node.shape)
        if axis is not None and node.shape and not node.shape[axis]:
            raise IndexError(f"{name}: dimension {axis} of shape {node.shape} is empty, so it has no median")
        if (rows := rows_of(node, axis)) is None:
            return self._pair(in_strips.call(name, "dim", node, axis), axis or 0, keepdim, lazy)
        selection = Selection(rows)
        rank = median_rank(selection, skips_nan=name == "nanmedian")
        if axis is None:
            return self._result(shaping.reshape(selection.shared(rank), ()), lazy)
        return self._pair(selection.picked(rank, stable=True), axis, keepdim, lazy)

    def median(self, dim: int | None = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """The lower of the two middle elements, exactly, or NaN if there is one. Ties share the gradient.

        >>> x = LazyTensor(torch.tensor([0.0, 1.0, 3.0]))
        >>> (x[:, None] - x).abs().median()
        tensor(1.)

        With a `dim` it gives the values and their indices. Each pass over the elements settles some bits of
        the result, so on a GPU float32 takes three passes and float64 five, and the host does not wait. That
        serves up to 16 rows, or 256 that are flattened tables. torch takes more rows in strips.
        """
        return self._median("median", dim, keepdim, lazy)

    def nanmedian(self, dim: int | None = None, keepdim: bool = False, *, lazy: bool = False) -> Result:
        """The `median` of the elements that are not NaN."""
        return self._median("nanmedian", dim, keepdim, lazy)

    def _quantile(self, name: str, q: Any, dim: int | None, keepdim: bool, way: str, lazy: bool) -> Result:
        node = self._node
        if node.dtype not in (torch.float32, torch.float64):
            raise DTypeError(f"{name}: it needs float32 or float64, but got {describe([node])}")
        if not node.numel:
            raise ShapeError(f"{name}: shape {node.shape} has no elements")
        if way not in _INTERPOLATIONS:
            raise SettingError(
                f"{name}: interpolation must be one of {', '.join(_INTERPOLATIONS)}, not {way!r}"
            )
        axis = None if dim is None else axis_of(name, dim, node.shape)
        rows, shares = rows_of(node, axis), _shares(name, q, node)
        shape = (*shares.shape, *_reduced_shape(node, axis, keepdim))
        if not shares.numel:
            return self._result(leaves.filled(shape, 0, node.dtype, node.device), lazy)
        shares = shaping.flatten(shares)
        if rows is None:
            (found,) = in_strips.call(name, "default", node, shares, axis, interpolation=way)
        else:
            found = views.move(order_statistics.quantiles(rows, shares, way, name == "nanquantile"), -1, 0)
        return self._result(shaping.reshape(found, shape), lazy)

    @tensor_unless_lazy
    def quantile(
        self,
        q: Any,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
        lazy: bool = False,
    ) -> Result:
        """The exact quantiles for a number or a vector `q`, at any size. See `median` for `dim`."""
        return self._quantile("quantile", q, dim, keepdim, interpolation, lazy)

    @tensor_unless_lazy
    def nanquantile(
        self,
        q: Any,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
        lazy: bool = False,
    ) -> Result:
        """The `quantile` of the elements that are not NaN."""
        return self._quantile("nanquantile", q, dim, keepdim, interpolation, lazy)

    def kthvalue(
        self, k: int, dim: int = -1, keepdim: bool = False, *, lazy: bool = False
    ) -> ValuesAndIndices:
        """The k-th smallest elements along `dim`, counted from 1, and their indices. NaN comes last."""
        node, k = self._node, operator.index(k)
        axis = axis_of("kthvalue", dim, node.shape)
        if not 1 <= k <= (length := node.shape[axis] if node.shape else 1):
            raise ShapeError(f"kthvalue: k = {k} is out of range for dim {dim} of shape {node.shape}")
        require_real("kthvalue", node)
        rows = rows_of(node, axis) if length > MIN_COUNTED else None
        if rows is not None and (k > MIN_COUNTED_K or len(rows.values.shape) > len(node.shape)):
            rank = views.with_rank(leaves.scalar(k - 1, torch.int64), 1)
            return self._pair(Selection(rows).picked(rank), axis, keepdim, lazy)
        if k > sorting.MAX_KEPT and node.numel > length:
            return self._pair(in_strips.call("kthvalue", "default", node, k, axis), axis, keepdim, lazy)
        best = reductions.topk(node, k, dim, largest=False)
        return self._pair(
            [views.narrow(x, dim, k - 1, 1) if x.shape else x for x in best], axis, keepdim, lazy
        )
