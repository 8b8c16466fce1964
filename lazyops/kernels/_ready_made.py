"""The usual kernels. Each `fn` is plain torch code, like a user's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from lazyops._arguments import as_tensor, require_number
from lazyops._compat import torch_internals
from lazyops._errors import ShapeError
from lazyops.kernels._kernel import ReadyMade
from lazyops.kernels._operands import parameter_like, require_scalar

MAX_NU = 12.5
# exp(-x) is zero from here on, even in float64.
_VANISHING = 750.0


class _Radial(ReadyMade):
    def __init__(self, sigma: Any = 1.0) -> None:
        self.sigma = sigma
        self._check()

    def _check(self) -> None:
        what, sigma = f"{type(self).__name__}: sigma", self.sigma
        if isinstance(sigma, str) or not hasattr(sigma, "__len__"):
            require_number(what, sigma, minimum=0, or_equal=False)
        elif not torch_internals.in_transform():
            if isinstance(sigma, Tensor | np.ndarray):
                sigma = as_tensor(sigma, what)
            values = parameter_like(sigma, torch.empty(0, dtype=torch.float64, device="cpu"))
            if not (values > 0).all():
                raise ValueError(f"{what} must be above 0 in every dimension, but is {values.tolist()}")

    def _measures(self) -> set[str]:
        return {"distance"}

    def _gaps(self, x_i: Tensor, y_j: Tensor) -> tuple[Tensor, Any]:
        """The differences, and a factor for their norm. One bandwidth for all dimensions is in the factor."""
        sigma = parameter_like(self.sigma, x_i)
        if isinstance(sigma, float):
            return x_i - y_j, 1 / sigma
        if sigma.numel() == 1:
            return x_i - y_j, 1 / sigma.reshape(())
        if not sigma.numel() == sigma.shape[-1] == x_i.shape[-1]:
            raise ShapeError(
                f"{type(self).__name__}: sigma must have one value, or one for each of the {x_i.shape[-1]} "
                f"dimensions, but has shape {tuple(sigma.shape)}"
            )
        return (x_i - y_j) / sigma.reshape(-1), 1.0

    def _gaussian(self, x_i: Tensor, y_j: Tensor) -> Tensor:
        gaps, factor = self._gaps(x_i, y_j)
        return torch.exp((gaps**2).sum(-1) * (-0.5 * factor * factor))


class Gaussian(_Radial):
    """exp(-d² / (2 sigma²)), where d is the Euclidean distance.

    >>> lazyops.kernels.Gaussian(2.0)(torch.tensor([[0.0]]), torch.tensor([[0.0], [2.0]]))
    tensor([[1.0000, 0.6065]])

    `sigma` is a number or a tensor, with one value or one for each dimension. Changing it compiles nothing.
    """

    def fn(self, x_i: Tensor, y_j: Tensor) -> Tensor:
        """The formula, for points of shapes (N, 1, D) and (1, M, D)."""
        return self._gaussian(x_i, y_j)


class Laplacian(_Radial):
    """exp(-d / sigma), where d is the `p`-norm of the difference. Its slope at distance zero is zero.

    >>> lazyops.kernels.Laplacian(7.0, p=1)(torch.tensor([[0.0, 0.0]]), torch.tensor([[3.0, 4.0]]))
    tensor([[0.3679]])
    """

    def __init__(self, sigma: Any = 1.0, p: float = 2) -> None:
        self.p = p
        super().__init__(sigma)

    def _check(self) -> None:
        super()._check()
        if self.p != math.inf:
            require_number("Laplacian: p", self.p, minimum=0, or_equal=False)

    def fn(self, x_i: Tensor, y_j: Tensor) -> Tensor:
        """The formula, for points of shapes (N, 1, D) and (1, M, D)."""
        gaps, factor = self._gaps(x_i, y_j)
        return torch.exp(vector_norm(gaps, float(self.p), dim=-1) * -factor)


class Matern(_Radial):
    """scikit-learn's Matérn kernel, with length scale `sigma` and smoothness `nu`.

    >>> lazyops.kernels.Matern(1.0, nu=1.5)(torch.tensor([[0.0]]), torch.tensor([[0.0], [1.0]]))
    tensor([[1.0000, 0.4834]])

    `nu` is one of 0.5, 1.5, 2.5, ..., 12.5, or infinity for the Gaussian. At distance zero the value and the
    gradient are exact. From `nu` = 1.5 so are the second derivatives, but the fourth and higher are 0 there.
    """

    def __init__(self, sigma: Any = 1.0, nu: float = 1.5) -> None:
        self.nu = nu
        super().__init__(sigma)

    def _check(self) -> None:
        super()._check()
        if self.nu != math.inf and (require_number("Matern: nu", self.nu, 0) > MAX_NU or self.nu % 1 != 0.5):
            raise ValueError(
                f"Matern: nu must be one of 0.5, 1.5, 2.5, ..., {MAX_NU} or inf, not {self.nu}. Other values "
                "need a Bessel function, which the compiler lacks."
            )

    def fn(self, x_i: Tensor, y_j: Tensor) -> Tensor:
        """The formula, for points of shapes (N, 1, D) and (1, M, D)."""
        if self.nu == math.inf:
            return self._gaussian(x_i, y_j)
        (gaps, factor), nu = self._gaps(x_i, y_j), float(self.nu)
        scaled, degree = vector_norm(gaps, dim=-1) * (math.sqrt(2 * nu) * factor), int(nu)
        if not degree:
            return torch.exp(-scaled)
        if degree > 2:  # or the polynomial would overflow, and meet a zero
            scaled = scaled.clamp(max=_VANISHING)
        polynomial: Any = 1
        for power in range(degree, 1, -1):
            ratio = 2 * (degree - power + 1) / (power * (2 * degree - power + 1))
            polynomial = 1 + scaled * (ratio * polynomial)
        values = (1 + (scaled if degree == 1 else scaled * polynomial)) * torch.exp(-scaled)
        # A norm has no derivatives at zero. This term is zero everywhere, and has the curvature there.
        squares, curvature = (gaps**2).sum(-1), nu / (2 * nu - 2) * factor * factor
        curved: Tensor = values - torch.where(squares == 0, squares, 0) * curvature
        return curved


class Polynomial(ReadyMade):
    """(gamma x·y + coef0) ** degree. As in scikit-learn, `gamma` is by default 1 / D.

    >>> lazyops.kernels.Polynomial(2, 1.0, 1.0)(torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 1.0]]))
    tensor([[16.]])
    """

    def __init__(self, degree: float = 3, gamma: Any = None, coef0: Any = 1.0) -> None:
        self.degree, self.gamma, self.coef0 = degree, gamma, coef0
        self._check()

    def _check(self) -> None:
        require_number("Polynomial: degree", self.degree, minimum=0)
        require_scalar("Polynomial: gamma", 1 if self.gamma is None else self.gamma)
        require_scalar("Polynomial: coef0", self.coef0)

    def _measures(self) -> set[str]:
        return {"inner product"}

    def fn(self, x_i: Tensor, y_j: Tensor) -> Tensor:
        """The formula, for points of shapes (N, 1, D) and (1, M, D)."""
        gamma = 1 / max(x_i.shape[-1], 1) if self.gamma is None else parameter_like(self.gamma, x_i)
        values: Tensor = ((x_i * y_j).sum(-1) * gamma + parameter_like(self.coef0, x_i)) ** float(self.degree)
        return values


class Linear(ReadyMade):
    """The inner product x·y.

    >>> lazyops.kernels.Linear()(torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, 4.0]]))
    tensor([[11.]])
    """

    def __init__(self) -> None:
        """It has no parameters."""

    def _measures(self) -> set[str]:
        return {"inner product"}

    def fn(self, x_i: Tensor, y_j: Tensor) -> Tensor:
        """The formula, for points of shapes (N, 1, D) and (1, M, D)."""
        return (x_i * y_j).sum(-1)
