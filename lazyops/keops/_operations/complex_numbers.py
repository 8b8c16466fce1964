"""Operations that read a vector of dimension 2 D as D complex numbers."""

from __future__ import annotations

import functools

from lazyops._graph import Node
from lazyops._graph.elementwise import apply, square
from lazyops.keops._operations.definition import Operation, Pair, common, repeated, require, zeros
from lazyops.keops._operations.vectors import along_vector


def _partwise(op: str, a: Pair, b: Pair) -> Pair:
    return Pair(apply(op, a.real, b.real), apply(op, a.imag, b.imag))


def _scaled(factor: Node, z: Pair) -> Pair:
    return _partwise("mul", Pair(factor, factor), z)


def _product(a: Pair, b: Pair) -> Pair:
    direct, crossed = _partwise("mul", a, b), _partwise("mul", a, Pair(b.imag, b.real))
    return Pair(apply("sub", *direct), apply("add", *crossed))


def _conjugate(z: Pair) -> Pair:
    return Pair(z.real, apply("neg", z.imag))


def _squared_modulus(z: Pair) -> Node:
    return apply("add", square(z.real), square(z.imag))


def _quotient(a: Pair, b: Pair) -> Pair:
    modulus = _squared_modulus(b)
    return _partwise("div", _product(a, _conjugate(b)), Pair(modulus, modulus))


def _on_circle(angle: Node) -> Pair:
    return Pair(apply("cos", angle), apply("sin", angle))


def _count(*dims: int) -> int:
    """How many complex numbers they broadcast to."""
    require(not any(dim % 2 for dim in dims), "complex vectors, which have even dimensions")
    require(len(set(dims) - {2}) <= 1, "complex vectors of the same dimension, or a single complex number")
    return max(dims) // 2


def _complex(*dims: int) -> int:
    return 2 * _count(*dims)


def _dimension_of_sum(dim: int) -> int:
    _count(dim)
    return 2


def _dimension_of_repeated(dim: int, length: int) -> int:
    require(dim == 2 and length > 0, "a single complex number and a positive dimension")
    return _complex(length)


OPERATIONS = {
    "ComplexReal": Operation("c", _count, lambda z: z.real),
    "ComplexImag": Operation("c", _count, lambda z: z.imag),
    "ComplexSquareAbs": Operation("c", _count, _squared_modulus),
    "ComplexAbs": Operation("c", _count, lambda z: apply("norm_root", _squared_modulus(z))),
    "ComplexAngle": Operation("c", _count, lambda z: apply("atan2", z.imag, z.real)),
    "Real2Complex": Operation("f", lambda dim: 2 * dim, lambda x: Pair(x, zeros(x, x.shape[-1]))),
    "Imag2Complex": Operation("f", lambda dim: 2 * dim, lambda x: Pair(zeros(x, x.shape[-1]), x)),
    "ComplexExp1j": Operation("f", lambda dim: 2 * dim, _on_circle),
    "ComplexExp": Operation("c", _complex, lambda z: _scaled(apply("exp", z.real), _on_circle(z.imag))),
    "Conj": Operation("c", _complex, _conjugate),
    "ComplexAdd": Operation("cc", _complex, functools.partial(_partwise, "add")),
    "ComplexSubtract": Operation("cc", _complex, functools.partial(_partwise, "sub")),
    "ComplexMult": Operation("cc", _complex, _product),
    "ComplexScal": Operation("cc", _complex, _product),
    "ComplexDivide": Operation("cc", _complex, _quotient),
    "ComplexRealScal": Operation("fc", lambda real, dim: 2 * common(real, _count(dim)), _scaled),
    "ComplexSum": Operation("c", _dimension_of_sum, lambda z: Pair(*(along_vector("sum", x) for x in z))),
    "ComplexSumT": Operation(
        "ci", _dimension_of_repeated, lambda z, dim: Pair(*(repeated(x, dim // 2) for x in z))
    ),
}
