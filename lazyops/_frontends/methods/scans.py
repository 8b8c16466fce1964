"""The methods of LazyTensor that scan or list positions."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch

from lazyops._evaluation.evaluate import evaluate, nonzero_positions
from lazyops._frontends.methods.order_statistics import Rankable
from lazyops._frontends.methods.reductions import Result, ValuesAndIndices
from lazyops._frontends.methods.signatures import tensor_unless_lazy
from lazyops._graph import scans


class Scannable(Rankable):
    __slots__ = ()

    def _running(self, name: str, dim: int, dtype: torch.dtype | None, reverse: bool, lazy: bool) -> Result:
        return self._result(scans.cumulative(self._node, name, dim, reverse, dtype), lazy)

    @tensor_unless_lazy
    def cumsum(
        self, dim: int, *, dtype: torch.dtype | None = None, reverse: bool = False, lazy: bool = False
    ) -> Result:
        """The running sum along a dimension, from its end if `reverse`.

        Bools and integers accumulate in int64, and halves in float32.
        """
        return self._running("sum", dim, dtype, reverse, lazy)

    @tensor_unless_lazy
    def cumprod(
        self, dim: int, *, dtype: torch.dtype | None = None, reverse: bool = False, lazy: bool = False
    ) -> Result:
        """The running product. Its gradient is right at zeros.

        float32 is computed in float64, as the errors of its factors would add up. A product of finite
        numbers is never NaN: where overflow meets a zero it is 0.
        """
        return self._running("prod", dim, dtype, reverse, lazy)

    def _running_extreme(self, name: str, dim: int, reverse: bool, lazy: bool) -> ValuesAndIndices:
        nodes = scans.cumulative_extreme(name, self._node, dim, reverse)
        return ValuesAndIndices(*(map(self._wrap, nodes) if lazy else evaluate(list(nodes))))

    def cummax(self, dim: int, *, reverse: bool = False, lazy: bool = False) -> ValuesAndIndices:
        """The running maximum and its index, as `(values, indices)`.

        NaN wins, and of equal values the one that is met last. With `reverse`, indices still count from the
        start. A gradient reaches only the winner, even if it is infinite or NaN.
        """
        return self._running_extreme("max", dim, reverse, lazy)

    def cummin(self, dim: int, *, reverse: bool = False, lazy: bool = False) -> ValuesAndIndices:
        """As `cummax`, for the minimum."""
        return self._running_extreme("min", dim, reverse, lazy)

    @tensor_unless_lazy
    def logcumsumexp(self, dim: int, *, reverse: bool = False, lazy: bool = False) -> Result:
        """log(cumsum(exp(self))), with no overflow."""
        return self._result(scans.log_cumulative_sum(self._node, dim, reverse), lazy)

    @overload
    def nonzero(self, *, as_tuple: Literal[False] = False) -> torch.Tensor: ...
    @overload
    def nonzero(self, *, as_tuple: Literal[True]) -> tuple[torch.Tensor, ...]: ...
    @overload
    def nonzero(self, *, as_tuple: bool) -> torch.Tensor | tuple[torch.Tensor, ...]: ...
    def nonzero(self, *, as_tuple: bool = False) -> Any:
        """The positions of the elements that are not zero, in row-major order. No mask is stored.

        >>> (lazyops.arange(3)[:, None] > lazyops.arange(3)).nonzero().tolist()
        [[1, 0], [2, 0], [2, 1]]

        It is never lazy, and gives an int64 tensor (count, ndim), or with `as_tuple` its columns. The host
        waits for the count, so `vmap` and CUDA graphs cannot take it. The "torch" backend on a GPU waits once
        for each block.
        """
        return nonzero_positions(self._node, as_tuple)

    def argwhere(self) -> torch.Tensor:
        """The same as `nonzero()`."""
        return self.nonzero()
