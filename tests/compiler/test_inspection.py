import ast

import pytest
import torch

import lazyops
from lazyops import LazyTensor, _options, fuse
from lazyops._codegen.runtime.backends import backend_for
from lazyops._evaluation import plans
from lazyops._evaluation.inspection import formula_of
from lazyops.linalg import bmm, matmul, matrix_exp
from tests.campaign.random_expressions import random_case
from tests.oracle import kernels
from tests.processes import run_python


def max_plus(rows=1000):
    a, b = LazyTensor(torch.empty(rows, 300)), LazyTensor(torch.empty(200, 300))
    return (a[:, None] + b).max(2, lazy=True)


def test_repr_shows_the_formula():
    assert repr(max_plus()) == (
        "LazyTensor(shape=(1000, 200), dtype=torch.float32, device='cpu')\n"
        "  out[i, j] = max_k(x[i, k] + y[j, k])"
    )


def test_inspection_compiles_nothing(empty_cache):
    expression = max_plus()
    assert "max_k(x[i, k] + y[j, k])" in expression.source().split("import")[0]
    assert "@triton.jit" in expression.source() and "triton" not in expression.source("torch")
    assert "backend: c" in expression.explain()
    assert lazyops.cache_info() == (0, 0)


def test_explain_tells_why_a_triton_fast_path_is_not_taken():
    with lazyops.options(backend="triton"):
        assert kernels(max_plus()) == ["pack", "pack", "product", "merge"]
        assert "x_packed: float32 (300, 1024), 1.172 MiB" in max_plus().explain()
        assert "not product: it needs two axes of at least 16" in max_plus(rows=4).explain()
        assert "not pairwise: it reads memory for every pair" in max_plus(rows=4).explain()


def test_what_the_loop_does_not_need_is_hoisted_and_what_it_repeats_is_shared():
    x, y = LazyTensor(torch.empty(100, 1)), LazyTensor(torch.empty(60))
    gap = (x.sin() - y).abs()
    before, loop = (
        (gap * (x.sin() - y).abs()).sum(1, lazy=True).source().split("import")[-1].split("for j in")
    )
    assert (before.count("tl.sin"), loop.count("tl.sin"), loop.count("tl.abs")) == (1, 0, 1)


def test_a_device_without_float64_gets_none():
    formula = formula_of([LazyTensor(torch.empty(50)).cumsum(0, lazy=True)._node])
    for device, wide in (("cpu", True), ("mps", False)):
        module = backend_for("torch", torch.device(device)).generate(formula)
        assert ("float64" in module.definitions) == wide


def test_generated_source_has_no_dead_code(tmp_path):
    for seed in range(100):
        expression = random_case(seed).expression()
        for target in ("triton", "torch"):
            source = expression.source(target)
            (tmp_path / f"{target}_{seed}.py").write_text(source)
            for function in ast.parse(source).body:
                if isinstance(function, ast.FunctionDef) and function.name != "run":
                    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
                    written = {node.id for node in names if isinstance(node.ctx, ast.Store)}
                    read = {node.id for node in names if isinstance(node.ctx, ast.Load)}
                    # A sum over a repeated value needs a loop, but not its counter.
                    loops = (node for node in ast.walk(function) if isinstance(node, ast.For))
                    read |= {ast.unparse(loop.target) for loop in loops}
                    assert written | {argument.arg for argument in function.args.args} <= read | {"_"}, source


@pytest.mark.parametrize("language", ["triton", "torch"])
def test_the_source_runs_when_pasted_into_a_file(tmp_path, language):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y = torch.empty(40, 3, device=device), torch.empty(200, 3, device=device)
    (tmp_path / "pasted.py").write_text(
        (-LazyTensor(x)[:, None].sqdist(y) / 2.0).exp().sum(1, lazy=True).source(language)
    )
    script = f"""
        import torch, pasted
        x, y = torch.rand(40, 3, device="{device}"), torch.rand(200, 3, device="{device}")
        exact = (-torch.cdist(x.double(), y.double()) ** 2 / 0.3).exp().sum(1)
        torch.testing.assert_close(pasted.run(x, y, 0.3), exact.float(), rtol=1e-5, atol=0)
    """
    run_python(script, PYTHONPATH=str(tmp_path), TRITON_INTERPRET=str(int(device == "cpu")))


