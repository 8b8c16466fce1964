"""The matrix exponential by torch's batched matmul, for any size, dtype and device."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lazyops._codegen.vocabulary import sizes, taylor
from lazyops._evaluation import plans
from lazyops._evaluation.plans import Setting
from lazyops._graph import FlatGraph, Node, Shape, flatten, leaves, views
from lazyops._graph.elementwise import apply, chained

# Matrices, and maybe their derivatives.
Jet = tuple[Tensor, ...]

# A chunk's temporaries take about 15 times its size.
CPU_CHUNK_ELEMENTS = 2**16
GPU_CHUNK_ELEMENTS = 2**22
MAX_GPU_CHUNKS = 8
# The last few squarings magnify errors too little to be worth keeping the identity apart.
PLAIN_SQUARINGS, PLAIN_WIDENED_SQUARINGS = 3, 16
# The host sorts so many norms in less time than it takes to launch that work.
MAX_HOST_NORMS = 4096
# A matrix's level is the position of its degree, plus its squarings. No finite norm needs more than these.
_TOP = len(taylor.DEGREES) - 1
_LEVELS = _TOP + 1026


def working_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Double precision is out of reach of the TF32 switches, which are global and so cannot be set here."""
    return dtype if device.type == "mps" else torch.promote_types(dtype, torch.float64)


def exponential(operands: Sequence[Tensor], setting: Setting) -> Tensor:
    """Of (batch, n, n) matrices, or its derivative if their change follows. It waits for the device once."""
    a = operands[0]
    elements = CPU_CHUNK_ELEMENTS if a.is_cpu else max(GPU_CHUNK_ELEMENTS, a.numel() // MAX_GPU_CHUNKS)
    dtype, length = working_dtype(a.dtype, a.device), max(elements // a.shape[-1] ** 2, 1)
    norms = _norms(a, dtype.to_real())
    levels = _levels(norms, taylor.thresholds(norms.dtype, for_derivative=len(operands) == 2))
    scales = torch.exp2((_TOP - levels).clamp(max=0)).where(norms.isfinite(), torch.nan)
    # With the highest levels first, those that take part in any step are adjacent.
    negated, order = (-levels).sort(stable=True)
    bounds = -torch.arange(_LEVELS + 1, dtype=levels.dtype, device=levels.device)
    reaching = torch.searchsorted(negated, bounds, right=True).tolist()
    is_sorted = {*reaching} == {0, len(a)}
    scales = scales[order, None, None].to(a.device, non_blocking=True)
    order = order if is_sorted else order.to(a.device, non_blocking=True)
    plain = PLAIN_SQUARINGS if dtype == a.dtype else PLAIN_WIDENED_SQUARINGS
    result = torch.empty(a.shape, dtype=a.dtype, device=a.device)
    for degree, start, stop in _chunks(reaching, length):
        chosen = slice(start, stop) if is_sorted else order[start:stop]
        batch = _Batch(degree, [x[chosen] for x in operands], scales[start:stop], setting)
        counts = [min(count, stop) - start for count in reaching[_TOP + 1 :] if count > start]
        squared = _squared(taylor.polynomial(batch.first, batch), counts, plain)[-1]
        result[chosen] = squared if is_sorted else squared.to(a.dtype)
    return result


def _norms(a: Tensor, dtype: torch.dtype) -> Tensor:
    """A column's sum may overflow the matrix's own dtype, and is then bounded by its largest entry."""
    norm = torch.linalg.vector_norm
    both = torch.stack([norm(a, 1, 1).amax(1), norm(a, torch.inf, (1, 2))])
    sums, largest = (both.cpu() if len(a) <= MAX_HOST_NORMS else both).to(dtype)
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


def _rows(degree: int) -> list[taylor.Row]:
    """For each table, the factors of the powers that the degree needs."""
    count = sum(degree >= least for least in taylor.DEGREES_OF_POWERS)
    return [row[:count] for row in taylor.COEFFICIENTS[degree].tables]


@functools.lru_cache(maxsize=plans.MAX_PLANS)
def _tables_graph(degree: int, shape: Shape, dtype: torch.dtype) -> FlatGraph:
    powers = Node("input", None, tuple(shape), dtype)

    def table(row: taylor.Row) -> Node:
        terms = [(factor, power) for power, factor in enumerate(row) if factor] or [(0, 0)]
        scaled = (apply("mul", views.narrow(powers, 0, at, 1), leaves.constant(x, dtype)) for x, at in terms)
        return chained("add", scaled)

    return flatten([table(row) for row in _rows(degree)])[0]


class _Batch:
    """The algebra of matrices that share a degree. A power that it does not need is an empty tuple."""

    def __init__(self, degree: int, operands: Sequence[Tensor], scales: Tensor, setting: Setting) -> None:
        self.degree, self.setting, self.shape = degree, setting, operands[0].shape
        self.dtype = working_dtype(operands[0].dtype, scales.device)
        # The powers lie together, so that one pass gives all tables. Their rows have one of a few lengths,
        # each of which has its plan.
        words = self.shape.numel() * self.dtype.itemsize // scales.itemsize
        shape = len(_rows(degree)[0]), sizes.round_up(words, max(sizes.next_power_of_two(words) // 16, 32))
        self.powers = [scales.new_empty(shape) for _ in operands]
        self.unused = zip(*(map(self._matrices, each) for each in self.powers), strict=True)
        firsts = zip(operands, next(self.unused), strict=True)
        self.first = tuple(torch.mul(x, scales, out=power) for x, power in firsts)

    def _matrices(self, words: Tensor) -> Tensor:
        _, size, _ = self.shape
        return words.view(self.dtype).as_strided(self.shape, (size * size, size, 1))

    def product(self, name: str, degree: int, x: Jet, y: Jet, plus: Jet | None = None) -> Jet:
        if self.degree < degree:
            return plus or ()
        return _product(x, y, plus) if plus else _product(x, y, next(self.unused), kept=0)

    def tables(self, powers: Sequence[Jet]) -> Sequence[Jet]:
        return list(zip(*(map(self._matrices, self._tables(each)) for each in self.powers), strict=True))

    def _tables(self, powers: Tensor) -> Iterable[Tensor]:
        if self.setting.backend != "triton":
            factors = powers.new_tensor(_rows(self.degree))
            # In place, as a selective checkpoint would keep the result of `@`, which is then written to.
            return powers.new_empty(len(factors), powers.shape[1]).addmm_(factors, powers, beta=0)
        # cuBLAS takes nearly three times as long for so thin a product.
        return plans.launch(
            _tables_graph(self.degree, powers.shape, powers.dtype), [powers], (), self.setting
        )

    def add(self, name: str, x: Jet, y: Jet, weighted: bool = False) -> Jet:
        weight = taylor.COEFFICIENTS[self.degree].weight if weighted else 1
        return tuple(total.add_(part, alpha=weight) for total, part in zip(x, y, strict=True))


def _squared(f: Jet, counts: Sequence[int], plain: int) -> Jet:
    """Square f + I, once for each count, in so many of the leading matrices."""
    ones = torch.ones_like(f[0][:, 0], dtype=torch.uint8)
    for count in reversed(counts[plain:]):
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
    for count in reversed(counts[:plain]):
        active = tuple(part[:count] for part in f)
        f = _with_leading(f, _product(active, active, tuple(map(torch.empty_like, active)), kept=0))
    return f


def _with_leading(whole: Jet, leading: Jet) -> Jet:
    if len(leading[0]) == len(whole[0]):
        return leading
    for old, new in zip(whole, leading, strict=True):
        old[: len(new)] = new
    return whole
