"""The kernels of local formulas in Triton's language: the walk of a tree of boxes, and the two sorts."""

from __future__ import annotations

import torch

from ... import ir
from ...analysis.access import loads_in
from ...analysis.loops import Loop
from ...ir import Expr
from ...ir.kernels import TREE_STEP, GpuKernel, Traversal
from ...library import triton_sorting
from ...library.source import Definitions
from .. import text
from ..text import Text
from ..writer import Argument
from .kernel import KernelWriter
from .tiles import TileWriter
from .triton_ops import type_name


class TraversalWriter(KernelWriter):
    def __init__(self, kernel: GpuKernel, definitions: Definitions) -> None:
        super().__init__(kernel, definitions)
        assert kernel.traversal is not None
        self.path: Traversal = kernel.traversal
        self.variables |= {variable: self.names.new(name) for name, variable in self.path.counters.items()}

    def body(self) -> None:
        if self.path.written:
            self.compute([*self.layout.held, *self.kernel.task.values])
        else:
            super().body()

    def loop(self, loop: Loop) -> None:
        if loop.var is not self.path.over or loop.span != ir.whole(loop.var):
            super().loop(loop)
            return
        path, width = self.path, self.text(self.path.width)
        self.compute(named=path.steady)
        for fold in path.folds:
            self.initialise(fold, self.shape(self.tile))
        leaf, level, tests = names = [self.variables[each] for each in path.counters.values()]
        self.known.update(zip(path.counters.values(), map(Text, names), strict=True))
        home, stride = self.assign("home", "0"), self.assign("stride", f"{width} // 2")
        with self.block(f"while {stride} > 0:"):
            self.line(f"{leaf} = {home} + {stride}")
            self.compute([path.precedes])
            self.line(f"{home} = tl.where({self.text(path.precedes)}, {leaf}, {home})")
            self.line(f"{stride} >>= 1")
        step = self.names.new("step")
        self.line(f"{step}, {level}, {tests} = 0, 0, 0")
        with self.block(f"while {step} < {width}:"):
            self.line(f"{leaf} = {home} ^ {step}")
            self.line(f"{tests} += 1")
            self.compute([found := ir.apply("if_any", path.is_needed, ir.const(1, torch.int32))])
            is_needed = self.assign("is_needed", f"{self.text(found).at(6)} > 0")
            with self.block(f"if {is_needed} & ({level} > 0):"):
                self.line(f"{level} -= {TREE_STEP}")
            with self.block("else:"):
                with self.block(f"if {is_needed}:"):
                    self._visit(Loop(loop.var, loop.span, path.folds))
                self.line(f"{step} += 1 << {level}")
                with self.block(f"while ({step} & (({2**TREE_STEP} << {level}) - 1)) == 0:"):
                    self.line(f"{level} += {TREE_STEP}")
                self.line(f"{home} &= -1 << {level}")

    def _visit(self, loop: Loop) -> None:
        path, name = self.path, self.variables[loop.var]
        self.compute(path.span[:1] if path.has_inner_loops else path.span)
        if path.has_inner_loops:
            self.line(f"{name} = {self.text(path.span[0])}")
            self.known[loop.var] = Text(name)
            self.take_term(loop)
            return
        with self._walking(loop.var, path.span, ()):
            if path.written:
                self._write(*path.written)
            self.take_term(loop)

    def _write(self, flag: Expr, value: Expr, *index: Expr) -> None:
        task = self.kernel.task
        if task.action == "add":
            stores = [(target, ir.apply("where", flag, term, 0)) for target, term in self.kernel.scattered()]
            self.compute([x for target, term in stores for x in (term, *target.args)])
            for target, term in stores:
                self._combine(target, term)
            return
        self.compute([value, *index], named=[flag])
        pointer = f"{self.argument(task.targets[0].buffer)} + {self.text(index[0]).at(7)}"
        self.line(text.call("tl.store", pointer, self.text(value), self.text(flag)))


class MergeWriter(TileWriter):
    def _argument_name(self, value: Argument) -> str:
        """All passes of both sides share one function."""
        if not isinstance(value, ir.Buffer):
            return super()._argument_name(value)
        return "merged_" * (value in self.kernel.task.writes()) + value.name.split("_")[-1]

    def body(self) -> None:
        task, axis = self.kernel.task, self.kernel.task.axes[-1]
        starts = ir.substitute([*task.values[:2], *task.targets], axis, ir.const(0, axis.dtype))
        parameters = ["keys", "order", "merged_keys", "merged_order", "i", "n", "run"]
        numbers = map(self.text, (axis, ir.length(axis), task.values[2]))
        merge = self.definitions.add("place_keys", parameters, triton_sorting.merge())
        self.line(text.call(merge, *map(self.pointer, loads_in(starts)), *numbers))


class RowOrderWriter(KernelWriter):
    def body(self) -> None:
        assert self.kernel.sweep is not None
        self.compute(self.kernel.sweep[1])
        with self._walking(*self.kernel.sweep, ()):
            self._order_row()

    def _order_row(self) -> None:
        (start, count, total, *coordinates), lanes = self.kernel.task.values, self.kernel.lanes
        self.compute(named=[start, count, total])
        first = self.assign(
            "first", f"{self.argument(self.kernel.task.targets[0].buffer)} + {self.text(start)}"
        )
        columns = [f"{first}{f' + {k} * {self.text(total)}' * bool(k)}" for k in range(len(coordinates))]
        sort = self.definitions.add(
            "sort_in_place", ["values", "n"], triton_sorting.SORT_IN_PLACE.format(lanes=lanes)
        )
        self.line(text.call(sort, columns[-1], self.text(count)))
        with self.block(f"for done in range(0, {self.text(count)}, {lanes}):"):
            pair = self.assign("pair", f"done + tl.arange(0, {lanes})")
            inside = self.assign("inside", f"{pair} < {self.text(count)}")
            (position,) = (x for x in ir.walk(coordinates) if isinstance(x, ir.Symbol))
            self.line(
                f"{position.name} = tl.load({columns[-1]} + {pair}, {inside}).to({type_name(position.dtype)})"
            )
            self.compute(coordinates)
            for column, coordinate in zip(columns, coordinates, strict=True):
                self.line(text.call("tl.store", f"{column} + {pair}", self.typed(coordinate), inside))
