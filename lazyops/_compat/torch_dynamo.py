"""Dynamo's private interface. Dynamo takes a second to import, so only what it runs itself imports it."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper

F = TypeVar("F", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame


def run_while_tracing(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def entry_point(function: F) -> F:
    """Dynamo may inline it. But if a graph breaks there, it runs eagerly, and so does all that it calls."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def in_subgraph(
    wrap: Callable[..., Any], function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Dynamo makes a graph of the function, with its guards, and later `wrap(graph)` is called in its place.

    If the function breaks the graph, `wrap(function)` is called, with Dynamo off.
    """
    return dynamo_bypassing_wrapper(wrap, function, *args, **kwargs)


@run_while_tracing
def must_not_break() -> bool:
    """Whether Dynamo has been given `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)


@run_while_tracing
def call_site() -> str:
    """Where Dynamo is. It is the same when Dynamo starts again."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frame: Any = InstructionTranslator.current_tx().output.current_tx
    places = []
    while frame is not None:
        places.append(f"{id(frame.f_code)}:{frame.lineno}")
        frame = frame.parent
    return " ".join(places)


def _log() -> Any:
    """It lasts for all attempts to compile one frame."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().speculation_log


@run_while_tracing
def must_break(site: str) -> bool:
    return site in vars(_log()).get("lazyops_breaks", ())


def break_at(site: str, reason: str) -> None:
    """For a backend, which learns of an obstacle after Dynamo has gone past it."""
    vars(_log()).setdefault("lazyops_breaks", set()).add(site)
    _log().clear()
    compile_again(reason)


def with_side_effects(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """In a subgraph, it may then change Python objects. The tensors that it leaves there must be returned."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
        function, *args, **kwargs
    )


def held_tensors(result: Any, around: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Those of the subgraph that the result holds, and the others that outlive it, as in `around`."""
    from torch._dynamo.comptime import comptime

    returned: list[torch.Tensor] = []
    left: list[torch.Tensor] = []
    comptime(_list_held_tensors)
    return returned, left


def _list_held_tensors(context: Any) -> None:
    """It reads and fills the locals of `held_tensors`."""
    interpreter = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    graph, names, seen = interpreter.output, interpreter.symbolic_locals, dict[int, Any]()
    effects = graph.side_effects
    # Or Dynamo would return every intermediate value, in case one is held.
    graph.current_tracer.traced_with_externally_visible_side_effects = False
    changed = [x for x in effects.id_to_variable.values() if x.source and effects.is_modified(x)]

    def visit(variable: Any) -> None:
        pending.append(list(effects.store_attr_mutations.get(variable, {}).values()))
        if variable.is_realized() and variable.is_tensor():
            proxy = variable.as_proxy()
            if proxy.tracer is graph.current_tracer and proxy.node.op != "placeholder":
                found.append(variable)

    for name, pending in (("returned", [names["result"]]), ("left", [names["around"], changed])):
        found = names[name].items
        while pending:
            names["result"].visit(visit, pending.pop(), seen)


class WithOwnGraphs:
    """Dynamo limits the graphs of each code object, and all callable objects share one unless they say so."""

    @property
    def _torchdynamo_wrapper_id(self) -> int:
        return id(self)

    @property
    def _torchdynamo_orig_callable(self: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        call.__code__ = vars(self).setdefault("_dynamo_code", call.__code__.replace())
        return call


class _HiddenGet:
    def __init__(self, get: Callable[..., Any]) -> None:
        self._get = get

    def __call__(self, *args: Any) -> Any:
        return self._get(*args)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return types.FunctionType.__get__ if instance is None else types.MethodType(self._get, instance)


def hidden_get(get: F) -> F:
    """A `__get__` that Dynamo takes for native code, and so ignores.

    Before torch 2.13 it looks for any object that has one on the class, though an instance may hold it.
    """
    return cast(F, _HiddenGet(get)) if torch.__version__ < "2.13" else get


def in_transform() -> bool:
    """Dynamo knows this call by its spelling."""
    return torch._C._are_functorch_transforms_active()


def subscripted(key: Any, source: Any) -> Any:
    """The reflection of `__getitem__`."""
    return source.__getitem__(key)


@run_while_tracing
def mend_reflections() -> None:
    """Dynamo exchanges the operands of `ours @ tensor` and `ours[tensor]`, but keeps the method."""
    from torch._dynamo.exc import RestartAnalysis
    from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP as reflections

    if operator.matmul not in reflections:
        reflections.update(dict.fromkeys((operator.matmul, operator.imatmul), torch.Tensor.__rmatmul__))
        reflections.setdefault(operator.getitem, subscripted)
        raise RestartAnalysis(restart_reason="the operands of a LazyTensor may have been exchanged")


def compile_again(reason: str) -> None:
    """From within a backend, which may raise only this kind of restart."""
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis

    raise TensorifyScalarRestartAnalysis(restart_reason=reason)
