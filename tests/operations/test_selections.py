"""Selections by a mask or a triangle of indices, against plain float64 torch."""

import math
import pickle
import random
import warnings

import pytest
import torch
import torch.nn.functional as F

import lazyops
from lazyops import LazyTensor
from lazyops._evaluation.evaluate import listeners
from lazyops._evaluation.plans import plan_for
from lazyops._selections import listings
from lazyops._selections.rewriting import listings_under
from tests import thresholds
from tests.oracle import assert_same, evaluated

N = 132  # with fewer, a fused function leaves the pairs to torch

pytestmark = [
    pytest.mark.usefixtures("any_backend", "lazy_selections"),
    pytest.mark.filterwarnings("error::lazyops.LargeResultWarning"),
]


@pytest.fixture
def lazy_selections(monkeypatch):
    thresholds.apply(monkeypatch, "lazy_selections")


def points(n=N):
    return torch.randn(n, 3, dtype=torch.double), torch.tensor(0.7, dtype=torch.double)


def with_gradients(function, inputs):
    inputs = [x.clone().requires_grad_() if x.is_floating_point() else x for x in inputs]
    result = evaluated(function(*inputs))
    if not result.requires_grad:
        return (result,)
    weights = torch.linspace(1, 2, result.numel(), dtype=result.dtype).view(result.shape)
    wanted = [x for x in inputs if x.requires_grad]
    return result, *torch.autograd.grad(result, wanted, weights, materialize_grads=True)


def assert_as_plain(function, *inputs, ours=None):
    actual = with_gradients(ours or lazyops.fuse(function), inputs)
    torch.testing.assert_close(actual, with_gradients(function, inputs), rtol=1e-10, atol=1e-10)


def distances(x):
    return torch.linalg.vector_norm(x[:, None] - x, dim=2)


def others(x):
    return ~torch.eye(len(x), dtype=torch.bool)


def rows(x):
    return (x @ x.T)[others(x)].view(len(x), -1)


def far(x):
    d = distances(x)
    return d[d > 1]


def off_diagonal(s):
    return s.flatten()[:-1].view(len(s) - 1, len(s) + 1)[:, 1:]


def written_through_views(x, t):
    s = x @ x.T
    s.flatten()[1:].view(len(s) - 1, len(s) + 1)[:, :-1].mul_(t)
    return s.logsumexp(1) + off_diagonal(s).sum()


