"""What records or intercepts torch's operations gets the right value, or a refusal."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import lazyops
from lazyops import LazyTensor
from tests.tracing.tracers import Calling

pytestmark = [pytest.mark.usefixtures("any_backend"), pytest.mark.filterwarnings("ignore")]


def gauss(x):
    return (-((x[:, None] - x[None]) ** 2).sum(-1)).exp().sum(1)


CALLS = {
    "fuse": (lazyops.fuse(gauss), gauss),
    "reduction": (lambda x: (-LazyTensor(x)[:, None].sqdist(x)).exp().sum(1), gauss),
    "scan": (lambda x: LazyTensor(x).cumsum(0), lambda x: x.cumsum(0)),
    "combine": (lambda x: lazyops.associative_scan(torch.add, x, 0), lambda x: x.cumsum(0)),
    "torch's function": (lambda x: torch.sum(LazyTensor(x).sin(), 0), lambda x: x.sin().sum(0)),
    "kernel": (
        lambda x: lazyops.kernels.Kernel(lambda a, b: (a * b).sum(-1)).mmv(x, x, x),
        lambda x: x @ x.T @ x,
    ),
    "matrix_exp": (lambda x: lazyops.linalg.matrix_exp(x[:3]), lambda x: x[:3].matrix_exp()),
}


TRACERS = {
    "make_fx": lambda f, x: make_fx(lambda x: f(x))(x),
    "symbolic": lambda f, x: make_fx(lambda x: f(x), tracing_mode="symbolic")(x),
    "before dispatch": lambda f, x: make_fx(lambda x: f(x), pre_dispatch=True)(x),
    "export": lambda f, x: torch.export.export(Calling(f), (x,)).module(),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_a_tracer_sees_the_formula_also_once_the_call_takes_a_shortcut(tracer, name):
    (function, dense), (x, other) = CALLS[name], torch.randn(2, 20, 3, dtype=torch.float64)
    for _ in range(4):
        function(x)
    assert_close(tracer(function, x)(other), dense(other))
    assert_close(function(x), dense(x))


@pytest.mark.parametrize("name", CALLS)
def test_fake_tensors_give_shapes(name):
    (function, dense), x = CALLS[name], torch.randn(20, 3)
    for _ in range(4):
        function(x)
    with FakeTensorMode() as mode:
        shape = function(mode.from_tensor(x)).shape
    assert shape == dense(x).shape


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.parametrize("name", CALLS)
def test_jit_is_refused(name):
    (function, _), x = CALLS[name], torch.randn(20, 3)
    for _ in range(4):
        function(x)
    with pytest.raises(lazyops.UnsupportedOperationError, match=r"cannot run under torch\.jit\.trace"):
        torch.jit.trace(Calling(function), x)


def test_make_fx_takes_both_passes():
    def slope(function):
        return lambda x: torch.autograd.grad(function(x).square().sum(), x)[0]

    x, other = (torch.randn(20, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert_close(make_fx(slope(CALLS["fuse"][0]))(x)(other), slope(gauss)(other))


def test_tracing_a_backward_pass_alone_is_refused():
    x = torch.randn(20, 3, requires_grad=True)
    result = CALLS["fuse"][0](x)
    with pytest.raises(lazyops.UnsupportedOperationError, match="under make_fx"):
        make_fx(lambda gradient: torch.autograd.grad(result, x, gradient))(torch.ones(20))


def test_functionalize_is_refused():
    with pytest.raises(lazyops.UnsupportedOperationError, match="functionalize"):
        torch.func.functionalize(CALLS["fuse"][0])(torch.randn(20, 3))


def test_a_fake_tensor_outside_its_mode_is_refused():
    with pytest.raises(TypeError, match=r"FakeTensor .* has no plain memory"):
        LazyTensor(FakeTensorMode().from_tensor(torch.ones(3))).sum()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def replayed(self, old, new, result):
        tensors = {id(old): new}
        for function, args, kwargs, outputs in self.calls:
            args, kwargs = _pytree.tree_map(lambda each: tensors.get(id(each), each), (args, kwargs))
            found = _pytree.tree_leaves(function(*args, **kwargs))
            tensors.update(zip(map(id, _pytree.tree_leaves(outputs)), found, strict=True))
        return tensors[id(result)]


@pytest.mark.parametrize("name", list(CALLS)[:-1])
def test_a_mode_sees_what_fills_a_result(target, name):
    (function, dense), (x, other) = CALLS[name], (torch.randn(20, 3, dtype=torch.float64) for _ in range(2))
    for _ in range(3):
        function(x)
    with Recorder() as recorder:
        result = function(x)
    assert_close(result, dense(x))
    assert_close(recorder.replayed(x, other, result), dense(other))
    with pytest.raises(RuntimeError):
        recorder.replayed(x, other[:7], result)


@pytest.mark.parametrize("name", CALLS)
def test_gradients_under_modes(name):
    (function, dense), x = CALLS[name], torch.randn(20, 3, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(dense(x).square().sum(), x)
    with FlopCounterMode(display=False):
        assert_close(torch.autograd.grad(function(x).square().sum(), x), expected)
    saving = [torch.ops.aten.mm.default]
    result = checkpoint(
        function, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(saving)
    )
    assert_close(torch.autograd.grad(result.square().sum(), x), expected)
