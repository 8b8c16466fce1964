"""`fuse(module)` is a module like any other."""

import copy
import functools
import gc
import inspect
import pickle
import types
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lazyops import fuse
from tests import stored
from tests.fuse.fused_modules import Attention, Decorated, Stack
from tests.processes import run_python

pytestmark = pytest.mark.usefixtures("any_backend")

ROWS = 300


@pytest.fixture
def x():
    return torch.randn(ROWS, 4, requires_grad=True)


def both_passes(call, module, x):
    module.zero_grad()
    x.grad, result = None, call(x)
    result.float().sin().sum().backward()
    return result, x.grad, [each.grad for each in module.parameters()]


def is_fused(call, x):
    with stored.watched() as sizes:
        call(x)
    return 0 < max(sizes.whole, default=0) < ROWS**2


def test_it_has_the_originals_results_and_only_it_is_fused(x):
    fused = fuse(plain := Stack())
    assert_close(both_passes(fused, plain, x), both_passes(plain, plain, x), rtol=1e-4, atol=1e-4)
    assert is_fused(fused, x)
    assert is_fused(fused.forward, x)
    assert not is_fused(plain, x)
    assert isinstance(fused, Stack)
    assert fuse(fused) is fused
    assert type(fuse(Stack())) is type(fused)
    assert repr(fused) == repr(plain)


def test_parameters_and_keys_are_the_originals_in_a_parent_too():
    plain = nn.Sequential(Attention(), nn.BatchNorm1d(4))
    for other in (fuse(plain), nn.Sequential(*map(fuse, plain))):
        assert list(other.state_dict()) == list(plain.state_dict())
        assert list(map(id, other.parameters())) == list(map(id, plain.parameters()))


@pytest.mark.parametrize("changes_fused", [False, True])
def test_each_follows_the_other(x, changes_fused):
    plain, source = Attention(), Attention().double()
    changed, other = (fuse(plain), plain)[:: 1 if changes_fused else -1]
    assert changed.eval() is changed
    assert not other.training
    assert changed.to(torch.float64) is changed
    assert other(x.double()).dtype is torch.float64
    changed.load_state_dict(source.state_dict(), assign=True)
    assert other.gain.data_ptr() == source.gain.data_ptr()
    changed.sharpness = source.sharpness = 0.25
    assert_close(other(x.double()), source(x.double()))


def test_each_hook_runs_once(x):
    plain, calls = Stack(), []
    plain.register_forward_pre_hook(lambda *_: calls.append("before"))
    fused = fuse(plain)
    fused.register_forward_hook(lambda *_: calls.append("after"))
    fused.layers[0].register_forward_hook(lambda *_: calls.append("child"))
    fused.register_full_backward_hook(lambda *_: calls.append("backward"))
    fused.layers[1].register_full_backward_hook(lambda *_: calls.append("child's backward"))
    fused(x).sum().backward()
    assert calls == ["before", "child", "after", "child's backward", "backward"]


def test_a_sequential_stays_one(x):
    plain = nn.Sequential(Attention(), nn.Tanh(), Attention())
    fused = fuse(plain)
    assert len(fused) == 3
    assert fused[2] is plain[2]
    for part in (fused[:2], copy.deepcopy(fused[:2]), pickle.loads(pickle.dumps(fused[:2]))):
        assert is_fused(part, x)
        assert_close(part(x), plain[:2](x))


def test_the_signature_is_the_originals():
    fused = fuse(plain := Attention())
    assert inspect.signature(fused.forward) == inspect.signature(plain.forward)
    assert inspect.signature(type(fused).forward) == inspect.signature(Attention.forward)


def test_it_can_be_inspected_unless_the_name_is_taken(x):
    fused = fuse(plain := Attention())
    function = fuse(lambda x: plain(x))
    assert fused.explain(x, backward=True) == function.explain(x, backward=True)
    assert fused.signature(x) == function.signature(x)
    assert fused.source(x, target="c") == function.source(x, target="c")
    plain.source, plain.signature = nn.Identity(), "mine"
    assert (fused.source, fused.signature) == (plain.source, "mine")
    assert fuse(type("Own", (Attention,), {"explain": lambda self: "own"})()).explain() == "own"


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_deep_copy_is_fused_and_apart(x, copied):
    fused = fuse(plain := Attention())
    plain.register_forward_hook(fused.doubled)
    expected, (other, its_plain) = plain(x), copied((fused, plain))
    plain.gain.data.zero_()
    assert_close(other(x), expected)
    assert is_fused(other, x)
    other.eval()
    assert (plain.training, its_plain.training) == (True, False)


