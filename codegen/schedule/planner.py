"""Chooses a schedule for each task: list the legal configurations, rank them by cost, and apply the best."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from ..analysis import dots
from ..analysis.loops import Loop
from ..ir import Buffer, Var, verify
from ..ir.formula import Selection
from ..ir.kernels import AnyKernel, Kernel, Origin
from ..ir.overrides import NO_OVERRIDES, Overrides
from ..ir.tasks import Task, size_in_bytes
from ..transform import accuracy, scans, temporaries
from . import costs
from .architectures import HOPPER, Architecture
from .config import Candidate, Config, Decision, Forced, Picks, Refusal

# Schedules, and the configurations of each, are listed in the order that timings have shown. The model is
# rougher than those, so a later one must win by this factor. It must also save this long, or else new lengths
# would bring new kernels to compile for next to nothing.
MARGIN, MIN_SAVING = 1.5, 100e-6

GPU_WORKSPACE, CPU_WORKSPACE = 512 * 2**20, 64 * 2**20
ROLES = {
    "pack": "Store an operand in the layout that a later kernel reads fastest.",
    "merge": "Merge the parts of a split reduction, in a fixed order.",
    "clear": "Fill a scatter's copies with zeros.",
    "range": "Find an operand's extreme, to tell whether any term can be NaN.",
    "bounds": "Find what holds throughout each tile of the operands, to tell which pairs can be skipped.",
    "reach": "Find the first and the last tile of terms that each tile of rows needs.",
    "total": "Take the count of pairs from the kernels that have run.",
    "finish": "Finish the results of the tensor cores, and judge their errors.",
    "judge_parts": "Find the parts of the terms that hold the errors.",
}
SELECTIONS = {
    "select": "Select each row's best candidates, in order of position.",
    "rank": "Order each row's best candidates, as a stable sort would.",
    "judge": "Reject the rows in which more candidates could be among the best than there is room for.",
    **dict.fromkeys(["sort", "sort_descending"], "Order a table of candidates with torch's stable sort."),
}

Record = TypeVar("Record")
Answers = Iterable[Candidate | Refusal]
# It gives its configurations with the best first, or why it does not apply.
Schedule = Callable[[Task, "Context"], Answers]


@dataclass(frozen=True)
class Target:
    """What a formula is compiled for."""

    backend: str
    device_type: str = "cpu"
    architecture: Architecture = HOPPER
    # The width of a CPU's vector registers.
    vector_bytes: int = 32
    # Whether the user has given up float32 accuracy for speed.
    fast: bool = False
    overrides: Overrides = NO_OVERRIDES
    # That of a GPU.
    memory_bytes: int = 2**37

    @property
    def workspace(self) -> int:
        """The bytes that a call may take beyond the order of its data."""
        return CPU_WORKSPACE if self.device_type == "cpu" else min(GPU_WORKSPACE, self.memory_bytes // 16)

    @property
    def has_float64(self) -> bool:
        return self.device_type != "mps"


@dataclass(frozen=True)
class Context:
    """What a schedule knows beside its task."""

    target: Target
    planner: Planner
    # The size of the formula's inputs and outputs, which bounds what a schedule may allocate.
    data_bytes: int
    # Whether long inner sums must have the same bits in all direct kernels.
    orders_sums: bool
    # Which of the program's tasks it comes from, and whether that one's products may be fused into sums.
    number: int = 0
    may_fuse: bool = False
    # Whether later kernels read the task's result, and what for if that is a table of candidates.
    is_intermediate: bool = True
    selection: Selection | None = None
    # One of `ROLES`, for a task that serves another kernel.
    role: str | None = None
    # Whether the task is for the rows that a guard has listed, which are likely to be few.
    is_redo: bool = False
    # Whether it is for one strip of a loop, which can hold no other loop.
    in_strip: bool = False
    # Whether it is what a local schedule falls back on.
    is_dense: bool = False
    # How many of the tensor cores' tiles to pass over.
    smaller_tile: int = 0

    @property
    def architecture(self) -> Architecture:
        return self.target.architecture

    def limits(self, kind: type[Record]) -> Record:
        return self.target.overrides.of(kind)

    def plan(self, task: Task, role: str | None = None, **changes: Any) -> Iterator[Any]:
        """The kernels of a task that a schedule has given rise to."""
        return self.planner.kernels(task, replace(self, role=role, selection=None, **changes))

    def in_role(self, kernel: AnyKernel) -> AnyKernel:
        return kernel if self.role is None else replace(kernel, name=self.role, summary=ROLES[self.role])

    def in_two_levels(self, kernel: AnyKernel, lengths: Mapping[Var, int] | None = None) -> AnyKernel:
        return accuracy.sum_in_two_levels(kernel, lengths or {}, self.limits(accuracy.Limits).steps)

    def can_pack(self, buffers: Sequence[Buffer], index_dtype: torch.dtype) -> bool:
        addressable = all(math.prod(buffer.shape) < torch.iinfo(index_dtype).max for buffer in buffers)
        return addressable and sum(map(size_in_bytes, buffers)) <= self.data_bytes * 9 // 4 + 2**18

    @property
    def partial_bytes(self) -> int:
        return min(max(self.data_bytes * 3 // 4, 32 * 2**20), 2**30)


KINDS = ("reduction", "map", "scan", "loops", "rows", "scatter", "compact", "selection", "expm")


def kind_of(task: Task) -> str:
    if task.sorts or task.selection is not None:
        return "selection"
    if task.rows is not None:
        return "attention"
    if dots.dots_in(task.nodes()):
        return "dot"
    if task.along or task.sides:
        return "rows" if task.along else "walk"
    if task.action != "store":
        return task.action if task.action in ("expm", "compact") else "scatter"
    loops, is_scan = temporaries.movable_loops(task), scans.along_output(task) is not None
    if len(loops) == 1 and loops[0].lists_groups and loops[0].sparsity:
        return "ranking"
    return "loops" if len(loops) + is_scan > 1 else "scan" if is_scan else "reduction" if loops else "map"


def loop_of(task: Task) -> Loop:
    """That of a reduction."""
    (loop,) = temporaries.movable_loops(task)
    return loop


def only(*kernels: Kernel) -> Answers:
    """The answer of a schedule that has no choice and no rival."""
    return [Candidate(Config.of(kernels[0].name, kernels[0]), 0, lambda: kernels)]


def one_by_one(task: Task, context: Context) -> Answers:
    """Stores the results of a task's first loop, so that each loop gets its own schedule."""

    def kernels() -> Iterator[Kernel]:
        for each in temporaries.without(temporaries.movable_loops(task)[0], task):
            yield from context.plan(each, context.role, is_intermediate=True)

    yield Candidate(Config("one by one"), 0, kernels, binds=True)


