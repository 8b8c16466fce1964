"""A kernel from any formula, its two products, and the kernels that its operators make."""

from __future__ import annotations

import copy
import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from lazyops._arguments import require_number
from lazyops._compat import torch_modes
from lazyops._compat.numpy_inputs import Unshared, can_share
from lazyops._compat.torch_dynamo import entry_point
from lazyops._compat.torch_internals import memory_of
from lazyops._estimator_parameters import Parametrised, brief
from lazyops._frontends.fuse import trace
from lazyops._frontends.fuse.fused import Fused
from lazyops._graph import walk
from lazyops._tensor import LazyTensor
from lazyops.kernels import _operands
from lazyops.kernels._tracing import Pairs, pairs_of, require_matrix

K = TypeVar("K", bound="ReadyMade")

# Beyond this many dimensions, a CPU takes a distance and an inner product up to 2.5 times quicker apart.
MAX_MIXED_WIDTH = 16


class Kernel(Parametrised):
    """The kernel whose matrix is `fn(x_i, y_j)`, for points of shapes (N, 1, D) and (1, M, D).

    >>> cauchy = lazyops.kernels.Kernel(lambda x, y: 1 / (1 + ((x - y) ** 2).sum(-1)))
    >>> points = torch.tensor([[0.0], [1.0]])
    >>> cauchy.mmv(points, points, torch.tensor([2.0, 4.0]))
    tensor([4., 5.])

    `fn` is plain torch code. It is traced as under `fuse` at each call, so its reductions are lazy, and
    gradients reach the tensors that it closes over. A subclass may define `fn` as a method instead.
    An operation that would store the pairs raises.

    Points and vectors are tensors or NumPy arrays, may have leading batch axes, and are promoted to one float
    dtype. `+` and `*` combine a kernel with another, a number or a tensor of one value, and `**` raises it
    to a power: see `Sum`.
    """

    # Makes NumPy hand `array * kernel` over to us.
    __array_ufunc__ = None

    def __init__(self, fn: Callable[[Tensor, Tensor], Any] | None = None) -> None:
        if callable(fn):
            self.fn: Callable[..., Any] = fn
        elif fn is not None or not hasattr(type(self), "fn"):
            raise TypeError(f"Kernel takes a function of x_i and y_j, not {type(fn).__name__}")

    @classmethod
    def _parameter_names(cls) -> list[str]:
        return [name for name in super()._parameter_names() if name != "fn" or not hasattr(cls, "fn")]

    @entry_point
    def __call__(self, x1: Any, x2: Any) -> Tensor:
        """The stored matrix, of shape (N, M)."""
        if torch_modes.has_any_tracer():
            points = _operands.points("kernel", x1, x2)
            return _fused_matrix(self, *points, _operands.float_dtype(*points))
        return self.lazy(x1, x2).materialize()

    @entry_point
    def lazy(self, x1: Any, x2: Any) -> LazyTensor:
        """The matrix as a LazyTensor of shape (N, M), for points of shapes (N, D) and (M, D)."""
        points = _operands.points("kernel", x1, x2)
        matrix = self._pairs(*points, _operands.float_dtype(*points)).matrix
        for given, tensor in zip((x1, x2), points, strict=True):
            # A fused function reads its arguments as they are now.
            if isinstance(given, np.ndarray) and not can_share(given) and not trace.is_recording():
                _follow(matrix, tensor, given)
        return matrix

    @entry_point
    def mmv(self, x1: Any, x2: Any, v: Any) -> Tensor:
        """K(x1, x2) v as a tensor, for `v` of shape (M,) or (M, k). The matrix is never stored."""
        x1, x2, v, _, dtype = _operands.operands("mmv", x1, x2, v)
        if torch_modes.has_any_tracer():
            return _fused_product(self, x1, x2, v.to(dtype), transposes=False)
        return _times(self._summands(x1, x2, dtype), v.to(dtype))

    @entry_point
    def dmmv(self, x1: Any, x2: Any, v: Any, w: Any = None) -> Tensor:
        """Kᵀ(K v + w) for K = K(x1, x2), which need not be symmetric. `w` has the shape of K v."""
        x1, x2, v, w, dtype = _operands.operands("dmmv", x1, x2, v, w)
        if torch_modes.has_any_tracer():
            inner = _fused_product(self, x1, x2, v.to(dtype), transposes=False)
            inner = inner if w is None else inner + w
            result = _fused_product(self, x1, x2, inner[..., None] if v.ndim == 1 else inner, transposes=True)
            return result[..., 0] if v.ndim == 1 else result
        matrices = self._summands(x1, x2, dtype)
        inner, transposed = _times(matrices, v.to(dtype)), [each.mT for each in matrices]
        inner = inner if w is None else inner + w
        return _times(transposed, inner[..., None])[..., 0] if v.ndim == 1 else _times(transposed, inner)

    def __add__(self, other: Any) -> Kernel:
        return _combined(Sum, self, other)

    def __radd__(self, other: Any) -> Kernel:
        # `sum` starts from 0, which would put every parameter's name one level down.
        return self if type(other) is int and not other else _combined(Sum, other, self)

    def __mul__(self, other: Any) -> Kernel:
        return _combined(Product, self, other)

    def __rmul__(self, other: Any) -> Kernel:
        return _combined(Product, other, self)

    def __pow__(self, exponent: float) -> Kernel:
        return Exponentiation(self, exponent)

    def _frozen(self) -> Kernel:
        """One that later changes to the parameters do not reach. What a function reads cannot be copied."""
        return self

    def _pairs(self, x1: Tensor, x2: Tensor, dtype: torch.dtype) -> Pairs:
        matrix, follows_points = pairs_of(self.fn, x1, x2, dtype)
        return Pairs(matrix, follows_points or self._is_ready_made())

    def _is_ready_made(self) -> bool:
        """Whether all that it runs in torch is the conversion of its parameters."""
        return False

    def _summands(self, x1: Tensor, x2: Tensor, dtype: torch.dtype) -> list[LazyTensor]:
        """Matrices that add up to the kernel's, each of which takes a pass over the pairs in a product."""
        return [self._pairs(x1, x2, dtype).matrix]

    def _measures(self) -> set[str]:
        """Which of "distance" and "inner product" its formula is known to take."""
        return set()


