"""The functions that a stored program may call, by name. They compute tensors, and can do nothing else."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Function = Callable[..., Any]

# Those of lazyops itself. Each front end adds its own.
OURS: dict[str, Function] = {}

_FACTORIES = """
    arange as_tensor bartlett_window blackman_window complex empty empty_permuted empty_strided eye full
    hamming_window hann_window kaiser_window linspace logspace normal ones polar rand rand_like randint
    randint_like randn randn_like randperm range scalar_tensor tensor tril_indices triu_indices vander zeros
"""
_METHODS = """
    bfloat16 bool byte cdouble cfloat char contiguous cpu cuda double float half int long new_empty new_full
    new_ones new_tensor new_zeros short tolist type unflatten
"""
_PROPERTIES = "H T data imag mH mT real"
_OPERATORS = "add and div floordiv lshift matmul mod mul or pow rshift sub truediv xor"
_OTHER_OPERATORS = "abs eq ge getitem gt invert le lt ne neg pos setitem"
# torch has operators of these names, which reach beyond the values of their arguments.
_REFUSED = {
    "backward", "from_file", "pin_memory", "record_stream", "requires_grad_", "resize_", "resize_as_",
    "retain_grad", "set_", "detach_",
}  # fmt: skip


def _named() -> Iterator[tuple[str, Any]]:
    overridable = torch.overrides.get_overridable_functions()
    spaces = {"torch": torch, "Tensor": Tensor, "functional": functional, "torch.linalg": torch.linalg}
    spaces |= {"torch.special": torch.special, "torch.fft": torch.fft}
    for prefix, space in spaces.items():
        known = set(overridable[space]) | set(overridable[torch.functional])
        for name in dir(space):
            if (
                name.startswith("_")
                or name in _REFUSED
                or not inspect.isroutine(member := getattr(space, name))
            ):
                continue
            if member in known and (space not in (torch, Tensor) or hasattr(torch.ops.aten, name)):
                yield f"{prefix}.{name}", member
    operators = [f"{side}{name}" for name in _OPERATORS.split() for side in ("", "r", "i")]
    methods = (*_METHODS.split(), *(f"__{name}__" for name in (*operators, *_OTHER_OPERATORS.split())))
    yield from ((f"Tensor.{name}", getattr(Tensor, name)) for name in methods if hasattr(Tensor, name))
    yield from ((f"Tensor.{name}", getattr(Tensor, name).__get__) for name in _PROPERTIES.split())
    yield from ((f"torch.{name}", getattr(torch, name)) for name in _FACTORIES.split())


@functools.cache
def _of_torch() -> dict[str, Function]:
    return dict(_named())


@functools.cache
def _names() -> dict[Function, str]:
    return {function: name for name, function in reversed(_of_torch().items())}


def find(name: str) -> Function | None:
    return OURS.get(name) or _of_torch().get(name)


def name_of(function: Function) -> str | None:
    """None if no program may call it."""
    return _names().get(function)
