"""The casts that `torch.autocast` puts before an operation, so that fused code gives the same dtypes."""

from __future__ import annotations

from typing import Any

import torch

from lazyops._codegen.vocabulary import dtypes
from lazyops._compat.torch_internals import autocasts
from lazyops._frontends.fuse.deferred import mapped
from lazyops._graph.expression import Expression

_TO_HALF = {
    "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "linalg_vecdot", "einsum",
    "inner", "nn.linear", "nn.scaled_dot_product_attention",
}  # fmt: skip
_TO_FLOAT32 = {
    "prod",
    "cdist",
    "nn.mse_loss",
    "nn.l1_loss",
    "nn.nll_loss",
    "nn.cross_entropy",
    "nn.binary_cross_entropy_with_logits",
    "nn.kl_div",
}
_TO_FLOAT32_ON_GPU = {
    "acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p",
    "reciprocal", "__rtruediv__", "rsqrt", "pow", "__pow__", "__rpow__", "square", "sum", "cumsum", "cumprod",
    "dist", "norm", "linalg_norm", "linalg_vector_norm", "logsumexp", "softmax", "log_softmax",
    "cosine_similarity", "pairwise_distance", "nn.softmax", "nn.softmin", "nn.log_softmax", "nn.softplus",
    "nn.normalize", "pdist",
}  # fmt: skip
_TO_WIDEST_ON_GPU = {"scatter_add", "index_put"}
_CPU = (_TO_HALF, _TO_FLOAT32 | {"trace", "quantile", "nanquantile", "polar", "view_as_complex"})
_GPU = (_TO_HALF | {"mv", "addmv"}, _TO_FLOAT32 | _TO_FLOAT32_ON_GPU)
_CONVERTED = (torch.float32, *dtypes.HALVES)
# No other operation is touched, on any device.
NAMES = _TO_WIDEST_ON_GPU.union(*_CPU, *_GPU)


def _multiplies_matrices(name: str, args: Any, device_type: str) -> bool:
    """Autocast reaches these two only through the matrix products that torch makes of them."""
    if name == "inner":
        return all(operand.ndim for operand in args) and any(operand.ndim > 1 for operand in args)
    if name == "einsum" and device_type == "cpu" and isinstance(args[0], str):
        inputs, _, output = args[0].partition("->")
        labels = (label for term in inputs.split(",") for label in set(term))
        summed = [label for label in labels if label.isalpha() and label not in output]
        return len(summed) > len(set(summed))
    return True


def dtype_for(name: str, args: Any, device_type: str) -> torch.dtype | None:
    """What the operation's floats become, but for float64. None if they stay as they are."""
    if not autocasts(device_type):
        return None
    to_half, to_float32 = _CPU if device_type == "cpu" else _GPU
    if name in to_half and _multiplies_matrices(name, args, device_type):
        return torch.get_autocast_dtype(device_type)
    is_mixed = device_type != "cpu" and name in _TO_WIDEST_ON_GPU
    is_mixed = is_mixed and any(getattr(each, "dtype", None) is torch.float32 for each in args)
    return torch.float32 if name in to_float32 or is_mixed else None


def converted(name: str, arguments: Any) -> Any:
    by_device: dict[torch.device, torch.dtype | None] = {}

    def convert(value: Expression) -> Expression:
        if value.dtype not in _CONVERTED:
            return value
        if (device := value.device) not in by_device:
            by_device[device] = dtype_for(name, arguments[0], device.type)
        dtype = by_device[device]
        return value.to(dtype) if dtype else value

    return mapped(arguments, Expression, convert)
