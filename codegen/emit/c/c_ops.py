"""Scalar primitives in C.

A flag is an integer with all bits or none set. gcc leaves a loop scalar where C's own booleans come from
values of different widths, or from outside the loop.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ... import ir
from ...ir import Apply, Const, Expr, Param, Size, Var, dtypes, ops
from ...library import c_sorting
from ...library.source import Definitions
from .. import text
from ..text import Text
from ..writer import Writer

_TYPES = {torch.float32: "float", torch.float64: "double"}
# The narrowest type in a loop sets how many lanes its vectors have.
_TYPES |= dict.fromkeys(dtypes.HALVES, "uint32_t")
_ON_FLAGS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_INDEX_OPS = {"add", "sub", "mul", "neg", "minimum", "maximum", "quotient", "fmod"}
_ARITHMETIC = {"add": ("+", 6), "sub": ("-", 6), "mul": ("*", 7), "div": ("/", 7), "rest": ("%", 7)}
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103

# The parameters and body of those that are written for each dtype that needs them.
_INTEGER_FUNCTIONS = {
    "minimum": ("a b", "return b < a ? b : a;"),
    "maximum": ("a b", "return b > a ? b : a;"),
    "abs": ("a", "return a < 0 ? -a : a;"),
    "where": ("flag a b", "return b ^ ((a ^ b) & flag);"),
    "pow": (
        "a b",
        "if (b < 0) return a == 1 || a == -1 ? (b & 1 ? a : 1) : 0;\n"
        "{type} power = 1;\n"
        "for (; b; b >>= 1, a *= a) power *= b & 1 ? a : 1;\n"
        "return power;",
    ),
}
_WITHOUT_NAN = {"larger": "maximum", "smaller": "minimum"}
_WITHIN_FLOAT32 = (
    "double size = abs_f64(a);\n"
    "if (!(size > 0 && size < INFINITY)) return a;\n"
    "return copysign_f64(minimum_f64(maximum_f64(size, 1.2e-38), 3.4e38), a);"
)


def type_name(dtype: torch.dtype) -> str:
    """Of a number in a register."""
    return _TYPES.get(dtype) or f"{dtypes.name_of(dtype)}_t"


def stored_type(dtype: torch.dtype) -> str:
    return "uint8_t" if dtype == torch.bool else "uint16_t" if dtype in dtypes.HALVES else type_name(dtype)


def suffix(dtype: torch.dtype) -> str:
    return f"{'f' if dtype.is_floating_point else 'i' if dtype.is_signed else 'u'}{8 * dtype.itemsize}"


def literal(value: float, dtype: torch.dtype) -> Text:
    if dtype == torch.bool:
        return text.literal(-bool(value))
    if not dtype.is_floating_point:
        is_least = dtype.itemsize >= 4 and value == dtypes.lowest(dtype)
        return Text(f"INT{8 * dtype.itemsize}_MIN") if is_least else text.literal(value)
    is_single = dtype == torch.float32
    if math.isnan(value):
        return Text("NAN")
    if abs(value) >= (_FLOAT32_OVERFLOW if is_single else math.inf):
        return Text("INFINITY") if value > 0 else Text("-INFINITY", text.UNARY)
    number = text.literal(value)
    return number._replace(code=number.code + "f" * is_single)


def converted(value: Text, dtype: torch.dtype) -> Text:
    return Text(f"({type_name(dtype)}){value.at(text.UNARY)}", text.UNARY)


class CWriter(Writer):
    def __init__(self, definitions: Definitions, flushes: bool, flags: torch.dtype) -> None:
        super().__init__(definitions)
        self._flushes, self._flags = flushes, flags
        self._is_index: dict[Expr, bool] = {}

    def is_index(self, root: Expr) -> bool:
        """Such arithmetic cannot overflow, and only in 64 bits does a compiler vectorise its loads."""
        known = self._is_index
        for node in ir.walk([root], lambda x: x.args if isinstance(x, Apply) and x not in known else ()):
            if node in known:
                continue
            if ir.is_op(node, *_INDEX_OPS) or (ir.is_op(node, "cast") and node.dtype == torch.int64):
                is_index = all(known[arg] for arg in node.args)
            elif ir.is_op(node, "if_any"):
                is_index = known[node.args[1]]
            else:
                is_index = isinstance(node, Var | Size | Const)
            known[node] = is_index and node.dtype in (torch.int32, torch.int64)
        return known[root]

    def kind(self, dtype: torch.dtype) -> str:
        return type_name(self._flags if dtype == torch.bool else dtype)

    def as_flag(self, condition: Text | str) -> Text:
        return Text(f"-({self.kind(torch.bool)})({condition})", text.UNARY)

    def stored(self, node: Expr) -> Text:
        """As memory holds it, where true is 1."""
        value = self.typed(node)
        return Text(f"({value.at(text.UNARY)} & 1)") if node.dtype == torch.bool else value

    def bind(self, wanted: str, value: Text, node: Expr) -> Text:
        name, kind = self.names.new(wanted), "int64_t" if self.is_index(node) else self.kind(node.dtype)
        self.line(f"const {kind} {name} = {value};")
        return Text(name)

    def text(self, node: Expr) -> Text:
        if isinstance(node, Const) and node not in self.known:
            return literal(node.value, node.dtype)
        if isinstance(node, Param) and node.dtype == torch.bool and node not in self.known:
            return self.as_flag(f"{self.argument(node)} != 0")
        return super().text(node)

    def typed(self, node: Expr) -> Text:
        """An index is computed in 64 bits, whatever its dtype."""
        is_wider = self.is_index(node) and node.dtype == torch.int32 and not isinstance(node, Const)
        return converted(self.text(node), node.dtype) if is_wider else self.text(node)

    def apply(self, node: Apply) -> Text:
        op = node.op.removeprefix("rounded_").removeprefix("fast_")
        if op == "cast":
            return self._cast(node)
        is_index, dtype = self.is_index(node), node.dtype
        args = list(map(self.text if is_index else self.typed, node.args))
        if op in ops.BITCASTS:
            return converted(text.call(op, *args), dtype)
        if op == "hilbert":
            curve = c_sorting.hilbert(int(args[0].code), len(args) - 1)
            return text.call(self.definitions.add_source(op, curve), *args[1:])
        deciding = node.args[:1] if "shift" in op else node.args
        if dtype == torch.int64 and all(isinstance(arg, Const) for arg in deciding):
            args[0] = converted(args[0], dtype)
        if op in ("quotient", "fmod") and not dtype.is_floating_point:
            op = "div" if op == "quotient" else "rest"
        if node.args[-1].dtype == torch.bool:  # whose order is the reverse of their integers'
            op, dtype = _ON_FLAGS.get(op, op), self._flags
            args = args[::-1] if op in ir.COMPARISONS else args
        if (value := _operator(op, args, dtype)) is None:
            return text.call(self._function(op, torch.int64 if is_index else dtype), *args)
        if op in ir.COMPARISONS:
            return self.as_flag(value)
        return converted(value, dtype) if dtype.itemsize < 4 else value

    def _cast(self, node: Apply) -> Text:
        source = node.args[0]
        if source.dtype in dtypes.HALVES:
            return text.call(f"{dtypes.name_of(source.dtype)}_to_f32", self.text(source))
        if node.dtype in dtypes.HALVES:
            return text.call(f"f32_to_{dtypes.name_of(node.dtype)}", self.text(source))
        if node.dtype == torch.bool:
            return self.as_flag(f"{self.typed(source).at(6)} != 0")
        if source.dtype == torch.bool and node.dtype.is_floating_point:
            return text.call(f"where_{suffix(node.dtype)}", self.text(source), "1", "0")
        if source.dtype == torch.bool:
            return converted(self.stored(source), node.dtype)
        if self.is_index(node) and not isinstance(source, Const):
            return self.text(source)
        # No vector instruction of AVX2 converts 64-bit integers.
        narrow = source.args[0] if ir.is_op(source, "cast") and self.is_index(source) else source
        source = narrow if node.dtype.is_floating_point and narrow in self.known else source
        if source.dtype == torch.int64 and source.free and node.dtype.is_floating_point:
            return converted(text.call("i64_to_f64", self.typed(source)), node.dtype)
        return converted(self.typed(source), node.dtype)

    def _function(self, op: str, dtype: torch.dtype) -> str:
        name = f"{op}_{suffix(dtype)}"
        if op == "within_float32":
            return self._defined(op, dtype, "a", _WITHIN_FLOAT32)
        if not dtype.is_floating_point or op in _WITHOUT_NAN:
            parameters, body = _INTEGER_FUNCTIONS[_WITHOUT_NAN.get(op, op)]
            return self._defined(name, dtype, parameters, body.replace("{type}", type_name(dtype)))
        if op in self.not_inlined and dtype.is_floating_point:
            return self._apart(name, dtype, ["x", "y"][: len(ops.PRIMITIVES[op].takes)])
        return f"flushing_{name}" if name == "exp2_f32" and self._flushes else name

    def _apart(self, name: str, dtype: torch.dtype, parameters: list[str]) -> str:
        """The compiler makes a version for whole vectors, which loops over lanes then call."""
        kind = type_name(dtype)
        declared = ", ".join(f"{kind} {each}" for each in parameters)
        head = f"static __attribute__((noinline, const)) {kind} $({declared})"
        source = f"#pragma omp declare simd notinbranch\n{head} {{ return {name}({', '.join(parameters)}); }}"
        return self.definitions.add_source(f"{name}_apart", source)

    def _defined(self, name: str, dtype: torch.dtype, parameters: str, body: str) -> str:
        kind = type_name(dtype)
        head = f"INLINE {kind} $({', '.join(f'{kind} {each}' for each in parameters.split())})"
        lines = "".join(f"    {line}\n" for line in body.splitlines())
        block = f"{{\n{lines}}}" if "\n" in body else f"{{ {body} }}"
        return self.definitions.add_source(name, f"{head} {block}")


def _operator(op: str, args: Sequence[Text], dtype: torch.dtype) -> Text | None:
    if op in _ARITHMETIC:
        return text.infix(args[0], *_ARITHMETIC[op], args[1])
    if op == "add_product":
        return text.call(f"fma_{suffix(dtype)}", *args[1:], args[0])
    if op in ("neg", "not"):
        return text.prefix("-" if op == "neg" else "~", args[0])
    if op in ("shift_left", "shift_right"):  # a distance that is too large gives a result that is not used
        args = [args[0], Text(f"({args[1].at(text.UNARY)} & {max(8 * dtype.itemsize, 32) - 1})")]
    if op in text.OPERATORS:  # C ranks these unlike Python, and unlike what most readers expect
        bound = 6 if op in ir.COMPARISONS else text.UNARY
        return Text(f"{args[0].at(bound)} {text.OPERATORS[op][0]} {args[1].at(bound)}", 1)
    return None
