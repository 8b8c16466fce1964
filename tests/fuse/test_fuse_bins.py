"""Histograms and medians of pairs under `fuse`, spelled as real projects spell them."""

import math

import pytest
import torch

import lazyops
from lazyops import UnsupportedOperationError
from tests.oracle import assert_same


def pair_histogram(x, v):
    return torch.histc(torch.cdist(x, x).detach(), 50, 0, 1.8)


def weighted_histogram(x, v):
    d = torch.cdist(x, x).flatten()
    return x.new_zeros(50).index_add(0, (d * 25).long(), d)


def median_bandwidth(x, v):
    d = torch.cdist(x, x)
    return (-((d / d.median().detach()) ** 2)).exp().mean()


def radial_distribution(x, v, box=1.0, cutoff=0.3, bins=30):
    r = x[:, None] - x[None]
    r = r - box * torch.round(r / box)
    d = r.norm(dim=-1).masked_fill(torch.eye(len(x), dtype=torch.bool), math.inf)
    counts = torch.histc(d, bins=bins, min=0, max=cutoff)
    edges = torch.linspace(0, cutoff, bins + 1, dtype=x.dtype)
    return counts / (4 / 3 * math.pi * edges.pow(3).diff() * len(x) ** 2 / box**3)


def variogram(x, v, lags=12):
    lag = (torch.cdist(x, x) / 0.1).long().clamp(max=lags - 1).view(-1)
    halves = 0.5 * (v[:, None] - v).square().view(-1)
    return torch.zeros(lags, dtype=v.dtype).scatter_reduce_(0, lag, halves, "mean", include_self=False)


def histogram_loss(x, v, steps=21):
    """Ustinova and Lempitsky's: each similarity is shared between its two nearest nodes."""
    e = torch.nn.functional.normalize(x - 0.5, dim=1)
    place = ((e @ e.T).clamp(-0.999, 0.999).flatten() + 1) * ((steps - 1) / 2)
    low, same = place.detach().floor().long(), ((v > 0)[:, None] == (v > 0)).flatten()
    share, densities = place - low, []
    for kept in (same, ~same):
        density = x.new_zeros(steps)
        density.index_add_(0, low, (1 - share) * kept)
        density.index_add_(0, low + 1, share * kept)
        densities.append(density / kept.sum())
    return (densities[1] * densities[0].cumsum(0)).sum()


def two_point_correlation(x, v):
    edges, randoms = torch.logspace(-2, -0.3, 11, dtype=x.dtype), (x * 7.3) % 1

    def pair_counts(a, b):
        shell = torch.bucketize(torch.cdist(a, b).reshape(-1), edges)
        return torch.bincount(shell, minlength=len(edges) + 1)[1:-1]

    dd, dr, rr = pair_counts(x, x), pair_counts(x, randoms), pair_counts(randoms, randoms)
    return (dd - 2 * dr + rr) / rr.clamp(min=1)


def mmd(x, v):
    n, z = len(x) // 2, torch.cat([x[::2], x[1::2] + v[1::2, None] / 8])
    d2 = ((z[:, None] - z[None]) ** 2).sum(-1)
    k = torch.exp(-d2 / (2 * torch.median(d2) / math.log(len(z))))
    return k[:n, :n].mean() + k[n:, n:].mean() - 2 * k[:n, n:].mean()


def recurrence_rate(x, v):
    d = torch.cdist(x, x + v[:, None])
    low, high = torch.quantile(d, torch.tensor([0.1, 0.7], dtype=x.dtype))
    return ((d > low) & (d < high)).sum(1) * (high - d.flatten().kthvalue(len(x) * 20).values)


def density_of_the_range(x, v):
    d = torch.cdist(x, x + 1).detach()
    hist, edges = torch.histogram(d, bins=9, weight=(v[:, None] * v).abs().detach(), density=True)
    return torch.cat([hist, edges, torch.histc(d, 5, 0, d.max())])


def descriptors(x, v):
    """A histogram for each point."""
    d = torch.cdist(x, x)
    return x.new_zeros(len(x), 8).scatter_add_(1, (d * 4).long(), v.expand_as(d) * (-d).exp())


