"""`Streamed`: which side of a product moves through the devices, and in blocks of what size."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops import _options
from lazyops._arguments import require_number
from lazyops._codegen.runtime import readable_bytes
from lazyops._errors import DeviceError, ShapeError
from lazyops._estimator_parameters import Parametrised
from lazyops._graph import walk
from lazyops.kernels import _operands, _passes
from lazyops.kernels._kernel import as_kernel
from lazyops.kernels._passes import Block, Lane, StreamedProduct
from lazyops.kernels._tracing import Pairs

# Larger blocks gain nothing, and the first one's copy overlaps no work.
MAX_BLOCK_BYTES = 32 * 2**20
MAX_REMEMBERED = 64


class Streamed(Parametrised):
    """An `mmv_ops` for points that do not fit on the device: host tensors, NumPy arrays and memory maps.

    >>> ops = lazyops.kernels.Streamed(memory=2**20, devices=["cpu"])
    >>> ops.mmv(lazyops.kernels.Linear(), torch.ones(2, 3), torch.ones(100_000, 3), torch.ones(100_000))
    tensor([300000., 300000.])

    memory: the bytes that a product may take on each device, for its blocks and their temporaries.
        A block's size is found from the kernels' schedule before anything runs. The CUDA context, what
        torch's allocator keeps cached, and what a custom kernel runs in torch are not counted.
    devices: by default every GPU, or the CPU if there is none. They take blocks in turn.

    Either side may be large. A memory map may hold floats, signed integers or bytes in the machine's byte
    order, which are converted on the device. While one block is in use, the next arrives on a second stream
    and the host copies a third into pinned memory. Data that is pinned already is sent as it is.

    Results are on the device of `v`. They have no gradient, and asking for one raises.
    """

    def __init__(
        self, memory: float = 2**30, devices: Sequence[Any] | str | torch.device | None = None
    ) -> None:
        self.memory, self.devices = memory, devices
        # The block that last fitted a product of each kind. It is checked again at every use.
        self._blocks: dict[Hashable, Block] = {}
        self._budget()

    def mmv(self, kernel: Any, x1: Any, x2: Any, v: Any) -> Tensor:
        """K(x1, x2) v as a tensor, for `v` of shape (M,) or (M, k)."""
        operands = _operands.operands("mmv", x1, x2, v)
        result = self._times(_Matrix.of(kernel, operands), _columns(operands.v, operands.dtype))
        return _like(operands.v, result)

    def dmmv(self, kernel: Any, x1: Any, x2: Any, v: Any, w: Any = None) -> Tensor:
        """Kᵀ(K v + w). It reads `x1` once if `x2` fits on the device, and else twice."""
        operands = _operands.operands("dmmv", x1, x2, v, w)
        matrix, v = _Matrix.of(kernel, operands), _columns(operands.v, operands.dtype)
        w = None if operands.w is None else _columns(operands.w, operands.dtype)
        if len(matrix.x1) and v.numel():
            product = StreamedProduct(*matrix, v, w, v.shape[1], v.dtype, sums=True)
            block, lanes = self._arranged(product)
            if block.held == len(matrix.x2):
                return _like(operands.v, _passes.run(product, block, lanes))
            del lanes
        inner = self._times(matrix, v)
        inner = inner if w is None else inner.add_(w.cpu())
        return _like(operands.v, self._times(matrix.transposed(), inner))

    def _times(self, matrix: _Matrix, v: Tensor) -> Tensor:
        """The longer side is the one that moves."""
        if not (len(matrix.x1) and v.numel()):
            return torch.zeros(len(matrix.x1), v.shape[1], dtype=v.dtype, device="cpu")
        if len(matrix.x1) >= len(matrix.x2):
            product = StreamedProduct(*matrix, v, None, v.shape[1], v.dtype, sums=False)
        else:
            product = StreamedProduct(*matrix.transposed(), None, v, v.shape[1], v.dtype, sums=True)
        return _passes.run(product, *self._arranged(product))

    def _budget(self) -> int:
        return int(require_number("Streamed: memory, in bytes,", self.memory, minimum=1))

    def _devices(self) -> list[torch.device]:
        gpus, named = torch.cuda.device_count(), self.devices
        if named is None:
            named = list(range(gpus)) or ["cpu"]
        named = [named] if isinstance(named, str | int | torch.device) else named
        devices = [
            torch.device("cuda", each) if isinstance(each, int) else torch.device(each) for each in named
        ]
        if not devices or any(each.type == "cuda" and (each.index or 0) >= gpus for each in devices):
            raise DeviceError(f"Streamed: cannot use devices {self.devices!r}, on a machine with {gpus} GPUs")
        return devices

    def _arranged(self, product: StreamedProduct) -> tuple[Block, list[Lane]]:
        """Shrink the longer side of a block until its schedule fits in the budget."""
        budget, devices = self._budget(), self._devices()
        totals = Block(len(product.streamed), len(product.held))
        shape = totals, product.held.shape[1], product.columns, product.v is None, product.sums
        key = shape, product.streamed.dtype, product.dtype, budget, tuple(devices), _options.choices()
        block = self._blocks.get(key) or _first_guess(product, budget, len(devices))
        while True:
            block = Block(*map(_even_part, totals, block))
            lanes = [
                Lane(product, block, device) for device in devices[: -(-totals.streamed // block.streamed)]
            ]
            needed = max(lane.peak_bytes() for lane in lanes)
            if needed <= budget:
                break
            del lanes
            if block == (1, 1):
                raise ValueError(
                    f"Streamed: memory = {budget} bytes is too little for points of shapes "
                    f"{tuple(product.streamed.shape)} and {tuple(product.held.shape)}: one pair takes "
                    f"{readable_bytes(needed)}"
                )
            factor = min(max(0.98 * budget / needed, 0.5), 0.96)
            side = "streamed" if block.streamed >= block.held else "held"
            block = block._replace(**{side: max(int(getattr(block, side) * factor), 1)})
        if len(self._blocks) >= MAX_REMEMBERED:
            self._blocks.clear()
        self._blocks[key] = block
        return block, lanes


class _Matrix(NamedTuple):
    pairs: Callable[[Tensor, Tensor], Pairs]
    x1: Tensor
    x2: Tensor

    @staticmethod
    def of(kernel: Any, operands: _operands.Operands) -> _Matrix:
        kernel, (x1, x2, v, w, dtype) = as_kernel(kernel), operands
        if max(x1.ndim, x2.ndim, v.ndim) > 2:
            shapes = ", ".join(str(tuple(each.shape)) for each in (x1, x2, v))
            raise ShapeError(f"Streamed takes no batch axes, but got shapes {shapes}")
        _refuse_gradient([x1, x2, v] if w is None else [x1, x2, v, w])

        def pairs(a: Tensor, b: Tensor) -> Pairs:
            found: Pairs = kernel._pairs(a, b, dtype)
            _refuse_gradient(node.data for node in walk([found.matrix._node]) if node.kind == "input")
            return found

        return _Matrix(pairs, x1.detach(), x2.detach())

    def transposed(self) -> _Matrix:
        def pairs(b: Tensor, a: Tensor) -> Pairs:
            matrix, follows_points = self.pairs(a, b)
            return Pairs(matrix.mT, follows_points)

        return _Matrix(pairs, self.x2, self.x1)


def _refuse_gradient(tensors: Iterable[Tensor]) -> None:
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        raise NotImplementedError(
            "Streamed products have no gradient, but an operand or a parameter of the kernel requires one. "
            "Call them under torch.no_grad(), or use the kernel's own mmv."
        )


def _columns(vectors: Tensor, dtype: torch.dtype) -> Tensor:
    return (vectors if vectors.ndim == 2 else vectors[:, None]).detach().to(dtype)


def _like(v: Tensor, columns: Tensor) -> Tensor:
    return (columns if v.ndim == 2 else columns[:, 0]).to(v.device)


def _first_guess(product: StreamedProduct, budget: int, devices: int) -> Block:
    """One whose buffers alone are well within the budget, so that it can be allocated and tried."""
    weights = product.columns * product.dtype.itemsize
    streamed = product.streamed.shape[1] * product.streamed.itemsize + weights
    held = product.held.shape[1] * product.held.itemsize + weights + 8 * product.columns * product.sums
    rows = min(budget // 4, MAX_BLOCK_BYTES) // streamed
    return Block(max(min(rows, -(-len(product.streamed) // devices)), 1), max(budget // (3 * held), 1))


def _even_part(total: int, most: int) -> int:
    """The shortest length that covers the total in as many parts as `most` does."""
    parts = -(-total // most)
    return -(-total // parts)
