"""Compile the main workloads for each generation of GPU, and list what their kernels take. No GPU is needed.

The status is 1 if a kernel does not compile, does not fit or spills badly.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import torch

import lazyops
from benchmarks import data
from benchmarks import workloads as w
from benchmarks.catalogue import MAIN
from benchmarks.threads import CORES
from lazyops import _options
from lazyops._codegen.runtime import backends
from lazyops._codegen.runtime.cache.kernels import KernelCache
from lazyops._codegen.runtime.cuda import fitting, triton_toolchain
from lazyops._codegen.schedule import architectures
from lazyops._codegen.schedule.gpu import exponential
from lazyops._codegen.schedule.planner import Target
from lazyops._evaluation import inspection

CAPABILITIES = (75, 80, 86, 89, 90, 100, 120)
PASSES = ("forward", "backward")
CPU = torch.device("cpu")
# These spill their float64 matrices, as on an H200. The ways that do not were timed there, and are slower.
ALLOWED_STACKS = {
    ("expm4", "backward"): 2560,
    ("expm16", "backward"): 512,
    ("expm64", "forward"): 2048,
    ("expm64", "backward"): 5120,
}


def attention(width):
    def dense(q, k, v):
        return (q @ k.mT * width**-0.5).softmax(-1) @ v

    return w.Workload(
        f"attention, 32×4,096×{width}",
        lambda scaled: tuple(torch.randn(scaled(32), scaled(4096), width) for _ in "qkv"),
        lazyops.fuse(dense),
        dense,
    )


def wide_gaussian(width, columns):
    return w.kernel_sum(
        f"Gaussian sum of {columns} columns, {w.shape_text(50_000, 50_000, width)}",
        lambda scaled: (
            *data.unit(scaled(50_000), scaled(50_000), width)[:2],
            torch.randn(scaled(50_000), columns),
        ),
        lambda d2: (-d2).exp(),
    )


# Every workload takes both passes, so these would repeat others.
_REPEATS = ("amaxplus-grad", "gauss3-grad", "gauss64-grad")
WORKLOADS = {name: workload for name, workload in MAIN.items() if name not in _REPEATS} | {
    "attention64": attention(64),
    "attention128": attention(128),
    "gauss256-wide": wide_gaussian(256, 128),
}


def for_card(capability, **changes):
    """A backend that compiles as for a typical card of that capability."""
    card = replace(architectures.of(capability), **changes)
    return backends.CompiledTriton(
        CPU, Target("triton", "cuda", card), f"triton, compiled for sm_{capability}"
    )


class Row(NamedTuple):
    """One kernel of one pass, and how many times that pass was scheduled."""

    capability: int
    workload: str
    direction: str
    attempts: int
    kernel: str
    tile: str
    usage: fitting.Usage

    @property
    def spills_badly(self):
        architecture = architectures.of(self.capability)
        if architecture.is_measured and self.kernel == "expm":
            return False
        allowed = ALLOWED_STACKS.get((self.workload, self.direction), architecture.stack_bytes)
        return self.usage.stack_bytes > allowed


def formulas_of(name):
    """Those of each pass, at full size. Nothing runs, so their memory is never touched."""
    workload, seen = WORKLOADS[name], []
    runner = inspection.planning_only(lambda launch: seen.append(launch.formula()), torch.empty)
    inputs = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in workload.make_inputs("meta", 1)
    ]
    for each in inputs:  # the gradient of overlapping windows would have their whole shape
        each.requires_grad_(each.is_floating_point() and each.is_contiguous())
    with _options.changed(backend="triton", runner=runner):
        result = workload.lazy(*inputs)
        forward = len(seen)
        if result.requires_grad:
            torch.autograd.grad(result, [x for x in inputs if x.requires_grad], torch.empty_like(result))
    return {"forward": seen[:forward], "backward": seen[forward:]}


def _takes_matmul(formula, architecture):
    """Then `matrix_exp` has no kernel on that card."""
    step = formula.steps[formula.outputs[0]]
    return step.kind == "expm" and exponential.obstacle(
        step.shape[-1], step.dtype, len(step.operands), architecture
    )


def rows_of(name, capability, directions=PASSES):
    backend, formulas, rows = for_card(capability), formulas_of(name), []
    for direction in directions:
        for formula in (x for x in formulas[direction] if not _takes_matmul(x, backend.target.architecture)):
            cache = KernelCache()
            (module, _), binaries = backend.compiled(backend.generator(formula), cache, {})
            kernels = {call.function: call.kernel for call in module.written}
            for function, binary in binaries.items():
                tile = "×".join(map(str, kernels[function].blocks.values()))
                attempts = cache.hits + cache.compiles
                rows.append(Row(capability, name, direction, attempts, function.name, tile, binary.usage))
    return rows


def _print(*cells):
    print("{:<7}{:<15}{:<10}{:<15}{:<12}{:>8}{:>10}{:>7}{:>8}{:>7}{:>9} {}".format(*cells), flush=True)


def _list(rows, all_kernels):
    for direction in PASSES:
        own = [row for row in rows if row.direction == direction]
        own.sort(key=lambda row: (-row.usage.stack_bytes, -row.usage.registers))
        for row in own if all_kernels else own[:1]:
            threads, shared, tensor, registers, stack = row.usage
            figures = threads, registers, stack, shared, tensor, row.attempts
            verdict = "SPILLS" * row.spills_badly
            _print(f"sm_{row.capability}", row.workload, direction, row.kernel, row.tile, *figures, verdict)


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--capabilities", nargs="+", type=int, default=CAPABILITIES)
    parser.add_argument("--all-kernels", action="store_true", help="list each, not only a pass's heaviest")
    parser.add_argument("--workers", type=int, default=CORES, help="processes")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"no workload is called {', '.join(sorted(unknown))}")
    return arguments


def main():
    arguments, rows, failures = parse(), [], 0
    print(f"Triton {triton_toolchain.version()}. Memory is in bytes, but tensor memory in columns.")
    figures = "threads", "registers", "stack", "shared", "tensor", "attempts"
    _print("target", "workload", "pass", "kernel", "tile", *figures, "")
    jobs = [(name, capability) for capability in arguments.capabilities for name in arguments.workloads]
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        for (name, capability), future in [(job, pool.submit(rows_of, *job)) for job in jobs]:
            if error := future.exception():
                failures += 1
                print(f"sm_{capability} {name} FAILED: {type(error).__name__}: {error}", flush=True)
            else:
                rows += future.result()
                _list(future.result(), arguments.all_kernels)
    print("\nThe largest stack beside matrix_exp's:")
    for capability in arguments.capabilities:
        stacks = (x.usage.stack_bytes for x in rows if x.capability == capability and x.kernel != "expm")
        print(f"  sm_{capability}: {max(stacks, default=0)} bytes")
    return 1 if failures or any(row.spills_badly for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
