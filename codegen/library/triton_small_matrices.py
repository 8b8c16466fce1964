"""Arithmetic on square matrices that stay in registers, as Triton functions.

Each form of matrix has these operations, where `ones` is a diagonal of zeros and ones:

| Operation                | Result                                                           |
|--------------------------|------------------------------------------------------------------|
| `one_norm(x)`            | the largest sum of a column's magnitudes; not finite if x is not |
| `scaled(c, x)`           | c * x                                                            |
| `add_scaled(z, c, x)`    | z + c * x                                                        |
| `product(x, y)`          | x @ y                                                            |
| `add_product(z, x, y)`   | z + x @ y                                                        |
| `identity(like)`         | `ones` with no zeros                                             |
| `cross_terms(x, ones)`   | ones @ x + x @ ones                                              |
| `absorb(x, ones)`        | both anew, with the same sum: x takes the ones of large entries  |
| `add_ones(x, ones)`      | x + ones                                                         |
| `either(flag, x, y)`     | x in the lanes with the flag, and y in the others                |
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import torch

from ..ir import dtypes
from .source import Definitions, indented, wrapped
from .taylor import MAX_DIFFERENCE

_PARAMETERS = {
    "one_norm": "x",
    "scaled": "c x",
    "add_scaled": "z c x",
    "product": "x y",
    "add_product": "z x y",
    "identity": "like",
    "cross_terms": "x ones",
    "absorb": "x ones",
    "add_ones": "x ones",
    "either": "flag x y",
}


class Form(ABC):
    """`form[operation]` is the name of its function, which is defined when it is first asked for."""

    def __init__(self, definitions: Definitions, dtype: torch.dtype) -> None:
        self.definitions, self.dtype = definitions, dtype

    def __getitem__(self, operation: str) -> str:
        body = indented(self.body(operation).splitlines())
        return self.definitions.add(self.name(operation), _PARAMETERS[operation].split(), *body)

    def name(self, operation: str) -> str:
        return operation

    @abstractmethod
    def body(self, operation: str) -> str: ...


_ON_TILES = {
    "one_norm": """\
columns = tl.sum(tl.abs(x), 0)
return tl.max(tl.where(columns == columns, columns, float("inf")))""",
    "scaled": "return c * x",
    "add_scaled": "return z + c * x",
    "product": "return {dot}(x, y)",
    "add_product": "return z + {dot}(x, y)",
    "identity": "return tl.full(({side},), 1, like.dtype)",
    "cross_terms": "return (ones[:, None] + ones[None, :]) * x",
    "absorb": """\
on_diagonal = {on_diagonal}
moved = tl.where(tl.abs(tl.sum(tl.where(on_diagonal, x, 0), 1)) > {limit}, ones, 0)
return tl.where(on_diagonal, x + moved[:, None], x), ones - moved""",
    "add_ones": "return tl.where({on_diagonal}, x + ones[:, None], x)",
}

# Without the tensor cores, `tl.dot` would write out every step and hold all their operands.
_IN_STEPS = {
    "product": "return {form[add_product]}(tl.zeros_like(x), x, y)",
    "add_product": """\
for k in range({side}):
    column = tl.gather(x, tl.full(({side}, 1), k, tl.int32), 1)
    z += column * tl.gather(y, tl.full((1, {side}), k, tl.int32), 0)
return z""",
}

_SPLIT = """\
    high = x.to(tl.float16)
    return high, ((x - high.to(tl.float32)) * 2048).to(tl.float16)"""

_DOT_OF_HALVES = """\
    \"\"\"x @ y to 22 bits. The small terms come first, since the tensor cores truncate as they add.\"\"\"
    x_high, x_low = {split}(x)
    y_high, y_low = {split}(y)
    small = tl.dot(x_high, y_low, tl.dot(x_low, y_high))
    return tl.dot(x_high, y_high, small * (1 / 2048))"""


class Tile(Form):
    """A program's one matrix, padded with zeros. In float32, factors must be in the range of float16."""

    def __init__(self, definitions: Definitions, dtype: torch.dtype, side: int, in_steps: bool) -> None:
        super().__init__(definitions, dtype)
        self.side, self.in_steps = side, in_steps

    def name(self, operation: str) -> str:
        return f"{operation}_{dtypes.name_of(self.dtype)}" if "product" in operation else operation

    def _dot(self) -> str:
        if self.dtype == torch.float64:
            return "tl.dot"
        split = self.definitions.add("split", ["x"], _SPLIT)
        return self.definitions.add("dot_of_halves", ["x", "y"], _DOT_OF_HALVES.format(split=split))

    def body(self, operation: str) -> str:
        if self.in_steps and operation in _IN_STEPS:
            return _IN_STEPS[operation].format(side=self.side, form=self)
        return _ON_TILES[operation].format(
            side=self.side,
            dot=self._dot(),
            on_diagonal=f"tl.arange(0, {self.side})[:, None] == tl.arange(0, {self.side})[None, :]",
            limit=MAX_DIFFERENCE,
        )


