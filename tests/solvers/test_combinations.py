"""Sums and products of kernels."""

import operator
import pickle
import random

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.gaussian_process import kernels as processes
from torch.autograd import gradcheck

import lazyops
from lazyops import LazyTensor
from lazyops.kernels import Constant, Gaussian, Kernel, Linear, Matern, Polynomial, Streamed, Sum
from lazyops.solvers import Falkon
from tests.oracle import assert_accurate

pytestmark = pytest.mark.usefixtures("any_backend")


def cauchy(x, y):
    return 1 / (1 + ((x - y) ** 2).sum(-1) / 2)


KERNELS = [
    (Gaussian(0.7), processes.RBF(0.7)),
    (Matern(1.3, 2.5), processes.Matern(1.3, nu=2.5)),
    (Linear(), processes.DotProduct(0)),
    (Kernel(cauchy), processes.RationalQuadratic()),
    (Constant(3), processes.ConstantKernel(3)),
]
FACTORS = [(2, 2), (0.5, 0.5), (np.float32(4), 4), (np.array(3), 3), (torch.tensor(1.5), 1.5)]


def drawn(rng, depth):
    """Ours, and the same in scikit-learn."""
    if not depth:
        return rng.choice(KERNELS)
    parts = [drawn(rng, depth - 1), rng.choice(FACTORS) if rng.random() < 0.4 else drawn(rng, depth - 1)]
    rng.shuffle(parts)
    pair = tuple(map(rng.choice([operator.add, operator.mul]), *parts))
    return tuple(each**2 for each in pair) if rng.random() < 0.2 else pair


@pytest.mark.parametrize("seed", range(16))
def test_random_combinations_are_those_of_scikit_learn(seed):
    kernel, theirs = drawn(random.Random(seed), 1 + seed % 3)
    x1, x2 = torch.rand(2, 9, (3, 20)[seed % 2], dtype=torch.float64).div(3).split([5, 4], 1)
    x1, x2, v = x1[0], x2[0], torch.randn(4, 2, dtype=torch.float64)
    dense = torch.from_numpy(theirs(x1.numpy(), x2.numpy())).double()
    torch.testing.assert_close(kernel(x1, x2), dense)
    torch.testing.assert_close(clone(kernel).mmv(x1, x2, v), dense @ v)
    torch.testing.assert_close(pickle.loads(pickle.dumps(kernel)).dmmv(x1, x2, v), dense.T @ dense @ v)
    torch.testing.assert_close(kernel.fn(x1[:, None], x2[None]), dense)
    torch.testing.assert_close(Streamed(devices="cpu").mmv(kernel, x1, x2, v), dense @ v)
    names = [
        {x for x in each.get_params() if x.endswith(("k1", "k2", "_value", "exponent"))}
        for each in (kernel, theirs)
    ]
    assert names[0] == names[1]


@pytest.mark.parametrize("width", [3, 28])
def test_a_combination_is_accurate_on_every_backend(width, target):
    x, v = torch.rand(30, width), torch.rand(30)
    kernel = torch.tensor(2.0) * Gaussian(2.0) * Kernel(cauchy) + 0.5 * Linear() + 1
    theirs = 2 * processes.RBF(2.0) * processes.RationalQuadratic() + 0.5 * processes.DotProduct(0) + 1
    dense = torch.tensor(theirs(x.cpu().double().numpy()))
    assert_accurate(kernel.dmmv(x, x, v), dense @ dense @ v.double(), torch.float32)


@pytest.mark.parametrize("width", [2, 17])
def test_gradients_reach_factors_bandwidths_and_points(width):
    def product(x, v, scale, sigma):
        return (scale * Gaussian(sigma) + Linear() * scale + Kernel(cauchy) + scale).mmv(x, x, v)

    inputs = [torch.rand(shape, dtype=torch.float64).add(1) for shape in ((4, width), 4, (), ())]
    assert gradcheck(product, [each.requires_grad_() for each in inputs], fast_mode=True)


