"""Turns one of torch's calls into deferred values, or raises `Unsupported` to leave it to torch."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyops._codegen.vocabulary import HALVES, SHORT_AXIS, dense_strides
from lazyops._compat import torch_internals
from lazyops._compat.numpy_inputs import python_number, torch_dtype
from lazyops._compat.torch_modes import has_own_dispatch
from lazyops._errors import DeviceError, DTypeError, Unsupported
from lazyops._evaluation.evaluate import nonzero_positions
from lazyops._frontends import torch_functions
from lazyops._frontends.fuse import (
    autocast,
    boxes,
    equivalents,
    halves,
    layers,
    layouts,
    long_tail,
    memory,
    randomness,
    reshapings,
    routes,
    selections,
    writes,
)
from lazyops._frontends.fuse.deferred import (
    Deferred,
    Function,
    View,
    mapped,
    needs_gradient,
    rebuilt,
    root_of,
    tensors_in,
    views_above,
)
from lazyops._frontends.fuse.tape import Twin, twin_of
from lazyops._frontends.fuse.values import Values
from lazyops._frontends.methods.binning import Histogram
from lazyops._frontends.methods.reductions import ValuesAndIndices
from lazyops._frontends.methods.scans import Scannable
from lazyops._frontends.torch_functions.factories import FACTORIES
from lazyops._graph import CPU, Node, Shape, gathers, leaves, reductions, views
from lazyops._graph.elementwise import alias, describe, is_inexact, rounded
from lazyops._graph.expression import Expression

# Each read of a formula searches through all the writes to its parts, so a table is better off in memory.
MAX_WRITES_TO_DECLARED = 4
MAX_WRITES_TO_PAIRWISE = 64
# More views of one value than this are taken to come from a loop.
MAX_DISTINCT_VIEWS = 8

_DATA = (Tensor, np.ndarray, np.generic)
_RESPELLED = {"torch.where", "nonzero", "argwhere", "tensor_split", "masked_select", "__getitem__"}
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def as_formula(values: Values, name: str, function: Function, args: Any, kwargs: Any) -> Any:
    if name in reshapings.NAMES and not kwargs and (plain := reshapings.plain_arguments(args)) is not None:
        values.keep_graph_short()
        return _reshaped(values, name, function, args, plain)
    if args and not kwargs and _is_ordinary(name):
        values.keep_graph_short()
        if name == "nn.linear":
            return _layer(values, function, layers.operands_of(*args))
        return _attempted(_result, values, name, function, args, kwargs)
    is_write = writes.written_argument(name, args, kwargs) is not None
    is_spelled = is_write or torch_functions.is_known(name) or name in FACTORIES or name in routes.COPIES
    if not is_spelled and not long_tail.is_wanted(values, name, args, kwargs):
        raise Unsupported("the compiler lacks it")
    if name in routes.OF_OBJECTS:
        raise Unsupported("it needs the elements")
    if name in routes.LEAVING_ARRAYS_TO_NUMPY and any(isinstance(each, np.ndarray) for each in args):
        raise Unsupported("torch leaves an array to NumPy, which has other dtypes (use torch.as_tensor)")
    if routes.is_better_in_torch(name, args, kwargs, values):
        raise Unsupported("torch is quicker")
    if randomness.draws_numbers(name, args, kwargs) and not randomness.is_on_pairs(
        values, name, args, kwargs
    ):
        raise Unsupported("its random numbers are torch's own")
    values.keep_graph_short()
    if name == "nn.linear":
        return _layer(values, function, layers.operands_of(*args, **kwargs))
    is_where = name == "torch.where" and len(args) + len(kwargs) == 1
    if (name in ("nonzero", "argwhere") or is_where) and not is_write:
        return _positions(values, tensors_in((args, kwargs))[0], is_where or kwargs.get("as_tuple", False))
    if name == "tensor_split" and args[1:] and getattr(args[1], "dtype", None) is torch.int64:
        args = (args[0], values.read(args[1], name, "they decide the shapes").tolist(), *args[2:])
    if name == "masked_select" and not is_write:
        args, kwargs = selections.alike(values, *args, **kwargs), {}
        name, function = "__getitem__", Tensor.__getitem__
    if name == "__getitem__" and not writes.is_basic(args[1]):
        source, key = selections.unnested(values, *args)
        args = (source, _subscript(values, key, source))
        if routes.only_views(name, args):
            raise Unsupported("it is a view")
    elif name == "__setitem__" and not writes.is_basic(args[1]) and values.has_pairs(args[0]):
        args = (args[0], _subscript(values, args[1], None), args[2])
    if not args and "input" in kwargs:
        args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
    return _attempted(_write if is_write else _result, values, name, function, args, kwargs)


@functools.lru_cache(maxsize=4096)
def _is_ordinary(name: str) -> bool:
    """Whether a call without keywords needs none of the checks and respellings in `as_formula`."""
    apart = (routes.OF_OBJECTS, routes.LEAVING_ARRAYS_TO_NUMPY, randomness.NAMES, _RESPELLED)
    if any(name in names for names in apart) or routes.may_be_better_in_torch(name):
        return False
    return (torch_functions.is_known(name) or name in routes.COPIES) and not writes.writes_by_name(name)


def _attempted(build: Function, values: Values, name: str, function: Function, args: Any, kwargs: Any) -> Any:
    try:
        return build(values, name, function, args, kwargs)
    except (TypeError, DeviceError) as error:
        if isinstance(error, DTypeError) and _has_complex(args, kwargs):  # which torch may well take
            raise Unsupported(str(error)) from None
        # A tensor with no dimensions may stand for a number, or be on the CPU.
        rest, keywords = mapped((args[1:], kwargs), Tensor, functools.partial(_as_number, values))
        return build(values, name, function, (*args[:1], *rest), keywords)


def _has_complex(*arguments: Any) -> bool:
    found = tensors_in(arguments, (*_DATA, complex, torch.dtype))
    dtypes = (torch_dtype(getattr(each, "dtype", each)) for each in found)
    return any(isinstance(each, complex) or getattr(each, "is_complex", False) for each in dtypes)


def _layer(values: Values, function: Function, operands: list[Tensor]) -> Any:
    x, weight = operands[:2]
    outputs = layers.count_outputs(x, weight)
    if outputs > layers.MAX_ELEMENTS or values.has_pairs(operands, values.features):
        return _result(values, "nn.linear", function, operands, {})
    if layers.is_of_own_order(x, weight, outputs) or outputs * x.itemsize <= memory.spare_bytes(x.device):
        raise Unsupported("torch is quicker")
    copies = values.store(operands, "linear", "it is a layer", ())
    operands = [copies.get(id(each), each) for each in operands]
    result = _result(values, "nn.linear", function, operands, {})
    result.node.twin.layer = layers.Layer(list(map(values.node_of, operands)), result.records)
    values.largest_layer = max(values.largest_layer, outputs)
    values.declare(outputs)
    values.features = max(values.features, outputs * layers.is_narrow(weight))
    return result


def _positions(values: Values, flags: Tensor, as_tuple: bool) -> Any:
    if not flags.is_cuda and not values.has_pairs(flags):
        raise Unsupported("torch is quicker")
    if as_tuple and flags.ndim:
        return selections.positions(values, flags)
    node = values.node_of(flags, records=False)
    values.ran_apart["nonzero"] = None
    with values.reading(node):
        if values.has_pairs(flags):
            found: Any = selections.table(values, node)
            if isinstance(found, Deferred):
                return found
        else:
            found = nonzero_positions(node, as_tuple)
    if not as_tuple and node.shape:
        values.last_listing = reductions.nonzero(node), found
    return found


def _as_number(values: Values, value: Tensor) -> Any:
    if value.ndim:
        return value
    stored = values.read(value, "item", "it is a number")
    return stored.item() if stored.dtype in _INTEGERS else stored


def _subscript(values: Values, key: Any, source: Tensor | None) -> tuple[Any, ...]:
    """As a tuple, so that a lone index means what it does in torch. For a write there is no source."""
    as_number = functools.partial(_as_number, values)
    items: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, slice):
            items.append(slice(*mapped((item.start, item.stop, item.step), Tensor, as_number)))
        elif not isinstance(item, Tensor):
            item = mapped(item, Tensor, as_number) if isinstance(item, list) else item
            is_written_index = source is None and isinstance(item, list | range | np.ndarray) and len(item)
            items.append(torch.as_tensor(item, device=CPU) if is_written_index else item)
        elif item.dtype not in (torch.bool, torch.uint8):
            # To torch an integer with no dimensions is a number, and gives a view.
            items.append(item if torch_internals.in_transform() else as_number(item))
        elif source is None:
            items.append(item)
        elif selections.is_large_mask(values, item):
            selections.require_fit(source, key, item)
            items += selections.positions(values, item, source.device)
        else:
            mask = values.read(item, "indexing by a mask", "its result's shape depends on the data")
            items.append(mask.bool())
    return tuple(items)


class _Operands:
    """A call's arguments with formulas for tensors."""

    __slots__ = ("_given", "_name", "_records", "_values", "args", "kwargs", "needs_gradient", "nodes")

    def __init__(self, values: Values, name: str, args: Any, kwargs: Any) -> None:
        self._values, self._name, self._given, self._records = values, name, args, torch.is_grad_enabled()
        # The contents of each tensor, by its `id`.
        self.nodes: dict[int, Node] = {}
        self.needs_gradient = False
        self.args = list(args)
        for place, each in enumerate(args):
            if (kind := type(each)) is Deferred or kind is Tensor:
                self.args[place] = self._lazy(each)
            elif kind is not int and kind is not float:
                self.args[place] = mapped(each, _DATA, self._lazy)
        self.kwargs = mapped(kwargs, _DATA, self._lazy) if kwargs else kwargs

    def _lazy(self, tensor: Any) -> Any:
        if not isinstance(tensor, Deferred):
            if not isinstance(tensor, Tensor):
                # NumPy may write to an array before it is read.
                return tensor.copy() if isinstance(tensor, np.ndarray) else python_number(tensor)
            if has_own_dispatch(tensor):
                raise Unsupported(f"it has an operand of class {type(tensor).__name__}")
        values = self._values
        node = self.nodes[id(tensor)] = values.node_of(tensor, self._records)
        if self._records and not self.needs_gradient:
            self.needs_gradient = needs_gradient(tensor)
        is_half = node.dtype in HALVES and values.rounds_halves
        is_rounded = is_half and halves.is_read_rounded(tensor, self._name, self._given, values.is_small)
        return Scannable._wrap(rounded(node) if is_rounded else node)

    @property
    def all(self) -> tuple[Any, Any]:
        return self.args, self.kwargs

    def twins(self, tensors: Sequence[Tensor]) -> list[Twin | None]:
        return [node.twin if node else None for node in map(self.nodes.get, map(id, tensors))]

    def own(self, node: Node) -> Node:
        """Values with one node would get the same memory, so an operand's node is wrapped."""
        return alias(node, node.dtype) if node in self.nodes.values() else node

    def require_accepted(self, name: str, call: layouts.Call | None, tensors: Sequence[Tensor]) -> None:
        """What torch refuses is left to it, and so gives its own error."""
        if call is not None and call.refusal is not None and routes.is_choosy(name, tensors):
            raise Unsupported(f"torch refuses {describe([*self.nodes.values()])} ({call.refusal})")


