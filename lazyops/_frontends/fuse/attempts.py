"""Errors that depend on data come when a formula is evaluated, which is too late for an enclosing `try`."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from types import CodeType
from typing import Any

from lazyops._errors import is_internal
from lazyops._evaluation.evaluate import evaluate
from lazyops._frontends.fuse.deferred import Deferred
from lazyops._frontends.fuse.values import Values
from lazyops._frontends.torch_functions import binning
from lazyops._graph import reductions
from lazyops._graph.elementwise import is_inexact, truth

# These raise for an index out of range, or for an integer divisor of zero.
_INDEXING = {
    "__getitem__", "__setitem__", "gather", "index_select", "take_along_dim", "index_fill_", "scatter_",
    "nn.one_hot", "nn.embedding", "nn.nll_loss", "nn.cross_entropy", *binning.SCATTERS,
}  # fmt: skip
_DIVIDING = {
    *(name + end for name in ("div", "divide", "floor_divide", "remainder", "fmod") for end in ("", "_")),
    *(f"__{side}{name}__" for name in ("floordiv", "mod") for side in ("", "r", "i")),
}
MAY_RAISE = _INDEXING | _DIVIDING


@functools.lru_cache(maxsize=1024)
def _catches(code: CodeType) -> bool:
    names = (instruction.opname for instruction in dis.get_instructions(code))
    return "suppress" in code.co_names or any(
        first == "SETUP_FINALLY" or (first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START")
        for first, second in itertools.pairwise(names)
    )


def _may_be_caught(outermost: CodeType) -> bool:
    """Whether one of the user's functions that have been called from this code handles errors."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not outermost:
        if not is_internal(frame) and _catches(frame.f_code):
            return True
        frame = frame.f_back
    return False


def raise_errors_now(values: Values, name: str, result: Any, outermost: CodeType) -> None:
    """Evaluate a value that may raise, if the function could catch that. On a GPU torch raises nothing."""
    if not isinstance(result, Deferred) or not result.is_cpu or not result.numel():
        return
    if name in _DIVIDING:
        may_raise = not is_inexact(result.dtype)
    else:
        may_raise = name in _INDEXING and result.view_of is None
    if may_raise and _may_be_caught(outermost):
        node = values.node_of(result, records=False)
        with values.reading(node):
            evaluate([reductions.total(truth(node), range(len(node.shape)))])
