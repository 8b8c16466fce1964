"""One call of a fused function. Each of torch's operations becomes a formula, or else runs in torch."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lazyops._compat import torch_internals, torch_modes
from lazyops._errors import MISTAKES, Unsupported, UnsupportedOperationError, unsupported
from lazyops._evaluation import overlaps, strides
from lazyops._evaluation.evaluate import listeners
from lazyops._frontends import torch_functions
from lazyops._frontends.fuse import (
    attempts,
    attention,
    between,
    building,
    checkpoints,
    hooks,
    layouts,
    loops,
    routes,
    sharding,
    vmapped,
    writes,
)
from lazyops._frontends.fuse.deferred import (
    Deferred,
    Function,
    mapped,
    needs_gradient,
    operands_in,
    root_of,
    tensors_in,
)
from lazyops._frontends.fuse.outcome import Outcome
from lazyops._frontends.fuse.values import Values
from lazyops._frontends.methods.scans import Scannable
from lazyops._frontends.torch_functions import binning, factories
from lazyops._graph import Node, sampling
from lazyops._graph.expression import Expression
from lazyops._linalg.exponential_derivatives import matrix_exp

# What building a formula raises for arguments that it does not take. torch may take them, or else has its own
# error for them.
_REFUSALS = (Unsupported, TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError)
_LACKING = "the compiler lacks it"
_CUSTOM = "it is a custom autograd function"
_OUTSIDE = "it is outside the fused function"
_NATIVE = (_CUSTOM, "it is TorchScript")


class _Local(threading.local):
    trace: Trace | None = None


_local = _Local()


def is_recording() -> bool:
    return _local.trace is not None and _local.trace.is_recording()


def current() -> Trace | None:
    """The call of a fused function whose operations become formulas just now."""
    return _local.trace if is_recording() else None


def _native_call(name: str, call: Function, args: Any, kwargs: Any, kind: str) -> Any:
    if is_recording() and checkpoints.is_reentrant(call):
        return checkpoints.without_reentry(*args, **kwargs)
    if (trace := current()) and torch_internals.saves_checkpoint_inputs(call):
        return trace.in_torch(name, call, (args[0], {}), {})  # torch will not run the code again
    if trace and sharding.watches_pairs(trace.values, call, args):
        return sharding.around_pairs(
            trace.values, lambda *rest: _native_call(name, call, rest, {}, kind), args
        )
    if is_recording() or tensors_in((args, kwargs), Deferred):
        return (_local.trace or Trace()).in_torch(name, call, args, kwargs, f"it is {kind}")
    return call(*args, **kwargs)


def _watched_forward(name: str, forward: Function) -> Function:
    """For a custom function whose `apply` went unseen. torch has taken its arguments' history by now."""
    if (trace := current()) is None or torch.is_grad_enabled():
        return forward

    @functools.wraps(forward)
    def in_torch(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, Deferred) and each.requires_grad for each in (*args, *kwargs.values())):
            raise unsupported(
                f"with torch {torch.__version__}, fuse cannot follow a gradient through an alias of "
                f"{name}.apply. Call {name}.apply itself"
            )
        return trace.in_torch(name, forward, args, kwargs, _CUSTOM)

    return in_torch


_NATIVE_CALLS = torch_modes.NativeCalls(_native_call, _watched_forward)


class TorchView(NamedTuple):
    function: Function
    base: Tensor
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Tensor | Sequence[Tensor]