def _result(values: Values, name: str, function: Function, args: Any, kwargs: Any) -> Any:
    if name == "contiguous" and isinstance(args[0], Deferred) and routes.returns_operand(name, args, kwargs):
        return args[0]
    lazy = _Operands(values, name, args, kwargs)
    operands, keywords = lazy.args, lazy.kwargs
    if name in FACTORIES:
        node = FACTORIES[name](*operands, **{**keywords, "dtype": torch_dtype(keywords.get("dtype"))})
        like = layouts.call_of(Tensor.clone, args[:1], {})[0] if name.endswith("_like") else None
        strides = like.strides(0, node.shape) if like else dense_strides(node.shape)
        return values.new(node, False, Twin(node.shape, strides))
    if name in autocast.NAMES and torch_internals.in_autocast():
        operands, keywords = autocast.converted(name, (operands, keywords))
    if routes.returns_operand(name, args, kwargs):
        return args[0]
    is_view = None
    try:
        result = (
            operands[0]
            if name in routes.COPIES
            else torch_functions.call(name, operands, keywords, lazy=True)
        )
    except (Unsupported, TypeError) as refusal:
        may_be_numbers = any(not x.ndim for x in tensors_in((args[1:], kwargs)))
        if isinstance(refusal, DTypeError) or (isinstance(refusal, TypeError) and may_be_numbers):
            raise
        result, is_view, _ = long_tail.decomposed(values, name, function, (args, kwargs), lazy.all, refusal)
        if not tensors_in(result, Expression):
            return result
    is_single = isinstance(result, Expression)
    nodes = [result._node] if is_single else [part._node for part in result]
    must_copy = kwargs.get("copy") or is_view is False
    may_return_operand = name in routes.CONVERSIONS or name in randomness.DROPOUTS
    if may_return_operand and nodes[0] is operands[0]._node and not must_copy:
        return args[0]
    if name in routes.OF_MASKS and not values.has_pairs(args):
        values.declare(nodes[0].numel)
    values.has_searched |= name in ("topk", "sort", "argsort")
    is_decomposed = is_view is not None
    is_view = bool(args and nodes) and (is_view or routes.gives_view(name, args, nodes[0].shape))
    call, tensors = equivalents.call_of(name, function, args, kwargs, nodes, is_view)
    if call.refusal is not None:
        lazy.require_accepted(name, call, tensors)
    has_gradient = lazy.needs_gradient and name not in ("detach", "histc")
    sources = lazy.twins(tensors) if has_gradient else ()

    def deferred(position: int, node: Node) -> Tensor:
        if call.is_view and position in call.returned:
            return tensors[call.returned[position]]
        strides = equivalents.strides_of(name, node, call.strides(position, node.shape))
        twin = Twin(node.shape, strides, sources if is_inexact(node.dtype) else (), call, position)
        if is_view and isinstance(root := root_of(tensors[0]), Deferred):
            _note_view(root, node)
        is_constant = is_decomposed and not long_tail.has_gradient(node)
        value = values.new(lazy.own(node), has_gradient and not is_constant, twin)
        if is_view:
            place = None if is_single else position
            value.view_of = _view(name, function, (args, kwargs), place, node.shape)
            value.base_node = values.contents(value.view_of.base)
        return value

    if is_single:
        parts: tuple[Tensor, ...] = (deferred(0, nodes[0]),)
    else:
        # The last is made first, so that the first one's gradient arrives first, as in torch's backward node.
        parts = tuple([deferred(position, nodes[position]) for position in reversed(range(len(nodes)))][::-1])
    if nodes and nodes[0].dtype in HALVES:
        halves.pass_on(name, args, parts, values.is_small)
    if is_single:
        return parts[0]
    if isinstance(result, ValuesAndIndices | Histogram):
        return getattr(torch.return_types, name)(parts)
    return rebuilt(result, list(parts)) if is_decomposed else parts


