"""Formulas that fit no one schedule, as people write them, beside dense torch and the libraries for each."""

import torch
import torch.nn.functional as F

import lazyops
from benchmarks.pieces import by_rows, fused, samples, strips
from benchmarks.scans import recurrence_by_doubling
from benchmarks.workloads import dtype_name

HALF = torch.bfloat16


def normal(*shape, scale=1.0, dtype=torch.float32):
    return (scale * torch.randn(shape)).to(dtype)


def cross_entropy(rows, width, words, dtype, **fields):
    def inputs(scaled):
        h, w = normal(scaled(rows), scaled(width)), normal(scaled(words), scaled(width), scale=0.04)
        return h.to(dtype), w.to(dtype), torch.randint(len(w), (len(h),))

    def dense(h, w, labels):
        return F.cross_entropy((h @ w.T).float(), labels)

    def pieces(h, w, labels):
        for part in strips(len(h), 4):
            yield ..., dense(h[part], w, labels[part]) * (len(h[part]) / len(h))

    description = f"cross-entropy and gradients, {rows:,}×{width:,} by {words:,} words, {dtype_name(dtype)}"
    return fused(description, inputs, dense, pieces, backward=True, constants=1, eager=dense, **fields)


def _cut(h, w, labels):
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(h, w, labels, filter_eps=None)


def _liger(h, w, labels):
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    return LigerFusedLinearCrossEntropyFunction.apply(h, w, labels)[0]


def _cosines(scale, a, b):
    return (scale * F.normalize(a, dim=1) @ F.normalize(b, dim=1).T).float()


def _clip(a, b):
    logits, labels = _cosines(30, a, b), torch.arange(len(a), device=a.device)
    return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)


def _clip_pieces(a, b):
    labels = torch.arange(len(a), device=a.device)
    for rows in strips(len(a)):
        yield ..., F.cross_entropy(_cosines(30, a[rows], b), labels[rows], reduction="sum") / len(a)
        yield ..., F.cross_entropy(_cosines(30, a, b[rows]).T, labels[rows], reduction="sum") / len(a)


def _siglip(a, b):
    logits = _cosines(10, a, b) - 10
    return -F.logsigmoid((2 * torch.eye(len(a), device=a.device) - 1) * logits).sum() / len(a)


def _siglip_pieces(a, b):
    index = torch.arange(len(a), device=a.device)
    for rows in strips(len(a)):
        signs = 2.0 * (index[rows, None] == index) - 1
        yield ..., -F.logsigmoid(signs * (_cosines(10, a[rows], b) - 10)).sum() / len(a)


def _contrastive(name, dense, pieces, dtype):
    def inputs(scaled):
        a = normal(scaled(32768), 512)
        return a.to(dtype), (a + normal(*a.shape, scale=3)).to(dtype)

    description = f"{name} loss and gradients, 32,768², D=512, {dtype_name(dtype)}"
    return fused(description, inputs, dense, pieces, backward=True)


