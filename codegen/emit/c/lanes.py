"""Vector code in C: loops over a block's lanes, with straight-line bodies that compilers vectorise.

A value that depends on the lanes and outlives such a loop is held in an array. Loops, scans and tests of all
lanes come between them.

The compiler picks the instructions, so one source serves AVX2, AVX-512 and NEON, and a loop that is not
vectorised is still right. Indices are 64-bit, since under `-fwrapv` a 32-bit one turns loads into gathers.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch

from ... import ir
from ...analysis import code_size, loops
from ...analysis.affine import address_terms
from ...analysis.loops import Loop
from ...ir import Apply, Const, Expr, Fold, Load, Var
from ...ir.kernels import CpuKernel
from ...library.source import Definitions
from .. import text
from ..text import Text
from .c_ops import CWriter

LANE = "lane"
SIMD = "#pragma omp simd"


class Lanes(NamedTuple):
    variable: Var
    # The variable's value in the first lane, if not 0, and how many lanes have one.
    start: str | None
    used: str
    # The lanes in a vector, if the last one reaches back.
    vector: int | None = None


class LaneWriter(CWriter):
    """Finds a program's block. Its subclasses write a body from the IR or from a template."""

    def __init__(self, kernel: CpuKernel, definitions: Definitions) -> None:
        floats = {node.dtype for node in kernel.task.nodes() if node.dtype.is_floating_point}
        flags = torch.int64 if floats == {torch.float64} else torch.int32
        super().__init__(definitions, kernel.flush_denormals, flags)
        self.kernel, self.not_inlined = kernel, code_size.not_inlined(kernel.task.nodes())
        self.lanes: Lanes | None = None
        self._varies: dict[Var, dict[Expr, bool]] = {}
        for reserved in (LANE, "program", "width", "vector", "back", "step"):
            self.names.new(reserved)
        for variable in (*kernel.task.axes, *ir.ordered(fold.var for fold in ir.folds_in(kernel.nodes()))):
            if variable is kernel.split:
                self.variables[variable] = self.names.new("part")
            elif variable not in kernel.whole:
                self.variable(variable)
        self.variables |= dict.fromkeys(kernel.whole, LANE)
        for buffer in kernel.task.buffers():
            self.argument(buffer)

    @abstractmethod
    def body(self) -> None:
        """Write what a program does with its block."""

    def write(self) -> None:
        kernel, position = self.kernel, Text("program")
        axes = [axis for axis in kernel.grid_axes if axis not in kernel.whole]
        for axis in kernel.whole:
            self.lanes = Lanes(axis, None, str(axis.extent))
        for axis in reversed(axes):
            name, own, block = self.variables[axis], position, kernel.blocks.get(axis)
            if axis is not axes[0]:
                count = self.text(ir.length(axis))
                if block:
                    count = self.bind(f"blocks_{name}", Text(f"({count} + {block - 1}) / {block}"), axis)
                own, position = (text.infix(position, symbol, 7, count) for symbol in "%/")
            if block:
                start = self.bind(f"{name}_start", Text(f"{own} * {block}"), axis)
                self.lanes = self.block_from(axis, start, ir.length(axis))
            else:
                self.line(f"const int64_t {name} = {own};")
                self.known[axis] = Text(name)
        self.body()

    def block_from(self, variable: Var, start: Text, stop: Expr) -> Lanes:
        rest, block = f"{self.text(stop).at(6)} - {start}", self.kernel.blocks[variable]
        least = Text(f"{rest} < {block} ? {rest} : {block}")
        count = self.bind(f"{self.variables[variable]}_count", least, variable)
        return Lanes(variable, start.code, count.code, self.kernel.vectors.get(variable))

    @contextmanager
    def braces(self, header: str) -> Iterator[None]:
        with self.block(f"{header} {{"):
            yield
        self.line("}")

    @contextmanager
    def with_lanes(self, lanes: Lanes | None) -> Iterator[None]:
        outer, self.lanes = self.lanes, lanes
        yield
        self.lanes = outer

    def varies(self, root: Expr) -> bool:
        """From lane to lane. Unlike `free`, it knows that a test of all lanes is the same in each."""
        if self.lanes is None:
            return False
        variable = self.lanes.variable
        known = self._varies.setdefault(variable, {})
        for node in ir.walk([root], lambda x: () if x in known or variable not in x.free else x.args):
            if node not in known:
                is_free = variable in node.free and not ir.is_op(node, *ir.ACROSS_TILE)
                is_own = node is variable or (isinstance(node, Fold) and node.var is variable)
                known[node] = is_free and (is_own or any(map(known.__getitem__, node.args)))
        return known[root]

    def declare(self, noun: str, dtype: torch.dtype, in_lanes: bool) -> Text:
        """A variable, or an element of a new array."""
        width = self.kernel.blocks[self.lanes.variable] if self.lanes and in_lanes else None
        name, kind = self.names.new(noun), self.kind(dtype)
        self.line(f"{kind} {name}[{width}];" if width else f"{kind} {name};")
        return Text(f"{name}[{LANE}]" if width else name)

    @contextmanager
    def over_lanes(
        self, roots: Sequence[Expr] = (), pragma: str | None = SIMD, masks: bool = False
    ) -> Iterator[None]:
        """Without a pragma the lanes run in order."""
        assert self.lanes is not None
        variable, start, count, vector = self.lanes
        unknown = ir.walk(roots, lambda node: () if node in self.known else node.args)
        is_read = start is not None and variable in unknown
        with self._in_vectors(pragma, is_read or masks) if vector else self._loop(LANE, count, pragma):
            if is_read:
                self.line(
                    f"const int64_t {self.variables[variable]} = {start} + {LANE}{' - back' * bool(vector)};"
                )
            self.known[variable] = Text(LANE if start is None else self.variables[variable])
            yield

    def over_flagged(self, flag: Expr, roots: Sequence[Expr], body: Callable[[], None]) -> None:
        """In order, over the lanes where the flag holds. As bits they need no branch that could go wrong."""
        assert self.lanes is not None
        variable, start, count, _ = self.lanes
        word, stop, bits = map(self.names.new, ("word", "word_stop", "flagged"))

        def enter(lane: str, needed: Sequence[Expr]) -> None:
            self.line(f"const int64_t {LANE} = {word} + {lane};")
            unknown = ir.walk(needed, lambda node: () if node in self.known else node.args)
            if start is not None and variable in unknown:
                self.line(f"const int64_t {self.variables[variable]} = {start} + {LANE};")
            self.known[variable] = Text(LANE if start is None else self.variables[variable])
            self.compute(needed)

        self.compute(named=self._unknown([flag, *roots], lambda node: not self.varies(node)))
        with self.braces(f"for (int64_t {word} = 0; {word} < {count}; {word} += 64)"):
            self.line(f"const int64_t {stop} = {count} - {word} < 64 ? {count} - {word} : 64;")
            self.line(f"uint64_t {bits} = 0;")
            with self._loop("step", stop, f"{SIMD} reduction(|: {bits})"):
                enter("step", [flag])
                self.line(f"{bits} |= (uint64_t){self.stored(flag)} << step;")
            with self.braces(f"if ({bits} == UINT64_MAX)"):
                with self._loop("step", 64, "#pragma GCC unroll 8"):
                    enter("step", roots)
                    body()
                self.line("continue;")
            with self.braces(f"for (; {bits}; {bits} &= {bits} - 1)"):
                enter(f"__builtin_ctzll({bits})", roots)
                body()

    def _loop(self, counter: str, count: object, pragma: str | None) -> AbstractContextManager[None]:
        if pragma:
            self.line(pragma)
        return self.braces(f"for (int64_t {counter} = 0; {counter} < {count}; {counter}++)")

    @contextmanager
    def _in_vectors(self, pragma: str | None, needs_back: bool) -> Iterator[None]:
        """Lanes that repeat a position have places of their own in the arrays."""
        assert self.lanes is not None
        count, width = self.lanes.used, self.lanes.vector
        with self.braces(f"for (int64_t vector = 0; vector < {count}; vector += {width})"):
            if needs_back:
                beyond = f"vector + {width} - {count}"
                self.line(f"const int64_t back = {beyond} > 0 ? {beyond} : 0;")
            with self._loop("step", width, pragma):
                self.line(f"const int64_t {LANE} = vector + step;")
                yield

    def is_new(self) -> Expr:
        """In a loop over the lanes that `masks`, the flag of those that repeat no position."""
        kind = self.kind(torch.bool)
        return ir.symbol(f"({self.as_flag(f'({kind})step >= ({kind})back')})", torch.bool)

    @contextmanager
    def computing(
        self, roots: Sequence[Expr], in_lanes: bool, pragma: str | None = SIMD, masks: bool = False
    ) -> Iterator[None]:
        """A scope in which the roots are known: the body of a loop over the lanes, or the current one."""
        self._prepare(roots)
        if not in_lanes:
            self.compute(roots)
            yield
            return
        self._hold_parts(roots)
        with self._in_one_loop(roots, pragma, masks):
            yield

    @contextmanager
    def _in_one_loop(
        self, roots: Sequence[Expr], pragma: str | None = SIMD, masks: bool = False
    ) -> Iterator[None]:
        self.compute(named=self._unknown(roots, lambda node: not self.varies(node)))
        with self.over_lanes(roots, pragma, masks):
            self.compute(roots)
            yield

    def _hold_parts(self, roots: Sequence[Expr]) -> None:
        """Those that the kernel holds, with the work that they share with the rest."""
        if parts := self._unknown(roots, self.kernel.held.__contains__):
            below = ir.walk(parts, lambda node: () if node in self.known else node.args)
            shared = {node for node in below if isinstance(node, Apply) and not self.is_index(node)}
            self.hold(self._unknown(roots, shared.union(parts).__contains__))

    def _unknown(self, roots: Sequence[Expr], matches: Callable[[Expr], bool]) -> list[Apply | Load]:
        found = ir.outermost(roots, lambda node: node in self.known or matches(node))
        return [node for node in found if node not in self.known and isinstance(node, Apply | Load)]

    def _prepare(self, roots: Sequence[Expr]) -> None:
        """Write what cannot be part of a loop over the lanes."""
        for statement in loops.statements(roots, self.known):
            if isinstance(statement, Loop):
                self.hold([node for fold in statement.folds for node in loops.invariants(fold)])
                self.loop(statement)
            elif isinstance(statement, Fold) and ir.part(statement, 0) not in self.known:
                self.scan(statement)
            elif ir.is_op(statement, "if_any") and statement not in self.known:
                found = self.any_of(statement.args[0])
                self.compute([statement.args[1]])
                stop = Text(f"{found} ? {self.text(statement.args[1]).at(1)} : 0")
                self.known[statement] = self.bind("stop", stop, statement)
            elif ir.is_op(statement, "tile_min", "tile_max") and statement not in self.known:
                self.known[statement] = self._extreme_of(statement)

    def _extreme_of(self, node: Expr) -> Text:
        (value,), is_least = node.args, ir.is_op(node, "tile_min")
        found = self.names.new("first" if is_least else "last")
        self.line(f"int64_t {found} = {'INT64_MAX' if is_least else 0};")
        with self.computing([value], self.varies(value), pragma=None):
            own = self.bind("own", self.text(value), value)
            self.line(f"{found} = {own} {'<' if is_least else '>'} {found} ? {own} : {found};")
        return Text(found)

    def any_of(self, flag: Expr) -> str:
        found = self.names.new("any")
        self.line(f"{self.kind(torch.bool)} {found} = 0;")
        with self.computing([flag], self.varies(flag), f"{SIMD} reduction(|: {found})"):
            self.line(f"{found} |= {self.text(flag)};")
        return found

    def hold(self, values: Sequence[Expr]) -> None:
        """Make the values known from here on. Indices are not held, as their loads would become gathers."""
        self._prepare(values)
        wanted = self._unknown(values, lambda node: not (self.varies(node) and self.is_index(node)))
        self.compute(named=[node for node in wanted if not self.varies(node)])
        wanted = list(filter(self.varies, wanted))
        operands = [arg for node in wanted for arg in node.args]
        earlier = set(ir.walk(self._unknown(operands, self.kernel.held.__contains__)))
        self._hold_parts([x for node in wanted for x in ([node] if node in earlier else node.args)])
        # One statement that has no vector instruction would make scalar code of the work beside it.
        groups: dict[tuple[bool, bool], list[Apply | Load]] = defaultdict(list)
        for node in (node for node in wanted if node not in self.known):
            is_read = isinstance(node.args[0] if ir.is_op(node, "cast") else node, Load)
            groups[not is_read, self._has_near_form(node)].append(node)
        for _, group in sorted(groups.items()):
            self._in_arrays(group)

    def _has_near_form(self, node: Expr) -> bool:
        if ir.is_op(node, "fmod"):
            return node.dtype.is_floating_point
        return node.dtype == torch.float64 and ir.is_op(node, *{"sin", "cos"}.difference(self.not_inlined))

    def _in_arrays(self, held: Sequence[Apply | Load]) -> None:
        nouns = (f"{self.element_name(x) if isinstance(x, Load) else self.noun(x)}_lanes" for x in held)
        arrays = [self.declare(noun, x.dtype, in_lanes=True) for noun, x in zip(nouns, held, strict=True)]
        if self._has_near_form(held[0]):
            self._near_and_far(arrays, held)
        else:
            with self._in_one_loop(held):
                for array, node in zip(arrays, held, strict=True):
                    self.line(f"{array} = {self.text(node)};")
        self.known.update(zip(held, arrays, strict=True))

    def _near_and_far(self, arrays: Sequence[Text], calls: Sequence[Expr]) -> None:
        """Vector code for all lanes, and then scalar code if there are any that it does not reach."""
        assert self.lanes is not None
        operands = [arg for call in calls for arg in call.args]
        found, kind, width = self.names.new("any_far"), self.kind(torch.bool), self.lanes.vector
        self.line(f"{kind} {found} = 0;")
        own, pragma = found, f"{SIMD} reduction(|: {found})"
        if width:  # a reduction would merge the lanes after every vector
            self.line(f"{kind} {(flags := self.names.new('is_far'))}[{width}] = {{0}};")
            own, pragma = f"{flags}[step]", SIMD
        with self._in_one_loop(operands, pragma):
            for array, call in zip(arrays, calls, strict=True):
                self.line(f"{array} = near_{self.text(call)};")
                self.line(f"{own} |= !is_near_{self.text(call)};")
        if width:
            with self._loop("step", width, None):
                self.line(f"{found} |= {own};")
        with self.braces(f"if ({found})"), self._in_one_loop(operands, pragma=None):
            for array, call in zip(arrays, calls, strict=True):
                self.line(f"{array} = {self.text(call)};")

    def set_all(self, places: Sequence[Text], values: Sequence[Expr]) -> None:
        """As one step, so that no new value sees another."""
        self.compute(values, named=values if places[1:] else ())
        for place, value in zip(places, values, strict=True):
            self.line(f"{place} = {self.typed(value)};")

    def element(self, access: Load) -> str:
        terms = sorted(address_terms(access), key=lambda term: (isinstance(term, Const), self.varies(term)))
        return f"{self.argument(access.buffer)}[{' + '.join(self._offset(term) for term in terms) or 0}]"

    def _offset(self, term: Expr) -> str:
        if ir.is_op(term, "mul") and term not in self.known:
            return text.infix(self.text(term.args[0]), "*", 7, self.text(term.args[1])).code
        return self.text(term).at(6)

    def load(self, node: Load) -> Text:
        element = self.element(node)
        value = self.as_flag(f"{element} != 0") if node.dtype == torch.bool else Text(element)
        return self.bind(self.element_name(node), value, node)
