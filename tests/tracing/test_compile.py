"""Models under torch.compile: whole graphs, changing sizes, and the state of torch that a formula reads."""

import copy
import dataclasses
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lazyops
from lazyops import LazyTensor
from lazyops._capture import draws, operator
from tests.tracing import model
from tests.tracing.tracers import TRACERS, assert_same, compiled, points, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def gaps(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def smoothed(x, y):
    return (-gaps(x, y)).exp() @ y


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_compiles_whole_and_at_most_twice(device, monkeypatch):
    fused, plain = (each.to(device) for each in model.pair())
    counter, recordings, record = CompileCounterWithBackend("inductor"), [], operator._recorded
    monkeypatch.setattr(operator, "_recorded", lambda *args: recordings.append(args[0]) or record(*args))
    fast = torch.compile(fused, fullgraph=True, backend=counter)
    for size in (2, 3, 5, 8):
        batch = torch.randint(model.WORDS, (2, size, 256), device=device)
        assert_close(model.step(fast, batch, fused), model.step(plain, batch), rtol=1e-4, atol=1e-6)
    assert counter.frame_count == 2
    assert len(recordings) == 4 * 2  # so no backward pass has run its formula again


@pytest.mark.parametrize("device", DEVICES)
def test_reduce_overhead(device):
    fused, plain = (each.to(device) for each in model.pair())
    fast = torch.compile(fused, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        batch = torch.randint(model.WORDS, (2, 4, 256), device=device)
        assert_close(model.step(fast, batch, fused), model.step(plain, batch), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_around_and_inside(device):
    def dense(x, y):
        with torch.autocast(device, enabled=False):
            exact = (x @ y.T).amax(1)
        return (x @ y.T).softmax(1) @ y, exact

    x, y = (torch.randn(200, 16, device=device) for _ in range(2))
    with torch.autocast(device, torch.bfloat16):
        found, expected = compiled(lazyops.fuse(dense))(x, y), dense(x, y)
    assert [each.dtype for each in found] == [torch.bfloat16, torch.float32]
    errors = [(each[0].double() - dense(x.double(), y.double())[0]).norm() for each in (found, expected)]
    assert errors[0] <= 2 * errors[1]
    assert_close(found[1], expected[1])


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_is_new_at_each_call_and_the_same_in_both_passes(device):
    @lazyops.fuse
    def dropped(x, v):
        return F.dropout((x @ x.T).softmax(1), 0.5) @ v

    fast = torch.compile(dropped, fullgraph=True)
    x, v = (torch.randn(300, 4, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2))
    torch.manual_seed(1)
    first, second = fast(x, v), fast(x, v)
    torch.manual_seed(1)
    assert torch.equal(fast(x, v), first) and not torch.equal(first, second)
    # It is linear in v. A second backward pass runs the formula again.
    result = compiled(dropped)(x, v)
    for _ in range(2):
        assert_close((torch.autograd.grad(result.sum(), v, retain_graph=True)[0] * v).sum(), result.sum())


@pytest.mark.usefixtures("any_backend")
class TestOnAnyBackend:
    def test_nothing_is_stale(self):
        settings = {"power": 2, "shift": torch.zeros(3, dtype=torch.float64, requires_grad=True)}

        def dense(x, y):
            return (gaps(x + settings["shift"], y) ** settings["power"]).mean(1)

        fast = compiled(lazyops.fuse(dense))
        for power in (2, 3, 0.5, 1.5):
            settings.update(power=power, shift=torch.randn(3, dtype=torch.float64, requires_grad=True))
            assert_same(fast, dense, [(20, 30)], [settings["shift"]])

    @pytest.mark.parametrize("tracer", TRACERS)
    def test_what_no_gradient_reaches_gets_none(self, tracer):
        def dense(x, y):
            with torch.no_grad():
                teacher = gaps(y, y).mean(1)
            return gaps(x, y.detach()) @ teacher, teacher

        x, y = points(20, 30)
        student, teacher = TRACERS[tracer](lazyops.fuse(dense))(x, y)
        student.sum().backward()
        assert x.grad is not None and y.grad is None and not teacher.requires_grad

    def test_a_module_updates_its_statistics(self):
        class Normalised(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm = nn.BatchNorm1d(3, dtype=torch.float64)

            def forward(self, x, y):
                return smoothed(self.norm(smoothed(x, y)), y)

        plain = Normalised()
        fused = lazyops.fuse(copy.deepcopy(plain))
        assert_same(torch.compile(fused, fullgraph=True, backend="aot_eager"), plain)
        assert_close(fused.state_dict(), plain.state_dict())

    @pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
    def test_an_input_that_the_compiler_computes_again(self, backend):
        def around(function):
            return lambda x, y: checkpoint(lambda x: function(x.sin(), y).cos(), x, use_reentrant=False) * x

        assert_same(compiled(around(lazyops.fuse(smoothed)), backend), around(smoothed), [(20, 30)])

    @pytest.mark.parametrize("is_reentrant", [False, True])
    @pytest.mark.parametrize("tracer", TRACERS)
    def test_a_checkpoint_inside_frees_its_features(self, tracer, is_reentrant):
        weights = [
            nn.Parameter(torch.randn(3, 3, dtype=torch.float64), requires_grad=False) for _ in range(4)
        ]

        def block(x, y):
            for weight in weights:
                x = F.linear(x, weight).tanh()
            return smoothed(x, y)

        def saved_by(function):
            saved, traced = [], TRACERS[tracer](lazyops.fuse(function))
            assert_same(traced, block)
            with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
                traced(*points(300, 400))
            return len(saved)

        assert saved_by(lambda x, y: checkpoint(block, x, y, use_reentrant=is_reentrant)) < saved_by(block)

    def test_a_checkpoint_around_compiled_code(self):
        fast = compiled(lazyops.fuse(smoothed))
        assert_same(lambda x, y: checkpoint(fast, x, y, use_reentrant=False), smoothed)

    def test_a_result_may_be_overwritten(self):
        def around(function):
            return lambda x, y: function(x, y).sin().mul_(2)

        def soft(x, y):
            return (gaps(x, y).softmax(1) @ y).exp()

        assert_same(compiled(around(lazyops.fuse(soft)), "inductor"), around(soft), [(20, 30)])

    def test_a_graph_break_leaves_the_function_fused(self, programs):
        def dense(x, y):
            return x if x.sum() > 1e9 else smoothed(x, y)

        compiled(lazyops.fuse(dense), fullgraph=False)(*points(2000, 3000))
        assert len(programs) == 2

    @pytest.mark.parametrize("fullgraph", [False, True])
    def test_a_function_may_change_python_objects(self, fullgraph):
        @dataclasses.dataclass
        class Outputs:
            total: torch.Tensor

        def dense(x, y):
            log.calls += 1
            log.pairs = gaps(x, y)
            log.nearest.append(log.pairs.amin(1))
            return Outputs(log.pairs.sum())

        log = nn.Module()
        log.calls, log.nearest = 0, []
        fast, inputs = compiled(lazyops.fuse(dense), fullgraph=fullgraph), points(20, 30)
        total, pairs = fast(*inputs).total, gaps(*inputs)
        assert_close((total, log.calls, log.nearest, log.pairs + 0), (pairs.sum(), 1, [pairs.amin(1)], pairs))
        with pytest.raises(lazyops.UnsupportedOperationError, match="keeps") if fullgraph else nullcontext():
            fast(*points(4000, 4000))

    def test_a_language_model_from_transformers(self):
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=300, attn_implementation="eager", **sizes)
        plain, tokens = transformers.LlamaForCausalLM(config), torch.randint(300, (2, 200))
        fast = torch.compile(lazyops.fuse(plain), fullgraph=True, backend="aot_eager")
        losses = [each(input_ids=tokens, labels=tokens).loss for each in (fast, plain)]
        assert_close(*((loss, torch.autograd.grad(loss, list(plain.parameters()))) for loss in losses))

    def test_a_method_that_is_fused_after_its_class_is_made(self):
        class Smoothing(nn.Module):
            def forward(self, x, y):
                return smoothed(x, y)

        Smoothing.forward = lazyops.fuse(Smoothing.forward)
        assert_same(compiled(Smoothing()), smoothed)

    def test_a_lazy_tensor_crosses_a_graph_break(self):
        def lazy(x, y):
            pairs = LazyTensor(x)[:, None].sqdist(y)
            values, _ = pairs.topk(2, lazy=True)
            torch._dynamo.graph_break()
            return pairs.sum(1), values.sum(1), F.dropout(pairs, 1e-30).amax(1)

        def dense(x, y):
            return (pairs := gaps(x, y)).sum(1), pairs.topk(2).values.sum(1), pairs.amax(1)

        assert_same(compiled(lazy, fullgraph=False), dense)

    def test_a_fused_function_and_a_kernel_compile_as_they_are(self):
        counter, kernel = CompileCounterWithBackend("aot_eager"), lazyops.kernels.Gaussian(0.5**0.5)
        assert_same(torch.compile(lazyops.fuse(smoothed), fullgraph=True, backend=counter), smoothed)
        assert_same(torch.compile(kernel, fullgraph=True, backend=counter), lambda x, y: (-gaps(x, y)).exp())
        assert counter.frame_count >= 3

    @pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
    def test_state_that_is_updated_while_pairs_wait(self, backend):
        class Contrast(nn.Module):
            def __init__(self):
                super().__init__()
                self.queue, self.centre = (
                    nn.Buffer(torch.randn(4000, 3).double()),
                    nn.Buffer(torch.zeros(4000).double()),
                )
                self.scale = nn.Parameter(torch.tensor(5.0).double())

            def forward(self, x, y):
                self.scale.data = self.scale.data.clamp(0, 1)
                logits = x @ self.queue.clone().T * self.scale - self.centre
                with torch.no_grad():
                    self.queue[: y.shape[0]] = y
                    self.centre.mul_(0.9).add_(logits.mean(0), alpha=0.1)
                return logits.logsumexp(1) + x.data.sum(1)

        plain = Contrast()
        fused = lazyops.fuse(copy.deepcopy(plain))
        assert_same(torch.compile(fused, fullgraph=True, backend=backend), plain, [(3000, 30)] * 2)
        assert_close(fused.state_dict(), plain.state_dict())

    @pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
    def test_an_input_that_is_written_to_after_the_call(self, backend):
        def around(function):
            def call(x, y):
                result = function(x, state)
                state.mul_(2)
                return result

            state = fixed.clone()
            return call

        fixed = points(30, 1)[0].detach()
        plain = around(lambda x, state: smoothed(x, state.clone()))
        assert_same(compiled(around(lazyops.fuse(smoothed)), backend), plain, [(20, 1)] * 2)

    def test_numpy_scalars_changing_floats_and_a_sparse_gradient(self):
        table = nn.Embedding(9, 3, sparse=True, dtype=torch.float64)

        def dense(x, y, rate):
            return (gaps(x + table(torch.tensor(2)), y) / np.sqrt(3.0) * math.exp(-rate)).sum(1)

        fused, (x, y) = lazyops.fuse(dense), points(20, 30)
        fast = compiled(lambda x, y, rate: fused(x, y, rate) + (LazyTensor(x) * np.float64(0.1)).sum(1))
        for rate in (0.1, 0.2, 0.3):
            found = fast(x, y, rate)
            assert_close(found, dense(x, y, rate) + x.sum(1) / 10, rtol=1e-12, atol=1e-12)
        assert torch.autograd.grad(found.sum(), table.weight)[0].is_sparse

    def test_dropout_on_pairs_leaves_torchs_generator_to_other_threads(self, monkeypatch):
        fast, inputs = compiled(lazyops.fuse(lambda x, y: F.dropout(gaps(x, y), 0.5) @ y)), points(300, 400)
        first = fast(*inputs)
        monkeypatch.setattr(draws.Draws, "borrow_default", lambda *args: pytest.fail("it was borrowed"))
        assert not torch.equal(fast(*inputs), first)

    def test_many_fused_modules_and_functions_compile_in_one_process(self):
        for power in range(10):
            scope, inputs = {"gaps": gaps}, points(5, 6)
            exec(f"def dense(x, y): return (gaps(x, y) ** {power}).sum(1)", scope)
            dense = scope["dense"]
            module = type("Powers", (nn.Module,), {"forward": staticmethod(dense)})()
            for fused in map(lazyops.fuse, (module, dense)):
                assert_close(torch.compile(fused, fullgraph=True, backend="eager")(*inputs), dense(*inputs))

    def test_a_lazy_tensor_comes_from_outside(self):
        fast = compiled(lambda pairs, y: pairs.exp() @ y)
        assert_same(lambda x, y: fast(-LazyTensor(x)[:, None].sqdist(y), y), smoothed)

    @pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
    def test_a_block_mask_from_outside_or_from_offsets(self, backend):
        def ragged(x, mask):
            mask = lazyops.block_mask(mask) if isinstance(mask, torch.Tensor) else mask
            return LazyTensor(x)[:, None].sqdist(x).where(mask, 0).sum(1) * 2

        fast = compiled(ragged, backend)
        for offsets in ([0, 5, 20], [0, 7, 8, 30], [0, 1, 2, 3, 40]):
            x, batch = points(offsets[-1], 1)[0], torch.repeat_interleave(torch.tensor(offsets).diff())
            expected = with_gradients(
                lambda x, batch=batch: (gaps(x, x) * (batch[:, None] == batch)).sum(1) * 2, [x]
            )
            for mask in (lazyops.block_mask(offsets), torch.tensor(offsets)):
                assert_close(with_gradients(lambda x, mask=mask: fast(x, mask), [x]), expected)

    @pytest.mark.parametrize(
        "function", [lazyops.fuse(smoothed), lambda x, y: (-LazyTensor(x)[:, None].sqdist(y)).exp() @ y]
    )
    def test_a_transform_around_breaks_the_graph(self, function):
        def batched(function):
            return lambda x, y: torch.func.vmap(function, (0, None))(torch.stack([x, -x]), y)

        def slope(function):
            return torch.func.grad(lambda x, y: function(x, y).sum())

        for transformed in (batched, slope):
            assert_same(compiled(transformed(function), fullgraph=False), transformed(smoothed), [(20, 30)])

    def test_a_transform_inside_breaks_the_graph_and_stays_fused(self):
        def dense(x, y):
            return smoothed(x, torch.func.vmap(torch.sin)(y.detach()))

        fast, before = compiled(lazyops.fuse(dense), fullgraph=False), sum(lazyops.cache_info())
        assert_same(fast, dense)
        assert sum(lazyops.cache_info()) > before

    def test_pairs_are_not_stored_for_a_custom_function(self):
        class Same(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, gradient: gradient)

        def dense(x, y):
            return Same.apply(gaps(x, y)).sum(1)

        fast = compiled(lazyops.fuse(dense))
        assert_same(fast, dense)
        with pytest.raises(lazyops.UnsupportedOperationError, match="beyond the workspace"):
            fast(*points(20_000, 20_000))
