"""The parts of a formula, as lines of dense torch: a score `s` for each pair, maps, a mask and reductions.

In a line, `<x>` and `<y>` (or `<a>` and `<b>`) are broadcast against each other, and `<i>` and `<j>` are the
pair's indices. A capital is a size: N rows, M columns, D the points' width, H a hidden width, K a few heads
or tokens, and E the width of values.
"""

from dataclasses import dataclass

# Each input's axes, and how it is drawn. B is the batch, which may be absent.
INPUTS = {
    "x": ("BND", "point"),
    "y": ("BMD", "point"),
    "queries": ("BNKD", "point"),
    "keys": ("BMKD", "point"),
    "metric": ("DD", "weight"),
    "factors": ("MDD", "weight"),
    "forms": ("KDD", "weight"),
    "scales": ("D", "positive"),
    "left": ("DH", "weight"),
    "right": ("DH", "weight"),
    "hidden": ("HH", "weight"),
    "readout": ("H", "weight"),
    "mix": ("K", "weight"),
    "temperature": ("", "positive"),
    "bias": ("M", "normal"),
    "mass": ("N", "positive"),
    "v": ("BME", "normal"),
    "u": ("BNE", "normal"),
    "targets": ("BN", "column"),
    "groups_x": ("N", "group"),
    "groups_y": ("M", "group"),
}
# The inputs of which a score takes one row for each row of its own.
ROW_INPUTS = ("x", "queries")


@dataclass(frozen=True)
class Score:
    lines: str
    # For each pair, as products of sizes: the widest value's elements, and the matmuls' multiplications.
    widest: str = ""
    multiplications: str = "D"
    # Whether that widest value is no matmul's operand or result, so that a compiler need not store it.
    is_fusible: bool = False
    is_distance: bool = False
    most_width: int = 4096
    # What a pair costs whatever its width, where torch gives each one a block of threads.
    nanoseconds: float = 0
    # Whether torch has it for halves and to second order.
    is_complete: bool = True
    # Whether y may be x. A distance with a root has a kink there.
    allows_self: bool = False
    weight: int = 1


def _over_coordinates(lines, **fields):
    return Score(lines, "D", "", is_fusible=True, **{"is_distance": True, "most_width": 256} | fields)


SCORES = {
    "dot": Score("s = x @ y.mT / {D} ** 0.5", allows_self=True, weight=4),
    "einsum": Score("s = torch.einsum('...id,...jd->...ij', x, y) * {D} ** -0.5"),
    "cosine": Score("s = 5 * F.normalize(x, dim=-1) @ F.normalize(y, dim=-1).mT", allows_self=True, weight=2),
    "cosine-broadcast": _over_coordinates("s = 5 * F.cosine_similarity(<x>, <y>, dim=-1)", is_distance=False),
    "projected": Score("s = (x @ left) @ (y @ right).mT / {H} ** 0.5", multiplications="H", allows_self=True),
    "cdist": Score("s = torch.cdist(x, y) / {D} ** 0.5", is_distance=True, weight=2),
    "cdist-squared": Score("s = torch.cdist(x, y).square() / {D}", is_distance=True),
    "expanded": Score(
        "s = (x.square().sum(-1, keepdim=True) + y.square().sum(-1).unsqueeze(-2) - 2 * x @ y.mT) / {D}",
        is_distance=True,
    ),
    "differences": _over_coordinates("s = ((<x> - <y>) ** 2).sum(-1) / {D}", allows_self=True, weight=2),
    "norm": _over_coordinates("s = (<x> - <y>).norm(dim=-1) / {D} ** 0.5"),
    "scaled-differences": _over_coordinates("s = ((<x> - <y>) / scales).square().mean(-1)"),
    "l1": _over_coordinates("s = (<x> - <y>).abs().mean(-1)"),
    "cdist-l1": _over_coordinates("s = torch.cdist(x, y, p=1) / {D}", is_complete=False, nanoseconds=1),
    "chebyshev": _over_coordinates("s = (<x> - <y>).abs().amax(-1) / 2"),
    "mahalanobis": Score(
        "s = ((<x> - <y>) @ metric).square().mean(-1)", "D", "DD", is_distance=True, most_width=128
    ),
    "quadratic-form": Score(
        "d = <x> - <y>; s = ((d @ (metric @ metric.T)) * d).sum(-1) / {D}",
        "D",
        "DD",
        is_distance=True,
        most_width=128,
    ),
    "mixture": Score(
        "s = torch.einsum('...nkd,kde->...nke', <x> - <y>, factors).square().mean(-1)",
        "D",
        "DD",
        is_distance=True,
        most_width=48,
    ),
    "additive": Score("a, b = x @ left, y @ right; s = torch.tanh(<a> + <b>) @ readout", "H", "H"),
    "mlp": Score(
        "a, b = x @ left, y @ right; s = F.relu(F.relu(<a> + <b>) @ hidden) @ readout", "H", "HH", weight=2
    ),
    "mlp-of-differences": Score("s = F.gelu((<x> - <y>) @ left) @ readout", "H", "DH", most_width=128),
    "gated": Score(
        "z = <x> * <y>; s = (F.silu(z @ left) * (z @ right)) @ readout", "H", "DH", most_width=128
    ),
    "maxsim": Score(
        "s = torch.einsum('...iad,...jbd->...ijab', queries, keys).amax(-1).mean(-1) / {D} ** 0.5",
        "KK",
        "KKD",
        most_width=256,
    ),
    "heads": Score(
        "s = torch.einsum('...ihd,...jhd->...ijh', queries, keys).relu() @ mix / {D} ** 0.5",
        "K",
        "KD",
        most_width=256,
    ),
    "bilinear": Score(
        "s = torch.tanh(torch.einsum('...id,kde,...je->...ijk', x, forms, y) / {D} ** 0.5) @ mix",
        "K",
        "KD",
        most_width=256,
    ),
}

