"""Operations along the vector axis: norms, pieces of vectors and small tensor algebra."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from lazyops._graph import MAX_RANK, Node, leaves, reductions, shaping, views
from lazyops._graph.elementwise import apply, cast, square
from lazyops.keops._operations.definition import (
    Operation,
    components,
    joined,
    repeated,
    require,
    reshaped,
    zeros,
)
from lazyops.keops._operations.elementwise import inverse_root, rounded

Sizes = Sequence[int]


def along_vector(name: str, x: Node) -> Node:
    axis = len(x.shape) - 1
    if name.startswith("arg"):
        return cast(views.unsqueeze(reductions.reduce(name, x, axis, torch.int64), axis), x.dtype)
    return x if x.shape[axis] == 1 else views.unsqueeze(reductions.reduce(name, x, axis, x.dtype), axis)


def dot(a: Node, b: Node) -> Node:
    return along_vector("sum", apply("mul", a, b))


def _squared_norm(x: Node) -> Node:
    return along_vector("sum", square(x))


def _weighted_squared_norm(weights: Node, x: Node) -> Node:
    if weights.shape[-1] == 1:
        return apply("mul", weights, _squared_norm(x))
    if weights.shape[-1] == x.shape[-1]:
        return dot(weights, square(x))
    require(
        weights.shape[-1] == x.shape[-1] ** 2, "weights of dimension 1, D or D² for vectors of dimension D"
    )
    return dot(x, _matrix_times_vector(weights, x))


def _piece(x: Node, start: int, dim: int = 1) -> Node:
    require(0 <= start < start + dim <= x.shape[-1], "a piece that lies inside the vector")
    return components(x, start, start + dim)


def _padded(x: Node, start: int, dim: int) -> Node:
    after = dim - start - x.shape[-1]
    require(min(start, after) >= 0, "a piece that lies inside the result")
    return joined(*(piece for piece in (zeros(x, start), x, zeros(x, after)) if piece.shape[-1]))


def _one_hot(x: Node, dim: int) -> Node:
    positions = cast(leaves.positions(dim, len(x.shape) - 1, len(x.shape)), x.dtype)
    return cast(apply("eq", rounded(x), positions), x.dtype)


def _tensor_dot(
    a: Node, b: Node, sizes_a: Sizes, sizes_b: Sizes, summed_a: Sizes, summed_b: Sizes, order: Sizes = ()
) -> Node:
    """The k-th axis that is not summed becomes axis `order[k]` of the result."""
    sides = (a, sizes_a, summed_a), (b, sizes_b, summed_b)
    for x, sizes, summed in sides:
        is_factoring = math.prod(sizes) == x.shape[-1] and min(sizes, default=1) > 0
        require(is_factoring, "sizes that multiply to the dimension")
        require(len(set(summed) & set(range(len(sizes)))) == len(summed), "distinct axes to contract")
    require(
        [sizes_a[k] for k in summed_a] == [sizes_b[k] for k in summed_b], "contracted axes of equal sizes"
    )
    outer, kept = len(a.shape) - 1, len(sizes_a) + len(sizes_b) - 2 * len(summed_a)
    destinations, rank = iter(order or range(kept)), kept + len(summed_a)
    require(not order or sorted(order) == list(range(kept)), "a permutation of the result's axes")
    require(rank <= MAX_RANK, f"at most {MAX_RANK} axes in all")
    factors = []
    for x, sizes, summed in sides:
        places = [kept + summed.index(k) if k in summed else next(destinations) for k in range(len(sizes))]
        axes = [*range(outer), *(outer + k for k in places)]
        factors.append(views.place(reshaped(x, *sizes), axes, outer + rank))
    result = reductions.total(apply("mul", *factors), range(outer + kept, outer + rank))
    return shaping.reshape(result, (*result.shape[:outer], math.prod(result.shape[outer:])))


def _kronecker(a: Node, b: Node, sizes_a: Sizes, sizes_b: Sizes) -> Node:
    require(len(sizes_a) == len(sizes_b), "two lists of sizes of the same length")
    rank = 2 * len(sizes_a)
    return _tensor_dot(a, b, sizes_a, sizes_b, (), (), (*range(0, rank, 2), *range(1, rank, 2)))


def _other_side(matrix: Node, vector: Node) -> int:
    require(
        matrix.shape[-1] % vector.shape[-1] == 0, "a matrix whose dimension is a multiple of the vector's"
    )
    return matrix.shape[-1] // vector.shape[-1]


def _matrix_times_vector(matrix: Node, vector: Node) -> Node:
    columns = vector.shape[-1]
    return _tensor_dot(matrix, vector, (_other_side(matrix, vector), columns), (columns,), (1,), (0,))


def _vector_times_matrix(vector: Node, matrix: Node) -> Node:
    rows = vector.shape[-1]
    return _tensor_dot(vector, matrix, (rows,), (rows, _other_side(matrix, vector)), (0,), (0,))


def _outer(op: str, a: Node, b: Node) -> Node:
    table = apply(op, views.unsqueeze(a, -1), views.unsqueeze(b, -2))
    return reshaped(table, a.shape[-1] * b.shape[-1], merging=2)


_REDUCTIONS = ("Sum", "Min", "Max", "ArgMin", "ArgMax")
_WEIGHTED_NORM = Operation("af", _weighted_squared_norm)

OPERATIONS = {
    **{name: Operation("f", functools.partial(along_vector, name.lower())) for name in _REDUCTIONS},
    "Scalprod": Operation("ff", dot),
    "SqNorm2": Operation("f", _squared_norm),
    "Norm2": Operation("f", lambda x: apply("norm_root", _squared_norm(x))),
    "Normalize": Operation("f", lambda x: apply("mul", inverse_root(_squared_norm(x)), x)),
    "SqDist": Operation("ff", lambda a, b: _squared_norm(apply("sub", a, b))),
    **dict.fromkeys(("WeightedSqNorm", "SqNormIso", "SqNormDiag", "SymSqNorm"), _WEIGHTED_NORM),
    "WeightedSqDist": Operation("aff", lambda s, a, b: _weighted_squared_norm(s, apply("sub", a, b))),
    "Elem": Operation("fi", _piece),
    "Extract": Operation("fii", _piece),
    "ElemT": Operation("sdi", lambda x, dim, k: _padded(x, k, dim)),
    "ExtractT": Operation("fii", _padded),
    "SumT": Operation("sd", repeated),
    "OneHot": Operation("sd", _one_hot),
    "Concat": Operation("aa", joined),
    "MatVecMult": Operation("aa", _matrix_times_vector),
    "VecMatMult": Operation("aa", _vector_times_matrix),
    "TensorProd": Operation("aa", lambda a, b: _outer("mul", a, b)),
    "DifferenceMatrix": Operation("aa", lambda a, b: _outer("sub", a, b)),
    "TensorDot": Operation("aalllll", _tensor_dot, ((),)),
    "Kron": Operation("aall", _kronecker),
}
