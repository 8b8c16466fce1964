"""Scalar primitives in Triton's language."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from ... import ir
from ...ir import Apply, Const, Expr, dtypes, ops
from ...library import triton_sorting
from .. import text
from ..text import Text
from ..writer import Writer
from . import division
from .assembly import MOVE

# Triton's plain float32 division and square root are approximate.
_CORRECTLY_ROUNDED = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn"}
_OPERATORS = text.OPERATORS | {"fast_div": ("/", 7), "quotient": ("//", 7), "fmod": ("%", 7)}

_INTEGER_POWER = """\
    base, exponent = tl.broadcast(base, exponent)
    result = tl.full(base.shape, 1, base.dtype)
    vanishes = (exponent < 0) & (tl.abs(base) != 1)
    for _ in range(8 * base.dtype.itemsize):
        result = tl.where((exponent & 1) != 0, result * base, result)
        base *= base
        exponent >>= 1
    return tl.where(vanishes, 0, result)"""

_WITHIN_FLOAT32 = """\
    size = tl.minimum(tl.maximum(tl.abs(x), 1.2e-38), 3.4e38)
    return tl.where((tl.abs(x) > 0) & (tl.abs(x) < float("inf")), tl.where(x < 0, -size, size), x)"""

_HASH = """\
    bits = (x.to(tl.int32, bitcast=True) + position * 0x3C6EF372) * 0x2C1B3C6D
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x297A2D39
    return bits ^ ((bits >> 13) & 0x7FFFF)"""

_POWER_OF_TWO = "    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)"
_UPPER_HALF = "    return (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)"

_FAST_LOG1P = """\
    \"\"\"From 0 to 1. A minimax fit, whose relative error is 1.3e-7.\"\"\"
    rest = tl.fma(tl.fma(tl.fma(x, 0.0053648106, -0.03006574), x, 0.079204455), x, -0.13753796)
    rest = tl.fma(tl.fma(tl.fma(tl.fma(rest, x, 0.19153652), x, -0.24857163), x, 0.33321324), x, -0.49999648)
    return tl.fma(rest, x * x, x)"""

_TANH = """\
    \"\"\"Good to 3 ulp, and with no branch. Near zero it is a minimax fit.\"\"\"
    size, square = tl.abs(x), x * x
    rest = tl.fma(tl.fma(square, -0.005704988, 0.020639088), square, -0.053739715)
    rest = tl.fma(tl.fma(rest, square, 0.13331442), square, -0.3333328)
    root = tl.rsqrt(tl.fma(tl.exp2(size * 2.88539), 0.5, 0.5))
    far = tl.fma(root * -1.0, root, 1.0)
    return libdevice.copysign(tl.where(size > 0.625, far, tl.fma(rest * square, size, size)), x)"""

OPAQUE = f"""\
    \"\"\"The same integers. Unless they are hidden from it, LLVM packs their comparisons' flags.\"\"\"
    return tl.inline_asm_elementwise("{MOVE}", "=r,r", [x], tl.int32, True, 1)"""

# The parameters and the body of each.
_HELPERS = {
    "fast_log1p": (["x"], _FAST_LOG1P),
    "within_float32": (["x"], _WITHIN_FLOAT32),
    "power_of_two": (["x"], _POWER_OF_TWO),
    "upper_half": (["x"], _UPPER_HALF),
    "hashed": (["x", "position"], _HASH),
    "integer_power": (["base", "exponent"], _INTEGER_POWER),
}


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{dtypes.name_of(dtype)}"


def filled(shape: tuple[int, ...], value: Expr) -> Text:
    assert isinstance(value, Const)
    if value.value == 0:
        return text.call("tl.zeros", shape, type_name(value.dtype))
    return text.call("tl.full", shape, text.literal(value.value), type_name(value.dtype))


def _is_hash(node: Expr) -> bool:
    return node.dtype == torch.int32 and ir.is_op(node, "mul") and any(ir.is_op(x, "xor") for x in node.args)


class TritonWriter(Writer):
    by_reciprocal: Collection[Expr] = ()

    def has_lanes(self, node: Expr) -> bool:
        return False

    def typed(self, node: Expr) -> Text:
        """A bare literal would take a type of Triton's choosing."""
        return filled((), node) if isinstance(node, Const) else self.text(node)

    def _beside_each_other(self, nodes: Sequence[Expr]) -> list[Text]:
        """Operands of an operator, where a literal takes the type of the tensor beside it."""
        if nodes[0].dtype == torch.bool or all(isinstance(node, Const) for node in nodes):
            return [self.typed(node) for node in nodes]
        return [self.text(node) for node in nodes]

    def apply(self, node: Apply) -> Text:
        op, args, is_float = node.op, node.args, node.args[-1].dtype.is_floating_point
        if op == "pow" and not is_float:
            op = "integer_power"
        if op == "cast":
            return text.call("tl.cast", self.typed(args[0]), type_name(node.dtype))
        if op in ops.BITCASTS:
            return Text(f"{self.typed(args[0]).at(text.ATOM)}.to({type_name(node.dtype)}, bitcast=True)")
        if op == "where":
            return text.call("tl.where", self.typed(args[0]), *self._beside_each_other(args[1:]))
        if op == "neg" and is_float:  # Triton's -x is 0 - x, which costs an addition and loses -0.0
            return self.apply_operator("mul", args[0], ir.const(-1, node.dtype))
        if op in ("neg", "not"):
            return text.prefix("-" if op == "neg" else "~", self.typed(args[0]))
        if node in self.by_reciprocal and self.has_lanes(node):
            return self._call(division.by_reciprocal(op, self.definitions), args)
        if op == "div" and node.dtype == torch.float32 and self.has_lanes(args[0]):
            return self._call(division.divide(self.definitions), args)
        if op in _CORRECTLY_ROUNDED and node.dtype == torch.float32:
            return self._call(_CORRECTLY_ROUNDED[op], args)
        if op == "lt" and _is_hash(args[0]) and self.has_lanes(args[0]):
            hidden = self._call(self.definitions.add("opaque", ["x"], OPAQUE), args[:1])
            return text.infix(hidden, *text.OPERATORS[op], self.text(args[1]))
        if op in _OPERATORS and not (op == "fmod" and is_float):
            return self.apply_operator(op, *args)
        if op in ("minimum", "maximum"):
            return self._extreme(op, args)
        if op in ("larger", "smaller") and args[0].dtype == torch.float32:
            return text.call(ops.OF_EXPRESSIONS[op].triton, *self._beside_each_other(args))
        if op == "add_product":
            return self._call("tl.fma", (*args[1:], args[0]))
        if op == "if_any":
            flags = text.call("tl.cast", self.typed(args[0]), "tl.int32")
            found = text.call("tl.max", flags) if self.has_lanes(args[0]) else flags
            return text.infix(found, "*", 7, self.text(args[1]))
        if op in ("tile_min", "tile_max"):
            value = self.text(args[0])
            return text.call(f"tl.{op.removeprefix('tile_')}", value) if self.has_lanes(args[0]) else value
        if op == "tile_mean":
            value = self.assign("terms", self.typed(args[0]))
            return Text(f"tl.sum({value}) / {value}.numel", 7) if self.has_lanes(args[0]) else value
        if op == "tanh" and node.dtype == torch.float32:
            return self._call(self.definitions.add(op, ["x"], _TANH), args)
        if op == "hilbert":
            cells = [f"cell_{axis}" for axis in range(len(args) - 1)]
            return self._call(self.definitions.add(op, ["bits", *cells], triton_sorting.hilbert(cells)), args)
        if op in _HELPERS:
            return self._call(self.definitions.add(op, *_HELPERS[op]), args)
        function = ops.OF_EXPRESSIONS[op].triton
        assert function, f"Triton has no spelling of {op}"
        if op in self.not_inlined and self.has_lanes(node):
            return self._call_apart(op, function, args)
        return self._call(function, args)

    def apply_operator(self, op: str, *args: Expr) -> Text:
        left, right = self._beside_each_other(args)
        symbol, precedence = _OPERATORS[op]
        return text.infix(left, symbol, precedence, right)

    def _call(self, function: str, args: Sequence[Expr]) -> Text:
        return text.call(function, *map(self.typed, args))

    def _call_apart(self, op: str, function: str, args: Sequence[Expr]) -> Text:
        """A function that is not inlined takes only scalars, and `map_elementwise` inlines its own."""
        listed = ", ".join(parameters := ["x", "y"][: len(args)])
        source = f"@triton.jit(noinline=True)\ndef $({listed}):\n    return {function}({listed})"
        called = self.definitions.add_source(f"{op}_apart", source)
        each = self.definitions.add(f"each_{op}", parameters, f"    return {called}({listed})")
        return text.call("tl.map_elementwise", each, *map(self.typed, args))

    def _extreme(self, op: str, args: Sequence[Expr]) -> Text:
        dtype = args[0].dtype
        if dtype == torch.float64:  # for which Triton's takes five times the instructions
            body = f"    return tl.where((a {'>' if op == 'maximum' else '<'} b) | (a != a), a, b)"
            return self._call(self.definitions.add(op, ["a", "b"], body), args)
        natural = dtype in (torch.float32, torch.int32)
        operands = self._beside_each_other(args) if natural else list(map(self.typed, args))
        keywords = ["propagate_nan=tl.PropagateNan.ALL"] if dtype.is_floating_point else []
        return text.call(f"tl.{op}", *operands, *keywords)

    def merge_function(self, name: ir.ReductionName, like: Sequence[Expr]) -> str:
        return TritonWriter(self.definitions).write_merge(name, like)
