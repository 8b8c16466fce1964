"""Fills in the Triton templates of `library/` for one kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ... import ir
from ...analysis.access import loads_in
from ...ir import Load, dtypes
from ...library import taylor
from ...library import triton_selection as selecting
from ...library.triton_exponential import MAX_FLOAT32_SQUARINGS, MIN_FLOAT32_DIAGONAL, exponential
from ...library.triton_small_matrices import Entries, Tile
from .. import text
from ..text import Text
from .tiles import TileWriter
from .triton_ops import type_name


class SelectionWriter(TileWriter):
    def body(self) -> None:
        task = self.kernel.task
        keys, selection = task.values[0], task.selection
        assert isinstance(keys, Load) and selection is not None
        index, integer = keys.args[-1].dtype, torch.int64 if keys.dtype.itemsize == 8 else torch.int32
        fields = {
            "lanes": self.kernel.lanes,
            "index": type_name(index),
            "integer": type_name(integer),
            "worst": dtypes.highest(integer),
            "flip": "~" if selection.descending else "",
            "away": "-" if selection.descending else "+",
        }

        def define(name: str, parameters: str, template: str) -> str:
            fields[name] = self.definitions.add(f"{name}_of", parameters.split(), template.format(**fields))
            return str(fields[name])

        def size(role: str, value: int) -> Text:
            return self.text(ir.size(value, role, index))

        rank = selecting.FLOAT_RANK if keys.dtype.is_floating_point else selecting.INTEGER_RANK
        define("rank", "key", rank)
        define("ranks", "keys at n", selecting.RANKS)
        define("kth", "ranks k", selecting.KTH)
        define("count", "keys n bound", selecting.COUNT)
        define("threshold", "keys n k", selecting.THRESHOLD)
        loads = loads_in((*task.values, *task.targets))
        self.compute([at for each in loads for at in each.args])
        *rows, target = map(self.pointer, loads)
        length, count = size("length", keys.buffer.shape[-1]), size("count", selection.kept)
        if task.action == "select":
            select = define("positions", "keys order n k", selecting.SELECT)
            self.line(text.call(select, *rows, target, length, count))
        else:
            needed = size("needed", selection.kept - selection.spare)
            judge = define("reject", "hopes slack n k room", selecting.JUDGE)
            self.line(f"tl.store({target}, {text.call(judge, *rows, length, needed, count)}.to(tl.int8))")


class ExponentialWriter(TileWriter):
    def body(self) -> None:
        task = self.kernel.task
        operands = dict(zip(("matrix", "change"), loads_in(task.values), strict=False))
        if self.kernel.whole:
            self._in_tile(task.targets[0], operands)
        else:
            self._in_threads(task.targets[0], operands)

    def _loaded(self, access: Load) -> str:
        """The pointer spans the tile even where a stride is 0."""
        axes = zip(access.args, access.buffer.strides, strict=True)
        repeated = [f"0 * {self.text(at)}" for at, stride in axes if at in self.kernel.blocks and not stride]
        pointer = " + ".join([self.pointer(access), *repeated])
        mask = self.mask(access)
        return text.call("tl.load", pointer, *mask, *["other=0"] * bool(mask)).code

    def _store(self, access: Load, value: str) -> None:
        self.line(text.call("tl.store", self.pointer(access), value, *self.mask(access)))

    def _in_threads(self, target: Load, operands: dict[str, Load]) -> None:
        size = target.buffer.shape[-1]

        def entries(corner: Load) -> list[Load]:
            batch = corner.args[0]
            axis = [ir.const(k, batch.dtype) for k in range(size)]
            return [ir.load(corner.buffer, (batch, i, j)) for i in axis for j in axis]

        widening = ".to(tl.float64)" * (target.dtype != torch.float64)
        for name, operand in operands.items():
            with self.block(f"{name} = ("):
                for entry in entries(operand):
                    self.line(f"{self._loaded(entry)}{widening},")
            self.line(")")
        self.line(f"result = {exponential(Entries(self.definitions, torch.float64, size), list(operands))}")
        for position, entry in enumerate(entries(target)):
            self._store(entry, f"result[{position}]")

    def _in_tile(self, target: Load, operands: dict[str, Load]) -> None:
        for name, operand in operands.items():
            self.line(f"{name} = {self._loaded(operand)}")
        if target.dtype == torch.float64:
            self._store_from_float64(target, list(operands))
            return
        row, column = (self.variables[each] for each in self.kernel.whole)
        limit = taylor.thresholds(torch.float32, len(operands) == 2)[-1] * 2**MAX_FLOAT32_SQUARINGS
        self.line("# A matrix with a large norm, or with an entry that decays fast, takes float64.")
        self.line(f"decays = ({row} == {column}) & (matrix < {MIN_FLOAT32_DIAGONAL})")
        self.line(f'norm = {self._form(torch.float32)["one_norm"]}(tl.where(decays, float("inf"), matrix))')
        with self.block(f"if norm < {limit:.3g}:"):
            self._store_from_float32(target, is_derivative=len(operands) == 2)
        with self.block("else:"):
            widened = [self.assign(f"wide_{name}", f"{name}.to(tl.float64)").code for name in operands]
            self._store_from_float64(target, widened)

    def _form(self, dtype: torch.dtype) -> Tile:
        in_steps = dtype == torch.float64 and self.kernel.float64_in_steps
        return Tile(self.definitions, dtype, self.kernel.blocks[self.kernel.whole[0]], in_steps)

    def _store_from_float32(self, target: Load, is_derivative: bool) -> None:
        form = self._form(torch.float32)
        if is_derivative:
            self.line("# The change is scaled into the range of float16, by a power of two.")
            self.line(f"exponent = tl.floor(tl.log2({form['one_norm']}(change)))")
            self.line("exponent = tl.minimum(tl.maximum(exponent, -126.0), 126.0)")
            derivative = exponential(form, ["matrix", "change * tl.exp2(-exponent)"], "norm")
            self.line(f"result = {derivative} * tl.exp2(exponent)")
        else:
            self.line(f"result = {exponential(form, ['matrix'], 'norm')}")
        self._store(target, "result")

    def _store_from_float64(self, target: Load, matrices: Sequence[str]) -> None:
        self._store(target, self.assign("wide", exponential(self._form(torch.float64), matrices)).code)