def _matrix(kernel: Kernel, x1: Tensor, x2: Tensor, dtype: torch.dtype) -> Tensor:
    x_i, y_j = x1.unsqueeze(-2).to(dtype), x2.unsqueeze(-3).to(dtype)
    matrix: Tensor = kernel.fn(x_i, y_j)
    require_matrix(matrix, x_i, y_j)
    return matrix.to(dtype)


def _product(kernel: Kernel, x1: Tensor, x2: Tensor, v: Tensor, transposes: bool) -> Tensor:
    matrix = LazyTensor(_matrix(kernel, x1, x2, v.dtype))  # whose product autocast leaves alone
    return (matrix.mT if transposes else matrix) @ v


# A tracer takes no nodes, so it gets the same formulas as fused functions.
_fused_matrix, _fused_product = Fused(_matrix), Fused(_product)


def _times(matrices: list[LazyTensor], v: Tensor) -> Tensor:
    product: Tensor = functools.reduce(operator.add, [matrix @ v for matrix in matrices])
    return product


class ReadyMade(Kernel):
    """One whose formula depends on its parameters alone."""

    def _check(self) -> None:
        """Raise if a parameter makes no sense."""

    def set_params(self: K, **parameters: Any) -> K:
        """Change parameters and return this kernel. A bad value changes nothing."""
        Kernel.set_params(copy.copy(self), **parameters)._check()
        return super().set_params(**parameters)

    def _frozen(self) -> Kernel:
        frozen = copy.copy(self)
        vars(frozen).update({name: _snapshot(value) for name, value in vars(self).items()})
        return frozen

    def _is_ready_made(self) -> bool:
        return True


def _snapshot(value: Any) -> Any:
    if isinstance(value, Kernel):
        return value._frozen()
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)


class Constant(ReadyMade):
    """The same value for all pairs. It is what a number or a tensor becomes in `2.0 * kernel`.

    >>> (2.0 * lazyops.kernels.Linear()).get_params()["k1__constant_value"]
    2.0

    A tensor gets a gradient. Changing the value compiles nothing.
    """

    def __init__(self, constant_value: Any = 1.0) -> None:
        self.constant_value = constant_value
        self._check()

    def _check(self) -> None:
        _operands.require_scalar("a kernel's constant", self.constant_value)

    def fn(self, x_i: Tensor, y_j: Tensor) -> Tensor:
        """The formula, for points of shapes (N, 1, D) and (1, M, D)."""
        ones = torch.ones_like((x_i + y_j).sum(-1))
        values: Tensor = ones * self._scalar(x_i)
        return values

    def _scalar(self, points: Tensor) -> Any:
        value = _operands.parameter_like(self.constant_value, points)
        return value.reshape(()) if getattr(value, "ndim", 0) else value


class _Combination(ReadyMade):
    _operation: ClassVar[Callable[[Any, Any], Any]]
    _symbol: ClassVar[str]

    def __init__(self, k1: Kernel, k2: Kernel) -> None:
        self.k1, self.k2 = k1, k2
        self._check()

    def _check(self) -> None:
        _require_kernel(f"{type(self).__name__}: k1", self.k1)
        _require_kernel(f"{type(self).__name__}: k2", self.k2)

    def fn(self, x_i: Tensor, y_j: Tensor) -> Tensor:
        """The formula, for points of shapes (N, 1, D) and (1, M, D)."""
        terms = [
            part._scalar(x_i) if is_scalar else _values(part, x_i, y_j) for part, is_scalar in self._parts()
        ]
        values: Tensor = type(self)._operation(*terms)
        return values

    def _parts(self) -> list[tuple[Any, bool]]:
        """Each, and whether it can stay a scalar because the other has the shape of the pairs."""
        first, second = type(self.k1) is Constant, type(self.k2) is Constant
        return [(self.k1, first and not second), (self.k2, second)]

    def _is_ready_made(self) -> bool:
        return self.k1._is_ready_made() and self.k2._is_ready_made()

    def _measures(self) -> set[str]:
        return self.k1._measures() | self.k2._measures()

    def __repr__(self) -> str:
        left, right = (brief(x.constant_value) if is_scalar else repr(x) for x, is_scalar in self._parts())
        if isinstance(self, Product) and isinstance(self.k1, Sum):
            left = f"({left})"
        if isinstance(self.k2, Sum | type(self)):
            right = f"({right})"
        return f"{left} {self._symbol} {right}"


