"""Fused functions, LazyTensor's operations and the libraries go whole through the tracers, at any size."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import lazyops
from lazyops import LazyTensor
from tests.tracing.tracers import (
    OTHER_TRACERS,
    TRACERS,
    assert_same,
    exported,
    formulas_in,
    graph_of_compiled,
    points,
)

pytestmark = [pytest.mark.usefixtures("any_backend"), pytest.mark.filterwarnings("ignore")]

State = collections.namedtuple("State", "decay value")


def gaps(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


fused_gaps = lazyops.fuse(gaps)


def lazy_gaps(x, y):
    return LazyTensor(x)[:, None].sqdist(y)


@torch.library.custom_op("lazyops_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda ctx, gradient: gradient * 2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


def first_rows(x, count):
    return (gaps(x, x) * (torch.arange(x.shape[0]) < count)).sum() / count


def written(x, y):
    scores = x @ x.T
    scores.fill_diagonal_(-9)
    scores[:, 0] += y.sum()
    scores.mul_(0.5)
    return scores.logsumexp(1)


def around_a_custom_operator(x, y):
    weights = (-gaps(x, y)).exp()
    totals = doubled(weights.sum(1))
    return (weights / totals[:, None]).sum(0), totals


def with_a_constant_part(x, y):
    with torch.no_grad():
        scale = gaps(x, y).mean()
    return (gaps(x, x) / scale).tanh().sum(1), gaps(x, y).detach().amin(1)


def affine(first, second):
    return State(first.decay * second.decay, second.decay * first.value + second.value)


def recurrence(scan):
    def function(x, y):
        shift = y.mean(0)
        states = scan(lambda a, b: affine(a, b), State(x.sigmoid(), x + shift), 0).value
        return states, scan(lambda a, b: a + b + shift, x, 0)

    return function


def scan_by_loop(combine, xs, dim):
    if isinstance(xs, torch.Tensor):
        return scan_by_loop(lambda a, b: State(combine(a[0], b[0]), a[1]), State(xs, xs), dim)[0]
    states = [State(*(x[0] for x in xs))]
    for step in range(1, len(xs[0])):
        states.append(combine(states[-1], State(*(x[step] for x in xs))))
    return State(*map(torch.stack, zip(*states, strict=True)))


DENSE = {
    "lengths as numbers": lambda x, y: (gaps(x, y) / x.shape[0] ** 0.5)[: x.shape[0] // 2, 1:].sum(0),
    "lengths as shapes": lambda x, y: (gaps(x, y).reshape(-1) * torch.arange(x.size(0) * y.size(0))).mean(),
    "several results": lambda x, y: (*torch.cdist(x, y).topk(3, largest=False), gaps(x, y).max(0).values),
    "views as results": lambda x, y: (x.T, (near := gaps(x, y).softmax(1) @ y)[:, 1], near.T, y),
    "a diagonal": lambda x, y: (x @ x.T).softmax(1).diagonal(),
    "a loss": lambda x, y: F.cross_entropy(F.linear(x, y), (x[:, 0] > 0).long(), label_smoothing=0.1),
    "einsum": lambda x, y: torch.einsum("ij,jk->ki", torch.einsum("id,jd->ij", x, y).sigmoid(), y),
    "torch's attention": lambda x, y: F.scaled_dot_product_attention(x[None], y[None], y[None]),
    "a selection": lambda x, y: (pairs := gaps(x, y))[pairs < 2].mean(),
    "a count": lambda x, y: (gaps(x, y) < 1).nonzero(),
    "complex numbers": lambda x, y: torch.exp(1j * (x @ y.T)).sum(1),
    "constants": lambda x, y: (gaps(x * torch.tensor([1.0, 2.0, 3.0]), y)[:, [0, 2]]).sum(0),
    "a loop": lambda x, y: sum((gaps(x, y) * -k).exp().sum(1) for k in range(3)),
    "conversions": lambda x, y: gaps(x.to("cpu", torch.float64), y.double()).type_as(x).sum(1),
    "writes": written,
    "no_grad": with_a_constant_part,
    "a custom operator": around_a_custom_operator,
    "a checkpoint": lambda x, y: checkpoint(gaps, x.sin(), y, use_reentrant=False).sum(1) * x[:, 0],
}
gaussian = lazyops.kernels.Gaussian(2.0)
CALLS = {
    **{name: (lazyops.fuse(dense), dense) for name, dense in DENSE.items()},
    "a nested call": (lazyops.fuse(lambda x, y: fused_gaps(x, y).amax(1)), lambda x, y: gaps(x, y).amax(1)),
    "max-plus": (
        lambda x, y: (LazyTensor(x)[:, None, :] + LazyTensor(y)[None, :, :]).max(dim=2),
        lambda x, y: (x[:, None] + y).amax(2),
    ),
    "a length of another tensor": (
        lambda x, y: lazyops.fuse(first_rows)(x, y.shape[0] // 4) + LazyTensor(x).sum(0) / y.shape[0],
        lambda x, y: first_rows(x, y.shape[0] // 4) + x.sum(0) / y.shape[0],
    ),
    "a square product": (
        lambda x, y: (LazyTensor(x)[:, :1] - x[:, 1]) @ (x @ x.T),
        lambda x, y: (x[:, :1] - x[:, 1]) @ (x @ x.T),
    ),
    "a tensor first": (
        lambda x, y: x.T @ (x[:, :1] - lazy_gaps(x, y)),
        lambda x, y: x.T @ (x[:, :1] - gaps(x, y)),
    ),
    "a tensor as subscript": (
        lambda x, y: lazy_gaps(y, x)[(x[:, 0] > 0).long()].sum(1),
        lambda x, y: gaps(y, x)[(x[:, 0] > 0).long()].sum(1),
    ),
    "torch's functions": (
        lambda x, y: torch.sum(F.softmax(torch.exp(-lazy_gaps(x, y)), 0) * y[:, 0], 1),
        lambda x, y: torch.sum(F.softmax(torch.exp(-gaps(x, y)), 0) * y[:, 0], 1),
    ),
    "lazy parts": (
        lambda x, y: lazy_gaps(x, y).topk(3, lazy=True).values.sum(1),
        lambda x, y: gaps(x, y).topk(3).values.sum(1),
    ),
    "a lazy shape": (
        lambda x, y: ((pairs := lazy_gaps(x, y)) / pairs.shape[1]).T.logsumexp(axis=1, keepdims=True),
        lambda x, y: (gaps(x, y) / len(y)).T.logsumexp(1, True),
    ),
    "arange and cat": (
        lambda x, y: lazyops.where(
            lazyops.arange(x.size(0) + y.size(0)) > 2, lazyops.cat([lazy_gaps(x, y), lazy_gaps(x, x)], 1), 0.0
        ).sum(1),
        lambda x, y: gaps(x, torch.cat([y, x])[3:]).sum(1),
    ),
    "lazy in a fused function": (
        lazyops.fuse(lambda x, y: lazy_gaps(x * 2, y).min(1) + 1),
        lambda x, y: gaps(x * 2, y).amin(1) + 1,
    ),
    "a scan": (recurrence(lazyops.associative_scan), recurrence(scan_by_loop)),
    "a fused scan": (lazyops.fuse(recurrence(lazyops.associative_scan)), recurrence(scan_by_loop)),
    "linalg": (
        lambda x, y: lazyops.linalg.matmul(x, lazyops.linalg.matrix_exp(y[:3])),
        lambda x, y: x @ y[:3].matrix_exp(),
    ),
    "a kernel": (
        lambda x, y: (gaussian.mmv(x, y, y), gaussian.dmmv(x, y, y[:, 0], x[:, 0])),
        lambda x, y: ((k := (gaps(x, y) / -8).exp()) @ y, k.T @ (k @ y[:, 0] + x[:, 0])),
    ),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_call_follows_the_sizes(tracer, name):
    ours, dense = CALLS[name]
    assert_same(TRACERS[tracer](ours), dense)


@pytest.mark.parametrize("name", ["a loss", "a square product", "torch's functions", "a fused scan"])
@pytest.mark.parametrize("tracer", OTHER_TRACERS)
def test_the_other_tracers(tracer, name):
    ours, dense = CALLS[name]
    assert_same(OTHER_TRACERS[tracer](ours), dense)


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"max-plus", "a square product"}))
@pytest.mark.parametrize("tracer", TRACERS)
def test_the_tracer_sees_no_pairs(tracer, name):
    graph = (graph_of_compiled if tracer == "compile" else lambda x: exported(x).graph)(CALLS[name][0])
    shapes = [x.shape for node in graph.nodes if isinstance(x := node.meta.get("val"), torch.Tensor)]
    assert formulas_in(graph)
    assert all(sum(isinstance(size, torch.SymInt) for size in shape) < 2 for shape in shapes)


@pytest.mark.parametrize(
    "name", ["a loss", "several results", "complex numbers", "lazy parts", "a fused scan"]
)
def test_opcheck(name):
    (node, *_) = formulas_in((program := exported(CALLS[name][0])).graph)

    class Catching(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target is node.target:
                tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in args[1]]
                checked.append(torch.library.opcheck(target, (args[0], tensors, *args[2:])))
            return super().call_function(target, args, kwargs)

    checked = []
    Catching(program.graph_module).run(*points(20, 30))
    assert checked and all(set(each.values()) == {"SUCCESS"} for each in checked)


def test_a_custom_function_keeps_its_gradient():
    def dense(x, y):
        return Reversed.apply(gaps(x, y).sum(1)).sin()

    assert_same(TRACERS["compile"](lazyops.fuse(dense)), dense)
