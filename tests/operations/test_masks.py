"""Reductions skip the tiles that a mask leaves out, and still give what dense torch gives."""

import math

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.schedule.config import Forced
from lazyops._codegen.transform.skipping import SUMMARY
from lazyops._codegen.transform.tables import elements
from tests import thresholds
from tests.conftest import TARGETS
from tests.oracle import assert_accurate, assert_same

INF = math.inf
# The second cloud has fewer points than a search wants, and the last tile has one term.
BATCH = [0] * 63 + [1] * 2 + [2] * 64

compiled = pytest.mark.parametrize("target", [TARGETS[1], *TARGETS[3:]], indirect=True)
natively = pytest.mark.parametrize("target", TARGETS[3:], indirect=True)


@pytest.fixture
def skipping(monkeypatch):
    thresholds.apply(monkeypatch, "skipping")


def distances(x, y):
    return x[:, None].sqdist(y) if isinstance(x, LazyTensor) else ((x[:, None] - y) ** 2).sum(-1)


def same_cloud():
    batch = torch.tensor(BATCH)
    return LazyTensor(batch)[:, None] == batch, batch[:, None] == batch


def points(width=2):
    return torch.randint(-4, 5, (len(BATCH), width)).float()


def skips(expression):
    return SUMMARY in " ".join(expression.explain().split())


@compiled
def test_a_nan_under_the_mask_spreads_only_through_a_product(target, skipping):
    (mask, dense), x, v = same_cloud(), points(), torch.rand(len(BATCH))
    v[-1] = math.nan
    weights, exact = (-distances(LazyTensor(x), x)).exp(), (-distances(x.double(), x.double())).exp()
    hidden, spread = (weights * v).where(mask, 0).sum(1, lazy=True), (weights * mask * v).sum(1, lazy=True)
    assert skips(hidden) and skips(spread)
    assert_accurate(hidden, (exact * v).where(dense, 0).sum(1), torch.float32)
    assert_same(spread, torch.full_like(v, math.nan))


@natively
def test_rows_with_no_term(target, skipping):
    i, x = torch.arange(len(BATCH)), points()
    mask, dense = LazyTensor(i)[:, None] - 70 >= i, i[:, None] - 70 >= i
    scores, exact = -distances(LazyTensor(x), x), -distances(x.double(), x.double())
    scores, exact = scores.where(mask, -INF), exact.where(dense, -INF)
    assert_accurate(scores.softmax(1) @ x, exact.softmax(1) @ x.double(), torch.float32)
    assert_same(scores.argmax(0), exact.argmax(0))


@natively
def test_the_first_of_no_true_flags_is_the_first_term(target, skipping):
    (mask, dense), x = same_cloud(), points()
    flags, exact = (distances(LazyTensor(x), x) > 90) & mask, (distances(x, x) > 90) & dense
    assert_same(flags.argmax(1), exact.int().argmax(1))


@compiled
@pytest.mark.parametrize("largest", [False, True])
def test_topk_fills_short_rows_with_the_first_terms_that_are_left_out(target, skipping, largest):
    (mask, dense), x, fill = same_cloud(), points(), -INF if largest else INF
    x[5] = math.nan
    actual = distances(LazyTensor(x), x).where(mask, fill).topk(3, 1, largest)
    expected = distances(x, x).where(dense, fill).sort(dim=1, descending=largest, stable=True)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs[:, :3])


def test_a_radius_search_on_the_tensor_cores(triton_target, small_matrices, skipping):
    (mask, dense), x = same_cloud(), points(32)
    thresholds.force(Forced, schedules=("matrix",))
    assert_same(
        ((distances(LazyTensor(x), x) < 300) & mask).nonzero(), ((distances(x, x) < 300) & dense).nonzero()
    )


def test_a_million_points_in_clouds_of_ten():
    """To visit every pair would take a quarter of an hour."""
    x, batch = torch.rand(10**5, 10, 2), torch.arange(10**6) // 10
    flat = LazyTensor(x.flatten(0, 1))
    with lazyops.options(backend="c"):
        actual = flat[:, None].sqdist(flat).where(LazyTensor(batch)[:, None] == batch, 0).sum(1)
    expected = ((x[:, :, None].double() - x[:, None]) ** 2).sum((2, 3)).flatten()
    assert_accurate(actual, expected, torch.float32)


def many(width=3):
    return torch.zeros(10**5, width, requires_grad=True)


def labelled(table):
    labels = LazyTensor(torch.zeros(10**5, dtype=torch.int64))
    return LazyTensor(table)[labels[:, None], labels]


def gaps(x):
    return LazyTensor(x)[:, None] - LazyTensor(x)


FORMULAS = {
    "kernel sum": lambda m: ((-distances(LazyTensor(many()), many()) / 2).exp() * m).sum(1),
    "distances": lambda m: gaps(many()).norm(dim=-1, lazy=True).where(m, 0).sum(1),
    "neighbours": lambda m: (
        distances(LazyTensor(many()), many()).where(m, INF).topk(8, 1, largest=False).values
    ),
    "radius": lambda m: ((distances(LazyTensor(many()), many()) < 1) & m).nonzero(),
    "both axes": lambda m: distances(LazyTensor(many()), many()).where(m, -INF).amax((0, 1)),
    "table": lambda m: (distances(LazyTensor(many()), many()) * labelled(many(100)[:100])).where(m, 0).sum(1),
    "long vectors": lambda m: gaps(many(32)).abs().max(2, lazy=True).where(m, 0).sum(1),
}


@pytest.mark.parametrize("kind", ["batch", "blocks"])
@pytest.mark.parametrize("name", FORMULAS)
def test_no_kernel_visits_every_pair(programs, name, kind):
    batch = torch.arange(10**5) // 100
    mask = (
        LazyTensor(batch)[:, None] == batch
        if kind == "batch"
        else lazyops.block_mask(range(0, 10**5 + 1, 100))
    )
    with lazyops.options(backend="triton"):
        if (result := FORMULAS[name](mask)).requires_grad:
            result.sum().backward()
    assert programs
    for kernel in (kernel for program in programs for kernel in program.kernels):
        work = max(elements(x.free) for x in kernel.task.nodes()) * len(
            kernel.strips.values if kernel.strips else [0]
        )
        assert work < 10**9 or "skips" in kernel.summary, kernel.name


def test_nothing_is_searched_where_nothing_can_be_skipped(programs):
    i, d = LazyTensor(torch.arange(10**5)), distances(LazyTensor(many()), many())
    d.where(i[:, None] != i, INF).min(1)
    d.where(d < 1, 0).sum(1)
    d[:300, :300].tril().sum(1)
    assert len(programs) == 3
    assert not any(kernel.name in ("bounds", "reach") for program in programs for kernel in program.kernels)


def test_no_search_takes_longer_than_its_kernel(programs):
    """The second pass of a `topk` masks the places beyond the end, and reads rows from all over the table."""
    x, y = (torch.empty(length, 768, dtype=torch.bfloat16) for length in (4096, 500_000))
    lazyops.fuse(lambda x, y: (x @ y.T).topk(10).values)(x, y)
    assert "bounds" not in {kernel.name for program in programs for kernel in program.kernels}
