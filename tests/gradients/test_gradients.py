"""Gradients where a textbook rule goes wrong: ties, kinks, masks, repeated indices and pairwise shapes."""

import math

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.schedule.planner import GPU_WORKSPACE
from lazyops._evaluation import overlaps
from tests.campaign.random_gradients import lazily
from tests.oracle import assert_accurate, assert_same, evaluated


def gradients(function, tensors, weights=None):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    value = function(*leaves)
    weights = torch.ones_like(value) if weights is None else weights.to(value.dtype)
    return torch.autograd.grad(value, leaves, weights, materialize_grads=True)


def check_gradients(formula, *tensors, dense=None):
    """Where dense float64 torch gives a number, so must we."""
    dense, wide = dense or formula, [tensor.double() for tensor in tensors]
    weights = torch.randint(1, 9, dense(*wide).shape) / 4
    actual = gradients(lambda *leaves: evaluated(formula(*map(LazyTensor, leaves))), tensors, weights)
    for tensor, ours, exact in zip(tensors, actual, gradients(dense, wide, weights), strict=True):
        finite = exact.isfinite()
        assert_accurate(ours[finite], exact[finite], tensor.dtype)
    return actual


def distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1, **lazily(x))


def on_grid(*shape, levels=3):
    return torch.randint(0, levels, shape).float()


def test_a_broadcast_operand_sums_its_gradient(target):
    u, a = torch.ones(2, 1, 2), torch.tensor([1.0, 2, 3]).view(1, 3, 1)
    assert_same(gradients(lambda u: (LazyTensor(u) * a).sum(), [u])[0], torch.full((2, 1, 2), 6.0))


