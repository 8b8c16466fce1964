"""Linear systems whose matrix is the sum of a formula."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch

from lazyops._arguments import require_number
from lazyops._errors import ShapeError
from lazyops.keops._arrays import Arrays, tensor_of
from lazyops.keops._calls import untraced
from lazyops.keops._evaluation import Data, Mask, pairs_of, reduced
from lazyops.keops._reductions import Reduction
from lazyops.keops._terms import FlatTerms, Variable
from lazyops.solvers import cg


@untraced
def solve(
    formula: FlatTerms,
    reduction: Reduction,
    variables: Sequence[Variable],
    unknown: int,
    arrays: Arrays,
    *,
    backend: str = "auto",
    device_id: int | None = -1,
    alpha: Any = 1e-10,
    eps: float = 1e-6,
    ranges: Any = None,
) -> Any:
    """The x for which alpha x + sum(formula) is the data of slot `unknown`, when x takes that slot."""
    eps = require_number("eps", eps, minimum=0)
    data = Data.of(variables, backend, device_id)
    *batch, rows, columns = pairs_of(data.layouts)
    if rows != columns:
        raise ShapeError(f"a linear system must be square, but this one has shape {(*batch, rows, columns)}")
    mask = Mask.of(ranges, data, reduction.axis)
    position = sum(layout.shape is not None for layout in data.layouts[:unknown])
    given = data.layouts[unknown]
    shape = (*batch, rows, given.dim)
    right_side = data.tensors[position].reshape(*given.batch, rows, given.dim).expand(shape)
    layouts = list(data.layouts)
    layouts[unknown] = given._replace(shape=shape, batch=tuple(batch))
    ridge = tensor_of(alpha).to(data.device) if isinstance(alpha, arrays.array_type) else float(alpha)
    sizes = tuple(getattr(ridge, "shape", ()))
    if any(size not in (1, wanted) for size, wanted in zip_longest(sizes[::-1], shape[::-1], fillvalue=1)):
        raise ShapeError(f"alpha has shape {sizes}, which does not broadcast to the solution's {shape}")

    # The formula may couple the components of x, so each batch is one system with one right-hand side.
    def multiply(column: torch.Tensor) -> torch.Tensor:
        x = column.reshape(shape)
        tensors = [*data.tensors[:position], x.to(data.dtype), *data.tensors[position + 1 :]]
        (image,) = reduced(formula, reduction, data._replace(layouts=tuple(layouts), tensors=tensors), mask)
        return (image + ridge * x).reshape(column.shape).to(column.dtype)

    column = right_side.reshape(*batch, rows * given.dim, 1).to(
        torch.promote_types(data.dtype, torch.float32)
    )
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
