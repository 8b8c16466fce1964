"""Operations that read a vector of dimension 2 D as D complex numbers."""

from __future__ import annotations

from lazyops._graph.complexes import arithmetic
from lazyops._graph.complexes.arithmetic import Parts
from lazyops.keops._operations.definition import Operation, repeated, require
from lazyops.keops._operations.vectors import along_vector


def _repeated(z: Parts, dim: int) -> Parts:
    require(z.real.shape[-1] == 1 and dim % 2 == 0, "a single complex number and an even dimension")
    return z.each(lambda part: repeated(part, dim // 2))


OPERATIONS = {
    "ComplexReal": Operation("c", lambda z: z.real),
    "ComplexImag": Operation("c", lambda z: z.imag),
    "ComplexSquareAbs": Operation("c", arithmetic.squared_modulus),
    "ComplexAbs": Operation("c", arithmetic.modulus),
    "ComplexAngle": Operation("c", arithmetic.angle),
    "Real2Complex": Operation("f", arithmetic.of_real),
    "Imag2Complex": Operation("f", arithmetic.of_imaginary),
    "ComplexExp1j": Operation("f", arithmetic.on_circle),
    "ComplexExp": Operation("c", arithmetic.exp),
    "Conj": Operation("c", arithmetic.conj),
    "ComplexAdd": Operation("cc", arithmetic.add),
    "ComplexSubtract": Operation("cc", arithmetic.sub),
    "ComplexMult": Operation("cc", arithmetic.mul),
    "ComplexScal": Operation("cc", arithmetic.mul),
    "ComplexDivide": Operation("cc", arithmetic.div),
    "ComplexPow": Operation("ci", arithmetic.constant_power),
    "ComplexRealScal": Operation("fc", arithmetic.scaled),
    "ComplexSum": Operation("c", lambda z: z.each(lambda part: along_vector("sum", part))),
    "ComplexSumT": Operation("cd", _repeated),
}
