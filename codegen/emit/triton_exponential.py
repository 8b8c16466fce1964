"""The matrix exponential in Triton's language."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from codegen import dtypes, ir, taylor
from codegen.emit import text
from codegen.emit.module import docstring, wrapped
from codegen.emit.triton_ops import type_name
from codegen.emit.triton_small_matrices import Entries, Form, Pair, Tile
from codegen.emit.triton_tiles import TileWriter
from codegen.ir import Load

# Each squaring doubles the error, and a decaying entry is what is left of a cancellation. Within these limits
# float32 is accurate enough.
MAX_FLOAT32_SQUARINGS = 2
MIN_FLOAT32_DIAGONAL = -2.0


class _Exponential:
    """Writes the function from a matrix and its norm to its exponential, or from a pair to the derivative."""

    def __init__(self, single: Form, is_derivative: bool) -> None:
        self.single, self.is_derivative = single, is_derivative
        self.form = Pair(single) if is_derivative else single
        self.has_lanes = isinstance(single, Entries)
        self.thresholds = taylor.thresholds(single.dtype, is_derivative)
        self.lines: list[str] = []

    def _write(self, *lines: str) -> None:
        self.lines += [f"    {line}" for line in lines]

    def _call(self, name: str, operation: str, *arguments: str) -> str:
        self.lines.append(wrapped(f"    {name} = {self.form[operation]}(", list(arguments), ")"))
        return name

    def define(self) -> str:
        self._scale()
        self._choose_degree()
        f = taylor.polynomial("a", self)
        self._write(f"# So far {f} = exp(a) - I.")
        self._square(f)
        summary = "The derivative of exp at a[0] along a[1]" if self.is_derivative else "exp(a)"
        name = f"{'derivative' if self.is_derivative else 'exponential'}_{dtypes.name_of(self.form.dtype)}"
        lines = [*docstring(f"{summary}, by scaling, a Taylor polynomial and squaring."), *self.lines]
        return self.form.definitions.add(name, ["a", "norm"], lines)

    def _scale(self) -> None:
        self._write(
            'is_finite = norm < float("inf")',
            f"excess = tl.where(is_finite, norm, 0) * {1 / self.thresholds[-1]!r}",
            "squarings = tl.ceil(tl.log2(tl.where(excess > 1, excess, 1)))",
        )
        self._call("a", "scaled", 'tl.where(is_finite, tl.exp2(-squarings), float("nan"))', "a")

    def _choose_degree(self) -> None:
        self._write(f"degree = tl.full(norm.shape, {taylor.DEGREES[0]}, tl.int32)")
        for limit, degree in zip(self.thresholds, taylor.DEGREES[1:], strict=False):
            self._write(f"degree = tl.where(norm > {limit:.3g}, {degree}, degree)")
        self._write(*(f"is{degree} = (degree == {degree}).to(norm.dtype)" for degree in taylor.DEGREES))
        if self.has_lanes:
            self._write("highest = tl.max(degree)")

    def _square(self, f: str) -> None:
        form, identity = self.form, f"{self.single['identity']}(norm)" if self._needs_ones else ""
        count = "tl.max(squarings.to(tl.int32))" if self.has_lanes else "squarings.to(tl.int32)"
        if form.dtype == torch.float32:
            self._write(
                f"for _ in range({count}):",
                f"    {f} = {form['add_product']}({form['scaled']}(2, {f}), {f}, {f})",
            )
        else:
            square = f"{form['add_product']}({form['cross_terms']}({f}, ones), {f}, {f})"
            self._write(
                "# A 1 of the diagonal stays apart for as long as its entry is near 1.",
                f"ones = {identity}",
                f"for {'step' if self.has_lanes else '_'} in range({count}):",
                f"    {f}, ones = {form['absorb']}({f}, ones)",
                f"    {f} = {form['either']}(step < squarings, {square}, {f})"
                if self.has_lanes
                else f"    {f} = {square}",
            )
            identity = "ones"
        self._write(f"return {f}[1]" if self.is_derivative else f"return {form['add_ones']}({f}, {identity})")

    @property
    def _needs_ones(self) -> bool:
        return self.form.dtype == torch.float64 or not self.is_derivative

    def product(self, name: str, degree: int, x: str, y: str, plus: str | None = None) -> str:
        value = text.call(self.form["add_product"], plus, x, y) if plus else text.call(self.form["product"], x, y)
        self._write(
            f"{name} = {plus or x}",
            f"if {'highest' if self.has_lanes else 'degree'} >= {degree}:",
            f"    {name} = {value}",
        )
        return name

    def tables(self, powers: Sequence[str]) -> Sequence[str]:
        for row, name in enumerate(taylor.TABLES):
            factors = zip(*(each.tables[row] for each in taylor.COEFFICIENTS.values()), strict=True)
            first, *others = [(_by_degree(c), x) for c, x in zip(factors, powers, strict=True) if any(c)]
            self._call(name, "scaled", *first)
            for term in others:
                self._call(name, "add_scaled", name, *term)
        return taylor.TABLES

    def add(self, name: str, x: str, y: str, weighted: bool = False) -> str:
        weight = _by_degree([each.weight for each in taylor.COEFFICIENTS.values()]) if weighted else "1"
        return self._call(name, "add_scaled", x, weight, y)


def _by_degree(values: Sequence[float]) -> str:
    """Exactly one of the flags is 1, so the sum is exact."""
    terms = (
        f"is{degree}" if value == 1 else f"{value!r} * is{degree}"
        for degree, value in zip(taylor.DEGREES, values, strict=True)
        if value
    )
    return " + ".join(terms).replace("+ -", "- ")


class ExponentialWriter(TileWriter):
    def body(self) -> None:
        task = self.kernel.task
        operands = [each for each in task.values if isinstance(each, Load)]
        if self.kernel.whole:
            self._in_tile(task.targets[0], operands)
        else:
            self._in_threads(task.targets[0], operands)

    def _loaded(self, access: Load) -> str:
        return text.call("tl.load", self._pointer(access), *self._mask(access), "other=0").code

    def _store(self, access: Load, value: str) -> None:
        self.line(text.call("tl.store", self._pointer(access), value, *self._mask(access)).code)

    def _evaluate(self, form: Form, matrices: Sequence[str], norm: str | None = None) -> str:
        function = _Exponential(form, is_derivative=len(matrices) == 2).define()
        argument = f"({', '.join(matrices)})" if matrices[1:] else matrices[0]
        return text.call(function, argument, norm or f"{form['one_norm']}({matrices[0]})").code

    def _in_threads(self, target: Load, operands: Sequence[Load]) -> None:
        size = target.buffer.shape[-1]

        def entries(corner: Load) -> list[Load]:
            batch = corner.args[0]
            axis = [ir.const(k, batch.dtype) for k in range(size)]
            return [ir.load(corner.buffer, (batch, i, j)) for i in axis for j in axis]

        widening = ".to(tl.float64)" * (target.dtype != torch.float64)
        matrices = ["matrix", "change"][: len(operands)]
        for name, operand in zip(matrices, operands, strict=True):
            self.line(f"{name} = (")
            for entry in entries(operand):
                self.line(f"    {self._loaded(entry)}{widening},")
            self.line(")")
        result = self.assign("result", self._evaluate(Entries(self.definitions, torch.float64, size), matrices))
        for position, entry in enumerate(entries(target)):
            self._store(entry, f"{result}[{position}]")

    def _in_tile(self, target: Load, operands: Sequence[Load]) -> None:
        row, column = (self.variables[each] for each in self.kernel.whole)
        narrow, wide = (
            Tile(self.definitions, dtype, self.kernel.blocks[self.kernel.whole[0]])
            for dtype in (torch.float32, torch.float64)
        )
        names = zip(("matrix", "change"), operands, strict=False)
        matrices = [self.assign(name, self._loaded(operand)).code for name, operand in names]
        if target.dtype == torch.float64:
            self._store(target, self._evaluate(wide, matrices))
            return
        limit = taylor.thresholds(torch.float32, len(operands) == 2)[-1] * 2**MAX_FLOAT32_SQUARINGS
        self.line("# A matrix with a large norm, or with an entry that decays fast, takes float64.")
        decays = self.assign("decays", f"({row} == {column}) & (matrix < {MIN_FLOAT32_DIAGONAL})")
        norm = self.assign("norm", f'{narrow["one_norm"]}(tl.where({decays}, float("inf"), matrix))')
        with self.block(f"if {norm} < {limit:.3g}:"):
            self._store(target, self._evaluate(narrow, matrices, norm.code))
        with self.block("else:"):
            widened = [self.assign(f"wide_{x}", f"{x}.to({type_name(wide.dtype)})").code for x in matrices]
            self._store(target, self._evaluate(wide, widened))
