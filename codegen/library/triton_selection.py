"""Finds the best few of a row by bisection on the bits of its keys, in a handful of passes over it."""

from __future__ import annotations

import torch

from .. import ir
from ..emit import text
from ..emit.triton.tiles import TileWriter
from ..emit.triton.triton_ops import type_name
from ..ir import Load, dtypes

_FLOAT_RANK = """\
    \"\"\"An integer in the order of a stable sort: zeros are equal, and NaN is the largest.\"\"\"
    bits = key.to({integer}, bitcast=True)
    return {flip}tl.where(key != key, {worst}, tl.where(bits < 0, -(bits & {worst}), bits))"""

_INTEGER_RANK = "    return {flip}key.to({integer})"

_RANKS = "    return tl.where(at < n, {rank}(tl.load(keys + at, at < n)), {worst})"

_COUNT = """\
    counts = tl.zeros(({lanes},), {index})
    for start in range(0, n, {lanes}):
        at = start + tl.arange(0, {lanes})
        counts += (({ranks}(keys, at, n) <= bound) & (at < n)).to({index})
    return tl.sum(counts)"""

_KTH = """\
    low, high = tl.min(ranks), tl.max(ranks)
    least = low
    while low < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        count = tl.sum((ranks <= middle).to(tl.int32))
        high = tl.where(count >= k, middle, high)
        low = tl.where(count == k, middle, tl.where(count < k, middle + 1, low))
    return tl.max(tl.where(ranks <= high, ranks, least))"""

_THRESHOLD = """\
    \"\"\"A rank that the k best do not exceed, and how many keys do not.\"\"\"
    best = tl.full(({lanes},), {worst}, {integer})
    for start in range(0, n, {lanes}):
        best = tl.minimum(best, {ranks}(keys, start + tl.arange(0, {lanes}), n))
    # The k-th best of the lanes is never too low, and each key too many lets in one lane too many at most.
    high = tl.where(k <= {lanes}, {kth}(best, k), {worst})
    count = {count}(keys, n, high)
    if count > k:
        low = {kth}(best, tl.where(k <= {lanes}, tl.maximum(k - (count - k), 1), 1))
        while (low < high) & (count > k):
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            found = {count}(keys, n, middle)
            high, count = tl.where(found >= k, middle, high), tl.where(found >= k, found, count)
            low = tl.where(found >= k, low, middle + 1)
    return high, count"""

_SELECT = """\
    bound, count = {threshold}(keys, n, k)
    better, tied, room = count * 0, count * 0, count * 0 + k
    if (count > k) & (bound > -{worst} - 1):
        room -= {count}(keys, n, bound - 1)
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
    rank, _ = {threshold}(hopes, n, k)
    rank = {flip}rank
    kth = tl.where(rank < 0, -rank | (-{worst} - 1), rank).to(tl.float32, bitcast=True)
    edge = kth {away} tl.load(slack)
    return (edge != edge) | ({count}(hopes, n, {rank}(edge)) > room)"""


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
            fields[name] = self.definitions.add(f"{name}_of", parameters.split(), [template.format(**fields)])
            return str(fields[name])

        define("rank", "key", _FLOAT_RANK if keys.dtype.is_floating_point else _INTEGER_RANK)
        define("ranks", "keys at n", _RANKS)
        define("kth", "ranks k", _KTH)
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
        doubt = text.call(define("doubt", "hopes slack n k room", _JUDGE), *rows, length, needed, count)
        self.line(f"tl.store({target}, {doubt}.to(tl.int8))")
