"""Fused functions under `torch.compile` and the other tracers."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyops._capture import functions, operator, program, recorder, regions, writing
from lazyops._compat import torch_dynamo, torch_modes, torch_tracers
from lazyops._frontends.fuse import purity, trace
from lazyops._frontends.fuse.deferred import Function
from lazyops._frontends.fuse.replay import Replays

_replays = Replays()


def under_dynamo(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    site = torch_dynamo.call_site()
    if torch_dynamo.in_transform() or torch_dynamo.must_break(site):
        return torch.compiler.disable(_called)(function, *args, **kwargs)
    wrap = functools.partial(_fused, site)
    return torch_dynamo.in_subgraph(wrap, _with_all_results, (function, args, kwargs), {})[0]


def _with_all_results(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A function that changes Python objects breaks the graph if it may, as pairs can then stay formulas."""
    if not torch.compiler.is_dynamo_compiling():
        return (function(*args, **kwargs),)
    _prepare_dynamo()
    if torch_dynamo.must_not_break():
        result = torch_dynamo.with_side_effects(function, args, kwargs)
    else:
        result = function(*args, **kwargs)
    returned, left = torch_dynamo.held_tensors(result, (function, args, kwargs))
    for each in left:
        _note_left(each)
    return result, returned, left


@torch_dynamo.run_while_tracing
def _prepare_dynamo() -> None:
    torch.compiler.allow_in_graph(_note_left)


def _note_left(tensor: Tensor) -> Tensor:
    if (recording := recorder.current()) and (value := recording.known(tensor)):
        value.stored_for = "what the function keeps of its values"
    return tensor


def _fused(site: str, function: Function) -> Function:
    def call(*args: Any) -> Any:
        if not torch_modes.is_traced():
            return _called(function, *args)
        try:
            return regions.recorded(function, args, {}, is_fused=True)
        except recorder.Unrecordable as obstacle:
            torch_dynamo.break_at(site, f"a fused function has {obstacle}")

    return call


def _called(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    with torch_tracers.with_torch_functions():  # which Dynamo turns off around its graphs
        return function(*args, **kwargs) if trace.is_recording() else _replays.call(function, args, kwargs)


def _stored(value: Tensor, operation: str) -> None:
    """It raises for pairs beyond the workspace, as the operation would in an eager call."""
    if (current := trace.current()) and current.values.has_pairs((value,)):
        current.in_torch(operation, lambda tensor: None, (value,), {}, "no traced formula can hold it")


@functools.lru_cache(maxsize=program.MAX_PROGRAMS)
def _replays_of(text: str) -> Replays:
    return Replays()


def _run(text: str, *args: Any) -> Any:
    if trace.is_recording():
        return program.run(text, *args)
    return _replays_of(text).call(program.run, (text, *args), {})


functions.OURS[writing.STORED] = _stored
operator.RUNNERS[True] = _run
purity.BUILDERS.add(program.run)
