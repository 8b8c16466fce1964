import pytest
import torch

import lazyops
from lazyops.keops import FormulaError
from lazyops.keops.torch import Genred, KernelSolve, generic_sum
from tests.keops.comparing import assert_close

ALIASES = ["x = Vi(3)", "y = Vj(3)", "b = Vj(2)"]


@pytest.mark.parametrize(
    ("formula", "aliases"),
    [
        ("(x | y) * p", ["x=Vi(3)", " y = Vj( 3 ) ", "p = Pm(1)"]),
        ("(x | y) * p", ["p = Pm(2, 1)", "y = Var(1, 3, 1)", "x = Vi(0,3)"]),
        ("(Vi(0, 3) | y) * Var(2, 1, 2)", ["Vi(0,3)", "y = Vj(3)"]),
        ("\n  (Var(0,3,0) | Vj(1, 3))\n\t* Pm(2, 1)\n", []),
        ("(µ | y) * ϵ", ["µ = Vi(3)", "y = Vj(3)", "ϵ = Pm(1)"]),
        ("(ξ | y) * p * IntCst(2 * 3 - 5)", ("ξ = Vi(3)", "y = Vj(3)", "p = Pm(1)")),
    ],
)
def test_the_forms_of_aliases(formula, aliases):
    x, y, p = torch.rand(4, 3), torch.rand(5, 3), torch.rand(1)
    assert_close(Genred(formula, aliases, axis=1)(x, y, p), (x @ y.T * p).sum(1, True), 1e-5)


@pytest.mark.parametrize(
    ("shape", "batch"), [((), ()), ((1,), ()), ((1, 1), ()), ((2, 1), (2,)), ((2, 1, 1), (2,))]
)
def test_the_shapes_of_a_parameter(shape, batch):
    x = torch.ones(*batch, 4, 1)
    result = generic_sum("x * p", "out = Vj(1)", "x = Vi(1)", "p = Pm(1)")(x, torch.full(shape, 2.0))
    assert_close(result, torch.full((*batch, 1, 1), 8.0))


def test_an_argument_that_the_formula_does_not_use_still_counts_for_the_sizes():
    assert Genred("x", ["x = Vi(1)", "y = Vj(2)"], axis=1)(torch.ones(2, 1), torch.ones(5, 2)).tolist() == [
        [5],
        [5],
    ]


@pytest.mark.parametrize(
    ("formula", "message", "marked"),
    [
        ("Exp(-sqdist(x, y))", "unknown operation 'sqdist' .did you mean SqDist", "sqdist(x, y)"),
        ("x +\n z", "unknown variable 'z'", "z"),
        ("Exp(x) + Sin(y * b)", "Mult expects .* but got dimension 3 and dimension 2", "y * b"),
        ("1 + Elem(x, 3)", "inside the vector", "Elem(x, 3)"),
        ("Elem(x, y)", "argument 2 of Elem must be an integer, not a formula", "Elem(x, y)"),
        ("Elem(x, 0.5)", "must be an integer, not 0.5", "Elem(x, 0.5)"),
        ("Exp(x, y)", "Exp takes 1 argument", "Exp(x, y)"),
        ("Grad(x, 2 * x, y)", "argument 2 of Grad must be a variable", "Grad(x, 2 * x, y)"),
        ("x * Vj(0, 3)", r"argument 0 is declared as both Vi\(3\) and Vj\(3\)", "Vj(0, 3)"),
        ("x * Vi(3)", "takes the integers", "Vi(3)"),
        ("x * (1 / 0)", "division by zero", "1 / 0"),
        ("x * 9 ** 9 ** 9", "range", "9 ** 9 ** 9"),
        ("x * 1j", "real number", "1j"),
        ("Exp(x + y", "never closed", "("),
        ("x + y)", "unmatched", ")"),
        ("x + * y", "invalid syntax", "*"),
        ("x < y < x", "not part of the syntax", "x < y < x"),
        ("x, y", "one formula", "x, y"),
        ("x # y", "cannot hold '#'", "#"),
        ("1 + x.__class__", "not part of the syntax", "x.__class__"),
        ("exit(1)", "unknown operation", "exit(1)"),
        ("Exp(f=x)", "not part of the syntax", "Exp(f=x)"),
        ("[x for x in y]", "not part of the syntax", "[x for x in y]"),
        ("", "empty", ""),
    ],
)
def test_an_error_points_at_its_place(formula, message, marked):
    with pytest.raises(FormulaError, match=message) as caught:
        Genred(formula, ALIASES)
    *_, line, carets = str(caught.value).split("\n")
    assert line[carets.index("^") : len(carets)] == marked


