import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from torch.autograd import gradcheck, gradgradcheck

import lazyops
from lazyops import LazyTensor
from lazyops.solvers import ConvergenceWarning, cg

pytestmark = [pytest.mark.usefixtures("any_backend"), pytest.mark.filterwarnings("error::UserWarning")]


def definite(*shape, dtype=torch.float64):
    factor = torch.randn(*shape, shape[-1], dtype=dtype)
    return factor @ factor.mT / shape[-1] + torch.eye(shape[-1], dtype=dtype)


def gaussian(x, sigma):
    return (-LazyTensor(x)[:, None].sqdist(x) / sigma**2).exp()


class Counted:
    def __init__(self, matrix):
        self.matrix, self.calls = matrix, 0

    def __call__(self, v):
        self.calls += 1
        return self.matrix @ v


@pytest.mark.parametrize("seed", range(12))
def test_random_systems_are_solved_as_by_torch(seed):
    rng = np.random.default_rng(seed)
    n, k = map(int, rng.integers(1, [30, 4]))
    batch_of_a, shape_of_b = [
        ((), (n,)),
        ((), (n, k)),
        ((), (2, 3, n, k)),
        ((31,), (31, n)),
        ((2, 1), (3, n, k)),
        ((2,), (n,)),
    ][seed % 6]
    a, b = definite(*batch_of_a, n), torch.randn(shape_of_b, dtype=torch.float64)
    for form in [a, LazyTensor(a), a.numpy(), *([] if batch_of_a else [a.matmul])]:
        x, info = cg(form, b)
        torch.testing.assert_close(x, torch.linalg.solve(a, b), rtol=1e-8, atol=1e-8)
        assert info.converged and info.residual == info.residuals.max() <= 1e-10


def test_a_lazy_kernel_matrix_is_solved_on_every_backend(target):
    x, b = torch.randn(30, 2), torch.randn(30, 2)
    eye = lazyops.arange(30)[:, None] == lazyops.arange(30)
    solution, info = cg(gaussian(x, 0.3) + 2.0 * eye, b)
    dense = (-(torch.cdist(x.double(), x.double()) ** 2) / 0.3**2).exp() + 2 * torch.eye(30)
    torch.testing.assert_close(solution, torch.linalg.solve(dense, b.double()).float())
    assert info.converged


def test_the_iterates_and_their_residual_are_those_of_scipy():
    a, b = definite(40), torch.randn(40, dtype=torch.float64)
    inverse = torch.diag(1 / a.diagonal())
    with pytest.warns(ConvergenceWarning, match="after 4 iterations.*Raise max_iter") as caught:
        x, info = cg(a, b, preconditioner=inverse, max_iter=4)
    expected, _ = scipy.sparse.linalg.cg(a.numpy(), b.numpy(), M=inverse.numpy(), maxiter=4)
    np.testing.assert_allclose(x, expected)
    assert info[:3] == (4, pytest.approx(float((b - a @ x).norm() / b.norm())), False)
    assert caught[0].filename == __file__


def test_a_preconditioner_or_a_start_saves_iterations():
    scales = torch.logspace(0, 2, 50, dtype=torch.float64)
    a, b = definite(50) * scales * scales[:, None], torch.randn(50, dtype=torch.float64)
    x, plain = cg(a, b)
    assert cg(a, b, preconditioner=lambda r: r / scales**2)[1].iterations < plain.iterations / 4
    assert cg(a, b, x0=x)[1].iterations == 0


def test_columns_of_any_size_converge_each_by_itself():
    a = definite(20, dtype=torch.float32)
    sizes = torch.tensor([0.0, 1e-30, 1.0, 1e30, 1.0])
    unit = torch.cat([torch.randn(20, 4), torch.linalg.eigh(a).eigenvectors[:, :1]], 1)
    x, info = cg(a, unit * sizes)
    assert info.converged and not x[:, 0].any()
    torch.testing.assert_close(x[:, 1:] / sizes[1:], torch.linalg.solve(a, unit[:, 1:]))
    assert cg(a, torch.zeros(20))[1][:3] == cg(a, torch.zeros(20, 0))[1][:3] == (0, 0.0, True)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_it_stops_at_once_on_nan(bad):
    a, b = Counted(definite(20)), torch.randn(20, 2, dtype=torch.float64)
    with pytest.warns(ConvergenceWarning, match="right-hand side has NaN"):
        x, info = cg(a, b.index_fill(1, torch.tensor(1), bad))
    assert x[:, 1].isnan().all() and not info.converged and info.iterations == 0 and a.calls <= 1
    a.matrix[3, 3] = bad
    with pytest.warns(ConvergenceWarning, match="a product or the preconditioner has NaN"):
        x, info = cg(a, b)
    assert x.isnan().all() and info.iterations == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_systems_that_are_not_definite_get_a_warning(dtype):
    factor, b = torch.randn(30, 5, dtype=dtype), torch.randn(30, dtype=dtype)
    for a in [
        factor @ factor.T,
        torch.zeros(30, 30),
        torch.diag(torch.linspace(-1, 1, 30)),
        torch.ones(30, 30),
    ]:
        with pytest.warns(ConvergenceWarning, match="singular"):
            x, info = cg(a.to(dtype), b)
        assert not info.converged and info.iterations < 300 and x.isfinite().all()
    assert cg(factor @ factor.T, factor[:, 0])[1].converged