# These turn a distance into a similarity.
KERNELS = (
    "s = -s",
    "s = -s / 0.5",
    "s = torch.exp(-s)",
    "s = 1 / (1 + s)",
    "s = (1 + s) * torch.exp(-s)",
    "s = -torch.log1p(s)",
    "s = (1 + s / 2) ** -1.5",
)
MAPS = (
    "s = s / temperature",
    "s = s + bias",
    "s = s * mass[:, None]",
    "s = 3 * torch.tanh(s / 3)",
    "s = torch.sigmoid(s)",
    "s = F.softplus(s)",
    "s = F.gelu(s)",
    "s = F.leaky_relu(s, 0.2)",
    "s = torch.cos(2 * s)",
    "s = (1 + s / 4) ** 2",
    "s = s.clamp(max=4)",
    "s = s - (<i> - <j>).abs().to(torch.promote_types(s.dtype, torch.float32)).log1p().to(s.dtype) / 8",
    "s = s - s.mean(-1, keepdim=True)",
)
# What is kept. Each needs as many rows as columns if it compares indices, and leaves no row or column empty.
MASKS = (
    "<i> >= <j>",
    "(<i> - <j>).abs() < 256",
    "<i> != <j>",
    "groups_x[:, None] == groups_y",
    "groups_x[:, None] != groups_y",
)


@dataclass(frozen=True)
class Reduction:
    """The last of its lines is an expression."""

    lines: str
    # What a masked pair becomes, if a mask makes sense.
    fill: str | None = None
    is_square: bool = False
    weight: int = 1


NOTHING, NEVER = "0", "-torch.inf"
REDUCTIONS = {
    "sum": Reduction("s.sum(-1)", NOTHING),
    "column-mean": Reduction("s.mean(-2)", NOTHING),
    "mean-square": Reduction("s.square().mean()", NOTHING),
    "product": Reduction("s.to(v.dtype) @ v", NOTHING, weight=3),
    "transposed-product": Reduction("s.to(u.dtype).mT @ u", NOTHING),
    "smoother": Reduction("w = s.sigmoid(); (w / w.sum(-1, keepdim=True)).to(v.dtype) @ v", NEVER),
    "logsumexp": Reduction("s.logsumexp(-1)", NEVER, weight=2),
    "column-logsumexp": Reduction("s.logsumexp(-2)", NEVER),
    "attention": Reduction("s.softmax(-1).to(v.dtype) @ v", NEVER, weight=4),
    "column-attention": Reduction("s.softmax(-2).to(u.dtype).mT @ u", NEVER),
    "cross-entropy": Reduction("F.cross_entropy(s.flatten(0, -2), targets.flatten())", weight=2),
    "contrastive": Reduction(
        "-(s.log_softmax(-1) + s.log_softmax(-2)).diagonal(dim1=-2, dim2=-1).mean()", is_square=True
    ),
    "binary-cross-entropy": Reduction(
        "same = (groups_x[:, None] == groups_y).to(s.dtype).expand_as(s); "
        "F.binary_cross_entropy_with_logits(s, same)"
    ),
    "hinge": Reduction("F.relu(0.2 + s - s.gather(-1, targets[..., None])).mean(-1)"),
    "entropy": Reduction("-(s.softmax(-1) * s.log_softmax(-1)).sum(-1)"),
    "deviation": Reduction("s.std(-1)"),
    "amax": Reduction("s.amax(-1)", NEVER),
    "max": Reduction("s.max(-2).values", NEVER),
    "chamfer": Reduction("s.amax(-1).mean() + s.amax(-2).mean()", NEVER),
    "topk": Reduction("s.topk({K}).values", weight=2),
    "dual-softmax": Reduction("(s.softmax(-1) * s.softmax(-2)).sum(-1)", NEVER),
    "symmetric-normalisation": Reduction(
        "w = s.sigmoid(); "
        "(w * w.mean(-1, keepdim=True).rsqrt() * w.mean(-2, keepdim=True).rsqrt()).to(v.dtype) @ v"
    ),
    "sinkhorn": Reduction(
        "f = -s.logsumexp(-1, keepdim=True); g = -(s + f).logsumexp(-2, keepdim=True); "
        "f = -(s + g).logsumexp(-1, keepdim=True); (s + f + g).exp().to(v.dtype) @ v",
        NEVER,
    ),
}
