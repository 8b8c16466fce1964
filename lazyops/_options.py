"""Settings that are local to the thread, and the choice of backend that follows from them."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from lazyops._codegen.runtime import BACKENDS, Backend, backend_for, c_compiler, triton_toolchain
from lazyops._codegen.vocabulary import NO_OVERRIDES, Overrides
from lazyops._errors import DeviceError, users_stack_level

# It takes what `plans.launch` does.
Runner = Callable[..., list[torch.Tensor]]


class Options(NamedTuple):
    backend: str | None = None
    precision: str = "accurate"
    check_bounds: bool = True
    tune: bool | None = None
    overrides: Overrides = NO_OVERRIDES
    # If given, it takes the place of each launch. So programs can be looked at without being run.
    runner: Runner | None = None


current: ContextVar[Options] = ContextVar("lazyops_options", default=Options())  # noqa: B039 (immutable)


def options(
    *,
    backend: str | None = None,
    precision: str | None = None,
    check_bounds: bool | None = None,
    tune: bool | None = None,
) -> AbstractContextManager[None]:
    """Change how formulas are evaluated, inside a `with` block and in this thread only.

    >>> with lazyops.options(backend="torch"):
    ...     lazyops.arange(4).sum()
    tensor(6)

    backend: "triton", "c" or "torch". It overrides the `LAZYOPS_BACKEND` variable and the device's default.
    precision: "accurate", or "fast" for unguarded products of 11 bits on the tensor cores.
    check_bounds: False clamps indices that are out of range, and saves waiting on the device.
    tune: True times the likeliest schedules at a formula's first call, and keeps the quickest in the
        cache. It overrides the `LAZYOPS_TUNE` variable.

    An option that is not given keeps its value.

    Tuning tries up to five rivals for each choice that holds 5% of the estimated time. A rival must be 3%
    quicker, and give the same result up to rounding. A winner serves all lengths within the same powers of
    two, and `explain()` and `source()` show it under `tune=True`. It may change a result's last bits, so runs
    repeat only while the cache keeps it. A backward pass is tuned if its forward pass was. Nothing is tuned
    on the "torch" backend, in Triton's interpreter, while a CUDA graph captures, or in `Streamed`.
    """
    changes: dict[str, Any] = {}
    for name, value, allowed in (
        ("backend", backend, BACKENDS),
        ("precision", precision, ("accurate", "fast")),
        ("check_bounds", check_bounds, (True, False)),
        ("tune", tune, (True, False)),
    ):
        if value is not None:
            require_one_of(name, value, allowed)
            changes[name] = value
    return changed(**changes)


@contextmanager
def changed(**changes: Any) -> Iterator[None]:
    """Any fields of `Options`, unchecked."""
    token = current.set(current.get()._replace(**changes))
    try:
        yield
    finally:
        current.reset(token)


def require_one_of(name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        *first, last = map(repr, allowed)
        raise ValueError(f"{name} must be {', '.join(first)} or {last}, not {value!r}")


def choices() -> Hashable:
    """All that the user has a say in, as a key."""
    return current.get(), os.environ.get("LAZYOPS_BACKEND"), os.environ.get("LAZYOPS_TUNE")


def chosen_backend() -> str | None:
    return current.get().backend or os.environ.get("LAZYOPS_BACKEND")


class Setting(NamedTuple):
    """Where and how a call runs. Its backward pass may be in another thread, and so takes this along."""

    device: torch.device
    backend: str
    check_bounds: bool
    precision: str
    tune: bool
    overrides: Overrides
    runner: Runner | None

    @staticmethod
    def of(device: torch.device, backend: str) -> Setting:
        """With the current options."""
        now = current.get()
        return Setting(device, backend, now.check_bounds, now.precision, _tunes(), now.overrides, now.runner)

    def compiler(self, capability: int | None = None) -> Backend:
        """With a capability, Triton's kernels are scheduled as for that generation of GPU."""
        return backend_for(self.backend, self.device, self.precision, capability, self.tune, self.overrides)


def _tunes() -> bool:
    if (chosen := current.get().tune) is not None:
        return bool(chosen)
    variable = os.environ.get("LAZYOPS_TUNE") or "0"
    require_one_of("LAZYOPS_TUNE", variable, ("0", "1"))
    return variable == "1"


def backend_on(device: torch.device) -> str:
    device_type, chosen = device.type, chosen_backend()
    if chosen:
        require_one_of("LAZYOPS_BACKEND", chosen, BACKENDS)
    if chosen == "c" and device_type != "cpu":
        raise DeviceError(f"the c backend runs on the CPU, and the tensors are on a {device_type} device")
    backend = chosen or {"cpu": "c", "cuda": "triton"}.get(device_type, "torch")
    if backend == "triton" and (obstacle := triton_toolchain.obstacle(device)):
        if chosen:
            raise DeviceError(f"the triton backend cannot run: {obstacle}. Use backend='torch'.")
        _warn(f"its slower torch backend: {obstacle}")
        return "torch"
    if backend == "triton" and (doubt := triton_toolchain.doubt()):
        _warn_once(
            f"a Triton that it has not been tested with: {doubt}. If a kernel fails, upgrade lazyops or use "
            "options(backend='torch')."
        )
    if backend == "c" and isinstance(compiler := c_compiler.find(), str):
        _warn_once(f"its slower torch backend: {compiler}")
        return "torch"
    return backend


def _warn(using: str) -> None:
    warnings.warn(f"lazyops is using {using}", stacklevel=users_stack_level())


_warn_once = functools.cache(_warn)
