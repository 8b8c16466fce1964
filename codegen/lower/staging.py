"""Decides which steps of a formula are stored in memory. Everything else is recomputed where it is used.

Only what is of the order of the inputs and outputs may be stored, so memory stays linear.

A step is stored for one of four reasons: its cost would be multiplied, it is a sum that must have one value
(`comparisons.py`), it is quicker on its own, or its kernel would be too large to compile quickly.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir import dtypes
from ..ir.attributes import RangedReduce
from ..ir.formula import SHORT_AXIS, Formula, Step
from ..ir.sizes import range_elements
from . import comparisons, contractions

# Nested short reductions count as one long one from this many terms on.
MAX_UNROLLED_TERMS = 64
# Reaching a step by more routes than this would multiply the code.
MAX_ROUTES = 8
# Compile time grows faster than linearly with a kernel's size.
MAX_KERNEL_STEPS = 128
# If cutting there repeats the average step more often than this, shared steps are cut at a shorter length.
MAX_REPEATED_WORK, MAX_SHARED_STEPS = 1.5, 32
# Sums with more terms than this in all are not computed whole just so that a few of them can be compared.
MAX_UNREAD_TERMS = 2**26

_ORDERINGS = ("sort", "select")


@dataclass(frozen=True)
class Limits:
    # A temporary of this size is worth having, however small the inputs, if it saves repeating a long loop.
    spare_bytes: int = 16 * 2**20
    # If set, it alone tells which steps may be stored: those with fewer elements.
    stored_below: int | None = None
    # Whether steps are stored that are merely quicker so.
    stores_for_speed: bool = True
    # Indices have 32 bits up to here, which leaves room for a tile or a chunk to overhang an axis.
    int32_below: int = 2**31 - 2**26


@dataclass
class _Demand:
    """How a step's consumers would use it if it were inlined."""

    evaluations: int = 0
    inside_loop: bool = False
    # Uses that share a route have the same index in the same kernel, and so share their code.
    routes: set[int] = field(default_factory=set)


class Stages(NamedTuple):
    # The steps to store, in an order of execution. Each list is computed by one task.
    groups: list[list[int]]
    # The scans among them that are too large to be stored whole.
    in_strips: set[int]
    sums: comparisons.Sums


