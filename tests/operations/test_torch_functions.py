"""torch's own functions on LazyTensors. Fused functions share these spellings."""

import re
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import linalg

import lazyops
from lazyops import LazyTensor
from lazyops._frontends import torch_functions
from lazyops._frontends.torch_functions import binning, complexes, draws, overwrites, selections
from tests.oracle import assert_accurate, assert_same, evaluated

pytestmark = pytest.mark.usefixtures("any_backend")


def labels(*values):
    return torch.tensor(values)


def mask():
    """Its second row hides everything, and its first all that a causal query could see."""
    return torch.tensor([[0, 1, 1], [0, 0, 0], [1, 0, 1]], dtype=torch.bool)


attend = F.scaled_dot_product_attention

# Each call takes two matrices of shape (3, 4), and names its arguments where torch lets it.
LAZY = {
    "torch.where": [lambda x, y: torch.where(condition=x > 0, input=x, other=y)],
    "cat": [lambda x, y: torch.cat(tensors=[x, y], dim=1)],
    "concat": [lambda x, y: torch.concat((x, y))],
    "concatenate": [lambda x, y: torch.concatenate([x, y], axis=-1)],
    "stack": [lambda x, y: torch.stack([x, y], axis=2)],
    "split": [lambda x, y: torch.split(x, 3, dim=1), lambda x, y: torch.split(x, [1, 0, 2])],
    "chunk": [lambda x, y: torch.chunk(input=x, chunks=3, axis=1)],
    "tile": [lambda x, y: torch.tile(x, dims=(2,)), lambda x, y: torch.tile(x, (2, 1, 2))],
    "repeat_interleave": [
        lambda x, y: torch.repeat_interleave(x, repeats=2, dim=0, output_size=6),
        lambda x, y: torch.repeat_interleave(x, 3),
    ],
    "roll": [lambda x, y: torch.roll(x, shifts=(1, -5), dims=(0, 1)), lambda x, y: torch.roll(x, 5)],
    "diag": [lambda x, y: torch.diag(x, diagonal=1), lambda x, y: torch.diag(x[0], -2)],
    "diag_embed": [
        lambda x, y: torch.diag_embed(x),
        lambda x, y: torch.diag_embed(x, offset=1, dim1=2, dim2=0),
    ],
    "broadcast_tensors": [lambda x, y: torch.broadcast_tensors(x[:, None], y[0, 0], y)],
    "meshgrid": [
        lambda x, y: torch.meshgrid(x[0], y[:, 0], y[0, :2], indexing="xy"),
        lambda x, y: torch.meshgrid([x[0], y[0, 0]], indexing="ij"),
    ],
    "ravel": [lambda x, y: torch.ravel(x.T)],
    "rsub": [lambda x, y: torch.rsub(x, other=y, alpha=2)],
    "addcmul": [lambda x, y: torch.addcmul(x, tensor1=y, tensor2=x[0], value=0.3)],
    "addcdiv": [lambda x, y: torch.addcdiv(x, tensor1=y, tensor2=x + 9, value=-2)],
    "lerp": [lambda x, y: torch.lerp(x, end=y, weight=0.8), lambda x, y: torch.lerp(x, y, x[0])],
    "fmax": [lambda x, y: torch.fmax(x, other=y)],
    "fmin": [lambda x, y: torch.fmin(x, other=y)],
    "isclose": [lambda x, y: torch.isclose(x, other=y, rtol=0.5, atol=0.25, equal_nan=True)],
    "isposinf": [lambda x, y: torch.isposinf(x / (y > 0))],
    "isneginf": [lambda x, y: torch.isneginf(x / (y > 0))],
    "sinc": [lambda x, y: torch.sinc(x), lambda x, y: torch.special.sinc(y)],
    "logit": [lambda x, y: torch.logit(x, eps=0.25), lambda x, y: torch.special.logit(x / 8 + 0.5)],
    "cdist": [lambda x, y, p=p: torch.cdist(x1=x, x2=y[None], p=p) for p in (2, 1, 0.5, 3)],
    "outer": [lambda x, y: torch.outer(x[0], vec2=y[:, 0])],
    "ger": [lambda x, y: torch.ger(x[0], y[0])],
    "nn.softmax": [lambda x, y: F.softmax(x, dim=0)],
    "nn.softmin": [lambda x, y: F.softmin(x, dim=1)],
    "nn.log_softmax": [lambda x, y: F.log_softmax(x, -1, dtype=x.dtype)],
    "nn.softplus": [lambda x, y: F.softplus(x, beta=2, threshold=1), lambda x, y: F.softplus(x * 900)],
    "nn.log_sigmoid": [lambda x, y: F.logsigmoid(x)],
    "nn.silu": [lambda x, y: F.silu(x)],
    "nn.gelu": [lambda x, y: F.gelu(x), lambda x, y: F.gelu(x, approximate="tanh")],
    "nn.elu": [lambda x, y: F.elu(x, alpha=0.5)],
    "nn.leaky_relu": [lambda x, y: F.leaky_relu(x, negative_slope=0.2)],
    "nn.pad": [lambda x, y: F.pad(x, (1, 0, 0, 2)), lambda x, y: F.pad(x, pad=(-1, 2), value=0.5)],
    "nn.embedding": [
        lambda x, y: F.embedding(labels(2, 0, 2), x),
        lambda x, y: F.embedding(labels(1, 2), x, -1),
    ],
    "nn.dropout": [lambda x, y: F.dropout(x, p=0.3, training=False)],
    "nn.normalize": [lambda x, y: F.normalize(x), lambda x, y: F.normalize(x, p=1, dim=0, eps=2.1)],
    "nn.one_hot": [
        lambda x, y: F.one_hot((x > 0).long(), num_classes=3),
        lambda x, y: F.one_hot((x > 0).long()),
    ],
    "max": [lambda x, y: torch.max(x, other=y)],
    "min": [lambda x, y: torch.min(x, y)],
    "nn.mse_loss": [lambda x, y: F.mse_loss(x, y, reduction="none")],
    "nn.l1_loss": [lambda x, y: F.l1_loss(x, y, reduction="none")],
    "methods": [
        lambda x, y: torch.squeeze(torch.unsqueeze(x, axis=1), axis=1),
        lambda x, y: torch.swapaxes(x, axis0=0, axis1=1),
        lambda x, y: torch.broadcast_to(torch.reshape(x, shape=(2, 6)), size=(2, 2, 6)),
        lambda x, y: torch.unbind(torch.flip(x, dims=[0]), dim=1),
        lambda x, y: torch.narrow(x, 1, torch.tensor(1, device="cpu"), 2),
        lambda x, y: torch.softmax(input=x, dim=1),
    ],
}
REAL = {
    "max": [lambda x, y: torch.max(x), lambda x, y: torch.max(x, dim=1, keepdim=True)],
    "min": [lambda x, y: torch.min(input=x), lambda x, y: torch.min(x, axis=0)],
    "kthvalue": [lambda x, y: torch.kthvalue(x + torch.arange(4) / 64, k=2, axis=1, keepdims=True)],
    "nansum": [lambda x, y: torch.nansum(x, dim=1, keepdim=True)],
    "count_nonzero": [lambda x, y: torch.count_nonzero(x, dim=0), lambda x, y: torch.count_nonzero(x)],
    "var_mean": [
        lambda x, y: torch.var_mean(x, axis=1, keepdims=True),
        lambda x, y: torch.var_mean(x, False),
    ],
    "std_mean": [lambda x, y: torch.std_mean(x, dim=0, correction=0)],
    "norm": [lambda x, y: torch.norm(x), lambda x, y: torch.norm(x, p=inf, dim=1, keepdim=True)],
    "linalg_norm": [lambda x, y: linalg.norm(x, "fro"), lambda x, y: linalg.norm(x, ord=1, axis=1)],
    "linalg_vector_norm": [lambda x, y: linalg.vector_norm(x, ord=3, dim=(0, 1), keepdim=True)],
    "dist": [lambda x, y: torch.dist(x, other=y[0], p=1)],
    "trace": [lambda x, y: torch.trace(x)],
    "einsum": [
        lambda x, y: torch.einsum("ik, jk, j -> i", x, y, y[:, 0]),
        lambda x, y: torch.einsum("...j,Bj", [x[None], y]),
        lambda x, y: torch.einsum("ii,ij->j", x[:, :3], y[:1]),
    ],
    "mm": [lambda x, y: torch.mm(x, mat2=y.T)],
    "bmm": [lambda x, y: torch.bmm(x[:, None], mat2=y[..., None])],
    "mv": [lambda x, y: torch.mv(x, vec=y[0])],
    "dot": [lambda x, y: torch.dot(x[0], tensor=y[0])],
    "addmm": [lambda x, y: torch.addmm(x[:, 0], mat1=x, mat2=y.T, beta=0.5, alpha=2)],
    "baddbmm": [lambda x, y: torch.baddbmm(x[0], batch2=y[:, None], batch1=x[..., None])],
    "addmv": [
        lambda x, y: torch.addmv(x[:, 0] * nan, mat=x, vec=y[0], beta=0).detach(),
        lambda x, y: torch.addmv(x[:, 0], y, y[0], beta=0),
    ],
    "inner": [lambda x, y: torch.inner(x, other=y[None, :2])],
    "linalg_vecdot": [lambda x, y: linalg.vecdot(x=x, y=y[:, :1], dim=0)],
    "__matmul__": [lambda x, y: torch.Tensor.__matmul__(evaluated(x), y.T)],
    "__rmatmul__": [lambda x, y: torch.Tensor.__rmatmul__(evaluated(x), y.T)],
    "cosine_similarity": [
        lambda x, y: F.cosine_similarity(x1=x[:, None], x2=y, dim=2),
        lambda x, y: F.cosine_similarity(x, y[0], 0, eps=0.01),
    ],
    "pairwise_distance": [lambda x, y: F.pairwise_distance(x, y, p=3, eps=0.1, keepdim=True)],
    "nn.linear": [lambda x, y: F.linear(x, weight=y, bias=y[:, 0]), lambda x, y: F.linear(x, y[0])],
    "nn.scaled_dot_product_attention": [
        lambda x, y: attend(query=x, key=y[:2], value=y[1:], is_causal=True, scale=0.3),
        lambda x, y: attend(x, y, y, attn_mask=mask()),
        lambda x, y: attend(x.T.reshape(4, 3, 1), y.reshape(2, 6, 1), y.reshape(1, 6, 2), enable_gqa=True),
        lambda x, y: attend(x, y, y, attn_mask=mask().to(x.dtype).log() + 1),
    ],
    "nn.mse_loss": [lambda x, y: F.mse_loss(x, target=y)],
    "nn.l1_loss": [lambda x, y: F.l1_loss(x, y, reduction="sum")],
    "nn.binary_cross_entropy_with_logits": [
        lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        lambda x, y: F.binary_cross_entropy_with_logits(
            x, y.sigmoid(), y[0].detach().abs(), reduction="none", pos_weight=y[1].detach().abs()
        ),
    ],
    "nn.kl_div": [
        lambda x, y: F.kl_div(x, y.detach().abs(), reduction="batchmean"),
        lambda x, y: F.kl_div(x, y, reduction="none", log_target=True),
    ],
    "nn.nll_loss": [
        lambda x, y: F.nll_loss(x, labels(3, 1, 0), ignore_index=1),
        lambda x, y: F.nll_loss(x, labels(3, 1, 0), y[0].detach().abs(), ignore_index=1),
    ],
    "nn.cross_entropy": [
        lambda x, y: F.cross_entropy(x, labels(3, -100, 0), reduction="none"),
        lambda x, y: F.cross_entropy(x, y.abs()),
        lambda x, y: F.cross_entropy(x, y.abs(), y[0].detach().abs(), label_smoothing=0.2),
        lambda x, y: F.cross_entropy(x, labels(3, -100, 0), y[0].detach().abs(), label_smoothing=0.2),
        lambda x, y: F.cross_entropy(x.T[None], labels(3, 1, 0)[None], y[0].detach(), reduction="sum"),
        lambda x, y: F.cross_entropy(x[0], labels(2)[0], y[0].detach(), label_smoothing=0.2),
    ],
    "methods": [
        lambda x, y: torch.prod(x, dim=1, keepdim=True),
        lambda x, y: torch.var(x, 1, False, True),
        lambda x, y: torch.special.logsumexp(x, dim=(0, 1)),
        lambda x, y: torch.any(x > 1, axis=0),
        lambda x, y: torch.topk(x + torch.arange(4) / 64, torch.tensor(2, device="cpu"), largest=False),
    ],
}
CALLS = [
    pytest.param(name, call, kind, id=f"{name}-{kind.__name__}-{number}")
    for kind, table in ((LazyTensor, LAZY), (torch.Tensor, REAL))
    for name, calls in table.items()
    for number, call in enumerate(calls)
]


