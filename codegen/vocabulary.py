"""What a front end needs to state a formula."""
# ruff: noqa: F401

from .analysis.attention import MAX_WIDTH
from .ir import COMPARISONS, dtypes, ops, sizes, traversal
from .ir.attributes import (
    Coordinate,
    Gather,
    HasAttr,
    Input,
    Mode,
    RangedReduce,
    Reduce,
    Scatter,
    Selection,
    Sort,
    Sparsity,
)
from .ir.dtypes import HALVES
from .ir.elementwise import is_expanded_power
from .ir.formula import SHORT_AXIS, Combiner, Formula, ReductionName, Scan, Step
from .ir.kernels import PRIVATE_BYTES, RANKED_TERMS
from .ir.overrides import NO_OVERRIDES, Overrides
from .ir.ranges import BEFORE, START, STOP
from .ir.sizes import (
    ceil_div,
    dense_strides,
    next_power_of_two,
    range_elements,
    round_up,
    span,
    stored_elements,
)
from .library import taylor
from .lower.lowering import INPUT_NAMES
from .schedule.tensor_cores.finding import MIN_GROUP
from .transform.accuracy import MAX_STEPS