class Sum(_Combination):
    """`k1 + k2`.

    >>> kernel = 2.0 * lazyops.kernels.Gaussian(1.0) + lazyops.kernels.Linear()
    >>> kernel.set_params(k1__k2__sigma=3.0)
    2.0 * Gaussian(sigma=3.0) + Linear()

    Parameters are named as in scikit-learn's Gaussian-process kernels: `k1` is the left operand, `k2` the
    right, and a number is a `Constant`.

    It is one formula, so its terms share a pass over the pairs, and a distance that both take. Only on a CPU
    in more than 16 dimensions do `mmv` and `dmmv` give the terms that are inner products a pass of their own.
    """

    _operation, _symbol = operator.add, "+"

    def _summands(self, x1: Tensor, x2: Tensor, dtype: torch.dtype) -> list[LazyTensor]:
        if x1.device.type == "cpu" and x1.shape[-1] > MAX_MIXED_WIDTH and "distance" in self._measures():
            groups: dict[bool, list[Kernel]] = {}
            for term in _terms(self):
                groups.setdefault(term._measures() == {"inner product"}, []).append(term)
            return [functools.reduce(Sum, terms)._pairs(x1, x2, dtype).matrix for terms in groups.values()]
        return super()._summands(x1, x2, dtype)


class Product(_Combination):
    """`k1 * k2`, pair by pair, as one formula. Its parameters are named as those of a `Sum`.

    >>> (lazyops.kernels.Linear() * 2.0)(torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, 4.0]]))
    tensor([[22.]])
    """

    _operation, _symbol = operator.mul, "*"


class Exponentiation(ReadyMade):
    """`kernel ** exponent`, pair by pair. A whole exponent keeps a kernel positive semidefinite.

    >>> ((lazyops.kernels.Linear() + 1) ** 2)(torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 1.0]]))
    tensor([[16.]])
    """

    def __init__(self, kernel: Kernel, exponent: float) -> None:
        self.kernel, self.exponent = kernel, exponent
        self._check()

    def _check(self) -> None:
        _require_kernel("Exponentiation: kernel", self.kernel)
        require_number("a kernel's exponent", self.exponent, minimum=0)

    def fn(self, x_i: Tensor, y_j: Tensor) -> Tensor:
        """The formula, for points of shapes (N, 1, D) and (1, M, D)."""
        values: Tensor = _values(self.kernel, x_i, y_j) ** float(self.exponent)
        return values

    def _is_ready_made(self) -> bool:
        return self.kernel._is_ready_made()

    def _measures(self) -> set[str]:
        return self.kernel._measures()

    def __repr__(self) -> str:
        is_compound = isinstance(self.kernel, _Combination | Exponentiation)
        return f"{f'({self.kernel!r})' if is_compound else repr(self.kernel)} ** {self.exponent}"


def _require_kernel(what: str, part: Any) -> None:
    if not isinstance(part, Kernel):
        raise TypeError(
            f"{what} must be a lazyops.kernels.Kernel, such as Gaussian(1.0), Constant(number) or "
            f"Kernel(function), not {part!r}"
        )


def _terms(kernel: Kernel) -> list[Kernel]:
    return [*_terms(kernel.k1), *_terms(kernel.k2)] if type(kernel) is Sum else [kernel]


def _values(part: Kernel, x_i: Tensor, y_j: Tensor) -> Any:
    """Checked, as the other part could hide a wrong shape, and in floats, as a sum of bools is an `or`."""
    values = part.fn(x_i, y_j)
    require_matrix(values, x_i, y_j)
    return values if values.dtype.is_floating_point or values.dtype.is_complex else values.to(x_i.dtype)


def _combined(kind: type[_Combination], *operands: Any) -> Any:
    parts: list[Any] = [
        Constant(x) if isinstance(x, numbers.Real | Tensor | np.ndarray) else x for x in operands
    ]
    # A function or another library's kernel gets the error that says what to do.
    return kind(*parts) if all(map(callable, parts)) else NotImplemented


def _follow(formula: LazyTensor, copy: Tensor, array: np.ndarray) -> None:
    """Make the leaves that are views of the copy read the array anew at each evaluation."""
    for node in walk([formula._node]):
        is_alike = isinstance(node.data, Tensor) and node.dtype is copy.dtype and node.numel
        if is_alike and memory_of(node.data) == memory_of(copy):
            node.data = Unshared(array, node.data)


def as_kernel(kernel: Any) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(f"the kernel must be a lazyops.kernels.Kernel, such as Gaussian(1.0), not {kernel!r}")
    return Kernel(kernel)
