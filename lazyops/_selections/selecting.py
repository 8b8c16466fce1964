"""The ways into a selection: a mask as a subscript, a triangle of indices, and a write through either."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazyops import _options
from lazyops._codegen.runtime import TooManyPositions, most_positions
from lazyops._compat import torch_internals
from lazyops._evaluation import copies
from lazyops._evaluation.evaluate import evaluate, listeners
from lazyops._graph import (
    CPU,
    FlatGraph,
    Node,
    device_of,
    flatten,
    flattening,
    gathers,
    leaves,
    reductions,
    shaping,
    views,
    walk,
)
from lazyops._graph.elementwise import apply, cast, where
from lazyops._selections import forms, listings
from lazyops._selections.forms import Mask
from lazyops._selections.listings import POSITION_BYTES, Listing, OffDiagonal, Triangle
from lazyops._selections.rebuilding import rebuilt
from lazyops._selections.rewriting import Position, Rewrite, listings_under

# A mask is pairwise from so many times its largest input on.
PAIRWISE_RATIO = 16
MAX_KNOWN_COUNTS = 256
# A value with more numbers than this for each selected element is no longer of the selection's order.
MAX_WIDTH = 2**12


class _Contents(NamedTuple):
    """A mask's formula and its data."""

    flat: FlatGraph
    scalars: tuple[float, ...]
    # The calls of fused functions that are under way. Only they keep their inputs from writes.
    calls: list[weakref.ref[Any]]
    inputs: Sequence[Node]

    @staticmethod
    def of(flags: Node) -> _Contents:
        flat, inputs, scalars = flatten([flags])
        calls = [weakref.ref(getattr(each, "__self__", each)) for each in listeners.get()]
        return _Contents(flat, tuple(scalars), calls, inputs)

    def equals(self, other: _Contents) -> bool:
        return self[:3] == other[:3] and all(map(_hold_the_same, self.inputs, other.inputs))


# The listings in use, so that the selections of equal masks can be combined.
_live: weakref.WeakKeyDictionary[Listing, _Contents] = weakref.WeakKeyDictionary()
# Of the dense masks that depend on no data. A fused function that uses only such may skip its body.
_known_counts: dict[tuple[FlatGraph, tuple[float, ...], torch.device], int] = {}


def _counted(flags: Node, count: int) -> Listing:
    steady = rebuilt([flags], _steady)[0]
    listing = Listing(steady, count, device_of(flags))
    _live[listing] = _Contents.of(steady)
    return listing


def _may_change(node: Node) -> bool:
    """A LazyTensor's inputs follow updates. Those of a fused function, of another class, never do."""
    return type(node) is Node and node.kind == "input" and not isinstance(node.data, Position)


def _tensor_of(leaf: Node) -> Tensor:
    return leaf.data.detach() if isinstance(leaf.data, Tensor) else leaf.data.read()


def _steady(node: Node) -> Node:
    """The mask has decided a shape, and so must stay as it is now."""
    return leaves.from_tensor(copies.copy_of(_tensor_of(node))) if _may_change(node) else node


def _hold_the_same(a: Node, b: Node) -> bool:
    if a is b or a.device != b.device:
        return a is b
    first, second = _tensor_of(a), _tensor_of(b)
    if first.is_floating_point():
        return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
    return torch.equal(first, second)


def _note_reading() -> None:
    for listener in listeners.get():
        listener()


def _most_listed(flags: Node) -> float:
    """A gather of up to so many elements is quicker than a mask, and their positions fit."""
    limits, rank = listings.limits(), len(flags.shape)
    if flags.numel <= limits.small_mask:
        return math.inf
    room = listings.workspace_bytes(device_of(flags)) / (4 * rank * POSITION_BYTES)
    largest = max((x.numel for x in walk([flags]) if x.kind == "input"), default=0)
    if flags.numel <= PAIRWISE_RATIO * largest and (rank < 2 or flags.numel <= room):
        return math.inf
    rows = min(max(flags.shape), max(largest, math.isqrt(flags.numel)))
    neighbours = min(limits.neighbours_share * flags.numel, limits.neighbours * rows)
    return max(min(limits.sparse_share * flags.numel, room), neighbours, 1)


def may_be_many(flags: Node) -> bool:
    return _most_listed(flags) < math.inf


def _listed_or_counted(flags: Node, most: float) -> Tensor | int:
    """The positions, or their count if there are more than `most`. Either way the flags are counted once."""
    if _is_stored(flags):
        _note_reading()
        stored = _tensor_of(flags)
        return (
            count if most < math.inf and (count := int(stored.count_nonzero())) > most else stored.nonzero()
        )
    token = most_positions.set(most)
    try:
        return evaluate([reductions.nonzero(flags)])[0]
    except TooManyPositions as many:
        return int(many.args[0])
    finally:
        most_positions.reset(token)


