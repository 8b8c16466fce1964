"""One scheduled kernel in Triton's language: its loops, reductions and stores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from ... import ir
from ...analysis import loops
from ...analysis.loops import Loop
from ...ir import Const, Expr, Fold, Load, Var, reductions
from ...ir.kernels import GpuKernel, MatrixKernel
from ...ir.reductions import REDUCTIONS, Rescaling, extended, quick_exp
from ...library.source import Definitions
from .. import text
from ..text import Text
from ..writer import symbols
from .scan import Scans
from .tiles import TileWriter
from .triton_ops import filled, type_name

_ORDERED_SUM = """\
    tree = tl.reshape(terms, (terms.shape[0], {halves}))
    for axis in tl.static_range({levels}, 0, -1):
        tree = tl.sum(tree, axis, keep_dims=True)
    {result}"""
_IN_OLD_LAYOUT = """\
copies = tl.broadcast_to(tree, (terms.shape[0], {halves}))
    return tl.reduce(tl.reshape(copies, terms.shape), 1, {first}, keep_dims=True)"""


def _rescaling_of(fold: Fold) -> Rescaling | None:
    is_plain = fold.reduction == "sumexp" and ir.is_const(fold.operands[1], 1)
    return REDUCTIONS[fold.reduction].rescaling if is_plain else None


class KernelWriter(TileWriter):
    def __init__(self, kernel: GpuKernel, definitions: Definitions) -> None:
        super().__init__(kernel, definitions)
        self.scans = Scans(self)

    def scan(self, scan: Fold) -> None:
        self.scans.step(scan)

    def body(self) -> None:
        task = self.kernel.task
        stores = list(zip(task.targets, task.values, strict=False))
        if self.kernel.sweep is None:
            self.compute(self.layout.held)
            self.store(stores)
            return
        over, span = self.kernel.sweep
        if totals := tuple(x for x in task.folds() if x.var is over and not x.running):
            self._store_beside(Loop(over, span, totals), stores)
            return
        steady = self.kernel.steady((*task.computed, *span, *filter(None, [self.kernel.count])))
        self.compute(named=steady, nouns={span[0]: "start", span[1]: "stop"})
        with self._walking(over, span, task.computed):
            self.store(stores)

    def _store_beside(self, loop: Loop, stores: Sequence[tuple[Load, Expr]]) -> None:
        """The sweep is also the loop of some folds, whose results are stored after it."""
        inside = [store for store in stores if loop.var in store[0].free]
        steady = self.kernel.steady((*(value for _, value in inside), *loop.operands, *loop.span))
        self.compute(named=steady, nouns={loop.span[0]: "start", loop.span[1]: "stop"})
        (self._reduce_eagerly if loop.var is self.kernel.eager else self._reduce_in_steps)(loop, inside)
        self.store([store for store in stores if store not in inside])

    @contextmanager
    def _walking(self, over: Var, span: ir.Span, body: Iterable[Expr]) -> Iterator[str]:
        for scan in loops.scans_along(over, body):
            self.scans.start_carry(scan)
        start, stop, step = span
        name, block = self.variables[over], self.kernel.blocks.get(over)
        step = ir.const(block, over.dtype) if block else step
        bounds = [self.text(start), self.text(stop), self.text(step)][: 2 if ir.is_const(step, 1) else 3]
        unroll, widened = self.kernel.unroll.get(over, 1), over in self.layout.widened
        if widened:
            bounds[1] = text.call("tl.cast", bounds[1], "tl.int64")
        if len(bounds) == 2 and ir.is_const(start, 0):
            del bounds[0]
        # A matrix kernel's stages are for the tensor cores' operands alone.
        stages = self.kernel.stages if unroll > 1 and not isinstance(self.kernel, MatrixKernel) else 1
        hints = {"loop_unroll_factor": unroll, "num_stages": stages}
        keywords = [f"{hint}={value}" for hint, value in hints.items() if value > 1]
        steps = text.call("tl.range" if keywords else "range", *bounds, *keywords)
        counter = self.names.new(f"{name}_start") if block else name
        with self.block(f"for {counter} in {steps}:"):
            self.known[over] = text.call("tl.cast", name, type_name(over.dtype)) if widened else Text(name)
            self.scans.is_first[over] = f"({counter} == {self.text(start)})"
            if block:
                self.spread(over, counter, stop)
            yield counter

    def _masked(self, fold: Fold) -> list[Expr]:
        """The operands, with the identity in lanes past the end. Masking the loads is not enough."""
        if fold.var not in self.kernel.blocks or fold.var in self.layout.full:
            return list(fold.operands)
        return REDUCTIONS[fold.reduction].masked(ir.symbol(self.masks[fold.var], torch.bool), fold.operands)

    def _extended(self, fold: Fold) -> Sequence[Expr]:
        terms = self._masked(fold)
        if fold.var.order:
            return extended(fold, terms)
        return REDUCTIONS[fold.reduction].extend(ir.parts(fold), terms)

    def initialise(self, fold: Fold, shape: tuple[int, ...]) -> None:
        reduction = REDUCTIONS[fold.reduction]
        initial = reduction.initial(fold.operands)
        for name, state, value in zip(reduction.fields, ir.parts(fold), initial, strict=True):
            self.known[state] = self.assign(name, filled(shape, value))

    def _reduced_at_once(self, fold: Fold) -> list[Text]:
        """The state of the terms in this block."""
        terms, shape = self._masked(fold), self.shape(fold.free | {fold.var})
        self.compute(terms)
        has_shape = len(terms) == 1 and (fold.var not in self.layout.full or fold.var in terms[0].free)
        values = [
            self.text(x) if has_shape else text.call("tl.broadcast_to", self.typed(x), shape) for x in terms
        ]
        names = list(map(self.assign, REDUCTIONS[fold.reduction].fields, values))
        self._reduce_lanes(fold, names)
        return names

    def _with_one_shift(self, fold: Fold, record: Rescaling, before: Sequence[Expr] = ()) -> list[Text]:
        """The state of the exponentials in this block, and of any before them."""

        def named(noun: str, value: Text | str) -> Expr:
            return ir.symbol(self.assign(noun, value).code, fold.dtype)

        def weight(exponent: Expr) -> Text:
            return self.text(quick_exp(ir.apply("rounded_sub", exponent, top)))

        self.compute([exponent := self._masked(fold)[0]])
        exponents, axis = named("exponents", self.text(exponent)), self.across(fold.var)
        largest = named("top", text.call("tl.max", self.text(exponents), *axis))
        top = named("top", self.text(record.finite(record.raised(before[0], largest) if before else largest)))
        total = text.call("tl.sum", self.assign("weights", weight(exponents)), *axis)
        rescaled = f"{self.text(before[1])} * {weight(before[0])} + " if before else ""
        return [self.text(top), self.assign("total", f"{rescaled}{total}")]

    def _reduce_eagerly(self, loop: Loop, stores: Sequence[tuple[Load, Expr]] = ()) -> None:
        for fold in loop.folds:
            self.initialise(fold, self.shape(fold.free))
        with self._walking(loop.var, loop.span, loop.operands):
            self.compute([value for _, value in stores], named=loop.operands)
            if stores:
                self.store(stores)
            for fold in loop.folds:
                states = ir.parts(fold)
                if record := _rescaling_of(fold):
                    self.accumulate(states, symbols(self._with_one_shift(fold, record, states), states))
                else:
                    block = symbols(self._reduced_at_once(fold), states)
                    self.accumulate(states, REDUCTIONS[fold.reduction].extend(states, block))

    def loop(self, loop: Loop) -> None:
        if loop.var in (*self.kernel.whole, *self.kernel.grid_axes):
            for fold in loop.folds:
                record = None if loop.var in self.kernel.whole else _rescaling_of(fold)
                state = self._with_one_shift(fold, record) if record else self._reduced_at_once(fold)
                self.known.update(zip(ir.parts(fold), state, strict=True))
        elif loop.var is self.kernel.eager:
            self._reduce_eagerly(loop)
        else:
            self._reduce_in_steps(loop)

    def _reduce_in_steps(self, loop: Loop, stores: Sequence[tuple[Load, Expr]] = ()) -> None:
        for fold in loop.folds:
            self.initialise(fold, self.shape(fold.free | {fold.var}))
        with self._walking(loop.var, loop.span, loop.operands):
            if self.kernel.eager in self.known:
                self.compute([x for x in ir.dependents(loop.operands, loop.var) if x in self.layout.leading])
            if stores:
                self.compute([value for _, value in stores], named=loop.operands)
                self.store(stores)
            self.take_term(loop)
        if loop.var in self.kernel.blocks:
            for fold in loop.folds:
                self._reduce_lanes(fold)

    def take_term(self, loop: Loop) -> None:
        with self.if_any(reductions.improving(loop.folds), loop.operands):
            self.accumulate(loop.states, [value for fold in loop.folds for value in self._extended(fold)])

    @contextmanager
    def if_any(self, flag: Expr | None, needed: Sequence[Expr] = ()) -> Iterator[None]:
        """A scope that is skipped unless the flag holds in some lane."""
        if flag is None:
            yield
            return
        self.compute([found := ir.apply("if_any", flag, ir.const(1, torch.int32))], named=needed)
        with self.block(f"if {self.text(found).at(6)} > 0:"):
            yield

    def update(self, state: Expr, value: Expr) -> None:
        if isinstance(value, ir.Apply) and value.op == "add" and value.args[0] is state:
            self.line(f"{self.text(state)} += {self.text(value.args[1])}")
        else:
            super().update(state, value)

    def _reduce_lanes(self, fold: Fold, states: Sequence[Text] = ()) -> None:
        lanes = states or list(map(self.text, ir.parts(fold)))
        if fold.reduction == "ordered_sum":
            reduced = text.call(self._ordered_sum(fold), *lanes)
        else:
            reduced = self.across_lanes(fold, lanes)
        self.line(f"{text.listed(lanes)} = {reduced}")

    def _ordered_sum(self, fold: Fold) -> str:
        levels, term = self.kernel.blocks[fold.var].bit_length() - 1, fold.operands[0]
        halves, result = ", ".join("2" * levels), "return tl.reshape(tree, (terms.shape[0], 1))"
        if fold not in self.layout.kept_trees:
            result = _IN_OLD_LAYOUT.format(halves=halves, first=self.merge_function("max", [term]))
        body = _ORDERED_SUM.format(halves=halves, levels=levels, result=result)
        return self.definitions.add("ordered_sum", ["terms"], body)

    def store(self, stores: Sequence[tuple[Load, Expr]]) -> None:
        action = self.kernel.task.action
        if action == "compact":
            self._compact(stores)
            return
        self.compute([*(value for _, value in stores), *(at for target, _ in stores for at in target.args)])
        for target, value in stores:
            if action == "append":
                self._append(value)
            elif action == "store":
                pointer = self.pointer(target)
                if self.rank > 1 and not self.has_lanes(target) and not isinstance(value, Const):
                    pointer += f" + tl.zeros({(1,) * self.rank}, tl.int32)"  # the reduced value's shape
                self.line(text.call("tl.store", pointer, self.typed(value), *self.mask(target)))
            else:
                self._combine(target, value)

    def _compact(self, stores: Sequence[tuple[Load, Expr]]) -> None:
        """The result's columns are contiguous, as torch's are."""
        task, count = self.kernel.task, self.kernel.count
        assert count is not None
        start, widened = task.targets[0].args[0].args
        (within,) = widened.args
        self.compute([*task.values, within])
        conditions = [self.text(task.values[-1]).at(4), *self.masks_of(self.tile)]
        mask = self.assign("writes", " & ".join(conditions))
        # The position within a part has 32 bits, which saves address arithmetic.
        terms = (self.argument(task.targets[0].buffer), self.text(start).at(7), self.text(within).at(7))
        place = self.assign("place", " + ".join(terms))
        for column, (_, coordinate) in enumerate(stores):
            if column:
                self.line(f"{place} += {self.text(count)}")
            self.line(text.call("tl.store", place, self.typed(coordinate), mask))

    def _append(self, flag: Expr) -> None:
        """Blocks take their places in any order, which changes no row's result."""
        (rows,), (first, count, *most) = self.tile, map(self.pointer, self.kernel.task.targets)
        inside = text.call("tl.where", self.masks[rows], self.text(flag), 0)
        flags = self.assign("flags", f"{inside}.to({type_name(rows.dtype)})")
        found = self.assign("found", f"tl.sum({flags})")
        with self.block(f"if {found} > 0:"):
            before = self.assign("before", f'tl.atomic_add({count}, {found}, sem="relaxed")')
            place = f"{first} + {before} + tl.cumsum({flags}, 0) - 1"
            self.line(text.call("tl.store", place, self.text(rows), f"{flags} != 0"))
            for longest in most:
                self.line(f'tl.atomic_max({longest}, {before} + {found}, sem="relaxed")')

    def _combine(self, target: Load, value: Expr) -> None:
        """Every lane counts, even where several have one target. Zeros change nothing and are left out."""
        term, pointer = self.assign("term", self.typed(value)), self.pointer(target)
        if self.tile:
            lanes = tuple(self.kernel.blocks.values())
            pointer = self.assign("place", text.call("tl.broadcast_to", pointer, lanes)).code
        self.atomic(pointer, term, self.changing(term))

    def changing(self, term: Text) -> str:
        """The mask of the lanes that exist, and whose term is not zero."""
        return " & ".join([*self.masks_of(self.tile), f"({term} != 0)"])

    def atomic(self, pointer: Text | str, term: Text | str, mask: str) -> None:
        self.line(f'tl.atomic_{self.kernel.task.action}({pointer}, {term}, {mask}, sem="relaxed")')
