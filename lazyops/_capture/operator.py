"""The operators `lazyops::formula` and `lazyops::formula_backward`. Each is a pure function of its arguments.

What the backward pass needs of the forward pass depends on the sizes, so no tracer can be told of it. The
forward pass instead hangs autograd's graph on a token, which a tracer saves like any tensor. If the token
comes back without a graph that fits, the backward pass runs the formula again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lazyops._capture import draws, program
from lazyops._capture.program import Program
from lazyops._compat import torch_dynamo, torch_internals, torch_modes, torch_tracers
from lazyops._errors import DTypeError, ShapeError, unsupported

Lengths = Sequence[int]
Results = tuple[list[Tensor], Tensor]

# By whether a program is fused. `fuse` adds its own.
RUNNERS: dict[bool, Callable[..., Sequence[Tensor]]] = {False: program.run}


def _require_suitable(formula: Program, inputs: Sequence[Tensor], lengths: Lengths) -> None:
    expected = formula.inputs + [(torch.int64, 0)] * formula.is_seeded
    given = [(tensor.dtype, tensor.ndim) for tensor in inputs]
    if given != expected or len(lengths) != formula.lengths:
        is_of_dtypes = [rank for _, rank in given] == [rank for _, rank in expected] and given != expected
        raise (DTypeError if is_of_dtypes else ShapeError)(
            f"a lazyops formula was traced for the dtypes and ranks {expected} and {formula.lengths} "
            f"lengths, and is given {given} and {len(lengths)}. Trace it again with such inputs."
        )


@contextmanager
def _as_traced(formula: Program, inputs: Sequence[Tensor]) -> Iterator[None]:
    """The state of torch that a program was recorded in."""
    with ExitStack() as stack:
        stack.enter_context(torch_tracers.with_torch_functions())
        stack.enter_context(torch_internals.without_autocast())
        if (default := torch.get_default_dtype()) is not formula.default_dtype:
            stack.callback(torch.set_default_dtype, default)
            torch.set_default_dtype(formula.default_dtype)
        if formula.is_seeded:
            stack.enter_context(draws.from_seed(int(inputs[-1])))
        yield


def _computed(text: str, inputs: Sequence[Tensor], lengths: Lengths) -> list[Tensor]:
    """As an eager call, with its gradients."""
    formula = program.read(text)
    _require_suitable(formula, inputs, lengths)
    args = text, tuple(lengths), formula.numbers(inputs), *inputs[: len(formula.inputs)]
    with _as_traced(formula, inputs):
        results = RUNNERS[formula.is_fused](*args)
    scope = formula.scope(inputs, lengths)
    for result, output in zip(results, formula.outputs, strict=True):
        shape = [size(scope) for size in output.shape]
        fits = all(a == b or isinstance(b, str) for a, b in zip(result.shape, shape, strict=False))
        if result.dtype is not output.dtype or result.ndim != len(shape) or not fits:
            raise ShapeError(
                f"a lazyops formula was traced to give {output.dtype} {tuple(shape)}, and gives "
                f"{result.dtype} {tuple(result.shape)} for the shapes {[tuple(x.shape) for x in inputs]}"
            )
    return list(results)


def _handed_over(tensors: list[Tensor], orders: Sequence[list[int]]) -> list[Tensor]:
    """Laid out as promised, each in memory of its own: a compiler reuses what it no longer needs."""
    for k, order in enumerate(orders):
        tensor = tensors[k] = tensors[k].detach()
        is_plain = not (tensor.storage_offset() or tensor.is_conj() or tensor.is_neg())
        if not is_plain or torch_tracers.shares_memory(tensor) or not tensor.permute(order).is_contiguous():
            own = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
            tensors[k] = own.copy_(tensor)
    return tensors


class _Graph(NamedTuple):
    inputs: list[Tensor]
    edges: list[GradientEdge | None]

    def reads(self, inputs: Sequence[Tensor]) -> bool:
        """A compiler may have reused an input's memory, and computed that input again elsewhere."""
        pairs = zip(self.inputs, inputs, strict=True)
        return all(a.data_ptr() == b.data_ptr() and a.stride() == b.stride() for a, b in pairs)


