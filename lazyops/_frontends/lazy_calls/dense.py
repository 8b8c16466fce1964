"""For each operation on LazyTensors, dense torch code whose results have the same shapes and dtypes.

It runs on fake tensors alone, to find shapes where sizes are symbols.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazyops._capture import functions
from lazyops._capture.recorder import items_of, mapped
from lazyops._compat import torch_internals
from lazyops._compat.numpy_inputs import KEYWORDS
from lazyops._frontends.methods.binning import Histogram
from lazyops._frontends.methods.reductions import ValuesAndIndices

Function = Callable[..., Any]


def _dims(x: Tensor, dim: Any) -> Any:
    return tuple(range(x.ndim)) if dim is None else dim


def _extreme(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return x.sum(dim, keepdim, dtype=x.dtype)


def _position(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _extreme(x, dim, keepdim).long()


def _with_position(x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return ValuesAndIndices(_extreme(x, dim, keepdim), _position(x, dim, keepdim))


def _spread(
    x: Tensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, correction: Any = None
) -> Tensor:
    return x.abs().mean(None if isinstance(dim, bool) else dim, keepdim)


def _norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return x.to(dtype or x.dtype).abs().sum(dim, keepdim)


def _product(input: Tensor, other: Tensor) -> Tensor:
    dtype = torch.promote_types(input.dtype, other.dtype) if input.dtype != other.dtype else input.dtype
    return input.to(dtype) @ other.to(dtype)


def _along_last_axis(x: Tensor, index: Tensor) -> Tensor:
    return x[index] if x.ndim == 1 or index.dtype is torch.bool else x.take_along_dim(index.long(), -1)


def _histogram(x: Tensor, bins: Any = 100, **options: Any) -> Any:
    count = len(bins) - 1 if isinstance(bins, Tensor | list | tuple) else bins
    return Histogram(x.new_empty(count), x.new_empty(count + 1))


def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    counts = x.nonzero()[:, 0]
    return (
        counts if weights is None else counts.float() if weights.dtype is torch.float32 else counts.double()
    )


def _quantile(x: Tensor, q: Any, dim: Any = None, keepdim: bool = False, interpolation: str = "") -> Tensor:
    one = x.sum(dim, keepdim)
    return one.expand((*torch.as_tensor(q).shape, *one.shape))


def _of_blocks(row_offsets: Any, column_offsets: Any, keep: Any) -> Tensor:
    ends = (x[-1] for x in (row_offsets, row_offsets if column_offsets is None else column_offsets))
    shape: list[Any] = [end.item() if isinstance(end, Tensor) else end for end in ends]
    return torch.empty(shape, dtype=torch.bool, device=getattr(row_offsets, "device", None))


def _where(condition: Any, input: Any, other: Any) -> Tensor:
    return torch.where(torch.as_tensor(condition), input, other)


_OURS: dict[str, Function] = {
    "LazyTensor": lambda data: data,
    "materialize": lambda x: x,
    "matrix_exp": lambda x: x,
    "prod": Tensor.sum,
    "logsumexp": lambda x, dim=None, keepdim=False: x.exp().sum(dim, keepdim),
    "any": lambda x, dim=None, keepdim=False: x.bool().any(_dims(x, dim), keepdim),
    "all": lambda x, dim=None, keepdim=False: x.bool().all(_dims(x, dim), keepdim),
    **dict.fromkeys(("max", "min", "amax", "amin"), _extreme),
    **dict.fromkeys(("argmax", "argmin"), _position),
    **dict.fromkeys(("max_argmax", "min_argmin"), _with_position),
    **dict.fromkeys(("var", "std"), _spread),
    "norm": _norm,
    "sqdist": lambda x, other: (x - other).abs().sum(-1),
    "dist": lambda x, other, p=2: (x + other).abs().sqrt().sum(-1),
    **dict.fromkeys(("hypot", "logaddexp"), lambda x, other: (x + other).sqrt()),
    **dict.fromkeys(("positive", "__pos__"), lambda x: x),
    **dict.fromkeys(("__lshift__", "__rshift__"), Tensor.add),
    "logcumsumexp": lambda x, dim: x.sqrt().cumsum(dim),
    "dot": lambda x, other: (x * other).sum(-1),
    **dict.fromkeys(("matmul", "bmm", "__matmul__"), _product),
    "__rmatmul__": lambda x, other: _product(other, x),
    "view": lambda x, *sizes, size=None: x.reshape(*sizes) if size is None else x.reshape(size),
    "sort": lambda x, dim=-1, descending=False, stable=True: x.sort(dim),
    "argsort": lambda x, dim=-1, descending=False, stable=True: x.argsort(dim),
    "histogram": _histogram,
    "bincount": _bincount,
    **dict.fromkeys(("quantile", "nanquantile"), _quantile),
    "arange": lambda n, dtype=torch.int64, device=None: torch.arange(n, device=device).to(dtype),
    "of_blocks": _of_blocks,
    "cat": torch.cat,
    "stack": torch.stack,
}


def for_each(function: Callable[[Any], Any], results: Any) -> Any:
    if not isinstance(results, tuple | list):
        return function(results)
    parts = list(map(function, results))
    names = getattr(results, "_fields", None) or getattr(results, "__match_args__", None)
    kind = {("values", "indices"): ValuesAndIndices, Histogram._fields: Histogram}.get(names)  # type: ignore[arg-type]
    return kind(*parts) if kind else tuple(parts)


def _method(name: str, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    member = getattr(x, name)
    if not callable(member):
        return member
    try:
        return member(*args, **kwargs)
    except (
        TypeError
    ):  # torch takes a number for the other operand of only some, and `other` is not its name in all
        other, *rest = *args, *kwargs.values()
        return member(
            other if isinstance(other, Tensor) else x.new_empty((), dtype=torch.result_type(x, other)), *rest
        )


def equivalent(name: str, picks: bool) -> Function:
    """`picks` says that the subscript of a `__getitem__` is one LazyTensor."""
    space, _, short = name.rpartition(".")
    is_ours = space in ("LazyTensor", "lazyops", "lazyops.linalg")
    if not is_ours:
        function = functions.find(name)
    elif picks or name == "lazyops.where":
        function = _along_last_axis if picks else _where
    else:
        function = _OURS.get(short) or functools.partial(_method, short)
    assert function is not None

    def on_fakes(*args: Any, **kwargs: Any) -> Any:
        if is_ours:
            kwargs = {
                KEYWORDS.get(key, key): x for key, x in kwargs.items() if key not in ("lazy", "reverse")
            }
        with torch_internals.without_autocast():
            results = function(*_on_one_device(args), **kwargs)
        # A formula is no view, and has no strides.
        return for_each(lambda x: x.clone(memory_format=torch.contiguous_format), results)

    return on_fakes


def _on_one_device(args: Any) -> Any:
    """A formula without tensors, as from `arange`, joins the device of those that it meets."""
    tensors = [x for x in items_of(args) if isinstance(x, Tensor) and not x.is_cpu]
    return (
        mapped(lambda x: x.to(tensors[0].device) if isinstance(x, Tensor) and x.ndim else x, args)
        if tensors
        else args
    )
