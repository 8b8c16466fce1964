import ast

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.runtime.backends import backend_for
from lazyops._evaluation.inspection import formula_of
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
