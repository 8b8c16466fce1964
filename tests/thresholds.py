"""Settings under which small formulas take the paths of large ones."""

import math

import lazyops
from lazyops import _options
from lazyops._codegen import ir
from lazyops._codegen.lower import contractions, rows, staging
from lazyops._codegen.runtime.tuning import MAX_RIVALS
from lazyops._codegen.schedule import drafts, floor, local
from lazyops._codegen.schedule.config import Forced
from lazyops._codegen.schedule.cpu import attention as cpu_attention
from lazyops._codegen.schedule.cpu import prefetching
from lazyops._codegen.schedule.cpu import rows as cpu_rows
from lazyops._codegen.schedule.cpu import scatters as cpu_scatters
from lazyops._codegen.schedule.cpu import schedules as cpu
from lazyops._codegen.schedule.gpu import attention, compaction, general, pairwise, scan, scatter, windows
from lazyops._codegen.schedule.gpu import rows as gpu_rows
from lazyops._codegen.schedule.tensor_cores import finding, redo, repairs
from lazyops._codegen.schedule.tensor_cores.tiles import Tile
from lazyops._codegen.schedule.torch import blocked
from lazyops._codegen.transform import accuracy, runs, skipping, strips, walks
from lazyops._evaluation import overlaps
from lazyops._evaluation.strips import planning
from lazyops._expansion import blocks, flattened, selection
from lazyops._selections import listings

TUNED = ("windows", "product", "pairwise", "vectors")
GENERAL = ("reduce", "lanes")
_ANY_PRODUCT = {"min_work": 0, "min_cpu_work": 0}
_TABLES = {
    staging.Limits: {"stored_below": 500},
    Forced: {"schedules": ("tables",)},
    walks.Limits: {"min_rows": 2, "min_columns": 17, "min_pairs": 0, "min_operations": 4},
}


def _with_every_third_row(task, axes, rejected, *rest, whole_rows=redo.whole_rows):
    rows = axes[-1]
    is_third = ir.apply("eq", ir.apply("fmod", rows, ir.const(3, rows.dtype)), ir.const(1, rows.dtype))
    return whole_rows(task, axes, ir.apply("where", is_third, ir.const(1, rejected.dtype), rejected), *rest)


