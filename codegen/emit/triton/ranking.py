"""A kernel of the ranking schedule. Each row's flags in a tile of terms become the bits of one word.

A list holds ranks, which are integers in the order of the keys, so that a place takes one comparison. Terms
come in order, and a tie keeps the earlier. Only at infinity do they meet the columns that the mask leaves
out, and there the ranks go on: the m-th of those has 2m + 1 more, and a term after m of them 2m.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ... import ir
from ...analysis.loops import Loop
from ...ir import Expr, Fold, Load, dtypes
from ...ir.formula import BestGroups
from ...ir.sizes import next_power_of_two
from ...transform import ranged_loops
from ...transform.ranged_loops import Visit
from .. import text
from ..text import Text
from .kernel import KernelWriter
from .search import LOWEST_BIT
from .triton_ops import OPAQUE, filled, type_name

_AS_BITS = """\
    \"\"\"Those from `start` up to `stop`.\"\"\"
    word = tl.sum(tl.where(flags, 1 << tl.arange(0, flags.shape[0])[:, None], 0), 0, keep_dims=True)
    stop = tl.minimum(stop, flags.shape[0])
    return word & ((2 << (stop - 1).to(tl.int32)) - (1 << start.to(tl.int32)))"""

_KEY_AT = """\
    \"\"\"Each row's key at its own place, by halving. No data leaves its thread.\"\"\"
    keys, place = tl.trans(keys), tl.trans(place)
    for level in tl.static_range({levels}):
        even, odd = tl.split(tl.reshape(keys, (keys.shape[0], keys.shape[1] // 2, 2)))
        keys = tl.where((place >> level & 1) != 0, odd, even)
    return tl.trans(keys)"""

_RANK_OF = """\
    \"\"\"`others` is the number of earlier columns that the mask leaves out.\"\"\"
    bits = key.to({integer}, bitcast=True)
    rank = {sign}tl.where(bits < 0, -(bits & {empty}), bits)
    rank += tl.where(rank == {infinity}, 2 * tl.minimum(others, {kept}), 0).to({integer})
    return tl.where(key != key, {nan}, rank)"""

_LIMIT_OF = """\
    \"\"\"The key of a rank, or beyond infinity NaN.\"\"\"
    rank = {sign}rank
    return tl.where(rank < 0, -rank | (-{empty} - 1), rank).to({float}, bitcast=True)"""

_KEY_OF = "    return {limit_of}(tl.where(rank == {nan}, rank, tl.minimum(rank, {infinity})))"

_HELPERS = {
    "as_bits": ("flags start stop", _AS_BITS),
    "lowest_bit": ("word", LOWEST_BIT),
    "key_at": ("keys place", _KEY_AT),
    "rank_of": ("key others", _RANK_OF),
    "limit_of": ("rank", _LIMIT_OF),
    "key_of": ("rank", _KEY_OF),
    "opaque": ("x", OPAQUE),
}

# For keys of each dtype: that of their ranks, and the bits of infinity and of NaN.
_RANKS = {
    torch.float32: (torch.int32, 0x7F8 << 20, 0x7FC << 20),
    torch.float64: (torch.int64, 0x7FF0 << 48, 0x7FF8 << 48),
}


class RankingWriter(KernelWriter):
    def body(self) -> None:
        # The marker is no value. Its loop reads the tables.
        self.known.update((x, self.text(x.args[-1])) for x in self.nodes if ir.is_op(x, "ranges"))
        super().body()

    def loop(self, loop: Loop) -> None:
        if not loop.sparsity:
            super().loop(loop)
            return
        (fold,), visit = loop.folds, ranged_loops.visit(loop.var, loop.span, self.tile)
        self._define(fold)
        self.variables[visit.entry] = self.names.new("entry")
        self.compute(named=visit.entries[:2], nouns={visit.entries[0]: "first", visit.entries[1]: "last"})
        ranks, positions = self._others(fold, visit)
        with self._each_range(visit) as is_own:
            others = self.assign("others", self.text(visit.terms[0] - visit.before))
            with self._each_tile(fold, visit) as (keys, first, inside):
                limit = self._helper("limit_of", ranks[-1])
                flags = f"~({keys} {'<=' if self.fields['sign'] else '>='} {limit})"
                word = self._helper("as_bits", flags, *inside)
                waiting = self.assign("waiting", text.call("tl.where", self.text(is_own), word, 0))
                with self.block(f"while tl.max(({waiting} != 0).to(tl.int32)) > 0:"):
                    bit, place = self.assign_all(["bit", "place"], self._helper("lowest_bit", waiting))
                    self.line(f"{waiting} ^= {bit}")
                    rank = self._helper("rank_of", self._helper("key_at", keys, place), others)
                    rank = self.assign("rank", f"tl.where({bit} != 0, {rank}, {self.fields['empty']})")
                    position = self.assign("position", f"{first} + {place}") if positions else None
                    self._insert(ranks, positions, rank, position)
        self.known.update(zip(ir.parts(fold)[::2], (self._helper("key_of", x) for x in ranks), strict=True))
        self.known.update(zip(ir.parts(fold)[1::2], positions, strict=False))

    def store(self, stores: Sequence[tuple[Load, Expr]]) -> None:
        """Each list as one tile. Triton takes ten seconds over a store for each of 64 places."""
        self.compute([value for _, value in stores])
        for buffer in dict.fromkeys(target.buffer for target, _ in stores):
            targets, values = zip(*(each for each in stores if each[0].buffer == buffer), strict=True)
            width, rows = next_power_of_two(len(values)), self.kernel.blocks[self.tile[1]]
            tile = self._joined([self.text(x) for x in (*values, *values)[:width]])
            tile = self.assign("lists", f"tl.trans(tl.reshape({tile}, ({rows}, {width})))")
            place = self.assign("place", f"tl.arange(0, {width})[:, None]")
            mask = " & ".join([*self.mask(targets[0]), f"({place} < {len(values)})"])
            self.line(text.call("tl.store", f"{self.pointer(targets[0])} + {place}", tile, mask))

    def _joined(self, values: Sequence[Text]) -> Text:
        if len(values) == 1:
            return values[0]
        joined = text.call("tl.join", self._joined(values[::2]), self._joined(values[1::2]))
        return self.assign("joined", joined) if len(values) > 2 else joined

    def _define(self, fold: Fold) -> None:
        assert isinstance(fold.reduction, BestGroups)
        self.ranks_dtype, self.infinity, nan = _RANKS[fold.dtype]
        sign = "-" * fold.reduction.descending
        self.fields = {
            "float": type_name(fold.dtype),
            "integer": type_name(self.ranks_dtype),
            "kept": str(fold.reduction.kept),
            "levels": str(self.kernel.blocks[fold.var].bit_length() - 1),
            "sign": sign,
            "infinity": f"{self.infinity:#x}",
            "nan": f"{sign}{nan:#x}",  # as in a sort, it is the largest value
            "empty": f"{dtypes.highest(self.ranks_dtype):#x}",
        }

    def _helper(self, name: str, *arguments: object) -> Text:
        parameters, template = _HELPERS[name]
        self.fields[name] = self.definitions.add(name, parameters.split(), template.format(**self.fields))
        return text.call(self.fields[name], *arguments)

    @contextmanager
    def _each_range(self, visit: Visit) -> Iterator[Expr]:
        """It gives the flag of the rows that have the range."""
        assert visit.is_own is not None
        with self._walking(visit.entry, visit.entries, ()):
            nouns = {visit.terms[0]: "start", visit.terms[1]: "stop", visit.is_own: "is_own"}
            self.compute([visit.before], named=list(nouns), nouns=nouns)
            yield visit.is_own

    @contextmanager
    def _each_tile(self, fold: Fold, visit: Visit) -> Iterator[tuple[Text, Text, list[str]]]:
        """It gives the keys, the first one's position, and the places of those that are new and in range."""
        block, name = self.kernel.blocks[fold.var], self.variables[fold.var]
        (start, stop), step = map(self.text, visit.terms[:2]), self.names.new(f"{name}_next")
        with self.block(f"for {step} in range({start}, {stop}, {block}):"):
            self.line("# A tile reaches back from the end of the axis, so that its loads need no mask.")
            first = self.assign(
                f"{name}_start", f"tl.minimum({step}, {self.text(ir.length(fold.var))} - {block})"
            )
            # In 64 bits, a tile's addresses are one register plus constants.
            self.line(f"{name} = {first}.to(tl.int64) + {self.lanes_of(fold.var)}")
            self.known[fold.var] = text.call("tl.cast", name, type_name(fold.var.dtype))
            self.compute(fold.operands[:1])
            keys = text.call("tl.broadcast_to", self.typed(fold.operands[0]), self.shape(self.tile))
            yield self.assign("keys", keys), first, [f"{end} - {first}" for end in (step, stop)]

    def _others(self, fold: Fold, visit: Visit) -> tuple[list[Text], list[Text]]:
        """A list of the first columns that the mask leaves out. It has no positions if none is read."""
        shape, (start, stop, _), dtype = self.shape(self.tile[1:]), visit.terms, fold.var.dtype
        kept, length = len(fold.operands) // 2, self.text(ir.length(fold.var))
        numbers = range(kept if any(part in self.nodes for part in ir.parts(fold)[1::2]) else 0)
        self.line("# The list starts with the first columns that the mask leaves out.")
        positions = [self.assign(f"position_{m}", filled(shape, ir.const(m, dtype))) for m in numbers]
        count = self.assign("left_out", f"{filled(shape, ir.const(0, dtype))} + {length}")
        with self._each_range(visit) as is_own:
            width = self.assign("width", self.text(ir.apply("where", is_own, stop - start, 0)))
            self.line(f"{count} -= {width}")
            for position in positions:
                self.line(f"{position} += tl.where({self.text(start)} <= {position}, {width}, 0)")
        ranks = (
            f"{count} > {m}, {self.infinity + 2 * m + 1:#x}, {self.fields['empty']}" for m in range(kept)
        )
        return [self.assign(f"rank_{m}", f"tl.where({each})") for m, each in enumerate(ranks)], positions

    def _insert(
        self, ranks: Sequence[Text], positions: Sequence[Text], rank: Text, position: Text | None
    ) -> None:
        """From the last place to the first, so that each is updated where it lies."""
        own = [self.assign("own", self._hidden(each, self.ranks_dtype)) for each in ranks]
        for place in reversed(range(len(ranks))):
            better = text.call("tl.minimum", rank, own[place])
            self.line(
                f"{ranks[place]} = {text.call('tl.maximum', better, own[place - 1]) if place else better}"
            )
            if positions:
                new = (
                    f"tl.where({rank} < {own[place - 1]}, {positions[place - 1]}, {position})"
                    if place
                    else position
                )
                new = text.call("tl.where", f"{rank} < {own[place]}", new, positions[place])
                self.line(f"{positions[place]} = {self._hidden(new, self.tile[0].dtype)}")

    def _hidden(self, value: Text, dtype: torch.dtype) -> Text:
        """LLVM would make vectors of a long list, and an insertion then takes twice the instructions."""
        return self._helper("opaque", value) if dtype == torch.int32 else value
