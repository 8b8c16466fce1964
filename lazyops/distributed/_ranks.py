"""The ranks of one operation. They exchange a few words before any tensor, so that a mistake is no hang."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

T = TypeVar("T")
Operator = Callable[[Tensor], Tensor]
# It also takes an option, which can be pickled.
Product = Callable[[Tensor, Any], Tensor]


class RankError(ValueError, RuntimeError):
    """Another rank has failed, or the ranks' calls do not match."""


class _Word(NamedTuple):
    operation: str
    error: str | None
    summary: Any


class OneProcess:
    """What `Ranks` comes to without a process group."""

    rank, size = 0, 1

    def exchange(self, work: Callable[[], T], summary: Callable[[T], Any]) -> tuple[T, list[Any]]:
        """The result of this rank's work, and every rank's summary of its own. If one raises, all do."""
        result = work()
        return result, [summary(result)]

    def gathered(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. It is pickled, so it should be small and on the CPU."""
        return self.exchange(work, lambda result: result)[1]

    def require_equal(self, what: str, values: Sequence[Any]) -> None:
        """Of values that came from `exchange`."""

    def sum_of(self, work: Callable[[], Tensor]) -> Tensor:
        return work()

    def led(self, solve: Callable[[Product], T], local: Product, like: Tensor) -> T:
        """Rank 0's result of `solve`, which gets the sum of each rank's `local`, for operands like `like`."""
        return solve(local)


class Ranks(OneProcess):
    def __init__(self, operation: str, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                f"{operation} needs a process group: start the program with torchrun, and call "
                "torch.distributed.init_process_group() first"
            )
        self._operation, self._group, self._has_failed = operation, group, False
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise RankError(f"{operation}: rank {dist.get_rank()} is not in the group")

    def exchange(self, work: Callable[[], T], summary: Callable[[T], Any]) -> tuple[T, list[Any]]:
        try:
            result = work()
            word = _Word(self._operation, None, summary(result))
        except Exception as error:
            if not self._has_failed:  # or the others know already, or are gone
                self._words(_Word(self._operation, f"{type(error).__name__}: {error}", None))
            self._has_failed = True
            raise
        words = self._words(word)
        for rank, each in enumerate(words):
            if each.error is not None:
                self._has_failed = True
                raise RankError(f"{self._operation} failed on rank {rank}, with {each.error}")
        self.require_equal("operation", [each.operation for each in words])
        return result, [each.summary for each in words]

    def require_equal(self, what: str, values: Sequence[Any]) -> None:
        for rank, value in enumerate(values):
            if value != values[0]:
                self._has_failed = True
                raise RankError(
                    f"{self._operation}: the ranks must agree on the {what}, but rank 0 has {values[0]} and "
                    f"rank {rank} has {value}"
                )

    def sum_of(self, work: Callable[[], Tensor]) -> Tensor:
        part, kinds = self.exchange(work, lambda part: f"{part.dtype} {tuple(part.shape)}")
        self.require_equal("result", kinds)
        return self.summed(part)

    def led(self, solve: Callable[[Product], T], local: Product, like: Tensor) -> T:
        # Ranks that each solved for themselves could round differently, and then stop at different steps.
        def product(operand: Tensor, option: Any) -> Tensor:
            wire = self._on_wire(operand).contiguous()
            self._collective(dist.broadcast, wire, group_src=0)
            return self.sum_of(lambda: local(wire.to(operand.device), option))

        def ask_for_product(operand: Tensor, option: Any) -> Tensor:
            self.exchange(lambda: None, lambda _: (False, option))
            return product(operand.to(like), option)

        if self.rank == 0:
            return self.exchange(lambda: solve(ask_for_product), lambda result: (True, result))[0]
        while True:
            is_result, message = self.exchange(lambda: None, lambda _: None)[1][0]
            if is_result:
                return cast(T, message)
            product(torch.empty_like(like), message)

    def with_summed_gradient(self, tensor: Tensor) -> Tensor:
        same: Tensor = _Collected.apply(tensor, lambda x: x.view_as(x), lambda x: self.sum_of(lambda: x))
        return same

    # Once the ranks have agreed on the shape and dtype. A gradient stays on its rank.

    def summed(self, part: Tensor) -> Tensor:
        total: Tensor = _Collected.apply(part, self._sum, lambda gradient: gradient)
        return total

    def stacked(self, part: Tensor) -> Tensor:
        parts: Tensor = _Collected.apply(part, self._stack, lambda gradient: gradient[self.rank])
        return parts

    def _sum(self, part: Tensor) -> Tensor:
        if part.is_complex():
            return torch.complex(*self._sum(torch.stack([part.real, part.imag])))
        wide = torch.float64 if part.is_floating_point() else torch.int64
        wire = self._on_wire(part).to(wide, copy=True, memory_format=torch.contiguous_format)
        self._collective(dist.all_reduce, wire)
        return wire.to(part.dtype).to(part.device)

    def _stack(self, part: Tensor) -> Tensor:
        if not part.numel():
            return part.new_empty(self.size, *part.shape)
        wire = self._on_wire(part).contiguous().view(-1).view(torch.uint8)  # backends lack some dtypes
        parts = wire.new_empty(self.size, len(wire))
        self._collective(dist.all_gather, list(parts), wire)
        return parts.view(part.dtype).view(self.size, *part.shape).to(part.device, copy=True)

    def _on_wire(self, tensor: Tensor) -> Tensor:
        backends = dict(each.split(":") for each in dist.get_backend_config(self._group).split(","))
        if backends.get(tensor.device.type, "gloo") != "gloo":
            return tensor
        return tensor.to("cpu" if "cpu" in backends else next(iter(backends)))

    def _words(self, word: _Word) -> list[_Word]:
        words: list[Any] = [None] * self.size
        with torch.device("cpu"):  # torch's own code expects that default
            self._collective(dist.all_gather_object, words, word)
        return words

    def _collective(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> None:
        try:
            function(*args, group=self._group, **keywords)
        except RuntimeError as error:
            self._has_failed = True
            raise RankError(
                f"{self._operation}: another rank has died, or has not made this call in time ({error})"
            ) from error


class _Collected(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, collect: Operator, pull_back: Operator) -> Tensor:
        ctx.pull_back = pull_back
        return collect(part)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.pull_back(gradient), None, None
