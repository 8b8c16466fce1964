"""The nodes that lead from real numbers to complex ones and back. `elementwise.apply` makes the others."""

from __future__ import annotations

import math

import torch

from lazyops._errors import DTypeError, ShapeError
from lazyops._graph import Node, leaves
from lazyops._graph.elementwise import apply, as_float, describe, isnan, parts_of, real_part, where
from lazyops._graph.shapes import broadcast

_PARTS = (torch.float32, torch.float64)


def imag(z: Node) -> Node:
    if not z.dtype.is_complex:
        raise DTypeError(f"imag needs complex numbers, but got {describe([z])}")
    return parts_of(z)[1]


def conj(z: Node) -> Node:
    return Node("map", "conj", z.shape, z.dtype, (z,)) if z.dtype.is_complex else z


def angle(z: Node) -> Node:
    if z.dtype.is_complex:
        return Node("map", "angle", z.shape, z.dtype.to_real(), (z,))
    x = as_float(z)
    # `sign` has a slope of zero, which the angle has too.
    half_turns = where(apply("lt", x, 0), apply("neg", apply("sign", x)), 0)
    return where(isnan(x), math.nan, apply("mul", half_turns, math.pi))


def isreal(z: Node) -> Node:
    return apply("eq", imag(z), 0) if z.dtype.is_complex else leaves.filled(z.shape, 1, torch.bool, z.device)


def _of_two_reals(op: str, a: Node, b: Node) -> Node:
    if a.dtype is not b.dtype or a.dtype not in _PARTS:
        raise DTypeError(f"{op} needs two of float32 or two of float64, but got {describe([a, b])}")
    return Node("map", op, broadcast(op, [a.shape, b.shape]), a.dtype.to_complex(), (a, b))


def from_parts(real: Node, imag: Node) -> Node:
    return _of_two_reals("complex", real, imag)


def polar(abs: Node, angle: Node) -> Node:
    return _of_two_reals("polar", abs, angle)


def view_as_real(z: Node) -> Node:
    """A real node with the two parts along a new last axis."""
    if not z.dtype.is_complex:
        raise DTypeError(f"view_as_real needs complex numbers, but got {describe([z])}")
    return Node("view_as_real", None, (*z.shape, 2), z.dtype.to_real(), (z,))


def view_as_complex(x: Node) -> Node:
    """The inverse of `view_as_real`."""
    if x.dtype not in _PARTS:
        raise DTypeError(f"view_as_complex needs float32 or float64, but got {describe([x])}")
    if x.shape[-1:] != (2,):
        raise ShapeError(f"view_as_complex: the last dimension of shape {x.shape} must have size 2")
    return Node("view_as_complex", None, x.shape[:-1], x.dtype.to_complex(), (x,))


def is_reinterpretation(node: Node) -> bool:
    """Whether it is one of these that torch takes as a view."""
    return (node.op or node.kind) in ("real", "imag", "conj", "view_as_real", "view_as_complex")


def written_through(view: Node, contents: Node) -> Node:
    """What the operand of such a view holds, once the view has these contents."""
    (before,) = view.operands
    match view.op or view.kind:
        case "real":
            return from_parts(contents, imag(before))
        case "imag":
            return from_parts(real_part(before), contents)
        case "conj":
            return conj(contents)
        case "view_as_real":
            return view_as_complex(contents)
    return view_as_real(contents)
