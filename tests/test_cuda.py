"""Streams, devices and memory on a GPU."""

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from tests.oracle import assert_accurate, assert_same
from tests.test_schedules import PAIRWISE, PRODUCTS, max_plus_spellings

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _on_the_gpu():
    with torch.device("cuda"):
        yield


def test_cuda_tensors_run_generated_kernels():
    x = LazyTensor(torch.rand(100, 100))
    x.sum(1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        x.sum(1)
        torch.cuda.synchronize()
    assert "reduce" in [event.key for event in profile.key_averages()]
    assert x.explain().startswith("backend: triton, compiled")


def test_kernels_launch_on_the_current_stream():
    x = torch.zeros(1000)
    LazyTensor(x).sum()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
        assert LazyTensor(x).sum() == 1000


def test_a_call_can_be_captured_in_a_graph():
    x = torch.ones(3, 100_000)
    LazyTensor(x).sum(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total = LazyTensor(x).sum(1)
    x.fill_(2)
    graph.replay()
    assert total.tolist() == [200_000] * 3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_launch_on_the_tensors_device():
    for device in ("cuda:0", "cuda:1"):
        assert_same(LazyTensor(torch.ones(100, device=device)).sum(), torch.tensor(100.0, device=device))


def test_devices_must_match_except_for_single_numbers():
    x = LazyTensor(torch.ones(3))
    with pytest.raises(lazyops.DeviceError, match=r"\(3,\) on cuda:0 and \(3,\) on cpu"):
        x + torch.ones(3, device="cpu")
    assert (x * torch.tensor(2.0, device="cpu")).sum() == 6


def test_a_result_that_fits_the_card_but_not_what_is_left():
    total = torch.cuda.get_device_properties(0).total_memory
    with pytest.raises(lazyops.ResultTooLargeError, match="lazy=True"):
        LazyTensor(torch.ones(1, dtype=torch.uint8)).expand(total - 2**20).materialize()
    assert LazyTensor(torch.ones(3)).sum() == 3


def within_memory_bound(expression, *inputs):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = expression.materialize()
    extra = torch.cuda.max_memory_allocated() - before
    assert extra <= 4 * sum(tensor.nbytes for tensor in (*inputs, result)) + 64 * 2**20
    return result


def test_max_plus_at_full_size():
    a, b = torch.randn(1000, 3000), torch.randn(2000, 3000)
    expected = torch.cat([(rows[:, None] + b).amax(2) for rows in a.split(10)])
    for spelling in max_plus_spellings(a, b):
        assert_same(within_memory_bound(spelling, a, b).view(1000, 2000), expected)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("width", "columns"), [(3, 1), (3, 40), (40, 1)])
def test_a_large_kernel_sum(backend, width, columns):
    n = 50_000 if backend == "triton" else 10_000
    x, y, v = (
        torch.randn(n, 1, width) / width**0.5,
        torch.randn(n, width) / width**0.5,
        torch.rand(n, columns),
    )
    with lazyops.options(backend=backend):
        result = within_memory_bound(PAIRWISE["gaussian"](*map(LazyTensor, (x, y, v)), lazy=True), x, y, v)
    assert_accurate(
        result[-30:], PAIRWISE["gaussian"](x[-30:].double(), y.double(), v.double()), torch.float32
    )


def test_a_large_product_of_halves():
    a, b = torch.randn(300, 1, 40_000).half(), torch.randn(200, 40_000).half()
    result = within_memory_bound(PRODUCTS["l1"](LazyTensor(a), b, lazy=True), a, b)
    assert_accurate(result[-3:], PRODUCTS["l1"](a[-3:].double(), b.double()), torch.float16)
