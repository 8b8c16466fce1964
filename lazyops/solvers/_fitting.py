"""One fit of Falkon: its settings and data are checked, the ranks agree on them, and centres are chosen."""

from __future__ import annotations

import hashlib
import itertools
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lazyops._arguments import require_count, require_number
from lazyops._errors import ShapeError, users_stack_level
from lazyops.distributed._ranks import OneProcess, Ranks
from lazyops.distributed._sharded import Sharded
from lazyops.kernels._descriptions import described
from lazyops.kernels._kernel import Kernel, as_kernel
from lazyops.kernels._products import Products
from lazyops.kernels._streamed import Streamed
from lazyops.solvers import _data, _frames, _nystrom
from lazyops.solvers._cg import ConvergenceWarning
from lazyops.solvers._nystrom import Problem, Solution
from lazyops.solvers._rows import Rows
from lazyops.solvers._weights import Weights

DEFAULT_CENTERS = 1000
DEFAULT_MAX_ITER = 200
DEFAULT_TOL = {torch.float32: 1e-5, torch.float64: 1e-8}


class Fit(NamedTuple):
    kernel: Kernel
    centers: Tensor
    coefficients: Tensor
    intercept: Tensor
    iterations: int
    residual: float
    feature_labels: _frames.Labels | None
    target_labels: _frames.Labels | None


def local_ops(mmv_ops: Any) -> Any:
    return mmv_ops.mmv_ops if isinstance(mmv_ops, Sharded) else mmv_ops


def as_operand(x: Tensor, dtype: torch.dtype, mmv_ops: Any, device: Any) -> Tensor:
    """The points as the products take them. Ours convert as they read, so a memory map is not copied."""
    if mmv_ops is None:
        return x if device is None else x.to(device)
    return x if isinstance(mmv_ops, Streamed) else x.to(dtype)


class _Job:
    """This rank's settings and data, checked. It has no centres yet unless they are given."""

    def __init__(self, model: Any, X: Any, y: Any, sample_weight: Any) -> None:
        self.kernel = as_kernel(model._in_effect("kernel", model.kernel))
        if not isinstance(model.fit_intercept, bool | np.bool_):
            raise TypeError(f"Falkon: fit_intercept must be True or False, not {model.fit_intercept!r}")
        self.has_intercept = bool(model.fit_intercept)
        self.penalty = require_number("Falkon: penalty", model.penalty, minimum=0)
        max_iter = DEFAULT_MAX_ITER if model.max_iter is None else model.max_iter
        self.max_iter = require_count("Falkon: max_iter", max_iter, minimum=1)
        mmv_ops = local_ops(model.mmv_ops)
        self.products, x = Products(mmv_ops, self.kernel), _data.points(X, "X").detach()
        dtype, targets = _data.working_dtype(x), _data.targets(y, x).detach()
        self.tol = require_number(
            "Falkon: tol", DEFAULT_TOL[dtype] if model.tol is None else model.tol, minimum=0
        )
        self.x = x = as_operand(x, dtype, mmv_ops, model.device)
        self.y, self.labels = targets, (_frames.labels_of(X), _frames.labels_of(y))
        self.weights = None if sample_weight is None else _data.weights(sample_weight, len(x))
        self.n_centers, self.seed = None, 0
        if model.centers is None:
            centers, self.seed = x[:0], _data.seed_of(model.random_state)
            if model.n_centers is not None:
                self.n_centers = require_count("Falkon: n_centers", model.n_centers, minimum=1)
        else:
            centers = _data.points(model.centers, "centers").detach()
            centers = centers[
                :, _frames.order(_frames.labels_of(model.centers), self.labels[0], "centers", "X")
            ]
            if not len(centers) or centers.shape[1] != x.shape[1]:
                raise ShapeError(
                    f"Falkon: centers must have shape (m, {x.shape[1]}) with m > 0 for X of shape "
                    f"{tuple(x.shape)}, but has shape {tuple(centers.shape)}"
                )
        self.centers = centers.to(x.device, dtype, copy=True, memory_format=torch.contiguous_format)
        device = x.device if model.device is None else torch.device(model.device)
        self.device = torch.device("cpu") if device.type == "mps" else device  # which lacks float64

    def terms(self) -> dict[str, Any]:
        """What must be the same on all ranks."""
        kernel, centers = self.kernel, self.centers
        digest = hashlib.sha256(centers.cpu().numpy().tobytes()).hexdigest()[:12]
        return {
            "number of features": self.x.shape[1],
            "dtype of X": centers.dtype,
            "shape of a row of y": tuple(self.y.shape[1:]),
            "kernel": (type(kernel).__name__, described(kernel, _listed)["parameters"]),
            "fit_intercept": self.has_intercept,
            "use of sample_weight": "none" if self.weights is None else "weights",
            "penalty, tol and max_iter": (self.penalty, self.tol, self.max_iter),
            "centres": f"{len(centers)} with digest {digest}"
            if len(centers)
            else f"n_centers={self.n_centers}",
        }


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


