"""Operations that read a vector of dimension 2 D as D complex numbers."""

from __future__ import annotations

import functools

from lazyops._graph import Node
from lazyops._graph.elementwise import apply, square
from lazyops.keops._operations.definition import Operation, Pair, repeated, require, zeros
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


def _repeated(z: Pair, dim: int) -> Pair:
    require(z.real.shape[-1] == 1 and dim % 2 == 0, "a single complex number and an even dimension")
    return Pair(*(repeated(x, dim // 2) for x in z))


OPERATIONS = {
    "ComplexReal": Operation("c", lambda z: z.real),
    "ComplexImag": Operation("c", lambda z: z.imag),
    "ComplexSquareAbs": Operation("c", _squared_modulus),
    "ComplexAbs": Operation("c", lambda z: apply("norm_root", _squared_modulus(z))),
    "ComplexAngle": Operation("c", lambda z: apply("atan2", z.imag, z.real)),
    "Real2Complex": Operation("f", lambda x: Pair(x, zeros(x, x.shape[-1]))),
    "Imag2Complex": Operation("f", lambda x: Pair(zeros(x, x.shape[-1]), x)),
    "ComplexExp1j": Operation("f", _on_circle),
    "ComplexExp": Operation("c", lambda z: _scaled(apply("exp", z.real), _on_circle(z.imag))),
    "Conj": Operation("c", _conjugate),
    "ComplexAdd": Operation("cc", functools.partial(_partwise, "add")),
    "ComplexSubtract": Operation("cc", functools.partial(_partwise, "sub")),
    "ComplexMult": Operation("cc", _product),
    "ComplexScal": Operation("cc", _product),
    "ComplexDivide": Operation("cc", _quotient),
    "ComplexRealScal": Operation("fc", _scaled),
    "ComplexSum": Operation("c", lambda z: Pair(*(along_vector("sum", x) for x in z))),
    "ComplexSumT": Operation("cd", _repeated),
}
