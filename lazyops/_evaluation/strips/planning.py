"""The steps that evaluate a flat graph with opaque nodes. Tensors are known by their slots.

What fits the workspace is stored and given to torch. Otherwise the values of the order of the data that are
made from it are computed in a loop over strips. The body of such a loop is again a flat graph.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lazyops._codegen.vocabulary import ceil_div
from lazyops._errors import unsupported, users_stack_level
from lazyops._evaluation.strips import merging, sums
from lazyops._evaluation.strips.cutting import Cutter, Slice, Span, spans
from lazyops._gradients.pushdown import Pushdown
from lazyops._graph import FlatGraph, Node, opaque, walk
from lazyops._graph.derived import Derived, Graph, Interner, placeholder, replaced
from lazyops._graph.elementwise import apply, narrowed, where, widened
from lazyops._graph.opaque import Opaque, Operation
from lazyops._graph.sorting import with_topk
from lazyops._options import Setting

MAX_PROGRAMS = 256
# The workspace over the operands and results of a strip. The rest is for what torch and the compiler add.
SHARES = 6
# A loop that runs its operations on more than so many times their rows is a last resort, and then warns.
MAX_OVERLAP, SLOW_OVERLAP = 2, 16
# Strips of a multiple of so many rows start at aligned addresses, and so share their kernels.
ALIGNMENT = 16

_LOOPS = ("reduce", "amax", "topk", "scan", "scatter")
_PUSHED_THROUGH = ("map", "view", "gather", "reduce", "amax", "scan", "reshape", "cat", "opaque", "scatter")


@dataclass(frozen=True)
class Limits:
    workspace: int | None = None


class Launch(NamedTuple):
    derived: Derived
    results: Sequence[int]


class Call(NamedTuple):
    operation: Operation
    operands: Sequence[int]
    # By their positions among the operation's.
    results: dict[int, int]


class Body(NamedTuple):
    """Of some strips that have one formula."""

    strips: int
    span: Span
    derived: Derived
    slices: dict[int, Slice]
    starts: dict[int, Span]


class Target(NamedTuple):
    node: Node
    merge: merging.Merge
    # How many of the body's results are its own.
    parts: int
    slot: int


class Loop(NamedTuple):
    bodies: Sequence[Body]
    targets: Sequence[Target]
    repeats: bool


Step = Launch | Call | Loop


class Program(NamedTuple):
    # Each with the slots that no later one reads.
    steps: Sequence[tuple[Step, Collection[int]]]
    results: Sequence[int]


def workspace_of(setting: Setting) -> int:
    chosen = setting.overrides.of(Limits).workspace
    return setting.compiler().target.workspace if chosen is None else chosen


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def program_for(flat: FlatGraph, data_bytes: int, workspace: int, is_repeated: bool) -> Program:
    """`is_repeated` is for the body of a loop whose strips each need all rows of an operation."""
    return _Planner(Graph.of(flat), len(flat.steps), data_bytes, workspace, is_repeated).program()


def _bytes(node: Node) -> int:
    return node.numel * node.dtype.itemsize


def _call_of(node: Node) -> tuple[Operation, tuple[Node, ...]]:
    return node.record(Opaque).operation, node.operands


def _held(nodes: Iterable[Node]) -> int:
    """The bytes that are stored for the opaque ones among them."""
    return sum(map(_bytes, {x for node in nodes if node.kind == "opaque" for x in (node, *node.operands)}))


def _above(nodes: Sequence[Node], marked: Collection[Node]) -> set[Node]:
    """Those that are made from the marked ones, and these too."""
    found = set(marked)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def _exactly(node: Node) -> Node:
    """A comparison gives it the bits that it has in every other one, as with its row's median."""
    return where(apply("lt", node, node), 0, node) if node.dtype.is_floating_point else node


class _Trial(NamedTuple):
    """A loop that would give one value."""

    node: Node
    way: merging.Way
    # Strips are multiples of this.
    unit: int
    # The bytes that all strips give to torch, over those of the whole operations.
    overlap: float
    # The opaque nodes whose work it divides.
    divided: frozenset[Node]
    # How many others each strip needs all rows of.
    repeated: int

    @property
    def is_good(self) -> bool:
        return self.overlap <= MAX_OVERLAP and not self.repeated


