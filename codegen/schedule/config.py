"""A schedule's choices as plain data, which can be ranked, printed, timed and saved."""

from __future__ import annotations

import json
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..ir.kernels import GpuKernel, Kernel, Origin


class Config(NamedTuple):
    """One way to run a task. It holds no length, and so serves other sizes too."""

    schedule: str
    # A block for each variable that has one, and that variable's level and position.
    tile: tuple[int, ...] = ()
    along: tuple[tuple[int, int], ...] = ()
    unroll: tuple[int, ...] = ()
    packs: bool = False
    # On a GPU. The loop is split until each processor gets so many warps.
    warps: int = 0
    stages: int = 1
    registers: int | None = None
    warps_per_processor: int = 0

    @staticmethod
    def of(schedule: str, kernel: Kernel, packs: bool = False, warps_per_processor: int = 0) -> Config:
        along = tuple((variable.level, variable.position) for variable in kernel.blocks)
        config = Config(schedule, tuple(kernel.blocks.values()), along, tuple(kernel.unroll.values()), packs)
        if not isinstance(kernel, GpuKernel):
            return config
        return Config(*config[:5], kernel.warps, kernel.stages, kernel.registers, warps_per_processor)

    def beside(self, other: Config) -> str:
        """In words, with what tells it from the other."""
        tile, *rest = zip(self._words(), other._words(), strict=True)
        differing = [
            own for own, others in (tile, *rest) if own != others and self.schedule == other.schedule
        ]
        return ", ".join([self.schedule, *(differing or tile[: bool(self.along)])])

    def _words(self) -> list[str]:
        return [
            f"tile {' x '.join(map(str, self.tile)) or 1}",
            f"unrolled by {' x '.join(map(str, self.unroll)) or 1}",
            "packed" if self.packs else "not packed",
            f"{self.warps} warp{'s' * (self.warps > 1)}",
            f"{self.stages} stage{'s' * (self.stages > 1)}",
            f"{self.registers or 'any'} registers",
            f"split for {self.warps_per_processor} warps a processor",
        ]


# What the tuner or an overrun asks for, in place of the cost model's choices.
Picks = Mapping[Origin, Config]


def encoded(picks: Picks) -> bytes:
    return json.dumps(list(picks.items())).encode()


def decoded(payload: bytes) -> Picks:
    def tuples(value: Any) -> Any:
        return tuple(map(tuples, value)) if isinstance(value, list) else value

    return {origin: Config(*fields) for origin, fields in tuples(json.loads(payload))}


@dataclass(frozen=True, eq=False)
class Candidate:
    config: Config
    # With those of the kernels that pack its operands and merge its parts.
    seconds: float
    apply: Callable[[], Iterable[Kernel]]
    # What to take if its kernel overruns a resource of the device.
    smaller: Config | None = None
    # If set, no schedule that is listed after its own may take the task.
    binds: bool = False


@dataclass(frozen=True)
class Refusal:
    reason: str


class Decision(NamedTuple):
    chosen: Candidate
    # The legal ones, best first.
    ranked: Sequence[Candidate]

    def best_without(self, schedules: Container[str]) -> Config | None:
        return next((each.config for each in self.ranked if each.config.schedule not in schedules), None)


@dataclass(frozen=True)
class Forced:
    """How a test overrules the cost model. A task for which nothing here is legal is not affected."""

    # The first of these that has a candidate takes the task.
    schedules: tuple[str, ...] = ()
    config: Config | None = None
    # So many better candidates are passed over, around the end of the ranking.
    rank: int = 0
    # So many times the choice gives way to a smaller one.
    smaller: int = 0