def operands(dtype):
    """With zeros, ties and a shared row, so that gradients meet their kinks."""
    x = [[0, 1.5, -0.5, 1.5], [0.25, -2, 0.75, 1], [-1, 0, 0.5, -1.25]]
    y = [[0, -1, -0.5, 2], [0.25, -2, 0.75, 1], [1.75, 0.5, -0.75, -1]]
    return [torch.tensor(each, dtype=dtype, requires_grad=True) for each in (x, y)]


def parts(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def gradients(results, inputs):
    terms = [(each.flatten() * torch.arange(1, each.numel() + 1).cos()).sum() for each in results]
    total = sum(terms)
    return torch.autograd.grad(total, inputs, materialize_grads=True) if total.requires_grad else ()


def test_every_spelling_is_called():
    modules = binning, complexes, draws, overwrites, selections
    elsewhere = {name for module in modules for name in module.LAZY} | {*complexes.REDUCING, *draws.REDUCING}
    called = (LAZY.keys() | REAL.keys()) - {"methods", "kthvalue"} | elsewhere
    assert called == torch_functions.SPELLINGS.keys() | torch_functions.ALWAYS_DECOMPOSED


@pytest.mark.parametrize(("name", "call", "kind"), CALLS)
def test_values_gradients_and_the_one_rule(monkeypatch, name, call, kind):
    spelling, reached = torch_functions.SPELLINGS.get(name), []
    if spelling:
        monkeypatch.setitem(
            torch_functions.SPELLINGS, name, lambda *a, **k: reached.append(name) or spelling(*a, **k)
        )
    inputs = operands(torch.float64)
    results, expected = parts(call(*map(LazyTensor, inputs))), parts(call(*inputs))
    assert reached or not spelling or name == "__matmul__"  # torch may report that operator as `matmul`
    assert {type(each) for each in results} == {kind}
    results = [evaluated(each) for each in results]
    torch.testing.assert_close(results, expected, rtol=1e-12, atol=1e-14)
    torch.testing.assert_close(
        gradients(results, inputs), gradients(expected, inputs), rtol=1e-12, atol=1e-14
    )


@pytest.mark.parametrize(("name", "call", "kind"), [each for each in CALLS if each.id.endswith("-0")])
def test_in_float32_on_every_backend(target, name, call, kind):
    narrow, wide = ([each.detach() for each in operands(dtype)] for dtype in (torch.float32, torch.float64))
    for actual, exact in zip(parts(call(*map(LazyTensor, narrow))), parts(call(*wide)), strict=True):
        assert_accurate(actual, exact, torch.float32 if exact.is_floating_point() else exact.dtype)


@pytest.mark.parametrize(
    "name",
    [
        "fmax",
        "fmin",
        "isclose",
        "sinc",
        "logit",
        "nansum",
        "max",
        "count_nonzero",
        "nn.softplus",
        "nn.elu",
        "nn.log_sigmoid",
        "nn.leaky_relu",
        "nn.silu",
        "diag_embed",
        "addcmul",
    ],
)
def test_nan_and_infinities(name):
    x = torch.tensor([nan, inf, -inf, 0.5], dtype=torch.float64).repeat(4, 1)
    for call in LAZY.get(name, []) + REAL.get(name, []):
        results = [evaluated(each) for each in parts(call(LazyTensor(x), LazyTensor(x.T)))]
        torch.testing.assert_close(results, parts(call(x, x.T)), equal_nan=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda n, h: torch.einsum("ij->i", n),
        lambda n, h: torch.einsum("ii", n > 0),
        lambda n, h: torch.einsum("ij,jk->ik", n, n),
        lambda n, h: torch.einsum("ij,k->ik", n, n[0]),
        lambda n, h: torch.addcmul(h, n, n, value=0.5),
        lambda n, h: torch.addcmul(n, n, n, value=2.5),
        lambda n, h: torch.addcmul(h.double(), n * 20, n * 20),
        lambda n, h: torch.addcdiv(h, n, h + 1, value=0.5),
        lambda n, h: torch.addmm(n, n, n, beta=2.5, alpha=1.5),
        lambda n, h: torch.rsub(h, n, alpha=0.5),
        lambda n, h: torch.rsub(n * 20, h.float(), alpha=3),
        lambda n, h: torch.fmax(n, h),
        lambda n, h: torch.dist(n, h),
        lambda n, h: torch.trace(n),
        lambda n, h: torch.nansum(n, 0),
        lambda n, h: torch.sinc(n > 0),
        lambda n, h: torch.logit(n > 0),
        lambda n, h: torch.logit(n, 0.25),
        lambda n, h: torch.diag(n[0] > 0, 1),
        lambda n, h: torch.isclose(n, n.T),
        lambda n, h: F.softmin(n.byte(), 1, dtype=torch.float64),
        lambda n, h: F.cosine_similarity(n, h),
        lambda n, h: F.pairwise_distance(n, n.T),
        lambda n, h: F.mse_loss(h, n),
    ],
)
def test_mixed_dtypes_mean_what_they_do_undecorated(call):
    n, h = torch.tensor([[1, 0], [3, 6]], dtype=torch.int8), torch.tensor([[1, 4], [3, 7]]).half()
    torch.testing.assert_close(lazyops.fuse(call)(n, h), call(n, h))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: torch.split(x, [1, 2]),
        lambda x: torch.split(x, 0),
        lambda x: torch.split(x, -1),
        lambda x: torch.chunk(x, 0),
        lambda x: torch.roll(x, (1, 1), 0),
        lambda x: torch.repeat_interleave(x, -1, 0),
        lambda x: torch.repeat_interleave(x, 2, 0, output_size=5),
        lambda x: torch.kthvalue(x, 0),
        lambda x: torch.kthvalue(x, 4),
        lambda x: torch.mm(x, x),
        lambda x: torch.dot(x, x),
        lambda x: torch.outer(x, x),
        lambda x: torch.inner(x, x.T),
        lambda x: torch.einsum("ij,ij->k", x, x),
        lambda x: torch.einsum("ij,ji", x, x),
        lambda x: torch.cdist(x, x.T),
        lambda x: F.cosine_similarity(x, x, dim=2),
        lambda x: F.nll_loss(x, labels(0, 1, 2)),
    ],
)
def test_a_mistake_is_refused_with_the_shape(mistake):
    errors = (RuntimeError, IndexError, ValueError)
    with pytest.raises(errors):
        mistake(torch.ones(2, 3))
    with pytest.raises(errors, match=re.escape("(2, 3)")):
        mistake(LazyTensor(torch.ones(2, 3)))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: F.gelu(x, approximate="fast"),
        lambda x: torch.meshgrid(x[0], x[0], indexing="fast"),
        lambda x: F.mse_loss(x, x, reduction="fast"),
    ],
)
def test_an_unknown_option_is_not_ignored(mistake):
    with pytest.raises(ValueError, match="fast"):
        mistake(LazyTensor(torch.ones(2, 3)))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("unique", torch.unique),
        ("linalg_inv", linalg.inv),
        ("exp", lambda x: torch.exp(x, out=torch.empty(3, 3))),
        ("relu", lambda x: F.relu(x, inplace=True)),
        ("linalg_norm", lambda x: linalg.norm(x, 2)),
        ("norm", lambda x: torch.norm(x, "nuc")),
        ("poisson", torch.poisson),
    ],
)
def test_what_is_lacking_raises_a_type_error_that_names_it(name, call):
    with pytest.raises(TypeError, match=rf"torch's {name} does not take a LazyTensor.*materialize"):
        call(LazyTensor(torch.ones(5000, 1)) + torch.ones(5000))


def test_labels_out_of_range(target):
    with pytest.raises(IndexError):
        F.one_hot(LazyTensor(labels(0, 3)), 3).materialize()
    with pytest.raises(IndexError):
        F.nll_loss(LazyTensor(torch.ones(2, 3)), labels(0, -1))


def test_a_causal_query_that_the_mask_blinds_gives_zeros(target):
    x = torch.ones(3, 2)
    result = attend(LazyTensor(x), x, x, attn_mask=mask(), is_causal=True)
    assert_same(result, x * labels(0, 0, 1)[:, None])
