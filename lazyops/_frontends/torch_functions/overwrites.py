"""A value with some of its elements replaced. Each element looks for the index that names it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazyops._codegen.vocabulary import Mode
from lazyops._compat import torch_internals
from lazyops._errors import DTypeError, ShapeError, Unsupported
from lazyops._evaluation.evaluate import evaluate
from lazyops._frontends.methods.binning import Binnable
from lazyops._frontends.methods.reductions import Reducible
from lazyops._frontends.torch_functions.general import Lazy, broadcast_tensors, positions
from lazyops._graph import CPU, gathers, leaves, shaping, views
from lazyops._graph.elementwise import cast, describe, is_inexact, where
from lazyops._graph.shapes import axis_of
from lazyops._selections import forms, selecting

# Each element is compared with every index of its row. Only a number's write in place may have more.
MAX_INDICES_IN_A_ROW = 256


def broadcast_like(target: Lazy, value: Any) -> Lazy:
    """As `copy_` takes it."""
    if not isinstance(value, Reducible):
        return target.masked_fill(True, value)
    node = cast(value._node, target.dtype)
    if value.ndim > target.ndim:
        node = views.squeeze(node, tuple(range(value.ndim - target.ndim)))
    return target._wrap(views.expand(node, target.shape))


def _beside(target: Lazy, index: Lazy) -> Lazy:
    """As in torch, an index or a mask may stay on the CPU."""
    is_apart = index._node.device == CPU != target._node.device
    return index._wrap(views.on_device(index._node, None)) if is_apart else index


def _checked(index: Lazy, size: int, mode: Mode = "wrap") -> Lazy:
    """Reading the indices from a range wraps and checks them."""
    return index._wrap(gathers.by_indices(leaves.iota(size), {0: index._node}, mode))


def _where(mask: Lazy, axis: int, value: Lazy, target: Lazy) -> Lazy:
    placed = views.place(mask._node, range(axis, axis + mask.ndim), target.ndim)
    return target._wrap(where(placed, value._node, target._node))


def _require_same_dtype(operation: str, target: Lazy, source: Lazy) -> None:
    if source.dtype is not target.dtype:
        raise DTypeError(
            f"{operation}: operands need one dtype, but got {describe([target._node, source._node])}"
        )


def _lost(values: Lazy) -> Lazy:
    """Zeros. Of the values at equal indices the last is kept, as on a CPU, but torch gives all a gradient."""
    if not is_inexact(values.dtype):
        return values.masked_fill(True, 0)
    finite = values.where(values.isfinite(), 0)
    return finite - finite.detach()


def _require_few(indices_in_a_row: float) -> None:
    if indices_in_a_row > MAX_INDICES_IN_A_ROW:
        raise Unsupported(f"it is lazy for at most {MAX_INDICES_IN_A_ROW} indices in a row")


def _scattered(target: Lazy, axis: int, index: Lazy, source: Any) -> Lazy:
    """The index has an entry for every row, or one for all. A negative one writes nothing."""
    index = index.movedim(axis, -1)
    index = index.int() if target.shape[axis] < 2**31 else index
    matches = index[..., None, :] == positions(target, target.shape[axis])[:, None]
    is_written = matches.any(-1, lazy=True).movedim(-1, axis)
    if not isinstance(source, Reducible) or not source.ndim:
        return target.masked_fill(is_written, source)
    _require_few(index.shape[-1])
    terms, turn = source.movedim(axis, -1), positions(target, index.shape[-1])
    if index.shape[-1] > 1:
        is_lost = ((index[..., None] == index[..., None, :]) & (turn[:, None] < turn)).any(-1, lazy=True)
        terms = _lost(terms).where(is_lost, terms)
    written = terms[..., None, :].masked_fill(~matches, 0).sum(-1, lazy=True).to(target.dtype)
    return written.movedim(-1, axis).where(is_written, target)


def scatter(
    x: Lazy, dim: int, index: Lazy, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Lazy:
    source, axis = value if src is None else src, axis_of("scatter", dim, x._node.shape)
    if reduce is not None or source is None or not x.ndim:
        raise Unsupported("it is lazy for a source or a value, without reduce")
    if not index.numel():
        return x._wrap(views.expand(x._node, x.shape))
    gathers.require_integer("scatter", index._node, x._node)
    if index.ndim != x.ndim or any(k != axis and size > x.shape[k] for k, size in enumerate(index.shape)):
        raise ShapeError(
            f"scatter: the index {tuple(index.shape)} does not fit {tuple(x.shape)} outside dim {dim}"
        )
    if isinstance(source, Reducible):
        _require_same_dtype("scatter", x, source)
        if source.ndim != x.ndim or any(a > b for a, b in zip(index.shape, source.shape, strict=False)):
            raise ShapeError(
                f"scatter: the index {tuple(index.shape)} does not fit the source {tuple(source.shape)}"
            )
        source = source[tuple(map(slice, index.shape))]
    index = _checked(index, x.shape[axis], "strict")
    for other, (length, size) in enumerate(zip(index.shape, x.shape, strict=True)):
        if other != axis and length < size:
            index = _padded(index, other, size, -1)
            source = _padded(source, other, size, 0) if isinstance(source, Reducible) else source
    return _scattered(x, axis, index, source)


def _padded(value: Lazy, axis: int, size: int, filling: int) -> Lazy:
    shape = (*value.shape[:axis], size - value.shape[axis], *value.shape[axis + 1 :])
    return value._wrap(shaping.cat([value._node, leaves.filled(shape, filling, value.dtype)], axis))


def _scatter_of_few(x: Lazy, dim: int, index: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    _require_few(index.size(dim) if index.ndim == x.ndim > 0 else 0)
    return scatter(x, dim, index, *args, **kwargs)


def index_fill(x: Lazy, dim: int, index: Lazy, value: Any) -> Lazy:
    axis = axis_of("index_fill", dim, x._node.shape)
    gathers.require_integer("index_fill", index._node, x._node)
    if index.ndim > 1 or getattr(value, "ndim", 0):
        raise ShapeError(f"index_fill: it needs a vector of indices and one value (shape {tuple(x.shape)})")
    return put(x, axis, [index], value) if x.ndim else broadcast_like(x, value)


def masked_scatter(x: Lazy, mask: Lazy, source: Lazy) -> Lazy:
    if mask.dtype is not torch.bool:
        raise DTypeError(f"masked_scatter: the mask must be bool, but is {describe([mask._node])}")
    _require_same_dtype("masked_scatter", x, source)
    x, wide = broadcast_tensors(x, mask)
    flags = mask._node if mask.shape == x.shape else wide._node
    values, count = selecting.in_order(flags if x.ndim else views.unsqueeze(flags, 0), source.flatten()._node)
    if count > source.numel():
        raise ShapeError(
            f"masked_scatter: the mask has {count} true elements, and the source only {source.numel()}"
        )
    return x._wrap(where(flags, values, x._node)).reshape(x.shape)


def index_put(x: Lazy, indices: Sequence[Lazy], values: Lazy, accumulate: bool = False) -> Lazy:
    if accumulate:
        return Binnable.index_put(x, indices, values, True, lazy=True)
    _require_same_dtype("index_put", x, values)
    return put(x, 0, indices, values)


def put(target: Lazy, axis: int, indices: Sequence[Any], value: Any) -> Lazy:
    """After `target[:, ..., *indices] = value`, with the first index on this axis."""
    if not indices or not all(isinstance(each, Reducible) for each in indices):
        raise Unsupported("it is lazy for slices, one mask, or indices on adjacent axes")
    indices = [_beside(target, each) for each in indices]
    if any(each.dtype in (torch.bool, torch.uint8) for each in indices):
        if len(indices) > 1:
            raise Unsupported("it is lazy for one mask")
        return _through_mask(target, axis, indices[0].bool(), value)
    if axis + len(indices) > target.ndim or axis < 0:
        raise IndexError(f"too many indices for shape {tuple(target.shape)}")
    part = target[(*[slice(None)] * axis, *indices)]
    is_one = not isinstance(value, Reducible) or value.numel() == 1
    values = broadcast_like(target._wrap(leaves.filled(() if is_one else part.shape, 0, target.dtype)), value)
    if not part.numel():
        return target._wrap(views.expand(target._node, target.shape))
    nodes, given = [each._node for each in indices], views.broadcast_to(values._node, part._node.shape)
    if not axis and (written := selecting.written_at(target._node, nodes, given)):
        return target._wrap(written)
    joint, sizes = broadcast_tensors(*indices), target.shape[axis:]
    if not is_one:
        values = values.reshape(*target.shape[:axis], -1, *sizes[len(indices) :])
    if len(indices) == 1:
        return _along_one_axis(target, axis, _checked(joint[0].flatten(), sizes[0]), values)
    if len(indices) > 2:
        raise Unsupported("it is lazy for one or two indices")
    columns = _checked(joint[1], sizes[1]).flatten()
    if joint[0].ndim and forms.axis_counted_by(joint[0]._node) == (0, sizes[0]):
        table, entries = columns.view(sizes[0], -1), None
    else:
        entries = _beside(target, _by_row(_checked(joint[0], sizes[0]).flatten(), sizes[0]))
        table = columns[entries, ...].where(entries >= 0, -1)
    if not is_one:
        values = (
            values.unflatten(axis, table.shape)
            if entries is None
            else values[(*[slice(None)] * axis, entries)]
        )
    index = table._wrap(views.place(table._node, [axis, axis + 1], target.ndim))
    return _scattered(target, axis + 1, index, values)


def _through_mask(target: Lazy, axis: int, mask: Lazy, value: Any) -> Lazy:
    if axis < 0 or mask.shape != target.shape[axis : axis + mask.ndim]:
        raise ShapeError(f"an index of shape {tuple(mask.shape)} does not fit {describe([target._node])}")
    trailing = target.ndim - axis - mask.ndim
    if not isinstance(value, Reducible) or value.ndim <= trailing or value.numel() == 1:
        return _where(mask, axis, broadcast_like(target, value), target)
    if axis or trailing or value.ndim > 1:
        raise Unsupported("through a mask it is lazy for one value, or a vector for a mask of all axes")
    values, count = selecting.in_order(mask._node, cast(value._node, target.dtype))
    if count != value.numel():
        raise ShapeError(f"the mask has {count} true elements, but there are {value.numel()} values")
    return _where(mask, 0, target._wrap(values), target)


def _along_one_axis(target: Lazy, axis: int, index: Lazy, values: Lazy) -> Lazy:
    """Which index names a slice is found once for all its elements."""
    if not values.ndim:
        matches = index[:, None] == positions(target, target.shape[axis])
        return _where(matches.any(0, lazy=True), axis, values, target)
    entries = _beside(target, _by_row(index, target.shape[axis]))
    terms = values[(*[slice(None)] * axis, entries)]
    is_entry, is_last = entries >= 0, entries == entries.amax(1, keepdim=True, lazy=True)
    terms = _where(is_last, axis, terms, _lost(terms))
    terms = _where(is_entry, axis, terms, target._wrap(leaves.constant(0, target.dtype)).expand(terms.shape))
    return _where(is_entry[:, 0], axis, terms.sum(axis + 1, lazy=True).to(target.dtype), target)


def _by_row(rows: Lazy, size: int) -> Lazy:
    """For each row, the numbers of the indices that name it, in order, and then -1."""
    with torch_internals.without_torch_functions(), torch.no_grad():
        _require_few(rows.numel() / size)
        ordered, entries = evaluate([rows._node])[0].sort(stable=True)
        turns = torch.arange(len(ordered), device=ordered.device) - torch.searchsorted(ordered, ordered)
        _require_few(width := int(turns.max()) + 1)
        table = entries.new_full((size, width), -1).index_put_((ordered, turns), entries)
        return rows._wrap(leaves.from_tensor(table))


LAZY: dict[str, Callable[..., Any]] = {
    "scatter": _scatter_of_few,
    "index_fill": index_fill,
    "index_put": index_put,
    "masked_scatter": masked_scatter,
}
