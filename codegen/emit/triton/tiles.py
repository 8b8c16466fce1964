"""A kernel's tiles in Triton's language: the grid, masks and loads."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Container, Iterable, Sequence

import torch

from ... import ir
from ...analysis import code_size, divisions
from ...analysis.affine import address_terms
from ...analysis.waves import in_sums
from ...ir import Apply, Const, Expr, Fold, Load, Var, dtypes
from ...ir.kernels import VECTOR, GpuKernel, tile_number
from ...library.source import Definitions
from ...lower import rewrites
from .. import text
from ..text import Text
from . import waves
from .triton_ops import TritonWriter

_LOAD_RECORD = """\
    even, odd = tl.split(tl.reshape(tl.load(pointer + tl.arange(0, 4)), (2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth"""


class TileWriter(TritonWriter):
    """Finds a program's tile. Its subclasses write a body from the IR or from a template."""

    def __init__(self, kernel: GpuKernel, definitions: Definitions) -> None:
        super().__init__(definitions)
        self.kernel, self.layout = kernel, kernel.layout
        self.tile = list(kernel.blocks)
        own = [each for each in self.tile if each not in kernel.shared]
        self.dimensions = {each: own.index(each) if each in own else len(own) for each in self.tile}
        self.rank = len(own) + bool(kernel.shared)
        self.masks: dict[Var, str] = {}
        self._stops: dict[Var, Expr] = {}
        self.nodes = kernel.nodes()
        self.not_inlined = code_size.not_inlined(self.nodes)
        exact = rewrites.exact_values(kernel.task)
        self.by_reciprocal = divisions.by_reciprocal(self.nodes, exact)
        pinned = ir.walk(rewrites.exponents_in(kernel.task))
        self.waves = {} if kernel.traversal else in_sums(kernel.task.computed, {*exact, *pinned})
        self._name_variables()
        for buffer in kernel.task.buffers():
            self.argument(buffer)

    def _name_variables(self) -> None:
        folds = ir.folds_in(self.nodes)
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
        axes, limit = self.kernel.grid_axes, self.kernel.limit
        wide = ".to(tl.int64)" if axes and axes[0].dtype == torch.int64 else ""
        program = Text(f"tl.program_id(0){wide}")
        if limit is None:
            self._locate_tile(self.assign("program", program) if len(axes) > 1 else program)
            self.body()
            return
        rows = self.known[ir.length(limit.axis)] = self.load(limit.length)
        counts = [self.tiles(axis).at(7) for axis in axes]
        if limit.axis not in axes:
            counts.append(f"tl.minimum({rows}, 1)")
        tiles, name = self.assign("tiles", " * ".join(counts)), self.names.new("program")
        with self.block(f"for {name} in range({program}, {tiles}, tl.num_programs(0)):"):
            self._locate_tile(Text(name))
            if limit.own_length is None:
                self.body()
                return
            is_listed = ir.apply("lt", limit.axis, limit.own_length)
            self.compute([is_needed := ir.apply("if_any", is_listed, ir.const(1, torch.int32))])
            with self.block(f"if {self.text(is_needed).at(6)} > 0:"):
                self.body()

    def apply(self, node: Apply) -> Text:
        if node not in self.waves or node.op in self.not_inlined or not self.has_lanes(node):
            return super().apply(node)
        per_thread = max(self.kernel.volume // (32 * self.kernel.warps), 1)
        return self._call(waves.function(node.op, self.waves[node], per_thread, self.definitions), node.args)

    @abstractmethod
    def body(self) -> None:
        """Write what a program does with one tile."""

    def tiles(self, axis: Var) -> Text:
        count, block = self.text(ir.length(axis)), self.kernel.blocks.get(axis)
        return text.call("tl.cdiv", count, block) if block else count

    def _locate_tile(self, program: Text) -> None:
        """Unflatten the program's number. One grid axis is used because the others stop at 65,535."""
        for variable in self.kernel.whole:
            if variable in self.layout.full:
                self.known[ir.length(variable)] = text.literal(variable.extent)
            start = None if variable.dtype == torch.int32 else "tl.zeros((), tl.int64)"
            self.known[variable] = Text(self.variable(variable))
            self.spread(variable, start, ir.length(variable))
        axes = [axis for axis in self.kernel.grid_axes if axis not in self.kernel.whole]
        for axis in reversed(axes):
            name, block, position = self.variables[axis], self.kernel.blocks.get(axis), program
            if axis is not axes[0]:
                count = self.assign(f"tiles_{name}", self.tiles(axis)) if block else self.tiles(axis)
                position, program = (text.infix(program, symbol, 7, count) for symbol in ("%", "//"))
            self.known[axis], self.known[tile_number(axis)] = Text(name), position
            if block:
                self.spread(axis, f"{position} * {block}", ir.length(axis))
            else:
                self.line(f"{name} = {position}")

    def lanes_of(self, variable: Var) -> str:
        expand = ", ".join(":" if each == self.dimensions[variable] else "None" for each in range(self.rank))
        return f"tl.arange(0, {self.kernel.blocks[variable]})" + (f"[{expand}]" if self.rank > 1 else "")

    def positions(self, variable: Var) -> str:
        """Which of a block's values each lane has."""
        lanes, runs, steps = self.lanes_of(variable), self.kernel.runs, self.kernel.run_length(variable)
        if variable in self.layout.mirrored:
            return f"({lanes} ^ {VECTOR - 1})"
        return f"({lanes} % {runs} * {steps} + {lanes} // {runs})" if min(runs, steps) > 1 else lanes

    def spread(self, variable: Var, start: str | None, stop: Expr) -> None:
        """Give a variable a block of values from `start`, and a mask of those before `stop`."""
        name, lanes = self.variables[variable], self.positions(variable)
        self.line(f"{name} = {start} + {lanes}" if start else f"{name} = {lanes}")
        if variable not in self.layout.full:
            self._stops[variable] = stop
            # A mirrored vector is inside or outside as a whole, which Triton sees only from the plain lanes.
            place = f"{start} + {self.lanes_of(variable)}" if variable in self.layout.mirrored else name
            self.masks[variable] = self.assign(f"{name}_ok", f"{place} < {self.text(stop)}").code

    def shape(self, variables: Iterable[Var]) -> tuple[int, ...]:
        shape = [1] * self.rank
        for each in self.layout.spanned.union(variables).intersection(self.tile):
            shape[self.dimensions[each]] = self.kernel.blocks[each]
        return () if shape == [1] else tuple(shape)

    def has_lanes(self, node: Expr) -> bool:
        return any(variable in node.free for variable in self.tile)

    def across(self, variable: Var) -> list[object]:
        """The trailing arguments of a reduction across a variable's lanes."""
        return [self.dimensions[variable], *(["keep_dims=True"] if self.rank > 1 else [])]

    def across_lanes(self, fold: Fold, lanes: Sequence[Text], like: Sequence[Expr] = ()) -> Text:
        """The merge of the states in the lanes of the fold's variable, if their order does not matter."""
        axis, *keep = self.across(fold.var)
        if fold.reduction == "sum":
            return text.call("tl.sum", *lanes, axis, *keep)
        merge = self.merge_function(fold.reduction, like or fold.operands)
        return text.call("tl.reduce", text.together(lanes), axis, merge, *keep)

    def pointer(self, access: Load, transposed: Var | None = None) -> str:
        # Scalar terms come first, so that they are added once and not in every lane.
        terms = sorted(address_terms(access), key=lambda x: (isinstance(x, Const), self.has_lanes(x)))
        # Addresses take a widened counter as it is.
        counters: dict[Expr, Text] = {each: Text(self.variables[each]) for each in access.free}
        if transposed is not None:
            counters[transposed] = text.call("tl.trans", self.variables[transposed])
        with self.assuming(counters):
            pointer = " + ".join([self.argument(access.buffer), *(self.text(term).at(7) for term in terms)])
        if access in self.layout.by_columns:
            # Triton's threads follow the most contiguous dimension. With no alignment it makes no vectors.
            pointer = text.call("tl.broadcast_to", pointer, self.shape({*access.free, *self.tile[1:]})).code
            counts, sizes = [2**dimension for dimension in range(self.rank)], [1] * self.rank
        elif access in self.layout.descending:
            counts = [VECTOR if each in self.layout.mirrored else 1 for each in self.tile]
            sizes = [count * access.dtype.itemsize for count in counts]
        else:
            return pointer
        return f"tl.max_contiguous(tl.multiple_of({pointer}, {sizes}), {counts})"

    def masks_of(self, variables: Container[Var]) -> list[str]:
        return [self.masks[each] for each in self.tile if each in variables and each in self.masks]

    def mask(self, access: Load) -> list[str]:
        last = access.args[-1] if access.buffer.rounded else None
        if (
            isinstance(last, Var)
            and last in self._stops
            and not any(last in x.free for x in access.args[:-1])
        ):
            within = f"({self.variables[last]} < ({self.text(self._stops[last])} + 15) // 16 * 16)"
            return [" & ".join([*self.masks_of(access.free - {last}), within])]
        masks = self.masks_of(access.free)
        return [" & ".join(masks)] if masks else []

    def load(self, node: Load) -> Text:
        return self._load_record(node) if node.buffer.fields else self._load_element(node)

    def _load_element(self, node: Load) -> Text:
        mask = [] if node in self.layout.unmasked else self.mask(node)
        return self.assign(self.element_name(node), text.call("tl.load", self.pointer(node), *mask))

    def _load_record(self, node: Load) -> Text:
        if self.has_lanes(node):
            return self._load_element(node)
        *record, field = node.args
        assert isinstance(field, Const)
        first = int(field.value) // 4 * 4
        fields = [ir.load(node.buffer, [*record, ir.const(k, field.dtype)]) for k in range(first, first + 4)]
        wanted = [*node.buffer.fields[first : first + 4], "", "", ""][:4]
        # A name that a loop assigns again must keep its type.
        unused = "_" if node.dtype == torch.float32 else f"_{dtypes.name_of(node.dtype)}"
        names = [self.names.new(name) if name else unused for name in wanted]
        function = self.definitions.add("load_record", ["pointer"], _LOAD_RECORD)
        self.line(f"{', '.join(names)} = {function}({self.pointer(fields[0])})")
        self.known.update(zip(fields, map(Text, names), strict=True))
        return self.known[node]
