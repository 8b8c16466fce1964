"""Small programs of views, copies, writes and hooks, drawn from a seed, and all that can be seen of a run.

A program is Python source, so that `fuse` finds some of them pure and skips their bodies.
"""

import itertools
import random
import re

import numpy as np
import torch
import torch.nn.functional as F

SHAPES = [(4, 4), (4, 4), (4, 4), (4,), (4, 1), (2, 4, 4), (4, 2, 4), ()]
VIEWS = [
    "{a}.mT", "{a}.mT", "{a}.transpose(0, -1)", "{a}[None]", "{a}[..., None]", "{a}[1]", "{a}[..., 1]",
    "{a}[1:]", "{a}[::2]", "{a}.reshape(-1)", "{a}.flatten()", "{a}.view(-1)", "{a}.reshape(-1, 4)",
    "{a}.view(2, -1)", "{a}.diagonal()", "{a}.expand(4, *{a}.shape)", "{a}.detach()", "{a}.squeeze()",
    "{a}.unbind(0)[1]", "{a}.chunk(2, -1)[1]", "{a}.unfold(-1, 2, 1)", "{a}.movedim(0, -1)", "{a}.ravel()",
    "{a}.narrow(0, 1, 2)",
]  # fmt: skip
COPIES = [
    "{a}.contiguous()", "{a}.contiguous()", "{a}.clone()", "{a}.clone(memory_format=torch.contiguous_format)",
    "{a}.double()", "{a}.to(torch.float64, copy=True)", "torch.zeros_like({a})", "torch.ones_like({a}) * 3",
    "{a}.flip(0)", "{a}.roll(1, 0)", "torch.cat([{a}, {b}])", "torch.stack([{a}, {b}], -1)", "{a}[[1, 0, 1]]",
    "{a}[..., index]", "{a}.repeat(2, 1, 1)", "{a}.tril()", "{a}.index_select(0, index)",
]  # fmt: skip
FORMULAS = [
    "{a} * 2", "{a} + {b}", "{a} + {b}", "{a} * {b}", "{a} * {b}", "{a} - {b}", "{a}.sin()", "{a}.tanh()",
    "-{a}", "{a} ** 2", "{a} / ({b} ** 2 + 1)", "{a}.sum(0)", "{a}.sum(-1, keepdim=True)", "{a}.sum()",
    "{a}.mean(-1)", "{a}.logsumexp(0)", "{a}.softmax(-1)", "{a}.cumsum(0)", "{a} @ {b}", "{a} @ {b}.mT",
    "{a}.cos().exp()", "torch.where({a} > 0.123, {a}, {b})", "{a}.masked_fill({b} > 0.123, 2)",
    "F.softplus({a})", "{a}.var(0)", "torch.einsum('ij,kj->ki', {a}, {b})",
    "torch.einsum('...i,...i->...', {a}, {b})", "torch.outer({a}, {b})", "{a}[..., None] - {b}[..., None, :]",
    "F.linear({a}, {b})", "torch.lerp({a}, {b}, 0.3)",
]  # fmt: skip
IN_TORCH = ["{a}.erf().digamma().nan_to_num(0, 0, 0).atan()", "torch.special.i0({a}.sin())", "doubled({a})"]
WRITES = [
    "{a}.add_(1)", "{a}.mul_(2)", "{a} += {b}.clone()", "{a} *= {b}.sin()", "{a}.sin_()", "{a}.zero_()",
    "{a}[0] = 3", "{a}[..., 1] = {b}.sum()", "{a}.copy_({b} * 2)", "{a}.masked_fill_({b} > 0.123, 1)",
    "{a}.data.mul_(3)", "bump({a}.detach())", "scripted_bump({a})", "{a}.detach().numpy()[...] += 1",
    "torch._foreach_mul_([{a}], 2.0)", "torch.mul({a}.detach(), 2, out={a}.detach())",
    "with torch.no_grad(): {a}.sub_(2)",
]  # fmt: skip
LOOKS = ["{a}.tolist()", "{a}.sum().item()", "seen.append(({a}.is_contiguous(), {a}.requires_grad))"]
HOOKS = ["hook({a})", "kept.append({a})"]
KINDS = [(VIEWS, 5), (COPIES, 2), (FORMULAS, 7), (IN_TORCH, 0.5), (WRITES, 3), (LOOKS, 0.7), (HOOKS, 1)]


