import pickle

import numpy as np
import pytest
import torch
from sklearn.gaussian_process import kernels as processes
from sklearn.metrics import pairwise
from torch.autograd import gradcheck, gradgradcheck

import lazyops
from lazyops import LazyTensor, UnsupportedOperationError
from lazyops.kernels import Gaussian, Kernel, Laplacian, Linear, Matern, Polynomial
from tests.oracle import assert_accurate, kernels

pytestmark = pytest.mark.usefixtures("any_backend")

SCALES = [0.5, 1.0, 2.0]
READY_MADE = [
    (Gaussian(0.7), processes.RBF(0.7)),
    (Gaussian(torch.tensor(SCALES)), processes.RBF(SCALES)),
    (Laplacian(2), processes.Matern(2, nu=0.5)),
    (Laplacian(torch.tensor([0.5]), p=1), lambda x, y: pairwise.laplacian_kernel(x, y, gamma=2)),
    (Laplacian(1.0, p=np.inf), lambda x, y: np.exp(-pairwise.pairwise_distances(x, y, "chebyshev"))),
    *((Matern(1.3, nu), processes.Matern(1.3, nu=nu)) for nu in (0.5, 1.5, 2.5, 4.5, np.inf)),
    (Matern(np.array(SCALES), 2.5), processes.Matern(SCALES, nu=2.5)),
    (Polynomial(), pairwise.polynomial_kernel),
    (Polynomial(2, torch.tensor(0.5), 3), lambda x, y: pairwise.polynomial_kernel(x, y, 2, 0.5, 3)),
    (Linear(), pairwise.linear_kernel),
]


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def lopsided(x, y):
    return (x.sin() * y - x).sum(-1).tanh()


@pytest.mark.parametrize(("kernel", "oracle"), READY_MADE, ids=[str(kernel)[:30] for kernel, _ in READY_MADE])
def test_ready_made_kernels_are_those_of_scikit_learn(kernel, oracle):
    x1, x2, v = doubles((9, 3), (7, 3), 7)
    expected = torch.from_numpy(oracle(x1.numpy(), x2.numpy()))
    assert_accurate(kernel(x1, x2), expected, torch.float64)
    assert_accurate(kernel.mmv(x1.numpy(), x2.numpy(), v.numpy()), expected @ v, torch.float64)
    assert_accurate(pickle.loads(pickle.dumps(kernel)).fn(x1[:, None], x2[None]), expected, torch.float64)


@pytest.mark.parametrize("seed", range(9))
def test_products_of_random_shapes_are_those_of_the_dense_matrix(seed):
    n, m, width, k = map(int, np.random.default_rng(seed).integers([0, 0, 1, 1], [12, 12, 5, 4]))
    batch, columns = [((), ()), ((), (k,)), ((2,), (k,))][seed % 3]
    x1, x2, v, w = doubles((*batch, n, width), (m, width), (m, *columns), (*batch, n, *columns))
    kernel, dense = Kernel(lopsided), lopsided(x1.unsqueeze(-2), x2)
    torch.testing.assert_close(kernel.mmv(x1, x2, v), dense @ v)
    torch.testing.assert_close(kernel.dmmv(x1, x2, v), dense.mT @ (dense @ v))
    torch.testing.assert_close(kernel.dmmv(x1, x2, v, w), dense.mT @ (dense @ v + w))


def test_products_are_accurate_far_from_the_origin_on_every_backend(target):
    x1, x2, v, sigma = (
        torch.randn(20, 3) + 1e4,
        torch.randn(30, 3) + 1e4,
        torch.rand(30, 2),
        torch.rand(3) + 1,
    )
    gaps = (x1.double()[:, None] - x2.double()) / sigma.double()
    dense = (-gaps.square().sum(-1) / 2).exp()
    assert_accurate(Gaussian(sigma).dmmv(x1, x2, v), dense.T @ (dense @ v.double()), torch.float32)