def _recorded(
    text: str, inputs: Sequence[Tensor], lengths: Lengths, wanted: Sequence[int]
) -> tuple[list[Tensor], _Graph]:
    # A checkpoint lets go of the token, and so of all this.
    with torch_modes.above_autograd(), torch.enable_grad(), torch_internals.outside_checkpoints(None):
        leaves = [tensor.detach().requires_grad_(k in wanted) for k, tensor in enumerate(inputs)]
        results = _computed(text, leaves, lengths)
        return results, _Graph(leaves, [get_gradient_edge(x) if x.requires_grad else None for x in results])


@torch_modes.untraced
def _formula(text: str, inputs: Sequence[Tensor], lengths: Lengths, wanted: Sequence[int]) -> Results:
    graph = None
    if wanted and not torch.is_inference_mode_enabled():
        results, graph = _recorded(text, inputs, lengths, wanted)
    else:
        with torch_modes.above_autograd(), torch.no_grad():
            results = _computed(text, [tensor.detach() for tensor in inputs], lengths)
    token = results[0].new_empty(0, dtype=torch.uint8)
    if graph is not None:
        vars(token.untyped_storage())["graph"] = graph
    return _handed_over(results, [each.order for each in program.read(text).outputs]), token


def _fake_formula(text: str, inputs: Sequence[Tensor], lengths: Lengths, wanted: Sequence[int]) -> Results:
    formula = program.read(text)
    _require_suitable(formula, inputs, lengths)
    scope, unknown, results = formula.scope(inputs, lengths), dict[str, Any](), []

    def known(size: Any) -> Any:
        if isinstance(size, str) and size not in unknown:
            unknown[size] = torch.library.get_ctx().new_dynamic_size()
        return unknown[size] if isinstance(size, str) else size

    for _, dtype, device, shape, order in formula.outputs:
        sizes = [known(size(scope)) for size in shape]
        results.append(torch.empty_permuted(sizes, order, dtype=dtype, device=device(scope)))
    return results, results[0].new_empty(0, dtype=torch.uint8)


@torch_modes.untraced
def _backward(
    text: str,
    inputs: Sequence[Tensor],
    lengths: Lengths,
    wanted: Sequence[int],
    token: Tensor,
    gradients: Sequence[Tensor | None],
) -> list[Tensor]:
    graph = vars(token.untyped_storage()).pop("graph", None)
    if graph is None or not graph.reads(inputs):
        graph = _recorded(text, inputs, lengths, wanted)[1]
    given = [pair for pair in zip(graph.edges, gradients, strict=True) if not any(x is None for x in pair)]
    found: Sequence[Tensor | None] = [None] * len(wanted)
    with torch_modes.above_autograd(), torch_internals.without_autocast():
        if given:
            edges, seeds = zip(*given, strict=True)
            found = torch.autograd.grad(edges, [graph.inputs[k] for k in wanted], seeds, allow_unused=True)
        results = [
            torch.zeros_like(inputs[k]) if x is None else x for k, x in zip(wanted, found, strict=True)
        ]
        del found
        return _handed_over(results, [_order_of(inputs[k]) for k in wanted])


