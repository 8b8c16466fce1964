"""Kinds of operation that a fused function treats apart: those that alias, and those best left to torch."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyops._compat import torch_internals
from lazyops._frontends.fuse import layers, memory
from lazyops._frontends.fuse.deferred import Deferred, layout_from_root, root_of, tensors_in
from lazyops._frontends.fuse.values import SIZE_FLOOR, SIZE_RATIO, Values
from lazyops._frontends.fuse.writes import is_basic
from lazyops._frontends.torch_functions import binning, decomposing
from lazyops._graph import Shape
from lazyops._graph.derived import Strides

# These read nothing but the shape, the dtype or the device.
METADATA = {
    "shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "dtype", "itemsize",
    "element_size", "nbytes", "is_floating_point", "is_complex", "is_signed", "result_type", "device",
    "get_device", "is_cuda", "is_cpu", "is_mps", "is_meta", "is_xpu", "requires_grad", "__hash__", "layout",
    "is_sparse", "is_nested", "is_quantized", "is_mkldnn", "is_sparse_csr", "names", "is_same_size", "stride",
    "is_contiguous", "promote_types",
}  # fmt: skip
# The most common of them, which are read without an operator.
FIELDS = {"shape", "size", "ndim", "dim", "dtype", "device"}
# A view that torch takes of a real tensor costs nothing. Those that repeat elements are formulas even so,
# or else their gradient would have their whole shape.
_PLAIN_VIEWS = {
    "permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "T", "mT", "t", "diagonal",
    "detach", "unsqueeze", "squeeze", "reshape", "view", "flatten", "unflatten", "ravel", "view_as",
    "reshape_as", "narrow", "select", "unbind", "split", "chunk", "positive", "__pos__", "real", "imag",
    "conj", "adjoint", "H", "mH", "view_as_real", "view_as_complex",
}  # fmt: skip
MAY_ONLY_VIEW = _PLAIN_VIEWS | {"contiguous", "__getitem__"}
VIEWS_OF_EACH = {"broadcast_tensors", "meshgrid"}
VIEWS = _PLAIN_VIEWS | VIEWS_OF_EACH | {"expand", "expand_as", "broadcast_to", "unfold"}
# These change the shape of a tensor in place.
RESHAPING = {f"{name}_" for name in (*_PLAIN_VIEWS, "as_strided", "resize", "resize_as", "set")} | {"data="}
# A formula has these too, with another meaning.
OF_OBJECTS = {"__repr__", "__format__", "__dir__", "__reduce_ex__", "__deepcopy__", "__bool__", "__array__"}
# The other operators turn an array away before a fused function sees them.
LEAVING_ARRAYS_TO_NUMPY = {"pow", "__pow__", "__floordiv__", "__rtruediv__"}
RESPELLED = {"data", "cpu", "cuda", "as_tensor", "type", "new", "new_empty", "new_tensor"}
EXPONENTIALS = {"matrix_exp", "linalg_matrix_exp", "lazyops._linalg.exponential_derivatives.matrix_exp"}
# These copy where the strides allow no view.
_RESHAPES = {"reshape", "reshape_as", "flatten", "ravel"}
COPIES = {"clone", "contiguous"}
_RESOLVING = {"resolve_conj": "is_conj", "resolve_neg": "is_neg"}
JOINS = {"cat", "concat", "concatenate", "stack"}
# These are left to torch, unless their operand is a large formula, as a mask or a bias on pairs is.
OF_MASKS = {"nn.pad", "nn.embedding", "scatter", "index_fill", "index_put", "masked_scatter"}
# These too, unless it is pairwise.
_ORDERING = {
    "histc", "histogram", "bincount", "bucketize", "searchsorted", "median", "nanmedian", "quantile",
    "nanquantile", "sort", "argsort",
}  # fmt: skip
# Each of these has a rule of its own for when torch is better.
_SIZED_UP = {
    "__getitem__",
    "to",
    "masked_select",
    "pdist",
    "combinations",
    "norm",
    "linalg_norm",
    "linalg_vector_norm",
}
# Other spellings of `F.linear`, with the place of their input. The weight comes next.
_LAYERS = {"matmul": 0, "__matmul__": 0, "mm": 0, "addmm": 1}
# These return their operand itself if there is nothing to convert.
CONVERSIONS = {"to", "type_as", *decomposing.CONVERSIONS}
# torch refuses some dtypes or keywords for these, though a formula could be made. Their miniatures tell.
# Other miniatures may fail for their sizes alone.
_CHOOSY = {
    "add", "sub", "subtract", "rsub", "addcmul", "addcdiv", "lerp", "pow", "__pow__", "hypot", "logaddexp",
    "frac", "round", "clamp", "clip", "clamp_min", "clamp_max", "masked_fill", "argmax", "argmin", "topk",
    "kthvalue", "cumsum", "cumprod", "logcumsumexp", "gather", "index_select", "take_along_dim", "contiguous",
    "cdist", "einsum", "linalg_vecdot", "addmm", "addmv", "baddbmm", "nn.linear", "nn.gelu", "nn.elu",
    "nn.leaky_relu", "nn.silu", "nn.softplus", "nn.log_sigmoid", "nn.mse_loss", "nn.nll_loss",
    "nn.cross_entropy", "nn.binary_cross_entropy_with_logits", "nn.kl_div", "pairwise_distance",
    *CONVERSIONS,
}  # fmt: skip
_CHOOSY_ON_A_CPU = {"abs", "absolute", "__abs__", "trace", "nansum", "mv", "matmul", "__matmul__"}

# A TypeError from one of these is lost, as torch takes it to mean that Python should try the other operand.
OPERATORS = {
    spelling
    for name in (
        "add", "sub", "mul", "div", "truediv", "floordiv", "floor_divide", "mod", "remainder", "pow",
        "matmul", "and", "or", "xor", "bitwise_and", "bitwise_or", "bitwise_xor", "lshift", "rshift", "eq",
        "ne", "lt", "le", "gt", "ge",
    )
    for spelling in (name, f"{name}_", f"__{name}__", f"__r{name}__", f"__i{name}__")
}  # fmt: skip

MAX_JOINED_PIECES = 8
MAX_REPEATED_VIEWS = 64


def respelled(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Sequence[Any]] | None:
    """For a call on a formula, an equal one that does not need its elements, to take the same keywords."""
    value, *rest = args
    if name == "data":
        return Tensor.detach, args
    if name in ("cpu", "cuda") and not rest and "device" not in kwargs:
        return Tensor.to, (value, name)
    if (name == "as_tensor" and not rest) or (name == "type" and rest and isinstance(rest[0], torch.dtype)):
        return Tensor.to, args
    if name in ("new", "new_empty", "new_tensor"):
        return getattr(Tensor, name), (torch.empty(0, dtype=value.dtype, device=value.device), *rest)
    return None


def is_choosy(name: str, operands: Sequence[Tensor]) -> bool:
    return name in _CHOOSY or (name in _CHOOSY_ON_A_CPU and operands[0].is_cpu)


def returns_operand(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """For those that copy only if they must."""
    if name == "contiguous":
        return bool(args[0].is_contiguous(*args[1:], **kwargs))
    if name in _RESOLVING:
        return not getattr(layout_from_root(args[0]), _RESOLVING[name])()
    return name == "conj_physical" and not args[0].is_complex()


def gives_view(name: str, args: Sequence[Any], shape: Sequence[int]) -> bool:
    if name in _RESHAPES:
        return _reshapes_in_place(args[0].shape, args[0].stride(), tuple(shape), name == "ravel")
    if name == "einsum" and len(operands := tensors_in(args)) == 1 and isinstance(args[0], str):
        labels, arrow, _ = args[0].replace(" ", "").partition("->")
        repeats = len(letters := labels.replace(".", "")) - len(set(letters))
        return len(shape) == operands[0].ndim - repeats and bool(arrow or not repeats)  # nothing is summed
    return may_view(name, args)


@functools.lru_cache(maxsize=1024)
def _reshapes_in_place(old: Shape, strides: Strides, new: Shape, must_be_contiguous: bool) -> bool:
    if (like := torch.empty_strided(old, strides, device="meta")).is_contiguous():
        return True
    try:
        like.view(new)
    except RuntimeError:
        return False
    return not must_be_contiguous


def may_view(name: str, args: Sequence[Any]) -> bool:
    return name in VIEWS or (name == "__getitem__" and is_basic(args[1]))


def only_views(name: str, args: Sequence[Any]) -> bool:
    """Whether it only looks at a real tensor anew."""
    if not args or not isinstance(args[0], Tensor) or isinstance(args[0], Deferred):
        return False
    return name in MAY_ONLY_VIEW and (name != "__getitem__" or is_basic(args[1]))


def is_scatter_of_pairs(args: Sequence[Any], kwargs: Mapping[str, Any], values: Values) -> bool:
    """Into a table that may be stored."""
    table, *others = tensors_in((args, kwargs))
    return values.has_pairs(others) and not values.has_pairs(table) and not values.is_bulky(table)


def _selects_from_little(args: Sequence[Any], values: Values) -> bool:
    """A stored mask counts as a large input, but the source and the positions take far more bytes."""
    masks = [x for x in tensors_in(args[1:]) if x.dtype is torch.bool and x.ndim > 1]
    is_beyond = any(x.numel() * x.ndim * 8 > memory.spare_bytes(x.device) for x in masks)
    is_formula = isinstance(args[0], Deferred) and isinstance(root_of(args[0]), Deferred)
    return not (values.has_pairs(args) or values.is_bulky(args[0]) or (is_beyond and is_formula))


def _makes_features(x: Any, weight: Any, values: Values) -> bool:
    """By a module's own weight. A function that is given it may yet become one program, and skip its body."""
    if values.is_pure or not isinstance(x, Tensor) or type(weight) not in (Tensor, torch.nn.Parameter):
        return False
    owner = weight if (base := torch_internals.base_of(weight)) is None else base
    if weight.ndim != 2 or not isinstance(owner, torch.nn.Parameter):
        return False
    is_given = any(each is owner for each in tensors_in(values.arguments))
    outputs = x.shape[:-1].numel() * weight.shape[1]
    return not is_given and layers.is_of_own_order(x, weight, outputs) and values.is_features(x)


