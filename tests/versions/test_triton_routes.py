"""A Triton whose private names or whose kernels' interface have changed gives a clear error."""

import sys
import types
from dataclasses import replace

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.runtime.backends import backend_for
from lazyops._evaluation.inspection import formula_of

triton = pytest.importorskip("triton")
internals = pytest.importorskip("lazyops._codegen.runtime.cuda.triton_internals")


@pytest.fixture(scope="module")
def module():
    formula = formula_of([(LazyTensor(torch.empty(4096)) * 0.3)._node])
    return backend_for("triton", torch.device("cpu")).generate(formula)


def compile_it(module):
    (kernel,) = internals.compile_for_cuda(module.definitions, module.functions, 90)
    return kernel


@pytest.fixture(scope="module")
def kernel(module):
    return compile_it(module)


BREAKAGES = {
    "gone": lambda patch: patch.delattr(triton.compiler, "make_backend"),
    "moved": lambda patch: patch.setitem(sys.modules, "triton._C.libtriton", None),
    "changed": lambda patch: patch.setattr(internals, "_parsed", lambda *_: lambda: {}["name"]),
}


@pytest.mark.parametrize("breakage", BREAKAGES.values(), ids=BREAKAGES)
def test_changed_stages_are_refused(module, breakage, monkeypatch):
    breakage(monkeypatch)
    with pytest.raises(
        RuntimeError, match=f"cannot compile with Triton {triton.__version__}.*backend='torch'"
    ):
        compile_it(module)


def test_a_faulty_kernel_keeps_its_own_error(module):
    with pytest.raises(triton.CompilationError, match="no_such_function"):
        compile_it(replace(module, definitions=module.definitions.replace("tl.load", "tl.no_such_function")))


def test_compiling_under_triton_interpret_is_refused(module, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET is set"):
        compile_it(module)


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("num_ctas", 2, "needs num_ctas=2"),
        ("launch_cooperative_grid", True, "needs launch_cooperative_grid"),
        ("launch_pdl", True, "needs launch_pdl"),
        ("global_scratch_size", 128, "needs global_scratch_size=128"),
        ("profile_scratch_size", 128, "needs profile_scratch_size=128"),
        ("num_warps", 32, "threads, not 1024"),
        ("shared", None, "has no shared"),
        ("enable_fp_fusion", None, "has no enable_fp_fusion"),
    ],
)
def test_a_kernel_that_needs_another_launch_is_refused(module, kernel, key, value, complaint):
    changed = kernel._replace(metadata=types.SimpleNamespace(**vars(kernel.metadata) | {key: value}))
    with pytest.raises(RuntimeError, match=f"Triton {triton.__version__} .*{complaint}.*backend='torch'"):
        internals.binary_of(changed, *module.functions)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("\n)\n", ",\n.param .u64 extra\n)\n", "takes arguments"),
        ("elementwise(\n", "elementwise(\n.param .u32 first,\n", "takes arguments"),
        (".param .f32", ".param .f64", "takes arguments"),
        (".param .f32", ".param .align 64 .b8", "takes arguments"),
        ("[elementwise_param_0]", "[elementwise_param_{scratch}]", "reads a scratch pointer"),
        (".entry", ".func", "no entry point"),
    ],
)
def test_a_kernel_with_other_parameters_is_refused(module, kernel, old, new, complaint):
    (function,) = module.functions
    ptx = kernel.asm["ptx"].replace(old, new.format(scratch=len(function.types)))
    with pytest.raises(RuntimeError, match=complaint):
        internals.binary_of(kernel._replace(asm={**kernel.asm, "ptx": ptx}), function)


@pytest.mark.parametrize("name", ["_patch_lang", "TensorHandle", "InterpreterBuilder.create_minnumf"])
def test_a_changed_interpreter_is_refused_and_leaves_the_language_as_it_was(name, monkeypatch):
    x, language = LazyTensor(torch.arange(5.0)), dict(vars(triton.language))
    with lazyops.options(backend="triton"):
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="the interpreter of Triton"):
            patch.delattr(f"triton.runtime.interpreter.{name}")
            x.sum()
        assert vars(triton.language) == language and x.sum() == 10
