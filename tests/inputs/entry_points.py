"""A call of each public entry point that takes data, and the same in dense torch."""

from collections.abc import Callable
from typing import NamedTuple

import sympy
import torch

import lazyops
from lazyops import LazyTensor, keops, kernels, linalg, solvers


def _data():
    generator = torch.Generator().manual_seed(0)
    shapes = {"x": (5, 3), "y": (4, 3), "v": (4, 2), "w": (5, 2), "a": (4, 4), "batch": (2, 4, 4)}
    data = {name: torch.randn(shape, generator=generator).double() for name, shape in shapes.items()}
    data["a"] = data["a"] @ data["a"].T + 4 * torch.eye(4)
    blocks = torch.tensor([[True, False], [True, True]])
    return data | {
        "sigma": torch.tensor([1.0, 2.0, 3.0]).double(),
        "scale": torch.tensor(0.75).double(),
        "index": torch.tensor([2, 0, 2]),
        "labels": torch.tensor([1, 0, 1, 1, 0]),
        "mask": torch.tensor([True, False, True, True, False]),
        "offsets": torch.tensor([0, 1, 4]),
        "keep": blocks,
        "groups": torch.tensor([[0, 1], [1, 4]]),
        "ends": torch.tensor([1, 2]),
    }


DATA = _data()


class Entry(NamedTuple):
    """Both functions take the items of `DATA` that the parameters of `ours` name."""

    ours: Callable
    dense: Callable

    def arguments(self):
        code = self.ours.__code__
        return [DATA[name].clone() for name in code.co_varnames[: code.co_argcount]]


