"""Whether a fused call agrees with the plain one, up to rounding and the order of ties."""

import functools
import re

import torch
from torch.utils._pytree import tree_flatten

from lazyops import DTypeError, ShapeError, UnsupportedOperationError
from tests.op_db import running
from tests.op_db.running import is_dense

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# Their results are memory that nothing has written.
UNINITIALISED = {
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "resize_",
    "resize_as_",
}  # fmt: skip
# On pairs, their numbers are not torch's. `test_random_numbers.py` has their distributions.
RANDOM = {
    "rand_like", "randn_like", "bernoulli", "normal", "uniform", "exponential", "multinomial",
    "randint_like", "nn.functional.dropout",
}  # fmt: skip
# torch does not say which of equal elements they pick.
PICKING = {"topk", "kthvalue"}


class Differs(Exception):
    """Its first argument is the kind of difference."""


def _strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def _same_form(what, actual, expected):
    if type(actual) is not type(expected):
        raise Differs(f"{what} type", type(actual), type(expected))
    for name in ("shape", "dtype", "layout", "requires_grad") if isinstance(expected, torch.Tensor) else ():
        if getattr(actual, name) != getattr(expected, name):
            raise Differs(f"{what} {name}", getattr(actual, name), getattr(expected, name))


def _same_strides(what, actual, expected):
    if not isinstance(expected, torch.Tensor) or not is_dense(expected) or not expected.numel():
        return None
    if _strides(actual) == _strides(expected):
        return None
    if what == "gradients" and _is_compact(actual) and not _is_compact(expected):
        return "the strides of a gradient that torch leaves as a view with gaps or repeats, and fuse compact"
    raise Differs(f"{what} strides", actual.stride(), expected.stride())


def _is_compact(tensor):
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def _numbers(value):
    tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None).detach()
    tensor = tensor if is_dense(tensor) else tensor.to_dense()
    tensor = tensor.squeeze() if tensor.ndim > 64 else tensor  # torch reduces no more
    tensor = tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _unequal(a, b):
    return (a != b) & ~(a.isnan() & b.isnan())


def _slack(what, values, tolerance):
    """Of each element and of a typical one, since a sum may cancel. In a gradient all may, from about 1."""
    sizes = values.abs().nan_to_num(0, 0, 0)
    return tolerance * (sizes + sizes.median()) + min(tolerance, 1e-5) * (what == "gradients")


def _same_values(what, actual, expected, exact, tolerance, counts_all):
    """`exact` gives the value in float64. What is about as near to that as torch's differs by rounding."""
    if not isinstance(expected, torch.Tensor | float | complex):
        if str(actual) != str(expected):
            raise Differs(f"{what} values", actual, expected)
        return
    actual, expected = _numbers(actual), _numbers(expected)
    if expected.is_meta:
        return
    wrong = _unequal(actual, expected) & (expected.isfinite() | counts_all)
    if wrong.any() and expected.is_floating_point():
        tolerance = max(tolerance, TOLERANCE.get(expected.dtype, 0))
        actual, expected = actual.double(), expected.double()
        wrong &= ~((actual - expected).abs() <= _slack(what, expected, tolerance))
        if wrong.any() and (truth := exact()) is not None and (truth := _numbers(truth)).shape == wrong.shape:
            torchs = (expected - truth).abs().nan_to_num(0, 0, 0).max()
            wrong &= _unequal(actual, truth) & ~(
                (actual - truth).abs() <= _slack(what, truth, tolerance) + 2 * torchs
            )
    if wrong.any():
        raise Differs(
            f"{what} values", actual[wrong][:4].tolist(), expected[wrong][:4].tolist(), int(wrong.sum())
        )


def _same_error(what, actual, expected, kind):
    if isinstance(expected, Exception) and not isinstance(actual, Exception):
        raise Differs(f"{what} accepted", repr(expected)[:200])
    if isinstance(actual, Exception) and not isinstance(expected, Exception):
        raise Differs(f"{what} raised", repr(actual)[:300])
    if not isinstance(actual, kind):
        raise Differs(f"{what} error class", repr(actual)[:200], repr(expected)[:200])
    if re.search("Deferred|Expression|Viewable|Reducible|Scannable", str(actual)):
        raise Differs(f"{what} message", str(actual)[:200])


def _picks_other_ties(call, fused, plain):
    """Whether the indices differ, though they are distinct and point to the same values."""
    if call.op.name not in PICKING or torch.equal(fused.results.indices, plain.results.indices):
        return False
    (source, _, *rest), keywords = call.arguments
    dim, (values, indices) = rest[0] if rest else keywords.get("dim", -1), fused.results
    if indices.ndim < source.ndim:
        values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
    is_distinct = (indices.sort(dim).values.diff(dim=dim) != 0).all()
    return bool(is_distinct) and torch.equal(source.gather(dim, indices), values)


def _sorts_ties_otherwise(call, fused, plain):
    """torch's sort of a long vector is stable only on request."""
    if call.op.name not in ("sort", "argsort") or call.arguments[1].get("stable"):
        return False
    source = call.arguments[0][0]
    ours, torchs = (running.tensors_in(each.results)[-1] for each in (fused, plain))
    if source.ndim != 1 or torch.equal(ours, torchs):
        return False
    return torch.equal(ours.sort().values, torchs.sort().values) and torch.equal(source[ours], source[torchs])


