import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._evaluation import plans
from tests.oracle import assert_same
from tests.processes import run_python


def backend():
    return lazyops.arange(3).explain().split(",")[0].removeprefix("backend: ")


def test_options_override_the_variable_and_nest_for_triton(monkeypatch):
    assert backend() == "c"
    monkeypatch.setenv("LAZYOPS_BACKEND", "triton")
    assert backend() == "triton"
    with lazyops.options(backend="torch"), lazyops.options(precision="fast"):
        assert backend() == "torch"
    assert backend() == "triton"


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("LAZYOPS_BACKEND", "gpu")
    with pytest.raises(ValueError, match="LAZYOPS_BACKEND"):
        lazyops.arange(3).sum()


@pytest.mark.parametrize("name", ["sum", "scan", "fused", "matrix_exp", "backward"])
def test_a_repeated_call_follows_the_option_and_the_variable_to_tune(monkeypatch, name):
    x, fused, asked = torch.rand(3, 3), lazyops.fuse(lambda x: x.exp().sum()), []
    call = {
        "sum": lambda: LazyTensor(x).sum(),
        "scan": lambda: LazyTensor(x).cumsum(0),
        "fused": lambda: fused(x),
        "matrix_exp": lambda: lazyops.linalg.matrix_exp(x),
        "backward": lambda: LazyTensor(x.clone().requires_grad_()).exp().sum().backward(),
    }[name]
    compiler = plans.Setting.compiler
    monkeypatch.setattr(
        plans.Setting, "compiler", lambda self, *card: asked.append(self.tune) or compiler(self, *card)
    )

    def tunes():
        asked.clear()
        for _ in range(3):
            call()
        return set(asked)

    plans.plan_for.cache_clear()
    assert tunes() == {False}
    monkeypatch.setenv("LAZYOPS_TUNE", "1")
    assert tunes() == {True}
    plans.plan_for.cache_clear()
    with lazyops.options(tune=False):
        assert tunes() == {False}
    monkeypatch.setenv("LAZYOPS_TUNE", "0")
    with lazyops.options(tune=True):
        assert tunes() == {True}
    monkeypatch.setenv("LAZYOPS_TUNE", "yes")
    with pytest.raises(ValueError, match="LAZYOPS_TUNE must be '0' or '1', not 'yes'"):
        call()
    with pytest.raises(ValueError, match="tune must be True or False"):
        lazyops.options(tune="yes")


def test_choosing_triton_is_local_to_the_thread():
    seen = []
    with lazyops.options(backend="triton"):
        thread = threading.Thread(target=lambda: seen.append(backend()))
        thread.start()
        thread.join()
    assert seen == ["c"]


def test_threads_share_a_plan(target):
    x = torch.arange(100.0)

    def work(scale):
        with lazyops.options(backend=target[0]):
            return (LazyTensor(x) * float(scale)).sum()

    with ThreadPoolExecutor(4) as pool:
        assert_same(torch.stack(list(pool.map(work, range(40)))), torch.arange(40.0) * 4950)


def test_everything_runs_when_the_gpu_compiler_is_missing():
    run_python("""
        import sys
        sys.modules["triton"] = None
        import pytest, torch, lazyops
        total = lazyops.LazyTensor(torch.ones(50)).sum(lazy=True)
        assert total.materialize() == 50 and "@triton.jit" in total.source() and total.explain()
        with lazyops.options(backend="triton"), pytest.raises(lazyops.DeviceError, match="not installed"):
            total.materialize()
    """)


def test_triton_can_be_told_to_interpret_everything():
    script = """
        import torch, lazyops
        assert lazyops.LazyTensor(torch.arange(50.0)).tanh().round().argmax() == 1
    """
    run_python(script, TRITON_INTERPRET="1", LAZYOPS_BACKEND="triton")
