"""The operators that torch's decompositions end in, where no method or function of ours has their name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazyops._codegen.vocabulary import SHORT_AXIS
from lazyops._errors import ShapeError, Unsupported
from lazyops._frontends import in_strips
from lazyops._frontends.torch_functions.contractions import REDUCING
from lazyops._frontends.torch_functions.general import LAZY, Lazy, broadcast_tensors
from lazyops._frontends.torch_functions.neural import above, pad, reduced_loss
from lazyops._gradients import transposes
from lazyops._graph import elementwise, leaves

# By the number that an operator has for it.
_REDUCTIONS = ("none", "mean", "sum")
# torch bounds the slope of a cross-entropy by its reciprocal.
_LEAST_VARIANCE = 1e-12
# From so many times a matrix's elements on, its right sides are multiplied by its inverse.
_RIGHT_SIDES = 16


def _same(x: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    return x


def _converted(x: Lazy, dtype: torch.dtype | None = None, device: Any = None, **layout: Any) -> Lazy:
    if layout.get("layout") not in (None, torch.strided):
        raise Unsupported("it changes the layout")
    return x.to(dtype=dtype, device=device)


def _slice(x: Lazy, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Lazy:
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


def _index(x: Lazy, indices: Sequence[Lazy]) -> Lazy:
    return x[(*(slice(None) if each is None else each for each in indices), ...)]


def _copy(target: Lazy, source: Any, non_blocking: bool = False) -> Lazy:
    if isinstance(source, int | float):
        return target.masked_fill(True, source)
    return source.to(target.dtype).expand(target.shape)


def _addbmm(x: Lazy, first: Lazy, second: Lazy, **factors: float) -> Lazy:
    return REDUCING["addmm"](x, first.transpose(0, 1).flatten(1), second.flatten(0, 1), **factors)


def _diagonal_scatter(x: Lazy, source: Lazy, *place: int) -> Lazy:
    diagonal = x.diagonal(*place)
    if diagonal.shape != source.shape:
        raise ShapeError(
            f"diagonal_scatter: a diagonal of {tuple(diagonal.shape)} cannot take {tuple(source.shape)}"
        )
    return (
        x._wrap(transposes.padded(diagonal._node, source.to(x.dtype)._node, x._node)) if source.numel() else x
    )


def _circular_pad(x: Lazy, widths: Sequence[int]) -> Lazy:
    for dim, before, after in zip(range(-1, -x.ndim - 1, -1), widths[::2], widths[1::2], strict=False):
        size = x.size(dim)
        if not 0 <= min(before, after) <= max(before, after) <= size:
            raise Unsupported("it is lazy for widths from 0 to the length")
        x = LAZY["cat"]([x.narrow(dim, size - before, before), x, x.narrow(dim, 0, after)], dim)
    return x


def _bilinear(first: Lazy, second: Lazy, weight: Lazy, bias: Lazy = None) -> Lazy:
    if first.shape[:-1] != second.shape[:-1]:
        raise ShapeError(
            f"bilinear: shapes {tuple(first.shape)} and {tuple(second.shape)} differ in their rows"
        )
    product = REDUCING["einsum"]("...i,oij,...j->...o", first, weight, second)
    return product if bias is None else product + bias


def _signbit(x: Lazy) -> Lazy:
    if not x.dtype.is_floating_point:
        return x < 0
    return x._wrap(elementwise.apply("copysign", 1.0, elementwise.detached(x._node))) < 0


def _elu(x: Lazy, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Lazy:
    is_linear = above(x)
    return scale * x.where(is_linear, alpha * (x.masked_fill(is_linear, 0) * input_scale).expm1())


def _rrelu(
    x: Lazy, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *generator: Any
) -> Lazy:
    if training:
        raise Unsupported("its random numbers are not lazy")
    return x.where(above(x), x * ((lower + upper) / 2))


def _hardtanh(x: Lazy, min_val: float = -1, max_val: float = 1) -> Lazy:
    return x.masked_fill(x <= min_val, min_val).masked_fill(x >= max_val, max_val)


def _binary_cross_entropy(x: Lazy, target: Lazy, weight: Lazy = None, reduction: int = 1) -> Lazy:
    """Its slope is finite at 0 and 1, which a saturated sigmoid gives."""
    fixed = x.detach()
    is_inner = fixed * (1 - fixed) > _LEAST_VARIANCE
    inner = x.where(is_inner, fixed)
    losses = (target - 1) * (-inner).log1p().clamp(min=-100) - target * inner.log().clamp(min=-100)
    losses = losses + ((x - fixed) * (fixed - target.detach()) / _LEAST_VARIANCE).masked_fill(is_inner, 0)
    return reduced_loss(losses if weight is None else losses * weight, _REDUCTIONS[reduction])


def _solve_triangular(
    a: Lazy, b: Lazy, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Lazy:
    """A few small matrices that serve many right sides, as in a Gaussian mixture, are inverted once."""
    is_small = a.ndim > 1 and b.ndim > 1 and 0 < a.size(-1) == a.size(-2) == b.size(-2) <= SHORT_AXIS
    is_plain = left and a.dtype == b.dtype and a.dtype in (torch.float32, torch.float64)
    if not (is_small and is_plain and b.numel() > _RIGHT_SIDES * a.numel()) or a.device.type == "mps":
        raise Unsupported("it is lazy for small real matrices with many right sides")
    row, column = (a._wrap(leaves.positions(a.size(-1), axis, 2)) for axis in (0, 1))
    # In float64, or its error would grow with the square of the condition number.
    given = a.double()._node, (row == column).double().expand(a.shape)._node
    settings = {"upper": upper, "unitriangular": unitriangular}
    (inverse,) = in_strips.call("linalg_solve_triangular", "default", *given, **settings)
    terms = a._wrap(inverse).to(a.dtype)[..., None] * b[..., None, :, :]
    return terms.where((row <= column if upper else row >= column)[..., None], 0).sum(-2, lazy=True)


SPELLINGS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clone", "alias", "lift_fresh"), _same),
    **dict.fromkeys(("view", "_unsafe_view", "_reshape_alias"), lambda x, size, *_: x.reshape(size)),
    **dict.fromkeys(("index", "_unsafe_index"), _index),
    **dict.fromkeys(("copy", "fill"), _copy),
    "zero": lambda x: _copy(x, 0),
    "_to_copy": _converted,
    "slice": _slice,
    "expand": lambda x, size, implicit=False: x.expand(size),
    "_softmax": lambda x, dim, widens: x.softmax(dim, torch.float32 if widens else None),
    "_log_softmax": lambda x, dim, widens: x.log_softmax(dim, torch.float32 if widens else None),
    "signbit": _signbit,
    "linalg_solve_triangular": _solve_triangular,
    "addbmm": _addbmm,
    "rrelu": _rrelu,
    "bilinear": _bilinear,
    "constant_pad_nd": lambda x, widths, value=0: pad(x, widths, value=value),
    "_pad_circular": _circular_pad,
    "diagonal_scatter": _diagonal_scatter,
    "broadcast_tensors": lambda tensors: list(broadcast_tensors(*tensors)),
    "_is_all_true": lambda x: x.all(lazy=True),
    "_is_any_true": lambda x: x.any(lazy=True),
    "equal": lambda x, other: x.shape == other.shape and bool((x == other).all()),
    # The decompositions of these have other slopes than torch's kernels, at their kinks or far out.
    "binary_cross_entropy": _binary_cross_entropy,
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: (_hardtanh(x, -3, 3) + 3) / 6,
    "hardswish": lambda x: x * (_hardtanh(x, -3, 3) + 3) / 6,
}
# So have these, which therefore run in torch.
UNLIKE_THEIR_DECOMPOSITIONS = {"special_log_ndtr", "special_xlog1py"}
# Those that torch lacks, in its own functions.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "allclose": lambda *args, **kwargs: bool(torch.isclose(*args, **kwargs).all()),
}
# The functions of ours that take an operator's arguments under another name.
RENAMED = {
    "where": "torch.where",
    "split_with_sizes": "split",
    **{name: f"nn.{name}" for name in ("gelu", "silu", "softplus", "leaky_relu", "log_sigmoid", "linear")},
}
