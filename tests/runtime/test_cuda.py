"""Streams, devices and memory on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.runtime.cuda import cuda_driver
from tests.compiler.test_schedules import PAIRWISE, PRODUCTS, max_plus_spellings
from tests.oracle import assert_accurate, assert_same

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


def distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def gaussian(x, y):
    return (-distances(x, y)).exp().sum(1)


def lazy_gaussian(x, y):
    return (-LazyTensor(x)[:, None].sqdist(y)).exp().sum(1)


def gradients(function):
    def both(*inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.cat(torch.autograd.grad(function(*inputs).square().sum(), inputs))

    return both


CALLS = {
    "forward": (lazy_gaussian, gaussian),
    "backward": (gradients(lazy_gaussian), gradients(gaussian)),
    "fuse": (lazyops.fuse(gaussian), gaussian),
    "fuse-backward": (gradients(lazyops.fuse(gaussian)), gradients(gaussian)),
    "topk": (
        lambda x, y: LazyTensor(x)[:, None].sqdist(y).topk(5, 1, largest=False).values,
        lambda x, y: distances(x, y).topk(5, 1, largest=False).values,
    ),
}


@pytest.fixture(params=[(name, width) for name in CALLS for width in (3, 20)], ids=str)
def warm_call(request):
    """A function, its oracle, and inputs that it has been called with."""
    function, oracle = CALLS[request.param[0]]
    inputs = torch.randn(300, request.param[1]), torch.randn(20_000, request.param[1])
    function(*inputs)
    return function, lambda *tensors: oracle(*(tensor.double() for tensor in tensors)), inputs


def test_a_call_can_be_captured_in_a_graph(warm_call):
    function, oracle, inputs = warm_call
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function(*inputs)
    for _ in range(2):
        # Another call in between must not change what the graph reads or writes.
        function(*map(torch.randn_like, inputs))
        for tensor in inputs:
            tensor.normal_()
        graph.replay()
        assert_accurate(result, oracle(*inputs), torch.float32)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_repeated_call_does_not_wait_for_the_device(warm_call):
    function, _, inputs = warm_call
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            function(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_threads_repeat_a_call_on_streams_of_their_own(warm_call):
    function, oracle, inputs = warm_call
    cases = [[torch.randn_like(tensor) for tensor in inputs] for _ in range(4)]
    torch.cuda.synchronize()

    def work(case):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([function(*case) for _ in range(20)]).cpu()

    with ThreadPoolExecutor(len(cases)) as pool:
        for case, results in zip(cases, pool.map(work, cases), strict=True):
            assert_accurate(results.cuda(), oracle(*case).expand(results.shape), torch.float32)


def test_a_thread_whose_first_use_of_the_device_is_a_launch():
    x = torch.ones(3, 100_000)
    LazyTensor(x).sum(1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(LazyTensor(x).sum, 1).result().tolist() == [100_000] * 3
        assert pool.submit(cuda_driver.context_of(x.device.index).is_current).result()


def test_results_are_ordinary_tensors_or_those_of_inference_mode():
    x = LazyTensor(torch.ones(4, 1, 3))
    result = x.materialize()
    assert (result.stride(), result.is_inference()) == ((3, 3, 1), False)
    assert x[:0].materialize().shape == (0, 1, 3)
    with torch.inference_mode():
        assert x.materialize().is_inference()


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


def within_memory_bound(expression, *inputs, workspace=64 * 2**20):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = expression.materialize()
    extra = torch.cuda.max_memory_allocated() - before
    assert extra <= 4 * sum(tensor.nbytes for tensor in (*inputs, result)) + workspace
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
    formula = PAIRWISE["gaussian"](*map(LazyTensor, (x, y, v)), lazy=True)
    stores_weights = backend == "torch" and columns > 1
    with lazyops.options(backend=backend):
        result = within_memory_bound(formula, x, y, v, workspace=(512 if stores_weights else 64) * 2**20)
    assert_accurate(
        result[-30:], PAIRWISE["gaussian"](x[-30:].double(), y.double(), v.double()), torch.float32
    )


@pytest.mark.parametrize(("width", "k"), [(3, 10), (100, 16), (64, 300)])
def test_neighbours_in_strips_at_full_size(width, k):
    x, y = torch.randn(30_001, width), torch.randn(200_003, width)
    x[::1000] = y[:31] = y[5000:5031] = y[0] + 100  # ties, far from the centre
    found = LazyTensor(x)[:, None].sqdist(y).topk(k, 1, largest=False)
    exact = torch.cat([distances(rows.double(), y.double()) for rows in x[::250].split(4)])
    best, order = (each[:, :k] for each in exact.sort(stable=True))
    torch.testing.assert_close(exact.gather(1, found.indices[::250]), best, rtol=5e-7, atol=0)
    assert_same(found.indices[::1000, :10], order[::4, :10])


def test_a_large_product_of_halves():
    a, b = torch.randn(300, 1, 40_000).half(), torch.randn(200, 40_000).half()
    result = within_memory_bound(PRODUCTS["l1"](LazyTensor(a), b, lazy=True), a, b)
    assert_accurate(result[-3:], PRODUCTS["l1"](a[-3:].double(), b.double()), torch.float16)
