"""The Taylor polynomials of the exponential in few matrix products, for every backend.

They are those of Bader, Blanes and Casas, "Computing the Matrix Exponential with an Optimized Taylor
Polynomial Approximation", Mathematics 2019, 7, 1174. Every degree is put in the form of degree 18,

    y = inner + left @ right
    T(a) - I = rest + weight * y + (outer + y) @ y

whose five tables are combinations of a, a^2, a^3 and a^6. A lower degree has other coefficients and leaves
out products, so one piece of code serves a batch of mixed degrees. The identity is kept out because it would
round away what is small beside it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch

Matrix = TypeVar("Matrix")
Row = Sequence[float]

DEGREES = (1, 2, 4, 8, 12, 18)
# The least degree that needs each of a, a^2, a^3 and a^6.
DEGREES_OF_POWERS = (1, 2, 12, 18)
TABLES = ("left", "right", "inner", "outer", "rest")
# The 1-norm up to which each degree has a backward error under the unit roundoff.
_THRESHOLDS = {
    torch.float32: (1.19e-7, 5.97e-4, 5.11e-2, 5.80e-1, 1.46, 3.01),
    torch.float64: (2.22e-16, 2.58e-8, 3.39e-4, 4.99e-2, 2.99e-1, 1.09),
}
# A diagonal entry is held as its difference from 1 until that is larger than this.
MAX_DIFFERENCE = 0.5


def thresholds(dtype: torch.dtype, for_derivative: bool = False) -> tuple[float, ...]:
    """The first term that degree m leaves out is m + 1 times as large in the derivative."""
    pairs = zip(DEGREES, _THRESHOLDS[dtype], strict=True)
    return tuple(limit / (degree + 1) ** (for_derivative / degree) for degree, limit in pairs)


class Coefficients(NamedTuple):
    # For each of `TABLES`, the factors of a, a^2, a^3 and a^6.
    tables: tuple[Row, ...]
    weight: float


def _without_identity(
    left: Row = (), right: Row = (), inner: Row = (), outer: Row = (), rest: Row = ()
) -> Coefficients:
    """From T(a) = rest + (outer + y) @ y, with rows that start at the identity's factor."""
    left, right, inner, outer, rest = ((*row, *[0.0] * 5)[:5] for row in (left, right, inner, outer, rest))
    rest = [own + inner[0] * other for own, other in zip(rest, outer, strict=True)]
    return Coefficients(tuple(row[1:] for row in (left, right, inner, outer, rest)), outer[0] + 2 * inner[0])


def _degree_4() -> Coefficients:
    """I + a + a^2 @ (I/2 + a/6 + a^2/24)."""
    root = math.sqrt(24)
    return _without_identity(inner=(0, 0, 1 / root), outer=(root / 2, root / 6), rest=(1, 1))


def _degree_8() -> Coefficients:
    """I + a + y2 a^2 + (x3 a^2 + a4) @ (x4 I + x5 a + x6 a^2 + x7 a4), with a4 = a^2 @ (x1 a + x2 a^2)."""
    r, x3 = math.sqrt(177), 2 / 3
    x1, x2, y2 = x3 * (1 + r) / 88, x3 * (1 + r) / 352, (857 - 58 * r) / 630
    x4, x5, x6 = (29 * r - 271) / (315 * x3), 11 * (r - 1) / (1260 * x3), 11 * (r - 9) / (5040 * x3)
    root = math.sqrt((89 - r) / 5040) / x3  # of x7
    return _without_identity(
        left=(0, 0, root),
        right=(0, x1, x2),
        inner=(0, 0, root * x3),
        outer=(x4 / root, x5 / root, x6 / root - root * x3),
        rest=(1, 1, y2),
    )


_ROOT_12 = (0, -0.13181061013830184016, -0.02027855540589259079, -0.00675951846863086360)
COEFFICIENTS = {
    1: _without_identity(rest=(1, 1)),
    2: _without_identity(rest=(1, 1, 0.5)),
    4: _degree_4(),
    8: _degree_8(),
    12: _without_identity(
        left=_ROOT_12,
        right=_ROOT_12,
        inner=(0.21169311829980944295, 0.15822438471572672537, 0.16563516943672741501, 0.0107862779315792425),
        outer=(4.6, 0.99287510353848683614, -0.13244556105279963885, 0.0017299),
        rest=(
            -0.0186023205146205532,
            -0.00500702322573317731,
            -0.5734201229605222639,
            -0.1333996939438920597,
        ),
    ),
    18: _without_identity(
        left=(0, -0.10036558103014462001, -0.00802924648241156960, -0.00089213849804572996),
        right=(0, 0, -0.09233646193671185928, -0.01693649390020817172, -0.00001400867981820361),
        inner=(
            *(-0.09043168323908105620, -0.06764045190713819076, 0.06759613017704596461),
            *(0.02955525704293155274, -0.00001391802575160607),
        ),
        outer=(
            *(-10.96763960529620625935, 1.68015813878906197183, 0.05717798464788655127),
            *(-0.00698210122488052084, 0.00003349750170860705),
        ),
        rest=(
            0,
            0.39784974949964507615,
            1.36783778460411719923,
            0.49828962252538267756,
            -0.0006378981945947233,
        ),
    ),
}


class Algebra(Protocol[Matrix]):
    """Computes, or writes the code that does. `name` is what to call the result."""

    def product(self, name: str, degree: int, x: Matrix, y: Matrix, plus: Matrix | None = None) -> Matrix:
        """Below `degree` the product is not needed: the result may be `plus`, or without one, any matrix."""

    def tables(self, powers: Sequence[Matrix]) -> Sequence[Matrix]: ...

    def add(self, name: str, x: Matrix, y: Matrix, weighted: bool = False) -> Matrix:
        """x + y, or x + weight * y."""


def polynomial(a: Matrix, algebra: Algebra[Matrix]) -> Matrix:
    """T(a) - I."""
    a2 = algebra.product("a2", DEGREES_OF_POWERS[1], a, a)
    a3 = algebra.product("a3", DEGREES_OF_POWERS[2], a2, a)
    a6 = algebra.product("a6", DEGREES_OF_POWERS[3], a3, a3)
    left, right, inner, outer, rest = algebra.tables((a, a2, a3, a6))
    y = algebra.product("y", 8, left, right, plus=inner)
    outer, rest = algebra.add("outer", outer, y), algebra.add("rest", rest, y, weighted=True)
    return algebra.product("f", 4, outer, y, plus=rest)
