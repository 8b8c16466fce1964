"""Takes a selection's positions out of a graph.

A selection is built as a gather at positions. Each has a dense form, which the operations that treat its
elements apart carry along, and a reduction over them becomes a masked one. Only the positions that some
other operation still reads are listed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from lazyops._codegen.vocabulary import SHORT_AXIS, Coordinate, Gather, Mode, Reduce, Scatter, dtypes
from lazyops._gradients import pushdown, transposes
from lazyops._gradients.pushdown import Place, Reindexing
from lazyops._graph import (
    Amax,
    Node,
    Shape,
    TopK,
    Unlisted,
    gathers,
    leaves,
    opaque,
    rearrangements,
    reductions,
    shaping,
    statistics,
    views,
    walk,
)
from lazyops._graph.elementwise import apply, detached, is_inexact, mapped, truth, where
from lazyops._graph.opaque import Opaque
from lazyops._selections import forms
from lazyops._selections.compaction import compacted, expanded_by_one
from lazyops._selections.forms import Form, Mask
from lazyops._selections.guards import Guards, is_linear
from lazyops._selections.listings import Listing, Regular
from lazyops._selections.rebuilding import has_data, over, rebuilt

_DIVISIONS = ("floor_divide", "remainder", "fmod", "quotient")
# To find some elements of a selection may take so many passes over its flags. For more, all are listed.
MAX_SEARCH_PASSES = 16


@dataclass(eq=False)
class Position(Unlisted):
    """The data of an input: for each selected element, its coordinate on one axis of the mask."""

    listing: Listing
    axis: int

    def resolved(self, roots: Sequence[Node]) -> list[Node]:
        return Rewrite(roots).listed(roots)

    def read(self) -> torch.Tensor:
        return self.listing.read(self.axis)


def listings_under(roots: Sequence[Node]) -> list[Listing]:
    return list(dict.fromkeys(x.data.listing for x in walk(roots) if isinstance(x.data, Position)))


def _with_flags(node: Node) -> Sequence[Node]:
    return (node.data.listing.flags,) if isinstance(node.data, Position) else node.operands


def _neutral(name: str, dtype: torch.dtype) -> float | None:
    """What a reduction can take in place of an element that is left out."""
    if name in ("sum", "prod"):
        return int(name == "prod")
    if name in ("max", "argmax", "shift", "sumexp"):
        return 0 if dtype is torch.bool else dtypes.lowest(dtype)
    if name in ("min", "argmin"):
        return 1 if dtype is torch.bool else dtypes.highest(dtype)
    return None


class Rewrite:
    def __init__(self, roots: Sequence[Node]) -> None:
        self.forms: dict[Node, Form] = {}
        # Each node in its own shape, with the reductions under it masked.
        self._plain: dict[Node, Node] = {}
        # For a selection in a shape that has no form, the same elements as a vector.
        self._vectors: dict[Node, Node] = {}
        self._regulars: dict[Hashable, Regular] = {}
        self.guarded = Guards()
        # Equal masks must be equal nodes, and so must the terms that several reductions share.
        self._once = functools.cache(lambda build, *arguments: build(*arguments))
        nodes = walk(roots, _with_flags)
        listings = {x.data.listing for x in nodes if isinstance(x.data, Position)}
        counts = {each.count for each in listings if has_data(each.flags)}
        for node in nodes:
            self._visit(node)
            if node.kind == "size" and node.attr and any(node.attr % count == 0 for count in counts):
                self._plain[node] = leaves.scalar(node.attr, torch.int64)  # or each count would need a plan

    def _visit(self, node: Node) -> Node:
        self._plain[node] = over(node, [self._plain[each] for each in node.operands])
        given = [form for each in node.operands if (form := self.forms.get(each))]
        if isinstance(position := node.data, Position):
            listing, axis = position.listing, position.axis
            if isinstance(listing, Regular):
                listing = self._regulars.setdefault(listing.key, listing)
            mask = self.whole(listing)
            self.forms[node] = Form(leaves.positions(mask.span[axis], axis, len(mask.span)), mask, listing)
        elif given and node.numel:
            self._carry(node, min(given, key=lambda form: isinstance(form.listing, Regular)))
        elif any(x in self._vectors or x.under("reduce") in self._vectors for x in node.operands):
            self._of_uneven(node)
        return node

    def _carry(self, node: Node, form: Form) -> None:
        found = self._of(node, form)
        if isinstance(found, Node):
            self._plain[node] = found
        elif found is not None:
            self.forms[node], mask = found, found.mask
            if node.kind == "reshape" and mask.rows:
                flags = self.flags(mask, found.rank)
                self._plain[node] = compacted(self.guarded(found.full(), flags), flags, mask, node.shape)
        elif node.kind == "reshape":
            self._vectors[node] = self._reshaped(node.operands[0], (node.numel,))

    def _reshaped(self, source: Node, shape: Shape) -> Node:
        return source if source.shape == shape else self._visit(shaping.reshape(source, shape))

    def _of_uneven(self, node: Node) -> None:
        """In a shape that is not the mask's rows, a selection can be mapped, reshaped or reduced whole."""
        vectors, source = self._vectors, node.operands[0]
        if (
            node.kind == "map"
            and node.numel > 1
            and all(x.numel == 1 or (x in vectors and x.numel == node.numel) for x in node.operands)
        ):
            operands = [vectors.get(x) or self._reshaped(x, ()) for x in node.operands]
            vectors[node] = self._visit(mapped(node, operands))
        elif node.kind == "reshape" and source in vectors:
            if form := self.forms.get(same := self._reshaped(vectors[source], node.shape)):
                self.forms[node], self._plain[node] = form, self._plain[same]
            else:
                vectors[node] = vectors[source]
        elif node.kind in ("reduce", "amax") and not node.shape:
            name = reductions.name_and_axes(node)[0]
            while source not in vectors and source.kind == "reduce" and source.attr.name == name:
                source = source.operands[0]
            if source in vectors and name in ("sum", "prod", "max", "min"):
                attr = Amax(name, (0,)) if node.kind == "amax" else Reduce(name, 0)
                whole = self._visit(Node(node.kind, attr, (), node.dtype, (vectors[source],)))
                self._plain[node] = self._plain[whole]

    def listed(self, roots: Sequence[Node]) -> list[Node]:
        """The roots, with the positions that they still read."""
        roots = [self._plain[root] for root in roots]
        inputs = (x for x in walk(roots) if x.kind == "input" and not isinstance(x.data, Position))
        given = max(x.numel for x in (*roots, *inputs))

        def stored(node: Node) -> Node:
            if not isinstance(position := node.data, Position):
                return node
            column: Node = self._once(position.listing.columns, given)[position.axis]
            return column

        return rebuilt(roots, stored)

    def _of(self, node: Node, form: Form) -> Form | Node | None:
        """The node's form, or its value if it reduces the selection. `form` is that of some operand."""
        match node.kind:
            case "map":
                return self._of_map(node, form)
            case "gather" if of_indices := [*filter(None, map(self.forms.get, node.operands[1:]))]:
                return self._of_indices(node, of_indices[0])
            case "view" | "gather":
                return self._of_rearrangement(node, form)
            case "reshape":
                return self._of_reshape(node, form)
            case "cat" if node.axis == form.mask.axis:
                return self._of_joined(node)
            case "scatter":
                return self._of_scatter(node, form)
            case "opaque":
                return self._of_opaque(node, form)
            case "reduce" | "amax":
                return self._of_reduction(node, form)
            case "topk" if node.axis == form.mask.axis:
                return self._of_topk(node, form)
            case "topk" | "scan" | "cat" if node.axis not in (form.mask.axis, *form.mask.rows):
                return self._along_another_axis(node, form)
        return None

    # Operands

    def whole(self, listing: Listing) -> Mask:
        return Mask(self._plain.get(listing.flags, listing.flags), 0)

    def flags(self, mask: Mask, rank: int) -> Node:
        """For the dense form of a value of this rank."""
        placed: Node = self._once(Mask.placed, mask, mask.flags, rank)
        return placed

    def _masked(self, form: Form, filling: float) -> Node:
        flags = self.flags(form.mask, form.rank)
        masked: Node = self._once(_filled_outside, flags, self.guarded(form.dense, flags), filling)
        return masked

    def spread(self, operand: Node, mask: Mask, rank: int, listing: Listing) -> Node | None:
        """What broadcasts to a dense form of this mask, as the operand does to a value of this rank."""
        plain, added = self._plain[operand], rank - len(operand.shape)
        if mask.axis < added:
            return plain
        if operand.shape[axis := mask.axis - added] == 1:
            return views.with_axes(plain, range(axis, axis + len(mask.span) - 1))
        if (form := self.forms.get(operand)) is not None:
            if form.mask.shifted(added) == mask:
                return form.dense
            if not isinstance(form.listing, Regular):  # its positions must be listed anyway
                return None
        source = views.with_rank(plain, rank)
        if mask.span == (source.shape[mask.axis] + 1,):
            return expanded_by_one(source, self.flags(mask, rank), mask.axis)
        regular = _regular(mask, listing)
        ranks = regular.ranks() if regular else self._once(forms.ranks, mask)
        places: list[Place] = [views.following(mask.dense_axis(k)) for k in range(rank)]
        places[mask.axis] = mask.placed(ranks, rank)
        shape = mask.dense_shape(tuple(max(size, 1) for size in source.shape))
        shape = tuple(map(max, shape, self.flags(mask, rank).shape))
        return _without_range(Reindexing.of(source, shape, places).as_gather(), source.shape[mask.axis])

    def _all_spread(self, operands: Sequence[Node], mask: Mask, rank: int, listing: Listing) -> list[Node]:
        """Empty if one is selected by another mask."""
        spread = [self.spread(operand, mask, rank, listing) for operand in operands]
        return [each for each in spread if each is not None] if all(spread) else []

    # Operations that carry the form

    def _of_map(self, node: Node, form: Form) -> Form | None:
        rank = len(node.shape)
        mask = form.mask.shifted(rank - form.rank)
        if not (operands := self._all_spread(node.operands, mask, rank, form.listing)):
            return None
        if node.op in _DIVISIONS and not is_inexact(node.dtype) and operands[1].shape:
            operands[1] = where(self.flags(mask, rank), operands[1], 1)
        result = Form(mapped(node, operands), mask, form.listing)
        if is_inexact(node.dtype) and not is_linear(node) and result.full() is not result.dense:
            # Its slope must be masked for each pair, since no pair of some row may be selected.
            operands[0] = views.broadcast_to(operands[0], result.full().shape)
            return result._replace(dense=mapped(node, operands))
        return result

    def _along_another_axis(self, node: Node, form: Form) -> Form | None:
        mask, rank = form.mask, len(node.shape)
        if not (operands := self._all_spread(node.operands, mask, rank, form.listing)):
            return None
        span = form.dense.shape[mask.axis :][: len(mask.span)] if len(operands) == 1 else mask.span
        pairs = zip(operands, node.operands, strict=True)
        operands = [views.broadcast_to(dense, mask.dense_shape(own.shape, span)) for dense, own in pairs]
        attr = node.attr._replace(axis=mask.dense_axis(node.axis))
        dense = Node(node.kind, attr, mask.dense_shape(node.shape, span), node.dtype, tuple(operands))
        return Form(dense, mask, form.listing)

    def _of_opaque(self, node: Node, form: Form) -> Form | None:
        """If it treats the elements apart. It might refuse those left out, which become the first one."""
        place, mask = [*map(self.forms.get, node.operands)].index(form), form.mask
        rows = next((x for x in opaque.rows_by_axis(node).values() if x.operands[place] == mask.axis), None)
        if rows is None or mask.rows:
            return None
        operands = []
        for operand, axis in zip(node.operands, rows.operands, strict=True):
            if axis is None:
                operands.append(self._plain[operand])
                continue
            own, rank = Mask(mask.flags, axis), len(operand.shape)
            if (dense := self.spread(operand, own, rank, form.listing)) is None:
                return None
            flags, first = self.flags(own, rank), self._plain[self._visit(views.narrow(operand, axis, 0, 1))]
            filling = views.with_axes(detached(first), own.span_axes[1:])
            operands.append(forms.merged(where(flags, self.guarded(dense, flags), filling), own.span_axes))
        axis = rows.results[node.record(Opaque).part]
        assert axis is not None
        result = Mask(mask.flags, axis)
        dense = opaque.on_rows(node, rows, operands)
        return Form(_reshaped(dense, result.dense_shape(node.shape)), result, form.listing)

    def _of_indices(self, node: Node, form: Form) -> Form | None:
        """Of a gather whose indices are selected, as all selections are at first."""
        (source, *indices), (follows, mode), rank = node.operands, node.record(Gather), len(node.shape)
        mask = form.mask.shifted(rank - form.rank)
        flags, dense_rank = self.flags(mask, rank), rank + len(mask.span) - 1
        if not (spread := self._all_spread(indices, mask, rank, form.listing)):
            return None
        table, targets, remaining = self._plain[source], list[int | Node](), iter(spread)
        for own, axis in enumerate(follows):
            if axis is None:
                index = views.with_rank(next(remaining), dense_rank)
                counted, length = forms.axis_counted_by(index) or (None, 0)
                if counted in mask.span_axes and length <= source.shape[own]:
                    targets.append(counted)
                else:  # what is not selected may be out of range
                    targets.append(index if mode == "clamp" else where(flags, index, 0))
            elif axis != mask.axis or source.shape[own] == 1:
                targets.append(mask.dense_axis(axis))
            elif own == axis and len(follows) == rank and source.shape[own] == node.shape[axis]:
                if (dense := self.spread(source, mask, rank, form.listing)) is None:
                    return None
                table = views.broadcast_to(dense, mask.dense_shape(source.shape))
                targets += mask.span_axes
            else:
                return None
        used = {x for x, size in zip(targets, table.shape, strict=True) if isinstance(x, int) and size > 1}
        for index in (x for x in targets if isinstance(x, Node)):
            used.update(axis for axis, size in enumerate(index.shape) if size > 1)
        span = [size if axis in used else 1 for axis, size in zip(mask.span_axes, mask.span, strict=True)]
        dense = _picked(table, mask.dense_shape(node.shape, span), targets, mode)
        is_vector = node.numel > node.shape[mask.axis] * math.prod(node.shape[row] for row in mask.rows)
        if is_vector and is_inexact(node.dtype) and self._once(has_data, mask.flags):
            dense = where(
                flags, self.guarded(dense, flags), 0
            )  # a product would spread a NaN that is left out
        return Form(dense, mask, form.listing)

    def _of_rearrangement(self, node: Node, form: Form) -> Form | Node | None:
        """Of a view, or a gather at other indices."""
        source, mask = node.operands[0], form.mask
        places: list[Place] = list(views.moving_terms(node)) if node.kind == "view" else self._places(node)
        own, others = places[mask.axis], [x for k, x in enumerate(places) if k != mask.axis]
        axis = own.terms[0][0] if isinstance(own, Coordinate) and own.terms else 0
        is_whole = own == views.following(axis) and node.shape[axis] == source.shape[mask.axis]
        is_shared = any(axis in _axes_moving(each) for each in others)
        if (
            is_whole
            and is_shared
            and node.kind == "gather"
            and (axis, len(node.shape)) == (mask.axis, form.rank)
        ):
            return self._of_indices(node, form)
        if not is_whole or is_shared:
            return self._searched(node, form, places)
        row_places = [places[row] for row in mask.rows]
        rows = tuple(dict.fromkeys(k for place in row_places for k in _axes_moving(place)))
        sizes, flags = tuple(node.shape[row] for row in rows), mask.flags
        if row_places != list(map(views.following, rows)) or sizes != flags.shape[: len(rows)]:
            flags = self._once(_in_other_rows, flags, node.shape, rows, tuple(row_places))
        new = Mask(flags, axis, rows)
        span = form.dense.shape[mask.axis :][: len(mask.span)]

        def widened(place: Place) -> Place:
            if isinstance(place, Node):
                return views.with_axes(place, range(axis, axis + len(span) - 1))
            return Coordinate(place.offset, tuple((new.dense_axis(k), step) for k, step in place.terms))

        dense_places = [widened(place) for place in others]
        dense_places[mask.axis : mask.axis] = map(views.following, new.span_axes)
        dense = _at(form.dense, new.dense_shape(node.shape, span), dense_places)
        if node.device != source.device:
            dense = views.on_device(dense, node.device)
        return Form(dense, new, form.listing)

    def _places(self, gather: Node) -> list[Place]:
        """With each index checked, and then in range."""
        (follows, mode), gather = gather.record(Gather), self._plain[gather]
        given, indices = iter(gather.operands[1:]), transposes.indices_in_range(gather)
        places: list[Place] = []
        for size, (own, axis) in zip(gather.operands[0].shape, enumerate(follows), strict=True):
            if axis is not None:
                places.append(views.following(axis) if size > 1 and gather.shape[axis] > 1 else views.FIRST)
                continue
            index = next(given)
            zeros = gathers.pick(leaves.filled((size,), 0, torch.int64), index.shape, {0: index}, mode)
            places.append(views.with_rank(apply("add", indices[own], zeros), len(gather.shape)))
        return places

    def _searched(self, node: Node, form: Form, places: Sequence[Place]) -> Node | None:
        """Of a few elements of a selection, such as the first or a label's."""
        mask = form.mask
        asked = Reindexing.of(node.operands[0], node.shape, places)
        regular, work = _regular(mask, form.listing), math.prod(asked.shape) * sum(mask.span)
        if not regular and work > MAX_SEARCH_PASSES * mask.flags.numel * _width(form):
            return None
        position, rows = asked.position(asked.places[mask.axis]), [asked.places[row] for row in mask.rows]
        found = list(asked.places)
        span = regular.located(position) if regular else forms.located(mask, rows, position, asked.shape)
        found[mask.axis : mask.axis + 1] = span
        return _at(self.guarded(form.full(), self.flags(mask, form.rank)), node.shape, found)

    def _of_reshape(self, node: Node, form: Form) -> Form | None:
        """The axes that merge with the selected one join its span. Those that split from it are rows."""
        old, new, mask = node.operands[0].shape, node.shape, form.mask
        groups = list(rearrangements.groups(old, new))
        olds, (*splits, axis) = next(group for group in groups if mask.axis in group[0])
        by_row = [group for group in groups if group[0] != olds and set(group[0]) & set(mask.rows)]
        dense_shape = mask.dense_shape(old)
        spanned = range(olds[0], mask.dense_axis(olds[-1] + 1))
        span, rows = [dense_shape[k] for k in spanned], math.prod(new[k] for k in splits)
        if rows > 1:
            depth = next((k for k in range(len(span)) if math.prod(span[:k]) == rows), None)
            if depth is None and math.prod(span) % rows:
                return None
            span = [math.prod(span) // rows] if depth is None else span[depth:]
        order = sorted([*(k for _, news in by_row for k in news), *splits])
        own = [*(mask.dense_axis(k) for axes, _ in by_row for k in axes), *spanned]
        full = tuple(size if k in own else 1 for k, size in enumerate(dense_shape))
        kept = (*(new[k] for k in order if k < axis), *span, *(new[k] for k in order if k > axis))
        before = sum(k < axis for k in order)
        flags = self._once(_regrouped, self.flags(mask, len(old)), full, kept, before, len(span))
        if rows > 1 and not form.listing.has_even_rows(flags, len(order)):
            return None
        result = Mask(flags, axis, tuple(order))
        return Form(_reshaped(form.full(), result.dense_shape(new)), result, form.listing)

    def _of_joined(self, node: Node) -> Form | None:
        """Of a `cat` along the selected axis. A piece that is no selection has all of its flags true."""
        axis, rank = node.axis, len(node.shape)
        found = [self.forms.get(piece) for piece in node.operands]
        if any(form is not None and form.mask.axis != axis for form in found):
            return None
        rows = tuple(sorted({row for form in filter(None, found) for row in form.mask.rows}))
        pieces, masks = [], []
        for piece, form in zip(node.operands, found, strict=True):
            masks.append(form.mask if form else piece.shape[axis])
            dense = self.guarded(form.full(), self.flags(form.mask, rank)) if form else self._plain[piece]
            pieces.append(forms.merged(dense, form.mask.span_axes) if form else dense)
        shape = tuple(size if k in rows else 1 for k, size in enumerate(node.shape))
        mask = Mask(self._once(_joined_flags, tuple(masks), shape, axis, rows), axis, rows)
        return Form(shaping.cat(pieces, axis), mask, next(filter(None, found)).listing)

    # Operations that reduce the selection

    def _of_reduction(self, node: Node, form: Form) -> Form | Node | None:
        (name, axes), mask = reductions.name_and_axes(node), form.mask
        dense_axes = [k for x in axes for k in (mask.span_axes if x == mask.axis else [mask.dense_axis(x)])]
        if mask.axis not in axes:
            if set(axes) & set(mask.rows):
                return None
            attr = (
                Amax(name, tuple(dense_axes))
                if node.kind == "amax"
                else node.attr._replace(axis=dense_axes[0])
            )
            shape = tuple(size for k, size in enumerate(form.dense.shape) if k not in dense_axes)
            return Form(
                Node(node.kind, attr, shape, node.dtype, (form.dense,)), mask.without(axes), form.listing
            )
        if (neutral := _neutral(name, form.dense.dtype)) is None:
            return None
        terms = self._masked(form, neutral)
        if node.kind == "amax":
            return reductions.shared_extreme(name, terms, dense_axes)
        if name in ("shift", "sumexp"):
            both: tuple[Node, Node] = self._once(_exponentials, terms, tuple(dense_axes))
            return both[name == "sumexp"]
        if not name.startswith("arg"):
            return reductions.nested(name, terms, dense_axes, node.dtype)
        # If a place that is left out wins, all tie with it, and no element comes before it.
        winner = reductions.reduce(name, forms.merged(terms, dense_axes), mask.axis, node.dtype)
        earlier = apply("and", self.flags(mask, form.rank), forms.is_before(mask, form.rank, winner))
        return reductions.total(earlier, dense_axes)

    def _of_topk(self, node: Node, form: Form) -> Node | None:
        axis, largest, part = node.record(TopK)
        if part != "values":
            return None
        is_nan_worst = node.dtype.is_floating_point and not largest
        worst = math.nan if is_nan_worst else _neutral("max" if largest else "min", node.dtype)
        assert worst is not None
        keys = forms.merged(self._masked(form, worst), form.mask.span_axes)
        return reductions.topk(keys, node.shape[axis], axis, largest)[0]

    def _of_scatter(self, node: Node, form: Form) -> Node | None:
        (follows, action, *_), terms = node.record(Scatter), node.operands[0]
        rank = len(terms.shape)
        mask = form.mask.shifted(rank - form.rank)
        if mask.axis in follows or not (spread := self._all_spread(node.operands, mask, rank, form.listing)):
            return None
        full = views.broadcast_to(spread[0], mask.dense_shape(terms.shape))
        dense, indices = self._masked(Form(full, mask, form.listing), 0), []
        flags, sizes = (
            self.flags(mask, rank),
            (size for size, k in zip(node.shape, follows, strict=True) if k is None),
        )
        for index, size in zip((views.with_rank(x, len(full.shape)) for x in spread[1:]), sizes, strict=True):
            axis, length = forms.axis_counted_by(index) or (None, 0)
            is_safe = axis in mask.span_axes and length <= size
            indices.append(
                leaves.positions(length, axis or 0, len(full.shape)) if is_safe else where(flags, index, 0)
            )
        # The terms that meet for certain are summed first, as the forces on one particle are.
        met = [axis for axis in mask.span_axes if all(index.shape[axis] == 1 for index in indices)]
        if action == "add":
            dense = views.with_axes(reductions.nested("sum", dense, met, dense.dtype), met)
        attr = node.record(Scatter)._replace(
            follows=tuple(k if k is None else mask.dense_axis(k) for k in follows)
        )
        return Node("scatter", attr, node.shape, node.dtype, (dense, *indices))


def _regular(mask: Mask, listing: Listing) -> Regular | None:
    return listing if isinstance(listing, Regular) and mask.flags is listing.flags else None


def _filled_outside(flags: Node, value: Node, filling: float) -> Node:
    return where(flags, value, leaves.constant(filling, value.dtype))


def _width(form: Form) -> int:
    """Of each selected element, up to that of a short vector."""
    return min(form.full().numel // form.mask.flags.numel, SHORT_AXIS)


def _axes_moving(place: Place) -> list[int]:
    if isinstance(place, Node):
        return [axis for axis, size in enumerate(place.shape) if size > 1]
    return [axis for axis, _ in place.terms]


def _at(source: Node, shape: Shape, places: Sequence[Place]) -> Node:
    return views.broadcast_to(Reindexing.of(source, shape, places).applied(), shape)


def _picked(source: Node, shape: Shape, targets: Sequence[int | Node], mode: Mode) -> Node:
    if any(isinstance(target, Node) for target in targets):
        return gathers.pick(source, shape, dict(enumerate(targets)), mode)
    if shape == source.shape and list(targets) == list(range(len(shape))):
        return source
    places = [
        views.following(x) if isinstance(x, int) and size > 1 else views.FIRST
        for x, size in zip(targets, source.shape, strict=True)
    ]
    return views.view(source, shape, places)


def _reshaped(source: Node, shape: Shape) -> Node:
    return source if source.shape == shape else shaping.reshape(source, shape)


def _without_range(gather: Node, length: int) -> Node:
    """A range over the selected elements would count as data, and so let their pairs be stored."""

    def is_passed(node: Node) -> bool:
        keeps_device = node.kind == "view" and node.operands[0].device in (None, node.device)
        return length in node.shape and (node.kind == "map" or keeps_device)

    def as_index(node: Node) -> Node:
        is_range = (
            node.kind == "gather" and node.operands[0].kind == "iota" and node.operands[0].numel == length
        )
        is_plain = is_range and node.record(Gather) == Gather((None,), "clamp")
        return views.broadcast_to(node.operands[1], node.shape) if is_plain else node

    return rebuilt([pushdown.Pushdown(is_passed)(gather)], as_index)[0]


def _in_other_rows(flags: Node, shape: Shape, rows: tuple[int, ...], places: tuple[Place, ...]) -> Node:
    """The flags for a result of this shape, whose axes `rows` read their rows at these places."""
    span, rank = flags.shape[len(places) :], len(shape)
    added = range(rank, rank + len(span))
    wide = [views.with_axes(x, added) if isinstance(x, Node) else x for x in places]
    picked = Reindexing.of(flags, (*shape, *span), [*wide, *map(views.following, added)]).applied()
    kept = [*rows, *added]
    coordinates = [views.following(kept.index(k)) if k in kept else views.FIRST for k in range(added.stop)]
    return views.view(picked, [picked.shape[k] for k in kept], coordinates)


def _regrouped(flags: Node, full: Shape, shape: Shape, before: int, width: int) -> Node:
    """Repeated and reshaped, and with the span, which follows so many axes, last."""
    flags, span = _reshaped(views.broadcast_to(flags, full), shape), range(before, before + width)
    if span.stop == len(shape):
        return flags
    return views.permute(flags, [*(k for k in range(len(shape)) if k not in span), *span])


def _joined_flags(masks: tuple[Mask | int, ...], shape: Shape, axis: int, rows: tuple[int, ...]) -> Node:
    pieces = []
    for mask in masks:
        if isinstance(mask, int):
            flags, length = truth(True), mask
        else:
            flags, length = (
                forms.merged(mask.placed(mask.flags, len(shape)), mask.span_axes),
                math.prod(mask.span),
            )
        pieces.append(views.broadcast_to(flags, (*shape[:axis], length, *shape[axis + 1 :])))
    joined, kept = shaping.cat(pieces, axis), [*rows, axis]
    coordinates = [views.following(kept.index(k)) if k in kept else views.FIRST for k in range(len(shape))]
    return views.view(joined, [joined.shape[k] for k in kept], coordinates)


def _exponentials(terms: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    return statistics.shifted_sum_of_exponentials(terms, list(axes))
