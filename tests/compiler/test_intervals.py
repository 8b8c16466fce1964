"""Every value that torch computes lies in its interval, and the intervals are tight enough to be of use."""

import functools
import math
import random

import pytest
import torch

from lazyops._codegen import ir
from lazyops._codegen.analysis.intervals import AtRunTime, Intervals, between
from lazyops._codegen.ir import dtypes, ops
from lazyops._codegen.ir.elementwise import lower_map
from lazyops._codegen.transform import simplify
from tests.sampling import IS_THOROUGH

F32, F64, I32, I64 = torch.float32, torch.float64, torch.int32, torch.int64
DTYPES = [F32, F32, F32, F64, I32, I32, I64, I64, torch.uint8, torch.int8, torch.int16, torch.bool]
POINTS = 256
OF_PASSES = ("add_product", "rounded_add", "rounded_mul", "fast_div", "fast_sqrt", "fmin", "within_float32")
OPS = ops.OF_FORMULAS | {name: ops.OF_EXPRESSIONS[name] for name in OF_PASSES}
COMMON = ["add", "sub", "mul", "div", "where", "minimum", "maximum", "lt", "remainder", "floor_divide"]
APPROXIMATE = {"fast_div", "fast_sqrt", "exp", "exp2", "log", "rsqrt", "tanh", "erfc", "sin", "pow", "hypot"}

