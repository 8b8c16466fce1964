import ast
import gc
import math
import re
import sys
import weakref

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen.runtime import backends, memory, stages
from tests.processes import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_a_gaussian_sum_over_400_million_pairs_stays_small_on_the_cpu():
    script = """
        import re, torch, lazyops

        def kibibytes(field):
            return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

        x, y, v = torch.randn(20_000, 1, 3), torch.randn(20_000, 3), torch.rand(20_000)
        before = kibibytes("VmRSS")
        result = (-lazyops.LazyTensor(x).sqdist(y)).exp() @ v
        print(kibibytes("VmHWM") - before)
        exact = (-((x[-20:].double() - y) ** 2).sum(-1)).exp() @ v.double()
        torch.testing.assert_close(result[-20:], exact.float(), rtol=1e-5, atol=0)
    """
    assert int(run_python(script, OMP_NUM_THREADS="1")) < 300 * 1024


def planned_temporaries(expression):
    """The shapes that `explain()` lists, none of which is allocated here."""
    listed = expression.explain().split("temporaries:")[1]
    return [ast.literal_eval(shape) for shape in re.findall(r"\(.*\)", listed)]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float16])
def test_a_scan_of_an_input_is_stored_even_if_it_is_wider(dtype):
    x = LazyTensor(torch.empty(10**7, dtype=dtype))
    for scan in (x.cumsum(0, lazy=True)[1:], x.cumsum(0, reverse=True, lazy=True)):
        assert "slow" not in scan.max(lazy=True).explain()
    assert "slow" not in lazyops.arange(10**7).cumsum(0, lazy=True)[1:].max(lazy=True).explain()


def test_temporaries_that_are_only_quicker_share_one_allowance():
    x = LazyTensor(torch.empty(2**23))
    total = sum((x**k).cumsum(0, lazy=True) for k in range(1, 21)).max(lazy=True)
    assert "slow" not in total.explain()
    assert 0 < sum(math.prod(shape) >= 2**23 for shape in planned_temporaries(total)) <= 3


@pytest.mark.parametrize("backend", ["torch", "triton", "c"])
def test_no_temporary_is_pairwise(backend):
    x, v = LazyTensor(torch.empty(100_000, 64)), torch.empty(100_000, 20)
    weights = (-x[:, None].sqdist(x)).exp()
    normalised = weights / weights.sum(1, keepdim=True, lazy=True)
    for result in (normalised.matmul(v, lazy=True), weights.cumsum(1, lazy=True).argmax(1, lazy=True)):
        with lazyops.options(backend=backend):
            assert all(math.prod(shape) < 2 * 10**7 for shape in planned_temporaries(result))


def scans(x, **lazy):
    """Both passes have temporaries as large as x."""
    return (x.cumsum(0, **lazy).flip(0) * x).cumsum(0, **lazy).flip(0) * x


class Allocator:
    """Fails as torch's does, after so many allocations."""

    def __init__(self, kind, monkeypatch):
        self.left, self.given, allocator = math.inf, [], kind.allocator

        def empty(backend, buffer):
            self.left -= 1
            if self.left < 0:
                torch.empty(2**60, dtype=torch.uint8)
            tensor = allocator(backend, buffer)()
            self.given.append(weakref.ref(tensor))
            return tensor

        monkeypatch.setattr(kind, "allocator", lambda *both: lambda: empty(*both))


@pytest.fixture
def no_collector():
    """Memory must come back at once, and not when a cycle happens to be found."""
    gc.disable()
    yield
    gc.enable()


def test_each_allocation_of_both_passes_may_fail(target, monkeypatch, empty_cache, no_collector):
    monkeypatch.setattr(stages, "MAX_POOLED_BYTES", 0)
    allocator = Allocator(type(backends.backend_for(target[0], torch.device(target[1]))), monkeypatch)
    x = torch.randint(3, (60,)).double().requires_grad_()
    loss, messages = scans(LazyTensor(x), lazy=True).sum(), []
    exact = scans(x).sum()
    passes = [
        (lambda: scans(LazyTensor(x), lazy=True).sum(), exact),
        (lambda: torch.autograd.grad(loss, x, retain_graph=True)[0], torch.autograd.grad(exact, x)[0]),
    ]
    for call, expected in passes:
        allocator.left, allocator.given = math.inf, []
        call()
        count = len(allocator.given)
        for allowed in range(count):
            allocator.left, allocator.given = allowed, []
            with pytest.raises(lazyops.ResultTooLargeError) as caught:
                call()
            assert [reference() for reference in allocator.given] == [None] * allowed
            messages.append(str(caught.value))
        assert "lazy=True" in messages[-count] and "temporaries" in messages[-1]
        allocator.left = math.inf
        assert torch.equal(call(), expected)
    lazyops.cache_clear()


