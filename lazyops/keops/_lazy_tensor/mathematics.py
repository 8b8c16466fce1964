"""The methods of a KeOps LazyTensor that give another one."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from lazyops._codegen.vocabulary import is_expanded_power
from lazyops._errors import ShapeError
from lazyops.keops._lazy_tensor.base import Base, Lazy
from lazyops.keops._operations import OPERATIONS
from lazyops.keops._terms import INFIX

_NAMED_POWERS = {2: "Square", 0.5: "Sqrt", -0.5: "Rsqrt"}


def unary_method(name: str, meaning: str) -> Callable[[Base], Lazy]:
    def method(self: Base) -> Lazy:
        return self._apply(name, self)

    method.__doc__ = meaning
    return method


def _binary_method(
    name: str, meaning: str | None = None, is_reversed: bool = False
) -> Callable[[Base, Any], Lazy]:
    def method(self: Base, other: Any) -> Lazy:
        return self._apply(name, other, self) if is_reversed else self._apply(name, self, other)

    method.__doc__ = meaning
    return method


class Mathematics(Base):
    __add__, __radd__ = _binary_method("Add"), _binary_method("Add", is_reversed=True)
    __sub__, __rsub__ = _binary_method("Subtract"), _binary_method("Subtract", is_reversed=True)
    __mul__, __rmul__ = _binary_method("Mult"), _binary_method("Mult", is_reversed=True)
    __truediv__, __rtruediv__ = _binary_method("Divide"), _binary_method("Divide", is_reversed=True)
    __lt__, __gt__ = _binary_method("LessThan"), _binary_method("LessThan", is_reversed=True)
    __le__, __ge__ = _binary_method("LessOrEqual"), _binary_method("LessOrEqual", is_reversed=True)
    __eq__, __ne__ = _binary_method("Equal"), _binary_method("NotEqual")
    __rpow__ = _binary_method("Powf", is_reversed=True)
    __neg__ = unary_method("Minus", "The opposite.")
    __abs__ = abs = unary_method("Abs", "The absolute value, or the modulus.")

    exp = unary_method("Exp", "The exponential.")
    log = unary_method("Log", "The natural logarithm.")
    xlogx = unary_method("XLogX", "x log(x), which is 0 at 0.")
    sin = unary_method("Sin", "The sine.")
    cos = unary_method("Cos", "The cosine.")
    asin = unary_method("Asin", "The inverse sine.")
    acos = unary_method("Acos", "The inverse cosine.")
    atan = unary_method("Atan", "The inverse tangent.")
    atan2 = _binary_method("Atan2", "The angle of the point (other, self).")
    sinxdivx = unary_method("SinXDivX", "sin(x) / x, which is 1 at 0.")
    square = unary_method("Square", "The square.")
    sqrt = unary_method("Sqrt", "The square root. Its slope at 0 is 0.")
    rsqrt = unary_method("Rsqrt", "1 / sqrt(x), but 0 at 0.")
    sign = unary_method("Sign", "-1, 0 or 1.")
    step = unary_method("Step", "1 where x >= 0, and 0 elsewhere.")
    relu = unary_method("ReLU", "The positive part. Its slope at 0 is 1.")

    sqnorm2 = unary_method("SqNorm2", "The vector's squared length.")
    norm2 = unary_method("Norm2", "The vector's length. Its slope at 0 is 0.")
    normalize = unary_method("Normalize", "The vector over its length, or 0 if that is 0.")
    sqdist = _binary_method("SqDist", "The squared distance between the vectors.")
    weightedsqnorm = _binary_method(
        "WeightedSqNorm", "The squared length under 1, D or D×D weights.", is_reversed=True
    )
    concat = _binary_method("Concat", "The two vectors, one after the other.")
    matvecmult = _binary_method("MatVecMult", "This vector, as a matrix stored by rows, times the other.")
    vecmatmult = _binary_method("VecMatMult", "This vector times the other, as a matrix stored by rows.")
    tensorprod = _binary_method("TensorProd", "self[a] * other[b], stored by rows.")
    difference_matrix = _binary_method("DifferenceMatrix", "self[a] - other[b], stored by rows.")

    real2complex = unary_method("Real2Complex", "The same numbers, as complex ones.")
    imag2complex = unary_method("Imag2Complex", "1j * x.")
    exp1j = unary_method("ComplexExp1j", "exp(1j * x).")

    grad_matrix = _binary_method(
        "GradMatrix", "The Jacobian to a variable, with one row for each own component."
    )
    factorize = _binary_method("Factorize", "The same formula: common parts are always computed once.")
    auto_factorize = unary_method("AutoFactorize", "The same formula: common parts are always computed once.")

    def __pos__(self) -> Lazy:
        return self

    def __or__(self, other: Any) -> Lazy:
        """The scalar product."""
        other = self._lazy(other)
        if self.ndim != other.ndim:
            raise ShapeError(
                f"| expects vectors of one dimension, but got shapes {self._shape} and {other._shape}"
            )
        return self._apply("Scalprod", self, other)

    __ror__ = __or__

    def __pow__(self, other: Any) -> Lazy:
        """`self ** other`."""
        if isinstance(other, numbers.Real):
            exponent = float(other)
            if exponent in _NAMED_POWERS:
                return self._apply(_NAMED_POWERS[exponent], self)
            if is_expanded_power(exponent) or isinstance(other, numbers.Integral):
                constant = int(exponent) if exponent.is_integer() else exponent
                return self._apply("Pow", self, parameters=(constant,))
        return self._apply("Powf", self, other)

    power = __pow__

    def sinc(self) -> Lazy:
        """sin(πx) / (πx), which is 1 at 0."""
        return (math.pi * self).sinxdivx()

    def clamp(self, other1: Any, other2: Any) -> Lazy:
        """Limited to the interval from `other1` to `other2`."""
        return self._apply("Clamp", self, other1, other2)

    def ifelse(self, other1: Any, other2: Any) -> Lazy:
        """`other1` where x >= 0, and `other2` elsewhere."""
        return self._apply("IfElse", self, other1, other2)

    def mod(self, modulus: Any, offset: Any = 0) -> Lazy:
        """Moved by a multiple of `modulus` to between `offset` and `offset + modulus`."""
        return self._apply("Mod", self, modulus, offset)

    def round(self, other: int = 0) -> Lazy:
        """To `other` decimals. Halves go away from zero."""
        return self._apply("Round", self, parameters=(other,))

    def _require_vector_axis(self, operation: str, axis: Any) -> None:
        if axis not in (-1, self.nbatchdims + 2):
            raise ShapeError(f"{operation} works only along the last axis of shape {self._shape}, not {axis}")

    def norm(self, dim: int = -1) -> Lazy:
        """`norm2`."""
        self._require_vector_axis("norm", dim)
        return self.norm2()

    def weightedsqdist(self, g: Any, s: Any) -> Lazy:
        """`(self - g).weightedsqnorm(s)`."""
        return (self - g).weightedsqnorm(s)

    def elem(self, i: int) -> Lazy:
        """Component i."""
        return self._apply("Elem", self, parameters=(i,))

    def extract(self, i: int, d: int) -> Lazy:
        """The d components from i on."""
        return self._apply("Extract", self, parameters=(i, d))

    def __getitem__(self, key: Any) -> Lazy:
        """`x[k]`, `x[a:b]`, `x[:, :, k]` and `x[..., k]` all index the vector."""
        *leading, last = key if isinstance(key, tuple) and key else (key,)
        are_whole = [each is ... or (isinstance(each, slice) and each == slice(None)) for each in leading]
        if not all(are_whole) or not (len(leading) in (0, self.dim() - 1) or ... in leading):
            raise ShapeError(f"only the last axis of shape {self._shape} can be indexed, and not by {key!r}")
        dim = self.ndim // (1 + self.is_complex)

        def position(index: Any, default: Any = 0) -> Any:
            if index is None:
                return default
            index = operator.index(index) if hasattr(index, "__index__") else index
            return index + dim if isinstance(index, int) and index < 0 else index

        if not isinstance(last, slice):
            return self.elem(position(last, last))
        if last.step not in (None, 1):
            raise ValueError(f"a slice of shape {self._shape} cannot have the step {last.step}")
        return self.extract(position(last.start), position(last.stop, dim) - position(last.start))

    def one_hot(self, D: int) -> Lazy:
        """A vector of D zeros, with a 1 at the rounded value of this scalar."""
        return self._apply("OneHot", self, parameters=(D,))

    @staticmethod
    def concatenate(tuple_of_lt: Sequence[Lazy], axis: int = -1) -> Lazy:
        """The vectors, one after the other."""
        pieces: list[Lazy] = [tuple_of_lt] if isinstance(tuple_of_lt, Base) else list(tuple_of_lt)
        if not pieces:
            raise ValueError("there are no LazyTensors to concatenate")
        result = functools.reduce(lambda a, b: a.concat(b), pieces)
        result._require_vector_axis("concatenation", axis)
        return result

    @staticmethod
    def cat(tuple_of_lt: Sequence[Lazy], dim: int = -1) -> Lazy:
        """`concatenate`."""
        return Mathematics.concatenate(tuple_of_lt, dim)

    def keops_tensordot(
        self,
        other: Any,
        dimfa: Sequence[int],
        dimfb: Sequence[int],
        contfa: Sequence[int],
        contfb: Sequence[int],
        *args: Sequence[int],
    ) -> Lazy:
        """`tensordot` of the vectors in the shapes `dimfa` and `dimfb`, over the axes `contfa` and `contfb`.

        A last argument gives the place of each remaining axis in the result.
        """
        lists = ([x] if isinstance(x, numbers.Integral) else x for x in (dimfa, dimfb, contfa, contfb, *args))
        return self._apply("TensorDot", self, other, parameters=tuple(lists))

    def keops_kron(self, other: Any, dimfself: Sequence[int], dimfother: Sequence[int]) -> Lazy:
        """The Kronecker product of the vectors as tensors of these shapes."""
        return self._apply("Kron", self, other, parameters=(dimfself, dimfother))

    def bspline(self, x: Any, k: int = 0) -> Lazy:
        """The B-splines of order k on these knots, at x."""
        return self._apply("BSpline", self, x, parameters=(k,))

    def softdtw_sqdist(self, other: Any, gamma: Any) -> Lazy:
        """The soft dynamic time warping of two series under squared differences, with smoothing `gamma`."""
        return self._apply("SoftDTW_SqDist", self, other, gamma)

    def grad(self, other: Lazy, gradin: Any) -> Lazy:
        """The gradient of `(self | gradin)` to the variable `other`, with `gradin` held constant."""
        return self._apply("Grad", self, other, gradin)

    def diff(self, other: Lazy, diffin: Any) -> Lazy:
        """The derivative as the variable `other` moves along `diffin`."""
        return self._apply("Diff", self, other, diffin)

    def divergence(self, var: Lazy) -> Lazy:
        """The trace of the Jacobian to a variable."""
        return self._apply("Divergence", self, var)

    def laplacian(self, var: Lazy) -> Lazy:
        """The trace of the Hessian to a variable."""
        return self._apply("Laplacian", self, var)

    def trace_operator(self, var: Lazy) -> Lazy:
        """The trace of this linear function of a variable."""
        return self._apply("TraceOperator", self, var)

    def unary(self, operation: str, dimres: Any = None, opt_arg: Any = None, opt_arg2: Any = None) -> Lazy:
        """Apply an operation by its name in formula strings. `dimres` is ignored, as it follows from that."""
        return self._by_name(operation, [self], opt_arg, opt_arg2)

    def binary(
        self,
        other: Any,
        operation: str,
        is_operator: bool = False,
        dimres: Any = None,
        dimcheck: Any = None,
        opt_arg: Any = None,
        rversion: bool = False,
    ) -> Lazy:
        """As `unary`, for two operands. `rversion` exchanges them."""
        return self._by_name(operation, [other, self] if rversion else [self, other], opt_arg)

    def ternary(
        self,
        other1: Any,
        other2: Any,
        operation: str,
        dimres: Any = None,
        dimcheck: Any = None,
        opt_arg: Any = None,
    ) -> Lazy:
        """As `unary`, for three operands."""
        return self._by_name(operation, [self, other1, other2], opt_arg)

    def _by_name(self, operation: str, operands: Sequence[Any], *parameters: Any) -> Lazy:
        name = {sign: name for name, sign in INFIX.items()}.get(operation, operation)
        if name not in OPERATIONS:
            raise ValueError(f"unknown operation {operation!r}")
        return self._apply(name, *operands, parameters=tuple(x for x in parameters if x is not None))
