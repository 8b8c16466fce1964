"""Registers this package under the module paths that KeOps programs import."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from lazyops.keops import config
from lazyops.keops._lazy_tensor import classes
from lazyops.keops.numpy import utils as numpy_utils

# Under pykeops.torch and pykeops.numpy: where KeOps defines the names that those two export.
_DEFINING_MODULES = ("operations", "generic.generic_red", "generic.generic_ops", "lazytensor.LazyTensor")
_CORE_MODULES = ("keopscore", "keopscore.config", "keopscore.config.config")
_GPU_FLAGS = ("use_cuda", "_use_cuda", "show_cuda_status", "gpu_available")
_VIEWS = ("config", "cuda_config", "openmp_config", "platform_detector", "show_gpu_config")
_GETTERS = ("get_config", "get_cuda_config", "get_openmp_config", "get_platform_config")


class _Core(ModuleType):
    """`keopscore` and each of its settings modules. KeOps has moved these names between them over time."""

    verbose = debug_ops = debug_ops_at_exec = auto_factorize = False
    use_OpenMP = _use_OpenMP = True

    def __getattr__(self, name: str) -> Any:
        if name in _GPU_FLAGS:
            return self.get_use_cuda()
        if name in _VIEWS:
            return self
        if name in _GETTERS:
            return lambda: self
        raise AttributeError(f"lazyops stands in for {self.__name__}, and has no {name!r} there")

    def get_use_cuda(self) -> bool:
        return config.gpu_available

    def get_use_OpenMP(self) -> bool:
        return self.use_OpenMP

    get_build_folder = staticmethod(config.get_build_folder)

    @property
    def build_folder(self) -> str:
        return config.get_build_folder()

    @property
    def n_gpus(self) -> int:
        return torch.cuda.device_count()


def _module(name: str, contents: dict[str, Any], kind: type[ModuleType] = ModuleType) -> ModuleType:
    module = kind(name)
    vars(module).update(contents, __spec__=ModuleSpec(name, None, is_package=True), __path__=[])
    return module


def _modules(package: ModuleType) -> dict[str, ModuleType]:
    modules = {"pykeops": package, "pykeops.config": config}
    made: dict[str, dict[str, Any]] = {
        "pykeops.common": {},
        "pykeops.common.lazy_tensor": {
            "GenericLazyTensor": classes.GenericLazyTensor,
            "ComplexGenericLazyTensor": classes.ComplexGenericLazyTensor,
        },
        "pykeops.common.gpu_utils": {"get_gpu_number": torch.cuda.device_count},
        "pykeops.common.utils": {"WarmUpGpu": lambda lang: numpy_utils.WarmUpGpu()},
    }
    for name in ("torch", "numpy"):
        library, path, check = getattr(package, name), f"pykeops.{name}", f"test_{name}_bindings"
        modules |= {path: library, f"{path}.utils": library.utils, f"{path}.cluster": library.cluster}
        modules |= {f"{path}.cluster.{part}": library.cluster for part in ("grid_cluster", "matrix", "utils")}
        modules |= {f"{path}.{part}": library for part in _DEFINING_MODULES}
        made |= {f"{path}.generic": {}, f"{path}.lazytensor": {}}
        made[f"{path}.test_install"] = {check: getattr(package, check)}
    modules |= {name: _module(name, contents) for name, contents in made.items()}
    shared = {"__version__": package.__version__, "clean_keops": package.clean_pykeops}
    return modules | {name: _module(name, shared, _Core) for name in _CORE_MODULES}


def install() -> None:
    """Make `import pykeops` and `import keopscore` give this package, so that unmodified libraries use it.

    Call it before importing them. It raises if the real package is already imported.
    """
    package = sys.modules["lazyops.keops"]
    if sys.modules.get("pykeops") is package:
        return
    for name in ("pykeops", "keopscore"):
        if (found := sys.modules.get(name)) is not None and not isinstance(found, _Core):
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