@dataclass
class Planner:
    """For one program. A pick is taken only where it is among the legal configurations."""

    schedules: Mapping[str, Mapping[str, Schedule]]
    # They see each kernel once, with the context of the choice that made it.
    passes: Sequence[Callable[[Any, Context], Kernel]]
    picks: Picks
    # The outputs that no task reads.
    results: set[Buffer]
    decisions: dict[Origin, Decision] = field(default_factory=dict)
    _tasks: int = 0
    _counts: Counter[Origin] = field(default_factory=Counter)

    def task(self, task: Task, readers: Sequence[Task], context: Context) -> Iterator[Kernel]:
        """For one of the program's own. `readers` are those that select from its table."""
        self._tasks += 1
        uses = [reader.selection for reader in readers if reader.selection]
        # Spare places let a table be approximate, which a second reader would not allow for.
        selection = uses[0]._replace(spare=0) if uses[1:] else next(iter(uses), None)
        is_intermediate = not task.writes() <= self.results
        return self.kernels(
            task, replace(context, number=self._tasks, is_intermediate=is_intermediate, selection=selection)
        )

    def kernels(self, task: Task, context: Context) -> Iterator[Kernel]:
        kind = kind_of(verify.checked(task, f"making a task to {context.role or 'store'}"))
        answers = {name: schedule(task, context) for name, schedule in self.schedules[kind].items()}
        return self.best_of(answers, context.role or kind, context)

    def choice(
        self, answers: Mapping[str, Answers], subject: str, context: Context
    ) -> tuple[Candidate, Origin, list[str]]:
        """With what `explain()` says of the others."""
        self._counts[context.number, subject] += 1
        origin = context.number, f"{subject} {self._counts[context.number, subject]}"
        forced = context.limits(Forced)
        ranked, refusals = _ranked(answers, forced)
        chosen = _chosen(ranked, self.picks.get(origin), forced)
        self.decisions[origin] = Decision(chosen, ranked)
        has_notes = len(answers) > 1 and not context.role
        return chosen, origin, _notes(chosen, ranked, refusals, list(answers)) if has_notes else []

    def best_of(self, answers: Mapping[str, Answers], subject: str, context: Context) -> Iterator[Kernel]:
        chosen, origin, notes = self.choice(answers, subject, context)
        for kernel in chosen.apply():
            if kernel.origin is None:
                kernel = replace(kernel, origin=origin, notes=tuple(notes))
                notes = []
                for each in self.passes:
                    kernel = each(kernel, context)
                verify.checked(kernel, f"the {chosen.config.schedule} schedule")
            yield kernel


