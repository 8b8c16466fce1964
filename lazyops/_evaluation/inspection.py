"""What a formula would run. Nothing here compiles, and nothing needs a GPU or Triton."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lazyops import _options
from lazyops._codegen.emit import explanation, notation
from lazyops._codegen.ir.formula import Formula
from lazyops._codegen.lower import bounds
from lazyops._codegen.lower.lowering import lower
from lazyops._codegen.runtime import backends
from lazyops._compat import torch_internals
from lazyops._evaluation import plans
from lazyops._graph import CPU, Node, device_of, with_data

REPR_LINES = 8


def formula_of(nodes: Sequence[Node], for_signature: bool = False) -> Formula:
    device = device_of(nodes[0]) if nodes else CPU
    recipe, tensors, _ = with_data(nodes, device)
    # A tensor under `torch.func` has no address.
    in_transform = torch_internals.in_transform() or device.type == "meta"
    layouts = [(tensor.stride(), True) for tensor in tensors] if in_transform else plans.layouts_of(tensors)
    deterministic = torch.are_deterministic_algorithms_enabled()
    return plans.for_compiler(recipe, layouts, device, deterministic, for_signature).formula


def _as_evaluated(nodes: Sequence[Node]) -> tuple[Formula, tuple[bounds.Check, ...]]:
    is_on_cpu = device_of(nodes[0]).type == "cpu"
    return bounds.with_checks(formula_of(nodes), _options.current.get().check_bounds, divisors=is_on_cpu)


def signature(nodes: Sequence[Node]) -> str:
    return formula_of(nodes, for_signature=True).signature()


def source(nodes: Sequence[Node], target: str) -> str:
    _options.require_one_of("target", target, backends.NAMES)
    backend = backends.backend_for(target, device_of(nodes[0]), _options.current.get().precision)
    return backend.source(backend.generate(_as_evaluated(nodes)[0]))


def explain(nodes: Sequence[Node]) -> str:
    device = device_of(nodes[0])
    backend = backends.backend_for(_options.backend_on(device), device, _options.current.get().precision)
    formula, checks = _as_evaluated(nodes)
    return explanation.explain(backend.generate(formula), backend.description, len(checks))


def summary(node: Node) -> str:
    heading = f"LazyTensor(shape={node.shape}, dtype={node.dtype}, device='{device_of(node)}')"
    try:
        lines = notation.formulas(lower(formula_of([node])), REPR_LINES)
    except ValueError as error:  # too many nodes, or an input that has changed shape
        lines = [f"cannot be evaluated: {error}"]
    return "\n  ".join([heading, *lines])