def _then(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def _accelerated_scan(a, b):
    from accelerated_scan.scalar import scan

    return scan(a, b)


def _recurrence():
    def inputs(scaled):
        shape = 8, scaled(1536), scaled(8192)
        return torch.rand(shape), torch.randn(shape)

    return fused(
        "h = a·h + b and gradients, 8×1,536×8,192, dim 2",
        inputs,
        lambda a, b: lazyops.associative_scan(_then, (a, b), 2)[1],
        lambda a, b: ((row, recurrence_by_doubling(a[row], b[row])) for row in range(len(a))),
        peers=(),
        rivals={"accelerated-scan": _accelerated_scan},
        backward=True,
    )


def _selective_scan():
    def inputs(scaled):
        length, width = scaled(2048), scaled(1536)
        u, step, a = normal(4, length, width), torch.rand(4, length, width) / 10, -torch.rand(width, 16)
        return u, step, a, normal(4, length, 16), normal(4, length, 16)

    def terms(u, step, a, into):
        return (step[..., None] * a).exp(), (step * u)[..., None] * into[:, :, None]

    def dense(u, step, a, into, out):
        states = lazyops.associative_scan(_then, terms(u, step, a, into), 1)[1]
        return (states * out[:, :, None]).sum(-1)

    def pieces(u, step, a, into, out):
        for rows in strips(len(u)):
            states = recurrence_by_doubling(*terms(u[rows], step[rows], a, into[rows]))
            yield rows, (states * out[rows, :, None]).sum(-1)

    description = "selective scan and gradients, 4×2,048×1,536, 16 states"
    return fused(description, inputs, dense, pieces, peers=(), backward=True)


def _iou(a, b):
    def area(boxes):
        return (boxes[:, 2:] - boxes[:, :2]).prod(-1)

    sides = torch.minimum(a[:, None, 2:], b[None, :, 2:]) - torch.maximum(a[:, None, :2], b[None, :, :2])
    shared = sides.clamp(min=0).prod(-1)
    return (shared / (area(a)[:, None] + area(b)[None] - shared)).amax(1)


def _boxes(count):
    low = torch.rand(count, 2)
    return torch.cat([low, low + torch.rand(count, 2) / 10], 1)


def _mixture(x, means, factors):
    whitened = torch.einsum("nkd,kde->nke", x[:, None] - means[None], factors)
    return (-0.5 * whitened.square().sum(-1)).logsumexp(1)


def _ranking():
    def loss(s_i, t_i, s, t):
        return (F.softplus(s[None] - s_i[:, None]) * (t_i[:, None] > t[None])).sum()

    return fused(
        "pairwise ranking loss and gradient, 40,000²",
        lambda scaled: (normal(scaled(40_000)), normal(scaled(40_000))),
        lambda s, t: loss(s, t, s, t),
        lambda s, t: ((..., loss(s[rows], t[rows], s, t)) for rows in strips(len(s))),
        backward=True,
        constants=1,
    )


def _of_rows(description, inputs, dense, backward=False, **fields):
    pieces = by_rows(dense) if backward else by_rows(dense, samples)
    return fused(description, inputs, dense, pieces, backward=backward, **fields)


WIDE_DISTANCES = _of_rows(
    "logsumexp of `cdist` and gradients, 16,384², D=512",
    lambda scaled: tuple(normal(scaled(16384), 512, scale=512**-0.5) for _ in range(2)),
    lambda x, y: (-10 * torch.cdist(x, y)).logsumexp(1),
    backward=True,
)
ON_GPU = {
    "cross-entropy-grad": cross_entropy(8192, 2048, 131072, HALF, rivals={"cut": _cut, "liger": _liger}),
    "clip-grad": _contrastive("CLIP", _clip, _clip_pieces, HALF),
    "siglip-grad": _contrastive("SigLIP", _siglip, _siglip_pieces, HALF),
    "clip-float32-grad": _contrastive("CLIP", _clip, _clip_pieces, torch.float32),
    "maxsim": _of_rows(
        "MaxSim, 128×32 by 1,024×512 tokens, D=128, bfloat16",
        lambda scaled: (
            normal(128, 32, 128, scale=0.1, dtype=HALF),
            normal(scaled(1024), scaled(512), 128, scale=0.1, dtype=HALF),
        ),
        lambda q, p: torch.einsum("qnd,pmd->qpnm", q, p).amax(3).sum(2),
    ),
    "pair-mlp-grad": _of_rows(
        "an MLP on each pair, logsumexp and gradients, 4,096², D=64",
        lambda scaled: (
            *(normal(scaled(4096), 64) for _ in range(2)),
            normal(64, 64, scale=0.125),
            normal(64, scale=0.125),
        ),
        lambda a, b, w, u: (F.relu(F.relu(a[:, None] + b[None]) @ w) @ u).logsumexp(1),
        backward=True,
    ),
    "mixture-grad": _of_rows(
        "full-covariance mixture and gradients, 200,000×256, D=16",
        lambda scaled: (
            normal(scaled(200_000), 16),
            normal(scaled(256), 16),
            normal(scaled(256), 16, 16, scale=0.25),
        ),
        _mixture,
        backward=True,
    ),
    "gauss64-float64": _of_rows(
        "Gaussian sum through `cdist`, 30,000², D=64, float64",
        lambda scaled: (
            *(normal(scaled(30_000), 64, scale=0.125, dtype=torch.float64) for _ in range(2)),
            normal(scaled(30_000), dtype=torch.float64),
        ),
        lambda x, y, v: (-(torch.cdist(x, y) ** 2)).exp() @ v,
    ),
    "iou": _of_rows(
        "each box's best overlap, 30,000²",
        lambda scaled: (_boxes(scaled(30_000)), _boxes(scaled(30_000))),
        _iou,
    ),
    "rmsnorm-grad": _of_rows(
        "RMS normalisation and gradients, 32,768×4,096",
        lambda scaled: (normal(scaled(32768), scaled(4096)), normal(scaled(4096))),
        lambda x, w: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w,
        backward=True,
    ),
    "softmax-rows": _of_rows(
        "softmax of 32,768×4,096",
        lambda scaled: (normal(scaled(32768), scaled(4096)),),
        lambda x: x.softmax(-1),
    ),
    "recurrence-grad": _recurrence(),
    "selective-scan-grad": _selective_scan(),
    "logmatmul-grad": _of_rows(
        "logsumexp product and gradients, 1,024³",
        lambda scaled: tuple(normal(scaled(1024), scaled(1024)) for _ in range(2)),
        lambda a, b: (a[:, None] + b[None]).logsumexp(2),
        backward=True,
    ),
    "fourier": _of_rows(
        "`cos(x @ k.T) @ c`, 50,000², D=3",
        lambda scaled: (
            normal(scaled(50_000), 3),
            normal(scaled(50_000), 3, scale=5),
            normal(scaled(50_000)),
        ),
        lambda x, k, c: torch.cos(x @ k.T) @ c,
    ),
    "ranking-grad": _ranking(),
    "knn768": _of_rows(
        "10 largest dot products, 4,096×500,000, D=768, bfloat16",
        lambda scaled: (normal(scaled(4096), 768, dtype=HALF), normal(scaled(500_000), 768, dtype=HALF)),
        lambda x, y: (x @ y.T).topk(10).values,
    ),
}


def _columns(count):
    def dense(x, v):
        return (-torch.cdist(x, x)).exp() @ v

    def pieces(x, v):
        for rows in samples(x):
            yield rows, (-torch.cdist(x[rows], x, compute_mode="donot_use_mm_for_euclid_dist")).exp() @ v

    return fused(
        f"`exp(-cdist(x, x)) @ v`, 6,000 points, D=3, {count} columns",
        lambda scaled: (normal(scaled(6000), 3), normal(scaled(6000), count)),
        dense,
        pieces,
        peers=("eager",),
        eager=dense,
    )


def _viterbi(transitions, emissions):
    scores = emissions[0]
    for emission in emissions[1:]:
        scores = (scores[:, None] + transitions).amax(0) + emission
    return scores


def _causal_attention(q, k, v):
    i = torch.arange(q.shape[-2])
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(i[:, None] < i, -torch.inf).softmax(-1) @ v


def _by_heads(q, k, v):
    for h in strips(q.shape[1]):
        yield (slice(None), h), _causal_attention(q[:, h], k[:, h], v[:, h])


ON_CPU = {
    "attention-grad": fused(
        "causal attention and gradients, 8×2,048×64, float32",
        lambda scaled: tuple(normal(1, 8, scaled(2048), 64) for _ in range(3)),
        _causal_attention,
        _by_heads,
        peers=(),
        rivals={"sdpa": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)},
        backward=True,
    ),
    "cross-entropy-grad": cross_entropy(2048, 512, 16384, torch.float32, peers=("eager",)),
    "columns11": _columns(11),
    "columns16": _columns(16),
    "viterbi": fused(
        "a Viterbi loop of 300 steps over 32 states",
        lambda scaled: (normal(32, 32), normal(scaled(300), 32)),
        _viterbi,
        lambda *inputs: [(..., _viterbi(*inputs))],
        peers=("eager",),
        eager=_viterbi,
    ),
}