class Trace(TorchFunctionMode):
    def __init__(self, is_pure: bool = False, allows_kernels: bool = False) -> None:
        """`allows_kernels` says whether torch's fused kernels may keep calls of its attention."""
        super().__init__()
        self._allows_kernels, self._is_in_module = allows_kernels, False
        self.values = Values(self, is_pure)
        self._is_pure, self._follows_vmap = is_pure, False
        self._between = between.Between(self.values)
        self.checkpoints = checkpoints.Checkpoints(self.values)
        # Only a call that is run has them, and not one that is inspected or kept as a formula.
        self.loops: loops.Loops | None = None
        self.ran_in_torch: dict[str, None] = {}
        # The views that torch took of real tensors, or None once it has done anything else.
        self.views: list[TorchView] | None = []
        # How many programs have run meanwhile. Their results may have decided what was built, as when
        # `one_hot` counts its classes.
        self.evaluations = 0
        self.seeds: list[sampling.Seed] = []
        self._level = torch_internals.transform_level()
        # While it is set, torch's operations are this package's own, or inside one that runs in torch.
        self._busy = True

    def is_recording(self) -> bool:
        return not self._busy and torch_internals.transform_level() == self._level

    def record(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome:
        torch_modes.refuse_tracers()
        outer = _local.trace
        self.values.begin((args, kwargs))
        _local.trace, self._busy = self, False
        listening = listeners.set((*listeners.get(), self._count_evaluation))
        seeding = sampling.seeds.set(self.seeds)
        try:
            with torch_modes.beneath_function_modes(self), _WATCHER, _NATIVE_CALLS:
                try:
                    returned = function(*args, **kwargs)
                finally:
                    if not self.values.inputs.are_watched:
                        _WATCHER.__enter__()
        except BaseException:
            self.abandon()
            raise
        finally:
            _local.trace, self._busy, self.values.arguments = outer, True, None
            listeners.reset(listening)
            sampling.seeds.reset(seeding)
            self.checkpoints.close()
            if self.loops is not None:
                self.loops.saving.close()
        with torch_internals.without_torch_functions():
            return Outcome(self.values, returned)

    def _count_evaluation(self) -> None:
        self.evaluations += 1

    def abandon(self) -> None:
        """What the function has left elsewhere stays a formula, of the inputs as they are now."""
        with torch_internals.without_torch_functions(), suppress(UnsupportedOperationError):
            self.values.inputs.take_copies()

    def node_of(self, tensor: Tensor) -> Node:
        with torch_internals.without_torch_functions():
            return self.values.node_of(tensor, torch.is_grad_enabled())

    def lazy_node(self, value: Deferred) -> Node:
        """For a LazyTensor, which is evaluated unseen."""
        if value.needs_gradient and torch.is_grad_enabled():
            with torch_internals.without_torch_functions():
                self.values.watch(value)
        return self.node_of(value)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        in_loop, inputs, kwargs = self.loops, self.values.inputs, kwargs or {}
        if self.checkpoints.is_due() and self.is_recording():
            inputs.are_watched = inputs.are_watched or _WATCHER.return_if_alone()
            with _WATCHER.paused():
                return self._under_checkpoint(function, args, kwargs, types)
        if in_loop is not None and in_loop.is_in_torch and self.is_recording():
            # To pause the watcher takes as long as a small operation, so it leaves while it guards nothing.
            if inputs.are_watched and not inputs.are_awaited() and in_loop.saving.recorder is None:
                inputs.are_watched = not _WATCHER.leave_if_alone()
            if inputs.are_watched:
                with _WATCHER.paused():
                    result = in_loop.shortcut(function, args, kwargs)
            else:
                result = in_loop.shortcut(function, args, kwargs)
            if result is loops.UNKNOWN or in_loop.saving.recorder is not None:
                inputs.are_watched = inputs.are_watched or _WATCHER.return_if_alone()
            if result is not loops.UNKNOWN:
                return result
        elif torch_functions.name_of(function) in routes.FIELDS:  # which reach no dispatcher
            self.values.last_listing = None
            with torch_internals.without_torch_functions():
                return function(*args, **kwargs)
        with _WATCHER.paused():
            return self.handle(function, args, kwargs, types)

    def _under_checkpoint(self, function: Function, args: Any, kwargs: Any, types: Sequence[Any]) -> Any:
        self._busy = True
        try:
            self.checkpoints.follow()
        finally:
            self._busy = False
        return self.checkpoints.call(self.handle, function, args, kwargs, types)

    def handle(self, function: Function, args: Any, kwargs: Any, types: Sequence[Any] = ()) -> Any:
        name, self.values.last_listing = torch_functions.name_of(function), None
        if name in routes.METADATA:
            with torch_internals.without_torch_functions():
                return needs_gradient(args[0]) if name == "requires_grad" else function(*args, **kwargs)
        call = attention.Call(*args, **kwargs) if name == attention.SCALED_DOT_PRODUCT else None
        if call and call.has_causal_bias() and self.is_recording():
            with torch_modes.beneath_function_modes(self):
                return call.with_plain_mask().run()
        for kind in types:
            if issubclass(kind, Expression):
                return kind.__torch_function__(function, types, args, kwargs)
            if kind is not Deferred and kind is not Tensor and kind is not hooks.Bypassed:
                reason = f"it has an operand of class {kind.__name__}"
                return self.in_torch(name, function, args, kwargs, reason)
        if not self.is_recording():
            if not self._busy:
                return self._in_transform(name, function, args, kwargs)
            return self.in_torch(name, function, args, kwargs, _OUTSIDE)
        is_step = name in between.NAMES and not (self.loops and self.loops.is_in_torch)
        if is_step and self._between.takes(name, args, kwargs):
            return (
                self.in_torch(name, function, args, kwargs)
                if Deferred in types
                else function(*args, **kwargs)
            )
        if name == torch_internals.BASE and self.values.has_pairs(args):
            return None if (root := root_of(args[0])) is args[0] else root
        if name == "register_hook" and sharding.watches_pairs(self.values, args[-1], args):
            return sharding.hook_beneath(self.values, *args)
        if name in routes.EXPONENTIALS and len(operands := (*args, *kwargs.values())) == 1:
            if self.values.has_pairs(operands):
                return self._as_formula("linalg_matrix_exp", torch.linalg.matrix_exp, operands, {})
            result = self.in_torch("matrix_exp", matrix_exp, operands, {}, "it takes whole matrices")
            self.values.ran_apart["matrix_exp"] = self.ran_in_torch.pop("matrix_exp", None)
            return result
        if name == attention.MULTI_HEAD and attention.has_many_scores(*args):
            return self._through_module(function, args, kwargs)
        if call and self._leaves_to_torch(call):
            self.ran_in_torch[name] = None
            return self.in_torch(name, function, args, kwargs)
        if name in binning.IN_PLACE and self._scatters_pairs(args, kwargs):
            result = self.handle(binning.IN_PLACE[name], args, kwargs, types)
            return self.handle(Tensor.copy_, (args[0], result), {}, types)
        if name in routes.RESPELLED and args and isinstance(args[0], Deferred):
            with torch_internals.without_torch_functions():
                other = routes.respelled(name, args, kwargs)
            if other is not None:
                result = self.handle(*other, kwargs, types)
                if name == "data" and not isinstance(result, Deferred):  # a loop has left it to torch
                    return self.handle(function, (result,), kwargs)
                if name == "data":  # unlike `detach`, it keeps its writes from autograd
                    result.view_of = result.view_of._replace(of_tensor=operator.attrgetter("data"))
                return result
        if name in routes.MAY_ONLY_VIEW and routes.only_views(name, args) and not _hides_hooks(name, args[0]):
            if Deferred not in types:
                if self.loops is not None:
                    self.loops.note_view(name, function, args, kwargs)
                return self._view_in_torch(function, args, kwargs)
            if not self.values.has_pairs((args, kwargs)):
                return self.in_torch(name, function, args, kwargs)
        if name in factories.ON_THE_DEFAULT_DEVICE:
            kwargs = factories.with_default_device(kwargs)
        return self._as_formula(name, function, args, kwargs)

    def _in_transform(self, name: str, function: Function, args: Any, kwargs: Any) -> Any:
        """Under `torch.vmap` alone, the operators on formulas come back by `below_vmap`."""
        with torch_internals.without_torch_functions():
            is_lazy = vmapped.stays_lazy(self.values, tensors_in((args, kwargs)))
        if is_lazy:
            function, args = vmapped.without_custom_function(name, function, args)
        else:
            vmapped.warn()
        self._follows_vmap = is_lazy
        try:
            return self.in_torch(name, function, args, kwargs, _OUTSIDE)
        finally:
            self._follows_vmap = False

    def below_vmap(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The formula for an operator on whole batches, or None."""
        if _local.trace is not self or torch_internals.transform_level() != self._level:
            return None
        # No function mode sees the views by which vmap puts the axes of its result in order.
        is_last_view = not self._busy and function.is_view and self.values.has_pairs(args)
        if not self._follows_vmap and not is_last_view:
            return None
        was_busy, self._busy = self._busy, True
        try:
            with torch_internals.without_torch_functions():
                return vmapped.formula(self.values, function, args, kwargs)
        except _REFUSALS:
            vmapped.warn()
            return None
        finally:
            self._busy = was_busy

    def _through_module(self, function: Function, args: Any, kwargs: Any) -> Any:
        self._is_in_module = True
        try:
            with torch_modes.beneath_function_modes(self):
                return attention.body_of(function)(*args, **kwargs)
        finally:
            self._is_in_module = False

    def _scatters_pairs(self, args: Any, kwargs: Any) -> bool:
        with torch_internals.without_torch_functions():
            return routes.is_scatter_of_pairs(args, kwargs, self.values)

    def _leaves_to_torch(self, call: attention.Call) -> bool:
        with torch_internals.without_torch_functions():
            if self._allows_kernels and attention.suits_torchs_kernel(self.values, call, self._is_in_module):
                return True
            return attention.drops_few_weights(self.values, call)

    def _as_formula(self, name: str, function: Function, args: Any, kwargs: Any) -> Any:
        self._busy = True
        try:
            return self._built(name, function, args, kwargs)
        finally:
            self._busy = False

    def _built(self, name: str, function: Function, args: Any, kwargs: Any) -> Any:
        """Or in torch, where there is no such formula or torch is quicker."""
        before = self.evaluations, len(self.seeds)
        with torch_internals.without_torch_functions():
            try:
                result = building.as_formula(self.values, name, function, args, kwargs)
            except _REFUSALS as refusal:
                if isinstance(refusal, MISTAKES) and self.values.has_pairs((args, kwargs)):
                    if isinstance(refusal, TypeError) and name in routes.OPERATORS:
                        raise unsupported(str(refusal)) from None
                    raise
                reason = str(refusal)
                if not isinstance(refusal, Unsupported):
                    reason = f"it refuses these arguments ({reason})".replace(Scannable.__name__, "Tensor")
            else:
                if self.loops is not None:
                    is_repeatable = self._is_pure and self.views is not None and not self.evaluations
                    is_certain = (self.evaluations, len(self.seeds)) == before
                    made = tensors_in(result, Deferred) if is_certain else None
                    if instead := self.loops.after_formula(name, function, args, kwargs, made, is_repeatable):
                        del result, made  # or they would be computed too
                        return instead()
                if name in attempts.MAY_RAISE:
                    value = args[0] if name == "__setitem__" else result
                    attempts.raise_errors_now(self.values, name, value, Trace.record.__code__)
                return result
        if self.loops is not None:
            self.loops.before_torch(name, function, args, kwargs)
        return self.in_torch(name, function, args, kwargs, reason)

    def _view_in_torch(self, function: Function, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if self.views is None:
            return result
        self.views.append(TorchView(function, args[0], args[1:], kwargs, result))
        is_transformed = torch_internals.in_transform() or torch_internals.in_forward_mode()
        if len(self.views) > routes.MAX_REPEATED_VIEWS or tensors_in((args[1:], kwargs)):
            self.views = None
        elif type(result) is Tensor and not is_transformed:
            with torch_internals.without_torch_functions():
                is_recorded = result.requires_grad and result is not args[0]
                call = layouts.call_of(function, args, kwargs, is_view=True)[0] if is_recorded else None
                self.values.inputs.note_view(result, args[0], call)
        return result

    def in_torch(self, name: str, function: Function, args: Any, kwargs: Any, reason: str = _LACKING) -> Any:
        was_busy, self._busy, self.views = self._busy, True, None
        try:
            with torch_internals.without_torch_functions():
                operands = operands_in(args, kwargs)
                is_layer = self._between.note_layer(operands)
                if self.loops is not None:
                    self.loops.note_torch(name, args, kwargs)
                    if is_layer and not self._is_pure:
                        self.loops.end_run()
                if name == "__repr__" and self.values.has_pairs(args):
                    return f"tensor(<pairwise>, size={args[0].node.shape}, dtype={args[0].node.dtype})"
                copies = self._with_memory(name, operands, args, kwargs, reason)
                if copies:
                    args, kwargs = mapped((args, kwargs), Deferred, lambda value: copies[id(value)])
                versions = list(map(torch_internals.version_of, copies.values())) if copies else None
                self._before_writes(name, args, kwargs, reason)
            # A checkpoint would run the code again unfused, and find other tensors saved than it expects.
            with self.values.outside_checkpoints(), _WATCHER.paused():
                if self.loops is None:
                    result = function(*args, **kwargs)
                elif self.loops.is_in_torch and reason not in _NATIVE:
                    result = self.loops.saving.call(name, function, args, kwargs)
                else:
                    result = self.loops.saving.call_unseen(function, args, kwargs)
            if versions and versions != list(map(torch_internals.version_of, copies.values())):
                raise unsupported(f"{name} writes to a slice of a pairwise value, and cannot be fused")
            return result
        finally:
            self._busy = was_busy

    def _with_memory(
        self, name: str, operands: Sequence[Tensor], args: Any, kwargs: Any, reason: str
    ) -> dict[int, Tensor]:
        if wanted := hooks.gradients_wanted(name, args, kwargs):
            hooks.require_gradients(wanted)
        if Deferred not in map(type, operands):
            return {}
        if not routes.only_views(name, args):
            self.ran_in_torch[name] = None
        written = tensors_in(writes.written_argument(name, args, kwargs))
        return self.values.store(operands, torch_functions.short_name(name), reason, [*written, *wanted])

    def _before_writes(self, name: str, args: Any, kwargs: Any, reason: str) -> None:
        """Keep what the call changes from the formulas that were made before it."""
        written = None if reason in _NATIVE else writes.written_tensors(name, args, kwargs)
        if written is None or writes.is_opaque(name):
            self.checkpoints.spoil()
        if written != []:
            self.values.inputs.before_writing(written)
        if name in writes.HANDING_OUT_MEMORY:
            self.values.inputs.expose(args[0])
        if name in routes.RESHAPING:
            self.values.take_views()


def _hides_hooks(name: str, tensor: Tensor) -> bool:
    """Whether the gradient of a view of it could go past it, to its base."""
    if name in ("detach", "contiguous") or not tensor.requires_grad or tensor.numel() < overlaps.MIN_ELEMENTS:
        return False
    return not tensor.is_leaf and strides.overlaps_itself(tensor.shape, tensor.stride())


def _before_operator(written: Sequence[Any] | None) -> None:
    """For an operator that has passed below the function mode."""
    if (trace := _local.trace) is not None:
        roots = (root for root in map(root_of, tensors_in(written)) if not isinstance(root, Deferred))
        trace.values.inputs.before_writing(None if written is None else roots)
        trace.checkpoints.spoil()
        if trace.loops is not None:
            trace.loops.saving.forget()


_WATCHER = torch_modes.DispatchWatcher(_before_operator)