def test_other_errors_of_a_launch_are_not_taken_for_a_lack_of_memory(monkeypatch, empty_cache):
    def launch(tensors, scalars):
        raise RuntimeError("something else")

    monkeypatch.setattr(backends.BlockedTorch, "bind", lambda *arguments: launch)
    with lazyops.options(backend="torch"), pytest.raises(RuntimeError, match=r"^something else$"):
        LazyTensor(torch.ones(5)).sum()
    lazyops.cache_clear()


def test_temporaries_count_against_what_a_container_has_left(monkeypatch, empty_cache, tmp_path):
    def in_use(size):
        (tmp_path / "memory.stat").write_text(f"anon {size}\nfile {2**30}\n")

    (tmp_path / "memory.max").write_text(f"{2**30}\n")
    (tmp_path / "meminfo").write_text(f"MemAvailable: {2**30} kB\nSwapFree: 0 kB\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [(tmp_path / "memory.max", "anon")])
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(memory, "CHECKED_FROM_BYTES", 1000)
    x = torch.randint(3, (1000,))
    in_use(2**30 - x.nbytes // 2)
    with pytest.raises(lazyops.ResultTooLargeError, match=r"needs 8 bytes and temporaries of .* KiB"):
        scans(LazyTensor(x), lazy=True).sum()
    in_use(2**29)
    assert scans(LazyTensor(x), lazy=True).sum() == scans(x).sum()
    lazyops.cache_clear()


# Each defines `in_use()` and `limit(room)`, which allows so many more bytes, or any number for None.
LIMITING = {
    "cpu": """
        import re, resource
        usual = resource.getrlimit(resource.RLIMIT_AS)

        def in_use():
            return 1024 * int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1])

        def limit(room):
            resource.setrlimit(resource.RLIMIT_AS, (in_use() + room, usual[1]) if room else usual)
    """,
    "cuda": """
        from torch import cuda
        in_use = cuda.memory_allocated

        def limit(room):
            cuda.empty_cache()
            capacity = cuda.mem_get_info()[1]
            cuda.set_per_process_memory_fraction((cuda.memory_reserved() + room) / capacity if room else 1.0)
    """,
}


@pytest.mark.skipif(sys.platform != "linux", reason="limits Linux's address space")
@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "c"), *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ("triton", "torch"))],
)
def test_a_device_is_usable_after_it_has_run_out_of_memory(device, backend):
    """In a new process, whose allocator has no gaps that earlier tests have left."""
    script = f"""{LIMITING[device]}
        import gc, torch, lazyops
        gc.disable()
        torch.autograd.set_multithreading_enabled(False)  # a GPU's thread frees its gradients late
        n = {2**24 if device == "cuda" else 2**21}
        x = torch.ones(n, dtype=torch.float64, device="{device}", requires_grad=True)
        twice = lambda: lazyops.LazyTensor(x).cumsum(0, lazy=True).flip(0).cumsum(0)
        total, ones = twice(), torch.ones_like(x)
        gradient = lambda: torch.autograd.grad(total, x, ones, retain_graph=True)[0]
        for call, position in ((twice, -1), (gradient, 0)):
            call()
            for share, cause in ((0.5, "lazy=True"), (1.5, "temporaries")):
                before = in_use()
                limit(int(share * x.nbytes))
                try:
                    call()
                except lazyops.ResultTooLargeError as error:
                    print(cause in str(error), in_use() - before < x.nbytes / 4)
                limit(None)
                assert call()[position] == n * (n + 1) // 2
    """
    # With a fixed threshold, what is freed goes back to the system.
    output = run_python(script, OMP_NUM_THREADS="1", MALLOC_MMAP_THRESHOLD_="65536", LAZYOPS_BACKEND=backend)
    assert output.split() == ["True"] * 8
