"""Algorithms as people write them in dense torch. Each makes its inputs for n points."""

import math

import torch
import torch.nn.functional as F


def kmeans_step(x, centres):
    distances = ((x[:, None] - centres[None]) ** 2).sum(-1)
    nearest, labels = distances.min(dim=1)
    sums = torch.zeros_like(centres).index_add_(0, labels, x)
    counts = torch.bincount(labels, minlength=len(centres)).clamp(min=1)
    return sums / counts[:, None], nearest.sum(), labels


def kmeans_step_by_one_hot(x, centres):
    members = F.one_hot(torch.cdist(x, centres).argmin(1), len(centres)).to(x.dtype)
    return members.T @ x / members.sum(0).clamp(min=1)[:, None]


def nearest_by_l1(x, y):
    return (x[:, None] - y[None]).abs().sum(-1).topk(5, dim=1, largest=False)


def nearest_by_cosine(x, y):
    similarity = F.normalize(x, dim=1) @ F.normalize(y, dim=1).T
    return torch.topk(1 - similarity, 5, largest=False)


def nearest_other_points(x):
    distances = torch.cdist(x, x, p=1)
    distances.fill_diagonal_(math.inf)
    neighbours = distances.topk(4, largest=False).indices
    return x[neighbours].mean(1) - x


def sinkhorn(x, y, epsilon=0.5, iterations=4):
    cost = ((x[:, None] - y[None]) ** 2).sum(-1) / 2
    f, g = x.new_zeros(len(x)), y.new_zeros(len(y))
    for _ in range(iterations):
        f = -epsilon * torch.logsumexp((g[None] - cost) / epsilon - math.log(len(y)), dim=1)
        g = -epsilon * torch.logsumexp((f[:, None] - cost) / epsilon - math.log(len(x)), dim=0)
    plan = ((f[:, None] + g[None] - cost) / epsilon).exp() / (len(x) * len(y))
    return (plan * cost).sum(), f, g


def viterbi_step(scores, transitions, emissions):
    best, previous = (scores[:, :, None] + transitions[None]).max(dim=1)
    return best + emissions, previous


def masked_attention(q, k, v, positions):
    n = len(q)
    scores = q @ k.T / math.sqrt(q.shape[1]) - (positions[:, None] - positions[None]).norm(dim=-1)
    mask = torch.ones(n, n).tril()
    return torch.softmax(scores.masked_fill(mask == 0, -math.inf), dim=-1) @ v


def _states(n):
    return min(n // 4, 1000)


SHAPES = {
    kmeans_step: lambda n: [(n, 3), (n // 4, 3)],
    kmeans_step_by_one_hot: lambda n: [(n, 3), (n // 4, 3)],
    nearest_by_l1: lambda n: [(n, 3), (n + 7, 3)],
    nearest_by_cosine: lambda n: [(n, 8), (n + 7, 8)],
    nearest_other_points: lambda n: [(n, 3)],
    sinkhorn: lambda n: [(n, 3), (n + 7, 3)],
    viterbi_step: lambda n: [(_states(n), _states(n))] * 3,
    masked_attention: lambda n: [(n, 8), (n, 8), (n, 4), (n, 3)],
}


def inputs_of(example, n, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in SHAPES[example](n)]
