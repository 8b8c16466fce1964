"""Scans in Triton's language: within a block, and from block to block by a carry or by looking back.

No lane needs a mask, since those past the end reach only later ones.
"""

from __future__ import annotations

import torch

from ... import ir
from ...ir import Expr, Fold, Var
from ...ir.reductions import REDUCTIONS, State
from ...ir.tasks import words_in
from ...library import triton_scans
from .. import text
from ..text import Text
from ..writer import symbols
from .tiles import TileWriter
from .triton_ops import filled


def _like(values: State, model: State) -> list[Expr]:
    return [ir.cast(value, each.dtype) for value, each in zip(values, model, strict=True)]


class Scans:
    def __init__(self, out: TileWriter) -> None:
        self.out, self.kernel = out, out.kernel
        self.carries: dict[Fold, list[Expr]] = {}
        # For each loop, the test for its first step.
        self.is_first: dict[Var, str] = {}
        self._relayed_words = 0

    def start_carry(self, scan: Fold) -> None:
        initial = REDUCTIONS[scan.reduction].initial(self.kernel.carried(scan, scan.operands))
        shape = self.out.shape(scan.free - {scan.var})
        self.carries[scan] = symbols([self.out.assign("carry", filled(shape, x)) for x in initial], initial)

    def step(self, scan: Fold) -> None:
        terms = symbols([self._spanning(term, scan) for term in scan.operands], scan.operands)
        if self.kernel.runs > 1 and scan.var in self.kernel.blocks:
            self._in_runs(scan, terms)
        elif scan in self.carries:
            self._after_carry(scan, terms)
        else:
            self._after_looking_back(scan, terms)

    def _make_known(self, scan: Fold, running: State) -> None:
        read = self.kernel.read_parts(scan, running)
        state = self._state("running", list(read.values()))
        self.out.known.update(zip(read, map(self.out.text, state), strict=True))

    def _state(self, noun: str, values: State) -> list[Expr]:
        self.out.compute(named=values, nouns=dict.fromkeys(values, noun))
        return [ir.symbol(self.out.typed(value).at(text.ATOM), value.dtype) for value in values]

    def _spanning(self, term: Expr, scan: Fold) -> Text:
        block, shape = self.out.typed(term), self.out.shape(scan.free)
        if shape and not (scan.free | self.kernel.layout.spanned).intersection(self.out.tile) <= term.free:
            block = text.call("tl.broadcast_to", block, shape)
        return block if block.code.isidentifier() else self.out.assign("terms", block)

    def _each(self, noun: str, state: State, code: str) -> list[Expr]:
        """`code` has a gap for a part of the state."""
        return symbols([self.out.assign(noun, code.format(self.out.text(each))) for each in state], state)

    def _in_block(self, scan: Fold, terms: State) -> list[Expr]:
        axis = self.out.dimensions[scan.var]
        if scan.var not in self.out.layout.mirrored:
            return self._scanned(scan, terms, axis)
        mirror = self.out.definitions.add("mirrored", ["x"], triton_scans.MIRRORED) + "({})"
        return self._each("within", self._scanned(scan, self._each("terms", terms, mirror), axis), mirror)

    def _scanned(self, scan: Fold, state: State, axis: int) -> list[Expr]:
        lanes = text.together([self.out.text(each) for each in state])
        if scan in self.kernel.layout.packed_counts:
            count = self.out.definitions.add("running_count", ["flags"], triton_scans.RUNNING_COUNT)
            return self.out.named("within", state, text.call(count, lanes))
        if scan.reduction == "sum":
            return self.out.named("within", state, text.call("tl.cumsum", lanes, axis))
        merge = self.out.merge_function(scan.reduction, state)
        return self.out.named("within", state, text.call("tl.associative_scan", lanes, axis, merge))

    def _reduced(self, noun: str, scan: Fold, state: State) -> list[Expr]:
        lanes = list(map(self.out.text, state))
        return self.out.named(noun, state, self.out.across_lanes(scan, lanes, state))

    def _picked(self, noun: str, scan: Fold, state: State, condition: str) -> list[Expr]:
        is_picked = self.out.assign("is_last", condition)
        picks = (f"tl.where({is_picked}, {self.out.text(each)}, 0)" for each in state)
        sums = (text.call("tl.sum", pick, *self.out.across(scan.var)) for pick in picks)
        return symbols([self.out.assign(noun, total) for total in sums], state)

    def _total(self, scan: Fold, terms: State, within: State) -> list[Expr]:
        if scan not in self.kernel.layout.picked_totals:
            return self._reduced("total", scan, terms)
        is_last = f"{self.out.positions(scan.var)} == {self.kernel.blocks[scan.var] - 1}"
        return self._picked("total", scan, within, is_last)

    def _after_carry(self, scan: Fold, terms: State) -> None:
        record, carry = REDUCTIONS[scan.reduction], self.carries[scan]
        is_first = ir.symbol(self.is_first[scan.var], torch.bool)

        def advance(total: State) -> None:
            updated = record.continued(is_first, carry, _like(total, carry))
            self.out.line(f"{self.out.listed(carry)} = {self.out.listed(updated)}")

        if scan.var in self.kernel.blocks:
            within = self._in_block(scan, terms)
            self._make_known(scan, record.continued(is_first, _like(carry, terms), within))
            advance(self._total(scan, terms, within))
        else:
            advance(terms)
            self._make_known(scan, _like(carry, terms))

    def _in_runs(self, scan: Fold, terms: State) -> None:
        """Only the totals of the runs pass between threads. The sweep is the tile's first dimension."""
        record, carry, runs = REDUCTIONS[scan.reduction], self.carries[scan], self.kernel.runs
        is_first, shape = ir.symbol(self.is_first[scan.var], torch.bool), self.out.shape(scan.free)
        last = self.out.definitions.add("last_of", ["x"], triton_scans.LAST) + "({})"
        shifted = self.out.definitions.add("shifted", ["first", "x"], triton_scans.SHIFTED)
        split = (shape[0] // runs, runs, *shape[1:])
        within = self._scanned(scan, self._each("terms", terms, f"tl.reshape({{}}, {split})"), 0)
        totals = _like(self._scanned(scan, self._each("total", within, last), 0), carry)
        through = self._state("through", record.continued(is_first, carry, totals))
        pairs = zip(map(self.out.text, carry), map(self.out.text, through), strict=True)
        parts = self.kernel.read_parts(scan, record.continued(is_first, carry, within))
        needed = set(ir.walk(parts.values()))
        before = [
            ir.symbol(self.out.assign("before", text.call(shifted, *pair)).code, x.dtype)
            if x in needed
            else x
            for x, pair in zip(carry, pairs, strict=True)
        ]
        run = f"tl.arange(0, {runs})[:{', None' * len(shape[1:])}]"
        starts = ir.symbol(f"({self.is_first[scan.var]} & ({run} == 0))", torch.bool)
        read = self.kernel.read_parts(scan, record.continued(starts, _like(before, terms), within))
        running = self._each(
            "running", self._state("running", [*read.values()]), f"tl.reshape({{}}, {shape})"
        )
        self.out.known.update(zip(read, map(self.out.text, running), strict=True))
        totals = self._each("total", through, f"tl.expand_dims({last}, 0)" if shape[1:] else last)
        self.out.line(f"{self.out.listed(carry)} = {self.out.listed(totals)}")

    def _after_looking_back(self, scan: Fold, terms: State) -> None:
        """Blocks form groups. The last of a group sends the total of all so far, and the others their own.

        So each block merges the same totals in the same order at every run.
        """
        record, relay, group = REDUCTIONS[scan.reduction], self.kernel.relay, self.kernel.lanes
        assert relay is not None
        within = self._in_block(scan, terms) if record.is_ordered else ()
        total = self._state("total", self.kernel.carried(scan, self._total(scan, terms, within)))
        block = self.out.assign("block", f"tl.program_id(0) % {self.out.tiles(scan.var)}")
        column = f"{self.out.argument(relay)} + tl.program_id(0)"
        slot = self.out.assign("slot", triton_scans.word(column, self._relayed_words))
        self._relayed_words += words_in(total)
        ends_group = self.out.assign("ends_group", f"{block} % {group} == {group - 1}")
        self._send(slot.code, total, f"~{ends_group}")

        count = self.out.assign("count", f"tl.minimum({block}, {block} % {group} + 1)")
        lane = self.out.assign("lane", f"tl.arange(0, {group})")
        is_earlier = self.out.assign("is_earlier", f"{lane} < {count}")
        receive = triton_scans.receiver(self.out.definitions, total)
        slots = f"{slot} - {count} + {lane}"
        earlier = self.out.named("earlier", total, text.call(receive, slots, is_earlier))
        if record.is_ordered:
            before = self._picked("before", scan, self._scanned(scan, earlier, 0), f"{lane} == {count} - 1")
        else:
            masked = record.masked(ir.symbol(is_earlier.code, torch.bool), earlier)
            before = self._reduced("before", scan, self._state("earlier", masked))
        is_first = ir.symbol(f"({block} == 0)", torch.bool)
        self._send(slot.code, record.continued(is_first, before, total), ends_group.code)
        # Scanning last keeps fewer registers in use while the program waits.
        running = record.continued(is_first, _like(before, terms), within or self._in_block(scan, terms))
        self._make_known(scan, running)

    def _send(self, slot: str, state: State, wanted: str) -> None:
        self.out.compute(state)
        for position, value in enumerate(state):
            send = triton_scans.sender(self.out.definitions, value.dtype)
            place = triton_scans.word(slot, words_in(state[:position]))
            self.out.line(text.call(send, place, self.out.typed(value), wanted))
