"""Kernels suit each generation of GPU, and one that overruns a resource gets a smaller tile."""

import functools
import re
import subprocess
from dataclasses import replace

import pytest
import torch

import lazyops
from benchmarks.architectures import CAPABILITIES, for_card, formulas_of, rows_of
from benchmarks.distances import expanded_distances
from lazyops import LazyTensor
from lazyops._codegen import pipeline
from lazyops._codegen.runtime.cache.kernels import KernelCache
from lazyops._codegen.runtime.cuda import fitting
from lazyops._codegen.schedule import architectures
from lazyops._codegen.schedule.config import Forced
from lazyops._codegen.schedule.tensor_cores import sums
from lazyops._evaluation.inspection import formula_of
from lazyops._linalg.exponential_derivatives import obstacle_to_kernel
from lazyops.linalg import matrix_exp
from tests import cards, thresholds
from tests.compiler import test_matrix
from tests.compiler.test_matrix import SUMS, points
from tests.linalg import test_matrix_exp
from tests.oracle import assert_accurate, check, kernels

triton = pytest.importorskip("triton")
unrepaired = test_matrix.unrepaired

# Compiling for a card


@pytest.mark.parametrize(
    ("capability", "workload", "direction", "kernel"),
    [
        (75, "gauss64", "forward", "product"),
        (80, "gauss64", "backward", "matrix"),
        (86, "expm64", "forward", "expm"),
        (89, "argmin128", "forward", "matrix"),
        (100, "attention128", "forward", "attention"),
        (120, "lse64", "forward", "matrix"),
    ],
)
def test_the_first_tiles_of_a_main_workload_fit_and_hardly_spill(capability, workload, direction, kernel):
    rows = rows_of(workload, capability, [direction])
    assert kernel in {row.kernel for row in rows}
    assert not [row for row in rows if row.spills_badly or row.attempts > 1]


@pytest.mark.parametrize("workload", ["attention128", "gauss256-wide"])
def test_every_card_with_tensor_cores_uses_them_for_every_product(workload):
    formulas = [formula for each in formulas_of(workload).values() for formula in each]

    def products(capability):
        programs = (for_card(capability).generate(formula).program for formula in formulas)
        return [kernel for program in programs for kernel in program.kernels if not kernel.limit]

    for capability in CAPABILITIES:
        names = [kernel.name for kernel in products(capability)]
        count = sum(map(names.count, ("matrix", "dot", "attention")))
        assert count >= 3 and not {"product", "vectors"} & {*names} if capability >= 80 else count == 0


def test_a_card_that_is_not_listed_is_taken_for_the_last_one_before_it():
    assert architectures.of(103) == replace(architectures.of(100), capability=103)
    assert architectures.of(121).shared_bytes == 99 * 1024


def max_plus():
    a, b = LazyTensor(torch.empty(1000, 1, 3000)), torch.empty(2000, 3000)
    return formula_of([(a + b).amax(2, lazy=True)._node])


@pytest.mark.parametrize("capability", [80, 120])
def test_registers_and_stack_are_those_that_cuobjdump_reads(capability, tmp_path):
    backend = for_card(capability)
    module = backend.generate(max_plus())
    (call,) = (each for each in module.written if each.kernel.name == "product")
    capped = replace(call.function, options=(*call.function.options, ("maxnreg", 64)))
    module = replace(module, written=(replace(call, function=capped),))
    (binary,) = backend.load(module, backend.build(module)).values()
    (tmp_path / "cubin").write_bytes(binary.cubin)
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "cubin"]
    read = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    assert (binary.usage.registers, binary.usage.stack_bytes) == tuple(map(int, read.groups()))
    assert binary.usage.stack_bytes > 0


# Overruns


def test_an_overrun_leads_to_a_smaller_tile_and_a_warm_start_compiles_neither(empty_cache):
    backend = for_card(80, registers=32 * 96)
    generate, cold, warm = backend.generator(max_plus()), KernelCache(), KernelCache()
    _, binaries = backend.compiled(generate, cold, {})
    assert cold.compiles > 1 and all(
        x.usage.registers * x.usage.threads <= 32 * 96 for x in binaries.values()
    )
    assert backend.compiled(generate, warm, {})[1] == binaries and warm.compiles == 0


MODEST = fitting.Usage(threads=128, shared_bytes=0, tensor_memory_columns=0, registers=64, stack_bytes=0)
EXCESSES = {
    "shared memory": {"shared_bytes": 2**18},
    "tensor memory": {"tensor_memory_columns": 576},
    "registers": {"threads": 512, "registers": 129},
}


