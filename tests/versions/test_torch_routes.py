"""A torch in which a private name is gone or has changed gives the same results, or a clear error."""

import functools
import inspect
import runpy
import sys

import pytest
import torch
from torch.autograd import Function, forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lazyops import LazyTensor, fuse
from lazyops._codegen.runtime.torch_internals import private
from lazyops._compat import torch_internals
from lazyops._errors import UnsupportedOperationError
from lazyops._frontends.fuse import trace
from tests.fuse import test_fuse_writes

pytestmark = pytest.mark.usefixtures("any_backend")


def hide(patch, path, replacement=None):
    owner, _, name = path.rpartition(".")
    patch.setattr(private(owner) if owner else torch, name, replacement, raising=False)


@pytest.fixture
def without(monkeypatch):
    """Imports the module anew while the names are hidden. They then return, as torch itself needs them."""

    def reimport(*paths, replacement=None):
        with pytest.MonkeyPatch.context() as patch:
            for path in paths:
                hide(patch, path, replacement)
            fresh = runpy.run_path(torch_internals.__file__)
        old = {name: value for name, value in vars(torch_internals).items() if not name.startswith("__")}
        for module in [module for name, module in sys.modules.items() if name.startswith("lazyops.")]:
            for name in old.keys() & vars(module).keys():
                if getattr(module, name) is old[name]:
                    monkeypatch.setattr(module, name, fresh[name])

    return reimport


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
HOOKS = [f"_C._autograd._{verb}_saved_tensors_default_hooks" for verb in ("top", "pop", "push")]
ROUTES = {
    "_C._is_torch_function_mode_enabled": ["device"],
    "_C._len_torch_function_stack": ["device"],
    "_C._is_any_autocast_enabled": ["gradient"],
    "autograd.forward_ad._current_level": ["tangent", "inference", "gradient"],
    "_C._are_functorch_transforms_active": ["vmap", "nested", "tangent", "inference"],
    "_C._functorch.is_gradtrackingtensor": ["finished", "vmap"],
    "_C._functorch.unwrap_if_dead": ["finished", "nested", "zero", "batched"],
    "_C._functorch.is_legacy_batchedtensor": ["batched", "nested", "zero"],
    "_C._will_engine_execute_node": ["gradient"],
    "Tensor._is_zerotensor": ["zero", "nested", "batched"],
    "Tensor._base": ["gradient"],
}
NEEDED_TO_TRACE = [
    "_C.DisableTorchFunction",
    "Tensor._make_wrapper_subclass",
    "_C._swap_tensor_impl",
    "Tensor._version",
]


def assert_as_dense(function, use):
    x, y = points()
    assert_close(USES[use](function, x.clone(), y.clone()), USES[use](soft_nearest, x, y))


@pytest.mark.parametrize(("path", "use"), [(path, use) for path, uses in ROUTES.items() for use in uses])
def test_formulas_take_the_public_route(without, path, use):
    without(path)
    for function in (functools.partial(soft_nearest, wrap=LazyTensor), fuse(soft_nearest)):
        assert_as_dense(function, use)


def test_the_installed_torch_takes_the_quick_routes():
    found = vars(torch_internals)
    assert not [
        name
        for name, value in found.items()
        if name[:2] != "__" and isinstance(value, bool | None) and not value
    ]
    public = [name for name, value in found.items() if getattr(value, "__name__", "") == "<lambda>"]
    assert public == ["in_forward_mode"] and torch_internals.in_transform is not found["_refuses_probe"]


@pytest.mark.parametrize(
    "changed", [None, lambda device: True, lambda: "cpu"], ids=["gone", "takes", "gives"]
)
def test_modes_are_seen(without, changed):
    without("_C._is_any_autocast_enabled", "_C._is_torch_function_mode_enabled", replacement=changed)
    assert not torch_internals.in_autocast() and not torch_internals.has_function_modes()
    with torch.autocast("cpu"), torch.device("cpu"):
        assert torch_internals.in_autocast() is True and torch_internals.has_function_modes() is True


def test_a_repeated_call_sees_the_default_device(without):
    without("_C._len_torch_function_stack")
    assert torch_internals.default_device() is None
    with torch.device("meta"):
        assert torch_internals.default_device() == torch.device("meta")


@pytest.mark.parametrize(("backend", "lower"), [("cuda", "tf32"), ("mkldnn", "bf16")])
def test_a_lower_precision_of_products_is_seen(without, backend, lower):
    without("_C._get_fp32_precision_getter")
    switches = getattr(torch.backends, backend).matmul
    before, switches.fp32_precision = switches.fp32_precision, lower
    try:
        assert torch_internals.float32_precision(backend, "matmul") == lower
    finally:
        switches.fp32_precision = before


def test_a_formula_outlives_its_transform(without):
    without("_C._functorch.is_gradtrackingtensor")
    x, kept = torch.arange(4.0), []
    torch.func.grad(lambda x: kept.append(LazyTensor(x) * 2) or x.sum())(x)
    assert kept[0].sum() == 12


def test_fuse_runs_plain_torch_under_transforms_that_it_cannot_count(without):
    without("_C._functorch.maybe_current_level")
    assert_as_dense(fuse(soft_nearest), "gradient")
    with pytest.warns(UserWarning, match="runs as plain torch"):
        assert_as_dense(fuse(soft_nearest), "vmap")


@pytest.mark.parametrize("path", ["_remove_batch_dim", "_add_batch_dim"])
def test_batched_gradients_are_refused(without, path):
    without(path)
    assert_as_dense(fuse(soft_nearest), "gradient")
    with pytest.raises(UnsupportedOperationError, match=f"is_grads_batched cannot work .* {path}"):
        assert_as_dense(fuse(soft_nearest), "batched")


@pytest.mark.parametrize("path", NEEDED_TO_TRACE)
def test_tracing_is_refused_and_lazy_tensors_work(without, monkeypatch, path):
    without(path)
    monkeypatch.setattr(trace, "_native_calls", trace._native_calls.__wrapped__)
    for use in ("gradient", "device"):
        assert_as_dense(functools.partial(soft_nearest, wrap=LazyTensor), use)
    with pytest.raises(UnsupportedOperationError, match=f"fuse.* cannot work .* {path.partition('.')[2]}"):
        fuse(soft_nearest)(*points())


def test_without_versions_a_tensor_always_seems_written_to(without):
    without("Tensor._version")
    x = torch.ones(3)
    assert torch_internals.version_of(x) != torch_internals.version_of(x)


@pytest.mark.parametrize("path", HOOKS)
def test_checkpoints_within_and_around_a_fused_function(without, path):
    def around(function):
        return lambda x, y: checkpoint(function, x, y, use_reentrant=False)

    without(path)
    for function in (around(soft_nearest), soft_nearest):
        for fused in (fuse(function), around(fuse(function))):
            assert_as_dense(fused, "gradient")
    test_fuse_writes.test_means_what_the_plain_function_means(test_fuse_writes.checkpoints, True)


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
        hide(patch, "autograd.function._SingleLevelFunction")
        calls = trace._native_calls.__wrapped__()
    monkeypatch.setattr(trace, "_native_calls", lambda: calls)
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
