"""Comparison with dense float64 torch, to the accuracy that lazyops promises."""

import re

import torch

from lazyops import LazyTensor

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def widened(value):
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def evaluated(value):
    return value.materialize() if isinstance(value, LazyTensor) else value


def assert_same(actual, expected):
    """Equal in shape, dtype and every element, with NaN equal to NaN."""
    torch.testing.assert_close(evaluated(actual), expected, rtol=0, atol=0, equal_nan=True)


def assert_accurate(actual, exact, dtype, scale=None):
    """The error in norm is within the dtype's tolerance of `scale`, by default the result itself."""
    actual = evaluated(actual)
    assert (actual.dtype, actual.shape, actual.device) == (dtype, exact.shape, exact.device)
    if not dtype.is_floating_point:
        assert_same(actual, exact)
        return
    rounded = exact.to(dtype)
    finite = rounded.isfinite()
    assert_same(actual[~finite], rounded[~finite])
    error = (actual.double() - exact)[finite].norm()
    assert error <= TOLERANCE[dtype] * (exact if scale is None else scale)[finite].double().norm()


def check(formula, *tensors, dense=None, scale=None):
    """Run a formula on lazy tensors, and `dense`, by default the same function, on float64 ones."""
    dense = dense or formula
    wide = [widened(tensor) for tensor in tensors]
    actual = formula(*map(LazyTensor, tensors))
    assert_accurate(actual, dense(*wide), dense(*tensors).dtype, scale and scale(*wide))


def kernels(expression):
    """The kinds of kernel that `explain()` reports, in order."""
    return re.findall(r"^  ([a-z]+)[_\d]* ->", expression.explain(), re.MULTILINE)
