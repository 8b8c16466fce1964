"""What a formula would run. Nothing here compiles, and nothing needs a GPU or Triton."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lazyops import _options
from lazyops._codegen import pipeline
from lazyops._codegen.runtime import BACKENDS, bounds
from lazyops._codegen.vocabulary import Formula
from lazyops._compat import torch_internals
from lazyops._evaluation import plans
from lazyops._graph import CPU, Node, device_of, with_data

REPR_LINES = 8


def _setting(device: torch.device, backend: str) -> plans.Setting:
    options = _options.current.get()
    return plans.Setting(
        device, backend, options.check_bounds, options.precision, bool(options.tune), options.overrides
    )


def formula_of(nodes: Sequence[Node], for_signature: bool = False) -> Formula:
    device = device_of(nodes[0]) if nodes else CPU
    recipe, tensors, _ = with_data(nodes, device)
    # A tensor under `torch.func` has no address.
    in_transform = torch_internals.in_transform() or device.type == "meta"
    layouts = [(tensor.stride(), True) for tensor in tensors] if in_transform else plans.layouts_of(tensors)
    deterministic = torch.are_deterministic_algorithms_enabled()
    return plans.for_compiler(
        recipe, layouts, _setting(device, "torch"), deterministic, for_signature
    ).formula


def _as_evaluated(nodes: Sequence[Node]) -> tuple[Formula, tuple[bounds.Check, ...]]:
    is_on_cpu = device_of(nodes[0]).type == "cpu"
    return bounds.with_checks(formula_of(nodes), _options.current.get().check_bounds, divisors=is_on_cpu)


def signature(nodes: Sequence[Node]) -> str:
    return formula_of(nodes, for_signature=True).signature()


def source(nodes: Sequence[Node], target: str) -> str:
    _options.require_one_of("target", target, BACKENDS)
    backend = _setting(device_of(nodes[0]), target).compiler()
    return backend.source(backend.generate(_as_evaluated(nodes)[0]))


def explain(nodes: Sequence[Node]) -> str:
    device = device_of(nodes[0])
    backend = _setting(device, _options.backend_on(device)).compiler()
    formula, checks = _as_evaluated(nodes)
    return backend.explain(formula, len(checks))


def summary(node: Node) -> str:
    heading = f"LazyTensor(shape={node.shape}, dtype={node.dtype}, device='{device_of(node)}')"
    try:
        lines = pipeline.in_notation(formula_of([node]), REPR_LINES)
    except ValueError as error:  # too many nodes, or an input that has changed shape
        lines = [f"cannot be evaluated: {error}"]
    return "\n  ".join([heading, *lines])
