"""A program as a module of plain torch functions that work on one block at a time."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from ... import ir
from ...analysis import loops
from ...analysis.loops import Loop
from ...ir import Apply, Const, Expr, Fold, Load, Param, Size, Var, ranges
from ...ir.formula import Selection
from ...ir.kernels import TorchKernel
from ...ir.program import Program
from ...ir.reductions import REDUCTIONS
from ...library.source import Definitions, docstring
from .. import in_torch, text
from ..module import Call, Function, Module, full_source
from ..text import Text
from ..writer import symbols
from .torch_ops import TorchWriter

_BLOCKS = """\
    return (slice(start, min(start + size, int(stop))) for start in range(first, stop, size))"""

# How the state of a block is found: by a method of torch's, or else by a function of `values` and `dim`.
_METHODS = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin", "argmax": "max", "argmin": "min"}
_SOLE_POSITION = """\
    best, position = values.{}(dim, keepdim=True)
    return best, position.masked_fill((values == best).sum(dim, keepdim=True) > 1, -1)"""
_FUNCTIONS = {
    "sole_argmax": _SOLE_POSITION.format("max"),
    "sole_argmin": _SOLE_POSITION.format("min"),
    "nanmin": """\
    least = values.nan_to_num(torch.inf, torch.inf, -torch.inf).amin(dim, keepdim=True)
    return least.masked_fill(values.isnan().all(dim, keepdim=True), torch.nan)""",
    "sumexp": """\
    shift = values.amax(dim, keepdim=True).nan_to_num(torch.nan)
    return shift, (values - shift).exp_().sum(dim, keepdim=True)""",
}

_SPACED = """\
    \"\"\"With gaps between their elements, so that none takes a vector routine.\"\"\"
    return [torch.stack([block, block], -1)[..., 0] for block in torch.broadcast_tensors(*blocks)]"""

_SCATTER = """\
    place = sum(at * stride for at, stride in zip(index, table.stride()))
    place, terms = torch.broadcast_tensors(torch.as_tensor(place, device=table.device).long(), terms)
    table.view(-1).scatter_reduce_(0, place.reshape(-1), terms.reshape(-1), reduce)"""


def emit(program: Program) -> Module:
    definitions, calls = Definitions(), []
    for kernel in program.kernels:
        if kernel.task.is_left_to_torch:
            calls.append(in_torch.call(kernel, definitions))
            continue
        writer = _KernelWriter(kernel, definitions)
        writer.write()
        arguments = writer.signature()
        name = definitions.add(kernel.name, arguments, *docstring(kernel.summary), *writer.lines)
        calls.append(Call(Function(name), kernel, arguments))
    return Module(program, definitions.source("import torch"), tuple(calls))


def source(module: Module) -> str:
    return full_source(module, lambda call: call.function.name)


def _sliding(index: Expr) -> Var | None:
    """The variable of an index that is a slice: one alone, or one plus an offset, or an offset minus one."""
    start = index.args[0] if ir.is_op(index, "add") and isinstance(index.args[1], Size) else index
    start = start.args[0] if _is_backwards(index) else start
    return start if isinstance(start, Var) else None


def _is_sliced(access: Load) -> bool:
    moving = [_sliding(at) for at in access.args if not isinstance(at, Const | Size)]
    return len(set(moving)) == len(moving) and all(moving)


def _is_backwards(index: Expr) -> bool:
    has_offset = ir.is_op(index, "add") and isinstance(index.args[1], Size)
    return has_offset and ir.is_op(index.args[0], "mul") and ir.is_const(index.args[0].args[1], -1)


class _KernelWriter(TorchWriter):
    """Every value is a tensor with a dimension for each loop, or none. A variable's name is its slice."""

    def __init__(self, kernel: TorchKernel, definitions: Definitions) -> None:
        super().__init__(definitions)
        self.kernel = kernel
        self.rank = len(set(map(kernel.dimension_of, kernel.blocks)))
        self.carries: dict[Fold, list[Expr]] = {}
        for variable in kernel.blocks:
            self.variable(variable)
        for buffer in kernel.task.buffers():
            self.argument(buffer)
        self.device = f"{self.argument(kernel.task.targets[0].buffer)}.device"

    def write(self) -> None:
        task, sweep = self.kernel.task, self.kernel.sweep
        for number in (node for node in task.nodes() if isinstance(node, Param)):
            name = self.argument(number)
            self.line(f"{name} = {self._tensor(Text(name), number)}")
        with ExitStack() as nest:
            for axis in (*self.kernel.grid_axes, *(sweep[:1] if sweep else ())):
                nest.enter_context(self._walking(axis, ir.whole(axis), task.computed))
            if task.selection is not None:
                self._select(task.selection)
            elif task.action == "compact":
                self._compact()
            else:
                self.compute(task.computed)
                write = self._store if task.action == "store" else self._combine
                for target, value in zip(task.targets, task.values, strict=True):
                    write(target, value)

    def _store(self, target: Load, value: Expr) -> None:
        if not _is_sliced(target):
            index = text.listed(map(self.text, target.args))
            self.line(f"{self.argument(target.buffer)}[{index}] = {self.typed(value)}")
            return
        block = self._sliced(target) + ("" if target.free else self._subscript(()))
        self.line(f"{block}.copy_({self.typed(value).at(text.ATOM)}{self._flips(target, value.free)})")

    def _compact(self) -> None:
        task = self.kernel.task
        (*coordinates, flag), place = task.values, task.targets[0].args[0]
        self.compute([*task.values, place])
        every = [self.typed(each) for each in (place, *coordinates)]
        self.line(f"writes, *columns = {text.call('torch.broadcast_tensors', self.typed(flag), *every)}")
        self.line("found = writes.nonzero(as_tuple=True)")
        self.line("place, *columns = (column[found] for column in columns)")
        self.line(f"{self.argument(task.targets[0].buffer)}[place] = torch.stack(columns, 1)")

    def _select(self, selection: Selection) -> None:
        task = self.kernel.task
        (order,), (keys,) = task.targets, task.values
        assert isinstance(keys, Load)
        table, chosen = (
            f"{self.argument(x.buffer)}[{', '.join([*map(self._slice, x.args[:-1]), ':'])}]"
            for x in (keys, order)
        )
        if keys.dtype.is_floating_point:  # a radix sort tells apart the signs of zeros and NaNs
            table = f"({table} + 0.0).nan_to_num_(torch.nan, torch.inf, -torch.inf)"
        ranking = f"{table}.argsort(dim=-1, descending={selection.descending}, stable=True)"
        ranked = self.assign("ranked", ranking)
        count = self.text(ir.size(selection.kept, "count", torch.int64))
        self.line(f"{chosen} = {ranked}[..., :{count}].sort(-1).values")

    def _combine(self, target: Load, value: Expr) -> None:
        task = self.kernel.task
        scatter = self.definitions.add("scatter", ["table", "index", "terms", "reduce"], _SCATTER)
        terms = self._spread(value, [axis for axis in task.axes if axis not in target.free])
        index = text.listed(map(self.text, target.args))
        reduce = "sum" if task.action == "add" else "amax"
        self.line(f'{scatter}({self.argument(target.buffer)}, [{index}], {terms}, "{reduce}")')

    def apply(self, node: Apply) -> Text:
        if node.op not in self.kernel.unsteady:
            return super().apply(node)
        spaced = self.definitions.add("spaced", ["*blocks"], _SPACED)
        return Text(f"torch.{node.op}(*{text.call(spaced, *map(self.typed, node.args))})")

    def text(self, node: Expr) -> Text:
        if isinstance(node, Var):
            name = self.variables[node]
            bounds = f"{name}.start, {name}.stop, dtype={node.dtype}, device={self.device}"
            return Text(f"torch.arange({bounds}){self._expansion([node])}")
        return super().text(node)

    def _subscript(self, present: Container[int]) -> str:
        items = [":" if axis in present else "None" for axis in range(self.rank)]
        return f"[{', '.join(items)}]" if "None" in items else ""

    def _expansion(self, variables: list[Var]) -> str:
        return self._subscript(set(map(self.kernel.dimension_of, variables))) if variables else ""

    def _slice(self, at: Expr) -> str:
        variable = _sliding(at)
        if variable is None:
            return self.text(at).code
        name = self.variables[variable]
        if at is variable:
            return name
        offset = self.text(at.args[1])
        if _is_backwards(at):
            return f"{offset} + 1 - {name}.stop : {offset} + 1 - {name}.start"
        return f"{name}.start + {offset} : {name}.stop + {offset}"

    def _flips(self, access: Load, present: Container[Var]) -> str:
        backwards = (_sliding(at) for at in access.args if _is_backwards(at))
        dims = [self.kernel.dimension_of(each) for each in backwards if each and each in present]
        return f".flip({dims})" if dims else ""

    def _sliced(self, access: Load) -> str:
        variables = [variable for at in access.args if (variable := _sliding(at))]
        order = sorted(range(len(variables)), key=lambda axis: self.kernel.dimension_of(variables[axis]))
        index = text.subscript(list(map(self._slice, access.args)))
        permutation = "" if order == sorted(order) else f".permute({text.listed(order)})"
        return self.argument(access.buffer) + index + permutation + self._expansion(variables)

    def load(self, node: Load) -> Text:
        if _is_sliced(node):
            return self.assign(self.element_name(node), self._sliced(node) + self._flips(node, node.free))
        index = text.listed(map(self.text, node.args))
        return self.assign(self.element_name(node), f"{self.argument(node.buffer)}[{index}]")

    @contextmanager
    def _walking(self, over: Var, span: ir.Span, body: Iterable[Expr]) -> Iterator[None]:
        for scan in loops.scans_along(over, body):
            state = self.kernel.carried(scan, scan.operands)
            self.carries[scan] = self.named("carry", state, ", ".join(["None"] * len(state)))
        name = self.variables[over]
        blocks = self.definitions.add("blocks", ["first", "stop", "size"], _BLOCKS)
        size = self.text(ir.size(self.kernel.blocks[over], f"block_{name}", over.dtype))
        with self.block(f"for {name} in {blocks}({self.text(span[0])}, {self.text(span[1])}, {size}):"):
            # Most such indices become slices, so they are not named beforehand.
            offset = [x for x in self.kernel.task.nodes() if isinstance(x, Apply) and _sliding(x) is over]
            self.known.update((index, self.apply(index)) for index in offset)
            yield

    def _spread(self, values: Expr, along: list[Var]) -> Text:
        """The values, repeated along those of the variables that they do not depend on."""
        missing = [self.text(variable) for variable in along if variable not in values.free]
        if not missing:
            return self.typed(values)
        return Text(f"{text.call('torch.broadcast_tensors', self.typed(values), *missing)}[0]")

    def loop(self, loop: Loop) -> None:
        for fold in loop.folds:
            reduction = REDUCTIONS[fold.reduction]
            initial = reduction.initial(fold.operands)
            # Only a loop that runs gives its states their dimensions.
            along = ir.ordered(fold.free) if loop.may_be_skipped else []
            for name, state, value in zip(reduction.fields, ir.parts(fold), initial, strict=True):
                self.known[state] = self.assign(name, self._spread(value, along))
        takes_states = ranges.takes_ranges(loop.folds[0]) or loop.var.order  # one at a time
        with self._walking(loop.var, loop.span, loop.operands):
            self.compute(loop.operands if takes_states else [fold.operands[0] for fold in loop.folds])
            for fold in loop.folds:
                terms = fold.operands if takes_states else self._reduce_block(fold)
                self.accumulate(ir.parts(fold), REDUCTIONS[fold.reduction].extend(ir.parts(fold), terms))

    def _reduce_block(self, fold: Fold) -> list[Expr]:
        values, dim = self._spread(fold.operands[0], [fold.var]), self.kernel.dimension_of(fold.var)
        if (name := str(fold.reduction)) in _METHODS:
            reduced = f"{values.at(text.ATOM)}.{_METHODS[name]}({dim}, keepdim=True)"
        else:
            function = self.definitions.add(name, ["values", "dim"], _FUNCTIONS[name])
            reduced = f"{function}({values}, {dim})"
        names = self.assign_all((f"block_{field}" for field in REDUCTIONS[fold.reduction].fields), reduced)
        if fold.operands[1:] == (fold.var,):
            position = f"{names[1]} + {self.variables[fold.var]}.start"
            if fold.reduction not in _METHODS:
                position = f"torch.where({names[1]} < 0, -1, {position})"
            self.line(f"{names[1]} = ({position}).to({fold.var.dtype})")
        return symbols(names, fold.operands)

    def scan(self, scan: Fold) -> None:
        record, carry = REDUCTIONS[scan.reduction], self.carries[scan]
        axis = self.kernel.dimension_of(scan.var)
        terms = [self.named("terms", [x], self._spread(x, [scan.var]))[0] for x in scan.operands]
        # A tree is accurate as it is, but torch sums one term after another.
        terms = self.kernel.carried(scan, terms) if scan.reduction == "sum" else terms
        running = self.named("running", terms, self.scanned(scan, terms, axis))
        last = symbols([f"{self.text(each)}.narrow({axis}, -1, 1)" for each in running], running)
        totals = self.named("total", carry, self.listed(self.kernel.carried(scan, last)))
        with self.block(f"if {self.variables[scan.var]}.start:"):
            before = [ir.cast(old, new.dtype) for old, new in zip(carry, running, strict=True)]
            self.line(f"{self.listed(running)} = {self.listed(record.extend(before, running))}")
            self.line(f"{self.listed(totals)} = {self.listed(record.extend(carry, totals))}")
        self.line(f"{self.listed(carry)} = {self.listed(totals)}")
        for part, value in zip(ir.parts(scan), running, strict=True):
            self.known[part] = self.text(ir.cast(value, part.dtype))
