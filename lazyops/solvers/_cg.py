"""`cg`: its arguments, the check of its result, and its warnings."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lazyops import _options
from lazyops._arguments import as_tensor, require_count, require_number
from lazyops._compat import torch_internals
from lazyops._errors import DeviceError, DTypeError, ShapeError, users_stack_level
from lazyops._graph.shapes import broadcast
from lazyops._tensor import LazyTensor
from lazyops.solvers._implicit import with_derivatives
from lazyops.solvers._iteration import Ending, Operator, column_norms, column_scales, iterate

DEFAULT_TOL = {torch.float32: 1e-6, torch.float64: 1e-10}
# Without a `tol`, a residual that rounding keeps above the default is good enough up to here.
ROUNDING_TOL = {torch.float32: 1e-3, torch.float64: 1e-6}
MAX_DEFAULT_ITERATIONS = 10_000

_ADVICE: dict[Ending, str] = {
    "max_iter": "Raise max_iter, or give a preconditioner.",
    "converged": "Rounding allows no less: the system is singular, or too ill-conditioned for this tol.",
    "not definite": "The matrix or the preconditioner is singular or not positive definite.",
}


class ConvergenceWarning(UserWarning):
    """An iterative solver stopped short of its tolerance."""


class CGInfo(NamedTuple):
    """How a solve by `cg` ended.

    iterations: how many steps it took.
    residual: the largest of `residuals`.
    converged: whether that is within the tolerance.
    residuals: |b - A x| / |b| for each right-hand side. They come from a product with the solution and not
        from the recurrence, so a tolerance that the dtype cannot reach is not reported as met.
    """

    iterations: int
    residual: float
    converged: bool
    residuals: Tensor


def cg(
    a: Any,
    b: Any,
    *,
    preconditioner: Any = None,
    tol: float | None = None,
    max_iter: int | None = None,
    x0: Any = None,
) -> tuple[Tensor, CGInfo]:
    """Solve `a @ x = b` by conjugate gradients, for a symmetric positive definite `a`.

    >>> a = LazyTensor(torch.tensor([[4.0, 1.0], [1.0, 3.0]]))
    >>> x, info = lazyops.solvers.cg(a, torch.tensor([6.0, 7.0]))
    >>> x.round(decimals=4), info.iterations, info.converged
    (tensor([1., 2.]), 2, True)

    a: a LazyTensor or a tensor of shape (..., n, n), or a linear function that keeps the shape of `b` and
        does not write to its argument.
    b: (n,) or (..., n, k), in float32 or float64. Each right-hand side stops by itself.
    preconditioner: an approximate inverse of `a`, in any of the same forms.
    tol: the bound on |b - a @ x| / |b|. By default 1e-6 in float32 and 1e-10 in float64, or what rounding
        allows if that is within 1e-3 or 1e-6.
    max_iter: by default 10 n, and at most 10,000.
    x0: where to start, instead of zero.

    It returns x and a `CGInfo`. If it misses `tol` it warns with `ConvergenceWarning`, and returns:

    - the last iterate, when `max_iter` is reached or rounding stalls the residual;
    - a column as it was before the step, in a singular or indefinite direction;
    - at once, for NaN or infinity in `b` or a product, with NaN in those columns and the others unfinished.

    Derivatives up to the third reach `b` and all that `a` is made of or closes over. They are implicit: the
    gradient takes one more solve, and no iterate is kept. `a` must still be the same function in `backward`,
    which raises if its product with the solution has changed. So in a loop, bind what changes:
    `lambda u, ridge=ridge: ...`. `torch.vmap` does not apply; give `b` batch axes instead.
    """
    b = as_tensor(b, "cg: b")
    if b.dtype not in DEFAULT_TOL:
        raise DTypeError(f"cg: b must be float32 or float64, but is {b.dtype} {tuple(b.shape)}")
    if b.is_meta:
        raise DeviceError(f"cg: b {tuple(b.shape)} is on the meta device, and has no data")
    if not b.ndim:
        raise ShapeError("cg: b must have shape (n,) or (..., n, k), but has shape ()")
    is_vector = b.ndim == 1 or (_is_matrix(a) and tuple(a.shape[:-1]) == tuple(b.shape))
    columns = b[..., None] if is_vector else b
    multiply = _operator("a", a, b, is_vector)
    if _is_matrix(a):
        batch = broadcast("cg", [tuple(a.shape[:-2]), tuple(columns.shape[:-2])])
        columns = columns.expand(*batch, -1, -1)
    if torch_internals.in_transform() and torch_internals.is_vmapped(multiply(columns)):
        raise RuntimeError(
            f"cg: torch.vmap does not apply to a solve. Give b {tuple(b.shape)} batch axes instead."
        )
    if max_iter is None:
        max_iter = min(10 * columns.shape[-2], MAX_DEFAULT_ITERATIONS)
    system = _System(
        multiply,
        None if preconditioner is None else _operator("the preconditioner", preconditioner, b, is_vector),
        None if tol is None else require_number("cg: tol", tol, minimum=0),
        require_count("cg: max_iter", max_iter, minimum=0),
        _options.current.get(),
    )
    x, info = system.solve(columns.detach(), None if x0 is None else _start(x0, columns, is_vector))
    if torch.is_grad_enabled():
        x = with_derivatives(x, columns, multiply, multiply(x), system.solve_for_derivative)
    if is_vector:
        return x[..., 0], info._replace(residuals=info.residuals[..., 0])
    return x, info


def _is_matrix(operator: Any) -> bool:
    return isinstance(operator, Tensor | LazyTensor | np.ndarray)


def _operator(name: str, operator: Any, b: Tensor, is_vector: bool) -> Operator:
    """As a function of columns (..., n, k)."""
    if _is_matrix(operator):
        operator = as_tensor(operator, f"cg: {name}") if isinstance(operator, np.ndarray) else operator
        shape, length = tuple(operator.shape), b.shape[-1 if is_vector else -2]
        if shape[-2:] != (length, length):
            raise ShapeError(
                f"cg: {name} must have shape (..., {length}, {length}) for b of shape {tuple(b.shape)}, "
                f"but has shape {shape}"
            )
        if operator.dtype != b.dtype:
            raise DTypeError(f"cg: {name} is {operator.dtype} {shape}, but b is {b.dtype} {tuple(b.shape)}")
        return lambda columns: _checked(name, operator @ columns, columns)
    if not callable(operator):
        raise TypeError(
            f"cg: {name} must be a LazyTensor, a tensor or a function, not {type(operator).__name__}"
        )
    if is_vector:
        return lambda columns: _checked(name, operator(columns[..., 0]), columns[..., 0])[..., None]
    return lambda columns: _checked(name, operator(columns), columns)


def _checked(name: str, result: Any, operand: Tensor) -> Tensor:
    image = as_tensor(result, f"cg: the result of {name}")
    if image.shape != operand.shape:
        raise ShapeError(
            f"cg: {name} must keep the shape, but turns {tuple(operand.shape)} into {tuple(image.shape)}"
        )
    if image.dtype != operand.dtype:
        raise DTypeError(
            f"cg: {name} must keep the dtype, but turns {operand.dtype} {tuple(operand.shape)} "
            f"into {image.dtype}"
        )
    return image


def _start(x0: Any, columns: Tensor, is_vector: bool) -> Tensor:
    start, shape = as_tensor(x0, "cg: x0"), columns.shape[:-1] if is_vector else columns.shape
    if start.shape != shape:
        raise ShapeError(f"cg: x0 has shape {tuple(start.shape)}, but the solution has shape {tuple(shape)}")
    return start.detach().to(columns).reshape(columns.shape)


@dataclass(frozen=True)
class _System:
    multiply: Operator
    precondition: Operator | None
    tol: float | None
    max_iter: int
    options: _options.Options

    def solve_for_derivative(self, b: Tensor) -> Tensor:
        # A backward pass may run outside the caller's `options` block, or in another thread.
        with _options.changed(**self.options._asdict()):
            return self.solve(b, name="cg, solving for a derivative,")[0]

    @torch.no_grad()
    def solve(self, b: Tensor, start: Tensor | None = None, name: str = "cg") -> tuple[Tensor, CGInfo]:
        if not b.numel():
            return torch.zeros_like(b), CGInfo(0, 0.0, True, b.sum(-2))
        tol, scales = DEFAULT_TOL[b.dtype] if self.tol is None else self.tol, column_scales(b)
        b = b / scales
        sizes = column_norms(b)
        x = torch.zeros_like(b) if start is None else torch.where(sizes == 0, 0, start / scales)
        residual = b if start is None else b - self.multiply(x)
        # Far below the dtype's precision, the recurrence only heads for underflow.
        goals = sizes * max(tol, torch.finfo(b.dtype).eps / 8)
        iterations, worst = 0, torch.inf
        # Rounding parts the recurrence from the true residual. Start again from the latter while that helps.
        while True:
            run = iterate(self.multiply, residual, goals, self.max_iter - iterations, self.precondition)
            x, iterations, norms = x + run.x, iterations + run.iterations, run.residual_norms
            if run.iterations and run.ending != "not finite":
                residual = b - self.multiply(x)
                norms = column_norms(residual)
            residuals = torch.where(sizes == 0, 0, norms / sizes)[..., 0, :].detach()
            before, worst = worst, residuals.max().item()
            if run.ending != "converged" or not tol < worst < before / 2 or iterations == self.max_iter:
                break
        is_rounding = self.tol is None and run.ending == "converged" and worst <= ROUNDING_TOL[b.dtype]
        info = CGInfo(iterations, worst, worst <= tol or is_rounding, residuals)
        if not info.converged:
            _warn(name, info, "max_iter" if iterations == self.max_iter else run.ending, tol, b)
        return (x * scales).detach(), info


def _warn(name: str, info: CGInfo, ending: Ending, tol: float, b: Tensor) -> None:
    system = f"a system of size {b.shape[-2]} in {b.dtype}"
    if np.isfinite(info.residual):
        message = (
            f"{name} did not converge on {system}: after {info.iterations} iterations the relative residual "
            f"is {info.residual:.2g}, above tol = {tol:g}. {_ADVICE[ending]}"
        )
    else:
        where = "a product or the preconditioner" if b.isfinite().all() else "the right-hand side"
        message = (
            f"{name} stopped after {info.iterations} iterations on {system}: {where} has NaN or infinity."
        )
    warnings.warn(message, ConvergenceWarning, stacklevel=users_stack_level())