def _as_tuple(opening: str, items: Iterable[str]) -> str:
    """The statement is to be indented once."""
    items = list(items)
    lines = wrapped(f"    {opening}(", items, ",)" if len(items) == 1 else ")").splitlines()
    return "\n".join(line.removeprefix("    ") for line in lines)


class Entries(Form):
    """A matrix in each lane, as a tuple of its entries by rows."""

    def __init__(self, definitions: Definitions, dtype: torch.dtype, size: int) -> None:
        super().__init__(definitions, dtype)
        self.axis = range(size)

    def _each(self, opening: str, entry: Callable[[int, int], str]) -> str:
        return _as_tuple(opening, (entry(i, j) for i in self.axis for j in self.axis))

    def body(self, operation: str) -> str:
        matrices = (name for name in _PARAMETERS[operation].split() if name in ("x", "y", "z"))
        entries = [f"{{0}}{i}{j}" for i in self.axis for j in self.axis]
        unpacking = [f"{_as_tuple('', entries).format(name)} = {name}" for name in matrices]
        return "\n".join([*unpacking, *self._statements(operation)])

    def _statements(self, operation: str) -> list[str]:
        axis = self.axis
        if operation == "one_norm":
            first, *others = (" + ".join(f"tl.abs(x{i}{j})" for i in axis) for j in axis)
            larger = "norm = tl.where((column > norm) | (column != column), column, norm)"
            return [f"norm = {first}", *(f"column = {each}\n{larger}" for each in others), "return norm"]
        if operation == "identity":
            return ["one = tl.full(like.shape, 1, like.dtype)", _as_tuple("return ", ["one" for _ in axis])]
        if operation == "absorb":
            return [
                *(f"moved{i} = tl.where(tl.abs(x{i}{i}) > {MAX_DIFFERENCE}, ones[{i}], 0)" for i in axis),
                self._each("x = ", lambda i, j: f"x{i}{j}" + f" + moved{i}" * (i == j)),
                _as_tuple("return x, ", (f"ones[{i}] - moved{i}" for i in axis)),
            ]

        def dot(i: int, j: int) -> str:
            return " + ".join(f"x{i}{k} * y{k}{j}" for k in axis)

        def cross_term(i: int, j: int) -> str:
            """An entry that has overflowed is not multiplied by 0."""
            if i == j:
                return f"tl.where(ones[{i}] > 0, 2 * x{i}{i}, 0)"
            return f"(ones[{i}] + ones[{j}]) * x{i}{j}"

        entry: dict[str, Callable[[int, int], str]] = {
            "scaled": lambda i, j: f"c * x{i}{j}",
            "add_scaled": lambda i, j: f"z{i}{j} + c * x{i}{j}",
            "product": dot,
            "add_product": lambda i, j: f"z{i}{j} + {dot(i, j)}",
            "cross_terms": cross_term,
            "add_ones": lambda i, j: f"x{i}{j}" + f" + ones[{i}]" * (i == j),
            "either": lambda i, j: f"tl.where(flag, x{i}{j}, y{i}{j})",
        }
        return [self._each("return ", entry[operation])]


_ON_PAIRS = {
    "scaled": "return {0[scaled]}(c, x[0]), {0[scaled]}(c, x[1])",
    "add_scaled": "return {0[add_scaled]}(z[0], c, x[0]), {0[add_scaled]}(z[1], c, x[1])",
    "product": """\
change = {0[add_product]}({0[product]}(x[0], y[1]), x[1], y[0])
return {0[product]}(x[0], y[0]), change""",
    "add_product": """\
change = {0[add_product]}({0[add_product]}(z[1], x[0], y[1]), x[1], y[0])
return {0[add_product]}(z[0], x[0], y[0]), change""",
    "cross_terms": "return {0[cross_terms]}(x[0], ones), {0[cross_terms]}(x[1], ones)",
    "absorb": """\
value, ones = {0[absorb]}(x[0], ones)
return (value, x[1]), ones""",
    "either": "return {0[either]}(flag, x[0], y[0]), {0[either]}(flag, x[1], y[1])",
}


class Pair(Form):
    """A matrix and its derivative. Norms and diagonals are left to the form of each."""

    def __init__(self, single: Form) -> None:
        super().__init__(single.definitions, single.dtype)
        self.single = single

    def name(self, operation: str) -> str:
        return f"pair_{self.single.name(operation)}"

    def body(self, operation: str) -> str:
        return _ON_PAIRS[operation].format(self.single)