@functools.lru_cache(maxsize=4096)
def may_be_better_in_torch(name: str) -> bool:
    is_scatter = name.removesuffix("_") in (*binning.SCATTERS, *OF_MASKS)
    return is_scatter or any(name in names for names in (_LAYERS, JOINS, _ORDERING, _SIZED_UP))


def is_better_in_torch(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], values: Values) -> bool:
    if not may_be_better_in_torch(name):
        return False
    has_pairs = values.has_pairs
    if name in _LAYERS:
        factors = args[_LAYERS[name] :]
        return len(factors) == 2 and _makes_features(factors[0], factors[1], values)
    if name in JOINS:
        pieces = tensors_in((args, kwargs))
        is_lazy = len(pieces) <= MAX_JOINED_PIECES and any(isinstance(piece, Deferred) for piece in pieces)
        return not is_lazy and not has_pairs(pieces)
    if name == "__getitem__":
        has_mask = any(each.dtype in (torch.bool, torch.uint8) for each in tensors_in(args[1]))
        return has_mask and _selects_from_little(args, values)
    if name == "to":
        return not args[0].ndim
    if name == "nn.embedding" and isinstance(labels := args[0], Deferred) and labels.numel() > SIZE_FLOOR:
        # A bias by relative position has a short row for each pair, and a token has a long one.
        is_bias = labels.ndim > 1 and min(labels.shape[-2:]) > max(args[1].shape[-1:], default=0)
        return not is_bias and not has_pairs(labels)
    if name in _ORDERING:
        return not has_pairs((args, kwargs)) and not any(map(values.is_bulky, tensors_in((args, kwargs))))
    if name.removesuffix("_") in (*binning.SCATTERS, *OF_MASKS) and has_pairs(
        (args, kwargs), values.features
    ):
        return False
    if name in OF_MASKS:
        return not any(map(values.is_large_formula, tensors_in((args, kwargs))[:1]))
    if name.removesuffix("_") in binning.SCATTERS:
        return not any(values.is_bulky(x) and x.numel() > values.features for x in tensors_in((args, kwargs)))
    if name == "masked_select":
        return _selects_from_little(tensors_in((args, kwargs)), values)
    if name in ("pdist", "combinations"):
        pairs = len(points) ** 2 if (points := tensors_in((args, kwargs))[0]).ndim else 0
        return pairs <= max(SIZE_FLOOR, SIZE_RATIO * values.largest_input())
    if name in ("norm", "linalg_norm", "linalg_vector_norm"):  # a count, to which torch gives no gradient
        order = args[1] if args[1:] else kwargs.get("p", kwargs.get("ord"))
        return isinstance(order, int | float) and not order and not has_pairs((args, kwargs))
    return False
