import pickle
import random

import numpy as np
import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._errors import DTypeError, ShapeError
from lazyops.linalg import bmm, matmul
from tests.oracle import assert_accurate, assert_same


def goes_to_torch(a, b):
    return matmul.explain(a, b).startswith("runs in torch.matmul")


def random_layout(rng, shape, requires_grad=False):
    """Dense in some order of its axes, and then maybe with gaps, repeats or overlaps."""
    order = list(range(len(shape)))
    if rng.random() < 0.4:
        rng.shuffle(order)
    strides, reach = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = rng.choice([reach] * 9 + [2 * reach, 0, 1])
        reach = max(reach, strides[axis] * shape[axis])
    memory = torch.randn(
        1 + sum(n * s for n, s in zip(shape, strides, strict=True)), requires_grad=requires_grad
    )
    return memory, memory.as_strided(shape, strides)


def random_operands(seed):
    rng = random.Random(seed)
    batch, (rows, inner, columns) = [rng.randint(2, 3) for _ in range(2)], rng.sample(range(8, 13), 3)
    operands = []
    for matrix in ((rows, inner), (inner, columns)):
        rank = rng.randint(1, 4)
        own = [rng.choice([size, size, 1]) for size in batch[4 - rank :]]
        operands.append(random_layout(rng, (*own, *matrix) if rank > 1 else (inner,), rng.random() < 0.4))
    return zip(*operands, strict=True)


@pytest.mark.parametrize("seed", range(12))
def test_random_layouts_and_their_gradients(target, seed):
    memories, (a, b) = random_operands(seed)
    wide = [memory.detach().double().requires_grad_() for memory in memories]
    exact = torch.matmul(*(m.as_strided(x.shape, x.stride()) for m, x in zip(wide, (a, b), strict=True)))
    result = matmul(a, b)
    assert_accurate(result, exact, torch.float32, scale=a.abs() @ b.abs())
    assert result.requires_grad == (a.requires_grad or b.requires_grad)
    if result.requires_grad:
        result.square().sum().backward()
        exact.square().sum().backward()
    for memory, reference in zip(memories, wide, strict=True):
        if memory.requires_grad:
            assert_accurate(memory.grad, reference.grad, torch.float32)


def test_what_goes_to_torch_is_not_copied_there():
    cases = [tuple(random_operands(seed))[1] for seed in range(400)]
    cases = [(a, b) for a, b in cases if goes_to_torch(a, b)]
    assert len(cases) > 100
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for a, b in cases:
            # torch transposes this product, and makes that result contiguous.
            if not (b.ndim > 2 and a.requires_grad and a.shape[:-2] in ((), (1,))):
                matmul(a, b)
    assert "aten::clone" not in {event.name for event in profile.events()}


def empty(*shape, **keywords):
    return torch.empty(shape, **keywords)


IN_TORCH = {
    "matrices": lambda: (empty(5, 6), empty(6, 7)),
    "transposed": lambda: (empty(6, 5).T, empty(7, 6).T),
    "a block": lambda: (empty(9, 9)[:5, :6], empty(6, 7)),
    "a vector with a step": lambda: (empty(5, 6), empty(12)[::2]),
    "a layer": lambda: (empty(2, 3, 5, 6), torch.nn.Parameter(empty(7, 6)).T),
    "batches": lambda: (empty(2, 3, 5, 6), empty(2, 3, 7, 6).mT),
    "an expanded batch": lambda: (empty(5, 6).expand(3, 5, 6), empty(3, 6, 7)),
    "arrays": lambda: (np.ones((5, 6)), np.ones((6, 7))),
    "leaves": lambda: (LazyTensor(empty(5, 6)), empty(6, 7)),
}
IN_KERNELS = {
    "do not suit BLAS": lambda: (empty(10).unfold(0, 6, 1), empty(6, 7)),
    "second operand, whose strides": lambda: (empty(5, 6), empty(6, 14)[:, ::2]),
    "single stride": lambda: (empty(2, 1, 5, 6), empty(1, 3, 6, 7)),
    "second operand, to give": lambda: (empty(5, 6, requires_grad=True), empty(3, 6, 7)),
    "store a gradient": lambda: (empty(1, 1, 5, 6, requires_grad=True), empty(2, 3, 6, 7)),
    "dense halves": lambda: (empty(5, 6).bfloat16().expand(3, 5, 6), empty(3, 6, 7).bfloat16()),
    "is a formula": lambda: (LazyTensor(empty(5, 6)).exp(), empty(6, 7)),
}


@pytest.mark.parametrize("name", IN_TORCH)
def test_ordinary_operands_go_to_torch(programs, name):
    operands = IN_TORCH[name]()
    assert goes_to_torch(*operands) and "torch.matmul" in matmul.source(*operands)
    assert type(matmul(*operands)) is torch.Tensor and not programs


@pytest.mark.parametrize("reason", IN_KERNELS)
def test_other_operands_go_to_the_kernels(programs, reason):
    operands = IN_KERNELS[reason]()
    assert reason in matmul.explain(*operands).splitlines()[0] and "@triton.jit" in matmul.source(*operands)
    assert type(matmul(*operands)) is torch.Tensor and len(programs) == 1


def test_huge_windows_are_read_in_place(programs):
    a, b = (empty(10**6).as_strided(shape, (1, 1, 1)) for shape in ((1000, 100, 10**5), (1000, 10**5, 1)))
    for product in (bmm, matmul, lazyops.fuse(torch.bmm), lazyops.fuse(lambda a, b: bmm(a, b))):
        assert product(a, b).shape == (1000, 100, 1)
    assert [program.kernels[0].name for program in programs] == ["windows"] * 4


