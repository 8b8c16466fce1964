"""What a KeOps LazyTensor holds, how it wraps data, and how operations join several."""

from __future__ import annotations

import functools
import numbers
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from lazyops import _pickling
from lazyops._errors import ShapeError
from lazyops._graph import Shape
from lazyops._graph.shapes import broadcast
from lazyops.keops import _terms
from lazyops.keops._arrays import PARTS_OF_COMPLEX, Arrays, dtype_name
from lazyops.keops._lazy_tensor import complex_rules
from lazyops.keops._operations import term
from lazyops.keops._ranges import swap_axes
from lazyops.keops._terms import COLUMN, PARAMETER, ROW, Source, Term, Variable

# A LazyTensor of the class of the method's own, or of its complex twin.
Lazy = Any

_COMPLEX_OF_PARTS = {part: whole for whole, part in PARTS_OF_COMPLEX.items()}


class Extent(NamedTuple):
    """What the data in a formula have settled. None is still open."""

    batch: Shape = ()
    rows: int | None = None
    columns: int | None = None
    dtype: str | None = None


_OPEN = Extent()


def _is_complex(data: Any) -> bool:
    if isinstance(data, torch.Tensor):
        return data.is_complex()
    if isinstance(data, list):
        return any(map(_is_complex, data))
    return data.dtype.kind == "c" if isinstance(data, np.ndarray | np.generic) else isinstance(data, complex)


def _wrapped_array(array: Any, axis: Any) -> tuple[Term, Extent]:
    shape, dtype = tuple(array.shape), dtype_name(array)
    batch: Shape = ()
    if len(shape) >= 3:
        if axis is not None:
            raise ValueError(
                f"axis is only for 2-D arrays. In shape {shape}, the axes of size 1 tell i from j."
            )
        batch, (rows, columns) = shape[:-3], shape[-3:-1]
        if rows != 1 and columns != 1:
            raise ShapeError(
                f"a variable has shape (..., M, 1, D), (..., 1, N, D) or (..., 1, 1, D), not {shape}"
            )
        axis, length = ROW if rows != 1 else COLUMN if columns != 1 else PARAMETER, rows * columns
    elif len(shape) == 2:
        if axis not in (ROW, COLUMN) and (axis, shape[0]) != (PARAMETER, 1):
            raise ValueError(f"an array of shape {shape} needs axis=0, to be indexed by i, or axis=1, by j")
        length = shape[0]
    elif axis in (None, PARAMETER):
        axis, length = PARAMETER, 1
    else:
        raise ValueError(f"an array of shape {shape} is a parameter, and cannot have axis={axis}")
    dim = (shape[-1] if shape else 1) * (2 if dtype in PARTS_OF_COMPLEX else 1)
    if not dim:
        raise ShapeError(f"the vectors of a variable cannot be empty, as they are in shape {shape}")
    extent = Extent(
        batch,
        length if axis == ROW else None,
        length if axis == COLUMN else None,
        PARTS_OF_COMPLEX.get(dtype, dtype),
    )
    return _terms.variable(Source(array, batch, length), dim, axis), extent


def _wrapped_constant(value: Any) -> Term | None:
    if type(value) in (int, float):
        return _terms.number(value)
    if isinstance(value, numbers.Real | np.bool_):
        return _terms.number(int(value) if isinstance(value, numbers.Integral) else float(value))
    entries = value if isinstance(value, list) else [value]
    if not entries or not all(isinstance(each, numbers.Complex) for each in entries):
        return None
    if _is_complex(entries):
        entries = [part for each in entries for part in (each.real, each.imag)]
    return _terms.variable(Source([float(each) for each in entries]), len(entries), PARAMETER)


def _symbol(description: tuple[Any, ...], axis: int | None) -> Term:
    if len(description) != 3 or not all(isinstance(each, numbers.Integral) for each in description):
        raise ValueError(
            f"a symbolic variable is three integers (index, dimension, category), not {description}"
        )
    index, dim, category = map(int, description)
    if index < 0 or dim < 1 or category not in (ROW, COLUMN, PARAMETER) or axis not in (None, category):
        raise ValueError(
            f"a symbolic variable needs an index from 0, a positive dimension and a category 0, 1 or 2 "
            f"that equals its axis, but got {description} and axis={axis}"
        )
    return _terms.variable(index, dim, category)


