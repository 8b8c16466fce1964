"""Tiles in C: arrays on the stack that have a program's rows as their last axis, and products of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ... import ir
from ...analysis import access, affine
from ...ir import Expr, Load, Var
from ...ir.kernels import CpuAttentionKernel
from ...ir.sizes import round_up
from ...library import c_products
from ...library.source import Definitions
from .. import text
from ..text import Text
from .c_ops import suffix
from .kernel import LINE_BYTES, KernelWriter
from .lanes import LANE, SIMD

TERM = "term"


class TileWriter(KernelWriter):
    """Lanes beyond the last row repeat it, so that loops over the lanes have a constant length."""

    kernel: CpuAttentionKernel

    def __init__(self, kernel: CpuAttentionKernel, definitions: Definitions) -> None:
        super().__init__(kernel, definitions)
        self.rows, self.terms = kernel.blocks
        self.row_block, self.term_block = kernel.blocks.values()
        self.forms = affine.Forms()
        # For the rows and the terms, where the current tile starts and how many it has.
        self.ranges: dict[Var, tuple[str, str]] = {}
        self.names.new(TERM)

    def enter_rows(self) -> None:
        assert self.lanes is not None and self.lanes.start is not None
        start, count = self.ranges[self.rows] = self.lanes.start, self.lanes.used
        self.lanes = self.lanes._replace(vector=None)
        rows = self.declare(f"{self.variables[self.rows]}_lanes", self.rows.dtype, in_lanes=True)
        with self.over_lanes():
            self.line(f"{rows} = {start} + ({LANE} < {count} ? {LANE} : {count} - 1);")
        self.known[self.rows], self._is_index[self.rows] = rows, False

    @contextmanager
    def over_lanes(
        self, roots: Sequence[Expr] = (), pragma: str | None = SIMD, masks: bool = False
    ) -> Iterator[None]:
        is_rows = self.lanes is not None and self.lanes.variable is self.rows
        with (
            self._loop(LANE, self.row_block, pragma) if is_rows else super().over_lanes(roots, pragma, masks)
        ):
            yield

    def tile(self, noun: str, dtype: torch.dtype, length: int, zeroed: bool = False) -> str:
        name, shape = self.names.new(noun), f"[{round_up(length, self.kernel.height)}][{self.row_block}]"
        self.line(f"_Alignas({LINE_BYTES}) {self.kind(dtype)} {name}{shape}{' = {0}' * zeroed};")
        return name

    @contextmanager
    def each(self, variable: Var, roots: Sequence[Expr] = (), pragma: str | None = None) -> Iterator[None]:
        """A loop over the tile's rows or terms, or a whole short axis, in which only it has lanes."""
        with self.with_lanes(None):
            if variable not in self.ranges:
                with self._loop(self.variable(variable), variable.extent, pragma):
                    self.known[variable] = Text(self.variables[variable])
                    yield
                return
            (start, count), counter = self.ranges[variable], LANE if variable is self.rows else TERM
            with self._loop(counter, count, pragma):
                if variable in ir.walk(roots, lambda node: () if node in self.known else node.args):
                    self.line(f"const int64_t {self.variables[variable]} = {start} + {counter};")
                    self.known[variable] = Text(self.variables[variable])
                yield

    @contextmanager
    def across(
        self, variables: Sequence[Var], roots: Sequence[Expr], places: Sequence[Expr] = ()
    ) -> Iterator[None]:
        """Two loops in which the roots are known. The inner follows the memory of the places, or theirs."""
        weights = access.traffic(access.loads_in(places or ir.walk(roots)), list(variables))
        outer, inner = sorted(variables, key=weights.__getitem__)
        with self.each(outer, roots):
            self.compute(named=self._unknown(roots, lambda node: inner not in node.free))
            with self.each(inner, roots, SIMD):
                self.compute(roots)
                yield

    @contextmanager
    def over_pairs(self, roots: Sequence[Expr] = ()) -> Iterator[None]:
        """For each term of the tile a loop over the lanes, in which the roots are known."""
        lanes = self.lanes
        with self.each(self.terms, roots), self.with_lanes(lanes), self.computing(roots, in_lanes=True):
            yield

    def noun_of(self, value: Expr) -> str:
        loads = (node for node in ir.walk([value]) if isinstance(node, Load))
        source = max(loads, key=lambda load: len(load.free), default=None)
        return "tile" if source is None else f"{self.argument(source.buffer)}_tile"

    def transposed(self, value: Expr, along: Var) -> str:
        """A tile of a value of the rows and a short axis."""
        tile = self.tile(self.noun_of(value), value.dtype, along.extent, zeroed=True)
        with self.across((self.rows, along), [value]):
            self.line(f"{tile}[{self.variables[along]}][{LANE}] = {self.typed(value)};")
        return tile

    def stage(self, load: Load) -> None:
        """Read a pairwise value in the order of memory, unless it has none."""
        address = self.forms.address(load)
        if address.step(self.rows) is None or address.step(self.terms) is None:
            return
        tile = self.tile(self.noun_of(load), load.dtype, self.term_block, zeroed=True)
        with self.across((self.terms, self.rows), [load]):
            self.line(f"{tile}[{TERM}][{LANE}] = {self.text(load)};")
        self.known[load] = Text(f"{tile}[{TERM}][{LANE}]")

    def matrix(self, value: Expr, along: Var) -> tuple[str, str, str]:
        """A value of the tile's terms and a short axis: its address, and its step along each."""
        steps = [self.forms.address(value).step(x) for x in (self.terms, along) if isinstance(value, Load)]
        if not isinstance(value, Load) or steps[0] is None or steps[1] is None:
            tile = self.names.new(self.noun_of(value))
            self.line(
                f"_Alignas({LINE_BYTES}) {self.kind(value.dtype)} {tile}[{self.term_block}][{along.extent}];"
            )
            with self.across((self.terms, along), [value]):
                self.line(f"{tile}[{TERM}][{self.variables[along]}] = {self.typed(value)};")
            return f"{tile}[0]", str(along.extent), "1"
        (first,) = ir.substitute([value], along, ir.const(0, along.dtype))
        assert isinstance(first, Load)
        with self.assuming({self.terms: Text(self.ranges[self.terms][0])}), self.with_lanes(None):
            self.compute(first.args)
            address = f"&{self.element(first)}"
        return address, self._step(value, self.terms, steps[0]), self._step(value, along, steps[1])

    def _step(self, load: Load, variable: Var, step: int) -> str:
        """A long one is an argument, so that other layouts share the kernel."""
        for axis, (index, stride) in enumerate(zip(load.args, load.buffer.strides, strict=True)):
            if index is variable and stride == step > 1:
                return self.text(ir.size(step, (load.buffer, axis), index.dtype)).code
        return str(step)

    def multiply(
        self, dtype: torch.dtype, *args: object, total: torch.dtype | None = None, rescales: bool = False
    ) -> None:
        kinds = self.kind(dtype), f"fma_{suffix(dtype)}"
        source = c_products.multiply(
            *kinds, self.row_block, self.kernel.height, self.kind(total) if total else None, rescales
        )
        name = self.definitions.add_source("add_product" if total else "multiply", source)
        self.line(f"{text.call(name, *args)};")
