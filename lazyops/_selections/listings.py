"""The positions of a mask's true flags, in row-major order, of which only the count is known so far."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from lazyops import _options
from lazyops._codegen.runtime import readable_bytes
from lazyops._codegen.vocabulary import ceil_div
from lazyops._compat import torch_internals
from lazyops._errors import LargeResultWarning, users_line
from lazyops._evaluation.evaluate import evaluate, evaluate_flat
from lazyops._evaluation.strips.planning import workspace_of
from lazyops._graph import CPU, FlatGraph, Node, flatten, leaves, reductions, shaping, views
from lazyops._graph.elementwise import apply, cast, where

POSITION_BYTES = 8
MAX_KNOWN_MASKS = 256
MAX_RANGE, _BASE = 2**20, 2**10


@dataclass(frozen=True)
class Limits:
    # The positions in a mask of so few flags are always listed.
    small_mask: int = 2**14
    # So are those of this share of the flags, if they take at most a quarter of the workspace.
    sparse_share: float = 1 / 4
    # And those of this share, if they are so few for each row that they are not pairwise.
    neighbours_share: float = 1 / 32
    neighbours: int = 256


def limits() -> Limits:
    return _options.current.get().overrides.of(Limits)


def workspace_bytes(device: torch.device) -> int:
    return workspace_of(_options.Setting.of(device, "torch"))


class Listing:
    def __init__(self, flags: Node, count: int, device: torch.device) -> None:
        # As a mask may stay on the CPU, wherever the source is.
        self.flags = views.on_device(flags, None) if flags.device == CPU else flags
        self.count, self.device = count, device
        self._line, self._has_warned = users_line(), False
        # Another backend might round otherwise, and so find another count.
        self.options = _options.current.get()
        self._columns: Sequence[Node] = ()
        self._even: dict[Hashable, bool] = {}

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        as_counted = _options.changed(**self.options._asdict())
        with torch_internals.without_torch_functions(), as_counted, torch.no_grad():
            yield

    @property
    def position_bytes(self) -> int:
        return self.count * len(self.flags.shape) * POSITION_BYTES

    def columns(self, given_elements: int) -> Sequence[Node]:
        """For each axis, the coordinates. `given_elements` is the size of the formula's largest tensor."""
        if not self._columns:
            if given_elements * 4 < self.count:
                self.warn_if_large(self.position_bytes)
            with self._evaluating():
                (found,) = evaluate([reductions.nonzero(views.on_device(self.flags, self.device))])
                if len(found) != self.count:
                    raise RuntimeError(
                        f"a mask of shape {self.flags.shape} had {self.count:,} true elements when it was "
                        f"used as a subscript, and now has {len(found):,}. Build the expression again."
                    )
                self._columns = [leaves.from_tensor(column) for column in found.unbind(1)]
        return self._columns

    def read(self, axis: int) -> Tensor:
        with self._evaluating():
            return evaluate([views.on_device(self.columns(0)[axis], self.device)])[0]

    def warn_if_large(self, stored_bytes: int) -> None:
        if stored_bytes > workspace_bytes(self.device) and not self._has_warned:
            self._has_warned = True
            message = (
                f"this selection of {self.count:,} elements from shape {self.flags.shape} is stored, in "
                f"{readable_bytes(stored_bytes)} or more, as more is done with it than to map, reshape and "
                "reduce it. To store nothing, keep the shape, and mask with where()."
            )
            warnings.warn_explicit(message, LargeResultWarning, *self._line)

    def has_even_rows(self, flags: Node, depth: int) -> bool:
        """Whether all rows have as many true flags. The first `depth` axes number the rows."""
        counts = reductions.total(flags, range(depth, len(flags.shape)))
        extremes = (reductions.nested(name, counts, range(depth), counts.dtype) for name in ("min", "max"))
        is_even = views.on_device(apply("eq", *extremes), self.device)
        flat, inputs, scalars = flatten([is_even])
        if (key := (flat, *inputs, *scalars)) not in self._even:
            with self._evaluating():
                found = evaluate([is_even])[0] if inputs else from_numbers(flat, tuple(scalars), self.device)
                self._even[key] = bool(found)
        return self._even[key]


@functools.lru_cache(maxsize=MAX_KNOWN_MASKS)
def from_numbers(flat: FlatGraph, scalars: tuple[float, ...], device: torch.device) -> int:
    """An integer that depends on no data, and so is the same at every call."""
    result: Tensor = evaluate_flat(flat, [], scalars, device)[0]
    return int(result)