def squares(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def gaussian(x, y, sigma=1.0):
    return (-squares(x / sigma, y / sigma) / 2).exp()


def interface(array):
    return keops.torch if isinstance(array, torch.Tensor) else keops.numpy


def keops_gaussian(x, y):
    return (-interface(x).Vi(x).sqdist(interface(y).Vj(y)) / 2).exp()


def streamed(x, y, v, w):
    with torch.no_grad():
        return kernels.Streamed(2**20, "cpu").dmmv(kernels.Gaussian(), x, y, v, w)


def ridge(x, w, y):
    return gaussian(y, x) @ torch.linalg.solve(gaussian(x, x) + 5 * 0.1 * torch.eye(5, dtype=x.dtype), w)


def block_sums(a, keep):
    return (a * keep[[0, 1, 1, 1]][:, [0, 1, 1, 1]]).sum(1)


def centroids(x, labels):
    return torch.stack([x[labels == label].mean(0) for label in range(2)])


def nearest(x, y, index):
    return (-torch.cdist(x, y))[:, index].softmax(1)


def as_tensor(data):
    return data if isinstance(data, torch.Tensor) else LazyTensor(data).materialize()


FUSED = lazyops.fuse(nearest)
X, INDEX = DATA["x"], DATA["index"]
S, T = sympy.symbols("s t")
GAUSSIAN = "Exp(-SqDist(x, y) / 2) * v", ["x = Vi(3)", "y = Vj(3)", "v = Vj(2)"]

# These give a formula, which reads its data whenever it is evaluated.
FORMULAS = {
    "LazyTensor": Entry(lambda x: LazyTensor(x), lambda x: x),
    "0-d": Entry(lambda scale: LazyTensor(X) * scale, lambda scale: X * scale),
    "left operand": Entry(lambda x: x - LazyTensor(X).exp(), lambda x: x - X.exp()),
    "left of a comparison": Entry(lambda x: x < LazyTensor(X).sin(), lambda x: x < X.sin()),
    "integers": Entry(lambda index: LazyTensor(X) * index, lambda index: X * index),
    "method": Entry(lambda sigma: LazyTensor(X).sqdist(sigma), lambda sigma: ((X - sigma) ** 2).sum(-1)),
    "alpha": Entry(lambda index: LazyTensor(X).add(index, alpha=-2), lambda index: X.add(index, alpha=-2)),
    "torch function": Entry(lambda sigma: torch.maximum(LazyTensor(X), LazyTensor(sigma)), X.maximum),
    "type_as": Entry(lambda sigma: LazyTensor(INDEX).type_as(sigma), INDEX.type_as),
    "subscript": Entry(lambda index: LazyTensor(X)[index], lambda index: X[index]),
    "index_select": Entry(lambda index: LazyTensor(X).index_select(1, index), lambda index: X[:, index]),
    "where": Entry(lambda mask, x: lazyops.where(mask, LazyTensor(x).T, 0), lambda m, x: x.T.where(m, 0)),
    "cat": Entry(lambda x, y: lazyops.cat([x, y]), lambda x, y: torch.cat([x, y])),
    "from_sympy": Entry(
        lambda x, scale: lazyops.from_sympy(sympy.sin(S) * T, s=x, t=scale), lambda x, scale: x.sin() * scale
    ),
    "lazy scan": Entry(lambda x: lazyops.associative_scan(torch.add, x, 0, lazy=True), lambda x: x.cumsum(0)),
    "lazy matmul": Entry(lambda a, v: linalg.matmul(a, v, lazy=True), torch.matmul),
    "Kernel.lazy": Entry(lambda x, y: kernels.Gaussian().lazy(x, y), gaussian),
    "Kernel.lazy with views": Entry(
        lambda x, y: kernels.Kernel(lambda p, q: p[..., 1] * q[..., 2]).lazy(x, y),
        lambda x, y: x[:, 1, None] * y[:, 2],
    ),
}
RESULTS = {
    "cumsum": Entry(lambda x: LazyTensor(x).cumsum(0), lambda x: x.cumsum(0)),
    "left of @": Entry(lambda y: y @ LazyTensor(X).T, lambda y: y @ X.T),
    "mask": Entry(lambda mask: LazyTensor(X)[mask], lambda mask: X[mask]),
    "nonzero": Entry(lambda index: LazyTensor(index).nonzero(), torch.nonzero),
    "block_mask": Entry(
        lambda offsets, keep: LazyTensor(DATA["a"]).where(lazyops.block_mask(offsets, keep=keep), 0).sum(1),
        lambda offsets, keep: block_sums(DATA["a"], keep),
    ),
    "matmul": Entry(lambda a, v: linalg.matmul(a, v), torch.matmul),
    "bmm": Entry(lambda batch: linalg.bmm(batch, batch), lambda batch: batch @ batch),
    "matrix_exp": Entry(lambda batch: linalg.matrix_exp(batch), torch.linalg.matrix_exp),
    "mmv": Entry(
        lambda x, y, v, sigma: kernels.Gaussian(sigma).mmv(x, y, v),
        lambda x, y, v, sigma: gaussian(x, y, sigma) @ v,
    ),
    "0-d parameters": Entry(
        lambda x, y, scale: kernels.Polynomial(2, scale, scale)(x, y) + kernels.Gaussian(scale)(x, y),
        lambda x, y, scale: (scale * x @ y.T + scale) ** 2 + gaussian(x, y, scale),
    ),
    "fuse": Entry(lambda x, y, index: FUSED(*map(as_tensor, (x, y)), index), nearest),
    "integer points": Entry(
        lambda groups, w: kernels.Linear().mmv(w, groups, DATA["v"][:2]),
        lambda groups, w: w @ groups.double().T @ DATA["v"][:2],
    ),
    "Streamed": Entry(streamed, lambda x, y, v, w: gaussian(x, y).T @ (gaussian(x, y) @ v + w)),
    "cg": Entry(lambda a, v: solvers.cg(a, v, x0=v, preconditioner=a, tol=1e-12)[0], torch.linalg.solve),
    "Falkon": Entry(
        lambda x, w, y: solvers.Falkon(penalty=0.1, centers=x, tol=1e-12).fit(x, w).predict(y), ridge
    ),
    "all_reduce": Entry(
        lambda x: lazyops.distributed.all_reduce(LazyTensor(x).logsumexp(0, lazy=True)),
        lambda x: x.logsumexp(0),
    ),
    "Sharded": Entry(
        lambda x, y, v: lazyops.distributed.Sharded().dmmv(kernels.Linear(), x, y, v),
        lambda x, y, v: y @ x.T @ x @ y.T @ v,
    ),
    "keops": Entry(
        lambda x, y, v, scale: (keops_gaussian(x, y) * scale) @ v,
        lambda x, y, v, scale: scale * gaussian(x, y) @ v,
    ),
    "keops, array on the left": Entry(
        lambda x, y, sigma: (sigma * keops_gaussian(x, y)).sum(1),
        lambda x, y, sigma: gaussian(x, y).sum(1, True) * sigma,
    ),
    "keops solve": Entry(
        lambda y, v, scale: keops_gaussian(y, y).solve(v, alpha=scale, eps=1e-12),
        lambda y, v, scale: torch.linalg.solve(gaussian(y, y) + scale * torch.eye(4, dtype=y.dtype), v),
    ),
    "Genred with ranges": Entry(
        lambda y, v, groups, ends: interface(y).Genred(*GAUSSIAN, axis=1)(
            y, y, v, ranges=(groups, ends, groups) * 2
        ),
        lambda y, v, groups, ends: gaussian(y, y) * torch.block_diag(y[:1, :1] != 0, y[1:] != 0) @ v,
    ),
    "clusters": Entry(
        lambda x, labels: interface(x).cluster.cluster_ranges_centroids(x, labels)[1], centroids
    ),
}
ENTRY_POINTS = FORMULAS | RESULTS
