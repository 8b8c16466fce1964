"""A tracer's symbolic sizes, as the arithmetic of a program."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from lazyops._capture.program import FUNCTIONS
from lazyops._compat.torch_tracers import example_of, expression_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# A length that is left open is taken to be at least this, however short it is in the traced call.
TYPICAL_LENGTH = 4096

# By the name of sympy's class.
_OPERATIONS = {
    "Add": "+", "Mul": "*", "IntTrueDiv": "/", "FloatTrueDiv": "/", "FloorDiv": "//", "CleanDiv": "//",
    "Mod": "%", "PythonMod": "%", "Pow": "**", "PowByNatural": "**", "FloatPow": "**", "Max": "max",
    "Min": "min", "Abs": "abs", "ToFloat": "float", "TruncToInt": "int", "FloorToInt": "floor",
    "CeilToInt": "ceil", "RoundToInt": "round",
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", *FUNCTIONS)},
}  # fmt: skip


def symbols_in(items: Iterable[Any]) -> dict[Any, Any]:
    """Each with a size that has it."""
    sizes = (each for each in items if isinstance(each, SYMBOLIC))
    return {symbol: size for size in sizes for symbol in sorted(expression_of(size).free_symbols, key=str)}


def unknown_symbols(items: Iterable[Any]) -> list[Any]:
    """Those that depend on data."""
    return [symbol for symbol, size in symbols_in(items).items() if example_of(symbol, size) is None]


def symbol_of(size: Any) -> Any:
    """None unless it is one symbol."""
    return (
        expression if isinstance(size, SYMBOLIC) and (expression := expression_of(size)).is_Symbol else None
    )


def without_unknown_float(item: Any) -> Any:
    """An exponent or a rate that is read from a tensor changes no shape, though torch branches on it."""
    return 0.5 if isinstance(item, torch.SymFloat) and unknown_symbols([item]) else item


def typical(size: Any) -> int:
    """Unlike `int`, it puts no guard on the size."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    lengths = {x: max(example_of(x, size) or 0, TYPICAL_LENGTH) for x in symbols_in([size])}
    return int(expression_of(size).subs(lengths))


def form_of(size: Any, of_symbol: Callable[[Any, Any], Any]) -> Any:
    """What has no form is fixed at its present value, and the tracer guards that."""

    def form(expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Number:
            return float(expression)
        if expression.is_Symbol and (expression.is_integer or example_of(expression, size) is None):
            return of_symbol(expression, size)
        return {_OPERATIONS[type(expression).__name__]: list(map(form, expression.args))}

    try:
        return form(expression_of(size))
    except KeyError:
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(size)](size)


def _cdist(x1: torch.Tensor, x2: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    one = torch.cdist(x1[..., :1, :], x2[..., :1, :], *args, **kwargs)
    return one.expand(*one.shape[:-2], x1.shape[-2], x2.shape[-2]).contiguous()


# On fakes these take the place of functions that would fail, or tie an exported program to some lengths.
ON_FAKES: dict[str | None, Callable[..., Any]] = {
    "torch.cdist": _cdist,
    "Tensor.tolist": lambda x: x.tolist(),
    "Tensor.fill_diagonal_": lambda x, *args, **kwargs: x.mul_(1),
}