def soft_nearest(x, y, wrap=lambda x: x, **lazy):
    return (-(wrap(x)[:, None] - y[None]).square().sum(-1, **lazy)).logsumexp(1, **lazy)


def lazy_soft_nearest(x, y):
    return soft_nearest(x, y, LazyTensor, lazy=True)


def two_results(x, y):
    return (x[:, None] * y.detach()).sum(1).T, (y.T @ y).exp()


def windows(x, y):
    """Its operand repeats 5 million elements, and so passes its gradient on to the vector."""
    return LazyTensor(x.view(-1).repeat(5).unfold(0, 2000, 1)).sin().sum(1, lazy=True)


def asking(formula):
    """As a function that has the inspection methods."""

    def call(*tensors):
        return formula(*tensors).materialize()

    call.source = lambda *tensors, **keywords: formula(*tensors).source(**keywords)
    call.explain = lambda *tensors, **keywords: formula(*tensors).explain(**keywords)
    return call


POINTS = [(300, 3), (200, 3)]
INSPECTED = {
    "lazy": (asking(lazy_soft_nearest), POINTS),
    "unaligned": (asking(lambda x, y: lazy_soft_nearest(x[1:], y.T.contiguous().T)), POINTS),
    "windows": (asking(windows), POINTS),
    "fused": (fuse(lambda x, y: soft_nearest(x, y)), POINTS),
    "two results": (fuse(two_results), POINTS),
    "matrix_exp": (matrix_exp, [(7, 5, 5)]),
    "matmul": (matmul, [(3, 40, 50), (1, 1, 50, 60)]),
}


def launched(function, tensors, capability):
    """The source of each launch that a call and its backward pass make."""
    sources = []

    def record(flat, inputs, scalars, setting):
        formula, _ = plans.for_compiler(flat, plans.layouts_of(inputs), setting, False)
        backend = setting.compiler(capability)
        sources.append(backend.source(backend.generate(formula)))
        return [torch.zeros(formula.steps[k].shape, dtype=formula.steps[k].dtype) for k in formula.outputs]

    with _options.changed(backend="triton", runner=record):
        results = function(*tensors)
        results = [x for x in (results if isinstance(results, tuple) else [results]) if x.requires_grad]
        torch.autograd.backward(results, list(map(torch.ones_like, results)))
    return sources


def assert_shows(source, modules):
    assert len(modules) >= 2
    for module in modules:
        assert module in source
        source = source.replace(module, "", 1)
    assert "def " not in source


@pytest.mark.parametrize("name", INSPECTED)
def test_both_passes_are_the_triton_modules_that_autograd_launches(name):
    function, shapes = INSPECTED[name]
    for count in range(1, len(shapes) + 1):
        tensors = [torch.randn(shape).requires_grad_(k < count) for k, shape in enumerate(shapes[::-1])][::-1]
        if name == "windows" and count == 1:
            continue
        with torch.no_grad() if name == "fused" else torch.enable_grad():
            source = function.source(*tensors, backward=True, capability=80)
        assert all(x.grad is None for x in tensors)
        assert_shows(source, launched(function, tensors, 80))
    assert function.source(*(x.detach() for x in tensors), backward=True, capability=80) == source


def test_a_modules_parameters_are_inputs_and_their_hooks_are_not_called_for_triton():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.centres = torch.nn.Parameter(torch.randn(200, 3))

        def forward(self, x):
            return soft_nearest(x, self.centres)

    layer, x = Layer(), torch.randn(300, 3)
    hook = layer.centres.register_hook(pytest.fail)
    source = fuse(layer).source(x, backward=True)
    hook.remove()
    assert_shows(source, launched(fuse(layer), [x], None))


