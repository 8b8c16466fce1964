"""The PTX of `emit/triton/assembly.py` on NumPy's arrays, for the interpreter."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import torch

from ...emit.triton import assembly

_DTYPES = {"s": "int", "u": "int", "f": "float"}


class Assembly:
    """Shared memory starts as NaN or -1, so that a table which is not cleared shows."""

    def start_program(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def run(self, code: str, *operands: Any) -> Any:
        if code == assembly.MOVE:
            return operands[0]
        if code == assembly.ROUND_TO_BFLOAT16:
            return torch.tensor(operands[0], device="cpu").bfloat16().float().numpy()
        if limit := re.search(r"far, most, ([\d.]+)", code):
            angle = operands[0].astype(np.float64)
            return np.where(abs(angle) > float(limit[1]), np.arctan2(np.sin(angle), np.cos(angle)), angle)
        if declared := re.search(r"table\[(\d+)\]", code):
            start = len(self._memory)
            self._memory = np.append(self._memory, np.full(int(declared[1]), 255, np.uint8))
            return np.array([start])
        access = re.search(r"(\w+)\.shared\.(?:(\w+)\.)?([suf])(\d+)", code)
        assert access, code
        return self._access(access[1], access[2], np.dtype(_DTYPES[access[3]] + access[4]), *operands)

    def _access(
        self, kind: str, action: str, dtype: Any, address: Any, wanted: Any = 1, term: Any = 1
    ) -> Any:
        address, wanted, term = np.broadcast_arrays(address, wanted, term)
        table, places = self._memory.view(dtype), address[wanted != 0] // dtype.itemsize
        assert places.min(initial=0) >= 0, "access out of bounds"
        if kind == "ld":
            return table[places]
        if kind == "st":
            table[places] = 0
        else:
            (np.add if action == "add" else np.maximum).at(table, places, term[wanted != 0])
        return address
