"""LazyTensor, and the functions that make one. Its bases hold the operations, by kind."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from lazyops import _pickling
from lazyops._compat.numpy_inputs import taking_numpy_keywords
from lazyops._compat.torch_modes import untraced
from lazyops._errors import ShapeError
from lazyops._evaluation import inspection
from lazyops._evaluation.evaluate import evaluate
from lazyops._frontends.lazy_calls import attaching, repeating
from lazyops._frontends.lazy_calls.remembered import Remembered
from lazyops._frontends.methods import segments
from lazyops._graph import elementwise, leaves, reductions, shaping, walk
from lazyops._graph.expression import node_of, operand_of


class LazyTensor(Remembered):
    """A formula over tensors that is evaluated only by a reduction, a scan, `@` or `materialize()`.

    >>> a, b = torch.tensor([[0.0, 1.0]]), torch.tensor([[5.0, 3.0], [1.0, 2.0]])
    >>> (LazyTensor(a)[:, None, :] + LazyTensor(b)[None, :, :]).max(dim=2)
    tensor([[5., 3.]])

    Reductions, scans and `@` return a real `torch.Tensor`; with `lazy=True` they return a LazyTensor.
    Everything else is lazy. Shapes, dtypes and keywords are torch's, and `axis` and `keepdims` work too.

    `data` is a tensor or a NumPy array of any strides. It is read at each evaluation and never written to,
    so a formula follows in-place updates. NumPy's uint16 is read as int32, and uint32 and uint64 as int64.
    """

    __slots__ = ()

    def __init__(self, data: torch.Tensor | np.ndarray | LazyTensor) -> None:
        repeating.wrap(self, data)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return attaching.torch_function(cls, function, args, kwargs or {})

    def materialize(self) -> torch.Tensor:
        """Evaluate the formula into a new tensor."""
        return evaluate([self._node])[0]

    def __bool__(self) -> bool:
        raise TypeError(
            f"a LazyTensor of shape {self._node.shape} has no truth value; use where() or materialize()"
        )

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError(f"a LazyTensor of shape {self._node.shape} is not an array; call materialize() first")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        sources = [self._origin[0].source] if hasattr(self, "_origin") else []
        return _pickling.bottom_up(self, walk([self._node, *sources]))

    # Selections and replaced elements

    def masked_select(self, mask: Any) -> LazyTensor:
        """As `torch.masked_select`. The mask is read now."""
        return self._as_function(torch.masked_select, mask)

    def scatter(self, dim: int, index: Any, src: Any = None, *, value: Any = None) -> LazyTensor:
        """As `torch.scatter`, for a few indices in each row."""
        return self._as_function(torch.scatter, dim, index, value if src is None else src)

    def index_fill(self, dim: int, index: Any, value: Any) -> LazyTensor:
        """As `torch.index_fill`."""
        return self._as_function(torch.index_fill, dim, index, value)

    def index_put(  # type: ignore[override]
        self, indices: Sequence[Any], values: Any, accumulate: bool = False, *, lazy: bool = False
    ) -> Any:
        """As `torch.index_put`. It is lazy for one mask, or indices on the first one or two dimensions.

        With `accumulate` it is a reduction of the values, as `index_add` is.
        """
        if accumulate:
            return super().index_put(indices, values, True, lazy=lazy)
        return self._as_function(torch.index_put, tuple(indices), values)

    def masked_scatter(self, mask: Any, source: Any) -> LazyTensor:
        """As `torch.masked_scatter`. The mask is counted now."""
        return self._as_function(torch.masked_scatter, mask, source)

    def _as_function(self, function: Callable[..., Any], *args: Any) -> LazyTensor:
        def lazy(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(lazy, value))
            return LazyTensor(value) if isinstance(value, np.ndarray) else value

        result: LazyTensor = self.__torch_function__(function, (), (self, *lazy(args)))
        return result

    # Inspection

    def source(
        self,
        target: str = "triton",
        *,
        backward: bool = False,
        capability: int | None = None,
        nonzero: bool = False,
    ) -> str:
        """The generated module, for "triton", "c" or "torch". Its `run` function evaluates the formula.

        The keywords are those of `explain`. With `backward`, the modules of both passes follow one another.
        """
        request = inspection.Request(backward, target, capability)
        return request.source(request.sections([reductions.nonzero(self._node) if nonzero else self._node]))

    def signature(self) -> str:
        """A digest of the formula that ignores its data, its Python floats and the lengths of long axes."""
        return inspection.signature([self._node])

    def explain(
        self,
        *,
        backward: bool = False,
        target: str | None = None,
        capability: int | None = None,
        nonzero: bool = False,
    ) -> str:
        """Text that lists the backend, kernels, tiles and temporaries, and why a fast path is not taken.

        backward: True shows both passes, for the inputs that require a gradient, or else for all floats.
        target: "triton", "c" or "torch", in place of the current backend.
        capability: that of a GPU to schedule for, on any machine, such as 80 for an A100.
        nonzero: True describes `self.nonzero()`, which has no lazy form to ask.
        """
        request = inspection.Request(backward, target, capability)
        return request.explain(request.sections([reductions.nonzero(self._node) if nonzero else self._node]))

    def to_sympy(self) -> Any:
        """The formula for one element, as a sympy expression in the indices i, j, ..."""
        from lazyops._frontends.symbolic.writing import to_sympy

        return to_sympy(self._node)

    def _repr_latex_(self) -> str | None:
        from lazyops._frontends.symbolic.writing import to_latex

        return to_latex(self._node)

    def __repr__(self) -> str:
        return inspection.summary(self._node)


def _finish_methods() -> None:
    """Each with a `dim` takes NumPy's keywords. Errors and `help` show `LazyTensor.exp`, not a base."""
    for base in LazyTensor.__mro__[2:-1]:
        for name, member in vars(base).items():
            if not inspect.isfunction(member):
                continue
            if member.__name__ == "method":
                member.__name__, member.__doc__ = name, f"As `torch.Tensor.{name}`, but lazy."
            member.__qualname__ = f"LazyTensor.{member.__name__}"
            if not name.startswith("_") and "dim" in inspect.signature(member).parameters:
                setattr(base, name, taking_numpy_keywords(member))


