"""Formulas under torch's transforms, modes, modules and compiler."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import lazyops
from lazyops import LazyTensor
from tests.gradients.test_gradients import distances
from tests.oracle import assert_accurate

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

FORMULAS = {
    "kernel sum": lambda x, y: (-distances(x, y)).exp() @ y,
    "logsumexp": lambda x, y: (-distances(x, y)).logsumexp(1),
    "nearest": lambda x, y: distances(x, y).amin(1),
    "topk": lambda x, y: distances(x, y).topk(2).values,
}


def with_dual(f, x, y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), y)).tangent


def pulled_back(f, x, y):
    value, pull = func.vjp(f, x, y)
    return pull(value)


TRANSFORMS = {
    "grad": lambda f, x, y: func.grad(lambda x, y: f(x, y).sum(), (0, 1))(x, y),
    "vjp": pulled_back,
    "jvp": lambda f, x, y: func.jvp(f, (x, y), (x.cos(), y.sin())),
    "dual": with_dual,
    "jacrev": lambda f, x, y: func.jacrev(f, (0, 1))(x, y),
    "jacfwd": lambda f, x, y: func.jacfwd(f)(x, y),
    "hessian": lambda f, x, y: func.hessian(lambda x: f(x, y).sin().sum())(x),
    "vmap": lambda f, x, y: func.vmap(f, (None, 2))(x, torch.stack([y, y + 1], 2)),
    "vmap of vmap": lambda f, x, y: func.vmap(func.vmap(f, (0, None)), (None, 0))(
        torch.stack([x, -x]), torch.stack([y, 2 * y])
    ),
    "vmap of grad": lambda f, x, y: func.vmap(func.grad(lambda x: f(x, y).sum()))(torch.stack([x, x + 1])),
    "grad of vmap": lambda f, x, y: func.grad(
        lambda y: func.vmap(f, (0, None))(torch.stack([x, -x]), y).sum()
    )(y),
    "mixed second": lambda f, x, y: func.grad(lambda y: func.grad(lambda x: f(x, y).sum())(x).sin().sum())(y),
    "batched gradients": lambda f, x, y: torch.autograd.functional.jacobian(f, (x, y), vectorize=True),
}


def lazy(formula):
    return lambda *tensors: formula(*map(LazyTensor, tensors))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def points(request):
    if request.param == "cpu":
        request.getfixturevalue("any_backend")
    return [torch.randn(rows, 2, dtype=torch.float64, device=request.param) for rows in (6, 20)]


@pytest.mark.parametrize("spelling", [lazy, lazyops.fuse])
@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(points, transform, name, spelling):
    formula = FORMULAS[name]
    torch.testing.assert_close(
        TRANSFORMS[transform](spelling(formula), *points), TRANSFORMS[transform](formula, *points)
    )


@pytest.mark.parametrize("name", FORMULAS)
def test_torchs_own_gradient_checks(name):
    points = [torch.randn(rows, 2, dtype=torch.float64, requires_grad=True) for rows in (4, 18)]
    assert torch.autograd.gradcheck(
        lazy(FORMULAS[name]), points, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(lazy(FORMULAS[name]), points, fast_mode=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(points, mode):
    x, y = (each.requires_grad_() for each in points)
    with mode():
        result = lazy(FORMULAS["logsumexp"])(x * 2, y)
    assert not result.requires_grad
    torch.testing.assert_close(result, FORMULAS["logsumexp"](x * 2, y))


def test_the_backward_pass_keeps_the_options_of_the_forward_pass(empty_cache):
    x = torch.rand(50, requires_grad=True)
    with lazyops.options(backend="triton"):
        total = LazyTensor(x).sin().sum()
    total.backward()
    with lazyops.options(backend="triton"):
        before = lazyops.cache_info().compiles
        LazyTensor(x).sin().sum().backward()
    assert lazyops.cache_info().compiles == before


class KernelLayer(torch.nn.Module):
    def __init__(self, wrap):
        super().__init__()
        torch.manual_seed(1)
        self.wrap, self.features = wrap, torch.nn.Linear(2, 3)
        self.centres, self.values = (
            torch.nn.Parameter(torch.randn(30, 3)),
            torch.nn.Parameter(torch.randn(30, 2)),
        )
        self.log_width = torch.nn.Parameter(torch.tensor(0.0))

    def forward(self, x):
        def smoothed(features):
            weights = (-distances(features, self.centres) / self.log_width.exp()).softmax(1)
            return weights @ self.values

        return self.wrap(smoothed)(self.features(x)).tanh()


def trained(model, x):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimiser.zero_grad()
        (model(x) - x).square().mean().backward()
        optimiser.step()
    return list(model.parameters())


@pytest.mark.parametrize("spelling", [lazy, lazyops.fuse])
@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_training_a_module(points, spelling, backend):
    x = points[1]
    if backend == "inductor" and x.is_cpu:
        pytest.skip("it compiles C++ for minutes")
    ours, dense = (KernelLayer(wrap).to(x) for wrap in (spelling, lambda function: function))
    torch.compiler.reset()
    torch.testing.assert_close(
        trained(torch.compile(ours, backend=backend) if backend else ours, x), trained(dense, x)
    )


def test_autocast_leaves_lazy_tensors_their_dtypes(points):
    x, y = (each.float().requires_grad_() for each in points)
    with torch.autocast(x.device.type, torch.bfloat16):
        result = lazy(FORMULAS["kernel sum"])(x, y)
        mixed = LazyTensor(x.bfloat16()) @ y.T
    exact = FORMULAS["kernel sum"](x.double(), y.double())
    assert_accurate(result, exact.detach(), torch.float32)
    assert_accurate(
        torch.autograd.grad(result.sum(), x)[0],
        torch.autograd.grad(exact.sum(), x)[0].double(),
        torch.float32,
    )
    assert_accurate(mixed, (x.bfloat16().double() @ y.double().T).detach(), torch.float32)


F = torch.nn.functional
UNDER_AUTOCAST = [
    torch.exp,
    torch.log1p,
    torch.sqrt,
    torch.rsqrt,
    torch.tanh,
    torch.square,
    torch.sum,
    torch.mean,
    torch.norm,
    lambda x: x**2,
    lambda x: 1 / x,
    lambda x: x.softmax(1),
    lambda x: x.logsumexp(1),
    lambda x: x.cumsum(1),
    lambda x: x.prod(1),
    lambda x: x @ x.T.float(),
    lambda x: x @ x[0],
    lambda x: torch.cdist(x, x),
    F.normalize,
    lambda x: torch.einsum("id,jd->ij", x, x),
    lambda x: F.cosine_similarity(x, x + 1),
    F.softplus,
    F.gelu,
    lambda x: torch.linalg.vector_norm(x, dim=1),
    lambda x: F.log_softmax(x, 1),
    lambda x: x.var(1),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_fused_code_the_dtypes_of_plain_code(points, dtype):
    x = (points[1].abs() + 0.5).to(dtype)
    with torch.autocast(x.device.type, torch.bfloat16):
        fused, plain = ([wrap(op)(x) for op in UNDER_AUTOCAST] for wrap in (lazyops.fuse, lambda op: op))
    assert [each.dtype for each in fused] == [each.dtype for each in plain]
    torch.testing.assert_close(fused, plain, rtol=3e-2, atol=3e-2)
