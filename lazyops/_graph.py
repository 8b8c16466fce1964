"""The tensor graph: its node, and its flat form that is both the compiler's input and the key of a plan.

`codegen.formula` lists the kinds of node and their attributes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from codegen.formula import Formula, Step
from lazyops._errors import DeviceError, ShapeError

MAX_RANK = 16
MAX_NODES = 20_000
CPU = torch.device("cpu")

Shape = tuple[int, ...]


class Node:
    """Never changed once built. `device` is None for what can join any device, such as a number."""

    __slots__ = ("attr", "data", "device", "dtype", "kind", "operands", "shape")

    def __init__(
        self,
        kind: str,
        attr: Any,
        shape: Shape,
        dtype: torch.dtype,
        operands: tuple[Node, ...] = (),
        device: torch.device | None = None,
        data: Any = None,
    ) -> None:
        if len(shape) > MAX_RANK:
            raise ShapeError(f"shape {shape} has {len(shape)} dimensions, and the limit is {MAX_RANK}")
        for operand in operands:
            if device is None:
                device = operand.device
            elif operand.device is not None and operand.device != device:
                places = " and ".join(f"{each.shape} on {each.device}" for each in operands if each.device)
                raise DeviceError(f"operands must be on one device, but got shapes {places}")
        self.kind = kind
        self.attr = attr
        self.shape: Shape = shape
        self.dtype = dtype
        self.operands = operands
        self.device: torch.device | None = device
        self.data = data


class Flat(NamedTuple):
    steps: tuple[tuple[Any, ...], ...]
    outputs: tuple[int, ...]
    tensors: list[torch.Tensor]
    scalars: list[float]

    def formula(self) -> Formula:
        return Formula(tuple(map(Step._make, self.steps)), self.outputs)


def device_of(node: Node) -> torch.device:
    return node.device or torch.get_default_device()


def flatten(roots: Sequence[Node], device: torch.device) -> Flat:
    """Inputs are looked at here, not when they are wrapped, so that an expression follows updates."""
    positions: dict[Node, int] = {}
    steps: list[tuple[Any, ...]] = []
    tensors, scalars = [], []
    stack = list(reversed(roots))
    while stack:
        node = stack[-1]
        operands = []
        for operand in node.operands:
            if operand not in positions:
                stack.append(operand)
                break
            operands.append(positions[operand])
        else:
            stack.pop()
            if node in positions:  # a root that an earlier root uses
                continue
            attr = node.attr
            if node.kind == "input":
                tensors.append(tensor := _current(node, device))
                attr = (tensor.stride(), tensor.data_ptr() % 16 == 0)
            elif node.kind == "scalar":
                scalars.append(node.data)
            positions[node] = len(steps)
            steps.append((node.kind, attr, node.shape, node.dtype, tuple(operands)))
    if len(steps) > MAX_NODES:
        raise ValueError(
            f"the formula has {len(steps):,} nodes, and the limit is {MAX_NODES:,} nodes. "
            "Call materialize() on an intermediate value to cut it in two."
        )
    return Flat(tuple(steps), tuple([positions[root] for root in roots]), tensors, scalars)


def _current(leaf: Node, device: torch.device) -> torch.Tensor:
    tensor: torch.Tensor = leaf.data
    home, built_on = tensor.device, leaf.device or CPU
    if tensor.shape != leaf.shape or tensor.dtype is not leaf.dtype or home != built_on:
        raise ShapeError(
            f"a tensor was {leaf.dtype} {leaf.shape} on {built_on} when the expression was built, and is "
            f"now {tensor.dtype} {tuple(tensor.shape)} on {home}. Build the expression again."
        )
    if home != device:
        tensor = tensor.to(device)
    return tensor.resolve_neg() if tensor.is_neg() else tensor
