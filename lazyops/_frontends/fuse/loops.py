"""Leaves a long run of small operations to torch, which is done with each before it could become a formula.

The first few are formulas, as nothing tells yet that more will follow.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from lazyops import _options
from lazyops._codegen.vocabulary import HALVES
from lazyops._compat import torch_internals
from lazyops._frontends import torch_functions
from lazyops._frontends.fuse import memory, randomness, routes, writes
from lazyops._frontends.fuse.deferred import (
    Deferred,
    Function,
    mapped,
    needs_gradient,
    operands_in,
    root_of,
    tensors_in,
)
from lazyops._frontends.fuse.saving import Saving
from lazyops._frontends.fuse.values import SIZE_FLOOR, Values
from lazyops._graph import CPU, walk

# A run is long from this many operations on.
MIN_OPERATIONS = 24
# An operation is small up to this many elements.
MAX_ON_CPU, MAX_ON_GPU = 2**17, 2**22
MAX_KNOWN = 4096

# What `shortcut` gives for a call that must take the long way.
UNKNOWN = object()

_PLAIN = {Tensor, torch.nn.Parameter}
_ATOMS = {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.Size}
# torch stores no terms of these.
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "mv", "addmm", "addmv", "baddbmm", "nn.linear"}
# torch gives these a gradient of NaN where all terms are -inf.
_IN_LOGARITHMS = {"logsumexp", "logaddexp", "logcumsumexp"}
_SEEN_BY_THE_TRACE = writes.HANDING_OUT_MEMORY | routes.RESHAPING
_SUBSCRIPTS = {Tensor.__getitem__, Tensor.__setitem__}

# By device and key, a call's name and the most elements that it stores. None where torch always runs it.
_known: dict[torch.device, dict[Hashable, tuple[str, int | None]]] = defaultdict(dict)


class _Unusual(Exception):
    pass


def _signature(items: Iterable[Any], keeps_integers: bool) -> tuple[Any, ...]:
    """All that the sizes in a call can depend on."""
    keys: list[Any] = []
    for item in items:
        kind = type(item)
        if kind in _PLAIN:
            keys += item.shape, item.dtype
        elif kind in _ATOMS:
            keys.append(item if keeps_integers or kind is not int else kind)
        elif kind is float or kind is complex:
            keys.append(kind)
        elif kind is tuple or kind is list:
            keys.append(_signature(item, keeps_integers))
        elif (
            kind is slice
            and type(item.start) in _ATOMS
            and type(item.stop) in _ATOMS
            and type(item.step) in _ATOMS
        ):
            keys.append(kind)
        else:
            raise _Unusual
    return tuple(keys)


def _key(function: Function, args: Any, kwargs: Any) -> Hashable:
    return (
        function,
        _signature(args, function not in _SUBSCRIPTS),
        _signature(kwargs.items(), True) if kwargs else None,
    )


def _most_elements(name: str, operands: list[Deferred], results: list[Deferred], limit: int) -> int:
    """Or else any number of them beyond the limit."""
    is_view = bool(results) and results[0].view_of is not None
    most = 0
    for value in results if is_view else results + operands:
        if value.node.numel > most:
            most = value.node.numel
    if is_view or name in _PRODUCTS:
        return most
    inner = [result.node for result in results]
    seen = set(inner)
    while inner and most <= limit:
        for node in inner.pop().operands:
            if node.twin is None and node not in seen:
                seen.add(node)
                inner.append(node)
                most = max(most, node.numel)
    return most


def _sparing_the_impossible(terms: Tensor) -> Tensor:
    return terms.masked_fill(terms.isneginf(), -math.inf) if terms.requires_grad else terms


def _with_guarded_terms(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = mapped((args, kwargs), Tensor, _sparing_the_impossible)
    return function(*args, **kwargs)


class Loops:
    def __init__(self, values: Values, starts_in_torch: bool) -> None:
        self._values = values
        self.saving = Saving(values.inputs)
        self.is_in_torch = self.has_run = starts_in_torch
        # Whether every operation has been small, and would be so on any other data.
        self._is_plain = True
        # Whether the undecorated function might give NaN for the gradient of an impossible state.
        self._guards_gradients = False
        # The memory that torch has written to.
        self._written: set[int | None] = set()
        self._length = 0
        self._device, self._limit, self._known = CPU, MAX_ON_CPU, _known[CPU]
        # What autograd may hold of pairs, and whether the loop makes its own by broadcasting.
        self._held_bytes, self._broadcasts = 0, False

    def was_all_of_it(self, given: Iterable[Tensor]) -> bool:
        """Whether a pure function was one small loop, which has had no effect on the given tensors."""
        memories = map(torch_internals.memory_of, given)
        return self.has_run and self._is_plain and self._written.isdisjoint(memories)

    def differs_undecorated(self) -> bool:
        return self._guards_gradients or self.saving.full is not None

    def end_run(self) -> None:
        self._length, self.is_in_torch, self._is_plain = 0, False, False

    def shortcut(self, function: Function, args: Any, kwargs: Any) -> Any:
        """The result, if a call like this one has been seen. Its time is most of a loop's."""
        try:
            name, elements = self._known[_key(function, args, kwargs)]
        except (KeyError, _Unusual):
            return UNKNOWN
        if torch_internals.checkpoint_hooks() != self._values.checkpoint:
            return UNKNOWN
        if elements is None:
            if self._values.inputs.are_awaited():
                return UNKNOWN
            self.note_torch(name, args, kwargs)
        elif elements > SIZE_FLOOR or name in _IN_LOGARITHMS:
            return self._run(name, function, elements, args, kwargs) if elements <= self._limit else UNKNOWN
        return self.saving.call(name, function, args, kwargs)

    def _run(self, name: str, function: Function, elements: int, args: Any, kwargs: Any) -> Any:
        if name in _IN_LOGARITHMS and self._note_logarithms(name, args, kwargs):
            function = functools.partial(_with_guarded_terms, function)
        result = self.saving.call(name, function, args, kwargs)
        if elements > SIZE_FLOOR:
            largest = max(map(Tensor.numel, tensors_in((args, kwargs))), default=math.inf)
            for tensor in tensors_in(result):
                self._broadcasts |= tensor.numel() > largest
                self._note_stored(tensor, tensor.requires_grad)
        return result

    def _note_logarithms(self, name: str, args: Any, kwargs: Any) -> bool:
        """Whether torch's gradient might differ from a formula's."""
        may_differ = name in _IN_LOGARITHMS and any(map(needs_gradient, tensors_in((args, kwargs))))
        self._guards_gradients |= may_differ
        return may_differ

    def _note_stored(self, tensor: Tensor, is_held: bool) -> None:
        if tensor.numel() > SIZE_FLOOR:
            self._values.inputs.intermediate_sizes.add(tensor.numel())
            is_pairwise = self._broadcasts or tensor.numel() > self._values.inputs.largest
            self._held_bytes += tensor.nbytes if is_held and is_pairwise else 0
            self._limit = self._limit_on(self._device)

    def _limit_on(self, device: torch.device) -> int:
        if self._held_bytes > memory.workspace_bytes(device) // 2:
            return SIZE_FLOOR
        return MAX_ON_CPU if device.type == "cpu" else MAX_ON_GPU

    def _move_to(self, device: torch.device) -> None:
        if device != self._device:
            self._device, self._limit, self._known = device, self._limit_on(device), _known[device]

    def _remember(self, name: str, function: Function, args: Any, kwargs: Any, elements: int | None) -> None:
        if len(self._known) >= MAX_KNOWN:
            self._known.clear()
        with suppress(_Unusual):
            self._known[_key(function, args, kwargs)] = name, elements

    def note_torch(self, name: str, args: Any, kwargs: Any) -> None:
        if self._is_plain and not _only_moves(name, args, kwargs):
            targets = tensors_in(writes.written_argument(name, args, kwargs))
            is_known = name in writes.BY_INDEX or torch_functions.is_known(writes.out_of_place(name))
            is_special = name in _SEEN_BY_THE_TRACE or name in randomness.NAMES
            self._is_plain = bool(targets) and is_known and not is_special
            roots = (root for root in map(root_of, targets) if not isinstance(root, Deferred))
            self._written.update(map(torch_internals.memory_of, roots))

    def note_view(self, name: str, function: Function, args: Any, kwargs: Any) -> None:
        if not self._is_plain and not self.is_in_torch:
            return
        if tensors_in((args[1:], kwargs)):
            self._is_plain = False
        elif self.is_in_torch:
            self._remember(name, function, args, kwargs, 0)

    def before_torch(self, name: str, function: Function, args: Any, kwargs: Any) -> None:
        """For a call that makes no formula."""
        with torch_internals.without_torch_functions():
            # A loop of such calls alone, as of a recurrent cell, saves as much as any other.
            operands = [] if self.is_in_torch else operands_in(args, kwargs)
            if any(map(needs_gradient, operands)):
                self._move_to(operands[0].device)
                self._length += torch.is_grad_enabled() and max(map(Tensor.numel, operands)) <= self._limit
            if self._length >= MIN_OPERATIONS:
                self._begin()
            if self.is_in_torch and name not in _SEEN_BY_THE_TRACE:
                self._remember(name, function, args, kwargs, 0 if _only_moves(name, args, kwargs) else None)

    def after_formula(
        self,
        name: str,
        function: Function,
        args: Any,
        kwargs: Any,
        results: list[Deferred] | None,
        is_repeatable: bool,
    ) -> Callable[[], Any] | None:
        """What to call in the formula's place, if anything.

        `results` is None if data or chance has decided them. `is_repeatable` says whether a later call
        of the fused function might still skip its body.
        """
        formulas = operands_in(args, kwargs, Deferred)
        target = writes.written_argument(name, args, kwargs)
        written = () if target is None else tensors_in(target)
        if results and (device := results[0].node.device):
            self._move_to(device)
        if written:
            elements = root_of(written[0]).numel()
        else:
            elements = _most_elements(name, formulas, results or [], self._limit)
        if elements > self._limit:
            self.end_run()
            return None
        self._length += 1
        if results is None or not self._suits_torch(name, formulas + results):
            self._is_plain = False
        elif not self.is_in_torch:
            self._note_logarithms(name, args, kwargs)
            if self._length >= MIN_OPERATIONS and (not is_repeatable or self._is_staged()):
                self._begin()
        elif results and not written:
            keeps_aliases = results[0].view_of is None or all(map(self._fits, formulas))
            if keeps_aliases:
                self._remember(name, function, args, kwargs, elements)
                return functools.partial(self._on_formulas, name, function, elements, args, kwargs)
        return None

    def _suits_torch(self, name: str, values: list[Deferred]) -> bool:
        """A value without a device joins that of its formula, and torch has no `cdist` of halves."""
        is_placed = self._device == CPU or None not in [each.node.device for each in values]
        return is_placed and not (name == "cdist" and values[-1].dtype in HALVES)

    def _on_formulas(self, name: str, function: Function, elements: int, args: Any, kwargs: Any) -> Any:
        copies = self._stored(tensors_in((args, kwargs), Deferred))
        args, kwargs = mapped((args, kwargs), Deferred, lambda value: copies[id(value)])
        with torch_internals.outside_checkpoints(self._values.checkpoint):
            return self._run(name, function, elements, args, kwargs)

    def _is_staged(self) -> bool:
        runs, rest = divmod(self._length, MIN_OPERATIONS)
        is_due = not rest and runs.bit_count() == 1  # to look takes a pass over the graph
        return is_due and not self._values.is_one_program([x.node for x in self._values.alive()])

    def _fits(self, value: Tensor) -> bool:
        root = root_of(value)
        room = memory.spare_bytes(root.device) if self._limit > SIZE_FLOOR else 0
        return not isinstance(root, Deferred) or root.numel() <= self._limit or root.nbytes <= room

    def _begin(self) -> None:
        if self.is_in_torch:
            return
        self.is_in_torch = self.has_run = True
        alive = self._values.alive()
        self._stored([x for x in alive if len(x.views) > 1 and x.numel() > self._limit and self._fits(x)])
        small = [x for x in tensors_in(alive, Deferred) if root_of(x).numel() <= self._limit]
        self._stored([x for x in small if x.node.device or self._device == CPU])

    def _stored(self, formulas: list[Deferred]) -> dict[int, Tensor]:
        """As `Values.store`. Little work is not worth a compilation."""
        owners = [root_of(x) if self._fits(x) else x for x in formulas]
        nodes = [(each, self._values.node_of(each, records=False)) for each in tensors_in(owners, Deferred)]
        for owner, _ in nodes:
            self._note_stored(owner, owner.needs_gradient)
        work = (x for x in walk(node for _, node in nodes) if x.under("view", "alias").kind != "input")
        is_little = all(x.numel <= self._limit for x in work)
        with _options.changed(backend="torch") if is_little else nullcontext():
            # For a history to keep every slice of the pairs would be to store them.
            slices = [(x, node) for x, node in nodes if x.view_of is not None and self.saving.recorder]
            notes = {
                id(x): self.saving.about_to_compute(node)
                for x, node in slices
                if self._values.is_one_program([node])
            }
            copies = self._values.store_by(owners, formulas)
        for key in notes.keys() & copies:
            notes[key](copies[key])
        for owner, node in nodes:
            if not isinstance(owner, Deferred) and node.op != "alias" and node.numel > self._limit:
                self._values.inputs.leaf(owner).stand_for(node)
                if owner.requires_grad:  # its gradient will take as much
                    self.saving.count(owner)
        return copies


def _only_moves(name: str, args: Any, kwargs: Any) -> bool:
    """Whether it joins or views its operands, in a shape that no data decides."""
    if name == "__getitem__":
        key = mapped(args[1], Tensor, lambda x: x if x.ndim or x.dtype is not torch.int64 else 0)
        return writes.is_basic(key)
    return name in routes.JOINS | routes.VIEWS and not tensors_in((args[1:], kwargs))
