"""Operations that the compiler lacks, on pairs beyond a lowered workspace, against plain float64 torch."""

import math

import pytest
import torch
import torch.nn.functional as F

import lazyops
from lazyops import LazyTensor, UnsupportedOperationError
from lazyops._evaluation.strips import planning
from lazyops._frontends.fuse import loops
from tests import stored, thresholds

N, M = 150, 140

pytestmark = [
    pytest.mark.usefixtures("any_backend", "small_workspace"),
    pytest.mark.filterwarnings("error::lazyops.LargeResultWarning", "error:.*times over"),
]


@pytest.fixture
def small_workspace(monkeypatch):
    thresholds.apply(monkeypatch, "lazy_selections", "small_workspace")
    monkeypatch.setattr(loops, "MIN_OPERATIONS", math.inf)  # or pairs this few would be left to torch


def points(n=N, m=M):
    return [torch.rand(rows, 3, dtype=torch.double, requires_grad=True) for rows in (n, m)]


def both_passes(function, inputs):
    result = function(*inputs)
    if not result.requires_grad:
        return (result,)
    weights = torch.linspace(1, 2, result.numel(), dtype=result.dtype).view(result.shape)
    return result, *torch.autograd.grad(result, inputs, weights, materialize_grads=True)


def sizes_as_plain(function, inputs, ours=None):
    with stored.watched() as sizes:
        found = both_passes(ours or lazyops.fuse(function), inputs)
    torch.testing.assert_close(found, both_passes(function, inputs), rtol=1e-9, atol=1e-9)
    return sizes


def classes(x, y):
    return torch.arange(len(x)) * 3 % len(y)


def signs(x, y):
    return (x[:, :1] - y[:, 1]).detach().sign()


def gaussians(x, y):
    factors = torch.eye(3) + y[:, :, None] * y[:, None].flip(2).tril(-1)
    whitened = torch.linalg.solve_triangular(factors.tril(), (x[:, None] - y)[..., None], upper=False)
    return whitened.square().sum((2, 3)).neg().logsumexp(1)


DECOMPOSED = {
    "kl_div": lambda x, y: F.kl_div((x @ y.T).log_softmax(1), torch.cdist(x, y).softmax(1), reduction="sum"),
    "huber": lambda x, y: F.huber_loss(x @ y.T, torch.cdist(x, y), delta=0.3),
    "margin": lambda x, y: F.margin_ranking_loss(x @ y.T, torch.cdist(x, y), signs(x, y), 0.2),
    "multi_margin": lambda x, y: F.multi_margin_loss(x @ y.T, classes(x, y), 2, 0.3),
    "poisson": lambda x, y: F.poisson_nll_loss(x @ y.T, 3 * torch.cdist(x, y).detach(), full=True),
    "layer_norm": lambda x, y: F.layer_norm(x @ y.T, [len(y)], y[:, 0], y[:, 1]).relu() @ y,
    "reflection": lambda x, y: F.pad(x @ y.T, (2, 1), "reflect").diff().square().sum(1),
    "cross": lambda x, y: torch.linalg.cross(x[:, None] - y, y[None]).norm(dim=2).mean(1),
    "tensordot": lambda x, y: torch.tensordot(x, y.T, 1).sin().sum(0),
    "kron": lambda x, y: torch.kron(x[:, 0], y[:, 1]).cos().sum(),
    "entropy": lambda x, y: torch.special.entr((x @ y.T).softmax(1)).sum(1),
    "trapezoid": lambda x, y: torch.trapezoid((x @ y.T).exp(), y[:, 0]),
    "split by a tensor": lambda x, y: (x @ y.T).tensor_split(torch.tensor([3, 90]), 1)[1].logsumexp(1),
    "allclose": lambda x, y: x * (x @ y.T).allclose((y @ x.T).T) + torch.allclose(x @ y.T, x @ y.T + 1e-3),
    "an operator": lambda x, y: torch.ops.aten.softplus(x @ y.T).sum(1),
    "in place": lambda x, y: F.hardtanh(x @ y.T, 0.5, 1, inplace=True).sum(1),
    "first places": lambda x, y: torch.cdist(x, y).sort(1).values[:, 1:6],
    "last places": lambda x, y: y[(x @ y.T).argsort(1)[:, -3:]],
}
ON_STRIPS = {
    "sort": lambda x, y: torch.cdist(x, y).sort(1).values @ y,
    "sorted columns": lambda x, y: x.T @ torch.cdist(x, y).sort(0, descending=True).values,
    "ranks": lambda x, y: ((x @ y.T).argsort(1).argsort(1) * torch.cdist(x, y)).mean(0),
    "median": lambda x, y: torch.cdist(x, y).median(1).values,
    "quantiles": lambda x, y: torch.cdist(x, y).quantile(torch.tensor([0.1, 0.7]).double(), 0),
    "fft": lambda x, y: torch.fft.rfft(torch.cdist(x, y)).abs().mean(0),
    "convolution": lambda x, y: F.conv1d((x @ y.T)[:, None], y[:2, None], padding=1).amax(2),
    "pooling": lambda x, y: F.avg_pool1d((x @ y.T).exp()[:, None], 4).square().sum(0),
    "det": lambda x, y: torch.linalg.det(x[:, None, :, None] * y[:, None] - torch.eye(3)).tanh().sum(1),
    "gaussians": gaussians,
    "bessel": lambda x, y: torch.special.i1e(5 * torch.cdist(x, y)).sum(1),
    "no gradient": lambda x, y: torch.special.bessel_j0(9 * torch.cdist(x, y)) @ y,
    "both ways": lambda x, y: (d := torch.cdist(x, y)).sort(0).values[70].mean() - d.median(1).values.mean(),
    "added both ways": lambda x, y: ((s := x @ y.T).sort(0).values - s.sort(1).values) @ y,
    "twice": lambda x, y: torch.special.i0e((x @ y.T).sort().values).median(1).values,
    "picked": lambda x, y: (s := x @ y.T).gather(1, (s * y[:, 0]).argsort())[range(len(x)), classes(x, y)],
}


