"""`python -m lazyops.demo`: a max-plus product and a Gaussian sum, checked and timed beside dense torch."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch

from lazyops import LazyTensor
from lazyops._codegen.runtime import seconds_of
from lazyops._measuring import with_peak_memory

__all__: list[str] = []

_TOLERANCE = 1e-5
_CHECKED_ROWS = 16


def _compare(
    title: str, lazy: Callable[..., LazyTensor], dense: Callable[..., torch.Tensor], *inputs: torch.Tensor
) -> str:
    first, *others = inputs
    exact = dense(first[:_CHECKED_ROWS].double(), *(tensor.double() for tensor in others))
    calls = {"lazyops": lambda: lazy(*inputs).materialize(), "dense torch": lambda: dense(*inputs)}
    lines = [title]
    for name, call in calls.items():
        call()  # compiles
        result, peak = with_peak_memory(call, first.device)
        milliseconds = 1000 * statistics.median(seconds_of(call, first.device) for _ in range(3))
        error = ((result[:_CHECKED_ROWS] - exact).norm() / exact.norm()).item()
        if not error <= _TOLERANCE:
            raise SystemExit(f"{title}: {name} differs from float64 by {error:.1e}")
        memory = "unknown" if peak is None else f"{peak / 2**20:,.0f} MiB"
        lines.append(f"  {name:<12}{milliseconds:>10.2f} ms{memory:>14}   error {error:.0e} against float64")
    print(f"# ---- {title} ----\n\n{lazy(*inputs).source()}")
    return "\n".join([*lines, f"  {lazy(*inputs).explain().splitlines()[0]}"])


def _max_plus(buffer_elements: int) -> str:
    unit = min(int((buffer_elements / 6) ** (1 / 3)), 1000)
    return _compare(
        f"Max-plus product, {unit} x {2 * unit} x {3 * unit}",
        lambda a, b: (LazyTensor(a)[:, None] + LazyTensor(b)[None]).max(dim=2, lazy=True),
        lambda a, b: (a[:, None] + b[None]).amax(dim=2),
        torch.randn(unit, 3 * unit),
        torch.randn(2 * unit, 3 * unit),
    )


def _gaussian_sum(buffer_elements: int) -> str:
    points = int((buffer_elements / 6) ** 0.5)  # dense torch holds the differences and their squares
    return _compare(
        f"Gaussian sum, {points:,} x {points:,} points in 3 dimensions",
        lambda x, y, v: (-LazyTensor(x)[:, None].sqdist(y) / 0.5).exp().matmul(v, lazy=True),
        lambda x, y, v: (-((x[:, None] - y) ** 2).sum(-1) / 0.5).exp() @ v,
        torch.randn(points, 3),
        torch.randn(points, 3),
        torch.rand(points),
    )


def _main() -> None:
    on_gpu = torch.cuda.is_available()
    # Sized so that dense torch fits too: a third of the GPU's free memory, or 0.75 GiB on a CPU.
    buffer_elements = (torch.cuda.mem_get_info()[0] // 3 if on_gpu else 3 * 2**28) // 4
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        reports = [_max_plus(buffer_elements), _gaussian_sum(buffer_elements)]
    print("\n\n".join(reports))
    if not on_gpu:
        print("\nThere is no GPU here, so the Triton source above was generated but not run.")


if __name__ == "__main__":
    _main()
