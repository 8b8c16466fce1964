"""Scans in Triton's language: within a block, and from block to block by a carry or by looking back.

No lane needs a mask, since those past the end reach only later ones.
"""

from __future__ import annotations

import torch

from ... import ir
from ...ir import Const, Expr, Fold, Var
from ...ir.reductions import REDUCTIONS, State
from ...ir.tasks import words_in
from ...library import triton_scans
from .. import text
from .tiles import TileWriter
from .triton_ops import filled


def _like(values: State, model: State) -> list[Expr]:
    return [ir.cast(value, each.dtype) for value, each in zip(values, model, strict=True)]


class Scans:
    def __init__(self, out: TileWriter) -> None:
        self.out, self.kernel, self._nodes = out, out.kernel, set(out.nodes)
        self.carries: dict[Fold, list[Expr]] = {}
        # For each loop, the test for its first step.
        self.is_first: dict[Var, str] = {}
        self._relayed_words = 0

    def start_carry(self, scan: Fold) -> None:
        initial = REDUCTIONS[scan.reduction].initial(self.kernel.carried(scan, scan.operands))
        shape = self.out.shape(scan.free - {scan.var})
        self.carries[scan] = [
            self.out.named(["carry"], [value], filled(shape, value))[0]
            for value in initial
            if isinstance(value, Const)
        ]

    def step(self, scan: Fold) -> None:
        terms = [self._spanning(term, scan) for term in scan.operands]
        running = (
            self._after_carry(scan, terms) if scan in self.carries else self._after_looking_back(scan, terms)
        )
        read = self._read_parts(scan, ir.parts(scan))
        self.out.known.update(zip(read, map(self.out.text, self._state("running", running)), strict=True))

    def _read_parts(self, scan: Fold, state: State) -> list[Expr]:
        """The indices of a `cummax`, say, may be read without its values."""
        return [value for part, value in zip(ir.parts(scan), state, strict=True) if part in self._nodes]

    def _state(self, noun: str, values: State) -> list[Expr]:
        self.out.compute([], named=values, nouns=dict.fromkeys(values, noun))
        return [ir.symbol(self.out.typed(value).at(text.ATOM), value.dtype) for value in values]

    def _spanning(self, term: Expr, scan: Fold) -> Expr:
        block, shape = self.out.typed(term), self.out.shape(scan.free)
        if shape and not (scan.free | self.kernel.layout.spanned).intersection(self.out.tile) <= term.free:
            block = text.call("tl.broadcast_to", block, shape)
        return ir.symbol(
            (block if block.code.isidentifier() else self.out.assign("terms", block)).code, term.dtype
        )

    def _scanned(self, scan: Fold, state: State) -> list[Expr]:
        lanes, axis = text.together([self.out.text(each) for each in state]), self.out.dimensions[scan.var]
        if scan in self.kernel.layout.packed_counts:
            count = self.out.definitions.add("running_count", ["flags"], [triton_scans.RUNNING_COUNT])
            return self.out.named(["within"], state, text.call(count, lanes))
        if scan.reduction == "sum":
            return self.out.named(["within"], state, text.call("tl.cumsum", lanes, axis))
        merge = self.out.merge_function(scan.reduction, state)
        return self.out.named(
            ["within"] * len(state), state, text.call("tl.associative_scan", lanes, axis, merge)
        )

    def _reduced(self, noun: str, scan: Fold, state: State) -> list[Expr]:
        lanes = [self.out.text(each).code for each in state]
        return self.out.named([noun] * len(state), state, self.out.across_lanes(scan, lanes, state))

    def _picked(self, noun: str, scan: Fold, state: State, condition: str) -> list[Expr]:
        is_picked = self.out.assign("is_last", condition)
        picks = (f"tl.where({is_picked}, {self.out.text(each)}, 0)" for each in state)
        sums = (text.call("tl.sum", pick, *self.out.across(scan.var)) for pick in picks)
        return [self.out.named([noun], [each], total)[0] for each, total in zip(state, sums, strict=True)]

    def _total(self, scan: Fold, terms: State, within: State) -> list[Expr]:
        if scan not in self.kernel.layout.picked_totals:
            return self._reduced("total", scan, terms)
        return self._picked(
            "total", scan, within, f"{self.out.lanes_of(scan.var)} == {self.kernel.blocks[scan.var] - 1}"
        )

    def _after_carry(self, scan: Fold, terms: State) -> State:
        record, carry = REDUCTIONS[scan.reduction], self.carries[scan]
        is_first = ir.symbol(self.is_first[scan.var], torch.bool)

        def advance(total: State) -> None:
            updated = record.continued(is_first, carry, _like(total, carry))
            self.out.line(f"{self.out.listed(carry)} = {self.out.listed(updated)}")

        if scan.var not in self.kernel.blocks:
            advance(terms)
            return self._read_parts(scan, _like(carry, terms))
        within = self._scanned(scan, terms)
        running = record.continued(is_first, _like(carry, terms), within)
        running = self._state("running", self._read_parts(scan, running))
        advance(self._total(scan, terms, within))
        return running

    def _after_looking_back(self, scan: Fold, terms: State) -> State:
        """Blocks form groups. The last of a group sends the total of all so far, and the others their own.

        So each block merges the same totals in the same order at every run.
        """
        record, relay, group = REDUCTIONS[scan.reduction], self.kernel.relay, self.kernel.lanes
        assert relay is not None
        within = self._scanned(scan, terms) if record.is_ordered else ()
        total = self._state("total", self.kernel.carried(scan, self._total(scan, terms, within)))
        block = self.out.assign("block", f"tl.program_id(0) % {self.out.tiles(scan.var)}")
        slot = self.out.assign(
            "slot", triton_scans.word(f"{self.out.argument(relay)} + tl.program_id(0)", self._relayed_words)
        )
        self._relayed_words += words_in(total)
        ends_group = self.out.assign("ends_group", f"{block} % {group} == {group - 1}")
        self._send(slot.code, total, f"~{ends_group}")

        count = self.out.assign("count", f"tl.minimum({block}, {block} % {group} + 1)")
        lane = self.out.assign("lane", f"tl.arange(0, {group})")
        is_earlier = self.out.assign("is_earlier", f"{lane} < {count}")
        receive = text.call(
            triton_scans.receiver(self.out.definitions, total), f"{slot} - {count} + {lane}", is_earlier
        )
        earlier = self.out.named(["earlier"] * len(total), total, receive)
        if record.is_ordered:
            before = self._picked("before", scan, self._scanned(scan, earlier), f"{lane} == {count} - 1")
        else:
            mask, pairs = (
                ir.symbol(is_earlier.code, torch.bool),
                zip(earlier, record.initial(earlier), strict=True),
            )
            before = self._reduced(
                "before", scan, self._state("earlier", [ir.apply("where", mask, *x) for x in pairs])
            )
        is_first = ir.symbol(f"({block} == 0)", torch.bool)
        self._send(slot.code, record.continued(is_first, before, total), ends_group.code)
        # Scanning last keeps fewer registers in use while the program waits.
        running = record.continued(is_first, _like(before, terms), within or self._scanned(scan, terms))
        return self._read_parts(scan, running)

    def _send(self, slot: str, state: State, wanted: str) -> None:
        self.out.compute(state)
        for position, value in enumerate(state):
            send = triton_scans.sender(self.out.definitions, value.dtype)
            place = triton_scans.word(slot, words_in(state[:position]))
            self.out.line(text.call(send, place, self.out.typed(value), wanted).code)