def _order_of(tensor: Tensor) -> list[int]:
    """That of `empty_like`, which the fake operator uses."""
    strides = (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()
    return sorted(range(tensor.ndim), key=strides.__getitem__, reverse=True)


def _fake_backward(
    text: str, inputs: Sequence[Tensor], lengths: Lengths, wanted: Sequence[int], *rest: Any
) -> list[Tensor]:
    return [torch.empty_like(inputs[k]) for k in wanted]


# The inputs that need a copy, as a queue or a running mean does. Only a traced backward pass can tell.
_overwritten: set[tuple[str, int]] = set()


class _Call(NamedTuple):
    text: str
    lengths: Lengths
    wanted: Sequence[int]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        with torch_tracers.below_autograd():
            results, token = formula(call.text, inputs, call.lengths, call.wanted)
        ctx.call = call
        compiled = ((k, x) for k, x in enumerate(inputs) if torch_tracers.is_functional(x))
        ctx.versions = [(k, x, torch_internals.version_of(x)) for k, x in compiled]
        ctx.save_for_backward(*inputs, token)
        ctx.set_materialize_grads(False)
        return *results, token

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if written := {
            (ctx.call.text, k) for k, x, was in ctx.versions if torch_internals.version_of(x) != was
        }:
            _overwritten.update(written)
            torch_dynamo.compile_again("an input of a lazyops formula is written to later")
        (text, lengths, wanted), (*inputs, token) = ctx.call, ctx.saved_tensors
        found = formula_backward(text, inputs, lengths, wanted, token, gradients[:-1])
        by_input = dict(zip(wanted, found, strict=True))
        return None, *map(by_input.get, range(len(inputs)))


@torch_modes.untraced
def _with_autograd(text: str, inputs: Sequence[Tensor], lengths: Lengths, wanted: Sequence[int]) -> Results:
    needed = [k for k, tensor in enumerate(inputs) if tensor.requires_grad] if torch.is_grad_enabled() else []
    if (needed or torch_internals.in_forward_mode()) and not torch_modes.is_intercepted():
        return _eagerly(text, inputs, lengths, wanted)
    if needed:
        inputs = [snapshot(x) if (text, k) in _overwritten else x for k, x in enumerate(inputs)]
        *results, token = _Differentiable.apply(_Call(text, lengths, needed), *inputs)
        return results, token
    with torch_tracers.below_autograd():
        found: Results = formula(text, inputs, lengths, wanted)
    return found


def _eagerly(text: str, inputs: Sequence[Tensor], lengths: Lengths, wanted: Sequence[int]) -> Results:
    """So an exported program has derivatives of every order, and takes the transforms of `torch.func`."""
    results = _computed(text, inputs, lengths)
    orders = [each.order for each in program.read(text).outputs]
    return list(map(_in_order, results, orders)), results[0].new_empty(0, dtype=torch.uint8)


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    if (permuted := tensor.permute(order)).is_contiguous():
        return tensor
    return permuted.contiguous().permute(sorted(range(len(order)), key=order.__getitem__))


def _refuse_second_gradient(ctx: Any, *gradients: Any) -> None:
    raise unsupported("a traced lazyops formula has no second gradient. Take that outside the trace")


_ARGUMENTS = "str program, Tensor[] inputs, SymInt[] lengths, int[] wanted"
# They may wait for the device, and keep memory between the passes, so CUDA graphs are made around them.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
_library = torch.library.Library("lazyops", "FRAGMENT")
_library.define(f"formula({_ARGUMENTS}) -> (Tensor[], Tensor)", tags=_TAGS)
_library.define(f"formula_backward({_ARGUMENTS}, Tensor token, Tensor?[] gradients) -> Tensor[]", tags=_TAGS)
formula, formula_backward = torch.ops.lazyops.formula.default, torch.ops.lazyops.formula_backward.default

# A copy that no compiler takes for its source, which Inductor may do though the source is then written to.
_library.define("snapshot(Tensor source) -> Tensor", tags=_TAGS[:1])
snapshot = torch.ops.lazyops.snapshot.default

_library.impl(snapshot, Tensor.clone, "CompositeExplicitAutograd")
torch.library.register_fake(snapshot, lambda source: torch.empty_like(source), lib=_library)
torch.library.register_autograd(snapshot, lambda ctx, gradient: gradient, lib=_library)
_library.impl(formula, _formula, "CompositeExplicitAutograd")
_library.impl(formula, _with_autograd, "Autograd")
_library.impl(formula, _eagerly, "FuncTorchDynamicLayerFrontMode")
_library.impl(formula_backward, _backward, "CompositeExplicitAutograd")
torch.library.register_fake(formula, _fake_formula, lib=_library)
torch.library.register_fake(formula_backward, _fake_backward, lib=_library)
torch.library.register_autograd(formula_backward, _refuse_second_gradient, lib=_library)
