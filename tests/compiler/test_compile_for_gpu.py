"""Generated kernels compile for an H100 without one. The interpreter accepts kernels that this rejects."""

import re

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.emit.triton import triton_module
from lazyops._codegen.lower import bounds
from lazyops._codegen.runtime import backends
from lazyops._codegen.schedule import architectures, local
from lazyops._codegen.schedule.config import Forced
from lazyops._evaluation import plans
from lazyops._evaluation.inspection import Launch, formula_of
from lazyops._evaluation.plans import Setting
from tests import thresholds
from tests.campaign import random_local, seeds, test_random_chains
from tests.campaign.judging import with_gradients
from tests.campaign.random_expressions import random_case
from tests.campaign.random_gradients import Formula
from tests.campaign.test_random_local import lazy_best
from tests.compiler.test_attention import causal
from tests.compiler.test_schedules import PAIRWISE, PRODUCTS, waves
from tests.operations.test_elementwise import BINARY, DTYPES, INTEGER_BINARY, INTEGERS, UNARY

triton_internals = pytest.importorskip("lazyops._codegen.runtime.cuda.triton_internals")


def compiled(expression, capability=90):
    """The PTX of each kernel, by name."""
    cpu = torch.device("cpu")
    formula, _ = bounds.with_checks(formula_of([expression._node]))
    return compiled_module(Setting.of(cpu, "triton").compiler().generate(formula), capability)


def compiled_module(module, capability=90):
    kernels = triton_internals.compile_for_cuda(module.definitions, module.functions, capability)
    for kernel, function in zip(kernels, module.functions, strict=True):
        assert triton_internals.binary_of(kernel, function).cubin.startswith(b"\x7fELF")
        assert "tf32" not in kernel.asm["ptx"]
    return {kernel.name: kernel.asm["ptx"] for kernel in kernels}


def empty(*shape, dtype=torch.float32):
    return LazyTensor(torch.empty(shape, dtype=dtype))


@pytest.mark.parametrize("seed", seeds(60))
def test_random_expression(programs, monkeypatch, seed):
    case = random_case(seed)
    thresholds.apply(monkeypatch, *case.settings)
    if case.gradient or any(step.is_nonzero for step in case.steps.values()):
        with_gradients(case, lambda leaves: case.results(leaves, "cpu"), case.tensors("cpu"))
        for program in programs:
            assert compiled_module(triton_module.emit(program)) or not program.kernels
    else:
        assert compiled(expression := case.expression()) or expression.numel() == 0


@pytest.mark.parametrize("seed", range(0, 200, 9))
def test_random_gradient(programs, seed):
    formula = Formula(seed)
    leaves = [leaf.float().requires_grad_() for leaf in formula.leaves]
    formula(*map(LazyTensor, leaves)).sum().backward()
    assert all(compiled_module(triton_module.emit(program)) for program in programs)


@pytest.mark.parametrize("seed", seeds(5))
def test_random_local_formula(programs, monkeypatch, seed):
    thresholds.apply(monkeypatch, "local")
    thresholds.force(local.Limits, share=0.5)
    formula = random_local.Formula(seed)
    lazyops.fuse(formula.function(lazy_best))(*formula.tensors)
    assert all(compiled_module(triton_module.emit(program)) for program in programs) and programs


@pytest.mark.filterwarnings("ignore:.*times over")
@pytest.mark.parametrize("seed", seeds(12))
def test_random_chain(monkeypatch, seed):
    """It really runs, since the counts of a selection and of a median decide what follows."""
    test_random_chains.lower_thresholds(monkeypatch)
    function, tensors, _ = test_random_chains.random_case(seed, torch.float32 if seed % 3 else torch.float64)
    launches, run = set(), plans._run

    def noting(flat, setting, tensors, scalars):
        launches.add(Launch(flat, plans.layouts_of(tensors), setting._replace(backend="triton")))
        return run(flat, setting, tensors, scalars)

    monkeypatch.setattr(plans, "_run", noting)
    with lazyops.options(backend="torch"):
        test_random_chains.both_passes(lazyops.fuse(function), tensors)
    modules = [launch.setting.compiler().generate(launch.formula()) for launch in launches]
    assert sum(len(compiled_module(module)) for module in modules)


