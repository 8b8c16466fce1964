"""Under a dispatch mode a program runs as one operator, so that the mode sees what fills the results."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lazyops._compat import torch_modes
from lazyops._errors import ShapeError, UnsupportedOperationError
from lazyops._graph import FlatGraph

Run = Callable[[Sequence[torch.Tensor], Sequence[float]], list[torch.Tensor]]


@dataclass
class Operator:
    """An operator takes no Python object, so it knows this by a number, for as long as it is kept."""

    flat: FlatGraph
    device: torch.device
    run: Run

    def __post_init__(self) -> None:
        self._number = next(_numbers)
        _programs[self._number] = self

    def __call__(self, tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[torch.Tensor]:
        torch_modes.refuse_tracers()
        _library()
        return list(torch.ops.lazyops.launch(self._number, tensors, scalars))


_numbers = itertools.count()
_programs: weakref.WeakValueDictionary[int, Operator] = weakref.WeakValueDictionary()


def _launch(number: int, tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> list[torch.Tensor]:
    """A mode may call it again later, with anything."""
    if (program := _programs.get(number)) is None:
        raise UnsupportedOperationError("a recorded call of lazyops has left its cache. Record it again.")
    steps = program.flat.steps
    expected = [(shape, dtype, program.device) for kind, _, shape, dtype, _ in steps if kind == "input"]
    given = [(tuple(tensor.shape), tensor.dtype, tensor.device) for tensor in tensors]
    if given != expected:
        raise ShapeError(
            f"a formula was built for the inputs {expected}, and a dispatch mode gave it {given}"
        )
    return program.run(tensors, scalars)


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("lazyops", "FRAGMENT")
    library.define("launch(int program, Tensor[] inputs, Scalar[] numbers) -> Tensor[]")
    library.impl("launch", _launch, "CompositeExplicitAutograd")
    return library
