import math
import runpy

import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.emit.triton import triton_module
from lazyops._codegen.library import taylor
from lazyops._codegen.schedule import architectures
from lazyops._codegen.schedule.gpu.exponential import obstacle
from lazyops._linalg import exponential_matmul
from lazyops.linalg import matrix_exp

REAL = [torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
# One size for each kind of kernel.
KINDS = [2, 7]
TOLERANCES = {torch.float32: 2e-6, torch.float64: 1e-13}


def as_array(x):
    return x.detach().resolve_conj().cpu().to(torch.promote_types(x.dtype, torch.float64)).numpy()


def by_scipy(a):
    return scipy.linalg.expm(as_array(a))


def by_mpmath(a):
    a = as_array(a) if isinstance(a, torch.Tensor) else a
    if a.ndim > 2:
        return np.stack([by_mpmath(each) for each in a])
    with mpmath.workdps(25):
        return np.array(mpmath.expm(mpmath.matrix(a.tolist())).tolist(), dtype=a.dtype)


def gradient_by_scipy(a, cotangent):
    pairs = zip(as_array(a), as_array(cotangent), strict=True)
    return np.stack([scipy.linalg.expm_frechet(x.conj().T, g, compute_expm=False) for x, g in pairs])


def gradient(a, cotangent):
    a = a.detach().requires_grad_()
    return torch.autograd.grad(matrix_exp(a), a, cotangent)[0]


def assert_close(result, expected, tolerance=None):
    """Each matrix on its own, in norm."""
    assert result.shape == expected.shape
    errors, sizes = (np.linalg.norm(x, axis=(-2, -1)) for x in (as_array(result) - expected, expected))
    assert (errors <= (tolerance or TOLERANCES[result.dtype.to_real()]) * sizes).all(), errors / sizes


def with_norms(norms, n, dtype=torch.float32):
    a = torch.randn(len(norms), n, n, dtype=torch.promote_types(dtype, torch.float64))
    scales = torch.tensor(norms, dtype=torch.float64) / a.abs().sum(1).amax(1)
    return (a * scales[:, None, None]).to(dtype)


def padded(rows, n, dtype):
    a = torch.tensor(rows, dtype=dtype)
    return torch.nn.functional.pad(a, (0, n - len(a), 0, n - len(a)))


# The scheme


class Polynomials:
    """Matrices are the exact coefficients of polynomials in one variable."""

    def __init__(self, degree):
        self.degree, self.coefficients, self.products = degree, taylor.COEFFICIENTS[degree], 0

    def product(self, name, degree, x, y, plus=0):
        if self.degree < degree:
            return x if isinstance(plus, int) else plus
        self.products += 1
        return plus + np.convolve(x, y)[: len(x)]

    def tables(self, powers):
        return [sum(x * c for x, c in zip(powers, row, strict=True)) for row in self.coefficients.tables]

    def add(self, name, x, y, weighted=False):
        return x + y * (self.coefficients.weight if weighted else 1)


@pytest.mark.parametrize(("products", "degree"), list(enumerate(taylor.DEGREES)))
def test_the_coefficients_give_the_taylor_polynomial(products, degree):
    with mpmath.workdps(50):
        algebra = Polynomials(degree)
        found = taylor.polynomial(np.array([mpmath.mpf(k == 1) for k in range(40)]), algebra)
        assert algebra.products == products and not found[0] and not any(found[degree + 1 :])
        assert all(abs(found[k] * mpmath.factorial(k) - 1) < 2e-15 for k in range(1, degree + 1))


@pytest.mark.parametrize("dtype", REAL)
def test_each_threshold_is_where_the_backward_error_reaches_the_roundoff(dtype):
    for degree, threshold in zip(taylor.DEGREES, taylor.thresholds(dtype), strict=True):
        with mpmath.workdps(60):
            # The derivative of log(T(x)) - x is -x^m / (m! T(x)).
            inverse = [mpmath.mpf(1)]
            for k in range(1, 60):
                inverse.append(-sum(inverse[k - j] / math.factorial(j) for j in range(1, min(k, degree) + 1)))
            terms = (abs(c) * mpmath.mpf(threshold) ** k / (k + 1) for k, c in enumerate(inverse, degree))
            assert 0.9 < sum(terms) / math.factorial(degree) / (torch.finfo(dtype).eps / 2) <= 1


# Values


@pytest.mark.parametrize(
    ("n", "dtype"),
    [(n, torch.float32) for n in (1, 2, 3, 4, 5, 16, 17, 32, 48, 64, 65)]
    + [(n, torch.float64) for n in (4, 16, 17, 64, 65)],
)
def test_values_and_gradients_of_every_size(target, n, dtype):
    a = with_norms([7, 20], n, dtype)
    result, cotangent = matrix_exp(a.requires_grad_()), torch.randn_like(a)
    assert result.dtype == dtype
    assert_close(result, by_mpmath(a) if n <= 4 else by_scipy(a))
    assert_close(torch.autograd.grad(result, a, cotangent)[0], gradient_by_scipy(a, cotangent))


@pytest.mark.parametrize("dtype", COMPLEX)
def test_complex_matrices(target, dtype):
    a = with_norms([0, 1e-3, 0.4, 7, 40], 3, dtype)
    cotangent = torch.randn_like(a)
    assert_close(matrix_exp(a.conj()), by_mpmath(a).conj())
    assert_close(gradient(a, cotangent), gradient_by_scipy(a, cotangent))


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize("n", KINDS)
@pytest.mark.parametrize("for_derivative", [False, True])
def test_each_side_of_every_threshold(target, n, dtype, for_derivative):
    """The mean of a vector has its 1-norm as an eigenvalue, so no term of the series is any smaller."""
    limits = {x for each in {dtype, torch.float64} for x in taylor.thresholds(each, for_derivative)}
    limits |= {max(limits) * 2, max(limits) * 4}
    norms = torch.tensor([limit * side for limit in limits for side in (0.99, 1.01)], dtype=torch.float64)
    a = (norms[:, None, None] / n).expand(-1, n, n).to(dtype).contiguous()
    eigenvalues, mean = as_array(a[:, :1, :1]) * n, np.full((n, n), 1 / n)
    tolerance = 3e-6 if dtype == torch.float32 else 5e-15
    if for_derivative:
        assert_close(gradient(a, torch.ones_like(a)), np.exp(eigenvalues) * np.ones((n, n)), tolerance)
    else:
        assert_close(matrix_exp(a), np.eye(n) + np.expm1(eigenvalues) * mean, tolerance)


@pytest.mark.parametrize("n", [2, 7])
def test_a_rotation(target, n):
    a = padded([[0, -0.57], [0.57, 0]], n, torch.float32)
    assert np.abs(as_array(matrix_exp(a)) - by_mpmath(a)).max() < 5e-7


HARD = {
    "Moler and Van Loan's cancellation": [[-49, 24], [-64, 31]],
    "a milder one": [[-1.9, 2.4], [-6.4, 3.1]],
    "their hump": [[-0.97, 25], [0, -0.3]],
    "their nearly equal eigenvalues": [[1 + 1e-5, 1], [0, 1 - 1e-5]],
    "nilpotent": [[0, 6, 0], [0, 0, 6], [0, 0, 0]],
    "nilpotent and full": [[2, 2, -2], [5, 1, -3], [1, 5, -3]],
    "overscaled": [[1, 1e8], [0, -1]],
    "stiff": [[-1e6, 0, 0], [1e6, -30, 0], [0, 30, -0.5]],
    "huge and nilpotent": [[0, 0, 3e38], [0, 0, 3e38], [0, 0, 0]],
    "huge and decaying": [[-3e38, 0], [3e38, -1]],
    "subnormal": [[1e-40, 1e-42], [0, -1e-39]],
}


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize("n", [3, 7])
def test_hard_matrices(target, n, dtype):
    expected = np.stack([np.eye(n)] * len(HARD))
    for whole, rows in zip(expected, HARD.values(), strict=True):
        whole[: len(rows), : len(rows)] = by_mpmath(torch.tensor(rows, dtype=dtype))
    assert_close(matrix_exp(torch.stack([padded(rows, n, dtype) for rows in HARD.values()])), expected)


@pytest.mark.parametrize("n", [4, 33])
def test_skew_stiff_and_markov_matrices_up_to_large_norms(target, n):
    x = with_norms([3, 30, 1000], n)
    rates = x.abs() - x.abs().sum(2).diag_embed()
    decaying = -x @ x.mT / x.abs().sum(1).amax(1)[:, None, None] * 0.3 - 10 * torch.eye(n)
    a = torch.cat([x - x.mT, rates, decaying])
    assert_close(matrix_exp(a), by_scipy(a))


@pytest.mark.parametrize("n", KINDS)
def test_a_decaying_entry_is_accurate_beside_a_large_one(target, n):
    rates = torch.tensor([0.0] * (n - 2) + [-1.9, -11.0])
    assert torch.allclose(matrix_exp(rates.diag()).diagonal(), rates.exp(), rtol=2e-6, atol=0)


@pytest.mark.parametrize("n", KINDS)
def test_a_matrix_does_not_depend_on_its_neighbours(target, n):
    a = with_norms([1e-9, 1, 1e-3, 1, 5, 1, 50, 1e3], n)
    a[1, 0, 1], a[3, 1, 1], a[5, 1, 0] = math.nan, -math.inf, math.inf
    cotangent = torch.randn_like(a)
    result, slope = matrix_exp(a), gradient(a, cotangent)
    assert result[1:6:2].isnan().all() and slope[1:6:2].isnan().all()
    assert torch.equal(result[::2], torch.stack([matrix_exp(x) for x in a[::2]]))
    assert_close(slope[::2], gradient_by_scipy(a[::2], cotangent[::2]))


def test_zero_overflow_and_underflow(target):
    assert matrix_exp(torch.tensor([0, 1e6, -1e6]).view(3, 1, 1)).flatten().tolist() == [1, math.inf, 0]
    assert torch.equal(matrix_exp(torch.zeros(7, 7)), torch.eye(7))


@pytest.mark.parametrize("n", KINDS)
def test_strides_and_batch_shapes(target, n):
    x = torch.randn(2, 2, 2 * n, 2 * n) / 2
    square = x[..., :n, :n]
    expanded = square[0, 0].expand(2, 1, n, n), x[0, 0, 0, :n].expand(n, n), x[0, 0, 0, 0].expand(2, n, n)
    for a in (square.mT, x[..., 1::2, ::2], *expanded):
        assert_close(matrix_exp(a), by_scipy(a))


def test_batches_of_several_tiles_and_chunks(target, monkeypatch):
    for name in ("CPU_CHUNK_ELEMENTS", "GPU_CHUNK_ELEMENTS"):
        monkeypatch.setattr(exponential_matmul, name, 28)
    a = with_norms(torch.logspace(-9, 2, 70)[torch.randperm(70)].tolist(), 2)
    assert_close(matrix_exp(a), by_scipy(a))


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 5, 5), (0, 0), (4, 0, 0)])
def test_empty(target, shape):
    a = torch.empty(shape)
    assert matrix_exp(a).shape == gradient(a, a).shape == shape
    assert "empty" in matrix_exp.explain(a)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_computed_in_float32(target, dtype):
    a = torch.randn(2, 3, 3).to(dtype)
    assert torch.equal(matrix_exp(a), matrix_exp(a.float()).to(dtype))


