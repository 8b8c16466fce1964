"""Fills in the C templates of `library/` for one kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ... import ir
from ...analysis.access import loads_in
from ...library import c_exponential, c_selection, taylor
from .. import text
from ..text import Text
from .c_ops import stored_type, suffix, type_name
from .lanes import LaneWriter


class SelectionWriter(LaneWriter):
    def body(self) -> None:
        task = self.kernel.task
        (order,), (keys,), selection = task.targets, loads_in(task.values), task.selection
        assert selection is not None
        integer = torch.int64 if keys.dtype.itemsize == 8 else torch.int32
        fields = {
            "key": stored_type(keys.dtype),
            "index": type_name(order.dtype),
            "integer": type_name(integer),
            "width": 8 * integer.itemsize,
            "bits": f"{suffix(keys.dtype)}_to_bits",
            "flip": "~" if selection.descending else "",
        }
        rank = c_selection.FLOAT_RANK if keys.dtype.is_floating_point else c_selection.INTEGER_RANK
        parts = {"is_worse": c_selection.IS_WORSE, "sink": c_selection.SINK, "best": c_selection.BEST}
        for name, template in {"rank": rank, **parts}.items():
            fields[name] = self.definitions.add_source(f"{name}_among", template.format(**fields))
        self.compute([*order.args, *keys.args])
        row = f"&{self.element(keys)}"
        sizes = (("length", keys.buffer.shape[-1]), ("count", selection.kept))
        counts = (self.text(ir.size(value, role, torch.int64)) for role, value in sizes)
        by = row if task.action == "rank" else "0"
        self.line(f"{text.call(str(fields['best']), row, by, f'&{self.element(order)}', *counts)};")


class ExponentialWriter(LaneWriter):
    def body(self) -> None:
        (target,), operands = self.kernel.task.targets, loads_in(self.kernel.task.values)
        for name, code in c_exponential.definitions(target.buffer.shape[-1], len(operands)).items():
            self.definitions.add_source(name, code)
        row, column = (ir.symbol(name, target.args[0].dtype) for name in ("row", "column"))
        result, *entries = (
            self.element(ir.load(x.buffer, (target.args[0], row, column))) for x in (target, *operands)
        )
        self.line("Matrix a;")
        entry = f"part ? {entries[1]} : {entries[0]}" if entries[1:] else entries[0]
        self.line(f"EACH_ENTRY a.at[part][row][column] = {entry};")
        self.lines.append(c_exponential.SCALING.format(top=len(taylor.DEGREES) - 1))
        f = taylor.polynomial(Text("a"), self)
        self.line(f"square_matrix(&{f}, squarings);")
        self.line(f"EACH_ENTRY if (part == PARTS - 1) {result} = {f}.at[part][row][column];")

    # The algebra for `taylor.polynomial`. Sums are made in place.

    def product(self, name: str, degree: int, x: Text, y: Text, plus: Text | None = None) -> Text:
        if plus is None:
            self.line(f"Matrix {name} = {{0}};")
        level = taylor.DEGREES.index(degree)
        self.line(f"if (level >= {level}) add_matrix_product(&{plus or name}, &{x}, &{y});")
        return plus or Text(name)

    def tables(self, powers: Sequence[Text]) -> Sequence[Text]:
        self.line(f"const Matrix *powers[] = {{{', '.join(f'&{power}' for power in powers)}}};")
        self.line(f"Matrix {', '.join(f'{name} = {{0}}' for name in taylor.TABLES)};")
        with self.braces(f"for (int power = 0; power < {len(powers)}; power++)"):
            for table, name in enumerate(taylor.TABLES):
                self.line(f"add_matrix(&{name}, FACTORS[level][{table}][power], powers[power]);")
        return list(map(Text, taylor.TABLES))

    def add(self, name: str, x: Text, y: Text, weighted: bool = False) -> Text:
        self.line(f"add_matrix(&{x}, {'WEIGHTS[level]' if weighted else 1}, &{y});")
        return x
