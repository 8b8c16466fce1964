"""The routine behind a reduction that was put off."""

import numpy as np
import pytest
import torch

from lazyops.keops import numpy as keops_numpy
from lazyops.keops.torch import Genred, KernelSolve, LazyTensor, Pm, Vi, Vj
from tests.keops.comparing import assert_close, assert_same_with_gradients


def _rand(*shape):
    return torch.rand(shape, dtype=torch.float64, requires_grad=True)


def _through_callfun(lazy, *args):
    return lazy.callfun(*args, *lazy.variables, **lazy.kwargs)


@pytest.mark.parametrize("seed", range(4))
def test_a_reduction_runs_on_its_variables_or_on_others(seed):
    n, m, width = map(int, np.random.default_rng(seed).integers(2, 7, 3))
    x, y, b, axis = _rand(n, width), _rand(m, width), _rand(m, 1), seed % 2
    lazy, dense = 0.5 * Vi(x).sqdist(Vj(y)), 0.5 * (x[:, None] - y).square().sum(-1, keepdim=True)
    total = lazy.sum(axis, call=False, backend="CPU")
    assert type(total.callfun) is Genred and total.kwargs == {"backend": "CPU"}
    assert_close(_through_callfun(total), dense.sum(axis))
    doubled = [2 * each if isinstance(each, torch.Tensor) else each for each in total.variables]
    assert_close(total.callfun(*doubled), 4 * dense.sum(axis))
    nearest = dense[..., 0].movedim(axis, 1).topk(2, largest=False).indices
    assert torch.equal(_through_callfun(lazy.argKmin(2, axis, call=False)), nearest)
    weighted = _through_callfun(lazy.logsumexp(axis, weight=Vj(b), call=False))
    assert_same_with_gradients(weighted, (dense.exp() * b).sum(axis).log(), [x, y, b])


def test_symbolic_variables_come_first_and_batches_broadcast():
    x, y, scale = _rand(2, 5, 3), _rand(4, 3), _rand(1)
    lazy = ((LazyTensor(x[:, :, None]) | Vj(1, 3)) * Pm(0, 1)).sum(2)
    assert_close(_through_callfun(lazy, scale, y), (x @ y.T * scale).sum(2, keepdim=True))


def test_a_solve_takes_its_right_hand_side_first():
    x, b = _rand(6, 2), _rand(6, 2)
    matrix, dense = (-Vi(x).sqdist(Vj(x))).exp(), (-(x[:, None] - x).square().sum(-1)).exp()
    unknown, settings = Vj(0, 2), {"alpha": 0.5, "eps": 1e-12, "call": False}
    for lazy in (
        matrix.solve(Vi(b), **settings),
        matrix.solve(Vi(0, 2), **settings),
        (matrix * unknown).solve(Vi(b), unknown, **settings),
    ):
        assert type(lazy.callfun) is KernelSolve
        assert_close(_through_callfun(lazy, 3 * b), torch.linalg.solve(dense + 0.5 * torch.eye(6), 3 * b))


def test_numpy_has_its_own_routine_and_complex_numbers_are_pairs():
    z = np.random.default_rng(0).normal(size=(4, 2)) + 1j
    lazy = (keops_numpy.Vi(z) * keops_numpy.Vj(z)).sum(1, call=False)
    assert type(lazy.callfun) is keops_numpy.Genred
    np.testing.assert_allclose(_through_callfun(lazy), (z * z.sum(0)).view(float))


def test_a_formula_that_is_no_reduction_has_none():
    with pytest.raises(
        AttributeError, match="only a reduction with call=False or symbolic variables has callfun"
    ):
        _ = Vi(_rand(3, 2)).callfun