@pytest.mark.parametrize("n", [7, 65])
def test_torchs_switches_change_nothing(target, n):
    a = with_norms([5], n)
    expected, before = matrix_exp(a), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(target[1]):
            assert torch.equal(matrix_exp(a), expected)
    finally:
        torch.set_float32_matmul_precision(before)
    with torch.inference_mode():
        assert torch.equal(matrix_exp(a.clone()), expected)


# Derivatives


@pytest.mark.parametrize("n", KINDS)
def test_the_gradient_is_as_accurate_for_any_cotangent(target, n):
    a = torch.cat([with_norms([0, 1e-8, 9, 30], n), torch.ones(1, n, n).triu(1)]).requires_grad_()
    result, direction = matrix_exp(a), torch.randn_like(a)
    for cotangent in (direction * scale for scale in (0, 1e-30, 1, 1e8, 1e25)):
        (slope,) = torch.autograd.grad(result, a, cotangent, retain_graph=True)
        assert_close(slope, gradient_by_scipy(a, cotangent))


@pytest.mark.parametrize(("n", "dtype"), [(1, torch.float64), (3, torch.float32), (1, torch.complex128)])
def test_the_second_derivative(target, n, dtype):
    a = with_norms([0, 0.02, 5], n, dtype).requires_grad_()
    cotangent, change = (1e8 * torch.randn_like(a)).requires_grad_(), 1e-12 * torch.randn_like(a)
    (first,) = torch.autograd.grad(matrix_exp(a), a, cotangent, create_graph=True)
    to_a, to_cotangent = torch.autograd.grad(first, (a, cotangent), change)

    x, g, e = as_array(a.mH), as_array(cotangent) / 1e8, as_array(change.mH) * 1e12
    zero = np.zeros_like(x)
    orders = (np.block([[x, p, zero], [zero, x, q], [zero, zero, x]]) for p, q in ((g, e), (e, g)))
    assert_close(to_a, 1e-4 * sum(by_mpmath(each)[:, :n, 2 * n :] for each in orders))
    assert_close(to_cotangent, gradient_by_scipy(a.mH, change))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_three_orders_against_finite_differences(dtype):
    a = torch.randn(2, 2, dtype=dtype, requires_grad=True)

    def slope(x):
        return torch.autograd.grad(matrix_exp(x).abs().square().sum(), x, create_graph=True)[0]

    assert torch.autograd.gradcheck(matrix_exp, a, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(matrix_exp, a, check_fwd_over_rev=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(slope, a, fast_mode=True)


def test_transforms(target):
    func, a = torch.func, torch.randn(2, 2, dtype=torch.float64)
    batch = torch.randn(2, 3, 2, dtype=torch.float64)
    assert torch.equal(func.vmap(matrix_exp, 1)(batch), matrix_exp(batch.transpose(0, 1)))
    basis = torch.eye(4, dtype=torch.float64).view(4, 2, 2)
    expected = gradient_by_scipy(a.expand(4, 2, 2), basis)
    for jacobian in (func.jacrev, func.jacfwd):
        assert_close(jacobian(matrix_exp)(a).reshape(4, 2, 2), expected)
    hessian = func.jacrev(func.jacrev(matrix_exp))(a)
    assert torch.allclose(func.hessian(matrix_exp)(a), hessian)
    assert torch.allclose(func.jacfwd(func.jacfwd(matrix_exp))(a), hessian)


def test_the_result_may_be_written_to():
    a = torch.randn(1, 1, 3, 3, requires_grad=True)
    matrix_exp(a).mul_(2).sum().backward()
    assert_close(a.grad[0], gradient_by_scipy(a[0], torch.full((1, 3, 3), 2.0)))


# The interface


def test_arrays_and_lazy_tensors():
    array = np.random.default_rng(0).normal(size=(2, 3, 3))
    for each in (array, array[:, ::-1], array.astype(">f8"), array * 1j):
        assert_close(matrix_exp(each), scipy.linalg.expm(each + 0))
    assert_close(matrix_exp(LazyTensor(array) / 2), scipy.linalg.expm(array / 2))


def test_inside_a_fused_function(target):
    def step(a, v):
        return (matrix_exp(a - a.mT) * v).sum(-1) + matrix_exp(a)[0]

    a, v = torch.randn(2, 2, requires_grad=True), torch.randn(2)
    fused = lazyops.fuse(step)
    for _ in range(2):
        results = [(out := f(a, v), *torch.autograd.grad(out.sum(), a)) for f in (fused, step)]
        torch.testing.assert_close(*results)
        a.detach().mul_(0.5)
    assert "programs of their own: matrix_exp" in fused.explain(a, v)
    assert torch.equal(
        lazyops.fuse(lambda a: torch.linalg.matrix_exp(a) + a.matrix_exp())(a), 2 * matrix_exp(a)
    )


def test_under_torch_compile():
    a = torch.randn(3, 3)
    assert torch.equal(torch.compile(lambda x: matrix_exp(x * 2), backend="eager")(a), matrix_exp(a * 2))


@pytest.mark.parametrize(
    ("a", "error", "words"),
    [
        (torch.ones(2, 3, 4), lazyops.ShapeError, "square .* (2, 3, 4)"),
        (torch.ones(3), lazyops.ShapeError, "square .* (3,)"),
        (torch.ones(2, 2, dtype=torch.int64), lazyops.DTypeError, "torch.int64 of shape (2, 2)"),
        (np.ones((2, 2), dtype=bool), lazyops.DTypeError, "bool of shape (2, 2)"),
        (LazyTensor(torch.ones(1, 1, dtype=torch.int32)), lazyops.DTypeError, "torch.int32"),
        (torch.eye(2).to_sparse(), TypeError, "dense"),
        ([[1.0]], TypeError, "not list"),
    ],
)
def test_errors(a, error, words):
    with pytest.raises(error, match=words.replace("(", r"\(").replace(")", r"\)")):
        matrix_exp(a)


def test_explain_says_which_path_runs_and_why(target):
    small, large, imaginary = torch.ones(5, 8, 8), torch.ones(65, 65), torch.ones(2, 2) * 1j
    if target[0] == "torch":
        assert "batched matmul in float64" in matrix_exp.explain(small)
        return
    assert "kernels: 1" in matrix_exp.explain(small) and "not a kernel" in matrix_exp.explain(large)
    assert "larger than 64" in matrix_exp.source(large)
    assert ("tile 16 x 16" in matrix_exp.explain(small)) == (target[0] == "triton")
    assert "no complex" in matrix_exp.explain(imaginary)


@pytest.mark.parametrize("n", KINDS)
def test_a_new_batch_length_compiles_nothing(triton_target, n):
    matrix_exp(torch.zeros(2, n, n))
    compiles = lazyops.cache_info().compiles
    for batch in ((), (1,), (3, 2), (17,)):
        matrix_exp(torch.zeros(*batch, n, n))
    assert lazyops.cache_info().compiles == compiles


@pytest.mark.gpu
@pytest.mark.parametrize("n", KINDS)
def test_the_triton_source_runs_from_a_file(tmp_path, n):
    a = with_norms([1, 20], n).cuda()
    (tmp_path / "pasted.py").write_text(matrix_exp.source(a))
    assert_close(runpy.run_path(str(tmp_path / "pasted.py"))["run"](a), by_scipy(a))


@pytest.mark.parametrize("n", [2, 16])
def test_both_triton_kernels_compile_for_a_gpu(programs, n):
    from lazyops._codegen.runtime.cuda.triton_internals import compile_for_cuda

    with lazyops.options(backend="triton"):
        gradient(torch.empty(1000, n, n), torch.empty(1000, n, n))
    assert len(programs) == 2
    for module in map(triton_module.emit, programs):
        (kernel,) = compile_for_cuda(module.definitions, module.functions, 90)
        assert not module.program.temporaries()
        assert ("mma" in kernel.asm["ptx"]) == (n > 4) and "tf32" not in kernel.asm["ptx"]


@pytest.mark.parametrize("capability", [86, 89, 100, 120])
def test_the_largest_derivative_takes_matmul_without_tensor_cores_for_float64(capability):
    card = architectures.of(capability)
    assert obstacle(64, torch.float32, 1, card) is obstacle(32, torch.float32, 2, card) is None
    assert "tensor cores for float64" in obstacle(33, torch.float32, 2, card)
