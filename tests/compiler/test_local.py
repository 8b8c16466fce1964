"""Formulas over points, whose far tiles are skipped."""

import math

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.schedule import local
from lazyops._codegen.transform import pruning
from tests import thresholds
from tests.conftest import TARGETS
from tests.oracle import assert_accurate, assert_same, kernels, widened

compiled = pytest.mark.parametrize("target", TARGETS[3:], indirect=True)
interpreted_too = pytest.mark.parametrize("target", [TARGETS[1], *TARGETS[3:]], indirect=True)


@pytest.fixture
def forced(monkeypatch):
    thresholds.apply(monkeypatch, "local")


def squares(x, y):
    return ((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1)


def on_grid(*shape):
    """Distances are exact, and many are equal."""
    return torch.randint(32, shape) / 32


def count_for(target):
    return 37 if target == ("triton", "cpu") else 1500


@interpreted_too
def test_ties_go_to_the_lowest_index(target, forced):
    x, y = on_grid(count_for(target), 2) // 0.25, on_grid(count_for(target) + 9, 2) // 0.25
    values, indices = lazyops.fuse(lambda x, y: squares(x, y).topk(5, largest=False))(x, y)
    exact = squares(x, y).sort(stable=True)
    assert_same(values, exact.values[:, :5])
    assert_same(indices, exact.indices[:, :5])


@interpreted_too
def test_pairs_are_listed_in_torchs_order(target, forced):
    x = on_grid(count_for(target), 2)
    radii = torch.full((len(x), 1), 0.01)
    radii[3], radii[4] = 9, -1  # all terms, and none

    def near(x, radii):
        return (squares(x, x) < radii).nonzero()

    assert_same(lazyops.fuse(near)(x, radii), near(x, radii))


def gaussian(x, y, v):
    return (-256 * squares(x, y)).exp() @ v


@interpreted_too
def test_every_row_keeps_its_digits_and_a_huge_weight_counts(target, forced):
    x, y, v = on_grid(count_for(target), 2), on_grid(count_for(target), 2), torch.rand(count_for(target))
    x[0], y[0] = torch.tensor([[1.375, 0.5], [0.5, -0.5]])
    v[0] = 1e30
    exact = gaussian(*map(widened, (x, y, v)))
    assert exact[0] < 1e-15 and (exact > 1e-3 + gaussian(*map(widened, (x, y[1:], v[1:])))).any()
    torch.testing.assert_close(lazyops.fuse(gaussian)(x, y, v).double(), exact, rtol=1e-5, atol=0)


@compiled
@pytest.mark.parametrize("place", ["coordinate", "weight"])
def test_a_far_nan_spreads(target, forced, place):
    x, y, v = on_grid(1500, 2), on_grid(1500, 2), torch.rand(1500)
    y[700, 0] = 50
    (v if place == "weight" else y[:, 1])[700] = math.nan
    assert lazyops.fuse(gaussian)(x, y, v).isnan().all()


@compiled
def test_many_small_leaves_are_not_lost_beside_a_large_term(target, forced):
    x, y, v = torch.zeros(1500, 2), torch.zeros(20_000, 2), torch.full((20_000,), 5e-9)
    v[0] = 1
    assert_accurate(lazyops.fuse(gaussian)(x, y, v), v.double().sum().expand(1500), torch.float32)


@interpreted_too
def test_a_table_of_types_gets_its_gradient(target, forced):
    x, types = on_grid(count_for(target), 2), torch.randint(20, (count_for(target),))

    def gradient(wrap, x, table):
        def total(x, table):
            return (table[types[:, None], types] * (0.1 - squares(x, x)).relu()).sum()

        return torch.autograd.grad(wrap(total)(x, table.requires_grad_()), table)[0]

    table = torch.rand(20, 20)
    exact = gradient(lambda function: function, x.double(), table.double())
    assert_accurate(gradient(lazyops.fuse, x, table), exact, torch.float32)


@compiled
@pytest.mark.parametrize("case", ["overflow", "cancellation"])
def test_an_inner_product_is_bounded_as_it_is_computed(target, forced, case):
    def least(x, z, y):
        return ((x * x).sum(1)[:, None] + (y * y).sum(1) - x @ y.T - z @ y.T).min(1)

    x, y = torch.rand(2, 1500, 2) * (1.3e19 if case == "overflow" else 1e-2)
    x, z, y = (x, x, y) if case == "overflow" else (1000 + x, -1000 - x.flip(0), 1 + y)
    found = lazyops.fuse(least)(x, z, y).values
    thresholds.apply(None, "never_local")
    assert_same(found, lazyops.fuse(least)(x, z, y).values)


def energy(x):
    r = x[:, None] - x
    r2 = (r - 8 * (r / 8).round()).square().sum(-1)
    inverse = 1 / torch.where(r2 > 0, r2, 1) ** 3
    return torch.where((r2 > 0) & (r2 < 3), inverse * inverse - inverse, 0).sum()


def hessian_product(function, x):
    x = x.detach().requires_grad_()
    (forces,) = torch.autograd.grad(function(x), x, create_graph=True)
    return forces.detach(), torch.autograd.grad(forces, x, x.detach().cos())[0]


@compiled
def test_forces_and_their_gradient_in_a_periodic_box(target, forced):
    x = torch.cartesian_prod(*[torch.arange(8.0)] * 2) + on_grid(64, 2) / 8
    found, exact = hessian_product(lazyops.fuse(energy), x), hessian_product(energy, x.double())
    for own, truth in zip(found, exact, strict=True):
        assert_accurate(own, truth, torch.float32)


def test_every_pass_of_a_second_gradient_skips(programs):
    hessian_product(lazyops.fuse(energy), torch.empty(10**6, 3))
    on_pairs = [x for program in programs for x in program.kernels if x.seconds > 0.05 and not x.traversal]
    assert len(programs) > 2 and on_pairs and all(x.gate is not None for x in on_pairs)


@pytest.fixture
def visits(monkeypatch):
    """A count beside a formula's own folds, if it has no say in what is skipped, counts what is visited."""
    thresholds.force(local.Limits, share=1)
    is_any_needed = pruning.is_any_needed

    def without_count(merged, *rest, **options):
        return is_any_needed({x: y for x, y in merged.items() if x.dtype.is_floating_point}, *rest, **options)

    def share(distances, reduction, *tensors):
        def both(*tensors):
            d = distances(*tensors)
            return reduction(d, *tensors), (~(d < -1)).sum(-1)

        counts = lazyops.fuse(both)(*tensors)[1]
        assert counts.median() > 0
        return counts.float().mean() / len(tensors[0])

    monkeypatch.setattr(pruning, "is_any_needed", without_count)
    with lazyops.options(backend="c"):
        yield share
    lazyops.cache_clear()


def clustered(count):
    return torch.rand(5, 3)[torch.randint(5, (count,))] + 1e-4 * torch.randn(count, 3)


CLOUDS = {
    "cube": lambda n: torch.rand(n, 3),
    "clusters": clustered,
    "surface": lambda n: torch.nn.functional.normalize(torch.randn(n, 3)),
    "duplicates": lambda n: torch.rand(n // 50, 3).repeat(50, 1),
    "outlier": lambda n: torch.rand(n, 3).index_fill(0, torch.tensor([0]), 1e20),
    "padding": lambda n: torch.rand(n, 3).index_fill(0, torch.arange(n // 4, n), 1e10),
    "far from the origin": lambda n: 1000 + torch.rand(n, 3),
    "tiny": lambda n: 1e-12 * torch.rand(n, 3),
}


def test_no_cloud_defeats_the_order(visits):
    for name, cloud in CLOUDS.items():
        x, y = cloud(40_000).view(20_000, 2, 3).unbind(1)
        assert visits(squares, lambda d, *_: d.amin(1), x.contiguous(), y.contiguous()) < 0.03, name


def wrapped(wrap):
    return lambda x, _: wrap(x[:, None] - x).square().sum(-1)


def cut_off(d, *_):
    return torch.where(d < 0.03**2, 1 - d, 0).sum(1)


def guarded(d, x, _):
    is_own = torch.eye(len(x), dtype=torch.bool)
    d = torch.where(is_own, 1e-4, d)
    return ((d < 0.03**2) * ~is_own / d).sum(1)


def among_own(d, x, g):
    labels = (g * 20).long()
    return d.masked_fill(labels[:, None] != labels, math.inf).amin(1)


def tied(d, x, _):
    """Each point is alone in its cloud, so the lowest position wins."""
    labels = (x[:, 0] * 0).long() + torch.arange(len(x))
    return d.masked_fill((labels[:, None] != labels) | (d == 0), 1e10).argmin(1)


def haversine(x, _):
    latitude, longitude = x[:, 0] - 0.5, x[:, 1] * 2
    along, across = (((each[:, None] - each) / 2).sin() ** 2 for each in (latitude, longitude))
    return along + latitude.cos()[:, None] * latitude.cos() * across


def arc(d, *_):
    return (torch.atan2(d.sqrt(), (1 - d).sqrt()) < 0.003).float().sum(1)


def in_a_square(d, x, _):
    return (((x[:, None] - x).abs() < 0.02).all(-1) * d).sum(1)


def switched(d, *_):
    return (torch.nn.functional.softplus(5 - 1e5 * d) + (1 - (d * 2e4).tanh())).sum(1)


SPELLINGS = {
    "ties": (lambda x, _: squares(x, x), tied),
    "haversine": (haversine, arc),
    "square": (lambda x, _: squares(x, x), in_a_square),
    "switches": (lambda x, _: squares(x, x), switched),
    "round": (wrapped(lambda r: r - 1.0 * (r / 1.0).round()), cut_off),
    "remainder": (wrapped(lambda r: (r + 0.5) % 1.0 - 0.5), cut_off),
    "where": (wrapped(lambda r: torch.where(r > 0.5, r - 1, torch.where(r < -0.5, r + 1, r))), cut_off),
    "expanded": (lambda x, _: (x * x).sum(1)[:, None] + (x * x).sum(1) - 2 * x @ x.T, cut_off),
    "diagonal": (lambda x, _: squares(x, x), guarded),
    "labels": (lambda x, _: squares(x, x + 0.01), among_own),
    "potentials": (lambda x, _: squares(x, x), lambda d, x, g: (g - d / 0.007**2).logsumexp(1)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_row_visits_few_terms(visits, name):
    assert visits(*SPELLINGS[name], torch.rand(20_000, 3), torch.rand(20_000)) < 0.025


def test_missing_points_are_not_visited(visits):
    x = torch.rand(20_000, 3).index_fill(0, torch.arange(0, 20_000, 4), math.nan)
    assert visits(squares, cut_off, x, x) < 0.025


@pytest.mark.parametrize(("scale", "is_sorted"), [(1, False), (100, True)])
def test_the_data_decides_which_kernels_run(visits, scale, is_sorted):
    thresholds.force(local.Limits, share=None)
    x = scale * torch.rand(20_000, 3)
    share = visits(squares, lambda d, *_: (-d).exp().sum(1), x, x)
    assert share < 0.1 if is_sorted else share == 1


@compiled
@pytest.mark.parametrize("radius", [0.004, 0.5])
def test_either_path_lists_the_pairs(target, forced, radius):
    thresholds.force(local.Limits, share=0.2)
    x = on_grid(2, 700, 2)
    assert_same(
        lazyops.fuse(lambda x: (squares(x, x) < radius).nonzero())(x), (squares(x, x) < radius).nonzero()
    )


@pytest.mark.parametrize(
    ("rows", "terms", "width", "is_local"),
    [(10**6, 10**6, 3, True), (3000, 3000, 3, False), (100, 10**7, 3, False), (10**6, 10**6, 12, False)],
)
def test_few_points_and_many_dimensions_take_the_dense_path(rows, terms, width, is_local):
    d = LazyTensor(torch.empty(rows, 1, width)).sqdist(torch.empty(terms, width))
    with lazyops.options(backend="triton"):
        for result in ((-d).exp().sum(1, lazy=True), d.topk(8, 1, largest=False, lazy=True).indices):
            assert ("local" in kernels(result)) == is_local


@pytest.mark.parametrize(("features", "is_local"), [(2, True), (16, False)])
def test_many_features_in_the_exponent_take_the_dense_path(features, is_local):
    x, q = (LazyTensor(torch.empty(10**6, width)) for width in (3, features))
    result = (q[:, None].dot(q) - x[:, None].sqdist(x)).exp().sum(1, lazy=True)
    with lazyops.options(backend="triton"):
        assert ("local" in kernels(result)) == is_local


def test_explain_says_what_is_skipped():
    d = LazyTensor(torch.empty(10**6, 1, 3)).sqdist(torch.empty(10**6, 3))
    told = (-d).exp().sum(1, lazy=True).explain(target="triton")
    assert "below rounding" in told and "if is_local" in told and "unless is_local" in told
    assert "cannot beat the best so far" in d.argmin(1, lazy=True).explain(target="c")
