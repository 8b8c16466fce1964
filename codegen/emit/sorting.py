"""Sorting is left to torch on every backend. It only ever sees a table of the order of the data."""

from __future__ import annotations

from ..ir.kernels import Kernel
from ..library.source import Definitions, docstring
from .module import Call, Function

# A few rows at a time, as the sort takes several times their memory.
_BODY = """\
    keys, order = keys.view(-1, keys.shape[-1]), order.view(-1, order.shape[-1])
    rows = max(2**20 // keys.shape[1], 1)
    for block, first in zip(keys.split(rows), order.split(rows)):
        first.copy_(block.argsort(dim=1, descending={descending}, stable=True)[:, : first.shape[1]])"""


def call(kernel: Kernel, definitions: Definitions) -> Call:
    (keys,), (order,) = kernel.task.reads(), kernel.task.writes()
    body = [*docstring(kernel.summary), _BODY.format(descending=kernel.task.action == "sort_descending")]
    name = definitions.add(kernel.name, ["keys", "order"], *body, plain=True)
    return Call(Function(name), kernel, {"keys": keys, "order": order})


def source(kernel: Kernel) -> str:
    """A module with this function alone, which can be loaded without importing Triton."""
    definitions = Definitions()
    call(kernel, definitions)
    return definitions.source("import torch")
