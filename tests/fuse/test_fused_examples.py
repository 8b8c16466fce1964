import math

import pytest
import torch

import lazyops
from tests.fuse.fused_examples import SHAPES, inputs_of, kmeans_step, sinkhorn

EXAMPLES = pytest.mark.parametrize("example", SHAPES, ids=lambda example: example.__name__)


def both_passes(function, inputs):
    results = function(*inputs)
    results = tuple(results) if isinstance(results, tuple) else (results,)
    loss = sum(result.sin().sum() for result in results if result.requires_grad)
    return results, torch.autograd.grad(loss, inputs, materialize_grads=True)


@EXAMPLES
def test_both_passes_match_the_plain_function(target, example):
    inputs = inputs_of(example, 40 if target == ("triton", "cpu") else 300, torch.float64)
    torch.testing.assert_close(both_passes(lazyops.fuse(example), inputs), both_passes(example, inputs))


@EXAMPLES
def test_no_pairwise_buffer_is_planned(programs, example):
    both_passes(lazyops.fuse(example), inputs_of(example, 100_000))
    buffers = [buffer for program in programs for buffer in (*program.outputs, *program.temporaries())]
    assert max(math.prod(buffer.shape) for buffer in buffers) <= 16 * 2**20


@pytest.mark.gpu
@EXAMPLES
def test_memory_at_100_000_points(example):
    with torch.device("cuda"):
        inputs = inputs_of(example, 100_000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results, gradients = both_passes(lazyops.fuse(example), inputs)
    data = sum(tensor.nbytes for tensor in (*inputs, *results, *gradients))
    assert torch.cuda.max_memory_allocated() - before <= 4 * data + 64 * 2**20
    assert all(tensor.isfinite().all() for tensor in (*results, *gradients))


def test_the_labels_and_distances_of_k_means_take_one_pass(programs):
    both_passes(lazyops.fuse(kmeans_step), inputs_of(kmeans_step, 100_000))
    assert [kernel.name for program in programs for kernel in program.kernels].count("pairwise") == 1


def test_more_iterations_compile_nothing(empty_cache):
    inputs = inputs_of(sinkhorn, 200)
    both_passes(lambda x, y: lazyops.fuse(sinkhorn)(x, y, 0.5, 6), inputs)
    before = lazyops.cache_info().compiles
    both_passes(lambda x, y: lazyops.fuse(sinkhorn)(x, y, 0.3, 11), inputs)
    assert lazyops.cache_info().compiles == before