def _is_stored(flags: Node) -> bool:
    """On a CPU torch is then quicker."""
    return flags.kind == "input" and type(flags.data) is Tensor and flags.data.is_cpu and flags.shape != ()


def _unlisted(listing: Listing, device: torch.device | None) -> list[Node]:
    axes = range(len(listing.flags.shape))
    return [
        Node("input", None, (listing.count,), torch.int64, (), device, Position(listing, k)) for k in axes
    ]


def positions(flags: Node) -> list[Node]:
    """For each axis, the coordinates of the true flags. They are listed at once only if they are few."""
    with torch_internals.without_torch_functions(), torch.no_grad():
        found = _listing(flags)
        if isinstance(found, Listing):
            return _unlisted(found, flags.device)
        return [leaves.from_tensor(column) for column in found.unbind(1)]


def table(flags: Node) -> Node | Tensor:
    """The same, with a row for each true flag."""
    with torch_internals.without_torch_functions(), torch.no_grad():
        found = _listing(flags)
    return shaping.stack(_unlisted(found, flags.device), 1) if isinstance(found, Listing) else found


def _listing(flags: Node) -> Listing | Tensor:
    if (most := _most_listed(flags)) == math.inf:
        return torch.as_tensor(_listed_or_counted(flags, most))
    contents = _Contents.of(flags)
    if known := _in_use(contents, device_of(flags)):
        return known
    key = contents.flat, contents.scalars, device_of(flags)
    if contents.inputs or _known_counts.get(key, 0) <= most:
        if not isinstance(found := _listed_or_counted(flags, most), int):
            return found
        if contents.inputs:
            return _counted(flags, found)
        if len(_known_counts) >= MAX_KNOWN_COUNTS:
            _known_counts.clear()
        _known_counts[key] = found
    return _counted(flags, _known_counts[key])


def _in_use(contents: _Contents, device: torch.device) -> Listing | None:
    for listing in filter(None, [reference() for reference in _live.keyrefs()]):
        is_alike = (listing.device, listing.options) == (device, _options.current.get())
        if is_alike and contents.equals(_live[listing]):
            if contents.inputs:
                _note_reading()
            return listing
    return None


def triangle(rows: int, columns: int, offset: int, is_upper: bool, device: torch.device | None) -> list[Node]:
    """The rows and the columns of `triu_indices` or `tril_indices`."""
    listing = Triangle(rows, columns, offset, is_upper, device or CPU)
    if listing.count > 1:
        return _unlisted(listing, device)
    return [views.on_device(column, device) for column in listing.columns(0)]


def off_diagonal(view: Node) -> Node:
    """As a selection, if it is `flatten()[1:].view(n - 1, n + 1)[:, :-1]` of a formula, or the mirror image.

    Read through those views, the pairs would have no rows and columns. The result's data is the view.
    """
    rows = view.operands[0]
    cut = rows.operands[0].under("alias")
    if cut.kind != "view" or (flat := cut.operands[0].under("alias")).kind != "reshape":
        return view
    if (matrix := flat.operands[0]).under("view", "alias").kind == "input":
        return view
    *batch, n = matrix.shape[:-1] or (0,)
    shapes = [(n, n), (n * n,), (n * n - 1,), (n - 1, n + 1), (n - 1, n)]
    if [x.shape for x in (matrix, flat, cut, rows, view)] != [(*batch, *shape) for shape in shapes]:
        return view
    if {_start(cut), _start(view)} != {0, 1} or n * n <= listings.limits().small_mask:
        return view
    indices = _unlisted(OffDiagonal(n, device_of(matrix)), matrix.device)
    selection = gathers.by_indices(matrix, dict(enumerate(indices, len(batch))), "clamp")
    return Node("map", "alias", view.shape, view.dtype, (shaping.reshape(selection, view.shape),), data=view)


def _start(view: Node) -> int | None:
    """Of a view that only slices the last axis."""
    is_plain = all(terms == ((axis, 1),) for axis, (_, terms) in enumerate(view.coordinates))
    return view.coordinates[-1].offset if is_plain else None


def warns_of_storing(value: Node) -> bool:
    """Whether it is of the order of a selection under it. That may always be stored, but not silently."""
    fitting = [x for x in listings_under([value]) if value.numel <= MAX_WIDTH * x.count]
    for listing in fitting[:1]:
        listing.warn_if_large(max(value.numel * value.dtype.itemsize, listing.position_bytes))
    return bool(fitting)


