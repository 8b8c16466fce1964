"""`python -m lazyops`: what a bug report needs, and a check that a kernel runs on each device.

It is run when something is broken, so each line is found out by itself and printed at once.
"""

from __future__ import annotations

import argparse
import faulthandler
import importlib
import os
import platform
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

import lazyops
from lazyops import _options
from lazyops._codegen.runtime import c_compiler, disk_cache, readable_bytes

__all__: list[str] = []

_PACKAGES = {"torch": "torch", "Triton": "triton", "NumPy": "numpy", "sympy": "sympy"}
# Beside our own. They are named one by one, since the report is meant to be pasted in public.
_VARIABLES = (
    *("CC", "TMPDIR", "XDG_CACHE_HOME", "OMP_NUM_THREADS", "LD_PRELOAD"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    *("TRITON_INTERPRET", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "PTXAS_OPTIONS"),
)
_POINTS, _SUMS_OF_SQUARED_DISTANCES = [0.0, 1.0, 3.0], [10.0, 5.0, 13.0]


def _show(label: str, find: Callable[..., object], *arguments: object) -> Exception | None:
    try:
        text, failure = find(*arguments), None
    except Exception as error:
        text, failure = f"FAILED: {type(error).__name__}: {error}", error
    print(f"  {label:<11} {text}", flush=True)
    return failure


def _version_of(package: str) -> str:
    try:
        return str(importlib.import_module(package).__version__)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        return "not installed"


def _compiler() -> str:
    if isinstance(found := c_compiler.find(), str):
        return f"none: {found}"
    command = [*found.command, "--version"]
    banner = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False).stdout
    return "{}, at {}".format(banner.partition("\n")[0] or "of unknown version", command[0])


def _cuda() -> str:
    if torch.version.hip:
        return f"none: this torch is built for ROCm {torch.version.hip}"
    if not torch.version.cuda:
        return "none: this torch is built without it"
    notes = [torch.version.cuda, *([] if torch.cuda.is_available() else ["but torch finds no GPU"])]
    with suppress(OSError):
        notes.append(" ".join(Path("/proc/driver/nvidia/version").read_text().partition("\n")[0].split()))
    return ", ".join(notes)


def _usability() -> str:
    if not disk_cache.max_bytes():
        return "no: LAZYOPS_CACHE_MAX_BYTES is 0"
    return f"no: {obstacle}" if (obstacle := disk_cache.obstacle()) else "yes"


def _contents() -> str:
    sizes = disk_cache.entries().values()
    return f"{len(sizes)}, in {readable_bytes(sum(sizes))}"


def _show_installation() -> None:
    print("Versions")
    _show("lazyops", lambda: f"{lazyops.__version__}, in {Path(lazyops.__file__).parent}")
    _show("Python", lambda: f"{platform.python_version()}, at {sys.executable}")
    _show("platform", platform.platform)
    for label, package in _PACKAGES.items():
        _show(label, _version_of, package)
    _show("C compiler", _compiler)
    _show("CUDA", _cuda)

    names = sorted(name for name in os.environ if name.startswith("LAZYOPS_") or name in _VARIABLES)
    print("Environment", *([f"{name}={os.environ[name]}" for name in names] or ["nothing set"]), sep="\n  ")

    print("Cache")
    _show("folder", disk_cache.folder)
    _show("entries", _contents)
    _show("bound", lambda: readable_bytes(disk_cache.max_bytes()))
    _show("usable", _usability)


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        vectors = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()} with {vectors}, {torch.get_num_threads()} threads"
    if device.type != "cuda":
        return device.type
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, capability {card.major}.{card.minor}, {readable_bytes(card.total_memory)}"


def _backend(device: torch.device) -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        name = _options.backend_on(device)
    if name == _options.chosen_backend():
        return f"{name}, as LAZYOPS_BACKEND asks"
    if name == "torch" and caught:
        return f"{name}, because {str(caught[-1].message).partition(': ')[2]}"
    return f"{name}, the default on this device"


def _check(device: torch.device) -> str:
    points, before = lazyops.LazyTensor(torch.tensor(_POINTS, device=device)), lazyops.cache_info()
    sums = ((points[:, None] - points) ** 2).sum(1).tolist()
    if sums != _SUMS_OF_SQUARED_DISTANCES:
        raise RuntimeError(f"a kernel gave {sums} where {_SUMS_OF_SQUARED_DISTANCES} is right")
    origin = "compiled now" if lazyops.cache_info().compiles > before.compiles else "from the cache"
    return f"ok, a kernel {origin} gave the right answer"


def _check_devices() -> list[Exception]:
    devices, failures = [torch.device("cpu")], []
    try:
        if kind := torch.accelerator.current_accelerator(check_available=True):
            devices += [torch.device(kind.type, k) for k in range(torch.accelerator.device_count())]
    except Exception as error:
        print(f"Accelerators\n  FAILED: {type(error).__name__}: {error}")
        failures.append(error)
    for device in devices:
        print(f"Device {device}", flush=True)
        _show("hardware", _hardware, device)
        _show("backend", _backend, device)
        if failure := _show("check", _check, device):
            failures.append(failure)
    return failures


def _report() -> int:
    """Returns the exit status."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "lazyops ")  # the report says the same
        _show_installation()
        failures = _check_devices()
    for failure in failures:
        traceback.print_exception(failure)
    return 1 if failures else 0


if __name__ == "__main__":
    summary = "Print what a bug report needs, and check that a kernel runs on each device."
    argparse.ArgumentParser(prog="python -m lazyops", description=summary).parse_args()
    faulthandler.enable()  # a kernel that crashes still leaves its stack
    sys.exit(_report())
