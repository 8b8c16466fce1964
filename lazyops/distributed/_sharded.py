"""The products of a kernel matrix whose rows are sharded over ranks."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from lazyops._estimator_parameters import Parametrised
from lazyops.distributed._ranks import Ranks
from lazyops.kernels import _operands
from lazyops.kernels._kernel import as_kernel
from lazyops.kernels._products import Products


class Sharded(Parametrised):
    """An `mmv_ops` for which `x1` is this rank's rows. With it, Falkon fits the rows of all ranks.

    >>> ops, rows = lazyops.distributed.Sharded(), torch.ones(5, 2)
    >>> ops.dmmv(lazyops.kernels.Linear(), rows, torch.ones(1, 2), torch.ones(1))
    tensor([20.])

    mmv_ops: what computes this rank's products, such as `lazyops.kernels.Streamed`. By default the kernel.
    group: the process group, by default that of all ranks.
    """

    def __init__(self, mmv_ops: Any = None, group: Any = None) -> None:
        self.mmv_ops, self.group = mmv_ops, group

    def mmv(self, kernel: Any, x1: Any, x2: Any, v: Any) -> Tensor:
        """This rank's rows of K v. It waits for no other rank."""
        x1, x2, v, _, _ = _operands.operands("mmv", x1, x2, v)
        return Products(self.mmv_ops, as_kernel(kernel)).mmv(x1, x2, v)

    def dmmv(self, kernel: Any, x1: Any, x2: Any, v: Any, w: Any = None) -> Tensor:
        """Kᵀ(K v + w) over the rows of all ranks. `w` is sharded as `x1` is."""

        def share() -> Tensor:
            operands = _operands.operands("dmmv", x1, x2, v, w)
            return Products(self.mmv_ops, as_kernel(kernel)).dmmv(*operands[:4])

        return Ranks("Sharded.dmmv", self.group).sum_of(share)

    def __sklearn_clone__(self) -> Sharded:
        """A process group cannot be copied."""
        return Sharded(self.mmv_ops, self.group)
