import math

import numpy as np
import pytest
import torch

import lazyops
from lazyops.keops import numpy as keops_numpy
from lazyops.keops.torch import Genred, LazyTensor, Vi, Vj, generic_argkmin, generic_argmin, generic_logsumexp
from lazyops.keops.torch.cluster import from_matrix
from tests.keops.comparing import assert_close, assert_same_with_gradients
from tests.oracle import assert_accurate

K = 2


def _smallest(f, axis):
    return tuple(x.movedim(axis, -2).squeeze(-1) for x in f.topk(K, axis, largest=False))


# The name in Genred: the method, and the dense result from the formula, its weights and the axis.
REDUCTIONS = {
    "Sum": ("sum", lambda f, g, axis: f.sum(axis)),
    "Min": ("min", lambda f, g, axis: f.amin(axis)),
    "Max": ("max", lambda f, g, axis: f.amax(axis)),
    "ArgMin": ("argmin", lambda f, g, axis: f.argmin(axis)),
    "ArgMax": ("argmax", lambda f, g, axis: f.argmax(axis)),
    "Min_ArgMin": ("min_argmin", lambda f, g, axis: tuple(f.min(axis))),
    "Max_ArgMax": ("max_argmax", lambda f, g, axis: tuple(f.max(axis))),
    "KMin": ("Kmin", lambda f, g, axis: _smallest(f, axis)[0]),
    "ArgKMin": ("argKmin", lambda f, g, axis: _smallest(f, axis)[1]),
    "KMin_ArgKMin": ("Kmin_argKmin", lambda f, g, axis: _smallest(f, axis)),
    "LogSumExp": ("logsumexp", lambda f, g, axis: f.logsumexp(axis)),
    "LogSumExpWeight": ("logsumexp", lambda f, g, axis: (f + g.log()).logsumexp(axis)),
    "SumSoftMaxWeight": ("sumsoftmaxweight", lambda f, g, axis: (f.softmax(axis) * g).sum(axis)),
}


def _points(*shapes):
    return [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def _assert_results(actual, expected, inputs):
    assert isinstance(actual, tuple) == isinstance(expected, tuple)
    for ours, theirs in zip(*(x if isinstance(x, tuple) else (x,) for x in (actual, expected)), strict=True):
        if theirs.requires_grad:
            assert_same_with_gradients(ours, theirs, inputs)
        else:
            assert_close(ours, theirs)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_of_a_string_over_i_with_batches(name):
    x, y = _points((2, 1, 5, 3), (3, 6, 3))
    weights = "Exp(y)" if "Weight" in name else None
    routine = Genred("900 * (x | y)", ["x = Vi(3)", "y = Vj(3)"], name, 0, opt_arg=K, formula2=weights)
    f, g = 900 * (x[..., None, :] * y[:, None]).sum(-1, True), y[:, None].exp()
    _assert_results(routine(x, y), REDUCTIONS[name][1](f, g, 2), (x, y))


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_of_vectors_over_j_as_a_method(name):
    x, y = _points((5, 1, 3), (1, 6, 3))
    method, dense = REDUCTIONS[name]
    more = {"K": K} if "KMin" in name else {"weight": LazyTensor(y)} if "Weight" in name else {}
    f = (LazyTensor(x) - LazyTensor(y)).abs()
    _assert_results(getattr(f, method)(dim=1, **more), dense((x - y).abs(), y, 1), (x, y))
    with torch.no_grad():
        assert_close(getattr(f, f"{method}_reduction")(axis=1, **more), dense((x - y).abs(), y, 1))


def test_the_parts_of_a_logsumexp():
    x, y = _points((5, 1), (6, 2))
    f = Vi(x) * Vj(y)[0]
    dense = x * y[:, 0]
    largest = dense.amax(1, keepdim=True)
    scaled = (dense - largest).exp()
    assert_close(f.reduction("Max_SumShiftExp", axis=1), torch.cat([largest, scaled.sum(1, True)], 1))
    assert_close(f.reduction("Max_SumShiftExpWeight", Vj(y), axis=1), torch.cat([largest, scaled @ y], 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_usual_reductions_on_every_backend(target, dtype):
    x, y, v = torch.rand(37, 3).to(dtype), torch.rand(70, 3).to(dtype), torch.rand(70, 2).to(dtype)
    distances, dense = Vi(x).sqdist(Vj(y)), torch.cdist(x.double(), y.double()) ** 2
    assert_accurate((-distances / 0.5).exp() @ v, (-dense / 0.5).exp() @ v.double(), dtype)
    assert_accurate((-distances).sumsoftmaxweight(Vj(v), 1), (-dense).softmax(1) @ v.double(), dtype)
    if dtype is torch.float32:
        assert torch.equal(distances.argKmin(3, dim=0), dense.T.topk(3, largest=False).indices)


def test_the_shortcuts_take_axis_and_k_from_their_output():
    x, y = _points((5, 3), (6, 3))
    aliases, distances = ("x = Vi(3)", "y = Vj(3)"), torch.cdist(x, y)
    assert_close(generic_argmin("SqDist(x, y)", "a = Vj(1)", *aliases)(x, y), distances.argmin(0)[:, None])
    assert_close(generic_argkmin("SqDist(x, y)", "a = Vi(4)", *aliases)(x, y), distances.argsort(1)[:, :4])
    routine = generic_logsumexp("-Norm2(x - y)", "a = Vi(1)", *aliases, dtype="float64")
    assert_close(routine(x, y), (-distances).logsumexp(1, keepdim=True))


def test_an_index_is_exact_beyond_what_float32_counts():
    count = 2**24 + 2
    y = np.zeros((1, count, 1), np.float32)
    y[0, -1] = 1
    index = keops_numpy.LazyTensor(y).argmax(1)
    assert (index.dtype, index.tolist()) == (np.int64, [[count - 1]])


def test_an_empty_axis_has_a_sum_but_no_winner():
    f = Vi(torch.ones(3, 1)) * Vj(torch.ones(0, 1))
    assert f.sum(1).tolist() == [[0]] * 3
    assert f.logsumexp(1).tolist() == f.logsumexp(1, weight=2).tolist() == [[-math.inf]] * 3
    assert f.argmin(0).shape == (0, 1)
    with pytest.raises(
        lazyops.ShapeError, match=r"ArgMin over j picks 1 of the terms, but shape \(3, 0\) has 0"
    ):
        f.argmin(1)
    with pytest.raises(lazyops.ShapeError, match="picks 4 of the terms"):
        f.Kmin(4, dim=0)


@pytest.mark.parametrize(
    "setting", [{"dtype_acc": "float64"}, {"use_double_acc": True}, {"sum_scheme": "kahan_scheme"}], ids=str
)
def test_accurate_sums_survive_cancellation_forward_and_backward(setting):
    x, b = torch.ones(2, 1, requires_grad=True), torch.tensor([[1e9], [1], [3], [-1e9]])
    result = (Vi(x) * Vj(b)).sum(1, **setting)
    assert (result.dtype, result.tolist()) == (torch.float32, [[4], [4]])
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [[4], [4]]


def _blocks():
    """Rows 2 and 3 keep nothing, and row 6 is in no cluster."""
    rows, columns = torch.tensor([[0, 2], [2, 4], [4, 6]]), torch.tensor([[0, 1], [1, 5], [5, 8]])
    keep = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 1]]).bool()
    pairs = keep.repeat_interleave(2, 0).repeat_interleave(columns.diff().flatten(), 1)
    return from_matrix(rows, columns, keep), torch.cat([pairs, pairs[2:3]])[..., None]


