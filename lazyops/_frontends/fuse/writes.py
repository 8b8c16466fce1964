"""In-place operations as formulas for the new contents, for values that are too large to store."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lazyops._errors import DTypeError, ShapeError, Unsupported
from lazyops._frontends import torch_functions
from lazyops._frontends.fuse.deferred import tensors_in
from lazyops._frontends.torch_functions import draws, overwrites
from lazyops._frontends.torch_functions.general import Lazy, positions
from lazyops._gradients import transposes
from lazyops._graph import Node, shaping
from lazyops._graph.complexes import operations as complexes
from lazyops._graph.elementwise import cast, describe
from lazyops._graph.expression import Expression

_OPERATORS = (
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift",
)  # fmt: skip
_IN_PLACE_OPERATORS = {f"__i{name}__": f"__{name}__" for name in _OPERATORS} | {"__idiv__": "__truediv__"}
_PLAIN_INDICES = {int, type(None), *(np.dtype(code).type for code in np.typecodes["AllInteger"])}
# Whoever has the memory's address may write to it.
HANDING_OUT_MEMORY = {
    "numpy",
    "__array__",
    "__dlpack__",
    "data_ptr",
    "untyped_storage",
    "storage",
    "__cuda_array_interface__",
}
_CONVENTIONAL = re.compile(r"(nn\.|torch\.nn\.init\.|torch\..C\.\w+\.)?[\w=]+|torch\.where")
# These may write to an operand, though their names do not say so.
_WRITING_UNANNOUNCED = {
    "instance_norm", "nn.instance_norm", "nn.embedding", "nn.embedding_bag",
    "fused_moving_avg_obs_fake_quant",
}  # fmt: skip
BY_INDEX = {"__setitem__", "index_fill_", "index_put_", "masked_scatter_", "scatter_"}


def written_argument(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What a call writes to, if anything."""
    if kwargs and kwargs.get("out") is not None:
        return kwargs["out"]
    if writes_by_name(name) or (kwargs and kwargs.get("inplace")):
        return args[0] if args else next(iter(kwargs.values()), None)
    return None


@functools.lru_cache(maxsize=4096)
def writes_by_name(name: str) -> bool:
    base = name.removesuffix(".Tensor").removesuffix(".default")
    is_marked = base[-1] == "=" or (base[-1] == "_" and base[-2] != "_") or name in _IN_PLACE_OPERATORS
    return is_marked or name == "__setitem__" or name in HANDING_OUT_MEMORY


def written_tensors(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor] | None:
    """All that a call may write to, or None if it may run code that keeps to none of torch's conventions."""
    if (writes_any := _writes_any(name)) is None:
        return None
    written = (args, kwargs) if writes_any else written_argument(name, args, kwargs)
    return [] if written is None else tensors_in(written)


@functools.lru_cache(maxsize=4096)
def _writes_any(name: str) -> bool | None:
    """Whether it may write to each of its operands. None if it may write to even more."""
    if not _CONVENTIONAL.fullmatch(name) or name == "backward":
        return None
    # As an optimizer's kernels, which update their state too.
    is_private = name[0] == name[-1] == "_" and not name.startswith("__")
    return is_private or "batch_norm" in name or name in _WRITING_UNANNOUNCED


@functools.lru_cache(maxsize=4096)
def is_opaque(name: str) -> bool:
    """Whether it may do more than run torch's operators on its arguments."""
    is_raw = name in HANDING_OUT_MEMORY or name in ("apply_", "map_", "map2_")
    return is_raw or written_tensors(name, (), {}) is None


def is_basic(key: Any) -> bool:
    """Whether a subscript gives a view."""
    for item in key if isinstance(key, tuple) else (key,):
        if type(item) is slice:
            if not {type(item.start), type(item.stop), type(item.step)} <= _PLAIN_INDICES:
                return False
        elif type(item) not in _PLAIN_INDICES and item is not Ellipsis:
            return False
    return True


def out_of_place(name: str) -> str:
    return _IN_PLACE_OPERATORS.get(name) or name.removesuffix("_")


def contents_after(name: str, target: Lazy, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
    if name in _WRITES:
        result = _WRITES[name](target, *args, **kwargs)
    else:
        keywords = {key: value for key, value in kwargs.items() if key != "inplace"}
        result = torch_functions.call(out_of_place(name), [target, *args], keywords, lazy=True)
        fits = torch.can_cast(result.dtype, target.dtype) and keywords.get("dtype") in (None, target.dtype)
        if result.shape != target.shape or not fits:
            raise (ShapeError if fits else DTypeError)(
                f"{name}: the result, {describe([result._node])}, does not fit {describe([target._node])}"
            )
    return cast(result._node, target.dtype)


def _fill_diagonal(target: Lazy, fill_value: float, wrap: bool = False) -> Lazy:
    if target.ndim != 2 or wrap:
        raise Unsupported("it is lazy for a matrix, without wrap")
    rows, columns = (positions(target, size) for size in target.shape)
    return target.masked_fill(rows[:, None] == columns, fill_value)


def _set_item(target: Lazy, key: Any, value: Any) -> Lazy:
    if is_basic(key):
        part = target[key]
        return target._wrap(
            written_through(part._node, target._node, overwrites.broadcast_like(part, value)._node)
        )
    items = key if isinstance(key, tuple) else (key,)
    places = [k for k, item in enumerate(items) if not _is_whole(item)]
    indices = items[places[0] : places[-1] + 1] if places else ()
    axis = places[0] if places else 0
    if any(item is Ellipsis for item in items[:axis]):
        masks = (x for x in indices if isinstance(x, Expression) and x.dtype in (torch.bool, torch.uint8))
        axis = target.ndim - len(items[axis:]) - sum(mask.ndim - 1 for mask in masks)
    return overwrites.put(target, axis, indices, value)


def _is_whole(item: Any) -> bool:
    return item is Ellipsis or (isinstance(item, slice) and item == slice(None))


def written_through(view: Node, base: Node, contents: Node) -> Node:
    """The base's contents once a view of it has the given ones."""
    while view is not base:
        if view.op == "alias" and view.data is not None:  # a view that has become a selection
            view = view.data
        if view.kind == "reshape":
            contents = shaping.reshape(contents, view.operands[0].shape)
        elif view.kind == "view" and _shows_each_element_once(view):
            before = view.operands[0]
            contents = transposes.padded(view, contents, background=before) if view.numel else before
        elif complexes.is_reinterpretation(view):
            contents = complexes.written_through(view, contents)
        elif view.op != "alias":
            raise Unsupported("its target is not a plain view")
        view = view.operands[0]
    return contents


def _shows_each_element_once(view: Node) -> bool:
    used = {axis for _, terms in transposes.moving_terms(view) for axis, _ in terms}
    return not transposes.summed_axes(view) and len(used) == sum(size > 1 for size in view.shape)


_WRITES: dict[str, Callable[..., Lazy]] = {
    "copy_": overwrites.broadcast_like,
    "fill_": overwrites.broadcast_like,
    "zero_": functools.partial(overwrites.broadcast_like, value=0),
    "fill_diagonal_": _fill_diagonal,
    "__setitem__": _set_item,
    "index_fill_": overwrites.index_fill,
    "scatter_": overwrites.scatter,
    **draws.FILLS,
}
