"""A program's formulas in index notation, for headers, `repr` and `explain()`."""

from __future__ import annotations

from collections import Counter

from .. import ir
from ..ir import Apply, Buffer, Const, Expr, Fold, Load, Param, Part, Size, Var, dtypes, ranges
from ..ir.formula import BestGroups, Combiner
from ..ir.program import Program
from ..ir.reductions import DOTS, has_shift
from ..ir.tasks import Task
from ..library.source import Names
from . import text
from .text import Text

# A shared subexpression gets a line of its own from this length on, and any other from the second.
SHARED_WIDTH = 16
LINE_WIDTH = 90

_ACTIONS = {
    "store": "{} = {}",
    "add": "{} += {}",
    "max": "{0} = max({0}, {1})",
    "sort": "{} = argsort({})",
    "sort_descending": "{} = argsort({}, descending)",
    "select": "{}... = positions of the best of {}...",
}
_OPERATORS = text.OPERATORS | {"rounded_sub": text.OPERATORS["sub"]}


def buffer_names(program: Program) -> dict[Buffer, str]:
    names = Names()
    written = [target.buffer for task in program.tasks for target in task.targets]
    buffers = dict.fromkeys([*program.inputs, *program.outputs, *written, *program.temporaries()])
    return {buffer: names.new(buffer.name) for buffer in buffers}


def formulas(program: Program, max_lines: int = 24) -> list[str]:
    buffers = buffer_names(program)
    lines = [line for task in program.tasks for line in _TaskNotation(task, buffers).lines()]
    if len(lines) > max_lines:
        lines[max_lines // 2 : -(max_lines // 2)] = ["..."]
    return lines


def describe(buffer: Buffer) -> str:
    return f"{dtypes.name_of(buffer.dtype)} {buffer.shape}"


class _TaskNotation:
    def __init__(self, task: Task, buffers: dict[Buffer, str]) -> None:
        self.task, self.buffers = task, buffers
        self.nodes = task.nodes()
        bound = (fold.var for fold in task.folds())
        self.variables = {v: text.index_name(k) for k, v in enumerate(ir.ordered({*task.axes, *bound}))}
        self.texts: dict[Expr, Text] = {}

    def lines(self) -> list[str]:
        lines: list[str] = []
        uses = Counter(arg for node in self.nodes for arg in set(node.args))
        roots = (*self.task.values, *self.task.targets)
        shown = set(ir.walk(roots, lambda node: node.operands if isinstance(node, Fold) else node.args))
        for node in self.nodes:
            written = self._text(node)
            too_long = len(written.code) > (SHARED_WIDTH if uses[node] > 1 else LINE_WIDTH)
            if too_long and uses[node] and node in shown and isinstance(node, Apply | Part | Load):
                name = f"t{len(lines)}{text.subscript([self.variables[v] for v in ir.ordered(node.free)])}"
                lines.append(f"{name} = {written}")
                written = Text(name)
            self.texts[node] = written
        if self.task.action == "expm":
            result, *operands = (self.buffers[x.buffer] for x in self.nodes[::-1] if isinstance(x, Load))
            return [f"{result} = {'derivative_of_' * (len(operands) - 1)}expm({', '.join(operands[::-1])})"]
        if self.task.action == "compact":
            *coordinates, flag = (self.texts[value] for value in self.task.values)
            row = text.subscript(coordinates)
            return [*lines, f"{self.buffers[self.task.targets[0].buffer]} = every {row} where {flag}"]
        stores = zip(self.task.targets, self.task.values, strict=True)
        form = _ACTIONS[self.task.action]
        return lines + [form.format(self.texts[target], self.texts[value]) for target, value in stores]

    def _text(self, node: Expr) -> Text:
        args = [self.texts[arg] for arg in node.args]
        match node:
            case Var():
                return Text(self.variables[node])
            case Const():
                return Text(str(node.value))
            case Param():
                return Text(f"c{node.slot}")
            case Size():
                return Text(node.role if isinstance(node.role, str) else "n")
            case Load():
                return Text(self.buffers[node.buffer] + text.subscript(args))
            case Fold():
                is_whole_state = isinstance(node.reduction, Combiner) or has_shift(node)
                given = zip(node.operands, args[3:], strict=True)
                more = [code for operand, code in given if is_whole_state and not ir.is_const(operand, 1)]
                return Text(text.listed(more or args[3:4]))
            case Part():
                name = "sum" if node.fold.reduction in DOTS else str(node.fold.reduction)
                if has_shift(node.fold):
                    name = ("max", "sumexp", "softmax_sum")[min(node.position, 2)]
                    own = dict.fromkeys(node.fold.operands[k] for k in (0, node.position))
                    own = own if node.fold.operands[2:] else dict.fromkeys([node.fold])
                    args = [self.texts[each] for each in own if not ir.is_const(each, 1)]
                over = self.variables[node.fold.var] + "_in_ranges" * bool(ranges.sparsity_of(node.fold.span))
                value = text.call(f"{'cum' * node.fold.running}{name}_{over}", *args)
                if isinstance(node.fold.reduction, BestGroups):
                    return Text(f"{value}[{node.position // 2}]")
                is_one_of_several = name == "combine" and len(node.fold.operands) > 1
                return Text(f"{value}[{node.position}]") if is_one_of_several else value
            case Apply(op="cast"):
                return text.call(dtypes.name_of(node.dtype), *args)
            case Apply(op="neg" | "not"):
                return text.prefix("-" if node.op == "neg" else "~", args[0])
            case Apply(op="mul") if node.args[0] is node.args[1]:
                return Text(f"{args[0].at(text.ATOM)}**2", text.UNARY + 1)
            case Apply() if node.op in _OPERATORS:
                return text.infix(args[0], *_OPERATORS[node.op], args[1])
        assert isinstance(node, Apply)
        return text.call(node.op, *args)
