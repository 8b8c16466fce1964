"""Scalar primitives, and the scan of one block, as calls of torch."""

from __future__ import annotations

from collections.abc import Sequence

from ... import ir
from ...ir import Apply, Const, Expr, Size, ops
from .. import text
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
    # The code for the device, here that of a merge function's first argument.
    device = "a.device"

    def _tensor(self, number: Text, like: Expr) -> Text:
        return text.call("torch.scalar_tensor", number, f"dtype={like.dtype}", f"device={self.device}")

    def typed(self, node: Expr) -> Text:
        return self._tensor(self.text(node), node) if isinstance(node, Const | Size) else self.text(node)

    def apply(self, node: Apply) -> Text:
        op, args = node.op.removeprefix("rounded_").removeprefix("fast_"), node.args
        if op == "if_any":
            return Text(f"{self.text(args[1])} if {self.typed(args[0]).at(text.ATOM)}.any() else 0", 0)
        if op in ("tile_min", "tile_max"):
            return Text(f"{self.text(args[0]).at(text.ATOM)}.{op.removeprefix('tile_')}()")
        if op == "cast":
            return Text(f"{self.typed(args[0]).at(text.ATOM)}.to({node.dtype})")
        if op in ops.BITCASTS:
            return Text(f"{self.typed(args[0]).at(text.ATOM)}.view({node.dtype})")
        if op in ("neg", "not"):
            return text.prefix("-" if op == "neg" else "~", self.typed(args[0]))
        if op in text.OPERATORS:
            return text.infix(self.typed(args[0]), *text.OPERATORS[op], self.text(args[1]))
        if op == "quotient":
            return text.call("torch.div", *map(self.typed, args), 'rounding_mode="trunc"')
        return text.call(f"torch.{op}", *map(self.typed, args))

    def scanned(self, scan: ir.Fold, state: Sequence[Expr], dim: int) -> str:
        """The running states within a block."""
        first = self.text(state[0]).at(text.ATOM)
        if scan.reduction in ("sum", "prod"):
            return f"{first}.cum{scan.reduction}({dim}, dtype={state[0].dtype})"
        if scan.reduction in ("max", "min"):
            return f"{first}.cum{scan.reduction}({dim}).values"
        if scan.reduction in ("last_argmax", "last_argmin"):
            best, at = self.assign_all(["best", "at"], f"{first}.cum{scan.reduction[-3:]}({dim})")
            return f"{best}, {self.text(state[1])}.expand_as({first}).gather({dim}, {at})"
        if scan.reduction == "float_prod":
            flags = self.text(state[1]).at(text.ATOM)
            return f"{first}.cumprod({dim}), {flags}.cumsum({dim}, dtype=torch.int32).sign()"
        merge = TorchWriter(self.definitions).write_merge(scan.reduction, state, result="[{}]")
        tree = self.definitions.add("scan", ["merge", "dim", "*states"], _SCAN)
        return text.call(tree, merge, dim, *map(self.text, state)).code + "[0]" * (len(state) == 1)
