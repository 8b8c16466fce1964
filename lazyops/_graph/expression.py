"""The base of LazyTensor: a node with a shape, and the operators and methods that act on each element."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from lazyops._codegen.vocabulary import COMPARISONS
from lazyops._compat.numpy_inputs import python_number
from lazyops._errors import DTypeError
from lazyops._graph import Node, device_of, elementwise, leaves
from lazyops._graph.complexes import operations as complexes
from lazyops._graph.elementwise import Operand, apply, truth

T = TypeVar("T", bound="Expression")
# The name of a primitive, or a function of nodes.
Builder = str | Callable[..., Node]

_NUMBERS = (int, float, complex)
_LOG_2, _LOG_10, _ROOT_PI = math.log(2), math.log(10), math.sqrt(math.pi)

# What a method's line says of its op: a rule as in `_gradients/slopes.py`, and the op in terms of x and y if
# sympy has no function of its name.
Rule = Callable[..., Sequence[Any]]
SLOPES_OF_METHODS: dict[str, Rule] = {}
IN_SYMPY: dict[str, str] = {}


class Pending:
    """A tensor that stands for a formula, as those inside a fused function do."""

    def lazy_node(self) -> Node:
        raise NotImplementedError


def operand_or_none(value: Any) -> Operand | None:
    if isinstance(value, Expression):
        return value._node
    if type(value) is torch.Tensor:
        return leaves.from_tensor(value)
    if isinstance(value, _NUMBERS):
        return value
    if isinstance(value, torch.Tensor):
        return value.lazy_node() if isinstance(value, Pending) else leaves.from_tensor(value)
    if isinstance(value, np.ndarray):
        return leaves.from_array(value)
    number = python_number(value)
    return number if isinstance(number, _NUMBERS) else None


def operand_of(value: Any) -> Operand:
    operand = operand_or_none(value)
    if operand is None:
        raise TypeError(f"expected a tensor, a NumPy array or a number, not {type(value).__name__}")
    return operand


def node_of(value: Any) -> Node:
    operand = operand_or_none(value)
    if not isinstance(operand, Node):
        raise TypeError(f"expected a tensor or a NumPy array, not {type(value).__name__}")
    return operand


def number_of(value: Any) -> Any:
    """For a setting, such as a norm's `p`, that comes as a NumPy scalar or with no dimensions."""
    if isinstance(value, torch.Tensor | np.ndarray) and not value.ndim:
        if getattr(value, "requires_grad", False):
            raise TypeError(f"this argument is a number and gets no gradient; detach {value!r}")
        return value.item()
    return python_number(value)


def _scaled(value: Any, alpha: Any, beside: Node) -> Operand:
    """As in torch, it is promoted first, or else a narrow dtype would round or wrap the product."""
    operand = operand_of(value)
    if alpha is None:
        return operand
    factor = operand_of(alpha)
    if isinstance(factor, int) and elementwise.result_dtype([beside, operand]) is torch.bool:
        return apply("and", truth(operand), truth(factor))
    if isinstance(operand, Node):
        operand = elementwise.cast(operand, elementwise.result_dtype([beside, operand]))
    if isinstance(operand, Node) or isinstance(factor, Node):
        return apply("mul", operand, factor)
    return operand * factor


def _builder(op: Builder, slope: Rule | None = None, in_sympy: str = "") -> Callable[..., Node]:
    if not isinstance(op, str):
        return op
    if slope:
        SLOPES_OF_METHODS[op] = slope
    if in_sympy:
        IN_SYMPY[op] = in_sympy
    return partial(elementwise.compare if op in COMPARISONS else apply, op)


def _unary(op: Builder, slope: Rule | None = None, in_sympy: str = "") -> Callable[[T], T]:
    build = _builder(op, slope, in_sympy)

    def method(self: T) -> T:
        return self._wrap(build(self._node))

    return method


def _binary(op: Builder, slope: Rule | None = None, in_sympy: str = "") -> Callable[[T, Any], T]:
    build = _builder(op, slope, in_sympy)

    def method(self: T, other: Any) -> T:
        return self._wrap(build(self._node, operand_of(other)))

    return method


