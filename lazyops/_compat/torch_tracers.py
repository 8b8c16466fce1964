"""torch's private means to work with its tracers: Dynamo, fake tensors and symbolic sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

from lazyops._codegen.runtime import private

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
_TRACED_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_count_references = private("_C._storage_Use_Count")

below_autograd: Callable[[], AbstractContextManager[Any]] = private("_C._AutoDispatchBelowAutograd")
with_torch_functions: Callable[[], AbstractContextManager[Any]] = private("_C._EnableTorchFunction")


# Dynamo


def in_subgraph(
    wrap: Callable[..., Any], function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Dynamo makes a graph of the function, with its guards, and later `wrap(graph)` is called in its place.

    If the function breaks the graph, `wrap(function)` is called, with Dynamo off.
    """
    return dynamo_bypassing_wrapper(wrap, function, *args, **kwargs)


def in_transform() -> bool:
    """Dynamo knows this call by its spelling."""
    return torch._C._are_functorch_transforms_active()


def run_while_tracing(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def subscripted(key: Any, source: Any) -> Any:
    """The reflection of `__getitem__`."""
    return source.__getitem__(key)


@run_while_tracing
def mend_reflections() -> None:
    """Dynamo exchanges the operands of `ours @ tensor` and `ours[tensor]`, but keeps the method."""
    from torch._dynamo.exc import RestartAnalysis
    from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP as reflections

    if operator.matmul not in reflections:
        reflections.update(dict.fromkeys((operator.matmul, operator.imatmul), torch.Tensor.__rmatmul__))
        reflections.setdefault(operator.getitem, subscripted)
        raise RestartAnalysis(restart_reason="the operands of a LazyTensor may have been exchanged")


def leaves_of(result: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Of the containers that torch's tracers look into, and how to put others in their places."""
    leaves, structure = _pytree.tree_flatten(result)
    return leaves, structure.unflatten


# Fake tensors


@contextmanager
def on_fakes() -> Iterator[None]:
    """New tensors have no data, and the running tracer sees no operation, but learns of guards on sizes."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) or FakeTensorMode(shape_env=ShapeEnv())
    sizes = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else nullcontext()
    depth = _C._functorch.get_dynamic_layer_stack_depth()
    try:
        with _disable_current_modes(), mode, sizes:
            yield
    finally:  # a graph that raises leaves the transforms that it has entered
        _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is a plain dense tensor, or a tracer's stand-in for one."""
    return type(tensor) in _TRACED_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, also if they are fake."""
    return int(tensor.untyped_storage()._cdata)


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether any other tensor has its storage."""
    storage = tensor.untyped_storage()
    return bool(_count_references(storage._cdata) > 2)  # the tensor, and the storage's Python object


# Symbolic sizes


def expression_of(size: Any) -> Any:
    """sympy's, of a SymInt or a SymFloat."""
    return size.node.expr


def example_of(symbol: Any, beside: Any) -> Any:
    """The value that a symbol of the size `beside` has in the traced call. None if it depends on data."""
    return beside.node.shape_env.backed_var_to_val.get(symbol)


def size_of(symbol: Any, beside: Any) -> Any:
    """A SymInt that the running tracer can take as an operator's argument."""
    return beside.node.shape_env.create_symintnode(symbol, hint=example_of(symbol, beside))
