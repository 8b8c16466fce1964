"""Finds the best few of a row by bisection on the bits of its keys, in a handful of passes over it."""

from __future__ import annotations

import torch

from codegen import dtypes, ir
from codegen.emit import text
from codegen.emit.triton_kernel import KernelWriter
from codegen.emit.triton_ops import type_name
from codegen.ir import Load

_FLOAT_RANKS = """\
    \"\"\"Integers in the order of a stable sort: zeros are equal, and NaN is the largest.\"\"\"
    key = tl.load(keys + at, at < n)
    bits = key.to({integer}, bitcast=True)
    rank = tl.where(key != key, {worst}, tl.where(bits < 0, -(bits & {worst}), bits))
    return tl.where(at < n, {flip}rank, {worst})"""

_INTEGER_RANKS = """\
    return tl.where(at < n, {flip}tl.load(keys + at, at < n).to({integer}), {worst})"""

_COUNT = """\
    counts = tl.zeros(({lanes},), {index})
    for start in range(0, n, {lanes}):
        at = start + tl.arange(0, {lanes})
        counts += (({ranks}(keys, at, n) <= bound) & (at < n)).to({index})
    return tl.sum(counts)"""

_THRESHOLD = """\
    \"\"\"A rank that the k best do not exceed, and how many keys of just that rank are among them.\"\"\"
    best = tl.full(({lanes},), {worst}, {integer})
    for start in range(0, n, {lanes}):
        best = tl.minimum(best, {ranks}(keys, start + tl.arange(0, {lanes}), n))
    # The k-th best of the lanes is a first guess that is never too low.
    least, high = tl.min(best), tl.max(best)
    low = least
    while low < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        count = tl.sum((best <= middle).to(tl.int32))
        high = tl.where(count >= k, middle, high)
        low = tl.where(count == k, middle, tl.where(count < k, middle + 1, low))
    high = tl.where(k <= {lanes}, tl.max(tl.where(best <= high, best, least)), {worst})
    low, count = least, {count}(keys, n, high)
    below = count * 0
    while (low < high) & (count > k):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        found = {count}(keys, n, middle)
        high, count = tl.where(found >= k, middle, high), tl.where(found >= k, found, count)
        low, below = tl.where(found >= k, low, middle + 1), tl.where(found >= k, below, found)
    return high, tl.where(count > k, k - below, k)"""

_SELECT = """\
    bound, room = {threshold}(keys, n, k)
    better, tied = room * 0, room * 0
    for start in range(0, n, {lanes}):
        at = start + tl.arange(0, {lanes})
        rank = {ranks}(keys, at, n)
        # One scan counts both: better keys in the low half, and ties in the high half.
        flags = tl.where(at < n, (rank < bound).to(tl.int32) + ((rank == bound).to(tl.int32) << 16), 0)
        total = tl.sum(flags)
        if total != 0:
            before = tl.cumsum(flags, 0) - flags
            ties = tied + (before >> 16)
            place = better + (before & 65535) + tl.minimum(ties, room)
            tl.store(order + place, at, (flags == 1) | ((flags > 1) & (ties < room)))
            better += total & 65535
            tied += total >> 16"""

_JUDGE = """\
    bound, _ = {threshold}(assured, n, k)
    counts = tl.zeros(({lanes},), {index})
    for start in range(0, n, {lanes}):
        at = start + tl.arange(0, {lanes})
        hope = tl.load(hopes + at, at < n, 0.0)
        hopeful = (({ranks}(hopes, at, n) <= bound) & (at < n)).to({index})
        counts = tl.minimum(counts + tl.where(hope != hope, room + 1, hopeful), room + 1)
    return tl.sum(counts.to(tl.int64)) > room"""


class SelectionWriter(KernelWriter):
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
        }

        def define(name: str, parameters: str, template: str) -> str:
            fields[name] = self.definitions.add(f"{name}_of", parameters.split(), [template.format(**fields)])
            return str(fields[name])

        define("ranks", "keys at n", _FLOAT_RANKS if keys.dtype.is_floating_point else _INTEGER_RANKS)
        define("count", "keys n bound", _COUNT)
        define("threshold", "keys n k", _THRESHOLD)
        loads = [each for each in (*task.values, *task.targets) if isinstance(each, Load)]
        self.compute([at for each in loads for at in each.args])
        *rows, target = map(self._pointer, loads)
        length, count = (
            self.text(ir.size(value, role, index))
            for role, value in (("length", keys.buffer.shape[-1]), ("count", selection.kept))
        )
        if task.action == "select":
            self.line(
                text.call(define("positions", "keys order n k", _SELECT), *rows, target, length, count).code
            )
            return
        needed = self.text(ir.size(selection.kept - selection.spare, "needed", index))
        doubt = text.call(define("doubt", "hopes assured n k room", _JUDGE), *rows, length, needed, count)
        self.line(f"tl.store({target}, {doubt}.to(tl.int8))")
