"""Keeps what a mask leaves out from the gradients.

There the gradient is zero, but a slope may be infinite or NaN, as that of `log` on the diagonal of distances.
So the gradient is masked again after the slopes, and before it is summed. The forward pass does not change.
"""

from __future__ import annotations

from collections.abc import Generator

from lazyops._codegen.vocabulary import traversal
from lazyops._graph import Node, reductions, views, walk
from lazyops._graph.elementwise import detached_unless, is_inexact
from lazyops._selections.rebuilding import over

# Their slopes are numbers.
_LINEAR = {"add", "sub", "neg", "cast", "alias", "where", "detach_unless"}
_POLYNOMIAL = {"add", "sub", "neg", "cast", "alias", "mul", "abs"}

# A value, and flags of its rank or more.
_Masked = tuple[Node, Node]


def _is_number(node: Node) -> bool:
    return node.under("view", "cast").kind in ("scalar", "constant", "size")


def _covers(node: Node, flags: Node) -> bool:
    """Whether it has an element for each flag."""
    sizes = (*[1] * (len(flags.shape) - len(node.shape)), *node.shape)
    return all(own in (1, size) for own, size in zip(flags.shape, sizes, strict=True))


def is_linear(node: Node) -> bool:
    scales = node.op == "mul" and any(map(_is_number, node.operands))
    return node.op in _LINEAR or scales or (node.op == "div" and _is_number(node.operands[1]))


def _is_product(node: Node, flags: Node) -> bool:
    """Whether it is a dot or a distance of points. Its slopes are finite, and its kernels need it whole."""
    total = node.under("norm_root")
    if total.kind != "reduce" or reductions.name_and_axes(total)[0] != "sum":
        return False
    flags = views.unsqueeze(flags, total.axis - len(total.shape) - 1)
    below = walk(total.operands, lambda x: x.operands if x.kind == "map" and _covers(x, flags) else ())
    pairwise = (x for x in below if _covers(x, flags))
    return all(x.op in _POLYNOMIAL or _is_square(x) or x.under("view").numel < flags.numel for x in pairwise)


def _is_square(node: Node) -> bool:
    return node.op == "pow" and node.operands[1].kind == "constant" and node.operands[1].number == 2


def _under_view(view: Node, flags: Node) -> Node | None:
    """The flags for its source, if it only permutes and repeats."""
    source, added = view.operands[0], len(flags.shape) - len(view.shape)
    owners: dict[int, int] = {}
    for own, (offset, terms) in enumerate(views.moving_terms(view)):
        if source.shape[own] > 1:
            if offset or len(terms) != 1 or view.shape[terms[0][0]] != source.shape[own]:
                return None
            owners[terms[0][0] + added] = own
    if any(size > 1 and axis not in owners for axis, size in enumerate(flags.shape)):
        return None
    sizes = {own: flags.shape[axis] for axis, own in owners.items()}
    places = [views.following(owners[k]) if k in owners else views.FIRST for k in range(len(flags.shape))]
    return views.view(flags, [sizes.get(own, 1) for own in range(len(source.shape))], places)


class Guards:
    def __init__(self) -> None:
        self._guarded: dict[_Masked, Node] = {}
        # The nodes whose every way down is masked again.
        self._sealed: set[Node] = set()

    def __call__(self, value: Node, flags: Node) -> Node:
        """The value, for a reader whose gradient is zero where the flags are false."""
        return traversal.memoised(self._inside, (value, flags), self._guarded)

    def _inside(self, masked: _Masked) -> Generator[_Masked, Node, Node]:
        node, flags = masked
        is_constant = not is_inexact(node.dtype) or node.op == "detach"
        is_squared_distance = _is_square(node) and node.operands[0].op == "norm_root"
        if (
            is_constant
            or not _covers(node, flags)
            or _is_product(node.operands[0] if is_squared_distance else node, flags)
        ):
            return node
        below: Node | None = flags
        if node.kind == "view":
            below = _under_view(node, flags)
        elif node.kind in ("reduce", "amax"):
            added = len(flags.shape) - len(node.shape)
            below = views.with_axes(flags, [axis + added for axis in reductions.name_and_axes(node)[1]])
        elif node.kind == "cat":
            below = flags if flags.shape[node.axis - len(node.shape)] == 1 else None
        elif node.kind != "map":
            below = None
        if below is None:
            return node
        keeps_zeros, operands = node.kind in ("view", "cat") or is_linear(node), []
        for operand in node.operands:
            inner = yield operand, below
            operands.append(inner if keeps_zeros else self._masked(inner, below))
        result = over(node, operands)
        if all(each in self._sealed or not _has_slope(each) for each in operands):
            self._sealed.add(result)
        return result

    def _masked(self, value: Node, flags: Node) -> Node:
        if value in self._sealed or not _has_slope(value):
            return value
        self._sealed.add(result := detached_unless(flags, value))
        return result


def _has_slope(node: Node) -> bool:
    return is_inexact(node.dtype) and node.op != "detach" and not _is_number(node)
