"""The matrix exponential in C. A matrix and its derivative are multiplied together, in float64."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from . import taylor

# A thread's stack may be as small as 512 KiB.
MAX_SIZE = 32

_MATRIX = """\
// The second part, if there is one, is the derivative of the first.
enum {{ N = {size}, PARTS = {parts} }};
typedef struct {{ double at[PARTS][N][N]; }} $;
#define EACH_ENTRY \\
    for (int part = 0; part < PARTS; part++) \\
        for (int row = 0; row < N; row++) for (int column = 0; column < N; column++)"""

_MULTIPLY = """\
// Adds x @ y.
static void $(Matrix *restrict total, const Matrix *x, const Matrix *y) {
    for (int left = 0; left < PARTS; left++)
        for (int right = 0; left + right < PARTS; right++)
            for (int row = 0; row < N; row++) {
                double *restrict sums = total->at[left + right][row];
                for (int k = 0; k < N; k++) {
                    #pragma omp simd
                    for (int column = 0; column < N; column++)
                        sums[column] = fma_f64(x->at[left][row][k], y->at[right][k][column], sums[column]);
                }
            }
}"""

_ADD = """\
static void $(Matrix *restrict total, double factor, const Matrix *x) {
    double *sums = &total->at[0][0][0];
    const double *terms = &x->at[0][0][0];
    #pragma omp simd
    for (int k = 0; k < PARTS * N * N; k++) sums[k] = fma_f64(factor, terms[k], sums[k]);
}"""

_SQUARE = """\
// Squares f + I so many times. A 1 of the diagonal stays apart for as long as its entry is near 1.
static void $(Matrix *f, int squarings) {{
    double ones[N];
    for (int row = 0; row < N; row++) ones[row] = 1;
    while (squarings--) {{
        for (int row = 0; row < N; row++)
            if (abs_f64(f->at[0][row][row]) > {limit}) f->at[0][row][row] += ones[row], ones[row] = 0;
        Matrix square;
        EACH_ENTRY {{
            const double both = ones[row] + ones[column];
            square.at[part][row][column] = both ? both * f->at[part][row][column] : 0;
        }}
        add_matrix_product(&square, f, f);
        *f = square;
    }}
    for (int row = 0; row < N; row++) f->at[0][row][row] += ones[row];
}}"""

SCALING = """\
    double norm = 0;
    for (int column = 0; column < N; column++) {{
        double sum = 0;
        for (int row = 0; row < N; row++) sum += abs_f64(a.at[0][row][column]);
        norm = maximum_f64(norm, sum);
    }}
    int level = 0, squarings = 0;
    double scale = norm < INFINITY ? 1 : NAN;
    while (level < {top} && norm > THRESHOLDS[level]) level++;
    while (norm * scale > THRESHOLDS[{top}]) squarings++, scale /= 2;
    EACH_ENTRY a.at[part][row][column] *= scale;"""


def _row(values: Sequence[float]) -> str:
    return f"{{{', '.join(map(repr, values))}}}"


def definitions(size: int, parts: int) -> dict[str, str]:
    every = [taylor.COEFFICIENTS[degree] for degree in taylor.DEGREES]
    tables = ",\n".join("    {" + ",\n     ".join(map(_row, each.tables)) + "}" for each in every)
    return {
        "Matrix": _MATRIX.format(size=size, parts=parts),
        "THRESHOLDS": f"static const double $[] = {_row(taylor.thresholds(torch.float64, parts == 2))};",
        "WEIGHTS": f"static const double $[] = {_row([each.weight for each in every])};",
        "FACTORS": f"static const double $[][{len(taylor.TABLES)}][4] = {{\n{tables}\n}};",
        "add_matrix_product": _MULTIPLY,
        "add_matrix": _ADD,
        "square_matrix": _SQUARE.format(limit=taylor.MAX_DIFFERENCE),
    }
