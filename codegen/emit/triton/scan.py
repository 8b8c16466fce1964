"""Scans in Triton's language: within a block, and from block to block by a carry or by looking back.

No lane needs a mask, since those past the end reach only later ones.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ... import ir
from ...ir import Const, Expr, Fold, Var
from ...ir.kernels import GpuKernel
from ...ir.reductions import REDUCTIONS, State
from ...ir.tasks import words_in
from .. import text
from ..module import Definitions
from .tiles import TileWriter
from .triton_ops import filled, type_name

_SEND = """\
    \"\"\"A word holds 32 bits of the value above a 1, which tells a reader without a fence.\"\"\"
    bits = value.to({integer}, bitcast=True).to(tl.int64)
    tl.atomic_xchg(slot, (bits << 32) | 1, wanted, sem="relaxed")"""
_SEND_HIGH_HALF = (
    '    tl.atomic_xchg(slot + tl.num_programs(0), (bits >> 32 << 32) | 1, wanted, sem="relaxed")'
)
_RUNNING_COUNT = """\
    \"\"\"A thread's eight flags share one integer, so that one scan across the lanes serves all.\"\"\"
    shift = 8 * tl.arange(0, 8)[:, None]
    packed = tl.sum(tl.reshape(flags, (8, 128)).to(tl.int64) << shift, 0)
    within = (tl.cumsum(packed, 0)[None, :] >> shift).to(tl.int32) & 255
    totals = tl.broadcast_to((tl.sum(packed) >> shift).to(tl.int32) & 255, (8, 128))
    return tl.reshape(within + tl.cumsum(totals, 0) - totals, (1024,))"""


def _word(slot: str, position: int) -> str:
    """The relay has a row for each word of a state, and a column for each program."""
    return slot + ("" if not position else f" + {f'{position} * ' * (position > 1)}tl.num_programs(0)")


def _like(values: State, model: State) -> list[Expr]:
    return [ir.cast(value, each.dtype) for value, each in zip(values, model, strict=True)]


class ScanWriter(TileWriter):
    def __init__(self, kernel: GpuKernel, definitions: Definitions) -> None:
        super().__init__(kernel, definitions)
        self.carries: dict[Fold, list[Expr]] = {}
        # For each loop, the test for its first step.
        self.is_first: dict[Var, str] = {}
        self._relayed_words = 0

    @functools.cached_property
    def _nodes(self) -> set[Expr]:
        return set(self.kernel.task.nodes())

    def start_carry(self, scan: Fold) -> None:
        initial = REDUCTIONS[scan.reduction].initial(self.kernel.carried(scan, scan.operands))
        shape = self._shape(scan.free - {scan.var})
        self.carries[scan] = [
            self.named(["carry"], [value], filled(shape, value))[0]
            for value in initial
            if isinstance(value, Const)
        ]

    def scan(self, scan: Fold) -> None:
        terms = [self._spanning(term, scan) for term in scan.operands]
        running = (
            self._after_carry(scan, terms) if scan in self.carries else self._after_looking_back(scan, terms)
        )
        read = self._read_parts(scan, ir.parts(scan))
        self.known.update(zip(read, map(self.text, self._state("running", running)), strict=True))

    def _read_parts(self, scan: Fold, state: State) -> list[Expr]:
        """The indices of a `cummax`, say, may be read without its values."""
        return [value for part, value in zip(ir.parts(scan), state, strict=True) if part in self._nodes]

    def _state(self, noun: str, values: State) -> list[Expr]:
        self.compute([], named=values, nouns=dict.fromkeys(values, noun))
        return [ir.symbol(self.typed(value).at(text.ATOM), value.dtype) for value in values]

    def _spanning(self, term: Expr, scan: Fold) -> Expr:
        block, shape = self.typed(term), self._shape(scan.free)
        if shape and not (scan.free | self.always_held).intersection(self.tile) <= term.free:
            block = text.call("tl.broadcast_to", block, shape)
        return ir.symbol(
            (block if block.code.isidentifier() else self.assign("terms", block)).code, term.dtype
        )

    def _scanned(self, scan: Fold, state: State) -> list[Expr]:
        lanes, axis = text.together([self.text(each) for each in state]), self.dimensions[scan.var]
        if scan.reduction == "sum" and self._counts_in_bytes(scan):
            count = self.definitions.add("running_count", ["flags"], [_RUNNING_COUNT])
            return self.named(["within"], state, text.call(count, lanes))
        if scan.reduction == "sum":
            return self.named(["within"], state, text.call("tl.cumsum", lanes, axis))
        merge = self.merge_function(scan.reduction, state)
        return self.named(
            ["within"] * len(state), state, text.call("tl.associative_scan", lanes, axis, merge)
        )

    def _counts_in_bytes(self, scan: Fold) -> bool:
        (term,), kernel = scan.operands, self.kernel
        is_flag = ir.is_op(term, "cast") and (term.args[0].dtype, term.dtype) == (torch.bool, torch.int32)
        return is_flag and kernel.blocks == {scan.var: 1024} and not kernel.vectorises

    def _reduced(self, noun: str, scan: Fold, state: State) -> list[Expr]:
        lanes = [self.text(each).code for each in state]
        return self.named([noun] * len(state), state, self.across_lanes(scan, lanes, state))

    def _picked(self, noun: str, scan: Fold, state: State, condition: str) -> list[Expr]:
        is_picked = self.assign("is_last", condition)
        picks = (f"tl.where({is_picked}, {self.text(each)}, 0)" for each in state)
        sums = (text.call("tl.sum", pick, *self._across(scan.var)) for pick in picks)
        return [self.named([noun], [each], total)[0] for each, total in zip(state, sums, strict=True)]

    def _total(self, scan: Fold, terms: State, within: State) -> list[Expr]:
        """Merging a state of several parts again costs more than to pick the last."""
        if not within or not (terms[1:] or REDUCTIONS[scan.reduction].is_ordered):
            return self._reduced("total", scan, terms)
        return self._picked(
            "total", scan, within, f"{self.lanes_of(scan.var)} == {self.kernel.blocks[scan.var] - 1}"
        )

    def _after_carry(self, scan: Fold, terms: State) -> State:
        record, carry = REDUCTIONS[scan.reduction], self.carries[scan]
        is_first = ir.symbol(self.is_first[scan.var], torch.bool)

        def advance(total: State) -> None:
            updated = record.continued(is_first, carry, _like(total, carry))
            self.line(f"{self.listed(carry)} = {self.listed(updated)}")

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
        block = self.assign("block", f"tl.program_id(0) % {self._tiles(scan.var)}")
        slot = self.assign("slot", _word(f"{self.argument(relay)} + tl.program_id(0)", self._relayed_words))
        self._relayed_words += words_in(total)
        ends_group = self.assign("ends_group", f"{block} % {group} == {group - 1}")
        self._send(slot.code, total, f"~{ends_group}")

        count = self.assign("count", f"tl.minimum({block}, {block} % {group} + 1)")
        lane = self.assign("lane", f"tl.arange(0, {group})")
        is_earlier = self.assign("is_earlier", f"{lane} < {count}")
        receive = text.call(self._receiver(total), f"{slot} - {count} + {lane}", is_earlier)
        earlier = self.named(["earlier"] * len(total), total, receive)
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
        self.compute(state)
        for position, value in enumerate(state):
            is_wide, offset = value.dtype.itemsize == 8, words_in(state[:position])
            body = [_SEND.format(integer="tl.int64" if is_wide else "tl.int32"), *[_SEND_HIGH_HALF] * is_wide]
            send = self.definitions.add("send", ["slot", "value", "wanted"], body)
            self.line(text.call(send, _word(slot, offset), self.typed(value), wanted).code)

    def _receiver(self, state: Sequence[Expr]) -> str:
        words = [f"word_{offset}" for offset in range(words_in(state))]

        def loads(mask: str, others: Sequence[object]) -> list[str]:
            return [
                f"{word} = tl.load({_word('slots', k)}, {mask}, other={other}, volatile=True)"
                for k, (word, other) in enumerate(zip(words, others, strict=True))
            ]

        values, unread = [], iter(words)
        for value in state:
            bits = f"({next(unread)} >> 32)"
            bits = (
                f"(({bits} & 0xFFFFFFFF) | ({next(unread)} ^ 1))"
                if value.dtype.itemsize == 8
                else f"{bits}.to(tl.int32)"
            )
            values.append(f"{bits}.to({type_name(value.dtype)}, bitcast=True)")
        has_all = f"({' & '.join(words)}).to(tl.int32)"
        body = [
            '"""Wait until all have been sent. Reading those that have again would only slow the senders."""',
            *loads("wanted", [1] * len(words)),
            f"while tl.min({has_all}) == 0:",
            f"    missing = {has_all} == 0",
            *(f"    {load}" for load in loads("missing", words)),
            f"return {', '.join(values)}",
        ]
        return self.definitions.add("receive", ["slots", "wanted"], [f"    {line}" for line in body])
