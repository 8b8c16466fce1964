"""Under `fuse`, a random program of views, copies, writes and hooks does all that it does in plain torch."""

import os

import pytest
import torch
from torch.testing import assert_close

import lazyops
from lazyops._frontends.fuse import loops, values
from tests.fuse.random_programs import Program, layout

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning"
)  # torch's own, as for the variance of one element

SEEDS = range(*map(int, os.environ.get("LAZYOPS_TEST_SEEDS", "0:200").split(":")))


def with_its_state(tensor):
    return tensor.detach(), tensor._version, tensor.detach().clone()


def if_unchanged(saved):
    """After a write that it does not count, torch's own gradient is wrong."""
    tensor, version, values = saved
    if tensor._version != version or not tensor.equal(values):
        raise RuntimeError("a saved tensor has changed")
    return tensor


def compare(program):
    plain, inner = program.function(), program.function()
    fused = lazyops.fuse(inner)
    for call in range(3):
        try:
            with torch.autograd.graph.saved_tensors_hooks(with_its_state, if_unchanged):
                expected, *plain_graph = program.observe(plain, plain.__globals__, call)
        except RuntimeError:  # torch refuses some views once their base has been written to
            return
        actual, *fused_graph = program.observe(fused, inner.__globals__, call)
        assert_close(actual.pop("values"), expected.pop("values"))
        assert actual == expected
        try:
            exact = program.gradients(*plain_graph, call)
        except RuntimeError:  # a saved tensor has been changed or freed, and fuse need not notice
            continue
        found = program.gradients(*fused_graph, call)
        assert_close(found, exact, equal_nan=True)
        if program.is_one_formula:
            layouts = [[x if x is None else layout(x) for xs in side for x in xs] for side in (found, exact)]
            assert layouts[0] == layouts[1]


@pytest.mark.parametrize("seed", SEEDS)
def test_matches_plain_torch(seed):
    program = Program(seed)
    print(program)
    with lazyops.options(backend="c" if seed % 25 == 0 else "torch"):
        compare(program)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_matches_plain_torch_where_most_values_count_as_pairwise(seed, monkeypatch):
    for name, value in {"SIZE_FLOOR": 0, "SIZE_RATIO": 0.5, "STAGE_RATIO": 0}.items():
        monkeypatch.setattr(values, name, value)
    program = Program(seed)
    print(program)
    with lazyops.options(backend="torch"):
        try:
            compare(program)
        except lazyops.UnsupportedOperationError as error:
            assert "pairwise" in str(error) or "too large to store" in str(error)
            pytest.skip("it needs the elements of a pairwise value")


# In 2216 the loop starts at a `.data`.
@pytest.mark.parametrize("seed", sorted({*SEEDS[::4], 2216}))
def test_matches_plain_torch_where_a_few_operations_count_as_a_loop(seed, monkeypatch):
    monkeypatch.setattr(loops, "MIN_OPERATIONS", 2 + seed % 3)
    program = Program(seed)
    # The gradients of what ran before the loop meet those of the rest outside any formula.
    monkeypatch.setattr(Program, "is_one_formula", False)
    print(program)
    with lazyops.options(backend="torch"):
        compare(program)
