"""Falkon with lazyops's products and with its peers', and streamed products beside resident ones.

python -m benchmarks.falkon [--scale 0.01] [--only streaming]

The peers' products go through `mmv_ops`, so all fits share the factors and run the same number of iterations.
Streamed products start from unpinned host memory, and their times include the copies both ways.
"""

import argparse
import importlib.util
import itertools
import statistics

import torch

from benchmarks.cells import table
from benchmarks.workloads import row_chunks
from lazyops._codegen.runtime import seconds_of
from lazyops._measuring import with_peak_memory
from lazyops.kernels import Gaussian, Streamed
from lazyops.solvers import Falkon

POINTS, TEST_POINTS, WIDTH, CENTERS, ITERATIONS = 1_000_000, 100_000, 28, 10_000, 20
SIGMA, PENALTY, NOISE = 5.0, 1e-7, 0.3


class KeOps:
    def mmv(self, kernel, x1, x2, v):
        from pykeops.torch import LazyTensor

        scale = 0.5**0.5 / kernel.sigma
        x_i, y_j = LazyTensor((x1 * scale)[:, None]), LazyTensor((x2 * scale)[None])
        return (-x_i.sqdist(y_j)).exp() @ v.contiguous()


class ChunkedTorch:
    """Exponents are one matmul, with the norms as two more columns. `dmmv` uses each chunk twice."""

    def _chunks(self, kernel, x1, x2):
        x1, x2 = x1 / kernel.sigma, x2 / kernel.sigma
        norms1, norms2 = ((x * x).sum(1, keepdim=True) / -2 for x in (x1, x2))
        left = torch.cat([x1, norms1, torch.ones_like(norms1)], 1)
        right = torch.cat([x2, torch.ones_like(norms2), norms2], 1)
        return ((chunk @ right.T).exp_() for chunk in row_chunks(left, len(right)))

    def mmv(self, kernel, x1, x2, v):
        return torch.cat([chunk @ v for chunk in self._chunks(kernel, x1, x2)])

    def dmmv(self, kernel, x1, x2, v, w):
        offsets = itertools.repeat(0) if w is None else row_chunks(w, len(x2))
        chunks = zip(self._chunks(kernel, x1, x2), offsets, strict=False)
        return sum(chunk.T @ (chunk @ v + offset) for chunk, offset in chunks)


def regression_data(count, device):
    """The targets come from a fixed random network, with noise."""
    torch.manual_seed(0)
    x = torch.randn(count, WIDTH)
    signal = (x @ torch.randn(WIDTH, 16) / WIDTH**0.5).sin() @ torch.randn(16) / 16**0.5
    return x.to(device), (signal + NOISE * torch.randn(count)).to(device)


def timed(call, device, runs):
    """The result, the median seconds after a first call that compiles, and the peak in MiB."""
    call()
    result, peak = with_peak_memory(call, device)
    return result, statistics.median(seconds_of(call, device) for _ in range(runs)), (peak or 0) / 2**20


def print_table(header, rows):
    print(table([dict(zip(header, row, strict=True)) for row in rows]), end="\n\n", flush=True)


def compare_fits(train, test, centers, device):
    peers = {"chunked torch": ChunkedTorch()}
    if importlib.util.find_spec("pykeops"):
        peers["KeOps"] = KeOps()
    rows, ours = [], None
    for name, ops in {"lazyops": None, **peers}.items():
        model = Falkon(
            Gaussian(SIGMA), PENALTY, centers, max_iter=ITERATIONS, tol=0, random_state=0, mmv_ops=ops
        )
        _, seconds, peak = timed(
            lambda model=model: model.fit(*train).coef_, device, 1 if name == "KeOps" else 5
        )
        assert model.n_iter_ == ITERATIONS
        error, ours = (model.predict(test[0]) - test[1]).square().mean(), ours or seconds
        rows.append([name, f"{seconds:.3f}", f"{seconds / ours:.2f}×", f"{error:.5f}", f"{peak:,.0f}"])
    print_table(["Products", "Fit, s", "Over lazyops", "Test error", "Peak MiB"], rows)


def compare_streaming(x, y, count, device):
    kernel, host, budget = Gaussian(SIGMA), x.cpu(), x.nbytes // 4
    centers, v, streamed = x[:count].clone(), torch.randn(count, 1, device=device), Streamed(budget, [device])
    cases = {
        "K v": ("mmv", (x, centers, v)),
        "Kᵀ y": ("mmv", (centers, x, y[:, None])),
        "Kᵀ K v": ("dmmv", (x, centers, v)),
    }
    rows = []
    for name, (method, resident) in cases.items():
        on_host = [host if each is x else each.cpu() for each in resident]
        expected, base, _ = timed(lambda m=method, a=resident: getattr(kernel, m)(*a), device, 9)
        actual, seconds, peak = timed(lambda m=method, a=on_host: getattr(streamed, m)(kernel, *a), device, 9)
        gap = (actual - expected.cpu()).norm() / actual.norm()
        times = [f"{1000 * base:.1f}", f"{1000 * seconds:.1f}", f"{seconds / base:.2f}×"]
        rows.append([name, *times, f"{peak:.1f}", f"{budget / 2**20:.1f}", f"{gap:.0e}"])
    print_table(
        ["Product", "Resident, ms", "Streamed, ms", "Ratio", "Peak MiB", "Budget MiB", "Difference"], rows
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scale", type=float, default=1.0, help="a factor for the numbers of points and centres"
    )
    parser.add_argument("--only", choices=["streaming", "fits"])
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    points, tests, centers = (int(count * arguments.scale) for count in (POINTS, TEST_POINTS, CENTERS))
    x, y = regression_data(points + tests, device)
    machine = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{machine}; torch {torch.__version__}; {points:,}×{WIDTH} points and {centers:,} centres.\n")
    if arguments.only != "fits":
        compare_streaming(x[:points], y[:points], centers, device)
    if arguments.only != "streaming":
        compare_fits((x[:points], y[:points]), (x[points:], y[points:]), centers, device)


if __name__ == "__main__":
    main()
