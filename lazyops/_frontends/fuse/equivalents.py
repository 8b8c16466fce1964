"""For the operations whose miniatures would mislead, calls of torch that give the same layouts."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyops._compat.numpy_inputs import python_number, tensor_of
from lazyops._compat.torch_internals import einsum_in_order, in_autocast
from lazyops._frontends.fuse import attention, autocast, layouts, randomness, routes
from lazyops._frontends.fuse.deferred import Function, tensors_in
from lazyops._frontends.torch_functions.general import takes_products
from lazyops._graph import CPU, Node, device_of
from lazyops._graph.derived import Strides


def call_of(
    name: str, function: Function, args: Any, kwargs: Any, nodes: list[Node], is_view: bool
) -> tuple[layouts.Call, list[Tensor]]:
    """The call that tells the layouts, and its operands."""
    if name in routes.VIEWS or is_view:
        # Only on a CPU are the strides sure enough to refuse what torch would refuse.
        if name in ("view", "view_as") and not args[0].is_cpu:
            function, args, kwargs = Tensor.reshape, (args[0], nodes[0].shape), {}
        return layouts.call_of(function, args, kwargs, is_view=True)
    is_cast = name in autocast.NAMES and in_autocast()
    is_cast = is_cast and autocast.dtype_for(name, args, device_of(nodes[0]).type) is not None
    if name in routes.CONVERSIONS:
        layout = {"memory_format": kwargs.get("memory_format", torch.preserve_format)}
        function, args, kwargs = Tensor.to, (args[0], nodes[0].dtype), {"copy": True, **layout}
    elif name in randomness.NAMES:  # a miniature would draw from the user's generator
        function = Tensor.clone if name in (*randomness.DROPOUTS, "randint_like") else _contiguous_sample
        args, kwargs = tensors_in((args, kwargs))[: 1 + (name == "normal")], {}
    elif name == attention.SCALED_DOT_PRODUCT and (call := attention.Call(*args, **kwargs)).dropout_p:
        # Likewise. With dropout, a CPU has no fused kernel.
        function, args, kwargs = _dense_attention if call.query.is_cpu else function, call[:3], {}
    elif name == "nn.pad":  # a miniature might be cropped to nothing
        args, kwargs = (args[0], [1] * len(args[1] if args[1:] else kwargs["pad"])), {}
    elif name in ("repeat", "tile"):  # a miniature might be repeated to any size
        sizes = (*[1] * (len(nodes[0].shape) - args[0].ndim), *args[0].shape)
        counts = [1 + (new != old) for new, old in zip(nodes[0].shape, sizes, strict=True)]
        function, args, kwargs = Tensor.repeat, (args[0], counts), {}
    elif name == "cdist" and _takes_products(*args, **kwargs):
        args, kwargs = args[:2], {**kwargs, "p": 2.0, "compute_mode": "use_mm_for_euclid_dist"}
    elif name == "einsum" and (order := _order_of_products(*args)):
        function, args = einsum_in_order, (args[0], tensors_in(args), order)
    elif name in ("topk", "kthvalue"):  # a miniature has two to choose from
        k = min(kwargs["k"] if "k" in kwargs else args[1], 2)
        args, kwargs = (args[0], k, *args[2:]), {key: value for key, value in kwargs.items() if key != "k"}
    elif name == "__getitem__":
        args = args[0], tuple(map(_any_index, args[1]))
    return layouts.call_of(function, args, kwargs, widens=is_cast)


def _contiguous_sample(*parameters: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*(each.contiguous() for each in parameters))).sum(0)


def _dense_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return ((query * 2) @ (key.mT * 2)).softmax(-1) @ value


def _takes_products(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "if_necessary") -> bool:
    """Whether torch's `cdist` does so for its size, which a miniature lacks."""
    return takes_products(max(x1.shape[-2], x2.shape[-2]), p, compute_mode)


def _order_of_products(equation: str, *operands: Any) -> tuple[int, ...]:
    """Where opt_einsum is installed, torch has it choose one by the sizes. Otherwise it is empty."""
    shapes, planner = tuple(each.shape for each in tensors_in(operands)), torch.backends.opt_einsum
    is_planned = len(shapes) > 2 and planner.enabled and planner.is_available()
    return _planned(equation, shapes, planner.strategy) if is_planned else ()


@functools.lru_cache(maxsize=256)
def _planned(equation: str, shapes: tuple[torch.Size, ...], strategy: str | None) -> tuple[int, ...]:
    plan = torch.backends.opt_einsum.get_opt_einsum().contract_path
    return tuple(itertools.chain(*plan(equation, *shapes, shapes=True, optimize=strategy)[0]))


def _any_index(item: Any) -> Any:
    """One of the same kind, which also suits a miniature."""
    if isinstance(item, np.ndarray):
        return tensor_of(item)
    if isinstance(item, list):
        return torch.as_tensor(item, device=CPU)
    return slice(None) if isinstance(item, slice) else 0 if type(python_number(item)) is int else item


def strides_of(name: str, result: Node, on_cpu: Strides) -> Strides:
    """On a GPU, torch's attention in float32 writes the heads of a position side by side."""
    is_attention = name == attention.SCALED_DOT_PRODUCT and result.dtype is torch.float32
    if not is_attention or len(result.shape) != 4 or device_of(result).type != "cuda":
        return on_cpu
    _, heads, length, width = result.shape
    return length * heads * width, width, heads * width, 1
