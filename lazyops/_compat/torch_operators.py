"""torch's operators as data: their arguments, their decompositions, and a mode that gives them a meaning."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lazyops._codegen.runtime import private
from lazyops._compat import torch_internals
from lazyops._compat.torch_modes import above_autograd

_C: Any = torch._C
_DECOMPOSITIONS = private("_decomp.decomposition_table")
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_TRANSFORM_KEYS = [
    f"FuncTorch{name}"
    for name in ("DynamicLayerFrontMode", "DynamicLayerBackMode", "GradWrapper", "Batched", "VmapMode")
]

# One overload, such as `aten.sort.stable`.
Operator = Any


def name_of(operator: Operator) -> str:
    return str(operator._schema.name).partition("::")[2]


def overload_of(operator: Operator) -> str:
    return str(operator._schema.overload_name or "default")


def find(name: str, overload: str) -> Operator | None:
    return getattr(getattr(torch.ops.aten, name, None), overload, None)


def writes(operator: Operator) -> bool:
    return bool(operator._schema.is_mutable)


def arguments(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All of them, by name and in order."""
    return {
        each.name: args[position] if position < len(args) else kwargs.get(each.name, each.default_value)
        for position, each in enumerate(operator._schema.arguments)
    }


def is_composite(operator: Operator) -> bool:
    """Whether torch itself makes it of others, above autograd."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE))


def decomposition(operator: Operator) -> Callable[..., Any] | None:
    """What autograd itself sees of a composite operator, or else torch's Python for it."""
    if operator.namespace == "prims":
        return getattr(operator, "impl_aten", None)
    if is_composite(operator):
        return functools.partial(operator._op_dk, _COMPOSITE)
    found: Callable[..., Any] | None = _DECOMPOSITIONS.get(operator)
    return found


class Interpreter(TorchDispatchMode):
    """Gives `handle` each operator, composite ones whole."""

    def __init__(self, handle: Callable[[Operator, Sequence[Any], Mapping[str, Any]], Any]) -> None:
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip it would import it, which takes a second

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Autograd is off, but its flag tells the handler what a function does under `no_grad`.
        with (
            torch.inference_mode(),
            torch.enable_grad(),
            torch_internals.without_torch_functions(),
            torch_internals.without_transforms(),
        ):
            _C._push_on_torch_dispatch_stack(self)
            try:
                yield
            finally:
                _C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_internals.without_autocast():
            return self._handle(func, args, kwargs or {})


@contextmanager
def as_outside() -> Iterator[None]:
    """Within an interpreter's handler, for work on real tensors."""
    with torch.inference_mode(False), above_autograd(*_TRANSFORM_KEYS):
        yield
