"""The base of LazyTensor that holds a call, and perhaps the node that the call gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lazyops._capture.recorder import items_of
from lazyops._codegen.vocabulary import traversal
from lazyops._frontends.methods.scans import Scannable
from lazyops._graph import Node
from lazyops._graph.expression import node_of


class Operation(NamedTuple):
    # As a stored program knows it. None for one of torch's functions, which is then `function`.
    name: str | None
    build: Callable[..., Any]
    function: Any = None


Call = tuple[Operation, Sequence[Any], Mapping[str, Any]]


class Form(dict[Any, Any]):
    """Stands for all expressions that differ only in their tensors' data and in some floats.

    Its items say what is known to come of an operation on such an expression.
    """

    __slots__ = ("calls", "like")
    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]

    def __init__(self, calls: int, node: Node) -> None:
        self.calls = calls
        # It has their shape, dtype and device, and no data.
        self.like = Scannable._wrap(Node("input", None, node.shape, node.dtype, (), node.device))


# Of an expression that takes no shortcut. It stays empty.
NO_FORM = Form(0, Node("input", None, (), torch.bool))


class Remembered(Scannable):
    __slots__ = ("_built", "_call", "_form", "_leaves", "_reduction")
    _built: Node | None
    # None if it cannot be made again by a call.
    _call: Call | None
    _form: Form
    # The tensors and floats that its form leaves open.
    _leaves: tuple[Any, ...]

    @property
    def _node(self) -> Node:
        return self._built or _build(self)

    @_node.setter
    def _node(self, node: Node) -> None:
        self._built, self._call, self._form, self._leaves = node, None, NO_FORM, ()

    @property
    def _origin(self) -> Any:
        if self._built is None:
            _build(self)
        return self._reduction

    @_origin.setter
    def _origin(self, origin: Any) -> None:
        self._reduction = origin

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        """The node alone, since forms belong to this process."""
        kinds = type(self).__mro__[: type(self).__mro__.index(Remembered)]
        names = ("_node", "_origin", *(name for kind in kinds for name in vars(kind).get("__slots__", ())))
        slots = {name: getattr(self, name) for name in names if hasattr(self, name) and name[:2] != "__"}
        return getattr(self, "__dict__", None), slots


def _unbuilt_operands(lazy: Remembered) -> list[Remembered]:
    assert lazy._call is not None
    return [each for each in items_of(lazy._call[1:]) if isinstance(each, Remembered) and each._built is None]


def _build(root: Remembered) -> Node:
    is_leaf = root._call is not None and root._call[0] is LEAF
    for lazy in (root,) if is_leaf else traversal.post_order([root], _unbuilt_operands):
        assert lazy._call is not None
        operation, args, kwargs = lazy._call
        if operation is LEAF and lazy._form is not NO_FORM:  # as the tensor was when it was wrapped
            like = lazy._form.like._node
            lazy._built = Node("input", None, like.shape, like.dtype, (), like.device, args[0])
        elif isinstance(result := operation.build(*args, **kwargs), tuple | list):
            lazy._leaves, lazy._built = tuple(result), result[0]._node
        else:
            if hasattr(result, "_origin"):
                lazy._reduction = result._origin
            lazy._built = result._node
    assert root._built is not None
    return root._built


def _wrapped(data: Any) -> Remembered:
    return Remembered._wrap(node_of(data))


LEAF = Operation("lazyops.LazyTensor", _wrapped)


def _part(whole: Remembered, position: int) -> Remembered:
    part: Remembered = whole._leaves[position]
    return part


# One of several lazy results. The LazyTensor of the call that gives them all holds them as its leaves.
PART = Operation("part", _part)
