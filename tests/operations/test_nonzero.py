"""`nonzero` against torch's on the dense mask."""

import math
import random
import warnings

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from tests import thresholds
from tests.oracle import assert_same


@pytest.fixture
def short_parts(monkeypatch, low_thresholds):
    thresholds.apply(monkeypatch, "short_parts")


def on_grid(*shape):
    return torch.randint(0, 4, shape).float()


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_strides_and_densities(target, short_parts, seed):
    choose = random.Random(seed).choice
    shape = [*(choose([1, 2, 3, 5]) for _ in range(seed % 4)), choose([1, 2, 17, 127, 128, 257, 513, 1100])]
    x = torch.rand(shape) < choose([0, 0.002, 0.5, 1])
    x = choose([x, x.permute(*reversed(range(x.ndim))), x[..., 1::2], x[:1].expand(shape)])
    assert_same(LazyTensor(x).nonzero(), x.nonzero())


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int32, torch.int64, torch.half, torch.bfloat16, torch.double]
)
def test_dtypes(target, dtype):
    values = (
        [0.0, -0.0, math.nan, math.inf, torch.finfo(dtype).tiny / 4, -1]
        if dtype.is_floating_point
        else [0, 128, 0, 1]
    )
    x = torch.tensor(values, dtype=dtype).repeat(3, 1)
    assert_same(LazyTensor(x).nonzero(), x.cpu().nonzero().to(x.device))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (0,), (0, 3), (2, 0, 3), (4, 3)])
@pytest.mark.parametrize("value", [0, 1])
def test_small_and_empty_shapes_and_tuples(target, shape, value):
    x = torch.full(shape, value)
    assert_same(torch.nonzero(LazyTensor(x)), x.nonzero())
    assert_same(LazyTensor(x).nonzero(as_tuple=True), x.nonzero(as_tuple=True))


@pytest.mark.parametrize(("rows", "terms", "width"), [(300, 140, 3), (5, 600, 2), (40, 130, 20), (70, 9, 3)])
def test_a_radius_search(target, short_parts, rows, terms, width):
    x, y, limit = on_grid(rows, 1, width), on_grid(terms, width), 1.5 * width
    assert_same((LazyTensor(x).sqdist(y) < limit).nonzero(), ((x - y).square().sum(-1) < limit).nonzero())


def test_predicates_with_reductions_scans_and_indices(target, short_parts):
    x, y, index = on_grid(150, 1), on_grid(140), torch.randint(0, 140, (140,))
    pairs, dense, i = LazyTensor(x) * y, x * y, lazyops.arange(140)
    assert_same((pairs == pairs.max(0, lazy=True)).nonzero(), (dense == dense.amax(0)).nonzero())
    assert_same((pairs.cumsum(1, lazy=True) % 7 == 1).nonzero(), (dense.cumsum(1) % 7 == 1).nonzero())
    assert_same((pairs[:, index] > 4).nonzero(), (dense[:, index] > 4).nonzero())
    assert_same((i[:, None] < i).nonzero(), torch.triu_indices(140, 140, 1).T)
    with pytest.raises(IndexError, match="out of range"):
        pairs[:, index + 100].nonzero()


def test_no_buffer_has_the_shape_of_the_pairs(programs):
    for width in (3, 64):
        x, y = torch.empty(100_000, 1, width, requires_grad=True), torch.empty(100_000, width)
        (LazyTensor(x).sqdist(y) < 0.1).detach().nonzero()
        assert max(math.prod(each.shape) for each in programs[-1].temporaries()) <= 2**23


def test_explain_and_a_source_that_runs():
    x = torch.rand(5, 200) < 0.5
    assert "one wait on the device" in LazyTensor(x).explain(nonzero=True)
    namespace = {}
    exec(LazyTensor(x).source("torch", nonzero=True), namespace)
    assert_same(namespace["run"](x), x.nonzero())


def test_masks_over_pairs_as_subscripts_and_under_fuse(target):
    def dense(x, y):
        d = (x[:, None] - y[None]).abs()
        return d[d < 0.1].sum(), (d < 0.1).nonzero(), *torch.where(d < 0.05), torch.argwhere(x)

    x, y = torch.randn(300, requires_grad=True), torch.randn(200)
    ours, theirs = lazyops.fuse(dense)(x, y), dense(x, y)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours[0], x), torch.autograd.grad(theirs[0], x))
    d = (LazyTensor(x)[:, None] - y).abs()
    torch.testing.assert_close(d[d < 0.1, ...].sum(), theirs[0])


def test_a_repeated_fused_search_follows_its_data(target):
    def listed(x, y):
        return (x[:, None] - y[None] > 3).nonzero()

    def counted(x, y):
        found = listed(x, y)
        return found if len(found) else torch.ones(1, device=x.device)

    for function in (listed, counted):
        fused = lazyops.fuse(function)
        for scale in (1, 2, 0, 1):
            x, y = scale * torch.randn(300), scale * torch.randn(200)
            assert_same(fused(x, y), function(x, y))
        assert len(fused._replays._known) == (function is listed)


def test_vmap_is_refused():
    with pytest.raises(lazyops.ShapeError, match=r"nonzero of shape \(3,\)"):
        torch.func.vmap(lambda x: LazyTensor(x).nonzero())(torch.ones(2, 3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1024, 20_000), (30_000_001,), (1_000_003, 3), (100_000, 200), (7, 5, 70_001)]
)
def test_large_masks_take_one_wait(shape):
    x = torch.rand(shape, device="cuda") < 0.3
    picked = LazyTensor(x)[torch.arange(len(x), device="cuda")]
    for flags in (LazyTensor(x), picked):
        assert_same(flags.nonzero(), x.nonzero())
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            flags.nonzero()
            torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(each.message) for each in waits) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("width", [3, 40])
def test_a_large_radius_search_lists_each_pair_once(width):
    x, y = (torch.randn(20_000, width, device="cuda") for _ in range(2))
    exact = torch.cdist(x.double(), y.double()).square()
    limit = exact[:100].flatten().kthvalue(3000).values.item()
    rows, terms = (LazyTensor(x)[:, None].sqdist(y) < limit).nonzero(as_tuple=True)
    assert ((rows * len(y) + terms).diff() > 0).all() and (exact[rows, terms] < limit * (1 + 1e-5)).all()
    assert (exact[rows, terms] < limit * (1 - 1e-5)).sum() == (exact < limit * (1 - 1e-5)).sum()
