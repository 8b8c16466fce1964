"""Python loops compile a few kernels however long they are, and store no pairs beyond the workspace."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import lazyops
from benchmarks.loops import LOOPS, best_path, best_score, scalings
from lazyops import _options, fuse
from lazyops._compat import torch_internals, torch_modes
from lazyops._evaluation import plans
from lazyops._evaluation.strips import planning
from lazyops._frontends.fuse import loops, memory, stencils, values
from tests import thresholds
from tests.fuse.test_fuse_repeats import traces  # noqa: F401

pytestmark = pytest.mark.usefixtures("any_backend")


def random(*shapes, dtype=torch.float64):
    return [torch.rand(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def derivatives(function, inputs, order=1):
    found = [function(*inputs)]
    for left in reversed(range(order)):
        loss = sum(each.sin().sum() for each in found)
        found += torch.autograd.grad(loss, inputs, create_graph=bool(left), materialize_grads=True)
    return found


def assert_matches(function, inputs, order=1):
    assert_close(derivatives(fuse(function), inputs, order), derivatives(function, inputs, order))


@pytest.fixture
def launched():
    """The distinct flat graphs that run."""
    seen = set()

    def runner(flat, tensors, scalars, setting):
        seen.add(flat)
        return plans.run_without_cache(flat, tensors, scalars, setting)

    with _options.changed(runner=runner):
        yield seen


@pytest.fixture
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(loops, "MAX_ON_CPU", 0)


@pytest.mark.parametrize(
    ("name", "steps"), [("selective-scan", 40), ("discretised-scan", 40), ("soft-dtw", 12)]
)
def test_small_values_are_left_to_torch(name, steps, launched):
    loop = LOOPS[name]
    assert_matches(lambda *x: loop.function(*x, steps), random(*loop.shapes(8, steps)))
    assert len(launched) < 25 and sum(len(flat.steps) for flat in launched) < 700


@pytest.mark.parametrize("name", ["selective-scan", "discretised-scan"])
def test_the_steps_of_a_large_scan_share_their_programs(name, nothing_is_small, launched):
    loop, counts = LOOPS[name], []
    for steps in (18, 24):
        launched.clear()
        assert_matches(lambda *x: loop.function(*x, steps), random(*loop.shapes(40, steps)))  # noqa: B023
        counts.append(len(launched))
    assert counts[1] <= counts[0]


def test_the_last_steps_of_a_long_scan_are_like_the_rest(monkeypatch, nothing_is_small, launched):
    monkeypatch.setattr(values, "CUT_EVERY", 150)
    loop = LOOPS["selective-scan"]
    assert_matches(lambda *x: loop.function(*x, 20), random(*loop.shapes(40, 20)))
    assert max(len(flat.steps) for flat in launched) < 60


def test_a_write_through_one_of_many_slices():
    def function(x):
        k = torch.cdist(x, x + 1) + 1
        rows = [k[i] for i in range(12)]
        rows[10].mul_(2)
        return k.sum(0) + rows[10] + rows[11]

    assert_matches(function, random((400, 3)))


@pytest.mark.parametrize("function", [best_score, best_path])
def test_a_pure_loop_of_small_values_is_traced_once(function, traces):  # noqa: F811
    fused = fuse(function)
    for _ in range(3):
        inputs = torch.randn(40, 20), torch.randn(20, 20)
        assert torch.equal(fused(*inputs), function(*inputs))
    assert len(traces) == 1


def test_a_loop_writes_to_its_argument_once():
    def function(x):
        for _ in range(40):
            x[0] += (x[1] * 0.5).tanh()
        return x.sum()

    fused, ours, theirs = fuse(function), torch.ones(2, 3), torch.ones(2, 3)
    for _ in range(2):
        assert_close((fused(ours), ours), (function(theirs), theirs))


def _settled(x):
    for _ in range(20):
        x = (x - x.mean(0)).tanh()
    return x


def test_pairs_after_a_loop_stay_lazy_whatever_the_data():
    def function(x, flag):
        x = _settled(x)
        return torch.cdist(x, x).inverse() if flag else x

    thresholds.force(planning.Limits, workspace=500_000)
    fused, x = fuse(function), torch.randn(500, 3)
    for _ in range(2):
        assert_close(fused(x, torch.tensor(False)), _settled(x))
    with pytest.raises(lazyops.UnsupportedOperationError, match="inverse"):
        fused(x, torch.tensor(True))


def test_a_write_in_a_loop_comes_after_the_reads_before_it():
    def function(x):
        total = x[0]
        waiting = torch.cdist(x, x)
        for _ in range(60):
            total = total * 0.5 + x[1]
            x[1].add_(1)
        return total, waiting.sum(1)

    x = torch.randn(500, 3, dtype=torch.float64)
    assert_close(fuse(function)(x.clone()), function(x))


def test_a_write_below_the_function_mode_is_seen_after_a_loop():
    def function(x):
        settled = _settled(x)
        waiting = torch.cdist(x, x + 1)
        with torch_internals.without_torch_functions():
            x.mul_(2)
        return settled, waiting.sum(1)

    x = torch.randn(500, 3, dtype=torch.float64)
    assert_close(fuse(function)(x.clone()), function(x))
    assert not torch_modes.is_intercepted()


def test_impossible_states_of_a_long_loop_get_no_gradient():
    def forward(start, moves):
        for _ in range(30):
            start = (start[:, None] + moves).logsumexp(0)
        return start[0]

    start, moves = random((2,), (2, 2))
    fused, barred = fuse(forward), torch.tensor([0, -math.inf])
    for _ in range(2):
        (gradient,) = torch.autograd.grad(fused(start + barred, moves + barred), moves)
        assert_close(gradient, torch.tensor([[30.0, 0], [0, 0]]).double())


def test_a_loop_under_a_checkpoint():
    fused, inputs = fuse(_settled), random((5, 3))
    found = derivatives(lambda x: checkpoint(fused, x, use_reentrant=False), inputs)
    assert_close(found, derivatives(_settled, inputs))


def _with_marginals(p):
    p = p * (torch.linspace(0, 1, len(p), dtype=p.dtype) / (p.sum(1) + 1e-9))[:, None]
    return (-1 / p.sum(0)) * p


def _in_place(p):
    for dim in (0, 1):
        p /= p.sum(dim, keepdim=True).detach()
        p /= 3
    return p


ROUNDS = {
    "marginals": _with_marginals,
    "in place": _in_place,
    "norms": lambda p: F.normalize(F.normalize(p, dim=1), p=1, dim=0),
    "logarithms": lambda p: (p - p.logsumexp(1, keepdim=True)).log_softmax(0),
    "checked": lambda p: (p := p / p.sum(1, keepdim=True)) / p.sum(0) if p.sum() > 0 else p,
}


@pytest.mark.parametrize("step", ROUNDS.values(), ids=ROUNDS)
def test_rounds_of_scalings_share_their_programs(step, nothing_is_small, launched):
    def function(x, y):
        p = (-torch.cdist(x, y)).exp() + 0.1
        for _ in range(15):
            p = step(p)
        return p @ y

    assert_matches(function, random((150, 2), (120, 2)))
    assert max(len(flat.steps) for flat in launched) < 500 and len(launched) < 40


def test_scalings_that_drift_apart_keep_their_digits(nothing_is_small):
    """Each round multiplies the factors of the rows by 20, and divides those of the columns."""
    x, y = torch.rand(40, 3), torch.rand(800, 3)
    expected = scalings(x.double(), y.double(), 40)
    assert_close(fuse(scalings)(x, y, 40), expected.float(), rtol=2e-6, atol=0)


def test_a_value_over_its_own_maximum_reaches_one_after_many_scalings(nothing_is_small):
    @fuse
    def function(x):
        p = (-torch.cdist(x, x + 0.1)).exp()
        for dim in (0, 1) * 4:
            p = p / p.sum(dim, keepdim=True)
        return (p / p.amax(1, keepdim=True) == 1).any(1)

    assert function(torch.rand(200, 3)).all()


@pytest.mark.parametrize("fits", [False, True])
def test_pairs_that_a_loop_updates_are_stored_if_they_fit(fits, monkeypatch, nothing_is_small, launched):
    def function(x, y):
        p = -torch.cdist(x, y)
        for dim in (0, 1) * 4 + (0,):
            p = (p * p.sum(dim, keepdim=True) / 99).sin()
        return p @ y

    monkeypatch.setattr(memory, "workspace_bytes", lambda device: 8 * 150 * 120 * (16 if fits else 3))
    inputs = [each.detach().requires_grad_(fits) for each in random((150, 2), (120, 2))]
    assert_matches(function, inputs, order=int(fits))
    assert fits == any(flat.steps[each][2] == (150, 120) for flat in launched for each in flat.outputs)


def _rolled(d):
    return (d + d.roll(1, 0) + d.roll(-1, 0) + d.roll(1, 1) + d.roll(-2, 1)) / 5


def _sliced(d):
    return (d[1:-1, 1:-1] + d[2:, 1:-1] * d[:-2, 1:-1] - d[1:-1, 2:] ** 2 + d[1:-1, :-2]).tanh()


def _with_edges(d):
    above, left = torch.cat([d[:1], d[:-1]]), torch.cat([d[:, :1], d[:, :-1]], 1)
    return torch.where(above > left, above, left * 0.9).minimum(d + 0.1) - d.mean(0) / 9


STENCILS = {
    "rolled": (_rolled, 4, lambda d, x: d.amin(1)),
    "down the columns": (_rolled, 2, lambda d, x: d.logsumexp(0) + d.var() + d.detach().max()),
    "product": (_rolled, 2, lambda d, x: d.softmax(1).T @ x),
    "picked": (
        _rolled,
        3,
        lambda d, x: (best := d.topk(2)).indices * best.values + d.gather(1, best.indices + 0),
    ),
    "sliced": (_sliced, 7, lambda d, x: d.sum() + d.diagonal()),
    "edges": (_with_edges, 3, lambda d, x: d.T.sum(1)),
}


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def _stencil(step, steps, finish):
    def function(x, y):
        d = torch.cdist(x, y)
        for _ in range(steps):
            d = step(d)
        return finish(d, x)

    return function


@pytest.fixture
def small_tiles(monkeypatch, nothing_is_small):
    monkeypatch.setattr(memory, "workspace_bytes", lambda device: 8 * stencils.SHARES * 3000)
    monkeypatch.setattr(stencils, "MIN_TILE", 60)


@pytest.mark.parametrize("case", STENCILS.values(), ids=STENCILS)
def test_stencils_run_on_tiles(case, small_tiles, launched):
    assert_matches(_stencil(*case), random((70, 2), (81, 2)))
    assert max(len(flat.steps) for flat in launched) < 100


def test_second_derivatives_of_a_stencil_that_is_the_result(small_tiles, monkeypatch):
    monkeypatch.setattr(stencils, "MAX_REPEATS", 20)
    assert_matches(_stencil(_sliced, 2, lambda d, x: d), random((70, 3), (81, 3)), order=2)


def test_no_pass_of_a_stencil_stores_its_pairs(small_tiles):
    fused, inputs = fuse(_stencil(*STENCILS["rolled"])), random((100, 2), (110, 2))
    with Largest() as largest:
        derivatives(fused, inputs)
    assert 1000 < largest.elements < 100 * 110 / 2


def test_many_long_functions_are_not_inlined(target, nothing_is_small):
    def function(x):
        d = z = x[:, None] - x
        for _ in range(33):
            z = ((z * 0.7 + d).sin() + 2) ** 0.7
        return z.sum(1)

    fused, x = fuse(function), torch.rand(140)
    assert_close(fused(x), function(x.double()).float())
    assert all("noinline" in fused.source(x, target=each) for each in ("c", "triton"))
