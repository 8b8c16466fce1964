import itertools
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

import lazyops
from lazyops.kernels import Gaussian, Kernel, Streamed, _conveyor
from lazyops.solvers import Falkon
from tests.oracle import assert_accurate
from tests.solvers.test_kernels import doubles, lopsided

pytestmark = pytest.mark.usefixtures("any_backend")


def with_peak_bytes(call):
    """The result, and the most that torch had allocated for the call at any time."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return result, max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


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
    x1, x2, v = doubles((2000, 16), (4, 16), 4)
    _, peak = with_peak_bytes(lambda: Streamed(x1.nbytes // 2, "cpu").dmmv(Gaussian(), x1, x2, v))
    assert x1.nbytes / 20 < peak <= x1.nbytes / 2


def test_falkon_reads_a_memory_map_of_bytes_without_copying_it(tmp_path):
    x = np.random.default_rng(0).integers(0, 4, (3000, 400), dtype=np.uint8)
    np.save(tmp_path / "x.npy", x)
    mapped, y = np.load(tmp_path / "x.npy", mmap_mode="r"), x[:, 0].astype(float)
    model = Falkon(Gaussian(30.0), 1e-3, 1, random_state=0, mmv_ops=Streamed(2**19, "cpu"))
    with lazyops.options(backend="c"):
        predicted, peak = with_peak_bytes(lambda: model.fit(mapped, y).predict(mapped))
    assert peak < x.nbytes
    column = np.exp(-((x - model.centers_.numpy()) ** 2).sum(1) / 1800)
    np.testing.assert_allclose(predicted, column * (column @ y) / (column @ column + 3000 * 1e-3))


@pytest.mark.parametrize("pinned_whole_bytes", [0, 1000])
def test_blocks_pass_through_pinned_memory_in_order(pinned_whole_bytes, monkeypatch):
    """With streams that do everything at once, so that it runs without a GPU."""

    def pinned(shape, dtype):
        storages.append((tensor := torch.empty(shape, dtype=dtype)).untyped_storage())
        return tensor

    storages = []
    for name in ("current_stream", "Stream", "Event"):
        monkeypatch.setattr(torch.cuda, name, lambda *device: MagicMock())
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor.untyped_storage() in storages)
    monkeypatch.setattr(_conveyor, "_pinned", pinned)
    monkeypatch.setattr(_conveyor, "PINNED_WHOLE_BYTES", pinned_whole_bytes)
    sources, sums = (
        [torch.randn(2, 100).T, torch.randn(100, 1)],
        _conveyor.host_result(100, 2, torch.float32, True),
    )
    slots = [[each[:4].clone() for each in sources] for _ in range(_conveyor.SLOTS)]
    conveyor = _conveyor.CudaConveyor(sources, slots)
    for rows in (slice(start, start + 4) for start in range(0, 100, 4)):
        conveyor.finish_block(torch.add(*slots[conveyor.bring(rows)]), sums[rows])
    conveyor.drain()
    assert torch.equal(sums, sources[0] + sources[1])
    assert len(storages) == (3 if pinned_whole_bytes else 9)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "columns", "pinned"), [(28, 1, False), (3, 4, True)])
def test_a_gpu_stays_within_the_budget(width, columns, pinned, monkeypatch):
    monkeypatch.setattr(_conveyor, "PINNED_WHOLE_BYTES", 2**21)  # between the sizes of the two cases' vectors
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
