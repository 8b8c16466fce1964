import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import lazyops
from lazyops import fuse
from lazyops._frontends.fuse import attention, randomness
from tests import thresholds

attend = F.scaled_dot_product_attention
causal_mask = nn.Transformer.generate_square_subsequent_mask


@pytest.fixture(autouse=True)
def _in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def random(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_both_passes_match(function, inputs, parameters=()):
    found = fuse(function)(*inputs)
    with sdpa_kernel(SDPBackend.MATH):
        expected = function(*inputs)
    assert_close(found, expected)
    weights, inputs = torch.randn_like(expected), [*inputs, *parameters]
    assert_close(*(torch.autograd.grad(x, inputs, weights) for x in (found, expected)))


def blinding(rows, columns):
    """Some queries see nothing."""
    return (torch.arange(rows)[:, None] % 5 > 0) & (torch.arange(columns) % 3 > 0)


CALLS = {
    "causal": lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True),
    "more queries": lambda q, k, v: attend(q, k[:, :9], v[:, :9], is_causal=True, enable_gqa=True),
    "bools": lambda q, k, v: attend(q[:2], k, v, blinding(20, 30)),
    "floats": lambda q, k, v: attend(q[:2], k, v, blinding(20, 30).double().log() + q[0, :, :1], scale=2),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_scaled_dot_product_attention(any_backend, call):
    assert_both_passes_match(call, random((4, 20, 3), (2, 30, 3), (2, 30, 2)))


def test_a_blind_query_has_zeros_on_every_backend(target):
    assert_both_passes_match(lambda *qkv: attend(*qkv, blinding(20, 30)), random((20, 2), (30, 2), (30, 2)))


@pytest.mark.parametrize("kind", ["causal_lower_right", "causal_upper_left"])
def test_torchs_causal_biases_are_formulas(any_backend, kind):
    from torch.nn.attention import bias

    mask, inputs = getattr(bias, kind)(20, 30), random((20, 2), (30, 2), (30, 2))
    assert_both_passes_match(lambda *qkv: attend(*qkv, mask), inputs)
    assert "ran in torch" not in fuse(attend).explain(*inputs, mask)


def test_a_mask_hides_no_nan(any_backend):
    q, k, v = torch.randn(3, 20, 2)
    k[3] = math.nan
    assert_close(fuse(attend)(q, k, v, blinding(20, 20)), attend(q, k, v, blinding(20, 20)), equal_nan=True)


def test_dropout_in_the_attention_kernels(monkeypatch, target):
    monkeypatch.setattr(randomness, "MIN_UNSTORED_ELEMENTS", 1)
    thresholds.force(thresholds.contractions.Limits, min_work=1, min_cpu_work=1)
    dtype, tolerance = (torch.bfloat16, 0.02) if target[0] == "triton" else (torch.float32, 1e-5)
    q, k, v = inputs = [torch.randn(1, 1, 130, 32).to(dtype).requires_grad_() for _ in range(3)]
    torch.manual_seed(1)
    kept = F.dropout(lazyops.LazyTensor(torch.ones(130, 130)), 0.25).materialize()
    torch.manual_seed(1)
    found = fuse(attend)(q, k, v, dropout_p=0.25, is_causal=True)
    expected = ((q.double() @ k.double().mT / 32**0.5 + causal_mask(130)).softmax(-1) * kept) @ v.double()
    both = [(x.to(dtype), *torch.autograd.grad(x.square().sum(), inputs)) for x in (found, expected)]
    for ours, exact in zip(*both, strict=True):
        assert (ours - exact).norm() < tolerance * exact.norm()


def test_dropout_of_few_weights_is_torchs_own():
    inputs, results = random(*[(2, 10, 2)] * 3), []
    for function in (attend, fuse(attend)):
        torch.manual_seed(1)
        results.append(function(*inputs, dropout_p=0.5))
    assert_close(*results)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attn_mask": torch.ones(1, dtype=torch.int32)}, "mask"),
        ({"attn_mask": torch.ones(2, 1, 1, 1, dtype=torch.bool)}, "shape|exceeds"),
        ({"dropout_p": 2.0}, "between 0 and 1"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        fuse(attend)(*torch.ones(3, 1, 200, 2), **arguments)


def test_torchs_kernel_keeps_a_long_call_only_where_nothing_is_lost(monkeypatch):
    monkeypatch.setitem(attention.MIN_SCORES, "cpu", 1)
    x = torch.randn(1, 2, 100, 2).bfloat16()

    def is_kept(function, x=x):
        return "ran in torch, on stored operands: nn.scaled_dot" in fuse(function).explain(x)

    assert is_kept(lambda x: attend(x * 2, x, x, is_causal=True))
    assert is_kept(lambda x: attend(x, x, x))
    assert not is_kept(lambda x: attend(x, x, x), x.clone().requires_grad_())
    assert not is_kept(lambda x: attend(x, x, x, blinding(100, 100)))
    assert not is_kept(lambda x: attend(x, x, x, dropout_p=0.1))
    assert not is_kept(lambda x: attend(x, x, x[..., :1]))  # torch would store the scores
    with lazyops.options(backend="c"):
        assert not is_kept(lambda x: attend(x, x, x))


def padding(length):
    return torch.arange(length) >= torch.tensor([[length], [length - 30]])


def _weights(module, x, **options):
    output, weights = module(x, x, x, **options)
    return output.sum() + weights


MODULES = {
    "weights": ({}, _weights),
    "each head's": (
        {},
        lambda m, x: _weights(m, x, average_attn_weights=False, key_padding_mask=padding(80)),
    ),
    "causal": ({}, lambda m, x: m(x, x, x, None, False, causal_mask(80), is_causal=True)[0]),
    "both masks": ({"bias": False}, lambda m, x: m(x, x, x, padding(80), False, causal_mask(80) < 0)[0]),
    "more keys": (
        {"add_bias_kv": True, "add_zero_attn": True},
        lambda m, x: m(x, x, x, padding(80), attn_mask=causal_mask(80) < 0)[0],
    ),
    "other widths": ({"kdim": 3, "vdim": 2}, lambda m, x: m(x, x[:70, :, :3], x[:70, :, 2:])[0]),
}


@pytest.mark.parametrize(("options", "call"), MODULES.values(), ids=MODULES)
def test_multihead_attention(any_backend, options, call):
    module = nn.MultiheadAttention(4, 2, **options)
    assert_both_passes_match(lambda x: call(module, x), random((80, 2, 4)), module.parameters())


def test_a_module_keeps_torchs_kernel_but_for_a_mask_of_pairs():
    module, x = nn.MultiheadAttention(4, 2), torch.randn(80, 2, 4)
    fused = fuse(lambda x, mask: module(x, x, x, padding(80), False, mask)[0])
    assert "nn.scaled_dot" in fused.explain(x, None)
    assert "nn.scaled_dot" not in fused.explain(x, blinding(80, 80))
    assert_close(fused(x, None), module(x, x, x, padding(80), False)[0])


def test_a_transformer(any_backend):
    model = nn.Transformer(4, 2, 1, 1, 8, dropout=0, batch_first=True)

    def translate(source, target):
        masks = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), padding(80))
        return model(source, target, tgt_mask=causal_mask(70), **masks)

    assert_both_passes_match(translate, random((2, 80, 4), (2, 70, 4)), model.parameters())


