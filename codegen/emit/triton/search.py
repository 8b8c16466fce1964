"""A pass of `nonzero` on the tensor cores. Each row's flags in a tile become the bits of one word."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ... import ir
from ...ir import Expr
from ...ir.kernels import SearchKernel
from .. import text
from ..text import Text
from .matrix import MatrixWriter
from .triton_ops import filled

_AS_BITS = """\
    lane = tl.arange(0, flags.shape[1])[None, :]
    bit = 1 << (lane & 31)
    low = tl.sum(tl.where(flags & (lane < 32), bit, 0), 1, keep_dims=True)
    high = tl.sum(tl.where(flags & (lane >= 32), bit, 0), 1, keep_dims=True)
    return (high.to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64)"""

_COUNT_BITS = """\
    word -= (word >> 1) & 0x5555555555555555
    word = (word & 0x3333333333333333) + ((word >> 2) & 0x3333333333333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56).to(tl.int32)"""

LOWEST_BIT = """\
    \"\"\"With its position, which is the exponent of that number. A word with no bit gives 0 and 0.\"\"\"
    bit = word & -word
    return bit, tl.maximum(((bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127, 0)"""


class SearchWriter(MatrixWriter):
    kernel: SearchKernel

    def body(self) -> None:
        kernel, task = self.kernel, self.kernel.task
        in_doubt, direct, likely = kernel.flags
        self.compute(named=kernel.steady((*self.span, in_doubt, likely)))
        count = self.assign("count", filled(self.shape({self.rows}), ir.const(0, torch.int32)))
        if kernel.count is not None:
            self.compute(named=kernel.steady((*task.computed, kernel.count)))
        with self._walking(self.terms, self.span, ()) as start:
            with self.assuming({}):
                self.compute(named=[in_doubt, likely])
                terms = self._as_bits(self.masks[self.terms])
                inside = self.assign("inside", text.call("tl.where", self.masks[self.rows], terms, 0))
                doubts = self.assign("doubts", f"{inside} & {self._as_bits(self.text(in_doubt))}")
                found = self.assign("found", f"{inside} & ~{doubts} & {self._as_bits(self.text(likely))}")
            with self._each_bit(doubts, start, [direct]) as (bit, (flag,)):
                self.line(f"{found} |= tl.where({self.text(flag)}, {bit}, 0)")
            if kernel.count is None:
                self.line(f"{count} += {self.definitions.add('count_bits', ['word'], _COUNT_BITS)}({found})")
            else:
                self._list(found, start, count)
        if kernel.count is None:
            self.store([(task.targets[0], ir.symbol(count.code, torch.int32))])

    def _as_bits(self, flags: Text | str) -> Text:
        return text.call(self.definitions.add("as_bits", ["flags"], _AS_BITS), flags)

    @contextmanager
    def _each_bit(self, word: Text, start: str, values: Sequence[Expr]) -> Iterator[tuple[str, list[Expr]]]:
        """A loop in which each row takes its next bit, and has the values at that term. Others are masked."""
        lowest = self.definitions.add("lowest_bit", ["word"], LOWEST_BIT)
        with self.block(f"while tl.max(({word} != 0).to(tl.int32)) > 0:"):
            bit, position = self.assign_all(["bit", "position"], text.call(lowest, word))
            self.line(f"{word} ^= {bit}")
            # Unlike a symbol, it is known to differ from row to row.
            term = ir.apply("maximum", self.rows, ir.symbol(position, self.terms.dtype))
            self.known[term] = self.assign("term", f"{start} + {position}")
            every_row, self.masks[self.rows] = (
                self.masks[self.rows],
                self.assign("has_bit", f"{bit} != 0").code,
            )
            self.compute(moved := ir.substitute(values, self.terms, term))
            yield bit, moved
            self.masks[self.rows] = every_row

    def _list(self, found: Text, start: str, count: Text) -> None:
        task, total = self.kernel.task, self.kernel.count
        assert total is not None
        first, (*coordinates, writes) = task.targets[0].args[0].args[0], task.values
        _, within_count = writes.args
        room = self.text(within_count.args[1])
        with self._each_bit(found, start, coordinates) as (_, values):
            self.line(f"{count} += {self.masks[self.rows]}.to(tl.int32)")
            mask = self.assign("writes", f"{self.masks[self.rows]} & ({count} <= {room})")
            place = self.assign(
                "place", f"{self.argument(task.targets[0].buffer)} + {self.text(first).at(7)} + {count}"
            )
            for column, value in enumerate(values):
                if column:
                    self.line(f"{place} += {self.text(total)}")
                self.line(text.call("tl.store", place, self.typed(value), mask))