_finish_methods()
attaching.to_methods(LazyTensor)
_remembered = attaching.to_function(LazyTensor)


@_remembered
def arange(n: int, *, dtype: torch.dtype = torch.int64, device: Any = None) -> LazyTensor:
    """The numbers 0 to n - 1, with no storage. Without a `device` they join that of the formula they enter.

    >>> (lazyops.arange(3)[:, None] <= lazyops.arange(3)).sum(dim=1)
    tensor([3, 2, 1])
    """
    if operator.index(n) < 0:
        raise ShapeError(f"arange: the length must not be negative, but is {n}")
    return LazyTensor._wrap(leaves.iota(operator.index(n))).to(dtype=dtype, device=device)


def block_mask(row_offsets: Any, column_offsets: Any = None, keep: Any = None) -> LazyTensor:
    """A matrix that is true on some blocks. Reductions skip the others, forward and backward.

    >>> same_cloud = lazyops.block_mask([0, 1, 3])
    >>> LazyTensor(torch.ones(3, 3)).where(same_cloud, 0).sum(dim=1)
    tensor([1., 2., 2.])

    Segment k of the rows is `row_offsets[k]:row_offsets[k + 1]`, and the columns' are by default the same.
    It meets segment k of the columns, as in a ragged batch, or else each l for which `keep[k, l]` is true.
    The arguments are read now, and the mask can be used any number of times.
    """
    given = row_offsets, column_offsets, keep
    # Copies, since a tracer reads them later.
    return _of_blocks(*(x.clone() if isinstance(x, torch.Tensor) else x for x in given))


@attaching.to_function(LazyTensor, can_repeat=False)
def _of_blocks(row_offsets: Any, column_offsets: Any, keep: Any) -> LazyTensor:
    return LazyTensor._wrap(segments.mask(row_offsets, column_offsets, keep))


@_remembered
def where(condition: Any, input: Any, other: Any) -> LazyTensor:
    """As `torch.where`, but lazy even if no argument is."""
    return LazyTensor._wrap(elementwise.where(*map(operand_of, (condition, input, other))))


@_remembered
@taking_numpy_keywords
def cat(tensors: Sequence[Any], dim: int = 0) -> LazyTensor:
    """As `torch.cat`, but lazy even if no argument is."""
    return LazyTensor._wrap(shaping.cat([node_of(each) for each in tensors], dim))


@_remembered
@taking_numpy_keywords
def stack(tensors: Sequence[Any], dim: int = 0) -> LazyTensor:
    """As `torch.stack`, but lazy even if no argument is."""
    return LazyTensor._wrap(shaping.stack([node_of(each) for each in tensors], dim))


@untraced
def from_sympy(expr: Any, /, **tensors: Any) -> LazyTensor:
    """A sympy formula as a LazyTensor. Each symbol takes the tensor or number that is passed under its name.

    >>> x, s = sympy.symbols("x s")
    >>> lazyops.from_sympy(sympy.exp(-x / s), x=torch.zeros(3), s=2.0).sum()
    tensor(3.)
    """
    from lazyops._frontends.symbolic.reading import from_sympy as read

    return LazyTensor._wrap(read(expr, {name: operand_of(value) for name, value in tensors.items()}))