def fitted(excess_of):
    """The kernels of a Gaussian sum by name, if each takes what `excess_of` says beyond a modest one."""
    backend, (formula,) = for_card(100), formulas_of("gauss64")["forward"]

    def load(module):
        return {call.function: MODEST._replace(**excess_of(call.kernel)) for call in module.written}

    (module, _), _ = fitting.fitted(
        functools.partial(pipeline.generate, formula, backend.target),
        load,
        dict.get,
        backend.target.architecture,
    )
    return {kernel.name: kernel for kernel in module.program.kernels}


def volume(kernel):
    return torch.Size(kernel.blocks.values()).numel()


@pytest.mark.parametrize("excess", [*EXCESSES.values(), {"stack_bytes": 600}], ids=[*EXCESSES, "stack"])
@pytest.mark.parametrize("name", ["matrix", "product", "repair", "merge"])
def test_only_the_kernel_that_overruns_gets_a_smaller_tile(name, excess):
    before = fitted(lambda kernel: {})
    limit = volume(before[name])
    after = fitted(lambda kernel: excess if kernel.name == name and volume(kernel) >= limit else {})
    changed = {
        each for each in ("matrix", "product", "repair") if volume(after[each]) != volume(before[each])
    }
    assert volume(after[name]) == limit // 2 and changed <= {name}


def test_tensor_cores_that_never_fit_give_way_to_a_direct_schedule():
    after = fitted(lambda kernel: EXCESSES["tensor memory"] if kernel.name == "matrix" else {})
    assert "matrix" not in after and "product" in after


def test_a_schedule_that_never_fits_gives_way_to_the_best_of_the_others():
    backend, (formula,) = for_card(86), formulas_of("gauss256-wide")["forward"]

    def load(module):
        excess = {"matrix": EXCESSES["shared memory"]}
        return {call.function: MODEST._replace(**excess.get(call.kernel.name, {})) for call in module.written}

    generate = functools.partial(pipeline.generate, formula, backend.target)
    (_, decisions), _ = fitting.fitted(generate, load, dict.get, backend.target.architecture)
    chosen, ranked = decisions[1, "reduction 1"]
    assert ranked[0].config.schedule == "matrix"
    assert chosen is next(each for each in ranked if each.config.schedule != "matrix")


def test_of_tiles_that_all_spill_the_best_stays():
    def spill(kernel):
        return {"stack_bytes": 1000 + abs(volume(kernel) - 64 * 32)} if kernel.name == "matrix" else {}

    assert volume(fitted(spill)["matrix"]) == 64 * 32


@pytest.mark.parametrize("resource", EXCESSES)
def test_what_never_fits_is_an_error_that_names_the_resource(resource):
    with pytest.raises(
        RuntimeError, match=f"capability 10.0: the kernel .* {resource}, of .*backend='torch'"
    ):
        fitted(lambda kernel: EXCESSES[resource])


# Values


@pytest.fixture
def pretend(monkeypatch, tmp_path, empty_cache):
    yield lambda capability: cards.pretend(monkeypatch, capability, tmp_path)
    lazyops.cache_clear()
    obstacle_to_kernel.cache_clear()


def gaps(x, y):
    return (x[:, None] - y[None]).abs().sum(2, **{"lazy": True} if isinstance(x, LazyTensor) else {})


# By the kind of kernel that each takes.
DIRECT = {
    "product": (lambda a, b: (a[:, None] + b[None]).amax(2), [(70, 40), (90, 40)]),
    "pairwise": (lambda x, y: (-gaps(x, y)).logsumexp(1), [(300, 3), (70, 3)]),
    "vectors": (lambda x, y: (-gaps(x, y)).exp() @ y, [(40, 40), (30, 40)]),
    "reduce": (lambda x: x.sum(1), [(20, 700)]),
    "scan": (lambda x: x.cumsum(0), [(20_000,)]),
    "compact": (lambda x: (x > 0.5).nonzero(), [(3, 1500)]),
}


def check_direct(formula, shapes):
    check(formula, *map(torch.rand, shapes))


@pytest.mark.parametrize("name", DIRECT)
def test_a_smaller_tile_of_a_direct_schedule_is_right(triton_target, monkeypatch, small_budget, name):
    volumes = []

    def watched(*arguments, generate=pipeline.generate):
        generated = generate(*arguments)
        volumes.extend(volume(kernel) for kernel in generated.module.program.kernels if kernel.name == name)
        return generated

    monkeypatch.setattr(pipeline, "generate", watched)
    for steps in (0, 2):
        thresholds.force(Forced, smaller=steps)
        check_direct(*DIRECT[name])
        lazyops.cache_clear()
    assert volumes[-1] < volumes[0]