def test_a_shallow_copy_shares_only_what_torchs_does(x):
    fused = fuse(Attention())
    other = copy.copy(fused)
    other.sharpness = 7
    assert other.gain is fused.gain
    assert fused.sharpness != 7
    assert is_fused(other, x)


def test_a_fresh_process_loads_it(x, tmp_path):
    plain = Attention()
    torch.save((nn.Sequential(fuse(plain)), x, plain(x)), tmp_path / "saved")
    run_python(f"""
        import torch
        (model,), x, expected = torch.load({str(tmp_path / "saved")!r}, weights_only=False)
        import lazyops
        with lazyops.options(backend="torch"):
            torch.testing.assert_close(model(x), expected)
            assert "kernels" in model.explain(x)
    """)


def test_a_forward_that_is_set_on_one_of_them(x):
    """As libraries set one for mixed precision or for offloading."""
    fused = fuse(plain := Attention())
    expected, inner = plain(x), fused.forward.__func__
    fused.forward = types.MethodType(lambda self, x: 2 * inner(self, x), fused)
    assert_close((fused(x), copy.deepcopy(fused)(x), plain(x)), (2 * expected, 2 * expected, expected))
    del fused.forward
    plain.forward = functools.partial(lambda forward, x: -forward(x), plain.forward)
    assert_close((fused(x), plain(x)), (-expected, -expected))
    assert is_fused(fused, x)
    assert not is_fused(plain, x)


def test_a_lazy_module_stays_fused(x):
    fused = fuse(plain := nn.LazyLinear(3))
    assert_close(fused(x), x @ plain.weight.T + plain.bias)
    assert type(plain) is nn.Linear
    assert type(fused) is not nn.Linear
    assert "kernels" in fused.explain(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.fx.symbolic_trace(Attention()),
        lambda: torch.jit.script(nn.Linear(4, 2)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
        lambda: nn.LSTM(4, 2),
    ],
    ids=["graph", "script", "parametrized", "recurrent"],
)
def test_torchs_unusual_modules(x, make):
    fused = fuse(plain := make())
    assert_close((fused(x), copy.deepcopy(fused)(x)), (plain(x), plain(x)))


def test_a_class_is_neither_told_of_its_subclass_nor_kept_alive():
    registry = []

    class Registered(nn.Module):
        def __init_subclass__(cls):
            registry.append(cls)

    fuse(Registered())
    alive = weakref.ref(Registered)
    del Registered
    gc.collect()
    assert not registry
    assert alive() is None


def test_a_decorated_forward(x):
    module, plain = Decorated(), Attention()
    plain.load_state_dict(module.state_dict())
    assert inspect.signature(module.forward) == inspect.signature(plain.forward)
    for each in (module, fuse(module), copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(each(x), plain(x))
        assert is_fused(each, x)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("place", ["outside", "inside", "around a layer"])
def test_checkpoints(x, place, is_reentrant):
    plain, run = Stack(), functools.partial(checkpoint, use_reentrant=is_reentrant)
    call = {
        "outside": functools.partial(run, fuse(plain)),
        "inside": functools.partial(fuse(plain), run=run),
        "around a layer": functools.partial(plain, run=lambda layer, x: run(fuse(layer), x)),
    }[place]
    assert_close(both_passes(call, plain, x), both_passes(plain, plain, x), rtol=1e-4, atol=1e-4)


def test_autocast(x):
    plain = Stack()
    exact = both_passes(plain, plain, x)
    actual, dense = (both_passes(torch.autocast("cpu")(each), plain, x) for each in (fuse(plain), plain))
    assert actual[0].dtype is dense[0].dtype
    for k in (0, 1):
        assert (actual[k] - exact[k]).norm() <= 2 * (dense[k] - exact[k]).norm()