def test_a_parameter_is_read_at_each_call_and_a_fitted_model_keeps_its_own():
    x, scale = torch.randn(20, 2), torch.nn.Parameter(torch.tensor(1.0))
    kernel = scale * Gaussian()
    model = Falkon(kernel, 1e-2, 5).fit(x, x)
    before, predicted = kernel.mmv(x, x, x), model.predict(x)
    with torch.no_grad():
        scale *= 3
    torch.testing.assert_close(kernel.mmv(x, x, x), 3 * before)
    assert torch.equal(model.predict(x), predicted)


def test_a_changed_factor_compiles_nothing():
    x, compiles = torch.randn(40, 2), []
    with lazyops.options(backend="c"):
        for value in (1, 2.0, 0.37):
            (value * Gaussian() + value).mmv(x, x, x)
            compiles.append(lazyops.cache_info().compiles)
    assert compiles[0] == compiles[-1]


@pytest.mark.parametrize(
    ("kernel", "width", "passes"),
    [
        (2.0 * Gaussian() + Matern() * Kernel(cauchy) + 1, 28, 1),
        (Gaussian() * Linear() + Constant(), 28, 1),
        (Gaussian() + Linear(), 16, 1),
        (Gaussian() + Linear() + Matern() + 2.0 * Polynomial(), 28, 2),
    ],
)
def test_terms_share_a_pass_where_that_is_quickest_and_store_no_pairs(kernel, width, passes, programs):
    x = torch.empty(100_000, width)
    kernel.mmv(x, x, torch.empty(100_000))
    assert len(programs) == passes
    assert all(np.prod(each.shape) < 10 * x.numel() for program in programs for each in program.temporaries())


def test_parts_may_give_bools_or_lazy_tensors():
    x, equal = torch.randn(300, 2), Kernel(lambda x, y: (x == y).all(-1))
    kernel = equal + equal + Kernel(lambda x, y: LazyTensor(x).sqdist(y))
    torch.testing.assert_close(kernel(x, x), 2 * torch.eye(300) + (x[:, None] - x).square().sum(-1))


def test_a_combination_prints_as_it_is_written():
    for text in [
        "2.0 * Gaussian(sigma=1.0) + Linear() * 3 + 1",
        "(Linear() + 1.0) * (2 * Linear())",
        "Linear() + (Linear() + Linear())",
        "Constant(constant_value=2) * 3",
        "2 * (Linear() ** 2 + 1) ** 3",
    ]:
        assert repr(eval(text)) == text
    assert repr(sum([Linear(), Linear()])) == "Linear() + Linear()"
    assert (
        repr(torch.nn.Parameter(torch.tensor(2.0)) * Linear()) == "tensor(2., requires_grad=True) * Linear()"
    )


def test_setting_one_part_changes_no_other_use_of_it():
    part = Gaussian()
    kernel = (part + part).set_params(k1__sigma=2.0)
    with pytest.raises(ValueError, match="above 0"):
        kernel.set_params(k1__sigma=3.0, k2__sigma=-1)
    assert (kernel.k1.sigma, kernel.k2.sigma, part.sigma) == (2, 1, 1)


X = torch.ones(3, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Gaussian() + "rbf", TypeError, "unsupported operand"),
        (lambda: Gaussian() + cauchy, TypeError, r"k2 must be .*Kernel\(function\)"),
        (lambda: Gaussian() * processes.RBF(), TypeError, "k2 must be .* not RBF"),
        (lambda: Sum(Linear(), Linear()).set_params(k1=2.0), TypeError, r"k1 must be .*Constant\(number\)"),
        (lambda: np.ones(3) * Gaussian(), ValueError, r"one value, but has shape \(3,\)"),
        (lambda: torch.ones(3) * Gaussian(), ValueError, r"one value, but has shape \(3,\)"),
        (lambda: Gaussian() ** -1, ValueError, "exponent must be finite and at least 0"),
        (lambda: np.nan * Gaussian(), ValueError, "constant must be finite"),
        (lambda: (Linear() + Kernel(lambda x, y: x.sum(-1)))(X, X), ValueError, r"but gives \(3, 1\)"),
        (lambda: Falkon(-1.0 * Gaussian()).fit(X, X), ValueError, "not positive semidefinite"),
    ],
)
def test_bad_operands_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
