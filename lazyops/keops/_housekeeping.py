"""The functions at the top of `pykeops`, for its cache and its checks."""

from __future__ import annotations

import os
import sys
from typing import Any

import numpy as np

from lazyops._evaluation.evaluate import cache_clear
from lazyops.keops import config, numpy, torch
from lazyops.keops._arrays import NUMPY, TORCH, Arrays, tensor_of


def set_verbose(val: bool) -> None:
    """Set `verbose`, which has no effect: compiling prints nothing either way."""
    vars(sys.modules["lazyops.keops"])["verbose"] = val


def clean_pykeops(recompile_jit_binaries: bool = True) -> None:
    """Forget every compiled kernel, as `lazyops.cache_clear` does."""
    cache_clear()


def set_build_folder(path: str | os.PathLike[str] | None = None) -> None:
    """Keep kernels under this folder from now on, or in the default one."""
    if path is None:
        os.environ.pop("LAZYOPS_CACHE_DIR", None)
    else:
        os.environ["LAZYOPS_CACHE_DIR"] = os.fspath(path)


def test_torch_bindings() -> bool:
    """Run a small reduction on tensors, and say that it works."""
    return _check(torch.Genred, TORCH)


def test_numpy_bindings() -> bool:
    """Run a small reduction on NumPy arrays, and say that it works."""
    return _check(numpy.Genred, NUMPY)


def check_health() -> None:
    """Print whether there is a GPU and where the cache is, and test both interfaces."""
    version = sys.modules["lazyops.keops"].__version__
    print(f"lazyops as pykeops {version}. GPU: {config.gpu_available}. Cache: {config.get_build_folder()}")
    test_torch_bindings()
    test_numpy_bindings()


def _check(genred: Any, arrays: Arrays) -> bool:
    points = arrays.result(tensor_of(np.array([[0.0], [1.0], [3.0]], np.float32)))
    sums = genred("SqDist(x, y)", ["x = Vi(1)", "y = Vj(1)"], axis=1)(points, points)
    if sums.tolist() != [[10], [5], [13]]:
        raise RuntimeError(f"a test reduction on {arrays.name} arrays gave {sums.tolist()}, not 10, 5 and 13")
    print(f"pykeops with {arrays.name} bindings is working, on lazyops")
    return True
