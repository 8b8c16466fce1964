"""What the schedules without tensor cores have in common: from drafts to candidates to kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from ... import ir
from ...analysis import loops
from ...ir.kernels import DotKernel, GpuKernel
from ...ir.tasks import Task
from ...transform import flushing, groups, ranged_loops, runs, skipping, split, temporaries
from .. import costs, inner_sums, masked
from ..config import Candidate, Config, Refusal
from ..drafts import Draft
from ..planner import Answers, Context, loop_of

GpuDraft = Draft[GpuKernel]
Pass = Callable[[GpuKernel], GpuKernel]


def candidates(
    name: str,
    drafts: Sequence[GpuDraft],
    seconds: Callable[[GpuDraft], float],
    apply: Callable[[GpuDraft], Iterable[GpuKernel]],
    binds: bool = False,
    descending: bool = False,
) -> Iterator[Candidate]:
    """The drafts, and the ever smaller tiles that the first gives way to if it overruns a resource.

    Drafts that are `descending` are those smaller ones themselves.
    """

    def config(draft: GpuDraft) -> Config:
        return Config.of(name, draft.kernel, bool(draft.packing), draft.workers)

    chain, others = (list(drafts), []) if descending else ([drafts[0]], drafts[1:])
    while not descending and (kernel := _smaller(chain[-1].kernel)) is not None:
        chain.append(replace(drafts[0], kernel=kernel))
    for draft, smaller in (*zip(chain, [*chain[1:], None], strict=True), *((x, chain[0]) for x in others)):
        yield Candidate(
            config(draft), seconds(draft), partial(apply, draft), config(smaller) if smaller else None, binds
        )


def _smaller(kernel: GpuKernel) -> GpuKernel | None:
    if kernel.registers:
        return replace(kernel, registers=None)
    own = {
        each: block for each, block in kernel.blocks.items() if each not in (*kernel.shared, *kernel.whole)
    }
    if kernel.runs:  # each of whose columns has a thread
        own = {each: block for each, block in own.items() if kernel.run_length(each) > 2}
    largest = max(own, key=own.__getitem__, default=None)
    if largest is not None and own[largest] > 2 and kernel.volume > 32 * kernel.warps:
        return replace(kernel, blocks=kernel.blocks | {largest: own[largest] // 2})
    return replace(kernel, unroll={}) if kernel.unroll else None


def reducing(
    name: str,
    task: Task,
    drafts: Iterable[GpuDraft | Refusal],
    context: Context,
    *passes: Pass,
    by_runs: bool = False,
    descending: bool = False,
) -> Answers:
    """For any schedule but the general one. Its `passes` come once the loop is split and has two levels.

    With `by_runs`, an argmax that takes one term a step finds its best run first.
    """
    if context.role not in (None, "pack"):
        return
    legal, refusals = [], []
    for draft in drafts:
        if isinstance(draft, Refusal):
            refusals.append(draft)
        elif ir.in_sequence(draft.kernel.task.values) & {*draft.kernel.blocks}:
            refusals.append(Refusal("its sums must take their terms in sequence"))
        else:
            legal.append(draft)
    if not legal:
        yield from refusals[-1:]
        return
    loop = loop_of(task)

    def apply(draft: GpuDraft) -> Iterator[GpuKernel]:
        takes_one_term = by_runs and loop.var not in draft.kernel.blocks
        if takes_one_term and (steps := runs.best_run_first(task, loop, context.limits(runs.Limits))):
            return (kernel for step in steps for kernel in context.plan(step))
        return kernels(draft, context, passes)

    if not descending:
        legal += split_otherwise(legal[0], 1 / 4, context)
    binds = bool(inner_sums.inner_folds(loop)) and inner_sums.has_softmax(task)
    yield from candidates(name, legal, partial(seconds, context=context), apply, binds, descending)


def whole(name: str, kernel: GpuKernel, context: Context) -> Answers:
    """For a kernel whose loops, if it has any, are not split."""

    def apply(draft: GpuDraft) -> Iterator[GpuKernel]:
        yield context.in_two_levels(ranged_loops.as_loops(context.in_role(draft.kernel)))

    return candidates(name, [Draft(kernel)], partial(seconds, context=context), apply)


def in_runs(context: Context) -> tuple[Pass, ...]:
    """The passes for a loop that takes one term a step. A kernel that only packs is left plain."""
    return () if context.role else (runs.merged_together, runs.extremes_of_runs, flushing.where_harmless)


def _parts(draft: GpuDraft, context: Context) -> tuple[loops.Loop | None, split.Parts | None]:
    loop = next(iter(loops.outer_loops(draft.kernel.task.values)), None)
    can_split = loop and not (
        ir.scans_in(draft.kernel.task.nodes()) and loops.scans_along(loop.var, loop.operands)
    )
    return loop, draft.parts(loop, context.architecture.processors, context) if can_split else None


def split_otherwise(draft: GpuDraft, factor: float, context: Context) -> list[GpuDraft]:
    """The draft with so many times the parts, unless something else bounds their number."""
    other = replace(draft, workers=int(draft.workers * factor))
    return [other] if _parts(other, context) != _parts(draft, context) else []


def seconds(draft: GpuDraft, context: Context) -> float:
    loop, parts = _parts(draft, context)
    works = [costs.work_of(draft.kernel, parts.axis.extent if parts else 1)]
    works += [costs.of_copy(task) for task in draft.packing]
    if loop and parts:
        works.append(costs.of_merge(draft.kernel, loop, parts.axis.extent))
    if context.is_redo:  # mostly for no row at all
        return len(works) * context.architecture.launch_seconds
    return sum(work.seconds(context.architecture) for work in works)


def kernels(draft: GpuDraft, context: Context, passes: Sequence[Pass] = ()) -> Iterator[GpuKernel]:
    for packing in draft.packing:
        yield from context.plan(packing, "pack")
    kernel, (loop, parts) = context.in_role(draft.kernel), _parts(draft, context)
    reach = yield from masked.reach(skipping.folds_of(draft.unpacked or kernel.task), kernel, context)
    # Runs and strips hide the lengths of loops, so the estimate is made before them.
    work = costs.work_of(kernel, parts.axis.extent if parts else 1)
    kernel = replace(kernel, seconds=work.seconds(context.architecture))
    lengths, merging = {loop.var: loop.most_terms} if loop else {}, None
    if loop and parts:
        (kernel, merging), lengths = split.over_grid(kernel, loop, parts), {loop.var: parts.length}
        if isinstance(kernel, DotKernel) and not kernel.eager:  # whose parts store whole tiles
            aligned = temporaries.aligning("partial")
            kernel, merging = replace(kernel, task=aligned(kernel.task)), aligned(merging)
    kernel = groups.as_loops(reach.narrowed(kernel) if reach else kernel)
    kernel = context.in_two_levels(ranged_loops.as_loops(kernel), lengths)
    for each in passes:
        kernel = each(kernel)
    yield kernel
    if merging:
        yield from context.plan(merging, "merge")