def _operators(op: Builder) -> tuple[Callable[[T, Any], T], Callable[[T, Any], T]]:
    """An operator and its reflection."""
    build = _builder(op)

    def forward(self: Expression, other: Any) -> Any:
        operand = operand_or_none(other)
        return NotImplemented if operand is None else self._wrap(build(self._node, operand))

    def reflected(self: Expression, other: Any) -> Any:
        operand = operand_or_none(other)
        return NotImplemented if operand is None else self._wrap(build(operand, self._node))

    return forward, reflected


def _logical(op: str) -> Callable[[T, Any], T]:
    return _binary(lambda a, b: apply(op, truth(a), truth(b)))


def _conversion(dtype: torch.dtype) -> Callable[[T], T]:
    return _unary(lambda node: elementwise.cast(node, dtype))


class Expression:
    __slots__ = ("_node",)
    _node: Node

    # NumPy then leaves `array + lazy` to the reflected operator.
    __array_ufunc__ = None

    @classmethod
    def _wrap(cls: type[T], node: Node) -> T:
        wrapped = object.__new__(cls)
        wrapped._node = node
        return wrapped

    @property
    def shape(self) -> torch.Size:
        """The shape that `materialize()` would give."""
        return torch.Size(self._node.shape)

    @property
    def ndim(self) -> builtins.int:
        """The number of dimensions."""
        return len(self._node.shape)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that `materialize()` would give."""
        return self._node.dtype

    @property
    def device(self) -> torch.device:
        """The device of its tensors, or torch's default if it has none."""
        return device_of(self._node)

    @property
    def real(self: T) -> T:
        """The real part, lazily."""
        return self._wrap(elementwise.real_part(self._node))

    @property
    def imag(self: T) -> T:
        """The imaginary part of complex numbers, lazily."""
        return self._wrap(complexes.imag(self._node))

    def is_complex(self) -> builtins.bool:
        """Whether its dtype is complex."""
        return self._node.dtype.is_complex

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators(elementwise.power)
    __and__, __rand__ = _operators("and")
    __or__, __ror__ = _operators("or")
    __xor__, __rxor__ = _operators("xor")
    __lshift__, __rlshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__ = _operators("bitwise_right_shift")
    __lt__, __gt__ = _operators("lt")
    __le__, __ge__ = _operators("le")
    __eq__ = _operators("eq")[0]  # type: ignore[assignment]
    __ne__ = _operators("ne")[0]  # type: ignore[assignment]
    __hash__ = object.__hash__

    neg = negative = __neg__ = _unary("neg", lambda x, out: ([-1],))
    positive = __pos__ = _unary(lambda node: node)
    abs = absolute = __abs__ = _unary(elementwise.absolute)
    bitwise_not = __invert__ = _unary("not")
    detach = _unary(elementwise.detached)
    logical_not = _unary(lambda node: apply("not", truth(node)))
    exp = _unary("exp", lambda x, out: ([out],))
    exp2 = _unary("exp2", lambda x, out: ([_LOG_2, out],))
    expm1 = _unary("expm1", lambda x, out: ([x.exp()],))
    log = _unary("log", lambda x, out: (lambda g: g / x,))
    log2 = _unary("log2", lambda x, out: (lambda g: g / (x * _LOG_2),))
    log10 = _unary("log10", lambda x, out: (lambda g: g / (x * _LOG_10),))
    log1p = _unary("log1p", lambda x, out: ([(1 + x).reciprocal()],))
    sqrt = _unary("sqrt", lambda x, out: ([0.5, out.reciprocal()],), in_sympy="sqrt(x)")
    rsqrt = _unary("rsqrt", lambda x, out: ([-0.5, out**3],))
    sin = _unary("sin", lambda x, out: ([x.cos()],))
    cos = _unary("cos", lambda x, out: ([-1, x.sin()],))
    tan = _unary("tan", lambda x, out: ([1 + out**2],))
    asin = arcsin = _unary("asin", lambda x, out: ([((1 - x) * (1 + x)).rsqrt()],))
    acos = arccos = _unary("acos", lambda x, out: ([-1, ((1 - x) * (1 + x)).rsqrt()],))
    atan = arctan = _unary("atan", lambda x, out: ([(1 + x**2).reciprocal()],))
    sinh = _unary("sinh", lambda x, out: ([x.cosh()],))
    cosh = _unary("cosh", lambda x, out: ([x.sinh()],))
    tanh = _unary("tanh", lambda x, out: ([1 - out**2],))
    asinh = arcsinh = _unary("asinh", lambda x, out: ([(x**2 + 1).rsqrt()],))
    acosh = arccosh = _unary("acosh", lambda x, out: ([((x - 1) * (x + 1)).rsqrt()],))
    atanh = arctanh = _unary("atanh", lambda x, out: ([((1 - x) * (1 + x)).reciprocal()],))
    sigmoid = _unary("sigmoid", lambda x, out: ([out * (1 - out)],))
    erf = _unary("erf", lambda x, out: ([2 / _ROOT_PI, (-(x**2)).exp()],))
    erfc = _unary("erfc", lambda x, out: ([-2 / _ROOT_PI, (-(x**2)).exp()],))
    erfinv = _unary("erfinv", lambda x, out: ([_ROOT_PI / 2, (out**2).exp()],))
    lgamma = _unary("lgamma")
    floor = _unary("floor")
    ceil = _unary("ceil")
    trunc = _unary("trunc")
    frac = _unary(elementwise.frac)
    sgn = _unary(lambda node: node if node.dtype is torch.bool else apply("sign", node))
    relu = _unary("relu")
    square = _unary(elementwise.square)
    reciprocal = _unary(elementwise.reciprocal)
    isnan = _unary(elementwise.isnan)
    isinf = _unary(elementwise.isinf)
    isfinite = _unary(elementwise.isfinite)
    isreal = _unary(complexes.isreal)
    angle = _unary(complexes.angle)
    conj = conj_physical = _unary(complexes.conj)
    resolve_conj = resolve_neg = _unary(lambda node: node)

    mul = multiply = _binary("mul", lambda a, b, out: ([b], [a]))
    true_divide = _binary("div", lambda a, b, out: ([b.reciprocal()], [-1, out, b.reciprocal()]))
    floor_divide = _binary("floor_divide", lambda a, b, out: (None, None))
    remainder = _binary("remainder", lambda a, b, out: ([], [-1, a // b]))
    fmod = _binary("fmod", lambda a, b, out: ([], [-1, (a / b).trunc()]))
    minimum = _binary("minimum")
    maximum = _binary("maximum")
    atan2 = arctan2 = _binary("atan2")
    hypot = _binary("hypot", lambda a, b, out: ([a / out], [b / out]), in_sympy="sqrt(x**2 + y**2)")
    copysign = _binary("copysign", lambda a, b, out: ([a.sign() * out.sign()], None))
    xlogy = _binary("xlogy")
    logaddexp = _binary("logaddexp")
    eq = _binary("eq")
    ne = not_equal = _binary("ne")
    lt = less = _binary("lt")
    le = less_equal = _binary("le")
    gt = greater = _binary("gt")
    ge = greater_equal = _binary("ge")
    bitwise_and = _binary("and")
    bitwise_or = _binary("or")
    bitwise_xor = _binary("xor")
    bitwise_left_shift = _binary("bitwise_left_shift")
    bitwise_right_shift = _binary("bitwise_right_shift")
    logical_and = _logical("and")
    logical_or = _logical("or")
    logical_xor = _logical("xor")

    def sign(self: T) -> T:
        """-1, 0 or 1. For complex numbers there is `sgn`."""
        elementwise.require_real("sign", self._node)
        return self.sgn()

    def add(self: T, other: Any, *, alpha: builtins.float | None = None) -> T:
        """`self + alpha * other`, lazily."""
        return self._wrap(apply("add", self._node, _scaled(other, alpha, self._node)))

    def sub(self: T, other: Any, *, alpha: builtins.float | None = None) -> T:
        """`self - alpha * other`, lazily."""
        return self._wrap(apply("sub", self._node, _scaled(other, alpha, self._node)))

    def div(self: T, other: Any, *, rounding_mode: str | None = None) -> T:
        """`self / other`, rounded to an integer if `rounding_mode` is "floor" or "trunc"."""
        a, b = self._node, operand_of(other)
        if rounding_mode in (None, "floor"):
            return self._wrap(apply("floor_divide" if rounding_mode else "div", a, b))
        if rounding_mode != "trunc":
            raise ValueError(f"div: rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
        is_float = elementwise.is_inexact(elementwise.result_dtype([a, b]))
        return self._wrap(apply("trunc", apply("div", a, b)) if is_float else apply("quotient", a, b))

    def pow(self: T, exponent: Any) -> T:
        """`self ** exponent`. Small integer and half exponents become products and square roots."""
        return self._wrap(elementwise.power(self._node, operand_of(exponent)))

    def round(self: T, *, decimals: builtins.int = 0) -> T:
        """Round to `decimals` places. Halves go to even."""
        x, decimals = self._node, operator.index(decimals)
        if decimals == 0:
            return self._wrap(apply("round", x))
        if not x.dtype.is_floating_point:
            raise DTypeError(f"round: decimals need floats, but got {elementwise.describe([x])}")
        there, back = ("mul", "div") if decimals > 0 else ("div", "mul")
        scale = 10.0 ** abs(decimals)
        return self._wrap(apply(back, apply("round", apply(there, x, scale)), scale))

    def clamp(self: T, min: Any = None, max: Any = None) -> T:
        """Limit each element to bounds, which may be numbers or tensors."""
        low, high = (None if bound is None else operand_of(bound) for bound in (min, max))
        return self._wrap(elementwise.clamp(self._node, low, high))

    def clamp_min(self: T, min: Any) -> T:
        """`clamp` with a lower bound alone."""
        return self.clamp(min=min)

    def clamp_max(self: T, max: Any) -> T:
        """`clamp` with an upper bound alone."""
        return self.clamp(max=max)

    subtract, divide, clip = sub, div, clamp

    def where(self: T, condition: Any, other: Any) -> T:
        """`self` where the condition holds, and `other` elsewhere."""
        return self._wrap(elementwise.where(operand_of(condition), self._node, operand_of(other)))

    def masked_fill(self: T, mask: Any, value: Any) -> T:
        """`value` where the mask holds, and `self` elsewhere."""
        return self._wrap(elementwise.masked_fill(self._node, operand_of(mask), operand_of(value)))

    def nan_to_num(
        self: T,
        nan: builtins.float | None = 0.0,
        posinf: builtins.float | None = None,
        neginf: builtins.float | None = None,
    ) -> T:
        """Replace NaN and the infinities, by default with zero and the dtype's limits."""
        x, (nan, posinf, neginf) = self._node, map(number_of, (nan, posinf, neginf))
        if x.dtype.is_complex:
            parts = (part.nan_to_num(nan, posinf, neginf)._node for part in (self.real, self.imag))
            return self._wrap(complexes.from_parts(*parts))
        if not x.dtype.is_floating_point:
            return self._wrap(x)
        result, largest = x, torch.finfo(x.dtype).max
        for sign, given in ((1, posinf), (-1, neginf)):
            is_infinite = apply("eq", x, leaves.constant(sign * math.inf, x.dtype))
            result = elementwise.where(is_infinite, sign * largest if given is None else given, result)
        return self._wrap(elementwise.where(elementwise.isnan(x), nan or 0.0, result))

    def to(
        self: T,
        *targets: Any,
        dtype: torch.dtype | None = None,
        device: Any = None,
        non_blocking: builtins.bool = False,
    ) -> T:
        """Convert to a dtype, or to that of a tensor. Only a formula without tensors can take a device."""
        for target in targets:
            if isinstance(target, torch.Tensor | Expression):
                dtype, device = target.dtype, target.device
            elif isinstance(target, str | torch.device):
                device = target
            else:
                dtype = target
        node = self._node if device is None else leaves.pinned(self._node, device)
        if dtype is not None:
            node = elementwise.cast(node, leaves.supported(dtype, node.shape))
        return self._wrap(node)

    def type_as(self: T, other: Any) -> T:
        """Convert to the dtype of a tensor, a LazyTensor or a NumPy array."""
        return self.to(other.dtype)

    bool = _conversion(torch.bool)
    int = _conversion(torch.int32)
    long = _conversion(torch.int64)
    half = _conversion(torch.float16)
    bfloat16 = _conversion(torch.bfloat16)
    float = _conversion(torch.float32)
    double = _conversion(torch.float64)
    cfloat = _conversion(torch.complex64)
    cdouble = _conversion(torch.complex128)
