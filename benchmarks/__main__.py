"""Run the workloads beside the peers, on the GPU if there is one, and write the table into the docs."""

import argparse
import importlib.util
import sys
from pathlib import Path

import torch

import lazyops
from benchmarks import report, workloads
from benchmarks.measure import measure, reference, reference_gradients, with_gradients

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def peers_of(workload):
    if workload.variant_of is not None:
        return {}
    torch.compiler.reset()
    peers = {"torch.compile": torch.compile(workload.dense, dynamic=False), "eager torch": workload.eager}
    return {name: peer for name, peer in {"KeOps": workload.keops, **peers}.items() if peer is not None}


def run(workload, device):
    torch.manual_seed(0)
    with torch.device(device):
        inputs = workload.inputs()
    if workload.backward:
        cotangent = torch.randn_like(workload.lazy(*inputs))
        rows, exact = reference_gradients(workload, inputs, cotangent)
    else:
        rows, exact = reference(workload, inputs)

    def timed(function):
        return measure(
            with_gradients(function, cotangent) if workload.backward else function, inputs, rows, exact
        )

    measured = {"lazyops": timed(workload.lazy)}
    if workload.variant_of is None:
        measured["fuse"] = timed(lazyops.fuse(workload.plain or workload.dense))
    for name, function in peers_of(workload).items():
        if name == "KeOps" and importlib.util.find_spec("pykeops") is None:
            measured[name] = "not installed"
            continue
        try:
            measured[name] = timed(function)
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
