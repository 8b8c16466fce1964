"""An attention kernel in C. Each tile of terms has three stages: scores, weights, and weighted sums."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from ... import ir
from ...analysis import access, attention, dots
from ...analysis.attention import Product
from ...analysis.identities import negated
from ...ir import Apply, Expr, Fold, Load, Var
from ...ir.kernels import CpuAttentionKernel
from ...ir.reductions import REDUCTIONS, has_shift, widened
from ...library.source import Definitions
from ...schedule.cpu import cycles
from ..text import Text
from ..writer import symbols
from .lanes import LANE, Lanes
from .tiles import TERM, TileWriter


class Softmax(NamedTuple):
    """Its values for each lane. `kept` is what the earlier tiles count for under the new shift."""

    shift: Expr
    scaled: Expr
    top: Expr
    kept: Expr


class AttentionWriter(TileWriter):
    def __init__(self, kernel: CpuAttentionKernel, definitions: Definitions) -> None:
        super().__init__(kernel, definitions)
        self.found, self.outer = attention.of(kernel.task), dots.folds_under(kernel.task.values)
        # By the score's dot, its operand of the rows. By the exponent, each softmax.
        self.held: dict[Fold, str] = {}
        self.softmaxes: dict[Expr, Softmax] = {}
        self.sums: dict[Product, str] = {}
        self.totals: dict[Expr, Expr] = {}

    def body(self) -> None:
        groups = self.found.groups
        self.enter_rows()
        self._start_totals()
        self._hold_rows({self.terms, groups})
        with self._walking(groups, self.outer[0].span, (), in_lanes=False) if groups else nullcontext():
            self._hold_rows({self.terms})
            with self._tiles_of_terms():
                self._add_tile()
        self._store_rows()

    def _on_pairs(self) -> list[Expr]:
        """The exponents, the weights and the terms of the other sums."""
        weights = filter(None, map(_weight, self.found.products))
        return list(
            dict.fromkeys([*self.softmaxes, *weights, *(x for f in self.found.others for x in f.operands)])
        )

    def _without_mask(self, values: Sequence[Expr]) -> list[Expr]:
        """Scores are computed before it is asked, so they keep any mask that their operands have."""
        inside = self.kernel.skipping.inside if self.kernel.skipping else {}
        scores = (ir.part(fold, 0) for fold in self.found.scores)
        return ir.replace(ir.replace(values, inside), {inside[x]: x for x in scores if x in inside})

    def _total_dtype(self, value: Expr) -> torch.dtype:
        return widened([value])[0].dtype if self.kernel.widens else value.dtype

    def _array(self, noun: str, dtype: torch.dtype) -> Expr:
        return ir.symbol(self.declare(noun, dtype, in_lanes=True).code, dtype)

    def _assign(self, values: Mapping[Expr, Expr]) -> None:
        """In a loop over the lanes, one after another."""
        for place, value in values.items():
            with self.assuming({}):
                self.set_all([self.text(place)], [ir.cast(value, place.dtype)])

    def _start_totals(self) -> None:
        initial: dict[Expr, Expr] = {}
        for fold in filter(has_shift, self.found.folds):
            exponent, total = fold.operands[0], self._total_dtype(fold)
            if exponent not in self.softmaxes:
                dtypes = zip(Softmax._fields, (fold.dtype, total) * 2, strict=True)
                new = self.softmaxes[exponent] = Softmax(*(self._array(*each) for each in dtypes))
                initial[new.shift] = ir.const(torch.finfo(fold.dtype).min, fold.dtype)
                initial[new.scaled] = ir.const(0, total)
            self.totals.update(zip(ir.parts(fold)[:2], self.softmaxes[exponent], strict=False))
        for fold in self.found.others:
            (state,), total = ir.parts(fold), self._total_dtype(fold)
            self.totals[state] = self._array("total", total)
            initial[self.totals[state]] = ir.const(0, total)
        for product in self.found.products:
            columns, total = product.columns, self._total_dtype(product.fold)
            sums = self.sums[product] = self.tile("sums", total, columns.extent, zeroed=True)
            place = f"{sums}[{self.variable(columns)}][{LANE}]"
            self.totals[ir.parts(product.fold)[-1]] = ir.symbol(place, total)
        if initial:
            with self.over_lanes():
                self._assign(initial)

    def _hold_rows(self, changing: set[Var | None]) -> None:
        """What stays the same while these variables change."""
        for fold in self.found.scores:
            own = dots.oriented(fold, self.terms)[1]
            if fold not in self.held and changing.isdisjoint(own.free):
                self.held[fold] = self.transposed(own, fold.var)
        axes = {*self.kernel.task.axes, self.found.groups} - changing
        self.hold(self._parts([*self._on_pairs(), *self._without_mask(self._on_pairs())], axes))

    def _parts(self, roots: Sequence[Expr], variables: set[Var | None]) -> list[Expr]:
        """The largest values outside the scores' dots that depend on no other variables."""
        found = ir.outermost(roots, lambda x: x in self.found.scores or x.free <= variables)
        return [x for x in found if not isinstance(x, Fold)]

    @contextmanager
    def _tiles_of_terms(self) -> Iterator[None]:
        (start, stop, _), tiles = self.found.folds[0].span, self.kernel.skipping
        first = self.names.new(f"{self.variables[self.terms]}_start")
        if tiles:
            self.variables |= {tiles.row_tile: "row", tiles.term_tile: "term"}
            self._number(tiles.row_tile, self.ranges[self.rows][0], self.row_block)
        if reach := self.kernel.reach:
            start, stop = ir.apply("maximum", start, reach[0]), ir.apply("minimum", stop, reach[1])
        self.compute(named=[start, stop], nouns={start: "start", stop: "stop"})
        bounds = f"{first} = {self.text(start)}; {first} < {self.text(stop).at(6)}"
        with self.braces(f"for (int64_t {bounds}; {first} += {self.term_block})"):
            if tiles:
                self._number(tiles.term_tile, first, self.term_block)
                self.compute([is_empty := negated(tiles.is_needed)])
                self.line(f"if ({self.text(is_empty)}) continue;")
            self.ranges[self.terms] = first, self.block_from(self.terms, Text(first), stop).used
            yield

    def _number(self, tile: Var, start: str, block: int) -> None:
        self.known[tile], self.known[tile * block] = Text(f"({start} / {block})"), Text(start)

    def _add_tile(self) -> None:
        count, tiles = self.ranges[self.terms][1], self.kernel.skipping
        spare: dict[torch.dtype, list[str]] = defaultdict(list)
        for fold in self.found.scores:
            scores = self.tile("scores", fold.dtype, self.term_block)
            matrix = self.matrix(dots.oriented(fold, self.terms)[0], fold.var)
            self.multiply(fold.dtype, scores, self.held[fold], *matrix, count, fold.var.extent)
            self.known[ir.part(fold, 0)] = Text(f"{scores}[{TERM}][{LANE}]")
            spare[fold.dtype].append(scores)

        def new_tile(noun: str, dtype: torch.dtype) -> str:
            """It takes the place of scores if it can, which keeps more in the cache."""
            if not spare[dtype]:
                return self.tile(noun, dtype, self.term_block)
            name = self.names.new(noun)
            self.line(f"{self.kind(dtype)} (*{name})[{self.row_block}] = {spare[dtype].pop()};")
            return name

        exponents = {exponent: new_tile("weights", exponent.dtype) for exponent in self.softmaxes}
        weights = {x: new_tile("weights", x.fold.dtype) for x in self.found.products if _weight(x)}
        stores = {tile: x for x, tile in exponents.items()} | {t: _weight(x) for x, t in weights.items()}
        states = [self._state(["sum"], [ir.const(0, x.dtype)], in_lanes=True)[0] for x in self.found.others]
        if self.softmaxes:
            with self.over_lanes():
                self._assign({each.top: each.shift for each in self.softmaxes.values()})
        values = [*filter(None, stores.values()), *(fold.operands[0] for fold in self.found.others)]
        if tiles and self._without_mask(values) != values:
            self.compute([tiles.is_full])
            with self.block(f"if ({self.text(tiles.is_full)}) {{"):
                self._weigh(list(stores), states, self._without_mask(values))
            with self.braces("} else"):
                self._weigh(list(stores), states, values)
        else:
            self._weigh(list(stores), states, values)
        for exponent, tile in exponents.items():
            own = (x for product, x in weights.items() if product.fold.operands[0] is exponent)
            self._exponentiate(self.softmaxes[exponent], tile, list(own))
        for fold, state in zip(self.found.others, states, strict=True):
            total = self.totals[ir.part(fold, 0)]
            with self.over_lanes():
                self._assign({total: total + ir.cast(ir.symbol(state.code, fold.dtype), total.dtype)})
        for product, sums in self.sums.items():
            dtype, columns, first = product.fold.dtype, product.columns, product.fold.operands[0]
            address, by_terms, by_columns = self.matrix(product.table, columns)
            kept = [_name(self.softmaxes[first].kept)] if has_shift(product.fold) else []
            left = weights.get(product) or exponents[first]
            args = sums, *kept, left, address, by_columns, by_terms, columns.extent, count
            self.multiply(dtype, *args, total=self._total_dtype(product.fold), rescales=bool(kept))

    def _weigh(self, tiles: Sequence[str], sums: Sequence[Text], values: Sequence[Expr]) -> None:
        """The values go to the tiles, of which the first are exponents, and the rest to the sums."""
        self._hold_terms(values)
        for load in access.loads_in(
            ir.outermost(values, lambda x: x in self.known or isinstance(x, Load | Fold))
        ):
            if {self.rows, self.terms} <= load.free and load not in self.known:
                self.stage(load)
        with self.over_pairs(values):
            # All are named before any is stored, as a tile may hold scores until then.
            own = [
                self.bind("weight", self.text(x), x) if values[1:] or self.softmaxes else self.text(x)
                for x in values
            ]
            for tile, value in zip(tiles, own, strict=False):
                self.line(f"{tile}[{TERM}][{LANE}] = {value};")
            for softmax, value in zip(self.softmaxes.values(), own, strict=False):
                self._assign(
                    {softmax.top: ir.apply("larger", softmax.top, ir.symbol(value.code, softmax.top.dtype))}
                )
            for total, value in zip(sums, own[len(tiles) :], strict=True):
                self.line(f"{total} += {value};")

    def _hold_terms(self, roots: Sequence[Expr]) -> None:
        """Functions of the terms alone take a vector loop of their own."""
        axes = {*self.kernel.task.axes, self.found.groups, self.terms} - {self.rows}
        own = [
            x
            for x in self._parts(roots, axes)
            if self.terms in x.free and _is_costly(x) and not self.is_index(x)
        ]
        with self.assuming({}), self.with_lanes(Lanes(self.terms, *self.ranges[self.terms])):
            self.hold(own)
            held = {x: Text(self.text(x).code.replace(f"[{LANE}]", f"[{TERM}]")) for x in own}
        self.known.update(held)

    def _exponentiate(self, softmax: Softmax, exponents: str, factors: Sequence[str]) -> None:
        shift, scaled, top, kept = softmax
        rescaling = REDUCTIONS["sumexp"].rescaling
        assert rescaling is not None
        tile_sum = self._array("tile_sum", shift.dtype)
        # The quick exponential's errors have one sign, and would add up where every tile raises the shift.
        rescaled = ir.apply("exp", ir.cast(shift, kept.dtype) - ir.cast(top, kept.dtype))
        with self.over_lanes():
            zero = ir.const(0, shift.dtype)
            self._assign({top: rescaling.finite(top), kept: rescaled, shift: top, tile_sum: zero})
        weight, *others = symbols(
            [f"{x}[{TERM}][{LANE}]" for x in (exponents, *factors)], [shift] * (1 + len(factors))
        )
        with self.over_pairs():
            self._assign({weight: rescaling.weight(weight, shift), tile_sum: tile_sum + weight})
            self._assign({x: x * weight for x in others})
        with self.over_lanes():
            self._assign({scaled: scaled * kept + ir.cast(tile_sum, scaled.dtype)})

    def _store_rows(self) -> None:
        task, columns = self.kernel.task, self.kernel.columns
        for fold in self.outer:
            for result, state in zip(ir.parts(fold), ir.parts(attention.inside(fold) or fold), strict=True):
                self.known[result] = self.text(ir.cast(self.totals[state], result.dtype))
        stores: dict[frozenset[Var], dict[Load, Expr]] = defaultdict(dict)
        for target, value in zip(task.targets, task.values, strict=True):
            stores[target.free & columns][target] = value
        for along, own in stores.items():
            roots = [x for target, value in own.items() for x in (value, *target.args)]
            with self.across((self.rows, *along), roots, list(own)) if along else self.each(self.rows, roots):
                self.compute(roots)
                for target, value in own.items():
                    self.line(f"{self.element(target)} = {self.stored(value)};")


def _weight(product: Product) -> Expr | None:
    """None where the exponentials are all of it."""
    return product.weight or (None if has_shift(product.fold) else ir.const(1, product.fold.dtype))


def _name(array: Expr) -> str:
    assert isinstance(array, ir.Symbol)
    return array.name.removesuffix(f"[{LANE}]")


def _is_costly(value: Expr) -> bool:
    nodes = ir.walk([value], lambda node: () if isinstance(node, Load) else node.args)
    return isinstance(value, Apply) and any(isinstance(x, Apply) and x.op not in cycles.QUICK for x in nodes)
