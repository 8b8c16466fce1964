"""Seeded random formulas over pairs of long vectors, as source text that a failing test can print."""

import random
import re

import torch

# Each is of the order of 1. X and Y stand for the two point sets, broadcast against each other.
POSITIVE = [
    "((X - Y) ** 2).sum(-1)",
    "(Y - X).square().sum(-1)",
    "((X - Y) * (X - Y)).mean(-1) * 20",
    "((X + Y) ** 2).sum(-1)",
    "((X - Y) ** 2 * w).sum(-1)",
    "(((X - Y) / w) ** 2).sum(-1)",
    "((X / s - Y / s) ** 2).sum(-1)",
    "((X * w - Y.tanh()) ** 2).sum(-1)",
    "torch.linalg.vector_norm(X - Y, dim=-1)",
    "((X - Y) ** 2).sum(-1).sqrt()",
    "torch.cdist(x, y, compute_mode='donot_use_mm_for_euclid_dist')",
    "((P - Q) ** 2).sum(-1)",
    "((X - Y)[..., 1:] ** 2).sum(-1)",
    "(X - Y).abs().sum(-1) / 8",
]
SIGNED = [
    "(X * Y).sum(-1)",
    "(x @ y.mT)",
    "(X * w * Y).sum(-1)",
    "(P * Q).sum(-1)",
    "(X * Y).sum(-1) / (X.norm(dim=-1) * Y.norm(dim=-1))",
    "(X / X.norm(dim=-1, keepdim=True) * Y).sum(-1)",
    "(X * Y * B[..., None]).sum(-1)",
    "(X * (Y - X)).sum(-1)",
]
SMOOTH = [
    "(-F).exp()",
    "(-F / s**2).exp()",
    "(-0.5 * F * A).exp()",
    "(-F / B).exp()",
    "F * B",
    "A + B - F",
    "F * pairs",
    "F + pairs",
    "F * table[li[:, None], lj]",
    "F * table[lj, 0]",
    "1 / (1 + F * F)",
    "(1 + F * F) ** -1.5",
    "(F + 1) ** 2",
    "(1 + F) * (-F).exp()",
    "F.tanh()",
    "F.sigmoid()",
    "F.cos()",
    "F.square().log1p()",
    "F * (i != j)",
    "F.masked_fill(i == j, 3.0)",
    "torch.where(j <= i + 5, F, 0)",
    "torch.where(li[:, None] == lj, F, -F)",
    "F * (i - j).abs() / 50",
]
KINKED = ["(F - 1).relu()", "F.clamp(max=1.5)", "torch.where(F < 1.7, F, 1.7)", "torch.minimum(F, A + B)"]
JOINS = ["F + G", "F * G", "F - 0.5 * G", "(-F).exp() * G"]
SUMS = [
    "F.sum(-1)",
    "F.sum(-2)",
    "F.mean(-1) * a",
    "F.sum()",
    "F.mean((-1, -2))",
    "F @ v",
    "F @ v",
    "F.mT @ u",
    "(F @ v) / F.abs().sum(-1, keepdim=True)",
    "F @ y",
    "(F[..., None] * (X - Y)).sum(-2)",
    "F.logsumexp(-1)",
    "F.logsumexp(-2)",
    "F.logsumexp((-1, -2))",
    "F.softmax(-1) @ v",
    "F.softmax(-2).mT @ u",
    "F.softmax(-2) @ v",
    "F.masked_fill(j > i, -torch.inf).softmax(-1) @ v",
    "(F.log_softmax(-1) * B).sum(-1)",
    "F.var(-1)",
    "F.norm(dim=-1)",
    "F.sum(-1), (F * F) @ v",
    "F.sum(-1), F.sum(-2)",
    "F",
    "F.mT",
]
EXTREMES = ["F.amin(-1)", "F.amax(-2)", "F.max()", "F.amin(-1).sum() + F.amin(-2).sum()"]
# The key, the axis, and the values and indices along it.
PICKS = [
    "F, -1, *F.min(-1, keepdim=True)",
    "F, -2, *F.max(-2, keepdim=True)",
    "F, -1, F.amin(-1, keepdim=True), F.argmin(-1, keepdim=True)",
    "F, -1, *F.topk(K, -1, largest=False)",
    "F, -2, *F.topk(K, -2, largest=False)",
    "F, -1, *F.topk(K, -1)",
]
COUNTS = ["(F < 1.3).sum(-1)", "(F > 2.1).any(-1)", "(F < 2.1).all(-2)"]
SHORTHAND = {
    "X": "x[..., :, None, :]",
    "Y": "y[..., None, :, :]",
    "P": "p[..., :, None, :]",
    "Q": "q[..., None, :, :]",
    "A": "a[..., :, None]",
    "B": "b[..., None, :]",
    "i": "torch.arange(n, device=x.device)[:, None]",
    "j": "torch.arange(m, device=x.device)",
}
SMALL = {
    "rows": (3, 33, 64, 70),
    "terms": (33, 64, 90, 150),
    "width": (17, 20, 32, 33, 64, 100, 130),
    "columns": (1, 2, 5, 9, 16, 17, 40),
    "k": (1, 2, 5, 17),
}