@torch.no_grad()
def fit(model: Any, X: Any, y: Any, sample_weight: Any) -> Fit:
    is_sharded = isinstance(model.mmv_ops, Sharded)
    ranks = Ranks("Falkon.fit", model.mmv_ops.group) if is_sharded else OneProcess()
    job, summaries = ranks.exchange(
        lambda: _Job(model, X, y, sample_weight),
        lambda job: (len(job.x), job.seed, job.terms() if is_sharded else {}, *job.labels),
    )
    counts, seeds, terms, *labels = zip(*summaries, strict=True)
    for name, by_rank in zip("Xy", labels, strict=True):
        if any(_frames.disagree(a, b) for a, b in itertools.combinations(by_rank, 2)):
            ranks.require_equal(f"columns of {name}", by_rank)
    for name in terms[0]:
        ranks.require_equal(name, [each[name] for each in terms])
    x, centers, picks = job.x, job.centers, None
    if not sum(counts):
        raise ShapeError(f"Falkon: X has no points (shape {tuple(x.shape)})")

    weights = Weights(job.weights, len(x), ranks)
    if not len(centers):
        drawn = picks = _picks(weights, job.n_centers, seeds[0])
        centers = ranks.sum_of(lambda: weights.points(x, drawn).to(centers.dtype))
    columns = job.y if job.y.ndim == 2 else job.y[:, None]
    rows = Rows(job.products, x, columns, centers, weights, job.has_intercept, ranks)
    projected, sample = ranks.sum_of(rows.projected), weights.sample(x, len(centers), picks)
    problem = Problem(
        job.kernel,
        centers.to(job.device),
        job.penalty,
        rows.means,
        sample,
        weights.rows,
        job.tol,
        job.max_iter,
    )
    solution = ranks.led(
        lambda product: _nystrom.solve(problem, product, projected), rows.gram_product, projected
    )
    _report(solution, problem, has_own_limit=model.max_iter is not None)
    coefficients, shape = solution.coefficients.to(centers), job.y.shape[1:]
    return Fit(
        job.kernel._frozen(),
        centers,
        coefficients.reshape(len(centers), *shape),
        rows.intercept(coefficients).reshape(shape),
        solution.iterations,
        solution.residual,
        *job.labels,
    )


def _picks(weights: Weights, wanted: int | None, seed: int) -> Tensor:
    """Distinct ones of the rows that count, in order, so that a memory map is read from front to back."""
    rows = weights.counted
    if wanted is not None and wanted > rows:
        points = "points" if rows == weights.rows else "points of a weight above zero"
        message = f"Falkon: n_centers = {wanted} is more than the {rows} {points}, so each is a centre"
        warnings.warn(message, stacklevel=users_stack_level())
    count = min(DEFAULT_CENTERS if wanted is None else wanted, rows)
    return torch.from_numpy(np.sort(np.random.default_rng(seed).choice(rows, count, replace=False)))


def _report(solution: Solution, problem: Problem, has_own_limit: bool) -> None:
    """Stopping early is a usual way to run Falkon, so a limit that the user has set gets no warning."""
    if solution.ending == "not finite":
        raise ValueError(
            f"Falkon: a product with {problem.kernel!r} gave NaN or infinity in {problem.centers.dtype}, "
            f"after {solution.iterations} iterations"
        )
    if solution.ending == "not definite" or (solution.ending == "max_iter" and not has_own_limit):
        cause = "Raise max_iter, n_centers or penalty."
        if solution.ending == "not definite":
            cause = "The kernel is not symmetric, or its products are wrong or too inexact."
        warnings.warn(
            f"Falkon stopped after {solution.iterations} iterations at a relative residual of "
            f"{solution.residual:.2g}, above tol = {problem.tol:g}. {cause}",
            ConvergenceWarning,
            stacklevel=users_stack_level(),
        )
