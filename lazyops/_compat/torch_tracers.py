"""torch's private means to work with its tracers: fake tensors and symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

from lazyops._codegen.runtime import private

_C: Any = torch._C
_TRACED_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_count_references = private("_C._storage_Use_Count")

below_autograd: Callable[[], AbstractContextManager[Any]] = private("_C._AutoDispatchBelowAutograd")
with_torch_functions: Callable[[], AbstractContextManager[Any]] = private("_C._EnableTorchFunction")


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
    with _disable_current_modes(), mode, sizes:
        yield


def _parts(graph: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    return [each for each in graph.modules() if isinstance(each, torch.fx.GraphModule)]


def has_transform(graph: torch.fx.GraphModule) -> bool:
    """Whether a graph of Dynamo's enters one of `torch.func`."""
    return any(
        "_increment_nesting" in str(node.target) for part in _parts(graph) for node in part.graph.nodes
    )


def respell_data(graph: torch.fx.GraphModule) -> None:
    """Dynamo reads `x.data` by a function that no mode sees."""
    for part in _parts(graph):
        for node in part.graph.find_nodes(op="call_function", target=_C._autograd._get_data_attr):
            node.target = torch.detach
            part.recompile()


def copy_float(source: torch.Tensor, fake: Any) -> None:
    """If Dynamo has made the source of a float, `item` of the fake gives that float, with its guards."""
    fake.item_memo = getattr(
        source.from_functional() if isinstance(source, FunctionalTensor) else source, "item_memo", None
    )


def is_functional(tensor: torch.Tensor) -> bool:
    """Whether it belongs to a compiler's trace of both passes."""
    return isinstance(tensor, FunctionalTensor)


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
    example = example_of(symbol, beside)
    return beside.node.shape_env.create_symintnode(symbol, hint=None if example is None else int(example))