# Each has the compiler's records that it changes, with their new fields.
SETTINGS = {
    # Records, splits, two-level sums and many blocks.
    "low_thresholds": {
        drafts.Limits: {"splits_any_length": True},
        staging.Limits: {"spare_bytes": 0},
        cpu.Limits: {"min_program_cycles": 16},
        prefetching.Limits: {"min_step_bytes": 1, "min_bytes": 0},
        rows.Limits: {"min_elements": 0},
        general.Limits: {"many_points": 100},
        cpu_rows.Limits: {"min_rows": 0},
        pairwise.Limits: {"many_rows": 32},
        runs.Limits: {"min_searched_runs": 1},
        selection.Limits: {"result_bytes": 0},
        flattened.Limits: {"min_length": 0, "pairwise": 0},
        strips.Limits: {"table_bytes": 0},
        accuracy.Limits: {"steps": 4},
        blocked.Limits: {"cpu_working_bytes": 100_000},
    },
    # Scans look back over several groups of blocks.
    "short_scans": {
        scan.Limits: {
            "long_row": 1000,
            "look_back_words": 2,
            "look_back": 2,
            "split_columns": range(32, 64),
            "long_column": 64,
        }
    },
    # Pairs are too many to store, and their scans are made in strips.
    "small_budget": {strips.Limits: {"table_bytes": 3000}, staging.Limits: {"stored_below": 500}},
    # Products take the tensor cores, and their pairs are not stored.
    "small_matrices": {
        finding.Limits: {"min_work": 0, "min_stored_pairs": 0},
        staging.Limits: {"stored_below": 500},
    },
    # Products are dots, and values on pairs are stored where that saves work: whole, or in a few strips.
    "tables": {contractions.Limits: _ANY_PRODUCT, **_TABLES},
    "strips": {contractions.Limits: _ANY_PRODUCT, floor.Limits: {"workspace": 24_000}, **_TABLES},
    "quick_dots": {contractions.Limits: {**_ANY_PRODUCT, "min_quick_work": 0}},
    # Attention takes its kernels at any size.
    "attention": {
        contractions.Limits: _ANY_PRODUCT,
        staging.Limits: {"spare_bytes": 0},
        Forced: {"schedules": ("tables",)},
        attention.Limits: {"min_masked_terms": 0},
    },
    # Attention has short tiles, and is split into parts. In C their totals are float64.
    "short_attention": {
        attention.Limits: {"tile": Tile(32, 16, 2, 2), "min_part": 32},
        cpu_attention.Limits: {
            "term_block": 8,
            "min_programs": 32,
            "min_tiles": 3,
            "min_readers": 0,
            "tested_tiles": 0,
        },
        accuracy.Limits: {"steps": 2},
    },
    # Rejected rows are repaired in parts.
    "repaired": {repairs.Limits: {"min_pairs": 0, "min_terms": 64, "min_rows": 3}},
    # Windows take their schedule, in blocks that the interpreter runs quickly.
    "small_windows": {windows.Limits: {"min_work": 0, "blocks": ((3, 4),), "min_steps": 4, "max_turns": 100}},
    # No mask's positions are listed at once, and to list them later gives a warning.
    "lazy_selections": {
        listings.Limits: {"small_mask": 0, "sparse_share": 0, "neighbours": 0},
        planning.Limits: {"workspace": 100_000},
    },
    # Pairs are beyond the workspace, so what torch does to them takes several strips.
    "small_workspace": {planning.Limits: {"workspace": 60_000}},
    # A row of `nonzero` has several parts.
    "short_parts": {compaction.Limits: {"write_block": 256, "count_block": 512, "many_rows": 64}},
    # A short axis of `topk` has groups, also under a block mask, and a small table has strips.
    "narrow_groups": {
        selection.Limits: {"sorted_elements": 0, "min_width": 1, "result_bytes": 0},
        blocks.Limits: {"list_bytes": 0},
        strips.Limits: {"table_bytes": 0},
    },
    # Any mask skips tiles, which are searched on several levels, and `topk` lists its groups under a band.
    "skipping": {
        skipping.Limits: {
            "min_work": 0,
            "min_cpu_work": 0,
            "most_share": math.inf,
            "min_rows": 2,
            "min_terms": 17,
            "row_block": 4,
            "term_block": 32,
            "fan_out": 4,
            "band": 1,
        },
        selection.Limits: {"listing_rows": 0, "listing_terms": 0, "listing_vectors": 0},
    },
    # Any points are sorted, into a tree of several levels, with no dense kernels to fall back on.
    "local": {
        local.Limits: {"min_pairs": 0, "min_cpu_pairs": 0, "min_gain": 0, "leaf_terms": 4, "share": 1},
        selection.Limits: {"local_keys": 0},
        staging.Limits: {"stored_below": 500},
    },
    # Any scatter has copies of its table: in C for its threads, or as on a GPU for its atomic operations.
    "copies": {cpu_scatters.Limits: {"min_group_cycles": 64, "cycles_per_byte": 0}},
    "atomic_copies": {scatter.Limits: {"crowded": 0, "min_terms": math.inf}},
    # On a GPU, each program of a scatter has any table that fits in shared memory.
    "binning": {scatter.Limits: {"min_terms": 0, "private_terms": 0, "min_lanes": 17}},
    "never_local": {local.Limits: {"min_pairs": math.inf, "min_cpu_pairs": math.inf}},
    # No row fits in registers.
    "long_rows": {gpu_rows.Limits: {"held_words": 0, "min_walked_rows": 0, "walked_block": 32}},
    "wide_offsets": {staging.Limits: {"int32_below": 0}},
    # No other direct schedule comes before this one.
    **{f"only_{name}": {Forced: {"schedules": ("matrix", name, "reduce")}} for name in TUNED},
    # What the tuner may pick, or an overrun lead to.
    **{f"rank_{rank}": {Forced: {"rank": rank}} for rank in range(1, MAX_RIVALS + 1)},
    "general": {Forced: {"schedules": GENERAL}},
}
# These change no choice of the compiler's.
PATCHES = {
    # Some sound rows are computed again, as if the guard had rejected them.
    "rejected": (redo, "whole_rows", _with_every_third_row),
    "gradients_to_bases": (overlaps, "MIN_ELEMENTS", 0),
}


def apply(monkeypatch, *names):
    for name in names:
        if name in PATCHES:
            monkeypatch.setattr(*PATCHES[name])
            continue
        for kind, fields in SETTINGS[name].items():
            force(kind, **fields)


def force(kind, **fields):
    """Passes the compiler a record of this kind with these fields, until `restored` ends."""
    options = _options.current.get()
    _options.current.set(options._replace(overrides=options.overrides.changed(kind, **fields)))


def restored():
    """Each test runs in such a block."""
    return lazyops.options()