@pytest.mark.parametrize("make", [Gaussian, Laplacian, Matern, lambda sigma: Matern(sigma, 2.5)])
@pytest.mark.parametrize("sigma", [0.8, [0.8, 1.5]])
def test_gradients_are_right_for_a_set_against_itself(make, sigma):
    def products(x, v, sigma):
        return make(sigma).dmmv(x, x, v, v)

    inputs = [*doubles((4, 2), 4), torch.tensor(sigma, dtype=torch.float64)]
    assert gradcheck(products, [each.requires_grad_() for each in inputs], fast_mode=True)


def test_gradients_of_two_orders_reach_what_a_function_closes_over():
    def product(x1, x2, v, scale):
        return Kernel(lambda x, y: 1 / (1 + scale**2 * ((x - y) ** 2).sum(-1))).mmv(x1, x2, v)

    inputs = [each.requires_grad_() for each in doubles((3, 2), (4, 2), (4, 2), ())]
    assert gradcheck(product, inputs, fast_mode=True) and gradgradcheck(product, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "kernel", [Gaussian(), Laplacian(), Laplacian(p=1), Matern(), Matern(nu=12.5)], ids=repr
)
def test_a_radial_kernel_is_one_and_flat_at_distance_zero_and_zero_far_away(kernel):
    x = torch.tensor([[3.0, 4.0]], requires_grad=True)
    values = kernel(x, torch.tensor([[3.0, 4.0], [1e9, 0.0]]))
    assert values.tolist() == [[1, 0]]
    assert torch.autograd.grad(values.sum(), x)[0].tolist() == [[0, 0]]


@pytest.mark.parametrize(("sigma", "nu"), [(0.5, 1.5), ([0.5, 2.0], 3.5)])
def test_a_matern_kernel_has_its_curvature_where_points_coincide(sigma, nu):
    (x,), sigma = doubles((1, 2)), torch.tensor(sigma, dtype=torch.float64)
    hessian = torch.autograd.functional.hessian(lambda z: Matern(sigma, nu)(z[None], x).sum(), x[0])
    torch.testing.assert_close(hessian, torch.diag(-nu / (nu - 1) / sigma.expand(2) ** 2))


def test_a_changed_bandwidth_counts_and_compiles_nothing():
    x, v, sigma = torch.randn(40, 2), torch.randn(40), torch.tensor([1.0, 2.0])
    by_tensor, compiles = Matern(sigma), []
    for value in (1, 2.0, 0.37):
        sigma.fill_(value)
        torch.testing.assert_close(by_tensor.mmv(x, x, v), Matern(value).mmv(x, x, v))
        compiles.append(lazyops.cache_info().compiles)
    assert compiles[0] == compiles[-1]


@pytest.mark.parametrize(
    "kernel",
    [
        Gaussian(torch.ones(28)),
        Matern(2.0, 2.5),
        Polynomial(),
        Kernel(lambda x, y: Gaussian().fn(x, y) * (x * y).sum(-1)),
        Kernel(lambda x, y: torch.exp(-torch.cdist(x[:, 0], y[0]))),
        Kernel(lambda x, y: (-LazyTensor(x).sqdist(y)).exp()),
    ],
)
def test_no_pairs_are_stored_and_a_gpu_uses_its_tensor_cores(kernel, programs):
    x, v = torch.empty(100_000, 28), torch.empty(100_000)
    kernel.dmmv(x, x, v)
    assert len(programs) == 2
    for program in programs:
        assert {"matrix", "dot"} & {each.name for each in program.kernels}
        assert max(np.prod(buffer.shape) for buffer in program.temporaries()) < 4 * x.numel()


def test_a_function_may_use_layers_and_subclasses_may_define_it():
    class Deep(Kernel):
        def __init__(self, layer):
            self.layer = layer

        def fn(self, x_i, y_j):
            return (self.layer(x_i) * self.layer(y_j)).sum(-1).cos()

    kernel, x, v = Deep(torch.nn.Linear(3, 5)), torch.randn(300, 3), torch.randn(300)
    actual, expected = kernel.mmv(x, x, v), kernel.fn(x[:, None], x[None]) @ v
    gradients = [torch.autograd.grad(each.sum(), kernel.layer.weight)[0] for each in (actual, expected)]
    assert_accurate(actual, expected.double(), torch.float32)
    assert_accurate(gradients[0], gradients[1].double(), torch.float32)
    assert kernels(kernel.lazy(x, x).sum(1, lazy=True)) == ["evaluate"]