def test_both_passes_of_what_is_too_large_to_store_or_has_no_gradient():
    x = LazyTensor(torch.empty(10**6))
    assert (x[:, None] * x).exp().explain(backward=True).count("kernels:") == 2
    for formula in (x.argmax(lazy=True), x.detach().sum(lazy=True), lazyops.arange(5)):
        assert "backward pass: none" in formula.explain(backward=True)
    assert "backward pass: none" in (x > 0).explain(backward=True, nonzero=True)
    with torch.inference_mode(), torch.autograd.set_detect_anomaly(True):
        assert LazyTensor(torch.empty(9, device="meta")).exp().explain(backward=True).count("kernels:") == 2


def test_any_card_is_described_with_no_gpu_compiler_and_nothing_is_compiled(tmp_path):
    script = """
        import sys
        sys.modules["triton"] = None
        import torch, lazyops

        @lazyops.fuse
        def attention(q):
            scores = q @ q.T
            # The branch needs the true value.
            return scores.softmax(1) @ q if scores.amax() == 64 else q + 1

        q = torch.ones(2048, 64)
        on = lambda card: attention.source(q, capability=card, backward=True)
        assert "tl.dot" in on(80) and "tl.dot" not in on(75)
        assert "capability 8.0" in attention.explain(q, target="triton", capability=80, backward=True)
        assert lazyops.linalg.matrix_exp.explain(lazyops.LazyTensor(q[:64]) * 2, target="triton")
        assert "compiled" not in attention.explain(q, target="c") and lazyops.cache_info() == (0, 0)
    """
    run_python(script, LAZYOPS_CACHE_DIR=str(tmp_path), LAZYOPS_BACKEND="triton")
    assert not list(tmp_path.iterdir())


def test_a_product_takes_the_route_of_the_card_that_is_asked_for():
    a = torch.ones(2, 40, 40, dtype=torch.int32)
    assert "runs in torch" in bmm.explain(a, a) and "integers" in bmm.explain(a, a, capability=90)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        *(({"capability": each}, TypeError, "such as 80 for 8.0") for each in (8.0, (8, 0), "sm_80")),
        *(({"capability": each}, ValueError, "oldest supported is 70") for each in (0, 8, 61, 800, True)),
        ({"capability": 80, "target": "c"}, ValueError, "needs target='triton'"),
        ({"target": "cuda"}, ValueError, "target must be 'triton', 'c' or 'torch'"),
        ({"backward": "yes"}, ValueError, "backward must be True or False"),
    ],
)
def test_a_bad_keyword_is_named(keywords, error, words):
    for function, shapes in (*INSPECTED.values(), (bmm, [(2, 2, 2)] * 2), (fuse(lambda x: 0), [(1,)])):
        for method in (function.explain, function.source):
            with pytest.raises(error, match=words):
                method(*map(torch.ones, shapes), **keywords)


@pytest.mark.filterwarnings("error")
def test_a_fused_function_keeps_its_own_keywords():
    def loss(x, target=0.0, backward=False):
        return ((x.cos() if backward else x) - target).sum()

    x, fused = torch.ones(50), fuse(loss)
    for method in (fused.explain, fused.source, fuse(lambda x, **rest: loss(x, **rest)).explain):
        assert "x[i] - y[i]" in method(x, target=x + 1)
    assert "backend: torch" in fused.explain(x, x + 1, target="torch")
    assert "backward pass" in fused.explain(x, x + 1, True, backward=True)
    with pytest.warns(UserWarning, match="backward=True goes to the fused function"):
        assert "cos" in (text := fused.explain(x, backward=True)) and "backward pass" not in text
    with pytest.warns(UserWarning, match="target='c' goes to source"):
        assert "#include" in fused.source(x, target="c")
