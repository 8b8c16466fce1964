"""The methods of LazyTensor that rearrange or pick elements."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, overload

import numpy as np
import torch

from lazyops._codegen.vocabulary import Coordinate
from lazyops._errors import ShapeError
from lazyops._frontends.methods import subscripts
from lazyops._graph import elementwise, gathers, leaves, shaping, views
from lazyops._graph.expression import Expression, node_of
from lazyops._graph.shapes import axes_of, axis_of
from lazyops._selections import selecting

V = TypeVar("V", bound="Viewable")
Dims = int | Sequence[int] | None


def integers(arguments: Sequence[Any]) -> Sequence[int]:
    """torch takes sizes one by one, or as one sequence."""
    if len(arguments) != 1:
        return arguments
    only = arguments[0].tolist() if isinstance(arguments[0], np.ndarray) else arguments[0]
    return only if isinstance(only, tuple | list) else arguments


class Viewable(Expression):
    __slots__ = ()

    # Sizes

    def dim(self) -> int:
        """The number of dimensions."""
        return self.ndim

    @overload
    def size(self, dim: None = None) -> torch.Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of one dimension."""
        return self.shape if dim is None else self.shape[self._existing_axis("size", dim)]

    def _existing_axis(self, operation: str, dim: int) -> int:
        if not self._node.shape:
            raise IndexError(f"{operation}: shape () has no dim {dim}")
        return axis_of(operation, dim, self._node.shape)

    def numel(self) -> int:
        """The number of elements, though none is stored."""
        return self._node.numel

    def __len__(self) -> int:
        if not self._node.shape:
            raise TypeError("a LazyTensor with no dimensions has no len()")
        return self._node.shape[0]

    def __iter__(self: V) -> Iterator[V]:
        return (self[row] for row in range(len(self)))

    # Views

    def __getitem__(self: V, key: Any) -> V:
        """Index as torch does, except that a lone integer LazyTensor picks along the last axis."""
        if isinstance(key, Expression) and key.dtype is not torch.bool:
            return self._wrap(gathers.along_last_axis(self._node, key._node))
        items = key if isinstance(key, tuple) else (key,)
        if subscripts.is_basic(items, self._node.shape):
            view = views.subscript(self._node, items)
            return self._wrap(selecting.off_diagonal(view) if self._node.kind == "reshape" else view)
        nodes = [item._node if isinstance(item, Expression) else item for item in items]
        return self._wrap(subscripts.subscript(self._node, nodes))

    def permute(self: V, *order: Any, dims: Sequence[int] | None = None) -> V:
        """The same elements with the dimensions in another order."""
        return self._wrap(views.permute(self._node, integers(order) if dims is None else dims))

    def transpose(self: V, dim0: int, dim1: int) -> V:
        """With two dimensions exchanged."""
        return self._wrap(views.transpose(self._node, dim0, dim1))

    def movedim(self: V, source: Any, destination: Any) -> V:
        """With the dimensions `source` at the positions `destination`."""
        return self._wrap(views.move(self._node, source, destination))

    def swapaxes(self: V, axis0: int, axis1: int) -> V:
        """The same as `transpose`."""
        return self.transpose(axis0, axis1)

    swapdims, moveaxis = transpose, movedim

    @property
    def T(self: V) -> V:
        """With all dimensions in reverse order."""
        return self.permute(*reversed(range(self.ndim)))

    @property
    def mT(self: V) -> V:
        """With the last two dimensions exchanged."""
        return self.transpose(-2, -1)

    def adjoint(self: V) -> V:
        """The conjugate, with the last two dimensions exchanged."""
        return self.mT.conj()

    mH = property(adjoint)

    @property
    def H(self: V) -> V:
        """The conjugate transpose of a matrix."""
        if self.ndim not in (0, 2):
            raise ShapeError(f"H: shape {self._node.shape} is not that of a matrix; use mH")
        return self.T.conj()

    def t(self: V) -> V:
        """The transpose of a matrix. A vector stays as it is."""
        if self.ndim > 2:
            raise ShapeError(f"t: shape {self._node.shape} has more than two dimensions; use transpose")
        return self.T

    def unsqueeze(self: V, dim: int) -> V:
        """With a new dimension of size 1 at `dim`."""
        return self._wrap(views.unsqueeze(self._node, dim))

    def squeeze(self: V, dim: Dims = None, *more: int) -> V:
        """Without the dimensions of size 1, or without those among `dim`."""
        return self._wrap(views.squeeze(self._node, (dim, *more) if more else dim))

    def expand(self: V, *sizes: Any, size: Sequence[int] | None = None) -> V:
        """With dimensions of size 1 repeated, and new ones in front. A size of -1 stays as it is."""
        return self._wrap(views.expand(self._node, integers(sizes) if size is None else size))

    broadcast_to = expand

    def expand_as(self: V, other: Any) -> V:
        """`expand` to the shape of `other`."""
        return self.expand(other.shape)

    def flip(self: V, *axes: Any, dims: Sequence[int] | None = None) -> V:
        """Reversed along some dimensions. Unlike torch's, it copies nothing."""
        return self._wrap(views.flip(self._node, integers(axes) if dims is None else dims))

    def narrow(self: V, dim: int, start: int, length: int) -> V:
        """The `length` elements from `start` along a dimension."""
        return self._wrap(views.narrow(self._node, dim, operator.index(start), operator.index(length)))

    def select(self: V, dim: int, index: int) -> V:
        """The slice at `index` along a dimension, which is dropped."""
        return self[(*[slice(None)] * self._existing_axis("select", dim), operator.index(index))]

    def unbind(self: V, dim: int = 0) -> tuple[V, ...]:
        """A tuple of all slices along a dimension."""
        rows = self.movedim(self._existing_axis("unbind", dim), 0)
        return tuple(rows[row] for row in range(len(rows)))

    def unfold(self: V, dimension: int, size: int, step: int) -> V:
        """Windows along a dimension, as a new last one."""
        axis, shape = axis_of("unfold", dimension, self._node.shape), self._node.shape
        size, step, length = operator.index(size), operator.index(step), shape[axis] if shape else 1
        if not 0 <= size <= length or step <= 0:
            raise ShapeError(
                f"unfold: windows of size {size} and step {step} do not suit dim {dimension} of shape {shape}"
            )
        if not shape:
            return self.expand(size)
        coordinates = [views.following(k) for k in range(len(shape))]
        coordinates[axis] = Coordinate(0, ((axis, step), (len(shape), 1)))
        sizes = (*shape[:axis], (length - size) // step + 1, *shape[axis + 1 :], size)
        return self._wrap(views.view(self._node, sizes, coordinates))

    def diagonal(self: V, offset: int = 0, dim1: int = 0, dim2: int = 1) -> V:
        """A diagonal of two dimensions, as a new last one. A positive `offset` is above the main one."""
        shape, offset = self._node.shape, operator.index(offset)
        if len(shape) < 2:
            raise ShapeError(f"diagonal: shape {shape} has fewer than two dimensions")
        rows, columns = axes_of("diagonal", (dim1, dim2), shape)
        starts = {rows: max(-offset, 0), columns: max(offset, 0)}
        kept = [axis for axis in range(len(shape)) if axis not in starts]
        coordinates = [
            (starts[axis], ((len(kept), 1),)) if axis in starts else views.following(kept.index(axis))
            for axis in range(len(shape))
        ]
        length = max(min(shape[axis] - start for axis, start in starts.items()), 0)
        return self._wrap(views.view(self._node, [*(shape[axis] for axis in kept), length], coordinates))

    def reshape(self: V, *sizes: Any, shape: Sequence[int] | None = None) -> V:
        """The elements in row-major order, in another shape. Nothing is copied, whatever the strides."""
        return self._wrap(shaping.reshape(self._node, integers(sizes) if shape is None else shape))

    def reshape_as(self: V, other: Any) -> V:
        """`reshape` to the shape of `other`."""
        return self.reshape(other.shape)

    def view(self: V, *sizes: Any, size: Sequence[int] | None = None, dtype: Any = None) -> V:
        """The same as `reshape`, so it takes any strides. Unlike torch's, it takes no dtype."""
        if dtype is not None or (sizes and isinstance(sizes[0], torch.dtype)):
            raise TypeError(
                f"view: the bits of a formula (shape {self._node.shape}) cannot be read as another dtype; "
                "use to() to convert its values"
            )
        return self.reshape(*sizes, shape=size)

    view_as = reshape_as

    def flatten(self: V, start_dim: int = 0, end_dim: int = -1) -> V:
        """With the dimensions from `start_dim` to `end_dim` merged into one."""
        return self._wrap(shaping.flatten(self._node, start_dim, end_dim))

    def unflatten(self: V, dim: int, sizes: Sequence[int]) -> V:
        """With one dimension split into `sizes`, one of which may be -1."""
        axis, shape = self._existing_axis("unflatten", dim), self._node.shape
        parts = shaping.completed(sizes, shape[axis])
        if not parts:
            raise ShapeError(f"unflatten: dim {dim} of shape {shape} cannot be split into {tuple(sizes)}")
        return self.reshape(*shape[:axis], *parts, *shape[axis + 1 :])

    def repeat(self: V, *sizes: Any, repeats: Sequence[int] | None = None) -> V:
        """Tiled so many times along each dimension. Unlike torch's, it copies nothing."""
        counts = list(map(operator.index, integers(sizes) if repeats is None else repeats))
        if len(counts) < self.ndim or min(counts, default=0) < 0:
            raise ShapeError(f"repeat: counts {tuple(counts)} do not suit shape {self._node.shape}")
        result = self._wrap(views.with_rank(self._node, len(counts)))
        for axis, count in enumerate(counts):
            if count != 1:
                copies = (*result.shape[:axis], count, *result.shape[axis:])
                result = result.unsqueeze(axis).expand(copies).flatten(axis, axis + 1)
        return result

    def tril(self: V, diagonal: int = 0) -> V:
        """Zeros above a diagonal of the last two dimensions."""
        return self._triangle("tril", "le", diagonal)

    def triu(self: V, diagonal: int = 0) -> V:
        """Zeros below a diagonal of the last two dimensions."""
        return self._triangle("triu", "ge", diagonal)

    def _triangle(self: V, operation: str, comparison: str, diagonal: int) -> V:
        if self.ndim < 2:
            raise ShapeError(f"{operation}: shape {self._node.shape} has fewer than two dimensions")
        rows, columns = (leaves.narrow_positions(size, axis, 2) for axis, size in enumerate(self.shape[-2:]))
        diagonal = min(max(operator.index(diagonal), -rows.numel), columns.numel)
        if diagonal:
            rows = elementwise.apply("add", rows, diagonal)
        kept = elementwise.apply(comparison, columns, rows)
        return self._wrap(elementwise.where(kept, self._node, leaves.constant(0, self.dtype)))

    # Index by tensor

    def gather(self: V, dim: int, index: Any) -> V:
        """As `torch.gather`: a negative index is out of range."""
        return self._wrap(gathers.gather(self._node, dim, node_of(index)))

    def take_along_dim(self: V, indices: Any, dim: int | None = None) -> V:
        """As `torch.take_along_dim`: the other dimensions broadcast."""
        return self._wrap(gathers.take_along_dim(self._node, node_of(indices), dim))

    def index_select(self: V, dim: int, index: Any) -> V:
        """As `torch.index_select`: a negative index is out of range."""
        source, index = self._node, node_of(index)
        gathers.require_integer("index_select", index, source)
        axis = axis_of("index_select", dim, source.shape)
        if len(index.shape) > 1:
            raise ShapeError(
                f"index_select: the index must be a vector, but is {index.shape} (input {source.shape})"
            )
        if source.shape:
            return self._wrap(gathers.by_indices(source, {axis: views.with_rank(index, 1)}, mode="strict"))
        if index.numel != 1:
            raise ShapeError(f"index_select: an input of shape () takes one index, but got {index.shape}")
        return self._wrap(gathers.gather(source, 0, index)).squeeze()
