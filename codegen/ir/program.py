"""A whole formula as tasks, and then as kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

from .. import ir
from . import Buffer
from .kernels import AnyKernel
from .tasks import Task


@dataclass(frozen=True)
class Program(Generic[AnyKernel]):
    inputs: tuple[Buffer, ...]
    scalars: tuple[ir.Param, ...]
    outputs: tuple[Buffer, ...]
    # What the program computes, before any scheduling.
    tasks: tuple[Task, ...]
    # Whether some scan is too large to store and is not read in order, which takes quadratic time.
    repeats_scans: bool
    # Scans that are too large to store, and so are made a strip at a time for each task that reads them.
    strip_tables: frozenset[Buffer] = frozenset()
    kernels: tuple[AnyKernel, ...] = ()
    # What `explain()` says of the choice between tables and none.
    notes: tuple[str, ...] = ()

    def temporaries(self) -> list[Buffer]:
        written = (target.buffer for kernel in self.kernels for target in kernel.task.targets)
        return [buffer for buffer in dict.fromkeys(written) if buffer not in self.outputs]