def test_a_subclass_needs_no_constructor():
    class Lopsided(Kernel):
        fn = staticmethod(lopsided)

    (x,) = doubles((3, 2))
    torch.testing.assert_close(Lopsided()(x, x), lopsided(x[:, None], x[None]))
    assert repr(Lopsided()) == "Lopsided()"


def test_products_work_inside_a_fused_function():
    x, v = doubles((200, 2), 200)
    fused = lazyops.fuse(lambda x, v: Gaussian().dmmv(2 * x, x, v) + 1)
    dense = (-((2 * x[:, None] - x) ** 2).sum(-1) / 2).exp()
    assert_accurate(fused(x, v), dense.T @ dense @ v + 1, torch.float64)


def test_dtypes_are_promoted_before_the_points_are_subtracted():
    x, v = torch.tensor([[0], [2]], dtype=torch.uint8), torch.ones(2, dtype=torch.float64)
    assert_accurate(Laplacian().mmv(x, x, v), v * (1 + np.exp(-2)), torch.float64)
    assert Kernel(lambda x, y: (x == y).all(-1)).mmv(x, x, v).tolist() == [1, 1]


@pytest.mark.parametrize("points", [500, 1500])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: (x - y).median(-1).values,
        lambda x, y: torch.special.zeta(x + 2, y + 1).sum(-1),
        lambda x, y: torch.special.i0e((x - y).norm(dim=-1)),
    ],
)
def test_an_operation_that_the_compiler_lacks_runs_on_strips(fn, points):
    x = torch.rand(points, 3, dtype=torch.float64)
    assert "in torch" in Kernel(fn).lazy(x, x[:300]).explain()
    torch.testing.assert_close(Kernel(fn).mmv(x, x[:300], x[:300]), fn(x[:, None], x[:300]) @ x[:300])


class _Difference(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return x - y


def test_an_operation_that_would_store_the_pairs_is_refused():
    x = torch.rand(500, 3)
    with pytest.raises(UnsupportedOperationError, match=r"_Difference.*cannot be fused"):
        Kernel(lambda x, y: _Difference.apply(x, y).sum(-1)).mmv(x, x, x)


X = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Gaussian().mmv(X, X[:, :2], X), ValueError, r"\(4, 3\) and \(4, 2\)"),
        (lambda: Gaussian().mmv(X[0], X[0], X[0]), ValueError, r"\(N, D\) and \(M, D\)"),
        (lambda: Gaussian().mmv(X, X, X[0]), ValueError, r"v has shape \(3,\) and x2 has shape \(4, 3\)"),
        (
            lambda: Gaussian().dmmv(X, X, X[:, 0], X[:, :1]),
            ValueError,
            r"w must have the shape of K v, \(4,\)",
        ),
        (lambda: Gaussian().mmv(X, X, [1, 2, 3, 4]), TypeError, "v must be a tensor or a NumPy array"),
        (lambda: Gaussian(torch.ones(2)).mmv(X, X, X), ValueError, r"3 dimensions, but has shape \(2,\)"),
        (lambda: Gaussian(0), ValueError, "sigma must be finite and above 0"),
        (lambda: Gaussian().set_params(sigma=[1, -1]), ValueError, "above 0 in every dimension"),
        (lambda: Gaussian().set_params(gamma=1), ValueError, r"no parameter 'gamma'; it has \['sigma'\]"),
        (lambda: Matern(1, nu=1), ValueError, "nu must be one of 0.5, 1.5, 2.5"),
        (lambda: Kernel(3), TypeError, "takes a function"),
        (lambda: Kernel(torch.sub).mmv(X, X, X), ValueError, r"to \(4, 4\), but gives \(4, 4, 3\)"),
        (lambda: Kernel(lambda x, y: None).mmv(X, X, X), TypeError, "must return a tensor"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
