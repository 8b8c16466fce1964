"""From recorded steps to a call of the operator."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyops._capture import operator, program, sizes
from lazyops._capture.recorder import Body, Step, Unrecordable, Value
from lazyops._compat import torch_tracers

# The call that refuses to store pairs for an operation that runs outside the program.
STORED = "lazyops.stored"
# Their results have no gradient, though they may be floats of an operand that has one.
_CONSTANT = ("detach", "data", "_like", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor")


def _name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


class _Writer:
    def __init__(self, inputs: Sequence[Value], origins: Mapping[Any, Value], records: bool) -> None:
        self._inputs, self._origins, self._records = inputs, origins, records
        self._numbers = {value: number for number, value in enumerate(inputs)}
        self.lengths: dict[Any, Any] = {}

    def _new(self, value: Value | None) -> int | None:
        return None if value is None else self._numbers.setdefault(value, len(self._numbers))

    def _symbol(self, symbol: Any, beside: Any) -> Any:
        origin = self._origins.get(symbol)
        for value in [origin] if origin else self._inputs:
            if not isinstance(value.fake, Tensor):
                return self.argument(value)
            for axis, size in enumerate(value.fake.shape):
                if sizes.symbol_of(size) == symbol:
                    return {"size": [self.argument(value), axis]}
        if origin:
            raise Unrecordable("a length that depends on data")
        self.lengths.setdefault(symbol, torch_tracers.size_of(symbol, beside))
        return {"length": list(self.lengths).index(symbol)}

    def argument(self, item: Any) -> Any:
        match item:
            case Value():
                return {"value": self._numbers[item]}
            case Body():
                takes, steps = list(map(self._new, item.takes)), list(map(self.step, item.steps))
                return {"function": {"takes": takes, "steps": steps, "returns": self.argument(item.returns)}}
            case list():
                return list(map(self.argument, item))
            case tuple():
                return {"tuple": list(map(self.argument, item))}
            case slice() | range():
                return {type(item).__name__: self.argument([item.start, item.stop, item.step])}
            case complex():
                return {"complex": [item.real, item.imag]}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"constant": [_name(item)]}
            case torch.device():  # which follows the inputs, so that a program can move
                alike = (x for x in self._inputs if x.fake.device == item and x.fake.ndim)
                return next(({"device of": [self.argument(x)]} for x in alike), {"device": [str(item)]})
            case torch.SymInt() | torch.SymFloat() | torch.SymBool():
                return sizes.form_of(item, self._symbol)
        return {"ellipsis": []} if item is ... else item

    def step(self, step: Step) -> dict[str, Any]:
        optional: dict[str, Any] = {
            "kwargs": {name: self.argument(each) for name, each in step.kwargs.items()},
            "no_grad": self._records and not step.records,
            "autocast": {kind: _name(dtype) for kind, dtype in step.autocast.items()},
        }
        if step.draws:
            drawn = next(each for each in (*step.results, *step.written) if each)
            optional["draws_on"] = self.argument(drawn.fake.device)
        args = self.argument(list(step.args))
        gives = list(map(self._new, step.results)) if any(step.results) else []
        return {"call": step.name, "args": args, "gives": gives, **{k: x for k, x in optional.items() if x}}

    def output(self, value: Value, unknown: dict[Any, str]) -> dict[str, Any]:
        def length(size: Any) -> Any:
            if all(
                x not in self._origins or self._origins[x] in self._inputs for x in sizes.symbols_in([size])
            ):
                return self.argument(size)
            return unknown.setdefault(torch_tracers.expression_of(size), f"count {len(unknown)}")

        fake = value.fake
        return {
            "value": self._numbers[value],
            "dtype": _name(fake.dtype),
            "device": self.argument(fake.device),
            "shape": list(map(length, fake.shape)),
            "order": sorted(range(fake.ndim), key=lambda axis: -sizes.typical(fake.stride(axis))),
        }


def _gradient_paths(steps: Sequence[Step], records: bool) -> list[tuple[set[Value], set[Value]]]:
    """For each step that a gradient can pass, the values that it reads and those that it sets."""

    def inexact(values: Sequence[Value | None]) -> set[Value]:
        tensors = (each for each in values if each and isinstance(each.fake, Tensor))
        return {x for x in tensors if x.fake.is_floating_point() or x.fake.is_complex()}

    paths = []
    for step in steps:
        if (step.records or not records) and not (step.name or "").endswith(_CONSTANT):
            paths.append((inexact(step.operands), inexact(step.results)))
            paths += (({*inexact(step.operands), x}, {x, x.root}) for x in inexact(step.written))
    return paths


def _reached(
    starts: Collection[Value], paths: Sequence[tuple[set[Value], set[Value]]], written: set[Value]
) -> set[Value]:
    """All views of memory that is written to count as one value."""
    found, roots = set(starts), {each.root for each in starts} & written
    for sources, targets in paths:
        if any(each in found or each.root in roots for each in sources):
            found |= targets
            roots |= {each.root for each in targets} & written
    return found | {x for sources, targets in paths for x in (*sources, *targets) if x.root in roots}


def call(
    steps: Sequence[Step],
    outputs: Sequence[Value],
    origins: Mapping[Any, Value],
    is_fused: bool,
) -> list[Tensor]:
    """The tracer's tensors for the outputs."""
    used = (each for step in steps for each in step.operands)
    inputs = list(dict.fromkeys(each for each in used if each.outer is not None))
    records = torch.is_grad_enabled() or any(step.records for step in steps)
    writer, unknown = _Writer(inputs, origins, records), dict[Any, str]()
    forms: list[Any] = []
    for hooks, group in itertools.groupby(steps, key=lambda step: step.checkpoint):
        own = list(map(writer.step, group))
        forms += [{"checkpoint": own}] if hooks and records else own
    stored = (each for each in outputs if each.stored_for)
    forms += ({"call": STORED, "args": [writer.argument(x), x.stored_for], "gives": []} for x in stored)
    description = {
        "inputs": [[_name(each.outer.dtype), each.outer.ndim] for each in inputs],
        "steps": forms,
        "outputs": [writer.output(each, unknown) for each in outputs],
        "lengths": len(writer.lengths),
        "default_dtype": _name(torch.get_default_dtype()),
        "fused": is_fused,
        "seeded": any(step.draws for step in steps),
    }
    # As in torch, a value that no gradient can reach has None for one, and not zeros.
    paths, written = _gradient_paths(steps, records), {x.root for step in steps for x in step.written}
    varying = _reached(inputs, paths, written)
    mattering = _reached(outputs, [path[::-1] for path in reversed(paths)], written)
    tensors = [x.outer.detach() if x.outer.requires_grad and x not in mattering else x.outer for x in inputs]
    if description["seeded"]:
        tensors.append(torch.randint(2**62, (), device="cpu"))
    with torch.set_grad_enabled(records) if records != torch.is_grad_enabled() else contextlib.nullcontext():
        results, _ = operator.formula(
            program.text_of(description), tensors, list(writer.lengths.values()), []
        )
    pairs = zip(results, outputs, strict=True)
    return [x.detach() if x.requires_grad and value not in varying else x for x, value in pairs]
