"""In autograd a formula behaves as dense torch's operations do: what it saves, frees and hands back."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lazyops
from lazyops import LazyTensor
from lazyops._evaluation import copies

pytestmark = pytest.mark.usefixtures("any_backend")


def lazy(formula):
    return lambda *tensors: formula(*map(LazyTensor, tensors))


def kept(x):
    """The keyword that keeps a reduction lazy."""
    return {"lazy": True} if isinstance(x, LazyTensor) else {}


def gauss(x, y):
    return (-((x[:, None] - y[None]) ** 2).sum(-1, **kept(x))).exp().sum(1)


SPELLINGS = pytest.mark.parametrize("spelling", [lazy, lazyops.fuse])
# torch saves none of their inputs, only what it computes from them.
SAVING_NO_INPUT = {
    "gauss": gauss,
    "nearest": lambda x, y: ((x[:, None] - y[None]) ** 2).amin(0),
    "scaled": lambda x, y: (x * 2).matmul((y + 1).T, **kept(x)).logsumexp(1),
    "masked": lambda x, y: (x[:, None] + y[None]).where(y[None] > 0, 0).sin().sum(1),
    "running": lambda x, y: (x.exp() + y.exp()).logcumsumexp(0),
}


def points(*shape):
    return torch.randn(*shape or (40, 3), dtype=torch.float64, requires_grad=True)


@SPELLINGS
@pytest.mark.parametrize("formula", SAVING_NO_INPUT.values(), ids=SAVING_NO_INPUT)
@pytest.mark.parametrize("route", ["array", "data", "counted"])
def test_a_buffer_that_is_refilled_before_backward(spelling, formula, route):
    x, batches = points(), torch.randn(3, 40, 3, dtype=torch.float64)

    def gradient(function):
        array = np.zeros((40, 3))
        buffer, loss = torch.from_numpy(array), 0
        for batch in batches:
            if route == "array":
                array[:] = batch.numpy()
            else:
                (buffer.data if route == "data" else buffer).copy_(batch)
            loss = loss + function(x, buffer).sum()
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        buffer.zero_()
        return first, torch.autograd.grad(first.square().sum() + x.sum(), x)

    assert_close(gradient(spelling(formula)), gradient(formula))


@SPELLINGS
def test_a_parameter_that_is_updated_before_backward(target, spelling):
    def gradients(function):
        torch.manual_seed(1)
        x, y = points(), points()
        total = function(x, y).sum()
        with torch.no_grad():
            x.mul_(3), y.zero_()
        return torch.autograd.grad(total, (x, y))

    assert_close(gradients(spelling(gauss)), gradients(gauss))


def saved_memory(function, *inputs):
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.add(tensor.untyped_storage().data_ptr()) or tensor, lambda tensor: tensor
    ):
        result = function(*inputs)
    return result, [tensor.untyped_storage().data_ptr() in saved for tensor in inputs]


@SPELLINGS
def test_the_operands_of_a_product_are_held_as_torch_holds_them(spelling):
    def formula(a, b):
        return (a[:, None] * b[None]).exp().sum(1)

    a, b = points(), points()
    assert saved_memory(spelling(formula), a, b)[1] == saved_memory(formula, a, b)[1] == [True, True]
    total = spelling(formula)(a, b).sum()
    with torch.no_grad():
        b += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize(
    "formula",
    [
        lambda q, k: (q @ k.mT).softmax(-1) @ k,
        lambda q, k: (q.transpose(1, 2) @ k.permute(0, 2, 3, 1)).logsumexp(-1),
        lambda q, k: torch.einsum("bihd,bjhd->bhij", q, k).logsumexp(-1),
        lambda q, k: (q[:1] @ k[:, :1].mT).logsumexp(-1),
        lambda q, k: F.cross_entropy(q.flatten(0, 2) @ k.flatten(0, 2).T, torch.arange(200)),
        lambda q, k: torch.cdist(q, k).sum(-1),
    ],
)
def test_fuse_copies_just_the_inputs_that_torch_does_not_hold(formula):
    q, k = points(2, 10, 10, 4), points(2, 10, 10, 4)
    fused = lazyops.fuse(formula)
    for _ in range(2):
        assert saved_memory(fused, q, k)[1] == saved_memory(formula, q, k)[1]


def saved_bytes(function, *inputs):
    """Beside the inputs' own."""
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.setdefault(x.untyped_storage().data_ptr(), x) is None or x, lambda x: x
    ):
        result = function(*inputs)
    own = {each.untyped_storage().data_ptr() for each in inputs}
    return result, sum(x.untyped_storage().nbytes() for start, x in saved.items() if start not in own)


@SPELLINGS
@pytest.mark.parametrize("table_needs_gradient", [False, True])
def test_of_a_large_table_only_the_rows_that_are_read_are_saved(target, spelling, table_needs_gradient):
    def formula(table, weights):
        return (table[rows] * weights + table[:5].sum(0)).sin().sum()

    table, weights, rows = (
        points(30_000, 4).requires_grad_(table_needs_gradient),
        points(4),
        torch.arange(9) * 7,
    )
    sources = [each for each in (table, weights) if each.requires_grad]
    expected = torch.autograd.grad(formula(table, weights), sources)
    total, saved = saved_bytes(spelling(formula), table, weights)
    table.data.zero_()
    assert saved < 2000
    assert_close(torch.autograd.grad(total, sources), expected)


