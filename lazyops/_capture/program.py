"""The stored form of a formula: reading it, and running it. Its text is data, and is never run as code.

The text is `lazyops FORMAT CHECKSUM JSON`. Values are numbered from the inputs on. In the JSON,

    inputs    has the dtype and the rank of each tensor
    steps     has for each call its name in `functions.py`, its arguments and the values that it gives,
              or else under "checkpoint" the steps that one holds
    outputs   has for each result its value, dtype, device, shape and the order of its axes in memory

An argument is a JSON value, or an object with one key, which `_Reader.argument` tells the meaning of. A
length is such an object: arithmetic on the sizes of values, and on the operator's `lengths`.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lazyops._capture import draws, functions

FORMAT = 1
MAX_PROGRAMS = 256

FUNCTIONS = ("acos", "asin", "atan", "cos", "cosh", "log2", "sin", "sinh", "tan", "tanh")
# Each takes numbers or symbolic ones.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: functools.reduce(operator.add, terms),
    "*": lambda *factors: functools.reduce(operator.mul, factors),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "max": lambda *sizes: functools.reduce(torch.sym_max, sizes),
    "min": lambda *sizes: functools.reduce(torch.sym_min, sizes),
    "abs": abs,
    "float": torch.sym_float,
    "int": torch.sym_int,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "sqrt": torch.sym_sqrt,
    **{name: getattr(math, name) for name in FUNCTIONS},
}
_CONSTANTS: dict[str, Any] = {
    str(each).removeprefix("torch."): each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype | torch.layout | torch.memory_format)
}
_BUILT: dict[str, Callable[..., Any]] = {
    **ARITHMETIC,
    "tuple": lambda *items: items,
    "slice": slice,
    "range": range,
    "complex": complex,
    "ellipsis": lambda: ...,
    "device": torch.device,
    "device of": operator.attrgetter("device"),
    "size": lambda value, axis: value.shape[axis],
}

# The values by their numbers, and the lengths under "lengths".
Scope = dict[Any, Any]
Argument = Callable[[Scope], Any]
# The values that are read from inputs, each after its number.
Numbers = tuple[tuple[int, Any], ...]


class DamagedProgramError(ValueError, RuntimeError):
    """The text of a traced formula cannot be read."""


def text_of(description: Mapping[str, Any]) -> str:
    body = json.dumps(description, separators=(",", ":"))
    return f"lazyops {FORMAT} {_checksum(body)} {body}"


def _checksum(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()[:16]


def flattened(result: Any) -> Iterator[Any]:
    """The values that a call gives."""
    if isinstance(result, list | tuple):
        for each in result:
            yield from flattened(each)
    elif result is not None:
        yield result


class _Step(NamedTuple):
    function: functions.Function
    args: list[Argument]
    kwargs: dict[str, Argument]
    gives: list[int | None]
    modes: list[Callable[[], contextlib.AbstractContextManager[Any]]]
    # As a function's locals would be, values are let go. `fuse` computes those that are still held.
    last_uses: list[int]
    # The device of its random numbers.
    draws_on: Argument | None = None

    def run(self, scope: Scope) -> None:
        if self.draws_on is not None and (seeded := draws.current.get()):
            seeded.borrow_default(self.draws_on(scope))
        with contextlib.ExitStack() as stack:
            for mode in self.modes:
                stack.enter_context(mode())
            result = self.function(
                *[x(scope) for x in self.args], **{k: x(scope) for k, x in self.kwargs.items()}
            )
        if self.gives:
            scope.update((k, x) for k, x in zip(self.gives, flattened(result), strict=True) if k is not None)
        for number in self.last_uses:
            del scope[number]


class Output(NamedTuple):
    value: int
    dtype: torch.dtype
    device: Argument
    # A text in place of a length names one that depends on data.
    shape: list[Argument]
    # From the axis with the largest stride.
    order: list[int]


class _Reader:
    """Checks a description, and turns it into functions of a scope."""

    def __init__(self, inputs: int, lengths: int) -> None:
        self.known, self._lengths = set(range(inputs)), lengths
        self._used: set[int] = set()

    def value(self, number: int) -> int:
        if number not in self.known:
            raise ValueError(f"value {number!r} is used before it is made")
        self._used.add(number)
        return number

    def argument(self, form: Any) -> Argument:
        if isinstance(form, list):
            items = list(map(self.argument, form))
            return lambda scope: [each(scope) for each in items]
        if not isinstance(form, dict):
            return lambda scope: form
        ((kind, content),) = form.items()
        if kind == "value":
            return operator.itemgetter(self.value(content))
        if kind == "length":
            position = range(self._lengths).index(content)
            return lambda scope: scope["lengths"][position]
        if kind == "constant":
            constant = _CONSTANTS[content[0]]
            return lambda scope: constant
        if kind == "function":
            return self._function(**content)
        build, parts = _BUILT[kind], list(map(self.argument, content))
        return lambda scope: build(*[each(scope) for each in parts])

    def _function(self, takes: list[int], steps: list[Any], returns: Any) -> Argument:
        """It takes tensors, or tuples of them, and may read the values around it."""
        outer = set(self.known)
        self.known.update(takes)
        body, used = self.steps(steps, kept=None), self._used
        result = self.argument(returns)
        self.known, self._used = outer, used & outer

        def call(scope: Scope, *args: Any) -> Any:
            scope = scope | dict(zip(takes, flattened(args), strict=True))
            for step in body:
                step.run(scope)
            return result(scope)

        return lambda scope: functools.partial(call, scope)

    def steps(self, forms: Sequence[Any], kept: set[int] | None) -> list[_Step]:
        """Without `kept`, all values are."""
        steps, last, before = list[_Step](), dict[int, _Step](), self._used
        for form in forms:
            self._used = set()
            if "checkpoint" in form:
                later = self._values_in([*forms[len(steps) + 1 :]]) | (kept or set())
                steps.append(step := self._checkpoint(form["checkpoint"], later))
            else:
                steps.append(step := self._step(**form))
            self.known.update(made := [number for number in step.gives if number is not None])
            last |= dict.fromkeys((*self._used, *made), step)
            before |= self._used
        for number in last.keys() - kept if kept is not None else ():
            last[number].last_uses.append(number)
        self._used = before
        return steps

    def _values_in(self, form: Any) -> set[int]:
        if isinstance(form, dict) and form.keys() == {"value"}:
            return {form["value"]}
        items = form.values() if isinstance(form, dict) else form if isinstance(form, list) else ()
        return {number for each in items for number in self._values_in(each)}

    def _checkpoint(self, forms: list[Any], later: set[int]) -> _Step:
        outer = set(self.known)
        body = self.steps(forms, kept=later)
        gives: list[Any] = sorted((self.known - outer) & later)
        self._used &= outer
        takes = sorted(self._used)

        def call(lengths: Sequence[int], *values: Any) -> list[Any]:
            scope: Scope = {**dict(zip(takes, values, strict=True)), "lengths": lengths}
            for step in body:
                step.run(scope)
            return [scope[number] for number in gives]

        function = functools.partial(checkpoint, call, use_reentrant=False)
        return _Step(function, list(map(operator.itemgetter, ("lengths", *takes))), {}, gives, [], [])

    def _step(
        self,
        call: str,
        args: list[Any],
        gives: list[int | None],
        kwargs: Mapping[str, Any] | None = None,
        no_grad: bool = False,
        autocast: Mapping[str, str] | None = None,
        draws_on: Any = None,
    ) -> _Step:
        if (function := functions.find(call)) is None:
            raise ValueError(f"it calls {call!r}, which no formula may")
        modes: list[Any] = [torch.no_grad] * no_grad
        modes += (functools.partial(torch.autocast, x, _CONSTANTS[to]) for x, to in (autocast or {}).items())
        keywords = {name: self.argument(form) for name, form in (kwargs or {}).items()}
        device = None if draws_on is None else self.argument(draws_on)
        return _Step(function, list(map(self.argument, args)), keywords, list(gives), modes, [], device)

    def output(self, value: int, dtype: str, device: Any, shape: list[Any], order: list[int]) -> Output:
        if sorted(order) != list(range(len(shape))):
            raise ValueError(f"{order} is no order of {len(shape)} axes")
        sizes = list(map(self.argument, shape))
        return Output(self.value(value), _CONSTANTS[dtype], self.argument(device), sizes, order)


class Program:
    def __init__(
        self,
        inputs: list[Any],
        lengths: int,
        steps: list[Any],
        outputs: list[Any],
        default_dtype: str,
        fused: bool,
        seeded: bool,
    ) -> None:
        """`fused` runs it under `fuse`. With `seeded`, one more tensor follows the inputs: its seed."""
        self.inputs = [(_CONSTANTS[dtype], operator.index(rank)) for dtype, rank in inputs]
        self.lengths, self.default_dtype = lengths, _CONSTANTS[default_dtype]
        self.is_fused, self.is_seeded = bool(fused), bool(seeded)
        reader = _Reader(len(inputs), lengths)
        # Dynamo passes a float that changes as a tensor. `fuse` can repeat a call only if it gets the number.
        numbers = [x for x in steps if x.get("call") == "Tensor.item" and x["args"][0]["value"] < len(inputs)]
        self._numbers = [(reader.value(x["args"][0]["value"]), *x["gives"]) for x in numbers]
        reader.known.update(value for _, value in self._numbers)
        self._steps = reader.steps([x for x in steps if x not in numbers], {x["value"] for x in outputs})
        self.outputs = [reader.output(**each) for each in outputs]
        if not self.outputs:
            raise ValueError("it has no result")

    def scope(self, tensors: Sequence[Tensor], lengths: Sequence[int]) -> Scope:
        return {**dict(enumerate(tensors)), "lengths": lengths}

    def numbers(self, tensors: Sequence[Tensor]) -> Numbers:
        return tuple([(value, tensors[source].item()) for source, value in self._numbers])

    def run(self, tensors: Sequence[Tensor], lengths: Sequence[int], numbers: Numbers) -> tuple[Tensor, ...]:
        scope = self.scope(tensors, lengths) | dict(numbers)
        for step in self._steps:
            step.run(scope)
        return tuple([scope[each.value] for each in self.outputs])


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def read(text: str) -> Program:
    try:
        name, version, checksum, body = text.split(" ", 3)
        if name != "lazyops":
            raise ValueError("it does not start with 'lazyops'")
        is_newer = int(version) > FORMAT
        if not is_newer:
            if int(version) < 1 or checksum != _checksum(body):
                raise ValueError("its checksum does not match")
            return Program(**json.loads(body))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        cause = f"it has an unknown word, {error}" if isinstance(error, KeyError) else error
        raise DamagedProgramError(
            f"the lazyops formula in this program is damaged: {cause}. Export the model again."
        ) from None
    raise DamagedProgramError(
        f"the lazyops formula in this program has format {version}, and this lazyops reads formats up to "
        f"{FORMAT}. Upgrade lazyops."
    )


def run(text: str, lengths: tuple[int, ...], numbers: Numbers, *tensors: Tensor) -> tuple[Tensor, ...]:
    """It depends on nothing but its arguments, so `fuse` can repeat a call without running it."""
    return read(text).run(tensors, lengths, numbers)
