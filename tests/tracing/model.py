"""A small language model with a fused attention and a fused loss, or with both plain."""

import torch
import torch.nn.functional as F
from torch import nn

import lazyops

WORDS, WIDTH, HEADS = 700, 32, 2


def attention(q, k, v):
    count = q.shape[-2]
    scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5
    later = torch.ones(count, count, dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(later, -torch.inf).softmax(-1) @ v


class Model(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.embedding, self.mixing = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.head, self.is_fused = nn.Linear(WIDTH, WORDS), is_fused
        self.attention = lazyops.fuse(attention) if is_fused else attention

    def loss(self, hidden, labels):
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())

    fused_loss = lazyops.fuse(loss)

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        q, k, v = self.mixing(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        hidden = x + self.attention(q, k, v).transpose(1, 2).flatten(2)
        return (self.fused_loss if self.is_fused else self.loss)(hidden, labels)


def pair():
    """The fused model, and the plain one in float64 with the same weights."""
    fused, plain = Model(True), Model(False).double()
    plain.load_state_dict(fused.state_dict())
    return fused, plain


def step(model, batch, owner=None):
    """The loss, and the gradients by name."""
    loss, parameters = model(*batch), dict((owner or model).named_parameters())
    gradients = torch.autograd.grad(loss, list(parameters.values()))
    return loss.double(), {name: x.double() for name, x in zip(parameters, gradients, strict=True)}
