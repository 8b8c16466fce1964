import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lazyops
from lazyops.kernels import Gaussian, Kernel, Streamed
from lazyops.solvers import Falkon
from tests.oracle import assert_accurate
from tests.test_kernels import doubles, lopsided

pytestmark = pytest.mark.usefixtures("any_backend")


class Allocations(TorchDispatchMode):
    """The peak of the memory that torch's operations return, beside that of the given tensors."""

    def __init__(self, *given):
        super().__init__()
        self.alive, self.peak = {StorageWeakRef(each.untyped_storage()): 0 for each in given}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.alive = {storage: size for storage, size in self.alive.items() if not storage.expired()}
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                self.alive.setdefault(StorageWeakRef(each.untyped_storage()), each.untyped_storage().nbytes())
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize(("n", "m"), [(301, 5), (5, 301), (67, 71), (1, 1), (0, 4), (4, 0)])
@pytest.mark.parametrize("devices", [["cpu"], ["cpu"] * 3])
def test_products_in_blocks_are_those_of_the_dense_matrix(n, m, devices):
    columns = (2,) * (len(devices) > 1)
    x1, x2, v, w = doubles((n, 2), (m, 2), (m, *columns), (n, *columns))
    ops, kernel, dense = Streamed(40_000, devices), Kernel(lopsided), lopsided(x1[:, None], x2)
    torch.testing.assert_close(ops.mmv(kernel, x1, x2, v), dense @ v)
    torch.testing.assert_close(ops.dmmv(kernel, x1, x2, v), dense.T @ (dense @ v))
    torch.testing.assert_close(ops.dmmv(kernel, x1.numpy(), x2, v, w.numpy()), dense.T @ (dense @ v + w))


def test_a_kernel_that_runs_partly_in_torch_sees_every_block():
    def fn(x, y):
        return (x.sort(-1).values * y.sort(-1).values).sum(-1)

    x1, x2, v = doubles((200, 3), (5, 3), 5)
    assert_accurate(Streamed(20_000, "cpu").mmv(fn, x1, x2, v), fn(x1[:, None], x2) @ v, torch.float64)


def test_the_budget_holds_for_blocks_and_temporaries():
    x1, x2, v = doubles((6000, 16), (8, 16), 8)
    with Allocations(x1, x2, v) as allocations:
        Streamed(x1.nbytes // 4, "cpu").dmmv(Gaussian(), x1, x2, v)
    assert x1.nbytes / 40 < allocations.peak <= x1.nbytes / 4


@pytest.mark.parametrize("dtype", [np.float64, np.uint8])
def test_falkon_reads_a_memory_map_without_copying_it(dtype, tmp_path):
    x = np.random.default_rng(0).integers(0, 4, (6000, 100)).astype(dtype)
    np.save(tmp_path / "x.npy", x)
    mapped, y = np.load(tmp_path / "x.npy", mmap_mode="r"), x[:, 0].astype(float)
    settings = {"kernel": Gaussian(15.0), "n_centers": 3, "max_iter": 1, "random_state": 0}
    model = Falkon(**settings, mmv_ops=Streamed(2**22, "cpu"))
    with lazyops.options(backend="c"), torch.profiler.profile(profile_memory=True) as profile:
        predicted = model.set_params(mmv_ops__memory=2**17).fit(mapped, y).predict(mapped)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < x.size / 4
    np.testing.assert_allclose(predicted, Falkon(**settings).fit(x, y).predict(x))


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "columns", "pinned"), [(28, 1, False), (3, 4, True)])
def test_a_gpu_stays_within_the_budget(width, columns, pinned):
    x, centers, v, w = (
        torch.rand(shape) for shape in [(300_001, width), (3000, width), (3000, columns), (300_001, columns)]
    )
    x, kernel, budget = x.pin_memory() if pinned else x, Gaussian(torch.full((width,), 2.0)), 2**24
    for devices in (["cuda"], ["cuda", "cuda:0"]):  # two lanes on one GPU stand for two GPUs
        ops = Streamed(budget, devices)
        for method, operands in [
            ("mmv", (x, centers, v)),
            ("mmv", (centers, x, w)),
            ("dmmv", (x, centers, v, w)),
        ]:
            with lazyops.options(backend="triton"):
                expected = getattr(kernel, method)(*(each.cuda().double() for each in operands)).cpu()
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                assert_accurate(getattr(ops, method)(kernel, *operands), expected, torch.float32)
            assert torch.cuda.max_memory_allocated() - before <= budget * len(devices)


def test_what_it_cannot_do_is_named():
    x, ops = torch.ones(4, 3), Streamed(devices="cpu")
    with pytest.raises(ValueError, match=r"50 bytes is too little for points of shapes \(4, 3\)"):
        Streamed(50, "cpu").mmv(Gaussian(), x, x, x)
    with pytest.raises(TypeError, match="memory, in bytes, must be a number"):
        Streamed("1GB")
    with pytest.raises(ValueError, match=r"cannot use devices \['cuda:99'\]"):
        Streamed(devices=["cuda:99"]).mmv(Gaussian(), x, x, x)
    with pytest.raises(ValueError, match="no batch axes"):
        ops.mmv(Gaussian(), x[None], x, x)
    for kernel, v in [
        (Gaussian(torch.ones(3, requires_grad=True)), x),
        (Gaussian(), x.clone().requires_grad_()),
    ]:
        with pytest.raises(NotImplementedError, match="no gradient"):
            ops.mmv(kernel, x, x, v)
        with torch.no_grad():
            assert (ops.mmv(kernel, x, x, v) == 4).all()
