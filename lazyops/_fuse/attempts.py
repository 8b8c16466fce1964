"""Errors that depend on data come when a formula is evaluated, which is too late for an enclosing `try`."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from types import CodeType

from lazyops._errors import is_internal

# These raise for an index out of range, or for an integer divisor of zero.
INDEXING = {
    "__getitem__", "__setitem__", "gather", "index_select", "take_along_dim", "index_fill_", "scatter_",
    "nn.one_hot", "nn.nll_loss", "nn.cross_entropy",
}  # fmt: skip
DIVIDING = {
    *(name + end for name in ("div", "divide", "floor_divide", "remainder", "fmod") for end in ("", "_")),
    *(f"__{side}{name}__" for name in ("floordiv", "mod") for side in ("", "r", "i")),
}


@functools.lru_cache(maxsize=1024)
def _catches(code: CodeType) -> bool:
    names = (instruction.opname for instruction in dis.get_instructions(code))
    return "suppress" in code.co_names or any(
        first == "SETUP_FINALLY" or (first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START")
        for first, second in itertools.pairwise(names)
    )


def may_be_caught(outermost: CodeType) -> bool:
    """Whether one of the user's functions that have been called from this code handles errors."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not outermost:
        if not is_internal(frame) and _catches(frame.f_code):
            return True
        frame = frame.f_back
    return False