SPELLINGS = {
    **{op: getattr(torch, f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    **{op: functools.partial(torch.Tensor.view, dtype=kind.gives) for op, kind in ops.BITCASTS.items()},
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "quotient": functools.partial(torch.div, rounding_mode="trunc"),
    "add_product": lambda a, b, c: (a.double() + b.double() * c.double()).to(a.dtype),
    "within_float32": lambda x: torch.where(
        x.isfinite() & (x != 0), x.abs().clamp(1.2e-38, 3.4e38).copysign(x), x
    ),
}


class Machine:
    """Evaluates with torch. It may fuse products into sums, flush subnormal numbers and miss by some ulps."""

    def __init__(self, leaves, fuses=False, flushes=False, ulps=0):
        self.values, self.fuses, self.flushes, self.ulps = dict(leaves), fuses, flushes, ulps

    def __call__(self, node):
        if node not in self.values:
            self.values[node] = self.computed(node)
        value = self.values[node]
        if self.flushes and node.dtype in (F32, F64):
            return torch.where(value.abs() < torch.finfo(node.dtype).tiny, value * 0, value)
        return value

    def computed(self, node):
        if isinstance(node, ir.Const | ir.Size):
            return torch.tensor([node.value], dtype=F64 if node.dtype.is_floating_point else I64).to(
                node.dtype
            )
        if isinstance(node, ir.Part):
            return self.folded(node.fold, node.position)
        args = [self(arg) for arg in node.args]
        if node.op == "cast":
            return args[0].to(node.dtype)
        if self.fuses and node.op == "add" and node.dtype == F32 and ir.is_op(node.args[1], "mul"):
            return SPELLINGS["add_product"](args[0], *map(self, node.args[1].args))
        function = SPELLINGS.get(node.op) or getattr(torch, node.op.split("_")[-1])
        value = function(*args)
        if node.op in APPROXIMATE and node.dtype.is_floating_point:
            value = value * (1 + self.ulps * torch.finfo(node.dtype).eps)
        return value

    def folded(self, fold, position):
        def term(k):
            (at,) = ir.substitute(fold.operands[:1], fold.var, ir.const(k, fold.var.dtype))
            return self(at)

        terms = torch.stack(torch.broadcast_tensors(*map(term, range(fold.var.extent))))
        if fold.reduction == "sum":
            return functools.reduce(torch.add, terms)
        return getattr(terms, fold.reduction.removeprefix("arg"))(0)[position].to(
            fold.operands[position].dtype
        )


def special_values(dtype):
    if dtype == torch.bool:
        return [False, True]
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = [0.0, info.tiny / 8, info.tiny, info.tiny**0.5, 0.1, 0.5, 1.0, 1 + info.eps, 3.0, 88.7, 255.5]
        sizes += [2.0**31, 2.0**63, info.max**0.5, info.max, math.inf]
        return [sign * size for size in sizes for sign in (1, -1)]
    info = torch.iinfo(dtype)
    near = [
        edge + step
        for edge in (0, 7, 31, 63, 2**31, info.min, info.max, info.max // 2)
        for step in (-1, 0, 1)
    ]
    return [sign * x for x in near for sign in (1, -1) if info.min <= sign * x <= info.max]


class Case:
    """A random expression, and for each leaf its ends and points between them."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.ends, self.points, self.made = {}, {}, []
        self.root = self.expression(self.random.choice(DTYPES), self.random.randint(1, 4))

    def number(self, dtype):
        if dtype == torch.bool or self.random.random() < 0.35:
            return self.random.choice(special_values(dtype))
        if dtype.is_floating_point:
            return self.random.gauss(0.5, 1) * self.random.choice([1, 1, 30])
        return self.random.randint(-6 * dtype.is_signed, self.random.choice([5, 100]))

    def leaf(self, dtype):
        if self.random.random() < 0.2:
            return ir.const(self.number(dtype), dtype)
        low, high = sorted([self.number(dtype), self.number(dtype)])
        high = low if self.random.random() < 0.2 else high
        inside = [x for x in special_values(dtype) if low <= x <= high] + [low, high] * 8
        inside += [min(max(self.number(dtype), low), high) for _ in range(24)]
        if dtype.is_floating_point and self.random.random() < 0.05:
            low, inside = math.nan, [*inside, math.nan, math.nan]
        symbol = ir.symbol(f"x{len(self.ends)}", dtype)
        self.ends[symbol] = low, high
        self.points[symbol] = torch.tensor(self.random.choices(inside, k=POINTS), dtype=dtype)
        return symbol

    def expression(self, dtype, depth):
        earlier = [node for node in self.made if node.dtype == dtype]
        if earlier and self.random.random() < 0.35:
            return self.random.choice(earlier)
        self.made.append(self.operation(dtype, depth - 1) if depth else self.leaf(dtype))
        return self.made[-1]

    def operation(self, dtype, depth):
        choice, other = self.random.random(), self.random.choice(DTYPES)
        if choice < 0.12:
            value = self.expression(other, depth)
            return lower_map(
                "cast", [value], self.random.choice([F32, *dtypes.HALVES]) if dtype == F32 else dtype
            )
        if choice < 0.2 and dtype in (F32, F64, I64):
            return self.fold(dtype, depth)
        while True:
            name = self.random.choice(COMMON if self.random.random() < 0.4 else sorted(OPS))
            op = OPS[name]
            shared = self.random.choice(DTYPES) if op.gives else dtype
            if (op.gives or dtype) == dtype and shared in op.among and ("f" not in op.takes or dtype == F32):
                args = [self.expression(torch.bool if x == "b" else shared, depth) for x in op.takes]
                return ir.apply(name, *args) if name in (*OF_PASSES, "pow") else lower_map(name, args, dtype)

    def fold(self, dtype, depth):
        over = ir.var(4 - depth, len(self.made), self.random.randint(2, 6), I64)
        first, second = self.expression(dtype, depth), self.expression(dtype, depth)
        term = ir.apply(
            "where", ir.apply("lt", over, ir.const(self.random.randint(0, 6), I64)), first, second
        )
        name = self.random.choice(["sum", "sum", "max", "min", *["argmax"] * (dtype == I64)])
        return ir.parts(ir.fold(name, over, [term, over] if name == "argmax" else [term]))[-1]


def assert_inside(values, interval, evaluate, node):
    low, high, may_be_nan = (evaluate(end.expr) for end in interval)
    values = values.to(low.dtype)
    inside = torch.where(values != values, may_be_nan, (low <= values) & (values <= high))
    assert inside.all() and low <= high, (getattr(node, "op", node), low, high, values[~inside][:3])


@pytest.mark.parametrize("at_run_time", [False, True], ids=["as numbers", "as expressions"])
def test_every_value_lies_in_its_interval(at_run_time):
    for seed in range(10_000 if IS_THOROUGH else 600):
        check_case(seed, at_run_time)


def check_case(seed, at_run_time):
    case, given, ends = Case(seed), {}, {}
    for leaf, pair in case.ends.items():
        # Known ends and others meet in one rule.
        is_late = at_run_time and case.random.random() < 0.8
        names = [ir.symbol(f"{leaf.name}_{side}", leaf.dtype) for side in ("low", "high")]
        ends |= {name: torch.tensor([end], dtype=leaf.dtype) for name, end in zip(names, pair, strict=True)}
        given[leaf] = between(*(names if is_late else (ir.const(end, leaf.dtype) for end in pair)))
    known, of_ends = (AtRunTime if at_run_time else Intervals)(given), Machine(ends, fuses=seed % 2 == 0)
    rough = Machine(case.points, fuses=True, flushes=seed % 3 == 0, ulps=case.random.choice([-4, 4]))
    for machine in (Machine(case.points), rough):
        for node in ir.walk([case.root]):
            if not node.free and not isinstance(node, ir.Fold):
                assert_inside(machine(node), known[node], of_ends, node)


def test_simplifying_changes_no_value():
    changed = 0
    for seed in range(500):
        case = Case(seed)
        given = {x: between(*(ir.const(end, x.dtype) for end in pair)) for x, pair in case.ends.items()}
        (simpler,), machine = simplify.decided([case.root], Intervals(given)), Machine(case.points)
        values = torch.broadcast_tensors(machine(simpler), machine(case.root))
        torch.testing.assert_close(*values, rtol=0, atol=0, equal_nan=True)
        changed += simpler is not case.root
    assert changed > 50


I, J = (ir.var(0, axis, 1000, I32) for axis in range(2))  # noqa: E741


def call(op, *args):
    dtype = next(arg.dtype for arg in reversed(args) if isinstance(arg, ir.Expr) and arg.dtype != torch.bool)
    return lower_map(op, [x if isinstance(x, ir.Expr) else ir.const(x, dtype) for x in args], dtype)


def span(low, high, dtype=I32):
    return between(ir.const(low, dtype), ir.const(high, dtype))


def numbers(interval):
    return tuple(end.value for end in interval)


GAP = call("sub", I, J)


@pytest.mark.parametrize(
    ("index", "low", "high"),
    [
        (call("sub", call("add", I, J), I), 0, 999),
        (call("sub", I, I), 0, 0),
        (call("abs", GAP), 0, 999),
        (call("mul", GAP, GAP), 0, 999**2),
        (call("add", call("clamp_max", call("clamp_min", GAP, -8), 8), 8), 0, 16),
        (call("where", call("lt", GAP, 0), call("add", GAP, 1000), GAP), 0, 999),
        (call("remainder", ir.symbol("data", I64), 7), 0, 6),
        (call("remainder", GAP, -7), -6, 0),
        (call("floor_divide", call("sub", I, 4), 2), -2, 497),
        (call("bitwise_right_shift", I, J), 0, 999),
        (call("and", ir.symbol("data", I32), 255), 0, 255),
        (ir.cast(ir.symbol("data", torch.uint8), I64), 0, 255),
        (call("mul", I, 2**22), -(2**31), 2**31 - 1),
        (ir.part(ir.fold("argmax", J, [ir.symbol("data", F32), J]), 1), 0, 999),
        (ir.part(ir.fold("sum", J, [ir.cast(ir.apply("lt", I, J), I64)]), 0), 0, 1000),
    ],
)
def test_indices_are_bounded_exactly(index, low, high):
    assert numbers(Intervals()[index]) == (low, high, False)


def test_an_op_without_a_rule_may_give_anything():
    x = ir.symbol("x", F32)
    assert numbers(Intervals({x: span(1, 2, F32)})[ir.apply("power_of_two", x)]) == (
        -math.inf,
        math.inf,
        True,
    )


def test_a_causal_mask_is_decided_off_the_diagonal():
    mask, outcomes = ir.apply("le", J, I), {}
    for row in range(3):
        for column in range(3):
            tile = {I: span(64 * row, 64 * row + 63), J: span(64 * column, 64 * column + 63)}
            outcomes[row, column] = Intervals(tile).decided(mask)
    assert outcomes == {(r, c): None if r == c else c < r for r in range(3) for c in range(3)}


def test_a_window_is_decided_at_run_time_by_a_few_integer_ops():
    width, tiles = ir.param(0, I64), [ir.var(0, 2 + axis, 16, I32) for axis in range(2)]
    starts = [call("mul", tile, 64) for tile in tiles]
    given = {x: between(start, call("add", start, 63)) for x, start in zip((I, J), starts, strict=True)}
    gap = call("sub", ir.cast(I, I64), ir.cast(J, I64))
    interval = AtRunTime(given, tiles)[ir.apply("and", call("ge", gap, 0), call("lt", gap, width))]
    is_full, is_needed = simplify.decided([interval.low.expr, interval.high.expr], Intervals())
    assert sum(isinstance(node, ir.Apply) for node in ir.walk([is_full, is_needed])) <= 16

    machine = Machine(
        {tiles[0]: torch.tensor([5]).int(), tiles[1]: torch.arange(7).int(), width: torch.tensor([130])}
    )
    assert machine(is_full).tolist() == [0, 0, 0, 0, 1, 0, 0]
    assert machine(is_needed).tolist() == [0, 0, 1, 1, 1, 1, 0]


def test_documents_are_told_apart_by_their_ranges():
    own, other = ir.symbol("own", I64), ir.symbol("other", I64)
    ranges = [((2, 3), (4, 9)), ((2, 2), (2, 2)), ((2, 3), (3, 4))]
    tiles = (Intervals({own: span(*a, I64), other: span(*b, I64)}) for a, b in ranges)
    assert [tile.decided(ir.apply("eq", own, other)) for tile in tiles] == [False, True, None]


def test_the_distance_between_two_boxes():
    """The boxes are read in the kernel, by the coordinate that the distance sums over."""
    k = ir.var(1, 0, 3, I32)
    buffers = [ir.Buffer(name, (1000, 3), (3, 1), F32) for name in ("x", "y", "x_box", "y_box")]
    x, y = ir.load(buffers[0], [I, k]), ir.load(buffers[1], [J, k])
    boxes = [[ir.load(buffer, [ir.const(end, I32), k]) for end in range(2)] for buffer in buffers[2:]]
    gap = call("sub", x, y)
    squared = ir.part(ir.fold("sum", k, [call("mul", gap, gap)]), 0)
    known = AtRunTime({x: between(*boxes[0]), y: between(*boxes[1])})

    corners = torch.tensor([[[0.0, 0, 0], [1, 1, 1]], [[4, -6, 0.5], [5, -4, 2]]])
    machine = Machine(
        {
            ir.substitute([boxes[side][end]], k, ir.const(axis, I32))[0]: corners[side, end, axis][None]
            for side in range(2)
            for end in range(2)
            for axis in range(3)
        }
    )
    low, high, may_be_nan = (machine(end.expr).item() for end in known[call("sqrt", squared)])
    assert (low, high, may_be_nan) == (pytest.approx(5, 1e-4), pytest.approx(78**0.5, 1e-4), False)
    # Beyond a cutoff the terms are exactly 0, so that the tile can be skipped.
    compact = call("relu", call("sub", 24, squared))
    assert [machine(end.expr).item() for end in known[call("mul", compact, compact)]] == [0, 0, False]
    assert machine(known[call("exp", call("neg", squared))].high.expr).item() == pytest.approx(
        math.exp(-25), 1e-3
    )
