"""One scheduled kernel in Triton's language: the grid, tiles, masks, loops and stores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from codegen import ir, loops
from codegen.emit import text
from codegen.emit.module import Definitions
from codegen.emit.text import Text
from codegen.emit.triton_ops import TritonWriter, filled, type_name
from codegen.formula import SHORT_AXIS
from codegen.ir import Const, Expr, Fold, Load, Var
from codegen.loops import Loop
from codegen.program import Kernel
from codegen.reductions import REDUCTIONS

_LOAD_RECORD = """\
    even, odd = tl.split(tl.reshape(tl.load(pointer + tl.arange(0, 4)), (2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth"""


def address_terms(access: Load) -> list[Expr]:
    """What to add to the buffer's pointer. Short strides are literals, which saves address arithmetic."""
    buffer, terms = access.buffer, []
    for axis, (index, stride) in enumerate(zip(access.args, buffer.strides, strict=True)):
        literal = stride <= SHORT_AXIS or (buffer.fields and axis == len(buffer.shape) - 2)
        factor = ir.const(stride, index.dtype) if literal else ir.size(stride, (buffer, axis), index.dtype)
        terms.append(ir.apply("mul", index, factor))
    return [term for term in terms if not ir.is_const(term, 0)]


class KernelWriter(TritonWriter):
    def __init__(self, kernel: Kernel, definitions: Definitions) -> None:
        super().__init__(definitions)
        self.kernel = kernel
        self.tile = list(kernel.blocks)
        self.masks: dict[Var, str] = {}
        self.carries: dict[Fold, Text] = {}
        self.nodes = kernel.task.nodes()
        # Triton 3.6 crashes on a scan of less than a whole tile, so every state beside one spans the tile.
        self.always_held = set(kernel.grid_axes) if ir.scans_in(self.nodes) else set()
        self._name_variables()
        for buffer in kernel.task.buffers():
            self.argument(buffer)

    def _name_variables(self) -> None:
        folds = [node for node in self.nodes if isinstance(node, Fold)]
        # The outer loop of a two-level sum is named after the inner one.
        runs = {fold.span[0]: fold.var for fold in folds if isinstance(fold.span[0], Var)}
        for variable in (*self.kernel.task.axes, *ir.ordered(fold.var for fold in folds)):
            if variable is not self.kernel.split and variable not in runs:
                self.variable(variable)
        for run, inner in runs.items():
            assert isinstance(run, Var)
            self.variables[run] = self.names.new(f"{self.variables[inner]}_run")
        if self.kernel.split is not None:
            self.variables[self.kernel.split] = self.names.new("part")

    def write(self) -> None:
        self._locate_tile()
        task = self.kernel.task
        if self.kernel.sweep is None:
            self._store()
            return
        over, span = self.kernel.sweep
        fixed = ir.outermost(
            (*task.computed, *span), lambda node: over not in node.free and node.free <= {*task.axes}
        )
        self.compute([], named=[node for node in fixed if not isinstance(node, Fold)])
        with self._walking(over, span, task.computed):
            self._store()

    def _locate_tile(self) -> None:
        """Unflatten the program's number. One grid axis is used because the others stop at 65,535."""
        axes = self.kernel.grid_axes
        if not axes:
            return
        program = Text("tl.program_id(0)" + (".to(tl.int64)" if axes[0].dtype == torch.int64 else ""))
        if len(axes) > 1:
            program = self.assign("program", program)
        for axis in reversed(axes):
            name, block, position = self.variables[axis], self.kernel.blocks.get(axis), program
            if axis is not axes[0]:
                count = self.text(ir.length(axis))
                if block:
                    count = self.assign(f"tiles_{name}", text.call("tl.cdiv", count, block))
                position, program = (text.infix(program, symbol, 7, count) for symbol in ("%", "//"))
            self.known[axis] = Text(name)
            if block:
                self._spread(axis, f"{position} * {block}", ir.length(axis))
            else:
                self.line(f"{name} = {position}")

    def _spread(self, variable: Var, start: str, stop: Expr) -> None:
        """Give a variable a block of values from `start`, and a mask of those before `stop`."""
        name = self.variables[variable]
        expand = ", ".join(":" if each is variable else "None" for each in self.tile)
        lanes = f"tl.arange(0, {self.kernel.blocks[variable]})" + (
            f"[{expand}]" if len(self.tile) > 1 else ""
        )
        self.line(f"{name} = {start} + {lanes}")
        self.masks[variable] = self.assign(f"{name}_ok", f"{name} < {self.text(stop)}").code

    def _shape(self, variables: Iterable[Var]) -> tuple[int, ...]:
        held = self.always_held.union(variables)
        shape = tuple(block if each in held else 1 for each, block in self.kernel.blocks.items())
        return () if shape == (1,) else shape

    def has_lanes(self, node: Expr) -> bool:
        return any(variable in node.free for variable in self.tile)

    def _across(self, variable: Var) -> list[object]:
        """The trailing arguments of a reduction across a variable's lanes."""
        return [self.tile.index(variable), *(["keep_dims=True"] if len(self.tile) > 1 else [])]

    def _pointer(self, access: Load) -> str:
        # Scalar terms come first, so that they are added once and not in every lane.
        terms = sorted(
            address_terms(access), key=lambda term: (isinstance(term, Const), bool(term.free & {*self.tile}))
        )
        # Addresses take a widened counter as it is.
        counters: dict[Expr, Text] = {each: Text(self.variables[each]) for each in access.free}
        with self.assuming(counters):
            return " + ".join([self.argument(access.buffer), *(self.text(term).at(7) for term in terms)])

    def _mask(self, access: Load) -> list[str]:
        masks = [self.masks[variable] for variable in self.tile if variable in access.free]
        return [" & ".join(masks)] if masks else []

    def load(self, node: Load) -> Text:
        if node.buffer.fields:
            return self._load_record(node)
        mask = [] if node.buffer.padded else self._mask(node)
        return self.assign(self.element_name(node), text.call("tl.load", self._pointer(node), *mask))

    def _load_record(self, node: Load) -> Text:
        *record, field = node.args
        assert isinstance(field, Const)
        first = int(field.value) // 4 * 4
        fields = [ir.load(node.buffer, [*record, ir.const(k, field.dtype)]) for k in range(first, first + 4)]
        wanted = [*node.buffer.fields[first : first + 4], "", "", ""][:4]
        names = [self.names.new(name) if name else "_" for name in wanted]
        function = self.definitions.add("load_record", ["pointer"], [_LOAD_RECORD])
        self.line(f"{', '.join(names)} = {function}({self._pointer(fields[0])})")
        self.known.update(zip(fields, map(Text, names), strict=True))
        return self.known[node]

    def _store(self) -> None:
        task = self.kernel.task
        self.compute([*task.values, *(index for target in task.targets for index in target.args)])
        for target, value in zip(task.targets, task.values, strict=True):
            if task.action == "store":
                stored = text.call("tl.store", self._pointer(target), self.typed(value), *self._mask(target))
                self.line(stored.code)
            else:
                self._combine(target, value)

    def _combine(self, target: Load, value: Expr) -> None:
        """Every lane counts, even where several have one target. Zeros change nothing and are left out."""
        term, pointer = self.assign("term", self.typed(value)), self._pointer(target)
        if self.tile:
            lanes = tuple(self.kernel.blocks.values())
            pointer = self.assign("place", text.call("tl.broadcast_to", pointer, lanes)).code
        mask = " & ".join([*(self.masks[each] for each in self.tile), f"({term} != 0)"])
        self.line(f'tl.atomic_{self.kernel.task.action}({pointer}, {term}, {mask}, sem="relaxed")')

    @contextmanager
    def _walking(self, over: Var, span: ir.Span, body: Iterable[Expr]) -> Iterator[None]:
        for scan in loops.scans_along(over, body):
            nothing = ir.const(0, self.kernel.carry_dtype(scan))
            self.carries[scan] = self.assign("carry", filled(self._shape(scan.free - {over}), nothing))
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
        steps = text.call("range", *bounds)
        if unroll > 1:
            stages = [f"num_stages={self.kernel.stages}"] if self.kernel.stages > 1 else []
            steps = text.call("tl.range", *bounds, f"loop_unroll_factor={unroll}", *stages)
        counter = self.names.new(f"{name}_start") if block else name
        with self.block(f"for {counter} in {steps}:"):
            self.known[over] = text.call("tl.cast", name, type_name(over.dtype)) if widened else Text(name)
            if block:
                self._spread(over, counter, stop)
            yield

    def _masked(self, fold: Fold) -> list[Expr]:
        """The operands, with the identity in lanes past the end. Masking the loads is not enough."""
        if fold.var not in self.kernel.blocks:
            return list(fold.operands)
        mask = ir.symbol(self.masks[fold.var], torch.bool)
        identity = REDUCTIONS[fold.reduction].initial(fold.operands)
        return [ir.apply("where", mask, *pair) for pair in zip(fold.operands, identity, strict=True)]

    def loop(self, loop: Loop) -> None:
        for fold in loop.folds:
            reduction = REDUCTIONS[fold.reduction]
            initial = reduction.initial(fold.operands)
            for name, state, value in zip(reduction.fields, ir.parts(fold), initial, strict=True):
                assert isinstance(value, Const)
                self.known[state] = self.assign(name, filled(self._shape(fold.free | {fold.var}), value))
        with self._walking(loop.var, loop.span, loop.operands):
            updates = [REDUCTIONS[f.reduction].extend(ir.parts(f), self._masked(f)) for f in loop.folds]
            self.accumulate(loop.states, [value for update in updates for value in update])
        if loop.var in self.kernel.blocks:
            for fold in loop.folds:
                self._reduce_lanes(fold)

    def update(self, state: Expr, value: Expr) -> None:
        if isinstance(value, ir.Apply) and value.op == "add" and value.args[0] is state:
            self.line(f"{self.text(state)} += {self.text(value.args[1])}")
        else:
            super().update(state, value)

    def _reduce_lanes(self, fold: Fold) -> None:
        lanes = [self.text(state).code for state in ir.parts(fold)]
        axis, *keep = self._across(fold.var)
        if fold.reduction == "sum":
            reduced = text.call("tl.sum", *lanes, axis, *keep)
        else:
            state = lanes[0] if len(lanes) == 1 else f"({', '.join(lanes)})"
            reduced = text.call("tl.reduce", state, axis, self.merge_function(fold), *keep)
        self.line(f"{', '.join(lanes)} = {reduced}")

    def scan(self, scan: Fold) -> None:
        assert scan.reduction == "sum"
        wide = self.kernel.carry_dtype(scan)
        carry, (terms,) = self.carries[scan], self._masked(scan)

        def converted(value: Text, dtype: torch.dtype) -> Text:
            return value if wide == scan.dtype else text.call("tl.cast", value, type_name(dtype))

        if scan.var in self.kernel.blocks:
            block, shape = self.typed(terms), self._shape(scan.free)
            if not self.always_held.intersection(self.tile) <= terms.free:
                block = text.call("tl.broadcast_to", block, shape)
            block = self.assign("terms", block)
            within = text.call("tl.cumsum", block, self.tile.index(scan.var))
            running = self.assign("running", f"{converted(carry, scan.dtype)} + {within}")
            total = text.call("tl.sum", block, *self._across(scan.var))
            self.line(f"{carry} += {converted(total, wide)}")
        else:
            self.line(f"{carry} += {converted(self.typed(terms), wide)}")
            running = self.assign("running", converted(carry, scan.dtype))
        self.known[ir.part(scan, 0)] = running
