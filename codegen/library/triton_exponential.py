"""The matrix exponential in Triton's language.

All degrees share one form of five products, so a matrix picks its coefficients and skips products. On an
H200, 10,000 matrices of 64 x 64 took 0.45 ms by three float16 products, 0.85 by `tf32x3` and 1.5 in float64.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..ir import dtypes
from . import taylor
from .source import docstring, indented
from .triton_small_matrices import Entries, Form, Pair

# Each squaring doubles the error, and a decaying entry is what is left of a cancellation. Within these limits
# float32 is accurate enough, and no factor of a product leaves the range of float16.
MAX_FLOAT32_SQUARINGS = 2
MIN_FLOAT32_DIAGONAL = -2.0
TERMS_PER_LINE = 3


class _Function:
    """A Triton function on matrices, or on pairs of a matrix and its derivative."""

    def __init__(self, single: Form, is_derivative: bool) -> None:
        self.single, self.is_derivative = single, is_derivative
        self.form = Pair(single) if is_derivative else single
        self.has_lanes = isinstance(single, Entries)
        self.lines: list[str] = []

    def _write(self, *lines: str) -> None:
        self.lines += indented(lines)

    def _call(self, operation: str, *arguments: str) -> str:
        return f"{self.form[operation]}({', '.join(arguments)})"

    def _defined(self, name: str, parameters: list[str], summary: str) -> str:
        name = f"{name}_{dtypes.name_of(self.form.dtype)}"
        return self.form.definitions.add(name, parameters, *docstring(summary), *self.lines)


class _Polynomial(_Function):
    """It is the algebra that `taylor.polynomial` runs in, with names for matrices."""

    def define(self) -> str:
        dtype = f"tl.{dtypes.name_of(self.form.dtype)}"
        self._write(*(f"is{degree} = (degree == {degree}).to({dtype})" for degree in taylor.DEGREES))
        if self.has_lanes:
            self._write("highest = tl.max(degree)")
        self._write(f"return {taylor.polynomial('a', self)}")
        summary = "The Taylor polynomial of exp(a) - I. A product that the degree skips has the factor 0."
        return self._defined("taylor", ["a", "degree"], summary)

    def _factor(self, values: Sequence[float]) -> str:
        """Exactly one of the flags is 1, so the sum is exact."""
        pairs = zip(taylor.DEGREES, values, strict=True)
        terms = [f"is{degree}" if x == 1 else f"{x!r} * is{degree}" for degree, x in pairs if x]
        for start in range(0, len(terms), TERMS_PER_LINE):
            total = " + ".join(terms[start : start + TERMS_PER_LINE]).replace("+ -", "- ")
            self._write(f"c {'+=' if start else '='} {total}")
        return "c"

    def product(self, name: str, degree: int, x: str, y: str, plus: str | None = None) -> str:
        self._write(
            f"{name} = {plus or x}",
            f"if {'highest' if self.has_lanes else 'degree'} >= {degree}:",
            f"    {name} = {self._call('add_product', plus, x, y) if plus else self._call('product', x, y)}",
        )
        return name

    def tables(self, powers: Sequence[str]) -> Sequence[str]:
        for row, name in enumerate(taylor.TABLES):
            columns = zip(*(each.tables[row] for each in taylor.COEFFICIENTS.values()), strict=True)
            terms = [(values, power) for values, power in zip(columns, powers, strict=True) if any(values)]
            for count, (values, power) in enumerate(terms):
                start = ("add_scaled", name) if count else ("scaled",)
                self._write(f"{name} = {self._call(*start, self._factor(values), power)}")
        return taylor.TABLES

    def add(self, name: str, x: str, y: str, weighted: bool = False) -> str:
        weight = self._factor([each.weight for each in taylor.COEFFICIENTS.values()]) if weighted else "1"
        self._write(f"{name} = {self._call('add_scaled', x, weight, y)}")
        return name


class _Exponential(_Function):
    def define(self) -> str:
        thresholds = taylor.thresholds(self.form.dtype, self.is_derivative)
        self._scale(thresholds[-1])
        self._approximate(thresholds)
        if self.form.dtype == torch.float32:
            self._square_difference()
        else:
            self._square_with_ones()
        if self.is_derivative:
            return self._defined("derivative", ["a", "norm"], "The derivative of exp at a[0] along a[1].")
        return self._defined("exponential", ["a", "norm"], "exp(a), by scaling and squaring.")

    def _scale(self, threshold: float) -> None:
        self._write(
            'is_finite = norm < float("inf")',
            f"excess = tl.where(is_finite, norm, 0) * {1 / threshold!r}",
            "squarings = tl.ceil(tl.log2(tl.where(excess > 1, excess, 1)))",
            'scale = tl.where(is_finite, tl.exp2(-squarings), float("nan"))',
            f"a = {self._call('scaled', 'scale', 'a')}",
        )

    def _approximate(self, thresholds: Sequence[float]) -> None:
        self._write(f"degree = tl.full(norm.shape, {taylor.DEGREES[0]}, tl.int32)")
        for limit, degree in zip(thresholds, taylor.DEGREES[1:], strict=False):
            self._write(f"degree = tl.where(norm > {limit:.3g}, {degree}, degree)")
        polynomial, top = _Polynomial(self.single, self.is_derivative).define(), taylor.DEGREES[-1]
        if self.form.dtype == torch.float64 or self.is_derivative:
            self._write(f"f = {polynomial}(a, degree)")
            return
        self._write(
            f"if degree == {top}:  # the usual case gets a copy with its coefficients folded in",
            f"    f = {polynomial}(a, tl.full((), {top}, tl.int32))",
            "else:",
            f"    f = {polynomial}(a, degree)",
        )

    def _square_difference(self) -> None:
        self._write(
            "for _ in range(squarings.to(tl.int32)):  # (I + f)^2 - I",
            f"    f = {self._call('add_product', self._call('scaled', '2', 'f'), 'f', 'f')}",
            f"return {'f[1]' if self.is_derivative else self._call('add_ones', 'f', self._identity())}",
        )

    def _square_with_ones(self) -> None:
        square = self._call("add_product", self._call("cross_terms", "f", "ones"), "f", "f")
        loop = "step in range(tl.max(squarings.to(tl.int32)))"
        self._write(
            "# The matrix is ones + f. A 1 stays apart for as long as its entry is near 1.",
            f"ones = {self._identity()}",
            f"for {loop if self.has_lanes else '_ in range(squarings.to(tl.int32))'}:",
            f"    f, ones = {self._call('absorb', 'f', 'ones')}",
            f"    f = {self._call('either', 'step < squarings', square, 'f') if self.has_lanes else square}",
            f"return {'f[1]' if self.is_derivative else self._call('add_ones', 'f', 'ones')}",
        )

    def _identity(self) -> str:
        return f"{self.single['identity']}(norm)"


def exponential(form: Form, matrices: Sequence[str], norm: str | None = None) -> str:
    """The code for the exponential of one matrix, or for its derivative if a change follows."""
    function = _Exponential(form, is_derivative=len(matrices) == 2).define()
    argument = f"({', '.join(matrices)})" if matrices[1:] else matrices[0]
    norm = norm or f"{form['one_norm']}({matrices[0]})"
    return f"{function}({argument}, {norm})"
