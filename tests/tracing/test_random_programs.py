"""A random program of views, copies, writes and custom operators gives the same when it is traced."""

import os
import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import lazyops
from lazyops._capture import regions
from tests.fuse.random_programs import Program, addresses

pytestmark = [pytest.mark.usefixtures("any_backend"), pytest.mark.filterwarnings("ignore")]

SEEDS = range(*map(int, os.environ.get("LAZYOPS_TEST_SEEDS", "0:80").split(":")))
# No tracer takes these, with or without lazyops.
UNTRACEABLE = r"hook|seen|kept|numpy|doubled|scripted|\.data\b" + "|detach|tolist" * (
    torch.__version__ >= "2.16"
)


def observed(program, function):
    leaves, arguments = program.arguments(1)
    results = list(function(*arguments))
    tensors = [*results, *arguments]
    sharing = [[not addresses(a).isdisjoint(addresses(b)) for b in tensors] for a in tensors]
    values = [tensor.detach().clone() for tensor in tensors]
    outputs, wanted = ([x for x in each if x.requires_grad] for each in (results, leaves))
    torch.manual_seed(0)
    seeds = [torch.randn(x.shape, dtype=x.dtype) for x in outputs]
    gradients = torch.autograd.grad(outputs, wanted, seeds, materialize_grads=True) if outputs else ()
    return values, sharing, [x.requires_grad for x in results], gradients


@pytest.mark.parametrize("seed", SEEDS)
def test_matches_plain_torch(seed, monkeypatch):
    program = next(
        x for x in map(Program, range(100 * seed, 100 * seed + 100)) if not re.search(UNTRACEABLE, str(x))
    )
    print(program)
    try:
        expected = observed(program, program.function())
    except RuntimeError:  # torch refuses a gradient through what has been written to
        return
    if seed % 2:  # so that small values take the ways of pairs
        monkeypatch.setattr(regions, "SIZE_RATIO", 1)
    fused = lazyops.fuse(program.function())
    graph = make_fx(lambda x, y, z: fused(x, y, z))(*program.arguments(0)[1])
    assert_close(observed(program, graph), expected, equal_nan=True)
