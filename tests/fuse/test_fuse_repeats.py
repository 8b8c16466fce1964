"""Repeated work: calls that skip the body are never stale and lose no effect, and loops stay cheap."""

import functools
import itertools
import math
import types
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import lazyops
from lazyops import fuse
from lazyops._codegen.runtime.plan import Plan
from lazyops._evaluation import plans
from lazyops._frontends.fuse.trace import Trace
from tests.fuse.test_fuse import N, pairs, points

SCALE = 2.0
WEIGHT = torch.ones(3)
SETTINGS = types.ModuleType("settings")
SETTINGS.scale = 2.0


def scaled(x, by=2.0, *, plus=0.5):
    return x * by * SCALE + plus


def reads_everything():
    shift = 1.0

    def function(x):
        terms = [scaled(x) + WEIGHT for _ in range(2)]
        return (terms[0] * terms[1] * SETTINGS.scale + math.exp(shift) + torch.ones(3)).sum(0)

    return function


CHANGES = {
    "global": lambda patch, f: patch.setitem(globals(), "SCALE", 3.0),
    "global tensor": lambda patch, f: patch.setitem(globals(), "WEIGHT", torch.rand(3)),
    "tensor in place": lambda patch, f: WEIGHT.add_(1),
    "closure": lambda patch, f: setattr(f.__closure__[0], "cell_contents", 2.5),
    "module attribute": lambda patch, f: patch.setattr(SETTINGS, "scale", 3.0),
    "default": lambda patch, f: patch.setattr(scaled, "__defaults__", (3.0,)),
    "keyword default": lambda patch, f: patch.setitem(scaled.__kwdefaults__, "plus", 1.5),
    "callee": lambda patch, f: patch.setitem(globals(), "scaled", lambda x: x * 0.3 * SCALE + 0.1),
}


@pytest.fixture
def traces(monkeypatch):
    calls, record = [], Trace.record
    monkeypatch.setattr(Trace, "record", lambda *args: calls.append(None) or record(*args))
    return calls


def test_questions_about_dtypes_are_no_reason_to_run_the_body(traces):
    def function(x):
        return x.to(torch.promote_types(x.dtype, torch.float32)).clamp(min=torch.finfo(x.dtype).eps).sum(0)

    fused = fuse(function)
    for x in [torch.randn(5, 3).half()] * 2 + [torch.randn(5, 3)] * 2:
        assert_close(fused(x), function(x))
    assert len(traces) == 2


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_change_is_seen_and_compiles_nothing(change, monkeypatch, traces):
    function, x = reads_everything(), torch.randn(5, 3)
    fused = fuse(function)
    before = fused(x)
    assert_close(fused(x), before)
    assert len(traces) == 1
    compiles = lazyops.cache_info().compiles
    change(monkeypatch, function)
    assert_close(fused(x), function(x))
    assert not torch.equal(fused(x), before)
    assert lazyops.cache_info().compiles == compiles


def test_lists_and_dicts_are_read_at_every_call_and_are_no_reason_to_run_the_body(traces):
    weights, rules = [torch.ones(3), 2.0], {"even": lambda x: x * x, "odd": lambda x: x}

    def function(parts, kind):
        return (rules[kind](parts[0] - parts[1]) * weights[0] * weights[-1]).sum(0)

    fused = fuse(function)
    changes = (
        lambda: None,
        lambda: weights.append(5.0),
        lambda: weights.__setitem__(0, torch.rand(1)),
        lambda: rules.update(even=lambda x: x.abs()),
    )
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(3):
            parts = [torch.randn(5, 3), torch.randn(5, 3)]
            assert_close(fused(parts, "even"), function(parts, "even"))
        assert len(traces) == count


@pytest.mark.parametrize(
    "effect",
    [
        lambda state, x: state["log"].append(1),
        lambda state, x: state["log"].reverse(),
        lambda state, x: state.update(last=x),
        lambda state, x: state.update(calls=state["calls"] + 1),
        lambda state, x: state.update(log=[*state["log"]]),
    ],
)
def test_a_call_that_changes_a_container_does_so_each_time(effect):
    def function(state, x):
        effect(state, x)
        return x.sum(0)

    fused, x = fuse(function), torch.ones(3)
    for _ in range(3):
        own, plain = ({"log": (log := [1, 2]), "last": None, "calls": 0} for _ in range(2))
        own_log = own["log"]
        assert fused(own, x) == function(plain, x)
        assert own == plain and (own["log"] is own_log) == (plain["log"] is log)


