"""The calls of the sweep: each sample of the installed torch, in each way of spelling and feeding it."""

import contextlib
import itertools
import random
import zlib
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.op_db import spoiling

DTYPES = (torch.float32, torch.float64, torch.int64, torch.bool, torch.bfloat16)
SPELLINGS = {
    "function": "op",
    "method": "method_variant",
    "in place": "inplace_variant",
    "operator": "operator_variant",
    "operator in place": "inplace_operator_variant",
}
# Which operands are formulas, and not tensors in memory. An op of the compiler is also fed "pairwise" ones,
# which are too large to be left to torch.
FEEDS = ("real", "lazy", "first lazy")
LAYOUTS = ("as given", "gaps", "transposed")
# How many more samples an op of the compiler gets, each with one argument changed.
SPOILT = 40


class Call(NamedTuple):
    op: Any
    source: str
    spelling: str
    feed: str
    layout: str
    arguments: tuple

    def __str__(self):
        args, kwargs = tree_map_only(torch.Tensor, Shown, self.arguments)
        return f"{self.op.full_name} [{', '.join(self[1:-1])}] {args} {kwargs}"

    @property
    def function(self):
        return getattr(self.op, SPELLINGS[self.spelling])


class Shown:
    def __init__(self, tensor):
        self.tensor = tensor

    def __repr__(self):
        return f"{str(self.tensor.dtype).removeprefix('torch.')}{list(self.tensor.shape)}"


def seed_generators():
    """`torch.manual_seed` takes a millisecond, for the devices that are not here."""
    torch.default_generator.manual_seed(0)


def samples_of(op, dtypes, reference):
    """With their sources. The op's own methods for these take a tenth of a second to look for a test."""
    inputs = (reference and op.reference_inputs_func) or op.sample_inputs_func
    for dtype in dtypes:
        seed_generators()
        samples = []
        if op.supports_dtype(dtype, "cpu"):
            has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            try:
                samples = list(
                    inputs(op, "cpu", dtype, has_gradient and (dtype.is_floating_point or dtype.is_complex))
                )
            except ValueError:  # some of the longer lists ask for gradients of their integers
                samples = list(inputs(op, "cpu", dtype, False))
        else:  # they are bad arguments, as far as torch can make them, and a few will do
            with contextlib.suppress(Exception):
                samples += itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), 8)
        for number, sample in enumerate(samples):
            yield (
                f"{'reference ' * reference}{str(dtype).removeprefix('torch.')} {number}",
                _arguments(sample),
            )
    seed_generators()
    for number, error in enumerate(op.error_inputs_func(op, "cpu") if op.error_inputs_func else ()):
        yield f"error {number}", _arguments(error.sample_input)


def _arguments(sample):
    return (sample.input, *sample.args), sample.kwargs


def calls_of(op, dtypes=DTYPES, reference=False, spoilt=SPOILT, share=1.0, seed=0):
    """A sample gets each spelling, each feed and each layout, in combinations that are drawn."""
    draw = random.Random(zlib.crc32(op.full_name.encode()) + seed)
    samples = list(samples_of(op, dtypes, reference))
    is_compiled = spoiling.is_compiled(op)
    if samples and is_compiled:
        samples += [(f"spoilt {k}", spoiling.spoilt(draw.choice(samples)[1], draw)) for k in range(spoilt)]
    for source, (args, kwargs) in samples:
        spellings = [
            name
            for name, member in SPELLINGS.items()
            if getattr(op, member, None) is not None
            and (name == "function" or isinstance(args[0], torch.Tensor))
            and not (name.startswith("operator") and kwargs)
        ]
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        may_be_pairwise = is_compiled and all(x.numel() for x in operands)
        ways = [("function", "real"), ("function", "lazy")]
        ways += [(name, draw.choice(FEEDS)) for name in spellings[1:] if "in place" not in name]
        ways += [
            (name, feed)
            for name in spellings
            if "in place" in name
            for feed in (draw.choice(FEEDS[1:]), "real")
        ]
        ways += [(name, "pairwise") for name in [draw.choice(spellings)] if may_be_pairwise]
        layouts = itertools.cycle(draw.sample(LAYOUTS, len(LAYOUTS)))
        for (spelling, feed), layout in zip(ways, layouts, strict=False):
            if draw.random() < share:
                layout = "as given" if source.startswith("error") else layout  # some are about the memory
                yield Call(op, source, spelling, feed, layout, (args, kwargs))
