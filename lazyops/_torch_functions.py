"""`torch.exp(lazy)` and `tensor + lazy`: torch's functions, answered by the methods of the same name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lazyops import _elementwise, _leaves
from lazyops._expression import Expression, operand_of
from lazyops._graph import Node

_RENAMED = {"special_expit": "sigmoid"}


def dispatch(
    lazy: type[Expression], function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    name = _RENAMED.get(function.__name__, function.__name__).removeprefix("special_")
    keywords = {key: value for key, value in kwargs.items() if key not in ("out", "inplace") or value}
    if function is torch.where and len(args) + len(keywords) == 3:
        operands = [*args, *(keywords[key] for key in ("condition", "input", "other")[len(args) :])]
        return lazy._wrap(_elementwise.where(*map(operand_of, operands)))
    if not callable(getattr(lazy, name, None)) or keywords.keys() & {"out", "inplace"}:
        raise TypeError(
            f"torch's {function.__name__} does not take a LazyTensor, or not with these arguments. "
            "Call materialize() first if the value is small enough to store."
        )
    first, *rest = args or [keywords.pop("input")]
    receiver = operand_of(first)
    if not isinstance(receiver, Node):  # as in torch.pow(2, lazy)
        other = operand_of(rest[0] if rest else next(iter(keywords.values())))
        dtype = _elementwise.result_dtype([receiver, other])
        # An integer keeps its width until the op has promoted it: div(300, uint8) is no div(44, uint8).
        stays_wide = (
            type(receiver) is int and not dtype.is_floating_point and isinstance(other, Node) and other.shape
        )
        receiver = _leaves.scalar(receiver, torch.int64 if stays_wide else dtype)
    if name in ("max", "min"):
        return _extreme(name, lazy._wrap(receiver), rest, keywords)
    return getattr(lazy._wrap(receiver), name)(*rest, **keywords)


def _extreme(name: str, receiver: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """torch.max is three functions: of all elements, of two tensors, and along a dimension with indices."""
    if not args and not keywords:
        return getattr(receiver, name)()
    if "other" in keywords or (args and isinstance(args[0], torch.Tensor | Expression)):
        return getattr(receiver, f"{name}imum")(*args, **keywords)
    return getattr(receiver, f"{name}_arg{name}")(*args, **keywords)