def _reshaped(values: Values, name: str, function: Function, args: Any, plain: Hashable) -> Any:
    """What `_result` gives, but from what it gave for an operand like this one if there has been any."""
    operand, records = args[0], torch.is_grad_enabled()
    source = values.node_of(operand, records)
    key = reshapings.key_of(name, function, operand, source, plain)
    if (known := reshapings.known.get(key)) is None:
        result = _attempted(_result, values, name, function, args, {})
        if key is not None:
            reshapings.remember(key, source, result)
        return result
    node = Node(known.kind, known.attr, known.shape, source.dtype, (source,))
    has_gradient = records and needs_gradient(operand)
    twin = Twin(known.shape, known.strides, [source.twin] if has_gradient else (), known.call)
    if known.viewing and isinstance(root := root_of(operand), Deferred):
        _note_view(root, node)
    value = values.new(node, has_gradient, twin)
    if known.viewing:
        value.view_of = View(operand, *known.viewing, records)
        value.base_node = values.contents(operand)
    if node.dtype in HALVES:
        halves.pass_on(name, args[:1], (value,), values.is_small)
    return value


def _note_view(root: Deferred, view: Node) -> None:
    if len(root.views) <= MAX_DISTINCT_VIEWS:
        root.views = (*root.views, view)
    for each in (*root.views, view) if len(root.views) > MAX_DISTINCT_VIEWS else ():
        _pick_by_arguments(each)


