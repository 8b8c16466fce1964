"""`associative_scan`: a scan with the user's own combine function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import numpy as np
import torch

from lazyops._capture import functions
from lazyops._codegen.vocabulary import Coordinate
from lazyops._compat import torch_internals
from lazyops._compat.numpy_inputs import taking_numpy_keywords
from lazyops._compat.torch_dynamo import entry_point
from lazyops._compat.torch_modes import has_any_tracer
from lazyops._errors import DeviceError, ShapeError
from lazyops._evaluation.evaluate import evaluate
from lazyops._frontends.associative import scalars, tracing
from lazyops._frontends.associative import traced as under_tracers
from lazyops._frontends.fuse import purity, trace
from lazyops._frontends.fuse.deferred import rebuilt
from lazyops._graph import Node, batching, device_of, leaves, scans, shaping, views, walk
from lazyops._graph.elementwise import alias, narrowed, require_real, widened
from lazyops._graph.expression import Expression, node_of
from lazyops._graph.shapes import axis_of
from lazyops._tensor import LazyTensor

Combine = Callable[[Any, Any], Any]
One = torch.Tensor | np.ndarray | Expression


@overload
def associative_scan(
    combine: Combine, xs: One, dim: int, reverse: bool = False, *, lazy: Literal[False] = False
) -> torch.Tensor: ...
@overload
def associative_scan(
    combine: Combine, xs: One, dim: int, reverse: bool = False, *, lazy: Literal[True]
) -> LazyTensor: ...
@overload
def associative_scan(
    combine: Combine, xs: Any, dim: int, reverse: bool = False, *, lazy: bool = False
) -> Any: ...
@taking_numpy_keywords
@entry_point
def associative_scan(
    combine: Combine, xs: Any, dim: int, reverse: bool = False, *, lazy: bool = False
) -> Any:
    """The running results of `combine(earlier, later)` along a dimension of a tensor, or of a tuple of them.

    >>> def affine(first, second):  # h = a * h + b
    ...     return first[0] * second[0], second[0] * first[1] + second[1]
    >>> lazyops.associative_scan(affine, (torch.full((3,), 0.5), torch.ones(3)), dim=0)[1]
    tensor([1.0000, 1.5000, 1.7500])

    `combine` is plain torch code on slices without that dimension, and must keep their shapes and dtypes. It
    must be associative, and need not be commutative. `reverse` scans the flipped tensors and flips them back.
    The result has the form of `xs`, and holds tensors, or with `lazy=True` LazyTensors. The tensors may
    differ in shape and dtype, but not in their length along `dim`. Integers keep their dtype.

    `combine` is traced once, with autocast off. It cannot branch on its arguments, or apply an operation
    that the compiler lacks to them, such as `linalg.solve`. Build its results with `stack` or `cat`, and not
    by writing into `empty_like`. Tensors in its closure get gradients. A changed number in it compiles
    nothing, unless it becomes 0, ±1 or infinite.

    An elementwise state, or one of up to 20 numbers that `combine` mixes, takes one pass. A larger one is
    combined level by level, in about 3 log₂ n kernels and with twice the work of a loop. Under `fuse` or
    with `lazy=True`, those levels compile again for every length.

    A float32 `combine` of sums, products and choices is computed in float64, so that a slow decay stays
    accurate. With other functions, or with `precision="fast"`, only the carry between blocks is. In the
    gradient zero times anything is 0, so a NaN stays within its segment of a segmented scan.
    """
    if has_any_tracer():
        items = xs if isinstance(xs, tuple | list) else [xs]
        if items and not lazy and all(isinstance(x, torch.Tensor) for x in items):
            return under_tracers.scan(combine, xs, dim, reverse)
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(associative_scan)(combine, xs, dim, reverse, lazy=lazy)
    container, fused = xs if isinstance(xs, tuple | list) else None, trace.current()
    given = [xs] if container is None else list(container)
    if not callable(combine) or not given or not all(isinstance(x, One) for x in given):
        kinds = ", ".join(type(each).__name__ for each in (combine, *given))
        raise TypeError(
            f"associative_scan takes a function, then a tensor or a flat tuple of them, but got {kinds}"
        )
    with torch_internals.without_torch_functions():
        sources = [fused.node_of(x) if fused and isinstance(x, torch.Tensor) else node_of(x) for x in given]
    require_real("associative_scan", *sources)
    axes, device = _scanned_axes(sources, dim), _device(sources)
    elements = tuple(
        tracing.Element(x.shape[:axis] + x.shape[axis + 1 :], x.dtype, device)
        for x, axis in zip(sources, axes, strict=True)
    )
    traced = tracing.traced(combine, elements, container)
    is_deferred = fused is not None and not any(isinstance(x, Expression) for x in given)
    with torch_internals.without_torch_functions():
        nodes = _nodes(traced, sources, axes, bool(reverse), stays_lazy=lazy or is_deferred)
        results: Sequence[Any]
        if lazy:
            results = list(map(LazyTensor._wrap, nodes))
        elif fused and is_deferred:
            results = [fused.values.new(node, _needs_gradient(node)) for node in nodes]
        else:
            results = evaluate(nodes)
    return results[0] if container is None else rebuilt(container, list(results))


purity.BUILDERS.add(associative_scan)
functions.OURS[under_tracers.NAME] = associative_scan


def _scanned_axes(sources: Sequence[Node], dim: int) -> list[int]:
    shapes = " and ".join(str(each.shape) for each in sources)
    if not all(each.shape for each in sources):
        raise ShapeError(f"associative_scan: every tensor needs a dimension to scan, but got shapes {shapes}")
    axes = [axis_of("associative_scan", dim, each.shape) for each in sources]
    if len({each.shape[axis] for each, axis in zip(sources, axes, strict=True)}) > 1:
        raise ShapeError(f"associative_scan: shapes {shapes} have unequal lengths along dim {dim}")
    return axes


def _device(sources: Sequence[Node]) -> torch.device:
    placed = [each for each in sources if each.device]
    if len({each.device for each in placed}) > 1:
        places = " and ".join(f"{each.shape} on {each.device}" for each in placed)
        raise DeviceError(f"associative_scan: the tensors must be on one device, but got shapes {places}")
    return device_of((*placed, *sources)[0])


def _needs_gradient(node: Node) -> bool:
    return any(each.kind == "input" and each.data.requires_grad for each in walk([node]))


def _nodes(
    traced: tracing.Traced, sources: Sequence[Node], axes: Sequence[int], reverse: bool, stays_lazy: bool
) -> list[Node]:
    device = traced.earlier[0].device
    sources = [each if each.device else views.on_device(each, device) for each in sources]
    if sources[0].shape[axes[0]] < 2 or not any(each.numel for each in sources):
        return [alias(each, each.dtype) for each in sources]
    if traced.scalars is not None and all(each.numel for each in sources):
        return _in_one_pass(traced.scalars, sources, axes, reverse)
    leading = [views.move(each, axis, 0) for each, axis in zip(sources, axes, strict=True)]
    results = scans.directed(functools.partial(_by_halving, traced, stays_lazy), leading, 0, reverse)
    return [views.move(each, 0, axis) for each, axis in zip(results, axes, strict=True)]


def _by_halving(traced: tracing.Traced, stays_lazy: bool, xs: Sequence[Node]) -> Sequence[Node]:
    """For a state that is too large for registers: pair neighbours along the first axis, and recur."""

    def stored(nodes: Sequence[Node]) -> Sequence[Node]:
        """The levels are alike, so on their own they share their kernels."""
        if stays_lazy:
            return nodes
        wide = evaluate([widened(node) for node in nodes])
        return [alias(leaves.from_tensor(x), node.dtype) for x, node in zip(wide, nodes, strict=True)]

    def combined(earlier: Sequence[Node], later: Sequence[Node]) -> Sequence[Node]:
        batches = dict(zip([*traced.earlier, *traced.later], [*earlier, *later], strict=True))
        results = batching.over_batch(traced.outputs, batches, earlier[0].shape[0])
        pairs = zip(results, earlier, strict=True)
        return stored([alias(views.broadcast_to(result, like.shape), like.dtype) for result, like in pairs])

    length = xs[0].shape[0]
    if length < 2:
        return xs
    odds = _by_halving(traced, stays_lazy, combined(_rows(xs, 0, length - 1, 2), _rows(xs, 1, length, 2)))
    evens = _rows(xs, 0, 1)
    if length > 2:
        later = combined(_rows(odds, 0, (length - 1) // 2), _rows(xs, 2, length, 2))
        evens = [shaping.cat(pair, 0) for pair in zip(evens, later, strict=True)]
    return stored([_interleaved(*pair, length) for pair in zip(evens, odds, strict=True)])


def _rows(xs: Sequence[Node], start: int, stop: int, step: int = 1) -> list[Node]:
    return [views.subscript(x, [slice(start, stop, step)]) for x in xs]


def _interleaved(evens: Node, odds: Node, length: int) -> Node:
    if length % 2:  # any row will do, as it is cut off again
        odds = shaping.cat([odds, *_rows([odds], 0, 1)], 0)
    pairs = shaping.stack([evens, odds], 1)
    return _rows([shaping.reshape(pairs, (2 * evens.shape[0], *evens.shape[1:]))], 0, length)[0]


def _in_one_pass(
    form: scalars.Scalars, sources: Sequence[Node], axes: Sequence[int], reverse: bool
) -> list[Node]:
    """The state's shape is the batch, with the scanned axis where the tensors have it if that can be."""
    along = min(axes[0], len(form.batch))
    shape = (*form.batch[:along], sources[0].shape[axes[0]], *form.batch[along:])
    others = [axis for axis in range(len(shape)) if axis != along]
    state = []
    for source, axis, elements in zip(sources, axes, form.elements, strict=True):
        for element in elements:
            coordinates = scalars.coordinates(element, others)
            coordinates.insert(axis, views.following(along))
            state.append(_viewed(widened(source), shape, coordinates))
    state += [views.expand(views.unsqueeze(widened(each), along), shape) for each in form.parameters]
    scan = functools.partial(scans.combined, form.combiner, axis=along)
    parts = iter(scans.directed(scan, state, along, reverse))

    results = []
    for source, axis, elements in zip(sources, axes, form.elements, strict=True):
        own = [k for k in range(len(source.shape)) if k != axis]
        batch, written_out = own[: len(form.batch)], own[len(form.batch) :]
        sizes = [1 if k in written_out else size for k, size in enumerate(source.shape)]
        coordinates = [views.following(k) for k in batch] + [views.FIRST] * (len(form.batch) - len(batch))
        coordinates.insert(along, views.following(axis))
        pieces = [_viewed(next(parts), sizes, coordinates) for _ in elements]
        for k in reversed(written_out):
            count = source.shape[k]
            pieces = [shaping.cat(pieces[start : start + count], k) for start in range(0, len(pieces), count)]
        results.append(narrowed(pieces[0], source.dtype))
    return results


def _viewed(source: Node, shape: Sequence[int], coordinates: Sequence[Coordinate]) -> Node:
    is_same = source.shape == tuple(shape) and all(
        size == 1 or at == views.following(axis)
        for axis, (size, at) in enumerate(zip(shape, coordinates, strict=True))
    )
    return source if is_same else views.view(source, shape, coordinates)
