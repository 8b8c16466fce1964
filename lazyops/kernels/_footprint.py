"""A formula that is ready to be evaluated again and again, and the memory that one evaluation takes."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence

from torch import Tensor

from lazyops._codegen.runtime import peak_bytes
from lazyops._compat import torch_internals
from lazyops._evaluation import plans
from lazyops._expansion import Layout
from lazyops._graph import FlatGraph, with_data
from lazyops._tensor import LazyTensor


class Prepared:
    """It reads its inputs at each call, and records no gradient."""

    def __init__(self, formula: LazyTensor) -> None:
        self._flat, self._tensors, self._scalars = with_data([formula._node], formula.device)
        # A tuned plan could take more memory than was reckoned with.
        self._setting = plans.setting_on(formula.device)._replace(tune=False)

    def __call__(self) -> Tensor:
        return plans.launch(self._flat, self._tensors, self._scalars, self._setting)[0]

    def reading(self, moves: Sequence[tuple[Tensor, Tensor]]) -> Prepared:
        """The same formula, on the second of each pair in place of the first. They share their storage."""
        other = copy.copy(self)
        for old, new in moves:
            memory, distance = torch_internals.memory_of(old), new.storage_offset() - old.storage_offset()
            other._tensors = [
                x.as_strided(x.shape, x.stride(), x.storage_offset() + distance)
                if torch_internals.memory_of(x) == memory
                else x
                for x in other._tensors
            ]
        return other

    def peak_bytes(self) -> int:
        """Of its result and temporaries, from its schedule. Nothing is compiled or run."""
        return _peak_bytes(self._flat, plans.layouts_of(self._tensors), self._setting)


@functools.lru_cache(maxsize=plans.MAX_PLANS)
def _peak_bytes(flat: FlatGraph, layouts: tuple[Layout, ...], setting: plans.Setting) -> int:
    formula, _ = plans.for_compiler(flat, layouts, setting, False)
    return peak_bytes(formula, setting.compiler(), setting.check_bounds)
