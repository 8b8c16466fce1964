"""What a formula would run. Nothing here compiles, and nothing needs a GPU or Triton."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lazyops import _options
from lazyops._codegen import pipeline
from lazyops._codegen.runtime import BACKENDS, OLDEST_CAPABILITY, Backend, bounds
from lazyops._codegen.vocabulary import Formula, span
from lazyops._compat import torch_internals
from lazyops._errors import unsupported
from lazyops._evaluation import autograd, overlaps, plans
from lazyops._evaluation.complex_tensors import as_real_call
from lazyops._evaluation.recording import Dense
from lazyops._evaluation.strips.describing import outline
from lazyops._evaluation.strips.planning import workspace_of
from lazyops._expansion import Layout
from lazyops._graph import CPU, FlatGraph, Node, device_of, walk, with_data
from lazyops._graph.elementwise import is_inexact

REPR_LINES = 8


class Launch(NamedTuple):
    flat: FlatGraph
    layouts: Sequence[Layout]
    setting: plans.Setting

    @staticmethod
    def of(nodes: Sequence[Node], setting: plans.Setting) -> Launch:
        with torch_internals.without_torch_functions():
            flat, tensors, _, _ = as_real_call(*with_data(nodes, setting.device), Dense())
        return Launch(flat, _layouts(tensors), setting)

    def formula(self, for_signature: bool = False) -> Formula:
        return plans.for_compiler(*self, torch.are_deterministic_algorithms_enabled(), for_signature)[0]


# A line of text, or a program to describe.
Section = str | Launch
FORWARD, BACKWARD = "forward pass:", "backward pass:"
NO_BACKWARD = "backward pass: none, as no result has a gradient"


@dataclass(frozen=True)
class Request:
    """The keywords of `explain` and `source`."""

    backward: bool
    target: str | None
    capability: int | None

    def __post_init__(self) -> None:
        _options.require_one_of("backward", self.backward, (True, False))
        if self.target is not None:
            _options.require_one_of("target", self.target, BACKENDS)
        if self.capability is None:
            return
        form = "capability must be an integer, ten times the GPU's compute capability, such as 80 for 8.0"
        if not isinstance(self.capability, numbers.Integral):
            raise TypeError(f"{form}, not {self.capability!r}")
        if not OLDEST_CAPABILITY <= self.capability < 10 * OLDEST_CAPABILITY:
            raise ValueError(f"{form}, not {self.capability}. The oldest supported is {OLDEST_CAPABILITY}.")
        if self.target not in (None, "triton"):
            raise ValueError(f"a capability is that of a GPU, and needs target='triton', not {self.target!r}")

    def setting(self, device: torch.device) -> plans.Setting:
        backend = "triton" if self.capability else self.target or _options.backend_on(device)
        return plans.Setting.of(device, backend)

    def sections(self, nodes: Sequence[Node]) -> list[Section]:
        """Those of a LazyTensor."""
        setting = self.setting(device_of(nodes[0]))
        return both_passes(nodes, setting, Dense()) if self.backward else [Launch.of(nodes, setting)]

    def explain(self, sections: Sequence[Section]) -> str:
        def text(launch: Launch) -> str:
            backend, formula, checks = self._as_evaluated(launch)
            return backend.explain(formula, checks)

        return "\n".join(each if isinstance(each, str) else text(each) for each in _unfolded(sections))

    def source(self, sections: Sequence[Section]) -> str:
        def text(launch: Launch) -> str:
            backend, formula, _ = self._as_evaluated(launch)
            return backend.source(backend.generate(formula))

        comment = "//" if self.target == "c" else "#"
        parts = (f"{comment} {each}" if isinstance(each, str) else text(each) for each in _unfolded(sections))
        return "\n".join(parts).removesuffix("\n") + "\n"

    def _as_evaluated(self, launch: Launch) -> tuple[Backend, Formula, int]:
        setting = launch.setting
        is_on_cpu = setting.device.type == "cpu" and not self.capability
        formula, checks = bounds.with_checks(launch.formula(), setting.check_bounds, divisors=is_on_cpu)
        return setting.compiler(self.capability and int(self.capability)), formula, len(checks)


def _unfolded(sections: Sequence[Section]) -> Iterator[Section]:
    """With the steps of each formula that torch runs some of."""
    for section in sections:
        if isinstance(section, str):
            yield section
            continue
        steps = outline(section.flat, section.layouts, workspace_of(section.setting))
        yield from (x if isinstance(x, str) else Launch(*x, section.setting) for x in steps)


def _layouts(tensors: Sequence[Tensor]) -> Sequence[Layout]:
    # A tensor under `torch.func` has no address, and one on the meta device only an offset.
    if torch_internals.in_transform() or any(tensor.is_meta for tensor in tensors):
        return [(x.stride(), x.storage_offset() * x.itemsize % 16 == 0) for x in tensors]
    return plans.layouts_of(tensors)


def planning_only(note: Callable[[Launch], object], new: Callable[..., Tensor]) -> _options.Runner:
    """A runner that shows `note` each launch and runs none. `new`, such as `torch.empty`, makes results."""

    def runner(flat: FlatGraph, tensors: Sequence[Tensor], _: object, setting: plans.Setting) -> list[Tensor]:
        note(Launch(flat, _layouts(tensors), setting))
        results = (flat.steps[output] for output in flat.outputs)
        return [new(shape, dtype=dtype) for _, _, shape, dtype, _ in results]

    return runner


def both_passes(
    nodes: Sequence[Node], setting: plans.Setting, dense: Dense, with_gradient: Sequence[bool] | None = None
) -> list[Section]:
    """What autograd launches when it is given stand-ins for the inputs, which have no memory and no hooks.

    `with_gradient` says which nodes are given one. Without it all are, and if no input requires a gradient,
    every float does.
    """
    if torch_internals.in_transform():
        raise unsupported("backward=True cannot be used inside a torch.func transform")
    sections: list[Section] = [FORWARD]
    runner = planning_only(sections.append, functools.partial(torch.empty, device="meta"))
    with (
        torch_internals.without_torch_functions(),
        torch_internals.recording_gradients(True),
        torch.autograd.set_detect_anomaly(False),  # which would look at the gradients' values
    ):
        flat, tensors, scalars, dense = as_real_call(*with_data(nodes, setting.device), dense)
        wants_all = with_gradient is None and not any(x.requires_grad for x in tensors)
        stand_ins = [_stand_in(x, x.requires_grad or wants_all) for x in tensors]
        results = autograd.run(flat, stand_ins, scalars, setting._replace(runner=runner), dense)
        flags = with_gradient or [True] * len(results)
        roots = [x for x, flag in zip(results, flags, strict=True) if flag and x.requires_grad]
        sections.append(BACKWARD if roots else NO_BACKWARD)
        torch.autograd.backward(roots, [torch.empty_like(root) for root in roots])
    return sections


def _stand_in(tensor: Tensor, is_wanted: bool) -> Tensor:
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    memory = torch.empty(offset + span(tensor.shape, tensor.stride()), dtype=tensor.dtype, device="meta")
    view = memory.requires_grad_(is_wanted and tensor.is_floating_point()).as_strided(
        tensor.shape, tensor.stride(), offset
    )
    # A huge view that repeats its elements passes its gradient to its base, unless it is a leaf.
    keeps_gradient = tensor.requires_grad and overlaps.memory_behind(tensor) is None
    return view.detach().requires_grad_() if keeps_gradient else view


def requiring_gradient(tensor: Tensor) -> Tensor:
    """Another tensor on the same memory, if it can have one."""
    return tensor.detach().requires_grad_() if is_inexact(tensor.dtype) else tensor


def formula_of(nodes: Sequence[Node], for_signature: bool = False) -> Formula:
    setting = plans.Setting.of(device_of(nodes[0]) if nodes else CPU, "torch")
    return Launch.of(nodes, setting).formula(for_signature)


def signature(nodes: Sequence[Node]) -> str:
    return formula_of(nodes, for_signature=True).signature()


def summary(node: Node) -> str:
    heading = f"LazyTensor(shape={node.shape}, dtype={node.dtype}, device='{device_of(node)}')"
    if names := {x.attr.operation.name: None for x in walk([node]) if x.kind == "opaque"}:
        return f"{heading}\n  with {', '.join(names)} in torch"
    try:
        lines = pipeline.in_notation(formula_of([node]), REPR_LINES)
    except ValueError as error:  # too many nodes, or an input that has changed shape
        lines = [f"cannot be evaluated: {error}"]
    return "\n  ".join([heading, *lines])