@pytest.mark.parametrize(
    "name", ["Sum", "Min_ArgMin", "KMin_ArgKMin", "LogSumExp", "LogSumExpWeight", "SumSoftMaxWeight"]
)
def test_ranges_leave_out_pairs(name):
    (x, y), (ranges, kept) = _points((7, 3), (8, 3)), _blocks()
    weights = "y" if "Weight" in name else None
    routine = Genred("SqDist(x, y)", ["x = Vi(3)", "y = Vj(3)"], name, 1, opt_arg=K, formula2=weights)
    identity, full = 0 if name == "Sum" else math.inf if "Min" in name else -math.inf, [0, 1, 4, 5]
    f = ((x[:, None] - y) ** 2).sum(-1, True).where(kept, identity)
    results = routine(x, y, ranges=ranges)
    if isinstance(results, tuple):
        assert results[0][[2, 3, 6]].isposinf().all() and not results[1][[2, 3, 6]].any()
        results = tuple(each[full] for each in results)
    else:
        empty = math.nan if name == "SumSoftMaxWeight" else identity
        torch.testing.assert_close(results[[2, 3, 6]], torch.full_like(results[:3], empty), equal_nan=True)
        results = results[full]
    _assert_results(results, REDUCTIONS[name][1](f[full], y[None], 1), (x, y))


def test_ranges_follow_operations_transposes_and_batches(target):
    (x, y, v), (ranges, kept) = _points((2, 7, 1, 3), (1, 8, 3), (7, 2)), _blocks()
    distances = LazyTensor(x).sqdist(LazyTensor(y))
    distances.ranges = ranges
    dense = (-((x - y) ** 2).sum(-1)).exp() * kept[..., 0]
    assert_same_with_gradients((-distances).exp().t() @ v, dense.mT @ v, (x, y, v))


def test_ranges_outside_the_data_are_refused():
    ranges, _ = _blocks()
    with pytest.raises(ValueError, match=r"redranges_j\[1\] = \[5, 8\] is no range within the 7 points"):
        (Vi(torch.ones(7, 1)) * Vj(torch.ones(7, 1))).sum(1, ranges=ranges)


@pytest.mark.parametrize(("dim", "kernel"), [(3, "pairwise"), (64, "matrix")])
def test_the_usual_formulas_take_the_tuned_schedules(programs, dim, kernel):
    x, y, b = (torch.empty(20_000, size, requires_grad=True) for size in (dim, dim, 1))
    aliases = (f"X = Vi({dim})", f"Y = Vj({dim})", "B = Vj(1)", "P = Pm(1)")
    softmin = generic_logsumexp("( B - (P * (SqDist(X,Y) / IntCst(2)) ) )", "A = Vi(1)", *aliases)
    distances = ((Vi(x) - Vj(y)) ** 2).sum(-1)
    ((-distances / 0.5).exp() @ b).sum().backward()
    softmin(x, y, b, torch.ones(1)).sum().backward()
    distances.argmin(1)
    assert len(programs) == 5
    assert all(any(each.name == kernel for each in program.kernels) for program in programs)