class Regular(Listing):
    """Its positions have a closed form, and are never stored."""

    # Equal for equal masks.
    key: Hashable

    @property
    def position_bytes(self) -> int:
        return 0

    def columns(self, given_elements: int) -> Sequence[Node]:
        if self.count <= MAX_RANGE:
            return self.located(leaves.iota(self.count))
        # The compiler takes a range for data, and would store as many pairs, but not one that merges axes.
        high, low = leaves.positions(ceil_div(self.count, _BASE), 0, 2), leaves.iota(_BASE)
        every = shaping.flatten(apply("add", apply("mul", high, leaves.constant(_BASE, torch.int64)), low))
        return self.located(views.narrow(every, 0, 0, self.count))

    def ranks(self) -> Node:
        """For each element, how many come before it."""
        raise NotImplementedError

    def located(self, position: Node) -> Sequence[Node]:
        """The row and the column of the element at each position."""
        raise NotImplementedError


class OffDiagonal(Regular):
    def __init__(self, size: int, device: torch.device) -> None:
        flags = apply("ne", *(leaves.narrow_positions(size, axis, 2) for axis in (0, 1)))
        super().__init__(flags, size * (size - 1), device)
        self.key = size

    def ranks(self) -> Node:
        i, j = (leaves.positions(size, axis, 2) for axis, size in enumerate(self.flags.shape))
        column = apply("sub", j, cast(apply("gt", j, i), torch.int64))
        return apply("add", apply("mul", i, leaves.size(self.flags.shape[0] - 1)), column)

    def located(self, position: Node) -> Sequence[Node]:
        i, k = (apply(op, position, leaves.size(self.flags.shape[0] - 1)) for op in ("quotient", "fmod"))
        return i, apply("add", k, cast(apply("ge", k, i), torch.int64))


class Triangle(Regular):
    """The positions of `tril_indices` or `triu_indices`. An upper triangle is a lower one, read backwards."""

    def __init__(self, rows: int, columns: int, offset: int, is_upper: bool, device: torch.device) -> None:
        offset = min(max(offset, -rows), columns)
        i, j = leaves.narrow_positions(rows, 0, 2), leaves.narrow_positions(columns, 1, 2)
        flags = apply("ge" if is_upper else "le", j, apply("add", i, offset) if offset else i)
        lower = columns - rows - offset if is_upper else offset
        # After the empty rows come some that grow by one from the first length, and then the full ones.
        self._empty = min(max(-lower, 0), rows)
        self._first = min(max(lower + 1, 1), columns)
        self._growing = min(columns - self._first, rows - self._empty)
        self._in_growing = self._growing * self._first + math.comb(self._growing, 2)
        self._is_upper, self.key = is_upper, (rows, columns, offset, is_upper)
        super().__init__(flags, self._in_growing + (rows - self._empty - self._growing) * columns, device)

    def _mirrored(self, position: Node, length: int) -> Node:
        return apply("sub", length - 1, position) if self._is_upper else position

    def _before(self, row: Node) -> Node:
        """The elements before a row, which is counted from the first that is not empty."""
        grown = apply("minimum", row, self._growing)
        twice = apply("mul", grown, apply("add", grown, 2 * self._first - 1))
        in_full = apply("mul", apply("sub", row, grown), self.flags.shape[1])
        return apply("add", apply("bitwise_right_shift", twice, leaves.constant(1, torch.int64)), in_full)

    def ranks(self) -> Node:
        i, j = (self._mirrored(leaves.positions(n, axis, 2), n) for axis, n in enumerate(self.flags.shape))
        return self._mirrored(apply("add", self._before(apply("sub", i, self._empty)), j), self.count)

    def located(self, position: Node) -> Sequence[Node]:
        (rows, columns), slope = self.flags.shape, 2.0 * self._first - 1
        k = self._mirrored(position, self.count)
        # The root of `_before(row) == k`, in a form that does not cancel. Its rounding may cost one row.
        wide = apply("mul", cast(k, torch.float64), 4.0)
        root = apply("add", apply("sqrt", apply("add", apply("add", wide, wide), slope**2)), slope)
        guess = cast(apply("add", apply("div", wide, root), 0.5), torch.int64)
        row = apply("sub", guess, cast(apply("gt", self._before(guess), k), torch.int64))
        if self._in_growing < self.count:
            full = apply("add", apply("quotient", apply("sub", k, self._in_growing), columns), self._growing)
            row = where(apply("lt", k, self._in_growing), row, full)
        column = apply("sub", k, self._before(row))
        return self._mirrored(apply("add", row, self._empty), rows), self._mirrored(column, columns)