@pytest.mark.parametrize("name", ["gaussian", "attention"])
def test_the_smallest_tile_of_the_tensor_cores_is_right(
    triton_target, pretend, small_matrices, unrepaired, monkeypatch, name
):
    """Its 16 terms and 64 columns are fewer than those of the pieces that it reads as a table."""
    pretend(80)
    thresholds.force(Forced, smaller=4)
    thresholds.force(sums.Limits, intermediate_error=2e-6)  # few points save their distances for the gradient
    tensors = points(40, 40, 100, 100 if name == "attention" else 1)
    assert re.search(r"tile 64 x 16\b", lazyops.fuse(SUMS[name]).explain(*tensors))
    test_matrix.check(SUMS[name], *tensors, gradients=name == "gaussian")


@pytest.mark.parametrize("dtype", test_matrix_exp.REAL)
def test_matrix_exp_multiplies_in_steps_without_tensor_cores_for_float64(triton_target, pretend, dtype):
    pretend(89)
    a = test_matrix_exp.with_norms([1, 20], 50, dtype)
    assert "tl.gather" in matrix_exp.source(a)
    test_matrix_exp.assert_close(matrix_exp(a), test_matrix_exp.by_scipy(a))


# sm_89 and sm_120 get the kernels of sm_86.
@pytest.fixture(params=[75, 80, 86, 100], ids="sm_{}".format)
def card(request, pretend):
    pretend(request.param)
    with torch.device("cuda"):
        yield request.param


# The same sums with no tensor of pairs by dimensions.
ORACLES = {
    "gaussian": lambda x, y, v: (-expanded_distances(x, y)).exp() @ v,
    "logsumexp": lambda x, y, v: (v[:, 0] - 3 * expanded_distances(x, y)).logsumexp(1),
    "attention": lambda x, y, v: (x @ y.T).softmax(1) @ (v - 0.5),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "width", "columns"),
    [("attention", 128, 128), ("gaussian", 256, 128), ("gaussian", 64, 1), ("logsumexp", 64, 1)],
)
def test_both_passes_of_a_sum_for_another_card(card, name, width, columns):
    """With too many pairs to keep for the backward pass, so that its kernels are the benchmarks'."""
    formula, tensors = SUMS[name], points(3333, 4555, width, columns)
    kinds = test_matrix.kinds(formula, *tensors)
    assert bool({"matrix", "dot", "attention"}.intersection(kinds)) == (card >= 80)
    outcomes, weights = [], torch.rand_like(ORACLES[name](*tensors))
    for function, dtype in ((lazyops.fuse(formula), torch.float32), (ORACLES[name], torch.float64)):
        leaves = [each.to(dtype).detach().requires_grad_() for each in tensors]
        result = function(*leaves)
        outcomes.append([result, *torch.autograd.grad(result, leaves, weights.to(dtype))])
    for actual, exact in zip(*outcomes, strict=True):
        assert_accurate(actual, exact, torch.float32)


@pytest.mark.gpu
def test_neighbours_for_another_card(card):
    x, y, _ = points(500, 20_000, 128)
    distances, exact = LazyTensor(x)[:, None].sqdist(y), torch.cdist(x.double(), y.double()) ** 2
    assert ("matrix" in kernels(distances.argmin(1, lazy=True))) == (card >= 80)
    assert torch.equal(distances.argmin(1), exact.argmin(1))
    found = exact.gather(1, distances.topk(10, 1, largest=False).indices)
    torch.testing.assert_close(found, exact.topk(10, 1, largest=False).values, rtol=1e-6, atol=0)


@pytest.mark.gpu
def test_direct_schedules_for_another_card(card):
    for formula, shapes in DIRECT.values():
        check_direct(formula, shapes)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [4, 16, 32, 64])
def test_matrix_exp_for_another_card(card, size):
    a = test_matrix_exp.with_norms([0.01, 1, 5, 20], size)
    test_matrix_exp.assert_close(matrix_exp(a), test_matrix_exp.by_scipy(a))
    if size in (16, 32):  # the others take long to compile
        cotangent = torch.randn_like(a)
        expected = test_matrix_exp.gradient_by_scipy(a, cotangent)
        test_matrix_exp.assert_close(test_matrix_exp.gradient(a, cotangent), expected)
