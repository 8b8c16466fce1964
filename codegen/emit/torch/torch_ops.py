"""Scalar primitives, and the scan of one block, as calls of torch."""

from __future__ import annotations

from collections.abc import Sequence

from ... import ir
from ...ir import Apply, Const, Expr, Size, reductions
from .. import text
from ..module import Definitions
from ..text import Text
from ..writer import Writer

_SCAN = """\
    \"\"\"Merge neighbours up a tree, then pass the totals back down it.\"\"\"
    states = [state.clone() for state in torch.broadcast_tensors(*states)]
    rows = [state.movedim(dim, 0) for state in states]
    steps = [2**level for level in range(len(rows[0]).bit_length() - 1)]
    for first, step in [(step - 1, step) for step in steps] + [(2 * step - 1, step) for step in steps[::-1]]:
        later = [row[first + step :: 2 * step] for row in rows]
        earlier = [row[first :: 2 * step][: len(later[0])] for row in rows]
        for row, merged in zip(later, merge(*earlier, *later)):
            row.copy_(merged)
    return states"""


class TorchWriter(Writer):
    device: str

    def __init__(self, definitions: Definitions) -> None:
        super().__init__()
        self.definitions = definitions

    def _tensor(self, number: Text, like: Expr) -> Text:
        return text.call("torch.scalar_tensor", number, f"dtype={like.dtype}", f"device={self.device}")

    def tensor(self, node: Expr) -> Text:
        return self._tensor(self.text(node), node) if isinstance(node, Const | Size) else self.text(node)

    def apply(self, node: Apply) -> Text:
        op, args = node.op.removeprefix("rounded_"), node.args
        if op == "if_any":
            return Text(f"{self.text(args[1])} if {self.tensor(args[0]).at(text.ATOM)}.any() else 0", 0)
        if op in ("tile_min", "tile_max"):
            return Text(f"{self.text(args[0]).at(text.ATOM)}.{op.removeprefix('tile_')}()")
        if op == "cast":
            return Text(f"{self.tensor(args[0]).at(text.ATOM)}.to({node.dtype})")
        if op in ("neg", "not"):
            return text.prefix("-" if op == "neg" else "~", self.tensor(args[0]))
        if op in text.OPERATORS:
            return text.infix(self.tensor(args[0]), *text.OPERATORS[op], self.text(args[1]))
        if op == "quotient":
            return text.call("torch.div", *map(self.tensor, args), 'rounding_mode="trunc"')
        return text.call(f"torch.{op}", *map(self.tensor, args))

    def scanned(self, scan: ir.Fold, state: Sequence[Expr], dim: int) -> str:
        """The running states within a block."""
        first = self.text(state[0]).at(text.ATOM)
        if scan.reduction in ("sum", "prod"):
            return f"{first}.cum{scan.reduction}({dim}, dtype={state[0].dtype})"
        if scan.reduction in ("max", "min"):
            return f"{first}.cum{scan.reduction}({dim}).values"
        if scan.reduction in ("last_argmax", "last_argmin"):
            best, at = self.named(["best", "at"], state, f"{first}.cum{scan.reduction[-3:]}({dim})")
            return (
                f"{self.text(best)}, {self.text(state[1])}.expand_as({first}).gather({dim}, {self.text(at)})"
            )
        if scan.reduction == "float_prod":
            flags = self.text(state[1]).at(text.ATOM)
            return f"{first}.cumprod({dim}), {flags}.cumsum({dim}, dtype=torch.int32).sign()"
        a, b = reductions.arguments_of_merge(scan.reduction, state)
        writer, merged = TorchWriter(self.definitions), reductions.REDUCTIONS[scan.reduction].merge(a, b)
        writer.device = "a.device"
        writer.compute(merged)
        writer.line(f"return [{', '.join(writer.tensor(each).code for each in merged)}]")
        merge = self.definitions.add(f"merge_{scan.reduction}", [each.name for each in a + b], writer.lines)
        tree = self.definitions.add("scan", ["merge", "dim", "*states"], [_SCAN])
        return text.call(tree, merge, dim, *map(self.text, state)).code + "[0]" * (len(state) == 1)
