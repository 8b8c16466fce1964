"""How the first call grows with the graph, and memory with the inputs, at ten times the usual size.

A first call is seconds of processor time from building the formula to the end of its backward pass, with an
empty cache and the compilers included. Equal pieces share a kernel, so most formulas grow less than tenfold.
A formula over pairs cannot be cut into pieces: one kernel holds its whole chain, and grows faster. Memory is
what a call adds, beside the size of its inputs and outputs. A whole run takes about 20 minutes.
"""

import argparse
import os
import tempfile
from unittest import mock

import torch

import lazyops
from benchmarks import trees
from benchmarks.cells import table
from lazyops import LazyTensor, _options
from lazyops._codegen.runtime import backends
from lazyops._evaluation import inspection
from lazyops._measuring import with_peak_memory

GROWTH = 10
USUAL_NODES = 150
USUAL_POINTS = {"cpu": 10_000, "cuda": 100_000}


def leaf(*shape):
    return LazyTensor(torch.rand(shape, requires_grad=True))


def repeated(step, value, times):
    for count in range(times):
        value = step(value, count + 0.5)
    return value


def distances():
    return leaf(300, 1, 3).sqdist(leaf(300, 3))


def sinkhorn(nodes):
    cost = distances()
    return repeated(lambda f, _: -(f[None] - cost).logsumexp(1, lazy=True), leaf(300), nodes // 5)


def mixture(nodes):
    cost = distances()
    return sum((-cost / (k + 0.5)).exp() for k in range(nodes // 5))


# Each makes a formula of about so many nodes.
GRAPHS = {
    "a chain of `sin`": lambda n: repeated(lambda e, _: e.sin(), leaf(1000), n),
    "`e.sin() + e.cos()`, repeated": lambda n: repeated(lambda e, _: e.sin() + e.cos(), leaf(1000), n // 3),
    "a stencil, repeated": lambda n: repeated(lambda e, _: (e[1:] + e[:-1]) / 2, leaf(1000), n // 5),
    "a sum of many inputs": lambda n: sum(leaf(1000) * (k + 0.5) for k in range(n // 4)),
    "a chain of `sin` over pairs": lambda n: repeated(lambda e, c: (e * c).sin(), distances(), n // 3),
    "a mixture of Gaussians": mixture,
    "Sinkhorn's rounds": sinkhorn,
}


def gaussian(x, y):
    return (-LazyTensor(x)[:, None].sqdist(y)).exp() @ y[:, 0]


def with_gradients(formula):
    def both_passes(*tensors):
        leaves = [each.detach().requires_grad_() for each in tensors]
        return torch.autograd.grad(formula(*leaves).sum(), leaves)

    return both_passes


TREE = "The same by a KD-tree"
# A formula of two sets of points, and their dimension.
FORMULAS = {
    "Gaussian sum and gradients, D=3": (with_gradients(gaussian), 3),
    "Gaussian sum, D=32": (gaussian, 32),
    "10 nearest neighbours, D=3": (lambda x, y: LazyTensor(x)[:, None].sqdist(y).topk(10, 1, False), 3),
    TREE: (lambda x, y: trees.nearest(x, y, 10), 3),
    "nearest distance and gradients, D=3": (
        with_gradients(lambda x, y: LazyTensor(x)[:, None].dist(y).min(1)),
        3,
    ),
}


def _compile_for_a_gpu(launch):
    """Stands for a launch where there is no GPU."""
    from lazyops._codegen.runtime.cuda.triton_internals import compile_for_cuda

    module = backends.backend_for("triton", launch.setting.device).generate(launch.formula())
    compile_for_cuda(module.definitions, module.functions, 90)


def first_call_seconds(build, nodes, backend):
    """Processor time, the compilers' included, from building the formula to the end of its backward pass."""
    lazyops.cache_clear()
    runner = inspection.planning_only(_compile_for_a_gpu, torch.zeros) if backend == "triton" else None
    with _options.changed(backend=backend, runner=runner):
        before = sum(os.times()[:4])
        build(nodes).sum().backward()
        return sum(os.times()[:4]) - before


def graph_rows(names, backends):
    for backend in backends:
        first_call_seconds(mixture, 5, backend)  # imports
    for name in names:
        row = {"Formula": name}
        for backend in backends:
            usual, large = (first_call_seconds(GRAPHS[name], n * USUAL_NODES, backend) for n in (1, GROWTH))
            row[f"`{backend}`"] = f"{usual:.2g} → {large:.3g} ({large / usual:.0f}×)"
        print(row, flush=True)
        yield row


def memory_rows(device):
    trees.on_host(torch.zeros(1, 1))  # imports
    for name, (formula, width) in FORMULAS.items():
        if name == TREE and device.type == "cuda":
            continue  # cupy has its own allocator
        row = {"Formula": name}
        for points in (USUAL_POINTS[device.type], GROWTH * USUAL_POINTS[device.type]):
            tensors = list(torch.randn(2, points, width, device=device) / width**0.5)
            results, peak = with_peak_memory(lambda f=formula, own=tensors: f(*own), device)
            data = sum(x.nbytes for x in (*tensors, *(results if isinstance(results, tuple) else [results])))
            row[f"{points:,} points"] = f"{peak / 2**20:.1f} / {data / 2**20:.1f}"
        yield row


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--only", choices=["graphs", "memory"])
    parser.add_argument("--backends", nargs="+", choices=backends.BACKENDS, default=backends.BACKENDS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, LAZYOPS_CACHE_DIR=folder):
        if arguments.only != "graphs":
            print(
                table(list(memory_rows(torch.device("cuda" if torch.cuda.is_available() else "cpu")))),
                flush=True,
            )
        if arguments.only != "memory":
            print(table(list(graph_rows(GRAPHS, arguments.backends))))


if __name__ == "__main__":
    main()
