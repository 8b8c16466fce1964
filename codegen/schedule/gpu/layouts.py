"""The last choices for a GPU kernel, which follow from its tile."""

from ...ir.kernels import GpuKernel


def decided(kernel: GpuKernel) -> GpuKernel:
    return kernel
