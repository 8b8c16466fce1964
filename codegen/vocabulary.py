"""What a front end needs to state a formula."""

from .ir import COMPARISONS, dtypes, ops, sizes, traversal
from .ir.combiners import Combiner
from .ir.dtypes import HALVES
from .ir.elementwise import is_expanded_power
from .ir.formula import SHORT_AXIS, Formula, Selection, Sparsity, Step
from .ir.overrides import NO_OVERRIDES, Overrides
from .ir.ranges import BEFORE, START, STOP
from .ir.sizes import ceil_div, dense_strides, next_power_of_two, round_up, span, stored_elements
from .library import taylor
from .lower.lowering import INPUT_NAMES
from .schedule.tensor_cores.planner import MIN_GROUP
from .transform.accuracy import MAX_STEPS

__all__ = [
    "BEFORE",
    "COMPARISONS",
    "HALVES",
    "INPUT_NAMES",
    "MAX_STEPS",
    "MIN_GROUP",
    "NO_OVERRIDES",
    "SHORT_AXIS",
    "START",
    "STOP",
    "Combiner",
    "Formula",
    "Overrides",
    "Selection",
    "Sparsity",
    "Step",
    "ceil_div",
    "dense_strides",
    "dtypes",
    "is_expanded_power",
    "next_power_of_two",
    "ops",
    "round_up",
    "sizes",
    "span",
    "stored_elements",
    "taylor",
    "traversal",
]
