"""Three kernel sums, with one thing at a time varied from a base case."""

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


def panels(formula):
    """The title of each plot, and its points by their label on the axis."""

    def square(point, side, **changes):
        return replace(point, rows=side, terms=side, **changes)

    widths = (1, 3, 8, 16, 17, 33, 64, 100, 256, 1024)
    found = {"D": {d: square(Point(formula, d), BASE_POINTS if d < 256 else 10_000) for d in widths}}
    for width in LOW_AND_HIGH_WIDTHS:
        base = Point(formula, width)
        squares = {"100²": 100, "1k²": 1000, "10k²": 10_000, "100k²": 100_000}
        found[f"Size, D={width}"] = {label: square(base, side) for label, side in squares.items()} | {
            "100×1M": replace(base, rows=100, terms=10**6),
            "1M×100": replace(base, rows=10**6, terms=100),
        }
        found[f"Width of v, D={width}"] = {e: replace(base, v_width=e) for e in (1, 4, 16, 64, 256)}
        found[f"Batch, D={width}"] = {
            batch: square(base, int(BASE_POINTS / batch**0.5), batch=batch) for batch in (1, 4, 64, 4096)
        }
        found[f"Storage, D={width}"] = {
            storage: replace(base, storage=storage) for storage in ("float32", "transposed", "float64")
        }
    return found


POINTS = list(
    dict.fromkeys(point for each in FORMULAS for panel in panels(each).values() for point in panel.values())
)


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
