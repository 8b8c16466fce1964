"""Each workload as lazyops, dense torch and KeOps spell it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from lazyops import LazyTensor

CHUNK_ELEMENTS = 2**29


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    inputs: Callable[[], tuple[torch.Tensor, ...]]
    lazy: Callable
    # The dense formula. torch.compile gets it whole, and the float64 reference comes from it.
    dense: Callable
    # Row r of the result needs row r of this many leading inputs, and all of the others.
    row_inputs: int = 1
    eager: Callable | None = None
    keops: Callable | None = None
    # What `fuse` gets, if that is not `dense`.
    plain: Callable | None = None
    # Whether the gradients to all inputs are timed too.
    backward: bool = False
    # The workload whose time this one's is compared with, in place of the peers'.
    variant_of: str | None = None


def in_row_chunks(function, elements_per_row):
    def chunked(x, *others):
        rows = max(CHUNK_ELEMENTS // elements_per_row(*others), 1)
        return torch.cat([function(chunk, *others) for chunk in x.split(rows)])

    return chunked


def keops_tensor(tensor):
    from pykeops.torch import LazyTensor

    return LazyTensor(tensor)


def product(name, description, sizes, formula, **fields):
    """`formula` takes operands of shapes (I, 1, K) and (1, J, K), lazy or dense."""
    i, j, k = sizes

    def dense(a, b):
        return formula(a[:, None], b[None])

    def lazy(a, b):
        return dense(LazyTensor(a), LazyTensor(b))

    return Workload(
        name,
        f"{description}, {i}×{j}×{k}",
        lambda: (torch.randn(i, k), torch.randn(j, k)),
        fields.pop("lazy", lazy),
        dense,
        eager=None if fields.get("backward") else in_row_chunks(dense, torch.numel),
        **fields,
    )


def max_plus(a, b):
    return (a + b).amax(2)


def first_max_plus(a, b):
    return torch.max(a + b, 2).values


def max_plus_with_batch_axes(a, b, wrap=LazyTensor):
    (i, k), j = a.shape, len(b)
    return (wrap(a.view(i, 1, 1, k, 1)) + wrap(b.view(1, j, 1, k, 1))).max(dim=3).view(i, j)


def max_plus_by_index(a, b):
    (i, k), j = a.shape, len(b)
    k_ = LazyTensor(torch.arange(k).view(1, 1, k, 1))
    return (LazyTensor(a.view(i, 1, k, 1)) + LazyTensor(b.view(1, j, 1, k))[k_]).max(dim=2).view(i, j)


def max_plus_then_sum(a, b):
    (i, k), j = a.shape, len(b)
    return (LazyTensor(a.view(i, 1, 1, k)) + LazyTensor(b.view(1, j, 1, k))).max(dim=3).sum(dim=2)


def dense_distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def expanded_distances(x, y):
    return torch.addmm((x * x).sum(1, keepdim=True) + (y * y).sum(1), x, y.T, alpha=-2)


def lazy_distances(x, y):
    return LazyTensor(x)[:, None].sqdist(LazyTensor(y)[None])


def keops_distances(x, y):
    return keops_tensor(x[:, None]).sqdist(keops_tensor(y[None]))


def gaussian(name, rows, terms, width, backward=False):
    def through(distances):
        return lambda x, y, v: (-distances(x, y)).exp() @ v

    return Workload(
        name,
        f"Gaussian sum{' and gradients' * backward}, {rows:,}×{terms:,}, D={width}",
        lambda: (
            torch.randn(rows, width) / width**0.5,
            torch.randn(terms, width) / width**0.5,
            torch.randn(terms, 1),
        ),
        through(lazy_distances),
        # torch.compile fuses a product and a sum, but stores the whole matrix for `@`.
        lambda x, y, v: ((-dense_distances(x, y)).exp() * v.T).sum(1, keepdim=True),
        eager=None if backward else in_row_chunks(through(expanded_distances), lambda y, v: len(y)),
        keops=through(keops_distances),
        plain=through(dense_distances),
        backward=backward,
    )


def log_sum_exp(name, points, width):
    def through(distances):
        return lambda x, y, g: (g - 10 * distances(x, y)).logsumexp(1)

    def keops(x, y, g):
        return (keops_tensor(g[None, :, None]) - 10 * keops_distances(x, y)).logsumexp(1).flatten()

    return Workload(
        name,
        f"logsumexp(g - 10 d²), {points:,}×{points:,}, D={width}",
        lambda: (*(torch.randn(points, width) / width**0.5 for _ in "xy"), torch.randn(points)),
        through(lazy_distances),
        through(dense_distances),
        eager=in_row_chunks(through(expanded_distances), lambda y, g: len(y)),
        keops=keops,
    )


def neighbours(name, rows, terms, width, k):
    def through(distances):
        return lambda x, y: distances(x, y).topk(k, 1, largest=False).indices

    return Workload(
        name,
        f"{k} nearest neighbours, {rows:,}×{terms:,}, D={width}",
        lambda: (torch.randn(rows, width), torch.randn(terms, width)),
        through(lazy_distances),
        through(dense_distances),
        eager=in_row_chunks(through(expanded_distances), len),
        keops=lambda x, y: keops_distances(x, y).argKmin(k, dim=1),
    )


def nearest(name, rows, terms, width):
    return Workload(
        name,
        f"nearest centre, {rows:,}×{terms:,}, D={width}",
        lambda: (torch.randn(rows, width), torch.randn(terms, width)),
        lambda x, y: lazy_distances(x, y).argmin(1),
        lambda x, y: dense_distances(x, y).argmin(1),
        eager=in_row_chunks(lambda x, y: expanded_distances(x, y).argmin(1), len),
        keops=lambda x, y: keops_distances(x, y).argmin(dim=1).flatten(),
    )


def cumsum(name, shape, dim):
    def dense(x):
        return x.cumsum(dim)

    description = f"cumsum of {'×'.join(f'{size:,}' for size in shape)}, dim {dim}"
    return Workload(
        name, description, lambda: (torch.randn(shape),), lambda x: dense(LazyTensor(x)), dense, 0, dense
    )


def windows(name, batch, rows, length):
    def inputs():
        left, right = torch.randn(batch + rows + length), torch.randn(batch + length)
        return left.as_strided((batch, rows, length), (1, 1, 1)), right.as_strided(
            (batch, length, 1), (1, 1, 1)
        )

    return Workload(
        name,
        f"({batch}, {rows}, {length}) @ ({batch}, {length}, 1), all strides 1",
        inputs,
        lambda a, b: LazyTensor(a) @ b,
        lambda a, b: (a * b.mT).sum(-1, keepdim=True),
        row_inputs=2,
        eager=torch.bmm,
        plain=torch.bmm,
    )


def on_gpu():
    sizes, variant = (1000, 2000, 3000), {"variant_of": "maxplus"}
    return [
        product(
            "maxplus",
            "max-plus",
            sizes,
            max_plus,
            keops=lambda a, b: max_plus_with_batch_axes(a, b, keops_tensor),
            plain=lambda a, b: first_max_plus(a[:, None], b[None]),
        ),
        product("maxplus-4096", "max-plus", (4096,) * 3, max_plus),
        product("maxplus-grad", "max-plus and gradients", sizes, first_max_plus, backward=True),
        product("amaxplus-grad", "the same with ties sharing the gradient", sizes, max_plus, backward=True),
        gaussian("gauss3", 100_000, 100_000, 3),
        gaussian("gauss3-grad", 100_000, 100_000, 3, backward=True),
        log_sum_exp("lse3", 100_000, 3),
        neighbours("knn3", 10_000, 1_000_000, 3, 10),
        gaussian("gauss3-thin", 100, 10_000_000, 3),
        gaussian("gauss64", 100_000, 100_000, 64),
        gaussian("small-call", 1000, 1000, 3),
        nearest("argmin128", 1_000_000, 1024, 128),
        cumsum("cumsum-rows", (1024, 77824), 1),
        cumsum("cumsum-cols", (77824, 1024), 0),
        cumsum("cumsum-1d", (2**28,), 0),
        windows("window-bmm", 1000, 100, 100_000),
        product(
            "maxplus-axes",
            "max-plus with extra axes",
            sizes,
            max_plus,
            lazy=max_plus_with_batch_axes,
            **variant,
        ),
        product(
            "maxplus-index", "max-plus through `b[k]`", sizes, max_plus, lazy=max_plus_by_index, **variant
        ),
        product(
            "maxplus-sum", "max-plus, then a sum of one", sizes, max_plus, lazy=max_plus_then_sum, **variant
        ),
        product("minplus", "min-plus", sizes, lambda a, b: (a + b).amin(2), **variant),
        product("maxtimes", "max-times", sizes, lambda a, b: (a * b).amax(2), **variant),
        product("l1", "L1 distances", sizes, lambda a, b: (a - b).abs().sum(2), **variant),
    ]


def on_cpu():
    return [gaussian("gauss3", 20_000, 20_000, 3), product("maxplus", "max-plus", (1000,) * 3, max_plus)]