class _Planner:
    def __init__(
        self, graph: Graph, first_slot: int, data_bytes: int, workspace: int, is_repeated: bool
    ) -> None:
        self._slots, self._steps = itertools.count(first_slot), list[Step]()
        self._roots = Interner()(with_topk(graph.outputs))
        self._room = workspace // SHARES
        data_bytes += sum(map(_bytes, graph.outputs))
        self._storable, self._limit = max(self._room, data_bytes), workspace + 4 * data_bytes
        self._data, self._first_slot, self._is_repeated = data_bytes, first_slot, is_repeated

    def program(self) -> Program:
        while nodes := [x for x in walk(self._roots) if x.kind == "opaque"]:
            large = self._large(nodes)
            for indivisible in (x for x in nodes if x in large and not x.record(Opaque).rows):
                self._require_room(indivisible)
            waiting = _above(walk(self._roots), large)
            if small := [x for x in nodes if x not in waiting]:
                self._call_first(small)
            elif not (self._shrink(large) or self._loop(large) or self._respell(large) or self._widen(large)):
                self._require_room(nodes[0])
                self._call_first(nodes)
        results = self._launch(self._roots, as_results=True)
        read = [set(_reads(step)) for step in self._steps]
        later = itertools.accumulate(reversed(read), set.union, initial=set(results))
        unused = [own - rest for own, rest in zip(reversed(read), later, strict=False)]
        return Program(list(zip(self._steps, reversed(unused), strict=True)), results)

    def _large(self, nodes: Sequence[Node]) -> set[Node]:
        if _held(nodes) <= self._room:
            return set()
        return {x for x in nodes if opaque.held_bytes(x) > max(self._room // len(nodes), self._data)}

    def _is_pairwise(self, node: Node) -> bool:
        return _bytes(node) > self._storable and node not in self._roots

    def _widen(self, large: Collection[Node]) -> bool:
        """Before a refusal, a table that the strips fill may take the whole workspace."""
        before = self._storable
        self._storable = max(before, self._limit * (_held(large) > self._limit))
        return self._storable > before

    def _require_room(self, node: Node) -> None:
        if opaque.held_bytes(node) > self._limit:
            shape = max((node, *node.operands), key=_bytes).shape
            name = node.record(Opaque).operation.name
            raise unsupported(
                f"{name} needs a pairwise value of shape {shape} at once, which is beyond the workspace. "
                f"Apply it to fewer points at a time{', or use kthvalue or quantile' * (name == 'sort')}"
            )

    def _replace(self, replacements: dict[Node, Node]) -> None:
        self._roots = replaced(self._roots, replacements)

    def _stored(self, slots: dict[Node, int]) -> None:
        self._replace({x: narrowed(placeholder(widened(x), slot), x.dtype) for x, slot in slots.items()})

    def _launch(self, nodes: Sequence[Node], as_results: bool = False) -> list[int]:
        """The slots of their tensors. A result may not be an argument, or another result."""
        slots: list[int] = []
        computed: dict[int, Node] = {}
        for node in nodes:
            slot = node.data.position if node.kind == "input" else None
            if slot is None or (as_results and (slot < self._first_slot or slot in slots)):
                computed[slot := next(self._slots)] = node
            slots.append(slot)
        if computed:
            self._steps.append(Launch(Derived.of(list(computed.values())), list(computed)))
        return slots

    def _call_first(self, nodes: Sequence[Node]) -> None:
        """The first has no other under it."""
        operation, operands = call = _call_of(nodes[0])
        distinct = list(dict.fromkeys(operands))
        given = [x if x.kind == "input" else _exactly(x) for x in distinct]
        slots = dict(zip(distinct, self._launch(given), strict=True))
        siblings = [x for x in nodes if _call_of(x) == call]
        results = {x.record(Opaque).part: next(self._slots) for x in siblings}
        operation, places = opaque.for_results(operation, results)
        self._steps.append(Call(operation, [slots[x] for x in operands], places))
        self._stored({x: results[x.record(Opaque).part] for x in siblings})

    # Fewer rows

    def _with_fewer_rows(self, roots: Sequence[Node], is_large: Collection[Node]) -> list[Node]:
        """Where a gather or a subscript picks some rows of an operation, it runs on those alone."""
        nodes = walk(roots)
        scatters = (x for x in nodes if x.kind == "scatter" and self._is_pairwise(x))
        known, above = set(nodes), _above(nodes, [*is_large, *scatters])

        def passes(node: Node) -> bool:
            """On the way, a scan or a reshape is spelled by new nodes."""
            is_whole = node.kind == "opaque" or self._is_pairwise(node)
            is_above = not above.isdisjoint(walk([node], lambda x: () if x in known else x.operands))
            return is_whole and is_above and node.kind in _PUSHED_THROUGH

        def weight(node: Node) -> int:
            under = walk([node])
            return _held(under) + sum(
                _bytes(x) for x in under if x.kind == "scatter" and self._is_pairwise(x)
            )

        push, done = Pushdown(passes, replaces=True), dict[Node, Node]()
        for node in nodes:
            picks = node.kind in ("view", "gather") and node.numel < node.operands[0].numel
            if picks and passes(node.operands[0]) and weight(pushed := push(node)) < weight(node):
                done[node] = pushed
        return replaced(roots, done)

    def _shrink(self, large: Collection[Node]) -> bool:
        before, self._roots = self._roots, self._with_fewer_rows(self._roots, large)
        return before != self._roots

    def _respell(self, large: Collection[Node]) -> bool:
        above, before = _above(walk(self._roots), large), self._roots
        new = {
            x: y
            for x in above
            if (x.kind == "others" or not self._is_pairwise(x)) and (y := merging.respelled(x)) is not x
        }
        new = new or self._distributed(large, above)
        self._roots = Interner()(replaced(before, new)) if new else before
        return bool(new)

    def _distributed(self, large: Collection[Node], above: Collection[Node]) -> dict[Node, Node]:
        """A small value as two, where it adds the results of operations that may need other strips."""
        for node in (x for x in walk(self._roots) if x in above and not self._is_pairwise(x)):
            under = walk(node.operands, lambda x: x.operands if self._is_pairwise(x) else ())
            for total in reversed(under):
                if total.op in ("add", "sub") and all(x in above for x in total.operands):
                    calls = ({_call_of(x) for x in walk([side]) if x in large} for side in total.operands)
                    if operator.ne(*calls) and (parts := sums.distributed(node, total)):
                        return {node: parts}
        return {}

    # Loops

    def _body(self, ways: Sequence[merging.Way], span: Span) -> tuple[Cutter, list[list[Node]]]:
        cutter = Cutter(self._slots, self._is_pairwise)
        return cutter, [list(way.parts(cutter, span)) for way in ways]

    def _sizes(self, ways: Sequence[merging.Way], span: Span, old: set[Node], large: set[Node]) -> _Sizes:
        cutter, parts = self._body(ways, span)
        roots = [x for own in parts for x in own]
        nodes = walk(roots)
        windows = cutter.windows & _above(nodes, large)
        nodes = walk(self._with_fewer_rows(roots, [x for x in nodes if x.kind == "opaque"]))
        cut = _held(x for x in nodes if x not in old) + sum(_bytes(x) for x in windows if x in nodes)
        indirect = sum(x.operands[0].kind != "opaque" and self._is_pairwise(x.operands[0]) for x in windows)
        return _Sizes(cut, [x for x in nodes if x in old], indirect, cutter.misalignment)

    def _trials(self, node: Node, large: set[Node]) -> Iterable[_Trial]:
        under = walk([node])
        old, above = set(under), _above(under, large.intersection(under))
        for way in merging.ways(node):
            unit = 1
            while (
                unit < way.total
                and (sizes := self._sizes([way], Span(0, unit, unit), old, large)).misalignment > 1
            ):
                unit *= sizes.misalignment
            if unit >= way.total:
                continue
            step = self._step([way], unit, old, large)
            sizes = self._sizes([way], Span(0, step, step), old, large)
            # A value that every strip needs whole has a loop of its own first.
            is_ready = all(self._is_pairwise(x) for x in sizes.whole if x in above and x is not node)
            if sizes.cut and is_ready and node not in sizes.whole:
                whole = large.intersection(sizes.whole)
                overlap = ceil_div(way.total, step) * (sizes.cut + _held(whole)) / _held(under)
                yield _Trial(
                    node, way, unit, overlap, frozenset(large & old - whole), len(whole) + sizes.indirect
                )

    def _step(self, ways: Sequence[merging.Way], unit: int, old: set[Node], large: set[Node]) -> int:
        """Scaled twice, since much of what a short strip stores may not grow with its length."""
        total, most = ways[0].total, unit
        for _ in range(2):
            held = self._sizes(ways, Span(0, most, most), old, large).cut
            most = unit * max(min(most * self._room // max(held, 1), total - 1) // unit, 1)
        unit = aligned if (aligned := math.lcm(unit, ALIGNMENT)) * 2 <= most else unit
        strips = max(ceil_div(total, most - most % unit), 2)
        return min(unit * ceil_div(total, strips * unit), max(total - 1 - (total - 1) % unit, 1))

    def _loop(self, large: set[Node]) -> bool:
        """The highest values that take each row once, or else the lowest that can be had at all."""
        above = _above(walk(self._roots), large)
        best: dict[Node, _Trial | None] = {}

        def lower(node: Node) -> Sequence[Node]:
            if node not in best and not self._is_pairwise(node):
                best[node] = min(self._trials(node, large), key=_preference, default=None)
            is_taken = (trial := best.get(node)) is not None and trial.is_good
            return () if is_taken else [x for x in node.operands if x in above]

        walk([x for x in self._roots if x in above], lower)
        trials = [trial for trial in best.values() if trial is not None]
        chosen = [x for x in trials if x.is_good]
        if not chosen and (not trials or self._respell(large)):
            return bool(trials)
        first = chosen[0] if chosen else min(trials, key=_preference)
        # To store is quicker than to repeat, and repeats within repeats would never end.
        if not chosen and (_held(large) <= self._limit or (self._is_repeated and first.repeated)):
            return False
        alike = [x for x in chosen if x.way.total == first.way.total and x.divided & first.divided]
        self._add_loop(alike or [first], large)
        return True

    def _add_loop(self, trials: Sequence[_Trial], large: set[Node]) -> None:
        ways, old = [x.way for x in trials], set(walk(x.node for x in trials))
        unit, total = math.lcm(*(x.unit for x in trials)), ways[0].total
        step = self._step(ways, unit, old, large)
        if trials[0].overlap > SLOW_OVERLAP:
            names = sorted({x.record(Opaque).operation.name for x in large & old})
            warnings.warn(
                f"{' and '.join(names)} on pairs runs about {trials[0].overlap:.0f} times over, since the "
                "formula reads across its rows and may not store them",
                stacklevel=users_stack_level(),
            )
        bodies = [(count, span, *self._body(ways, span)) for count, span in spans(total, step)]
        roots = [[x for own in parts for x in own] for *_, parts in bodies]
        # What every strip would repeat is computed before.
        above = _above(walk(old), large)
        is_shared = lambda x: x in old and x not in above and x.kind in _LOOPS and not self._is_pairwise(x)  # noqa: E731
        shared = list(
            filter(is_shared, walk(itertools.chain(*roots), lambda x: () if is_shared(x) else x.operands))
        )
        slots = dict(zip(shared, self._launch(list(map(widened, shared))), strict=True))
        known = {x: narrowed(placeholder(widened(x), slot), x.dtype) for x, slot in slots.items()}
        targets = [
            Target(x.node, x.way.merge, len(own), next(self._slots))
            for x, own in zip(trials, bodies[0][3], strict=True)
        ]
        self._steps.append(
            Loop(
                [
                    Body(count, span, Derived.of(replaced(own, known)), cutter.slices, cutter.starts)
                    for (count, span, cutter, _), own in zip(bodies, roots, strict=True)
                ],
                targets,
                bool(trials[0].repeated),
            )
        )
        self._stored(slots | {x.node: x.slot for x in targets})


class _Sizes(NamedTuple):
    # The bytes that a strip stores, and the nodes that it needs whole.
    cut: int
    whole: Sequence[Node]
    # How many of its windows are on values that are made from an opaque one, and would need windows in turn.
    indirect: int
    misalignment: int


def _preference(trial: _Trial) -> tuple[int, float, int]:
    return trial.repeated, max(trial.overlap, MAX_OVERLAP), -trial.way.total // trial.unit


def _reads(step: Step) -> Iterable[int]:
    if isinstance(step, Launch):
        return step.derived.tensors
    if isinstance(step, Call):
        return step.operands
    return [
        slot for x in step.bodies for slot in (*x.derived.tensors, *(y.source for y in x.slices.values()))
    ]