def lone_mask(key: Sequence[Any], rank: int, rank_of: Callable[[Any], int | None]) -> tuple[int, int] | None:
    """If a subscript has one mask and only whole slices beside it, its place there and its first axis.

    `rank_of` gives a mask's rank, and None for any other item.
    """
    places = [
        k for k, x in enumerate(key) if not (x is Ellipsis or (isinstance(x, slice) and x == slice(None)))
    ]
    if len(places) != 1 or not (own := rank_of(key[place := places[0]])):
        return None
    dots = sum(item is Ellipsis for item in key)
    if dots > 1 or len(key) - 1 - dots + own > rank:
        return None
    is_from_end = any(item is Ellipsis for item in key[:place])
    return place, rank - own - len(key[place + 1 :]) if is_from_end else place


def unnested(source: Node, flags: Node, axis: int) -> tuple[Node, Node]:
    """A source and a mask that select the same, with the pairs' own axes. The mask starts at `axis`."""
    if flags.shape != source.shape[axis : axis + len(flags.shape)]:
        return source, flags
    if listings_under([flags]):
        source, flags = _on_dense_forms(source, flags, axis)
    if len(flags.shape) == 1 and may_be_many(flags):
        placed = views.place(flags, [axis], len(source.shape)) if source.shape[1:] else flags
        (split, wide), lengths = flattening.unflattened([source, placed], axis)
        if lengths[1:]:
            return split, wide if placed is flags else shaping.reshape(wide, lengths)
    return source, flags


def _on_dense_forms(source: Node, flags: Node, axis: int) -> tuple[Node, Node]:
    """A mask that is itself a selection is one more condition."""
    rewrite = Rewrite([source, flags])
    if (form := rewrite.forms.get(flags)) is None:
        return source, flags
    mask = form.mask.shifted(axis)
    if (dense := rewrite.spread(source, mask, len(source.shape), form.listing)) is None:
        return source, flags
    both = apply("and", rewrite.flags(form.mask, form.rank), form.dense)
    both = views.broadcast_to(both, form.mask.dense_shape(flags.shape))
    dense = views.broadcast_to(dense, mask.dense_shape(source.shape))
    return _placed_on(dense, source.device), _placed_on(both, flags.device)


def _placed_on(node: Node, device: torch.device | None) -> Node:
    return node if node.device == device else views.on_device(node, device)


def written_at(target: Node, indices: Sequence[Node], values: Node) -> Node | None:
    """The target with `target[indices] = values`, if the indices are the coordinates of one selection.

    `values` has been broadcast to the shape that it is written to.
    """
    if not listings_under(indices) or any(len(index.shape) != 1 for index in indices):
        return None
    rewrite = Rewrite([*indices, values])
    found = [form for index in indices if (form := rewrite.forms.get(index))]
    if len(found) < len(indices) or len({form.mask for form in found}) > 1:
        return None
    mask, rank = found[0].mask, len(values.shape)
    counted = [forms.axis_counted_by(form.dense) or (-1, 0) for form in found]
    if sorted(counted) != list(enumerate(mask.span)):
        return None
    if tuple(length for _, length in counted) != target.shape[: len(indices)]:
        return None
    if (dense := rewrite.spread(values, mask, rank, found[0].listing)) is None:
        return None
    flags, order = rewrite.flags(mask, rank), [axis for axis, _ in counted]
    order += range(len(order), len(target.shape))
    dense = views.with_rank(rewrite.guarded(dense, flags), len(order))
    return where(views.permute(flags, order), views.permute(dense, order), target)


def in_order(flags: Node, values: Node) -> tuple[Node, int]:
    """The elements of a vector, one after another at the true flags, and how many of those there are."""
    if listings_under([values]):
        with torch_internals.without_torch_functions():
            listing = _in_use(_Contents.of(flags), device_of(flags))
        rewrite = Rewrite([values])
        if (form := rewrite.forms.get(values)) and listing and form.mask == rewrite.whole(listing):
            return rewrite.guarded(form.dense, form.mask.flags), listing.count
    with torch_internals.without_torch_functions(), torch.no_grad():
        count = int(evaluate([reductions.total(flags, range(len(flags.shape)))])[0])
    if not values.numel:
        return leaves.constant(0, values.dtype), count
    ranks = cast(forms.ranks(Mask(flags, 0)), torch.int64)
    return gathers.pick(values, flags.shape, {0: ranks}, "clamp"), count
