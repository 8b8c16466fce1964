"""Where Triton cannot serve a GPU the torch backend does, and a cubin is kept under all that made it."""

import ctypes
import sys
import warnings

import pytest
import torch

import lazyops
from lazyops import _options
from lazyops._codegen.runtime.cuda import triton_toolchain
from tests.processes import run_python

pytest.importorskip("triton")

GPU = torch.device("cuda", 0)
CACHED = (triton_toolchain.obstacle, triton_toolchain.doubt, _options._warn_once)


def forget():
    for function in CACHED:
        function.cache_clear()


@pytest.fixture(autouse=True)
def _an_a100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(ctypes, "CDLL", lambda *_: pytest.fail("a library was looked for"))
    forget()
    yield
    forget()


def card(*capability):
    return torch.cuda, "get_device_capability", lambda device: capability


def release(version):
    return triton_toolchain, "version", lambda: version


@pytest.mark.parametrize(
    ("device", "change", "reason"),
    [
        (GPU, card(6, 1), "cannot compile for a GPU of compute capability 6.1"),
        (GPU, card(8, 3), "cannot compile for a GPU of compute capability 8.3"),
        (GPU, card(99, 0), "cannot compile for a GPU of compute capability 99.0"),
        (GPU, (sys, "platform", "win32"), "under Linux only"),
        (GPU, (torch.version, "hip", "7.0"), "NVIDIA GPUs only"),
        (GPU, release("3.5.1"), "Triton 3.5.1 is installed, and lazyops supports 3.6 to 3.9"),
        (torch.device("xpu", 0), (torch.version, "hip", None), "this xpu device is not one"),
    ],
)
def test_the_torch_backend_serves_instead(monkeypatch, device, change, reason):
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(*change)
        assert _options.backend_on(device) == "torch"
        with lazyops.options(backend="triton"), pytest.raises(lazyops.DeviceError, match=reason):
            _options.backend_on(device)
    assert [reason in str(each.message) for each in caught] == [True] * (device.type == "cuda")


@pytest.mark.parametrize("capability", [(7, 0), (7, 5), (8, 6), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)])
def test_a_card_that_the_assembler_knows_takes_triton(monkeypatch, capability):
    monkeypatch.setattr(*card(*capability))
    assert _options.backend_on(GPU) == "triton"


@pytest.mark.filterwarnings("ignore:lazyops is using")
def test_each_card_of_a_machine_has_its_own_backend(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(6, 1), (8, 6)][device.index])
    assert [_options.backend_on(torch.device("cuda", k)) for k in range(2)] == ["torch", "triton"]


def test_a_newer_triton_is_used_with_one_warning(monkeypatch):
    monkeypatch.setattr(*release("3.10.0+git1234"))
    with pytest.warns(UserWarning, match="not been tested with: Triton 3.10.0") as caught:
        assert _options.backend_on(GPU) == _options.backend_on(GPU) == "triton"
    assert len(caught) == 1


COMPILE = """
    import sys, torch, lazyops
    from lazyops._codegen.runtime import backends
    from lazyops._codegen.runtime.cache import kernels as cache
    from lazyops._evaluation.inspection import formula_of

    cpu = torch.device("cpu")
    target = backends.backend_for("triton", cpu, capability=80).target
    kept, formula = cache.KernelCache(), formula_of([(lazyops.LazyTensor(torch.ones(50)) + 1)._node])
    backend = backends.CompiledTriton(cpu, target, "an A100")
    backend.compiled(backend.generator(formula), kept, {})
    print(kept.compiles, "triton" in sys.modules)
"""


def test_another_assembler_compiles_again_and_a_warm_start_imports_no_triton(empty_cache):
    (other,) = triton_toolchain._assemblers(100)
    assert run_python(COMPILE) == "1 True"
    assert run_python(COMPILE, TRITON_PTXAS_PATH=str(other)) == "1 True"
    # Triton passes over a path that does not work.
    assert run_python(COMPILE, TRITON_PTXAS_PATH=str(empty_cache / "absent")) == "0 False"


@pytest.mark.parametrize("capability", [90, 100])
def test_the_key_follows_the_second_assembler_and_the_options(monkeypatch, capability):
    keys, (other,) = {triton_toolchain.identity(capability)}, triton_toolchain._assemblers(80)
    for name, value in (("TRITON_PTXAS_BLACKWELL_PATH", str(other)), ("PTXAS_OPTIONS", "-O1")):
        monkeypatch.setenv(name, value)
        keys.add(triton_toolchain.identity(capability))
    assert len(keys) == 3
