"""A kernel of the attention schedule in Triton's language.

Its loop is written twice: for the tiles that need no mask, and for the others, such as the last.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch

from ... import ir
from ...analysis import access, attention, dots
from ...ir import Expr, Fold, Load, Var
from ...ir.kernels import VECTOR, AttentionKernel, GpuKernel, Skipping, chunks_of
from ...ir.reductions import REDUCTIONS, has_shift, quick_exp
from ...library.source import Definitions
from .. import text
from ..text import Text
from .dot import IN_BFLOAT16, DotWriter
from .triton_ops import filled, type_name

# So many tiles have their flags in one integer, and so many are looked at in a step of the first search.
WORD, SEARCHED = 64, 512
_AS_BITS = f"""\
    ones = flags.to(tl.int64)
    return tl.sum(ones << tl.arange(0, {WORD})), tl.sum(flags.to(tl.int32))"""
_LOWEST_BIT = """\
    \"\"\"Its position is the exponent of a float. With the other bits.\"\"\"
    lowest = (bits & -bits).to(tl.uint64, bitcast=True).to(tl.float32)
    return (lowest.to(tl.int32, bitcast=True) >> 23) - 127, bits & (bits - 1)"""

_LOAD_RECORDS = """\
    records = tl.load(pointers + tl.arange(0, 4)[None, :])
    even, odd = tl.split(tl.reshape(records, (pointers.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first[None, :], second[None, :], third[None, :], fourth[None, :]"""

# For each chunk of a width, an operand's pieces.
Tiles = Sequence[Sequence[Text]]


class _Chunk(NamedTuple):
    name: str
    length: int
    mask: str | None


class AttentionWriter(DotWriter):
    def __init__(self, kernel: GpuKernel, definitions: Definitions) -> None:
        assert isinstance(kernel, AttentionKernel)
        self.own, self.found = kernel, attention.of(kernel.task)
        super().__init__(kernel, definitions)
        self.terms = self.found.terms
        self._chunks: dict[int, list[_Chunk]] = {}
        # The operands that are in registers or shared memory, under a fixed variable for their width.
        self._tiles: dict[Expr, Tiles] = {}
        # The names of a step's terms, and of their mask if they need one.
        self._line: tuple[str, str | None] = "", None
        # Of each fold: the shift and the scaled sum if it has them, and then a sum for each chunk.
        self._states: dict[Fold, list[Text]] = {}

    def _name_variables(self) -> None:
        found, kernel = self.found, self.kernel
        names = {found.rows: "i", found.groups: "member", kernel.split: "part"}
        others = (axis for axis in kernel.grid_axes if axis not in names)
        names |= {axis: ("b", "h", "g")[min(k, 2)] for k, axis in enumerate(others)}
        self.variables |= {x: self.names.new(name) for x, name in names.items() if x is not None}
        self.variables[found.terms] = "j"

    def write(self) -> None:
        self._locate()
        groups, outer = self.found.groups, dots.folds_under(self.kernel.task.values)
        for each in self.found.narrow_axes:
            self._name_chunks(each.extent)
        self._initialise()
        self._hold({*self.kernel.grid_axes})
        with self._members(outer[0].span) if groups else nullcontext():
            self._loops()
        self._finish(outer)

    def _locate(self) -> None:
        """Adjacent programs share their terms in the cache."""
        kernel, rows = self.own, self.rows
        batch = [axis for axis in kernel.grid_axes if axis is not rows]
        program = self.assign("program", f"tl.program_id(0){'.to(tl.int64)' * (rows.dtype == torch.int64)}")
        tiles = self.assign("tiles_i", self.tiles(rows))
        tile, rest = f"{program} % {tiles}", Text(f"{program} // {tiles}", 7)
        if kernel.together and batch:
            most = self.text(kernel.together)
            self.line("# A few batches take turns, so that the programs with the most terms start first.")
            first = self.assign("first", f"{program} // ({most} * {tiles}) * {most}")
            count = self.assign("count", f"tl.minimum({most}, tl.num_programs(0) // {tiles} - {first})")
            self.line(f"{program} -= {first} * {tiles}")
            tile, rest = f"{program} // {count}", self.assign("batch", f"{first} + {program} % {count}")
        number = self.assign("tile_i", f"{tiles} - 1 - {tile}" if kernel.descends else tile)
        for axis in reversed(batch):
            position = rest
            if axis is not batch[0]:
                position, rest = (text.infix(rest, sign, 7, self.tiles(axis)) for sign in ("%", "//"))
            self.line(f"{self.variables[axis]} = {position}")
            self.known[axis] = Text(self.variables[axis])
        self.known[rows] = Text(self.variables[rows])
        self.spread(rows, f"{number} * {kernel.blocks[rows]}", ir.length(rows))
        if kernel.skipping:
            self.known[kernel.skipping.row_tile], self.variables[kernel.skipping.row_tile] = (
                number,
                number.code,
            )

    def _name_chunks(self, width: int) -> None:
        if width in self._chunks:
            return
        self._chunks[width], start = [], 0
        for length in chunks_of(width, self.found.is_float32):
            wide = ".to(tl.int64)" * (self.rows.dtype == torch.int64)
            name = self.assign("d", f"tl.arange({start}, {start + length})[None, :]{wide}").code
            start += length
            mask = self.assign(f"{name}_ok", f"{name} < {width}").code if start > width else None
            self._chunks[width].append(_Chunk(name, length, mask))

    @contextmanager
    def _standing_for(self, variable: Var, name: str, mask: str | None, stop: Expr) -> Iterator[None]:
        before = dict(self.variables), dict(self.masks), dict(self._stops)
        self.variables[variable] = name
        if mask:
            self.masks[variable], self._stops[variable] = mask, stop
        with self.assuming({variable: Text(name)}):
            yield
        self.variables, self.masks, self._stops = before

    def _in_chunk(self, across: Var, chunk: _Chunk) -> AbstractContextManager[None]:
        return self._standing_for(across, chunk.name, chunk.mask, ir.const(across.extent, across.dtype))

    def _initialise(self) -> None:
        rows, zero = self.kernel.blocks[self.rows], ir.const(0, torch.float32)
        for fold, _, _, columns in self.found.products:
            states = self._states[fold] = []
            if has_shift(fold):
                least = ir.const(torch.finfo(zero.dtype).min, zero.dtype)
                states += (
                    self.assign("shift", filled((rows, 1), least)),
                    self.assign("scaled", filled((rows, 1), zero)),
                )
            states += (
                self.assign("acc", filled((rows, x.length), zero)) for x in self._chunks[columns.extent]
            )
        self._states |= {fold: [self.assign("total", filled((rows, 1), zero))] for fold in self.found.others}

    def _operands(self) -> list[Expr]:
        own = self.found.operands
        return [*own, *self.own.skipping.inside.values()] if self.own.skipping else own

    def _hold(self, variables: set[Var]) -> None:
        """What no step changes."""
        roots = [*self._operands(), *self.found.folds[0].span[:2]]
        if skipping := self.own.skipping:
            roots, variables = [*roots, skipping.is_needed, skipping.is_full], {*variables, skipping.row_tile}
        steady = ir.outermost(roots, lambda node: node.free <= variables and not isinstance(node, Fold))
        self.compute(named=steady)
        for score in self.found.scores:
            held = dots.oriented(score, self.terms)[1]
            if held.free <= {*variables, score.var}:
                self._tiles_of(held, score.var)

    def _tiles_of(self, operand: Expr, across: Var) -> Tiles:
        """Rows or terms by their width, with zeros beyond the end of either."""
        (key,) = ir.substitute([operand], across, ir.symbol(f"width {across.extent}", across.dtype))
        if key not in self._tiles:
            pieces, tiles = operand.args[ir.is_op(operand, "scaled_pieces") :], []
            for chunk in self._chunks[across.extent]:
                with self._in_chunk(across, chunk):
                    self.compute([x for piece in pieces for x in piece.args])
                    tiles.append([self._with_zeros_beyond(piece) for piece in pieces])
            self._tiles[key] = tiles
        return self._tiles[key]

    def _with_zeros_beyond(self, half: Expr) -> Text:
        if isinstance(half, Load):
            mask = self.mask(half)
            value = text.call("tl.load", self.pointer(half), *mask, *["other=0.0"] * len(mask))
            return self.assign(f"{self.argument(half.buffer).removesuffix('_packed')}_tile", value)
        masks = " & ".join(self.masks_of(half.free))
        value = text.call("tl.where", masks, self.text(half), "0.0") if masks else self.text(half)
        return self.assign("operand", value)

    @contextmanager
    def _members(self, span: ir.Span) -> Iterator[None]:
        groups, outside = self.found.groups, dict(self._tiles)
        assert groups is not None
        self.compute(span[:2])
        with self.block(f"for {self.variables[groups]} in {text.call('range', *map(self.text, span[:2]))}:"):
            self.known[groups] = Text(self.variables[groups])
            self._hold({*self.kernel.grid_axes, groups})
            yield
        self._tiles = outside

    def _loops(self) -> None:
        block, (start, stop, _) = self.kernel.blocks[self.terms], self.found.folds[0].span
        if self.own.skipping:
            self._skipping(self.own.skipping, self.text(start), self.text(stop))
            return
        end = self.assign("whole", f"{self.text(stop).at(7)} // {block} * {block}")
        counter = self.names.new("j_start")
        with self.block(f"for {counter} in range({self.text(start)}, {end}, {block}):"):
            self._step(counter, {}, is_whole=True)
        with self.block(f"if {end} < {self.text(stop)}:"):
            self._step(end.code, {}, is_whole=False)

    def _skipping(self, skipping: Skipping, start: Text, stop: Text) -> None:
        block, kind = self.kernel.blocks[self.terms], type_name(self.terms.dtype)

        def flags(word: str, lanes: int, end: Text, roots: Sequence[Expr]) -> Text:
            tile = self.assign("tile_j", f"{word} + tl.arange(0, {lanes})")
            within = self.assign("within", f"tl.minimum({tile}, {end} - 1)")
            self.known[skipping.term_tile], self.variables[skipping.term_tile] = within, within.code
            self.compute(roots)
            return tile

        tiles, begin = self.assign("tiles_j", f"tl.cdiv({stop}, {block})"), f"{start.at(7)} // {block}"
        begin = "0" if start.code == "0" else begin
        self.line("# The first tile of terms that the mask leaves, and the one after the last.")
        first = self.assign("first_j", f"tl.zeros(({SEARCHED},), {kind}) + {tiles}")
        end, word = self.assign("end_j", f"tl.zeros(({SEARCHED},), {kind})"), self.names.new("word")
        with self.block(f"for {word} in range({begin}, {tiles}, {SEARCHED}):"):
            flags(word, SEARCHED, tiles, [skipping.is_needed])
            needed, tile = (
                self.assign("is_needed", self.typed(skipping.is_needed)),
                self.text(skipping.term_tile),
            )
            self.line(f"{first} = tl.where({needed}, tl.minimum({first}, {tile}), {first})")
            self.line(f"{end} = tl.where({needed}, {tile} + 1, {end})")
        last = self.assign("stop_j", f"tl.max({end})")
        with self.block(f"for {word} in range(tl.min({first}), {last}, {WORD}):"):
            tile = flags(word, WORD, last, [skipping.is_needed, skipping.is_full])
            needed = self.assign("is_needed", f"({tile} < {last}) & {self.typed(skipping.is_needed).at(4)}")
            is_whole = f"({tile} < {stop.at(7)} // {block})"
            full = self.assign("is_full", f"{needed} & {is_whole} & {self.typed(skipping.is_full).at(4)}")
            self._over_flags(word, f"{full}", lambda at: self._step(at, skipping.inside, is_whole=True))
            self._over_flags(word, f"{needed} & ~{full}", lambda at: self._step(at, {}, is_whole=False))

    def _over_flags(self, word: str, flags: str, step: Callable[[str], None]) -> None:
        listed = text.call(self.definitions.add("as_bits", ["flags"], _AS_BITS), flags)
        bits, count = self.assign_all(["bits", "count"], listed)
        with self.block(f"for _ in range({count}):"):
            place = self.names.new("place")
            self.line(
                f"{place}, {bits} = {self.definitions.add('lowest_bit', ['bits'], _LOWEST_BIT)}({bits})"
            )
            step(self.assign("j_start", f"({word} + {place}) * {self.kernel.blocks[self.terms]}").code)

    def _terms_along(self, index: str) -> AbstractContextManager[None]:
        name, mask = self._line
        stop = self.found.folds[0].span[1]
        return self._standing_for(self.terms, name + index, mask and mask + index, stop)

    def load(self, node: Load) -> Text:
        """A tile of pairs that lies along the rows is read as it lies, and then turned."""
        if self.terms not in node.free or access.strides_of(node).get(self.rows) != 1:
            return super().load(node)
        rows, mask = (text.call("tl.trans", x[self.rows]).code for x in (self.variables, self.masks))
        with self._terms_along("[:, None]"), self._standing_for(self.rows, rows, mask, ir.length(self.rows)):
            value = text.call("tl.load", self.pointer(node), *self.mask(node))
        return self.assign(f"{self.argument(node.buffer)}_pairs", text.call("tl.trans", value))

    def _load_record(self, node: Load) -> Text:
        *record, field = node.args
        assert isinstance(field, ir.Const)
        places = range(first := int(field.value) // VECTOR * VECTOR, first + VECTOR)
        fields = [ir.load(node.buffer, [*record, ir.const(k, field.dtype)]) for k in places]
        names = [self.names.new("field") if k < len(node.buffer.fields) else "_" for k in places]
        with self._terms_along("[:, None]"):
            function = self.definitions.add("load_records", ["pointers"], _LOAD_RECORDS)
            self.line(f"{', '.join(names)} = {function}({self.pointer(fields[0])})")
        self.known.update(zip(fields, map(Text, names), strict=True))
        return self.known[node]

    def _step(self, start: str, changes: Mapping[Expr, Expr], is_whole: bool) -> None:
        found, outside = self.found, dict(self._tiles)
        name, stop = (
            self.assign("j", f"{start} + tl.arange(0, {self.kernel.blocks[self.terms]})"),
            found.folds[0].span[1],
        )
        self._line = name.code, None if is_whole else self.assign("j_ok", f"{name} < {self.text(stop)}").code
        with self._terms_along("[:, None]"):
            for score in found.scores:
                self._tiles_of(dots.oriented(score, self.terms)[0], score.var)
            for product in found.products:
                self._tiles_of(product.table, product.columns)
        folds = {x: ir.fold(x.reduction, x.var, [changes.get(y, y) for y in x.operands]) for x in found.folds}
        with self._terms_along("[None, :]"):
            for score in dots.folds_under(x for fold in folds.values() for x in fold.operands):
                self.known[ir.part(score, 0)] = self._score(score)
            self._accumulate(folds)
        self._tiles = outside

    def element_name(self, load: Load) -> str:
        return re.sub(r"\[.*?\]", "", super().element_name(load))

    def _score(self, score: Fold) -> Text:
        streamed, held = dots.oriented(score, self.terms)
        is_swapped, total = (held, streamed) != dots.operands_of(score), None
        for left, right in zip(
            self._tiles_of(held, score.var), self._tiles_of(streamed, score.var), strict=True
        ):
            if self.rows not in held.free:
                shape = f"({self.kernel.blocks[self.rows]}, {left[0]}.shape[1])"
                left = [text.call("tl.broadcast_to", each, shape) for each in left]
            turned = [text.call("tl.trans", each) for each in right]
            if right[1:]:
                own = text.call(self._products(len(left), is_swapped), *left, *turned)
                total = Text(f"tl.fma({own}, 1.0, {total})") if total else own
            else:
                total = text.call("tl.dot", *left, *turned, *filter(None, [total]))
        assert total is not None
        return self.assign("scores", total)

    def _inside(self, value: Expr, otherwise: float) -> Expr:
        if self.terms not in self.masks:
            return value
        return ir.apply("where", ir.symbol(self.masks[self.terms], torch.bool), value, otherwise)

    def _accumulate(self, folds: Mapping[Fold, Fold]) -> None:
        """`folds` has each as it is in this tile."""
        products = {fold: attention.product_of(own) for fold, own in folds.items()}
        weights: dict[Fold, Expr] = {}
        rescales: dict[Fold, Text] = {}
        for fold, product in products.items():
            factors = [product.weight if product else folds[fold].operands[0]]
            if has_shift(fold):
                exponentials, rescales[fold] = self._shifted(fold, folds[fold].operands[0])
                factors.append(exponentials)
            weight = ir.chained("mul", filter(None, factors))
            is_half = product and "half" in str(fold.reduction)
            if is_half and ir.is_op(weight, "cast") and ir.is_op(weight.args[0], "cast"):
                weight = ir.cast(weight.args[0].args[0], fold.dtype)  # a mask is quicker before the rounding
            weight = self._inside(weight, 0) if factors[0] else weight
            if is_half and ir.is_op(weight, "where"):  # or LLVM would select among halves, which is slower
                weight = ir.apply("rounded_add", weight, 0)
            weights[fold] = ir.cast(weight, product.table.args[0].dtype) if product and is_half else weight
        self.compute(list(weights.values()))
        for fold, product in products.items():
            tile, states = self.text(weights[fold]), self._states[fold][2 * has_shift(fold) :]
            if product is None:
                self.line(f"{states[0]} += tl.sum({tile}, 1, keep_dims=True)")
            else:
                self._multiply_into(
                    states, tile, self._tiles_of(product.table, product.columns), rescales.get(fold)
                )

    def _shifted(self, fold: Fold, exponent: Expr) -> tuple[Expr, Text]:
        """Raises the shift. Gives the exponentials under it, and the factor for the sums so far."""
        record, (shift, scaled) = REDUCTIONS[fold.reduction].rescaling, self._states[fold][:2]
        assert record is not None

        def named(noun: str, value: Expr | str) -> Expr:
            code = self.text(value) if isinstance(value, Expr) else value
            return ir.symbol(self.assign(noun, code).code, fold.dtype)

        self.compute([exponent := self._inside(exponent, -math.inf)])
        exponents, before = named("exponents", exponent), ir.symbol(shift.code, fold.dtype)
        largest = ir.symbol(f"tl.max({self.text(exponents)}, 1, keep_dims=True)", fold.dtype)
        top = named("top", ir.apply("smaller", record.raised(before, largest), torch.finfo(fold.dtype).max))
        weights, rescale = (
            named(noun, quick_exp(ir.apply("rounded_sub", each, top)))
            for noun, each in (("weights", exponents), ("rescale", before))
        )
        total = f"tl.sum({self.text(weights)}, 1, keep_dims=True)"
        self.line(f"{scaled} = tl.fma({scaled}, {self.text(rescale)}, {total})")
        self.line(f"{shift} = {self.text(top)}")
        return weights, self.text(rescale)

    def _multiply_into(self, sums: Sequence[Text], weight: Text, table: Tiles, rescale: Text | None) -> None:
        pieces: Sequence[object] = [self.assign("weights", weight) if table[1:] else weight]
        if table[0][1:]:
            split = text.call(self.definitions.add("in_bfloat16", ["x"], IN_BFLOAT16), *pieces)
            pieces = self.assign_all(["high", "middle", "low"], split)
        for total, right in zip(sums, table, strict=True):
            if right[1:]:  # Triton would leave a plain addition to the tensor cores, whose rounding drifts
                products = text.call(self._products(len(right), False), *pieces, *right)
                self.line(f"{total} = tl.fma({total}, {rescale or 1.0}, {products})")
            else:
                so_far = f"{total} * {rescale}" if rescale else total
                self.line(f"{total} = {text.call('tl.dot', *pieces, *right, so_far)}")

    def _finish(self, outer: Sequence[Fold]) -> None:
        task, columns = self.kernel.task, {each.columns: each.fold for each in self.found.products}
        parts = {attention.inside(fold) or fold: ir.parts(fold) for fold in outer}
        for fold, own in parts.items():
            known = own[: len(own) - (fold in columns.values())]
            self.known.update(zip(known, self._states[fold], strict=False))
        stores = list(zip(task.targets, task.values, strict=True))
        for across, fold in columns.items():
            for chunk, total in zip(
                self._chunks[across.extent], self._states[fold][2 * has_shift(fold) :], strict=True
            ):
                with self._in_chunk(across, chunk):
                    self.known[parts[fold][-1]] = total
                    self.store([store for store in stores if across in store[0].free])
        self.store([store for store in stores if store[0].free.isdisjoint(columns)])

    def store(self, stores: Sequence[tuple[Load, Expr]]) -> None:
        """A lone query has a tile of copies of itself, of which the mask leaves the first."""
        super().store([store for store in stores if self.rows in store[0].free])
        for target, value in (store for store in stores if self.rows not in store[0].free):
            self.compute([value, *target.args])
            pointer = f"{self.pointer(target)} + {self.variables[self.rows]}"
            mask = " & ".join(self.masks_of({*target.free, self.rows}))
            self.line(text.call("tl.store", pointer, self.typed(value), mask))
