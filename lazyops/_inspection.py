"""What a formula would run. Nothing here compiles, and nothing needs a GPU or Triton."""

from __future__ import annotations

from codegen import bounds
from codegen.emit import explanation, notation
from codegen.formula import Formula
from codegen.lowering import lower
from codegen.runtime import backends
from lazyops import _options
from lazyops._graph import Node, device_of, flatten

REPR_LINES = 8


def _formula(node: Node) -> Formula:
    return flatten([node], device_of(node)).formula()


def _as_evaluated(node: Node) -> tuple[Formula, tuple[bounds.Check, ...]]:
    formula = _formula(node)
    return bounds.with_checks(formula) if _options.current.get().check_bounds else (formula, ())


def signature(node: Node) -> str:
    return _formula(node).signature()


def source(node: Node, target: str) -> str:
    _options.require_one_of("target", target, backends.NAMES)
    backend = backends.backend_for(target, device_of(node))
    return backend.source(backend.generate(_as_evaluated(node)[0]))


def explain(node: Node) -> str:
    device = device_of(node)
    backend = backends.backend_for(_options.backend_on(device.type), device)
    formula, checks = _as_evaluated(node)
    return explanation.explain(backend.generate(formula), backend.description, len(checks))


def summary(node: Node) -> str:
    heading = f"LazyTensor(shape={node.shape}, dtype={node.dtype}, device='{device_of(node)}')"
    try:
        lines = notation.formulas(lower(_formula(node)), REPR_LINES)
    except ValueError as error:  # too many nodes, or an input that has changed shape
        lines = [f"cannot be evaluated: {error}"]
    return "\n  ".join([heading, *lines])
