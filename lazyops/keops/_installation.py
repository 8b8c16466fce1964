"""Registers this package under the module paths that KeOps programs import."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lazyops.keops import _core
from lazyops.keops._lazy_tensor import classes
from lazyops.keops.numpy import utils as numpy_utils

_SHORTCUTS = ("generic_sum", "generic_logsumexp", "generic_argmin", "generic_argkmin")
_TENSORS = ("LazyTensor", "ComplexLazyTensor", "Vi", "Vj", "Pm")
# Under pykeops.torch and pykeops.numpy: where KeOps defines the names that those two export.
_DEFINING_MODULES = {
    "operations": ("KernelSolve",),
    "generic": (),
    "generic.generic_red": ("Genred",),
    "generic.generic_ops": _SHORTCUTS,
    "lazytensor": (),
    "lazytensor.LazyTensor": _TENSORS,
}
_CORE_MODULES = ("keopscore", "keopscore.config", "keopscore.config.config")


def _module(name: str, contents: dict[str, Any], kind: type[ModuleType] = ModuleType) -> ModuleType:
    module = kind(name)
    vars(module).update(contents, __spec__=ModuleSpec(name, None, is_package=True), __path__=[])
    return module


def _modules(package: ModuleType) -> dict[str, ModuleType]:
    """By name, each after its parent."""
    modules = {"pykeops": package, "pykeops.config": package.config}
    made: dict[str, dict[str, Any]] = {
        "pykeops.common": {},
        "pykeops.common.lazy_tensor": {
            "GenericLazyTensor": classes.GenericLazyTensor,
            "ComplexGenericLazyTensor": classes.ComplexGenericLazyTensor,
        },
        "pykeops.common.gpu_utils": {"get_gpu_number": _core.get_gpu_number},
        "pykeops.common.utils": {"WarmUpGpu": lambda lang: numpy_utils.WarmUpGpu()},
    }
    for name in ("torch", "numpy"):
        library, path = getattr(package, name), f"pykeops.{name}"
        modules |= {path: library, f"{path}.utils": library.utils, f"{path}.cluster": library.cluster}
        modules |= {f"{path}.cluster.{part}": library.cluster for part in ("grid_cluster", "matrix", "utils")}
        for part, names in _DEFINING_MODULES.items():
            made[f"{path}.{part}"] = {each: getattr(library, each) for each in names}
        check = f"test_{name}_bindings"
        made[f"{path}.test_install"] = {check: getattr(package, check)}
    modules |= {name: _module(name, contents) for name, contents in made.items()}
    shared = {"__version__": package.__version__, "clean_keops": package.clean_pykeops}
    return modules | {name: _module(name, shared, _core.Core) for name in _CORE_MODULES}


def install() -> None:
    """Make `import pykeops` and `import keopscore` give this package, so that unmodified libraries use it.

    Call it before importing them. It raises if the real package is already imported.
    """
    package = sys.modules["lazyops.keops"]
    if sys.modules.get("pykeops") is package:
        return
    for name in ("pykeops", "keopscore"):
        if (found := sys.modules.get(name)) is not None and not isinstance(found, _core.Core):
            raise RuntimeError(
                f"the real {name} is already imported ({found!r}). "
                "Call lazyops.keops.install() before importing pykeops or any library that uses it."
            )
    modules = _modules(package)
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        if parent:
            vars(modules[parent]).setdefault(child, module)
    sys.modules.update(modules)
