"""What a fused function would run. Its body runs, and nothing is compiled."""

from __future__ import annotations

import inspect
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lazyops import _options
from lazyops._compat import torch_internals
from lazyops._errors import users_stack_level
from lazyops._evaluation import inspection, plans, strides
from lazyops._evaluation.inspection import Launch, Request, Section
from lazyops._frontends.fuse import attention, stages
from lazyops._frontends.fuse.deferred import Function, mapped, tensors_in
from lazyops._frontends.fuse.outcome import Outcome
from lazyops._frontends.fuse.tape import twin_of
from lazyops._frontends.fuse.trace import Trace
from lazyops._graph import FlatGraph, device_of, flatten
from lazyops._graph.elementwise import is_inexact
from lazyops._options import Setting

_KEYWORDS = {"backward": bool, "target": str, "capability": int}


def take_request(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any], default_target: str | None
) -> Request:
    """Takes our keywords out of `kwargs`, and leaves those that are meant for the function."""
    ours: dict[str, Any] = {"backward": False, "target": default_target, "capability": None}
    unfilled, takes_any = _open_parameters(function, len(args))
    for name in _KEYWORDS.keys() & kwargs.keys():
        could_be_ours = isinstance(kwargs[name], _KEYWORDS[name])
        if name not in unfilled:
            is_ours = could_be_ours or kwargs[name] is None or not takes_any
        else:
            is_ours = could_be_ours and ours[name] == "triton"  # `source` has always taken its target
            if could_be_ours:
                taker = "source()" if is_ours else "the fused function"
                warnings.warn(
                    f"{name}={kwargs[name]!r} goes to {taker}, though both have a parameter of that name. "
                    "To give each its own, pass the function's by position.",
                    stacklevel=users_stack_level(),
                )
        if is_ours:
            ours[name] = kwargs.pop(name)
    return Request(**ours)


def _open_parameters(function: Function, positions: int) -> tuple[set[str], bool]:
    """The names that the function can still be given, and whether it takes any other."""
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        filled = signature.bind_partial(*range(positions)).arguments
    except (TypeError, ValueError):  # a builtin has no signature, and a wrong call will give its own error
        return set(), False
    parameters = signature.parameters.values()
    return {x.name for x in parameters} - filled.keys(), any(x.kind is x.VAR_KEYWORD for x in parameters)


@contextmanager
def traced(
    function: Function, args: Any, kwargs: Any, as_run: bool = False, earlier: list[Launch] | None = None
) -> Iterator[tuple[Trace, Outcome]]:
    """Values that the body needs midway come from the backend that compiles nothing.

    Unless it is `as_run`, generated kernels are asked for, and torch's own attention takes the place of none.
    `earlier` gets the programs that give those values.
    """

    def runner(flat: FlatGraph, tensors: Sequence[Tensor], scalars: Sequence[float], setting: Setting) -> Any:
        if earlier is not None:
            earlier.append(Launch(flat, plans.layouts_of(tensors), setting))
        return plans.run_without_cache(flat, tensors, scalars, setting)

    trace = Trace(allows_kernels=as_run and attention.allows_torchs_kernels())
    with _options.changed(backend="torch", runner=runner):
        outcome = trace.record(function, args, kwargs)
    try:
        yield trace, outcome
    finally:
        trace.abandon()


def sections(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any], request: Request
) -> tuple[list[Section], list[str]]:
    """Those of the program that gives the results, and a line for each way in which others ran.

    A module's layers make many programs, so its earlier ones are described too.
    """
    earlier: list[Launch] | None = [] if isinstance(function, torch.nn.Module) else None
    with (
        torch_internals.recording_gradients(request.backward or torch.is_grad_enabled()),
        traced(function, args, kwargs, request.target is None, earlier) as (trace, outcome),
    ):
        # Only a run shows whether the function reaches a tensor that requires a gradient, as in a module.
        if request.backward and outcome.results and not any(x.needs_gradient for x in outcome.results):
            given = tensors_in((args, kwargs))
            if any(is_inexact(x.dtype) for x in given) and not any(x.requires_grad for x in given):
                args, kwargs = mapped((list(args), kwargs), torch.Tensor, inspection.requiring_gradient)
                return sections(function, args, kwargs, request)
        aside = {
            "ran in torch, on stored operands": trace.ran_in_torch,
            "ran in lazyops, as programs of their own": trace.values.ran_apart,
        }
        lines = [f"{how}: {', '.join(names)}" for how, names in aside.items() if names]
        midway, last = list(_distinct(earlier or (), request)), _last_program(outcome, request)
        return [*midway, *["at the end:"] * bool(midway and last), *last], lines


def _distinct(launches: Sequence[Launch], request: Request) -> Iterator[Section]:
    counts = Counter((each.flat, each.layouts, each.setting.device) for each in launches)
    for (flat, layouts, device), count in counts.items():
        yield f"midway in the forward pass, {'once' if count == 1 else f'{count} times'}:"
        yield Launch(flat, layouts, request.setting(device))


def _last_program(outcome: Outcome, request: Request) -> list[Section]:
    if not (nodes := outcome.nodes()):
        return []
    if not request.backward:
        stored = [strides.in_memory_order(x, twin.strides)[0] if (twin := twin_of(x)) else x for x in nodes]
        return request.sections(stored)
    with_gradient = {result.node for result in outcome.results if result.needs_gradient}
    setting, dense = request.setting(device_of(nodes[0])), stages.dense_code(nodes, flatten(nodes)[1])
    return inspection.both_passes(nodes, setting, dense, [node in with_gradient for node in nodes])