SPELLINGS = [pair_histogram, weighted_histogram, median_bandwidth]
OTHERS = [
    *(radial_distribution, variogram, histogram_loss, two_point_correlation, mmd),
    *(recurrence_rate, density_of_the_range, descriptors),
]


def check(function, calls=1):
    fused = lazyops.fuse(function)
    for _ in range(calls):
        tensors = [each.double().requires_grad_() for each in (torch.rand(136, 3), torch.randn(136))]
        results = []
        for value in (fused(*tensors), function(*tensors)):
            results.append([value])
            if value.requires_grad:
                results[-1] += torch.autograd.grad(value.sin().sum(), tensors, materialize_grads=True)
        torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("function", SPELLINGS)
def test_on_every_backend(target, function):
    check(function)


@pytest.mark.parametrize("function", OTHERS)
def test_other_formulas(any_backend, function):
    check(function, calls=2)


@pytest.mark.parametrize("function", [*SPELLINGS, *OTHERS])
def test_no_pair_is_stored_or_divided_for(programs, function):
    n = 50_000
    value = lazyops.fuse(function)(torch.rand(n, 3, requires_grad=True), torch.rand(n, requires_grad=True))
    if value.requires_grad:
        value.sum().backward()
    buffers = [x for program in programs for x in (*program.temporaries(), *program.outputs)]
    assert max(math.prod(each.shape) for each in buffers) < 2**24
    assert max(x.extent for program in programs for task in program.tasks for x in task.axes) <= 2**16


def test_a_long_function_counts_the_pairs_twice_for_a_median(programs):
    def annealed(x):
        d = torch.cdist(x, x)
        scale, f = d.median(), x[:, 0]
        for _ in range(6):
            f = (f - d / scale).logsumexp(1)
        return f

    lazyops.fuse(annealed)(torch.rand(3000, 3, requires_grad=True))
    pairwise = [x for each in programs for x in each.tasks if sum(y.extent == 3000 for y in x.axes) == 2]
    assert len(programs) > 1 and len(pairwise) == 2


def test_writes_reach_a_real_table_and_its_gradient(any_backend):
    def accumulate(tables, x):
        d = torch.cdist(x, x).flatten()
        before = tables * 2
        result = tables[1].index_add_(0, (d * 4).long(), d)
        tables[0].index_put_(((d * 4).long(),), -d, accumulate=True)
        return before, result

    x, table, results = torch.rand(136, 3).double().requires_grad_(), torch.rand(2, 8).double(), []
    for function in (lazyops.fuse(accumulate), accumulate):
        before, row = function(tables := table.clone(), x)
        assert row.data_ptr() == tables[1].data_ptr()
        results.append([before, tables, *torch.autograd.grad(tables.sin().sum(), x)])
    torch.testing.assert_close(*results)


def test_small_operands_stay_with_torch(any_backend):
    def small(x):
        k = torch.bucketize(x * 2, x[:3].sort().values)
        return torch.zeros(4).index_add_(0, k, x) + k.bincount(minlength=4) + (x * 2).median() + x.histc(4)

    x = torch.rand(500)
    assert_same(lazyops.fuse(small)(x), small(x))
    assert "scatter" not in lazyops.fuse(small).explain(x)


def test_a_pairwise_table_without_separate_rows_is_refused(any_backend):
    def into_pairs(x):
        d = torch.cdist(x, x)
        return d.index_put((d.long(), (2 * d).long()), d, accumulate=True).sum()

    with pytest.raises(UnsupportedOperationError, match=r"index_put cannot be fused.*the whole table"):
        lazyops.fuse(into_pairs)(torch.rand(6000, 3))


def test_the_function_can_catch_an_index_out_of_range(any_backend):
    def guarded(x):
        d = torch.cdist(x, x).flatten()
        try:
            return torch.zeros(2).index_add_(0, (d * 9).long(), d)
        except IndexError:
            return -x.sum()

    assert lazyops.fuse(guarded)(torch.rand(136, 3)) < 0
