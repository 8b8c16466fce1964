"""The C kernels for `schedule/local/`. A tile of rows is one or two vectors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from ...ir import Var
from ...ir.kernels import CpuKernel, Kernel
from ...ir.tasks import Task
from ...transform import temporaries
from ...transform.curve import Order
from ...transform.skipping import terms_of
from ...transform.tables import elements
from ...transform.traversals import Traversed
from .. import local
from ..planner import Context
from . import cycles, scatters

ROWS, BLOCK = 16, 64
# In cycles: to sort a key, and a row of a few dozen pairs.
KEY_CYCLES, ROW_CYCLES = 100, 1000


def _in_lanes(name: str, summary: str, task: Task, lanes: Sequence[Var]) -> CpuKernel:
    blocks, cost = dict.fromkeys(lanes, BLOCK), cycles.cycles(task, lanes)
    return CpuKernel(name, task, blocks, summary, in_lanes=frozenset(lanes), cycles=cost)


def _mapping(name: str, summary: str, task: Task) -> CpuKernel:
    return _in_lanes(name, summary, task, task.axes[-1:])


def _reducing(name: str, summary: str, task: Task) -> CpuKernel:
    return _in_lanes(name, summary, task, [x.var for x in task.folds() if x.var.level == 1])


def _walking(summary: str, found: Traversed, seconds: float) -> CpuKernel:
    lanes = found.task.axes[-1]
    return CpuKernel(
        "local",
        found.task,
        {lanes: lanes.extent},
        summary,
        whole=(lanes,),
        in_lanes=frozenset({lanes}),
        traversal=found.traversal,
        cycles=seconds * cycles.CLOCK,
        seconds=seconds,
    )


def _scattering(kernel: CpuKernel, context: Context, dense: Task) -> Iterable[Kernel]:
    rows = [axis for axis in dense.axes if axis is not terms_of(dense)]
    is_by_rows = all(axis in target.args for axis in rows for target in dense.targets)
    return [replace(kernel, group=1)] if is_by_rows else scatters.in_copies(kernel, context)


def _ordering(summary: str, task: Task) -> CpuKernel:
    return CpuKernel(task.action, task, {}, summary, cycles=ROW_CYCLES * elements(frozenset(task.axes)))


def _sorting(order: Order) -> tuple[Sequence[CpuKernel], Order]:
    task = temporaries.filling(order.axes, [*order, *order.spare()], order)
    length = task.axes[-1]
    task = replace(task, action="order")
    cost = KEY_CYCLES * elements(frozenset(task.axes))
    return [
        CpuKernel("sort_keys", task, {length: length.extent}, "Sort one cloud's keys.", cycles=cost)
    ], order


def _seconds(task: Task, rows: Var, height: int, context: Context) -> float:
    return local.WITH_TESTS * cycles.cycles(task, [rows]) / cycles.CLOCK


MACHINE = local.Machine(
    heights=lambda _: [ROWS],
    mapping=_mapping,
    reducing=_reducing,
    walking=_walking,
    scattering=_scattering,
    ordering=_ordering,
    sorting=_sorting,
    seconds=_seconds,
    point_seconds=50e-9,
    pair_seconds=0.25e-9,
    kept_seconds=600e-9,
    samples=(32, 256),
)
schedule = partial(local.schedule, MACHINE)
