"""A seed's formula: its source, drawn from the grammar, and sizes at which dense torch takes a set time."""

import math
import random
import re
from dataclasses import dataclass
from functools import cached_property

import torch

from benchmarks.cliffs import grammar
from benchmarks.promises import HALVES
from benchmarks.workloads import dtype_name

DTYPES = {torch.float32: 9, torch.bfloat16: 6, torch.float16: 3, torch.float64: 2}
ORDERS = {0: 45, 1: 48, 2: 7}
WORK_OF_ORDER = (1, 3, 9)
SHORTEST_AXIS, GROUPS = 40, 7


@dataclass(frozen=True)
class Machine:
    """Rough figures, for sizing alone. Rates are for a millisecond."""

    milliseconds: tuple[float, float]
    bytes_moved: float
    multiplications: dict
    # Elements that a compiler computes without storing them. None where the peer is eager.
    fused_elements: float | None
    # The most that the float64 reference holds at once, and that one stored value or input may have.
    reference_elements: int
    value_bytes: int
    input_elements: int


MACHINES = {
    "cuda": Machine(
        (3, 15), 2.5e9, dict(zip(DTYPES, (2e10, 2e11, 2e11, 2e10), strict=True)), 3e9, 2**32, 2**32, 2**26
    ),
    "cpu": Machine(
        (25, 80), 8e6, dict(zip(DTYPES, (4e7, 4e7, 4e6, 2e7), strict=True)), None, 2**28, 2**28, 2**23
    ),
}


@dataclass(frozen=True)
class Formula:
    label: str
    score: grammar.Score
    # The lines up to the score `s`, and those after it.
    head: tuple[str, ...]
    tail: tuple[str, ...]
    sizes: dict
    dtype: torch.dtype
    # Of the derivatives that are taken.
    order: int
    is_self: bool

    @cached_property
    def names(self):
        used = set(re.findall(r"\w+", "\n".join(self.head + self.tail))) - ({"y"} if self.is_self else set())
        return [name for name in grammar.INPUTS if name in used]

    @property
    def source(self):
        return _definition(self.names, ("y = x",) * self.is_self + self.head + self.tail)

    @property
    def description(self):
        letters = {letter for name in self.names for letter in grammar.INPUTS[name][0]} | {"M"}
        sizes = " ".join(
            f"{letter}={size}" for letter, size in self.sizes.items() if size and letter in letters
        )
        derivatives = ("", ", gradients", ", second order")[self.order]
        return f"{self.label}; {dtype_name(self.dtype)}{derivatives}; {sizes}"

    def function(self):
        return _defined(self.source)

    def stages(self):
        """The score, and the rest. Both take the inputs by name, and the second `s` too."""
        names = list(dict.fromkeys([*self.names, *["y"] * self.is_self]))
        return (
            _defined(_definition(names, (*self.head, "return s"))),
            _defined(_definition(["s", *names], self.tail)),
        )

    def shape_of(self, name):
        return tuple(self.sizes[letter] for letter in grammar.INPUTS[name][0] if self.sizes[letter])

    def inputs(self, device):
        """The same ones in every process."""
        torch.manual_seed(0)
        with torch.device(device):
            return [self._drawn(grammar.INPUTS[name][1], self.shape_of(name)) for name in self.names]

    def for_each_pair(self, letters):
        return math.prod(self.sizes[letter] for letter in letters)

    def _drawn(self, kind, shape):
        if kind == "column":
            return torch.randint(self.sizes["M"], shape)
        if kind == "group":
            return torch.randperm(*shape) % GROUPS
        if kind == "positive":
            return (0.5 + torch.rand(shape)).to(self.dtype)
        return (torch.randn(shape) / (shape[-2:][0] ** 0.5 if kind == "weight" else 1)).to(self.dtype)


