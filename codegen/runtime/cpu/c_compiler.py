"""Finds the system's C compiler, builds libraries with it and loads them. No shell is involved."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..cache import folders
from ..cache import kernels as cache

# Nothing here changes a value: there is no -ffast-math, and the only fused products are those written out.
FLAGS = (
    *("-std=c11", "-O2", "-fopenmp-simd", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing"),
    *("-fno-math-errno", "-fno-trapping-math", "-fPIC", "-shared", "-pipe", "-w"),
    # Outside loops, gcc 12's vector code gets the maximum of several comparisons wrong.
    "-fno-tree-slp-vectorize",
)
_NATIVE = (
    ("-march=native", "-mprefer-vector-width=512")
    if platform.machine() in ("x86_64", "AMD64")
    else ("-mcpu=native",)
)
# The first of these that the compiler takes is used. gcc's own flags keep tiles in registers.
TUNINGS = (
    (
        *_NATIVE,
        "-fpeel-loops",
        "--param=vect-epilogues-nomask=0",
        "--param=max-completely-peel-times=4",
        "-fno-tree-loop-distribute-patterns",
    ),
    _NATIVE,
    (),
)
# On Linux the process has the C and math libraries already, and linking them takes as long as compiling.
_LIBRARIES = ("-nostdlib", "-lgcc") if sys.platform == "linux" else ("-lm",)
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part", "isa")
MAX_MESSAGE = 2000

_loads_from_memory = itertools.count()


class CompilerError(RuntimeError):
    """The C compiler is missing or failed, or what it built cannot be loaded."""


@functools.cache
def cpu_features() -> str:
    """Where the system does not list them, the machine's name stands for them."""
    with suppress(OSError), open("/proc/cpuinfo") as description:
        first = description.read(2**14).partition("\n\n")[0].splitlines()
        if lines := [line for line in first if line.partition(":")[0].strip() in _CPU_FIELDS]:
            return "\n".join(lines)
    return f"{platform.machine()} {platform.node()}"


def _loaded_from_file(built: bytes, folder: Path) -> ctypes.CDLL:
    (path := folder / "kernels.so").write_bytes(built)
    return ctypes.CDLL(str(path))


def _loaded_from_memory(built: bytes) -> ctypes.CDLL:
    with open(os.memfd_create("lazyops"), "wb") as file:
        file.write(built)
        file.flush()
        # The loader answers a name that it knows with the old library, and descriptors' numbers are reused.
        # So each load spells the path in its own way.
        detour = "".join("./" if bit == "1" else "/" for bit in f"{next(_loads_from_memory):b}")
        return ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")


def _loaded(built: bytes) -> ctypes.CDLL:
    try:
        return folders.in_scratch(functools.partial(_loaded_from_file, built))
    except OSError as error:
        with suppress(OSError, AttributeError):  # only Linux can
            return _loaded_from_memory(built)
        raise CompilerError(f"a compiled library cannot be loaded: {error}") from None


class Library:
    """Unloaded once nothing refers to it, as a process can map only so many files."""

    def __init__(self, built: bytes) -> None:
        self.symbols: Any = _loaded(built)
        weakref.finalize(self, _ctypes.dlclose, self.symbols._handle).atexit = False

    def address_of(self, name: str) -> int:
        return int(ctypes.cast(self.symbols[name], ctypes.c_void_p).value or 0)


class Compiler:
    def __init__(self, command: tuple[str, ...]) -> None:
        self.command = command
        status = os.stat(command[0])
        # Home folders are shared between unlike machines.
        self.identity = repr((command, status.st_size, status.st_mtime_ns, cpu_features()))
        source = Path(__file__).with_name("c_threads.c").read_text()
        # To build and load the runtime is also the test of whether this compiler works.
        self.runtime = cache.KernelCache().get(
            f"{self.identity}\n{source}", lambda: self.build(source), Library
        )

    def build(self, source: str) -> bytes:
        try:
            return folders.in_scratch(functools.partial(self._build_in, source))
        except OSError as error:
            raise CompilerError(f"{self.command[0]} failed: {error}") from None

    def _build_in(self, source: str, folder: Path) -> bytes:
        """Any failure may be the folder's: on a full disk some linkers just crash."""
        done = subprocess.run(
            [*self.command, "-x", "c", "-", "-o", "kernels.so", *_LIBRARIES],
            input=source.encode(),
            capture_output=True,
            cwd=folder,
            env=os.environ | {"TMPDIR": str(folder)},
            check=False,
        )
        if done.returncode:
            message = done.stderr.decode(errors="replace").strip()[:MAX_MESSAGE]
            raise OSError(message or f"exit status {done.returncode}")
        return (folder / "kernels.so").read_bytes()


@functools.cache
def _found(name: str, search_path: str | None) -> Compiler | str:
    try:
        program, *options = shlex.split(name)
    except ValueError as error:
        return f"CC is {name!r}: {error}"
    if os.name != "posix":
        return "it needs Linux or macOS"
    if (path := shutil.which(program, path=search_path)) is None:
        return f"no C compiler was found as {program!r}. Install one, or set CC"
    for tuning in TUNINGS:
        try:
            return Compiler((os.path.abspath(path), *FLAGS, *tuning, *options))
        except CompilerError as error:
            problem = str(error)
    return problem


def find() -> Compiler | str:
    """The compiler that CC names, or else cc, or why it does not work."""
    return _found(os.environ.get("CC", "").strip() or "cc", os.environ.get("PATH"))