def test_a_list_that_holds_itself_or_is_long_is_read_too():
    cycle, long = [2.0], [1.0] * 1000
    cycle.append(cycle)
    for numbers in (cycle, long):
        fused = fuse(lambda x, numbers=numbers: (x * numbers[0]).sum(0))
        for numbers[0] in (2.0, 2.0, 3.0):
            assert fused(torch.ones(3)) == 3 * numbers[0]


def test_positions_follow_an_index_that_is_a_tensor():
    def function(x, row):
        return (pairs(x, x) < (2 * x)[row].abs().sum()).nonzero()

    x, fused = torch.arange(3.0 * N).reshape(N, 3), fuse(function)
    for row in torch.tensor([0, 40]):
        assert_close(fused(x, row.clone()), function(x, row))


def test_arguments_that_are_equal_but_not_the_same():
    def function(x, y, number):
        return (x - y.T) / number * 1, x * number

    fused, x, y = fuse(function), torch.arange(1, 5).view(2, 2), torch.ones(2, 2, dtype=torch.int64)
    for arguments in [(x, x, 1), (x, y, 1), (x, y, 1.0), (x, y, 0.0), (x, y, -0.0), (x.T, y, 1)] * 2:
        assert_close(fused(*arguments), function(*arguments), equal_nan=True)


def test_gradient_mode_is_seen():
    fused, x = fuse(lambda x: x.sum(0)), torch.ones(3, requires_grad=True)
    with torch.no_grad():
        assert not fused(x).requires_grad
    assert fused(x).requires_grad and not fused(x.detach()).requires_grad


def test_nested_fused_function_is_replayed_and_followed(monkeypatch, traces):
    inner, x = fuse(scaled), torch.ones(3)
    outer = fuse(lambda x: inner(x).sum())
    assert outer(x) == outer(x) == 13.5 and len(traces) == 1
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    assert outer(x) == 7.5


@pytest.mark.parametrize("owner", ["fused", "product", "torch's function", "tensors", "method"])
def test_an_attribute_is_read_at_every_call(owner, monkeypatch):
    inner, relu, x = fuse(scaled), torch.nn.functional.relu, torch.ones(3)
    holder, function = {
        "fused": (inner, lambda x: inner(x) * inner.scale),
        "product": (lazyops.linalg.matmul, lambda x: x * lazyops.linalg.matmul.scale),
        "torch's function": (relu, lambda x: x * relu.scale),
        "tensors": (torch.Tensor, lambda x: x * x.scale),
        "method": (SETTINGS, lambda x: x.rescaled()),
    }[owner]
    monkeypatch.setattr(torch.Tensor, "rescaled", lambda x: x * SETTINGS.scale, raising=False)
    fused = fuse(function)
    for scale in (2.0, 2.0, 5.0):
        monkeypatch.setattr(holder, "scale", scale, raising=False)
        assert_close(fused(x), function(x))


def gaps(x, y):
    return (x[:, None] - y[None]).abs().sum(1)


def repeated(function, *arguments):
    """Fused, and called until it goes straight to its plan."""
    fused = fuse(function)
    for _ in range(3):
        assert_close(fused(*arguments), function(*arguments))
    return fused


@pytest.fixture
def plans_run(monkeypatch):
    seen, call = [], Plan.__call__
    monkeypatch.setattr(Plan, "__call__", lambda plan, *rest: seen.append(plan) or call(plan, *rest))
    return seen


