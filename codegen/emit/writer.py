"""The part of printing a function that is the same for every target: scopes, names and arguments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap, Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from .. import ir
from ..analysis import loops
from ..analysis.loops import Loop
from ..ir import Apply, Buffer, Const, Expr, Fold, Load, Param, Size, Symbol, Var, reductions
from ..library.source import Definitions, Names
from . import text
from .text import Text

Argument = Buffer | Param | Size

# A value that is used once is written where it is used, unless it is longer than this.
INLINE_WIDTH = 64

_NOUNS = {
    **dict.fromkeys(("add", "rounded_add", "add_product"), "total"),
    **dict.fromkeys(("sub", "rounded_sub"), "diff"),
    **dict.fromkeys(("div", "fast_div"), "ratio"),
    **dict.fromkeys(("sqrt", "fast_sqrt"), "root"),
    **dict.fromkeys(("exp", "exp2"), "weight"),
    "mul": "prod",
    "fmod": "rest",
    "rsqrt": "inverse_root",
    "pow": "power",
    "abs": "magnitude",
    "where": "picked",
    "minimum": "low",
    "maximum": "high",
}


def symbols(names: Iterable[object], like: Sequence[Expr]) -> list[Expr]:
    return [ir.symbol(str(name), each.dtype) for name, each in zip(names, like, strict=True)]


class Writer(ABC):
    def __init__(self, definitions: Definitions) -> None:
        self.definitions = definitions
        self.lines: list[str] = []
        self.names = Names()
        self.known: ChainMap[Expr, Text] = ChainMap()
        self.arguments: dict[Argument, str] = {}
        self.variables: dict[Var, str] = {}
        self.not_inlined: Collection[str] = ()
        self._depth = 1

    @abstractmethod
    def apply(self, node: Apply) -> Text: ...

    @abstractmethod
    def typed(self, node: Expr) -> Text:
        """In its own dtype, where the target would give the plain text another."""

    def load(self, node: Load) -> Text:
        raise NotImplementedError

    def loop(self, loop: Loop) -> None:
        """Write the loop, and make its states known."""
        raise NotImplementedError

    def scan(self, scan: Fold) -> None:
        """Write one step of a running fold, and make its states known."""
        raise NotImplementedError

    def line(self, code: Text | str) -> None:
        self.lines.append(f"{'    ' * self._depth}{code}")

    @contextmanager
    def assuming(self, texts: dict[Expr, Text]) -> Iterator[None]:
        """A scope that starts with these values known."""
        self.known = self.known.new_child(texts)
        yield
        self.known = self.known.parents

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        with self.assuming({}):
            yield
        self._depth -= 1

    def leave_if(self, flag: Expr, test: str, leaving: str) -> None:
        self.compute([flag])
        with self.block(test.format(self.text(flag))):
            self.line(leaving)

    def assign(self, wanted: str, value: Text | str) -> Text:
        name = self.names.new(wanted)
        self.line(f"{name} = {value}")
        return Text(name)

    def bind(self, wanted: str, value: Text, node: Expr) -> Text:
        """Name a node's value."""
        return self.assign(wanted, value)

    def compute(
        self, roots: Sequence[Expr] = (), named: Sequence[Expr] = (), nouns: Mapping[Expr, str] | None = None
    ) -> None:
        """Write what the roots need. Those in `named` will be used more than once."""
        statements = loops.statements([*named, *roots], self.known)
        uses = Counter([*roots, *named, *named])
        nouns = dict(nouns or {})
        for statement in statements:
            if isinstance(statement, Loop):
                nouns.update(zip(statement.span, ("start", "stop"), strict=False))
                uses.update(2 * [node for fold in statement.folds for node in loops.invariants(fold)])
            else:
                uses.update(statement.args)
        for statement in statements:
            if isinstance(statement, Loop):
                self.loop(statement)
            elif isinstance(statement, Fold):
                self.scan(statement)
            elif isinstance(statement, Load) and statement not in self.known:
                self.known[statement] = self.load(statement)
            elif isinstance(statement, Apply):
                value = self.apply(statement)
                if uses[statement] > 1 or len(value.code) > INLINE_WIDTH:
                    value = self.bind(nouns.get(statement) or self.noun(statement), value, statement)
                self.known[statement] = value

    def accumulate(self, states: Sequence[Expr], values: Sequence[Expr]) -> None:
        """Assign each state its next value. Whatever reads another old state is named first."""
        own = set(states)
        moving = {*own}
        for node in ir.walk(values, lambda node: () if node in self.known else node.args):
            if not moving.isdisjoint(node.args):
                moving.add(node)
        args = [arg for value in values if value not in self.known for arg in value.args]
        self.compute(args, named=[arg for arg in args if len(states) > 1 and arg in moving - own])
        for state, value in zip(states, values, strict=True):
            self.update(state, value)

    def assign_all(self, nouns: Iterable[str], code: Text | str) -> list[str]:
        names = list(map(self.names.new, nouns))
        self.line(f"{text.listed(names)} = {code}")
        return names

    def named(self, noun: str, like: Sequence[Expr], code: Text | str) -> list[Expr]:
        """Symbols with these dtypes, for the results of a call."""
        return symbols(self.assign_all([noun] * len(like), code), like)

    def listed(self, values: Sequence[Expr]) -> str:
        self.compute(values, named=values if len(values) > 1 else ())
        return text.listed(map(self.text, values))

    def write_merge(self, name: ir.ReductionName, like: Sequence[Expr], result: str = "{}") -> str:
        """With a fresh writer, define the function that merges two states with these dtypes."""
        a, b = reductions.arguments_of_merge(name, like)
        self.compute(merged := reductions.REDUCTIONS[name].merge(a, b))
        self.line(f"return {result.format(text.listed(map(self.typed, merged)))}")
        return self.definitions.add(f"merge_{name}", [each.name for each in a + b], *self.lines)

    def update(self, state: Expr, value: Expr) -> None:
        self.line(f"{self.text(state)} = {self.text(value)}")

    def text(self, node: Expr) -> Text:
        if node in self.known:
            return self.known[node]
        match node:
            case Const():
                return text.literal(node.value)
            case Param() | Size():
                return Text(self.argument(node))
            case Symbol():
                return Text(node.name)
        assert isinstance(node, Apply), f"{type(node).__name__} is used before it is written"
        return self.apply(node)

    def variable(self, variable: Var) -> str:
        if variable not in self.variables:
            self.variables[variable] = self.names.new(text.index_name(len(self.variables)))
        return self.variables[variable]

    def argument(self, value: Argument) -> str:
        if value not in self.arguments:
            self.arguments[value] = self.names.new(self._argument_name(value))
        return self.arguments[value]

    def signature(self) -> dict[str, Argument]:
        """Buffers, then numbers, then sizes, which is the order that launches rely on."""

        def rank(value: Argument) -> tuple[int, str]:
            if isinstance(value, Size):
                return 2 + [Var, str, tuple].index(type(value.role)), self.arguments[value]
            return isinstance(value, Param), ""

        return {self.arguments[value]: value for value in sorted(self.arguments, key=rank)}

    def element_name(self, load: Load) -> str:
        """x[i, 2] is called x_i2."""
        index = [
            self.variables[at] if isinstance(at, Var) else str(abs(at.value)) if isinstance(at, Const) else ""
            for at in load.args
        ]
        base = self.argument(load.buffer).removesuffix("_packed")
        return f"{base}_{''.join(index) or 'value'}"

    def _argument_name(self, value: Argument) -> str:
        if isinstance(value, Buffer):
            return value.name
        if isinstance(value, Param):
            return f"c{sum(isinstance(each, Param) for each in self.arguments)}"
        if isinstance(value.role, Var):
            return f"n_{self.variable(value.role)}"
        if isinstance(value.role, tuple):
            return f"{self.argument(value.role[0])}_stride{value.role[1]}"
        return value.role

    @staticmethod
    def noun(node: Apply) -> str:
        if not node.dtype.is_floating_point:
            return "flag" if node.dtype == torch.bool else "index"
        is_scale = not node.free and node.op in ("mul", "div", "cast", "within_float32")
        return "scale" if is_scale else _NOUNS.get(node.op, "value")
