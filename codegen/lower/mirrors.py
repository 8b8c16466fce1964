"""Shares the work on a pair with its mirror image, which the gradient to a set beside itself also takes."""

from __future__ import annotations

from .. import ir
from ..ir import Apply, Expr, Fold
from ..ir.tasks import Task

# To negate these operands negates the result exactly, but for the sign of a zero.
_ODD_IN = {
    **dict.fromkeys(("neg", "round", "trunc", "div"), ((0,),)),
    **dict.fromkeys(("add", "sub"), ((0, 1),)),
    "mul": ((0,), (1,)),
}


def shared(task: Task) -> Task:
    """Squares, sizes and sums' terms take a - b for b - a, if the task has both. None shows a zero's sign."""
    seen: set[Expr] = set()
    earlier: dict[Expr, Expr] = {}  # for a value, its opposite

    def opposites(node: Apply) -> list[Expr]:
        found = [ir.apply("sub", *node.args[::-1])] if node.op == "sub" else []
        for places in _ODD_IN.get(node.op, ()):
            if all(node.args[k] in earlier for k in places):
                args = (earlier[x] if k in places else x for k, x in enumerate(node.args))
                found.append(ir.apply(node.op, *args))
        return found

    def share(_: Expr, node: Expr) -> Expr:
        if isinstance(node, Fold) and node.reduction == "sum" and not node.running:
            (term,) = node.operands
            if ir.is_op(term, "mul") and term.args[1] in earlier:
                return ir.rebuild(node, (*node.span, term.args[0] * -earlier[term.args[1]]))
        if not isinstance(node, Apply) or not node.dtype.is_floating_point or node in seen:
            return node
        *others, last = node.args
        if last in earlier and node.op == "abs":
            return ir.apply("abs", earlier[last])
        if last in earlier and node.op in ("mul", "add_product") and others[-1] is last:
            return ir.apply(node.op, *others[:-1], earlier[last], earlier[last])
        earlier.update((node, each) for each in opposites(node) if each in seen)
        seen.add(node)
        return node

    return task.transformed(share)
