"""Formula strings and aliases. Python's parser reads the syntax, and nothing is ever evaluated by Python."""

from __future__ import annotations

import ast
import difflib
import functools
import operator
import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lazyops._codegen.vocabulary import traversal
from lazyops.keops._operations import OPERATIONS, term
from lazyops.keops._terms import CATEGORY_NAMES, FlatTerms, Source, Term, Variable, flatten, number, variable

MAX_LENGTH = 64 * 2**10
MAX_LEVELS = 200
# Python's parser recurses once for each operator of a chain such as a + b + c.
MAX_CHAIN = 1000
MAX_ARGUMENTS = 10_000
_CONTEXT = 40

_ALIAS = re.compile(r"\s*(?:(\w+)\s*=\s*)?(Vi|Vj|Pm|Var)\s*\(\s*(\d{1,9}(?:\s*,\s*\d{1,9})*)\s*\)\s*")
_TOKEN = re.compile(r"\*\*|[<>=!]=|\d*\.\d+|\w+|\S")
_ARITHMETIC: dict[type, tuple[str, Callable[[Any, Any], Any] | None]] = {
    ast.Add: ("Add", operator.add),
    ast.Sub: ("Subtract", operator.sub),
    ast.Mult: ("Mult", operator.mul),
    ast.Div: ("Divide", operator.truediv),
    ast.Pow: ("Powf", lambda a, b: float(a) ** b),
    ast.BitOr: ("Scalprod", None),
}
# The operation, and whether it takes its operands the other way round.
_COMPARISONS: dict[type, tuple[str, bool]] = {
    ast.Eq: ("Equal", False),
    ast.NotEq: ("NotEqual", False),
    ast.Lt: ("LessThan", False),
    ast.LtE: ("LessOrEqual", False),
    ast.Gt: ("LessThan", True),
    ast.GtE: ("LessOrEqual", True),
}


class FormulaError(ValueError):
    """A formula string or an alias is malformed. The message points at the place."""


def _error(message: str, text: str, start: int, stop: int = 0) -> FormulaError:
    first = max(start - _CONTEXT, 0)
    before = "..." * (first > 0) + text[first:start]
    after = text[start : start + 2 * _CONTEXT] + "..." * (len(text) > start + 2 * _CONTEXT)
    carets = "^" * min(max(stop - start, 1), 2 * _CONTEXT)
    return FormulaError(
        f"{message}, at column {start + 1}:\n  {before}{after}\n  {' ' * len(before)}{carets}"
    )


def _declared(kind: str, numbers: Sequence[Any], position: int | None) -> Variable:
    """From Vi(dim), Vi(index, dim) or Var(index, dim, category)."""
    if kind != "Var":
        numbers = [*[position] * (len(numbers) == 1), *numbers, CATEGORY_NAMES.index(kind)]
    if len(numbers) != 3 or not all(type(each) is int for each in numbers):
        raise TypeError(f"{kind} takes the integers (index, dimension{', category' * (kind == 'Var')})")
    index, dim, category = numbers
    if not (0 <= index < MAX_ARGUMENTS and dim > 0 and 0 <= category < len(CATEGORY_NAMES)):
        raise ValueError(
            f"a variable needs an index under {MAX_ARGUMENTS}, a positive dimension and category 0, 1 or 2"
        )
    return Variable(index, dim, category)


def alias(text: str, position: int) -> tuple[str | None, Variable]:
    """The name and the variable of "x = Vi(3)", "x = Vi(0, 3)" or "Vi(0, 3)"."""
    match = _ALIAS.fullmatch(text)
    if match is None:
        name = re.match(r"\s*\w+\s*=\s*", text)
        raise _error(
            "an alias must look like 'x = Vi(3)', with Vi, Vj or Pm", text, name.end() if name else 0
        )
    try:
        # Python's parser normalizes the names in a formula, such as µ and ϵ.
        known_as = match[1] and unicodedata.normalize("NFKC", match[1])
        return known_as, _declared(match[2], [int(each) for each in match[3].split(",")], position)
    except (TypeError, ValueError) as error:
        raise _error(str(error), text, *match.span(3)) from None


def _require_within_limits(text: str) -> None:
    """Before Python's parser sees it, which recurses."""
    # The counts outside each open bracket.
    brackets: list[tuple[int, int]] = []
    levels = signs = operators = 0
    expects_operand, previous = True, ""
    for match in _TOKEN.finditer(text):
        token = match[0]
        is_word = token[-1].isalnum() or token[-1] == "_"
        if token in "([":
            operators += previous in (")", "]")
            brackets.append((levels, operators))
            levels, signs = levels + signs + 1, 0
        elif token in ")]":
            (levels, operators), signs = brackets.pop() if brackets else (0, 0), 0
        elif token in "#\\\"'{}:;" or not token.isprintable():
            raise _error(f"a formula cannot hold {token!r}", text, match.start())
        elif token in ("**", "not", "if") or (expects_operand and token in "+-~"):
            signs += 1
        elif not is_word:
            operators, signs = operators + (token != ","), 0
        expects_operand, previous = not (is_word or token in ")]"), token
        if levels + signs > MAX_LEVELS:
            raise _error(
                f"the formula is nested beyond the limit of {MAX_LEVELS} levels", text, match.start()
            )
        if operators > MAX_CHAIN:
            message = f"the formula has too many levels: over {MAX_CHAIN} operators in a row"
            raise _error(message, text, match.start())