class Base:
    _arrays: ClassVar[Arrays]
    # The library's real and complex class.
    _classes: ClassVar[tuple[type[Base], type[Base]]]
    is_complex: ClassVar[bool] = False
    # Makes NumPy hand `array * lazy` over to us.
    __array_ufunc__ = None

    # Both pass on to every result, and are the defaults of its reductions.
    ranges: Any = None
    backend: str | None = None

    _term: Term
    _extent: Extent = _OPEN
    # A reduction that waits for its call, and the axis that it runs along.
    _pending: functools.partial[Any] | None = None
    _pending_axis: int | None = None

    def __new__(cls, x: Any = None, axis: int | None = None, is_complex: bool = False) -> Lazy:
        becomes_complex = not cls.is_complex and (is_complex or _is_complex(x))
        return object.__new__(cls._classes[True] if becomes_complex else cls)

    def __init__(self, x: Any = None, axis: int | None = None, is_complex: bool = False) -> None:
        if isinstance(x, self._arrays.array_type):
            self._term, self._extent = _wrapped_array(x, axis)
        elif isinstance(x, tuple):
            self._term = _symbol(x, axis)
        elif (constant := _wrapped_constant(x)) is not None:
            if axis not in (None, PARAMETER):
                raise ValueError(f"numbers are parameters, and cannot have axis={axis}")
            self._term = constant
        else:
            self._arrays.require(x, "a variable that is not a number, a list of numbers or a tuple")
        if self.is_complex and not (self._term.dim % 2 == 0 if isinstance(x, tuple) else _is_complex(x)):
            raise TypeError("a complex LazyTensor needs complex data. Use real2complex() on a real one.")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _pickling.bottom_up(self, _terms.walk([self._term]))

    def _lazy(self, other: Any) -> Base:
        if not isinstance(other, Base):
            return self._classes[False](other)
        if other._arrays is not self._arrays:
            raise TypeError("a LazyTensor of keops.torch cannot be combined with one of keops.numpy")
        return other

    def _derived(self, result: Term, is_complex: bool, *others: Base) -> Lazy:
        """A LazyTensor for a term that is made of this one's and the others'."""
        new = object.__new__(self._classes[is_complex])
        new._term, new._extent = result, self._extent
        for each in (self, *others):
            if each._pending is not None:
                raise ValueError(
                    "this LazyTensor is a reduction. Call it, and work on the array that it returns."
                )
            if each._extent is not new._extent and each._extent is not _OPEN:
                new._extent = _joined(new._extent, each._extent)
            if each.ranges is not None:
                if new.ranges is not None and not _are_same_ranges(new.ranges, each.ranges):
                    raise ValueError("the operands have different ranges")
                new.ranges = each.ranges
            if each.backend is not None:
                if new.backend not in (None, each.backend):
                    raise ValueError(
                        f"the operands have different backends, {new.backend} and {each.backend}"
                    )
                new.backend = each.backend
        return new

    def _apply(self, name: str, *operands: Any, parameters: tuple[Any, ...] = ()) -> Lazy:
        """An operation of the table. Operands that are not LazyTensors are wrapped."""
        first, *others = lazy = [self._lazy(operand) for operand in operands]
        terms, are_complex = [each._term for each in lazy], [each.is_complex for each in lazy]
        if True in are_complex:
            return first._derived(*complex_rules.applied(name, terms, are_complex, parameters), *others)
        return first._derived(term(name, *terms, *parameters), name in complex_rules.MAKING_COMPLEX, *others)

    def t(self) -> Lazy:
        """With i and j exchanged."""
        new = self._derived(_terms.transposed(self._term), self.is_complex)
        new._extent = self._extent._replace(rows=self.nj, columns=self.ni)
        new.ranges = swap_axes(self.ranges)
        return new

    T = property(t, doc="The same as `t()`.")

    @property
    def ndim(self) -> int:
        """The dimension of the vectors, in real numbers. `dim()` is the number of axes."""
        return self._term.dim

    @property
    def ni(self) -> int | None:
        """The length along i, or None if no variable has settled it."""
        return self._extent.rows

    @property
    def nj(self) -> int | None:
        """The length along j, or None if no variable has settled it."""
        return self._extent.columns

    @property
    def batchdims(self) -> Shape | None:
        """The sizes of the batch axes, or None if there are none."""
        return self._extent.batch or None

    @property
    def nbatchdims(self) -> int:
        """The number of batch axes."""
        return len(self._extent.batch)

    @property
    def axis(self) -> int | None:
        """A variable's category, or the axis of a reduction."""
        if self._pending is not None or self._term.operands:
            return self._pending_axis
        return self._term.parameters.category if self._term.name == "Var" else PARAMETER

    @property
    def _shape(self) -> Shape:
        return (*_sizes(self._extent), self._term.dim)

    @property
    def shape(self) -> Shape:
        """(..., M, N, D), or (..., M, N) for scalars."""
        dim = self._term.dim // (1 + self.is_complex)
        return _sizes(self._extent) if dim == 1 else (*_sizes(self._extent), dim)

    def dim(self) -> int:
        """The number of axes: those of the batch, i, j and the vector."""
        return self.nbatchdims + 3

    @property
    def _dtype(self) -> str | None:
        return self._extent.dtype

    @property
    def dtype(self) -> str | None:
        """The name of the data's dtype, such as "float32", or None if there is no array yet."""
        return _COMPLEX_OF_PARTS.get(self._dtype or "") if self.is_complex else self._dtype

    def _flattened(self) -> tuple[_terms.FlatTerms, list[Variable]]:
        return _terms.flatten([self._term])

    @property
    def formula(self) -> str:
        """The formula as text, in the syntax of `Genred`."""
        formula, variables = self._flattened()
        return _terms.spelled(formula, _terms.variable_names(variables))

    @property
    def variables(self) -> tuple[Any, ...]:
        """The data, in the order of their numbers in `formula`."""
        found = self._flattened()[1]
        return tuple(_as_argument(each) for each in found if isinstance(each.origin, Source))

    @property
    def symbolic_variables(self) -> tuple[tuple[int, ...], ...]:
        """The (index, dimension, category) of each variable whose data come with the call."""
        found = _terms.flatten([self._term])[1]
        return tuple((origin, dim, category) for origin, dim, category in found if isinstance(origin, int))

    def __repr__(self) -> str:
        lines = ["KeOps LazyTensor", f"formula: {self.formula}"]
        if symbols := self.symbolic_variables:
            lines.append(f"symbolic variables: {', '.join(f'Var{symbol}' for symbol in symbols)}")
        lines.append(f"shape: {self.shape}")
        if self._pending is not None:
            lines.append(f"reduction: over {'ij'[self._pending_axis or 0]}, when called")
        return "\n    ".join(lines)


