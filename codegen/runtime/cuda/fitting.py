"""Schedules a formula again, with smaller tiles, until its kernels fit the device.

Only the compiler knows what a kernel takes. Each attempt is an entry of the cache like any other, with those
figures, so a warm start passes over the same attempts and compiles none.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ...emit.module import Function, Module
from ...ir.kernels import Origin
from ...ir.sizes import round_up
from ...pipeline import Generated
from ...schedule.architectures import Architecture
from ...schedule.config import Config, Picks

MAX_ATTEMPTS = 10
# Some formulas spill at any tile, and each attempt costs a compilation.
MAX_LAUNCHABLE_ATTEMPTS = 4
# A warp's registers are allocated in multiples of this many for each thread.
REGISTER_GRANULE = 8
_REGISTERS, _STACK = 0x2F, 0x12
_INFO_SECTION = 0x70000000

Loaded = TypeVar("Loaded")


class Usage(NamedTuple):
    threads: int
    shared_bytes: int
    tensor_memory_columns: int
    # Of each thread. The stack holds the registers that are spilled.
    registers: int
    stack_bytes: int


def registers_and_stack(cubin: bytes) -> tuple[int, int]:
    """From the attributes in the ELF file's section `.nv.info`, which is the one that links to no code."""
    (table,), (size, count) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3A)
    found = {_REGISTERS: 0, _STACK: 0}
    for header in range(table, table + size * count, size):
        kind, start, length, code = struct.unpack_from("<4xI16xQQ4xI", cubin, header)
        place = start
        while kind == _INFO_SECTION and not code and place < start + length:
            form, attribute, value = struct.unpack_from("<BBH", cubin, place)
            if attribute in found:  # a function's symbol, and then its figure
                found[attribute] = max(found[attribute], *struct.unpack_from("<I", cubin, place + 8))
            place += 4 + value * (form == 4)
    return found[_REGISTERS], found[_STACK]


def overruns(usage: Usage, architecture: Architecture) -> list[str]:
    """Why the kernel could not be launched."""
    registers = usage.threads * round_up(usage.registers, REGISTER_GRANULE)
    return [
        f"{needed} {unit}, of {available}"
        for needed, available, unit in (
            (usage.shared_bytes, architecture.shared_bytes, "bytes of shared memory"),
            (usage.tensor_memory_columns, architecture.tensor_memory_columns, "columns of tensor memory"),
            (registers, architecture.registers, "registers"),
        )
        if needed > available
    ]


def fitted(
    generate: Callable[[Picks], Generated],
    load: Callable[[Module], Loaded],
    usage_of: Callable[[Loaded, Function], Usage],
    architecture: Architecture,
) -> tuple[Generated, Loaded]:
    """If every attempt spills, the one that spills least."""
    picks: dict[Origin, Config] = {}
    exhausted: dict[Origin, set[str]] = defaultdict(set)
    launchable: list[tuple[int, Generated, Loaded]] = []
    previous, complaint = None, ""
    for _ in range(MAX_ATTEMPTS):
        module, decisions = generated = generate(picks)
        if (module.functions, module.definitions) == previous:
            break
        previous, loaded = (module.functions, module.definitions), load(module)
        usages = {function: usage_of(loaded, function) for function in module.functions}
        too_large = {each: why for each, usage in usages.items() if (why := overruns(usage, architecture))}
        spills = {
            each: x.stack_bytes for each, x in usages.items() if x.stack_bytes > architecture.stack_bytes
        }
        for function, why in too_large.items():
            complaint = f"the kernel {function.name} needs {' and '.join(why)}"
        if not too_large:
            launchable.append((sum(spills.values()), generated, loaded))
        forced, wanted = (
            {call.kernel.origin for call in module.written if call.function in each and call.kernel.origin}
            for each in (too_large, spills)
        )
        smaller: dict[Origin, Config] = {}
        for origin in forced | wanted:
            # A smallest tile that only spills stays, as other schedules are far slower.
            if (config := decisions[origin].chosen.smaller) is None and origin in forced:
                exhausted[origin].add(decisions[origin].chosen.config.schedule)
                config = decisions[origin].best_without(exhausted[origin])
            smaller |= {origin: config} if config else {}
        if not smaller or len(launchable) == MAX_LAUNCHABLE_ATTEMPTS:
            break
        picks |= smaller
    if not launchable:
        raise RuntimeError(
            f"lazyops found no tile that fits a GPU of compute capability {architecture.capability / 10}: "
            f"{complaint}. Use options(backend='torch')."
        )
    return min(launchable, key=lambda attempt: attempt[0])[1:]
