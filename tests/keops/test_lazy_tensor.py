import contextvars
import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import scipy.sparse.linalg
import torch

import lazyops
from lazyops._codegen.runtime import Plan
from lazyops.keops import config
from lazyops.keops import numpy as keops_numpy
from lazyops.keops.torch import ComplexLazyTensor, Genred, KernelSolve, LazyTensor, Pm, Vi, Vj
from tests.keops.comparing import assert_close, assert_same_with_gradients


def _rand(*shape):
    return torch.rand(shape, dtype=torch.float64, requires_grad=True)


def _gaussian(x, y):
    return (-Vi(x).sqdist(Vj(y))).exp()


def _dense_gaussian(x, y):
    return (-((x[:, None] - y) ** 2).sum(-1)).exp()


def test_what_a_lazy_tensor_tells_of_itself():
    x, y = LazyTensor(torch.zeros(2, 1, 4, 1, 3)), LazyTensor(torch.zeros(6, 1, 5, 3))
    product = x | y
    assert (product.shape, product._shape, product.ndim, product.dim()) == (
        (2, 6, 4, 5),
        (2, 6, 4, 5, 1),
        1,
        5,
    )
    assert (product.batchdims, product.nbatchdims, product.ni, product.nj) == ((2, 6), 2, 4, 5)
    assert (product.dtype, product.axis, x.axis, y.axis, x.t().axis) == ("float32", None, 0, 1, 1)
    assert (x - y).T.shape == (2, 6, 5, 4, 3)
    assert (Pm([1, 2.5]).shape, Pm(2).shape, Pm(2).dtype, Pm(2).batchdims) == ((1, 1, 2), (1, 1), None, None)
    assert "(Var(0,3,0) | Var(1,3,1))" in str(product)
    assert isinstance(LazyTensor(1j), ComplexLazyTensor)


def test_its_formula_and_variables_make_the_same_genred():
    x, y = _rand(4, 2), _rand(5, 6)
    f = (Vi(x).keops_kron(Vj(y)[:3], [2], [3]) > 0.1) * Vj(y) / 2 + [0.5]
    assert_close(Genred(f.formula, [], axis=1)(*f.variables), f.sum(1))


def test_batches_broadcast_with_parameters_and_raw_operands():
    x, y, p, q = _rand(2, 1, 4, 1, 3), _rand(3, 1, 5, 3), _rand(2, 1, 1, 1, 1), _rand(3)
    actual = (q + p * LazyTensor(x) * y - np.float64(0.1) + [1, 2, 3]).sum(-3)
    assert_same_with_gradients(actual, (q + p * x * y - 0.1 + torch.tensor([1, 2, 3])).sum(2), (x, y, p, q))


def test_products_with_vectors_matrices_and_batches():
    x, y, v = _rand(4, 3), _rand(5, 3), _rand(2, 5, 6)
    matrix, dense = _gaussian(x, y), _dense_gaussian(x, y)
    for operand in (v, v[0], v[0, :, 0]):
        assert_same_with_gradients(matrix @ operand, dense @ operand, (x, y, v))
    assert_close(_gaussian(x[:1], y[:1]) @ v[0, :1], dense[:1, :1] @ v[0, :1])
    assert_close((_gaussian(x, x) * Vi(x[:, :1]) + (_gaussian(x, x) * Vi(x[:, :1])).t()).sum(1)[:, 0],
                 (_dense_gaussian(x, x) * (x[:, :1] + x[:, 0])).sum(1))  # fmt: skip
    with pytest.raises(lazyops.ShapeError, match=r"\(4, 5\) and \(4, 3\)"):
        matrix @ x


def test_symbolic_variables_and_later_calls():
    x, y, v, sigma = _rand(4, 3), _rand(2, 5, 3), _rand(5, 1), _rand(1)
    routine = ((-Vi(1, 3).sqdist(Vj(0, 3)) * Pm(2, 1)).exp() * Vj(v)).sum_reduction(axis=1, sum_scheme="auto")
    dense = (-((x[:, None] - y[:, None]) ** 2).sum(-1) * sigma).exp() @ v
    assert_same_with_gradients(routine(y, x, sigma, backend="CPU"), dense, (x, y, v, sigma))
    with pytest.raises(ValueError, match="take 3 arguments, but got 2"):
        routine(y, x)
    with pytest.raises(lazyops.ShapeError, match=r"argument 1 is a Vi\(3\).*but has \(5, 1\)"):
        routine(y, v, sigma)
    with pytest.raises(ValueError, match="is a reduction"):
        routine + 1


