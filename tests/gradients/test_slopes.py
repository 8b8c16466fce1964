"""The derivative table against `sympy.diff` of formulas that are written here, not by `to_sympy`."""

import itertools

import mpmath
import pytest
import sympy
import torch

from lazyops import LazyTensor
from lazyops._gradients.slopes import SLOPES
from lazyops._graph import elementwise, walk
from lazyops._graph.complexes.arithmetic import WITH_KNOWN_VALUE

pytestmark = pytest.mark.usefixtures("any_backend")

a, b = sympy.symbols("a b", real=True)

ANYWHERE = [-3.7, -1.2, -0.3, 0.01, 0.6, 2.4]
POSITIVE = [0.003, 0.4, 1.0, 2.7, 41.5]
INSIDE_ONE = [-0.97, -0.4, 0.0, 0.2, 0.85]
# Every sign and order, with no tie and no whole quotient.
PAIRS = list(itertools.product([-2.3, -0.4, 0.7, 3.1], [-1.7, -0.6, 0.3, 1.9]))


def pieces(chosen, condition, other):
    return sympy.Piecewise((chosen, condition), (other, True))


def staircase(value, level):
    """Away from its jumps, a rounding is the constant that it rounds to. sympy knows no slope for `floor`."""
    return sympy.Piecewise(*((n, sympy.Eq(level(value), n)) for n in range(-12, 13)))


def toward_zero(value):
    return sympy.sign(value) * sympy.floor(abs(value))


FORMULAS = {
    "add": (a + b, PAIRS),
    "sub": (a - b, PAIRS),
    "rounded_sub": (a - b, PAIRS),
    "mul": (a * b, PAIRS),
    "div": (a / b, PAIRS),
    "pow": (a**b, [(abs(x) + 0.1 * (x < 0), y) for x, y in PAIRS]),
    "fmod": (a - b * staircase(a / b, toward_zero), PAIRS),
    "remainder": (a - b * staircase(a / b, sympy.floor), PAIRS),
    "floor_divide": (staircase(a / b, sympy.floor), PAIRS),
    "atan2": (sympy.atan2(a, b), PAIRS),
    "hypot": (sympy.sqrt(a**2 + b**2), PAIRS),
    "copysign": (pieces(a, a * b > 0, -a), PAIRS),
    "xlogy": (a * sympy.log(b), [(x, abs(y)) for x, y in PAIRS]),
    "logaddexp": (sympy.log(sympy.exp(a) + sympy.exp(b)), PAIRS),
    "maximum": (pieces(a, a > b, b), PAIRS),
    "minimum": (pieces(a, a < b, b), PAIRS),
    "clamp_min": (pieces(b, a < b, a), PAIRS),
    "clamp_max": (pieces(b, a > b, a), PAIRS),
    "where": (pieces(a, a + b > 0, b), PAIRS),
    "relu": (pieces(a, a > 0, 0), ANYWHERE),
    "neg": (-a, ANYWHERE),
    "abs": (pieces(a, a > 0, -a), ANYWHERE),
    "exp": (sympy.exp(a), ANYWHERE),
    "exp2": (2**a, ANYWHERE),
    "expm1": (sympy.exp(a) - 1, ANYWHERE),
    "log": (sympy.log(a), POSITIVE),
    "log_scaled": (sympy.log(a), [1.0, 2.7, 41.5]),
    "log2": (sympy.log(a, 2), POSITIVE),
    "log10": (sympy.log(a, 10), POSITIVE),
    "log1p": (sympy.log(1 + a), INSIDE_ONE + POSITIVE),
    "sqrt": (sympy.sqrt(a), POSITIVE),
    "norm_root": (sympy.sqrt(a), POSITIVE),
    "rsqrt": (1 / sympy.sqrt(a), POSITIVE),
    "sigmoid": (1 / (1 + sympy.exp(-a)), ANYWHERE),
    **{name: (getattr(sympy, name)(a), ANYWHERE) for name in ("sin", "cos", "tan", "atan", "erf", "erfc")},
    **{name: (getattr(sympy, name)(a), ANYWHERE) for name in ("sinh", "cosh", "tanh", "asinh")},
    **{name: (getattr(sympy, name)(a), INSIDE_ONE) for name in ("asin", "acos", "atanh", "erfinv")},
    "acosh": (sympy.acosh(a), [1.02, 1.5, 7.0, 300.0]),
    "lgamma": (sympy.log(sympy.gamma(a) ** 2) / 2, ANYWHERE + POSITIVE),
    "floor": (staircase(a, sympy.floor), ANYWHERE),
    "ceil": (staircase(a, sympy.ceiling), ANYWHERE),
    "round": (staircase(a + sympy.S.Half, sympy.floor), ANYWHERE),
    "trunc": (staircase(a, toward_zero), ANYWHERE),
    "sign": (pieces(1, a > 0, -1), ANYWHERE),
}


def lazily(op, *operands):
    """Some ops have no method of their own, so all are built as nodes."""
    if op == "where":
        return operands[0].where(operands[0] + operands[1] > 0, operands[1])
    return LazyTensor._wrap(elementwise.apply(op, *(each._node for each in operands)))


def gradients(values, tensors):
    if not values.requires_grad:
        return [torch.zeros_like(tensor) for tensor in tensors]
    return torch.autograd.grad(values.sum(), tensors, create_graph=True, materialize_grads=True)


def assert_matches(actual, formula, symbols, points):
    function = sympy.lambdify(symbols, formula, "mpmath")
    with mpmath.workdps(40):
        exact = [float(function(*map(mpmath.mpf, point))) for point in points.tolist()]
    expected = torch.tensor(exact, dtype=torch.float64)
    torch.testing.assert_close(
        actual.detach(), expected, rtol=1e-11, atol=1e-14, msg=f"{formula}: {{}}".format
    )


def check_two_orders(build, formula, points):
    points = torch.tensor(points, dtype=torch.float64).reshape(len(points), -1)
    symbols = (a, b)[: points.shape[1]]
    tensors = [column.clone().requires_grad_() for column in points.T]
    values = build(*map(LazyTensor, tensors)).materialize()
    assert_matches(values, formula, symbols, points)
    for first, slope in zip(symbols, gradients(values, tensors), strict=True):
        assert_matches(slope, sympy.diff(formula, first), symbols, points)
        for second, curvature in zip(symbols, gradients(slope, tensors), strict=True):
            assert_matches(curvature, sympy.diff(formula, first, second), symbols, points)


def test_every_op_in_the_table_has_a_formula():
    """The tests of complex numbers and of selections have the others."""
    assert FORMULAS.keys() == SLOPES.keys() - WITH_KNOWN_VALUE - {"detach_unless"}


@pytest.mark.parametrize("op", sorted(FORMULAS))
def test_first_and_second_derivatives(op):
    check_two_orders(lambda *operands: lazily(op, *operands), *FORMULAS[op])


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.5, -2.5])
def test_constant_powers(exponent):
    points = POSITIVE if exponent % 1 else ANYWHERE + [0.0] * (exponent >= 0)
    assert "constant" in {node.kind for node in walk([(LazyTensor(torch.ones(1)) ** exponent)._node])}
    check_two_orders(lambda x: x**exponent, a ** sympy.Rational(exponent), points)


def test_powers_with_a_number_that_is_passed_to_the_kernel():
    check_two_orders(lambda x: x**1.25, a ** sympy.Rational(5, 4), POSITIVE)
    check_two_orders(lambda x: x**19, a**19, ANYWHERE)
    check_two_orders(lambda x: 3**x, 3**a, ANYWHERE)
