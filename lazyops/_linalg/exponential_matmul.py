"""The matrix exponential by torch's batched matmul, for any size, dtype and device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lazyops._codegen.vocabulary import taylor

# Matrices, and maybe their derivatives.
Jet = tuple[Tensor, ...]

# A chunk's temporaries take about 15 times its size.
CPU_CHUNK_ELEMENTS = 2**16
GPU_CHUNK_ELEMENTS = 2**22
MAX_GPU_CHUNKS = 8
# The last few squarings magnify errors too little to be worth keeping the identity apart.
PLAIN_SQUARINGS = 3
# A matrix's level is the position of its degree, plus its squarings. No finite norm needs more than these.
_TOP = len(taylor.DEGREES) - 1
_LEVELS = _TOP + 1026


def working_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Double precision is out of reach of the TF32 switches, which are global and so cannot be set here."""
    return dtype if device.type == "mps" else torch.promote_types(dtype, torch.float64)


def exponential(operands: Sequence[Tensor]) -> Tensor:
    """Of (batch, n, n) matrices, or its derivative if their change follows. It waits for the device once."""
    a = operands[0]
    elements = CPU_CHUNK_ELEMENTS if a.is_cpu else max(GPU_CHUNK_ELEMENTS, a.numel() // MAX_GPU_CHUNKS)
    dtype, length = working_dtype(a.dtype, a.device), max(elements // a.shape[-1] ** 2, 1)
    norms = _norms(a, dtype.to_real())
    levels = _levels(norms, taylor.thresholds(norms.dtype, for_derivative=len(operands) == 2))
    scales = torch.exp2((_TOP - levels).clamp(max=0)).where(norms.isfinite(), torch.nan)
    # With the highest levels first, those that take part in any step are adjacent.
    negated, order = (-levels).sort(stable=True)
    bounds = -torch.arange(_LEVELS + 1, dtype=levels.dtype, device=a.device)
    reaching = torch.searchsorted(negated, bounds, right=True).tolist()
    result = torch.empty(a.shape, dtype=a.dtype, device=a.device)
    for degree, start, stop in _chunks(reaching, length):
        chosen = order[start:stop]
        batch = _Batch(
            degree, [x.index_select(0, chosen) for x in operands], scales[chosen, None, None], dtype
        )
        f = taylor.polynomial(batch.first, batch)
        counts = [min(count, stop) - start for count in reaching[_TOP + 1 :] if count > start]
        result[chosen] = _squared(f, counts)[-1].to(a.dtype)
    return result


def _norms(a: Tensor, dtype: torch.dtype) -> Tensor:
    """A column's sum may overflow the matrix's own dtype, and is then bounded by its largest entry."""
    sums, largest = (torch.linalg.vector_norm(a, order, 1).amax(1).to(dtype) for order in (1, torch.inf))
    return torch.minimum(sums, largest * a.shape[-1])


def _levels(norms: Tensor, thresholds: tuple[float, ...]) -> Tensor:
    norms = norms.nan_to_num(nan=0, posinf=0)
    squarings = (norms / thresholds[-1]).clamp(min=1).log2().ceil()
    return sum((norms > threshold for threshold in thresholds[:-1]), start=squarings)


def _chunks(reaching: Sequence[int], length: int) -> Iterator[tuple[int, int, int]]:
    """A degree and a range of the sorted matrices, given how many reach each level."""
    for level, degree in enumerate(taylor.DEGREES):
        first, last = 0 if level == _TOP else reaching[level + 1], reaching[level]
        for start in range(first, last, length):
            yield degree, start, min(start + length, last)


def _product(x: Jet, y: Jet, totals: Jet, kept: int = 1) -> Jet:
    """It is added to the totals, or overwrites them if nothing is kept."""
    for total, part in zip(totals, y, strict=True):
        total.baddbmm_(x[0], part, beta=kept)
    for total, change in zip(totals[1:], x[1:], strict=True):
        total.baddbmm_(change, y[0])
    return totals


def _factors(degree: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Those of each power that the degree needs, in each table."""
    count = sum(degree >= least for least in taylor.DEGREES_OF_POWERS)
    rows = [row[:count] for row in taylor.COEFFICIENTS[degree].tables]
    return torch.tensor(rows, dtype=dtype, device="cpu").to(device, non_blocking=True)


class _Batch:
    """The algebra of matrices that share a degree. A power that it does not need is an empty tuple."""

    def __init__(self, degree: int, operands: Sequence[Tensor], scales: Tensor, dtype: torch.dtype) -> None:
        self.degree, self.coefficients = degree, taylor.COEFFICIENTS[degree]
        self.factors = _factors(degree, scales.dtype, scales.device)
        # The powers lie together, so that one pass over them gives all tables.
        self.powers = [x.new_empty(self.factors.shape[1], *x.shape, dtype=dtype) for x in operands]
        self.unused = zip(*self.powers, strict=True)
        self.first = tuple(
            torch.mul(x, scales, out=to) for x, to in zip(operands, next(self.unused), strict=True)
        )

    def product(self, name: str, degree: int, x: Jet, y: Jet, plus: Jet | None = None) -> Jet:
        if self.degree < degree:
            return plus or ()
        return _product(x, y, plus) if plus else _product(x, y, next(self.unused), kept=0)

    def tables(self, powers: Sequence[Jet]) -> Sequence[Jet]:
        def of_part(part: Tensor) -> Tensor:
            combined = self.factors @ part.view(self.factors.dtype).flatten(1)
            return combined.view(part.dtype).unflatten(1, part.shape[1:])

        return list(zip(*map(of_part, self.powers), strict=True))

    def add(self, name: str, x: Jet, y: Jet, weighted: bool = False) -> Jet:
        weight = self.coefficients.weight if weighted else 1
        return tuple(total.add_(part, alpha=weight) for total, part in zip(x, y, strict=True))


def _squared(f: Jet, counts: Sequence[int]) -> Jet:
    """Square f + I, once for each count, in so many of the leading matrices."""
    ones = torch.ones_like(f[0][:, 0], dtype=torch.uint8)
    for count in reversed(counts[PLAIN_SQUARINGS:]):
        # A 1 of the diagonal stays apart for as long as its entry is near 1.
        active, apart = tuple(part[:count] for part in f), ones[:count]
        diagonal = active[0].diagonal(dim1=1, dim2=2)
        moved = apart * (diagonal.abs() > taylor.MAX_DIFFERENCE)
        diagonal += moved
        apart -= moved
        both = apart[:, :, None] + apart[:, None, :]
        # An entry that has overflowed is not to be multiplied by 0.
        cross_terms = tuple((both * part).masked_fill_(both == 0, 0) for part in active)
        f = _with_leading(f, _product(active, active, cross_terms))
    f[0].diagonal(dim1=1, dim2=2).add_(ones)
    for count in reversed(counts[:PLAIN_SQUARINGS]):
        active = tuple(part[:count] for part in f)
        f = _with_leading(f, _product(active, active, tuple(map(torch.empty_like, active)), kept=0))
    return f


def _with_leading(whole: Jet, leading: Jet) -> Jet:
    if len(leading[0]) == len(whole[0]):
        return leading
    for old, new in zip(whole, leading, strict=True):
        old[: len(new)] = new
    return whole