def _filled(template, **parts):
    return re.sub(r"\b\w\b", lambda name: f"({parts[name[0]]})" if name[0] in parts else name[0], template)


class Formula:
    """`function` takes `tensors`. It returns a tuple, which for a pick ends with the indices."""

    def __init__(self, seed, sizes=SMALL, has_data=True):
        self.random = choices = random.Random(seed)
        self.numbers = torch.Generator("cpu").manual_seed(seed) if has_data else None
        self.kind = choices.choice(["sum"] * 6 + ["pick", "pick", "extreme", "count"])
        self.orders = choices.choice([0, 0, 1, 1, 1, 2]) if self.kind != "count" else 0
        pair = self._pair()
        if choices.random() < 0.25:
            pair = _filled(choices.choice(JOINS), F=pair, G=self._pair())
        endings = {"sum": SUMS, "extreme": EXTREMES, "pick": PICKS, "count": COUNTS}[self.kind]
        ending = choices.choice(endings).replace("K", str(choices.choice(sizes["k"])))
        if self.kind == "pick":
            _, axis, ending = ending.split(", ", 2)
            self.axis = int(axis)
        self.text = f"F = {pair}; return ({ending},)"

        rows, terms, width, other, columns = (
            choices.choice(sizes[name]) for name in ("rows", "terms", "width", "width", "columns")
        )
        left, right = choices.choice([((), ())] * 6 + [((2,), (2,)), ((3,), ()), ((), (2,)), ((2, 1), (2,))])
        half = choices.choice([torch.float16, torch.bfloat16])
        halves = choices.choice([""] * 8 + ["x y p q v u", "y q", "v u"]).split()
        shapes = {
            "x": (*left, rows, width),
            "y": (*right, terms, width),
            "p": (*left, rows, other),
            "q": (terms, other),
            "u": (*left, rows, columns),
            "v": (*right, terms, columns),
            "a": (*left, rows),
            "b": (*right, terms),
            "w": (width,),
            "s": (),
            "pairs": (rows, terms),
            "table": (4, 4),
            "li": (rows,),
            "lj": (terms,),
        }
        body = _filled(self.text, **SHORTHAND)
        self.names = [name for name in shapes if re.search(rf"\b{name}\b", body)]
        self.tensors = [self._tensor(x, shapes[x], half if x in halves else None) for x in self.names]
        # Halves are widened first, since torch would round after every op.
        widening = "".join(f"{x} = {x}.to(torch.promote_types({x}.dtype, torch.float32)); " for x in halves)
        widening = "".join(x for x in re.findall("[^ ].*?; ", widening) if x[0] in self.names)
        namespace = {"torch": torch, "n": rows, "m": terms}
        head = f"({', '.join(self.names)}): {widening}"
        exec(f"def function{head}{body}\ndef key{head}return {_filled(pair, **SHORTHAND)}", namespace)
        self.function, self.key = namespace["function"], namespace["key"]

    def __repr__(self):
        tensors = zip(self.names, self.tensors, strict=True)
        layouts = ", ".join(f"{name} {list(x.shape)} {x.stride()} {x.dtype}" for name, x in tensors)
        return f"{self.text}  # {self.orders} gradients; {layouts.replace(' torch.float32', '')}"

    def _pair(self):
        pair = self.random.choice(POSITIVE + SIGNED)
        for _ in range(self.random.choice([0, 1, 1, 2])):
            pair = _filled(self.random.choice(SMOOTH + KINKED * (self.kind != "extreme")), F=pair)
        return pair

    def _tensor(self, name, shape, dtype):
        layout = self.random.choice(["dense"] * 5 + ["transposed", "sliced", "expanded"])
        if name in ("li", "lj"):
            return torch.randint(4, shape, generator=self.numbers, device="cpu")
        if self.numbers is None:
            values = torch.empty(shape, dtype=dtype, device="cpu")
        elif name in "xypq":
            values = (torch.randn(shape, generator=self.numbers, device="cpu") / shape[-1] ** 0.5).to(dtype)
        else:
            values = (torch.rand(shape, generator=self.numbers, device="cpu") + 0.5).to(dtype)
        if layout == "transposed" and len(shape) > 1:
            return values.mT.contiguous().mT
        if layout == "sliced" and shape:
            return torch.stack([values, values], -1)[..., 1]
        if layout == "expanded" and (len(shape) > 2 or name in ("v", "b", "pairs")):
            return values[:1].expand(shape)
        return values
