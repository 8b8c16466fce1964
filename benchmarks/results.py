"""Measurements on disk: a JSON line each, so that files concatenate and a later line replaces an earlier."""

import importlib.metadata
import json
import platform
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.catalogue import ON_CPU, ON_GPU, WORKLOADS
from benchmarks.threads import CORES

STORED = Path(__file__).parent / "results.jsonl"
PACKAGES = ("torch", "triton", "pykeops")
SPECIALISTS = ("flash-kmeans", "flash-sinkhorn", "flashlib")


def setting(device, scale, section):
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES + SPECIALISTS * (section == "fast"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    on_gpu = device.type == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else f"{CORES} {platform.machine()} cores"
    return f"{hardware}; {', '.join(versions)}." + f" **Long axes are scaled by {scale}.**" * (scale != 1)


def is_in_manual(key):
    return key.split("/")[0] in ON_GPU + ON_CPU


def by_section(records):
    """Section, then workload's name, then column, in the catalogue's order."""
    sections = defaultdict(dict)
    for key, workload in WORKLOADS.items():
        section, name = key.split("/")
        if found := {column: records[key, column] for column in workload.columns if (key, column) in records}:
            sections[section][name] = found
    return dict(sections)


def append(path, record):
    with path.open("a") as file:
        print(json.dumps(record), file=file)


def read(*paths):
    """The latest record for each workload's key and column."""
    records = (json.loads(line) for path in paths if path.exists() for line in path.read_text().splitlines())
    return {(record["key"], record["column"]): record for record in records}


def write(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records.values()))
