"""Operations along the vector axis: norms, pieces of vectors and small tensor algebra."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from lazyops._graph import Node, leaves, reductions, shaping, views
from lazyops._graph.elementwise import apply, cast, square
from lazyops.keops._operations.definition import (
    Operation,
    common,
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
    return dot(x, _matrix_times_vector(weights, x))


def _padded(x: Node, start: int, dim: int) -> Node:
    after = dim - start - x.shape[-1]
    return joined(*(piece for piece in (zeros(x, start), x, zeros(x, after)) if piece.shape[-1]))


def _one_hot(x: Node, dim: int) -> Node:
    positions = cast(leaves.positions(dim, len(x.shape) - 1, len(x.shape)), x.dtype)
    return cast(apply("eq", rounded(x), positions), x.dtype)


def _tensor_dot(
    a: Node, b: Node, sizes_a: Sizes, sizes_b: Sizes, summed_a: Sizes, summed_b: Sizes, order: Sizes = ()
) -> Node:
    """The k-th axis that is not summed becomes axis `order[k]` of the result."""
    outer, kept = len(a.shape) - 1, len(sizes_a) + len(sizes_b) - 2 * len(summed_a)
    destinations, rank = iter(order or range(kept)), kept + len(summed_a)
    factors = []
    for x, sizes, summed in ((a, sizes_a, summed_a), (b, sizes_b, summed_b)):
        places = [kept + summed.index(k) if k in summed else next(destinations) for k in range(len(sizes))]
        axes = [*range(outer), *(outer + k for k in places)]
        factors.append(views.place(reshaped(x, *sizes), axes, outer + rank))
    result = reductions.total(apply("mul", *factors), range(outer + kept, outer + rank))
    return shaping.reshape(result, (*result.shape[:outer], math.prod(result.shape[outer:])))


def _kronecker(a: Node, b: Node, sizes_a: Sizes, sizes_b: Sizes) -> Node:
    rank = 2 * len(sizes_a)
    return _tensor_dot(a, b, sizes_a, sizes_b, (), (), (*range(0, rank, 2), *range(1, rank, 2)))


def _matrix_times_vector(matrix: Node, vector: Node) -> Node:
    columns = vector.shape[-1]
    return _tensor_dot(matrix, vector, (matrix.shape[-1] // columns, columns), (columns,), (1,), (0,))


def _vector_times_matrix(vector: Node, matrix: Node) -> Node:
    rows = vector.shape[-1]
    return _tensor_dot(vector, matrix, (rows,), (rows, matrix.shape[-1] // rows), (0,), (0,))


def _outer(op: str, a: Node, b: Node) -> Node:
    table = apply(op, views.unsqueeze(a, -1), views.unsqueeze(b, -2))
    return reshaped(table, a.shape[-1] * b.shape[-1], merging=2)


def _scalar(*dims: int) -> int:
    common(*dims)
    return 1


def _dimension_of_weighted(weights: int, *dims: int) -> int:
    dim = common(*dims)
    require(weights in (1, dim, dim**2), "weights of dimension 1, D or D² for vectors of dimension D")
    return 1


def _dimension_of_piece(dim: int, start: int, length: int = 1) -> int:
    require(0 <= start < start + length <= dim, "a piece that lies inside the vector")
    return length


def _dimension_of_padded(dim: int, start: int, length: int) -> int:
    require(0 <= start <= length - dim, "a piece that lies inside the result")
    return length


def _dimension_from_scalar(dim: int, length: int, position: int = 0) -> int:
    require(dim == 1, "a formula of dimension 1")
    require(length > 0, "a positive dimension")
    return _dimension_of_padded(dim, position, length)


def _dimension_of_matrix_product(matrix: int, vector: int) -> int:
    require(matrix % vector == 0, "a matrix whose dimension is a multiple of the vector's")
    return matrix // vector


def _dimension_of_tensor_dot(
    a: int, b: int, sizes_a: Sizes, sizes_b: Sizes, summed_a: Sizes, summed_b: Sizes, order: Sizes = ()
) -> int:
    for dim, sizes, summed in ((a, sizes_a, summed_a), (b, sizes_b, summed_b)):
        require(math.prod(sizes) == dim and min(sizes, default=1) > 0, "sizes that multiply to the dimension")
        require(len(set(summed) & set(range(len(sizes)))) == len(summed), "distinct axes to contract")
    contracted = [sizes_a[k] for k in summed_a]
    require(contracted == [sizes_b[k] for k in summed_b], "contracted axes of equal sizes")
    kept = len(sizes_a) + len(sizes_b) - 2 * len(contracted)
    require(not order or sorted(order) == list(range(kept)), "a permutation of the result's axes")
    return a * b // math.prod(contracted) ** 2


def _dimension_of_kronecker(a: int, b: int, sizes_a: Sizes, sizes_b: Sizes) -> int:
    require(len(sizes_a) == len(sizes_b), "two lists of sizes of the same length")
    return _dimension_of_tensor_dot(a, b, sizes_a, sizes_b, (), ())


_REDUCTIONS = ("Sum", "Min", "Max", "ArgMin", "ArgMax")
_WEIGHTED_NORM = Operation("ff", _dimension_of_weighted, _weighted_squared_norm)

OPERATIONS = {
    **{name: Operation("f", _scalar, functools.partial(along_vector, name.lower())) for name in _REDUCTIONS},
    "Scalprod": Operation("ff", _scalar, dot),
    "SqNorm2": Operation("f", _scalar, _squared_norm),
    "Norm2": Operation("f", _scalar, lambda x: apply("norm_root", _squared_norm(x))),
    "Normalize": Operation("f", common, lambda x: apply("mul", inverse_root(_squared_norm(x)), x)),
    "SqDist": Operation("ff", _scalar, lambda a, b: _squared_norm(apply("sub", a, b))),
    **dict.fromkeys(("WeightedSqNorm", "SqNormIso", "SqNormDiag", "SymSqNorm"), _WEIGHTED_NORM),
    "WeightedSqDist": Operation(
        "fff", _dimension_of_weighted, lambda s, a, b: _weighted_squared_norm(s, apply("sub", a, b))
    ),
    "Elem": Operation("fi", _dimension_of_piece, lambda x, k: components(x, k, k + 1)),
    "Extract": Operation("fii", _dimension_of_piece, lambda x, k, dim: components(x, k, k + dim)),
    "ElemT": Operation("fii", _dimension_from_scalar, lambda x, dim, k: _padded(x, k, dim)),
    "ExtractT": Operation("fii", _dimension_of_padded, _padded),
    "SumT": Operation("fi", _dimension_from_scalar, repeated),
    "OneHot": Operation("fi", _dimension_from_scalar, _one_hot),
    "Concat": Operation("ff", lambda a, b: a + b, joined),
    "MatVecMult": Operation("ff", _dimension_of_matrix_product, _matrix_times_vector),
    "VecMatMult": Operation("ff", lambda a, b: _dimension_of_matrix_product(b, a), _vector_times_matrix),
    "TensorProd": Operation("ff", lambda a, b: a * b, lambda a, b: _outer("mul", a, b)),
    "DifferenceMatrix": Operation("ff", lambda a, b: a * b, lambda a, b: _outer("sub", a, b)),
    "TensorDot": Operation("fflllll", _dimension_of_tensor_dot, _tensor_dot, ((),)),
    "Kron": Operation("ffll", _dimension_of_kronecker, _kronecker),
}