@pytest.fixture
def reduced_precision():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def test_the_switch_of_torch_costs_no_accuracy(target, reduced_precision):
    a, b = torch.randn(20, 64), torch.randn(64, 20)
    assert "set to multiply float32 in" in matmul.explain(a, b)
    assert_accurate(matmul(a, b), a.double() @ b.double(), torch.float32)
    assert goes_to_torch(a.double(), b.double())
    with lazyops.options(precision="fast"):
        assert goes_to_torch(a, b)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("shapes", [[(0, 4), (4, 6)], [(3, 0), (0, 6)], [(0, 3, 4), (4, 6)], [(0,), (0,)]])
def test_empty_operands(target, shapes, step):
    a, b = torch.ones(shapes[0]), torch.ones(shapes[1])[..., ::step]
    assert_same(matmul(a, b), a @ b)


@pytest.mark.parametrize("step", [1, 2])
def test_integers(target, step):
    a, b = torch.randint(-9, 9, (2, 3, 4), dtype=torch.int32), torch.randint(9, (2, 4, 6), dtype=torch.int32)
    assert_same(bmm(a, b[..., ::step]).cpu(), a.cpu() @ b[..., ::step].cpu())


@pytest.mark.parametrize("step", [1, 2])
def test_autocast(target, step):
    a, b = torch.randn(3, 4), torch.randn(4, 6).bfloat16()[:, ::step]
    with torch.autocast(target[1], torch.bfloat16):
        assert_accurate(matmul(a, b), a.bfloat16().double() @ b.double(), torch.bfloat16)
        assert "autocast would convert" in matmul.explain(a.expand(2, 3, 4), b)
        with pytest.raises(DTypeError):
            matmul(a.double(), b)


def test_arrays_with_any_strides():
    a, b = np.arange(12.0).reshape(3, 4), np.arange(8.0).reshape(4, 2)
    for left in (a, a[::-1], a[:, ::-1]):
        assert_same(matmul(left, b), torch.from_numpy(left @ b))


def test_a_lazy_product_joins_a_formula():
    a, b = torch.randn(2, 3, 4), torch.randn(2, 4, 5)
    product = bmm(a, b, lazy=True)
    assert isinstance(product, LazyTensor)
    assert_accurate(product.amax(2), (a.double() @ b.double()).amax(2), torch.float32)


def test_inside_a_fused_function_it_is_one_formula(programs):
    @lazyops.fuse
    def smoothed(x, v):
        return lazyops.linalg.matmul(lazyops.linalg.matmul(x, x.T).exp(), v[::2])

    assert smoothed(empty(10**5, 3), empty(2 * 10**5)).shape == (10**5,)
    assert len(programs) == 1 and "pairwise" in [kernel.name for kernel in programs[0].kernels]


def test_complex_operands():
    a, b = torch.randn(3, 4, dtype=torch.complex64), torch.randn(4, 6, dtype=torch.complex64)
    assert_same(matmul(a, b), a @ b)
    assert_same(matmul(a.numpy(), b), a @ b)
    assert "generated kernels" in matmul.explain(a, b[:, ::2])
    torch.testing.assert_close(matmul(a, b[:, ::2]), a @ b[:, ::2])
    with pytest.raises(ShapeError, match=r"\(3, 4\) and \(3, 4\)"):
        matmul(a, a)


def test_sparse_and_meta_tensors_go_to_torch():
    a, b = torch.eye(3), torch.randn(3, 4)
    assert_same(matmul(a.to_sparse(), b), b)
    assert matmul(a.to("meta"), b.to("meta")[:, ::2]).shape == (3, 2)


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (matmul, [(3, 4), (5, 6)]),
        (matmul, [(), (5,)]),
        (matmul, [(2, 3, 4), (3, 4, 5)]),
        (bmm, [(3, 4), (4, 5)]),
        (bmm, [(1, 3, 4), (2, 4, 5)]),
        (bmm, [(2, 3, 4), (2, 5, 6)]),
    ],
)
def test_wrong_shapes(product, shapes):
    a, b = map(torch.ones, shapes)
    for call in (product, product.explain, lambda a, b: product(a, b, lazy=True), lazyops.fuse(product)):
        with pytest.raises(ShapeError) as error:
            call(a, b)
        assert f"{shapes[0]} and {shapes[1]}" in str(error.value)


def test_wrong_types():
    a = torch.ones(3, 3)
    for operands in ((a, a.double()), (a.bool(), a.bool()), (a, a.cfloat())):
        with pytest.raises(DTypeError, match=r"\(3, 3\)"):
            matmul(*operands)
    with pytest.raises(TypeError, match="not list"):
        matmul(a, [1.0, 2.0, 3.0])


def test_under_transforms():
    a, b = torch.randn(2, 3, 8).double(), torch.randn(4, 5).double()
    ours, torchs = (
        torch.vmap(torch.func.grad(lambda x, f=f: f(x[:, ::2], b).sin().sum()))(a)
        for f in (matmul, torch.matmul)
    )
    assert_accurate(ours, torchs, torch.float64)


def test_it_behaves_like_a_function():
    assert pickle.loads(pickle.dumps(bmm)) is bmm and bmm.__name__ == "bmm"
