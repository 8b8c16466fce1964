"""`F.linear` stores no logits, and leaves features to torch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from lazyops import fuse
from lazyops._frontends.fuse import memory
from lazyops._frontends.fuse.trace import Trace
from tests import stored

pytestmark = pytest.mark.usefixtures("any_backend")

LOSSES = {
    "view": lambda z, y: F.cross_entropy(z.float().view(-1, z.shape[-1]), y.view(-1)),
    "shifted": lambda z, y: F.cross_entropy(z[:, :-1].reshape(-1, z.shape[-1]), y[:, 1:].reshape(-1)),
    "contiguous": lambda z, y: F.cross_entropy(
        z[..., :-1, :].contiguous().view(-1, z.size(-1)), y[..., 1:].contiguous().view(-1), ignore_index=3
    ),
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, label_smoothing=0.1),
    "weighted": lambda z, y: nn.CrossEntropyLoss(1 + torch.arange(z.shape[-1], dtype=z.dtype) % 3)(
        z.flatten(0, 1), y.flatten()
    ),
    "masked": lambda z, y: F.cross_entropy(z[y != 3], y[y != 3]),
    "distilled": lambda z, y: F.kl_div(
        z.log_softmax(-1), (z.detach() / 2).softmax(-1), reduction="batchmean"
    ),
    "reversed": lambda z, y: (
        F.kl_div((z / 2).log_softmax(-1), z.log_softmax(-1), None, None, "sum", True) / 9
    ),
    "logistic": lambda z, y: F.binary_cross_entropy_with_logits(
        z, F.one_hot(y, z.shape[-1]).to(z.dtype), pos_weight=z.new_full(z.shape[-1:], 3)
    ),
    "capped": lambda z, y: -(30 * (z / 30).tanh()).log_softmax(-1).gather(2, y[..., None]).mean(),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


@pytest.fixture
def no_workspace(monkeypatch):
    monkeypatch.setattr(memory, "workspace_bytes", lambda device: 0)


@pytest.fixture
def products(monkeypatch):
    """The shapes that fused functions have had from torch's own layer, if those are large."""
    shapes, in_torch = [], Trace.in_torch

    def noting(trace, name, *rest):
        result = in_torch(trace, name, *rest)
        if name == "nn.linear" and result.shape[-1] >= 300:
            shapes.append(result.shape)
        return result

    monkeypatch.setattr(Trace, "in_torch", noting)
    return shapes


def assert_both_passes_match(function, x, layer):
    outcomes = []
    for each in (fuse(function), function):
        torch.manual_seed(1)
        result = each(x)
        outcomes.append((result, *torch.autograd.grad(result.sin().sum(), (x, *layer.parameters()))))
    assert_close(*outcomes, rtol=1e-5, atol=1e-6)


@each_loss
def test_a_loss_has_torchs_value(no_workspace, loss):
    head, labels = nn.Linear(4, 300).double(), torch.randint(5, (3, 40))
    h = torch.randn(3, 40, 4, dtype=torch.float64, requires_grad=True)
    assert_both_passes_match(lambda h: loss(head(h.tanh()), labels), h, head)


@each_loss
def test_a_loss_stores_no_logits(programs, products, loss):
    head, labels = nn.Linear(256, 65_536), torch.randint(5, (4, 1000))
    with torch.autocast("cpu", enabled=loss is LOSSES["view"]):
        result = fuse(lambda h: loss(head(h), labels))(torch.randn(4, 1000, 256, requires_grad=True))
    result.backward()
    assert not products
    assert max(math.prod(x.shape) for program in programs for x in program.outputs) <= head.weight.numel()


USES = {
    "result": lambda z: z,
    "activation": F.gelu,
    "layer_norm": lambda z: F.layer_norm(z.relu() + 1, z.shape[-1:]),
    "dropout": lambda z: F.dropout(z.relu_()).sum(1),
    "convolution": lambda z: F.conv1d(z.T[:150, None], z.new_ones(1, 1, 3)),
    "write": lambda z: z.index_add_(0, torch.tensor([1]), z.new_ones(1, 300)).sum(0),
    "layer": lambda z: F.linear(z.tanh(), z.new_ones(2, 300)),
    "pairs": lambda z: torch.cdist(z, z[:7] + 1).amin(1),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_features_come_from_torch(no_workspace, products, use):
    layer, x = nn.Linear(3, 300).double(), torch.randn(200, 3, dtype=torch.float64, requires_grad=True)
    assert_both_passes_match(lambda x: use(layer(x)), x, layer)
    assert products == [(200, 300)]


def test_a_layer_is_computed_as_things_were_when_it_was_made(no_workspace):
    def function(x, weight):
        with torch.autocast("cpu"):
            early = F.linear(x, weight)
        with torch.no_grad():
            constant = F.linear(x, weight)
        late = F.linear(x, weight=weight)
        x.add_(1)
        with torch.autocast("cpu"):
            return early, constant, late.sort().values

    x, weight = torch.randn(200, 3), torch.randn(300, 3, requires_grad=True)
    actual, expected = fuse(function)(x.clone(), weight), function(x, weight)
    assert_close(actual, expected, rtol=0, atol=0)
    assert [each.requires_grad for each in actual] == [True, False, True]


def test_the_gradient_of_logits_that_are_returned(no_workspace):
    def function(h, w):
        logits = F.linear(h, w)
        return F.cross_entropy(logits, torch.arange(200)), logits

    inputs = torch.randn(200, 3), torch.randn(300, 3, requires_grad=True)
    assert_close(*(torch.autograd.grad(*each(*inputs)) for each in (fuse(function), function)))


@pytest.mark.parametrize(
    "spelling", [lambda x, w: x @ w.T, lambda x, w: torch.addmm(x[0], x, w)], ids=["matmul", "addmm"]
)
def test_a_modules_layers_and_the_steps_between_them_compile_nothing(programs, spelling):
    layer, x = nn.Linear(8, 8), torch.randn(50, 8)

    def function(x):
        h = spelling(x, layer.weight)
        return x + F.silu(layer(h * (h.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()))

    assert_close(fuse(function)(x), function(x), rtol=0, atol=0)
    assert not programs


AFTER_A_LAYER = {
    "broadcast": lambda h: (h[:, None] - h).square().mean((1, 2)),
    "leading axes": lambda h: (h[:, :1, None] * h).mean(0),
    "expansion": lambda h: (h[:, None].expand(-1, len(h), -1) * 2).mean(1),
    "product": lambda h: (h[None] @ h.T[None]).softmax(-1)[0] @ h,
}


@pytest.mark.parametrize("use", AFTER_A_LAYER.values(), ids=AFTER_A_LAYER)
def test_the_steps_after_a_layer_store_no_pairs(use):
    layer, x = nn.Linear(2, 2), torch.randn(600, 2)
    with torch.no_grad(), stored.watched() as sizes:
        assert_close(fuse(lambda x: use(layer(x)))(x), use(layer(x)))
    assert 0 < max(sizes.whole) < 600**2


def test_a_stored_mask_does_not_make_the_scores_seem_small():
    layer, x, mask = nn.Linear(4, 4), torch.randn(2, 600, 4), torch.ones(600, 600).tril()

    def function(x):
        weights = (layer(x) @ x.mT).masked_fill(mask == 0, -torch.inf).softmax(-1)
        return layer(weights @ x)

    with stored.watched() as sizes:
        assert_close(fuse(function)(x), function(x))
    assert max(sizes.whole) < 600**2
