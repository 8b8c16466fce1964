"""What a workload is, and the pairwise reductions as lazyops, dense torch and KeOps spell them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import lazyops
from benchmarks import data, trees
from benchmarks.distances import (
    dense_distances,
    expanded_distances,
    keops_distances,
    keops_tensor,
    lazy_distances,
    product_distances,
)
from benchmarks.mistakes import wrong_picks
from lazyops import LazyTensor

# On a CPU a chunk should stay in the cache, and be small enough for malloc to reuse its pages.
CHUNK_ELEMENTS = {"cuda": 2**29, "cpu": 2**21}
SHORTEST_SCALED_AXIS = 128
# Beyond this many dimensions, users of torch take distances from a matrix product.
WIDEST_DIFFERENCES = 8
OURS = ("lazyops", "fuse", "fast")
PEERS = ("keops", "compile", "eager", "tree")


def _pairwise_result_shape(x, y, *weights):
    return len(x), weights[0].shape[1] if weights else len(y)


@dataclass(frozen=True)
class Workload:
    description: str
    # Takes a function that scales the length of a long axis.
    inputs: Callable[[Callable[[int], int]], tuple]
    lazy: Callable
    # The dense formula, from which the float64 reference comes.
    dense: Callable
    # Row r of the result needs row r of this many leading inputs, and all of the others.
    row_inputs: int = 1
    row_axis: int = 0
    eager: Callable | None = None
    keops: Callable | None = None
    tree: Callable | None = None
    specialist: Callable | None = None
    # A copy of an input: a yardstick for the memory's speed, and no peer.
    copy: Callable | None = None
    # What `fuse` gets, if that is not `dense`.
    plain: Callable | None = None
    # What torch.compile gets, if that is not `dense`.
    compiled: Callable | None = None
    # Whether the gradients to all inputs are timed too.
    backward: bool = False
    cotangent_shape: Callable = _pairwise_result_shape
    # For a result that must be exact: takes the inputs and the result, and returns the wrong fraction.
    mistakes: Callable | None = None
    # The implementations to time, of those that there are.
    wanted: tuple[str, ...] = ("lazyops", "fuse", *PEERS, "copy")

    @property
    def columns(self):
        return [column for column in self.wanted if getattr(self, column, True) is not None]

    def implementation(self, column):
        if column == "fuse":
            return lazyops.fuse(self.plain or self.dense)
        if column == "compile":
            return torch.compile(self.compiled or self.dense, dynamic=False)
        ours = {"lazyops": self.lazy, "fast": self._fast}
        return ours.get(column) or getattr(self, column)

    def make_inputs(self, device, scale):
        """The same ones in every process."""
        torch.manual_seed(0)
        with torch.device(device):
            return self.inputs(lambda length: max(int(length * scale), min(length, SHORTEST_SCALED_AXIS)))

    def _fast(self, *inputs):
        with lazyops.options(precision="fast"):
            return self.lazy(*inputs)


def row_chunks(x, elements_per_row, axis=0, fewest_rows=1):
    return x.split(max(CHUNK_ELEMENTS[x.device.type] // elements_per_row, fewest_rows), axis)


def in_row_chunks(function, elements_per_row, axis=0, fewest_rows=1):
    def chunked(x, y, *others):
        chunks = row_chunks(x, elements_per_row(y), axis, fewest_rows)
        return torch.cat([function(chunk, y, *others) for chunk in chunks], axis)

    return chunked


def product(description, sizes, formula, **fields):
    """`formula` takes operands of shapes (I, 1, K) and (1, J, K), lazy or dense."""
    i, j, k = sizes

    def dense(a, b):
        return formula(a[:, None], b[None])

    def lazy(a, b):
        return dense(LazyTensor(a), LazyTensor(b))

    return Workload(
        f"{description}, {i}×{j}×{k}",
        lambda scaled: (torch.randn(scaled(i), scaled(k)), torch.randn(scaled(j), scaled(k))),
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


def keops_max_plus(a, b):
    return max_plus_with_batch_axes(a, b, keops_tensor)


def max_plus_by_index(a, b):
    (i, k), j = a.shape, len(b)
    k_ = LazyTensor(torch.arange(k).view(1, 1, k, 1))
    return (LazyTensor(a.view(i, 1, k, 1)) + LazyTensor(b.view(1, j, 1, k))[k_]).max(dim=2).view(i, j)


def max_plus_then_sum(a, b):
    (i, k), j = a.shape, len(b)
    return (LazyTensor(a.view(i, 1, 1, k)) + LazyTensor(b.view(1, j, 1, k))).max(dim=3).sum(dim=2)


def weighted_sum(kernel, v):
    """torch.compile fuses a product and a sum, but stores the whole matrix for `@`."""
    return (kernel * v.mT).sum(-1, keepdim=True) if v.shape[-1] == 1 else kernel @ v


def kernel_sum(description, inputs, kernel, expanded=expanded_distances, **fields):
    """The inputs are x, y, v, and whatever `kernel` takes after the squared distances."""

    def through(distances):
        return lambda x, y, v, *parameters: kernel(distances(x, y), *parameters) @ v

    return Workload(
        description,
        inputs,
        through(lazy_distances),
        lambda x, y, v, *parameters: weighted_sum(kernel(dense_distances(x, y), *parameters), v),
        eager=in_row_chunks(through(expanded), point_count, axis=-2),
        keops=lambda x, y, v, *parameters: kernel(keops_distances(x, y), *parameters) @ v.contiguous(),
        plain=through(dense_distances),
        **fields,
    )


def _by_product(width, through):
    return through(product_distances) if width > WIDEST_DIFFERENCES else None


def point_count(points):
    return points.shape[:-1].numel()


def shape_text(rows, terms, width):
    return f"{rows:,}×{terms:,}, D={width}"


def tensor_text(shape, dtype=torch.float32):
    return "×".join(f"{size:,}" for size in shape) + f" {dtype_name(dtype)}" * (dtype != torch.float32)


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def gaussian(rows, terms, width, weights=torch.randn, backward=False, **fields):
    def inputs(scaled):
        return *data.unit(scaled(rows), scaled(terms), width)[:2], weights(scaled(terms), 1)

    def through(distances):
        return lambda x, y, v: weighted_sum((-distances(x, y)).exp(), v)

    description = f"Gaussian sum{' and gradients' * backward}, {shape_text(rows, terms, width)}"
    compiled = _by_product(width, through)
    return kernel_sum(
        description, inputs, lambda d2: (-d2).exp(), backward=backward, compiled=compiled, **fields
    )


def with_bandwidth(rows, terms, width, points, laplacian=False, backward=False, **fields):
    """The weights are positive, since the accuracy promise is weaker where terms cancel."""

    def inputs(scaled):
        x, y, bandwidth = points(scaled(rows), scaled(terms), width)
        return x, y, torch.rand(len(y), 1), bandwidth

    def kernel(d2, bandwidth):
        return (-(d2 / bandwidth).sqrt() if laplacian else -d2 / bandwidth).exp()

    name = f"{'Laplacian' if laplacian else 'Gaussian'} sum{' and gradients' * backward}"
    return kernel_sum(
        f"{name}, {shape_text(rows, terms, width)}", inputs, kernel, backward=backward, **fields
    )


def log_sum_exp(rows, terms, width, **fields):
    def through(distances):
        return lambda x, y, g: (g - 10 * distances(x, y)).logsumexp(1)

    def keops(x, y, g):
        return (keops_tensor(g[None, :, None]) - 10 * keops_distances(x, y)).logsumexp(1).flatten()

    return Workload(
        f"logsumexp(g - 10 d²), {shape_text(rows, terms, width)}",
        lambda scaled: (*data.unit(scaled(rows), scaled(terms), width)[:2], torch.randn(scaled(terms))),
        through(lazy_distances),
        through(dense_distances),
        eager=in_row_chunks(through(expanded_distances), len),
        keops=keops,
        compiled=_by_product(width, through),
        **fields,
    )


def search(name, sizes, reduce, keops_reduce, tree, points=data.normal, fewest_terms=1, **fields):
    """A reduction of the squared distances themselves."""
    rows, terms, width = sizes

    def through(distances):
        return lambda x, y: reduce(distances(x, y))

    return Workload(
        f"{name}, {shape_text(*sizes)}",
        lambda scaled: points(scaled(rows), max(scaled(terms), fewest_terms), width)[:2],
        through(lazy_distances),
        through(dense_distances),
        # Each chunk reads all of y, which must not outweigh its distances.
        eager=in_row_chunks(through(expanded_distances), len, fewest_rows=width),
        keops=lambda x, y: keops_reduce(keops_distances(x, y)),
        compiled=_by_product(width, through),
        tree=tree if width <= trees.MAX_WIDTH else None,
        **fields,
    )


def neighbours(*sizes, k=10, **fields):
    return search(
        f"{k:,} nearest neighbour{'s' * (k > 1)}",
        sizes,
        lambda d2: d2.topk(k, 1, largest=False).indices,
        lambda d2: d2.argKmin(k, dim=1),
        lambda x, y: trees.nearest(x, y, k),
        fewest_terms=k,
        mistakes=wrong_picks,
        **fields,
    )


def nearest(*sizes, **fields):
    return search(
        "argmin",
        sizes,
        lambda d2: d2.argmin(1),
        lambda d2: d2.argmin(dim=1).flatten(),
        lambda x, y: trees.nearest(x, y, 1).flatten(),
        mistakes=wrong_picks,
        **fields,
    )


def least_distance(*sizes, **fields):
    return search(
        "min",
        sizes,
        lambda d2: d2.amin(1),
        lambda d2: d2.min(dim=1).flatten(),
        lambda x, y: trees.least_distances(x, y, 1).flatten(),
        **fields,
    )
