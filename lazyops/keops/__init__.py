"""PyKeOps 2.3's interface, as a thin layer over the same compiler.

`lazyops.keops.torch` and `lazyops.keops.numpy` stand for `pykeops.torch` and `pykeops.numpy`, and `install()`
gives them those names.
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