def test_repeated_call_looks_up_no_plan(target):
    x, y = torch.randn(5), torch.randn(7)
    fused, before, hits = repeated(gaps, x, y), plans.plan_for.cache_info(), lazyops.cache_info().hits
    assert_close(fused(x + 1, y), gaps(x + 1, y))
    assert (plans.plan_for.cache_info(), lazyops.cache_info().hits) == (before, hits + 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T[None].sum(1),
        lambda x: (x[1:, 2] * x[:-1, 0]).sum(),
        lambda x: x.T.reshape(-1).cumsum(0),
        lambda x: x.T.contiguous().cumsum(1),
        lambda x: x.view(torch.int32).amax(0),
        lambda x: x.view(2, 12).sort(1).values * 2,
        lambda x: x.view(2, 12).topk(12).indices,
        lambda x: x[:0].sum(0),
        lambda x: (x.split(2, 1)[2].T * x.unbind(1)[1] + x.chunk(2)[0].T[:2, :1]).sum(1),
    ],
)
def test_repeated_call_reads_views_of_its_new_arguments(target, function):
    x = torch.randn(4, 6)
    assert_close(repeated(function, torch.randn(4, 6))(x), function(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_repeated_call_sees_alignment_signs_and_tangents(target, plans_run):
    memory = torch.randn(65)
    x, y = memory[:64], torch.randn(7)
    fused = repeated(gaps, x, y)
    assert_close(fused(memory[1:], y), gaps(memory[1:], y))
    assert plans_run[-1] is not plans_run[0]
    fused(x, y)
    assert_close(fused(torch._neg_view(x), y), gaps(-x, y))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones(64))
        assert_close(*(forward_ad.unpack_dual(function(dual, y)).tangent for function in (fused, gaps)))
    y.untyped_storage().resize_(0)
    with pytest.raises((TypeError, RuntimeError)):
        fused(x, y)


def test_repeated_call_sees_options_and_modes(monkeypatch, plans_run):
    def pick(x, index):
        return (x * 2)[index].sum()

    x, index = torch.arange(5.0), torch.tensor([1, 2])
    with lazyops.options(check_bounds=False):
        fused = repeated(pick, x, index)
        assert fused(x, index + 9) == 16
    with pytest.raises(IndexError):
        fused(x, index + 9)
    plain = plans_run[-1]
    assert fused(x, index) == 6 and plans_run[-1] is plain
    torch.use_deterministic_algorithms(True)
    try:
        assert fused(x, index) == 6 and plans_run[-1] is not plain
    finally:
        torch.use_deterministic_algorithms(False)
    assert fused(x, index) == 6 and plans_run[-1] is plain
    monkeypatch.setenv("LAZYOPS_BACKEND", "gpu")
    with pytest.raises(ValueError, match="LAZYOPS_BACKEND"):
        fused(x, index)


def test_repeated_call_compiles_again_after_the_cache_is_cleared(target, empty_cache):
    x, y = torch.randn(5), torch.randn(7)
    fused = repeated(gaps, x, y)
    lazyops.cache_clear()
    assert_close(fused(x, y), gaps(x, y))
    assert lazyops.cache_info() == (0, 1)


def test_repeated_call_is_seen_by_what_replaces_the_launch(request):
    x, y = torch.randn(5), torch.randn(7)
    fused, programs = repeated(gaps, x, y), request.getfixturevalue("programs")
    for _ in range(3):
        fused(x, y)
    assert len(programs) == 3


def test_keywords_are_not_taken_for_pairs():
    fused, x = fuse(lambda x, *pairs, by=1: x * (by + len(pairs))), torch.ones(3)
    assert fused(x, by=5)[0] == 5 and fused(x, ("by", 5))[0] == 2


def effects():
    count, log, total, ticks = 0, [], torch.zeros(()), iter(range(9))

    def counts(x):
        nonlocal count
        count += 1
        return x * count

    def appends(x):
        log.append(None)
        return x * len(log)

    def accumulates(x):
        total.add_(1)
        return x * total

    def disguised(like):
        return functools.wraps(like)(lambda value: value * next(ticks))

    as_math, as_torch = disguised(math.exp), disguised(torch.exp)
    return [
        counts, appends, accumulates, lambda x: x.add_(1) * 2, lambda x: x + torch.rand(3),
        lambda x: torch.nn.functional.dropout(x.repeat(20) * 2) + 1, lambda x: x * as_math(1.0),
        lambda x: as_torch(x), lambda x: x * 2 if x.sum() > 4 else x.add_(1) * 3,
    ]  # fmt: skip


@pytest.mark.parametrize("position", range(len(effects())))
def test_effects_happen_at_every_call(position):
    def calls(function):
        torch.manual_seed(0)
        x = torch.ones(3)
        return [function(x) for _ in range(3)]

    assert_close(calls(fuse(effects()[position])), calls(effects()[position]))


def test_number_read_from_a_tensor_is_read_again():
    fused, x, k = (
        fuse(lambda x, k: (x[:k] * 2).sum() + (x * 2).topk(k).values[-1]),
        torch.arange(5.0),
        torch.tensor(2),
    )
    assert fused(x, k) == 8
    assert fused(x, k.add_(1)) == 10


def iterate(x, count, branches):
    f = x[:, 0]
    for _ in range(count):
        f = 0.5 * (f[None] - pairs(x, x)).logsumexp(1) + 0.01 * torch.randn(len(x), dtype=x.dtype)
        if branches and f.abs().max() > 100:
            break
    return f


@pytest.mark.parametrize("branches", [False, True])
def test_iterations_of_a_loop_share_their_kernels(branches, empty_cache):
    x, fused = points(40, requires_grad=True), fuse(iterate)
    fused(x, 200, branches).sum().backward()
    compiles = lazyops.cache_info().compiles
    outcomes = []
    for function in (fused, iterate):
        torch.manual_seed(1)
        result = function(x, 400, branches)
        outcomes.append((result, *torch.autograd.grad(result.sum(), x)))
    assert_close(*outcomes)
    assert lazyops.cache_info().compiles <= compiles + 2  # the last stages may differ


def test_long_loop_lets_go_of_earlier_iterations():
    @fuse
    def walk(x):
        position, steps = x, []
        for _ in range(8000):
            step = torch.rand(3)
            steps.append(weakref.ref(step))
            position = position * 1.0 + step
        return position, sum(step() is not None for step in steps)

    position, held = walk(torch.zeros(1, 3))
    assert held < 1000 and (position - 4000).abs().max() < 200


def test_large_table_filled_cell_by_cell():
    def warp(x, y):
        table = torch.full((N, N), 9.0)
        table[0, 0] = x[0] - y[0]
        for i, j in itertools.product(range(1, 12), repeat=2):
            table[i, j] = (x[i] - y[j]).abs() + min(table[i - 1, j], table[i, j - 1], table[i - 1, j - 1])
        return table

    x, y = torch.randn(2, N)
    torch.testing.assert_close(lazyops.fuse(warp)(x, y), warp(x, y))


def test_pairwise_value_is_no_table():
    @lazyops.fuse
    def accumulate(x):
        k = pairs(x, x)
        for i in range(1, N):
            k[i] = k[i - 1] + 1

    with pytest.raises(NotImplementedError, match="__setitem__ cannot be fused, as a formula takes at most"):
        accumulate(torch.randn(5000, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: torch.nn.functional.one_hot(k),
        lambda x, k: x.topk(k).values,
        lambda x, k: x.tril(k),
        lambda x, k: x.norm(p=k),
        lambda x, k: x.expand(k, 3, 4) + 1,
        lambda x, k: (x + 1)[:, :k],
        lambda x, k: (x + 1).roll(k, 1),
        lambda x, k: (x + 1)[:, torch.arange(4) < k],
    ],
)
def test_a_tensor_that_shapes_the_formula_is_read_at_every_call(function):
    x, fused = torch.rand(3, 4), lazyops.fuse(function)
    for k in torch.tensor([1, 2, 1]):
        torch.testing.assert_close(fused(x, k), function(x, k))


def test_pieces_of_an_argument_are_no_reason_to_run_the_body(traces):
    def function(x):
        q, k, v = x.split(2, dim=1)
        return (q @ k.T).softmax(-1) @ v

    fused = fuse(function)
    for _ in range(3):
        x = torch.randn(40, 6, requires_grad=True)
        assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (fused, function)))
    assert len(traces) == 1
