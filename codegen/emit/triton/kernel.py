"""One scheduled kernel in Triton's language: its loops and reductions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from ... import ir
from ...analysis import loops
from ...analysis.loops import Loop
from ...ir import Const, Expr, Fold, Load, Var
from ...ir.reductions import REDUCTIONS, extended
from .. import text
from ..text import Text
from .scan import ScanWriter
from .triton_ops import filled, type_name

_ORDERED_SUM = """\
    tree = tl.reshape(terms, (terms.shape[0], {halves}))
    for axis in tl.static_range({levels}, 0, -1):
        tree = tl.sum(tree, axis, keep_dims=True)
    {result}"""
# A product with columns would otherwise take the tree's layout, in which one thread has them all. That
# takes minutes to compile.
_IN_OLD_LAYOUT = """\
copies = tl.broadcast_to(tree, (terms.shape[0], {halves}))
    return tl.reduce(tl.reshape(copies, terms.shape), 1, {first}, keep_dims=True)"""


class KernelWriter(ScanWriter):
    def body(self) -> None:
        task = self.kernel.task
        stores = list(zip(task.targets, task.values, strict=False))
        if self.kernel.sweep is None:
            self._hold_vectors()
            self.store(stores)
            return
        over, span = self.kernel.sweep
        fixed = ir.outermost(
            (*task.computed, *span, *filter(None, [self.kernel.count])),
            lambda node: over not in node.free and node.free <= {*task.axes},
        )
        nouns = {span[0]: "start", span[1]: "stop"}
        self.compute([], named=[node for node in fixed if not isinstance(node, Fold)], nouns=nouns)
        with self._walking(over, span, task.computed):
            self.store(stores)

    def _hold_vectors(self) -> None:
        """Load a row's vectors once, though the folds over them lie inside a loop."""
        whole, axes = {*self.kernel.whole}, {*self.kernel.task.axes}
        held = [node for node in self.nodes if node.free & whole and node.free <= axes | whole]
        self.compute(
            [node for node in held if isinstance(node, Load) and node not in self.kernel.task.targets]
        )

    @contextmanager
    def _walking(self, over: Var, span: ir.Span, body: Iterable[Expr]) -> Iterator[str]:
        for scan in loops.scans_along(over, body):
            self.start_carry(scan)
        start, stop, step = span
        name, block = self.variables[over], self.kernel.blocks.get(over)
        step = ir.const(block, over.dtype) if block else step
        bounds = [self.text(start), self.text(stop), self.text(step)][: 2 if ir.is_const(step, 1) else 3]
        unroll = self.kernel.unroll.get(over, 1)
        # With a 64-bit counter, the addresses of unrolled steps are one register plus constants.
        widened = unroll > 1 and over.dtype != torch.int64
        if widened:
            bounds[1] = text.call("tl.cast", bounds[1], "tl.int64")
        if len(bounds) == 2 and ir.is_const(start, 0):
            del bounds[0]
        hints = {"loop_unroll_factor": unroll, "num_stages": self.kernel.stages if unroll > 1 else 1}
        keywords = [f"{hint}={value}" for hint, value in hints.items() if value > 1]
        steps = text.call("tl.range" if keywords else "range", *bounds, *keywords)
        counter = self.names.new(f"{name}_start") if block else name
        with self.block(f"for {counter} in {steps}:"):
            self.known[over] = text.call("tl.cast", name, type_name(over.dtype)) if widened else Text(name)
            self.is_first[over] = f"({counter} == {self.text(start)})"
            if block:
                self._spread(over, counter, stop)
            yield counter

    def _masked(self, fold: Fold) -> list[Expr]:
        """The operands, with the identity in lanes past the end. Masking the loads is not enough."""
        if fold.var not in self.kernel.blocks:
            return list(fold.operands)
        mask = ir.symbol(self.masks[fold.var], torch.bool)
        identity = REDUCTIONS[fold.reduction].initial(fold.operands)
        return [ir.apply("where", mask, *pair) for pair in zip(fold.operands, identity, strict=True)]

    def initialise(self, fold: Fold, shape: tuple[int, ...]) -> None:
        reduction = REDUCTIONS[fold.reduction]
        initial = reduction.initial(fold.operands)
        for name, state, value in zip(reduction.fields, ir.parts(fold), initial, strict=True):
            assert isinstance(value, Const)
            self.known[state] = self.assign(name, filled(shape, value))

    def _reduced_at_once(self, fold: Fold) -> list[Text]:
        """The state of the terms in this block."""
        terms, shape = self._masked(fold), self._shape(fold.free | {fold.var})
        self.compute(terms)
        values = [
            text.call("tl.broadcast_to", self.text(x), shape) if terms[1:] else self.text(x) for x in terms
        ]
        names = list(map(self.assign, REDUCTIONS[fold.reduction].fields, values))
        self._reduce_lanes(fold, names)
        return names

    def _reduce_eagerly(self, loop: Loop) -> None:
        for fold in loop.folds:
            self.initialise(fold, self._shape(fold.free))
        with self._walking(loop.var, loop.span, loop.operands):
            self.compute(loop.operands)
            for fold in loop.folds:
                names = self._reduced_at_once(fold)
                block = [ir.symbol(name.code, x.dtype) for name, x in zip(names, fold.operands, strict=True)]
                self.accumulate(ir.parts(fold), REDUCTIONS[fold.reduction].extend(ir.parts(fold), block))

    def loop(self, loop: Loop) -> None:
        if loop.var in self.kernel.whole:
            for fold in loop.folds:
                self.known.update(zip(ir.parts(fold), self._reduced_at_once(fold), strict=True))
            return
        if loop.var is self.kernel.eager:
            self._reduce_eagerly(loop)
            return
        for fold in loop.folds:
            self.initialise(fold, self._shape(fold.free | {fold.var}))
        with self._walking(loop.var, loop.span, loop.operands):
            if self.kernel.eager in self.known:  # Triton gives the lanes to the operand that is loaded last
                body = ir.dependents(loop.operands, loop.var)
                self.compute(
                    [
                        x
                        for x in body
                        if isinstance(x, Load) and self.kernel.eager in x.free and x.buffer.padded
                    ]
                )
            updates = [
                extended(f, self._masked(f))
                if loop.var.order
                else REDUCTIONS[f.reduction].extend(ir.parts(f), self._masked(f))
                for f in loop.folds
            ]
            self.accumulate(loop.states, [value for update in updates for value in update])
        if loop.var in self.kernel.blocks:
            for fold in loop.folds:
                self._reduce_lanes(fold)

    def update(self, state: Expr, value: Expr) -> None:
        if isinstance(value, ir.Apply) and value.op == "add" and value.args[0] is state:
            self.line(f"{self.text(state)} += {self.text(value.args[1])}")
        else:
            super().update(state, value)

    def _reduce_lanes(self, fold: Fold, states: Sequence[Text] = ()) -> None:
        lanes = [state.code for state in states or map(self.text, ir.parts(fold))]
        if fold.reduction == "ordered_sum":
            reduced = text.call(self._ordered_sum(fold), *lanes)
        else:
            reduced = self.across_lanes(fold, lanes)
        self.line(f"{', '.join(lanes)} = {reduced}")

    def _columns_follow_from(self, term: Expr, lanes: Var) -> bool:
        """As in a distance's gradient, where the gap under each term also gives the columns their layout."""
        task = self.kernel.task
        if lanes not in task.axes or len(set(term.args)) != 1:
            return False
        others = ir.walk(task.values, lambda node: () if node is term.args[0] else node.args)
        return not any(isinstance(x, Load) and lanes in x.free and not x.free <= {*task.axes} for x in others)

    def _ordered_sum(self, fold: Fold) -> str:
        levels, term = self.kernel.blocks[fold.var].bit_length() - 1, fold.operands[0]
        is_alone = self.kernel.shared.isdisjoint(self.kernel.task.axes)
        keeps_tree = is_alone or self._columns_follow_from(term, fold.var)
        result = "return tl.reshape(tree, (terms.shape[0], 1))" if keeps_tree else _IN_OLD_LAYOUT
        halves = ", ".join("2" * levels)
        if result is _IN_OLD_LAYOUT:
            result = result.format(halves=halves, first=self.merge_function("max", [term]))
        body = _ORDERED_SUM.format(halves=halves, levels=levels, result=result)
        return self.definitions.add("ordered_sum", ["terms"], [body])
