"""Finds what answers a call of one of torch's functions, and converts its arguments."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lazyops._compat import numpy_inputs
from lazyops._errors import DTypeError, Unsupported
from lazyops._evaluation.evaluate import evaluate
from lazyops._frontends.methods.reductions import ValuesAndIndices
from lazyops._frontends.methods.scans import Scannable
from lazyops._frontends.torch_functions import (
    binning,
    complexes,
    contractions,
    decomposing,
    draws,
    general,
    neural,
    overwrites,
    selections,
)
from lazyops._graph import Node, elementwise, leaves
from lazyops._graph.expression import Expression, operand_of

# By the one rule, these give real tensors unless they are inside a fused function.
_REDUCING = general.REDUCING | complexes.REDUCING | contractions.REDUCING | neural.REDUCING | draws.REDUCING
SPELLINGS = general.LAZY | complexes.LAZY | contractions.LAZY | neural.LAZY | draws.LAZY | binning.LAZY
SPELLINGS |= selections.LAZY | overwrites.LAZY | _REDUCING
# These have no spelling, and are decomposed at any size, as loops and combine functions need them lazy.
ALWAYS_DECOMPOSED = {
    "addcdiv", "addcmul", "count_nonzero", "diag", "diag_embed", "isclose", "isneginf", "isposinf", "lerp",
    "logit", "nansum", "pairwise_distance", "tile", "trace", "nn.binary_cross_entropy_with_logits", "nn.elu",
    "nn.kl_div", "nn.l1_loss", "nn.mse_loss", "nn.softmin",
}  # fmt: skip
_OTHER_REDUCTIONS = {
    "count_nonzero", "nansum", "pairwise_distance", "nn.binary_cross_entropy_with_logits", "nn.kl_div",
    "mode", "aminmax", "nanmean", "tensordot", "trapezoid", "trapz", "cumulative_trapezoid", "prod",
    "cumprod", "logcumsumexp", "logsumexp", "linalg_multi_dot", "linalg_matrix_norm", "linalg_norm",
}  # fmt: skip
_RENAMED = {
    "special_expit": "sigmoid",
    "special_gammaln": "lgamma",
    "linalg_matmul": "matmul",
    "__rdiv__": "__rtruediv__",
    "__div__": "__truediv__",
    "nn.relu": "relu",
    "nn.sigmoid": "sigmoid",
    "nn.tanh": "tanh",
}
# Most of the modules that define torch's functions are private, so each is known by one that it defines.
_UNPREFIXED = (
    torch.Tensor.__base__,
    torch.Tensor.split,
    torch.cdist,
    torch.special.expit,
    torch.linalg.norm,
    torch.fft.fft,
)
_MODULES = {"torch.nn.functional": "nn.", torch.nn.functional.gelu.__module__: "nn."}
_MODULES |= dict.fromkeys(("torch", *(each.__module__ for each in _UNPREFIXED)), "")
_FIRST_ARGUMENTS = ("condition", "input", "tensors", "x", "x1", "a", "A", "query", "sorted_sequence")


@functools.lru_cache(maxsize=4096)
def name_of(function: Callable[..., Any]) -> str:
    """The function's key here. Its module counts: `torch.nn.functional.unfold` is not `Tensor.unfold`."""
    if function is torch.where:
        return "torch.where"
    name = getattr(function, "__name__", repr(function))
    if name in ("__get__", "__set__"):
        owner = function.__self__  # type: ignore[attr-defined]
        return str(getattr(owner, "fget", owner).__name__) + "=" * (name == "__set__")
    module = getattr(function, "__module__", None) or "torch"
    name = _MODULES.get(module, f"{module}.") + name
    return _RENAMED.get(name, name).removeprefix("special_")


def short_name(name: str) -> str:
    """For messages. That of an operator ends with its overload."""
    return name.partition(".aten.")[2] or name.rpartition(".")[2]


@functools.cache
def _method(name: str) -> tuple[Callable[..., Any] | None, bool]:
    """The method of that name, and whether it takes `lazy`."""
    method = getattr(Scannable, name, None) if hasattr(torch.Tensor, name) else None
    method = method.fget if isinstance(method, property) else method
    return method, inspect.isfunction(method) and "lazy" in inspect.signature(method).parameters


def is_known(name: str) -> bool:
    return name in SPELLINGS or name in ALWAYS_DECOMPOSED or _method(name)[0] is not None