def _pick_by_arguments(view: Node) -> None:
    """Make arguments of the positions that it picks on long axes, so that a loop's steps share their plan."""
    if view.kind != "view" or not view.numel or not boxes.is_plain_view(view):
        return
    source, coordinates = view.operands[0], views.moving_terms(view)
    picks = [size > SHORT_AXIS and not x.terms for size, x in zip(source.shape, coordinates, strict=True)]
    if any(picks) and not any(x.terms and x.offset for x in coordinates):
        places = (x.terms[0][0] if x.terms else leaves.scalar(x.offset, torch.int64) for x in coordinates)
        gather = gathers.pick(source, view.shape, dict(enumerate(places)), "clamp")
        view.become(gather)


class _StandIn:
    """For a view's operand, which must not be kept alive. Those beside the base only give their shapes."""

    __slots__ = ("shape",)

    def __init__(self, shape: Shape) -> None:
        self.shape = shape


def _view(name: str, function: Function, arguments: Any, position: int | None, shape: Shape) -> View:
    operands: list[tuple[Tensor, _StandIn]] = []

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return python_number(value)
        operands.append((value, new := _StandIn(value.shape)))
        return new

    template = mapped(arguments, (Tensor, np.generic), stand_in)
    viewed, base = operands[(position or 0) if name in routes.VIEWS_OF_EACH else 0]

    def chosen(result: Any) -> Any:
        return result if position is None else result[position]

    def of_node(node: Node) -> Node:
        def lazy(operand: _StandIn) -> Scannable:
            return Scannable._wrap(node if operand is base else leaves.filled(operand.shape, 0, node.dtype))

        args, kwargs = mapped(template, _StandIn, lazy)
        if torch_functions.is_known(name):
            view: Node = chosen(torch_functions.call(name, args, kwargs, lazy=True))._node
        else:
            view = chosen(torch_functions.decomposed(function, args, kwargs).result)._node
        return alias(view, view.dtype) if view is node else view

    def of_tensor(tensor: Tensor) -> Any:
        # Where the strides are not sure, torch's own may have allowed the view.
        if name in ("view", "view_as"):
            return tensor.reshape(shape)
        args, kwargs = mapped(
            template, _StandIn, lambda x: tensor if x is base else tensor.new_empty(()).expand(x.shape)
        )
        return chosen(function(*args, **kwargs))

    passes_gradient = name != "detach" and torch.is_grad_enabled()
    return View(viewed, of_node, of_tensor, passes_gradient)


