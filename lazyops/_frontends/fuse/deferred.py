"""The tensors that a fused function sees in place of the results of its operations."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from lazyops._compat import torch_internals, torch_modes
from lazyops._errors import unsupported
from lazyops._frontends.fuse.hooks import Bypassed
from lazyops._graph import Node
from lazyops._graph.expression import Pending

Function = Callable[..., Any]
# How torch takes a view, and whether gradients were enabled for it.
Viewing = tuple[Callable[[torch.Tensor], torch.Tensor], bool]
_ATOMS = {int, float, bool, str, slice, type(None), type(...)}


class Handler(Protocol):
    def handle(self, function: Function, args: Any, kwargs: Any) -> Any: ...
    def in_torch(self, name: str, function: Function, args: Any, kwargs: Any) -> Any: ...
    def lazy_node(self, value: Deferred) -> Node: ...
    def below_vmap(self, function: Function, args: Any, kwargs: Any) -> Any: ...


class View(NamedTuple):
    """How a value follows from the tensor whose memory it would share, so that it sees writes to that."""

    base: torch.Tensor
    of_node: Callable[[Node], Node]
    of_tensor: Callable[[torch.Tensor], torch.Tensor]
    passes_gradient: bool = False


def _part(name: str) -> Any:
    """torch sets `real` and `imag` in native code, which no function mode sees."""
    getter = getattr(torch.Tensor, name).__get__

    def setter(self: torch.Tensor, value: Any) -> None:
        part = getter(self)
        (part.copy_ if isinstance(value, torch.Tensor) else part.fill_)(value)

    return property(getter, setter)


class Deferred(torch.Tensor, Pending):
    """Has a shape, strides, a dtype and a device, and no memory. It stands for `node`.

    Once its elements are needed, the same object becomes an ordinary tensor.
    """

    node: Node
    handler: Handler
    view_of: View | None = None
    # The base's node when a view's own node was made.
    base_node: Node | None = None
    # Whether it was made with gradients enabled, and whether torch would say that it requires one.
    records: bool = True
    needs_gradient: bool = False
    # Whether gradients have been recorded that do not pass through it.
    is_bypassed: bool = False
    # For pairs of halves: whether they may meet one of their own elements that has been rounded.
    is_exact: bool = False
    # For a value that outlives its call: the slices that got memory without it, and how each is taken.
    slices: Sequence[tuple[torch.Tensor, Sequence[Viewing]]] = ()
    # The nodes of the first few views that were taken of it.
    views: Sequence[Node] = ()
    partial_writes: int = 0
    # Whether it held no data, as from `torch.zeros`, until parts of it were written to.
    is_declared: bool = False
    # For pairs: whether they have been an input of a layer that FSDP shards.
    has_entered_a_shard: bool = False

    real, imag = _part("real"), _part("imag")

    def lazy_node(self) -> Node:
        return self.handler.lazy_node(self)

    def is_conj(self) -> bool:
        if self.view_of is None or not self.node.dtype.is_complex:
            return False
        with torch_internals.without_torch_functions():
            return layout_from_root(self).is_conj()

    def attributes(self) -> dict[str, Any]:
        """Those that the function has set."""
        return {name: value for name, value in vars(self).items() if name not in _FIELDS}

    def become(self, tensor: torch.Tensor) -> None:
        """Take the place of a tensor that no Python code will use again.

        Native code may still hold what this was, so that lives on in `tensor`, as a view.
        """
        husk: Any = tensor
        own = {"node": self.node, "handler": self.handler, "needs_gradient": self.needs_gradient}
        husk.__dict__ = {**own, "view_of": View(self, lambda node: node, lambda base: base)}
        kind: Any = Bypassed if self.is_bypassed else type(tensor)
        slices, self.__dict__ = self.slices, self.attributes()
        torch_internals.swap_contents(self, husk)
        self.__class__, husk.__class__ = kind, Deferred
        for part, steps in slices:
            part.data = viewed(self.data, steps).copy_(part.data)

    def as_subclass(self, cls: Any) -> Any:
        return self.handler.in_torch("as_subclass", torch.Tensor.as_subclass, (self, cls), {})

    if not TYPE_CHECKING:  # torch's own annotations for these two do not describe them

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            """Reached only where no trace intercepts the call first, as after the function has returned."""
            return tensors_in((args, kwargs), Deferred)[0].handler.handle(function, args, kwargs or {})

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            """Reached from native code below autograd, as from an argument of `torch.func.vmap`."""
            values = tensors_in((args, kwargs), Deferred)
            records = torch.is_grad_enabled() and function.namespace != "c10d"
            if records and any(each.needs_gradient for each in values):
                raise unsupported(
                    "a value that needs a gradient cannot go into a torch.func transform or other native "
                    "code. Apply that to the fused function, or to its result"
                )
            in_torch = values[0].handler.in_torch
            with torch_modes.above_autograd():
                if (result := values[0].handler.below_vmap(function, args, kwargs or {})) is not None:
                    return result
                in_torch(str(function), lambda *stored: None, values, {})
            return in_torch(str(function), function, args, kwargs or {})


_TENSORS = {Deferred, torch.nn.Parameter}
_FIELDS = frozenset(Deferred.__annotations__)
# Python's and torch's own errors name an operand's class, which to the user is this.
Deferred.__name__ = "Tensor"


def needs_gradient(tensor: torch.Tensor) -> bool:
    """A view gains one with its base, by a write."""
    while isinstance(tensor, Deferred):
        if tensor.needs_gradient or tensor.view_of is None or not tensor.view_of.passes_gradient:
            return tensor.needs_gradient
        tensor = tensor.view_of.base
    return tensor.requires_grad


def bypass(values: Iterable[torch.Tensor]) -> None:
    for value in values:
        if isinstance(value, Deferred):
            value.is_bypassed = True


def root_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that owns the memory, which is a plain one if that memory exists."""
    while isinstance(tensor, Deferred) and tensor.view_of is not None:
        tensor = tensor.view_of.base
    return tensor


