"""Time workloads beside the peers, on the GPU if there is one. `benchmarks.report` writes up the results."""

import argparse
import time
from fnmatch import fnmatch
from functools import cache
from itertools import chain
from pathlib import Path

import torch

from benchmarks import first_call, pool, results, tables
from benchmarks.catalogue import FIRST_CALLS, ON_CPU, ON_GPU, SECTIONS, WORKLOADS
from benchmarks.threads import CORES


def parse(device):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    on_gpu, option = device.type == "cuda", parser.add_argument
    option(
        "patterns",
        nargs="*",
        default=ON_GPU if on_gpu else ON_CPU,
        help=f"sections ({', '.join(SECTIONS)}), or workloads such as main/gauss3 or 'hard/*-knn'",
    )
    columns = list(dict.fromkeys(column for workload in WORKLOADS.values() for column in workload.columns))
    option("--columns", nargs="+", choices=columns, default=columns, help="time only these")
    option(
        "--results",
        type=Path,
        default=results.STORED,
        help="the file to add the measurements to; the default one keeps only the manual's sections",
    )
    option("--resume", action="store_true", help="skip what that file already has a time for")
    option("--scale", type=float, default=1.0, help="a factor for the long axes, to try things out")
    # On a CPU torch.compile warms up at full size, which takes gigabytes in each process.
    option("--workers", type=int, default=min(CORES, 16 if on_gpu else 2), help="processes")
    option(
        "--limit",
        type=float,
        default=60,
        help="seconds after which one measurement is given up; compiling gets twice that",
    )
    arguments = parser.parse_args()
    if arguments.scale != 1 and arguments.results == results.STORED:
        parser.error("--scale needs its own --results file")
    arguments.keys = []
    for pattern in arguments.patterns:
        if not (keys := [key for key in WORKLOADS if fnmatch(key, pattern) or key.startswith(f"{pattern}/")]):
            parser.error(f"no workload matches {pattern!r}; the sections are {', '.join(SECTIONS)}")
        arguments.keys += keys
    return arguments


def main():
    start, device = time.perf_counter(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    arguments = parse(device)
    earlier = results.read(arguments.results) if arguments.resume else {}
    jobs = [
        (key, column)
        for key in dict.fromkeys(arguments.keys)
        for column in WORKLOADS[key].columns
        if column in arguments.columns and "milliseconds" not in earlier.get((key, column), {})
    ]
    cold = [job for job in jobs if job[0].split("/")[0] in FIRST_CALLS]
    warm = [job for job in jobs if job not in cold]
    setting = cache(lambda section: results.setting(device, arguments.scale, section))
    records = {job: record for job, record in earlier.items() if job[0] in arguments.keys}
    for (key, column), measured in chain(
        pool.measurements(warm, device, arguments.scale, arguments.workers, arguments.limit),
        first_call.measurements(cold, device, arguments.scale, arguments.limit),
    ):
        record = {"key": key, "column": column, **measured, "setting": setting(key.split("/")[0])}
        records[key, column] = record
        if results.is_in_manual(key) or arguments.results != results.STORED:
            results.append(arguments.results, record)
        outcome = measured.get("failure") or f"{measured['milliseconds']:.4g} ms"
        if "error" in measured:
            outcome += f", error {measured['error']:.0e}{'' if measured['accurate'] else ' (inaccurate)'}"
        if "dense_error" in measured:
            outcome += f" (dense torch {measured['dense_error']:.0e})"
        if measured.get("peak_bytes") is not None:
            outcome += f", {measured['peak_bytes'] / 2**20:,.0f} MiB"
        print(f"{time.perf_counter() - start:5.1f} s  {key} {column}: {outcome}", flush=True)
    for section, rows in results.by_section(records).items():
        print(f"\n## {section}\n\n{tables.section_text(section, rows)}")


if __name__ == "__main__":
    main()