def draw(seed, device_type, scale=1.0):
    """The source and the widths depend on the seed alone. `scale` is a factor for the number of pairs."""
    rng = random.Random(seed)
    dtype, order = _weighted(rng, DTYPES), _weighted(rng, ORDERS)
    is_demanding = dtype in HALVES or order == 2
    scores = {
        name: each.weight for name, each in grammar.SCORES.items() if each.is_complete or not is_demanding
    }
    score = grammar.SCORES[score_name := _weighted(rng, scores)]
    weights = {name: each.weight for name, each in grammar.REDUCTIONS.items()}
    reduction_names = list(dict.fromkeys(_weighted(rng, weights) for _ in range(1 + (rng.random() < 0.2))))
    reductions = [grammar.REDUCTIONS[name] for name in reduction_names]

    tail = ["s = s.float()"] * (dtype in HALVES and rng.random() < 0.5)
    tail += [rng.choice(grammar.KERNELS)] * score.is_distance
    tail += rng.sample(grammar.MAPS, rng.choice((0, 0, 1, 1, 2)))
    fill, *other_fills = {each.fill for each in reductions}
    mask = rng.choice(grammar.MASKS) if fill and not other_fills and rng.random() < 0.35 else ""
    if mask:
        spellings = f"s = s.masked_fill(~({mask}), {fill})", f"s = torch.where({mask}, s, {fill})"
        tail.append(rng.choice(spellings))
    results = [f"r{number}" for number in range(len(reductions))]
    for result, reduction in zip(results, reductions, strict=True):
        *steps, last = reduction.lines.split("; ")
        tail += [*steps, f"{result} = {last}"]
    tail.append(f"return {', '.join(results)}")
    if any("<i>" in line for line in tail):
        tail.insert(
            0, "i, j = torch.arange(s.shape[-2], device=s.device), torch.arange(s.shape[-1], device=s.device)"
        )

    is_self = score.allows_self and rng.random() < 0.2
    is_square = is_self or "<i>" in mask or any(each.is_square for each in reductions)
    sizes = {
        "B": rng.choice((2, 3, 8, 12, 32)) if rng.random() < 0.25 else 0,
        "N": 1,
        "M": 1,
        "D": _width(rng, 2, score.most_width),
        "H": _width(rng, 8, 256),
        "K": _width(rng, 2, 32),
        "E": _width(rng, 1, 512),
    }
    head, tail = (tuple(_filled(line, sizes) for line in lines) for lines in (score.lines.split("; "), tail))
    label = " ".join([score_name, *["masked"] * bool(mask), "+".join(reduction_names)])
    formula = Formula(label, score, head, tail, sizes, dtype, order, is_self)
    sizes |= _lengths(rng, formula, MACHINES[device_type], scale, is_square)
    return formula


def _lengths(rng, formula, machine, scale, is_square):
    batch = formula.sizes["B"] or 1
    pairs = scale * _pairs(formula, machine, _log_uniform(rng, *machine.milliseconds)) / batch
    aspect = 1 if is_square or rng.random() < 0.4 else _log_uniform(rng, 1 / 200, 200)
    step = rng.choice((1, 1, 100, 128))

    def length(wanted, letters):
        widths = [
            math.prod(formula.shape_of(n)) for n in formula.names if set(letters) & set(grammar.INPUTS[n][0])
        ]
        found = int(min(wanted, machine.input_elements / max(widths)))
        return max(found // step * step if found > 8 * step else found, SHORTEST_AXIS)

    if aspect == 1:
        return dict.fromkeys("NM", length(pairs**0.5, "NM"))
    rows = length(min((pairs * aspect) ** 0.5, pairs / SHORTEST_AXIS), "N")
    return {"N": rows, "M": length(pairs / rows, "M")}


def _pairs(formula, machine, milliseconds):
    """As many as dense torch gets through in that time, if their values fit."""
    score, size, order = formula.score, formula.dtype.itemsize, formula.order
    widest, text = formula.for_each_pair(score.widest), "\n".join(formula.tail)
    operations = len(re.findall(r"\w\(| [-+*/@<>] | [<>=!]= ", text))
    is_compiled = machine.fused_elements and order < 2
    is_fused = is_compiled and score.is_fusible
    stored = (0 if is_fused else widest) + 1 + operations / 4 if is_compiled else 3 * widest + operations
    multiplications = formula.for_each_pair(score.multiplications) + text.count("@") * formula.sizes["E"]
    moved = size if is_compiled else max(size, 4)  # eager torch is no quicker in halves
    cost = 2 * moved * stored / machine.bytes_moved + multiplications / machine.multiplications[formula.dtype]
    cost += widest / machine.fused_elements if is_compiled else 0
    cost += score.nanoseconds / 1e6
    held = (4, 5 + operations / 2, 15 + 2 * operations + 8 * widest)[order]
    return min(
        milliseconds / (cost * WORK_OF_ORDER[order]),
        machine.reference_elements / held,
        machine.value_bytes / size / (widest / 8 if is_fused and not order else widest),
    )


def _weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def _log_uniform(rng, least, most):
    return least * (most / least) ** rng.random()


def _width(rng, least, most):
    """Half are powers of two."""
    width = _log_uniform(rng, least, most)
    return min(2 ** round(math.log2(width)), most) if rng.random() < 0.5 else round(width)


def _filled(line, sizes):
    batch = ":, " * bool(sizes["B"])
    line = re.sub(r"<([xa])>", rf"\1[{batch}:, None]", line.format(**sizes))
    line = re.sub(r"<([yb])>", rf"\1[{batch}None]", line)
    return line.replace("<i>", "i[:, None]").replace("<j>", "j")


def _definition(parameters, lines):
    return "\n    ".join([f"def formula({', '.join(parameters)}):", *lines])


def _defined(source):
    """The text is the grammar's alone."""
    scope = {"torch": torch, "F": torch.nn.functional, "__name__": __name__}
    exec(compile(source, "<formula>", "exec"), scope)
    return scope["formula"]
