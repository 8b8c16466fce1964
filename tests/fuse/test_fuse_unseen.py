"""What passes below a torch function mode: writes by other routes, TorchScript, subclasses and hooks."""

import contextlib
import ctypes
import functools
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from lazyops import LazyTensor, UnsupportedOperationError, fuse
from tests.fuse.random_programs import Doubled, bump, scripted_bump
from tests.fuse.test_fuse import pairs, points

pytestmark = [pytest.mark.usefixtures("any_backend"), pytest.mark.filterwarnings("ignore:.*torch.jit")]

HIDDEN = []


@torch.library.custom_op("lazyops_tests::bump_hidden", mutates_args=[])
def bump_hidden(x: torch.Tensor) -> torch.Tensor:
    HIDDEN[0].add_(1)
    return x.clone()


@torch.library.custom_op("lazyops_tests::bump_second", mutates_args=["targets"])
def bump_second(x: torch.Tensor, targets: list[torch.Tensor]) -> None:
    targets[-1].add_(1)


class BumpHidden(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        HIDDEN[0].data.add_(1)
        return x.clone()


def step(optimizer, **options):
    def write(b):
        parameter = nn.Parameter(b)
        parameter.grad = torch.ones_like(b)
        optimizer([parameter], lr=0.5, **options).step()

    return write


def as_momentum(b):
    options = {"weight_decay": 0, "momentum": 0.5, "lr": 1, "dampening": 0, "nesterov": False}
    torch._fused_sgd_([b.exp()], [b.sin()], [b], **options, maximize=False, is_first_step=False)


def below_the_mode(b):
    with torch._C.DisableTorchFunction():
        b.add_(1)


WRITES = {
    "custom op": bump,
    "by torch.ops": lambda b: torch.ops.lazyops_tests.bump(b),
    "a later argument": lambda b: bump_second(torch.ones(1), [torch.ones(1), b[1:]]),
    "undeclared": lambda b: bump_hidden(torch.ones(1)),
    "custom function": lambda b: BumpHidden.apply(torch.ones(1)),
    "aten's out": lambda b: torch.ops.aten.neg.out(b.exp(), out=b),
    "TorchScript": scripted_bump,
    "fused SGD": step(torch.optim.SGD, fused=True),
    "fused Adam": step(torch.optim.Adam, fused=True),
    "foreach": step(torch.optim.AdamW, foreach=True),
    "an optimizer's state": as_momentum,
    "statistics": lambda b: torch.native_batch_norm(
        torch.ones(4, 6), None, None, b, b.exp(), True, 0.5, 1e-5
    ),
    "native": below_the_mode,
    "DLPack": lambda b: torch.from_dlpack(b).add_(1),
    "initialiser": lambda b: nn.init.constant_(b, 3),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("target_is", ["an argument", "a value"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_write_comes_after_earlier_reads(write, target_is, mode):
    def function(b):
        b = HIDDEN[0] = b if target_is == "an argument" else b + 1
        before = b * 2
        write(b)
        return b * 2 - before, b

    HIDDEN[:] = [None]
    with mode():
        expected, fused = function(torch.arange(6.0)), fuse(function)
        assert expected[0].any()
        for _ in range(2):
            assert_close(fused(torch.arange(6.0)), expected)


def over_one_array(tmp_path):
    array = np.arange(8.0)
    return torch.from_numpy(array[:6]), torch.from_numpy(array[2:])


def over_one_file(tmp_path):
    np.arange(6.0).tofile(tmp_path / "data")
    return [torch.from_numpy(np.memmap(tmp_path / "data", np.float64, "r+")) for _ in range(2)]


def by_dlpack(tmp_path):
    tensor = torch.arange(8.0)
    return torch.from_dlpack(tensor[2:]), tensor[:6]


@pytest.mark.parametrize("make", [over_one_array, over_one_file, by_dlpack])
def test_tensors_that_share_memory(make, tmp_path):
    def function(a, b):
        before = b * 3
        a.add_(1)
        return before, b + 0

    assert_close(fuse(function)(*make(tmp_path)), function(*make(tmp_path)))


def test_memory_that_was_handed_out_before_a_read():
    def by_array(x):
        array = x.numpy()
        before = x * 2
        array += 1
        return before

    def by_address(x):
        address = x.data_ptr()
        before = x * 2
        ctypes.memset(address, 0, 4)
        return before, x + 0

    for function in (by_array, by_address):
        assert_close(fuse(function)(torch.ones(3)), function(torch.ones(3)))


def test_a_write_by_another_thread_is_refused():
    def function(x):
        before = x * 2
        with ThreadPoolExecutor(1) as pool:
            pool.submit(x.add_, 1)
        return before - x

    with pytest.raises(UnsupportedOperationError, match="changed in place, by a way that fuse cannot follow"):
        fuse(function)(torch.ones(3))


def test_a_write_to_a_slice_of_pairs_is_not_lost():
    with pytest.raises(UnsupportedOperationError, match="writes to a slice of a pairwise value"):
        fuse(lambda x: bump(pairs(x, x)[0]))(points())


@pytest.mark.parametrize("kind", ["function", "module", "traced"])
def test_torchscript_takes_values_that_need_gradients(kind):
    x, weight, layer = points(requires_grad=True), points(requires_grad=True), nn.Linear(3, 3).double()
    script = {
        "function": lambda: functools.partial(
            torch.jit.CompilationUnit("def f(w, x):\n  return (x * w).tanh()\n").f, weight
        ),
        "module": lambda: torch.jit.script(layer),
        "traced": lambda: torch.jit.trace(layer, x),
    }[kind]()

    def function(x):
        return pairs(script(x * 2), x).logsumexp(1).sum()

    sources = (x, weight, *layer.parameters())
    assert_close(*(torch.autograd.grad(f(x), sources, allow_unused=True) for f in (fuse(function), function)))


def test_torch_is_patched_only_during_a_trace():
    def patched():
        owners = (*torch.autograd.Function.__mro__, torch.ScriptFunction, torch.ScriptMethod, nn.Parameter)
        members = (vars(owner).get(name) for owner in owners for name in ("apply", "__call__", "__new__"))
        return any("lazyops" in (getattr(each, "__module__", None) or "") for each in members)

    @fuse
    def function(x):
        assert patched()
        return Doubled.apply(x * 2) / len(x)

    function(torch.ones(2))
    with pytest.raises(TypeError):
        function(torch.ones(()))
    assert not patched()


class Weight(nn.Parameter):
    pass


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        nn.Parameter,
        lambda y: nn.Parameter(y, requires_grad=False),
        lambda y: nn.Parameter(y[1:]),
        lambda y: nn.Parameter(torch.zeros(3)),
        nn.Buffer,
        Weight,
        lambda y: y.as_subclass(Marked),
        lambda y: y.as_subclass(Marked) * 2 + y,
        lambda y: y.detach().requires_grad_(),
    ],
)
@pytest.mark.parametrize("container", [lambda each: each, lambda each: [each]], ids=["alone", "in a list"])
def test_classes_of_results(make, container):
    def outline(function):
        module, result = nn.Module(), function(points(requires_grad=True).abs() * 0 + 1)
        module.value = tensor = result[0] if isinstance(result, list) else result
        listed = len(list(module.parameters())), len(list(module.buffers()))
        return type(tensor), tensor.tolist(), tensor.requires_grad, tensor.is_leaf, listed

    def function(x):
        return container(make(x.mean(0)))

    assert outline(fuse(function)) == outline(function)


def test_attributes_of_a_value_stay():
    @fuse
    def function(x, kept):
        y, z = x * 2, x * 3
        y.label, z.label = "y", "z"
        kept.append(z)
        return y

    kept = []
    assert (function(torch.ones(3), kept).label, vars(kept[0])) == ("y", {"label": "z"})


class Doubling(torch.Tensor):
    """Only the dispatcher tells that it holds twice its elements."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            args = [torch.add(each, each) if isinstance(each, cls) else each for each in args]
        return function(*args, **kwargs or {})


def test_a_subclass_keeps_its_own_operators():
    def function(x):
        return (x + 1).sum()

    x = torch.Tensor._make_subclass(Doubling, torch.ones(3))
    assert fuse(function)(x) == function(x) == 9


def test_the_users_function_mode_sees_each_call():
    class SineForCosine(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (torch.sin if function is torch.cos else function)(*args, **kwargs or {})

    fused, x = fuse(lambda x: torch.cos(pairs(x, x)).sum(1)), points()
    fused(x)
    with SineForCosine():
        result = fused(x)
    assert_close(result, pairs(x, x).sin().sum(1))


def keeping(x, kept):
    kept += [z := x * 2, rows := z[1:], k := pairs(rows, x)]
    return k.logsumexp(1).sum()


def keeping_beside_a_lazy_tensor(x, kept):
    kept += [z := x * 2, rows := z[1:]]
    return LazyTensor(pairs(rows, x)).logsumexp(1).sum()


@pytest.mark.parametrize("keeping", [keeping, keeping_beside_a_lazy_tensor])
def test_hooks_after_the_call_count_for_values_that_are_stored(keeping):
    def gradient(function):
        torch.manual_seed(0)
        x, kept = points(requires_grad=True), []
        total = function(x, kept)
        kept[0].register_hook(lambda gradient: gradient * 3)
        kept[1].register_hook(lambda gradient: gradient + 1)
        return torch.autograd.grad(total, (x, kept[0], kept[1]))

    assert_close(gradient(fuse(keeping)), gradient(keeping))


@pytest.mark.parametrize("is_stored_first", [False, True])
@pytest.mark.parametrize("ask", [lambda k: k.register_hook(print), lambda k: k.retain_grad()])
def test_the_gradient_of_kept_pairs_is_refused(ask, is_stored_first):
    kept = []
    fuse(keeping)(points(requires_grad=True), kept)
    if is_stored_first:
        kept[2].sum()
    with pytest.raises(UnsupportedOperationError, match="too large to store"):
        ask(kept[2])


def test_returned_pairs_that_gradients_have_bypassed_refuse_to_give_theirs():
    def function(x):
        scores = x @ x.T
        return scores.logsumexp(1).sort().values.sum(), scores

    x = points(requires_grad=True)
    (total, scores), expected = fuse(function)(x), function(x)
    for ask in (
        lambda: torch.autograd.grad(total + scores.sum(), (x, scores)),
        lambda: (total + scores.sum()).backward(inputs=[scores]),
        scores.retain_grad,
    ):
        with pytest.raises(UnsupportedOperationError, match="too large to store"):
            ask()
    torch.save(scores, stream := io.BytesIO())
    assert_close(torch.load(io.BytesIO(stream.getvalue())), expected[1])
    assert type(scores * 2) is torch.Tensor and repr(scores).startswith("tensor(")
    assert_close(
        torch.autograd.grad(total + scores.sum(), x), torch.autograd.grad(sum(map(torch.sum, expected)), x)
    )


def test_a_value_of_several_times_the_inputs_gives_its_gradient():
    def function(x):
        wide = x[:, None] * torch.arange(8.0)
        return wide.sin().sum(1).sort().values.sum(), wide

    x = points(5000, requires_grad=True)[:, 0] * 1
    assert_close(*(torch.autograd.grad(*f(x)) for f in (fuse(function), function)))


@pytest.mark.parametrize("written", [0, 1], ids=["slice", "pairs"])
def test_a_returned_slice_shares_memory_with_kept_pairs(written):
    def outcome(wrap):
        kept = []
        both = wrap(lambda x: kept.append(k := pairs(x, x) + 1) or k.diagonal())(x), kept[0]
        both[written].mul_(3)
        return both[1].sum(1), both[0]

    x = points()
    assert_close(outcome(fuse), outcome(lambda function: function))


def test_swapped_contents_are_refused():
    def function(a, b):
        before = a * 2
        torch.utils.swap_tensors(a, b)
        return before + a

    with pytest.raises(UnsupportedOperationError, match="by a way that fuse cannot follow"):
        fuse(function)(torch.ones(3), torch.zeros(3))


def test_kept_pairs_lose_no_gradient_silently():
    x, kept = points(requires_grad=True), []
    total = fuse(keeping)(x, kept)
    with pytest.raises(UnsupportedOperationError, match="too large to store"):
        torch.autograd.grad(total, kept[2], allow_unused=True)
    with pytest.raises(UnsupportedOperationError, match="custom autograd function after the call"):
        Doubled.apply(kept[2]).sum().backward()


@pytest.mark.parametrize(
    "risky",
    [
        lambda x, k: (x * 2)[k],
        lambda x, k: x[k + 1].sum(),
        lambda x, k: pairs(x, x)[k, k],
        lambda x, k: torch.arange(4) // (k - 999),
    ],
)
def test_a_try_catches_what_torch_would_raise(risky):
    def function(x, k):
        try:
            return risky(x, k)
        except (IndexError, RuntimeError):
            return x.sum(0)

    fused, x = fuse(function), points()
    for k in torch.tensor([[1], [1], [999]]):
        assert_close(fused(x, k), function(x, k))
