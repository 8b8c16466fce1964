"""What each generation of NVIDIA's GPUs gives a program, and which of its tensor cores Triton uses."""

from __future__ import annotations

from dataclasses import dataclass, replace

KIB = 1024


@dataclass(frozen=True)
class Architecture:
    capability: int
    # Those of a typical card. A real one is asked for its own.
    processors: int
    shared_bytes: int
    # For the cost model, from data sheets: the clock in GHz, the memory's TB/s, and what a processor does
    # in a cycle: float32 and float64 instructions, and multiplications of halves on the tensor cores.
    clock: float
    bandwidth: float
    lanes: int
    float64_lanes: int
    tensor_lanes: int
    # Whether float16 and bfloat16 products run on the tensor cores, and whether float64 ones do.
    multiplies_halves: bool = True
    multiplies_float64: bool = False
    # Whether the tensor cores read their operands from shared memory. If not, those take registers too.
    reads_shared_operands: bool = False
    # Where there is tensor memory, it holds the products.
    tensor_memory_columns: int = 0
    registers: int = 2**16
    thread_registers: int = 255
    # A thread with a larger stack than this spills badly.
    stack_bytes: int = 256
    # Whether tiles were tuned by their times, and the tensor cores' errors measured, on such a card.
    is_measured: bool = False
    # From one kernel to the next, when both are short.
    launch_seconds: float = 3e-6


# An H200. Some of its fastest tiles spill a little.
HOPPER = Architecture(90, 132, 227 * KIB, 1.98, 4.8, 128, 64, 2048, stack_bytes=1024, is_measured=True)
HOPPER = replace(HOPPER, multiplies_float64=True, reads_shared_operands=True)
_B200 = Architecture(100, 148, 227 * KIB, 1.9, 8.0, 128, 64, 4096)
KNOWN = {
    each.capability: each
    for each in (
        Architecture(70, 80, 96 * KIB, 1.53, 0.9, 64, 32, 512, multiplies_halves=False),  # V100
        Architecture(75, 40, 64 * KIB, 1.59, 0.32, 64, 2, 512, multiplies_halves=False),  # T4
        Architecture(80, 108, 163 * KIB, 1.41, 2.0, 64, 32, 1024, multiplies_float64=True),  # A100
        Architecture(86, 82, 99 * KIB, 1.7, 0.94, 128, 2, 256),  # RTX 3090
        Architecture(87, 16, 163 * KIB, 1.3, 0.2, 128, 2, 1024),  # Orin
        Architecture(89, 128, 99 * KIB, 2.52, 1.0, 128, 2, 256),  # RTX 4090
        HOPPER,
        replace(_B200, reads_shared_operands=True, tensor_memory_columns=512),
        Architecture(120, 170, 99 * KIB, 2.41, 1.8, 128, 2, 256),  # RTX 5090
    )
}
OLDEST = min(KNOWN)


def of(capability: int) -> Architecture:
    """A card that is not listed is taken for the last one before it."""
    nearest = max((each for each in KNOWN if each <= capability), default=OLDEST)
    return replace(KNOWN[nearest], capability=capability)