@SPELLINGS
def test_the_rounds_of_a_loop_share_their_copy_while_the_input_is_unchanged(target, spelling):
    def rounds(step, x, y):
        f = y[:, 0]
        for count in range(12):
            y.data.add_(count == 6)
            f = step(x, y, f)
        return f.sum()

    def step(x, y, f):
        return (f - ((x[:, None] - y[None]) ** 2).sum(-1, **kept(x)) / 9999).logsumexp(1)

    x = points(20, 8192 if target[1] == "cuda" else 512)
    y = torch.randn_like(x)
    expected = torch.autograd.grad(rounds(step, x, y.clone()), x)
    total, saved = saved_bytes(functools.partial(rounds, spelling(step)), x, y)
    assert saved < 4 * x.nbytes
    assert_close(torch.autograd.grad(total, x), expected)


def test_nothing_is_copied_that_the_backward_pass_does_not_read(monkeypatch):
    copied, copy_of = [], copies.copy_of
    monkeypatch.setattr(copies, "copy_of", lambda tensor: copied.append(tensor) or copy_of(tensor))
    x, y = points(), points()
    total = (LazyTensor(x) * 2 + LazyTensor(y).sin()).sum()
    assert [tensor is y for tensor in copied] == [True]
    assert_close(torch.autograd.grad(total, (x, y)), (torch.full_like(x, 2), y.cos()))


@SPELLINGS
def test_a_sum_may_be_written_to(spelling):
    def formula(x, shift):
        return (x[:, None] - x[None] + shift).exp().sum(1)

    x, shift = points(40).detach(), points(1)
    found, exact = (
        torch.autograd.grad(f(x, shift).add_(1).sum(), shift) for f in (spelling(formula), formula)
    )
    assert_close(found, exact)


INDEPENDENT = {
    "own inputs": lambda x, y: (x.exp().sum(), y.exp().sum()),
    "one input": lambda x, y: (x.exp().sum(), x.sin().sum()),
    "written twice": lambda x, y: (gauss(x, y).sum(), gauss(x, y).mean()),
    "a common sum": lambda x, y: ((z := x + y).exp().sum(), z.sin().sum()),
    "a detached input": lambda x, y: (gauss(x, (y * 2).detach()).sum(), gauss((x * 2).detach(), y).sum()),
    "a mask": lambda x, y: (x.where(y > 1, 0).exp().sum(), y.sum()),
}


@pytest.mark.parametrize("function", INDEPENDENT.values(), ids=INDEPENDENT)
def test_independent_results_take_a_backward_pass_each(target, function):
    # A graph behind an input must be left to the one result that depends on it.
    is_behind = function not in (INDEPENDENT["written twice"], INDEPENDENT["a common sum"])

    def gradients(function):
        torch.manual_seed(1)
        x, y = points(), points()
        first, second = function(x, y.exp() if is_behind else y)
        return [torch.autograd.grad(each, (x, y), allow_unused=True) for each in (first, second)]

    fused = lazyops.fuse(function)
    for _ in range(2):
        assert_close(gradients(fused), gradients(function))


def test_independent_results_still_share_their_forward_program(programs):
    x, y, v = points(), points(), points()

    @lazyops.fuse
    def both(x, y, v):
        kernel = (-torch.cdist(x, y)).exp()
        return kernel.sum(1), kernel @ v

    sums, products = both(x, y, v)
    assert len(programs) == 1 and sums.grad_fn is not products.grad_fn


def attention_and_totals(x, y, v):
    scores = x @ y.T
    return scores.logsumexp(0), scores.softmax(1) @ v, scores.sigmoid().sum(1)


@pytest.mark.parametrize("used", [(0, 1, 2), (1, 2), (0, 2), (0,), (1,)], ids=str)
@pytest.mark.parametrize("order", [1, 2])
def test_results_that_share_pairs_but_not_inputs(target, used, order):
    def gradients(function):
        torch.manual_seed(1)
        inputs = points(70, 3), points(80, 3), points(80, 2)
        results = function(*inputs)
        loss = sum(results[k].sin().sum() for k in used)
        if order == 2:
            loss = torch.autograd.grad(loss, inputs[1], create_graph=True)[0].square().sum()
        found = torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True)
        loss.backward()
        return found, [each.grad for each in inputs]

    fused = lazyops.fuse(attention_and_totals)
    for _ in range(2):
        assert_close(gradients(fused), gradients(attention_and_totals))


def test_such_results_share_a_backward_program_and_still_keep_their_own_edges():
    x, y, base = points(70, 3), points(80, 3), points(80, 2)
    fused, v = lazyops.fuse(attention_and_totals), base.exp()
    assert fused.explain(x, y, v, backward=True).split("backward pass")[1].count("backend:") == 1
    results = fused(x, y, v)
    results[0].sum().backward()
    assert base.grad is None
    v.sum().backward()  # whose graph has not been freed
    assert_close(base.grad, v)


def test_a_lazy_tensors_gradient_is_laid_out_like_its_input(target):
    a, b = points(), points(400, 3)
    transposed = points(3, 40).T
    total = (LazyTensor(a) + transposed).matmul(b.T, lazy=True).logsumexp(1).mean()
    found = torch.autograd.grad(total, (a, b, transposed))
    assert [each.stride() for each in found] == [(3, 1), (3, 1), (1, 40)]
    assert_close(found, torch.autograd.grad(((a + transposed) @ b.T).logsumexp(1).mean(), (a, b, transposed)))