@pytest.mark.parametrize("name", DECOMPOSED)
def test_a_decomposed_function_is_compiled(name):
    sizes = sizes_as_plain(DECOMPOSED[name], points())
    assert not sizes.strips and max(sizes.whole) < N * M / 4


@pytest.mark.parametrize("name", ON_STRIPS)
def test_an_operation_on_separate_rows_takes_strips(name):
    sizes = sizes_as_plain(ON_STRIPS[name], points())
    assert sizes.strips and max(sizes.strips + sizes.whole) < N * M / 4


@pytest.mark.parametrize("name", ["huber", "first places", "sort", "fft"])
def test_on_every_backend(target, name):
    sizes_as_plain((DECOMPOSED | ON_STRIPS)[name], points())


def test_a_sum_under_a_product_is_not_taken_apart():
    def function(x, y):
        s = x @ y.T
        return (s.sort(0).values + s.sort(1).values).square().sum()

    with pytest.warns(UserWarning, match="times over"):
        sizes_as_plain(function, [x.detach() for x in points()])


def test_a_write_by_lists():
    def function(x, y):
        d = x @ y.T
        d[[1, 2], [3, 4]] = 9
        return d.sum(1)

    assert max(sizes_as_plain(function, points()).whole) < N * M / 4


def test_indices_of_a_write_may_stay_on_the_cpu():
    def function(x, rows, columns):
        d = torch.cdist(x, x)
        d[rows, columns], d[rows > 5] = 1, 2
        return d.sum(1)

    rows = torch.arange(N).flip(0)
    assert "kernels" in lazyops.fuse(function).explain(torch.empty(N, 3, device="meta"), rows, rows // 2)


@pytest.mark.parametrize("replacement", [False, True])
def test_each_row_is_sampled_by_its_weights(replacement):
    def weights(x, y):
        return (4 * x[:, None] * y).exp() * (y > 0.25)

    x, y = torch.ones(20_000), torch.linspace(0, 1, 80)
    with stored.watched() as sizes:
        drawn = lazyops.fuse(lambda x, y: torch.multinomial(weights(x, y), 2, replacement))(x, y)
    expected = len(x) * F.normalize(weights(x[:1], y)[0], 1, 0)
    assert ((drawn[:, 0].bincount() - expected).abs() <= 5 * expected.sqrt()).all()
    assert (drawn[:, 0] == drawn[:, 1]).any() == replacement and max(sizes.whole) <= drawn.numel()
    with pytest.raises(RuntimeError, match="not negative"):
        lazyops.fuse(lambda x, y: torch.multinomial(weights(x, y) - 1, 2, replacement))(x, y)


@pytest.mark.parametrize(("bounds", "keywords"), [((-2, 3), {}), ((5,), {}), ((-2,), {"high": 3})])
def test_random_integers_are_even(bounds, keywords):
    def counts(x, y):
        drawn = torch.randint_like(x @ y.T, *bounds, **keywords)
        return drawn.min(), (drawn - drawn.min()).long().flatten().bincount()

    with stored.watched() as sizes:
        least, found = lazyops.fuse(counts)(*points())
    assert least == min(bounds[0], 0) and least.dtype is torch.double and max(sizes.whole) < N * M / 4
    assert len(found) == 5 and (found - N * M / 5).abs().max() < 5 * (N * M / 5) ** 0.5


def test_a_range_over_flattened_pairs_is_no_data():
    def function(x, y):
        s = x @ y.T
        s.flatten()[:-1].view(len(x) - 1, len(x) + 1)[:, 1:].mul_(0.5)
        return s.square().sum()

    assert "GiB" not in lazyops.fuse(function).explain(*points(30_000, 30_000), backward=True)
    sizes_as_plain(function, points(N, N))


def test_a_quantile_under_autocast_is_float32():
    with torch.autocast("cpu", torch.bfloat16):
        x = torch.randint(9, (N, 3)).float()
        found = lazyops.fuse(lambda x: (x @ x.T).quantile(0.3))(x)
        torch.testing.assert_close(found, (x @ x.T).quantile(0.3))


@pytest.mark.parametrize(
    "function",
    [
        lambda z, k: z.new_zeros(5).index_add(0, k.flatten(), z.flatten(), alpha=2),
        lambda z, k: z.new_ones(N, 5).scatter_add(1, k, z),
        lambda z, k: z.new_ones(N, 5).scatter_reduce(1, k, z.detach(), "mean", include_self=False),
        lambda z, k: z.new_zeros(5).index_put((k,), z, accumulate=True),
        lambda z, k: (-1.0 - k).cdouble().conj().sqrt().mul(z).sum(1),
    ],
)
def test_complex_terms(function):
    def of_points(x, y):
        d = torch.cdist(x, y)
        return torch.view_as_real(function(torch.exp(3j * d), (2.8 * d.detach()).long()))

    assert max(sizes_as_plain(of_points, points()).whole) < N * M / 4


def test_a_lazy_tensor_takes_strips_too():
    def of(distances):
        spectrum = torch.fft.rfft(distances.sort(1)[0]).abs().sum(1)
        return spectrum + distances.median(1)[0] + torch.special.i0e(distances).sum(1)

    sizes = sizes_as_plain(
        lambda x, y: of(torch.cdist(x, y)), points(), lambda x, y: of(LazyTensor(x)[:, None].dist(y))
    )
    assert max(sizes.strips + sizes.whole) < N * M / 4


@pytest.mark.parametrize("name", ["sort", "bessel"])
def test_second_and_forward_derivatives(name):
    def derivatives(function, x, y):
        (first,) = torch.autograd.grad(function(x, y).square().sum(), x, create_graph=True)
        tangent = torch.func.jvp(function, (x.detach(), y.detach()), (x.detach().cos(), y.detach()))[1]
        return *torch.autograd.grad(first.square().sum(), (x, y)), tangent

    def function(x, y):
        s = x @ y.T
        return (s.sort(1).values if name == "sort" else torch.special.i0e(s)).sin() @ y

    inputs = points()
    torch.testing.assert_close(derivatives(lazyops.fuse(function), *inputs), derivatives(function, *inputs))


def test_a_decomposition_that_reads_its_data_under_a_transform():
    def function(x, y):
        return F.gaussian_nll_loss(x @ y.T, torch.cdist(x, y), 1 + (x @ y.T).square())

    inputs = [x.detach() for x in points()]
    found = torch.func.grad(lazyops.fuse(function))(*inputs)
    torch.testing.assert_close(found, torch.func.grad(function)(*inputs))


def test_a_batch():
    function, x, y = ON_STRIPS["sort"], torch.rand(2, N, 3).double(), torch.rand(M, 3).double()
    found = torch.vmap(lazyops.fuse(function), (0, None))(x, y)
    torch.testing.assert_close(found, torch.stack([function(each, y) for each in x]))


def test_explain_names_the_operation_and_its_strips():
    text = lazyops.fuse(ON_STRIPS["sort"]).explain(*points())
    assert "strips of" in text and "in torch, on stored operands: sort" in text


@pytest.mark.parametrize(
    "pick",
    [lambda s, k: s[k], lambda s, k: s[k, k], lambda s, k: s.index_select(0, k), lambda s, k: s.T[:, k][:2]],
)
@pytest.mark.parametrize("index", [N, -N - 1])
def test_picked_rows_must_be_in_range(pick, index):
    function = lazyops.fuse(lambda x, y, k: pick(torch.cdist(x, y).sort(1).values, k).sum())
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        function(*points(), torch.tensor([1, index]))


def test_to_read_across_the_rows_repeats_them_and_warns():
    def function(x, y):
        return torch.cdist(x, y).sort(1).values.cumsum(0).square().sum(0)

    with pytest.warns(UserWarning, match="sort on pairs runs about .* times over"):
        sizes = sizes_as_plain(function, [x.detach() for x in points()])
    assert max(sizes.strips + sizes.whole) < N * M


WHOLE = {
    "svdvals": lambda x, y: torch.linalg.svdvals(torch.cdist(x, y)),
    "fft2": lambda x, y: torch.fft.fft2(x @ y.T).abs().sum(),
    "sort": lambda x, y: (x @ y.T).flatten().sort().values.diff().amax(),
}


@pytest.mark.parametrize("name", WHOLE)
def test_an_operation_on_all_pairs_is_refused_beyond_the_workspace(name):
    with pytest.raises(UnsupportedOperationError, match=rf"(?s){name}.*workspace.*at a time.*{__file__}:\d+"):
        lazyops.fuse(WHOLE[name])(*points())


@pytest.mark.parametrize("name", WHOLE)
def test_within_the_workspace_it_runs(name):
    thresholds.force(planning.Limits, workspace=2**26)
    sizes_as_plain(WHOLE[name], points())


@pytest.mark.parametrize("count", [4, 20, 64])
def test_neighbours_are_not_pairwise(count):
    def function(x, y):
        return torch.linalg.qr(y[torch.cdist(x, y).topk(count, largest=False).indices]).R.square().sum((1, 2))

    sizes_as_plain(function, points(600, 500))


@pytest.mark.parametrize(("upper", "unit"), [(False, False), (True, False), (False, True)])
def test_small_factors_with_many_right_sides_are_inverted_once(target, upper, unit):
    def solved(x, means, factors):
        gaps = (x[:, None] - means).permute(1, 2, 0)
        return torch.linalg.solve_triangular(factors, gaps, upper=upper, unitriangular=unit).square().sum(2)

    # The other triangle is never read, and a NaN reaches only the unknowns that are found after it.
    x, means, factors = torch.randn(N, 4), torch.randn(60, 4), torch.eye(4) + torch.randn(60, 4, 4) / 8
    leaves = [each.double().requires_grad_() for each in (x, means, factors)]
    fused = lazyops.fuse(solved)
    torch.testing.assert_close(*(torch.autograd.grad(f(*leaves).sum(), leaves) for f in (fused, solved)))
    x[3, 2] = math.nan
    with stored.watched() as sizes:
        result = fused(x, means, factors)
    torch.testing.assert_close(result.cpu(), solved(x.cpu(), means.cpu(), factors.cpu()), equal_nan=True)
    assert max(sizes.strips + sizes.whole) <= factors.numel()


def test_an_ill_conditioned_factor_is_solved_as_accurately_as_by_torch():
    def solved(x, means, factor):
        return torch.linalg.solve_triangular(factor, (x[:, None] - means).mT, upper=False).square().sum(1)

    factor = torch.linalg.cholesky(1 / (torch.arange(6.0)[:, None] + torch.arange(1, 7)).double()).float()
    inputs = torch.randn(N, 6) @ factor.T, torch.randn(M, 6) @ factor.T, factor
    exact = solved(*(each.double() for each in inputs))
    own, plain = ((f(*inputs) - exact).norm() / exact.norm() for f in (lazyops.fuse(solved), solved))
    assert own <= max(1e-5, 4 * plain)
