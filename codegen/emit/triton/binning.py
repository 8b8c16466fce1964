"""A scatter whose programs have tables in shared memory. Triton's language has none, so they are PTX."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ... import ir
from ...ir import Expr, Load
from ...ir.kernels import BinningKernel, PrivateTable
from ...ir.sizes import next_power_of_two
from ...library.source import Definitions
from .. import text
from ..text import Text
from . import assembly
from .kernel import KernelWriter
from .triton_ops import type_name

_CLEARED = """\
    \"\"\"The address of a table of zeros in shared memory.\"\"\"
    table = {declaration}
    for start in range(0, {words}, {threads}):
        word = table + 4 * (start + tl.arange(0, {threads}))
        {zeroing}
    return table"""

_MERGED = """\
    \"\"\"Of a place's copies. Each lane starts at another, and so in another bank of the memory.\"\"\"
    total = tl.zeros(place.shape, {dtype})
    for copy in range({copies}):
        address = table + {itemsize} * (place * {copies} + (place + copy) % {copies})
        total = {merge}
    return total"""


class _Declared(NamedTuple):
    table: PrivateTable
    address: Text
    # That of each lane's own copy of the first place.
    own: Text


class BinningWriter(KernelWriter):
    def __init__(self, kernel: BinningKernel, definitions: Definitions) -> None:
        super().__init__(kernel, definitions)
        self.tables, self.threads = kernel.tables, 32 * kernel.warps
        self.declared: dict[tuple[Load, Expr], _Declared] = {}

    def body(self) -> None:
        task = self.kernel.task
        for target, value, table in zip(task.targets, task.values, self.tables, strict=True):
            address = self.assign("table", text.call(self._cleared(table)))
            (block,), size = self.kernel.blocks.values(), table.dtype.itemsize
            lanes = f"tl.arange(0, {block})"
            # This gives a warp's threads different copies, whether each has adjacent lanes or not.
            copy = f"({lanes} + {lanes} // 32) % {table.copies}"
            self.declared[target, value] = _Declared(
                table, address, self.assign("own", f"{address} + {size} * ({copy})")
            )
        self.line("tl.debug_barrier()")
        super().body()
        self.line("tl.debug_barrier()")
        for (target, _), declared in self.declared.items():
            self._empty(target, declared)

    def _cleared(self, table: PrivateTable) -> str:
        words = max(next_power_of_two(table.places) * table.copies * table.dtype.itemsize // 4, self.threads)
        body = _CLEARED.format(
            declaration=assembly.shared_table(4 * words),
            words=words,
            threads=self.threads,
            zeroing=assembly.shared_zero("word"),
        )
        return self.definitions.add("cleared_table", [], body)

    def _lengths(self, target: Load, table: PrivateTable) -> list[Expr]:
        return [ir.size(target.buffer.shape[k], "bins", torch.int32, (target.buffer, k)) for k in table.axes]

    def _combine(self, target: Load, value: Expr) -> None:
        table, _, own = self.declared[target, value]
        place: Expr = ir.const(0, torch.int32)
        for axis, length in zip(table.axes, self._lengths(target, table), strict=True):
            place = place * length + ir.cast(target.args[axis], torch.int32)
        term, step = self.assign("term", self.typed(value)), table.copies * table.dtype.itemsize
        operands = {"address": f"{own} + {step} * {self.text(place).at(8)}", "wanted": self.changing(term)}
        if not table.counts:
            operands["term"] = term.code
        action = "count" if table.counts else self.kernel.task.action
        body = f"    {assembly.shared_atomic(action, table.dtype, *operands)}"
        self.line(text.call(self.definitions.add(f"{action}_at", operands, body), *operands.values()))

    def _empty(self, target: Load, declared: _Declared) -> None:
        """Into the result, whose other indices are the same throughout a program."""
        table, address, _ = declared
        lengths, index = self._lengths(target, table), list(target.args)
        self.compute([at for axis, at in enumerate(index) if axis not in table.axes])
        places = self.text(ir.chained("mul", lengths) if lengths else ir.const(1, torch.int32))
        start = self.names.new("first_place")
        with self.block(f"for {start} in range(0, {places}, {self.threads}):"):
            place = self.assign("place", f"{start} + tl.arange(0, {self.threads})")
            inside = text.call("tl.minimum", place, f"{places} - 1")
            total = self.assign("total", text.call(self._merged(table), address, inside))
            rest: Expr = ir.symbol(place.code, torch.int32)
            for axis, length in reversed(list(zip(table.axes, lengths, strict=True))):
                own = rest if axis == table.axes[0] else ir.apply("fmod", rest, length)
                index[axis], rest = ir.cast(own, index[axis].dtype), ir.apply("quotient", rest, length)
            pointer = text.call(
                "tl.broadcast_to", self.pointer(ir.load(target.buffer, index)), (self.threads,)
            )
            term, mask = f"{total}.to({type_name(target.dtype)})", f"({place} < {places}) & ({total} != 0)"
            self.atomic(pointer, term, mask)

    def _merged(self, table: PrivateTable) -> str:
        loaded = assembly.shared_load(table.dtype, "address")
        body = _MERGED.format(
            dtype=type_name(table.dtype),
            copies=table.copies,
            itemsize=table.dtype.itemsize,
            merge=f"total + {loaded}" if self.kernel.task.action == "add" else f"tl.maximum(total, {loaded})",
        )
        return self.definitions.add("merged", ["table", "place"], body)