def test_a_tolerance_that_rounding_rules_out_is_not_reported_as_met():
    x = torch.randn(200, 2)
    a, b = gaussian(x, 1.0).materialize() + 0.02 * torch.eye(200), torch.randn(200)
    assert 1e-6 < cg(a, b)[1].residual < 1e-3
    with pytest.warns(ConvergenceWarning, match="Rounding allows no less"):
        assert not cg(a, b, tol=1e-7)[1].converged


def leaves(*values):
    return [torch.as_tensor(value, dtype=torch.float64).requires_grad_() for value in values]


def test_gradients_reach_what_a_function_closes_over():
    def solve(x, sigma, ridge, b):
        kernel, dependent = gaussian(x, sigma), ridge * sigma
        return cg(lambda v: kernel @ v + dependent * v, b, tol=1e-13)[0]

    inputs = leaves(torch.randn(4, 2), 0.9, 0.5, torch.randn(4, 2))
    assert gradcheck(solve, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(solve, inputs, fast_mode=True)


def test_three_orders_of_derivatives_are_those_of_a_dense_solve_and_a_fourth_raises():
    a, b, (t,) = definite(2, 5), torch.randn(2, 5, 3, dtype=torch.float64), leaves(0.3)
    matrix = a * t.exp() + torch.eye(5) * t**2
    actual = cg(LazyTensor(matrix), b * t.cos())[0].sin().sum()
    expected = torch.linalg.solve(matrix, b * t.cos()).sin().sum()
    for _ in range(3):
        actual, expected = (torch.autograd.grad(each, t, create_graph=True)[0] for each in (actual, expected))
        torch.testing.assert_close(actual, expected)
    with pytest.raises(NotImplementedError, match="up to order 3"):
        actual.backward()


def test_a_gradient_takes_one_solve():
    a = Counted(definite(30).requires_grad_())
    x, info = cg(a, torch.randn(30, dtype=torch.float64))
    a.calls = 0
    x.sum().backward()
    assert info.iterations / 2 < a.calls < info.iterations + 5


def test_a_function_that_has_changed_by_the_backward_pass_raises():
    a, (b,), ridge = definite(4), leaves(torch.randn(4)), 1.0
    x, _ = cg(lambda v: a @ v + ridge * v, b)
    ridge = 1.01
    with pytest.raises(RuntimeError, match="a has changed since it was solved"):
        x.sum().backward()


def test_function_transforms_differentiate_it():
    a, b = definite(4), torch.randn(4, dtype=torch.float64)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        actual = transform(lambda t: cg(a + t.diag(), b)[0])(b.abs())
        torch.testing.assert_close(actual, transform(lambda t: torch.linalg.solve(a + t.diag(), b))(b.abs()))


@pytest.mark.parametrize(
    ("a", "b", "keywords", "error", "message"),
    [
        (torch.ones(3, 4), torch.ones(3), {}, ValueError, r"\(3,\), but has shape \(3, 4\)"),
        (torch.eye(3), torch.ones(4, 2), {}, ValueError, r"\(4, 2\), but has shape \(3, 3\)"),
        (torch.eye(3), torch.ones(3).double(), {}, TypeError, "float32.*float64"),
        (torch.eye(3), torch.ones(3).long(), {}, TypeError, "must be float32 or float64"),
        (lambda v: v[:2], torch.ones(3), {}, ValueError, r"turns \(3,\) into \(2,\)"),
        (lambda v: None, torch.ones(3), {}, TypeError, "result of a must be a tensor"),
        ("a", torch.ones(3), {}, TypeError, "a LazyTensor, a tensor or a function"),
        (torch.eye(3), torch.ones(3), {"tol": -1}, ValueError, "tol must be"),
        (torch.eye(3), torch.ones(3), {"max_iter": 1.5}, TypeError, "max_iter must be an integer"),
        (torch.eye(3), torch.ones(3), {"x0": torch.ones(2)}, ValueError, r"x0 has shape \(2,\)"),
        (
            torch.eye(3),
            torch.ones(3),
            {"preconditioner": torch.ones(3)},
            ValueError,
            "the preconditioner must",
        ),
    ],
)
def test_bad_arguments_are_named(a, b, keywords, error, message):
    with pytest.raises(error, match=message):
        cg(a, b, **keywords)


def test_function_transforms_reach_through_a_lazy_matrix():
    x, b = torch.randn(5, 2, dtype=torch.float64), torch.randn(5, dtype=torch.float64)

    def lazy(scale):
        matrix = (-LazyTensor(x)[:, None].sqdist(LazyTensor(x)[None]) * scale).exp()
        return cg(lambda u: matrix @ u + u, b)[0].sin().sum()

    def dense(scale):
        matrix = (-(x[:, None] - x).square().sum(-1) * scale).exp()
        return torch.linalg.solve(matrix + torch.eye(5), b).sin().sum()

    scale = torch.tensor(0.7, dtype=torch.float64)
    torch.testing.assert_close(torch.func.grad(lazy)(scale), torch.func.grad(dense)(scale))


def test_vmap_is_refused_with_advice():
    a, b = definite(4), torch.randn(3, 4, dtype=torch.float64)
    for solve in (lambda t: cg(a, t)[0], torch.func.grad(lambda t: cg(a + t.diag().abs(), b[0])[0].sum())):
        with pytest.raises(RuntimeError, match=r"vmap does not apply.* b \(4,\) batch axes"):
            torch.vmap(solve)(b)
