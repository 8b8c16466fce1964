"""Three kernel sums, with one thing at a time varied, to find shapes at which lazyops is suddenly slow.

The kernels are exp(-d²), (1 + √3 d) exp(-√3 d) and exp(x·y / (‖x‖ ‖y‖)). For the last, the peers normalise
the points first and lazyops gets the formula whole. KeOps's time includes making its inputs contiguous.
"""

from dataclasses import dataclass, replace

import torch
from torch.nn.functional import normalize

from benchmarks import workloads as w
from benchmarks.distances import keops_tensor, nonnegative_expanded_distances, paired
from lazyops import LazyTensor

FORMULAS = {"gaussian": "Gaussian", "matern": "Matérn 3/2", "cosine": "Cosine"}
BASE_POINTS = 30_000
LOW_AND_HIGH_WIDTHS = (3, 64)


@dataclass(frozen=True)
class Point:
    formula: str
    width: int
    rows: int = BASE_POINTS
    terms: int = BASE_POINTS
    v_width: int = 1
    batch: int = 1
    storage: str = "float32"

    @property
    def name(self):
        sizes = f"{self.rows}x{self.terms}"
        return f"{self.formula}-d{self.width}-{sizes}-v{self.v_width}-b{self.batch}-{self.storage}"

    @property
    def pairs(self):
        return self.batch * self.rows * self.terms

    @property
    def description(self):
        departures = {
            f"v of width {self.v_width}": self.v_width > 1,
            f"batch of {self.batch:,}": self.batch > 1,
            self.storage: self.storage != "float32",
        }
        start = [FORMULAS[self.formula], w.shape_text(self.rows, self.terms, self.width)]
        return ", ".join(start + [text for text, applies in departures.items() if applies])


def _points(formula):
    def square(point, side, **changes):
        return replace(point, rows=side, terms=side, **changes)

    for width in (1, 3, 8, 16, 17, 33, 64, 100, 256, 1024):
        yield square(Point(formula, width), BASE_POINTS if width < 256 else 10_000)
    for width in LOW_AND_HIGH_WIDTHS:
        base = Point(formula, width)
        yield from (square(base, side) for side in (100, 1000, 10_000, 100_000))
        yield from (replace(base, rows=100, terms=10**6), replace(base, rows=10**6, terms=100))
        yield from (replace(base, v_width=columns) for columns in (4, 16, 64, 256))
        yield from (square(base, int(BASE_POINTS / batch**0.5), batch=batch) for batch in (4, 64, 4096))
        yield from (replace(base, storage=storage) for storage in ("transposed", "float64"))


POINTS = [point for formula in FORMULAS for point in _points(formula)]


def workload(point):
    def inputs(scaled):
        rows, terms = scaled(point.rows), scaled(point.terms)
        batch = (scaled(point.batch),) if point.batch > 1 else ()
        x, y = (torch.randn(*batch, count, point.width) / point.width**0.5 for count in (rows, terms))
        tensors = x, y, torch.rand(*batch, terms, point.v_width)
        if point.storage == "transposed":
            return tuple(tensor.mT.contiguous().mT for tensor in tensors)
        return tuple(tensor.to(getattr(torch, point.storage)) for tensor in tensors)

    wanted = ("lazyops", *w.PEERS) if _is_worth_compiling(point) else ("lazyops", "keops", "eager")
    start, fields = (point.description, inputs), {"wanted": wanted, "row_axis": int(point.batch > 1)}
    if point.formula == "gaussian":
        return w.kernel_sum(*start, lambda d2: (-d2).exp(), **fields)
    if point.formula == "matern":
        return w.kernel_sum(*start, _matern, nonnegative_expanded_distances, **fields)
    eager = w.in_row_chunks(_eager_cosine, w.point_count, axis=-2)
    return w.Workload(*start, _lazy_cosine, _dense_cosine, eager=eager, keops=_keops_cosine, **fields)


def _is_worth_compiling(point):
    """Each point is a compile, and a large problem in high dimension takes many seconds to tune."""
    if point.formula == "gaussian":
        return point.width < 8 or point.pairs <= 10**8
    is_plain = (point.v_width, point.batch, point.storage) == (1, 1, "float32")
    return is_plain and (point.width < 8 or point.pairs <= 10**6)


def _matern(d2):
    r = (3 * d2).sqrt()
    return (1 + r) * (-r).exp()


def _lazy_cosine(x, y, v):
    x_i, y_j = paired(LazyTensor(x), LazyTensor(y))
    return (x_i.dot(y_j) / (x_i.dot(x_i).sqrt() * y_j.dot(y_j).sqrt())).exp() @ v


def _dense_cosine(x, y, v):
    x_i, y_j = paired(normalize(x, dim=-1), normalize(y, dim=-1))
    return w.weighted_sum((x_i * y_j).sum(-1).exp(), v)


def _eager_cosine(x, y, v):
    return (normalize(x, dim=-1) @ normalize(y, dim=-1).mT).exp() @ v


def _keops_cosine(x, y, v):
    x_i, y_j = map(keops_tensor, paired(normalize(x, dim=-1), normalize(y, dim=-1)))
    return (x_i | y_j).exp() @ v.contiguous()
