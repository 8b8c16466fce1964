"""Arguments that torch refuses though a formula could be made of them. A fused function must refuse them too.

A check raises `Unsupported`, which leaves the call to torch and so gives torch's own error. A kernel that
torch lacks for halves alone is no mistake, and is not here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lazyops._errors import Unsupported
from lazyops._frontends.torch_functions.contractions import sums_products
from lazyops._graph.elementwise import describe, result_dtype
from lazyops._graph.expression import Expression, operand_of

Check = Callable[[Sequence[Any], Mapping[str, Any]], None]


def _needs(what: str, holds: Callable[..., Any]) -> Check:
    """`holds` takes the call's arguments."""

    def check(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not holds(*args, **kwargs):
            given = [x._node for x in (*args, *kwargs.values()) if isinstance(x, Expression)]
            raise Unsupported(f"torch needs {what}, and got {describe(given)}")

    return check


def _of_dtypes(what: str, count: int, holds: Callable[[set[torch.dtype]], bool]) -> Check:
    """Of the first so many tensors. A later one stands for a number."""

    def of_call(*args: Any, alpha: Any = None, beta: Any = None, **kwargs: Any) -> bool:
        return holds(set([x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Expression)][:count]))

    return _needs(what, of_call)


def _is_float(x: Any) -> bool:
    return isinstance(x, Expression) and x.dtype.is_floating_point


def _has_no_bool_result(*args: Any, **kwargs: Any) -> bool:
    if _is_float(args[0]):
        return True
    operands = [operand_of(x) for x in (*args, *kwargs.values()) if x is not None]
    return result_dtype(operands) is not torch.bool


def _takes_alpha(subtracts: bool) -> Callable[..., bool]:
    def holds(x: Any, other: Any, alpha: Any = None) -> bool:
        if alpha is None:
            return True
        operands = [operand_of(each) for each in (x, other)]
        if subtracts and any(result_dtype([each]) is torch.bool for each in operands):
            return False
        dtype, factor = result_dtype(operands), result_dtype([operand_of(alpha)])
        if torch.bool in (factor, dtype):
            return factor is dtype
        return dtype.is_floating_point or not factor.is_floating_point

    return holds


def _can_mix(start: Any, end: Any, weight: Any) -> bool:
    fits = not isinstance(weight, Expression) or not weight.ndim or weight.dtype is start.dtype
    return _is_float(start) and end.dtype is start.dtype and fits


def _can_contract(equation: Any, *operands: Any) -> bool:
    """Of three or more, torch may first multiply some elementwise, which promotes."""
    operands = tuple(operands[0]) if isinstance(operands[0], Sequence) else operands
    if len(operands) != 2 or operands[0].dtype is operands[1].dtype is not torch.bool:
        return True
    return not isinstance(equation, str) or not sums_products(equation, *operands)


def _has_index(x: Any, dim: Any, index: Any, **_: Any) -> bool:
    return not isinstance(index, Expression) or index.dtype in (torch.int32, torch.int64)


def _has_labels(x: Any, target: Any, *args: Any, **kwargs: Any) -> bool:
    are_labels = target.dtype is torch.int64 or (target.dtype is torch.uint8 and x.ndim <= 2)
    return _is_float(x) and (are_labels or _is_float(target))


_ANY_FLOAT = _of_dtypes("floats", 2, lambda dtypes: any(each.is_floating_point for each in dtypes))
_ONE_DTYPE = _of_dtypes("one dtype", 3, lambda dtypes: len(dtypes) == 1)
_ONE_FLOAT = _of_dtypes("floats of one dtype", 2, lambda x: len(x) == 1 and x.pop().is_floating_point)
_NOT_OF_BOOLS = _needs("numbers", lambda x, *_, **__: x.dtype is not torch.bool)
_NOT_OF_BOOLS_ON_A_CPU = _needs("numbers", lambda x: x.dtype is not torch.bool or x.device.type != "cpu")
_NO_BOOL_RESULT = _needs("numbers", _has_no_bool_result)
_NOT_IN_BOOLS = _needs("a dtype of numbers", lambda *_, dtype=None, **__: dtype is not torch.bool)
_SUBTRACTS = _needs("numbers, and an alpha of their kind", _takes_alpha(subtracts=True))
_ACTIVATIONS = ("gelu", "elu", "leaky_relu", "silu", "softplus", "log_sigmoid")

# Most calls of these have no keyword, and need no check then.
WITH_KEYWORDS: dict[str, Check] = {
    "add": _needs("an alpha of its operands' kind", _takes_alpha(subtracts=False)),
    **dict.fromkeys(("sub", "subtract", "rsub"), _SUBTRACTS),
    **dict.fromkeys(("cumsum", "cumprod"), _NOT_IN_BOOLS),
    "round": _ANY_FLOAT,
}
ALWAYS: dict[str, Check] = {
    **dict.fromkeys(("frac", "hypot", "logaddexp", "logcumsumexp", "nn.mse_loss"), _ANY_FLOAT),
    **dict.fromkeys((f"nn.{name}" for name in _ACTIVATIONS), _ANY_FLOAT),
    **dict.fromkeys(("cdist", "linalg_vecdot"), _ONE_FLOAT),
    **dict.fromkeys(("addmm", "addmv", "baddbmm", "nn.linear"), _ONE_DTYPE),
    **dict.fromkeys(("abs", "absolute", "__abs__", "trace"), _NOT_OF_BOOLS_ON_A_CPU),
    **dict.fromkeys(("argmax", "argmin", "topk", "kthvalue", "positive", "__pos__"), _NOT_OF_BOOLS),
    **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max", "pow", "__pow__"), _NO_BOOL_RESULT),
    **dict.fromkeys(("gather", "index_select"), _needs("int32 or int64 indices", _has_index)),
    **dict.fromkeys(("nn.nll_loss", "nn.cross_entropy"), _needs("floats and int64 labels", _has_labels)),
    "take_along_dim": _needs("int64 indices", lambda x, indices, dim=None: indices.dtype is torch.int64),
    "addcmul": _of_dtypes("numbers", 3, lambda dtypes: dtypes != {torch.bool}),
    "addcdiv": _needs(
        "floats to divide", lambda x, tensor1, tensor2, **_: _is_float(tensor1) or _is_float(tensor2)
    ),
    "einsum": _needs("numbers of one dtype", _can_contract),
    "lerp": _needs("floats of one dtype", _can_mix),
    "masked_fill": _needs("one number to fill with", lambda x, mask, value: not getattr(value, "ndim", 0)),
}