def test_one_tensor_twice_and_a_bandwidth(target):
    check_gradients(
        lambda x, s, v: (-distances(x, x) / s**2).exp() @ v,
        torch.randn(40, 3),
        torch.tensor(1.5),
        torch.rand(40),
    )
    check_gradients(
        lambda x, y, s: (-distances(x / s, y / s)).exp().sum(),
        torch.randn(40, 3),
        torch.randn(50, 3),
        torch.rand(3) + 1,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_differentiated_in_float32(target, dtype):
    x, y = (torch.randn(40, 3) * 4).to(dtype), (torch.randn(70, 3) * 4).to(dtype)
    check_gradients(lambda x, y: (-distances(x, y)).logsumexp(1), x, y)
    check_gradients(lambda x, y: distances(x, y).amin(1), x, y)


@pytest.mark.parametrize("terms", [5, 20, 70])
@pytest.mark.parametrize("name", ["max", "min"])
def test_ties(target, low_thresholds, name, terms):
    a, b = on_grid(17, terms, levels=terms // 2), on_grid(33, terms, levels=terms // 2)

    def dense_first(a, b):
        total = a[:, None] + b
        order = total.sort(dim=2, descending=name == "max", stable=True).values
        return order[..., 0]

    check_gradients(lambda a, b: getattr(a[:, None] + b, name)(2), a, b, dense=dense_first)
    check_gradients(lambda a, b: getattr(a[:, None] + b, f"a{name}")(2), a, b)
    check_gradients(lambda a, b: getattr(a[:, None] + b, f"a{name}")((0, 2)), a, b)
    check_gradients(lambda a, b: getattr(a[:, None] + b, name)(), a, b)


def test_repeated_points_share_the_gradient_in_high_dimension(target):
    x, y = torch.randn(33, 40), torch.randn(20, 40).repeat(2, 1)
    check_gradients(lambda x, y: distances(x, y).amin(1), x, y)


@pytest.mark.parametrize("terms", [3, 40])
def test_a_winner_is_found_although_its_value_is_computed_again(target, terms):
    check_gradients(lambda a, b: a.atan2(b).amin(1), torch.randn(45, terms, 7), torch.rand(terms, 1) + 1)
    check_gradients(lambda a, b: (a.abs() ** b).amax(0), torch.randn(terms, 45), torch.rand(45) + 1)


def test_topk_gives_a_tie_to_the_lowest_index(target):
    check_gradients(
        lambda x, y: distances(x, y).topk(3, largest=False).values,
        on_grid(20, 2),
        on_grid(150, 2),
        dense=lambda x, y: distances(x, y).sort(stable=True).values[:, :3],
    )


@pytest.mark.parametrize("p", [2, 1, 3, 0.5, math.inf])
def test_a_distance_has_slope_zero_at_zero(target, p):
    x = torch.tensor([[0.0, 0], [3, 4]])
    (ours,) = check_gradients(
        lambda x_: x_[:, None].dist(x, p).sum(), x, dense=lambda x_: (x_[:, None] - x).norm(p, dim=-1).sum()
    )
    assert ours.isfinite().all()


@pytest.mark.parametrize(
    "op",
    [
        torch.abs,
        torch.relu,
        torch.sign,
        torch.floor,
        lambda x: x.clamp(0, 1),
        lambda x: x.half().clamp(max=0.5).double(),
        lambda x: x.clamp(min=x.flip(0)),
        lambda x: x**0,
        lambda x: x**1.5,
        lambda x: x.maximum(1 - x),
        lambda x: x.minimum(x * 2),
        lambda x: x.logaddexp(x),
        lambda x: x.abs() ** (x + 2),
        lambda x: x.xlogy(x + 2),
        lambda x: (x * 0 + 2).xlogy(x + 2),
        lambda x: x.clamp(x * 2, x * 0 + 3),
    ],
)
def test_kinks_take_torchs_side(op):
    check_gradients(op, torch.tensor([-1.0, 0, 0.5, 1, 2], dtype=torch.float64))


MASKED = {
    "logsumexp": lambda s, mask: s.masked_fill(mask, -math.inf).logsumexp(1),
    "logsumexp of all": lambda s, mask: s.masked_fill(mask, -math.inf).logsumexp((0, 1)),
    "logsumexp of a column": lambda s, mask: s.masked_fill(mask, -math.inf)[:, :1].logsumexp((0, 1)),
    "softmax": lambda s, mask: s.masked_fill(mask, -math.inf).softmax(1).nan_to_num() * s,
    "huge mask": lambda s, mask: s.masked_fill(mask, -1e30).softmax(1) * s,
    "min": lambda s, mask: s.masked_fill(mask, math.inf).amin(1),
    "logarithm": lambda s, mask: s.masked_fill(mask, 0).log().masked_fill(mask, 0).sum(1),
    "root": lambda s, mask: s.masked_fill(mask, -1).sqrt().masked_fill(mask, 0).sum(1),
    "overflow": lambda s, mask: s.masked_fill(mask, 1e4).exp().masked_fill(mask, 0).mean(1),
}


@pytest.mark.parametrize("name", MASKED)
def test_masked_entries_leave_gradients_finite(target, name):
    lengths = torch.arange(20) * 2  # the first row is masked whole
    mask = torch.arange(40) >= lengths[:, None]
    found = check_gradients(
        lambda x, y: MASKED[name](distances(x, y), mask), torch.randn(20, 2) / 2, torch.randn(40, 2) / 2
    )
    assert all(each.isfinite().all() for each in found)


def test_a_sharp_softmax_gives_its_winner_the_whole_gradient(target):
    x, y = torch.randn(40, 3), torch.randn(90, 3)
    check_gradients(lambda x, y: (0.3 - distances(x, y) / 3e-7).logsumexp(1), x, y)


@pytest.mark.parametrize("length", [5, 40])
def test_a_product_with_zeros_to_third_order(length):
    x = torch.rand(4, length, dtype=torch.float64) + 0.5
    x[torch.arange(length) < torch.arange(4)[:, None]] = 0
    weights = torch.randn(3, 4, length, dtype=torch.float64)
    results = []
    for product in (lambda x: LazyTensor(x).prod(1), lambda x: math.prod(x.unbind(1))):
        value = product(leaf := x.clone().requires_grad_())
        for each in weights:
            (slope,) = torch.autograd.grad(value.sum(), leaf, create_graph=True)
            results.append(slope)
            value = slope * each
    torch.testing.assert_close(results[:3], results[3:])


@pytest.fixture(params=[False, True], ids=["atomic", "deterministic"])
def determinism(request):
    torch.use_deterministic_algorithms(request.param)
    yield request.param
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_repeated_indices_add_up(target, determinism, dtype):
    index = torch.randint(-30, 20, (40, 25))
    check_gradients(
        lambda table, x: (table[index] * x).sum(1), torch.rand(30, 3).to(dtype), torch.rand(25, 3).to(dtype)
    )


def test_many_equal_terms_in_one_place_stay_accurate(target, determinism):
    index = torch.zeros(200_000, dtype=torch.int64)
    (ours,) = gradients(lambda table: (LazyTensor(table)[index] * 0.1).sum(), [torch.ones(20)])
    assert_accurate(ours, torch.eye(20, dtype=torch.float64)[0] * 20_000, torch.float32)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_small_table_that_every_pair_reads(target, axis):
    index, table = torch.randint(3, (130, 100)), torch.rand(3, 3)
    check_gradients(
        lambda table, x: ((table[:, index].movedim(0, 2) if axis else table[index]) * x).sum(1),
        table,
        torch.rand(100, 3),
    )


def test_a_scatter_keeps_places_of_any_size_apart(target, determinism):
    terms = torch.tensor([1e300, 1e-300, 5e-324, 0, math.inf, math.nan, 1.5e307], dtype=torch.float64).repeat(
        5
    )
    terms[-3] = -math.inf if determinism else 1
    index = torch.arange(7).repeat(5)
    (ours,) = gradients(lambda table: LazyTensor(table)[index].materialize(), [terms[:8]], terms)
    exact = torch.cat([terms.view(5, 7).sum(0), terms.new_zeros(1)])
    torch.testing.assert_close(ours, exact, rtol=1e-15, atol=0, equal_nan=True)


@pytest.mark.parametrize("determinism", [True], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_deterministic_scatter_ignores_the_order_of_its_terms(target, determinism, dtype):
    index, terms, order = (
        torch.randint(0, 20, (250,)),
        torch.randn(250, dtype=dtype).mul(5).sinh(),
        torch.randperm(250),
    )

    def scattered(order):
        return gradients(
            lambda table: LazyTensor(table)[index[order]].materialize(), [terms[:20]], terms[order]
        )[0]

    assert_same(scattered(order), scattered(order.flip(0)))


def test_a_table_read_by_pairs(target):
    def formula(table, x):
        return (table[(distances(x, x) * 3).long().clamp(max=len(table) - 1), ...] * x[:, 0]).sum(1)

    for length in (6, 30):
        check_gradients(formula, torch.randn(length), on_grid(50, 2))


@pytest.mark.parametrize(
    "repeat",
    [
        lambda s: s[6:36].view(10, 1, 3).expand(10, 40, 3),
        lambda s: s.unfold(0, 20, 2)[1:],
        lambda s: s.as_strided((5, 6, 30), (1, 1, 1)),
    ],
)
def test_an_input_that_repeats_its_elements_needs_no_gradient_of_its_shape(monkeypatch, target, repeat):
    monkeypatch.setattr(overlaps, "MIN_ELEMENTS", 0)
    s, seen = torch.randn(200, dtype=torch.float64, requires_grad=True), []
    (repeated := repeat(s)).grad_fn.register_prehook(seen.append)
    (ours,) = torch.autograd.grad(LazyTensor(repeated).sin().sum(-1).square().sum(), s)
    torch.testing.assert_close(ours, torch.autograd.grad(repeat(s).sin().sum(-1).square().sum(), s)[0])
    assert not seen


@pytest.mark.parametrize(
    "spelling", [lambda f: lambda x: f(LazyTensor(x)), lazyops.fuse], ids=["lazy", "fuse"]
)
def test_a_hook_on_an_input_that_repeats_its_elements_counts_or_is_refused(monkeypatch, spelling):
    def formula(x):
        return x[None].sin().sum()

    monkeypatch.setattr(overlaps, "MIN_ELEMENTS", 0)
    s = torch.randn(200, dtype=torch.float64, requires_grad=True)
    (windows := s.unfold(0, 20, 2)).register_hook(torch.square)
    torch.testing.assert_close(*(torch.autograd.grad(f(windows), s) for f in (spelling(formula), formula)))
    total = spelling(formula)(windows := s.unfold(0, 20, 2))
    windows.retain_grad()
    with pytest.raises(lazyops.UnsupportedOperationError, match="before the formula is evaluated"):
        total.backward()


def test_only_results_that_depend_on_a_leaf_require_a_gradient():
    x = LazyTensor(torch.rand(5, 30, requires_grad=True))
    values, indices = x.max_argmax(1)
    assert values.requires_grad and x.floor().sum().requires_grad
    assert not any(each.requires_grad for each in (indices, (x > 0).float().sum(), x.detach().sum()))


def test_empty_operands_get_empty_or_zero_gradients(target):
    x, y = torch.rand(4, 3), torch.rand(0, 3)
    for formula in (
        lambda x, y: distances(x, y).sum(1),
        lambda x, y: distances(y, x).amax(1),
        lambda x, y: torch.cat([x, y]).sum(0),
    ):
        check_gradients(formula, x, y)


def loops_over_pairs(program):
    return [kernel.name for kernel in program.kernels if kernel.name in ("pairwise", "product")]


def gaussian(x, y, v):
    return (-distances(LazyTensor(x), LazyTensor(y))).exp() @ v


@pytest.mark.parametrize("rows", [100_000, 70_000])
def test_a_kernel_sum_and_its_three_gradients_take_two_passes(programs, rows):
    gradients(gaussian, [torch.empty(rows, 3), torch.empty(100_000, 3), torch.empty(100_000, 1)])
    assert list(map(loops_over_pairs, programs)) == [["pairwise"], ["pairwise"]]


def test_gradients_that_nobody_asks_for_are_not_computed(programs):
    x, y, v = (torch.empty(shape, requires_grad=True) for shape in [(5000, 3), (7000, 3), (7000,)])
    torch.autograd.grad(gaussian(x, y, v).sum(), v)
    gaussian(x.detach(), y, v.detach()).sum().backward()
    assert [[output.shape for output in program.outputs] for program in programs[1:]] == [
        [(7000,)],
        [(5000,)],
        [(7000, 3)],
    ]


@pytest.mark.parametrize(
    "reduce",
    [
        lambda d: d.max(2),
        lambda d: d.min(2, lazy=True).sum(),
        lambda d: d.topk(3).values,
        lambda d: d[5, :, ::700].sum(),
        lambda d: d.diagonal().sum(1),
    ],
)
def test_the_gradient_of_what_is_picked_visits_no_other_pair(programs, reduce):
    gradients(
        lambda a, b: reduce(LazyTensor(a)[:, None] + b), [torch.empty(300, 3000), torch.empty(400, 3000)]
    )
    for kernel in programs[-1].kernels:
        visited = max(math.prod(variable.extent for variable in node.free) for node in kernel.task.nodes())
        assert visited <= 400 * 3000


@pytest.mark.parametrize(
    "reduce",
    [
        lambda d, v: d.softmax(1) @ v,
        lambda d, v: d.var(0),
        lambda d, v: d.amin(1),
        lambda d, v: d.max(),
        lambda d, v: d.prod(1),
        lambda d, v: d.reshape(-1, 50).logsumexp(0),
        lambda d, v: d.cumsum(1, lazy=True).max(1),
        lambda d, v: torch.cat([d, d.T])[1::2].sum(1),
        lambda d, v: LazyTensor(v).unfold(0, 50_000, 1).sin().sum(1) + d[0, 0],
    ],
)
def test_no_gradient_has_a_pairwise_buffer(programs, reduce):
    def twice(x, v):
        value = evaluated(reduce(distances(LazyTensor(x), LazyTensor(x)), v))
        return torch.autograd.grad(value.sin().sum(), x, create_graph=True)[0]

    gradients(twice, [torch.empty(100_000, 3), torch.empty(100_000)])
    for program in programs:
        most = GPU_WORKSPACE // 4 if any(kernel.strips for kernel in program.kernels) else 10**7
        assert all(math.prod(b.shape) <= most for b in (*program.outputs, *program.temporaries()))


def test_a_repeated_step_compiles_nothing(empty_cache):
    def step(rows, bandwidth):
        x, y = torch.rand(rows, 3), torch.rand(rows + 9, 3)
        gradients(
            lambda x, y: (distances(LazyTensor(x), LazyTensor(y)) / bandwidth).logsumexp(1).mean(), [x, y]
        )

    step(40, 0.5)
    before = lazyops.cache_info().compiles
    step(40, 0.7)
    step(50, 0.9)
    assert lazyops.cache_info().compiles == before


def test_deep_and_shared_graphs():
    def deep(x):
        for _ in range(500):
            x = x.sin()
        return x

    def shared(x):
        for _ in range(25):
            x = (x.sin() + x.cos()) * 1.5
        return x

    for formula in (deep, shared):
        check_gradients(formula, torch.rand(7, dtype=torch.float64))
