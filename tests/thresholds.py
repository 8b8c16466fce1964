"""Settings under which small formulas take the paths of large ones."""

import math
from dataclasses import replace

import lazyops
from lazyops import _options
from lazyops._codegen import ir
from lazyops._codegen.lower import staging
from lazyops._codegen.schedule.choice import Refusal
from lazyops._codegen.schedule.cpu import planner as cpu
from lazyops._codegen.schedule.gpu import compaction, pairwise, scan, vectors, windows
from lazyops._codegen.schedule.gpu import planner as gpu
from lazyops._codegen.schedule.tensor_cores import mending, redo
from lazyops._codegen.schedule.tensor_cores import planner as matrix
from lazyops._codegen.schedule.torch import blocked
from lazyops._codegen.transform import accuracy, runs, split, strips
from lazyops._evaluation import overlaps
from lazyops._expansion import selection


def _split_at_any_length(choice, *rest, plan=split.plan):
    return plan(replace(choice, min_steps=1, min_parts=2), *rest)


def _with_every_third_row(task, axes, doubtful, *rest, whole_rows=redo.whole_rows):
    rows = axes[-1]
    is_third = ir.apply("eq", ir.apply("fmod", rows, ir.const(3, rows.dtype)), ir.const(1, rows.dtype))
    return whole_rows(task, axes, ir.apply("where", is_third, ir.const(1, doubtful.dtype), doubtful), *rest)


# Each is a list of an owner, the name of its attribute, and the value to give it.
SETTINGS = {
    # Records, splits, two-level sums and many blocks.
    "low_thresholds": [
        (split, "plan", _split_at_any_length),
        (staging.Limits, "spare_bytes", 0),
        (cpu, "MIN_PROGRAM_CYCLES", 16),
        (cpu, "WEIGHTS_BYTES", 0),
        (pairwise, "MANY_ROWS", 32),
        (runs, "MIN_SEARCHED_RUNS", 1),
        (selection.Limits, "result_bytes", 0),
        (strips, "TABLE_BYTES", 0),
        (accuracy, "MAX_STEPS", 4),
        (blocked, "CPU_WORKING_BYTES", 100_000),
    ],
    # Scans look back over several groups of blocks.
    "short_scans": [
        (scan, "LONG_ROW", 1000),
        (scan, "LOOK_BACK_WORDS", 2),
        (scan, "COLUMNS", 32),
        (scan, "LOOK_BACK", 2),
    ],
    # Pairs are too many to store, and their scans are made in strips.
    "small_budget": [
        (strips, "TABLE_BYTES", 3000),
        (staging.Limits, "stored_below", 500),
    ],
    # Products take the tensor cores, and their pairs are not stored.
    "small_matrices": [
        (matrix, "MIN_WORK", 0),
        (matrix, "MIN_STORED_PAIRS", 0),
        (staging.Limits, "stored_below", 500),
    ],
    # Some sound rows are computed again, as if the guard had doubted them.
    "doubted": [(redo, "whole_rows", _with_every_third_row)],
    # Doubtful rows are repaired in parts.
    "mended": [(mending, "MIN_PAIRS", 0), (mending, "MIN_TERMS", 64), (mending, "MIN_ROWS", 3)],
    # Windows take their schedule, in blocks that the interpreter runs quickly.
    "small_windows": [
        (windows, "MIN_WORK", 0),
        (windows, "BLOCKS", ((3, 4),)),
        (windows, "MIN_STEPS", 4),
        (windows, "MAX_TURNS", 100),
    ],
    # A row of `nonzero` has several parts.
    "short_parts": [
        (compaction, "WRITE_BLOCK", 256),
        (compaction, "COUNT_BLOCK", 512),
        (compaction, "MANY_ROWS", 64),
    ],
    # A short axis of `topk` has groups, and a small table has strips.
    "narrow_groups": [
        (selection.Limits, "sorted_elements", 0),
        (selection.Limits, "min_width", 1),
        (selection.Limits, "result_bytes", 0),
        (strips, "TABLE_BYTES", 0),
    ],
    "gradients_to_bases": [(overlaps, "MIN_ELEMENTS", 0)],
    "wide_offsets": [(staging.Limits, "int32_below", 0)],
    # No other tuned schedule comes before this one.
    **{f"only_{name}": [(gpu, "TUNED", {name: choose})] for name, choose in gpu.TUNED.items()},
    "general": [
        (gpu, "TUNED", {}),
        (matrix, "MIN_WORK", math.inf),
        (matrix, "MIN_STORED_PAIRS", math.inf),
        (cpu.panels, "choose", lambda *_: Refusal("it is turned off")),
        (cpu.panels, "shared_weights", lambda *_: None),
    ],
}
for _name in ("general", *(f"only_{name}" for name in gpu.TUNED)):
    SETTINGS[_name].append((vectors, "is_preferred", lambda *_: False))


def apply(monkeypatch, *names):
    """Plans that were made under other settings must be cleared too."""
    for name in names:
        for owner, attribute, value in SETTINGS[name]:
            if isinstance(owner, type):
                force(owner, **{attribute: value})
            else:
                monkeypatch.setattr(owner, attribute, value)


def force(kind, **fields):
    """Passes the compiler a record of this kind with these fields, until `restored` ends."""
    options = _options.current.get()
    _options.current.set(options._replace(overrides=options.overrides.changed(kind, **fields)))


def restored():
    """Each test runs in such a block."""
    return lazyops.options()
