"""What every GPU schedule is given and what it answers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple

import torch

from ..ir import Buffer
from ..ir.kernels import AnyKernel, Origin
from ..ir.tasks import Task, size_in_bytes
from .architectures import HOPPER, Architecture


class Retry(NamedTuple):
    """By how many steps a tile is to be smaller, and whether the last one could not even be launched."""

    steps: int = 0
    is_forced: bool = False


@dataclass(frozen=True)
class Resources:
    processors: int
    # The size of the formula's inputs and outputs, which bounds what a schedule may allocate.
    data_bytes: int
    # Whether the user has given up float32 accuracy for speed.
    fast: bool
    # The CPU's schedules read none of these three.
    architecture: Architecture = HOPPER
    retries: Mapping[Origin, Retry] = field(default_factory=dict)
    task_number: int = 0
    # Whether the task is for the rows that a guard has listed, which are likely to be few.
    is_redo: bool = False
    # Whether later kernels read the task's result.
    is_intermediate: bool = True
    # Whether long inner sums must have the same bits in all direct kernels.
    orders_sums: bool = False
    # The width of a CPU's vector registers.
    vector_bytes: int = 0

    def retry_of(self, name: str) -> Retry:
        return self.retries.get((self.task_number, name), Retry())

    def can_split(self, buffers: Sequence[Buffer], index_dtype: torch.dtype) -> bool:
        """Halves for the tensor cores are padded further than other operands, and gain far more."""
        return replace(self, data_bytes=self.data_bytes * 4 // 3 + 2**25).can_pack(buffers, index_dtype)

    def can_pack(self, buffers: Sequence[Buffer], index_dtype: torch.dtype) -> bool:
        addressable = all(math.prod(buffer.shape) < torch.iinfo(index_dtype).max for buffer in buffers)
        return addressable and sum(map(size_in_bytes, buffers)) <= self.data_bytes * 9 // 4 + 2**18

    @property
    def partial_bytes(self) -> int:
        return min(max(self.data_bytes * 3 // 4, 32 * 2**20), 2**30)


@dataclass(frozen=True)
class Choice(Generic[AnyKernel]):
    kernel: AnyKernel
    # How many warps each processor should get in all, and the fewest loop steps that are worth a program.
    # Together they say how far to split the kernel's loop over the grid.
    warps_per_processor: int
    min_steps: int
    min_parts: int = 2
    # Tasks that fill the kernel's packed operands.
    packing: tuple[Task, ...] = ()


@dataclass(frozen=True)
class Refusal:
    reason: str