def views_above(tensor: torch.Tensor) -> list[Deferred]:
    """The views that lead from `root_of(tensor)` to it, in that order."""
    views = []
    while isinstance(tensor, Deferred) and tensor.view_of is not None:
        views.append(tensor)
        tensor = tensor.view_of.base
    return views[::-1]


def viewed(root: torch.Tensor, steps: Iterable[Viewing]) -> torch.Tensor:
    """Torch takes the views, so that they share memory as they would undecorated."""
    for of_tensor, records in steps:
        with torch.set_grad_enabled(records):
            root = of_tensor(root)
    return root


def layout_from_root(value: torch.Tensor) -> torch.Tensor:
    """A tensor with no data, the same strides, and the marks that torch's views leave, as of a conjugate."""
    root = root_of(value)
    like = torch.empty_strided(root.shape, root.stride(), dtype=root.dtype, device="meta")
    like = like.conj() if root.is_conj() else like
    return viewed(like, ((view.view_of.of_tensor, False) for view in views_above(value) if view.view_of))


def tensors_in(value: Any, kind: type | tuple[type, ...] = torch.Tensor) -> list[Any]:
    """As `mapped` would find them, but sooner."""
    found: list[Any] = []
    for item in value if type(value) is tuple or type(value) is list else (value,):
        if (own := type(item)) is kind or (own in _TENSORS and kind is torch.Tensor):
            found.append(item)
        elif own in _ATOMS:
            continue
        elif own is tuple or own is list:
            found += tensors_in(item, kind)
        elif own is dict:
            if item:
                found += tensors_in(tuple(item.values()), kind)
        elif isinstance(item, kind):
            found.append(item)
        elif isinstance(item, tuple):
            found += tensors_in(tuple(item), kind)
    return found


def operands_in(args: Any, kwargs: Any, kind: type = torch.Tensor) -> list[Any]:
    """Those of a call, which mostly has no keywords."""
    return tensors_in((*args, *kwargs.values()) if kwargs else args, kind)


def mapped(value: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """Apply a function to each instance of a class within tuples, lists and dicts."""
    if (own := type(value)) is not tuple and own is not list:
        if own in _ATOMS:  # `isinstance` is slow to say no
            return value
        if own is dict:
            old = list(value.values())
            new = mapped(old, kind, function) if old else old
            return value if new is old else dict(zip(value, new, strict=True))
        if isinstance(value, kind):
            return function(value)
        if not isinstance(value, tuple):
            return value
    items = None
    for place, item in enumerate(value):
        if type(item) not in _ATOMS and (new := mapped(item, kind, function)) is not item:
            items = items or list(value)
            items[place] = new
    if items is None:
        return value
    return own(items) if own is tuple or own is list else rebuilt(value, items)


def rebuilt(value: Any, items: list[Any]) -> Any:
    """A list or a tuple like `value`, with these items."""
    if all(map(operator.is_, items, value)):
        return value
    return value._make(items) if hasattr(value, "_make") else type(value)(items)