@torch.library.custom_op("lazyops_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


scripted_bump = torch.jit.CompilationUnit("def bump(x):\n  x.add_(1)\n").bump


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


def hook(tensor):
    if type(tensor) is torch.Tensor:
        _ = tensor.grad_fn  # or torch crashes, on a view whose base has been written to
    tensor.register_hook(lambda gradient: None if gradient is None else gradient * 3)


def layout(tensor):
    """The stride of an axis with one element means nothing."""
    return tuple(step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def addresses(tensor):
    steps = [np.arange(size) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return {tensor.data_ptr() + tensor.itemsize * int(sum(place)) for place in itertools.product(*steps)}


class Program:
    def __init__(self, seed):
        self.seed, self._random = seed, random.Random(seed)
        draw = self._random
        self._inputs = [
            (shape, draw.sample(range(len(shape)), len(shape)), draw.random() < 0.6)
            for shape in draw.choices(SHAPES, k=3)
        ]
        self._shares_memory = draw.random() < 0.15
        kinds = KINDS[:3] if draw.random() < 0.35 else KINDS
        self.lines, self.names = [], ["x", "y", "z"]
        self.returned = self.names[:1]
        for _ in range(draw.randint(2, 10)):
            for _attempt in range(10):
                if self._extend(draw.choices(*zip(*kinds, strict=True))[0]):
                    break
        self.returned = [self.names[-1], *draw.sample(self.names, draw.choice([0, 0, 1, 2]))]

    def _extend(self, kind):
        """Add a line, unless plain torch refuses it."""
        a, b = (self.names[-1 - int(self._random.triangular(0, len(self.names), 0))] for _ in range(2))
        line = self._random.choice(kind).format(a=a, b=b)
        gives_value = kind in (VIEWS, COPIES, FORMULAS, IN_TORCH)
        name = f"v{len(self.names)}"
        self.lines.append(f"{name} = {line}" if gives_value else line)
        # Neither is defined where elements share memory.
        self.returned = [name if gives_value else a]
        try:
            (value,) = self.function()(*self.arguments(0)[1])
            is_sound = value.isfinite().all() and 0 < value.numel() <= 512
            is_sound = is_sound and (kind is not WRITES or len(addresses(value)) == value.numel())
        except (RuntimeError, IndexError, TypeError):
            is_sound = False
        if not is_sound:
            self.lines.pop()
        self.names += [name] * (is_sound and gives_value)
        return is_sound

    def __str__(self):
        body = [*self.lines, f"return {', '.join(self.returned)},"]
        return "\n    ".join(["def program(x, y, z):", *body])

    def function(self):
        scope = {"torch": torch, "F": F, "index": torch.tensor([1, 0, 0]), "seen": [], "kept": []}
        scope |= {
            "hook": hook,
            "bump": bump,
            "scripted_bump": scripted_bump,
            "doubled": lambda x: Doubled.apply(x),
        }
        exec(str(self), scope)
        return scope["program"]

    def arguments(self, call):
        """The leaves, and arguments made of them that can be written to."""
        generator, leaves = torch.Generator().manual_seed(self.seed + call), []
        for shape, order, needs_gradient in self._inputs:
            values = torch.randn([shape[axis] for axis in order], dtype=torch.float64, generator=generator)
            leaves.append(values.permute(np.argsort(order).tolist()).requires_grad_(needs_gradient))
        arguments = [leaf.clone() for leaf in leaves]
        if self._shares_memory:
            array = torch.randn(5, 4, dtype=torch.float64, generator=generator).numpy()
            arguments[1:] = torch.from_numpy(array[:4]), torch.from_numpy(array[1:])
        return leaves, arguments

    @property
    def is_one_formula(self):
        """Otherwise gradients meet between programs, in an order that decides the strides of their sum."""
        templates = itertools.chain(IN_TORCH, WRITES, LOOKS, HOOKS)
        marks = {re.sub(r"\\\{[ab]\\\}", r"\\w+", re.escape(template)) for template in templates}
        return len(self.returned) == 1 and not any(
            re.search(mark, line) for mark in marks for line in self.lines
        )

    def observe(self, function, scope, call):
        """`scope` has the globals of the function under any decorator."""
        scope["seen"].clear(), scope["kept"].clear()
        leaves, arguments = self.arguments(call)
        results = function(*arguments)
        tensors = [*results, *scope["kept"], *arguments]
        for tensor in (*results, *scope["kept"])[call:]:
            if tensor.requires_grad:
                hook(tensor)
        # First, since a pairwise value that is kept has no address until it is read.
        values = [tensor.detach().clone() for tensor in tensors]
        pairs = list(itertools.combinations([(each, addresses(each)) for each in tensors], 2))
        facts = {
            "values": values,
            "kinds": [(type(tensor), layout(tensor), tensor.requires_grad) for tensor in tensors],
            "sharing": [not a[1].isdisjoint(b[1]) for a, b in pairs],
            "seen": list(scope["seen"]),
        }
        if call:  # as a buffer is refilled for the next batch
            with torch.no_grad():
                arguments[self.seed % 3].add_(1)
        outputs = [tensor for tensor in tensors[:-3] if tensor.requires_grad]
        return facts, outputs, [leaf for leaf in leaves if leaf.requires_grad]

    def gradients(self, outputs, leaves, call):
        """From one backward pass or from one for each result. None if torch refuses."""
        generator = torch.Generator().manual_seed(call)
        seeds = [torch.randn(each.shape, dtype=each.dtype, generator=generator) for each in outputs]
        seeds = [seed.mT.contiguous().mT if call and seed.ndim > 1 else seed for seed in seeds]
        pairs = list(zip(outputs, seeds, strict=True))
        passes = [[pair] for pair in pairs] if self.seed % 2 else [pairs] * bool(pairs)
        found = []
        for each in passes if leaves else ():
            roots, given = zip(*each, strict=True)
            found.append(torch.autograd.grad(roots, leaves, given, allow_unused=True))
        return found