def test_a_later_call_reads_the_data_as_they_are_then():
    x = np.ones((3, 1))
    routine = (keops_numpy.Vi(x) * keops_numpy.Vj(x)).sum(1, call=False)
    x *= 2
    assert routine().tolist() == [[12]] * 3


def test_out_receives_the_result():
    x, out = torch.ones(3, 2), torch.zeros(5, 2)
    assert (
        Genred("x * y", ["x = Vi(2)", "y = Vj(2)"], axis=1)(x, x, out=out[1:4]).data_ptr()
        == out[1].data_ptr()
    )
    assert out[:, 0].tolist() == [0, 3, 3, 3, 0]
    (Vi(x) | Vj(x)).__matmul__(x[:, 0], out=out[:3, 1])
    assert out[:, 1].tolist() == [6, 6, 6, 3, 0]
    assert (Vi(x) | Vj(x)).sum(1, out=torch.zeros(3)).tolist() == [6, 6, 6]
    with pytest.raises(
        lazyops.ShapeError, match=r"out must be torch.float32 \(3, 2\), but is torch.float32 \(5, 2\)"
    ):
        Vi(x).sum(1, out=out)


@pytest.mark.parametrize(
    "awkward",
    [
        np.asfortranarray,
        lambda x: x[::-1],
        lambda x: x.astype(">f8"),
        lambda x: np.broadcast_to(x[0], x.shape),
    ],
)
def test_numpy_arrays_of_any_layout(awkward):
    x = awkward(np.random.default_rng(0).random((4, 3)))
    result = (keops_numpy.Vi(x) * keops_numpy.Vj(x * 1j) * np.array(2.0)).sum(1)
    assert isinstance(result, np.ndarray)
    np.testing.assert_allclose(result, 2j * x * x.sum(0))