def _children(node: ast.AST) -> Sequence[ast.AST]:
    if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare | ast.List | ast.Tuple):
        return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    return node.args if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ()


def _unknown(kind: str, name: str, known: Sequence[str]) -> ValueError:
    by_lower_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name[:_CONTEXT].lower(), by_lower_case, n=1)
    hint = f" (did you mean {by_lower_case[close[0]]}?)" if close else ""
    return ValueError(f"unknown {kind} {name[:_CONTEXT]!r}{hint}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _checked_number(value: Any) -> int | float:
    if not _is_number(value) or (isinstance(value, int) and abs(value) >= 2**1023):
        raise ValueError("expected a real number within the range of float64")
    checked: int | float = value
    return checked


class _Reader:
    """Turns syntax into terms, numbers and tuples, and collects the variables that it meets."""

    def __init__(self) -> None:
        self.names: dict[str, Variable] = {}
        self.arguments: dict[Source | int, Variable] = {}

    def declare(self, declared: Variable) -> Variable:
        known = self.arguments.setdefault(declared.origin, declared)
        if known != declared:
            both = " and ".join(f"{CATEGORY_NAMES[each.category]}({each.dim})" for each in (known, declared))
            raise ValueError(f"argument {declared.origin} is declared as both {both}")
        return declared

    def read(self, text: str) -> Term:
        if len(text) > MAX_LENGTH:
            raise FormulaError(f"the formula has {len(text):,} characters, and the limit is 64 KiB")
        text = re.sub(r"\s", " ", text).strip()
        _require_within_limits(text)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of Python's syntax, which then fails here anyway
                root: ast.AST = ast.parse(text, mode="eval").body
        except SyntaxError as error:
            place = error.offset - 1 if error.offset else len(text)
            raise _error(error.msg if text else "the formula is empty", text, min(place, len(text))) from None
        except (RecursionError, MemoryError):
            raise _error("the formula has too many levels for Python's parser", text, 0) from None
        values: dict[ast.AST, Any] = {}
        node: Any
        for node in traversal.post_order([root], _children):
            try:
                values[node] = self._value(node, [values[child] for child in _children(node)])
            except (TypeError, ValueError, ArithmeticError) as error:
                # Python counts columns in bytes.
                span = (len(text.encode()[:end].decode()) for end in (node.col_offset, node.end_col_offset))
                raise _error(str(error), text, *span) from None
        result = values[root]
        if isinstance(result, tuple):
            raise _error("expected one formula, and not a list", text, 0, len(text))
        return result if isinstance(result, Term) else number(result)

    def _value(self, node: ast.AST, children: list[Any]) -> Any:
        match node:
            case ast.Constant():
                return _checked_number(node.value)
            case ast.Name(id=name):
                if name not in self.names:
                    raise _unknown("variable", name, list(self.names))
                return variable(*self.names[name])
            case ast.List() | ast.Tuple():
                return tuple(children)
            case ast.UnaryOp(op=ast.USub()):
                return -children[0] if _is_number(children[0]) else term("Minus", *children)
            case ast.UnaryOp(op=ast.UAdd()):
                return children[0]
            case ast.BinOp(op=op) if type(op) in _ARITHMETIC:
                name, fold = _ARITHMETIC[type(op)]
                if fold and all(map(_is_number, children)):
                    return _checked_number(fold(*children))
                return term("Pow" if name == "Powf" and _is_number(children[1]) else name, *children)
            case ast.Compare(ops=[comparison]) if type(comparison) in _COMPARISONS:
                name, is_reversed = _COMPARISONS[type(comparison)]
                return term(name, *(children[::-1] if is_reversed else children))
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                return self._call(name, children)
        raise ValueError("this is not part of the syntax of formulas")

    def _call(self, name: str, arguments: list[Any]) -> Any:
        if name == "Ind":
            return tuple(arguments)
        if name == "Var" or name in CATEGORY_NAMES:
            return variable(*self.declare(_declared(name, arguments, None)))
        if name not in OPERATIONS:
            raise _unknown("operation", name, list(OPERATIONS))
        return term(name, *arguments)


class Parsed(NamedTuple):
    formula: FlatTerms
    dims: tuple[int, ...]
    # The formula's slots, and then the arguments that it does not use.
    variables: tuple[Variable, ...]
    names: Mapping[str, Variable]


def parse(formulas: Sequence[str], aliases: Sequence[str]) -> Parsed:
    if isinstance(aliases, str):
        raise TypeError(f"aliases must be a list of strings, not the string {aliases!r}")
    aliases = tuple(aliases)
    for text in (*formulas, *aliases):
        if not isinstance(text, str):
            raise TypeError(f"formulas and aliases must be strings, not {text!r}")
    return _parse(tuple(formulas), aliases)


@functools.lru_cache(maxsize=256)
def _parse(formulas: tuple[str, ...], aliases: tuple[str, ...]) -> Parsed:
    reader = _Reader()
    for position, text in enumerate(aliases):
        name, declared = alias(text, position)
        try:
            reader.declare(declared)
            if name and reader.names.setdefault(name, declared) != declared:
                raise ValueError(f"{name} is the name of two variables")
        except ValueError as error:
            raise _error(str(error), text, 0, len(text)) from None
    roots = [reader.read(text) for text in formulas]
    formula, used = flatten(roots)
    variables = tuple(dict.fromkeys([*used, *reader.arguments.values()]))
    return Parsed(formula, tuple(root.dim for root in roots), variables, reader.names)
