"""Measurements as Markdown, written between the markers of a page."""

import importlib.metadata
import os
import platform
import re
from contextlib import suppress

import torch

PEERS = ("KeOps", "torch.compile", "eager torch")


def setting(device):
    versions = [f"Python {platform.python_version()}"]
    for package in ("torch", "triton", "pykeops") if device == "cuda" else ("torch", "pykeops"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    hardware = (
        torch.cuda.get_device_name() if device == "cuda" else f"{os.cpu_count()} {platform.machine()} cores"
    )
    return f"{hardware}; {', '.join(versions)}."


def tables(results):
    """`results` pairs each workload with its measurements by implementation. A failure is its reason."""
    ours = {workload.name: measured["lazyops"] for workload, measured in results}
    compared, variants = [], []
    for workload, measured in results:
        own = measured["lazyops"]
        label = [f"`{workload.name}`", workload.description, _time(own)]
        quality = [_error(own), _memory(own)]
        if workload.variant_of is None:
            timed = [measured[peer] for peer in PEERS if not isinstance(measured.get(peer, ""), str)]
            fastest = min(timed, key=lambda each: each.milliseconds)
            ratio = " / ".join(
                f"**{fastest.milliseconds / each.milliseconds:.2f}×**" for each in (own, measured["fuse"])
            )
            peers = [_time(measured.get(peer, "")) for peer in ("fuse", *PEERS)]
            quality = [
                f"{a} / {b}" for a, b in zip(quality, [_error(fastest), _memory(fastest)], strict=True)
            ]
            compared.append([*label, *peers, ratio, *quality])
        elif workload.variant_of in ours:
            ratio = (
                f"{own.milliseconds / ours[workload.variant_of].milliseconds:.2f}× `{workload.variant_of}`"
            )
            variants.append([*label, ratio, *quality])
    start, end = ["Workload", "Formula", "LazyTensor, ms"], ["Error", "Peak MiB"]
    both = [
        _table([*start, "`fuse`", *PEERS, "Speed-up", *end], compared),
        _table([*start, "Time", *end], variants),
    ]
    return "\n\n".join(filter(None, both))


def write(page, device, text):
    opening, closing = f"<!-- {device} -->", f"<!-- end {device} -->"
    block, old = f"{opening}\n{text}\n{closing}", page.read_text() if page.exists() else ""
    new, found = re.subn(f"{opening}.*{closing}", lambda _: block, old, flags=re.DOTALL)
    page.write_text(new if found else f"{old}{block}\n")


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _time(measured):
    if isinstance(measured, str):
        return measured
    return f"{measured.milliseconds:{'.3g' if measured.milliseconds < 100 else ',.0f'}}"


def _error(measured):
    return f"{measured.error:.0e}" if measured.error else "0"


def _memory(measured):
    if measured.peak_bytes is None:
        return "unknown"
    return f"{measured.peak_bytes / 2**20:,.{int(measured.peak_bytes < 10 * 2**20)}f}"