@pytest.mark.parametrize("name", ["max", "amin", "logsumexp"])
@pytest.mark.parametrize("shapes", [[(1000, 1, 3000), (2000, 3000)], [(10**5, 1, 3), (10**5, 3)]])
def test_both_passes_of_a_tuned_schedule(programs, name, shapes):
    a, b = (torch.empty(shape, requires_grad=True) for shape in shapes)
    terms = LazyTensor(a).sqdist(b) if shapes[0][-1] == 3 else LazyTensor(a) + b
    getattr(terms, name)(-1).sum().backward()
    forward, backward = (compiled_module(triton_module.emit(program)) for program in programs)
    assert forward.keys() & {"product", "pairwise"} and ("scatter" in backward) == (name != "logsumexp")


def test_a_logsumexp_has_bare_exponentials_and_keeps_its_subtraction_apart():
    ptx = compiled((empty(10**5, 1, 3).sqdist(empty(10**5, 3)) * -10).logsumexp(1, lazy=True))["pairwise"]
    assert set(re.findall(r"ex2\.[\w.]+", ptx)) == {"ex2.approx.ftz.f32"}
    assert re.search(r"(add|sub)\.rn\.(ftz\.)?f32", ptx)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_float_op(dtype):
    x, y = empty(100, dtype=dtype), empty(100, dtype=dtype)
    assert compiled(sum(getattr(x, name)() for name in UNARY) + sum(getattr(x, name)(y) for name in BINARY))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_every_integer_op(dtype):
    x = empty(100, dtype=dtype)
    assert compiled(sum(getattr(x, name)(other) for name in INTEGER_BINARY for other in (x.flip(0), 3)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    x = empty(5, 300, dtype=dtype)
    assert compiled(x.cumsum(1, lazy=True).to(dtype).argmin(1, lazy=True).to(dtype) + x.max(1, lazy=True))


@pytest.mark.parametrize("name", PRODUCTS)
def test_product(name):
    assert "product" in compiled(PRODUCTS[name](empty(1000, 1, 3000), empty(2000, 3000), lazy=True))


@pytest.mark.parametrize("name", PAIRWISE)
def test_pairwise(name):
    assert "pairwise" in compiled(
        PAIRWISE[name](empty(10**5, 1, 3), empty(10**5, 3), empty(10**5), lazy=True)
    )


@pytest.mark.parametrize("capability", [80, 90])
def test_the_gaussian_loop_has_one_load_a_term_and_a_bare_exponential(capability):
    gaussian = PAIRWISE["gaussian"](empty(10**5, 1, 3), empty(10**5, 3), empty(10**5), lazy=True)
    ptx = compiled(gaussian, capability)["pairwise"]
    assert set(re.findall(r"ex2\.[\w.]+", ptx)) == {"ex2.approx.ftz.f32"}
    assert "ld.global.v4" in ptx and "shfl" not in ptx and "bar.sync" not in ptx


def test_a_matrix_product_is_not_turned_into_tf32():
    assert "mma" not in "".join(compiled(empty(256, 512).matmul(empty(512, 256), lazy=True)).values())


@pytest.mark.parametrize(("capability", "width"), [(86, 80), (90, 64)])
def test_attention_fits_the_device(programs, capability, width):
    thresholds.force(backends.OtherCard, architecture=architectures.of(capability))
    q, k, v = (torch.empty(8, 1000, width, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    lazyops.fuse(causal)(q, k, v).backward(torch.empty_like(q))
    for module in map(triton_module.emit, programs):
        last = module.functions[-1:]
        (kernel,) = triton_internals.compile_for_cuda(module.definitions, last, capability)
        assert kernel.name.startswith("attention")
        assert ("wgmma" if capability == 90 else "mma.sync") in kernel.asm["ptx"]
        assert kernel.metadata.shared <= architectures.of(capability).shared_bytes


def test_attention_with_a_mask_within_its_table(programs):
    """The interpreter never sees the loop over full tiles, where there are none."""
    thresholds.apply(None, "attention")
    tensors = [torch.empty(length, 32, requires_grad=True) for length in (40, 72, 72)]
    lazyops.fuse(lambda q, k, v: (q.where(q > 0, 0) @ k.tril().T).tril() @ v)(*tensors).backward(
        torch.empty(40, 32)
    )
    module = triton_module.emit(programs[-1])
    functions = [each for each in module.functions if each.name.startswith("attention")]
    assert triton_internals.compile_for_cuda(module.definitions, functions, 90)


@pytest.mark.parametrize(("capability", "width"), [(80, 64), (86, 300), (90, 100)])
def test_both_passes_on_the_tensor_cores_fit_the_device(programs, monkeypatch, capability, width):
    thresholds.force(backends.OtherCard, architecture=architectures.of(capability))
    x, y = (torch.empty(20_000, width, requires_grad=grad) for grad in (True, False))
    (-LazyTensor(x)[:, None].sqdist(y)).logsumexp(1).sum().backward()
    LazyTensor(y)[:, None].sqdist(y).topk(8, 1, largest=False)
    limit = architectures.of(capability).shared_bytes
    for module in map(triton_module.emit, programs):
        functions = [each for each in module.functions if each.name.startswith(("matrix", "judge"))]
        kernels = triton_internals.compile_for_cuda(module.definitions, functions, capability)
        assert ("wgmma" if capability == 90 else "mma.sync") in kernels[0].asm["ptx"]
        assert all(each.metadata.shared <= limit and "tf32" not in each.asm["ptx"] for each in kernels)


@pytest.mark.parametrize(
    ("height", "length", "width", "name"),
    [(1, 40, 3, "pairwise"), (100, 40, 3, "pairwise"), (100, 20, 40, "vectors"), (100, 400, 40, "matrix")],
)
def test_both_passes_under_a_block_mask(programs, height, length, width, name):
    segments = torch.arange(5000 // height + 1)
    mask = lazyops.block_mask(segments * height, segments * length)
    x, y = (torch.empty(count, width, requires_grad=True) for count in mask.shape)
    LazyTensor(x)[:, None].sqdist(y).where(mask, -torch.inf).logsumexp(1).sum().backward()
    for program in programs:
        assert name in compiled_module(triton_module.emit(program))


@pytest.mark.parametrize("width", [3, 40])
def test_each_thread_lists_one_row_under_a_block_mask(programs, width):
    """In any other layout it would hold the lists of all 32, and its keys would pass between threads."""
    x, mask = empty(5000, width), lazyops.block_mask(torch.arange(0, 5001, 100))
    with lazyops.options(backend="triton"):
        x[:, None].sqdist(x).where(mask, torch.inf).topk(4, largest=False)
    assert "shfl" not in compiled_module(triton_module.emit(programs[0]))["ranking"]


@pytest.mark.parametrize("term", [torch.abs, torch.square])
def test_a_softmax_with_as_many_columns_as_coordinates_leaves_the_trees_layout(term):
    """In that layout its kernels would take minutes to compile."""
    thresholds.force(Forced, schedules=("fused", "vectors first"))
    y = empty(10**5, 64)
    mean = (-term(empty(10**5, 1, 64) - y).sum(-1, lazy=True)).softmax(1).matmul(y, lazy=True)
    assert "tl.broadcast_to(tree" in mean.source()


def test_a_repaired_sum():
    total = (-empty(10**5, 1, 32).sqdist(empty(10**5, 32))).exp().sum(1, lazy=True)
    assert "repair" in compiled(total)


def test_aligned_rows_are_scanned_with_vector_loads():
    assert "ld.global.v4" in compiled(empty(2000, 4096).cumsum(1, lazy=True))["scan"]
    assert "ld.global.v4" not in compiled(empty(2000, 4097).cumsum(1, lazy=True))["scan"]


def test_a_scan_that_ignores_an_axis_of_its_tile():
    assert compiled(empty(1, 1, dtype=torch.int64).expand(18, 32).cumsum(0, lazy=True))


def test_undefined_results_that_the_compiler_can_see():
    x, nothing = empty(50, dtype=torch.int64), empty(0, dtype=torch.int64).sum(lazy=True)
    assert compiled(nothing // nothing + x % (x - x) + (nothing / nothing).long() + (nothing << nothing))


def test_64_bit_offsets():
    huge = empty(1).expand(2**31 + 8)
    assert compiled((huge * 2).argmax(lazy=True)) and compiled(huge.cumsum(0, lazy=True))


@pytest.mark.parametrize("width", [3, 64])
def test_a_thread_has_few_copies_of_a_formula_with_many_long_functions(width):
    distances = empty(50_000, 1, width).sqdist(empty(50_000, width))
    kernels = compiled(waves(distances, 33).sum(1, lazy=True))
    assert max(len(ptx.splitlines()) for ptx in kernels.values()) < 15_000