def stages(formula: Formula, limits: Limits, unordered_scans: Set[int], repeated_scans: Set[int]) -> Stages:
    """`unordered_scans` are those that lowering could not compute in one pass where they are used.

    The `repeated_scans` among them are stored whatever their size.
    """
    consumed = {operand for step in formula.steps for operand in step.operands}

    def group_of(position: int) -> Hashable:
        step = formula.steps[position]
        if step.kind == "scan":
            return "scan", step.operands, step.axis, position in consumed
        if step.is_streamed:
            return step.attr, step.operands
        if position not in consumed and step.kind not in ("scatter", "expm", "nonzero", *_ORDERINGS):
            return "final", step.shape
        sparsity = step.attr.sparsity if isinstance(step.attr, RangedReduce) else None
        return ("reduce", step.operands, step.axis, sparsity) if step.kind == "reduce" else position

    groups = [group_of(position) for position in range(len(formula.steps))]
    budget = _Budget(formula, limits)
    sums = comparisons.sums_of(formula, _loops(formula), limits.spare_bytes // 8)
    stored, in_strips = _stored_for_reuse(formula, budget, groups, unordered_scans, repeated_scans, sums)
    stored |= _stored_for_size(formula, budget, stored)
    members = defaultdict(list)
    for position in sorted(stored):
        members[groups[position]].append(position)

    def turn(group: list[int]) -> tuple[bool, bool, int]:
        """A nonzero comes last, so that the one wait for its count also brings the bounds checks."""
        return group[0] not in consumed, formula.steps[group[0]].kind == "nonzero", group[0]

    return Stages(sorted(members.values(), key=turn), in_strips, sums.given(stored))


def _stored_bytes(step: Step) -> int:
    return step.numel * dtypes.computed_in(step.dtype).itemsize


class _Budget:
    """Which steps are of the order of the data."""

    def __init__(self, formula: Formula, limits: Limits) -> None:
        self._limits = limits
        self._elements = formula.input_elements
        ranges = (step.numel for step in formula.steps if step.kind == "iota")
        self._elements += range_elements(ranges, (step.shape for step in formula.steps))
        self._elements += sum(formula.steps[output].numel for output in formula.outputs)
        self._bytes = formula.input_bytes + formula.output_bytes + 2**16
        self._optional_bytes = self._bytes + limits.spare_bytes if limits.stores_for_speed else 0

    def _unless_limited(self, step: Step, fits: bool) -> bool:
        return fits if self._limits.stored_below is None else step.numel < self._limits.stored_below

    def is_small(self, step: Step) -> bool:
        return self._unless_limited(step, _stored_bytes(step) <= self._bytes)

    def allows_if_needed(self, step: Step) -> bool:
        """For a step whose cost would otherwise be multiplied. Its dtype may be wider than the data's."""
        room = max(self._bytes, self._limits.spare_bytes)
        return self._unless_limited(step, step.numel <= self._elements or _stored_bytes(step) <= room)

    def spends_on(self, step: Step) -> bool:
        """For a step that is merely quicker stored. These share one allowance, as all may be live at once."""
        fits = self._unless_limited(step, _stored_bytes(step) <= self._optional_bytes)
        self._optional_bytes -= fits * _stored_bytes(step)
        return fits


def _loops(formula: Formula) -> set[int]:
    """The steps that run a loop, as opposed to a few unrolled terms."""
    loops = set()
    terms: list[int] = []
    for position, step in enumerate(formula.steps):
        count = max((terms[operand] for operand in step.operands), default=1)
        if step.kind in ("reduce", "scan"):
            count *= formula.extent(step)
            if step.kind == "scan" or formula.extent(step) > SHORT_AXIS or count > MAX_UNROLLED_TERMS:
                loops.add(position)
                count = 1
        terms.append(count)
    return loops


def _always_stored(formula: Formula) -> set[int]:
    """Steps whose elements cannot be computed inside another's loop. They are small, or made in strips."""
    kinds = ("scatter", *_ORDERINGS)
    stored = {at for at, step in enumerate(formula.steps) if step.kind in kinds or step.has_ranges}
    return stored | {x.operands[0] for x in formula.steps if x.kind in _ORDERINGS and not x.is_streamed}


def _small_readers(formula: Formula, budget: _Budget, scans: Set[int]) -> set[int]:
    """The first steps that are small enough to store, on each way up from those scans that are not."""
    large: set[int] = set()
    readers = set()
    stored = _always_stored(formula)
    for position, step in enumerate(formula.steps if scans else ()):
        reads_large = not large.isdisjoint(step.operands)
        if position in stored or not (reads_large or position in scans):
            continue
        if not budget.allows_if_needed(step):
            large.add(position)
        elif reads_large and step.numel:
            readers.add(position)
    return readers


def _within_attention(formula: Formula) -> tuple[set[int], set[int]]:
    """The steps that its kernels keep to themselves, and those that end them.

    A product may go on to a short sum, as over the heads that share a key.
    """
    inside, ends = contractions.of_attention(formula)
    readers = defaultdict(list)
    for position, step in enumerate(formula.steps if ends else ()):
        for operand in step.operands:
            readers[operand].append(position)
    for product in sorted(ends):
        path = [product]
        while len(readers[path[-1]]) == 1 and path[-1] not in formula.outputs:
            step = formula.steps[last := readers[path[-1]][0]]
            if step.kind == "reduce" and step.reduction == "sum" and formula.extent(step) <= SHORT_AXIS:
                inside, ends = inside.union(path), ends | {last}
            if step.kind not in ("view", "map") or step.numel != formula.steps[product].numel:
                break
            path.append(last)
    return inside, ends


def _stored_for_reuse(
    formula: Formula,
    budget: _Budget,
    groups: list[Hashable],
    unordered_scans: Set[int],
    repeated_scans: Set[int],
    sums: comparisons.Sums,
) -> tuple[set[int], set[int]]:
    scans = {position for position, step in enumerate(formula.steps) if step.kind == "scan"}
    # To pick an element of a scan that is not stored takes a loop.
    loops = _loops(formula) | _small_readers(formula, budget, scans)
    # Nested sums in sequence are one sum, which is stored whole or not at all.
    for position in sorted(sums.orders):
        inner = formula.steps[position].operands[0]
        if inner in sums.orders and inner in loops and position not in scans and inner not in scans:
            loops = loops - {inner} | {position}
    inside, products = _within_attention(formula)
    loops |= products
    # Each reader of strips has a task of its own, since a task is cut along one variable only.
    stored = set(formula.outputs) | _always_stored(formula) | _small_readers(formula, budget, repeated_scans)
    demands = [_Demand() for _ in formula.steps]
    in_strips = set()
    route_ids: dict[Hashable, int] = {}

    def route(*key: Hashable) -> int:
        return route_ids.setdefault(key, len(route_ids))

    def pays_to_store(position: int, step: Step, demand: _Demand) -> bool:
        if position not in loops:
            many_routes = len(demand.routes) > MAX_ROUTES and bool(step.operands) and step.kind != "view"
            return many_routes and budget.allows_if_needed(step)
        if position in inside and position not in sums.stored_once:
            return False
        if position in sums.stored_once and (
            demand.evaluations >= step.numel or formula.steps[step.operands[0]].numel <= MAX_UNREAD_TERMS
        ):
            return True
        if demand.evaluations > step.numel or len(demand.routes) > 1 or position in unordered_scans:
            return budget.allows_if_needed(step)
        # On its own it gets the whole device and a schedule that suits it.
        nested = demand.inside_loop and demand.evaluations == step.numel and budget.is_small(step)
        nested &= position not in products
        return (nested or (step.kind == "scan" and demand.inside_loop)) and budget.spends_on(step)

    for position in reversed(range(len(formula.steps))):
        step, demand = formula.steps[position], demands[position]
        if position not in stored and demand.evaluations and pays_to_store(position, step, demand):
            stored.add(position)
        elif position in repeated_scans and position not in stored:
            stored.add(position)
            in_strips.add(position)
        if position in stored:
            demand = _Demand(step.numel, routes={route("stored", groups[position])})
        if step.kind in ("scatter", "nonzero") or step.is_streamed:
            demand.evaluations, demand.inside_loop = formula.steps[step.operands[0]].numel, True
        for order, operand in enumerate(step.operands):
            terms = formula.extent(step) if step.kind == "reduce" and order == 0 else 1
            routes = demand.routes
            if step.kind not in ("map", "scan", "nonzero") and order == 0:
                routes = {route(_reindexing(step), outer) for outer in routes}
            passed = demands[operand]
            passed.evaluations = max(passed.evaluations, demand.evaluations * terms)
            passed.inside_loop |= demand.inside_loop or terms > 1 or step.kind == "scan"
            if len(passed.routes) <= MAX_ROUTES:
                passed.routes |= routes
    return stored, in_strips


def _reindexing(step: Step) -> Hashable:
    """Equal for two steps that read their source at the same index."""
    return (step.kind, step.axis if step.kind == "reduce" else step.attr, step.operands[1:])


def _stored_for_size(formula: Formula, budget: _Budget, stored: set[int]) -> set[int]:
    """The gradient of a deep formula reads all its steps, so each kernel would mostly repeat another."""
    cuts, work = _cuts(formula, budget, stored, set())
    if not cuts or work <= MAX_REPEATED_WORK * len(formula.steps):
        return cuts
    uses = Counter(operand for step in formula.steps for operand in set(step.operands))
    finer, less = _cuts(formula, budget, stored, {position for position, count in uses.items() if count > 1})
    return finer if less < work else cuts


def _cuts(formula: Formula, budget: _Budget, stored: set[int], shared: set[int]) -> tuple[set[int], int]:
    """Where to end kernels, and how many steps those have in all. `shared` steps end them sooner."""
    cuts, work, whole = set(), 0, _within_attention(formula)[0]
    # The inlined steps under each step, or None once there are too many to matter.
    inlined: list[frozenset[int] | None] = []
    for position, step in enumerate(formula.steps):
        below = [inlined[operand] for operand in step.operands]
        steps = frozenset({position}).union(*(each or () for each in below))
        too_large = None in below or len(steps) > MAX_KERNEL_STEPS
        is_costly_to_repeat = position in shared and len(steps) > MAX_SHARED_STEPS
        if (
            (too_large or is_costly_to_repeat)
            and step.numel
            and budget.is_small(step)
            and position not in whole
        ):
            cuts.add(position)
            work += len(steps)
        if position in stored or position in cuts:
            inlined.append(frozenset({position}))
        else:
            inlined.append(None if too_large else steps)
    return cuts, work
