"""Times the likeliest configurations on a call's own data, and keeps the winners in the cache."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ..ir.kernels import Origin
from ..pipeline import Generated
from ..schedule import config
from ..schedule.config import Picks
from .cache.kernels import kernel_cache

# Each trial compiles a module. So only a choice with this share of the estimated time is tried again, with so
# many of its rivals, none of which may be estimated to take so many times as long.
MIN_SHARE, MAX_RIVALS, MAX_SLOWDOWN = 0.05, 5, 3
# A rival must win by more than timings vary.
MIN_GAIN = 1.03
# And agree with the usual result, to this share of its largest element.
TOLERANCE = 1e-4
# Two plans take turns this often, and for this long in all.
MIN_TURNS, TURN_SECONDS = 3, 0.05

Call = Callable[[], Sequence[torch.Tensor]]
# Prepares a plan with these picks, and gives its code and a call of it.
Trial = Callable[[Picks], tuple[Generated, Call]]


def tuned(key: str, trial: Trial, device: torch.device) -> Picks:
    speedup = partial(_speedup, device=device)
    return kernel_cache.get(key, lambda: config.encoded(search(trial, speedup)), config.decoded)


def search(trial: Trial, speedup: Callable[[Call, Call], float]) -> Picks:
    """One choice after another, the costliest first, each with the winners so far."""
    picks: Picks = {}
    best, call = trial(picks)
    expected = call()
    tried: set[Origin] = set()
    while origin := next((each for each in _costly(best) if each not in tried), None):
        tried.add(origin)
        chosen, ranked = best.decisions[origin]
        rivals = [x for x in ranked if x is not chosen and x.seconds <= MAX_SLOWDOWN * chosen.seconds]
        for rival in rivals[:MAX_RIVALS]:
            # One that does not compile or has no room is no reason to fail a call that works without it.
            with suppress(RuntimeError, MemoryError):
                other, other_call = trial(changed := {**picks, origin: rival.config})
                if speedup(call, other_call) > MIN_GAIN and all(map(_agree, expected, other_call())):
                    picks, best, call = changed, other, other_call
    return picks


def _agree(expected: torch.Tensor, found: torch.Tensor) -> bool:
    """Up to rounding. A rival's tile may be one that has never run on this card."""
    if not expected.is_floating_point() or not expected.numel():
        return expected.equal(found)
    tolerance = max(TOLERANCE, 2 * torch.finfo(expected.dtype).eps)
    return found.allclose(
        expected, tolerance, tolerance * expected.nan_to_num(0, 0, 0).abs_().max().item(), equal_nan=True
    )


def _costly(generated: Generated) -> list[Origin]:
    seconds: Counter[Any] = Counter()
    for call in generated.module.calls:
        seconds.update({call.kernel.origin: call.kernel.seconds})
    return [origin for origin, own in seconds.most_common() if own >= MIN_SHARE * seconds.total()]


def _speedup(old: Call, new: Call, device: torch.device) -> float:
    """They take turns, so that a change in the device's clock or load meets both."""
    before = after = math.inf
    start, turns = time.perf_counter(), 0
    while turns < MIN_TURNS or time.perf_counter() - start < TURN_SECONDS:
        before, turns = min(before, seconds_of(old, device)), turns + 1
        after = min(after, seconds_of(new, device))
    return before / after


def seconds_of(call: Callable[[], object], device: torch.device) -> float:
    """Wall-clock time, from an idle device until it is idle again."""
    wait = (lambda: torch.cuda.synchronize(device)) if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start
