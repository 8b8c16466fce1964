"""Random attention: a spelling of the weights, a change of the scores, a mask, shapes and hard values."""

import math
import random

import torch

from tests.oracle import widened

LENGTHS = (17, 31, 33, 63, 64, 65, 97, 127, 129, 160)
WIDTHS = (16, 16, 24, 32, 40, 64, 80)


def _subtracted(s, v, sink):
    e = (s - s.amax(-1, keepdim=True)).exp()
    return (e / e.sum(-1, keepdim=True)).to(v.dtype) @ v


def _divided_last(s, v, sink):
    e = (s - s.max(-1, keepdim=True).values.detach()).exp()
    return e.to(v.dtype) @ v / e.sum(-1, keepdim=True).to(v.dtype)


def _detached(s, v, sink):
    e = (s - s.detach().amax(-1, keepdim=True)).exp()
    return (e / e.sum(-1, keepdim=True)).to(v.dtype) @ v


def _joined_sink(s, v, sink):
    joined = torch.cat([s, sink.to(s.dtype).expand(*s.shape[:-1], 1)], -1)
    return (joined - joined.amax(-1, keepdim=True)).softmax(-1)[..., :-1].to(v.dtype) @ v


def _added_sink(s, v, sink):
    top = torch.maximum(s.amax(-1, keepdim=True), sink)
    e = (s - top).exp()
    return (e / (e.sum(-1, keepdim=True) + (sink - top).exp())).to(v.dtype) @ v


def _unshifted(s, v, sink):
    e = s.exp()
    return (e / e.sum(-1, keepdim=True)).to(v.dtype) @ v


def _with_epsilon(s, v, sink):
    e = (s - s.amax(-1, keepdim=True)).exp()
    return (e / (e.sum(-1, keepdim=True) + 0.5)).to(v.dtype) @ v


def _by_bmm(s, v, sink):
    weights = s.softmax(-1).to(v.dtype).flatten(0, 1)
    return torch.bmm(weights, v.expand(*s.shape[:2], -1, -1).flatten(0, 1)).unflatten(0, s.shape[:2])


WEIGHTS = {
    "softmax": lambda s, v, sink: s.softmax(-1).to(v.dtype) @ v,
    "einsum": lambda s, v, sink: torch.einsum("bhij,bhjd->bihd", s.softmax(-1).to(v.dtype), v).flatten(2),
    "logsumexp": lambda s, v, sink: (s - s.logsumexp(-1, keepdim=True)).exp().to(v.dtype) @ v,
    "log_softmax": lambda s, v, sink: s.log_softmax(-1).exp().to(v.dtype) @ v,
    "with_logsumexp": lambda s, v, sink: (
        s.softmax(-1).to(v.dtype) @ v + s.logsumexp(-1)[..., None].to(v.dtype)
    ),
    "twice": lambda s, v, sink: (p := s.softmax(-1).to(v.dtype)) @ v - p @ v.flip(-2),
    "sigmoid": lambda s, v, sink: s.sigmoid().to(v.dtype) @ v,
    "relu": lambda s, v, sink: s.relu().square().to(v.dtype) @ v,
    **{x.__name__[1:]: x for x in (_subtracted, _divided_last, _joined_sink, _added_sink, _unshifted)},
    **{x.__name__[1:]: x for x in (_with_epsilon, _by_bmm, _detached)},
}
# Each takes the scores, the two positions, and tensors by head, by offset, by key and of points.
CHANGES = {
    "none": lambda s, i, j, x: s,
    "cap": lambda s, i, j, x: 3 * (s / 3).tanh(),
    "slopes": lambda s, i, j, x: s + x["heads"] / 50 * (j - i),
    "temperature": lambda s, i, j, x: s * x["heads"][0, 0, 0],
    "table": lambda s, i, j, x: s + x["table"][:, (j - i).clamp(-5, 6) + 5],
    "keys": lambda s, i, j, x: s + x["points"][: len(j), 0],
    "distance": lambda s, i, j, x: (
        s - (x["points"][: len(i), None] - x["points"][: len(j)]).square().sum(-1) / 4
    ),
    "pairs": lambda s, i, j, x: s + x["pairs"],
}
MASKS = {
    "none": None,
    "causal": lambda i, j, ids: j <= i,
    "strict": lambda i, j, ids: j < i,
    "window": lambda i, j, ids: (i - j).abs() <= 20,
    "sinks": lambda i, j, ids: (j <= i) & ((i - j < 9) | (j < 2)),
    "documents": lambda i, j, ids: ids[i] == ids[j],
    "lengths": lambda i, j, ids: j <= ids.sum() % len(j),
}
FILLINGS = {
    "fill": lambda s, keep: s.masked_fill(~keep, -math.inf),
    "add": lambda s, keep: s + torch.where(keep, 0, -math.inf).to(s.dtype),
    "large": lambda s, keep: s.masked_fill(~keep, -1e4),
}


class Attention:
    def __init__(self, seed):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.weights, self.change, self.mask, self.filling = (
            rng.choice(list(each)) for each in (WEIGHTS, CHANGES, MASKS, FILLINGS)
        )
        self.dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
        rows, terms = rng.choice((1, 3, *LENGTHS, *LENGTHS)), rng.choice(LENGTHS[2:])
        batch, heads, self.group = rng.choice([(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 4, 2), (2, 2, 2)])
        width = rng.choice(WIDTHS)
        self.shape = batch, heads, rows, terms, width, rng.choice([width, rng.choice(WIDTHS)])
        self.spoiled = rng.choice([None] * 5 + [(k, x) for k in (1, 2) for x in (math.nan, math.inf)][:3])

        def normal(*shape):
            order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
            values = torch.randn([shape[k] for k in order], generator=generator, device="cpu")
            return values.movedim(tuple(range(len(shape))), tuple(order)).to(self.dtype)

        shared = batch, heads // self.group, terms
        self.tensors = [
            normal(batch, heads, rows, width),
            normal(*shared, width),
            normal(*shared, self.shape[5]),
        ]
        self.tensors += (
            normal(heads, 1, 1),
            normal(heads, 12),
            normal(max(rows, terms), 3),
            normal(rows, terms),
        )
        self.tensors.append(
            (torch.rand(max(rows, terms), generator=generator, device="cpu") < 0.03).cumsum(0)
        )
        if self.spoiled:
            self.tensors[self.spoiled[0]][0, 0, rng.choice([-1, 0, terms // 2]), 1] = self.spoiled[1]

    def __repr__(self):
        return repr({name: value for name, value in vars(self).items() if name != "tensors"})

    def function(self, q, k, v, heads, table, points, pairs, ids):
        if self.group > 1:
            k, v = (x.repeat_interleave(self.group, 1) for x in (k, v))
        i, j = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
        given = {"heads": heads, "table": table, "points": points, "pairs": pairs}
        s = CHANGES[self.change](q @ k.mT * q.shape[-1] ** -0.5, i, j, given)
        if mask := MASKS[self.mask]:
            s = FILLINGS[self.filling](s, mask(i, j, ids))
        return WEIGHTS[self.weights](s, v, heads)

    def results(self, function, device, widen=False):
        """The value and its gradients."""
        tensors = [(widened(x) if widen else x).to(device).detach() for x in self.tensors]
        leaves = [x.requires_grad_() for x in tensors[:-1]]
        value = function(*tensors)
        weights = (torch.arange(value.numel(), device=device) % 7 / 4 - 0.5).to(value).view(value.shape)
        return [value.detach(), *torch.autograd.grad(value, leaves, weights, materialize_grads=True)]
