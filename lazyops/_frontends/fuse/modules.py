"""A fused module: an instance of a subclass of the module's class, which shares the module's `__dict__`.

So the two have one set of parameters, children, hooks and modes, and differ only in `forward`.
"""

from __future__ import annotations

import copy
import functools
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lazyops._compat import torch_internals
from lazyops._compat.torch_dynamo import entry_point
from lazyops._frontends.fuse.fused import Fused

_INSPECTIONS = ("explain", "signature", "source")

# By the `id` of the plain class, which its subclass keeps alive.
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class FusedModule:
    """What each such subclass has first among its bases."""

    __slots__ = ()
    _lazyops_class: Any
    # Slots, which a module lacks if its class has made it, as for a slice of a Sequential.
    _lazyops_original: nn.Module
    _lazyops_own: dict[str, Any]

    def __init_subclass__(cls) -> None:
        """The plain class's own might enter this one in a registry, in its place."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__" and not issubclass(value, FusedModule):  # a lazy module has met its input
            _original_of(self).__class__ = value
        else:
            super().__setattr__(name, value)

    def __copy__(self) -> nn.Module:
        return _with_own(fused_module(copy.copy(_original_of(self))), _own_forward(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        original = copy.deepcopy(_original_of(self), memo)
        # One of its hooks may have led back here.
        fused = memo.setdefault(id(self), fused_module(original))
        return _with_own(fused, copy.deepcopy(_own_forward(self), memo))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return fused_module, (_original_of(self),), _own_forward(self) or None, None, None, _with_own


def fused_module(module: nn.Module) -> Any:
    """Pickles refer to it by this name."""
    if isinstance(module, FusedModule):
        return module
    fused = _sharing(_class_for(type(module)), module)
    object.__setattr__(fused, "_lazyops_original", module)
    object.__setattr__(fused, "_lazyops_own", {})
    torch_internals.share_distributed_state(module, fused)
    return fused


def _sharing(kind: type, module: Any) -> Any:
    other: Any = object.__new__(kind)
    object.__setattr__(other, "__dict__", vars(module))
    return other


def _slot(fused: Any, name: str) -> Any:
    try:
        return object.__getattribute__(fused, name)
    except AttributeError:
        return None


def _original_of(fused: FusedModule) -> Any:
    original = _slot(fused, "_lazyops_original")
    return _sharing(fused._lazyops_class, fused) if original is None else original


def _own_forward(fused: FusedModule) -> dict[str, Any]:
    """As torch's modules do, a copy leaves behind what `compile()` has set."""
    return {name: value for name, value in (_slot(fused, "_lazyops_own") or {}).items() if name == "forward"}


def _with_own(fused: Any, own: dict[str, Any]) -> Any:
    """Pickles refer to it by this name."""
    fused._lazyops_own.update(own)
    return fused


class _Own:
    """An attribute that says what a call does, and so is not shared with the original."""

    def __init__(self, name: str) -> None:
        self._name = name

    @entry_point
    def __get__(self, fused: Any, owner: Any = None) -> Any:
        if fused is not None and self._name in (own := getattr(fused, "_lazyops_own", {})):
            return own[self._name]
        return (owner if fused is None else fused)._lazyops_forward if self._name == "forward" else None

    def __set__(self, fused: Any, value: Any) -> None:
        object.__setattr__(fused, "_lazyops_own", {**(_slot(fused, "_lazyops_own") or {}), self._name: value})

    def __delete__(self, fused: Any) -> None:
        if self._name not in (own := _slot(fused, "_lazyops_own") or {}):
            raise AttributeError(self._name)
        del own[self._name]


class _Inspection:
    """A method of fused functions. It gives way to a child, a parameter or a buffer of the same name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, fused: Any, owner: type | None = None) -> Any:
        if fused is None:
            return self
        try:
            return fused.__getattr__(self._name)
        except AttributeError:
            return getattr(Fused(fused), self._name)


def _class_for(plain: Any) -> type:
    with _lock:
        if (kind := _classes.get(id(plain))) is None:
            members = {
                "__slots__": ("_lazyops_original", "_lazyops_own"),
                "_lazyops_class": plain,
                "_lazyops_forward": _fused_forward(plain),
                # Libraries know a model by these, as `save_pretrained` does.
                **{name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")},
                **{name: _Inspection(name) for name in _INSPECTIONS if not hasattr(plain, name)},
                **{name: _Own(name) for name in ("forward", torch_internals.COMPILED_CALL)},
            }
            bases = FusedModule, plain
            kind = types.new_class(plain.__name__, bases, exec_body=lambda body: body.update(members))
            _classes[id(plain)] = kind
        return kind


def _fused_forward(plain: Any) -> Callable[..., Any]:
    is_scripted = issubclass(plain, torch.jit.ScriptModule)

    def plain_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "forward" in module.__dict__:  # someone has wrapped the original's
            return module.__dict__["forward"](*args, **kwargs)
        if is_scripted:  # its class has none
            return _original_of(module).forward(*args, **kwargs)
        return super(FusedModule, module).forward(*args, **kwargs)

    fused = Fused(plain_forward)

    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return fused(module, *args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # Dynamo limits the graphs of each code object
    return forward if is_scripted else functools.update_wrapper(forward, plain.forward, updated=())
