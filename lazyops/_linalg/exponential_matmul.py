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
    norms = torch.cat([part.to(dtype).abs().sum(1).amax(1) for part in a.split(length)])
    levels = _levels(norms, taylor.thresholds(norms.dtype, for_derivative=len(operands) == 2))
    scales = torch.exp2((_TOP - levels).clamp(max=0)).where(norms.isfinite(), torch.nan)
    # With the highest levels first, those that take part in any step are adjacent.
    negated, order = (-levels).sort(stable=True)
    bounds = -torch.arange(_LEVELS + 1, dtype=levels.dtype, device=a.device)
    reaching = torch.searchsorted(negated, bounds, right=True).tolist()
    result = torch.empty(a.shape, dtype=a.dtype, device=a.device)
    for degree, start, stop in _chunks(reaching, length):
        chosen = order[start:stop]
        scale = scales[chosen, None, None]
        f = taylor.polynomial(tuple(x.index_select(0, chosen) * scale for x in operands), _Batch(degree))
        counts = [min(count, stop) - start for count in reaching[_TOP + 1 :] if count > start]
        result[chosen] = _squared(f, counts)[-1].to(a.dtype)
    return result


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


def _product(x: Jet, y: Jet, plus: Jet | None = None) -> Jet:
    """It overwrites `plus`."""
    if plus is None:
        terms = [torch.bmm(x[0], part) for part in y]
    else:
        terms = [total.baddbmm_(x[0], part) for total, part in zip(plus, y, strict=True)]
    return terms[0], *(total.baddbmm_(change, y[0]) for total, change in zip(terms[1:], x[1:], strict=True))


def _combination(factors: taylor.Row, powers: Sequence[Jet]) -> Jet:
    terms = [(factor, power) for factor, power in zip(factors, powers, strict=True) if factor]
    (first, start), *others = terms or [(0, powers[0])]
    total = tuple(part * first for part in start)
    for factor, power in others:
        for whole, part in zip(total, power, strict=True):
            whole.add_(part, alpha=factor)
    return total


class _Batch:
    """The algebra of matrices that share a degree. A power that it does not need is an empty tuple."""

    def __init__(self, degree: int) -> None:
        self.degree, self.coefficients = degree, taylor.COEFFICIENTS[degree]

    def product(self, name: str, degree: int, x: Jet, y: Jet, plus: Jet | None = None) -> Jet:
        return _product(x, y, plus) if self.degree >= degree else plus or ()

    def tables(self, powers: Sequence[Jet]) -> Sequence[Jet]:
        """Elementwise, since a product with the coefficients would round by the position in the batch."""
        return [_combination(row, powers) for row in self.coefficients.tables]

    def add(self, name: str, x: Jet, y: Jet, weighted: bool = False) -> Jet:
        weight = self.coefficients.weight if weighted else 1
        return tuple(total.add_(part, alpha=weight) for total, part in zip(x, y, strict=True))


def _squared(f: Jet, counts: Sequence[int]) -> Jet:
    """Square f + I, once for each count, in so many of the leading matrices."""
    ones = torch.ones_like(f[0][:, 0])
    for count in reversed(counts[PLAIN_SQUARINGS:]):
        # A 1 of the diagonal stays apart for as long as its entry is near 1.
        active, apart = tuple(part[:count] for part in f), ones[:count]
        diagonal = active[0].diagonal(dim1=1, dim2=2)
        moved = apart * (diagonal.abs() > taylor.MAX_DIFFERENCE)
        diagonal += moved
        apart -= moved
        both = apart[:, :, None] + apart[:, None, :]
        # An entry that has overflowed is not to be multiplied by 0.
        cross_terms = tuple(torch.where(both == 0, 0, both * part) for part in active)
        f = _with_leading(f, _product(active, active, cross_terms))
    f[0].diagonal(dim1=1, dim2=2).add_(ones)
    for count in reversed(counts[:PLAIN_SQUARINGS]):
        active = tuple(part[:count] for part in f)
        f = _with_leading(f, _product(active, active))
    return f


def _with_leading(whole: Jet, leading: Jet) -> Jet:
    if len(leading[0]) == len(whole[0]):
        return leading
    for old, new in zip(whole, leading, strict=True):
        old[: len(new)] = new
    return whole