def _write(values: Values, name: str, function: Function, args: Any, kwargs: Any) -> Any:
    target = args[0] if args and kwargs.get("out") is None else None
    if not isinstance(target, Deferred) or not isinstance(root := root_of(target), Deferred):
        raise Unsupported("it writes to memory")
    is_whole = root is target or (target.node.op in ("real", "imag") and views_above(target)[0] is target)
    is_partial = not is_whole or name in writes.BY_INDEX
    is_declared = is_partial and not values.has_pairs(root)
    if is_declared:
        given = [each for each in tensors_in(args[-1] if args[1:] else ()) if each.ndim]
        stays_lazy = all(map(values.is_large_formula, given)) if given else not values.is_small(root.node)
        if not stays_lazy or root.partial_writes >= MAX_WRITES_TO_DECLARED:
            raise Unsupported("it writes to memory")
    if is_partial and root.partial_writes >= MAX_WRITES_TO_PAIRWISE:
        raise Unsupported(f"a formula takes at most {MAX_WRITES_TO_PAIRWISE} writes to its parts")
    if name.removesuffix("_") in routes.VIEWS or (root.needs_gradient and not torch.is_grad_enabled()):
        raise Unsupported("it changes more than the elements")
    if len(root.views) > MAX_DISTINCT_VIEWS:  # a write needs them made again, as true views
        for view in views_above(target):
            view.base_node = None
    lazy = _Operands(values, name, args, kwargs)
    try:
        contents = writes.contents_after(name, lazy.args[0], lazy.args[1:], lazy.kwargs)
    except Unsupported as refusal:
        contents = long_tail.decomposed(values, name, function, (args, kwargs), lazy.all, refusal, True).first
    if root is not target:
        contents = writes.written_through(target.node, root.node, contents)
    call, tensors = None, tensors_in((args, kwargs))
    if randomness.draws_numbers(name, args, kwargs):  # a miniature would draw from the user's generator
        call, tensors = layouts.call_of(Tensor.mul_, (target, 2), {}, writes=True)
    elif name != "__setitem__":
        call, tensors = layouts.call_of(function, args, kwargs, writes=True)
    lazy.require_accepted(writes.out_of_place(name), call, tensors)
    sources = [twin_of(root.node), *lazy.twins(tensors[1:])]
    has_gradient = lazy.needs_gradient or root.needs_gradient
    # Through a view or an index, torch gives the base's gradient the base's layout.
    twin = Twin(
        root.node.shape,
        root.stride(),
        sources if has_gradient else (),
        call if root is target else None,
    )
    values.assign(root, lazy.own(contents), has_gradient, twin)
    root.partial_writes, root.is_declared = root.partial_writes + is_partial, is_declared
    return None if name == "__setitem__" else target
