"""Time generated formulas under `fuse` beside dense torch, check the promises, and list the worst first.

The peer is torch.compile on a GPU, and eager torch on a CPU, for second derivatives and where torch.compile
fails. A time is the least of up to four calls, during which the other workers are paused. The status is 1 if
a formula breaks a promise or gives no result.
"""

import argparse
import json
import time
from pathlib import Path

import torch

import lazyops
from benchmarks import results
from benchmarks.cliffs import search, summary
from benchmarks.cliffs.formulas import MACHINES, draw
from benchmarks.threads import CORES

CPU_THREADS = 2


def seeds_of(text):
    start, colon, stop = text.partition(":")
    return range(int(start), int(stop) if colon else int(start) + 1)


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    option, default = parser.add_argument, "cuda" if torch.cuda.is_available() else "cpu"
    option("--seeds", nargs="+", type=seeds_of, default=[range(100)], help="such as 0:100, or 7 31 40:45")
    option("--show", type=int, metavar="SEED", help="print its source, shapes and kernels, and run nothing")
    option("--device", choices=MACHINES, default=default, help="--show takes cuda on any machine")
    option("--results", type=Path, help="a file to add a JSON line to for each formula")
    option("--peers", type=Path, help="such a file from this machine, whose peers' times are used again")
    option("--scale", type=float, default=1.0, help="a factor for the number of pairs, to try things out")
    option(
        "--threads", type=int, help=f"on a CPU, {CPU_THREADS} by default; with 1, times are processor time"
    )
    option("--workers", type=int, help="processes; by default as many as the cores have room for")
    option("--limit", type=float, default=40, help="seconds after which a step of a formula is given up")
    arguments = parser.parse_args()
    arguments.seeds = list(dict.fromkeys(seed for seeds in arguments.seeds for seed in seeds))
    if not arguments.seeds:
        parser.error("--seeds is empty")
    if arguments.peers and not arguments.peers.is_file():
        parser.error(f"no such file: {arguments.peers}")
    if arguments.show is None and arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU")
    arguments.threads = arguments.threads or (min(CPU_THREADS, CORES) if arguments.device == "cpu" else 1)
    arguments.workers = arguments.workers or max(min(CORES // arguments.threads, 16) - 1, 1)
    return arguments


def show(seed, device_type, scale):
    formula = draw(seed, device_type, scale)
    is_absent = device_type == "cuda" and not torch.cuda.is_available()
    inputs = formula.inputs("meta" if is_absent else device_type)
    print(formula.description, formula.source, sep="\n\n", end="\n\n")
    for name, tensor in zip(formula.names, inputs, strict=True):
        print(f"{name}: {tuple(tensor.shape)} {tensor.dtype}")
    target = {"target": "triton", "capability": 90} if is_absent else {}
    print(f"\n{lazyops.fuse(formula.function()).explain(*inputs, backward=formula.order > 0, **target)}")


def main():
    start, arguments = time.perf_counter(), parse()
    if arguments.show is not None:
        return show(arguments.show, arguments.device, arguments.scale)
    earlier = list(map(json.loads, arguments.peers.read_text().splitlines())) if arguments.peers else []
    device, records = torch.device(arguments.device), []
    setting = results.setting(device, 1, "cliffs")
    options = arguments.scale, arguments.workers, arguments.threads, arguments.limit
    for record in search.records(arguments.seeds, device, *options, earlier):
        records.append(record)
        if arguments.results:
            results.append(arguments.results, record | {"setting": setting})
        print(f"{time.perf_counter() - start:5.0f} s {summary.line(record)}", flush=True)
    print(f"\n{setting}", *summary.summary(records), sep="\n")
    return int(any(fault for record in records for fault in summary.faults(record)))


if __name__ == "__main__":
    raise SystemExit(main())
