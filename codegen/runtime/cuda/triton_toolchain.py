"""What is known of Triton and its assembler without importing it, which a warm start must not pay for."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from ...schedule import architectures

OLDEST, NEWEST = (3, 6), (3, 9)
# Triton passes these on to the assembler, or links what they name.
_VARIABLES = ("PTXAS_OPTIONS", "DISABLE_PTXAS_OPT", "TRITON_LIBDEVICE_PATH")


@functools.cache
def is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def version() -> str:
    """A nightly build has its metadata under another name."""
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return str(importlib.import_module("triton").__version__)


def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version())[:2]))


def _beside_range() -> str:
    supported = " to ".join(".".join(map(str, each)) for each in (OLDEST, NEWEST))
    return f"Triton {version()} is installed, and lazyops supports {supported}"


def capability_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why Triton's kernels cannot run there. On the CPU they are interpreted."""
    if device.type != "cpu" and (device.type != "cuda" or torch.version.hip):
        return f"kernels are compiled for NVIDIA GPUs only, and this {device.type} device is not one"
    if device.type == "cuda" and sys.platform != "linux":
        return "kernels are launched on a GPU under Linux only"
    if not is_installed():
        return "Triton is not installed"
    if _release() < OLDEST:
        return _beside_range()
    if device.type == "cpu":
        return None
    capability = capability_of(device)
    answers = (_answer(each, f"--gpu-name=sm_{capability}", "--version") for each in _assemblers(capability))
    if capability < architectures.OLDEST or not all(answers):
        return f"Triton {version()} cannot compile for a GPU of compute capability {capability / 10}"
    return None


@functools.cache
def doubt() -> str | None:
    """A newer Triton is still used, since torch brings it and each of its kernels is checked for launch."""
    return _beside_range() if _release() > NEWEST else None


def identity(capability: int) -> str:
    """All that a cubin depends on, beside its source."""
    settings = [os.environ.get(name) for name in _VARIABLES]
    banners = [_answer(each, "--version") for each in _assemblers(capability)]
    return f"sm_{capability} triton {version()} {banners} {settings}"


def _assemblers(capability: int) -> list[Path]:
    """Triton has two, and which of them serves Hopper depends on its version."""
    found = []
    for name in ["ptxas"] * (capability < 100) + ["ptxas-blackwell"] * (capability >= 90):
        chosen = os.environ.get(f"TRITON_{name.upper().replace('-', '_')}_PATH")
        # A distribution's build of Triton may bring none, and use the system's.
        places = map(shutil.which, filter(None, [chosen, *_bundled(name), "ptxas"]))
        working = (Path(each) for each in places if each and _answer(Path(each), "--version"))
        found.append(next(working, None))
    return [each for each in found if each]


@functools.cache
def _bundled(name: str) -> list[str]:
    spec = importlib.util.find_spec("triton")
    folders = (spec and spec.submodule_search_locations) or ()
    return [os.path.join(folder, "backends", "nvidia", "bin", name) for folder in folders]


@functools.cache
def _answer(assembler: Path, *arguments: str) -> str | None:
    """What it prints, unless it fails."""
    try:
        return subprocess.run([assembler, *arguments], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
