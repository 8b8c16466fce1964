"""The real and the complex class, which both libraries derive theirs from."""

from __future__ import annotations

from typing import Any

from lazyops.keops._lazy_tensor.base import Lazy
from lazyops.keops._lazy_tensor.mathematics import unary_method
from lazyops.keops._lazy_tensor.reductions import Reductions


class GenericLazyTensor(Reductions):
    """A symbolic array with the axes (batch..., i, j, vector).

    >>> from lazyops.keops.torch import LazyTensor
    >>> x = torch.tensor([[0.0], [1.0], [3.0]])
    >>> ((LazyTensor(x[:, None, :]) - LazyTensor(x[None, :, :])) ** 2).sum(-1).sum(dim=1).tolist()
    [[10.0], [5.0], [13.0]]

    A reduction over i or j gives an array of the kind that went in, and one along the vector stays lazy.
    `x` is one of these:

    - an array of shape (..., M, 1, D) or (..., 1, N, D), or of shape (M, D) with `axis` 0 for i or 1 for j;
    - a parameter: a number, a list, or an array of shape (D,) or (..., 1, 1, D);
    - (index, dimension, category): a symbolic variable, whose data come when a reduction is called.
    """


class ComplexGenericLazyTensor(GenericLazyTensor):
    """A LazyTensor of complex numbers. `ndim` and `_shape` count their real and imaginary parts."""

    is_complex = True

    real = property(unary_method("ComplexReal", "The real part."))
    imag = property(unary_method("ComplexImag", "The imaginary part."))
    angle = unary_method("ComplexAngle", "The argument.")
    conj = unary_method("Conj", "The conjugate.")


def variable(
    lazy_tensor: type[GenericLazyTensor], category: int, x_or_ind: Any, dim: int | None = None
) -> Lazy:
    """A LazyTensor that is indexed by i (`Vi`), by j (`Vj`) or by neither (`Pm`).

    `Vi(x)` and `Vj(x)` wrap an array of shape (M, D), and `Pm(x)` a number or a vector. With an index and a
    dimension, as in `Vi(0, 3)`, the variable is symbolic.
    """
    return lazy_tensor(x_or_ind, category) if dim is None else lazy_tensor((x_or_ind, dim, category))
