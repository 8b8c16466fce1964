"""Python loops under `fuse`: each one's time to a first result from a cold cache, and Viterbi's speed.

usage: python -m benchmarks.loops [--device cuda] [--size small large] [--times 1 10] [--check] [NAME...]
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lazyops


def selective_scan(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, steps: int) -> Tensor:
    state, outputs = u.new_zeros(len(u), *a.shape), []
    for t in range(steps):
        step = delta[:, t, :, None]
        state = (-step * a).exp() * state + step * b[:, t, None] * u[:, t, :, None]
        outputs.append((state * c[:, t, None]).sum(-1))
    return torch.stack(outputs, 1)


def discretised_scan(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, steps: int) -> Tensor:
    """The same, with the coefficients of all steps made before the loop."""
    decay, drive = (-delta[..., None] * a).exp(), (delta * u)[..., None] * b[:, :, None]
    state, outputs = u.new_zeros(len(u), *a.shape), []
    for t in range(steps):
        state = decay[:, t] * state + drive[:, t]
        outputs.append(torch.einsum("bdn,bn->bd", state, c[:, t]))
    return torch.stack(outputs, 1)


def soft_dtw(x: Tensor, y: Tensor, steps: int) -> Tensor:
    cost = ((x[:, :, None] - y[:, None]) ** 2).sum(-1)
    far = x.new_full((len(x),), 1e4)
    above = [x.new_zeros(len(x)), *[far] * steps]
    for i in range(steps):
        row = [far]
        for j in range(steps):
            row.append(cost[:, i, j] - torch.stack([-above[j], -above[j + 1], -row[j]]).logsumexp(0))
        above = row
    return above[-1]


def scalings(x: Tensor, y: Tensor, steps: int) -> Tensor:
    plan = (-4 * ((x[:, None] - y) ** 2).sum(-1)).exp()
    for _ in range(steps):
        plan = plan / plan.sum(1, keepdim=True)
        plan = plan / plan.sum(0)
    return plan @ y


def stencil(x: Tensor, y: Tensor, steps: int) -> Tensor:
    d = torch.cdist(x, y)
    for _ in range(steps):
        d = (d + d.roll(1, 0) + d.roll(-1, 0) + d.roll(1, 1) + d.roll(-1, 1)) / 5
    return d.amin(1)


def best_score(emissions: Tensor, transitions: Tensor) -> Tensor:
    scores = emissions[0]
    for t in range(1, len(emissions)):
        scores = (scores[:, None] + transitions).amax(0) + emissions[t]
    return scores.max()


def best_path(emissions: Tensor, transitions: Tensor) -> Tensor:
    scores, pointers = emissions[0], []
    for t in range(1, len(emissions)):
        best, previous = (scores[:, None] + transitions).max(0)
        scores = best + emissions[t]
        pointers.append(previous)
    path = [scores.argmax()]
    for previous in reversed(pointers):
        path.append(previous[path[-1]])
    return torch.stack(path[::-1])


def best_path_as_numbers(emissions: Tensor, transitions: Tensor) -> Tensor:
    """It reads its data, so its body is traced at every call."""
    scores, pointers = emissions[0], []
    for emission in emissions[1:]:
        best, previous = (scores[:, None] + transitions).max(0)
        scores = best + emission
        pointers.append(previous)
    path = [int(scores.argmax())]
    for previous in reversed(pointers):
        path.append(int(previous[path[-1]]))
    return torch.tensor(path[::-1])


class Loop(NamedTuple):
    function: Callable[..., Tensor]
    steps: int
    # The inputs' shapes, from a size and the number of steps.
    shapes: Callable[[int, int], Sequence[tuple[int, ...]]]
    # Small, large on a CPU and large on a GPU. The pairs of a large one exceed the workspace.
    sizes: tuple[int, int, int]
    has_gradient: bool = True


def _of_scan(width: int, steps: int) -> list[tuple[int, ...]]:
    return [(8, steps, width), (8, steps, width), (width, 16), (8, steps, 16), (8, steps, 16)]


def _of_clouds(count: int, steps: int) -> list[tuple[int, ...]]:
    return [(count, 3), (count + 100, 3)]


LOOPS = {
    "selective-scan": Loop(selective_scan, 12, _of_scan, (32, 1536, 16_384)),
    "discretised-scan": Loop(discretised_scan, 12, _of_scan, (32, 1536, 16_384)),
    "soft-dtw": Loop(soft_dtw, 8, lambda batch, steps: [(batch, steps, 2)] * 2, (16, 128, 4096)),
    "scalings": Loop(scalings, 20, _of_clouds, (500, 4200, 20_000)),
    "stencil": Loop(stencil, 5, _of_clouds, (500, 4200, 20_000), has_gradient=False),
}


def _outcome(function: Callable[..., Tensor], inputs: Sequence[Tensor], steps: int) -> list[Tensor]:
    result = function(*inputs, steps)
    return [result, *(torch.autograd.grad(result.square().sum(), inputs) if result.requires_grad else ())]


def _seconds(call: Callable[[], Any], device: str) -> tuple[float, Any]:
    started = time.perf_counter()
    result = call()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def first_result(loop: Loop, size: int, steps: int, device: str, checks: bool) -> str:
    shapes = loop.shapes(size, steps)
    inputs = [torch.rand(shape, device=device, requires_grad=loop.has_gradient) for shape in shapes]
    fused = lazyops.fuse(loop.function)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LAZYOPS_CACHE_DIR"] = folder
        lazyops.cache_clear()
        first, found = _seconds(lambda: _outcome(fused, inputs, steps), device)
    line = f"{first:6.2f} s, {lazyops.cache_info().compiles:2} compiled"
    if device == "cuda":
        line += f", peak {torch.cuda.max_memory_allocated() / 2**20:,.0f} MiB"
    if checks:
        pairs = zip(found, _outcome(loop.function, [x.double() for x in inputs], steps), strict=True)
        line += f", error {max(((a - b).abs().max() / b.abs().max()).item() for a, b in pairs):.0e}"
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    return line


def speed_ratio(function: Callable[..., Tensor], device: str) -> float:
    inputs = torch.randn(300, 32, device=device), torch.randn(32, 32, device=device)
    fused = lazyops.fuse(function)
    torch.testing.assert_close(fused(*inputs), function(*inputs))

    def median(each: Callable[..., Tensor]) -> float:
        return statistics.median(_seconds(lambda: each(*inputs), device)[0] for _ in range(15))

    return median(function) / median(fused)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*LOOPS, "viterbi"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", nargs="+", choices=("small", "large"), default=("small", "large"))
    parser.add_argument("--times", nargs="+", type=int, default=(1, 10), help="multiples of the steps")
    parser.add_argument("--check", action="store_true", help="against dense torch, which stores the pairs")
    given = parser.parse_args()
    for name in filter(LOOPS.__contains__, given.names):
        loop = LOOPS[name]
        for size in (loop.sizes[0 if x == "small" else 1 + (given.device == "cuda")] for x in given.size):
            for steps in (loop.steps * times for times in given.times):
                line = first_result(loop, size, steps, given.device, given.check)
                print(f"{name:17} size {size:6} {steps:4} steps: {line}", flush=True)
    for function in (best_score, best_path, best_path_as_numbers) if "viterbi" in given.names else ():
        print(
            f"viterbi, {function.__name__}: {speed_ratio(function, given.device):.2f} of eager torch's speed"
        )


if __name__ == "__main__":
    main()
