"""A call of a reduction or a solve: its arguments are checked, and its results take the caller's form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from lazyops._arguments import require_number
from lazyops._compat import torch_internals
from lazyops._compat.numpy_inputs import python_number
from lazyops._compat.torch_modes import untraced
from lazyops._errors import ShapeError
from lazyops._graph import Shape
from lazyops.keops import _warping
from lazyops.keops._arrays import REAL_DTYPES, Arrays, dtype_name, tensor_of
from lazyops.keops._evaluation import Data, pairs_of, reduced
from lazyops.keops._reductions import Reduction
from lazyops.keops._terms import CATEGORY_NAMES, PARAMETER, FlatTerms, Source, Variable
from lazyops.solvers import cg


class Job(NamedTuple):
    """Variables beyond the formula's slots count only for the sizes."""

    formula: FlatTerms
    reduction: Reduction
    variables: Sequence[Variable]
    arrays: Arrays


def _bound(symbol: Variable, array: Any, arrays: Arrays, name: str) -> Variable:
    """With an argument of shape (batch..., length, dim) as its data, or (batch..., dim) for a parameter."""
    (_, dim, category), array = symbol, python_number(array)
    if category == PARAMETER and isinstance(array, int | float | list):
        array = [float(each) for each in array] if isinstance(array, list) else float(array)
        shape: Shape = (len(array),) if isinstance(array, list) else ()
    else:
        arrays.require(array, name)
        shape = tuple(array.shape)
        if dtype_name(array) not in REAL_DTYPES:
            raise ValueError(f"{name} of shape {shape} is {array.dtype}. Pass it as pairs of real numbers.")
    if category == PARAMETER and (shape[-1:] or (1,)) == (dim,):
        return Variable(Source(array, shape[:-1]), dim, category)
    if len(shape) < 2 or shape[-1] != dim:
        expected = ("(..., M, {})", "(..., N, {})", "(..., {})")[category].format(dim)
        raise ShapeError(
            f"{name} is a {CATEGORY_NAMES[category]}({dim}) and must have shape {expected}, but has {shape}"
        )
    return Variable(Source(array, shape[:-2], shape[-2]), dim, category)


@untraced
def with_arguments(job: Job, arguments: Sequence[Any], labels: Sequence[str]) -> Job:
    """Each symbolic variable gets the argument at its position."""
    formula, reduction, symbols, arrays = job
    variables = [
        _bound(each, arguments[each.origin], arrays, label) if isinstance(each.origin, int) else each
        for each, label in zip(symbols, labels, strict=True)
    ]
    rank = max((len(x.source.batch) for x in variables if x.category != PARAMETER), default=0)
    for position, each in enumerate(variables):
        source = each.source
        # A parameter's last axes of size 1 add no batch axis, as in a Pm of shape (1, D).
        if isinstance(symbols[position].origin, int) and set(source.batch[rank:]) == {1}:
            variables[position] = each._replace(origin=Source(source.data, source.batch[:rank]))
    return Job(formula, reduction, variables, arrays)


@untraced
def evaluate(
    job: Job,
    is_complex: bool = False,
    *,
    backend: str = "auto",
    device_id: int | None = -1,
    ranges: Any = None,
    out: Any = None,
) -> Any:
    formula, reduction, variables, arrays = job
    with torch_internals.without_torch_functions():
        data = Data.of(variables, backend, device_id, ranges, reduction.axis)
        run = _warping.reduced_in_strips if data.mask is None and _warping.takes(formula) else reduced
        tensors = run(formula, reduction, data)
        if data.device != data.home:
            tensors = [tensor.to(data.home) for tensor in tensors]
    if is_complex:
        tensors = [torch.view_as_complex(tensors[0].unflatten(-1, (-1, 2)))]
    results = [arrays.result(tensor) for tensor in tensors]
    if out is not None:
        return _written(results, out, arrays)
    return results[0] if len(results) == 1 else tuple(results)


def _written(results: Sequence[Any], out: Any, arrays: Arrays) -> Any:
    arrays.require(out, "out")
    if len(results) > 1:
        raise ValueError("out cannot hold both the values and the indices of this reduction")
    (result,) = results
    # As in KeOps, (M,) takes a result of shape (M, 1).
    if out.squeeze().shape != result.squeeze().shape or out.dtype != result.dtype:
        raise ShapeError(
            f"out must be {result.dtype} {tuple(result.shape)}, but is {out.dtype} {tuple(out.shape)}"
        )
    out[...] = result.reshape(out.shape)
    return out


@untraced
def solve(
    job: Job,
    unknown: int,
    *,
    backend: str = "auto",
    device_id: int | None = -1,
    alpha: Any = 1e-10,
    eps: float = 1e-6,
    ranges: Any = None,
) -> Any:
    """The x for which alpha x + sum(formula) is the data of slot `unknown`, when x takes that slot."""
    formula, reduction, variables, arrays = job
    eps = require_number("eps", eps, minimum=0)
    data = Data.of(variables, backend, device_id, ranges, reduction.axis)
    *batch, rows, columns = pairs_of(data.layouts)
    if rows != columns:
        raise ShapeError(f"a linear system must be square, but this one has shape {(*batch, rows, columns)}")
    given = data.layouts[unknown]
    shape = (*batch, rows, given.dim)
    right_side = data.values[unknown].reshape(*given.batch, rows, given.dim).expand(shape)
    layouts = list(data.layouts)
    layouts[unknown] = given._replace(shape=shape, batch=tuple(batch))
    ridge = tensor_of(alpha).to(data.device) if isinstance(alpha, arrays.array_type) else float(alpha)
    sizes = tuple(getattr(ridge, "shape", ()))
    if any(size not in (1, wanted) for size, wanted in zip_longest(sizes[::-1], shape[::-1], fillvalue=1)):
        raise ShapeError(f"alpha has shape {sizes}, which does not broadcast to the solution's {shape}")

    # The formula may couple the components of x, so each batch is one system with one right-hand side.
    def multiply(column: torch.Tensor) -> torch.Tensor:
        x = column.reshape(shape)
        values = [*data.values[:unknown], x.to(data.dtype), *data.values[unknown + 1 :]]
        (image,) = reduced(formula, reduction, data._replace(layouts=tuple(layouts), values=values))
        return (image + ridge * x).reshape(column.shape).to(column.dtype)

    wide = torch.promote_types(data.dtype, torch.float32)
    column = right_side.reshape(*batch, rows * given.dim, 1).to(wide)
    solution, _ = cg(multiply, column, tol=_relative_tolerance(eps, column))
    return arrays.result(solution.reshape(shape).to(data.home, data.dtype))


def _relative_tolerance(eps: float, column: torch.Tensor) -> float | None:
    """`eps` bounds the root mean square of the residual. None asks for what rounding allows."""
    size = float(column.detach().double().square().mean().sqrt())
    if not 0 < size < math.inf:
        return None
    # A small right-hand side, or the gradient's, is still solved to a relative eps.
    tolerance = eps / max(size, 1.0)
    return tolerance if tolerance > 100 * torch.finfo(column.dtype).eps else None
