"""The dense kernels in KeOps's `utils` modules, for torch and NumPy alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazyops._options import require_one_of

# From r = |x - y|² / s² and the array library: the kernel's logarithm, and the slope of that along r.
RADIAL: dict[str, tuple[Callable[[Any, Any], Any], Callable[[Any], Any]]] = {
    "gaussian": (lambda r, library: -r, lambda r: -1),
    "laplacian": (lambda r, library: -library.sqrt(r), lambda r: -0.5 * (r > 0) / (r + (r == 0)) ** 0.5),
    "cauchy": (lambda r, library: -library.log1p(r), lambda r: -1 / (1 + r)),
    "inverse_multiquadric": (lambda r, library: -0.5 * library.log1p(r), lambda r: -0.5 / (1 + r)),
}


def squared_distances(x: Any, y: Any) -> Any:
    """The (M, N) matrix of squared distances between the rows of x and of y."""
    return ((x[:, None, :] - y[None, :, :]) ** 2).sum(-1)


def log_kernel(library: Any, x: Any, y: Any, s: Any, kernel: str) -> Any:
    require_one_of("kernel", kernel, list(RADIAL))
    return RADIAL[kernel][0](squared_distances(x, y) / s**2, library)
