"""A kernel of the matrix schedule in Triton's language: tiles of halves, products and lanes of states."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from ... import ir
from ...analysis.loops import Loop
from ...ir import Apply, Const, Expr, Fold, Load, Var, ranges
from ...ir.kernels import (
    CHUNK,
    HELD_WIDTH,
    LANES,
    GpuKernel,
    MatrixKernel,
    padded_width,
    row_start,
    tile_width,
)
from ...ir.reductions import REDUCTIONS, Rescaling
from ...library.source import Definitions, indented
from ...transform import ranged_loops
from .. import text
from ..text import Text
from .kernel import KernelWriter
from .triton_ops import filled, type_name

# Axes 3 and 1 are reduced one after the other: Triton 3.6 sums them wrongly as one axis, in some layouts.
_BY_LANE = f"""\
    \"\"\"Each thread holds one place of axis 2, so that reducing axes 3 and 1 moves no data.\"\"\"
    return tl.reshape(tile, (tile.shape[0], tile.shape[1] // {2 * LANES}, {LANES}, 2))"""

_SCALE_WEIGHT = """\
    \"\"\"Each row of weights is scaled by a power of two, to near the top of float16's range.\"\"\"
    exponent = tl.maximum(tl.max(tl.abs(weight), 1, keep_dims=True).to(tl.int32, bitcast=True) >> 23, 15)
    unit = ((exponent - 14) << 23).to(tl.float32, bitcast=True)
    weight *= ((268 - exponent) << 23).to(tl.float32, bitcast=True)"""

_SPLIT_WEIGHT = """\
    upper = (weight.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    weight_high, weight_low = upper.to(tl.float16), (weight - upper).to(tl.float16)"""

_PIECES = ("high", "middle", "low")


def _of_lanes(function: str, terms: Text | str) -> Text:
    return text.call(function, text.call(function, terms, 3), 1)


def _piece_names(side: str, count: int) -> list[str]:
    return [side] if count == 1 else [f"{side}_{label}" for label in _PIECES[:: 2 if count == 2 else 1]]


def _products(left: Sequence[str], right: Sequence[str], order: int) -> list[str]:
    """The smallest products come first, since tensor cores round toward zero as they add."""
    pairs = [(p, q) for p in range(len(left)) for q in range(len(right)) if p + q < order]
    pairs.sort(key=lambda pair: -sum(pair))
    lines = [f"total = tl.dot({left[p]}, {right[q]}{', total' * (k > 0)})" for k, (p, q) in enumerate(pairs)]
    return indented([*lines[:-1], lines[-1].replace("total =", "return", 1)])


class MatrixWriter(KernelWriter):
    kernel: MatrixKernel

    def __init__(self, kernel: GpuKernel, definitions: Definitions) -> None:
        super().__init__(kernel, definitions)
        assert kernel.sweep is not None
        self.rows, (self.terms, self.span) = self.tile[0], kernel.sweep
        self.variable(self.terms)
        self.lanes_shape = kernel.blocks[self.rows], LANES
        stores = list(zip(kernel.task.targets, kernel.task.values, strict=False))
        self.streamed = [store for store in stores if self.terms in store[0].free]
        self.final = [store for store in stores if store not in self.streamed]

    def body(self) -> None:
        if marker := ranges.marker_in(self.span):
            self.known[marker] = self.text(marker.args[-1])
        self.compute(named=self.kernel.steady((*self.span, *(value for _, value in self.streamed))))
        if not any(fold.var is self.terms for fold in self.kernel.task.folds()):
            self.loop(Loop(self.terms, self.span, ()))
        self.store(self.final)

    @contextmanager
    def _walking(self, over: Var, span: ir.Span, body: Iterable[Expr]) -> Iterator[str]:
        """Under a block mask the states stay in their lanes from range to range, so each term is masked."""
        with ExitStack() as scope:
            if over is self.terms and ranges.marker_in(span):
                entry, entries, span, is_own, _ = ranged_loops.visit(over, span, self.tile)
                assert is_own is not None
                self.variables[entry] = self.names.new("entry")
                self.compute(named=entries[:2], nouns={entries[0]: "first", entries[1]: "last"})
                scope.enter_context(super()._walking(entry, entries, ()))
                stop = ir.apply("where", is_own, span[1], 0)
                self.compute(named=[*span[:2], stop], nouns={span[0]: "start", span[1]: "stop"})
                self.known.update((x, self.text(stop)) for x in self.nodes if ir.is_op(x, "stop_of_range"))
            yield scope.enter_context(super()._walking(over, span, body))

    def load(self, node: Load) -> Text:
        """A load of halves stands for a tile of them, or for a tile of pointers if it is too wide to hold."""
        if not (width := tile_width(node)):
            return super().load(node)
        name, column = self.argument(node.buffer), node.args[-1]
        if node.buffer.tiles and isinstance(column, Var):
            held = ir.load(node.buffer, [*node.args[:-1], ir.const(0, column.dtype)])
            if held in self.known and width <= self.kernel.blocks[column]:
                return text.call("tl.trans", self.known[held])
            return self.assign(
                f"{name}_tile", text.call("tl.load", self.pointer(node, transposed=self.terms))
            )
        expand = "None, :" if self.rows in node.free else ":, None"
        start = row_start(width, column.dtype)
        first = ir.load(node.buffer, (ir.const(0, at.dtype) if at is start else at for at in node.args))
        pointer = f"{self.pointer(first)} + tl.arange(0, {width if width <= HELD_WIDTH else CHUNK})[{expand}]"
        if width > HELD_WIDTH:
            return self.assign(f"{name}_start", pointer)
        return self.assign(f"{name}_tile", text.call("tl.load", pointer))

    def apply(self, node: Apply) -> Text:
        if node.op == "inner_product":
            return self.assign("inner", self._inner_product(node.args))
        if node.op == "outer_product":
            return self._outer_product(*node.args)
        if node.op == "scaled_product":
            return self._scaled_product(*node.args)
        return super().apply(node)

    def _inner_product(self, pieces: Sequence[Expr]) -> Text:
        count, first = len(pieces) // 2, pieces[0]
        left, right = _piece_names("left", count), _piece_names("right", count)
        function = self.definitions.add("inner_product", [*left, *right], *_products(left, right, count))
        assert isinstance(first, Load)
        if tile_width(first) <= HELD_WIDTH:
            return text.call(function, *map(self.text, pieces))
        total = self.assign("inner", filled(self.shape({self.rows, self.terms}), ir.const(0, torch.float32)))
        width = self.text(padded_width(first))
        start = self.names.new("start")
        with self.block(f"for {start} in range(0, {width}, {CHUNK}):"):
            chunks = [self.assign("chunk", f"tl.load({self.text(piece)} + {start})") for piece in pieces]
            if self.kernel.chains:
                self.line(f"{total} += {text.call(function, *chunks)}")
            else:
                self._add_rounded(total, text.call(function, *chunks))
        return total

    def _add_rounded(self, total: Text, products: Text) -> None:
        """Triton would leave a plain addition to the tensor cores, whose rounding drifts."""
        self.line(f"{total} = tl.fma({products}, 1.0, {total})")

    def _outer_product(self, order: Expr, weight: Expr, *pieces: Expr) -> Text:
        assert isinstance(order, Const)
        left, right = _piece_names("weight", int(order.value)), _piece_names("table", len(pieces))
        lines = []
        # A bfloat16 is the upper half of a float32, and a mask is the quickest way to it.
        for name in left[:-1]:
            lines.append("upper = (weight.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)")
            lines.append(f"{name}, weight = upper.to(tl.bfloat16), weight - upper")
        lines.append(f"{left[-1]} = weight.to({type_name(pieces[0].dtype)})")
        body = [*indented(lines), *_products(left, right, int(order.value))]
        function = self.definitions.add("outer_product", ["weight", *right], *body)
        return text.call(function, self._on_tile(weight), *map(self.text, pieces))

    def _scaled_product(self, weight: Expr, *pieces: Expr) -> Text:
        left, right = _piece_names("weight", len(pieces)), _piece_names("table", len(pieces))
        split = _SPLIT_WEIGHT if pieces[1:] else "    weight = weight.to(tl.float16)"
        products = "\n".join(_products(left, right, len(pieces))) + " * unit"
        function = self.definitions.add("scaled_product", ["weight", *right], _SCALE_WEIGHT, split, products)
        return text.call(function, self._on_tile(weight), *map(self.text, pieces))

    def _on_tile(self, value: Expr) -> Text:
        if {self.rows, self.terms} <= value.free:
            return self.text(value)
        return text.call("tl.broadcast_to", self.typed(value), self.shape({self.rows, self.terms}))

    def _in_lanes(self, value: Expr) -> Text:
        return text.call(self.definitions.add("by_lane", ["tile"], _BY_LANE), self._on_tile(value))

    def loop(self, loop: Loop) -> None:
        if loop.var is not self.terms:
            super().loop(loop)
            return
        in_lanes = [x for x in loop.folds if not ir.is_op(x.operands[0], "outer_product", "scaled_product")]
        for fold in loop.folds:
            self.initialise(fold, self.lanes_shape if fold in in_lanes else self.shape(fold.free))
        if groups := [x for x in self.nodes if isinstance(x, Apply) and x.op.startswith("group_")]:
            self._walk_groups(loop, groups)
        else:
            with self._walking(loop.var, loop.span, loop.operands):
                self.compute([*loop.operands, *(value for _, value in self.streamed)])
                for fold in loop.folds:
                    if fold not in in_lanes:
                        self._add_rounded(self.text(ir.part(fold, 0)), self.text(fold.operands[0]))
                    elif rescaling := REDUCTIONS[fold.reduction].rescaling:
                        self._rescale(fold, rescaling)
                    else:
                        self._merge(fold)
                self.store(self.streamed)
        for fold in in_lanes:
            self._reduce_lanes(fold)

    def _walk_groups(self, loop: Loop, groups: list[Apply]) -> None:
        """Each lane meets one group's terms after another's, and its best is stored at the end of each."""
        width, (target, _) = groups[0].args[0], self.streamed[0]
        assert isinstance(width, Const)
        period = LANES * int(width.value)
        folds = [ir.fold(group.op.removeprefix("group_"), self.terms, group.args[1:]) for group in groups]
        for group, fold in zip(groups, folds, strict=True):
            self.initialise(fold, self.lanes_shape)
            self.known[group] = self.known[ir.part(fold, 0)]
        with self._walking(loop.var, loop.span, loop.operands) as start:
            self.compute([fold.operands[0] for fold in folds])
            for fold in folds:
                self._merge(fold)
            with self.block(f"if ({start} + {self.kernel.blocks[self.terms]}) % {period} == 0:"):
                first = f"{start} // {period} * {LANES}"
                place = self.assign("group", f"{first} + tl.arange(0, {LANES})[None, :]")
                count = self.text(ir.size(target.buffer.shape[-1], "groups", self.terms.dtype))
                self.masks[self.terms] = self.assign("group_ok", f"{place} < {count}").code
                self.known[target.args[-1]] = place
                self.store(self.streamed)
                updates = [REDUCTIONS[f.reduction].extend(ir.parts(f), f.operands) for f in loop.folds]
                self.accumulate(loop.states, [value for update in updates for value in update])
                for group, fold in zip(groups, folds, strict=True):
                    (worst,) = REDUCTIONS[fold.reduction].initial(fold.operands)
                    self.line(f"{self.text(group)} = {filled(self.lanes_shape, worst)}")

    def _merge(self, fold: Fold) -> None:
        states, terms = text.listed(map(self.text, ir.parts(fold))), map(self._in_lanes, fold.operands)
        if fold.reduction == "sum":
            self.line(f"{states} += {_of_lanes('tl.sum', *terms)}")
            return
        merge = self.merge_function(fold.reduction, fold.operands)
        tiles = text.together([self.assign("terms", each) for each in terms])
        nouns = (f"tile_{field}" for field in REDUCTIONS[fold.reduction].fields)
        names = self.assign_all(nouns, text.call("tl.reduce", tiles, 3, merge))
        self.line(f"{text.listed(names)} = tl.reduce({text.together(names)}, 1, {merge})")
        self.line(f"{states} = {text.call(merge, states, *names)}")

    def _rescale(self, fold: Fold, record: Rescaling) -> None:
        def symbol(code: Text | str) -> Expr:
            return ir.symbol(str(code), fold.dtype)

        def named(noun: str, value: Expr) -> Expr:
            return symbol(self.assign(noun, self.text(value)))

        shift, *sums = ir.parts(fold)
        exponents = self.assign("exponents", self._in_lanes(fold.operands[0]))
        top = named("top", record.raised(shift, symbol(_of_lanes("tl.max", exponents))))
        self.update(top, record.finite(top))
        spread = symbol(f"{self.text(top)}[:, None, :, None]")
        weights = named("weights", record.weight(symbol(exponents), spread))
        rescale = named("rescale", record.weight(shift, top))
        for total, factor in zip(sums, fold.operands[1:], strict=True):
            terms = weights if ir.is_const(factor, 1) else weights * symbol(self._in_lanes(factor))
            self.update(total, total * rescale + symbol(_of_lanes("tl.sum", self.text(terms))))
        self.update(shift, top)