def _layer(x, training):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).train(training)
    return layer(x, causal_mask(x.shape[1]), padding(x.shape[1]).double())


def _relative_bias(x):
    at = torch.arange(x.shape[1])
    return (x @ x.mT + F.embedding((at[:, None] - at).abs().clamp(max=1), x[:, 0, :1])[..., 0]).softmax(
        -1
    ) @ x


def _mask_written_in_place(x):
    n = x.shape[1]
    mask = torch.empty(n, n).fill_(-math.inf).triu_(1).expand(2, n, n).clone()
    mask[..., :n] = mask[..., :n].masked_fill(x[:, None, :, 0] < 0, -math.inf)
    return (x @ x.mT + mask).softmax(-1) @ x


LONG = {
    "training": lambda x: _layer(x, True),
    "evaluation": lambda x: _layer(x, False),
    "unused weights": lambda x: nn.MultiheadAttention(4, 2, 0.1, add_zero_attn=True, batch_first=True)(
        x, x, x, attn_mask=causal_mask(x.shape[1])
    )[0],
    "dropout": lambda x: attend(x[:, None], x[:1, None], x[:1, None], dropout_p=0.1),
    "relative bias": _relative_bias,
    "mask written in place": _mask_written_in_place,
}


@pytest.mark.parametrize("function", LONG.values(), ids=LONG)
def test_no_scores_are_stored(programs, function):
    """They would take terabytes."""
    (x,) = random((2, 400_000, 4))
    fuse(function)(x)
    assert max(math.prod(each.shape) for program in programs for each in program.outputs) <= 4 * x.numel()


@pytest.mark.parametrize("function", [_relative_bias, _mask_written_in_place])
def test_masks_and_biases(any_backend, function):
    x = torch.rand(2, 150, 2).requires_grad_()
    assert_both_passes_match(function, [x])


def test_heads_are_joined_on_the_torch_backend():
    (x,) = random((2, 200, 32))
    with lazyops.options(backend="torch"):
        assert_both_passes_match(lambda x: attend(x, x, x).transpose(0, 1).reshape(200, 64), [x])
