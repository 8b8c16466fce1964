"""What differs between versions of torch, and the modes that only its private names show."""

import functools
import inspect
import runpy

import pytest
import torch
from torch.autograd import Function, forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lazyops import LazyTensor, fuse
from lazyops._compat import torch_internals, torch_modes
from lazyops._errors import UnsupportedOperationError
from lazyops._frontends.fuse import trace
from tests.fuse import test_fuse_writes

pytestmark = pytest.mark.usefixtures("any_backend")


def test_a_private_name_that_is_gone_is_named(monkeypatch):
    monkeypatch.delattr(torch._C, "_swap_tensor_impl")
    with pytest.raises(ImportError, match=r"cannot work with torch .* no torch\._C\._swap_tensor_impl"):
        runpy.run_path(torch_internals.__file__)


def soft_nearest(x, y, wrap=lambda x: x):
    return (-(wrap(x)[:, None] - y[None]).square().sum(-1)).logsumexp(1)


def points(**options):
    return torch.randn(5, 3, dtype=torch.float64, **options), torch.randn(
        7, 3, dtype=torch.float64, **options
    )


def tangent(f, x, y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.sin()), y)).tangent


def one_of_two_gradients(f, x, y):
    return torch.autograd.grad(f(x.requires_grad_() * 2, y.requires_grad_() * 2).sum(), x)


def zero_gradient(f, x, y):
    """The gradient of `sgn` is one of autograd's zeros, which have no memory."""
    return torch.autograd.grad(f(x.requires_grad_(), y).sgn().sum(), x)


def in_mode(mode):
    def use(f, x, y):
        with mode():
            return f(x.float(), y.float())

    return use


USES = {
    "gradient": one_of_two_gradients,
    "zero": zero_gradient,
    "tangent": tangent,
    "vmap": lambda f, x, y: torch.func.vmap(f, (0, None))(torch.stack([x, x * 2]), y),
    "finished": lambda f, x, y: torch.func.vjp(f, x, y)[1](x[:, 0]),
    "nested": lambda f, x, y: torch.func.jacrev(torch.func.grad(lambda x: f(x, y).sum()))(x),
    "batched": lambda f, x, y: torch.autograd.functional.jacobian(f, (x, y), vectorize=True),
    "inference": in_mode(torch.inference_mode),
    "device": in_mode(lambda: torch.device("cpu")),
}


def assert_as_dense(function, use):
    x, y = points()
    assert_close(USES[use](function, x.clone(), y.clone()), USES[use](soft_nearest, x, y))


@pytest.mark.parametrize("use", USES)
def test_formulas_under_torchs_modes_and_transforms(use):
    for function in (functools.partial(soft_nearest, wrap=LazyTensor), fuse(soft_nearest)):
        assert_as_dense(function, use)


def test_a_formula_outlives_its_transform():
    x, kept = torch.arange(4.0), []
    torch.func.grad(lambda x: kept.append(LazyTensor(x) * 2) or x.sum())(x)
    assert kept[0].sum() == 12


def test_checkpoints_within_and_around_a_fused_function():
    def around(function):
        return lambda x, y: checkpoint(function, x, y, use_reentrant=False)

    for function in (around(soft_nearest), soft_nearest):
        for fused in (fuse(function), around(fuse(function))):
            assert_as_dense(fused, "gradient")


class Steeper(Function):
    """Its gradient is not its derivative, so it shows whether the function has been bypassed."""

    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 7


class SteeperWithContext(Steeper):
    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)


ALIASES = [Steeper.apply, SteeperWithContext.apply]
NATIVE_APPLY = not inspect.ismethod(ALIASES[0])


@pytest.fixture
def wrapping_apply_itself(monkeypatch):
    """The route for a torch whose `apply` is native."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.autograd.function, "_SingleLevelFunction", raising=False)
        calls = torch_modes.NativeCalls(trace._native_call, trace._watched_forward)
    monkeypatch.setattr(trace, "_NATIVE_CALLS", calls)
    yield
    assert "__getattribute__" not in vars(type(Function))


def assert_fuses(function):
    x = torch.randn(4, 3, requires_grad=True)
    results = [each(x) for each in (fuse(function), function)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in results))


@pytest.mark.usefixtures("wrapping_apply_itself")
def test_custom_functions_keep_their_gradients():
    assert_fuses(lambda x: Steeper.apply(x * 2) + SteeperWithContext.apply(x + 1))
    for case in (test_fuse_writes.custom_function_that_writes, test_fuse_writes.checkpoints):
        test_fuse_writes.test_means_what_the_plain_function_means(case, True)


@pytest.mark.usefixtures("wrapping_apply_itself")
@pytest.mark.parametrize("alias", ALIASES, ids=["old", "new"])
def test_an_alias_that_escapes_is_right_or_refused(alias):
    assert_fuses(lambda x: alias(x) * x + alias(x.detach() * 2))
    with pytest.raises(UnsupportedOperationError, match=r"alias of (Steeper\w*)\.apply. Call \1\.apply"):
        assert_fuses(lambda x: alias(x * 2))


@pytest.mark.skipif(NATIVE_APPLY, reason="an alias of a native apply escapes")
@pytest.mark.parametrize("alias", ALIASES, ids=["old", "new"])
def test_an_alias_keeps_its_gradient(alias):
    assert_fuses(lambda x: alias(x * 2))
