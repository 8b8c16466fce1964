"""The reductions over i or j, by their names in KeOps."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lazyops._errors import ShapeError
from lazyops._graph import Node, Shape, leaves, reductions, statistics, views
from lazyops._graph.complexes.arithmetic import Parts
from lazyops._graph.elementwise import apply, cast, where
from lazyops.keops._operations.definition import Value, as_vector, constant, joined
from lazyops.keops._settings import asks_for_accuracy


class Reduction(NamedTuple):
    # None gives the formula's own values, with size 1 on the axes that they do not vary along.
    name: str | None
    # 0 runs over i, and 1 over j.
    axis: int
    # How many of the smallest terms are kept.
    k: int | None = None
    sums_in_float64: bool = False


class Domain(NamedTuple):
    """The pairs that a reduction visits."""

    reduction: Reduction
    # The sizes of the batch axes, of i and of j.
    shape: Shape
    kept: Node | None

    @property
    def axis(self) -> int:
        return len(self.shape) - 2 + self.reduction.axis

    def terms(self, value: Value, identity: float) -> Node:
        vector = as_vector(value)
        if self.reduction.sums_in_float64:
            vector = cast(vector, torch.float64)
        vector = views.broadcast_to(vector, (*self.shape, vector.shape[-1]))
        return vector if self.kept is None else where(self.kept, vector, constant(identity, vector))

    def require_terms(self, count: int) -> None:
        if self.shape[self.axis] < count:
            raise ShapeError(
                f"{self.reduction.name} over {'ij'[self.reduction.axis]} picks {count} of the terms, "
                f"but shape {self.shape} has {self.shape[self.axis]}"
            )


def _total(domain: Domain, value: Value) -> Node:
    if isinstance(value, Parts):
        return as_vector(value.each(functools.partial(_total, domain)))
    return reductions.total(domain.terms(value, 0), [domain.axis])


def _extreme(name: str, parts: slice, domain: Domain, value: Value) -> list[Node]:
    domain.require_terms(1)
    terms, axes = domain.terms(value, math.inf if name == "min" else -math.inf), [domain.axis]
    positions = reductions.position_of_extreme(f"arg{name}", terms, axes)
    return [reductions.extreme(name, terms, axes), positions][parts]


def _smallest(parts: slice, domain: Domain, value: Value) -> list[Node]:
    """Of shape (..., K) for a scalar formula, and else (..., K, D)."""
    count = domain.reduction.k
    assert count is not None
    domain.require_terms(count)
    terms = views.move(domain.terms(value, math.inf), domain.axis, -2)
    is_scalar = terms.shape[-1] == 1
    values, indices = reductions.topk(
        views.squeeze(terms, -1) if is_scalar else terms, count, -1 if is_scalar else -2, largest=False
    )
    if domain.kept is not None:  # as in KeOps, a row with too few terms ends in zeros
        is_missing = apply("eq", values, constant(math.inf, values))
        indices = where(is_missing, constant(0, indices), indices)
    return [values, indices][parts]


def _shift_and_sum(domain: Domain, exponent: Value, weights: Value | None = None) -> tuple[Node, Node]:
    """The largest exponent, which has no gradient, and the sum of weights * exp(exponent - that)."""
    terms, axis = domain.terms(exponent, -math.inf), domain.axis
    if not domain.shape[axis]:
        shift = leaves.filled((*terms.shape[:axis], *terms.shape[axis + 1 :]), 0, terms.dtype)
    else:
        shift = reductions.reduce("shift", terms, axis, terms.dtype)
        if weights is None:
            return shift, reductions.reduce("sumexp", terms, axis, terms.dtype)
    gaps = apply("rounded_sub", cast(as_vector(exponent), terms.dtype), views.unsqueeze(shift, axis))
    if domain.kept is not None:  # a pair that is left out may overflow, and turn its zero gradient into NaN
        gaps = where(domain.kept, gaps, constant(0, gaps))
    scaled = apply("exp", gaps)
    return shift, _total(domain, scaled if weights is None else apply("mul", scaled, as_vector(weights)))


def _log_sum_exp(domain: Domain, exponent: Value, weights: Value | None = None) -> list[Node]:
    if weights is None:
        return [statistics.logsumexp(domain.terms(exponent, -math.inf), [domain.axis])]
    shift, total = _shift_and_sum(domain, exponent, weights)
    return [apply("add", shift, apply("log", total))]


def _softmax_average(domain: Domain, exponent: Value, weights: Value) -> list[Node]:
    return [apply("div", _shift_and_sum(domain, exponent, weights)[1], _shift_and_sum(domain, exponent)[1])]


def _shifted_exponentials(domain: Domain, exponent: Value, weights: Value | None = None) -> list[Node]:
    return [joined(*_shift_and_sum(domain, exponent, weights))]


_VALUES, _INDICES, _BOTH = slice(1), slice(1, 2), slice(2)
_EXPONENTIAL: dict[str, Callable[..., list[Node]]] = {
    "LogSumExp": _log_sum_exp,
    "LogSumExpWeight": _log_sum_exp,
    "SumSoftMaxWeight": _softmax_average,
    "SoftMax": _softmax_average,
    "Max_SumShiftExp": _shifted_exponentials,
    "Max_SumShiftExpWeight": _shifted_exponentials,
}
_SMALLEST = {"KMin": _VALUES, "ArgKMin": _INDICES, "KMin_ArgKMin": _BOTH}
REDUCTIONS: dict[str, Callable[..., list[Node]]] = {
    "Sum": lambda domain, value: [_total(domain, value)],
    **_EXPONENTIAL,
    **{name: functools.partial(_smallest, parts) for name, parts in _SMALLEST.items()},
    "Min": functools.partial(_extreme, "min", _VALUES),
    "Max": functools.partial(_extreme, "max", _VALUES),
    "ArgMin": functools.partial(_extreme, "min", _INDICES),
    "ArgMax": functools.partial(_extreme, "max", _INDICES),
    "Min_ArgMin": functools.partial(_extreme, "min", _BOTH),
    "Max_ArgMax": functools.partial(_extreme, "max", _BOTH),
}


def checked(name: str, axis: int, k: Any, dims: Sequence[int], settings: Mapping[str, Any]) -> Reduction:
    """`dims` has the dimension of the formula, and of its weights if there are any."""
    if name not in REDUCTIONS:
        raise ValueError(f"there is no reduction {name!r}; the names are {', '.join(REDUCTIONS)}")
    if axis not in (0, 1):
        raise ValueError(f"axis must be 0, to reduce over i, or 1, to reduce over j, not {axis!r}")
    if len(dims) == 1 and REDUCTIONS[name] is _softmax_average:
        raise ValueError(f"{name} needs weights, as a second formula")
    if len(dims) == 2:
        if name not in _EXPONENTIAL:
            raise ValueError(f"{name} takes no second formula")
        if dims[0] not in (1, dims[1]) and dims[1] != 1:
            raise ShapeError(
                f"{name}: dimensions {dims[0]} of the formula and {dims[1]} of its weights differ"
            )
    if name in _SMALLEST and not (hasattr(k, "__index__") and operator.index(k) > 0):
        raise ValueError(f"{name} needs a positive integer K (opt_arg), not {k!r}")
    k = operator.index(k) if name in _SMALLEST else None
    is_sum = name == "Sum" or name in _EXPONENTIAL
    return Reduction(name, int(axis), k, asks_for_accuracy(settings) and is_sum)


def results(domain: Domain, values: Sequence[Value], dtype: torch.dtype) -> list[Node]:
    name = domain.reduction.name
    nodes = list(map(as_vector, values)) if name is None else REDUCTIONS[name](domain, *values)
    return [cast(node, dtype) if node.dtype.is_floating_point else node for node in nodes]