def reduces(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if name in ("max", "min"):
        return not general.compares_two(args[1:], kwargs)
    if name == "index_put":
        return bool(args[3] if args[3:] else kwargs.get("accumulate"))
    return name in _REDUCING if name in SPELLINGS else _method(name)[1]


def evaluates(name: str, kwargs: Mapping[str, Any], rank: int) -> bool:
    """Whether its results, of that rank, are tensors for a LazyTensor. Arguments come by their keywords."""
    if name in SPELLINGS or _method(name)[0] is not None:
        return reduces(name, (), kwargs) or name in ("__matmul__", "__rmatmul__", "nonzero", "argwhere")
    return not rank or name in _OTHER_REDUCTIONS


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], lazy: bool) -> Any:
    """Every tensor among the arguments is lazy already. `lazy` is for a fused function."""
    if kwargs:
        kwargs = {numpy_inputs.KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        if kwargs.pop("out", None) is not None or kwargs.pop("inplace", False):
            raise Unsupported("a lazy value cannot be written to memory")
        if not args and (first := next((key for key in _FIRST_ARGUMENTS if key in kwargs), None)):
            args = [kwargs.pop(first)]
    try:
        return _built(name, args, kwargs, lazy)
    except DTypeError as error:
        if not complexes.has_complex((*args, *kwargs.values())):
            raise
        raise Unsupported(str(error)) from error  # torch may well take them
    except AttributeError as error:
        if not isinstance(error.obj, numbers.Number | np.ndarray | str | None) or error.name is None:
            raise
        raise Unsupported(f"it needs a tensor in place of {error.obj!r}") from None


def decomposed(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], writes: bool = False
) -> decomposing.Decomposed:
    """For a call that `call` refuses."""
    if not decomposing.is_of_operators(name_of(function)):
        raise decomposing.Lacking("the compiler lacks it")
    if kwargs.get("out") is not None or (kwargs.get("inplace") and not writes):
        raise Unsupported("a lazy value cannot be written to memory")
    return decomposing.decomposed(function, args, kwargs, functools.partial(call, lazy=True), writes)


def _with_lazy_results(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = name_of(function)
    try:
        return call(name, args, kwargs, lazy=False)
    except Unsupported as refusal:
        try:
            result = decomposed(function, args, kwargs).result
        except Unsupported as error:
            if isinstance(refusal.__cause__, DTypeError):
                raise refusal.__cause__ from None
            raise refusal if isinstance(error, decomposing.Lacking) else error from None
    first = result[0] if isinstance(result, list | tuple) and result else result
    is_reduced = isinstance(first, Expression) and (not first.ndim or name in _OTHER_REDUCTIONS)
    return _evaluated(result) if is_reduced else result


def _built(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], lazy: bool) -> Any:
    if name in SPELLINGS:
        if complexes.is_refused(name, (*args, *kwargs.values())):
            raise DTypeError(f"{short_name(name)} is lazy for real numbers alone, and not for complex ones")
        result = SPELLINGS[name](*args, **kwargs)
        return result if lazy or not reduces(name, args, kwargs) else _evaluated(result)
    method, takes_lazy = _method(name)
    if method is None:
        raise Unsupported("the compiler lacks it")
    receiver, *rest = args
    if not isinstance(receiver, Expression) and not name.startswith("__"):
        receiver = _number_beside(receiver, rest[0] if rest else next(iter(kwargs.values()), None))
    result = method(receiver, *rest, **kwargs, lazy=lazy) if takes_lazy else method(receiver, *rest, **kwargs)
    if result is NotImplemented and lazy:
        raise Unsupported("its operand is no tensor or number")
    return result


def _number_beside(number: float, other: Any) -> Expression:
    """As in torch.pow(2, lazy)."""
    value = operand_of(number)
    if isinstance(value, Node) or not isinstance(other, Expression):
        raise Unsupported("it has no tensor to work on")
    dtype = elementwise.result_dtype([value, other._node])
    # An integer keeps its width until the op has promoted it: div(300, uint8) is no div(44, uint8).
    stays_wide = type(value) is int and not elementwise.is_inexact(dtype) and other.ndim
    return other._wrap(leaves.scalar(value, torch.int64 if stays_wide else dtype))


def _evaluated(result: Any) -> Any:
    if isinstance(result, Expression):
        return evaluate([result._node])[0]
    tensors = evaluate([each._node for each in result])
    return ValuesAndIndices(*tensors) if isinstance(result, ValuesAndIndices) else type(result)(tensors)


def _converted(value: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_converted(each, convert) for each in value])
    return convert(value) if isinstance(value, torch.Tensor) else numpy_inputs.python_number(value)


def _has_number(value: Any) -> bool:
    """Whether it is or holds a tensor that may stand for a dim, a count or a setting."""
    if isinstance(value, list | tuple):
        return any(map(_has_number, value))
    return isinstance(value, torch.Tensor) and not value.ndim and not value.requires_grad


def dispatch(
    lazy: type[Any], function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    def attempt(convert: Callable[[torch.Tensor], Any]) -> Any:
        keywords = {key: _converted(value, convert) for key, value in kwargs.items()}
        operands = (*_converted(args[:1], lazy), *_converted(args[1:], convert))
        return _with_lazy_results(function, operands, keywords)

    if (plain := binning.IN_PLACE.get(name_of(function))) and isinstance(args[0], torch.Tensor):
        return args[0].copy_(dispatch(lazy, plain, (args[0].clone(), *args[1:]), kwargs))
    try:
        try:
            return attempt(lazy)
        except TypeError as error:
            if isinstance(error, DTypeError) or not _has_number((*args[1:], *kwargs.values())):
                raise
        return attempt(lambda tensor: tensor.item() if _has_number(tensor) else lazy(tensor))
    except Unsupported as error:
        name = short_name(name_of(function))
        raise TypeError(
            f"torch's {name} does not take a LazyTensor, or not with these arguments: {error}. "
            "Call materialize() first if the value is small enough to store."
        ) from None