def _ranked(answers: Mapping[str, Answers], forced: Forced) -> tuple[list[Candidate], dict[str, str]]:
    by_schedule: dict[str, dict[Config, Candidate]] = {}
    refusals, is_bound = {}, False
    for name, own in answers.items():
        for answer in own:
            if isinstance(answer, Refusal):
                refusals[name] = answer.reason
            else:
                by_schedule.setdefault(answer.config.schedule, {}).setdefault(answer.config, answer)
                is_bound |= answer.binds and (not forced.schedules or name in forced.schedules)
        if is_bound:
            break
    wanted = next((name for name in forced.schedules if name in by_schedule), None)
    scores = {}
    for place, listed in enumerate([by_schedule[wanted]] if wanted else by_schedule.values()):
        for variant, candidate in enumerate(listed.values()):
            # Once for a later schedule, and once for a later configuration of it.
            handicaps = (place > 0) + (variant > 0)
            scores[candidate] = (candidate.seconds + MIN_SAVING * (handicaps > 0)) * MARGIN**handicaps
    return sorted(scores, key=scores.__getitem__), refusals


def _chosen(ranked: Sequence[Candidate], pick: Config | None, forced: Forced) -> Candidate:
    by_config: dict[Config | None, Candidate] = {candidate.config: candidate for candidate in ranked}
    chosen = by_config.get(forced.config, ranked[forced.rank % len(ranked)])
    for _ in range(forced.smaller):
        chosen = by_config.get(chosen.smaller, chosen)
    return by_config.get(pick, chosen)


def _notes(
    chosen: Candidate, ranked: Sequence[Candidate], refusals: Mapping[str, str], names: list[str]
) -> list[str]:
    """For `explain()`: the runner-up, and why the schedules that are listed earlier do not apply."""
    earlier = names[: names.index(chosen.config.schedule)] if chosen.config.schedule in names else []
    notes = [f"not {name}: {refusals[name]}" for name in earlier if name in refusals]
    if second := next((candidate for candidate in ranked if candidate is not chosen), None):
        own, best = (costs.readable_seconds(each.seconds) for each in (second, chosen))
        notes.insert(0, f"runner-up: {second.config.beside(chosen.config)} (about {own} against {best})")
    return notes
