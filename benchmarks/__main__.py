"""Run the workloads beside the peers, on the GPU if there is one, and write the table into the docs."""

import argparse
import importlib.util
import sys
from pathlib import Path

import torch

from benchmarks import report, workloads
from benchmarks.measure import measure, reference

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def peers_of(workload):
    if workload.variant_of is not None:
        return {}
    torch.compiler.reset()
    peers = {"torch.compile": torch.compile(workload.dense, dynamic=False), "eager torch": workload.eager}
    return peers if workload.keops is None else {"KeOps": workload.keops, **peers}


def run(workload, device):
    torch.manual_seed(0)
    with torch.device(device):
        inputs = workload.inputs()
    rows, exact = reference(workload, inputs)
    measured = {"lazyops": measure(workload.lazy, inputs, rows, exact)}
    for name, function in peers_of(workload).items():
        if name == "KeOps" and importlib.util.find_spec("pykeops") is None:
            measured[name] = "not installed"
            continue
        try:
            measured[name] = measure(function, inputs, rows, exact)
        except torch.OutOfMemoryError:
            measured[name] = "out of memory"
        torch.cuda.empty_cache()
    print(workload.name, measured, file=sys.stderr, flush=True)
    return measured


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only these workloads, and leave the docs alone")
    parser.add_argument("--page", type=Path, default=PAGE, help="the Markdown page to update")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    available = {each.name: each for each in (workloads.on_gpu() if device == "cuda" else workloads.on_cpu())}
    if unknown := set(arguments.names) - available.keys():
        parser.error(f"unknown workloads {sorted(unknown)}; on {device} there are {list(available)}")
    results = [(available[name], run(available[name], device)) for name in arguments.names or available]
    text = f"{report.setting(device)}\n\n{report.tables(results)}"
    print(text)
    if not arguments.names:
        report.write(arguments.page, device, text)


if __name__ == "__main__":
    main()