def test_scipy_takes_it_as_a_linear_operator():
    x = np.random.default_rng(0).random((30, 2))
    operator = scipy.sparse.linalg.aslinearoperator((-keops_numpy.Vi(x).sqdist(keops_numpy.Vj(x[:20]))).exp())
    expected = np.linalg.svd(_dense_gaussian(*map(torch.tensor, (x, x[:20]))), compute_uv=False)[:2]
    np.testing.assert_allclose(scipy.sparse.linalg.svds(operator, k=2)[1][::-1], expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
def test_torch_func_and_second_derivatives():
    x, y = _rand(2, 4, 3), _rand(5, 3)
    lazy = lambda x: _gaussian(x, y).logsumexp(0).square().sum()  # noqa: E731
    dense = lambda x: _dense_gaussian(x, y).logsumexp(0).square().sum()  # noqa: E731
    for transform in (torch.func.grad, torch.func.hessian):
        assert_close(torch.vmap(transform(lazy))(x), torch.vmap(transform(dense))(x))


def test_torch_compile_leaves_the_calls_as_they_are():
    x, routine = _rand(4, 2), Genred("x | y", ["x = Vi(2)", "y = Vj(2)"], axis=1)

    def function(x):
        return _gaussian(x, x).solve(routine(x, x), alpha=1)

    assert_close(torch.compile(function, backend="eager")(x), function(x))


def test_torch_compile_does_not_trace_the_graph_that_gives_an_operations_dimension(monkeypatch):
    warned = []
    monkeypatch.setattr("torch._dynamo.utils.warn_once", lambda message, *_, **__: warned.append(message))
    x, y = _rand(4, 2), _rand(5, 3)
    outer = torch.compile(lambda x: Vi(x).tensorprod(Vj(y)).sum(1), backend="eager")
    assert_close(outer(x), torch.einsum("ia,jb->iab", x, y).flatten(1))
    assert not warned  # as it is of each cache that it meets
    with pytest.raises(ValueError, match="MatVecMult expects"):
        torch.compile(lambda x: Vi(x).matvecmult(Vj(y)), backend="eager")(x)


def test_a_variable_that_gets_no_gradient_gets_zeros():
    x, y, unused = _rand(4, 1), _rand(5, 1), _rand(5, 2)
    result = Genred("Step(x - y)", ["x = Vi(1)", "y = Vj(1)", "w = Vj(2)"], axis=1)(x, y, unused)
    assert_close(
        torch.autograd.grad(result.sum(), (x, unused)), (torch.zeros_like(x), torch.zeros_like(unused))
    )


def test_routines_and_formulas_can_be_pickled_and_copied():
    x = torch.rand(4, 3)
    routine, matrix = Genred("x | y", ["x = Vi(3)", "y = Vj(3)"], axis=1), _gaussian(x, x)
    for clone in (copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        assert_close(clone(routine)(x, x), routine(x, x))
        assert_close(clone(matrix).sum(1), matrix.sum(1))
        assert_close(clone(matrix.sum(1, call=False))(), matrix.sum(1))


def test_a_changed_float_compiles_nothing_and_no_data_are_kept(empty_cache):
    x = torch.rand(4, 3)
    alive = weakref.ref(x)
    with lazyops.options(backend="c"):
        for sigma in (0.5, 0.6, 0.7):
            assert_close((_gaussian(x, x) / sigma).sum(1)[:, 0], _dense_gaussian(x, x).sum(1) / sigma, 1e-5)
    assert lazyops.cache_info().compiles == 1
    del x
    gc.collect()
    assert alive() is None


def test_deep_and_shared_formulas():
    x = _rand(3, 1).detach()
    lazy, dense = Vi(x), x
    for _ in range(25):
        lazy, dense = lazy.sin() + lazy.cos(), dense.sin() + dense.cos()
    assert_close(lazy.t().sum(0), dense)
    assert lazy.formula.endswith("...")
    for _ in range(21_000):
        lazy = -lazy
    with pytest.raises(ValueError, match="limit is 20,000 nodes"):
        lazy.sum(1)


def test_nested_derivatives_are_refused_before_they_explode():
    x = Vi(torch.rand(3, 9))
    f = x.sqnorm2().exp()
    for _ in range(30):
        f = f.laplacian(x)
    with pytest.raises(ValueError, match="limit is 20,000 nodes"):
        f.sum(1)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: LazyTensor(torch.zeros(4, 3)), ValueError, r"\(4, 3\) needs axis=0"),
        (lambda: LazyTensor(torch.zeros(4, 5, 3)), ValueError, r"not \(4, 5, 3\)"),
        (lambda: LazyTensor(torch.zeros(4, 1, 3).long()), ValueError, "must be floats"),
        (lambda: LazyTensor(np.zeros((4, 1, 3))), TypeError, "must be a torch.Tensor"),
        (lambda: Vi(torch.zeros(4, 3).to_sparse()).sum(0), TypeError, "must be dense"),
        (lambda: LazyTensor((0, 0, 1)), ValueError, "positive dimension"),
        (lambda: Vi(torch.zeros(4, 3)) + Vi(torch.zeros(5, 3)), ValueError, "different lengths along i"),
        (lambda: Vi(torch.zeros(4, 3)) + Vj(torch.zeros(5, 3).double()), ValueError, "one dtype"),
        (lambda: Vi(torch.zeros(4, 3)) + keops_numpy.Vj(np.zeros((5, 3))), TypeError, "keops.numpy"),
        (lambda: Vi(torch.zeros(4, 3)).logsumexp(2), ValueError, r"axis 0 \(i\) or 1 \(j\)"),
        (lambda: Vi(torch.zeros(4, 3)).Kmin(0, dim=0), ValueError, "positive integer K"),
        (lambda: Vi(torch.zeros(4, 3)).sum(0, backend="TPU"), ValueError, "backend must be"),
        (lambda: Vi(torch.zeros(4, 3)).sum(0, dtype_acc="int8"), ValueError, "dtype_acc must be"),
        (lambda: Vi(torch.zeros(4, 3)).sum(0, keepdim=True), TypeError, "keepdim"),
        (lambda: Vi(torch.zeros(4, 3)).exp().grad(Pm(1.0).exp(), 1), TypeError, "must be a variable"),
    ],
)
def test_mistakes_are_named(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_solve_in_all_its_forms():
    x, b, alpha = _rand(12, 2), _rand(12, 2), _rand()
    settings = {"alpha": alpha + 0.5, "eps": 1e-12}
    expected = torch.linalg.solve(_dense_gaussian(x, x) + (alpha + 0.5) * torch.eye(12).double(), b)
    matrix, unknown = _gaussian(x, x), Vj(0, 2)
    assert_same_with_gradients(matrix.solve(b, **settings), expected, (x, b, alpha), 1e-8)
    routine = KernelSolve("Exp(-SqDist(x, y)) * a", ["x = Vi(2)", "y = Vj(2)", "a = Vj(2)"], "a", axis=1)
    assert_same_with_gradients(routine(x, x, b, **settings), expected, (x, b), 1e-8)
    with torch.no_grad():
        for actual in (
            matrix.solve(Vj(b), call=False, **settings)(),
            (matrix * unknown).solve(Vi(b), unknown, **settings),
            (-Vi(0, 2).sqdist(Vj(1, 2))).exp().solve(Vi(2, 2), **settings)(x, x, b),
            routine(x.expand(3, -1, -1), x, b, **settings)[2],
        ):
            assert_close(actual, expected, 1e-8)
    with pytest.raises(lazyops.ShapeError, match="must be square"):
        routine(x[:5], x, b)


def test_a_numpy_solve_takes_a_ridge_for_each_point():
    x, alpha = np.float32([[1], [2], [3]]), np.float64([[1], [2], [4]])
    a = (keops_numpy.Vi(x) | keops_numpy.Vj(x)).solve(x, alpha=alpha)
    assert_close(x @ x.T @ a + np.float32(alpha) * a, x, 1e-5)


def test_solve_couples_components_and_meets_eps_in_float32():
    x, b = (np.random.default_rng(seed).random((20, 2), np.float32) for seed in (0, 1))
    aliases = ["x = Vi(2)", "y = Vj(2)", "a = Vj(2)", "m = Pm(4)"]
    formula, coupling = "Exp(-SqDist(x, y)) * MatVecMult(m, a)", np.float32([2, 1, 1, 2])
    for eps in (1e-2, 1e-6):
        a = keops_numpy.KernelSolve(formula, aliases, "a", axis=1)(x, x, b, coupling, alpha=1, eps=eps)
        residual = a + keops_numpy.Genred(formula, aliases, axis=1)(x, x, a, coupling) - b
        assert a.dtype == np.float32 and np.sqrt(np.mean(residual**2)) < max(eps, 1e-5)


def test_a_gpu_backend_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(lazyops.DeviceError, match="needs a GPU"):
        Vi(torch.ones(2, 1)).sum(0, backend="GPU_1D")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("home", "backend", "has_gpu", "expected"),
    [
        ("cpu", "auto", True, "cuda"),
        ("cpu", "auto", False, "cpu"),
        ("cpu", "GPU_2D", True, "cuda"),
        ("cpu", "CPU", True, "cpu"),
        ("cuda", "auto", True, "cuda"),
        ("cuda", "CPU", True, "cpu"),
    ],
)
def test_the_backend_chooses_the_device_and_results_come_back(monkeypatch, home, backend, has_gpu, expected):
    devices, run = set(), Plan.__call__
    monkeypatch.setattr(Plan, "__call__", lambda *call: devices.add(call[1][0].device.type) or run(*call))
    monkeypatch.setattr(config, "gpu_available", has_gpu)
    x, y, v, scale = *(_rand(*shape).to(home) for shape in ((40, 3), (50, 3), (50, 2))), _rand()
    matrix, dense = _gaussian(x, y) * scale * [2.0], _dense_gaussian(x, y) * scale * 2
    matrix.backend = backend
    # Without the backend that the fixture names, which would keep host arrays where they are.
    contextvars.Context().run(lambda: assert_same_with_gradients(matrix @ v, dense @ v, (x, y, v, scale)))
    assert devices == {expected}


@pytest.mark.gpu
def test_numpy_arrays_with_ranges_and_solves_run_on_the_gpu():
    x = np.random.default_rng(0).random((40, 2))
    matrix, dense = (
        (-keops_numpy.Vi(x).sqdist(keops_numpy.Vj(x))).exp(),
        _dense_gaussian(*map(torch.tensor, (x, x))),
    )
    halves = np.array([[0, 20], [20, 40]])
    matrix.ranges, matrix.backend = (
        keops_numpy.cluster.from_matrix(halves, halves, np.eye(2, dtype=bool)),
        "GPU",
    )
    blocks = torch.block_diag(dense[:20, :20], dense[20:, 20:]).numpy()
    np.testing.assert_allclose(matrix @ x, blocks @ x)
    np.testing.assert_allclose(
        matrix.solve(x, alpha=1, eps=1e-12), np.linalg.solve(blocks + np.eye(40), x), atol=1e-9
    )
