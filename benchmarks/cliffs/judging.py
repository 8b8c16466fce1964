"""A formula's results and derivatives, and whether they keep the promise on accuracy.

Each is compared whole with eager torch in float64. Where a sum cancels or two terms nearly tie, eager torch's
own error can be small by luck. So a result also passes if the reference itself moves as far when the inputs
move by a few epsilons. The summary names the seeds that pass in this way.
"""

import math

import torch
from torch.utils.checkpoint import checkpoint

from benchmarks.cliffs.grammar import ROW_INPUTS
from benchmarks.pieces import cotangent_for, keeping, strips
from benchmarks.promises import FEW_ELEMENTS, HALVES, PROMISED_ERRORS, allowed_error, relative_error

STRIP_ELEMENTS = {"cuda": 2**28, "cpu": 2**24}
# A gradient this far below the largest is zero but for rounding, as that to a bias under a softmax.
VANISHING = 1e-9
# How far inputs are moved to see whether a result is well determined, in units of their dtype's epsilon.
NUDGE, NUDGE_OF_HALVES = 8, 0.5


def passes(formula, function, inputs):
    """What is timed. It gives the values, then any gradients: at second order, a gradient penalty's."""
    cotangents = []

    def call():
        arguments = [
            each.detach().requires_grad_(formula.order > 0 and each.is_floating_point()) for each in inputs
        ]
        leaves, values = [each for each in arguments if each.requires_grad], function(*arguments)
        values = values if isinstance(values, tuple) else (values,)
        if not leaves:
            return values
        if not cotangents:
            # Every dtype holds these exactly, so the reference gets the same ones.
            cotangents.extend(
                cotangent_for(value.bfloat16()).mul(128).ceil().div(128).to(value.dtype) for value in values
            )
        if formula.order == 1:
            gradients = torch.autograd.grad(values, leaves, cotangents)
        else:
            (slope,) = torch.autograd.grad(values, leaves[0], cotangents, create_graph=True)
            penalty = slope.to(torch.promote_types(slope.dtype, torch.float32)).square().sum(-1).mean()
            gradients = torch.autograd.grad(penalty, leaves, materialize_grads=True)
        return *(value.detach() for value in values), *gradients

    return call


def accuracy(formula, inputs, results):
    """The error and its limit, for the result that is nearest to that limit or farthest beyond it."""
    dtype, exact = formula.dtype, _reference(formula, inputs, torch.float64)
    values = len(exact) - (formula.order > 0) * sum(each.is_floating_point() for each in inputs)
    norms = [each.norm().item() for each in exact]
    largest = max(norms[values:], default=0)
    norms[values:] = [largest if norm < VANISHING * largest else norm for norm in norms[values:]]

    def errors(candidates):
        return [relative_error(*each) for each in zip(candidates, exact, norms, strict=True)]

    def holds():
        return all(error <= limit for error, limit in zip(own, limits, strict=True))

    own, limits, excuse = errors(results), [PROMISED_ERRORS.get(dtype, 0.0)] * len(exact), {}
    if not holds():
        dense = errors(
            each.to(like.dtype)
            for each, like in zip(_reference(formula, inputs, dtype), results, strict=True)
        )
        limits = [
            allowed_error(dtype, error, truth.numel()) for error, truth in zip(dense, exact, strict=True)
        ]
    if not holds():
        # Where a sum cancels or two terms nearly tie, dense torch's error is small only by luck.
        moves = errors(_reference(formula, _nudged(inputs, dtype), torch.float64))
        limits = [
            limit if dtype in HALVES and truth.numel() >= FEW_ELEMENTS else max(limit, move)
            for limit, move, truth in zip(limits, moves, exact, strict=True)
        ]
        excuse = {"ill_conditioned": True} if holds() else {}
    names = [f"r{number}" for number in range(values)]
    names += [
        f"d{name}" for name, each in zip(formula.names, inputs, strict=True) if each.is_floating_point()
    ]
    worst = max(range(len(own)), key=lambda k: (own[k] > limits[k], own[k] / max(limits[k], math.ulp(0))))
    return {
        "accurate": holds(),
        "error": own[worst],
        "allowed_error": limits[worst],
        "worst": names[worst],
    } | excuse


def _nudged(inputs, dtype):
    size = torch.finfo(dtype).eps * (NUDGE_OF_HALVES if dtype in HALVES else NUDGE)
    return [
        each * (1 + size * torch.randn_like(each, dtype=torch.float64)) if each.is_floating_point() else each
        for each in inputs
    ]


def _reference(formula, inputs, dtype):
    """Eager torch in `dtype`, with the score's wide values held for one strip of rows at a time."""
    score, rest = formula.stages()
    sizes, axis = formula.sizes, int(formula.sizes["B"] > 0)
    elements = (sizes["B"] or 1) * formula.for_each_pair("NM" + formula.score.widest)
    count = math.ceil(elements / STRIP_ELEMENTS[inputs[0].device.type]) if formula.score.widest else 1

    def named(arguments):
        # Each strip casts for itself, so that the strips' gradients add up in float64.
        cast = {
            n: each.to(dtype) if each.is_floating_point() else each
            for n, each in zip(formula.names, arguments, strict=True)
        }
        return cast | ({"y": cast["x"]} if formula.is_self else {})

    def strip(rows, *arguments):
        place = (slice(None),) * axis + (rows,)
        return score(**{n: each[place] if n in ROW_INPUTS else each for n, each in named(arguments).items()})

    def dense(*arguments):
        if count == 1 or formula.order == 2:
            whole = named(arguments)
            return rest(score(**whole), **whole)
        parts = (
            checkpoint(strip, rows, *arguments, use_reentrant=False) for rows in strips(sizes["N"], count)
        )
        return rest(torch.cat(list(parts), axis), **named(arguments))

    with keeping(dtype):
        return passes(
            formula, dense, [each.double() if each.is_floating_point() else each for each in inputs]
        )()
