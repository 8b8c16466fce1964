"""A kernel of the dot schedule in Triton's language: a tile of rows by columns, and a loop for each dot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ... import ir
from ...analysis import access, dots
from ...analysis.loops import Loop
from ...ir import Expr, Fold, Load, Var
from ...ir.kernels import DotKernel, GpuKernel
from ...ir.reductions import DOTS
from ...library.source import Definitions, indented
from .. import text
from ..text import Text
from .assembly import ROUND_TO_BFLOAT16
from .kernel import KernelWriter
from .triton_ops import filled

IN_BFLOAT16 = """\
    \"\"\"A bfloat16 is the upper half of a float32, and three of them hold all its bits.\"\"\"
    high = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    middle = ((x - high).to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), middle.to(tl.bfloat16), (x - high - middle).to(tl.bfloat16)"""
_ROUNDED = f"""\
    \"\"\"To bfloat16, in the upper half of a register. A plain conversion takes as long as an exp.\"\"\"
    return tl.inline_asm_elementwise("{ROUND_TO_BFLOAT16}", "=r,r", [x], tl.float32, True, 1)"""
_IN_FLOAT16 = """\
    \"\"\"Each line of terms is scaled by a power of two, to near the top of float16's range.\"\"\"
    exponent = tl.maximum(tl.max(tl.abs(x), {axis}, keep_dims=True).to(tl.int32, bitcast=True) >> 23, 15)
    x *= ((268 - exponent) << 23).to(tl.float32, bitcast=True)
    high = x.to(tl.float16)
    return ((exponent - 14) << 23).to(tl.float32, bitcast=True), high{low}"""
_LOW = ", (x - high.to(tl.float32)).to(tl.float16)"
_PIECES = {1: ("high",), 2: ("high", "low"), 3: ("high", "middle", "low")}
# Scaled operands are below 2**15 and off by up to 2**-25, which leaves 17 bits of a product of this size.
LEAST_PRODUCT = 2.0**13
LEAST_SCALE = 2.0**-126


class _Operand(NamedTuple):
    pieces: Sequence[Text]
    # What its pieces are multiples of, if they are scaled. It is the same in every step if they are packed.
    scale: Text | None = None


class DotWriter(KernelWriter):
    def __init__(self, kernel: GpuKernel, definitions: Definitions) -> None:
        super().__init__(kernel, definitions)
        assert isinstance(kernel, DotKernel)
        self.rows, self._pieces, self._alarm = self.tile[0], kernel.pieces, kernel.alarm
        self._held: dict[tuple[Expr, Var, int], _Operand] = {}
        # For each row of a quick dot: its largest product and its largest scale so far.
        self._ranges: dict[Fold, list[Text]] = {}

    def body(self) -> None:
        task = self.kernel.task
        found, outer = dots.dots_in(self.nodes), dots.folds_under(task.values)
        zeros = filled((self.kernel.blocks[self.rows], 1), ir.const(0, torch.float32))
        for dot in found:
            if self._alarm and dot.reduction == "quick_dot":
                self._ranges[dot] = [self.assign(noun, zeros) for noun in ("peak", "scale")]
            if dot not in outer and self._is_one_step(dot):
                for side, operand in enumerate(dots.oriented(dot, self.rows)):
                    if operand.free <= {*task.axes, dot.var}:
                        self._held[operand, dot.var, side] = self._operand(dot, operand, side, None)
        super().body()
        if self._ranges and self._alarm:
            self._raise_alarm(self.argument(self._alarm))

    def _raise_alarm(self, alarm: str) -> None:
        doubts = (
            f'~({peak} < float("inf")) | (({peak} < {scale} * {LEAST_PRODUCT}) & ({scale} > {LEAST_SCALE}))'
            for peak, scale in self._ranges.values()
        )
        any_doubt = " | ".join(self.assign("is_doubtful", each).code for each in doubts)
        with self.block(f"if tl.max(tl.where({self.masks[self.rows]} & ({any_doubt}), 1, 0)) > 0:"):
            self.line(f"tl.store({alarm}, 1)")

    def compute(
        self, roots: Sequence[Expr] = (), named: Sequence[Expr] = (), nouns: Mapping[Expr, str] | None = None
    ) -> None:
        """Dots come first, so that no other tile takes registers while they run."""
        own = (ir.part(dot, 0) for dot in dots.dots_in(dots.folds_under([*named, *roots])))
        super().compute(named=[each for each in own if each not in self.known])
        super().compute(roots, named, nouns)

    def apply(self, node: ir.Apply) -> Text:
        half = node.args[0]
        is_rounding = node.op == "cast" and ir.is_op(half, "cast") and half.dtype == torch.bfloat16
        if is_rounding and node.dtype == half.args[0].dtype == torch.float32 and dots.folds_under([node]):
            return text.call(self.definitions.add("rounded", ["x"], _ROUNDED), self.text(half.args[0]))
        return super().apply(node)

    def loop(self, loop: Loop) -> None:
        own = dots.dots_in(loop.folds)
        for dot in own:
            self.known[ir.part(dot, 0)] = self._dot(dot)
        if others := tuple(fold for fold in loop.folds if fold.reduction not in DOTS):
            super().loop(Loop(loop.var, loop.span, others))

    def _is_one_step(self, dot: Fold) -> bool:
        return dot.is_total and dot.var.extent <= self.kernel.blocks[dot.var]

    def _dot(self, dot: Fold) -> Text:
        operands = dots.oriented(dot, self.rows)
        (columns,) = (each for each in self.tile if each in operands[1].free and each is not dot.var)
        shape = self.shape({self.rows, columns})
        total = self.assign("product", filled(shape, ir.const(0, dot.dtype)))
        scales = [self.text(x.args[0]) if ir.is_op(x, "scaled_pieces") else None for x in operands]
        largest = list(scales)
        if dot in self._ranges:
            shapes = [(shape[0], 1), (1, shape[1])]
            least = [filled(size, ir.const(LEAST_SCALE, dot.dtype)) for size in shapes]
            largest = [x or self.assign("largest", start) for x, start in zip(scales, least, strict=True)]
        with self._steps(dot) as start:
            tiles = [
                self._held.get((operand, dot.var, side)) or self._operand(dot, operand, side, start)
                for side, operand in enumerate(operands)
            ]
            self._multiply(dot, total, *tiles)
            for tile, top in zip(tiles, largest, strict=True):
                if tile.scale and top:
                    self.line(f"{top} = tl.maximum({top}, {tile.scale})")
        for scale in filter(None, reversed(scales)):
            self.line(f"{total} *= {scale}")
        if dot in self._ranges:
            (peak, scale), merge = self._ranges[dot], self.merge_function("max", dot.operands)
            sizes = self.assign(
                "sizes", f"tl.where({self.masks[columns]}, tl.abs({total}) * (1 / {largest[1]}), 0)"
            )
            self.line(f"{peak} = {merge}({peak}, tl.reduce({sizes}, 1, {merge}, keep_dims=True))")
            self.line(f"{scale} = tl.maximum({scale}, {largest[0]})")
        return total

    @contextmanager
    def _steps(self, dot: Fold) -> Iterator[str | None]:
        if self._is_one_step(dot):
            yield None
            return
        start = self.names.new(f"{self.variable(dot.var)}_start")
        steps = text.call("range", *map(self.text, dot.span[:2]), self.kernel.blocks[dot.var])
        with self.block(f"for {start} in {steps}:"):
            yield start

    def _operand(self, dot: Fold, operand: Expr, side: int, start: str | None) -> _Operand:
        """One step's tile of it. The terms are the columns of the left one, and the rows of the right."""
        over, noun = dot.var, ("left", "right")[side]
        name, dimension = self.variable(over), self.dimensions[over]
        self.variables[over], self.dimensions[over] = self.names.new(f"{name}_{noun}"), 1 - side
        with self.assuming({over: Text(self.variables[over])}):
            self.spread(over, start, dot.span[1])
            is_packed = ir.is_op(operand, "scaled_pieces")
            if is_packed:  # pieces of a zero are zeros
                for load in (x for x in access.loads_in(ir.walk(operand.args[1:])) if over in x.free):
                    self.known[load] = self.assign(noun, self._with_zeros(load, over))
                self.compute(named=operand.args[1:])
                tiles = list(map(self.text, operand.args[1:]))
            else:
                value = operand.args[0] if dot.reduction == "half_dot" else operand
                tiles = [self.assign(noun, self._with_zeros(value, over))]
        self.variables[over], self.dimensions[over] = name, dimension
        if is_packed or dot.reduction == "half_dot" or dot.dtype == torch.float64:
            return _Operand(tiles)
        if dot.reduction == "dot":
            split = text.call(self.definitions.add("in_bfloat16", ["x"], IN_BFLOAT16), *tiles)
            return _Operand([*map(Text, self.assign_all([f"{noun}_{x}" for x in _PIECES[3]], split))])
        body = _IN_FLOAT16.format(axis=1 - side, low=_LOW * (self._pieces - 1))
        split = text.call(self.definitions.add(f"{noun}_in_float16", ["x"], body), *tiles)
        scale, *pieces = map(
            Text, self.assign_all([f"{noun}_{x}" for x in ("scale", *_PIECES[self._pieces])], split)
        )
        return _Operand(pieces, scale)

    def _with_zeros(self, value: Expr, over: Var) -> Text:
        """Beyond the last term. A load that needs nothing more goes straight to the tensor cores."""
        if isinstance(value, Load) and not (
            value.buffer.rounded > bool(value.buffer.padded) and value.args[-1] is over
        ):
            self.compute(value.args)
            return text.call("tl.load", self.pointer(value), *self.mask(value), "other=0.0")
        self.compute([value])
        return text.call("tl.where", self.masks[over], self.text(value), "0.0")

    def _multiply(self, dot: Fold, total: Text, left: _Operand, right: _Operand) -> None:
        if dot.reduction == "half_dot" or dot.dtype == torch.float64:
            wide = ["out_dtype=tl.float64"] * (dot.dtype == torch.float64)
            self.line(f"{total} = {text.call('tl.dot', *left.pieces, *right.pieces, total, *wide)}")
            return
        is_swapped = dots.oriented(dot, self.rows) != dots.operands_of(dot)
        products = text.call(self._products(len(left.pieces), is_swapped), *left.pieces, *right.pieces)
        products = text.infix(products, "*", 7, right.scale) if right.scale else products
        if self._is_one_step(dot):
            self.line(f"{total} = {text.infix(products, '*', 7, left.scale) if left.scale else products}")
            return
        # Triton would leave a plain addition to the tensor cores, whose rounding drifts.
        self.line(f"{total} = tl.fma({products}, {left.scale or 1.0}, {total})")

    def _products(self, count: int, is_swapped: bool) -> str:
        """The smallest come first, in an order that does not depend on which operand has the rows."""
        left, right = ([f"{side}_{label}" for label in _PIECES[count]] for side in ("left", "right"))
        pairs = [(p, q) for p in range(count) for q in range(count) if p + q < count]
        pairs.sort(key=lambda pair: (-sum(pair), pair[is_swapped]))
        lines = [
            f"total = tl.dot({left[p]}, {right[q]}{', total' * (k > 0)})" for k, (p, q) in enumerate(pairs)
        ]
        if count == 3:
            lines[-1:-1] = ["# Only the high piece of an infinity counts."]
            lines[-1:-1] = ['total = tl.where(tl.abs(total) < float("inf"), total, 0.0)']
        return self.definitions.add("products", [*left, *right], *indented([*lines, "return total"]))