def test_an_error_in_a_long_formula_shows_its_surroundings():
    with pytest.raises(FormulaError, match="column 2001") as caught:
        Genred("ξ + " * 500 + "z" + " + ξ" * 100, ["ξ = Vi(1)"])
    *_, line, carets = str(caught.value).split("\n")
    assert len(line) < 140 and line[carets.index("^")] == "z"


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x" + " " * 2**16, "64 KiB"),
        ("Sin(" * 201 + "x" + ")" * 201, "200 levels"),
        ("(" * 30_000 + "x" + ")" * 30_000, "200 levels"),
        ("-" * 60_000 + "x", "200 levels"),
        ("x**" * 20_000 + "x", "200 levels"),
        ("x+" * 30_000 + "x", "levels"),
        ("x" + "()" * 30_000, "levels"),
        ("x" + ".x" * 30_000, "levels"),
        ("not " * 15_000 + "x", "levels"),
    ],
    ids=range(9),
)
def test_limits_are_refused(formula, message):
    with pytest.raises(FormulaError, match=message):
        Genred(formula, ALIASES)


def test_formulas_at_the_limits_run():
    x = torch.ones(1, 1, dtype=torch.float64)
    assert Genred("Abs(" * 200 + "x" + ")" * 200, ["x = Vi(1)"])(x).item() == 1
    assert Genred("x" + " + x" * 300, ["x = Vi(1)"])(x).item() == 301


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: Genred("x", ["x = Vk(3)"]), FormulaError, r"must look like 'x = Vi\(3\)'"),
        (lambda: Genred("x", ["x = Vi(0)"]), FormulaError, "positive dimension"),
        (lambda: Genred("x", ["x = Vi(3)", "x = Vj(3)"]), FormulaError, "name of two variables"),
        (lambda: Genred("x", "x = Vi(3)"), TypeError, "list of strings"),
        (lambda: Genred("x", ALIASES, "Mean"), ValueError, "no reduction 'Mean'"),
        (lambda: Genred("x", ALIASES, axis=2), ValueError, "axis must be 0"),
        (lambda: Genred("x", ALIASES, "ArgKMin"), ValueError, "positive integer K"),
        (lambda: Genred("x", ALIASES, "SumSoftMaxWeight"), ValueError, "needs weights"),
        (lambda: Genred("x", ALIASES, "Min", formula2="y"), ValueError, "no second formula"),
        (lambda: KernelSolve("b", ALIASES, "c"), ValueError, "not among the aliases"),
        (lambda: KernelSolve("x", ALIASES, "b"), lazyops.ShapeError, r"b is a Vj\(2\)"),
    ],
)
def test_wrong_declarations_are_named(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4, 3), (5, 3)], "takes 3 arguments, but got 2"),
        (
            [(4, 2), (5, 3), (5, 2)],
            r"argument 0 \(x\) is a Vi\(3\) and must have shape \(..., M, 3\), but has \(4, 2\)",
        ),
        ([(3,), (5, 3), (5, 2)], r"but has \(3,\)"),
        (
            [(4, 3), (5, 3), (6, 2)],
            r"Vj variables must have one length, but have shapes \(5, 3\) and \(6, 2\)",
        ),
        ([(2, 4, 3), (3, 5, 3), (5, 2)], "batch dimensions"),
    ],
)
def test_wrong_arguments_are_named(shapes, message):
    with pytest.raises(ValueError, match=message):
        Genred("(x | y) * b", ALIASES)(*map(torch.zeros, shapes))


@pytest.mark.parametrize(
    ("formula", "exponent"),
    [("Powf(x, IntInv(3))", 1 / 3), ("Pow(x, -0.3)", -0.3), ("Pow(x, 1e400)", torch.inf)],
)
def test_any_constant_is_an_exponent(target, formula, exponent):
    x = torch.tensor([[0.25], [1.0], [3.0]], dtype=torch.float64)
    assert_close(Genred(formula, ["x = Vi(1)"], axis=1)(x), x**exponent)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"ranges": [None] * 6}, TypeError, "ranges_i must hold integers, but is None"),
        ({"alpha": torch.ones(7)}, lazyops.ShapeError, r"alpha has shape \(7,\).*\(5, 2\)"),
        ({"device_id": "first"}, TypeError, "device_id must be the number of a GPU"),
    ],
)
def test_wrong_options_are_named(keywords, error, message):
    solve, x = KernelSolve("Exp(-SqDist(x, y)) * b", ALIASES, "b", axis=1), torch.randn(5, 3)
    with pytest.raises(error, match=message):
        solve(x, x, torch.randn(5, 2), **keywords)


def test_an_infinite_constant_is_a_factor(target):
    x, y = torch.rand(4, 1) + 1, torch.rand(50, 1) + 1
    assert (
        Genred("(x + y) * IntCst(1e400) * IntInv(4)", ["x = Vi(1)", "y = Vj(1)"], axis=1)(x, y)
        .isposinf()
        .all()
    )


def test_a_device_may_stand_for_its_number():
    x = torch.randn(4, 1)
    assert_close(Genred("x", ["x = Vi(1)"], axis=1)(x, device_id=torch.device("cpu")), x)
