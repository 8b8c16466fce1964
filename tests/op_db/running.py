"""Runs one call, plain or fused, on operands of its own, and notes all that a caller could see."""

import contextlib
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import lazyops
from lazyops._frontends.fuse import values
from tests.op_db.calls import seed_generators


class Outcome(NamedTuple):
    error: Exception | None = None
    results: Any = None
    # After the call.
    operands: Any = ()
    # For each result, the operands whose memory it shares.
    aliases: Any = ()
    # A list, or the error of the backward pass.
    gradients: Any = ()


def tensors_in(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def is_dense(tensor):
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def _laid_out(tensor, layout, storages):
    if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg() or tensor.is_meta:
        return tensor.clone()
    if layout == "gaps":
        return tensor.new_zeros(*tensor.shape, 2)[..., 1].copy_(tensor)
    if layout == "transposed":
        axes = tuple(reversed(range(tensor.ndim)))
        return tensor.new_empty(tensor.shape[::-1]).permute(axes).copy_(tensor)
    storage = tensor.untyped_storage()  # operands that overlap go on doing so
    # The original is kept, or another could take its address.
    own, _ = storages.setdefault(storage.data_ptr() or id(tensor), (storage.clone(), tensor))
    return tensor.new_empty(0).set_(own, tensor.storage_offset(), tensor.shape, tensor.stride())


def _operands(call, widened):
    """The arguments, and the leaves under them."""
    made, storages, leaves = {}, {}, []

    def own(tensor):
        if id(tensor) not in made:
            data = tensor.detach().double() if widened and tensor.is_floating_point() else tensor.detach()
            made[id(tensor)] = copy = _laid_out(data, call.layout, storages)
            if tensor.requires_grad:
                leaves.append(copy.requires_grad_())
                if "in place" in call.spelling and tensor is call.arguments[0][0]:
                    made[id(tensor)] = copy.clone()  # a leaf cannot be written to
        return made[id(tensor)]

    def own_dtype(dtype):
        return torch.float64 if widened and dtype.is_floating_point else dtype

    return tree_map_only(torch.Tensor, own, tree_map_only(torch.dtype, own_dtype, call.arguments)), leaves


def _memory(tensor):
    return tensor.untyped_storage().data_ptr() if is_dense(tensor) and tensor.numel() else None


def _gradients(results, leaves):
    results = [each for each in tensors_in(results) if each.requires_grad and is_dense(each)]
    if not results or not leaves:
        return ()
    generator = torch.Generator().manual_seed(0)
    # Multiples of 1/8, which every dtype holds.
    weights = [(torch.randint(1, 17, x.shape, generator=generator) / 8).to(x.dtype) for x in results]
    try:
        return torch.autograd.grad(results, leaves, weights, allow_unused=True)
    except Exception as error:
        return error


def _storing_nothing():
    return mock.patch.multiple(values, SIZE_FLOOR=1, SIZE_RATIO=0)


def outcome(call, fused, widened=False):
    """`widened` runs it in float64."""
    (args, kwargs), leaves = _operands(call, widened)
    function, feed = call.function, call.feed

    def body(*args, **kwargs):
        if feed in ("lazy", "pairwise"):
            args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        elif feed == "first lazy":
            args = (args[0].clone(), *args[1:])
        # A formula that is returned has memory, which a result may share.
        return function(*args, **kwargs), tensors_in((args, kwargs))

    seed_generators()
    try:
        with _storing_nothing() if feed == "pairwise" else contextlib.nullcontext():
            results, operands = (lazyops.fuse(body) if fused else body)(*args, **kwargs)
    except Exception as error:
        return Outcome(error)
    aliases = [
        [k for k, operand in enumerate(operands) if _memory(result) and _memory(result) == _memory(operand)]
        for result in tensors_in(results)
    ]
    operands += tensors_in((args, kwargs)) if feed != "real" else []
    return Outcome(None, results, operands, aliases, _gradients(results, leaves))
