"""Keeps a list of tasks in an order of execution while some of them are joined."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from ..ir import Buffer, traversal
from ..ir.tasks import Task


def can_join(tasks: Sequence[Task], first: Task, second: Task) -> bool:
    """Whether no third task must run between them."""
    start, stop = sorted(map(tasks.index, (first, second)))
    later = set[Buffer]()
    for task in tasks[start + 1 : stop]:
        if not (tasks[start].writes() | later).isdisjoint(task.reads() | task.writes()):
            later |= task.writes()
    return later.isdisjoint(tasks[stop].reads())


def with_joined(tasks: Sequence[Task], old: Collection[Task], new: Task) -> list[Task]:
    rest = list(dict.fromkeys(new if task in old else task for task in tasks))
    reads, writes = [task.reads() for task in rest], [task.writes() for task in rest]

    def needs(at: int) -> list[int]:
        used = reads[at] | writes[at]
        return [k for k, own in enumerate(writes) if k != at and own & (used if k < at else reads[at])]

    return [rest[at] for at in traversal.post_order(range(len(rest)), needs)]


def without_unread(tasks: Sequence[Task], task: Task, outputs: Collection[Buffer]) -> list[Task]:
    """With that task storing only what is needed."""
    needed = set(outputs).union(*(each.reads() for each in tasks))
    stores = {x: value for x, value in zip(task.targets, task.values, strict=True) if x.buffer in needed}
    lean = replace(task, targets=tuple(stores), values=tuple(stores.values()))
    return [lean if each is task else each for each in tasks]