def _as_argument(variable: Variable) -> Any:
    source = variable.source
    if isinstance(source.data, float | list):
        return source.data
    rows = () if variable.category == PARAMETER else (source.length,)
    data = source.data
    if _is_complex(data):  # `Genred` takes pairs of real numbers
        data = (torch if isinstance(data, torch.Tensor) else np).stack([data.real, data.imag], -1)
    return data.reshape(*source.batch, *rows, -1 if source.length else variable.dim)


def _sizes(extent: Extent) -> Shape:
    batch, rows, columns, _ = extent
    return (*batch, 1 if rows is None else rows, 1 if columns is None else columns)


def _joined(a: Extent, b: Extent) -> Extent:
    if a == b or a is _OPEN:
        return b
    for index, ours, theirs in (("i", a.rows, b.rows), ("j", a.columns, b.columns)):
        if ours is not None and theirs is not None and ours != theirs:
            raise ShapeError(f"shapes {_sizes(a)} and {_sizes(b)} have different lengths along {index}")
    if a.dtype and b.dtype and a.dtype != b.dtype:
        raise ValueError(f"operands need one dtype, but are {a.dtype} {_sizes(a)} and {b.dtype} {_sizes(b)}")
    return Extent(
        broadcast("batch dimensions", (a.batch, b.batch)),
        b.rows if a.rows is None else a.rows,
        b.columns if a.columns is None else a.columns,
        a.dtype or b.dtype,
    )


def _are_same_ranges(ours: Any, theirs: Any) -> bool:
    return len(ours) == len(theirs) and all(
        a is b or (a.shape == b.shape and bool((a == b).all())) for a, b in zip(ours, theirs, strict=True)
    )
