"""PyKeOps 2.3's interface, as a thin layer over the same compiler.

`lazyops.keops.torch` and `lazyops.keops.numpy` stand for `pykeops.torch` and `pykeops.numpy`, and `install()`
gives them those names. The manual's page on KeOps has the main differences from it. These are the others.

Other results:

- The slope of `xlogx` and of `sinc` at 0 is 0, where KeOps has -inf and NaN.
- `Genred` arguments with different numbers of batch axes broadcast, where KeOps gives a wrong shape.
- "LogSumExpWeight" gives the logarithm, and not the largest exponent and the scaled sums. `==` and `!=` in a
  string compare values, and not formulas. Both are as KeOps documents them.
- `RatCst` and `Powf` have float64's digits in float64, and not float32's.
- `x * 0` is a `LazyTensor`, and not the integer 0. `ComplexLazyTensor` is a subclass of `LazyTensor`.
- In `formula`, `variables` and `str()`, variables are numbered from 0 and not by address, and the text may be
  spelled differently.
- A solve warns and returns after 10 n or 10,000 iterations.
- `softdtw_sqdist` is soft DTW as it is defined, which KeOps's on the CPU is not. Torch computes it for a
  strip of pairs at a time. With `ranges`, `solve` or a derivative in the formula it is unrolled, for lengths
  that multiply to at most 256.

Errors where KeOps has none:

- Row clusters that overlap, and ranges outside the data.
- An `out` of another dtype than the result, such as floats for indices.
- `Grad(f, x)` without a cotangent, for which KeOps adds an argument.
- A string beyond 64 KiB, 200 levels of nesting or 1,000 operators in a row, and so the `callfun` of such a
  formula.
- `grad_matrix`, `divergence` and `laplacian` beyond 20,000 nodes. They take one gradient for each component.

Allowed here and not in KeOps: `ranges` with batch axes, which apply to each batch alike, floats in formula
strings, NumPy scalars, bfloat16, negative axes and indices, `x[..., k]`, `2 ** x`, numbers in complex
formulas, `ComplexPow(z, n)`, gradients of `bspline`, `logsumexp` of vectors, and `grid_cluster` in more than
three dimensions.
"""

from lazyops.keops import config, numpy, torch
from lazyops.keops._housekeeping import (
    check_health,
    clean_pykeops,
    set_build_folder,
    set_verbose,
    test_numpy_bindings,
    test_torch_bindings,
)
from lazyops.keops._installation import install
from lazyops.keops._parsing import FormulaError
from lazyops.keops.config import get_build_folder

# Clients compare it with the versions of KeOps that they need.
__version__ = "2.3"

__all__ = [
    "FormulaError",
    "check_health",
    "clean_pykeops",
    "config",
    "get_build_folder",
    "install",
    "numpy",
    "set_build_folder",
    "set_verbose",
    "test_numpy_bindings",
    "test_torch_bindings",
    "torch",
]

verbose = False
default_device_id = 0
numpy_found = torch_found = True
