"""What clients read from `keopscore`: whether there is a GPU, and where kernels are kept."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from lazyops.keops import config

_GPU_FLAGS = ("use_cuda", "_use_cuda", "show_cuda_status", "gpu_available")
_VIEWS = ("config", "cuda_config", "openmp_config", "platform_detector", "show_gpu_config")
_GETTERS = ("get_config", "get_cuda_config", "get_openmp_config", "get_platform_config")


class Core(ModuleType):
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

    def get_build_folder(self) -> str:
        return config.get_build_folder()

    @property
    def build_folder(self) -> str:
        return config.get_build_folder()

    @property
    def n_gpus(self) -> int:
        return get_gpu_number()


def get_gpu_number() -> int:
    return torch.cuda.device_count()