def _has_equal_bounds(call):
    """Which of them gets the gradient is a tie. In torch neither does."""
    bounds = [x for x in call.arguments[0][1:] if isinstance(x, torch.Tensor)]
    return call.op.name == "clamp" and len(bounds) == 2 and bool((bounds[0] == bounds[1]).any())


def _error_of(outcome):
    return outcome.error or (outcome.gradients if isinstance(outcome.gradients, Exception) else None)


def _exclusion(call, fused, plain):
    """Why there is nothing to compare with, if so."""
    ours, torchs = _error_of(fused), _error_of(plain)
    if ours is None and isinstance(torchs, RuntimeError):
        if re.search("not implemented for '(Half|BFloat16)'", str(torchs)):
            return "torch has no kernel for a half on the CPU, where fuse gives the value"
        is_integral = re.search("not implemented for '(Bool|Long)'", str(torchs))
        if is_integral and call.feed == "pairwise" and re.search("pad|unfold|index_reduce", call.op.name):
            return "torch has no kernel for a bool or an integer, where a pairwise value gives the result"
        if re.search("derivative for .* is not implemented", str(torchs)):
            return "torch has no derivative, where fuse gives one"
    can_be_laid_out = ours is None and torchs and call.layout != "as given" and "view" not in call.op.name
    if can_be_laid_out and not _error_of(running.outcome(call._replace(layout="as given"), fused=False)):
        return "torch's kernel fails on these strides alone, where fuse gives the value"
    # torch takes some odd arguments, such as a condition of bytes, which the compiler does not.
    refusals = (ShapeError, DTypeError) if call.source.startswith("spoilt") else ()
    is_refused = isinstance(fused.error, (UnsupportedOperationError, *refusals))
    if call.feed == "pairwise" and plain.error is None and is_refused:
        return "it would store a pairwise value, which lazyops promises to refuse"
    if call.op.name == "take_along_dim" and torchs is None and isinstance(ours, IndexError):
        return "torch wraps an index that is out of range, where lazyops promises an error"
    return None


def check(call):
    """Raises `Differs`, or returns None, or the reason why the call does not count."""
    plain, fused = running.outcome(call, fused=False), running.outcome(call, fused=True)
    if reason := _exclusion(call, fused, plain):
        return reason
    if plain.error is not None or fused.error is not None:
        # Where torch cannot be asked, a mistake beyond its own list of them need only be an error.
        is_ours = call.feed == "pairwise" and call.source.startswith("spoilt")
        return _same_error("call", fused.error, plain.error, Exception if is_ours else type(plain.error))
    if _sorts_ties_otherwise(call, fused, plain):
        return "torch does not say in which order it sorts equal elements"
    exact = functools.cache(lambda: running.outcome(call, fused=False, widened=True))
    tolerance = max((TOLERANCE.get(x.dtype, 0) for x in running.tensors_in(call.arguments)), default=0)

    is_random = call.feed == "pairwise" and (call.op.name in RANDOM or call.arguments[1].get("dropout_p"))
    left_out = []

    def compare(part, actual, expected):
        (actual, shape), (expected, expected_shape) = tree_flatten(actual), tree_flatten(expected)
        if shape != expected_shape:
            raise Differs(f"{part} structure", shape, expected_shape)
        for k, pair in enumerate(zip(actual, expected, strict=True)):
            _same_form(part, *pair)
            left_out.append(_same_strides(part, *pair))
            if call.op.name not in UNINITIALISED and not is_random:
                truth = lambda k=k: next(iter(tree_flatten(getattr(exact(), part))[0][k:]), None)  # noqa: E731
                # Outside a function's domain a gradient means nothing, and the longer lists go there.
                counts_all = part != "gradients" or not call.source.startswith("reference")
                _same_values(part, *pair, truth, tolerance, counts_all)

    if _picks_other_ties(call, fused, plain):
        values = (each.results.values for each in (fused, plain))
        is_sorted = all(call.arguments[0][4:])
        return compare(
            "results", *(x if is_sorted else x.sort(call.arguments[0][2]).values.contiguous() for x in values)
        )
    compare("results", fused.results, plain.results)
    compare("operands", fused.operands, plain.operands)
    if fused.aliases != plain.aliases:
        raise Differs("aliases", fused.aliases, plain.aliases)
    if isinstance(plain.gradients, Exception) or isinstance(fused.gradients, Exception):
        return _same_error("backward", fused.gradients, plain.gradients, type(plain.gradients))
    is_count = call.feed == "pairwise" and "norm" in call.op.name and plain.gradients == (None,)
    if is_count and fused.gradients[0] is not None and not fused.gradients[0].any():
        return "torch leaves the gradient of a 0-norm undefined, for which that of a pairwise value is zeros"
    if call.op.name.endswith("prod") and plain.gradients and (call.arguments[0][0] == 0).any():
        compare("gradients", *([x.contiguous() for x in each.gradients] for each in (fused, plain)))
        if list(map(_strides, fused.gradients)) == list(map(_strides, plain.gradients)):
            return None
        return "the strides of torch's gradient depend on the data, where a product has a zero"
    if not _has_equal_bounds(call):
        compare("gradients", fused.gradients, plain.gradients)
    return next(filter(None, left_out), None)
