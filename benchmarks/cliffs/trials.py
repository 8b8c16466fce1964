"""What a worker does with a seed: it compiles while others work, and measures when it has its turn."""

import os
import time
import traceback
from contextlib import suppress
from functools import lru_cache

import torch

import lazyops
from benchmarks.cliffs.formulas import draw
from benchmarks.cliffs.judging import accuracy, passes
from benchmarks.inductor import brief_tuning, compiling_only
from benchmarks.promises import allowed_bytes
from lazyops._codegen.runtime import seconds_of
from lazyops._measuring import with_peak_memory

RUNS = 4
# No run of a call starts after this long.
PATIENCE_SECONDS = {"cuda": 0.15, "cpu": 0.6}


def first_result(seed, threads, device, scale):
    torch.set_num_threads(threads)
    formula, ours, _ = _prepared(seed, device, scale)
    call = passes(formula, ours, formula.inputs(device))
    try:
        return {"first_seconds": _seconds(call, device, threads)}
    except Exception as error:
        return _failure(error)


def compile_peer(seed, threads, device, scale):
    formula, _, peers = _prepared(seed, device, scale)
    if "compile" in peers:
        call = passes(formula, peers["compile"], formula.inputs(device))
        torch.compiler.reset()
        # A failure shows again in its turn, where eager torch takes over.
        with suppress(Exception), brief_tuning(device), compiling_only(device):
            call()
    return {}


def choose_peer(seed, threads, device, scale):
    """Eager torch, unless `torch.compile` runs."""
    formula, _, peers = _prepared(seed, device, scale)
    faults = {}
    for name, function in peers.items():
        try:
            if name == "compile":
                with brief_tuning(device):
                    passes(formula, function, formula.inputs(device))()
            return {"peer": name} | faults
        except Exception as error:
            faults["peer_failure"] = _failure(error)["failure"]
    return faults


def time_peer(key, threads, device, scale):
    seed, name = key
    formula, _, peers = _prepared(seed, device, scale)
    return {"peer_milliseconds": _least_milliseconds(formula, peers[name], device, threads)}


def time_ours(seed, threads, device, scale):
    formula, ours, _ = _prepared(seed, device, scale)
    return {"milliseconds": _least_milliseconds(formula, ours, device, threads)}


def judge(seed, threads, device, scale):
    formula, ours, _ = _prepared(seed, device, scale)
    inputs, kept = formula.inputs(device), []
    call = passes(formula, ours, inputs)
    _, peak = with_peak_memory(lambda: kept.extend(call()), device)
    data_bytes = sum(each.nbytes for each in (*inputs, *kept))
    measured = {"peak_bytes": peak, "allowed_bytes": allowed_bytes(data_bytes, device)}
    try:
        return measured | accuracy(formula, inputs, kept)
    except torch.OutOfMemoryError:
        return measured


@lru_cache(1)
def _prepared(seed, device, scale):
    formula = draw(seed, device.type, scale)
    peers = {"eager": formula.function()}
    if device.type == "cuda" and formula.order < 2:  # torch.compile has no second derivatives
        peers = {"compile": torch.compile(formula.function(), dynamic=False)} | peers
    return formula, lazyops.fuse(formula.function()), peers


def _seconds(call, device, threads):
    if device.type != "cpu" or threads > 1:
        return seconds_of(call, device)
    start = _processor_seconds()
    call()
    return _processor_seconds() - start


def _processor_seconds():
    """With those of the C compiler."""
    spent = os.times()
    return time.process_time() + spent.children_user + spent.children_system


def _least_milliseconds(formula, function, device, threads):
    """Of a few runs, after one that fills the allocator's cache."""
    call, times = passes(formula, function, formula.inputs(device)), []
    call()
    while len(times) < RUNS and sum(times) < PATIENCE_SECONDS[device.type]:
        times.append(_seconds(call, device, threads))
    return 1000 * min(times)


def _failure(error):
    return {"failure": traceback.format_exception_only(error)[0].strip().splitlines()[0][:300]}