def simclr(x, t):
    n = len(x)
    labels = torch.cat([torch.arange(n // 2)] * 2)
    same = (labels[None] == labels[:, None]).float()[others(x)].view(n, -1).bool()
    logits = torch.cat([rows(x)[same].view(n, -1), rows(x)[~same].view(n, -1)], 1)
    return F.cross_entropy(logits / t, torch.zeros(n, dtype=torch.long))


def coulomb(x, t):
    i, j = torch.triu_indices(len(x), len(x), 1)
    return (x[i, 0] * x[j, 0] / (x[i] - x[j]).norm(dim=1) ** t).sum()


def cut_off(x, t):
    pairs = torch.tril_indices(len(x), len(x), -1)
    r = x[pairs[0]] - x[pairs[1]]
    is_near = r.norm(dim=1) < 2.5
    return (r[is_near] / r[is_near].norm(dim=1, keepdim=True) * t).sum(0)


def listed(x, t):
    i, j = torch.where(distances(x) > 1)
    return (t / (x[i] - x[j]).square().sum(1)).mean()


def square_form(x, t):
    i, j = torch.triu_indices(len(x), len(x), 1)
    matrix = x @ x.T
    matrix[j, i] = torch.pdist(x).log() * t
    return matrix @ x


def written_back(x, t):
    d = distances(x) * 1
    d[d > 1] = (d[d > 1] - 1).log() * t
    return d.sum(1)


def products_of_combinations(x, t):
    a, b = torch.combinations(x[:, 0], 2).unbind(1)
    return ((a - b).abs().log() * t).sum()


def gaps(x):
    z = torch.complex(x[:, 0], x[:, 1])
    return z[:, None] - z


REDUCED = {
    "complex quotients": lambda x, t: torch.view_as_real((t / gaps(x)[others(x)] ** 2).mean()),
    "complex rows": lambda x, t: (t / gaps(x)[others(x)].view(len(x), -1)).sum(1).abs(),
    "complex logarithms": lambda x, t: (gaps(x)[gaps(x).real > 0].log() * t).imag.square().sum(),
    "a complex part": lambda x, t: (s := (gaps(x) * t).imag)[s > 0].log().sum(),
    "sum": lambda x, t: far(x).sum(),
    "logarithms": lambda x, t: (distances(x)[distances(x) > 0].log() / t).sum(),
    "shared logarithms": lambda x, t: (y := (far(x) - 1).log() * t).mean() + (y * y).sum() + y.amax(),
    "prod": lambda x, t: (1 + far(x) / 1e4).prod(),
    "std": lambda x, t: (far(x) - 1).sqrt().std(),
    "norm": lambda x, t: (t / far(x)).norm(3),
    "logsumexp": lambda x, t: (far(x) / t).logsumexp(0),
    "softmax": lambda x, t: (far(x).softmax(0) * far(x)).sum(),
    "extremes": lambda x, t: torch.stack([far(x).min(), far(x).max(), far(x).min(0).values]),
    "positions": lambda x, t: torch.stack([far(x).argmin(), far(x).argmax(), (far(x) < 0).int().argmax()]),
    "flags": lambda x, t: torch.stack([(far(x) > 1).all(), (far(x) < 1).any()]),
    "topk": lambda x, t: (x[:, :1] * x[:, 1])[distances(x) > 1].topk(5, largest=False).values,
    "a few": lambda x, t: far(x)[0] + far(x)[-3:] + far(x)[torch.tensor([7, -200, 999])],
    "two sources": lambda x, t: F.mse_loss((x @ x.T)[distances(x) > 1], far(x)),
    "like": lambda x, t: F.binary_cross_entropy_with_logits(far(x), torch.ones_like(far(x))),
    "a range": lambda x, t: far(x) @ torch.arange(len(far(x)), dtype=x.dtype).sin(),
    "features": lambda x, t: ((far(x)[:, None] - 1).log() * x[0]).tanh().sum(1).mean(),
    "vectors": lambda x, t: ((x[:, None] - x)[others(x)] @ x[:5].T).square().amax(0),
    "batched": lambda x, t: (x.T[:, :, None] * x.T[:, None])[:, distances(x) > 1].exp().mean(1),
    "table": lambda x, t: x[:, 0][((far(x) - 1) * 3).long()].sum() + x[:4, 0][(4 / far(x)).long()].sum(),
    "division": lambda x, t: (100 // far(x).long()).sum(),
    "nested": lambda x, t: (far(x)[far(x) < 3] - 1).log().mean(),
    "joined": lambda x, t: torch.cat([far(x), x[:, 0], torch.pdist(x)]).logsumexp(0),
    "above the mean": lambda x, t: (x @ x.T)[distances(x) > far(x).mean()].mean(),
    "flattened": lambda x, t: (x @ x.T).flatten()[others(x).flatten()].view(len(x), -1).amax(1),
    "flattened first": lambda x, t: (d := distances(x).flatten() * t)[d > 1].log().mean(),
    "masked_select": lambda x, t: torch.masked_select(x[:, 0], distances(x) > 1).square().mean(),
    "one side": lambda x, t: x[torch.triu_indices(len(x), len(x), 1)[0], 0].sub(x[-1, 0]).abs().log().sum(),
    "rows": lambda x, t: (rows(x) / t).logsumexp(1),
    "rows transposed": lambda x, t: rows(x).T[:, 3:40:2].var(0),
    "rows weighted": lambda x, t: rows(x).softmax(1) @ x[1:],
    "rows flattened": lambda x, t: rows(x).mul(x[:, :1]).flatten().exp().mean(),
    "fewer in a row": lambda x, t: (
        (x @ x.T)[others(x) & others(x).flip(1)].view(len(x), -1).cumsum(1) @ x[2:]
    ),
    "rows picked": lambda x, t: F.cross_entropy(rows(x) / t, torch.arange(len(x)) * 7 % (len(x) - 1)),
    "rows' winners": lambda x, t: rows(x).argmax(1),
    "rows' topk": lambda x, t: rows(x).topk(3).values,
    "uneven rows": lambda x, t: ((x @ x.T)[others(x)].view(len(x) - 1, -1) * t).exp().mean(),
    "rows sorted": lambda x, t: rows(x).sort(1).values[:, len(x) // 2],
    "rows' best places": lambda x, t: rows(x).topk(3).indices,
    "rows' columns": lambda x, t: rows(x).cumsum(1)[:, 1:].mean(0),
    "rows across": lambda x, t: (rows(x)[1:] * rows(x)[:-1].T).sum(1),
    "each sorted": lambda x, t: (x[:, None] - x)[distances(x) > 1].sort(1).values.exp().mean(0),
    "by views": lambda x, t: off_diagonal(x @ x.T * t).flatten().pow_(2).sum() + off_diagonal(x @ x.T).amax(),
    "rows by views": lambda x, t: off_diagonal(x @ x.T).reshape(len(x), -1).logsumexp(1),
    "views' own rows": lambda x, t: off_diagonal(x @ x.T).sum(1),
    "pdist": lambda x, t: torch.pdist(x).square().mul(-t).exp().mean().log(),
    "pdist's orders": lambda x, t: F.pdist(x, 1).std() + F.pdist(x, math.inf).min() + F.pdist(x, 3).mean(),
    "pdist and a mask": lambda x, t: (torch.pdist(x) * (x @ x.T)[others(x).triu()]).sum(),
    "two pdists": lambda x, t: (torch.pdist(x) / torch.pdist(x[:, :2]) - t).square().sum(),
    "pdist's running sum": lambda x, t: torch.pdist(x).cumsum(0)[::997],
    **{
        f.__name__: f
        for f in (simclr, coulomb, cut_off, listed, square_form, written_back, written_through_views)
    },
    "combinations": products_of_combinations,
}
RETURNED = {
    "selection": lambda x, t: far(x) * t,
    "rows": lambda x, t: rows(x),
    "slice": lambda x, t: far(x)[5::2],
    "uneven rows": lambda x, t: (x @ x.T)[others(x)].view(len(x) - 1, -1) * t,
    "pdist": lambda x, t: torch.pdist(x),
    "triangle": lambda x, t: torch.triu_indices(len(x), len(x) + 5, 2, dtype=torch.int32),
    "positions": lambda x, t: torch.stack((distances(x) > 1).nonzero(as_tuple=True)),
    "combinations": lambda x, t: torch.combinations(x[:, 0], 2, with_replacement=True),
}
STORED = {
    "in torch": lambda x, t: far(x).detach().unique().sum(),
    "a scan": lambda x, t: far(x).cumsum(0).mean(),
    "uneven rows": lambda x, t: (x @ x.T)[others(x)].view(len(x) - 1, -1).amax(1),
    "two masks": lambda x, t: ((x @ x.T)[others(x).triu()] * (x @ x.T)[others(x).tril()]).sum(),
    "pdist in torch": lambda x, t: torch.pdist(x).detach().unique().sum(),
}


@pytest.mark.parametrize("name", REDUCED)
def test_a_reduced_selection_is_not_stored(name):
    assert_as_plain(REDUCED[name], *points())


@pytest.mark.parametrize("name", ["logarithms", "rows", "pdist", "simclr"])
def test_on_every_backend(target, name):
    assert_as_plain(REDUCED[name], *points())


@pytest.mark.parametrize("name", RETURNED)
def test_a_returned_selection_gives_no_warning(name):
    assert_as_plain(RETURNED[name], *points())


@pytest.mark.parametrize("name", STORED)
def test_any_other_use_warns_with_the_line(name):
    with pytest.warns(lazyops.LargeResultWarning, match="this selection of") as caught:
        assert_as_plain(STORED[name], *points(200))
    assert {each.filename for each in caught} == {__file__}


STEPS = [
    lambda s, m: s.abs().add(0.1).log(),
    lambda s, m: s - s.mean(),
    lambda s, m: s * torch.arange(s.shape[-1]).cos(),
    lambda s, m: s.unsqueeze(0).expand(2, *s.shape),
    lambda s, m: torch.stack([s, s.sin()], -1),
    lambda s, m: s.transpose(0, -1),
    lambda s, m: s.flatten(),
    lambda s, m: s.reshape(m, -1) if s.numel() % m == 0 else s,
    lambda s, m: s.reshape(-1, 2) if s.numel() % 2 == 0 else s,
    lambda s, m: s.flip(0),
    lambda s, m: s[1:] if len(s) > 1 else s,
    lambda s, m: s[torch.tensor([0, -1, 0])],
    lambda s, m: s.softmax(-1),
    lambda s, m: torch.cumsum(s, 0) if isinstance(s, torch.Tensor) else s.cumsum(0, lazy=True),
    lambda s, m: s.sum(0, True) if isinstance(s, torch.Tensor) else s.sum(0, True, lazy=True),
    lambda s, m: torch.cat([s, s * 2], -1),
    lambda s, m: s[s > -0.123],
]
ENDS = [torch.sum, torch.mean, torch.amax, torch.logsumexp, torch.argmin, torch.linalg.vector_norm]


@pytest.mark.parametrize("seed", range(60))
def test_random_uses_of_a_lazy_tensor(seed):
    choose = random.Random(seed).choice
    n, m = choose([(18, 40), (40, 35), (36, 36)])
    before, after = choose([((), ()), ((2,), ()), ((), (3,))])
    steps, end, dim = [choose(STEPS) for _ in range(choose([1, 2, 3, 4]))], choose(ENDS), choose([0, -1])
    shifts = torch.randint(m, (n, 1))
    kept = choose([lambda i: (i + shifts) % m > 4, lambda i: i > shifts])

    def formula(wrap, a, b):
        s = (wrap(a) * b).sin()[(*[slice(None)] * len(before), kept(wrap(torch.arange(m))))]
        for step in steps:
            s = step(s, n)
        return end(s, dim=dim)

    a, b = torch.randn(*before, n, 1, *after).double(), torch.randn(m, *after).double()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lazyops.LargeResultWarning)
        assert_as_plain(
            lambda a, b: formula(torch.clone, a, b), a, b, ours=lambda a, b: formula(LazyTensor, a, b)
        )


@pytest.mark.parametrize("seed", range(16))
def test_triangles_of_any_shape(seed):
    choose = random.Random(seed)
    n, m, offset = choose.randint(1, 12), choose.randint(1, 12), choose.randint(-13, 13) // (1 + seed % 3)
    indices = (torch.triu_indices, torch.tril_indices)[seed % 2]

    def weighted():
        i, j = indices(n, m, offset)
        return ((i * 100 + j) * torch.arange(len(i))).sum()

    assert_same(lazyops.fuse(lambda: indices(n, m, offset))(), indices(n, m, offset))
    assert_same(lazyops.fuse(weighted)(), weighted())


def test_the_ends_of_rows_in_a_huge_triangle():
    n, row = 10**8, torch.tensor([1, 12_345_678, 99_999_998])
    starts = row * (2 * n - row - 1) // 2
    found = lazyops.fuse(lambda k: torch.triu_indices(n, n, 1)[:, k])
    assert_same(found(starts), torch.stack([row, row + 1]))
    assert_same(found(starts - 1), torch.stack([row - 1, torch.full_like(row, n - 1)]))


def test_points_that_are_left_out_may_be_nan():
    def loss(x, t, is_valid):
        both = is_valid[:, None] & is_valid
        i, j = torch.where(both & others(x))
        gaps = (x[:, None] - x)[both]
        return (x[i] - x[j]).norm(dim=1).sum() + (gaps * t).square().sum(1).mean() + (x[i, 0] * t).sum()

    x, t = points()
    x[::7] = math.nan
    assert_as_plain(loss, x, t, x[:, 0].isfinite())


def test_second_and_forward_derivatives():
    def energy(x, t):
        return ((far(x) - 1).log() * t).square().mean().log()

    def derivatives(function, x, t):
        tangent = torch.func.jvp(function, (x, t), (x.cos(), t))[1]
        x, t = x.clone().requires_grad_(), t.clone().requires_grad_()
        (slope,) = torch.autograd.grad(function(x, t), x, create_graph=True)
        return tangent, torch.autograd.grad(slope.square().sum(), (x, t))

    def plain(x, t):  # whose diagonal has a finite second derivative
        squares = (x[:, None] - x).square().sum(2)
        return ((squares[squares > 1].sqrt() - 1).log() * t).square().mean().log()

    inputs = points()
    torch.testing.assert_close(derivatives(lazyops.fuse(energy), *inputs), derivatives(plain, *inputs))


def test_only_a_mask_without_data_lets_a_call_skip_its_body():
    def counted(x):
        return (x @ x.T)[x[:, :1] > x[:, 1]].mean()

    def fixed(x):
        return (x @ x.T)[~torch.eye(len(x), dtype=torch.bool)].view(len(x), -1).logsumexp(1)

    for function in (counted, fixed):
        fused = lazyops.fuse(function)
        for _ in range(4):
            x = points()[0]
            torch.testing.assert_close(fused(x), function(x))
        assert len(fused._replays._known) == (function is fixed)


def test_another_count_needs_no_plan():
    mean = lazyops.fuse(lambda x: far(x).mean())
    mean(points()[0])
    plans = plan_for.cache_info().misses
    mean(points()[0])
    assert plan_for.cache_info().misses == plans


def test_a_lazy_tensor_keeps_its_mask_and_follows_its_source():
    x = torch.randn(N).double()
    gaps = LazyTensor(x)[:, None] - x
    mask, selection = x[:, None] > x, gaps[gaps > 0]
    x.copy_(torch.randn(N))
    expected = (x[:, None] - x)[mask]
    for each in (selection, pickle.loads(pickle.dumps(selection))):
        torch.testing.assert_close((each.mean(), each.materialize()), (expected.mean(), expected))


def test_a_write_after_the_selection_does_not_reach_it():
    def function(x):
        keys = x[:, 0].detach().clone()
        keys.numpy()
        selection = (x @ x.T)[keys[:, None] > keys]
        keys.neg_()
        return selection.sum() + (x @ x.T)[keys[:, None] > keys].square().sum()

    assert_as_plain(function, points()[0])


def test_a_sparse_mask_is_listed_in_one_program(monkeypatch):
    thresholds.force(listings.Limits, sparse_share=0.25)
    x = points()[0]
    d, evaluations = LazyTensor(x)[:, None].dist(x), []
    token = listeners.set((lambda: evaluations.append(1),))
    near = d[d < 0.5]
    listeners.reset(token)
    assert len(evaluations) == 1 and not listings_under([near._node])
    torch.testing.assert_close(near.materialize(), distances(x)[distances(x) < 0.5])


def test_a_stored_mask():
    assert_as_plain(lambda x, mask: (x @ x.T)[mask].exp().mean(), points()[0], torch.rand(N, N) < 0.7)


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: (x @ x.T)[others(x)[1:]], IndexError, "does not match shape"),
        (lambda x: far(x)[torch.tensor([10**6])].sum(), IndexError, "out of range"),
        (lambda x: x[:9][torch.triu_indices(N, N)[0]].sum(), IndexError, "out of range"),
        (lambda x: (x @ x.T).masked_select(x @ x.T), lazyops.DTypeError, "must be bool"),
        (lambda x: torch.pdist(x[:, 0]), RuntimeError, "pdist"),
        (lambda x: torch.pdist(x, -1), RuntimeError, "pdist"),
    ],
)
def test_mistakes(function, error, words):
    with pytest.raises(error, match=words):
        lazyops.fuse(function)(points()[0])
