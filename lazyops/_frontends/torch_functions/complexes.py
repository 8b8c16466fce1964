"""torch's functions of complex numbers, and which of the other functions take them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from lazyops._errors import ShapeError
from lazyops._frontends.torch_functions.general import Lazy
from lazyops._graph import Node
from lazyops._graph.complexes import operations
from lazyops._graph.expression import Expression, node_of

# These are spelled in a way that holds for complex numbers, or that refuses them by itself. A spelling that
# is not listed may be right for real numbers alone, as x * x is for a squared size.
_ALSO_OF_COMPLEX = frozenset({
    "torch.where", "cat", "concat", "concatenate", "stack", "split", "chunk", "repeat_interleave", "roll",
    "broadcast_tensors", "meshgrid", "ravel", "rsub", "var_mean", "std_mean", "norm", "linalg_norm",
    "linalg_vector_norm", "dist", "outer", "ger", "einsum", "mm", "bmm", "mv", "dot", "addmm", "baddbmm",
    "addmv", "inner", "linalg_vecdot", "__matmul__", "__rmatmul__", "nn.linear", "nn.normalize", "nn.pad",
    "complex", "polar", "view_as_real", "view_as_complex", "vdot", "masked_select", "index_put",
})  # fmt: skip


def is_refused(name: str, arguments: Iterable[Any]) -> bool:
    """For the name of a spelling."""
    return name not in _ALSO_OF_COMPLEX and has_complex(arguments)


def has_complex(arguments: Iterable[Any]) -> bool:
    return any(x.dtype.is_complex if isinstance(x, Expression) else type(x) is complex for x in arguments)


def _of_tensors(build: Callable[..., Node]) -> Callable[..., Lazy]:
    def function(*args: Lazy, **kwargs: Lazy) -> Lazy:
        node = build(*map(node_of, args), **{key: node_of(value) for key, value in kwargs.items()})
        return next(x for x in (*args, *kwargs.values()) if isinstance(x, Expression))._wrap(node)

    return function


def _vdot(a: Lazy, other: Lazy) -> Lazy:
    if (a.ndim, other.ndim) != (1, 1):
        raise ShapeError(
            f"vdot: it needs two vectors, but got shapes {tuple(a.shape)} and {tuple(other.shape)}"
        )
    return a.conj().matmul(other, lazy=True)


LAZY: dict[str, Callable[..., Any]] = {
    "complex": _of_tensors(operations.from_parts),
    "polar": _of_tensors(operations.polar),
    "view_as_real": _of_tensors(operations.view_as_real),
    "view_as_complex": _of_tensors(operations.view_as_complex),
}
REDUCING: dict[str, Callable[..., Any]] = {"vdot": _vdot}
